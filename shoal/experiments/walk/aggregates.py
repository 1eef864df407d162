"""Each kind of aggregate, for all the enrolments of a block at once."""

from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.experiments.enrolment.enrol import Starts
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
from shoal.native.counting_sort import places_of, put, take
from shoal.native.working_arrays import Floats, Ints, Longs, Places, read_only, scratch
from shoal.storage.order.user_rows import LATEST, search
from shoal.storage.order.values import Times, Values
from shoal.types import arrow

Totals: TypeAlias = "Floats | pa.Array"  # by target. Numbers are floats, with NaN for NULL.

_TARGET = " target"
_ROWS_PER_RANGE = 6  # Adding up one range takes about as long as a running total over this many rows.


_COUNTING = (Kind.COUNT, Kind.SUM, Kind.DISTINCT, Kind.ACTIVE_DAYS)
_PICKS = (Kind.MIN, Kind.MAX, Kind.FIRST, Kind.LAST)


class Focus(NamedTuple):
    """The enrolments whose totals have to be worked out, and where those go."""

    stretch: Stretch
    chosen: Places | None  # None for all
    targets: Places  # of the chosen
    totals: Floats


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
        self._active: tuple[int, Places, Places] | None = None  # a day, the enrolments with events then, their targets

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

    def focus(self, stretch: Stretch, before: Floats | None, *, is_zero_if_empty: bool) -> Focus:
        """Most users have no event on a given day. Their totals of that day are empty, and those so far as `before`."""
        totals = scratch(len(self.targets), np.float64, 0 if is_zero_if_empty else np.nan) if before is None else before
        if stretch.day is None or (stretch.is_so_far and before is None):
            return Focus(stretch, None, self.targets, totals)
        if self._active is None or self._active[0] != stretch.day:
            marks = (self.of_source(index).has_rows_on(stretch.day) for index in range(len(self._sources)))
            chosen = places_of(reduce(np.logical_or, marks))
            self._active = stretch.day, chosen, take(self.targets, chosen)
        return Focus(stretch, *self._active[1:], totals)

    def has_events(self, stretch: Stretch, before: Floats | None) -> Floats:
        _, chosen, targets, totals = self.focus(stretch, before, is_zero_if_empty=True)
        ranges = (self.of_source(index).ranges(stretch, chosen) for index in range(len(self._sources)))
        return put(reduce(np.logical_or, (firsts < ends for firsts, ends in ranges)), targets, totals)

    def totals(self, aggregate: Aggregate, stretch: Stretch, before: Any = None) -> Totals:
        """For the totals up to a day, those up to the day `before` may be given. They are overwritten."""
        kind, value = aggregate.kind, aggregate.value
        if kind is Kind.OTHER:
            return self._by_duckdb(aggregate, stretch)
        if kind in _PICKS and value is not None and not value.dtype.is_number:
            picked, targets = self._pick(aggregate, Focus(stretch, None, self.targets, np.zeros(0)))
            return self._spread(picked.to_arrow(value.dtype), targets)
        if stretch.day is None and kind in _COUNTING:  # Every total is written.
            focus = Focus(stretch, None, self.targets, scratch(len(self.targets), np.float64))
        else:
            focus = self.focus(stretch, before, is_zero_if_empty=aggregate.is_zero_if_empty)
        if kind in _COUNTING:
            self._count(aggregate, focus)
        elif kind is Kind.FUNNEL:
            self._funnel(aggregate, focus)
        elif kind is Kind.TIME_TO_FIRST:
            self._time_to_first(aggregate, focus)
        else:
            picked, targets = self._pick(aggregate, focus)
            put(picked.floats(), targets, focus.totals)
        return focus.totals

    def _count(self, aggregate: Aggregate, focus: Focus) -> None:
        events = self.events(aggregate, focus.stretch)
        ranges = events.ranges(focus.stretch, focus.chosen)
        if aggregate.kind in (Kind.COUNT, Kind.SUM):
            kernel, values = events.kept(aggregate, lambda: self._summing(aggregate, events))
        else:
            kernel, values = events.kept(aggregate, lambda: _distinguishing(aggregate, events))
            ranges = events.selection(aggregate).ranges(ranges)
        if kernel is None:
            put(ranges.ends - ranges.firsts, focus.targets, focus.totals)
        else:
            kernel(values, ranges.firsts, ranges.ends, focus.targets, focus.totals)

    def _summing(self, aggregate: Aggregate, events: BlockEvents) -> tuple[Any, NDArray[Any] | None]:
        """Returns a kernel and its input. Running totals cost a step for every row, and then little for each range."""
        if (terms := events.terms(aggregate)) is None:
            return None, None
        range_count = len(self.targets) * (1 + len(self._timeline.days))
        if terms.itemsize <= 2 and len(terms) <= _ROWS_PER_RANGE * range_count:
            longest = len(terms) if terms.itemsize == 1 else events.longest()
            if longest << 8 * terms.itemsize < 2**32:  # Every total fits in 32 bits.
                return kernels.subtract_ends, _running(terms)
        return kernels.add_up, read_only(terms)

    def _having(self, aggregate: Aggregate, focus: Focus) -> tuple[Places, Ranges]:
        """Finds the places, within the focus, that have any of the rows which an aggregate takes; and those rows."""
        events = self.events(aggregate, focus.stretch)
        firsts, ends = events.selection(aggregate).ranges(events.ranges(focus.stretch, focus.chosen))
        having = places_of(firsts < ends)
        return having, Ranges(take(firsts, having), take(ends, having))

    def first_times(self, aggregate: Aggregate, focus: Focus) -> tuple[Places, Longs]:
        """Returns the places that have such an event, and its time in the source's own ticks."""
        having, ranges = self._having(aggregate, focus)
        return having, _times(aggregate, self.events(aggregate, focus.stretch)).at(ranges.firsts)

    def _time_to_first(self, aggregate: Aggregate, focus: Focus) -> None:
        events = self.events(aggregate, focus.stretch)
        having, times = self.first_times(aggregate, focus)
        starts, microseconds = self._origin(focus.stretch)
        origins, shift = events.moment(
            take(starts, having if focus.chosen is None else focus.chosen[having]), microseconds
        )
        seconds = (times - shift - origins) * float(events.clock.tick_microseconds) / 1e6
        put(seconds, take(focus.targets, having), focus.totals)

    def _pick(self, aggregate: Aggregate, focus: Focus) -> tuple[Values, Places]:
        """Picks one value for some targets. Of several at one time, the least is first and the greatest last."""
        events = self.events(aggregate, focus.stretch)
        values = events.kept(aggregate, lambda: events.selection(aggregate).values(events.values_of(aggregate)))
        having, (firsts, ends) = self._having(aggregate, focus)
        if aggregate.kind is Kind.FIRST:
            times = _times(aggregate, events)
            ends = search(times, firsts, ends, times.at(firsts), 1)
        elif aggregate.kind is Kind.LAST:
            times = _times(aggregate, events)
            firsts = search(times, firsts, ends, times.at(ends - np.uint32(1)))
        rows, is_largest = scratch(len(having), np.uint32), aggregate.kind in (Kind.MAX, Kind.LAST)
        kernels.find_extremes(read_only(values.numbers), firsts, ends, is_largest, rows)
        return values.take(rows), take(focus.targets, having)

    def _spread(self, values: pa.Array, targets: NDArray[np.integer]) -> pa.Array:
        """Puts values at their targets, and NULL at all others."""
        places = np.full(len(self.targets), -1)
        places[targets] = np.arange(len(values))
        return values.take(pa.array(places, mask=places < 0))

    def _funnel(self, funnel: Aggregate, focus: Focus) -> None:
        stretch = focus.stretch
        by_step = [(step, self.events(step, stretch)) for step in funnel.steps]
        first_events = by_step[0][1]
        times, bases = first_events.kept((funnel, stretch.period is None), lambda: _times_of_steps(by_step))
        # Few users reach the last step, so only theirs are looked at further.
        having, _ = self._having(funnel.steps[-1], focus)
        rows, ends = scratch((2, len(having), len(by_step)), np.uint32)
        for at, (step, events) in enumerate(by_step):
            own = Ranges(*(take(each, having) for each in events.ranges(stretch, focus.chosen)))
            rows[:, at], ends[:, at] = (each + bases[at] for each in events.selection(step).ranges(own))
        limit = LATEST if funnel.limit is None else funnel.limit // first_events.clock.tick_microseconds
        kernels.find_funnels(times, rows, ends, limit, take(focus.targets, having), focus.totals)

    def _by_duckdb(self, aggregate: Aggregate, stretch: Stretch) -> Totals:
        """What the kernels do not do, such as stddev(x): DuckDB groups the rows of all ranges."""
        events = self.events(aggregate, stretch)
        call = aggregate.value
        assert call is not None
        rows, owners = events.ranges(stretch).expanded()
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


def _times_of_steps(by_step: list[tuple[Aggregate, BlockEvents]]) -> tuple[Longs, Places]:
    """Puts the times of a funnel's steps in one array, and says where each step's begin."""
    every = [_times(*each) for each in by_step]
    edges = np.cumsum([0, *(len(each.steps) for each in every)]).astype(np.uint32)
    times = scratch(int(edges[-1]), np.int64)
    for own, (first, end) in zip(every, pairwise(edges), strict=True):
        np.multiply(own.steps, own.unit, out=times[first:end], dtype=np.int64)
        times[first:end] += own.origin
    return times, edges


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
    found, source = np.full(len(starts.slots), LATEST), sources[trigger.source]
    for block in cut_into_blocks(starts.slots, [source]):
        own = starts.part(block)
        nowhere = np.zeros(0, np.uint32)
        focus = Focus(Stretch(Period()), None, nowhere, np.zeros(0))
        having, times = Walk(sources, own, timeline, nowhere).first_times(trigger, focus)
        found[block][having] = np.maximum(timeline.ticks_of(source.clock, times), own.assigned[having])
    return found
