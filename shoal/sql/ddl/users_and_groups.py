"""Statements on users, roles, grants, compute groups and the home's settings."""

import re
from typing import TypeVar, assert_never

from shoal.auth import users
from shoal.auth.passwords import SLOW_LOGIN, hash_password
from shoal.auth.users import Role, User
from shoal.editlog.errors import AlreadyExistsError, InputError, NotFoundError, NotSupportedError
from shoal.recovery.home import Home
from shoal.recovery.past.span import MAX_SECONDS, set_past_seconds
from shoal.scheduling import compute_groups
from shoal.scheduling.priority_queues import parse_priority
from shoal.sql.context import Context
from shoal.sql.ddl.lake_catalogs import change_catalog
from shoal.sql.ddl.tiers import change_storage
from shoal.sql.parser import ast as s

Holder = TypeVar("Holder", User, Role)

_PROPERTIES = ("default_compute_group", "priority", "max_requests_per_second")


def _with_property(context: Context, user: User, key: str, text: str) -> User:
    """Returns the user with a property set. An empty value removes the property."""
    if key == "default_compute_group":
        compute_groups.find_group(context.engine.home.snapshot(), text or compute_groups.DEFAULT_GROUP)
        return user._replace(compute_group=text or None)
    if key == "priority":
        return user._replace(priority=parse_priority(text) if text else None)
    if key not in _PROPERTIES:
        raise InputError(f"A user has no property {key}. They are: {', '.join(_PROPERTIES)}.")
    if text and not (text.replace(".", "", 1).isdecimal() and float(text) > 0):
        raise InputError(f"{key} is a number above 0, not {text!r}.")
    return user._replace(max_per_second=float(text) if text else None)


def _changed(context: Context, user: User, statement: s.ChangeUser | s.SetUserProperties) -> User | None:
    if isinstance(statement, s.SetUserProperties):
        for key, text in statement.properties.items():
            user = _with_property(context, user, key, text)
        return user
    if statement.password is None:
        return None
    return user._replace(password_hash=hash_password(statement.password, statement.login or SLOW_LOGIN))


def _with_grants(statement: s.ChangeGrants, holder: Holder) -> Holder:
    if not statement.is_revoked:
        return holder._replace(grants=tuple(sorted({*holder.grants, *statement.grants})))
    kept = tuple(held for held in holder.grants if not any(map(held.is_revoked_by, statement.grants)))
    if kept == holder.grants:
        listing = "SHOW ROLES" if statement.is_of_role else f"SHOW GRANTS FOR {holder.name}"
        raise InputError(f"{holder.name} has no such grant as {statement.grants[0]}. See {listing}.")
    return holder._replace(grants=kept)


def _change_compute_group(home: Home, statement: s.ChangeComputeGroup) -> None:
    if statement.verb != "DROP":
        compute_groups.set_group(home, statement.name, statement.properties, is_new=statement.verb == "CREATE")
    elif members := [each.name for each in users.all_users(home.snapshot()) if each.compute_group == statement.name]:
        raise InputError(f"User {members[0]} works in compute group {statement.name}. Give that user another first.")
    else:
        compute_groups.drop_group(home, statement.name)


def _set_config(home: Home, properties: s.Properties) -> None:
    if others := properties.keys() - {"past_seconds"}:
        raise NotSupportedError(f"The setting {min(others)} is not supported. The only one is past_seconds.")
    if not re.fullmatch(r"[0-9]{1,12}", text := properties.get("past_seconds", "")):
        raise InputError(f"past_seconds is a whole number from 0 to {MAX_SECONDS}, not {text!r}.")
    set_past_seconds(home, int(text))


def _carry_out(context: Context, statement: s.Administering) -> None:
    home = context.engine.home
    match statement:
        case s.ChangeStorage():
            change_storage(context, statement)
        case s.ChangeCatalog():
            change_catalog(context, statement)
        case s.SetConfig(properties):
            _set_config(home, properties)
        case s.ChangeComputeGroup():
            _change_compute_group(home, statement)
        case s.ChangeUser("CREATE", name, _, password, login, roles):
            users.create_user(home, name or "", hash_password(password or "", login or SLOW_LOGIN), roles)
        case s.ChangeUser() | s.SetUserProperties():
            name = statement.name or context.user.name
            users.change_user(home, name, lambda user: _changed(context, user, statement))
        case s.ChangeRole("CREATE", name, _, comment):
            users.create_role(home, name, comment)
        case s.ChangeRole(verb, name, _, comment):
            users.change_role(home, name, lambda role: None if verb == "DROP" else role._replace(comment=comment))
        case s.ChangeMembership(name, roles, is_revoked):
            users.change_membership(home, name, roles, is_revoked=is_revoked)
        case s.ChangeGrants(name, is_of_role=True):
            users.change_role(home, name, lambda role: _with_grants(statement, role))
        case s.ChangeGrants(name):
            users.change_user(home, name, lambda user: _with_grants(statement, user))
        case _:
            assert_never(statement)


def administer(context: Context, statement: s.Administering) -> None:
    context.engine.home.require_writable()
    try:
        _carry_out(context, statement)
    except (AlreadyExistsError, NotFoundError) as error:
        is_lenient = isinstance(statement, s.ChangeUser | s.ChangeRole | s.ChangeComputeGroup) and statement.is_lenient
        is_creating = isinstance(statement, s.ChangeUser) and statement.verb == "CREATE"
        if not is_lenient or (is_creating and isinstance(error, NotFoundError)):  # It is its role that is missing.
            raise
