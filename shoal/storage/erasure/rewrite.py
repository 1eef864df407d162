"""Writes tables and dictionaries again without some people, in one commit. So a kill leaves all of them, or none."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog import edits
from shoal.catalog.draft import Draft
from shoal.catalog.rowsets import rowset_refs
from shoal.catalog.schema import DUPLICATE, Column
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.sources import Fate
from shoal.catalog.values import Rows, Table
from shoal.recovery.paths import HomePaths
from shoal.storage.erasure.search import Holding, as_values
from shoal.storage.partitions.details import detail_of
from shoal.storage.scan.rowsets import plan_scan, scan
from shoal.storage.upkeep.dictionary_rebuild import stage_from_rows, stage_keeping
from shoal.storage.upkeep.merging import kept_rows, write_merged
from shoal.storage.views.compiled import dictionary_values
from shoal.storage.write.transaction import WriteTransaction
from shoal.types import arrow


def _runs(holding: Holding) -> list[Rows]:
    """The rowsets to write again. Those of a run become one."""
    schema, rowsets = holding.table.schema, holding.rowsets
    is_doomed = (holding.row_counts > 0) | holding.has_dropped_column
    if schema.model == DUPLICATE:
        return list(rowsets[is_doomed].reshape(-1, 1))
    # Rows merge first, or an older version would take an erased row's place. A view may keep old versions by itself.
    partition_ids = rowsets["partition_id"] if schema.views else rowsets["partition_id"][is_doomed]
    return [rowsets[rowsets["partition_id"] == each] for each in np.unique(partition_ids)]


def rewrite_rows(transaction: WriteTransaction, holding: Holding, texts: Sequence[str]) -> None:
    table, column = holding.table, holding.column
    values = as_values(texts, column.type) if column else None

    def without_them(rows: pa.Table) -> pa.Table:
        return rows.filter(pc.invert(pc.is_in(rows[column.name], value_set=values))) if column else rows

    paths, runs, replacements = transaction.home.paths, _runs(holding), []
    for done, run in enumerate(runs, 1):
        kept = kept_rows(paths, transaction.base, table, run)
        output = write_merged(paths, transaction.staging, transaction.base, run, table, kept, without_them)
        output = output._replace(dictionary_length=int(run["dictionary_length"].max()))
        replacements.append(edits.ReplaceRowset(table.id, rowset_refs(list(run)), output, keeps_views=False))
        transaction.progress(f"Rewriting {table.name}", done, len(runs))
    transaction.draft.add(*replacements)


def listing_partitions(snapshot: Snapshot, holding: Holding, texts: Sequence[str]) -> tuple[Rows, Rows]:
    """The LIST partitions that name the values: those that erasing can drop, and those that list others too."""
    table, column = holding.table, holding.column
    set_aside = (snapshot.set_aside(table, are_temporary=each) for each in (False, True))
    partitions = np.concatenate([snapshot.partitions(table), *set_aside])
    if column is None or not table.schema.is_list or column.id not in table.schema.listed_by:
        return partitions[:0], partitions[:0]
    at, values = table.schema.listed_by.index(column.id), set(arrow.stored_values(as_values(texts, column.type)))
    lists = [
        [each[at] in values for each in detail_of(snapshot, own).values or ()] for own in partitions["id"].tolist()
    ]
    has_any = np.array(list(map(any, lists)), np.bool_)
    is_droppable = has_any & np.array(list(map(all, lists)), np.bool_) & snapshot.is_live(table.id)
    return partitions[is_droppable], partitions[has_any & ~is_droppable]


def drop_partitions(draft: Draft, table: Table, partitions: Rows) -> None:
    is_live = np.isin(partitions["id"], draft.snapshot.partitions(table)["id"])
    draft.drop_partitions(table, partitions[is_live], Fate.KEPT_OUT, for_good=True)
    draft.purge(table, partitions[~is_live])


def empty_async_views(draft: Draft, table_ids: Collection[int]) -> list[int]:
    """A view that was filled from these tables may have the people under any name. Returns those to fill again."""
    views = draft.snapshot.tables_where(lambda each: each.source_ids, with_dropped=True)
    tainted, emptied_ids = set(table_ids), []
    while found := [each for each in views if not tainted.isdisjoint(each.schema.source_ids)]:
        for view in found:
            views.remove(view)
            tainted.add(view.id)
            if draft.snapshot.is_live(view.id):
                draft.clear(view, draft.snapshot.partitions(view))
                draft.alter(view, view.schema, stops_loads=True)  # With a new version, none of its stamps holds.
                emptied_ids.append(view.id)
            else:
                draft.add(edits.Purge(view.id, view.id))
    return emptied_ids


def users_of(snapshot: Snapshot, group_ids: Collection[int]) -> list[Table]:
    """The tables whose loads take slots or ids from these dictionaries."""
    members = [table for each in group_ids for table in snapshot.members(each, with_dropped=True)]
    return members + snapshot.tables_where(lambda each: set(each.dictionary_ids) & set(group_ids), with_dropped=True)


def _stored_rows(paths: HomePaths, snapshot: Snapshot, table: Table, columns: list[Column]) -> Iterator[pa.Table]:
    for pieces in plan_scan(paths, snapshot, snapshot.stored_rowsets(table.id)).values():
        yield from scan(pieces, columns)


def prune_dictionary(transaction: WriteTransaction, group_id: int) -> None:
    """Forgets every key that no stored row has, once the draft is committed."""
    snapshot = transaction.draft.snapshot
    if not len(snapshot.dictionary_segments(group_id)):
        return
    [table, *_] = users_of(snapshot, [group_id])
    if table.group_id == group_id:
        transaction.draft.add(stage_from_rows(transaction, snapshot, group_id))
        return
    kept = dictionary_values(table, group_id, partial(_stored_rows, transaction.home.paths, snapshot, table))
    transaction.draft.add(stage_keeping(transaction, snapshot, group_id, kept))
