"""Writes a dictionary again, when it is damaged or has to forget keys.

Nothing is lost with a group's dictionary, since every row is stored with both its key and its slot.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog import edits
from shoal.catalog.rowsets import rowset_refs
from shoal.catalog.snapshot import Snapshot
from shoal.storage.dictionary import column_ids
from shoal.storage.dictionary.slots import segment_columns, segment_groups
from shoal.storage.format.layout import NO_SLOT, SLOT
from shoal.storage.format.writer import write_rowset
from shoal.storage.scan.rowsets import empty_rows, plan_scan, scan
from shoal.storage.write.transaction import WriteTransaction


def _views_given_up(snapshot: Snapshot, group_id: int) -> Iterator[edits.DiscardRowsets]:
    """Yields the edits that discard the views that use a column's dictionary.

    No row has its values beside their ids, so the views are built again, with new ids.
    """
    for table in snapshot.tables_where(lambda schema: group_id in schema.dictionary_ids, with_dropped=True):
        for view in table.schema.views:
            if group_id in view.dictionary_ids:
                yield edits.DiscardRowsets(view.id, rowset_refs(list(snapshot.stored_rowsets(view.id))))


def rebuild_dictionary(transaction: WriteTransaction, group_id: int) -> None:
    snapshot = transaction.base
    for prepared in snapshot.prepared():  # its rows cannot be scanned, and their slots would be orphaned
        table = snapshot.find_table_by_id(prepared.table_id)
        if table and group_id in (table.group_id, *table.schema.dictionary_ids):
            transaction.draft.add(edits.AbortPrepared(prepared.id))
    transaction.commit(*_views_given_up(snapshot, group_id), stage_from_rows(transaction, snapshot, group_id))


def _replacing(
    transaction: WriteTransaction, snapshot: Snapshot, group_id: int, entries: Iterable[tuple[int, pa.Table]]
) -> edits.Compact:
    """`entries` has every slot of each bucket."""
    columns = segment_columns(snapshot.group_by_id(group_id))
    groups = ((bucket, each) for bucket, own in entries for each in segment_groups(own.sort_by(columns[0].name)))
    output = write_rowset(transaction.staging, group_id, columns, groups)
    assert output is not None
    return edits.Compact(group_id, rowset_refs(list(snapshot.dictionary_segments(group_id))), output)


def stage_keeping(transaction: WriteTransaction, snapshot: Snapshot, group_id: int, kept: pa.Array) -> edits.Compact:
    """Writes a column's dictionary again with only these texts, which keep their ids."""
    columns, wanted = segment_columns(snapshot.group_by_id(group_id)), column_ids.by_bucket(kept.drop_null())

    def entries() -> Iterator[tuple[int, pa.Table]]:
        segments = snapshot.dictionary_segments(group_id)
        for bucket, pieces in plan_scan(transaction.home.paths, snapshot, segments).items():
            rows = pa.concat_tables(scan(pieces, columns))
            keys = pc.if_else(pc.is_in(rows[0], value_set=wanted[bucket]), rows[0], None)
            yield bucket, rows.set_column(0, rows.field(0), keys)

    return _replacing(transaction, snapshot, group_id, entries())


def stage_from_rows(transaction: WriteTransaction, snapshot: Snapshot, group_id: int) -> edits.Compact:
    """A slot that no row uses gets a NULL key, so that every other slot stays what it was."""
    paths = transaction.home.paths
    group = snapshot.group_by_id(group_id)
    columns = segment_columns(group)
    names = [column.name for column in columns]
    members = [
        (table, plan_scan(paths, snapshot, snapshot.stored_rowsets(table.id)))
        for table in snapshot.members(group_id, with_dropped=True)
    ]

    def entries() -> Iterator[tuple[int, pa.Table]]:
        for bucket, length in enumerate(snapshot.slot_counts(group).tolist()):
            is_unused = np.ones(length + 1, np.bool_)
            is_unused[NO_SLOT] = False
            found = [empty_rows(columns)]
            for table, plan in members:
                for rows in scan(plan.get(bucket, ()), [*table.schema.key_columns, SLOT]):
                    slots, firsts = np.unique(rows[SLOT.name].to_numpy(), return_index=True)
                    found.append(rows.take(firsts[is_unused[slots]]).rename_columns(names))
                    is_unused[slots] = False
            unused = np.flatnonzero(is_unused).astype(np.int32)
            found.append(pa.table([pa.nulls(len(unused), found[0].schema.types[0]), unused], names))
            yield bucket, pa.concat_tables(found)

    return _replacing(transaction, snapshot, group_id, entries())
