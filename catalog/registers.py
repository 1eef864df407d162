"""Small maps that belong to the home as a whole. The catalog keeps them, and leaves their meaning to an engine."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from typing import Any

from shoal.catalog import edits
from shoal.catalog.internals import state_of
from shoal.catalog.memory_cache import cached
from shoal.catalog.service import Catalog
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.state import REGISTER_BIT
from shoal.editlog import record
from shoal.editlog.errors import ConflictError, InputError

MAX_ENTRY_COUNT = 10_000

Entries = dict[str, Any]


class Register(IntEnum):
    USERS = 1
    BACKENDS = 2
    COMPUTE_GROUPS = 3
    FORMAT = 4
    ERASURE = 5
    GLOBAL_VARIABLES = 6
    JOBS = 7
    PAST = 8
    RESOURCES = 9
    STORAGE_POLICIES = 10
    LAKE_CATALOGS = 11


@cached(32 << 20, lambda entries, content: 10 * len(content))
def _decoded(content: bytes) -> Entries:
    return dict(record.decode(content)) if content else {}


def read_register(snapshot: Snapshot, register: Register) -> Entries:
    """Returns a register's entries, which are shared and must not be changed."""
    return _decoded(state_of(snapshot).blob(REGISTER_BIT | register))


def replacing_register(snapshot: Snapshot, register: Register, entries: Entries) -> edits.ReplaceRegister:
    """The edit for a commit that changes more than a register."""
    before = state_of(snapshot).blob(REGISTER_BIT | register)
    return edits.ReplaceRegister(register, zlib.crc32(before), record.encode(entries))


def change_register(catalog: Catalog, register: Register, change: Callable[[Entries], object]) -> None:
    """`change` alters a copy, and is called again if another change came first."""
    while True:
        before = state_of(catalog.snapshot()).blob(REGISTER_BIT | register)
        change(entries := dict(record.decode(before)) if before else {})
        if len(entries) > MAX_ENTRY_COUNT:
            raise InputError(f"A home holds up to {MAX_ENTRY_COUNT:,} {register.name.lower().replace('_', ' ')}.")
        with suppress(ConflictError):
            if (after := record.encode(entries)) != before:
                catalog.commit_edits(edits.ReplaceRegister(register, zlib.crc32(before), after))
            return
