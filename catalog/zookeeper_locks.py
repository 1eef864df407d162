"""The same locks and notes as nodes in ZooKeeper: an ephemeral lock and Prepare, and a lasting Commit.

kazoo's own lock waits for as long as ZooKeeper is away, and may leave its node behind. This one does neither.
"""

import hashlib
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kazoo.exceptions import NodeExistsError, NoNodeError

from shoal.catalog.task_locks import WAIT_SECONDS, Locks, Notes
from shoal.editlog import failpoints
from shoal.editlog.errors import UnavailableError
from shoal.editlog.zookeeper import ZooKeeper

NOTE_SECONDS = 3600.0  # for which a Commit node is kept. The catalog remembers the task for as long as its label.
_FOLDER = "tasks"


class _NodeNotes(Notes):
    def __init__(self, zookeeper: ZooKeeper, stem: str) -> None:
        self._zookeeper, self._stem = zookeeper, stem
        self.has_prepare = False

    def record_prepare(self, transaction_id: int) -> int | None:
        self.has_prepare = True
        earlier = self._write(f"{self._stem}-prepare", transaction_id, is_ephemeral=True)
        return int(earlier) if earlier and earlier.isdigit() else None

    def record_commit(self, transaction_id: int) -> None:
        failpoints.reach("task.before_commit_node")
        with suppress(UnavailableError):  # the rows are in, whatever becomes of the note
            self._write(f"{self._stem}-commit", transaction_id, is_ephemeral=False)

    def _write(self, path: str, transaction_id: int, *, is_ephemeral: bool) -> bytes | None:
        earlier = None
        while True:
            with suppress(NodeExistsError):
                self._zookeeper.create(path, b"%d" % transaction_id, is_ephemeral=is_ephemeral)
                return earlier
            earlier = self._zookeeper.read(path)
            self._zookeeper.delete(path)


class ZooKeeperLocks(Locks):
    def __init__(self, zookeeper: ZooKeeper) -> None:
        super().__init__()
        self._zookeeper = zookeeper
        self._abandoned: set[str] = set()  # stems whose nodes this session could not delete

    @contextmanager
    def hold(self, name: str) -> Iterator[Notes]:
        digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()
        stem = f"{_FOLDER}/{digest[:2]}/{digest[2:32]}"  # no folder's listing may outgrow one packet
        with super().hold(stem):  # so a node of this session's is never another thread's
            notes = _NodeNotes(self._zookeeper, stem)
            self._abandoned.add(stem)
            self._acquire(f"{stem}-lock")
            try:
                yield notes
            finally:
                with suppress(UnavailableError):
                    self._release(stem, has_prepare=notes.has_prepare)

    def _acquire(self, path: str) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        is_changed = threading.Event()
        while time.monotonic() < deadline:
            is_changed.clear()
            with suppress(NodeExistsError):
                self._zookeeper.create(path, b"", is_ephemeral=True)
                return
            with suppress(NoNodeError):
                if self._zookeeper.owns(path, lambda event: is_changed.set()):  # a create whose reply was lost
                    return
                is_changed.wait(1)
        raise UnavailableError(f"Another attempt has held the lock for {WAIT_SECONDS:.0f} s. Try again.")

    def _release(self, stem: str, *, has_prepare: bool = True) -> None:
        paths = [f"{stem}-prepare", f"{stem}-lock"] if has_prepare else [f"{stem}-lock"]
        for path in paths:
            with suppress(NoNodeError):
                if self._zookeeper.owns(path):  # after an expiry it may be a rival's
                    self._zookeeper.delete(path)
        self._abandoned.discard(stem)

    def clean_up(self, now_seconds: float) -> None:
        for stem in self._abandoned.copy():
            with super().hold(stem):
                self._release(stem)
        for folder in (f"{_FOLDER}/{each}" for each in self._zookeeper.children(_FOLDER)):
            paths = [f"{folder}/{name}" for name in self._zookeeper.children(folder) if name.endswith("-commit")]
            for path, created_seconds in zip(paths, self._zookeeper.creation_times(paths), strict=True):
                if created_seconds < now_seconds - NOTE_SECONDS:
                    self._zookeeper.delete(path)
