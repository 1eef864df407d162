"""Users, as the catalog keeps them, and what each may do. Whoever opens a home's folder may do anything."""

import secrets
from collections.abc import Callable
from typing import NamedTuple

from shoal.catalog.registers import Entries, Register, change_register, read_register
from shoal.catalog.service import Catalog
from shoal.catalog.snapshot import Snapshot
from shoal.editlog.errors import AccessError, AlreadyExistsError, InputError, NotFoundError
from shoal.scheduling.job import ResourceRequest
from shoal.scheduling.priority_queues import DEFAULT_PRIORITY, HIGHEST, parse_priority

ROOT, EVERY_DATABASE = "root", "*"
PRIVILEGES = READ, LOAD, ADMIN = "read", "load", "admin"  # admin includes the others


class User(NamedTuple):
    name: str
    password_hash: bytes
    grants: tuple[tuple[str, str], ...] = ()  # a database's name, and a privilege
    compute_group: str | None = None
    priority: int | None = None  # the default, and the highest that it may ask for
    max_per_second: float | None = None
    id: str = ""  # tells the user from an earlier one of the same name
    tenure: str = ""  # is new with the user, and after each REVOKE

    def may(self, privilege: str, database: str = EVERY_DATABASE) -> bool:
        return any(on in (database, EVERY_DATABASE) and held in (privilege, ADMIN) for on, held in self.grants)

    def sees(self, database: str) -> bool:
        return any(on in (database, EVERY_DATABASE) for on, _ in self.grants)

    def require(self, privilege: str | None, database: str = EVERY_DATABASE) -> None:
        """Raises unless the user has the privilege on the database. With None, any privilege will do."""
        if not (self.sees(database) if privilege is None else self.may(privilege, database)):
            raise AccessError(
                f"Access denied: user {self.name} needs a grant. "
                f"Ask for GRANT {(privilege or READ).upper()} ON {database}.* TO {self.name}."
            )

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


OWNER = User("", b"", ((EVERY_DATABASE, ADMIN),))


def make_resource_request(
    user: User, compute_group: str | None, priority: object, timeout_seconds: float | None
) -> ResourceRequest:
    """Checks the scheduling keywords of a call, and turns them into a request."""
    if timeout_seconds is not None and not 0 < timeout_seconds < 1e9:
        raise InputError(f"A timeout is a number of seconds above 0, not {timeout_seconds!r}.")
    return user.resource_request(compute_group or None, parse_priority(priority) if priority else None, timeout_seconds)


def new_token() -> str:
    return secrets.token_hex(8)


def all_users(snapshot: Snapshot) -> list[User]:
    return [User(name, *fields) for name, fields in sorted(read_register(snapshot, Register.USERS).items())]


def find_user(snapshot: Snapshot, name: str) -> User | None:
    fields = read_register(snapshot, Register.USERS).get(name)
    return None if fields is None else User(name, *fields)


def create_user(catalog: Catalog, name: str, password_hash: bytes) -> None:
    if not 0 < len(name) <= 64 or not name.isprintable() or ":" in name:
        raise InputError("A user's name has 1 to 64 printable characters, without a colon.")
    user = User(name, password_hash, OWNER.grants if name == ROOT else (), id=new_token(), tenure=new_token())

    def add(entries: Entries) -> None:
        if name in entries:
            raise AlreadyExistsError(f"There is already a user named {name}. To change the password, use ALTER USER.")
        entries[name] = user[1:]

    change_register(catalog, Register.USERS, add)


def change_user(catalog: Catalog, name: str, change: Callable[[User], User | None]) -> None:
    """Replaces a user with what `change` returns. If it returns None, the user is dropped."""

    def apply(entries: Entries) -> None:
        if name not in entries:
            raise NotFoundError(f"There is no user {name}. SHOW ALL GRANTS lists them.")
        changed = change(User(name, *entries.pop(name)))
        if name == ROOT and not (changed and changed.may(ADMIN)):
            raise InputError("The user root cannot be dropped, or lose its grants.")
        entries.update({name: changed[1:]} if changed else {})

    change_register(catalog, Register.USERS, apply)
