"""Makes the rows of some messages part of a transaction, and finds which message is to blame if that fails."""

from collections.abc import Collection, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.editlog.errors import AccessError, CancelledError, InputError, NotFoundError, ReadOnlyError
from shoal.ingest.constraints import ConstraintChecker, constraints_in
from shoal.ingest.kafka.definition import Settings
from shoal.ingest.kafka.reader import Batch, Limits, Reader
from shoal.ingest.kafka.topic import Access, HaltError
from shoal.ingest.partial.load import PartialLoad
from shoal.ingest.pipeline import Tally
from shoal.ingest.stream.rows import StreamRows
from shoal.ingest.stream.spec import StreamSpec
from shoal.storage.partitions.router import Router
from shoal.storage.write.transaction import WriteTransaction, require_own_rows


class BadMessagesError(InputError):
    reasons: dict[int, str]  # by the messages' places


def may_be_of_a_message(error: InputError) -> bool:
    return not isinstance(error, HaltError | CancelledError | AccessError | NotFoundError | ReadOnlyError)


def check_mapping(snapshot: Snapshot, table: Table, settings: Settings, now_ms: int) -> None:
    """Raises if no message at all could be loaded."""
    router = Router(require_own_rows(table), snapshot, settings.allowed_partitions(snapshot, table))
    StreamRows(router, settings.spec, ConstraintChecker(table.schema, now_ms, int, settings.spec.policy.zone)).check()


def without(values: pa.Array, places: Collection[int]) -> pa.Array:
    """These messages become empty, so that the others keep their places."""
    if not places:
        return values
    is_left_out = np.zeros(len(values), np.bool_)
    is_left_out[list(places)] = True
    return pc.if_else(is_left_out, None, values)


def _good_rows(stream: StreamRows, values: pa.Array, threads: int) -> Iterator[pa.RecordBatch]:
    yield from stream.read_messages(values, threads)
    if stream.tally.rejected:
        error = BadMessagesError("Some messages have a bad row.")
        error.reasons = stream.tally.rejected
        raise error


def stage_messages(
    transaction: WriteTransaction, table: Table, settings: Settings, values: pa.Array, threads: int
) -> Tally:
    """A message is loaded whole or not at all. So if any has a bad row, this raises `BadMessagesError`."""
    spec, snapshot = settings.spec, transaction.base
    router = Router(table, snapshot, settings.allowed_partitions(snapshot, table))
    stream = StreamRows(router, spec, constraints_in(transaction, table, spec.policy.zone))
    batches = _good_rows(stream, values, threads)
    if spec.partial is None:
        rows = transaction.sort(router, batches)
    else:
        update = PartialLoad(transaction, router, batches, spec.policy.zone, may_add_keys=spec.partial.may_add_keys)
        rows = update.whole_rows()
    if rows.row_count:
        transaction.load(transaction.stage(rows))
    return stream.tally


class Extent(NamedTuple):
    """How much of a topic a commit takes."""

    moves: tuple[tuple[int, int, int], ...]
    message_count: int
    size_bytes: int

    @classmethod
    def of(cls, batch: Batch) -> "Extent":
        return cls(batch.moves, len(batch.values), pc.sum(pc.binary_length(batch.values)).as_py() or 0)


class RemoteMessages:
    """A batch that a backend reads for itself. This is pickled, secrets and all, over the cluster's own links."""

    def __init__(
        self,
        access: Access,
        starts: dict[int, int],
        ends: dict[int, int],
        limits: Limits,
        spec: StreamSpec,
        now_ms: int,
    ) -> None:
        self._access, self._starts, self._ends, self._limits = access, starts, ends, limits
        self._spec, self._now_ms = spec, now_ms

    def batches(self, router: Router) -> Iterator[pa.RecordBatch]:
        with closing(Reader(self._access)) as reader:
            batch = reader.read(self._starts, self._ends, self._limits, lambda: None)
        checker = ConstraintChecker(router.table.schema, self._now_ms, int, self._spec.policy.zone)
        stream = StreamRows(router, self._spec, checker)
        self._outcome = Extent.of(batch), stream.tally
        return _good_rows(stream, batch.values, 1)

    def outcome(self) -> tuple[Extent, Tally]:
        return self._outcome


def is_portable(table: Table, settings: Settings) -> bool:
    """A backend has no catalog, in which to count off values or to find stored rows or named partitions."""
    counts = any(column.counts_from is not None for column in table.schema.columns)
    return not (counts or settings.spec.partial or settings.partitions)
