"""Step 2, for one bucket: aggregates over the events of each span.

Batches that lie wholly after a span's start are swept, at a cost that does not depend on the number of experiments.
Only those that a span starts or ends within are matched row by row.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shoal.experiments.bucket.events import Batch, Part
from shoal.experiments.bucket.formula import Totals, as_floats
from shoal.experiments.kernels import event_kernels
from shoal.experiments.kernels.event_kernels import Floats, Ints, Longs
from shoal.experiments.spec.metrics import Aggregate, Kind, inputs_of
from shoal.experiments.spec.options import EARLIEST, LATEST
from shoal.expressions.rows import query
from shoal.native.counting_sort import counting_sort
from shoal.native.working_arrays import scratch
from shoal.storage.cache.columns import Vector, as_table
from shoal.types import arrow

_MAX_PAIR_COUNT = 1 << 18
_TARGET = "__target"
_KINDS = {
    Kind.SUM: event_kernels.SUM,
    Kind.COUNT: event_kernels.COUNT,
    Kind.MIN: event_kernels.MIN,
    Kind.MAX: event_kernels.MAX,
}
_NO_ROWS = np.zeros(0, np.int64)


class BySlot(NamedTuple):
    """Spans as `event_kernels.match` takes them."""

    first_of: Ints
    spans: Longs
    most_per_slot: int


class Spans:
    """The spans of time in which users' events count. Without `ends`, the spans never end."""

    def __init__(self, slots: Ints, starts: Longs, ends: Longs | None, targets: Ints, slot_count: int) -> None:
        self.slots = slots
        self.starts = starts
        self.ends = ends
        self.targets = targets
        self.slot_count = slot_count
        self.first_start = int(starts.min(initial=LATEST))
        self.last_start = int(starts.max(initial=EARLIEST))
        self.first_end = LATEST if ends is None else int(ends.min(initial=LATEST))
        self.last_end = LATEST if ends is None else int(ends.max(initial=EARLIEST))
        self._by_slot: BySlot | None = None

    def __len__(self) -> int:
        return len(self.slots)

    def take(self, chosen: Longs) -> "Spans":
        ends = None if self.ends is None else self.ends[chosen]
        return Spans(self.slots[chosen], self.starts[chosen], ends, self.targets[chosen], self.slot_count)

    def overlap(self, events: Part | Batch) -> bool:
        return self.first_start <= events.last and events.first < self.last_end

    def by_slot(self) -> BySlot:
        if self._by_slot is None:
            order, first_of = counting_sort(self.slots + 1, self.slot_count + 1)
            spans = scratch((len(self), 3), np.int64)
            for field, values in enumerate((self.starts, self.ends, self.targets)):
                spans[:, field] = LATEST if values is None else values.take(order)
            self._by_slot = BySlot(first_of.astype(np.int32), spans, int(np.diff(first_of).max(initial=1)))
        return self._by_slot


class Totaller:
    """Adds up each user's events, given in waves in any order.

    With `counts_slots`, the first aggregate must be count(*).
    """

    def __init__(self, spans: Spans, aggregates: Sequence[Aggregate], *, counts_slots: bool = False) -> None:
        self.spans, self.aggregates = spans, list(aggregates)
        self.native = [each for each in aggregates if each.kind is not Kind.OTHER]
        self.totals: Floats = scratch((len(self.native), len(spans)), np.float64)
        for aggregate, totals in zip(self.native, self.totals, strict=True):
            totals.fill(0.0 if aggregate.is_zero_if_empty else np.nan)
        self.slot_rows: Longs = scratch(spans.slot_count + 1, np.int64, 0) if counts_slots else _NO_ROWS
        self._kinds = np.array([_KINDS[each.kind] for each in self.native], np.int64)
        self._others = [each for each in aggregates if each.kind is Kind.OTHER]
        self._matched: list[pa.Table] = []

    def needs(self, part: Part) -> bool:
        return bool(len(self.slot_rows)) or self.spans.overlap(part)

    def add(self, wave: Sequence[Batch], only: Spans | None = None) -> None:
        """`only` limits it to some of the spans, for events that the others, and the slots' counts, have had."""
        if not wave:
            return
        spans, slot_rows = (self.spans, self.slot_rows) if only is None else (only, _NO_ROWS)
        batches = sorted(wave, key=lambda batch: -batch.first)
        swept = [batch for batch in batches if batch.last < spans.first_end]
        masks: list[object] = []  # the kernels are given addresses, which hold nothing alive
        columns = np.zeros((len(batches), len(self.native), 3), np.int64)
        for at, aggregate in enumerate(self.native):
            if (name := aggregate.value_name) is not None:
                only_counts = aggregate.kind is Kind.COUNT
                columns[:, at] = [_describe(batch.values[name], only_counts, masks) for batch in batches]
        if self.native and swept and (len(slot_rows) or spans.first_start <= swept[0].first):
            is_swept = [batch.last < spans.first_end for batch in batches]
            self._sweep(spans, swept, columns[is_swept], slot_rows)
        for batch, own in zip(batches, columns, strict=True):
            floor = batch.first if batch.last < spans.first_end else EARLIEST - 1
            if floor < min(spans.last_start, batch.last) and self.native and spans.overlap(batch):
                for first, count, rows, targets in _pairs(batch, spans, floor):
                    event_kernels.add_pairs(rows, targets, own, first, count, self._kinds, self.totals)
            if self._others and spans.overlap(batch):
                self._keep_matched(batch, spans)

    def _sweep(self, spans: Spans, batches: list[Batch], columns: Longs, slot_rows: Longs) -> None:
        floors = np.array([batch.first for batch in reversed(batches)], np.int64)
        keys = scratch(len(spans), np.int32)
        stops = scratch((len(spans), 2), np.int32)
        edges = event_kernels.schedule(spans.slots, spans.starts, spans.targets, floors, spans.slot_count, keys, stops)
        slots = np.array([(batch.slots.address, len(batch.slots.array)) for batch in batches], np.int64)
        event_kernels.sweep(slots, columns, self._kinds, edges, stops, self.totals, slot_rows)

    def _keep_matched(self, batch: Batch, spans: Spans) -> None:
        needed = as_table([batch.columns], inputs_of(self._others))
        for first, _, rows, targets in _pairs(batch, spans, EARLIEST - 1):
            self._matched.append(needed.slice(first).take(rows).append_column(_TARGET, pa.array(targets.copy())))

    def results(self) -> dict[Aggregate, Totals]:
        """Returns each aggregate's totals, indexed by target. Adding more rows afterwards changes these arrays."""
        results: dict[Aggregate, Totals] = dict(zip(self.native, self.totals, strict=True))
        return results | dict(zip(self._others, self._other_totals(), strict=True)) if self._others else results

    def _other_totals(self) -> Iterator[Totals]:
        """What the kernels do not do, such as count(distinct day): DuckDB groups the events that they matched."""
        nothing = as_table([], inputs_of(self._others)).append_column(_TARGET, pa.array([], pa.int32()))
        sql = f"SELECT {_TARGET}, {', '.join(str(each.sql) for each in self._others)} FROM input GROUP BY 1"
        is_growing = any(each.is_growing for each in self._others)
        grouped = query(sql, pa.concat_tables(self._matched or [nothing]), "the metrics", is_growing=is_growing)
        positions = np.full(len(self.spans), -1)
        positions[arrow.integer_values(arrow.one_array(grouped[0]))] = np.arange(len(grouped))
        for aggregate, column in zip(self._others, grouped.columns[1:], strict=True):
            values = arrow.one_array(column).take(pa.array(positions, mask=positions < 0))
            if arrow.is_number(values.type):
                floats = as_floats(values, aggregate.text)
                yield np.nan_to_num(floats) if aggregate.is_zero_if_empty else floats
            else:
                yield values


def _describe(vector: Vector, only_counts: bool, masks: list[object]) -> tuple[int, int, int]:
    """Returns the line of an aggregate's input in the kernels' table of columns."""
    is_valid = 0
    if vector.null_count:
        masks.append(mask := vector.is_valid())
        is_valid = mask.ctypes.data
    if only_counts:
        return 0, 0, is_valid
    return (
        vector.address,
        event_kernels.FLOAT if vector.numbers.dtype.kind == "f" else vector.numbers.itemsize,
        is_valid,
    )


def _pairs(batch: Batch, spans: Spans, floor: int) -> Iterator[tuple[int, int, Ints, Ints]]:
    """Matches rows to spans, a few at a time.

    It yields the first row, the row count and the matches, which the next step overwrites.
    """
    first_of, table, most_per_slot = spans.by_slot()
    slots = batch.slots.numbers
    step = max(_MAX_PAIR_COUNT // most_per_slot, 1)
    times = np.full(len(slots), batch.first) if batch.times is None else batch.times
    times.flags.writeable = False  # one compiled variant serves all
    pairs = scratch((2, min(step, len(slots)) * most_per_slot + 1), np.int32)
    for first in range(0, len(slots), step):
        chosen = slice(first, first + step)
        count = event_kernels.match(slots[chosen], times[chosen], floor, first_of, table, pairs)
        yield first, len(slots[chosen]), pairs[0, :count], pairs[1, :count]
