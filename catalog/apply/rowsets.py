"""Linking rowsets in and retiring them, and the edits that do only that: dictionary appends, compactions and views."""

from typing import Any

from shoal.catalog import edits
from shoal.catalog.apply.objects import live_table
from shoal.catalog.relation import successor
from shoal.catalog.schema import MAX_BUCKET_COUNT, UNIQUE, decode_schema
from shoal.catalog.state import (
    DICTIONARY_PARTITION,
    ENTRIES,
    TEMPORARY,
    State,
    id_key,
    pair_key,
    partition_key,
    rows_of,
    triple_key,
)
from shoal.catalog.values import DEAD_BIT
from shoal.editlog.errors import (
    ConflictError,
    InputError,
)

_ENTRY_KEY_BYTES, _ENTRY_VALUE_BYTES = ENTRIES.key.size, ENTRIES.value.size


def _check_rowset(state: State, table_id: int, rowset: edits.Rowset, buckets: int) -> None:
    if len(rowset.entries) * 2 != len(rowset.buckets) * _ENTRY_VALUE_BYTES:
        raise InputError(f"Rowset {rowset.id} does not have one entry for each of its buckets.")
    if int.from_bytes(rowset.buckets[-2:], "big") >= buckets:
        raise InputError(f"Rowset {rowset.id} names a bucket beyond the {buckets} of its partition.")
    if not rowset.buckets or not 0 < rowset.id < state.next_id:
        raise InputError(f"Rowset {rowset.id} has no entries, or an id that was never reserved.")
    if state.entries.first(pair_key(table_id, rowset.id), pair_key(table_id, rowset.id + 1)) is not None:
        raise InputError(f"Rowset {rowset.id} has been committed already. Make a new one for each load.")


def partition_for(state: State, table_id: int, rowset: edits.Rowset) -> tuple[Any, ...]:
    row = state.partitions.get(partition_key(table_id, rowset.partition_upper))
    if row is None or row[0] != rowset.partition_id:
        held = state.dropped.get(pair_key(table_id, rowset.partition_id))
        if held is None or held[0] != TEMPORARY:
            raise ConflictError(f"Partition {rowset.partition_id} was dropped while rows were being written to it.")
        row = (rowset.partition_id, *held[1:])
    _check_rowset(state, table_id, rowset, buckets=row[3])
    return row


def check_current(state: State, table_id: int, refs: tuple[edits.RowsetRef, ...]) -> list[tuple[Any, ...]]:
    rows = [state.rowsets.get(triple_key(table_id, ref.partition_id, ref.last_version)) for ref in refs]
    current = [row for row, ref in zip(rows, refs, strict=True) if row is not None and row[0] == ref.id]
    if len(current) != len(set(refs)) or len(current) != len(refs):
        raise ConflictError("A rowset that this commit replaces has been replaced meanwhile.")
    return current


def link_rowset(
    state: State, table_id: int, rowset: edits.Rowset, versions: tuple[int, int], schema_version: int, incarnation: int
) -> None:
    rowset_id, partition_id, _, rows, buckets, entries, file_bytes, tail_bytes, tail_checksum, dictionary_length = (
        rowset
    )
    state.rowsets.put(
        triple_key(table_id, partition_id, versions[1]),
        rowset_id, versions[0], incarnation, schema_version, dictionary_length, rows,
        file_bytes, tail_bytes, tail_checksum,
    )  # fmt: skip
    keys = bytearray(pair_key(table_id, rowset_id) + b"\0\0") * (len(buckets) // 2)
    keys[16::_ENTRY_KEY_BYTES], keys[17::_ENTRY_KEY_BYTES] = buckets[0::2], buckets[1::2]
    state.entries.insert_run(bytes(keys), entries)


def retire_file(state: State, table_id: int, rowset_id: int, incarnation: int, file_bytes: int) -> None:
    if file_bytes:
        state.garbage.put(pair_key(state.position, rowset_id), table_id, incarnation, state.time_ms)


def retire_rowsets(state: State, prefix: bytes) -> None:
    """Remove the rowsets whose keys begin so, and queue their files for deletion."""
    rowsets = state.rowsets.scan(prefix, successor(prefix))
    for table_id, rowset_id, incarnation, size in rowsets[["table_id", "id", "incarnation", "file_bytes"]].tolist():
        state.entries.delete(pair_key(table_id, rowset_id))
        if state.deleted.count:
            state.deleted.delete(pair_key(table_id, rowset_id))
        retire_file(state, table_id, rowset_id, incarnation, size)
    state.rowsets.delete(prefix)


def view_ids(state: State, table_id: int) -> list[int]:
    row = state.table_row(table_id)
    return [view.id for view in decode_schema(state.blob(row.schema_id)).views] if row else []


def retire_views(state: State, table_id: int, partition_id: int) -> None:
    """Rows have left a partition, and a view cannot take them out again."""
    for view_id in view_ids(state, table_id):
        retire_rowsets(state, pair_key(view_id, partition_id))


def is_unique(state: State, table_id: int) -> bool:
    row = state.table_row(table_id)
    return row is not None and decode_schema(state.blob(row.schema_id)).model == UNIQUE


def retire_partition(state: State, table_id: int, partition_id: int) -> None:
    """Removes a partition's rowsets, with its bitmaps and its views' rowsets."""
    for owner_id in (table_id, table_id | DEAD_BIT, *view_ids(state, table_id)):
        retire_rowsets(state, pair_key(owner_id, partition_id))


def retire_marks(state: State, table_id: int, partition_id: int) -> None:
    """Files of a UNIQUE table have changed, so which of their rows are dead has to be worked out again."""
    if is_unique(state, table_id):
        retire_rowsets(state, pair_key(table_id | DEAD_BIT, partition_id))


def append_dictionary(state: State, edit: edits.AppendDictionary) -> None:
    group = state.group_row(edit.group_id)
    if group is None or group.dictionary_length != edit.expected_length:
        raise ConflictError("The dictionary changed while new keys were being given their slots.")
    _check_rowset(state, edit.group_id, edit.segment, group.buckets)
    version = group.dictionary_version + 1
    length = group.dictionary_length + edit.segment.rows
    state.groups.put(id_key(edit.group_id), *group._replace(dictionary_version=version, dictionary_length=length))
    segment = edit.segment._replace(partition_id=DICTIONARY_PARTITION)
    link_rowset(state, edit.group_id, segment, (version, version), 1, state.incarnation)


def compact(state: State, edit: edits.Compact) -> None:
    table_id, refs, output, merged_rows = edit
    is_emptied = merged_rows > 0 and not output.buckets
    if group := state.group_row(table_id):
        _check_rowset(state, table_id, output, group.buckets)
        schema_version = 1
    else:
        schema_version = live_table(state, table_id).schema_version
        if not is_emptied:
            partition_for(state, table_id, output)
    inputs = check_current(state, table_id, refs)
    if not inputs or sum(row[5] for row in inputs) != output.rows + merged_rows:
        raise InputError("A compaction's output must have as many rows as its inputs.")
    versions = inputs[0][1], refs[-1].last_version
    covered = state.rowsets.scan(
        triple_key(table_id, output.partition_id, versions[0]),
        triple_key(table_id, output.partition_id, versions[1] + 1),
    )
    if covered["id"].tolist() != [ref.id for ref in refs]:
        raise InputError("A compaction's inputs must be neighbours in one partition, oldest first.")
    for ref in refs:
        retire_rowsets(state, triple_key(table_id, ref.partition_id, ref.last_version))
    if not is_emptied:
        link_rowset(state, table_id, output, versions, schema_version, state.incarnation)


def replace_rowset(state: State, edit: edits.ReplaceRowset) -> None:
    (_, first_version, _, schema_version, *_), *_ = check_current(state, edit.table_id, edit.old)
    if edit.output.buckets:
        _check_rowset(state, edit.table_id, edit.output, MAX_BUCKET_COUNT)
    for ref in edit.old:
        retire_rowsets(state, triple_key(edit.table_id, ref.partition_id, ref.last_version))
    partition_id, last_version, _ = edit.old[-1]
    if edit.output.buckets:
        output = edit.output._replace(partition_id=partition_id)
        link_rowset(state, edit.table_id, output, (first_version, last_version), schema_version, state.incarnation)
    retire_marks(state, edit.table_id, partition_id)
    if not edit.keeps_views:
        retire_views(state, edit.table_id, partition_id)


def discard_rowsets(state: State, edit: edits.DiscardRowsets) -> None:
    check_current(state, edit.table_id, edit.rowsets)
    for ref in edit.rowsets:
        state.rowsets.delete(triple_key(edit.table_id, ref.partition_id, ref.last_version))
        for relation in (state.entries, state.cooled, state.deleted):
            relation.delete(pair_key(edit.table_id, ref.id))
    table_id = edit.table_id & ~DEAD_BIT
    for partition_id in sorted({ref.partition_id for ref in edit.rowsets}):
        retire_views(state, table_id, partition_id)
        retire_marks(state, table_id, partition_id)
        if table_id != edit.table_id:  # Its deletions are undone, all of them, as only their sum is known.
            retire_rowsets(state, pair_key(edit.table_id, partition_id))
            for rowset_id in rows_of(state.rowsets, table_id, partition_id)["id"].tolist():
                state.deleted.delete(pair_key(table_id, rowset_id))


def cool_rowsets(state: State, edit: edits.CoolRowsets) -> None:
    check_current(state, edit.owner_id, edit.rowsets)
    for ref in edit.rowsets:
        state.cooled.put(pair_key(edit.owner_id, ref.id), edit.store_id)


def build_view(state: State, edit: edits.BuildView) -> None:
    (first, last), partition_id = edit.versions, edit.output.partition_id
    check_current(state, edit.source_id, edit.sources)
    low = triple_key(edit.view_id, partition_id, first)
    high = pair_key(edit.view_id, partition_id + 1)
    later = state.rowsets.scan(low, high)
    replaced, kept = later[later["last_version"] <= last], later[later["last_version"] > last]
    is_straddled = (kept["first_version"] <= last).any() or (replaced["first_version"] < first).any()
    if edit.view_id not in view_ids(state, edit.table_id) or is_straddled:
        raise ConflictError("The view has been dropped or rebuilt meanwhile.")
    marks = rows_of(state.rowsets, edit.source_id | DEAD_BIT, partition_id)
    if not is_unique(state, edit.table_id) and (marks["last_version"] > last).any():
        raise ConflictError("Rows have been deleted meanwhile.")
    for version in replaced["last_version"].tolist():
        retire_rowsets(state, triple_key(edit.view_id, partition_id, version))
    link_rowset(state, edit.view_id, edit.output, edit.versions, 1, state.incarnation)
