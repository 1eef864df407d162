"""One source's events for a block of enrolments: each one's range of rows, and the values of expressions."""

from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.experiments.enrolment.enrol import Starts
from shoal.experiments.evaluation.expression import not_finite
from shoal.experiments.planning.timeline import Timeline
from shoal.experiments.spec.metrics import DAYS_COLUMN, SECONDS_COLUMN, Aggregate, Kind, Period
from shoal.experiments.walk import kernels
from shoal.experiments.walk.bucket_events import BucketEvents
from shoal.experiments.walk.user_days import UserDays
from shoal.native.counting_sort import take
from shoal.native.working_arrays import Longs, Mask, Places, read_only, scratch
from shoal.storage.order.user_rows import EARLIEST, GatheredRows, RowsInPlace, UserRows, cut, search
from shoal.storage.order.values import Times, Values
from shoal.types.dtypes import DAY_MICROSECONDS

Kept = TypeVar("Kept")


class Ranges(NamedTuple):
    firsts: Places
    ends: Places

    def expanded(self) -> tuple[Longs, Longs]:
        """Lists every row of every range, and the number of the range that it is of."""
        counts = (self.ends - self.firsts).astype(np.int64)
        owners = np.arange(len(counts)).repeat(counts)
        return np.arange(len(owners)) + (self.firsts - (counts.cumsum() - counts))[owners], owners

    def parts(self, row_count: int) -> list[slice]:
        """Cuts the ranges into parts of about so many rows."""
        totals = np.cumsum(self.ends - self.firsts, dtype=np.int64)
        cuts = np.flatnonzero(np.diff(totals // row_count)) + 1
        return [slice(*each) for each in pairwise([0, *cuts.tolist(), len(totals)])]


class Stretch(NamedTuple):
    """A stretch of each user's time: a period after the start, or else the time before assignment."""

    period: Period | None
    days: UserDays | None = None  # This narrows the period to each of these days, or to the time up to its end.
    is_so_far: bool = False


BEFORE_ASSIGNMENT = Stretch(None)


class Selection(NamedTuple):
    """The rows that an aggregate takes, one after another."""

    rows: Places | None  # None if it takes all
    ranks: Places | None  # by row: how many are selected before it

    def ranges(self, of_rows: Ranges) -> Ranges:
        if self.ranks is None:
            return of_rows
        return Ranges(take(self.ranks, of_rows.firsts), take(self.ranks, of_rows.ends))

    def values(self, of_rows: Values) -> Values:
        return of_rows if self.rows is None else of_rows._replace(is_valid=None).take(self.rows)

    def times(self, of_rows: Times | None) -> Times:
        assert of_rows is not None
        return of_rows if self.rows is None else of_rows._replace(steps=take(of_rows.steps, self.rows))


class BlockEvents:
    """It is also the `Inputs` of expressions over its rows.

    With an `origin`, each enrolment gets a copy of its user's rows, which can then say how long after that they came.
    """

    def __init__(
        self, bucket: BucketEvents, starts: Starts, timeline: Timeline, origin: tuple[Longs, int] | None = None
    ) -> None:
        self.bucket, self.clock = bucket, bucket.clock
        self._starts, self._timeline, self._origin = starts, timeline, origin
        self.by_value = bucket.by_value
        self.is_users_first = np.ones(len(starts.slots), np.bool_)  # by enrolment
        np.not_equal(starts.slots[1:], starts.slots[:-1], out=self.is_users_first[1:])
        self.has_repeats = not self.is_users_first.all()
        self._rows, users = self._fetch_rows(starts.slots.view(np.uint32) + np.uint32(1))
        offsets = self._rows.offsets
        self.times = self._rows.times
        self.row_count = int(offsets[-1])
        self._whole = Ranges(offsets[:-1], offsets[1:])
        if users is not None:
            self._whole = Ranges(take(offsets, users), take(offsets[1:], users))
        firsts = self._find(self._whole, self.clock.horizon)
        # These are the rows within the dates asked for, and from the horizon on.
        self.dated = Ranges(firsts, self._find(Ranges(firsts, self._whole.ends), self.clock.until))
        self.stops = (
            None if starts.stops is None or self.clock.time is None else timeline.end_in(self.clock, starts.stops)
        )
        self._kept: dict[Hashable, Any] = {}
        self._edges: tuple[range, Places] | None = None  # of the latest span of days
        self._by_day: tuple[Stretch, Ranges] | None = None  # the latest that was asked for

    def _fetch_rows(self, indexes: Places) -> tuple[UserRows, Places | None]:
        """Also returns each enrolment's user among those rows, or None if that is its own number."""
        merged, bounds = self.bucket.merged, (self.bucket.read_from, self.clock.until)
        if self._origin is not None:
            return GatheredRows(merged, indexes, *bounds), None
        [run, *others] = merged.runs
        # Plain sums are taken where the rows lie. Anything else is computed for every row, so others' must go first.
        if not others and self.bucket.source.has_only_sums and all(each.is_finite for each in run.columns.values()):
            return RowsInPlace(run, int(indexes[0]), int(indexes[-1]) + 1), indexes - indexes[0]
        if not self.has_repeats:
            return GatheredRows(merged, indexes, *bounds), None
        distinct = self._select(self.is_users_first)
        assert distinct.rows is not None and distinct.ranks is not None
        return GatheredRows(merged, take(indexes, distinct.rows), *bounds), distinct.ranks[1:] - np.uint32(1)

    def kept(self, key: Hashable, compute: Callable[[], Kept]) -> Kept:
        """Computes something once, for all the metrics that are walked together."""
        if key not in self._kept:
            self._kept[key] = compute()
        known: Kept = self._kept[key]
        return known

    def forget_columns(self) -> None:
        self._kept = {key: each for key, each in self._kept.items() if isinstance(key, Stretch)}

    def _find(self, within: Ranges, bounds: Longs | int, shift: int = 0) -> Places:
        return search(self.times, *within, bounds, shift)

    def longest(self) -> int:
        """The most rows that one user has."""
        return self.kept(("longest",), lambda: int((self._whole.ends - self._whole.firsts).max()))

    def moment(self, ticks: Longs, microseconds: int = 0) -> tuple[Longs, int]:
        """So long after these ticks of the timeline, in the source's own: an array, and a number to add to it."""
        return self._timeline.moment(self.clock, ticks, microseconds)

    def first_from(self, ticks: Longs, microseconds: int = 0) -> Places:
        """Finds each enrolment's first row that is at least so long after its tick."""
        return (
            self.dated.firsts if self.clock.time is None else self._find(self.dated, *self.moment(ticks, microseconds))
        )

    def _ranges_in(self, period: Period | None) -> Ranges:
        starts = self._starts
        if period is None:
            assert self._timeline.lookback is not None
            firsts = self._find(self._whole, *self.moment(starts.assigned, -self._timeline.lookback))
            return Ranges(firsts, self._find(Ranges(firsts, self._whole.ends), *self.moment(starts.assigned)))
        if period.window is None:
            ranges = Ranges(self.first_from(starts.starts, period.delay), self.dated.ends)
            return ranges if self.stops is None else ranges._replace(ends=self._find(ranges, self.stops))
        endless = self.ranges(Stretch(Period(period.delay)))
        if self.clock.time is None:
            return endless
        return endless._replace(ends=self._find(endless, *self.moment(starts.starts, period.delay + period.window)))

    def day_edges(self, span: range) -> Places:
        """By enrolment: its first row from its start on, and where each of these days begins, and the last ends."""
        if self._edges is None or self._edges[0] != span:
            assert self.times is not None
            bounds = [EARLIEST, *map(self.clock.start_of, range(span.start, span.stop + 1))]
            self._edges = span, cut(self.times, *self.ranges(Stretch(Period())), np.array(bounds))
        return self._edges[1]

    def ranges(self, stretch: Stretch) -> Ranges:
        """Returns the range of each enrolment, or of each of the stretch's days."""
        period, days, is_so_far = stretch
        whole = self.kept(Stretch(period), lambda: self._ranges_in(period))
        if days is None:
            return whole
        if self._by_day is None or self._by_day[0] != stretch:
            edges = self.day_edges(days.span).ravel()
            firsts = take(whole.firsts, days.enrolments) if is_so_far else take(edges, days.places)
            ends = take(edges[1:], days.places)
            if period != Period():
                opening, closing = (take(each, days.enrolments) for each in whole)
                firsts, ends = firsts.clip(opening, closing), ends.clip(opening, closing)
            self._by_day = stretch, Ranges(firsts, ends)
        return self._by_day[1]

    def _since_origin(self, name: str) -> Values:
        assert self._origin is not None and self.times is not None
        origins, shift = self.moment(*self._origin)
        ticks = self.times.at() - shift - origins.repeat(np.diff(self._rows.offsets))
        if name == DAYS_COLUMN:
            return Values(ticks // (DAY_MICROSECONDS // self.clock.tick_microseconds))
        return Values(ticks * float(self.clock.tick_microseconds) / 1e6)

    def _fetch_column(self, name: str, *, marks_nulls: bool = True) -> Values:
        if name in (SECONDS_COLUMN, DAYS_COLUMN):
            return self._since_origin(name)
        column = self.bucket.columns[name]
        if column == self.bucket.time_column and self.bucket.has_time_in_ticks:
            assert self.times is not None
            return Values(self.times.at())
        values = self._rows.column(column, marks_nulls=marks_nulls)
        if not values.is_finite:
            raise not_finite(f"{name} of the events")
        return values

    def values(self, name: str) -> Values:
        return self.kept(name, lambda: self._fetch_column(name))

    def arrow(self, name: str) -> pa.Array:
        values = self.values(name)
        column = self.bucket.columns.get(name)
        return pa.array(values.numbers) if column is None else values.to_arrow(column.type)

    def values_of(self, aggregate: Aggregate) -> Values:
        """The value that an aggregate takes from each row."""
        value, is_exact = aggregate.value, aggregate.kind is Kind.DISTINCT
        assert value is not None
        return self.kept(("value", value, is_exact), lambda: value.values(self, must_be_exact=is_exact))

    def terms(self, aggregate: Aggregate) -> NDArray[Any] | None:
        """What each row adds to a sum or a count, which is 0 for one that it does not take. None is for 1 each."""
        if aggregate.kind is Kind.COUNT:
            return None if (is_taken := self.taken(aggregate)) is None else is_taken.view(np.int8)
        assert aggregate.value is not None
        if (name := aggregate.value.column) is None or name in self._kept:
            values = self.values_of(aggregate)
        else:
            values = self._fetch_column(name, marks_nulls=False)
        terms = values.numbers if values.dictionary is None else np.nan_to_num(values.floats())
        meets = self.meeting(aggregate)
        return terms if meets is None else terms * meets

    def meeting(self, aggregate: Aggregate) -> Mask | None:
        """Marks the rows that meet an aggregate's condition, or returns None for all."""
        condition = aggregate.condition
        return None if condition is None else self.kept(("condition", condition), lambda: condition.holds(self))

    def _has_every_value(self, aggregate: Aggregate) -> bool:
        """Whether that is known without a look. A row without a time is not in the order."""
        time = self.bucket.time_column
        return aggregate.value is None or (time is not None and aggregate.value.dated_column == time.name)

    def taken(self, aggregate: Aggregate) -> Mask | None:
        """Marks the rows that meet its condition and have a value, or returns None for all."""

        def compute() -> Mask | None:
            meets = self.meeting(aggregate)
            has_value = None if self._has_every_value(aggregate) else self.values_of(aggregate).present()
            if meets is None or has_value is None:
                return has_value if meets is None else meets
            return meets & has_value

        return self.kept(("taken", aggregate.value, aggregate.condition), compute)

    @staticmethod
    def _select(is_selected: Mask | None) -> Selection:
        if is_selected is None:
            return Selection(None, None)
        ranks, rows = scratch((2, len(is_selected) + 1), np.uint32)
        return Selection(rows[: kernels.select(read_only(is_selected), ranks, rows)], ranks)

    def selection(self, aggregate: Aggregate) -> Selection:
        return self.kept(
            ("selection", aggregate.value, aggregate.condition), lambda: self._select(self.taken(aggregate))
        )
