"""Rebuilds a damaged dictionary. Nothing is lost with one, since every row is stored with both its key and its slot."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shoal.catalog import edits
from shoal.catalog.rowsets import rowset_refs
from shoal.catalog.snapshot import Snapshot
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
    """A slot that no row uses gets a NULL key, so that every other slot stays what it was."""
    paths, snapshot = transaction.home.paths, transaction.base
    for prepared in snapshot.prepared():  # its rows cannot be scanned, and their slots would be orphaned
        table = snapshot.find_table_by_id(prepared.table_id)
        if table and group_id in (table.group_id, *table.schema.dictionary_ids):
            transaction.draft.add(edits.AbortPrepared(prepared.id))
    group = snapshot.group_by_id(group_id)
    columns = segment_columns(group)
    names = [column.name for column in columns]
    members = [
        (table, plan_scan(paths, snapshot, snapshot.stored_rowsets(table.id)))
        for table in snapshot.members(group_id, with_dropped=True)
    ]

    def groups() -> Iterator[tuple[int, pa.Table]]:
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
            yield from ((bucket, each) for each in segment_groups(pa.concat_tables(found).sort_by(names[0])))

    output = write_rowset(transaction.staging, group_id, columns, groups())
    assert output is not None
    segments = rowset_refs(list(snapshot.dictionary_segments(group_id)))
    transaction.commit(*_views_given_up(snapshot, group_id), edits.Compact(group_id, segments, output))
