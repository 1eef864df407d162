"""Loads batches for one routine load. Rows, rejected messages and offsets go into one commit."""

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Protocol, TypeVar

from shoal.catalog import edits
from shoal.catalog.values import FeedTotals, Table
from shoal.editlog import failpoints
from shoal.editlog.errors import InputError, ShoalError
from shoal.ingest.kafka import rejected
from shoal.ingest.kafka.definition import RoutineLoad
from shoal.ingest.kafka.reader import Batch
from shoal.ingest.kafka.staging import (
    BadMessagesError,
    Extent,
    RemoteMessages,
    check_mapping,
    may_be_of_a_message,
    stage_messages,
    without,
)
from shoal.ingest.kafka.topic import HaltError
from shoal.ingest.partial.load import claim_for
from shoal.ingest.pipeline import Tally
from shoal.recovery.progress import silent
from shoal.scheduling.job import Job, ResourceRequest
from shoal.storage.write.manager import TransactionManager
from shoal.storage.write.transaction import WriteTransaction

Result = TypeVar("Result")

_LEAST_SAMPLE_COUNT = 1000  # A share of bad messages is of at least this many, so that the first is not all of them.
_MAX_REASON_CHARACTERS = 500
NOT_LOADED = "cannot be loaded"  # In a job's reason, what follows may quote the message.


class Host(Protocol):
    """What routine loads need of the engine."""

    threads: int
    transactions: TransactionManager

    def new_job(self, resources: ResourceRequest) -> Job: ...

    def admitted(self, job: Job) -> AbstractContextManager[Job]: ...


class OvertakenError(ShoalError):
    """The job has been changed, or another task has loaded these messages. Its next batch starts from the catalog."""


class ColumnsChangedError(HaltError):
    """It is raised once for a change, so a job that is resumed goes on with the columns as they are."""


class Loader:
    """Loads messages into a job's table. A subclass says what else the commit has, and what becomes of bad ones."""

    def __init__(self, host: Host, load: RoutineLoad) -> None:
        self.host, self.load, self.settings = host, load, load.settings
        self.home = host.transactions.home

    def transact(self, job: Job, work: Callable[[Table, WriteTransaction], Result]) -> Result:
        def attempt(transaction: WriteTransaction) -> Result:
            if transaction.base.feed_epoch(self.load.feed) != self.load.feed.epoch or not transaction.base.is_live(
                table_id
            ):
                raise OvertakenError("The routine load has been changed meanwhile. Try it again.")
            return work(transaction.base.table_by_id(table_id), transaction)

        table_id = self.load.feed.table_id
        table = self.home.snapshot().table_by_id(table_id)
        self.host.transactions.refresh_partitions(table.name)
        claim = claim_for(table) if self.settings.spec.partial else None
        return self.host.transactions.run(attempt, job.watching(silent), job, claim)

    def commit(self, transaction: WriteTransaction, batch: Batch, bad: Mapping[int, str], tally: Tally) -> None:
        raise NotImplementedError

    def load_with_bad(self, job: Job, batch: Batch, bad: dict[int, str]) -> None:
        """These are the messages that are known to be bad."""
        self.load_batch(job, batch, bad)

    def _attempt(self, batch: Batch, bad: Mapping[int, str], table: Table, transaction: WriteTransaction) -> None:
        tally = stage_messages(transaction, table, self.settings, without(batch.values, bad), self.host.threads)
        self.commit(transaction, batch, bad, tally)

    def load_batch(self, job: Job, batch: Batch, bad: dict[int, str]) -> None:
        """An error that names no row, such as an expression's or a view's, is narrowed down by halves."""
        try:
            self.transact(job, partial(self._attempt, batch, bad))
            return
        except BadMessagesError as error:
            more = error.reasons
        except InputError as error:
            if not may_be_of_a_message(error):
                raise
            self._require_mapping()
            if len(bad) == len(batch.values):
                raise
            more = {0: str(error)} if len(batch.values) == 1 else {}
        if more:
            reasons = {at: reason[:_MAX_REASON_CHARACTERS].rstrip(".") for at, reason in (more | bad).items()}
            self.load_with_bad(job, batch, dict(sorted(reasons.items())))
            return
        middle = len(batch.values) // 2
        first, second = batch.cut(middle)
        self._load_part(job, first, {at: why for at, why in bad.items() if at < middle})
        self._load_part(job, second, {at - middle: why for at, why in bad.items() if at >= middle})

    def _load_part(self, job: Job, batch: Batch, bad: dict[int, str]) -> None:
        (self.load_with_bad if bad else self.load_batch)(job, batch, bad)

    def _require_mapping(self) -> None:
        snapshot = self.home.snapshot()
        try:
            check_mapping(snapshot, snapshot.table_by_id(self.load.feed.table_id), self.settings, self.home.now_ms())
        except InputError as error:
            raise HaltError(f"Its options no longer suit its table. {error}") from None


class TopicLoader(Loader):
    """For the messages that a job reads from its topic. Its tasks share this."""

    def __init__(self, host: Host, load: RoutineLoad, require_topic: Callable[[], object]) -> None:
        """`require_topic` raises unless the topic is still the job's."""
        super().__init__(host, load)
        self._require_topic = require_topic
        self._seen_count = self._bad_count = 0  # within the present window
        self._counting, self._judging = threading.Lock(), threading.RLock()
        self.has_bad_messages = False  # lately

    def load_on_backend(self, job: Job, remote: RemoteMessages) -> None:
        def attempt(table: Table, transaction: WriteTransaction) -> None:
            rows, (extent, tally) = transaction.stage_on_backend(table, job, remote)
            if rows.rowsets:
                transaction.load(rows)
            self._advance(transaction, extent, 0, tally)

        self.transact(job, attempt)

    def commit(self, transaction: WriteTransaction, batch: Batch, bad: Mapping[int, str], tally: Tally) -> None:
        if bad:
            database, _ = self.load.place(transaction.base)
            rejected.write(transaction, database, rejected.rows_for(self.load, batch, bad))
        self._advance(transaction, Extent.of(batch), len(bad), tally)

    def _advance(self, transaction: WriteTransaction, extent: Extent, bad_count: int, tally: Tally) -> None:
        feed, offsets = self.load.feed, transaction.base.offsets(self.load.feed)
        if any(offsets.get(partition, 0) != start for partition, start, _ in extent.moves):
            raise OvertakenError("Another task has loaded these messages meanwhile.")
        if not extent.moves:
            return
        if change := self.load.definition.misfit(transaction.base.table_by_id(feed.table_id)):
            raise ColumnsChangedError(
                f"{change} If the messages do not suit that, ALTER the job's COLUMNS. Then RESUME."
            )
        self._require_topic()
        failpoints.reach("routine_load.staged")
        totals = FeedTotals(1, extent.message_count, extent.size_bytes, tally.loaded, tally.unselected, bad_count)
        transaction.commit(edits.AdvanceFeed(feed.table_id, feed.id, feed.epoch, extent.moves, totals))
        failpoints.reach("routine_load.committed")
        with self._counting:
            self._seen_count, self._bad_count = self._seen_count + extent.message_count, self._bad_count + bad_count
            if self._seen_count >= 10 * self.settings.batch_rows:
                self._seen_count = self._bad_count = 0
            self.has_bad_messages = bool(bad_count)

    def load_with_bad(self, job: Job, batch: Batch, bad: dict[int, str]) -> None:
        """Past what the job allows, the messages before the first that is too many are loaded, and then it halts."""
        with self._judging:
            sample_count = max(self._seen_count + len(batch.values), _LEAST_SAMPLE_COUNT)
            most_count = min(self.settings.most_errors, self.settings.most_error_share * sample_count)
            allowed_count = max(int(most_count) - self._bad_count, 0)
            if len(bad) <= allowed_count:
                self.load_batch(job, batch, bad)
                return
            allowed, (at, reason) = dict(list(bad.items())[:allowed_count]), list(bad.items())[allowed_count]
            self.load_batch(job, batch.cut(at)[0], allowed)
        remedy = "Allow more" if most_count >= 1 else "Allow some, which are then kept for a replay,"
        raise HaltError(
            f"The message at partition {batch.partitions[at]}, offset {batch.offsets[at]} {NOT_LOADED}: {reason}. "
            f'{remedy} with ALTER ROUTINE LOAD ... PROPERTIES ("max_error_number" = "..."), or move the offset past '
            "it. Then RESUME."
        )
