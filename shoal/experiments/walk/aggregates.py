"""Each kind of aggregate, for all the enrolments of a block at once."""

import re
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.experiments.enrolment.enrol import Starts
from shoal.experiments.evaluation.expression import as_floats
from shoal.experiments.planning.timeline import Timeline
from shoal.experiments.spec.days import local_days
from shoal.experiments.spec.metrics import Aggregate, Kind
from shoal.experiments.walk import kernels
from shoal.experiments.walk.block_events import BlockEvents, Ranges, Stretch
from shoal.experiments.walk.bucket_events import BLOCK_ROWS, BucketEvents
from shoal.experiments.walk.user_days import UserDays
from shoal.expressions.duckdb_sql import for_duckdb
from shoal.expressions.growth import may_outgrow
from shoal.expressions.nodes import Call
from shoal.expressions.rows import query
from shoal.native.counting_sort import places_of, put, take
from shoal.native.working_arrays import Floats, Ints, Longs, Places, read_only, scratch
from shoal.storage.order.user_rows import LATEST, search
from shoal.storage.order.values import Times, Values, joined
from shoal.types import arrow

Totals: TypeAlias = "Floats | pa.Array"  # by target, or as `UserDays` has them. Numbers are floats, with NaN for NULL.

_TARGET = " target"
_ORDER_FREE = re.compile(r"count|sum|avg.*|corr|median|(var|stddev|covar|percentile|quantile|bool|bitmap).*")
_ROWS_PER_RANGE = 6  # Adding up one range takes about as long as a running total over this many rows.
_COUNTING = (Kind.COUNT, Kind.SUM, Kind.DISTINCT, Kind.ACTIVE_DAYS)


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

    def user_days(self, span: range) -> UserDays:
        edges = [self.of_source(index).day_edges(span) for index in range(len(self._sources))]
        return UserDays(span, edges, self.targets)

    def _targets(self, stretch: Stretch) -> Places:
        """Where the total of each of a stretch's ranges goes."""
        return self.targets if stretch.days is None else stretch.days.targets

    def _total_count(self, stretch: Stretch) -> int:
        return len(self.targets) if stretch.days is None else len(stretch.days.targets) + 1

    def _unwritten(self, stretch: Stretch, dtype: Any = np.float64) -> NDArray[Any]:
        """For totals that are written for every range, and are 0 for a user without events."""
        totals = scratch(self._total_count(stretch), dtype)
        totals[-1] = 0
        return totals

    def has_events(self, stretch: Stretch) -> Floats:
        ranges = (self.of_source(index).ranges(stretch) for index in range(len(self._sources)))
        marks = reduce(np.logical_or, (firsts < ends for firsts, ends in ranges))
        return put(marks, self._targets(stretch), self._unwritten(stretch))

    def selected_ranges(self, aggregate: Aggregate, stretch: Stretch) -> list[Places]:
        """Returns, laid out as totals, where each range begins and ends among the rows that an aggregate takes."""
        events = self.events(aggregate, stretch)
        ranges = events.selection(aggregate).ranges(events.ranges(stretch))
        return [put(each, self._targets(stretch), self._unwritten(stretch, np.uint32)) for each in ranges]

    def totals(self, aggregate: Aggregate, stretch: Stretch) -> Totals:
        kind, value = aggregate.kind, aggregate.value
        if kind in _COUNTING:
            return self._count(aggregate, stretch)
        if kind is Kind.OTHER:
            return self._by_duckdb(aggregate, stretch)
        if kind is Kind.FUNNEL:
            return self._funnel(aggregate, stretch)
        if kind is Kind.TIME_TO_FIRST:
            having, found = self._times_to_first(aggregate, stretch)
        else:
            assert value is not None
            having, picked = self._pick(aggregate, stretch)
            if not value.dtype.is_number:
                return self._spread(picked.to_arrow(value.dtype), take(self._targets(stretch), having), stretch)
            found = picked.floats()
        totals = scratch(self._total_count(stretch), np.float64, np.nan)
        return put(found, take(self._targets(stretch), having), totals)

    def _count(self, aggregate: Aggregate, stretch: Stretch) -> Floats:
        events = self.events(aggregate, stretch)
        ranges, targets, totals = events.ranges(stretch), self._targets(stretch), self._unwritten(stretch)
        if aggregate.kind in (Kind.COUNT, Kind.SUM):
            kernel, values = events.kept(aggregate, lambda: self._summing(aggregate, events))
        else:
            kernel, values = events.kept(aggregate, lambda: _distinguishing(aggregate, events))
            ranges = events.selection(aggregate).ranges(ranges)
        if kernel is None:
            return put(ranges.ends - ranges.firsts, targets, totals)
        kernel(values, ranges.firsts, ranges.ends, targets, totals)
        return totals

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

    def _having(self, aggregate: Aggregate, stretch: Stretch) -> tuple[Places, Ranges]:
        """Finds which of a stretch's ranges have any of the rows that an aggregate takes; and those rows."""
        events = self.events(aggregate, stretch)
        firsts, ends = events.selection(aggregate).ranges(events.ranges(stretch))
        having = places_of(firsts < ends)
        return having, Ranges(take(firsts, having), take(ends, having))

    def first_times(self, aggregate: Aggregate, stretch: Stretch) -> tuple[Places, Longs]:
        """Returns the ranges that have such an event, and its time in the source's own ticks."""
        having, ranges = self._having(aggregate, stretch)
        return having, _times(aggregate, self.events(aggregate, stretch)).at(ranges.firsts)

    def _times_to_first(self, aggregate: Aggregate, stretch: Stretch) -> tuple[Places, Floats]:
        events = self.events(aggregate, stretch)
        having, times = self.first_times(aggregate, stretch)
        starts, microseconds = self._origin(stretch)
        enrolments = having if stretch.days is None else take(stretch.days.enrolments, having)
        origins, shift = events.moment(take(starts, enrolments), microseconds)
        return having, (times - shift - origins) * float(events.clock.tick_microseconds) / 1e6

    def _pick(self, aggregate: Aggregate, stretch: Stretch) -> tuple[Places, Values]:
        """Picks one value for some ranges. Of several at one time, the least is first and the greatest last."""
        events = self.events(aggregate, stretch)
        values = events.kept(aggregate, lambda: events.selection(aggregate).values(events.values_of(aggregate)))
        having, (firsts, ends) = self._having(aggregate, stretch)
        if aggregate.kind is Kind.FIRST:
            times = _times(aggregate, events)
            ends = search(times, firsts, ends, times.at(firsts), 1)
        elif aggregate.kind is Kind.LAST:
            times = _times(aggregate, events)
            firsts = search(times, firsts, ends, times.at(ends - np.uint32(1)))
        rows, is_largest = scratch(len(having), np.uint32), aggregate.kind in (Kind.MAX, Kind.LAST)
        kernels.find_extremes(read_only(values.numbers), firsts, ends, is_largest, rows)
        return having, values.take(rows)

    def _spread(self, values: pa.Array, targets: NDArray[np.integer], stretch: Stretch) -> pa.Array:
        """Puts values at their targets, and NULL at all others."""
        places = np.full(self._total_count(stretch), -1)
        places[targets] = np.arange(len(values))
        return values.take(pa.array(places, mask=places < 0))

    def _funnel(self, funnel: Aggregate, stretch: Stretch) -> Floats:
        by_step = [(step, self.events(step, stretch)) for step in funnel.steps]
        first_events = by_step[0][1]
        times, bases = first_events.kept((funnel, stretch.period is None), lambda: _times_of_steps(by_step))
        # Few users reach the last step, so only theirs are looked at further.
        having, _ = self._having(funnel.steps[-1], stretch)
        rows, ends = scratch((2, len(having), len(by_step)), np.uint32)
        for at, (step, events) in enumerate(by_step):
            own = Ranges(*(take(each, having) for each in events.ranges(stretch)))
            rows[:, at], ends[:, at] = (each + bases[at] for each in events.selection(step).ranges(own))
        limit = LATEST if funnel.limit is None else funnel.limit // first_events.clock.tick_microseconds
        totals = scratch(self._total_count(stretch), np.float64, 0)
        kernels.find_funnels(times, rows, ends, limit, take(self._targets(stretch), having), totals)
        return totals

    def _by_duckdb(self, aggregate: Aggregate, stretch: Stretch) -> Totals:
        """What the kernels do not do, such as stddev(x): DuckDB groups the rows of all ranges."""
        events, call = self.events(aggregate, stretch), aggregate.value
        assert call is not None
        columns = {name: events.kept((name, "arrow"), partial(events.arrow, name)) for name in call.types}
        sql = f'SELECT "{_TARGET}", {for_duckdb(call.node)} FROM input GROUP BY 1'
        is_order_free = any(_ORDER_FREE.fullmatch(each.name) for each in call.node.find_all(Call))
        ranges, results = events.ranges(stretch), []
        for part in ranges.parts(
            BLOCK_ROWS
        ):  # The ranges up to each day overlap, and have many times the block's rows.
            rows, owners = Ranges(ranges.firsts[part], ranges.ends[part]).expanded()
            own = {name: each.take(rows) for name, each in columns.items()}
            table = pa.table(own | {_TARGET: self._targets(stretch)[part][owners]})
            if not is_order_free:  # Ties, as in max_by() or mode(), must not go by the order in which rows were loaded.
                table = table.sort_by([(name, "ascending") for name in (_TARGET, *own)])
            results.append(query(sql, table, call.what, is_growing=may_outgrow(call.node)))
        targets, found = map(arrow.one_array, pa.concat_tables(results).columns)
        values = self._spread(found, targets.to_numpy(), stretch)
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
    return joined([each.at() for each in every], np.int64), edges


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
