"""Edits that change a table in place, and the one that only states what its commit assumed."""

import zlib

from shoal.catalog import edits
from shoal.catalog.apply.objects import check_free, hold_schema_and_group, live_table
from shoal.catalog.apply.rowsets import retire_rowsets, retire_views, view_ids
from shoal.catalog.apply.upkeep import forget_view, release_schema_and_group
from shoal.catalog.queries import read_group
from shoal.catalog.schema import check_bucket_count
from shoal.catalog.state import COUNTER_BIT, REGISTER_BIT, State, id_key, name_key, pair_key, partition_key, rows_of
from shoal.catalog.values import NO_GROUP
from shoal.editlog import record
from shoal.editlog.errors import ConflictError


def alter_table(state: State, edit: edits.AlterTable) -> None:
    old = live_table(state, edit.id)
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
    group, row = read_group(state, edit.id), state.group_row(edit.id)
    assert row is not None
    state.names.put(check_free(state, "colocate group", row.database_id, edit.name), edit.id)
    state.names.delete(name_key("colocate group", row.database_id, group.name))
    state.replace_blob(edit.id, record.encode((edit.name, tuple(map(str, group.key_types)))))


def describe_partition(state: State, edit: edits.DescribePartition) -> None:
    state.replace_blob(edit.id, edit.detail)


def clear_partition(state: State, edit: edits.ClearPartition) -> None:
    live_table(state, edit.table_id)
    key = partition_key(edit.table_id, edit.upper)
    row = state.partitions.get(key)
    if row is None or row[0] != edit.id:
        raise ConflictError(f"Partition {edit.id} has been dropped meanwhile.")
    retire_rowsets(state, pair_key(edit.table_id, edit.id))
    retire_views(state, edit.table_id, edit.id)
    state.partitions.put(key, *row[:-1], row[-1] + 1)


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
