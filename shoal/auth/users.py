"""Users and roles, as the catalog keeps them. Whoever opens a home's folder may do anything."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shoal.auth.grants import ADMIN as ADMIN
from shoal.auth.grants import EVERY_DATABASE as EVERY_DATABASE
from shoal.auth.grants import LOAD as LOAD
from shoal.auth.grants import READ as READ
from shoal.auth.grants import Grant
from shoal.catalog.registers import Entries, Register, change_register, read_register
from shoal.catalog.schema import INTERNAL_CATALOG, catalog_of
from shoal.catalog.service import Catalog
from shoal.catalog.snapshot import Snapshot
from shoal.editlog.errors import AccessError, AlreadyExistsError, InputError, NotFoundError
from shoal.scheduling.job import ResourceRequest
from shoal.scheduling.priority_queues import DEFAULT_PRIORITY, HIGHEST, parse_priority

ROOT = "root"
# Roles share the users' register, so that one commit can change both. No user's name has a colon.
_ROLE_PREFIX = "role:"


class Role(NamedTuple):
    name: str
    grants: tuple[Grant, ...] = ()
    comment: str = ""


class User(NamedTuple):
    name: str
    password_hash: bytes
    grants: tuple[Grant, ...] = ()
    compute_group: str | None = None
    priority: int | None = None  # the default, and the highest that it may ask for
    max_per_second: float | None = None
    id: str = ""  # tells the user from an earlier one of the same name
    tenure: str = ""  # is new with the user, and whenever it loses a grant
    roles: tuple[Role, ...] = ()

    @property
    def all_grants(self) -> tuple[Grant, ...]:
        return self.grants + tuple(each for role in self.roles for each in role.grants)

    def may(self, privilege: str, database: str = EVERY_DATABASE, table: str = "") -> bool:
        """Whether it has the privilege on all of a database, or on all of one table."""
        return any(each.allows(privilege, database, table) for each in self.all_grants)

    def sees(self, database: str, table: str = "") -> bool:
        """Whether it has any grant on all of a database, or on some of one table."""
        return any(each.reaches(database, table) for each in self.all_grants)

    def enters(self, database: str) -> bool:
        """Whether it has a grant on anything in a database. That lets it use the database, and no more."""
        return any(each.covers(database) for each in self.all_grants)

    def enters_catalog(self, catalog: str) -> bool:
        return any(each.database == EVERY_DATABASE or catalog_of(each.database) == catalog for each in self.all_grants)

    def require_catalog(self, catalog: str) -> None:
        if catalog != INTERNAL_CATALOG and not self.enters_catalog(catalog):
            raise self.denial(Grant(f"{catalog}.*", READ))

    def granted_columns(self, database: str, table: str) -> set[str]:
        return {each.column for each in self.all_grants if each.column and each.reaches(database, table)}

    def require(self, privilege: str | None, database: str = EVERY_DATABASE, table: str = "") -> None:
        """Raises unless the user has the privilege there. With None, any privilege will do."""
        if not (self.sees(database, table) if privilege is None else self.may(privilege, database, table)):
            raise self.denial(Grant(database, privilege or READ, table))

    def require_entry(self, database: str) -> None:
        if not self.enters(database):
            raise self.denial(Grant(database, READ))

    def denial(self, lacking: Grant) -> AccessError:
        return AccessError(f"Access denied: user {self.name} needs a grant. Ask for GRANT {lacking} TO {self.name}.")

    def sees_work_of(self, name: str | None, tenure: str) -> bool:
        """Whether a past query or load may be shown. One from before a REVOKE may be of what the user has lost."""
        return self.may(ADMIN) or self.has_sent(name, tenure)

    def has_sent(self, name: str | None, tenure: str) -> bool:
        return (name, tenure) == (self.name, self.tenure)

    @property
    def mark_of_work(self) -> str:
        """Text that is in every logged line that this user may see, so that the others need not be parsed."""
        return "" if self.may(ADMIN) else self.tenure

    def resource_request(
        self, compute_group: str | None, priority: int | None, timeout_seconds: float | None
    ) -> ResourceRequest:
        """Makes a job's request, within the compute group, priority and rate that have been set for this user."""
        if self.compute_group and compute_group not in (None, self.compute_group) and not self.may(ADMIN):
            raise AccessError(
                f"User {self.name} works in compute group {self.compute_group}, and may not choose another."
            )
        own_level = DEFAULT_PRIORITY if self.priority is None else self.priority
        level = own_level if priority is None else priority
        if not self.may(ADMIN):  # P1 is granted, and not taken
            level = max(level, HIGHEST + 1 if self.priority is None else self.priority)
        return ResourceRequest(
            compute_group or self.compute_group, level, timeout_seconds, self.name, self.max_per_second
        )


OWNER = User("", b"", (Grant(EVERY_DATABASE, ADMIN),))
ADMIN_ROLE = Role("admin", OWNER.grants, "Built in")


def make_resource_request(
    user: User, compute_group: str | None, priority: object, timeout_seconds: float | None
) -> ResourceRequest:
    """Checks the scheduling keywords of a call, and turns them into a request."""
    if timeout_seconds is not None and not 0 < timeout_seconds < 1e9:
        raise InputError(f"A timeout is a number of seconds above 0, not {timeout_seconds!r}.")
    return user.resource_request(compute_group or None, parse_priority(priority) if priority else None, timeout_seconds)


def new_token() -> str:
    return secrets.token_hex(8)


def _role(entries: Entries, name: str) -> Role:
    if name == ADMIN_ROLE.name:
        return ADMIN_ROLE
    if _ROLE_PREFIX + name not in entries:
        raise NotFoundError(f"There is no role {name}. SHOW ROLES lists them.")
    grants, comment = entries[_ROLE_PREFIX + name]
    return Role(name, tuple(Grant(*each) for each in grants), comment)


def _user(entries: Entries, name: str) -> User:
    if name not in entries or name.startswith(_ROLE_PREFIX):
        raise NotFoundError(f"There is no user {name}. SHOW ALL GRANTS lists them.")
    password_hash, grants, *rest = entries[name]
    user = User(name, password_hash, tuple(Grant(*each) for each in grants), *rest[:5])
    return user._replace(roles=tuple(_role(entries, each) for each in rest[5:]))


def _fields(user: User) -> tuple[Any, ...]:
    """As stored: without the user's name, and with only the names of its roles."""
    return (*user[1:-1], *(role.name for role in user.roles))


def _users(entries: Entries) -> list[User]:
    return [_user(entries, name) for name in sorted(entries) if not name.startswith(_ROLE_PREFIX)]


def all_users(snapshot: Snapshot) -> list[User]:
    return _users(read_register(snapshot, Register.USERS))


def all_roles(snapshot: Snapshot) -> list[Role]:
    entries = read_register(snapshot, Register.USERS)
    names = sorted(each.removeprefix(_ROLE_PREFIX) for each in entries if each.startswith(_ROLE_PREFIX))
    return [ADMIN_ROLE, *(_role(entries, name) for name in names)]


def find_user(snapshot: Snapshot, name: str) -> User | None:
    entries = read_register(snapshot, Register.USERS)
    return _user(entries, name) if name in entries and not name.startswith(_ROLE_PREFIX) else None


def find_again(snapshot: Snapshot, name: str, user_id: str) -> User | None:
    """A user as it is now, unless it has been dropped since. The owner of the folder has an empty name."""
    user = find_user(snapshot, name) if name else OWNER
    return user if user and user.id == user_id else None


def _check_name(kind: str, name: str) -> None:
    if not 0 < len(name) <= 64 or not name.isprintable() or ":" in name:
        raise InputError(f"A {kind}'s name has 1 to 64 printable characters, without a colon.")


def create_user(catalog: Catalog, name: str, password_hash: bytes, roles: Sequence[str] = ()) -> None:
    _check_name("user", name)
    user = User(name, password_hash, OWNER.grants if name == ROOT else (), id=new_token(), tenure=new_token())

    def add(entries: Entries) -> None:
        if name in entries:
            raise AlreadyExistsError(f"There is already a user named {name}. To change the password, use ALTER USER.")
        entries[name] = _fields(user._replace(roles=tuple(_role(entries, each) for each in roles)))

    change_register(catalog, Register.USERS, add)


def _store(entries: Entries, before: User, after: User) -> None:
    if after.name == ROOT and not set(OWNER.grants) <= set(after.grants):
        raise InputError("The user root cannot lose its grants.")
    if not set(before.all_grants) <= set(after.all_grants):
        after = after._replace(tenure=new_token())
    entries[after.name] = _fields(after)


def change_user(catalog: Catalog, name: str, change: Callable[[User], User | None]) -> None:
    """Replaces a user with what `change` returns. If it returns None, the user is dropped."""

    def apply(entries: Entries) -> None:
        user = _user(entries, name)
        if (changed := change(user)) is not None:
            _store(entries, user, changed)
        elif name == ROOT:
            raise InputError("The user root cannot be dropped.")
        else:
            del entries[name]

    change_register(catalog, Register.USERS, apply)


def change_membership(catalog: Catalog, name: str, roles: Sequence[str], *, is_revoked: bool) -> None:
    def apply(entries: Entries) -> None:
        user = _user(entries, name)
        named = {_role(entries, each) for each in roles}
        if is_revoked and (lacking := named - set(user.roles)):
            raise InputError(f"User {name} does not have the role {min(lacking).name}. See SHOW GRANTS FOR {name}.")
        held = set(user.roles) - named if is_revoked else set(user.roles) | named
        _store(entries, user, user._replace(roles=tuple(sorted(held))))

    change_register(catalog, Register.USERS, apply)


def create_role(catalog: Catalog, name: str, comment: str) -> None:
    _check_name("role", name)

    def add(entries: Entries) -> None:
        if _ROLE_PREFIX + name in entries or name == ADMIN_ROLE.name:
            raise AlreadyExistsError(f"There is already a role named {name}. Choose another name.")
        entries[_ROLE_PREFIX + name] = (), comment

    change_register(catalog, Register.USERS, add)


def change_role(catalog: Catalog, name: str, change: Callable[[Role], Role | None]) -> None:
    """Replaces a role with what `change` returns. If it returns None, the role is dropped."""
    if name == ADMIN_ROLE.name:
        raise InputError("The role admin is built in, and cannot be changed. Create another.")

    def apply(entries: Entries) -> None:
        role = _role(entries, name)
        changed = change(role)
        for user in _users(entries):
            held = (changed if each == role else each for each in user.roles)
            _store(entries, user, user._replace(roles=tuple(filter(None, held))))
        del entries[_ROLE_PREFIX + name]
        if changed is not None:
            entries[_ROLE_PREFIX + name] = changed[1:]

    change_register(catalog, Register.USERS, apply)
