"""Each kind of aggregate, for all the enrolments of a block at once."""

from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.experiments.enrolment.enrol import Starts
from shoal.experiments.enrolment.row_selection import places_of
from shoal.experiments.evaluation.expression import as_floats
from shoal.experiments.planning.timeline import Timeline
from shoal.experiments.spec.days import local_days
from shoal.experiments.spec.metrics import Aggregate, Kind, Period
from shoal.experiments.walk import kernels
from shoal.experiments.walk.block_events import BlockEvents, Ranges, Stretch
from shoal.experiments.walk.bucket_events import BucketEvents, cut_into_blocks
from shoal.expressions.duckdb_sql import for_duckdb
from shoal.expressions.growth import may_outgrow
from shoal.expressions.rows import query
from shoal.native.counting_sort import put, take
from shoal.native.working_arrays import Floats, Ints, Longs, Places, read_only, scratch
from shoal.storage.order.user_rows import LATEST, search
from shoal.storage.order.values import Times
from shoal.types import arrow

Totals: TypeAlias = "Floats | pa.Array"  # by target. Numbers are floats, with NaN for NULL.

_TARGET = " target"
_ROWS_PER_RANGE = 6  # Adding up one range takes about as long as a running total over this many rows.


def _linked(values: NDArray[Any]) -> Ints:
    """Finds for each value the nearest equal one before it, or -1."""
    low, high = (values.min(), values.max()) if len(values) else (0, 0)
    if values.dtype.kind == "i" and int(high) - int(low) <= 4 * len(values):
        codes, code_count = np.subtract(values, low, dtype=np.int64).astype(np.uint32), int(high) - int(low) + 1
    else:
        encoded = pa.array(values + 0).dictionary_encode()  # Adding 0 makes -0.0 the same as 0.0.
        codes, code_count = arrow.raw_values(encoded.indices, np.uint32), len(encoded.dictionary)
    previous = scratch(len(values), np.int32)
    kernels.link_equal_codes(read_only(codes), np.full(code_count, -1, np.int32), previous)
    return previous


class Walk:
    """The events of one block of enrolments, in all sources. `targets` gives each enrolment its place in totals."""

    def __init__(self, sources: list[BucketEvents], starts: Starts, timeline: Timeline, targets: Places) -> None:
        self._sources, self._timeline = sources, timeline
        self.starts, self.targets = starts, targets
        self._events: dict[tuple[int, int | None], BlockEvents] = {}

    def of_source(self, source: int, origin: tuple[Longs, int] | None = None) -> BlockEvents:
        key = source, None if origin is None else origin[1]
        if key not in self._events:
            self._events[key] = BlockEvents(self._sources[source], self.starts, self._timeline, origin)
        return self._events[key]

    def _origin(self, stretch: Stretch) -> tuple[Longs, int]:
        """A covariate is measured as if its user had been assigned when the time before assignment began."""
        if stretch.period is not None:
            return self.starts.starts, 0
        assert self._timeline.lookback is not None
        return self.starts.assigned, -self._timeline.lookback

    def events(self, aggregate: Aggregate, stretch: Stretch) -> BlockEvents:
        return self.of_source(aggregate.source, self._origin(stretch) if aggregate.is_since_assignment else None)

    def forget_columns(self) -> None:
        for events in self._events.values():
            events.forget_columns()

    def arranged(self, by_enrolment: NDArray[Any], dtype: Any = np.float64) -> NDArray[Any]:
        return put(by_enrolment, self.targets, scratch(len(self.targets), dtype))

    def totals(self, aggregate: Aggregate, stretch: Stretch) -> Totals:
        if aggregate.kind is Kind.FUNNEL:
            return self._funnel(aggregate, stretch)
        events = self.events(aggregate, stretch)
        ranges = events.ranges(stretch)
        match aggregate.kind:
            case Kind.COUNT | Kind.SUM:
                return self._by_kernel(*events.kept(aggregate, lambda: self._summing(aggregate, events)), ranges)
            case Kind.DISTINCT | Kind.ACTIVE_DAYS:
                counting = events.kept(aggregate, lambda: _distinguishing(aggregate, events))
                return self._by_kernel(*counting, events.selection(aggregate).ranges(ranges))
            case Kind.TIME_TO_FIRST:
                times = self.first_times(aggregate, stretch)
                origins, shift = events.moment(*self._origin(stretch))
                seconds = (times - shift - origins) * float(events.clock.tick_microseconds) / 1e6
                return self.arranged(np.where(times == LATEST, np.nan, seconds))
            case Kind.OTHER:
                return self._by_duckdb(aggregate, events, ranges)
            case _:
                return self._pick(aggregate, events, ranges)

    def _summing(self, aggregate: Aggregate, events: BlockEvents) -> tuple[Any, NDArray[Any] | None]:
        """Returns a kernel and its input. Running totals cost a step for every row, and then little for each range."""
        if (terms := events.terms(aggregate)) is None:
            return None, None
        range_count = len(self.targets) * (1 + len(self._timeline.days))
        if terms.itemsize <= 2 and len(terms) <= _ROWS_PER_RANGE * range_count:
            longest = len(terms) if terms.itemsize == 1 else events.longest
            if longest << 8 * terms.itemsize < 2**32:  # Every total fits in 32 bits.
                return kernels.subtract_ends, _running(terms)
        return kernels.add_up, read_only(terms)

    def _by_kernel(self, kernel: Any, values: NDArray[Any] | None, ranges: Ranges) -> Floats:
        if kernel is None:
            return self.arranged(ranges.ends - ranges.firsts)
        totals = scratch(len(self.targets), np.float64)
        kernel(values, ranges.firsts, ranges.ends, self.targets, totals)
        return totals

    def first_times(self, aggregate: Aggregate, stretch: Stretch) -> Longs:
        """By enrolment, in the source's own ticks. It is LATEST if there is no such event."""
        events = self.events(aggregate, stretch)
        firsts, ends = events.selection(aggregate).ranges(events.ranges(stretch))
        having = places_of(firsts < ends)
        return put(_times(aggregate, events).at(take(firsts, having)), having, np.full(len(firsts), LATEST))

    def _pick(self, aggregate: Aggregate, events: BlockEvents, of_rows: Ranges) -> Totals:
        """Picks one of each user's values. Of several at one time, the least is first and the greatest last."""
        assert aggregate.value is not None
        selection = events.selection(aggregate)
        values = events.kept(aggregate, lambda: selection.values(events.values_of(aggregate)))
        firsts, ends = selection.ranges(of_rows)
        having = places_of(firsts < ends)
        firsts, ends = take(firsts, having), take(ends, having)
        if aggregate.kind is Kind.FIRST:
            times = _times(aggregate, events)
            ends = search(times, firsts, ends, times.at(firsts), 1)
        elif aggregate.kind is Kind.LAST:
            times = _times(aggregate, events)
            firsts = search(times, firsts, ends, times.at(ends - np.uint32(1)))
        rows, is_largest = scratch(len(having), np.uint32), aggregate.kind in (Kind.MAX, Kind.LAST)
        kernels.find_extremes(read_only(values.numbers), firsts, ends, is_largest, rows)
        picked, targets = values.take(rows), take(self.targets, having)
        if aggregate.value.dtype.is_number:
            return put(picked.floats(), targets, np.full(len(self.targets), np.nan))
        return self._spread(picked.to_arrow(aggregate.value.dtype), targets)

    def _spread(self, values: pa.Array, targets: NDArray[np.integer]) -> pa.Array:
        """Puts values at their targets, and NULL at all others."""
        places = np.full(len(self.targets), -1)
        places[targets] = np.arange(len(values))
        return values.take(pa.array(places, mask=places < 0))

    def _funnel(self, funnel: Aggregate, stretch: Stretch) -> Floats:
        by_step = [(step, self.events(step, stretch)) for step in funnel.steps]
        first_events = by_step[0][1]
        key = funnel, stretch.period is None
        times = first_events.kept(key, lambda: np.concatenate([_times(*each).at() for each in by_step]))
        ranges = [events.selection(step).ranges(events.ranges(stretch)) for step, events in by_step]
        having = places_of(np.logical_and.reduce([firsts < ends for firsts, ends in ranges]))
        lengths = [len(_times(*each).steps) for each in by_step]
        bases = np.cumsum([0, *lengths[:-1]]).astype(np.uint32)
        rows, ends = (np.stack([take(each[side], having) for each in ranges], axis=1) + bases for side in (0, 1))
        limit = LATEST if funnel.limit is None else funnel.limit // first_events.clock.tick_microseconds
        totals = scratch(len(self.targets), np.float64, 0)
        kernels.find_funnels(times, rows, ends, limit, take(self.targets, having), totals)
        return totals

    def _by_duckdb(self, aggregate: Aggregate, events: BlockEvents, ranges: Ranges) -> Totals:
        """What the kernels do not do, such as stddev(x): DuckDB groups the rows of all ranges."""
        call = aggregate.value
        assert call is not None
        rows, owners = ranges.expanded()
        columns = {name: events.kept((name, "arrow"), partial(events.arrow, name)).take(rows) for name in call.types}
        sql = f'SELECT "{_TARGET}", {for_duckdb(call.node)} FROM input GROUP BY 1'
        table = pa.table(columns | {_TARGET: self.targets[owners]})
        targets, found = map(arrow.one_array, query(sql, table, call.what, is_growing=may_outgrow(call.node)).columns)
        values = self._spread(found, targets.to_numpy())
        if not arrow.is_number(values.type):
            return values
        floats = as_floats(values, call.text)
        return np.nan_to_num(floats) if aggregate.is_zero_if_empty else floats


def _times(aggregate: Aggregate, events: BlockEvents) -> Times:
    """The times of the rows that an aggregate takes."""
    key = "times", aggregate.value, aggregate.condition
    return events.kept(key, lambda: events.selection(aggregate).times(events.times))


def _running(terms: NDArray[Any]) -> Ints:
    running = scratch(len(terms) + 1, np.int32)
    kernels.run_up(read_only(terms), running)
    return running


def _distinguishing(aggregate: Aggregate, events: BlockEvents) -> tuple[Any, Ints]:
    """Returns a kernel that counts distinct values, and its input. A user's days need no search, as they ascend."""
    time, value = events.clock.time, aggregate.value
    is_of_days = value is None or (time is not None and time.is_in_ticks and value.dated_column == time.column.name)
    if not is_of_days:
        return kernels.count_distinct, _linked(events.selection(aggregate).values(events.values_of(aggregate)).numbers)
    assert time is not None
    times = _times(aggregate, events)
    is_new = scratch(len(times.steps), np.bool_)
    if time.has_only_dates or (time.zone is not None and value is None):  # As in SQL, date() is in UTC.
        days = times.steps if time.has_only_dates else local_days(times.at(), time.zone)
        np.not_equal(days[1:], days[:-1], out=is_new[1:])
    else:
        kernels.mark_new_days(read_only(times.steps), times.origin, times.unit, is_new)
    return kernels.count_days, _running(is_new.view(np.int8))


def find_triggers(trigger: Aggregate, sources: list[BucketEvents], timeline: Timeline, starts: Starts) -> Longs:
    """Returns the time from which each user counts, in the timeline's ticks, or LATEST for one who never does."""
    found, source = np.empty(len(starts.slots), np.int64), sources[trigger.source]
    for block in cut_into_blocks(starts.slots, [source]):
        own = starts.part(block)
        times = Walk(sources, own, timeline, np.zeros(0, np.uint32)).first_times(trigger, Stretch(Period()))
        is_met = times < LATEST
        found[block] = LATEST
        found[block][is_met] = np.maximum(timeline.ticks_of(source.clock, times[is_met]), own.assigned[is_met])
    return found
