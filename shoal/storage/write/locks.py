"""The locks of one process's transactions. Queries take none.

A transaction takes them in this order: all of its files at once, a name that it is creating, all of its tables at
once, then one dictionary or counter at a time. So no two can wait for each other. A table's bitmaps may be claimed at
any point, since those who need them alone take no other lock and do not wait long.
"""

import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from shoal.editlog.errors import ConflictError
from shoal.recovery.progress import Progress

_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 2.0


class NamedLocks:
    """A lock for each name, which lasts while anyone wants it."""

    def __init__(self) -> None:
        self._locks: weakref.WeakValueDictionary[Hashable, threading.Lock] = weakref.WeakValueDictionary()
        self._guard = threading.Lock()

    @contextmanager
    def holding(self, *name: Hashable) -> Iterator[None]:
        with self._guard:
            lock = self._locks.setdefault(name, threading.Lock())
        with lock:
            yield


@dataclass(frozen=True, eq=False)
class Claim:
    """Loads share their tables with each other. Any other transaction has its tables to itself."""

    table_ids: frozenset[int]
    is_exclusive: bool

    def covers(self, other: "Claim") -> bool:
        return other.table_ids <= self.table_ids and (self.is_exclusive or not other.is_exclusive)

    def excludes(self, other: "Claim") -> bool:
        return (self.is_exclusive or other.is_exclusive) and not self.table_ids.isdisjoint(other.table_ids)

    def joined(self, other: "Claim | None") -> "Claim":
        if other is None:
            return Claim(self.table_ids, self.is_exclusive)
        return Claim(self.table_ids | other.table_ids, self.is_exclusive or other.is_exclusive)


class TableLocks:
    """Claims are granted in the order in which they were made, so a stream of loads cannot keep another waiting."""

    def __init__(self) -> None:
        self._claims: list[Claim] = []  # granted or waiting, oldest first
        self._changed = threading.Condition()

    def acquire(self, claim: Claim, while_waiting: Callable[[], None]) -> None:
        """`while_waiting` is called now and then, and may raise to give up."""
        with self._changed:
            self._claims.append(claim)
        try:
            while True:
                with self._changed:
                    if self._changed.wait_for(lambda: self._is_next(claim), _POLL_SECONDS):
                        return
                while_waiting()
        except BaseException:
            self.release(claim)
            raise

    @contextmanager
    def holding_alone(self, table_id: int, progress: Progress) -> Iterator[None]:
        """Raises `ConflictError` unless it gets the table soon, since later claims wait behind this one."""
        claim, deadline = Claim(frozenset({table_id}), is_exclusive=True), time.monotonic() + _PATIENCE_SECONDS

        def note_waiting() -> None:
            if time.monotonic() > deadline:
                raise ConflictError(
                    "Another write has the table, such as a DELETE in an open transaction. Try it again."
                )
            progress("Waiting for another write", 0, None)

        self.acquire(claim, note_waiting)
        try:
            yield
        finally:
            self.release(claim)

    def is_shared(self, table_id: int) -> bool:
        with self._changed:
            return any(table_id in each.table_ids and not each.is_exclusive for each in self._claims)

    def release(self, claim: Claim) -> None:
        with self._changed:
            self._claims.remove(claim)
            self._changed.notify_all()

    def _is_next(self, claim: Claim) -> bool:
        earlier = self._claims[: self._claims.index(claim)]
        return not any(claim.excludes(each) for each in earlier)
