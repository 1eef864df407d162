"""Edits that keep the catalog itself in order: ids, incarnations, and forgetting what is no longer needed."""

from shoal.catalog import edits
from shoal.catalog.apply.feeds import forget_feeds
from shoal.catalog.apply.objects import count_table
from shoal.catalog.apply.rowsets import retire_partition, retire_rowsets, view_ids
from shoal.catalog.queries import read_group
from shoal.catalog.schema import decode_schema
from shoal.catalog.state import COUNTER_BIT, LABELS, NOT_COMMITTED, State, TableRow, id_key, name_key, pair_key, rows_of
from shoal.catalog.values import DEAD_BIT, Status
from shoal.editlog.errors import ConflictError


def start_incarnation(state: State, edit: edits.StartIncarnation) -> None:
    state.incarnation = edit.incarnation


def reserve_ids(state: State, edit: edits.ReserveIds) -> None:
    state.next_id = max(state.next_id, edit.next_id)


def purge(state: State, edit: edits.Purge) -> None:
    if state.dropped.get(pair_key(edit.table_id, edit.id)) is None:
        raise ConflictError(f"Object {edit.id} has been recovered or purged meanwhile.")
    if edit.id == edit.table_id:
        _purge_table(state, edit.table_id)
    else:
        retire_partition(state, edit.table_id, edit.id)
        state.dropped.delete(pair_key(edit.table_id, edit.id))
        state.blobs.delete(id_key(edit.id))


def _purge_table(state: State, table_id: int) -> None:
    table = state.table_row(table_id)
    assert table is not None
    key = id_key(table_id)
    for partition_id, buckets in rows_of(state.partitions, table_id)[["id", "buckets"]].tolist():
        state.tablet_ranges.delete(id_key(partition_id + buckets))
        state.blobs.delete(id_key(partition_id))
    for owner_id in (*rows_of(state.dropped, table_id)["id"].tolist(), table_id | COUNTER_BIT):
        state.blobs.delete(id_key(owner_id))
    retire_rowsets(state, key)
    retire_rowsets(state, id_key(table_id | DEAD_BIT))
    for view_id in view_ids(state, table_id):
        forget_view(state, view_id)
    for relation in (state.partitions, state.placements, state.dropped, state.tables, state.blobs):
        relation.delete(key)
    for relation in (state.sources, state.samples, state.spans):
        relation.delete(key)
    forget_feeds(state, table_id)
    release_schema_and_group(state, table)


def forget_view(state: State, view_id: int) -> None:
    retire_rowsets(state, id_key(view_id))
    state.blobs.delete(id_key(view_id))


def release_schema_and_group(state: State, table: TableRow) -> None:
    held = decode_schema(state.blob(table.schema_id)).dictionary_ids
    if count_table(state.schemas, table.schema_id, -1) == 0:
        state.schemas.delete(id_key(table.schema_id))
        state.blobs.delete(id_key(table.schema_id))
    for group_id in (table.group_id, *held):
        if group := state.group_row(group_id):
            state.groups.put(id_key(group_id), *group._replace(table_count=group.table_count - 1))
        if group and group.table_count == 1:  # a group ends with its last table
            state.names.delete(name_key("colocate group", group.database_id, read_group(state, group_id).name))
            retire_rowsets(state, id_key(group_id))
            for relation in (state.groups, state.placements, state.blobs):
                relation.delete(id_key(group_id))


def forget_labels(state: State, edit: edits.ForgetLabels) -> None:
    labels = state.labels.scan(edit.low, edit.high)
    kept = labels[(labels["committed_ms"] >= edit.before_ms) | (labels["committed_ms"] == NOT_COMMITTED)]
    state.labels.delete_range(edit.low, edit.high)
    state.labels.insert_run(*LABELS.split(kept))


def forget_transactions(state: State, edit: edits.ForgetTransactions) -> None:
    transactions = state.transactions.scan()
    is_old = (transactions["status"] != Status.PREPARED) & (transactions["until_ms"] < edit.before_ms)
    for transaction_id in transactions["id"][is_old].tolist():
        state.transactions.delete(id_key(transaction_id))
        state.blobs.delete(id_key(transaction_id))


def forget_garbage(state: State, edit: edits.ForgetGarbage) -> None:
    stop = pair_key(edit.position, edit.id + 1)
    if state.cooled.count:
        for owner_id, rowset_id in state.garbage.scan(b"", stop)[["table_id", "id"]].tolist():
            state.cooled.delete(pair_key(owner_id, rowset_id))
    state.garbage.delete_range(b"", stop)


def forget_files(state: State, edit: edits.ForgetFiles) -> None:
    for position, rowset_id in edit.files:
        state.garbage.delete(pair_key(position, rowset_id))
