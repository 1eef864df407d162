"""A Stream Load from its label to its reply, and its second phase. Doris's connectors match these texts."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import IO, NotRequired, TypedDict

import pyarrow as pa

from shoal.auth.users import LOAD, User
from shoal.catalog import edits
from shoal.catalog.schema import split_table_name
from shoal.catalog.values import Receipt, Status, Transaction
from shoal.editlog.errors import (
    ConflictError,
    InputError,
    LabelError,
    NotFoundError,
    TransactionAbortedError,
    UnavailableError,
)
from shoal.engine import Engine
from shoal.ingest.constraints import constraints_in
from shoal.ingest.partial.load import PartialLoad, claim_for, commit_prepared
from shoal.ingest.pipeline import Tally
from shoal.ingest.stream.decode import BodyLimits
from shoal.ingest.stream.group_commit import SharedCommits
from shoal.ingest.stream.rows import StreamRows
from shoal.recovery.progress import silent
from shoal.scheduling.job import Job
from shoal.server.http.stream_load_headers import LoadHeaders
from shoal.server.load_log import ABORTED, DUPLICATE, SUCCESS
from shoal.server.prometheus import Metrics
from shoal.sql.show.transactions import abort_reason, state_of
from shoal.storage.partitions.details import find_partitions
from shoal.storage.partitions.router import Router
from shoal.storage.write.transaction import WriteTransaction

PREFIX = "errCode = 2, detailMessage = "
_SMALL_BYTES = 1 << 20
_ABORT_SECONDS = 30


class LabelClashError(LabelError):
    def __init__(self, label: str, transaction_id: int, state: str) -> None:
        super().__init__(f"Label [{label}] has already been used, relate to txn [{transaction_id}], status [{state}].")
        self.job_status = {"PREPARE": "RUNNING", "VISIBLE": "FINISHED"}.get(state, state)


@dataclass
class Attempt:
    database: str
    table: str
    headers: LoadHeaders
    job: Job
    transaction_id: int = -1
    tally: Tally = field(default_factory=Tally)
    write_seconds: float = 0.0
    is_tried: bool = False
    started_at: float = field(default_factory=time.monotonic)
    is_over: threading.Event = field(default_factory=threading.Event)

    def check_upload(self) -> None:
        """The job's own time limit starts only once the whole body is here."""
        if time.monotonic() - self.started_at > (seconds := self.headers.timeout_seconds):
            self.job.cancel(f"The load was cancelled, as its body took longer than its timeout of {seconds} s.")
        self.job.check()


class LoadReply(TypedDict):
    """The reply to a Stream Load, under Doris's names."""

    TxnId: int
    Label: str
    Comment: str
    TwoPhaseCommit: str
    Status: str
    Message: str
    NumberTotalRows: int
    NumberLoadedRows: int
    NumberFilteredRows: int
    NumberUnselectedRows: int
    LoadBytes: int
    LoadTimeMs: int
    BeginTxnTimeMs: int
    StreamLoadPutTimeMs: int
    ReadDataTimeMs: int
    WriteDataTimeMs: int
    ReceiveDataTimeMs: int
    CommitAndPublishTimeMs: int
    Duplicate: NotRequired[bool]  # Only a load with a task key has this.


def _first_batches(batches: Iterator[pa.RecordBatch]) -> tuple[list[pa.RecordBatch], bool]:
    """Takes as many as a small load has, and says whether those are all."""
    first = []
    for batch in batches:
        first.append(batch)
        if sum(each.nbytes for each in first) > _SMALL_BYTES:
            return first, False
    return first, True


def _checking(job: Job, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        job.check()
        yield batch


class StreamLoads:
    def __init__(self, limits: BodyLimits, metrics: Metrics) -> None:
        self._limits, self._metrics = limits, metrics
        self._shared = SharedCommits()
        self._lock = threading.Lock()
        self._running: dict[tuple[str, str], Attempt] = {}

    def _require_free(self, engine: Engine, database: str, label: str) -> None:
        holder = engine.home.snapshot().find_label(label, database)
        if holder and (state := state_of(holder, engine.home.now_ms())) != "ABORTED":
            raise LabelClashError(label, holder.id, state)

    def begin(self, engine: Engine, attempt: Attempt) -> Receipt | None:
        """Holds the attempt's label until `end`. If its task is done already, returns the winner's receipt."""
        snapshot = engine.home.snapshot()
        key = (attempt.database, attempt.headers.label)
        if receipt := snapshot.task_receipt(
            snapshot.table(f"{attempt.database}.{attempt.table}"), attempt.headers.task_key
        ):
            return receipt
        attempt.transaction_id = engine.home.reserve_ids()
        with self._lock:
            self._require_free(engine, *key)
            if (holder := self._running.setdefault(key, attempt)) is not attempt:
                raise LabelClashError(key[1], holder.transaction_id, "PREPARE")
        return None

    def end(self, attempt: Attempt) -> None:
        with self._lock:
            if self._running.get(key := (attempt.database, attempt.headers.label)) is attempt:
                del self._running[key]
        attempt.is_over.set()

    def run(self, engine: Engine, attempt: Attempt, body: IO[bytes]) -> Receipt | Transaction:
        load = partial(self._load, engine, attempt, body)
        with engine.admitted(attempt.job):
            started = time.perf_counter()
            try:
                engine.transactions.refresh_partitions(f"{attempt.database}.{attempt.table}")
                table = engine.home.snapshot().table(f"{attempt.database}.{attempt.table}")
                claim = claim_for(table) if attempt.headers.spec.partial else None
                return engine.transactions.run(load, attempt.job.watching(silent), attempt.job, claim)
            except LabelError:
                self._require_free(engine, attempt.database, attempt.headers.label)
                raise
            finally:
                attempt.write_seconds = time.perf_counter() - started

    def _load(
        self, engine: Engine, attempt: Attempt, body: IO[bytes], transaction: WriteTransaction
    ) -> Receipt | Transaction:
        headers, snapshot = attempt.headers, transaction.base
        if attempt.is_tried:  # the earlier id may have been prepared and aborted
            attempt.transaction_id = engine.home.reserve_ids()
        attempt.is_tried = True
        table = snapshot.table(f"{attempt.database}.{attempt.table}")
        only = None
        if headers.partitions:
            only = find_partitions(snapshot, table, headers.partitions, are_temporary=headers.are_temporary)
        router = Router(table, snapshot, only)
        stream = StreamRows(router, headers.spec, constraints_in(transaction, table, headers.spec.policy.zone))
        attempt.tally = stream.tally
        batches = stream.read(body, self._limits, engine.threads)
        first, is_small = _first_batches(batches)

        def label(row_count: int) -> edits.Label:
            """The label's digest is the transaction's id, so that using a label again is never taken for a retry."""
            return edits.Label(headers.label, attempt.transaction_id, row_count)

        is_plain = only is None and not (headers.is_two_phase or headers.task_key or headers.spec.partial)
        if is_small and is_plain and transaction.is_first_attempt:
            transaction.hold_for_load(table)  # it can still be cancelled while it waits for that
            attempt.job.check()
            own = label(sum(map(len, first)))
            if receipt := self._shared.commit(transaction, table, own, attempt.transaction_id, first):
                return receipt
        batches, kept = _checking(attempt.job, chain(first, batches)), None
        if (options := headers.spec.partial) is None:
            rows = transaction.sort(router, batches)
        else:
            zone = headers.spec.policy.zone
            update = PartialLoad(transaction, router, batches, zone, may_add_keys=options.may_add_keys)
            rows, kept = update.whole_rows(), update.stage_input() if headers.is_two_phase else None
        transaction.load(
            transaction.stage(rows),
            [label(stream.tally.loaded)],
            transaction_id=attempt.transaction_id,
            task_key=headers.task_key,
            partial=kept,
        )
        attempt.job.check()
        outcome = transaction.prepare(headers.prepared_seconds) if headers.is_two_phase else transaction.commit()
        assert outcome is not None
        return outcome

    def _find_running(self, database: str, wanted: int | str) -> Attempt | None:
        with self._lock:
            own = (each for each in self._running.values() if each.database == database)
            return next((each for each in own if wanted in (each.headers.label, each.transaction_id)), None)

    def state(self, engine: Engine, user: User, database: str, label: str) -> str:
        """A load into a table that the user cannot see is unknown."""
        snapshot = engine.home.snapshot()
        if holder := snapshot.find_label(label, database):
            state, table = state_of(holder, engine.home.now_ms()), _table_of(engine, holder)
        elif running := self._find_running(database, label):
            state, table = "PREPARE", running.table
        elif ended := _ended_under(engine, database, label):
            state, table = "ABORTED", _table_of(engine, ended)
        else:
            return "UNKNOWN"
        return state if user.sees(database, table) else "UNKNOWN"

    def second_phase(
        self, engine: Engine, user: User, database: str, wanted: int | str, *, is_commit: bool
    ) -> dict[str, str]:
        """Commits or aborts a prepared load. `wanted` is an id or a label."""
        running = self._find_running(database, wanted)
        transaction = _find(engine, database, wanted)
        if running and not _holds_label(transaction):
            _require_load(user, database, running.table, wanted)
            if is_commit:
                raise InputError(f"transaction [{running.transaction_id}] is prepare, not pre-committed.")
            # Once it has ended, its label is free. It may yet have been prepared or committed at the last moment.
            running.job.cancel("The load was aborted: User Abort.")
            if not running.is_over.wait(_ABORT_SECONDS):
                raise UnavailableError(f"transaction [{running.transaction_id}] has not stopped yet. Try again.")
            transaction = _find(engine, database, running.headers.label)
            if not _holds_label(transaction):
                return {"msg": f"transaction [{running.transaction_id}] abort successfully."}
        if transaction is None:
            raise NotFoundError(f"transaction [{wanted}] not found")
        _require_load(user, database, _table_of(engine, transaction), wanted)
        with _in_doris_words(engine, transaction, is_commit=is_commit):
            if is_commit:
                return _commit(engine, transaction, self._metrics)
            if state_of(transaction, engine.home.now_ms()) != "PRECOMMITTED":
                raise InputError
            engine.home.abort(transaction)
            self._metrics.note_load(ABORTED, 0, None)
            return {"msg": f"transaction [{transaction.id}] abort successfully."}


def _holds_label(transaction: Transaction | None) -> bool:
    return transaction is not None and transaction.status not in (Status.ABORTED, Status.EXPIRED)


def _table_of(engine: Engine, transaction: Transaction) -> str:
    """The table's own name. If it has been dropped, that is empty, and only a grant on its database will do."""
    table = engine.home.snapshot().find_table_by_id(transaction.table_id)
    return split_table_name(table.name)[1] if table else ""


def _require_load(user: User, database: str, table: str, wanted: int | str) -> None:
    if not user.sees(database, table):
        raise NotFoundError(f"transaction [{wanted}] not found")
    user.require(LOAD, database, table)


def _commit(engine: Engine, transaction: Transaction, metrics: Metrics) -> dict[str, str]:
    receipt = commit_prepared(engine.transactions, transaction)
    if receipt.duplicate and not transaction.task_key:
        raise InputError
    metrics.note_load(DUPLICATE if receipt.duplicate else SUCCESS, receipt.rows, None)
    if not receipt.duplicate and engine.home.snapshot().table_by_id(transaction.table_id).schema.views:
        engine.views.wake()  # a view that is younger than the load lacks its rows
    done = f"transaction [{transaction.id}] commit successfully."
    if receipt.duplicate:
        done = f"The task was done by transaction [{receipt.transaction_id}], so nothing was added."
    own = {
        "txn_id": receipt.transaction_id,
        "label": receipt.label,
        "rows": receipt.rows,
        "duplicate": str(receipt.duplicate).lower(),
    }
    return {"msg": done} | {key: str(value) for key, value in own.items() if transaction.task_key}


@contextmanager
def _in_doris_words(engine: Engine, transaction: Transaction, *, is_commit: bool) -> Iterator[None]:
    try:
        yield
    except ConflictError as error:  # it never can be committed
        engine.home.abort(transaction)
        raise TransactionAbortedError(
            f"transaction [{transaction.id}] is already aborted. abort reason: {error}"
        ) from None
    except InputError:
        with suppress(NotFoundError):
            transaction = engine.home.snapshot().transaction(transaction.id)
        state = state_of(transaction, engine.home.now_ms())
        if state == "PRECOMMITTED":
            raise
        visible = "visible, not pre-committed." if is_commit else "VISIBLE, could not abort."
        ending = visible if state == "VISIBLE" else f"aborted. abort reason: {abort_reason(transaction)}"
        raise InputError(f"transaction [{transaction.id}] is already {ending}") from None


def _is_within(engine: Engine, transaction: Transaction, database: str) -> bool:
    snapshot = engine.home.snapshot()
    table = snapshot.find_table_by_id(transaction.table_id)
    return table is not None and table.database_id == snapshot.find_database_id(database)


def _ended_under(engine: Engine, database: str, label: str) -> Transaction | None:
    """The latest load of two phases that gave the label up."""
    ended = islice(engine.home.snapshot().transactions(Status.ABORTED, Status.EXPIRED), 10_000)
    return next((each for each in ended if each.label == label and _is_within(engine, each, database)), None)


def _find(engine: Engine, database: str, wanted: int | str) -> Transaction | None:
    snapshot = engine.home.snapshot()
    if isinstance(wanted, int):
        with suppress(NotFoundError):
            return found if _is_within(engine, found := snapshot.transaction(wanted), database) else None
        return None
    if holder := snapshot.find_label(wanted, database):
        return _find(engine, database, holder.id) or holder
    return _ended_under(engine, database, wanted)


def reply(
    attempt: Attempt, outcome: Receipt | Transaction | None, size_bytes: int, seconds: tuple[float, float]
) -> LoadReply:
    """`seconds` holds the time that it took to receive the body, and the time of the whole load."""
    tally = attempt.tally
    is_loser = isinstance(outcome, Receipt) and outcome.duplicate
    loaded = outcome.rows if outcome else 0
    if outcome is None:
        own_id = attempt.transaction_id
    elif isinstance(outcome, Receipt):
        own_id = outcome.transaction_id
    else:
        own_id = outcome.id
    fields: LoadReply = {
        "TxnId": own_id,
        "Label": outcome.label if outcome else attempt.headers.label,
        "Comment": attempt.headers.comment,
        "TwoPhaseCommit": str(attempt.headers.is_two_phase).lower(),
        "Status": "Success",
        "Message": f"The task was done by transaction [{own_id}], so nothing was added." if is_loser else "OK",
        "NumberTotalRows": loaded if is_loser else tally.loaded + tally.filtered + tally.unselected,
        "NumberLoadedRows": loaded,
        "NumberFilteredRows": 0 if is_loser else tally.filtered,
        "NumberUnselectedRows": 0 if is_loser else tally.unselected,
        "LoadBytes": size_bytes,
        "LoadTimeMs": round(seconds[1] * 1000),
        "BeginTxnTimeMs": 0,
        "StreamLoadPutTimeMs": 0,
        "ReadDataTimeMs": 0,
        "WriteDataTimeMs": round(attempt.write_seconds * 1000),
        "ReceiveDataTimeMs": round(seconds[0] * 1000),
        "CommitAndPublishTimeMs": 0,
    }
    if attempt.headers.task_key:
        fields["Duplicate"] = is_loser
    return fields
