"""Loads, in one phase or two. A label, and a task's key, are checked in the record that publishes the rows."""

from typing import Any

from shoal.catalog import edits
from shoal.catalog.apply.objects import live_table
from shoal.catalog.apply.rowsets import (
    check_current,
    link_rowset,
    partition_for,
    retire_file,
    retire_marks,
    retire_rowsets,
    retire_views,
    view_ids,
)
from shoal.catalog.apply.sources import note_sources
from shoal.catalog.checks import check_label, check_task_key
from shoal.catalog.queries import earlier_receipt, prepared_load, read_transaction, task_receipt, version_sum
from shoal.catalog.state import (
    NOT_COMMITTED,
    TEMPORARY,
    State,
    id_key,
    name_key,
    pair_key,
    partition_key,
    triple_key,
)
from shoal.catalog.values import AlreadyCommitted, Receipt, Status, Transaction
from shoal.editlog import record
from shoal.editlog.errors import (
    ConflictError,
    InputError,
    LabelError,
    TransactionAbortedError,
    TransactionExpiredError,
)


def _decline_if_done(state: State, table_id: int, task_key: str) -> None:
    if receipt := task_receipt(state, table_id, task_key):
        raise AlreadyCommitted(receipt)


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


def _check_targets(state: State, load: edits.CommitLoad, schema_version: int) -> list[tuple[Any, ...]]:
    if load.schema_version != schema_version:
        raise ConflictError("The table's columns changed while rows were being written to it.")
    partitions = [partition_for(state, load.table_id, rowset) for rowset in load.rowsets]
    if len(partitions) > 1 and min(len(set(partitions)), len({each.id for each in load.rowsets})) < len(partitions):
        raise InputError("A load has at most one rowset for each partition, and each has its own id.")
    if load.replaces:
        check_current(state, load.table_id, load.replaces)
    return partitions


def _publish_views(state: State, load: edits.CommitLoad, versions: dict[int, int], incarnation: int) -> None:
    present = view_ids(state, load.table_id)
    for view_id, rowset in load.view_rowsets:
        if view_id in present:
            link_rowset(state, view_id, rowset, (versions[rowset.partition_id],) * 2, 1, incarnation)
        else:
            retire_file(state, view_id, rowset.id, incarnation, rowset.file_bytes)


def _publish(
    state: State, load: edits.CommitLoad, partitions: list[tuple[Any, ...]], label_keys: list[bytes], incarnation: int
) -> Receipt:
    transaction_id, table_id, schema_version, labels, rowsets, replaces, task_key, view_rowsets, sources, partial = load
    for ref in replaces:
        retire_rowsets(state, triple_key(table_id, ref.partition_id, ref.last_version))
        retire_views(state, table_id, ref.partition_id)
        retire_marks(state, table_id, ref.partition_id)
    for rowset, (partition_id, lower, upper, buckets, version) in zip(rowsets, partitions, strict=True):
        if state.dropped.count and state.dropped.get(pair_key(table_id, partition_id)):
            state.dropped.put(pair_key(table_id, partition_id), TEMPORARY, lower, upper, buckets, version + 1)
        else:
            state.partitions.put(partition_key(table_id, upper), partition_id, lower, upper, buckets, version + 1)
        link_rowset(state, table_id, rowset, (version + 1, version + 1), schema_version, incarnation)
    if view_rowsets:
        _publish_views(state, load, {row[0]: row[-1] + 1 for row in partitions}, incarnation)
    if sources:
        note_sources(state, sources, transaction_id)
    if partial:
        retire_file(state, table_id, partial.file.id, incarnation, partial.file.file_bytes)
    if task_key:
        state.labels.put(
            name_key("task", table_id, task_key), table_id, transaction_id, 0, labels[0].rows, state.time_ms
        )
    for key, (_, content, rows) in zip(label_keys, labels, strict=True):
        state.labels.put(key, table_id, transaction_id, content, rows, state.time_ms)
    return Receipt(labels[0].name, transaction_id, labels[0].rows, state.time_ms)


def _admit(state: State, load: edits.CommitLoad) -> tuple[int, list[tuple[Any, ...]], list[bytes]]:
    table = live_table(state, load.table_id)
    if load.task_key:
        check_task_key(load.task_key)
        _decline_if_done(state, load.table_id, load.task_key)
    keys, stale = _check_labels(state, table.database_id, load)
    partitions = _check_targets(state, load, table.schema_version)
    for transaction_id in sorted(stale):
        abort_prepared(state, edits.AbortPrepared(transaction_id))
    return table.database_id, partitions, keys


def commit_load(state: State, load: edits.CommitLoad) -> Receipt:
    _, partitions, keys = _admit(state, load)
    if load.task_key:  # a loser will be told this label
        name, _, rows = load.labels[0]
        _finish(
            state,
            Transaction(load.transaction_id, name, load.table_id, Status.PREPARED, rows, 0, load.task_key),
            Status.COMMITTED,
        )
    return _publish(state, load, partitions, keys, state.incarnation)


def _prepare_again(state: State, load: edits.CommitLoad) -> None:
    if read_transaction(state, load.transaction_id).status != Status.PREPARED:
        raise ConflictError(f"Transaction {load.transaction_id} has ended meanwhile.")
    _check_targets(state, load, live_table(state, load.table_id).schema_version)
    database_id, earlier, incarnation = prepared_load(state, load.transaction_id)
    for owner_id, rowset in earlier.files:
        retire_file(state, owner_id, rowset.id, incarnation, rowset.file_bytes)
    state.replace_blob(load.transaction_id, record.encode((load.labels[0].name, database_id, load, state.incarnation)))


def prepare_load(state: State, edit: edits.PrepareLoad) -> None:
    load = edit.load
    if load.partial:
        load = load._replace(partial=load.partial._replace(version_sum=version_sum(state, load.table_id)))
    if edit.is_again:
        _prepare_again(state, load)
        return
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
    state.replace_blob(transaction.id, record.encode((transaction.label, transaction.task_key)))


def _status_now(state: State, transaction: Transaction) -> Status:
    is_overdue = transaction.status == Status.PREPARED and transaction.until_ms <= state.time_ms
    return Status.EXPIRED if is_overdue else transaction.status


def commit_prepared(state: State, edit: edits.CommitPrepared) -> Receipt:
    transaction = read_transaction(state, edit.transaction_id)
    what = f"Transaction {transaction.id} (label {transaction.label})"
    _decline_if_done(state, transaction.table_id, transaction.task_key)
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
    if load.partial and load.partial.version_sum != version_sum(state, load.table_id):
        raise InputError(f"{what} is a partial update of rows that may have changed. Commit it through the server.")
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
    for owner_id, rowset in load.files:
        retire_file(state, owner_id, rowset.id, incarnation, rowset.file_bytes)
    _finish(state, transaction, Status.EXPIRED if transaction.until_ms <= state.time_ms else Status.ABORTED)
