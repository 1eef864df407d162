"""Statements on resources and storage policies, and the properties that give a table a policy."""

import os
import re
import secrets
from collections.abc import Mapping
from datetime import datetime

from shoal.auth.users import OWNER
from shoal.catalog.draft import Draft
from shoal.catalog.registers import Entries, Register, change_register
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.editlog.errors import AccessError, AlreadyExistsError, InputError, NotFoundError
from shoal.recovery.cooling import require_tiers
from shoal.recovery.home import Home
from shoal.recovery.store.location import CLIENT_TUNING, OLDER_NAMES, Location, is_address
from shoal.sql.context import Context
from shoal.sql.ddl.properties import is_on
from shoal.sql.parser.ast import ChangeStorage
from shoal.storage.tiers import policies
from shoal.storage.tiers.policies import Policy
from shoal.types.time_zones import find_zone

_KEY_VARIABLES = {
    "s3.access_key": "AWS_ACCESS_KEY_ID",
    "s3.secret_key": "AWS_SECRET_ACCESS_KEY",
    "s3.session_token": "AWS_SESSION_TOKEN",
}
_PLACING = ("type", "url", "s3.endpoint", "s3.region", "s3.bucket", "s3.root.path", "use_path_style")
_UNIT_SECONDS = {"": 1, "s": 1, "second": 1, "h": 3600, "hour": 3600, "d": 86_400, "day": 86_400, "w": 604_800}


def require_policies(snapshot: Snapshot, properties: Mapping[str, str]) -> None:
    if missing := policies.named_in(properties) - policies.all_policies(snapshot).keys():
        raise NotFoundError(f"There is no storage policy {min(missing)}. SHOW STORAGE POLICY lists them.")


def set_for_partitions(draft: Draft, table: Table, names: Mapping[int, str], *, are_temporary: bool = False) -> None:
    """`names` are by the partitions' upper bounds. With empty text, a partition has the table's policy."""
    if are_temporary and names:
        raise InputError("A temporary partition has no storage policy. Give it one once it has replaced another.")
    table = draft.snapshot.table_by_id(table.id)
    properties = dict(table.schema.properties)
    before = policies.by_partition(properties)
    if (after := {upper: name for upper, name in (before | dict(names)).items() if name}) != before:
        properties[policies.PARTITIONS_PROPERTY] = ",".join(f"{upper}:{name}" for upper, name in sorted(after.items()))
        require_policies(draft.snapshot, properties)
        if not after:
            del properties[policies.PARTITIONS_PROPERTY]
        draft.alter(table, table.schema._replace(properties=tuple(properties.items())))


def _checked_names(given: Mapping[str, str]) -> dict[str, str]:
    """No error repeats a value, which may be a key."""
    properties = {OLDER_NAMES.get(key, key): value for key, value in given.items()}
    for key, value in properties.items():
        if key in _KEY_VARIABLES and value and value != os.environ.get(_KEY_VARIABLES[key]):
            raise InputError(
                f"Shoal stores no key, so it cannot use this {key}. Set {_KEY_VARIABLES[key]} in the environment of "
                "every process that opens the home, and leave the property out."
            )
        if key not in (*_KEY_VARIABLES, *_PLACING, *CLIENT_TUNING):
            raise InputError(f"A resource has no property {key[:40]}. docs/stores.md lists them.")
    return properties


def _location(context: Context, properties: dict[str, str]) -> Location:
    if properties.get("type", "").lower() != "s3":
        raise InputError('A resource needs "type" = "s3". Other types are not supported.')
    if ("url" in properties) == ("s3.bucket" in properties):
        raise InputError('A resource needs either "s3.bucket" with "s3.root.path", or a "url".')
    if "url" in properties:
        idle = {"s3.root.path"} if properties["url"].startswith("s3://") else set(_PLACING) - {"type", "url"}
        if idle := idle & properties.keys():
            raise InputError(f'{min(idle)} has no meaning beside that "url". Leave it out.')
    url = properties.get("url") or f"s3://{properties.get('s3.bucket')}/{properties.get('s3.root.path', '').strip('/')}"
    if url.startswith("file:") and context.user is not OWNER:
        raise AccessError("A statement from the network cannot write the server's files. Name an object store.")
    location = Location.of(url)
    if endpoint := properties.get("s3.endpoint", "").rstrip("/"):
        endpoint = endpoint if "://" in endpoint else f"https://{endpoint}"
        location = location._replace(endpoint=endpoint).checked()
        # As in Doris, a bucket is part of the host's name unless that is turned off. An address has no such parts.
        is_path_style = is_on(properties, "use_path_style", default=is_address(endpoint))
        location = location._replace(is_path_style=is_path_style)
    return location._replace(region=properties.get("s3.region") or location.region)


def _try_out(location: Location) -> None:
    location.store.put(key := f"probe-{secrets.token_hex(8)}", b"probe")
    location.store.delete([key])


def _policy(context: Context, given: Mapping[str, str], old: Policy | None) -> Policy:
    if unknown := given.keys() - {"storage_resource", "cooldown_ttl", "cooldown_datetime"}:
        raise InputError(f"A storage policy has no property {min(unknown)}. docs/stores.md lists them.")
    resource = given.get("storage_resource", old.resource if old else "")
    if resource not in policies.all_resources(context.engine.home.snapshot()):
        raise NotFoundError(f'"storage_resource" must name a resource, not {resource!r}. See SHOW RESOURCES.')
    ttl, time = given.get("cooldown_ttl"), given.get("cooldown_datetime")
    if old and ttl is None and time is None:
        return old._replace(resource=resource)
    if (ttl is None) == (time is None):
        raise InputError('A storage policy has either "cooldown_ttl" or "cooldown_datetime".')
    if ttl is not None:
        parts = re.fullmatch(r"(\d{1,10}) ?([a-z]*)", ttl.strip().lower())
        if parts is None or parts[2] not in _UNIT_SECONDS:
            raise InputError(f"cooldown_ttl is a number of seconds, or as in 12h, 7d or 2w; not {ttl!r}.")
        return Policy(resource, int(parts[1]) * _UNIT_SECONDS[parts[2]], None)
    try:
        moment = datetime.fromisoformat(time or "")
        moment = moment.replace(tzinfo=moment.tzinfo or find_zone(context.variables.zone))
        return Policy(resource, None, int(moment.timestamp() * 1000))
    except (ValueError, OverflowError):
        raise InputError(f"cooldown_datetime is a time, as in 2026-01-31 14:30:00; not {time!r}.") from None


def _tables_with(snapshot: Snapshot, policy: str) -> list[Table]:
    return list(snapshot.tables_where(lambda schema: policy in policies.named_in(dict(schema.properties))))


def _forget_dropped_partitions(home: Home, policy: str) -> None:
    draft = Draft(home)
    for table in _tables_with(draft.base, policy):
        named = policies.by_partition(dict(table.schema.properties)).keys()
        set_for_partitions(draft, table, dict.fromkeys(named - set(draft.base.partitions(table)["upper"].tolist()), ""))
    if draft.edits:
        home.commit_edits(*draft.edits)


def _require_unused(snapshot: Snapshot, statement: ChangeStorage) -> None:
    """Files that have cooled stay where they are, and can be read without their resource."""
    if statement.kind == "RESOURCE":
        users = [name for name, each in policies.all_policies(snapshot).items() if each.resource == statement.name]
    else:
        users = [table.name for table in _tables_with(snapshot, statement.name)]
    if users:
        raise InputError(f"{statement.name} is used by {users[0]}. Change or drop that first.")


def _new_value(context: Context, statement: ChangeStorage, old: tuple[object, ...] | None) -> tuple[object, ...]:
    if statement.kind != "RESOURCE":
        known = policies.all_policies(context.engine.home.snapshot())
        return _policy(context, statement.properties, known.get(statement.name))
    properties = _checked_names(statement.properties)
    if old is not None:
        if moved := properties.keys() & set(_PLACING):
            raise InputError(f"A resource's {min(moved)} cannot be changed. Create another, and alter the policy.")
        return old
    location = _location(context, properties)
    if is_on(properties, "s3_validity_check", default=True):
        _try_out(location)
    return location


def change_storage(context: Context, statement: ChangeStorage) -> None:
    home, name, kind = context.engine.home, statement.name, statement.kind.lower()

    def change(entries: Entries) -> None:
        if statement.is_lenient and (statement.verb == "CREATE") == (name in entries):
            return
        if statement.verb == "CREATE" and name in entries:
            raise AlreadyExistsError(f"There is already a {kind} named {name}. Choose another name.")
        if statement.verb != "CREATE" and name not in entries:
            raise NotFoundError(f"There is no {kind} {name}.")
        if statement.verb == "DROP":
            _require_unused(home.snapshot(), statement)
            del entries[name]
        else:
            entries[name] = _new_value(context, statement, entries.get(name))

    if not re.fullmatch(r"[\w.-]{1,64}", name):
        raise InputError(f"The name of a {kind} has up to 64 letters, digits, dots, dashes and underscores.")
    if statement.verb == "CREATE":
        require_tiers(home.paths)
    if statement.verb == "DROP" and kind != "resource":
        _forget_dropped_partitions(home, name)
    change_register(home, Register.RESOURCES if kind == "resource" else Register.STORAGE_POLICIES, change)
