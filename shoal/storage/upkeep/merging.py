"""Writes some rowsets of a partition, or segments of a dictionary, as one, without their dead rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import pyarrow as pa

from shoal.catalog import edits
from shoal.catalog.schema import UNIQUE, Column
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.snapshot_subset import SnapshotSubset
from shoal.catalog.values import Rows, Table
from shoal.editlog.errors import UnavailableError
from shoal.recovery.home import Home
from shoal.recovery.paths import HomePaths
from shoal.recovery.staging import Staging
from shoal.scheduling.job import Job
from shoal.storage.cache.disk_cache import open_cache
from shoal.storage.dead_rows.key_index import KeyFinder
from shoal.storage.dead_rows.superseded import needed_deletions
from shoal.storage.dictionary.slots import segment_columns, segment_groups
from shoal.storage.format.layout import stored_columns
from shoal.storage.format.pieces import starts_of
from shoal.storage.format.reader import DataFile, read_small_file
from shoal.storage.format.writer import ROW_GROUP_BYTES, SORT_BYTES, row_groups, write_rowset
from shoal.storage.merge_policy import MAX_INPUT_BYTES
from shoal.storage.scan.live_rows import may_have_dead_rows, read_tablets
from shoal.storage.scan.rowsets import plan_scan, scan
from shoal.storage.write.on_backend import Files, stage_remotely
from shoal.types import arrow

_IN_MEMORY_ROWS = 20_000

Kept = dict[int, pa.BooleanArray]  # by bucket, beside the inputs' rows. A bucket that keeps all is left out.


def kept_rows(paths: HomePaths, snapshot: Snapshot, table: Table, inputs: Rows) -> Kept:
    """These neighbours' live rows, and the deletions that still hide a stored row."""
    if not may_have_dead_rows(snapshot, table, inputs):
        return {}
    finder = KeyFinder(table.schema, open_cache(paths)) if table.schema.model == UNIQUE else None
    first_version, last_version = int(inputs["first_version"][0]), int(inputs["last_version"][-1])
    kept = {}
    for bucket, tablet in read_tablets(paths, snapshot, table, int(inputs["partition_id"][0])).items():
        older = [each for each in tablet.pieces if each.file.version < first_version]
        own = [each for each in tablet.pieces if first_version <= each.file.version <= last_version]
        if (live := tablet.live(starts_of(older)[-1], starts_of(own)[-1])) is not None:
            is_kept = arrow.as_mask(live).copy()
            if finder is not None:
                is_kept[needed_deletions(finder, older, own)] = True
            kept[bucket] = pa.array(is_kept)
    return kept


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
        for piece in pieces:
            rows = unread[piece.file] if piece.file in unread else read_small_file(piece.file, columns)
            parts.append(rows.slice(0, piece.row_count))
            unread[piece.file] = rows.slice(piece.row_count)
        yield bucket, [pa.concat_tables(parts).combine_chunks()]


def _only(kept: pa.BooleanArray | None, parts: Iterable[pa.Table]) -> Iterator[pa.Table]:
    start = 0
    for rows in parts:
        own = rows if kept is None else rows.filter(kept.slice(start, len(rows)))
        start += len(rows)
        if len(own):
            yield own


def write_merged(
    paths: HomePaths,
    staging: Staging,
    snapshot: Snapshot,
    inputs: Rows,
    table: Table | None,
    kept: Kept,
    select: Callable[[pa.Table], pa.Table],
) -> edits.Rowset:
    """`select` is given rows once they are merged, and returns those to keep."""
    owner_id = int(inputs["table_id"][0])
    columns = stored_columns(table) if table else segment_columns(snapshot.group_by_id(owner_id))
    # Small files may decode to thirty times their size, and their merges run beside all other work.
    sort_bytes = ROW_GROUP_BYTES if inputs["file_bytes"].sum() <= MAX_INPUT_BYTES else SORT_BYTES

    def regroup(bucket: int, rows: Iterable[pa.Table]) -> Iterator[pa.Table]:
        if table is None:
            return segment_groups(pa.concat_tables(rows).sort_by("key"))
        if bucket in kept and not kept[bucket].true_count:
            return iter(())
        return row_groups(_only(kept.get(bucket), rows), table, is_one_file=len(inputs) == 1, sort_bytes=sort_bytes)

    groups = (
        (bucket, each)
        for bucket, rows in _rows_by_bucket(paths, snapshot, inputs, columns)
        for each in filter(len, map(select, regroup(bucket, rows)))
    )
    schema = table.schema if table else None
    return write_rowset(staging, owner_id, columns, groups, schema) or edits.Rowset(0, 0, 0, 0, b"", b"")


def _unless_cancelled(job: Job, rows: pa.Table) -> pa.Table:
    job.check()
    return rows


def _write_on_backend(
    subset: SnapshotSubset, inputs: Rows, table: Table, kept: Kept, paths: HomePaths, staging: Staging, job: Job
) -> tuple[Files, edits.Rowset]:
    output = write_merged(paths, staging, subset.snapshot(), inputs, table, kept, partial(_unless_cancelled, job))
    return [(table.id, output)] if output.file_bytes else [], output


def stage_merged(
    home: Home, staging: Staging, snapshot: Snapshot, inputs: Rows, job: Job, note_written: Callable[[int], None]
) -> edits.Rowset:
    """Writes it on a backend if there is one. Otherwise `note_written` is told how many rows are done."""
    written_count = 0

    def counted(rows: pa.Table) -> pa.Table:
        nonlocal written_count
        note_written(written_count := written_count + len(rows))
        return _unless_cancelled(job, rows)

    table = snapshot.find_table_by_id(int(inputs["table_id"][0]))
    kept = kept_rows(home.paths, snapshot, table, inputs) if table else {}
    if table and job.dispatcher:
        subset = SnapshotSubset(snapshot, table, inputs["id"].tolist())
        with suppress(UnavailableError):  # Files must not pile up while the default group has no backend.
            return stage_remotely(
                home, staging, job, partial(_write_on_backend, subset, inputs, table, kept), [table.id]
            )
    return write_merged(home.paths, staging, snapshot, inputs, table, kept, counted)
