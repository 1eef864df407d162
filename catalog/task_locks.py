"""Locks that put rival attempts in order, with the notes that their holders leave. No commit rests on one."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from shoal.editlog.errors import UnavailableError

WAIT_SECONDS = 20.0


class Notes:
    """What the holder of a task's lock tells later holders. Within one process, the catalog says it all."""

    def record_prepare(self, transaction_id: int) -> int | None:
        """Returns the attempt that was recorded before, if its note is still there."""
        return None

    def record_commit(self, transaction_id: int) -> None:
        pass


class Locks:
    """Within one process."""

    def __init__(self) -> None:
        self._locks: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()
        self._guard = threading.Lock()

    @contextmanager
    def hold(self, name: str) -> Iterator[Notes]:
        with self._guard:
            lock = self._locks.setdefault(name, threading.Lock())
        if not lock.acquire(timeout=WAIT_SECONDS):
            raise UnavailableError(f"Another attempt has held the lock for {WAIT_SECONDS:.0f} s. Try again.")
        try:
            yield Notes()
        finally:
            lock.release()

    def clean_up(self, now_seconds: float) -> None:
        """Remove old notes."""
