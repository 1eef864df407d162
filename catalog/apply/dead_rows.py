"""Edits to the files that mark a partition's dead rows. Those are rowsets too, under `DEAD_BIT`, with its versions.

In a DUPLICATE table they are the only record of a DELETE. In a UNIQUE table they follow from the rows, and the newest
says up to which version that has been worked out.
"""

from shoal.catalog import edits
from shoal.catalog.apply.objects import live_table
from shoal.catalog.apply.rowsets import check_current, link_rowset, partition_for, retire_rowsets, retire_views
from shoal.catalog.queries import rowsets_digest
from shoal.catalog.state import DELETED, State, partition_key, rows_of, triple_key
from shoal.catalog.values import DEAD_BIT
from shoal.editlog.errors import ConflictError, InputError


def expect_rowsets(state: State, edit: edits.ExpectRowsets) -> None:
    if rowsets_digest(state, edit.table_id, edit.partition_id, edit.through_version) != edit.digest:
        raise ConflictError("The partition's files have changed meanwhile. Try it again.")


def mark_dead(state: State, edit: edits.MarkDead) -> None:
    owner_id, partition_id = edit.table_id | DEAD_BIT, edit.output.partition_id
    first, last = edit.versions
    marks = rows_of(state.rowsets, owner_id, partition_id)
    replaced = marks[marks["last_version"] >= first]
    if (replaced["first_version"] < first).any() or (replaced["last_version"] > last).any():
        raise InputError("A file of bitmaps must replace the newest of its partition, and each of them whole.")
    for version in replaced["last_version"].tolist():
        retire_rowsets(state, triple_key(owner_id, partition_id, version))
    if edit.output.id:
        link_rowset(state, owner_id, edit.output, edit.versions, 1, state.incarnation)


def delete_rows(state: State, edit: edits.DeleteRows) -> None:
    table_id, output, targets, counts = edit
    live_table(state, table_id)
    partition_id, lower, upper, buckets, version = partition_for(state, table_id, output)
    check_current(state, table_id, targets)
    state.partitions.put(partition_key(table_id, upper), partition_id, lower, upper, buckets, version + 1)
    link_rowset(state, table_id | DEAD_BIT, output, (version + 1, version + 1), 1, state.incarnation)
    for rowset_id, bucket, count in counts:
        key = DELETED.key.pack(table_id, rowset_id, bucket)
        [earlier_count] = state.deleted.get(key) or [0]
        state.deleted.put(key, earlier_count + count)
    retire_views(state, table_id, partition_id)
