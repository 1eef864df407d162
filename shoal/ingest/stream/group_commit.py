"""Commits the small loads of one table that arrive together as one rowset, each under its own label."""

import threading
import weakref
from dataclasses import dataclass

import pyarrow as pa

from shoal.catalog import edits
from shoal.catalog.values import Receipt, Table
from shoal.editlog.errors import ConflictError, OutcomeUnknownError, ShoalError
from shoal.editlog.group_commit import GroupCommit
from shoal.storage.partitions.router import Router
from shoal.storage.write.transaction import WriteTransaction


@dataclass
class _Request:
    transaction: WriteTransaction
    table: Table
    label: edits.Label
    transaction_id: int
    batches: list[pa.RecordBatch]
    size_bytes: int
    outcome: Receipt | Exception | None = None  # None leaves it to commit alone


def _flush(requests: list[_Request]) -> None:
    """The first one's transaction serves for all. Its own thread is waiting, or is the one that does this."""
    first, transaction = requests[0], requests[0].transaction
    alike = [each for each in requests if each.table == first.table]
    try:
        batches = (batch for each in alike for batch in each.batches)
        rows = transaction.stage(transaction.sort(Router(first.table, transaction.base), batches))
        transaction.load(rows, [each.label for each in alike], transaction_id=first.transaction_id)
        receipt = transaction.commit()
    except Exception as error:
        may_be_one_loads_fault = isinstance(error, ShoalError) and not isinstance(error, OutcomeUnknownError)
        if len(alike) > 1 and may_be_one_loads_fault:
            transaction.abort()  # the others now go alone, and need the dictionary's lock
            first.outcome = ConflictError("A load that this one shared its commit with has failed. Try it again.")
        else:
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
        transaction: WriteTransaction,
        table: Table,
        label: edits.Label,
        transaction_id: int,
        batches: list[pa.RecordBatch],
    ) -> Receipt | None:
        """The transaction holds the table's lock. None if the load has to be committed alone, in that transaction."""
        with self._lock:
            group = self._groups.setdefault((transaction.home, table.id), GroupCommit(_flush))
        request = _Request(transaction, table, label, transaction_id, batches, sum(each.nbytes for each in batches))
        group.submit([request])
        if isinstance(request.outcome, Exception):
            raise request.outcome
        return request.outcome
