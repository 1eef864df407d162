"""How a column's values stand for times, and which of a source's times a run looks at."""

from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.catalog.schema import Column
from shoal.experiments.evaluation.expression import not_finite
from shoal.experiments.spec.days import day_start, local_days
from shoal.ingest.inference.epoch_units import DIGITS, Scale
from shoal.native.working_arrays import Longs
from shoal.storage.order.sorted_run import Chunk
from shoal.storage.order.user_rows import EARLIEST, LATEST
from shoal.storage.order.values import Times, plain_numbers
from shoal.types.dtypes import DAY_MICROSECONDS


class TimeColumn(NamedTuple):
    column: Column
    scale: Scale
    zone: str | None = None  # in which its times fall on days; None for dates, and for UTC
    is_always_midnight: bool = False  # its times stand for dates

    @property
    def has_only_dates(self) -> bool:
        is_in_days = self.scale.microseconds == DAY_MICROSECONDS and not self.column.type.is_float
        return is_in_days or self.is_always_midnight

    def ticks(self, values: NDArray[np.generic], tick_microseconds: int) -> Longs:
        if self.zone is None or tick_microseconds == 1:
            return self.scale.ticks(values, tick_microseconds)
        return local_days(self.scale.ticks(values, 1), self.zone)

    def first_value(self, tick: int, tick_microseconds: int) -> int:
        """Returns the first value of a DATE or DATETIME column that lies in this tick."""
        return (tick if tick_microseconds == 1 else day_start(tick, self.zone)) // int(self.scale.microseconds)

    def bounds(self, low: float | None, high: float | None, tick_microseconds: int) -> tuple[int, int]:
        """Converts a least and a greatest value to ticks."""
        if low is None:
            return EARLIEST, LATEST - 1
        first, last = self.ticks(np.array([low, high]), tick_microseconds).tolist()
        return first, last

    @property
    def tick_microseconds(self) -> int:
        """Its own tick is a day if it has only dates, and otherwise a microsecond."""
        return DAY_MICROSECONDS if self.has_only_dates else 1

    @property
    def is_in_ticks(self) -> bool:
        """Whether the column's stored numbers are its ticks."""
        return self.column.type.is_time and not self.is_always_midnight

    def in_ticks(self, times: Times) -> Times:
        """Puts times on the axis of its own ticks. Mostly their steps stay as they are, and only mean more."""
        if not np.isfinite([times.first, times.last]).all():
            raise not_finite(f"{self.column.name} of the events")
        first, last = self.bounds(times.first, times.last, self.tick_microseconds)
        ratio = Fraction(str(self.scale.microseconds)) / self.tick_microseconds
        origin, unit = (times.origin - self.scale.origin) * ratio, times.unit * ratio
        if self.scale != DIGITS and times.steps.dtype.kind == "i" and origin.denominator == unit.denominator == 1:
            return Times(times.steps, int(origin), int(unit), first, last)
        return Times(self.ticks(times.at(), self.tick_microseconds), 0, 1, first, last)

    def read_ticks(self, chunk: Chunk, tick_microseconds: int) -> Longs:
        """Reads a chunk's times, other than those that are NULL or not finite."""
        values = plain_numbers(chunk.read([self.column], ())[self.column].drop_null())
        return self.ticks(values[np.isfinite(values)] if values.dtype.kind == "f" else values, tick_microseconds)


class SourceClock(NamedTuple):
    """Which events of a source a run looks at. Its properties are in the source's own ticks."""

    time: TimeColumn | None
    first_day: int | None = None  # --from
    last_day: int | None = None  # --to
    horizon_day: int | None = None  # In UTC. Earlier events are before every assignment, and are only counted.
    lookback_day: int | None = None  # In UTC. Covariates need no earlier events. None if there are no covariates.
    recorded_day: int | None = None  # the last one on which events were recorded, if that matters

    @property
    def tick_microseconds(self) -> int:
        return self.time.tick_microseconds if self.time else 1

    def start_of(self, day: int) -> int:
        assert self.time is not None
        return day if self.time.has_only_dates else day_start(day, self.time.zone)

    def _utc_start_of(self, day: int) -> int:
        return max(day * DAY_MICROSECONDS // self.tick_microseconds, EARLIEST)

    @property
    def since(self) -> int:
        return EARLIEST if self.first_day is None else self.start_of(self.first_day)

    @property
    def until(self) -> int:
        return LATEST if self.last_day is None else self.start_of(self.last_day + 1)

    @property
    def horizon(self) -> int:
        """From here on, it matters whose an event is."""
        if self.horizon_day is None:
            return self.since
        return min(max(self.since, self._utc_start_of(self.horizon_day)), self.until)

    @property
    def read_from(self) -> int:
        return self.horizon if self.lookback_day is None else min(self.horizon, self._utc_start_of(self.lookback_day))

    @property
    def end(self) -> int:
        """A window that ends later than this has not ended."""
        return LATEST if self.recorded_day is None else min(self.until, self.start_of(self.recorded_day + 1))

    def in_any_zone(self) -> "SourceClock":
        """Widens the dates asked for by a day, so that in UTC they hold those of every zone."""
        first_day = None if self.first_day is None else self.first_day - 1
        return self._replace(first_day=first_day, last_day=None if self.last_day is None else self.last_day + 1)

    @property
    def has_bounds(self) -> bool:
        return (self.first_day, self.last_day, self.horizon_day) != (None, None, None)

    def is_needed(self, chunk: Chunk) -> bool:
        if self.time is None or not self.has_bounds:
            return True
        first, last = self.time.bounds(*chunk.range(self.time.column)[:2], self.tick_microseconds)
        return first < self.until and last >= self.read_from

    def tally(self, before_since: int, before_horizon: int, before_until: int, row_count: int) -> Counter[str]:
        """Tallies the rows that their time alone rules out, given how many are earlier than each bound."""
        outside_count = before_since + row_count - before_until
        return Counter(outside_dates=outside_count, before_experiment=before_horizon - before_since)

    def tally_chunks(self, chunks: Iterable[Chunk], otherwise: str) -> Counter[str]:
        """Tallies rows by their times, which are read only if the statistics leave a doubt."""
        tally, bounds = Counter[str](), (self.since, self.horizon, self.until)
        for chunk in chunks:
            if self.time is None:
                tally[otherwise] += chunk.row_count
                continue
            low, high, null_count, row_count = chunk.range(self.time.column)
            first, last = self.time.bounds(low, high, self.tick_microseconds)
            counts = [row_count - null_count if last < bound else 0 for bound in bounds]
            if null_count < row_count and any(first < bound <= last for bound in bounds):
                ticks = self.time.read_ticks(chunk, self.tick_microseconds)
                counts = [int(np.count_nonzero(ticks < bound)) for bound in bounds]
            tally.update(self.tally(counts[0], counts[1], counts[2], row_count - null_count))
            tally.update({"null_time": null_count, otherwise: counts[2] - counts[1]})
        return tally
