"""Rows that were loaded while a transaction ran. If it is backdated, they have to end up on top of its own."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shoal.catalog import edits
from shoal.catalog.draft import Draft
from shoal.catalog.schema import AGGREGATE, DUPLICATE, UNIQUE
from shoal.catalog.service import Catalog
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import EMPTY_VERSION, Rows, Table
from shoal.editlog.errors import ConflictError
from shoal.recovery.paths import HomePaths
from shoal.storage.scan.tablets import plan_chunks, read_rows
from shoal.storage.write.rowset_writer import StagedRows


class Emptied(NamedTuple):
    """Partitions whose rows a transaction removes."""

    table: Table
    partitions: Rows | None  # None for all of them, even those that loads have yet to create
    is_recoverable: bool = False

    def as_of(self, snapshot: Snapshot) -> Rows:
        present = snapshot.partitions(self.table)
        return present if self.partitions is None else present[np.isin(present["id"], self.partitions["id"])]


def guards(catalog: Catalog, base: Snapshot, emptied: Sequence[Emptied]) -> list[edits.Edit]:
    """With these edits first, the catalog itself refuses to remove any rows other than those there now."""
    if not emptied:
        return []
    draft = Draft(catalog)
    for each in emptied:
        present = each.as_of(draft.base)
        draft.expect(each.table, present, no_others=each.partitions is None)
        if each.partitions is None:
            is_late = ~np.isin(present["id"], base.partitions(each.table)["id"])
            draft.drop_partitions(each.table, present[is_late], None, for_good=True)
    return draft.edits


def to_carry(
    base: Snapshot, now: Snapshot, emptied: Sequence[Emptied], overlaid: Sequence[StagedRows]
) -> dict[int, Rows]:
    """By table, the late rowsets that would be removed, or be hidden by `overlaid` rows with the same keys."""
    covered: dict[int, tuple[Table, Rows]] = {}
    for each in emptied:
        _, known = covered.get(each.table.id, (each.table, each.as_of(now)))
        covered[each.table.id] = each.table, np.union1d(known, each.as_of(now))
        if each.is_recoverable and each.table.schema.model == UNIQUE:
            _require_whole(base, now, each.table, each.as_of(now))
    for rows in overlaid:
        table = rows.router.table
        if table.schema.model == DUPLICATE:  # the order of its rows means nothing
            continue
        if rows.router.is_temporary and table.id not in covered:
            raise ConflictError("Rows may have been loaded into a temporary partition meanwhile. Try it again.")
        present = now.partitions(table)
        _, known = covered.get(table.id, (table, present[:0]))
        is_known = np.isin(present["id"], known["id"])
        is_written = np.isin(present["upper"], [upper for _, upper in rows.rowsets])
        if table.schema.model == AGGREGATE and len(_late_rowsets(base, now, table, present[is_written & ~is_known])):
            raise ConflictError("Rows that cannot be added up twice have been loaded meanwhile. Try it again.")
        covered[table.id] = table, present[is_known | is_written]
    late = {table.id: _late_rowsets(base, now, table, partitions) for table, partitions in covered.values()}
    return {table_id: rowsets for table_id, rowsets in late.items() if len(rowsets)}


def _require_whole(base: Snapshot, now: Snapshot, table: Table, partitions: Rows) -> None:
    """The rows that are set aside include those that late loads replace, unless a compaction has dropped them."""
    late_ids = _late_rowsets(base, now, table, partitions)["partition_id"]
    earlier = base.rowsets(table, partitions[np.isin(partitions["id"], late_ids)])
    if not np.isin(earlier["id"], now.rowsets(table, partitions)["id"]).all():
        raise ConflictError("Rows that were replaced meanwhile have been compacted away. Try it again.")


def _late_rowsets(base: Snapshot, now: Snapshot, table: Table, partitions: Rows) -> Rows:
    """What has been loaded into these partitions of `now` since `base`."""
    partitions = np.sort(partitions, order="id")
    seen = np.full(len(partitions), EMPTY_VERSION, np.uint64)
    before = base.partitions(table)
    _, places, places_before = np.intersect1d(partitions["id"], before["id"], return_indices=True)
    seen[places] = before["version"][places_before]
    rowsets = now.rowsets(table, partitions)
    late = rowsets[rowsets["first_version"] > seen[partitions["id"].searchsorted(rowsets["partition_id"])]]
    if (late["last_version"] - late["first_version"] + 1).sum() != (partitions["version"] - seen).sum():
        raise ConflictError("Rows that were loaded meanwhile have been merged with older ones. Try it again.")
    if len(late) and table.schema.model == UNIQUE:  # A compaction drops rows because of what the older files hold.
        retired = now.retired_since(base.position)  # These have no partition, so any of the table's counts.
        if not np.isin(retired["id"][retired["table_id"] == table.id], base.stored_rowsets(table.id)["id"]).all():
            raise ConflictError("Rows that were loaded meanwhile have been compacted. Try it again.")
    return late


def read_rowsets(paths: HomePaths, snapshot: Snapshot, table: Table, rowsets: Rows) -> Iterator[pa.RecordBatch]:
    """With every column, and with deletions, so that writing them again has the same effect."""
    for chunks in plan_chunks(paths, snapshot, table, rowsets, keeps_deletions=True).values():
        for rows in read_rows(chunks, table.schema.columns):
            yield from rows.to_batches()
