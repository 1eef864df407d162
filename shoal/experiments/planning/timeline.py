"""Puts assignment times on one integer axis, and relates each source's times to it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.experiments.spec.clocks import SourceClock, TimeColumn
from shoal.experiments.spec.days import day_start, day_starts, local_day, local_days
from shoal.experiments.spec.schedule import Dates
from shoal.ingest.inference.epoch_units import DAY_NUMBERS
from shoal.native.working_arrays import Longs
from shoal.storage.order.user_rows import EARLIEST, LATEST
from shoal.types.dtypes import DAY_MICROSECONDS

_HOUR_MICROSECONDS = DAY_MICROSECONDS // 24


class Timeline(NamedTuple):
    assigned_at: TimeColumn | None
    clocks: tuple[SourceClock, ...]  # by source
    tick_microseconds: int  # a day if the assignments, or all the sources, have only dates
    zone: str | None  # where days begin; None for UTC
    window: int | None  # in microseconds
    lookback: int | None  # in microseconds: how long before assignment events make a covariate
    assigned_until: int = LATEST  # excluded
    days: range = range(0)  # for results by day, in days since 1970
    counts_hours: bool = False  # users' arrivals are counted by the hour, and not by the day
    switchback: int | None = None  # In microseconds. Each assignment is then a period of this length, and a unit.
    washout: int = 0  # in microseconds: the start of each period, which does not count

    @property
    def is_by_date(self) -> bool:
        return self.tick_microseconds == DAY_MICROSECONDS

    def days_of(self, ticks: Longs) -> Longs:
        return ticks if self.is_by_date else local_days(ticks, self.zone)

    def day_of(self, tick: int) -> int:
        return tick if self.is_by_date else local_day(tick, self.zone)

    def arrivals_of(self, ticks: Longs) -> Longs:
        """Converts ticks to days or hours since 1970, or to the periods of a switchback."""
        if self.switchback is not None:
            return ticks // (self.switchback // self.tick_microseconds)
        return ticks // _HOUR_MICROSECONDS if self.counts_hours else self.days_of(ticks)

    def day_of_arrival(self, arrival: int) -> int:
        if self.switchback is not None:
            return self.day_of(arrival * (self.switchback // self.tick_microseconds))
        return self.day_of(arrival * _HOUR_MICROSECONDS) if self.counts_hours else arrival

    def name_arrival(self, arrival: int) -> str:
        return self.name_day(self.day_of_arrival(arrival))

    def arrival_at(self, moment: int) -> int:
        """The day or the hour of a moment, which is in microseconds."""
        return moment // _HOUR_MICROSECONDS if self.counts_hours else local_day(moment, self.zone)

    @property
    def recorded_day(self) -> int | None:
        """The last day that the run has events for, if that has been looked up."""
        days = [clock.recorded_day for clock in self.clocks if clock.recorded_day is not None]
        return min(max(days), self.day_of(self.assigned_until - 1)) if days else None

    def start_of(self, day: int) -> int:
        return day if self.is_by_date else day_start(day, self.zone)

    def dates_of(self, dates: Dates) -> Dates:
        """Converts an experiment's start and end to ticks.

        Where dates are compared, a day that it ran for part of counts.
        """
        if not self.is_by_date:
            return dates
        start = EARLIEST if dates.start == EARLIEST else local_day(dates.start, self.zone)
        return Dates(start, LATEST if dates.end == LATEST else local_day(dates.end - 1, self.zone) + 1)

    def name_day(self, day: int) -> str:
        is_numbered = any(each and each.scale == DAY_NUMBERS for each in self.time_columns)
        return str(day if is_numbered else np.datetime64(day, "D"))

    @property
    def time_columns(self) -> list[TimeColumn]:
        return [each for each in (self.assigned_at, *(clock.time for clock in self.clocks)) if each]

    def assigned_ticks(self, values: NDArray[np.generic]) -> Longs:
        assert self.assigned_at is not None
        if self.assigned_at.has_only_dates and not self.is_by_date:
            return day_starts(self.assigned_at.ticks(values, DAY_MICROSECONDS), self.zone)
        return self.assigned_at.ticks(values, self.tick_microseconds)

    def compares_dates(self, clock: SourceClock) -> bool:
        return self.is_by_date or clock.tick_microseconds == DAY_MICROSECONDS

    def moment(self, clock: SourceClock, ticks: Longs, microseconds: int) -> tuple[Longs, int]:
        """So long after these ticks, in a source's own: an array, and a number to add to it."""
        if clock.tick_microseconds == self.tick_microseconds:
            return ticks, microseconds // self.tick_microseconds
        if not self.is_by_date:
            return local_days(ticks, self.zone), microseconds // DAY_MICROSECONDS
        assert clock.time is not None
        return day_starts(ticks + microseconds // DAY_MICROSECONDS, clock.time.zone), 0

    def end_in(self, clock: SourceClock, ends: Longs) -> Longs:
        """Converts excluded ends to a source's ticks. Where it has only dates, a day that has begun counts."""
        if not self.is_by_date and self.compares_dates(clock):
            return local_days(ends - 1, self.zone) + 1
        return self.moment(clock, ends, 0)[0]

    def ticks_of(self, clock: SourceClock, own_ticks: Longs) -> Longs:
        """Converts a source's ticks, which are not finer than the timeline's."""
        return own_ticks if clock.tick_microseconds == self.tick_microseconds else day_starts(own_ticks, self.zone)
