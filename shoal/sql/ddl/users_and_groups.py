"""Statements on users, grants and compute groups."""

from contextlib import suppress

from shoal.auth import users
from shoal.auth.passwords import SLOW_LOGIN, hash_password
from shoal.auth.users import User
from shoal.editlog.errors import AlreadyExistsError, InputError, NotFoundError
from shoal.scheduling import compute_groups
from shoal.scheduling.priority_queues import parse_priority
from shoal.sql.context import Context
from shoal.sql.parser import ast as s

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


def _changed(context: Context, user: User, statement: s.ChangeUser | s.Grant | s.SetUserProperties) -> User | None:
    match statement:
        case s.ChangeUser(password=password, login=login):
            if password is None:
                return None
            return user._replace(password_hash=hash_password(password, login or SLOW_LOGIN))
        case s.Grant(_, database, privileges, is_revoked):
            named = {(database, each) for each in privileges}
            if is_revoked and users.ADMIN in privileges:  # ALL stands for ADMIN too.
                named = {(database, each) for each in users.PRIVILEGES}
            if is_revoked and not named & set(user.grants):
                raise InputError(
                    f"User {user.name} has no such grant on {database}.*. See SHOW GRANTS FOR {user.name}."
                )
            return user._replace(
                grants=tuple(sorted(set(user.grants) - named if is_revoked else {*user.grants, *named})),
                tenure=users.new_token() if is_revoked else user.tenure,
            )
    for key, text in statement.properties.items():
        user = _with_property(context, user, key, text)
    return user


def administer(context: Context, statement: s.Administering) -> None:
    home = context.engine.home
    home.require_writable()
    is_lenient = isinstance(statement, s.ChangeUser | s.ChangeComputeGroup) and statement.is_lenient
    ignored = (AlreadyExistsError, NotFoundError) if is_lenient else ()
    with suppress(*ignored):
        if isinstance(statement, s.ChangeComputeGroup):
            if statement.verb != "DROP":
                compute_groups.set_group(home, statement.name, statement.properties, is_new=statement.verb == "CREATE")
            elif members := [
                each.name for each in users.all_users(home.snapshot()) if each.compute_group == statement.name
            ]:
                raise InputError(
                    f"User {members[0]} works in compute group {statement.name}. Give that user another first."
                )
            else:
                compute_groups.drop_group(home, statement.name)
        elif isinstance(statement, s.ChangeUser) and statement.verb == "CREATE":
            users.create_user(
                home, statement.name or "", hash_password(statement.password or "", statement.login or SLOW_LOGIN)
            )
        else:
            users.change_user(
                home, statement.name or context.user.name, lambda user: _changed(context, user, statement)
            )
