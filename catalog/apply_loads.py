"""Edits that publish rowsets: loads in one or two phases, dictionary appends and compactions."""

from typing import Any

from catalog import edits
from catalog.apply_objects import live_table
from catalog.relation import successor
from catalog.state import (
    DICTIONARY_PARTITION,
    ENTRIES,
    NOT_COMMITTED,
    TEMPORARY,
    State,
    id_key,
    name_key,
    pair_key,
    partition_key,
    triple_key,
)
from catalog.values import AlreadyCommitted, Receipt, Status, Transaction
from editlog import record
from editlog.errors import (
    ConflictError,
    InputError,
    LabelError,
    NotFoundError,
    TransactionAbortedError,
    TransactionExpiredError,
)

MAX_LABEL_CHARACTERS = 128
_ENTRY_KEY_BYTES, _ENTRY_VALUE_BYTES = ENTRIES.key.size, ENTRIES.value.size


def check_label(name: str) -> None:
    if not 0 < len(name) <= MAX_LABEL_CHARACTERS or not name.isprintable():
        raise InputError(f"{name[:80]!r} cannot be a label. Use 1 to {MAX_LABEL_CHARACTERS} printable characters.")


def read_transaction(state: State, transaction_id: int) -> Transaction:
    row = state.transactions.get(id_key(transaction_id))
    if row is None:
        raise NotFoundError(f"There is no prepared load with transaction id {transaction_id}.")
    table_id, status, until_ms, rows = row
    label, *_ = record.decode(state.blob(transaction_id))
    return Transaction(transaction_id, label, table_id, Status(status), rows, until_ms)


def prepared_load(state: State, transaction_id: int) -> tuple[int, edits.CommitLoad, int]:
    """The database and the content of a prepared load, and the incarnation that named its files."""
    _, database_id, fields, incarnation = record.decode(state.blob(transaction_id))
    return database_id, edits.load_from_fields(fields), incarnation


def earlier_receipt(state: State, row: tuple[Any, ...], label: str, table_id: int, content: int) -> Receipt | None:
    """Judge a label's row against a new load: its receipt for a retry, None if the label is free, else an error."""
    owner_id, transaction_id, owner_content, rows, committed_ms = row
    owner = state.table_row(owner_id)
    if owner is None or not owner.live:  # the rows went with their table
        return None
    if committed_ms == NOT_COMMITTED:
        if read_transaction(state, transaction_id).until_ms <= state.time_ms:
            return None
        raise LabelError(f"Label {label} is held by prepared transaction {transaction_id}. Commit or abort that one.")
    if (owner_id, owner_content) != (table_id, content):
        raise LabelError(
            f"Label {label} was already used for {'other content' if owner_id == table_id else 'another table'} "
            f"(transaction {transaction_id}, {rows:,} rows). Give this load a label of its own."
        )
    return Receipt(label, transaction_id, rows, committed_ms, duplicate=True)


def _check_labels(state: State, database_id: int, load: edits.CommitLoad) -> tuple[list[bytes], set[int]]:
    """The labels' keys, and the stale prepared loads that must give them up."""
    keys: list[bytes] = []
    stale = set()
    for name, content, _ in load.labels:
        check_label(name)
        key = name_key("label", database_id, name)
        if (row := state.labels.get(key)) is not None:
            if receipt := earlier_receipt(state, row, name, load.table_id, content):
                raise ConflictError(f"Part {name} has been loaded meanwhile.") if keys else AlreadyCommitted(receipt)
            if row[-1] == NOT_COMMITTED:
                stale.add(row[1])
        keys.append(key)
    if not keys:
        raise InputError("A load needs a label.")
    return keys, stale


def _check_rowset(state: State, table_id: int, rowset: edits.Rowset, buckets: int) -> None:
    if len(rowset.entries) * 2 != len(rowset.buckets) * _ENTRY_VALUE_BYTES:
        raise InputError(f"Rowset {rowset.id} does not have one entry for each of its buckets.")
    if int.from_bytes(rowset.buckets[-2:], "big") >= buckets:
        raise InputError(f"Rowset {rowset.id} names a bucket beyond the {buckets} of its partition.")
    if not rowset.buckets or not 0 < rowset.id < state.next_id:
        raise InputError(f"Rowset {rowset.id} has no entries, or an id that was never reserved.")
    if state.entries.first(pair_key(table_id, rowset.id), pair_key(table_id, rowset.id + 1)) is not None:
        raise InputError(f"Rowset {rowset.id} has been committed already. Make a new one for each load.")


def _partition_for(state: State, table_id: int, rowset: edits.Rowset) -> tuple[Any, ...]:
    row = state.partitions.get(partition_key(table_id, rowset.partition_upper))
    if row is None or row[0] != rowset.partition_id:
        held = state.dropped.get(pair_key(table_id, rowset.partition_id))
        if held is None or held[0] != TEMPORARY:
            raise ConflictError(f"Partition {rowset.partition_id} was dropped while rows were being written to it.")
        row = (rowset.partition_id, *held[1:])
    _check_rowset(state, table_id, rowset, buckets=row[3])
    return row


def _check_current(state: State, table_id: int, refs: tuple[edits.RowsetRef, ...]) -> list[tuple[Any, ...]]:
    rows = [state.rowsets.get(triple_key(table_id, ref.partition_id, ref.last_version)) for ref in refs]
    current = [row for row, ref in zip(rows, refs, strict=True) if row is not None and row[0] == ref.id]
    if len(current) != len(set(refs)) or len(current) != len(refs):
        raise ConflictError("A rowset that this commit replaces has been replaced meanwhile.")
    return current


def _check_targets(state: State, load: edits.CommitLoad, schema_version: int) -> list[tuple[Any, ...]]:
    if load.schema_version != schema_version:
        raise ConflictError("The table's columns changed while rows were being written to it.")
    partitions = [_partition_for(state, load.table_id, rowset) for rowset in load.rowsets]
    if len(partitions) > 1 and min(len(set(partitions)), len({each.id for each in load.rowsets})) < len(partitions):
        raise InputError("A load has at most one rowset for each partition, and each has its own id.")
    if load.replaces:
        _check_current(state, load.table_id, load.replaces)
    return partitions


def _link_rowset(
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
        retire_file(state, table_id, rowset_id, incarnation, size)
    state.rowsets.delete(prefix)


def _publish(
    state: State, load: edits.CommitLoad, partitions: list[tuple[Any, ...]], label_keys: list[bytes], incarnation: int
) -> Receipt:
    transaction_id, table_id, schema_version, labels, rowsets, replaces = load
    for ref in replaces:
        retire_rowsets(state, triple_key(table_id, ref.partition_id, ref.last_version))
    for rowset, (partition_id, lower, upper, buckets, version) in zip(rowsets, partitions, strict=True):
        if state.dropped.count and state.dropped.get(pair_key(table_id, partition_id)):
            state.dropped.put(pair_key(table_id, partition_id), TEMPORARY, lower, upper, buckets, version + 1)
        else:
            state.partitions.put(partition_key(table_id, upper), partition_id, lower, upper, buckets, version + 1)
        _link_rowset(state, table_id, rowset, (version + 1, version + 1), schema_version, incarnation)
    for key, (_, content, rows) in zip(label_keys, labels, strict=True):
        state.labels.put(key, table_id, transaction_id, content, rows, state.time_ms)
    return Receipt(labels[0].name, transaction_id, labels[0].rows, state.time_ms)


def _admit(state: State, load: edits.CommitLoad) -> tuple[int, list[tuple[Any, ...]], list[bytes]]:
    table = live_table(state, load.table_id)
    keys, stale = _check_labels(state, table.database_id, load)
    partitions = _check_targets(state, load, table.schema_version)
    for transaction_id in sorted(stale):
        abort_prepared(state, edits.AbortPrepared(transaction_id))
    return table.database_id, partitions, keys


def commit_load(state: State, load: edits.CommitLoad) -> Receipt:
    _, partitions, keys = _admit(state, load)
    return _publish(state, load, partitions, keys, state.incarnation)


def prepare_load(state: State, edit: edits.PrepareLoad) -> None:
    load = edit.load
    if state.transactions.get(id_key(load.transaction_id)) is not None:
        raise LabelError(f"Transaction {load.transaction_id} has been prepared before. Plan the load again.")
    database_id, _, keys = _admit(state, load)
    for key, (_, content, rows) in zip(keys, load.labels, strict=True):
        state.labels.put(key, load.table_id, load.transaction_id, content, rows, NOT_COMMITTED)
    label = load.labels[0]
    state.transactions.put(id_key(load.transaction_id), load.table_id, Status.PREPARED, edit.until_ms, label.rows)
    state.put_blob(load.transaction_id, record.encode((label.name, database_id, load, state.incarnation)))


def _finish(state: State, transaction: Transaction, status: Status) -> None:
    state.transactions.put(id_key(transaction.id), transaction.table_id, status, state.time_ms, transaction.rows)
    state.replace_blob(transaction.id, record.encode((transaction.label,)))


def _status_now(state: State, transaction: Transaction) -> Status:
    is_overdue = transaction.status == Status.PREPARED and transaction.until_ms <= state.time_ms
    return Status.EXPIRED if is_overdue else transaction.status


def commit_prepared(state: State, edit: edits.CommitPrepared) -> Receipt:
    transaction = read_transaction(state, edit.transaction_id)
    what = f"Transaction {transaction.id} (label {transaction.label})"
    match _status_now(state, transaction):
        case Status.COMMITTED:
            raise AlreadyCommitted(
                Receipt(transaction.label, transaction.id, transaction.rows, transaction.until_ms, duplicate=True)
            )
        case Status.EXPIRED:
            raise TransactionExpiredError(f"{what} expired before it was committed. Load its rows again.")
        case Status.ABORTED:
            raise TransactionAbortedError(f"{what} was aborted. Load its rows again.")
    database_id, load, incarnation = prepared_load(state, transaction.id)
    partitions = _check_targets(state, load, live_table(state, load.table_id).schema_version)
    _finish(state, transaction, Status.COMMITTED)
    keys = [name_key("label", database_id, label.name) for label in load.labels]
    return _publish(state, load, partitions, keys, incarnation)


def abort_prepared(state: State, edit: edits.AbortPrepared) -> None:
    """Past the deadline, this is how a prepared load expires."""
    transaction = read_transaction(state, edit.transaction_id)
    if transaction.status == Status.COMMITTED:
        raise InputError(
            f"Transaction {transaction.id} (label {transaction.label}) is committed and cannot be aborted."
        )
    if transaction.status != Status.PREPARED:
        return
    database_id, load, incarnation = prepared_load(state, transaction.id)
    for label in load.labels:
        state.labels.delete(name_key("label", database_id, label.name))
    for rowset in load.rowsets:
        retire_file(state, load.table_id, rowset.id, incarnation, rowset.file_bytes)
    _finish(state, transaction, Status.EXPIRED if transaction.until_ms <= state.time_ms else Status.ABORTED)


def append_dictionary(state: State, edit: edits.AppendDictionary) -> None:
    group = state.group_row(edit.group_id)
    if group is None or group.dictionary_length != edit.expected_length:
        raise ConflictError("The dictionary changed while new keys were being given their slots.")
    _check_rowset(state, edit.group_id, edit.segment, group.buckets)
    version, length = group.dictionary_version + 1, group.dictionary_length + edit.segment.rows
    state.groups.put(id_key(edit.group_id), *group._replace(dictionary_version=version, dictionary_length=length))
    segment = edit.segment._replace(partition_id=DICTIONARY_PARTITION)
    _link_rowset(state, edit.group_id, segment, (version, version), 1, state.incarnation)


def compact(state: State, edit: edits.Compact) -> None:
    table_id, refs, output, merged_rows = edit
    is_emptied = merged_rows > 0 and not output.buckets
    if group := state.group_row(table_id):
        _check_rowset(state, table_id, output, group.buckets)
        schema_version = 1
    else:
        schema_version = live_table(state, table_id).schema_version
        if not is_emptied:
            _partition_for(state, table_id, output)
    inputs = _check_current(state, table_id, refs)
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
        _link_rowset(state, table_id, output, versions, schema_version, state.incarnation)


def discard_rowsets(state: State, edit: edits.DiscardRowsets) -> None:
    _check_current(state, edit.table_id, edit.rowsets)
    for ref in edit.rowsets:
        state.rowsets.delete(triple_key(edit.table_id, ref.partition_id, ref.last_version))
        state.entries.delete(pair_key(edit.table_id, ref.id))
