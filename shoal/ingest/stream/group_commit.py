"""Commits a Stream Load's rows: alone, prepared, or with its table's other small loads as one rowset."""

import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from shoal.catalog import edits
from shoal.catalog.draft import Draft
from shoal.catalog.values import Receipt, Rows, Table, Transaction
from shoal.editlog.errors import OutcomeUnknownError, ShoalError
from shoal.editlog.group_commit import GroupCommit
from shoal.engine import Engine
from shoal.recovery.progress import Progress, silent
from shoal.storage.partitions.router import Router
from shoal.storage.write.rowset_writer import Stager


@dataclass
class Load:
    engine: Engine
    table: Table
    transaction_id: int
    label: str
    task_key: str = ""
    prepared_seconds: float | None = None  # for a load of two phases
    only: Rows | None = None


def commit_rows(
    load: Load, batches: Iterable[pa.RecordBatch], progress: Progress, labels: Sequence[edits.Label] = ()
) -> Receipt | Transaction:
    """A label stands for its transaction, so that using one again is never taken for a retry."""
    engine, home, draft = load.engine, load.engine.home, Draft(load.engine.home)
    stager = Stager(home, Router(load.table, draft.snapshot, load.only), engine.threads, progress)
    stager.read(batches)
    with home.staging() as staged:
        edit = engine.loader.stage(
            draft, stager, tuple(labels) or (edits.Label(load.label, load.transaction_id, stager.row_count),), staged
        )
        edit = edit._replace(transaction_id=load.transaction_id, task_key=load.task_key)
        progress("Committing", 0, None)
        is_prepared = load.prepared_seconds is not None or load.task_key
        until_ms = home.now_ms() + int(1000 * (load.prepared_seconds or 120))
        receipt = draft.commit(edits.PrepareLoad(edit, until_ms) if is_prepared else edit)
        if receipt is None or not receipt.duplicate:
            staged.clear()
    if receipt is None and load.prepared_seconds is not None:
        return home.snapshot().transaction(load.transaction_id)
    receipt = receipt or engine.loader.finish(home.snapshot().transaction(load.transaction_id))
    engine.loader.announce([edit])
    return receipt


@dataclass
class _Request:
    load: Load
    batches: list[pa.RecordBatch]
    size_bytes: int
    outcome: Receipt | Exception | None = None  # None leaves it to commit alone


def _flush(requests: list[_Request]) -> None:
    first = requests[0].load
    alike = [each for each in requests if (each.load.engine, each.load.table) == (first.engine, first.table)]
    labels = [edits.Label(each.load.label, each.load.transaction_id, sum(map(len, each.batches))) for each in alike]
    try:
        receipt = commit_rows(first, (batch for each in alike for batch in each.batches), silent, labels)
    except Exception as error:  # one of them may be to blame
        for each in (
            alike
            if len(alike) == 1 or isinstance(error, OutcomeUnknownError) or not isinstance(error, ShoalError)
            else ()
        ):
            each.outcome = error
        return
    assert isinstance(receipt, Receipt)
    for each, label in zip(alike, labels, strict=True):
        each.outcome = receipt._replace(label=label.name, rows=label.rows)


class SharedCommits:
    """Loads that arrive while another of their table is being written go together next. A lone one never waits."""

    def __init__(self) -> None:
        self._groups: weakref.WeakValueDictionary[int, GroupCommit[_Request]] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def commit(self, load: Load, batches: list[pa.RecordBatch]) -> Receipt | Transaction:
        with self._lock:
            group = self._groups.setdefault(load.table.id, GroupCommit(_flush))
        group.submit([request := _Request(load, batches, sum(each.nbytes for each in batches))])
        if isinstance(request.outcome, Exception):
            raise request.outcome
        return request.outcome or commit_rows(load, batches, silent)
