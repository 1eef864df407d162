"""Merges small rowsets, and small dictionary segments, so that many small loads leave few files."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from shoal.catalog import edits
from shoal.catalog.rowsets import rowset_refs
from shoal.catalog.schema import Column
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.snapshot_subset import Excerpt
from shoal.catalog.values import Rows, Table
from shoal.editlog import failpoints
from shoal.editlog.errors import ConflictError, NotFoundError, UnavailableError
from shoal.recovery.home import Home
from shoal.recovery.periodic_task import Chore
from shoal.scheduling.job import Job
from shoal.storage.dictionary.slots import segment_columns, segment_groups
from shoal.storage.format import bloom
from shoal.storage.format.layout import stored_columns
from shoal.storage.format.reader import DataFile, read_footer, read_small_file
from shoal.storage.format.writer import row_groups
from shoal.storage.key_models import DUPLICATE, SEQUENCE, hidden_column
from shoal.storage.partitions.details import WHOLE_TABLE
from shoal.storage.scan.rowsets import plan_scan, scan
from shoal.storage.write.on_backend import Allotment, Files, Workshop, stage_remotely
from shoal.storage.write.rowset_writer import stage_file, sync_folder

if TYPE_CHECKING:
    from shoal.storage.views.maintenance import ViewKeeper

MIN_INPUT_COUNT = 8
EAGER_COUNT = 64  # new rowsets of one partition that are not left until the next period
MAX_INPUT_COUNT = 256
MAX_INPUT_BYTES = 64 << 20  # of one merge, which also bounds what closing a home waits for
_IN_MEMORY_ROWS = 20_000
_PERIOD_SECONDS = 10.0


def choose_inputs(rowsets: Rows) -> Rows:
    """The newest rowsets, from the first that is no larger than all after it, once there are enough of them.

    A row's file thus doubles with each rewrite, which keeps both the rewrites and the files logarithmic in number.
    """
    rows = rowsets["rows"].astype(np.int64)
    later_rows = rows[::-1].cumsum()[::-1] - rows
    bytes_from_here = rowsets["file_bytes"][::-1].cumsum()[::-1]
    [starts] = np.nonzero((rows <= later_rows) & (bytes_from_here <= MAX_INPUT_BYTES))
    chosen = rowsets[starts[0] :] if len(starts) else rowsets[:0]
    return chosen[:MAX_INPUT_COUNT] if len(chosen) >= MIN_INPUT_COUNT and chosen["file_bytes"].all() else chosen[:0]


def _rows_by_bucket(
    home: Workshop, snapshot: Snapshot, rowsets: Rows, columns: Sequence[Column]
) -> Iterator[tuple[int, Iterable[pa.Table]]]:
    plan = plan_scan(home.paths, snapshot, rowsets)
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


def _write_merged(
    home: Workshop, snapshot: Snapshot, inputs: Rows, table: Table | None, is_from_first: bool, staged: list[Path]
) -> edits.Rowset:
    owner_id = int(inputs["table_id"][0])
    columns = stored_columns(table) if table else segment_columns(snapshot.group_by_id(owner_id))

    def regroup(rows: Iterable[pa.Table]) -> Iterator[pa.Table]:
        if table is None:
            return segment_groups(pa.concat_tables(rows).sort_by("key"))
        # With a sequence, an older row may still arrive.
        return row_groups(rows, table, keeps_deletions=not is_from_first or bool(hidden_column(table.schema, SEQUENCE)))

    groups = (
        (bucket, each) for bucket, rows in _rows_by_bucket(home, snapshot, inputs, columns) for each in regroup(rows)
    )
    filtered = bloom.filtered_columns(table.schema) if table else ()
    output = stage_file(home, owner_id, columns, groups, staged, filtered) or edits.Rowset(0, 0, 0, 0, b"", b"")
    sync_folder(staged)
    return output


def _write_on_backend(
    excerpt: Excerpt, inputs: Rows, table: Table, is_from_first: bool, allotment: Allotment, job: Job
) -> tuple[Files, edits.Rowset]:
    output = _write_merged(allotment, excerpt.snapshot(), inputs, table, is_from_first, [])
    return [(table.id, output)] * bool(output.file_bytes), output


def merge_rowsets(home: Home, snapshot: Snapshot, inputs: Rows, upper: int, job: Job, *, is_from_first: bool) -> None:
    """Neighbours of one partition or dictionary. A deletion is forgotten once nothing older can show through it."""
    owner_id = int(inputs["table_id"][0])
    table = snapshot.table_by_id(owner_id) if snapshot.state.table_row(owner_id) else None
    with home.staging() as staged:
        output = None
        if table and job.dispatcher:
            write = partial(
                _write_on_backend, Excerpt(snapshot, table, inputs["id"].tolist()), inputs, table, is_from_first
            )
            with suppress(UnavailableError):  # files must not pile up while the default group has no backend
                output = stage_remotely(home, job, write, [owner_id], staged)
        if output is None:
            output = _write_merged(home, snapshot, inputs, table, is_from_first, staged)
        failpoints.reach("compaction.staged")
        output = output._replace(
            partition_id=int(inputs["partition_id"][0]),
            partition_upper=upper,
            dictionary_length=int(inputs["dictionary_length"].max()),
        )
        merged_rows = int(inputs["rows"].sum()) - output.rows if table and table.schema.model != DUPLICATE else 0
        home.commit_edits(edits.Compact(owner_id, rowset_refs(list(inputs)), output, merged_rows))
        staged.clear()


class Compactor:
    """Works in the background, on what loads have touched. A load never waits for it, and it yields in any conflict."""

    def __init__(self, home: Home, views: "ViewKeeper", new_job: Callable[[], Job], *, background: bool = True) -> None:
        self._home, self._views, self._new_job = home, views, new_job
        views.on_dictionary_grown = lambda group_id: self.note(group_id, *WHOLE_TABLE)
        self._touched: dict[tuple[int, int, int], int] = {}  # new rowsets since the last look
        self._lock, self._read_until = threading.Lock(), 0.0
        self._chore = Chore("compaction", self.run, _PERIOD_SECONDS)
        if background:
            self._chore.start()

    def note(self, owner_id: int, lower: int, upper: int) -> None:
        """A partition of this table, or this group's dictionary, has a new rowset."""
        self._touched[owner_id, lower, upper] = count = self._touched.get((owner_id, lower, upper), 0) + 1
        if count % (MIN_INPUT_COUNT if time.monotonic() < self._read_until else EAGER_COUNT) == 0:
            self._chore.wake()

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
                        budget_bytes -= merged_bytes if self._chore.stopping.is_set() else 0
                        if target in self._touched:  # loads are still arriving; let them gather
                            break

    def close(self) -> None:
        self._chore.stop()
        if not self._home.is_replicated:  # there, the next leader is waiting
            self._chore.run_once()

    @staticmethod
    def _rowsets(snapshot: Snapshot, owner_id: int, lower: int, upper: int) -> Rows:
        if snapshot.state.table_row(owner_id) is None:
            return snapshot.dictionary_segments(owner_id)
        table = snapshot.table_by_id(owner_id)
        return snapshot.rowsets(table, snapshot.partitions(table, lower, upper)[:1])

    def _merge(self, owner_id: int, lower: int, upper: int) -> int:
        snapshot = self._home.snapshot()
        rowsets = self._rowsets(snapshot, owner_id, lower, upper)
        inputs = choose_inputs(rowsets)
        if owner_id in self._views.busy_table_ids:  # a view is being built from these very rowsets
            self.note(owner_id, lower, upper)
            return 0
        if len(inputs):
            merge_rowsets(
                self._home, snapshot, inputs, upper, self._new_job(), is_from_first=bool(inputs[0] == rowsets[0])
            )
        if snapshot.state.table_row(owner_id):
            self._views.tend(owner_id, lower, upper)
        return int(inputs["file_bytes"].sum())
