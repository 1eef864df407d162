"""The rows that a load adds to its table's views. They are staged beside its own, for the same commit."""

from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa

from shoal.catalog.edits import Rowset
from shoal.catalog.rowsets import unpack_entries
from shoal.catalog.schema import View
from shoal.catalog.values import Table
from shoal.editlog.errors import CancelledError, InputError
from shoal.recovery.progress import Progress
from shoal.recovery.staging import Staging
from shoal.scheduling.threads import run_fragments
from shoal.storage.format.reader import DataFile
from shoal.storage.partitions.details import Range
from shoal.storage.scan.tablets import Chunk, RowGroup

_PARALLEL_ROWS = 20_000


class ViewRowset(NamedTuple):
    view_id: int
    within: Range
    rowset: Rowset


def _staged_tablets(staging: Staging, table: Table, rowset: Rowset) -> dict[int, list[Chunk]]:
    file = DataFile(
        staging.store, staging.file(table.id, rowset.id), rowset.file_bytes, rowset.tail_bytes, rowset.tail_checksum
    )
    buckets, entries = unpack_entries(rowset)
    ends = entries["row_groups"].cumsum().tolist()
    spans = zip(buckets.tolist(), [0, *ends], ends, strict=False)
    return {bucket: [RowGroup(file, at) for at in range(start, stop)] for bucket, start, stop in spans}


def stage_views(
    staging: Staging,
    table: Table,
    rowsets: dict[Range, Rowset],
    encode: Callable[[int, pa.Array], pa.Array],
    threads: int,
    progress: Progress,
    *,
    may_refuse: bool,
) -> list[ViewRowset]:
    """Writes the views' rowsets for a load.

    If a view cannot take a row, the load fails when `may_refuse` is set. Otherwise the view goes without that
    partition, and is not used there.
    """
    from shoal.storage.views.build import Builder  # most tables have no view, and its kernels are slow to import

    work = [(view, within) for within in rowsets for view in table.schema.views if not view.failure]
    done, total = 0, sum(rowsets[within].rows for _, within in work)

    def count(row_count: int) -> None:
        nonlocal done
        done += row_count
        progress("Updating views", done, total)

    def build(each: tuple[View, Range]) -> ViewRowset | None:
        view, within = each
        tablets = _staged_tablets(staging, table, rowsets[within])
        try:
            return ViewRowset(view.id, within, Builder(staging, table, view, encode).from_table(tablets, count))
        except InputError as error:
            if may_refuse or isinstance(error, CancelledError):
                raise
            return None

    return [each for each in run_fragments(build, work, threads if total > _PARALLEL_ROWS else 1) if each]
