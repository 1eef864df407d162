"""The one way from decoded fields to a table's rows: map, convert, constrain.

Files, INSERT and streams differ only in what decodes their blocks, and in the mapping and the policy that they give.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.catalog.schema import Column
from shoal.editlog.errors import InputError
from shoal.expressions import column_values
from shoal.ingest.constraints import Constraints
from shoal.scheduling.threads import run_fragments
from shoal.storage.partitions.router import NoPartitionError, Router
from shoal.types import arrow

MAX_LISTED_COUNT = 50  # of bad rows


class Block(NamedTuple):
    """Some decoded rows."""

    fields: dict[str, pa.Array]  # of the rows that could be decoded; a field that the input lacks is left out
    row_count: int
    bad_count: int = 0  # of those that could not
    reasons: Sequence[str] = ()
    is_absent: dict[str, pa.Array] | None = None  # by field: where a row does not mention it
    locate: Callable[[int], str] = lambda row: "A row"  # as a person would look for it
    # For an input of messages: the one that each row is from, and why others could not be decoded.
    origins: NDArray[np.integer] | None = None
    rejected: dict[int, str] | None = None
    unselected_count: int = 0  # of the rows that a filter has left out already


Decoding = Callable[[], Block]  # put off, so that threads can share the work


class Mapped(NamedTuple):
    values: dict[Column, pa.Array]  # of any type
    select: Callable[[dict[Column, pa.Array]], NDArray[np.bool_]] | None = None  # given them converted: the rows wanted
    flags: dict[str, pa.Array] | None = None  # that go with the rows as they are
    bad_rows: dict[str, NDArray[np.bool_]] | None = None  # by reason


class Policy(NamedTuple):
    """How values are converted, and what becomes of a bad row."""

    zone: str = "UTC"  # that times with an offset are brought to
    is_strict: bool = True  # a value that does not fit makes its row bad; otherwise it is NULL, or text is cut short
    is_empty_null: bool = False  # empty text is NULL in any column that is not text
    max_bad_ratio: float | None = None  # bad rows are left out, up to this share; with None, the first is an error
    is_by_name: bool = True  # a struct's fields go by their names, as in a file; a query's go by their places


@dataclass
class Tally:
    loaded: int = 0
    filtered: int = 0  # bad rows
    unselected: int = 0
    reasons: list[str] = field(default_factory=list)
    rejected: dict[int, str] = field(default_factory=dict)  # by message: why, if any of its rows is bad

    def add(self, other: "Tally") -> None:
        self.loaded += other.loaded
        self.filtered += other.filtered
        self.unselected += other.unselected
        self.reasons = (self.reasons + other.reasons)[:MAX_LISTED_COUNT]
        self.rejected |= other.rejected


def complaint(reason: str, line: str) -> str:
    """As Doris lists a bad row."""
    return f"Reason: {reason}. src line [{line[:1000]}];"


class _Sieve:
    """Follows which of a block's rows are still in."""

    def __init__(self, block: Block, policy: Policy) -> None:
        self._block, self._is_tolerant = block, policy.max_bad_ratio is not None
        self.tally = Tally(0, block.bad_count, block.unselected_count, list(block.reasons), dict(block.rejected or {}))
        self._sources: NDArray[np.intp] | None = None  # each row's place in the block, once some have been taken out
        self._is_kept = np.ones(block.row_count, np.bool_)

    def locate(self, row: int) -> str:
        return self._block.locate(self._source(row))

    def reject(self, is_bad: NDArray[np.bool_], why: Callable[[int], str]) -> None:
        if not self._is_tolerant:
            row = int(is_bad.argmax())
            raise InputError(f"{self.locate(row)}, {why(row)}.")
        newly_bad = np.flatnonzero(is_bad & self._is_kept)
        for row in newly_bad[: max(MAX_LISTED_COUNT - len(self.tally.reasons), 0)].tolist():
            line = " ".join(str(each[self._source(row)].as_py()) for each in self._block.fields.values())
            self.tally.reasons.append(complaint(why(row), line))
        if self._block.origins is not None:
            for row in newly_bad.tolist():
                self.tally.rejected.setdefault(int(self._block.origins[self._source(row)]), why(row))
        self.tally.filtered += len(newly_bad)
        self._is_kept[newly_bad] = False

    def select(self, is_wanted: NDArray[np.bool_]) -> None:
        self.tally.unselected += int((self._is_kept & ~is_wanted).sum())
        self._is_kept &= is_wanted

    def sift(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The rows that are still in. From now on, rows are counted within these."""
        if self._is_kept.all():
            return batch
        kept = np.flatnonzero(self._is_kept)
        self._sources = kept if self._sources is None else self._sources[kept]
        self._is_kept = self._is_kept[kept]
        return batch.take(kept)

    def _source(self, row: int) -> int:
        return row if self._sources is None else int(self._sources[row])


def without_empty_text(column: Column, values: pa.Array) -> pa.Array:
    if (
        column.type.is_plain_text
        or not pa.types.is_string(values.type)
        or pc.min(pc.binary_length(values)).as_py() != 0
    ):
        return values
    return pc.if_else(pc.equal(values, ""), None, values)


def _converted(given: dict[Column, pa.Array], policy: Policy, sieve: _Sieve) -> dict[Column, pa.Array]:
    if policy.is_empty_null:
        given = {column: without_empty_text(column, values) for column, values in given.items()}
    converted = column_values.try_convert(given, policy.zone, is_strict=policy.is_strict, is_by_name=policy.is_by_name)
    for column, values in given.items():
        if policy.is_strict and converted[column].null_count > values.null_count:
            is_bad = arrow.as_mask(pc.and_(converted[column].is_null(), values.is_valid()))
            sieve.reject(is_bad, partial(_describe_misfit, column, values))
        elif not policy.is_strict and column.type.length is not None:
            converted[column] = column_values.cut_short(converted[column], column.type.length)
    return converted


def _describe_misfit(column: Column, values: pa.Array, row: int) -> str:
    return f"{column_values.describe_misfit(column, values[row].as_py())}. Correct it"


def _by_name(columns: dict[str, Column], block: Block) -> Mapped:
    return Mapped({columns[name]: values for name, values in block.fields.items()})


class Pipeline:
    """For one load into one table."""

    def __init__(
        self,
        router: Router,
        constraints: Constraints | None,
        policy: Policy,
        mapping: Callable[[Block], Mapped] | None = None,
    ) -> None:
        """Without `constraints`, blocks have every column, in order. Without a `mapping`, fields have their names."""
        self._router, self._constraints, self._policy = router, constraints, policy
        self._columns = {column.name: column for column in router.table.schema.columns}
        self._mapping = mapping or partial(_by_name, self._columns)
        self.tally = Tally()

    def run(self, decodings: Iterable[Decoding], threads: int = 1) -> Iterator[pa.RecordBatch]:
        """Rows with all of the table's columns, in the input's order."""
        if any(column.counts_from is not None for column in self._columns.values()):
            # AUTO_INCREMENT values follow the input's order, so only the decoding is shared out.
            results: Iterator[tuple[pa.RecordBatch | None, Tally]] = map(
                self._rows, run_fragments(lambda decode: decode(), decodings, threads)
            )
        else:
            results = run_fragments(lambda decode: self._rows(decode()), decodings, threads)
        for batch, tally in results:
            self.tally.add(tally)
            if batch is not None:
                yield batch
        bad_count, total = self.tally.filtered, self.tally.filtered + self.tally.loaded
        if bad_count > (self._policy.max_bad_ratio or 0) * total + 1e-9:
            raise InputError(
                f"[DATA_QUALITY_ERROR]too many filtered rows: {bad_count:,} of {total:,}. "
                f"Correct them, or allow some with max_filter_ratio. The first: {self.tally.reasons[0][:300]}"
            )

    def _rows(self, block: Block) -> tuple[pa.RecordBatch | None, Tally]:
        sieve = _Sieve(block, self._policy)
        if not block.row_count:
            return None, sieve.tally
        mapped = self._mapping(block)
        converted = _converted(mapped.values, self._policy, sieve)
        if mapped.select is not None:
            sieve.select(mapped.select(converted))
        for reason, is_bad in (mapped.bad_rows or {}).items():
            if is_bad.any():
                sieve.reject(is_bad, partial("{}".format, reason))
        arrays = {column.name: values for column, values in converted.items()} | (mapped.flags or {})
        batch = sieve.sift(pa.record_batch(arrays or {"": pa.nulls(block.row_count)}))
        if self._constraints is not None and len(batch):
            batch = sieve.sift(self._constraints.complete(batch, sieve.locate, sieve.reject))
        if self._policy.max_bad_ratio is not None and len(batch):  # otherwise the writer's own routing refuses them
            try:
                self._router.route(batch)
            except NoPartitionError as error:
                sieve.reject(error.rows, lambda row: "no partition for this row")
                batch = sieve.sift(batch)
        sieve.tally.loaded = len(batch)
        return batch if len(batch) else None, sieve.tally
