"""The rows of information_schema that are about no one table: databases, grants, and what the server supports."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from shoal.auth import grants
from shoal.auth.users import ROOT, User, all_users
from shoal.catalog.schema import DEFAULT_DATABASE, INTERNAL_CATALOG, catalog_of
from shoal.catalog.snapshot import Snapshot
from shoal.sql.listings import Row
from shoal.sql.parser.ast import INFORMATION_SCHEMA

CHARACTER_SET, COLLATION = "utf8mb4", "utf8mb4_bin"
CONSTANT_ROWS: dict[str, Row] = {
    "character_sets": {
        "CHARACTER_SET_NAME": CHARACTER_SET,
        "DESCRIPTION": "UTF-8 Unicode",
        "DEFAULT_COLLATE_NAME": COLLATION,
        "MAXLEN": 4,
    },
    "collation_character_set_applicability": {"COLLATION_NAME": COLLATION, "CHARACTER_SET_NAME": CHARACTER_SET},
    "collations": {
        "COLLATION_NAME": COLLATION,
        "CHARACTER_SET_NAME": CHARACTER_SET,
        "ID": 46,
        "IS_DEFAULT": "Yes",
        "IS_COMPILED": "Yes",
        "SORTLEN": 1,
    },
    "engines": {
        "ENGINE": "OLAP",
        "SUPPORT": "DEFAULT",
        "COMMENT": "Shoal",
        "TRANSACTIONS": "YES",
        "XA": "NO",
        "SAVEPOINTS": "NO",
    },
}
_MYSQL_PRIVILEGES = {
    grants.READ: ["SELECT"],
    grants.LOAD: ["INSERT", "UPDATE", "DELETE"],
    grants.CREATE: ["CREATE"],
    grants.ALTER: ["ALTER"],
    grants.DROP: ["DROP"],
    grants.PAST: [],  # MySQL has no such privilege.
    grants.ADMIN: ["SELECT", "INSERT", "UPDATE", "DELETE", "CREATE", "ALTER", "DROP"],
}


def account(name: str) -> str:
    """A user's name as MySQL writes it. Whoever opened the home itself has none, and counts as root."""
    return f"'{name or ROOT}'@'%'"


def databases(user: User, snapshot: Snapshot) -> list[str]:
    return sorted({INFORMATION_SCHEMA, *filter(user.enters, {DEFAULT_DATABASE, *snapshot.databases()})})


def _schemata(user: User, snapshot: Snapshot) -> Iterator[Row]:
    shared = {
        "CATALOG_NAME": INTERNAL_CATALOG,
        "DEFAULT_CHARACTER_SET_NAME": CHARACTER_SET,
        "DEFAULT_COLLATION_NAME": COLLATION,
        "DEFAULT_ENCRYPTION": "NO",
    }
    return (shared | {"SCHEMA_NAME": name} for name in databases(user, snapshot))


def _level(grant: grants.Grant) -> str:
    if grant.table:
        return "column" if grant.column else "table"
    return "user" if grant.database in (grants.EVERY_DATABASE, f"{INTERNAL_CATALOG}.*") else "schema"


def _privileges(level: str, user: User, snapshot: Snapshot) -> Iterator[Row]:
    """An administrator sees everyone's, and any other user its own."""
    for grantee in all_users(snapshot) if user.may(grants.ADMIN) else [user]:
        own = (grant for grant in grantee.all_grants if _level(grant) == level)
        held = {(e.database, e.table, e.column, word) for e in own for word in _MYSQL_PRIVILEGES[e.privilege]}
        for database, table, column, privilege in sorted(held):
            yield {
                "GRANTEE": account(grantee.name),
                "TABLE_CATALOG": catalog_of(database),
                "TABLE_SCHEMA": database.rpartition(".")[2],
                "TABLE_NAME": table,
                "COLUMN_NAME": column,
                "PRIVILEGE_TYPE": privilege,
                "IS_GRANTABLE": "YES" if grantee.may(grants.ADMIN) else "NO",
            }


ROWS: dict[str, Callable[[User, Snapshot], Iterable[Row]]] = {
    "schemata": _schemata,
    **{f"{level}_privileges": partial(_privileges, level) for level in ("user", "schema", "table", "column")},
}
