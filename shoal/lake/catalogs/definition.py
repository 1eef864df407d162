"""A lake catalog as the home keeps it, and which properties it may have."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from shoal.auth.sealing import seal, unseal
from shoal.catalog.schema import Index, Schema
from shoal.catalog.values import Table
from shoal.editlog.errors import InputError
from shoal.lake.storage import SECRET_NAME, SETTINGS, without_password
from shoal.recovery.paths import HomePaths
from shoal.recovery.store.location import CLIENT_TUNING, OLDER_NAMES
from shoal.search.indexes.definitions import definition_of

HIDDEN = "******"
SQL_NAME = "iceberg.jdbc.catalog_name"
_OTHER_NAMES = OLDER_NAMES | {"iceberg.rest.uri": "uri", "hive.metastore.uris": "uri"}
# Doris's caches expire by time. Shoal's are checked by each statement.
_INERT = """
    hive.version use_meta_cache metadata_refresh_interval_sec schema.cache.ttl-second file.meta.cache.ttl-second
    partition.cache.ttl-second test_connection iceberg.rest.security.type
""".split()
REST_NAMES = {
    "uri": "uri",
    "warehouse": "warehouse",
    "iceberg.rest.prefix": "prefix",
    "iceberg.rest.oauth2.token": "token",
    "iceberg.rest.oauth2.credential": "credential",
    "iceberg.rest.oauth2.scope": "scope",
    "iceberg.rest.oauth2.server-uri": "oauth2-server-uri",
}
_BY_KIND = {  # The first is needed.
    "sql": ["uri", "warehouse", SQL_NAME],
    "rest": [*REST_NAMES, "iceberg.rest.vended-credentials-enabled"],
    "hms": ["uri", "warehouse"],
    "filesystem": ["warehouse"],
}
ADDRESSES = ("uri", "s3.endpoint", "iceberg.rest.oauth2.server-uri")  # Secrets are sent to these.


def checked_names(given: Mapping[str, str], allowed: Iterable[str], owner: str) -> dict[str, str]:
    """Gives properties their usual names. No error repeats a value, which may be a key."""
    properties = renamed(given)
    if unknown := sorted(properties.keys() - {*allowed, *SETTINGS, *CLIENT_TUNING}):
        shown = unknown[0] if re.fullmatch(r"[a-z][a-z0-9_.-]{0,80}", unknown[0]) else "of that name"
        raise InputError(f"{owner} has no property {shown}. docs/lake.md lists them.")
    if bool(properties.get("s3.access_key")) != bool(properties.get("s3.secret_key")):
        raise InputError("Give both s3.access_key and s3.secret_key, or neither.")
    if any("@" in properties.get(name, "") for name in ADDRESSES[1:]) or HIDDEN in properties.values():
        raise InputError(
            f"An endpoint has no user or password, and {HIDDEN} only stands for a secret. Give the secret."
        )
    return {name: value for name, value in properties.items() if value}


def kind_of(properties: Mapping[str, str]) -> str:
    """How the catalog finds its tables."""
    kind, of_iceberg = properties.get("type", "").lower(), properties.get("iceberg.catalog.type", "").lower()
    if kind == "iceberg" and of_iceberg in ("sql", "rest", "hms", "hadoop"):
        return "filesystem" if of_iceberg == "hadoop" else of_iceberg
    if kind in ("hms", "filesystem") and not of_iceberg:
        return kind
    raise InputError(
        'A catalog needs "type" = "hms" or "filesystem"; or "type" = "iceberg", with "iceberg.catalog.type" = "rest", '
        '"sql", "hms" or "hadoop". Others are not supported.'
    )


def read_properties(given: Mapping[str, str]) -> dict[str, str]:
    own = _BY_KIND[kind := kind_of(given)]
    properties = checked_names(given, [*own, *_INERT, "type", "iceberg.catalog.type"], "Such a catalog")
    if own[0] not in properties:
        raise InputError(f'Such a catalog needs the property "{"hive.metastore.uris" if kind == "hms" else own[0]}".')
    # An option may hold a password, and drivers have some that read and write local files.
    if not re.fullmatch(r"(sslmode=[\w-]+)?", properties.get("uri", "").partition("?")[2]):
        raise InputError("The only option that a catalog's uri may have is sslmode. Leave the others out.")
    return properties


def renamed(given: Mapping[str, str]) -> dict[str, str]:
    return {_OTHER_NAMES.get(name, name): value for name, value in given.items()}


def _shown(name: str, value: str) -> str:
    return HIDDEN if SECRET_NAME.search(name) else without_password(value)


class Definition(NamedTuple):
    id: int
    name: str
    comment: str
    created_ms: int
    changed_ms: int
    shown: tuple[tuple[str, str], ...] = ()  # its properties, with the secrets hidden
    sealed: bytes = b""  # those that have a secret, encrypted
    indexes: tuple[tuple[str, tuple[str, ...], Index], ...] = ()  # each with its database.table and its columns' names

    def indexes_on(self, table: Table) -> tuple[Index, ...]:
        """The lake's owners may have dropped or retyped a column. Its indexes are then left out."""
        own_name, by_name = table.name.partition(".")[2].lower(), {each.name: each for each in table.schema.columns}
        found = []
        for name, columns, fields in self.indexes:
            if name == own_name and by_name.keys() >= set(columns):
                index = Index(*fields)._replace(column_ids=tuple(by_name[each].id for each in columns))
                with suppress(InputError):
                    definition_of(index, by_name[columns[0]])
                    found.append(index)
        return tuple(found)

    def indexing(self, table_name: str, schema: Schema, before: Schema) -> "Definition":
        """Indexes that `indexes_on` has left out stay, as their columns may come back."""
        own_name, replaced = (
            table_name.partition(".")[2].lower(),
            {each.name for each in (*before.indexes, *schema.indexes)},
        )
        own = (
            (own_name, tuple(schema.column(at).name for at in each.column_ids), each._replace(column_ids=()))
            for each in schema.indexes
        )
        return self._replace(
            indexes=(*(each for each in self.indexes if each[0] != own_name or each[2][0] not in replaced), *own)
        )

    def having(self, paths: HomePaths, properties: Mapping[str, str]) -> "Definition":
        shown = {name: _shown(name, value) for name, value in properties.items()}
        secrets = {name: value for name, value in properties.items() if value != shown[name]}
        return self._replace(shown=tuple(shown.items()), sealed=seal(paths, secrets))

    @property
    def secret_names(self) -> set[str]:
        return {name for name, value in self.shown if value == HIDDEN or ":***@" in value}

    def properties(self, paths: HomePaths, replaced: Iterable[str] = ()) -> dict[str, str]:
        """The secrets that are about to be `replaced` need not be known."""
        secrets = unseal(paths, self.sealed)
        if secrets is None and (lost := sorted(self.secret_names.difference(replaced))):
            raise InputError(
                f"This home cannot read the secrets of catalog {self.name}, as after a restore. "
                f"Give {', '.join(lost)} again, with ALTER CATALOG {self.name} SET PROPERTIES."
            )
        return dict(self.shown) | (secrets or {})
