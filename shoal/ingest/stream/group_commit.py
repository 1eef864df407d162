"""Commits the small loads of one table that arrive together as one rowset, each under its own label."""

import threading
import weakref
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from shoal.catalog import edits
from shoal.catalog.values import Receipt, Table
from shoal.editlog.errors import OutcomeUnknownError, ShoalError
from shoal.editlog.group_commit import GroupCommit
from shoal.storage.partitions.router import Router
from shoal.storage.write.manager import TransactionManager


@dataclass
class _Request:
    table: Table
    label: edits.Label
    transaction_id: int
    batches: list[pa.RecordBatch]
    size_bytes: int
    outcome: Receipt | Exception | None = None  # None leaves it to commit alone


def _flush(transactions: TransactionManager, requests: list[_Request]) -> None:
    first = requests[0]
    alike = [each for each in requests if each.table == first.table]
    try:
        with transactions.begin() as transaction:
            batches = (batch for each in alike for batch in each.batches)
            rows = transaction.stage(transaction.sort(Router(first.table, transaction.base), batches))
            transaction.load(rows, [each.label for each in alike], transaction_id=first.transaction_id)
            receipt = transaction.commit()
    except Exception as error:
        may_be_one_loads_fault = isinstance(error, ShoalError) and not isinstance(error, OutcomeUnknownError)
        if len(alike) == 1 or not may_be_one_loads_fault:
            for each in alike:
                each.outcome = error
        return
    assert receipt is not None
    for each in alike:
        each.outcome = receipt._replace(label=each.label.name, rows=each.label.rows)


class SharedCommits:
    """Loads that arrive while another of their table is being written go together next. A lone one never waits."""

    def __init__(self) -> None:
        self._groups: weakref.WeakValueDictionary[object, GroupCommit[_Request]] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def commit(
        self,
        transactions: TransactionManager,
        table: Table,
        label: edits.Label,
        transaction_id: int,
        batches: list[pa.RecordBatch],
    ) -> Receipt | None:
        """None if it could not go with the others, and has to be committed alone."""
        with self._lock:
            group = self._groups.setdefault((transactions, table.id), GroupCommit(partial(_flush, transactions)))
        request = _Request(table, label, transaction_id, batches, sum(each.nbytes for each in batches))
        group.submit([request])
        if isinstance(request.outcome, Exception):
            raise request.outcome
        return request.outcome
