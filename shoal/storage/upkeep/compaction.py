"""Merges small rowsets and dictionary segments, so that many loads leave few files, and drops dead rows."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import numpy as np

from shoal.catalog import edits
from shoal.catalog.draft import Draft
from shoal.catalog.rowsets import rowset_refs
from shoal.catalog.schema import DUPLICATE, UNIQUE
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import DEAD_BIT, EMPTY_VERSION, Rows, Table
from shoal.editlog import failpoints
from shoal.editlog.errors import CancelledError, ConflictError, NotFoundError
from shoal.native.allocators import give_back_memory
from shoal.recovery.periodic_task import PeriodicTask
from shoal.recovery.progress import Progress, silent
from shoal.recovery.store.table_files import FileId
from shoal.scheduling.job import Job
from shoal.storage.cache.disk_cache import open_cache
from shoal.storage.dead_rows.superseded import deletions
from shoal.storage.format.reader import forget_files
from shoal.storage.key_models import merges_on_read
from shoal.storage.merge_policy import (
    MAX_INPUT_BYTES,
    MIN_GARBAGE_ROWS,
    MIN_INPUT_COUNT,
    NO_COMPACTION,
    choose_inputs,
    choose_wasteful,
)
from shoal.storage.scan.live_rows import live_counts, may_have_dead_rows
from shoal.storage.scan.rowsets import plan_scan
from shoal.storage.upkeep.merging import stage_merged
from shoal.storage.upkeep.view_maintenance import ViewMaintainer
from shoal.storage.write.manager import TransactionManager
from shoal.storage.write.marking import Compacted, Marker
from shoal.storage.write.transaction import WriteTransaction

EAGER_COUNT = 64  # new rowsets of one partition that are not left until the next period
_PERIOD_SECONDS = 10.0
_MAX_ATTEMPT_COUNT = 5
_FORGOTTEN_AT_ONCE = 128  # retired files

Choice = Callable[[Snapshot, Rows], Rows]  # of neighbours to merge, among a partition's or a dictionary's rowsets


def _rowsets_of(snapshot: Snapshot, owner_id: int, lower: int, upper: int) -> Rows:
    if (table := snapshot.find_table_by_id(owner_id)) is None:
        return snapshot.dictionary_segments(owner_id)
    partitions = snapshot.partitions(table, lower, upper)
    return snapshot.rowsets(table, partitions[:1] if snapshot.is_live(owner_id) else partitions[:0])


def _marking(transaction: WriteTransaction, table: Table, compact: edits.Compact, threads: int) -> list[edits.Edit]:
    """The edits that keep a partition's bitmaps right through a compaction. The caller has the table's bitmaps."""
    base, partition_id = transaction.base, compact.output.partition_id
    rowsets = base.partition_rowsets(table.id, partition_id)
    draft = Draft(transaction.home, compact)
    if table.schema.model != UNIQUE and not len(draft.base.marks(table.id, partition_id)):
        return []
    compacted = Compacted(compact.output.id, int(rowsets["last_version"][-1]), compact.inputs[0].id == rowsets["id"][0])
    marker = Marker(transaction.home.paths, draft.snapshot, table, partition_id, threads)
    return marker.stage(transaction.staging, silent, compacted)


def _compact(
    transactions: TransactionManager,
    target: tuple[int, int, int],
    choose: Choice,
    job: Job,
    progress: Progress = silent,
    note_written: Callable[[int], None] = lambda row_count: None,
) -> Rows:
    """Commits one rowset for the chosen ones, which it returns.

    `target` is a group, or a table and a range within a partition. It raises `ConflictError` if it has to yield.
    """
    home, (owner_id, _, upper) = transactions.home, target
    holding_bitmaps = partial(transactions.shared.bitmaps.holding_alone, owner_id, progress)
    with ExitStack() as stack:
        table = home.snapshot().find_table_by_id(owner_id)
        if table and table.schema.model == DUPLICATE:  # A DELETE names rows by their places, which are to change.
            stack.enter_context(holding_bitmaps())
        transaction = stack.enter_context(transactions.begin(progress, job))
        base = transaction.base
        if not len(inputs := choose(base, _rowsets_of(base, *target))):
            return inputs
        output = stage_merged(home, transaction.staging, base, inputs, job, note_written)._replace(
            partition_id=int(inputs["partition_id"][0]),
            partition_upper=upper,
            dictionary_length=int(inputs["dictionary_length"].max()),
        )
        failpoints.reach("compaction.staged")
        table = base.find_table_by_id(owner_id)
        dropped_count = int(inputs["rows"].sum()) - output.rows
        if table is None or table.schema.model == DUPLICATE:  # The catalog then checks that no other row is missing.
            dropped_count = int(base.deleted_counts(inputs).sum())
        edit = edits.Compact(owner_id, rowset_refs(list(inputs)), output, dropped_count)
        if table and table.schema.model == UNIQUE:
            stack.enter_context(holding_bitmaps())
        transaction.commit(edit, *(_marking(transaction, table, edit, transactions.threads) if table else ()))
    if cache := open_cache(home.paths):  # Their files stay with the past, which is seldom read.
        for file in map(FileId.of, inputs):
            cache.remove(file.key)
    return inputs


def _wasteful(transactions: TransactionManager, snapshot: Snapshot, rowsets: Rows, most_bytes: float) -> Rows:
    paths = transactions.home.paths
    table = snapshot.find_table_by_id(int(rowsets["table_id"][0])) if len(rowsets) else None
    if table is None or rowsets["rows"].max() < MIN_GARBAGE_ROWS or not rowsets["file_bytes"].all():
        return rowsets[:0]
    if not may_have_dead_rows(snapshot, table, rowsets):
        return rowsets[:0]
    live = live_counts(paths, snapshot, table, rowsets)
    garbage = rowsets["rows"].astype(np.int64) - live
    for at in np.flatnonzero((garbage > live) & (garbage >= MIN_GARBAGE_ROWS)).tolist():
        tablets = plan_scan(paths, snapshot, rowsets[at : at + 1]).values()
        garbage[at] -= sum(len(deletions(table.schema, pieces)) for pieces in tablets)
    return choose_wasteful(rowsets, live, garbage, most_bytes)


class Compactor:
    """Works in the background, on what loads have touched. A load never waits for it, and it yields in any conflict."""

    def __init__(
        self, transactions: TransactionManager, views: ViewMaintainer, new_job: Callable[[], Job], *, background: bool
    ) -> None:
        self._transactions = transactions
        self._home = transactions.home
        self._views = views
        self._new_job = new_job
        transactions.shared.on_rowset = self.note
        self._touched: dict[tuple[int, int, int], int] = {}  # new rowsets since the last look
        self._has_looked: dict[int, bool] = {}  # for a backlog, by the id of a table that was queried
        self._lock, self._read_until = threading.Lock(), 0.0
        self._is_new = background
        self.indexed_table_ids: list[int] = []  # those that a BUILD INDEX is at work on
        self._position, self._retired = self._home.snapshot().position, set[FileId]()
        self._long_job: Job | None = None  # that writes a large file again, and that closing does not wait for
        self._task = PeriodicTask("compaction", self.run, _PERIOD_SECONDS)
        if background:
            self._task.start()

    def note(self, owner_id: int, lower: int, upper: int) -> None:
        """A partition of this table, or this group's dictionary, has a new rowset."""
        self._touched[owner_id, lower, upper] = count = self._touched.get((owner_id, lower, upper), 0) + 1
        if count % (MIN_INPUT_COUNT if time.monotonic() < self._read_until else EAGER_COUNT) == 0:
            self._task.wake()

    def note_query(self, table_ids: Iterable[int]) -> None:
        """Every query pays for every small file, so while there are queries, files are merged sooner."""
        self._read_until = time.monotonic() + _PERIOD_SECONDS
        for table_id in table_ids:
            self._has_looked.setdefault(table_id, False)

    def _note_backlog(self, table_id: int) -> None:
        """An earlier writer may have closed the home before it had merged all that it loaded."""
        self._has_looked[table_id], snapshot = True, self._home.snapshot()
        if (table := snapshot.find_table_by_id(table_id)) is None:
            return
        partitions = snapshot.partitions(table)
        rowsets = snapshot.rowsets(table, partitions)
        ids, counts = np.unique(rowsets["partition_id"][snapshot.cold_stores_of(rowsets) == 0], return_counts=True)
        for upper in partitions["upper"][np.isin(partitions["id"], ids[counts >= MIN_INPUT_COUNT])].tolist():
            self._touched.setdefault((table_id, upper - 1, upper), 0)

    def _note_unmarked(self) -> None:
        """An earlier writer may have died between a load and its marks. Every reader would work them out again."""
        snapshot, fields = self._home.snapshot(), ["partition_id", "last_version"]
        for table in snapshot.tables_where(lambda schema: schema.model == UNIQUE and not merges_on_read(schema)):
            if self._task.stopping.is_set():
                return
            partitions = snapshot.partitions(table)
            marked = snapshot.stored_rowsets(table.id | DEAD_BIT)[fields].tolist()
            behind = set(partitions[["id", "version"]][partitions["version"] > EMPTY_VERSION].tolist()) - set(marked)
            is_behind = np.isin(partitions["id"], [partition_id for partition_id, _ in behind])
            for upper in partitions["upper"][is_behind].tolist():
                self._touched.setdefault((table.id, upper - 1, upper), 0)

    def run(self) -> None:
        if self._is_new and not self._task.stopping.is_set():
            self._is_new = False
            self._note_unmarked()
        for table_id, has_looked in self._has_looked.copy().items():
            if not has_looked and not self._task.stopping.is_set():
                self._note_backlog(table_id)
        budget_bytes = MAX_INPUT_BYTES
        for target in self._touched.copy():
            with self._lock, suppress(CancelledError, NotFoundError):
                if self._touched.pop(target, None) is not None:
                    while budget_bytes > 0 and (merged_bytes := self._merge(*target)):
                        budget_bytes -= merged_bytes if self._task.stopping.is_set() else 0
                        if target in self._touched:  # loads are still arriving; let them gather
                            if 2 * merged_bytes > MAX_INPUT_BYTES:  # They bring more than a merge in each period.
                                self._task.wake()
                            break
        self._free_memory()

    def _free_memory(self) -> None:
        snapshot = self._home.snapshot()
        self._retired |= set(map(FileId.of, snapshot.retired_since(self._position)))
        self._position = snapshot.position
        if len(self._retired) >= _FORGOTTEN_AT_ONCE:
            forget_files(self._retired)
            self._retired = set()
            give_back_memory()

    @contextmanager
    def indexing(self, table_id: int) -> Iterator[None]:
        self.indexed_table_ids.append(table_id)
        try:
            yield
        finally:
            self.indexed_table_ids.remove(table_id)

    def compact_now(
        self,
        target: tuple[int, int, int],
        choose: Choice,
        job: Job,
        progress: Progress,
        note_written: Callable[[int], None] = lambda row_count: None,
    ) -> None:
        """Merges what a statement has asked for. The background waits meanwhile, so that neither's work is lost."""
        while not self._lock.acquire(timeout=0.1):
            progress("Waiting for another compaction", 0, None)
        try:
            for attempts_left in reversed(range(_MAX_ATTEMPT_COUNT)):
                try:
                    _compact(self._transactions, target, choose, job, progress, note_written)
                    break
                except ConflictError:
                    if not attempts_left:
                        raise
            with suppress(ConflictError):  # The view is being built anew.
                self._views.merge(*target)
        finally:
            self._lock.release()

    def close(self) -> None:
        self._task.stopping.set()
        if job := self._long_job:
            job.cancel()
        self._task.stop()
        if not self._home.is_replicated:  # In a replicated home the next leader is waiting.
            self._task.run_once()

    def _mergeable(self, snapshot: Snapshot, rowsets: Rows, target: tuple[int, int, int]) -> Rows:
        owner_id, lower, _ = target
        if (table := snapshot.find_table_by_id(owner_id)) is None:
            return rowsets
        if dict(table.schema.properties).get(NO_COMPACTION, "").lower() == "true":
            return rowsets[:0]
        if (horizon := self._transactions.shared.history.horizon(owner_id)) is None:
            return rowsets
        self.note(*target)  # the later ones have their turn when that transaction is over
        seen = horizon.partition_at(table, lower)
        earlier = rowsets[rowsets["last_version"] <= seen.version] if seen else rowsets[:0]
        # That transaction may still want the rows that the later ones have replaced.
        return rowsets[:0] if table.schema.model == UNIQUE and len(earlier) < len(rowsets) else earlier

    def _choose(self, target: tuple[int, int, int], job: Job, snapshot: Snapshot, rowsets: Rows) -> Rows:
        rowsets = self._mergeable(snapshot, rowsets, target)
        if len(inputs := choose_inputs(rowsets)):
            return inputs
        self._long_job = job
        most_bytes = MAX_INPUT_BYTES if self._task.stopping.is_set() else math.inf
        return _wasteful(self._transactions, snapshot, rowsets, most_bytes)

    def _mark(self, owner_id: int, lower: int, upper: int) -> None:
        """Small loads leave their marks to this, and DELETE the merging of its files."""
        snapshot = self._home.snapshot()
        table = snapshot.find_table_by_id(owner_id)
        if table is None or (partition := snapshot.partition_at(table, lower)) is None:
            return
        if table.schema.model == UNIQUE or len(snapshot.marks(owner_id, partition.id)) >= MIN_INPUT_COUNT:
            self._transactions.shared.mark(owner_id, [partition.id])

    def _merge(self, owner_id: int, lower: int, upper: int) -> int:
        """Returns the bytes merged."""
        target = owner_id, lower, upper
        if owner_id in self._views.busy_table_ids:  # a view is being built from these very rowsets
            self.note(*target)
            return 0
        if self._transactions.shared.bitmaps.is_shared(owner_id):  # Waiting for a DELETE would hold up other tables.
            self._touched.setdefault(target, 0)
            return 0
        job = self._new_job()
        try:
            self._mark(*target)
            inputs = _compact(self._transactions, target, partial(self._choose, target, job), job)
            if self._home.snapshot().is_live(owner_id):
                self._views.merge(*target)
        except ConflictError:
            self._touched.setdefault(target, 0)  # It is tried again in the next period.
            return 0
        finally:
            self._long_job = None
        return int(inputs["file_bytes"].sum())
