"""Merges small rowsets, and small dictionary segments, so that many small loads leave few files."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import pyarrow as pa

from shoal.catalog import edits
from shoal.catalog.rowsets import rowset_refs
from shoal.catalog.schema import Column
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.snapshot_subset import SnapshotSubset
from shoal.catalog.values import Rows, Table
from shoal.editlog import failpoints
from shoal.editlog.errors import ConflictError, NotFoundError, UnavailableError
from shoal.recovery.paths import HomePaths
from shoal.recovery.periodic_task import PeriodicTask
from shoal.recovery.staging import Staging
from shoal.scheduling.job import Job
from shoal.storage.dictionary.slots import segment_columns, segment_groups
from shoal.storage.format import bloom
from shoal.storage.format.layout import stored_columns
from shoal.storage.format.reader import DataFile, read_footer, read_small_file
from shoal.storage.format.writer import row_groups, write_rowset
from shoal.storage.key_models import DUPLICATE, SEQUENCE, hidden_column
from shoal.storage.scan.rowsets import plan_scan, scan
from shoal.storage.upkeep.merge_policy import MAX_INPUT_BYTES, MIN_INPUT_COUNT, choose_inputs
from shoal.storage.upkeep.view_maintenance import ViewMaintainer
from shoal.storage.write.manager import TransactionManager
from shoal.storage.write.on_backend import Files, stage_remotely
from shoal.storage.write.transaction import WriteTransaction

EAGER_COUNT = 64  # new rowsets of one partition that are not left until the next period
_IN_MEMORY_ROWS = 20_000
_PERIOD_SECONDS = 10.0


def _rows_by_bucket(
    paths: HomePaths, snapshot: Snapshot, rowsets: Rows, columns: Sequence[Column]
) -> Iterator[tuple[int, Iterable[pa.Table]]]:
    plan = plan_scan(paths, snapshot, rowsets)
    if rowsets["rows"].sum() > _IN_MEMORY_ROWS:
        yield from ((bucket, scan(pieces, columns)) for bucket, pieces in plan.items())
        return
    unread: dict[DataFile, pa.Table] = {}  # a file's buckets come in order, so each takes from the front
    for bucket, pieces in plan.items():
        parts = []
        for file, own_groups in pieces:
            rows = unread[file] if file in unread else read_small_file(file, columns)
            count = sum(read_footer(file).metadata.row_group(each).num_rows for each in own_groups)
            parts.append(rows.slice(0, count))
            unread[file] = rows.slice(count)
        yield bucket, [pa.concat_tables(parts).combine_chunks()]


def write_merged(
    paths: HomePaths,
    staging: Staging,
    snapshot: Snapshot,
    inputs: Rows,
    table: Table | None,
    is_from_first: bool,
    select: Callable[[pa.Table], pa.Table] = lambda rows: rows,
) -> edits.Rowset:
    """`select` is given rows once they are merged, and returns those to keep."""
    owner_id = int(inputs["table_id"][0])
    columns = stored_columns(table) if table else segment_columns(snapshot.group_by_id(owner_id))

    def regroup(rows: Iterable[pa.Table]) -> Iterator[pa.Table]:
        if table is None:
            return segment_groups(pa.concat_tables(rows).sort_by("key"))
        # With a sequence, an older row may still arrive.
        return row_groups(rows, table, keeps_deletions=not is_from_first or bool(hidden_column(table.schema, SEQUENCE)))

    groups = (
        (bucket, each)
        for bucket, rows in _rows_by_bucket(paths, snapshot, inputs, columns)
        for each in filter(len, map(select, regroup(rows)))
    )
    filtered = bloom.filtered_columns(table.schema) if table else ()
    return write_rowset(staging, owner_id, columns, groups, filtered) or edits.Rowset(0, 0, 0, 0, b"", b"")


def _write_on_backend(
    subset: SnapshotSubset,
    inputs: Rows,
    table: Table,
    is_from_first: bool,
    paths: HomePaths,
    staging: Staging,
    job: Job,
) -> tuple[Files, edits.Rowset]:
    output = write_merged(paths, staging, subset.snapshot(), inputs, table, is_from_first)
    return [(table.id, output)] if output.file_bytes else [], output


def merge_rowsets(transaction: WriteTransaction, inputs: Rows, upper: int, job: Job, *, is_from_first: bool) -> None:
    """Commit one rowset for neighbours of one partition or dictionary, as the transaction's snapshot has them.

    A deletion is forgotten once nothing older can show through it.
    """
    home, staging, snapshot = transaction.home, transaction.staging, transaction.base
    owner_id = int(inputs["table_id"][0])
    table, output = snapshot.find_table_by_id(owner_id), None
    if table and job.dispatcher:
        subset = SnapshotSubset(snapshot, table, inputs["id"].tolist())
        write = partial(_write_on_backend, subset, inputs, table, is_from_first)
        with suppress(UnavailableError):  # Files must not pile up while the default group has no backend.
            output = stage_remotely(home, staging, job, write, [owner_id])
    if output is None:
        output = write_merged(home.paths, staging, snapshot, inputs, table, is_from_first)
    failpoints.reach("compaction.staged")
    output = output._replace(
        partition_id=int(inputs["partition_id"][0]),
        partition_upper=upper,
        dictionary_length=int(inputs["dictionary_length"].max()),
    )
    merged_rows = int(inputs["rows"].sum()) - output.rows if table and table.schema.model != DUPLICATE else 0
    transaction.commit(edits.Compact(owner_id, rowset_refs(list(inputs)), output, merged_rows))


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
        self._lock, self._read_until = threading.Lock(), 0.0
        self._task = PeriodicTask("compaction", self.run, _PERIOD_SECONDS)
        if background:
            self._task.start()

    def note(self, owner_id: int, lower: int, upper: int) -> None:
        """A partition of this table, or this group's dictionary, has a new rowset."""
        self._touched[owner_id, lower, upper] = count = self._touched.get((owner_id, lower, upper), 0) + 1
        if count % (MIN_INPUT_COUNT if time.monotonic() < self._read_until else EAGER_COUNT) == 0:
            self._task.wake()

    def note_query(self) -> None:
        """Every query pays for every small file, so while there are queries, files are merged sooner."""
        self._read_until = time.monotonic() + _PERIOD_SECONDS

    def run(self) -> None:
        with self._lock:
            budget_bytes = MAX_INPUT_BYTES
            for target in self._touched.copy():
                del self._touched[target]
                with suppress(ConflictError, NotFoundError):
                    while budget_bytes > 0 and (merged_bytes := self._merge(*target)):
                        budget_bytes -= merged_bytes if self._task.stopping.is_set() else 0
                        if target in self._touched:  # loads are still arriving; let them gather
                            break

    def close(self) -> None:
        self._task.stop()
        if not self._home.is_replicated:  # In a replicated home the next leader is waiting.
            self._task.run_once()

    def _mergeable(self, snapshot: Snapshot, owner_id: int, lower: int, upper: int) -> Rows:
        table = snapshot.find_table_by_id(owner_id)
        if table is None:
            return snapshot.dictionary_segments(owner_id)
        rowsets = snapshot.rowsets(table, snapshot.partitions(table, lower, upper)[:1])
        if (horizon := self._transactions.shared.history.horizon(owner_id)) is None:
            return rowsets
        self.note(owner_id, lower, upper)  # the later ones have their turn when that transaction is over
        seen = horizon.partition_at(table, lower)
        return rowsets[rowsets["last_version"] <= seen.version] if seen else rowsets[:0]

    def _merge(self, owner_id: int, lower: int, upper: int) -> int:
        """Returns the bytes merged."""
        if owner_id in self._views.busy_table_ids:  # a view is being built from these very rowsets
            self.note(owner_id, lower, upper)
            return 0
        with self._transactions.begin() as transaction:
            rowsets = self._mergeable(transaction.base, owner_id, lower, upper)
            if len(inputs := choose_inputs(rowsets)):
                merge_rowsets(transaction, inputs, upper, self._new_job(), is_from_first=bool(inputs[0] == rowsets[0]))
        if self._home.snapshot().is_live(owner_id):
            self._views.merge(owner_id, lower, upper)
        return int(inputs["file_bytes"].sum())
