"""Edits that change a table in place, and the one that only states what its commit assumed."""

import zlib

from shoal.catalog import edits
from shoal.catalog.apply.objects import check_free, hold_schema_and_group, live_table
from shoal.catalog.apply.rowsets import retire_marks, retire_partition, retire_rowsets, view_ids
from shoal.catalog.apply.upkeep import forget_view, release_schema_and_group
from shoal.catalog.queries import read_group
from shoal.catalog.schema import check_bucket_count
from shoal.catalog.state import (
    COUNTER_BIT,
    REGISTER_BIT,
    ROWSETS,
    TEMPORARY,
    State,
    TableRow,
    id_key,
    name_key,
    pair_key,
    partition_key,
    rows_of,
    triple_key,
)
from shoal.catalog.values import DEAD_BIT, NO_GROUP, Partition
from shoal.editlog import record
from shoal.editlog.errors import ConflictError


def alter_table(state: State, edit: edits.AlterTable) -> None:
    _alter(state, live_table(state, edit.id), edit)


def replace_schema(state: State, edit: edits.ReplaceSchema) -> None:
    old = state.table_row(edit.id)
    if old is None:
        raise ConflictError("The table has been purged meanwhile.")
    _alter(state, old, edits.AlterTable(*edit, old.buckets, old.group_id, stops_loads=False))


def _alter(state: State, old: TableRow, edit: edits.AlterTable) -> None:
    check_bucket_count(edit.buckets)
    if old.schema_id != edit.old_schema_id:
        raise ConflictError("The table has been altered meanwhile.")
    if edit.group_id not in (old.group_id, NO_GROUP) and len(rows_of(state.rowsets, edit.id)):
        raise ConflictError("A table cannot take rows along into a colocate group, where their slots mean nothing.")
    schema_id = hold_schema_and_group(state, state.blob(edit.id).decode(), edit.schema, edit.buckets, edit.group_id)
    old_views = view_ids(state, edit.id)
    release_schema_and_group(state, old)
    if (edit.buckets, edit.group_id) != (old.buckets, old.group_id):
        state.placements.delete(id_key(edit.id))
    version = old.schema_version + edit.stops_loads
    new = old._replace(schema_id=schema_id, schema_version=version, group_id=edit.group_id, buckets=edit.buckets)
    state.tables.put(id_key(edit.id), *new)
    for view_id in sorted(set(old_views) ^ set(view_ids(state, edit.id))):
        if view_id in old_views:
            forget_view(state, view_id)
        else:
            state.put_blob(view_id, id_key(edit.id))


def rename_group(state: State, edit: edits.RenameGroup) -> None:
    group = read_group(state, edit.id)
    row = state.group_row(edit.id)
    assert row is not None
    state.names.put(check_free(state, "colocate group", row.database_id, edit.name), edit.id)
    state.names.delete(name_key("colocate group", row.database_id, group.name))
    state.replace_blob(edit.id, record.encode((edit.name, tuple(map(str, group.key_types)))))


def describe_partition(state: State, edit: edits.DescribePartition) -> None:
    state.replace_blob(edit.id, edit.detail)


def _next_version(state: State, edit: edits.ClearPartition | edits.RecyclePartition) -> Partition:
    """Returns the partition as it was."""
    live_table(state, edit.table_id)
    key = partition_key(edit.table_id, edit.upper)
    row = state.partitions.get(key)
    if row is None or row[0] != edit.id:
        raise ConflictError(f"Partition {edit.id} has been dropped meanwhile.")
    state.partitions.put(key, *row[:-1], row[-1] + 1)
    return Partition._make(row)


def clear_partition(state: State, edit: edits.ClearPartition) -> None:
    _next_version(state, edit)
    retire_partition(state, edit.table_id, edit.id)


def recycle_partition(state: State, edit: edits.RecyclePartition) -> None:
    """The partition keeps its id, so loads that are on their way to it still arrive."""
    old = _next_version(state, edit)
    if old.version > edit.version:
        retire_marks(state, edit.table_id, edit.id)
    for owner_id in (edit.table_id, edit.table_id | DEAD_BIT, *view_ids(state, edit.table_id)):
        rowsets = rows_of(state.rowsets, owner_id, edit.id)
        for version in rowsets["last_version"][rowsets["last_version"] > edit.version].tolist():
            retire_rowsets(state, triple_key(owner_id, edit.id, version))
        moved = rowsets[rowsets["last_version"] <= edit.version]
        moved["partition_id"] = edit.dropped_id
        state.rowsets.delete(pair_key(owner_id, edit.id))
        state.rowsets.insert_run(*ROWSETS.split(moved))
    state.dropped.put(
        pair_key(edit.table_id, edit.dropped_id), state.time_ms, old.lower, old.upper, old.buckets, edit.version
    )
    if detail := state.blob(edit.id):
        state.put_blob(edit.dropped_id, detail)


def drop_temporary(state: State, edit: edits.DropTemporary) -> None:
    key = pair_key(edit.table_id, edit.id)
    row = state.dropped.get(key)
    if row is None or row[0] != TEMPORARY:
        raise ConflictError(f"Partition {edit.id} is no longer a temporary one.")
    state.dropped.put(key, edit.dropped_ms, *row[1:])


def expect_partitions(state: State, edit: edits.ExpectPartitions) -> None:
    for upper, partition_id, version in edit.versions:
        row = state.partitions.get(partition_key(edit.table_id, upper))
        if row is None or (row[0], row[-1]) != (partition_id, version):
            raise ConflictError("Rows that this change read have changed meanwhile. Try it again.")
    if edit.id_sum is not None and edit.id_sum != int(rows_of(state.partitions, edit.table_id)["id"].sum()):
        raise ConflictError("The table's partitions have changed meanwhile. Try it again.")


def set_counter(state: State, edit: edits.SetCounter) -> None:
    live_table(state, edit.table_id)
    state.replace_blob(edit.table_id | COUNTER_BIT, edit.value.to_bytes(8, "little"))


def replace_register(state: State, edit: edits.ReplaceRegister) -> None:
    if zlib.crc32(state.blob(REGISTER_BIT | edit.register)) != edit.old_checksum:
        raise ConflictError("The register has changed meanwhile.")
    state.replace_blob(REGISTER_BIT | edit.register, edit.content)
