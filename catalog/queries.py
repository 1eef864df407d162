"""Look-ups in a state that both edits and snapshots need."""

import hashlib
from typing import Any

from shoal.catalog import edits
from shoal.catalog.column_type import parse_type
from shoal.catalog.state import NOT_COMMITTED, State, id_key, name_key, rows_of
from shoal.catalog.values import DEAD_BIT, Group, Receipt, Status, Transaction
from shoal.editlog import record
from shoal.editlog.errors import ConflictError, LabelError, NotFoundError


def read_transaction(state: State, transaction_id: int) -> Transaction:
    row = state.transactions.get(id_key(transaction_id))
    if row is None:
        raise NotFoundError(f"There is no prepared load with transaction id {transaction_id}.")
    table_id, status, until_ms, rows = row
    label, *more = record.decode(state.blob(transaction_id))
    task_key = edits.load_from_fields(more[1]).task_key if status == Status.PREPARED else "".join(more)
    return Transaction(transaction_id, label, table_id, Status(status), rows, until_ms, task_key)


def task_receipt(state: State, table_id: int, task_key: str) -> Receipt | None:
    """The winner's, if the task is done. Keys are kept among the labels, and expire with them."""
    if not task_key or (row := state.labels.get(name_key("task", table_id, task_key))) is None:
        return None
    _, transaction_id, _, rows, committed_ms = row
    label, *_ = record.decode(blob) if (blob := state.blob(transaction_id)) else ("",)
    return Receipt(label, transaction_id, rows, committed_ms, duplicate=True)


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


def read_group(state: State, group_id: int) -> Group:
    row = state.group_row(group_id)
    if row is None:
        raise ConflictError(f"Colocate group {group_id} no longer exists.")
    name, type_names = record.decode(state.blob(group_id))
    return Group(
        group_id, name, tuple(map(parse_type, type_names)), row.buckets, row.dictionary_length, row.database_id
    )


def version_sum(state: State, table_id: int) -> int:
    """A number that changes with every write to a table."""
    partitions = rows_of(state.partitions, table_id)
    return int((partitions["id"] * partitions["version"]).sum())


def rowsets_digest(state: State, table_id: int, partition_id: int, through_version: int) -> int:
    """Stands for a partition's rowsets up to a version, and for all the files that mark its dead rows."""
    rowsets = rows_of(state.rowsets, table_id, partition_id)
    marks = rows_of(state.rowsets, table_id | DEAD_BIT, partition_id)
    ids = rowsets["id"][rowsets["last_version"] <= through_version].tobytes() + marks["id"].tobytes()
    return int.from_bytes(hashlib.blake2b(ids, digest_size=8).digest())
