"""A bucket's events as batches: what the statistics say of each row group, and reading those that matter."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shoal.catalog.schema import Column
from shoal.experiments.bucket.formula import not_finite
from shoal.experiments.kernels.event_kernels import Longs
from shoal.experiments.planning.plan import ExperimentFragment
from shoal.experiments.spec.metrics import Aggregate, Kind, inputs_of
from shoal.experiments.spec.options import EARLIEST, LATEST
from shoal.expressions.rows import query
from shoal.storage.cache.columns import Vector, as_table
from shoal.storage.format.layout import SLOT
from shoal.storage.scan.tablets import Chunk
from shoal.types import arrow

WAVE_VALUES = 1 << 24  # how many values are held at once
_WAVE_ROWS_PER_SLOT = 2


class Part(NamedTuple):
    """The rows of a chunk that lie within the dates asked for. Their times are from `first` to `last`."""

    chunk: Chunk
    row_count: int  # of the whole chunk
    first: int
    last: int
    is_whole: bool  # the statistics show that every row is in


class Batch(NamedTuple):
    """Rows in slot order. Their times are not read if they are all the same."""

    first: int
    last: int
    times: Longs | None
    columns: dict[Column, Vector]
    values: dict[str, Vector]  # the columns by name, and the row expressions by their SQL

    @property
    def slots(self) -> Vector:
        return self.columns[SLOT]

    def take(self, rows: Longs, first: int, last: int) -> "Batch":
        values = {name: Vector(vector.array.take(rows)) for name, vector in self.values.items()}
        times = None if self.times is None or first == last else self.times[rows]
        return Batch(first, last, times, {column: values[column.name] for column in self.columns}, values)


class Events:
    def __init__(self, fragment: ExperimentFragment, since: int = EARLIEST, until: int = LATEST) -> None:
        self.fragment, self._since, self._until = fragment, since, until
        self.parts: list[Part] = []
        self.row_count = self.untimed_count = 0
        timeline = fragment.plan.timeline
        time = timeline.event_time
        may_be_nan = time is not None and time.column.type.is_float  # Statistics leave NaN out.
        for chunk in fragment.events:
            low, high, null_count, row_count = chunk.range(time.column if time else SLOT, fragment.cache)
            self.row_count += row_count
            self.untimed_count += null_count
            if null_count == row_count:
                continue
            first, last = (0, 0) if time is None else time.bounds(low, high, timeline.tick_microseconds)
            if first < until and last >= since:
                is_whole = not (null_count or may_be_nan) and since <= first and last < until
                self.parts.append(Part(chunk, row_count, max(first, since), min(last, until - 1), is_whole))

    def tally(self, dated_count: int) -> Counter[str]:
        return Counter(null_time=self.untimed_count, outside_dates=self.row_count - self.untimed_count - dated_count)

    def waves(self, parts: Iterable[Part], aggregates: Sequence[Aggregate]) -> Iterator[list[Batch]]:
        """Yields the events in waves of bounded size, with the columns that these aggregates need."""
        columns = inputs_of(aggregates)
        expressions = {each.sql: each for each in aggregates if each.sql and each.kind is not Kind.OTHER}
        # Each wave also costs a step for every user, which its rows must outweigh.
        most_rows = max(
            WAVE_VALUES // (len(columns) + len(expressions)), _WAVE_ROWS_PER_SLOT * self.fragment.slot_count
        )
        wave: list[Batch] = []
        row_count = 0
        for part in parts:
            wave.append(self._read(part, columns))
            row_count += part.row_count
            if row_count >= most_rows:
                yield _completed(wave, columns, expressions)
                wave, row_count = [], 0
        if wave:
            yield _completed(wave, columns, expressions)

    def _read(self, part: Part, columns: list[Column]) -> Batch:
        timeline = self.fragment.plan.timeline
        time = None if part.is_whole and part.first == part.last else timeline.event_time
        needed = columns if time is None or time.column in columns else [*columns, time.column]
        vectors = part.chunk.read(needed, (), self.fragment.cache, by_slot=True)
        if time is not None and not vectors[time.column].is_finite:
            raise not_finite(f"{time.column.name} of the events")
        times = None if time is None else time.ticks(vectors[time.column].numbers, timeline.tick_microseconds)
        kept = {column: vectors[column] for column in columns}
        batch = Batch(part.first, part.last, times, kept, {column.name: kept[column] for column in columns})
        if part.is_whole:
            return batch
        assert time is not None and times is not None
        is_in = (times >= self._since) & (times < self._until) & vectors[time.column].is_valid()
        return batch.take(np.flatnonzero(is_in), part.first, part.last)


def _completed(wave: list[Batch], columns: list[Column], expressions: dict[str, Aggregate]) -> list[Batch]:
    """`expressions` are DuckDB's SQL, each with an aggregate that it is of."""
    if expressions:
        rows = as_table([batch.columns for batch in wave], columns)
        is_growing = any(each.is_growing for each in expressions.values())
        computed = query(f"SELECT {', '.join(expressions)} FROM input", rows, "the metrics", is_growing=is_growing)
        start = 0
        for batch in wave:
            own: pa.Table = computed.slice(start, len(batch.slots.array))
            batch.values.update(zip(expressions, (Vector(arrow.one_array(each)) for each in own.columns), strict=True))
            start += len(own)
    for batch in wave:
        for name, vector in batch.values.items():
            if not vector.is_finite:
                raise not_finite(f"{expressions[name].text if name in expressions else name} of the events")
    return wave
