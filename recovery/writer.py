"""The one process that writes a home: takes the lock, recovers, and owns the log and the sequencer."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack

from catalog.edits import StartIncarnation
from catalog.sequencer import Sequencer
from editlog import disk
from editlog.errors import InputError
from editlog.lmdb_log import LmdbLog
from recovery.checkpointer import Checkpointer, CheckpointPolicy
from recovery.files import delete_files, orphan_files
from recovery.locks import WriterLock
from recovery.paths import HomePaths
from recovery.startup import create_home, is_home, recover


def new_incarnation() -> StartIncarnation:
    return StartIncarnation(secrets.randbelow(2**63 - 1) + 1)


class Writer:
    def __init__(
        self, paths: HomePaths, policy: CheckpointPolicy, now_ms: Callable[[], int], threads: int | None = None
    ) -> None:
        if paths.root.is_file():
            raise InputError(f"{paths.root} is a file, and a home is a folder. Choose another path.")
        self.on_checkpoint_due: Callable[[], None] = lambda: None
        with disk.writing(paths.root), ExitStack() as undo:
            if not paths.root.is_dir():
                disk.make_folder(paths.root)
            self._lock = WriterLock(paths)
            undo.callback(self._lock.release)
            if not is_home(paths):
                create_home(paths)
            state, self.recovered, reader = recover(paths, threads)
            self._log = LmdbLog(paths.meta, state.position)
            undo.callback(self._log.close)
            self.checkpointer = Checkpointer(paths, self._log, reader.home_id, self.recovered, policy, now_ms)
            self.sequencer = Sequencer(state, self._log, self._on_logged)
            if paths.writer.exists():
                # The last writer died, perhaps with files staged. Those of an earlier incarnation are not its
                # files: salvage left them behind, and only their owner may discard them.
                disk.sync(paths.root)
                orphans = orphan_files(paths, self.sequencer.snapshot())
                delete_files(paths, [file for file in orphans if file.incarnation == state.incarnation])
            self._lock.announce()
            if not state.incarnation:
                disk.sync(paths.root)  # the first start may have died between its rename and its sync
                [outcome] = self.sequencer.submit(now_ms(), [[new_incarnation()]])
                if isinstance(outcome, Exception):
                    raise outcome
            undo.pop_all()

    def close(self, *, has_staged_files: bool) -> None:
        self.sequencer.stop()
        try:
            self._log.close()
            if not self.sequencer.is_in_doubt and not has_staged_files:
                self._lock.withdraw()
        finally:
            self._lock.release()

    def _on_logged(self, size_bytes: int) -> None:
        if self.checkpointer.note_logged(size_bytes):
            self.on_checkpoint_due()
