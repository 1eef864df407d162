"""Deletes the files that commits have retired, once nothing can need them, and packs the small ones until then."""

import shutil

import numpy as np

from shoal.catalog import edits
from shoal.catalog.expiry import Retention
from shoal.catalog.internals import state_of
from shoal.catalog.registers import Register, change_register, read_register
from shoal.catalog.service import Catalog
from shoal.catalog.values import DEAD_BIT, Rows
from shoal.editlog import failpoints
from shoal.recovery.cooling import delete_cold
from shoal.recovery.files import delete_files
from shoal.recovery.past.span import past_seconds
from shoal.recovery.paths import HomePaths
from shoal.recovery.reserve import is_full
from shoal.recovery.store.cold_stores import own_cold_stores
from shoal.recovery.store.parallel import in_parallel
from shoal.recovery.store.table_files import FileId
from shoal.recovery.writer import Writer

# The grace period is a courtesy to programs that read files by path. Safety rests on pins, so a flood of small
# loads need not keep more than this many files waiting.
MAX_WAITING_FILE_COUNT = 256
PACKED_FILE_BYTES = 256 << 10  # A larger file stays as it is.
_PACK_BYTES = 8 << 20


class GarbageCollector:
    def __init__(self, catalog: Catalog, writer: Writer, paths: HomePaths, retention: Retention) -> None:
        self._catalog, self._writer, self._paths, self._retention = catalog, writer, paths, retention
        self._packs_deleted_through = -1

    def run(self, now_ms: int, step_count: int | None, *, is_pressing: bool, skips_grace: bool = False) -> None:
        """`step_count` bounds the files that are deleted, and those that are packed.

        Unless it `is_pressing`, a cold store that has failed lately is not asked.
        """
        keeper = self._writer.checkpointer.keeper
        self._writer.move_pin()
        # On a full disk the space is worth more than the grace period, or a restore to before these files were retired.
        if is_urgent := self._paths.in_bucket is None and is_full(self._paths):
            keeper.give_up()
        garbage = state_of(self._catalog.snapshot()).garbage.scan()
        if not len(garbage) and not keeper.has_moved_on:
            return
        in_use_from = self._writer.oldest_position_in_use()
        earliest, fallback = keeper.reach()
        if keeper.has_moved_on:
            keeper.has_moved_on = in_use_from < earliest
            if (through := min(earliest, in_use_from)) != self._packs_deleted_through:
                self._paths.files.packs.delete_through(through)
                self._packs_deleted_through = through
        is_ripe = garbage["retired_ms"] <= now_ms - self._retention.garbage_seconds * 1000
        is_ripe[:-MAX_WAITING_FILE_COUNT] = True
        is_ripe |= is_urgent or skips_grace
        unused = garbage[np.logical_and.accumulate(is_ripe) & (garbage["position"] <= in_use_from)]
        is_doomed = is_urgent | (unused["position"] <= earliest)
        self._delete(unused[is_doomed][:step_count], is_pressing=is_pressing)
        held = unused[~is_doomed]
        self._hasten_checkpoints(held, fallback, now_ms)
        self._pack(held[held["position"] <= fallback], step_count)

    def _hasten_checkpoints(self, held: Rows, fallback: int, now_ms: int) -> None:
        """The two newest images hold some files, and only a checkpoint moves them, or the past's beginning, on."""
        checkpointer = self._writer.checkpointer
        newest_count = np.count_nonzero(held["position"] > fallback)
        if newest_count >= MAX_WAITING_FILE_COUNT:
            checkpointer.request()
        is_overdue = held["retired_ms"] < now_ms - past_seconds(self._catalog.snapshot()) * 1000
        if checkpointer.is_idle and (newest_count or is_overdue.any()):
            self._catalog.commit_edits(edits.ReserveIds(0))  # On an idle home, this lets the next image fall due.

    def _delete(self, doomed: Rows, *, is_pressing: bool) -> None:
        """A cold store that is away holds up only its own files."""
        store_ids, is_left = self._catalog.snapshot().cold_stores_of(doomed), np.zeros(len(doomed), np.bool_)
        for cold in own_cold_stores(self._paths.data) if store_ids.any() else ():
            if not delete_cold(self._paths, cold, doomed[store_ids == cold.id], is_pressing=is_pressing):
                is_left |= store_ids == cold.id
        if not len(doomed := doomed[~is_left]):
            return
        delete_files(self._paths, map(FileId.of, doomed))
        keys = doomed[["position", "id"]].tolist()
        self._catalog.commit_edits(edits.ForgetFiles(tuple(keys)) if is_left.any() else edits.ForgetGarbage(*keys[-1]))
        self._remove_folders(doomed)

    def _pack(self, held: Rows, step_count: int | None) -> None:
        """Each file is looked at once. The catalog notes how far that has got."""
        snapshot = self._catalog.snapshot()
        position, rowset_id = read_register(snapshot, Register.PAST).get("examined", (0, 0))
        fresh = held[(held["position"] > position) | ((held["position"] == position) & (held["id"] > rowset_id))]
        if len(fresh) < MAX_WAITING_FILE_COUNT // 2:
            return
        fresh = fresh[:step_count]
        warm = fresh[snapshot.cold_stores_of(fresh) == 0]
        contents: dict[int, bytes] = {}  # by place in `warm`
        size_bytes = 0
        for at, content in enumerate(in_parallel(self._content_if_small, map(FileId.of, warm))):
            if content is not None:
                contents[at] = content
                size_bytes += len(content)
            if contents and (size_bytes >= _PACK_BYTES or at == len(warm) - 1):
                self._write_pack(warm[list(contents)], list(contents.values()))
                contents, size_bytes = {}, 0
        examined = fresh[["position", "id"]][-1].tolist()
        change_register(self._catalog, Register.PAST, lambda entries: entries.update(examined=examined))

    def _content_if_small(self, file: FileId) -> bytes | None:
        """A file that is gone may be in a pack already, or be of the home that this one was restored from."""
        store = self._paths.files.store
        size_bytes = store.size_bytes(file.key)
        return None if size_bytes is None or size_bytes > PACKED_FILE_BYTES else store.get(file.key)

    def _write_pack(self, rows: Rows, contents: list[bytes]) -> None:
        files = list(map(FileId.of, rows))
        by_key = {file.key: content for file, content in zip(files, contents, strict=True)}
        rowset_ids = range(int(rows["id"].min()), int(rows["id"].max()) + 1)
        self._paths.files.packs.add(by_key, int(rows["position"].max()), rowset_ids)
        failpoints.reach("upkeep.packed")
        delete_files(self._paths, files)
        self._catalog.commit_edits(edits.ForgetFiles(tuple(rows[["position", "id"]].tolist())))
        self._remove_folders(rows)

    def _remove_folders(self, rows: Rows) -> None:
        for owner_id in np.unique(rows["table_id"]).tolist():
            if not state_of(self._catalog.snapshot()).blob(owner_id & ~DEAD_BIT):  # every table, group and view has one
                self._paths.files.remove_owner(owner_id)
                shutil.rmtree(self._paths.cache / str(owner_id), ignore_errors=True)
