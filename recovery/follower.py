"""A read-only view of a home that another process may be writing."""

import threading
from collections.abc import Sequence

from shoal.catalog.edits import Edit
from shoal.catalog.internals import state_of
from shoal.catalog.sequencer import Outcome
from shoal.catalog.snapshot import OpenSnapshots, Snapshot
from shoal.editlog import disk
from shoal.editlog.errors import InputError, LogGapError
from shoal.recovery.locks import Pin
from shoal.recovery.paths import HomePaths
from shoal.recovery.startup import Tail, recover, replay, require_home


class Follower:
    def __init__(self, paths: HomePaths, threads: int | None = None) -> None:
        require_home(paths)
        self._paths = paths
        self._lock = threading.Lock()
        self._snapshots = OpenSnapshots()
        with disk.writing(paths.pins):
            self._pin: Pin | None = Pin(paths)
        try:
            state, self.recovered, self._reader = recover(paths, threads)
        except BaseException:
            self.close()
            raise
        self._newest = self._snapshots.take(state)
        self._pinned_position = 0

    def snapshot(self) -> Snapshot:
        """Includes every commit that was acknowledged before this call."""
        with self._lock:
            if self._pin is None:
                raise InputError("The home is closed. Open it again.")
            if self._reader.may_have_records(self._newest.position):
                state = state_of(self._newest).draft()
                try:
                    replay(state, self._reader.read(state.position), Tail())
                except LogGapError:  # this reader fell behind the trimmed log
                    state = recover(self._paths)[0]
                self._newest = self._snapshots.take(state)
            if (oldest := self._snapshots.oldest_position()) != self._pinned_position:
                self._pin.move(oldest)
                self._pinned_position = oldest
            return self._newest

    def submit(self, time_ms: int, commits: Sequence[Sequence[Edit]]) -> list[Outcome]:
        raise InputError(f"{self._paths.root} is open read-only. Open it without read_only to change it.")

    def close(self) -> None:
        with self._lock:
            if self._pin is not None:
                self._pin.release()
                self._pin = None
