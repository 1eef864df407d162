"""The one process that writes a home: takes the lock, recovers, and owns the log and the sequencer."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from shoal.catalog.edits import ReserveIds, StartIncarnation
from shoal.catalog.sequencer import Sequencer
from shoal.editlog import disk
from shoal.editlog.errors import InputError, LockedError
from shoal.editlog.lmdb_log import LmdbLog
from shoal.editlog.log import EditLog
from shoal.recovery.checkpointer import Checkpointer, CheckpointPolicy
from shoal.recovery.files import delete_files, orphan_files
from shoal.recovery.locks import Pin, WriterLock, announce_writer, describe_process, describe_writer
from shoal.recovery.paths import HomePaths
from shoal.recovery.replication import Replicated, read_marker, replicated_reader
from shoal.recovery.startup import create_home, is_home, recover

if TYPE_CHECKING:
    from shoal.editlog.zookeeper_log import Term


def new_incarnation() -> StartIncarnation:
    return StartIncarnation(secrets.randbelow(2**63 - 1) + 1)


def _elected(paths: HomePaths, marker: Replicated) -> "Term":
    reader = replicated_reader(paths, marker)
    from shoal.editlog.zookeeper_log import Term

    if (term := Term.begin(reader, describe_process())) is None:
        leader = (reader.zookeeper.read(f"{reader.folder}/leader") or b"another frontend").decode(errors="replace")
        raise LockedError(f"{paths.root} is being written by {leader}. Use --server, or open the home read-only.")
    return term


class Writer:
    """On one machine it holds a lock. Of a replicated home it holds a term, as a lock would stay with a hung leader."""

    def __init__(
        self,
        paths: HomePaths,
        policy: CheckpointPolicy,
        now_ms: Callable[[], int],
        threads: int | None = None,
        term: "Term | None" = None,
    ) -> None:
        if paths.root.is_file():
            raise InputError(f"{paths.root} is a file, and a home is a folder. Choose another path.")
        self.on_checkpoint_due: Callable[[], None] = lambda: None
        self._paths, self.term = paths, term
        with disk.writing(paths.root), ExitStack() as undo:
            if not paths.root.is_dir():
                disk.make_folder(paths.root)
            if (marker := read_marker(paths)) is None:
                undo.enter_context(WriterLock(paths))
                if not is_home(paths):
                    create_home(paths)
            else:
                self.term = term or _elected(paths, marker)
                undo.callback(self.term.resign)
                self.pin = Pin(paths)  # once deposed, its readers are not known to whoever deletes files
                undo.enter_context(self.pin)
            state, self.recovered, reader = recover(paths, threads)
            self._log = self._open_log(state.position)
            undo.callback(self._log.close)
            self.checkpointer = Checkpointer(paths, self._log, reader.home_id, self.recovered, policy, now_ms)
            self.sequencer = Sequencer(state, self._log, self._on_logged)
            if paths.writer.exists() or self.term:
                # The last writer died, perhaps with files staged. Those of an earlier incarnation are not its
                # files: salvage left them behind, and only their owner may discard them. Higher ids are a successor's.
                disk.sync(paths.root)
                orphans = orphan_files(paths, self.sequencer.snapshot())
                stale = (each for each in orphans if each.rowset_id < state.next_id or not self.term)
                delete_files(paths, [file for file in stale if file.incarnation == state.incarnation])
            announce_writer(paths)
            if not state.incarnation or self.term:  # a term's images must not be named as an earlier term's
                disk.sync(paths.root)  # the first start may have died between its rename and its sync
                [outcome] = self.sequencer.submit(
                    now_ms(), [[ReserveIds(0) if state.incarnation else new_incarnation()]]
                )
                if isinstance(outcome, Exception):
                    raise outcome
            self._held = undo.pop_all()

    def _open_log(self, position: int) -> EditLog:
        if self.term is None:
            return LmdbLog(self._paths.meta, position)
        from shoal.editlog.zookeeper_log import ZooKeeperLog

        return ZooKeeperLog(self.term, position)

    def move_pin(self) -> None:
        if self.term:
            self.pin.move(self.sequencer.snapshots.oldest_position())

    def close(self, *, has_staged_files: bool) -> None:
        self.sequencer.stop()
        with self._held:
            if (
                not self.sequencer.is_in_doubt
                and not has_staged_files
                and describe_writer(self._paths) == describe_process()
            ):
                self._paths.writer.unlink(missing_ok=True)

    def _on_logged(self, size_bytes: int) -> None:
        if self.checkpointer.note_logged(size_bytes):
            self.on_checkpoint_due()
