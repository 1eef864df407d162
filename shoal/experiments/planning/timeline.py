"""Puts assignment times, event times, the dates asked for and the window on one integer axis."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.catalog.schema import Column
from shoal.catalog.values import Rows, Table
from shoal.editlog.errors import InputError
from shoal.experiments.assignment.experiment_file import Experiment
from shoal.experiments.inputs.colocate_inputs import Colocated
from shoal.experiments.inputs.sides import Roles
from shoal.experiments.kernels.event_kernels import Longs
from shoal.experiments.planning.event_reach import last_recorded_day
from shoal.experiments.spec.days import day_start, local_day, local_days
from shoal.experiments.spec.options import EARLIEST, LATEST, ABOptions
from shoal.ingest.inference.epoch_units import DAY_NUMBERS, DAYS, MICROSECONDS, Scale, scale_for
from shoal.storage.cache.columns import Vector
from shoal.storage.scan.tablets import Chunk, read_rows
from shoal.types import arrow, dtypes
from shoal.types.dtypes import DAY_MICROSECONDS

MAX_DAY_COUNT = 366
_HOUR_MICROSECONDS = DAY_MICROSECONDS // 24
_REACH_PARTITION_COUNT = 400  # the newest, which show where the events end
_REACH_ROWS = 1_000_000  # buckets are fair samples of the users, so no more are read once there are this many rows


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


class Timeline(NamedTuple):
    assigned_at: TimeColumn | None
    event_time: TimeColumn | None
    tick_microseconds: int  # a day if either side has only dates
    events_from: int
    events_until: int  # excluded; also the end for assignments
    window: int | None
    last_complete_start: int  # users assigned later have not had their whole window
    lookback: int | None  # how long before assignment events make a covariate
    days: range  # for results by day, in days since 1970
    zone: str | None  # where days begin; None for UTC
    counts_hours: bool = False  # users' arrivals are counted by the hour, and not by the day

    @property
    def is_by_date(self) -> bool:
        return self.tick_microseconds == DAY_MICROSECONDS

    def days_of(self, ticks: Longs) -> Longs:
        return ticks if self.is_by_date else local_days(ticks, self.zone)

    def day_of(self, tick: int) -> int:
        return tick if self.is_by_date else local_day(tick, self.zone)

    def arrivals_of(self, ticks: Longs) -> Longs:
        """Converts ticks to days or hours since 1970."""
        return ticks // _HOUR_MICROSECONDS if self.counts_hours else self.days_of(ticks)

    def name_arrival(self, arrival: int) -> str:
        """Names the day that an arrival falls on."""
        return self.name_day(self.day_of(arrival * _HOUR_MICROSECONDS) if self.counts_hours else arrival)

    def start_of(self, day: int) -> int:
        return day if self.is_by_date else day_start(day, self.zone)

    def dates_of(self, experiment: Experiment) -> tuple[int, int]:
        """Returns an experiment's start and end in ticks.

        Where dates are compared, a day that it ran for part of counts.
        """
        if not self.is_by_date:
            return experiment.start, experiment.end
        start = EARLIEST if experiment.start == EARLIEST else local_day(experiment.start, self.zone)
        return start, LATEST if experiment.end == LATEST else local_day(experiment.end - 1, self.zone) + 1

    def name_day(self, day: int) -> str:
        is_numbered = any(each and each.scale == DAY_NUMBERS for each in (self.assigned_at, self.event_time))
        return str(day if is_numbered else np.datetime64(day, "D"))


def _chunks(tables: Colocated, table: Table, partitions: Rows) -> Iterator[Chunk]:
    """Yields the table's chunks, and opens no file before it is needed."""
    for partition in partitions.reshape(-1, 1):
        yield from chain.from_iterable(tables.chunks(table, partition).values())


def _extreme(tables: Colocated, table: Table, column: Column, *, is_largest: bool = True) -> float | None:
    """Returns a column's least or greatest value from the files' statistics.

    If the table is partitioned by the column, one partition is enough.
    """
    partitions = tables.snapshot.partitions(table)[:: -1 if is_largest else 1]
    for candidates in partitions.reshape(-1, 1) if column.id == table.schema.partition_by else [partitions]:
        ends = (chunk.range(column)[is_largest] for chunk in _chunks(tables, table, candidates))
        if found := [float(end) if isinstance(end, float) else int(end) for end in ends if end is not None]:
            return max(found) if is_largest else min(found)
    return None


def _first_day(tables: Colocated, table: Table, time: TimeColumn | None) -> int | None:
    value = None if time is None else _extreme(tables, table, time.column, is_largest=False)
    return None if time is None or value is None else time.bounds(value, value, DAY_MICROSECONDS)[0]


def _rows_by_day(tables: Colocated, time: TimeColumn) -> Counter[int]:
    """Counts the events of each day. A row group that is all of one day is not read."""
    partitions = tables.snapshot.partitions(tables.events)
    counts = Counter[int]()
    if time.column.id == tables.events.schema.partition_by:
        partitions = partitions[-_REACH_PARTITION_COUNT:]
    for chunks in tables.chunks(tables.events, partitions).values():
        for chunk in chunks:
            low, high, null_count, row_count = chunk.range(time.column)
            first, last = time.bounds(low, high, DAY_MICROSECONDS)
            if first == last:
                counts[first] += row_count - null_count
                continue
            values = Vector(chunk.read([time.column], (), None)[time.column].array.drop_null()).numbers
            days, own = np.unique(time.ticks(values[np.isfinite(values)], DAY_MICROSECONDS), return_counts=True)
            counts.update(dict(zip(days.tolist(), own.tolist(), strict=True)))
        if counts.total() >= _REACH_ROWS:
            break
    return +counts


def _last_day(tables: Colocated, timeline: Timeline, guesses: list[str]) -> int | None:
    """Returns the last day on which events were recorded."""
    if timeline.event_time is None or not (rows_by_day := _rows_by_day(tables, timeline.event_time)):
        return None
    last = last_recorded_day(rows_by_day)
    if last < max(rows_by_day):
        strays = f"not on {timeline.name_day(max(rows_by_day))}, as the later ones are few and stand apart"
        guesses.append(f"the events end on {timeline.name_day(last)}, {strays}")
    return last


def _is_always_midnight(tables: Colocated, table: Table, column: Column) -> bool:
    """Whether every time is midnight, as when pandas holds dates.

    With real times, the first row group's statistics settle it.
    """
    for chunk in _chunks(tables, table, tables.snapshot.partitions(table)[::-1]):
        first, last = (end or 0 for end in chunk.range(column)[:2])
        if first % DAY_MICROSECONDS or last % DAY_MICROSECONDS:
            return False
        if first == last:
            continue
        for rows in read_rows([chunk], [column]):
            if (arrow.integer_values(arrow.one_array(rows[0].drop_null())) % DAY_MICROSECONDS).any():
                return False
    return True


def _with_midnights(tables: Colocated, table: Table, time: TimeColumn, guesses: list[str]) -> TimeColumn:
    if time.column.type.stored != dtypes.DATETIME or not _is_always_midnight(tables, table, time.column):
        return time
    guesses.append(f"{time.column.name}: dates only, as every time is midnight")
    return time._replace(zone=None, is_always_midnight=True)


def time_column(
    tables: Colocated, table: Table, name: str | None, zone: str | None, guesses: list[str]
) -> TimeColumn | None:
    if name is None:
        return None
    column = next(column for column in table.schema.columns if column.name == name)
    if column.type.is_time:
        return TimeColumn(column, DAYS) if column.type == dtypes.DATE else TimeColumn(column, MICROSECONDS, zone)
    if column.type.is_integer or column.type.is_float:
        if (largest := _extreme(tables, table, column)) is None:
            return TimeColumn(column, DAYS)
        if scale := scale_for(largest):
            guesses.append(f"{name}: {scale.description}")
            found = TimeColumn(column, scale)
            return found if found.has_only_dates else found._replace(zone=zone)
    raise InputError(f"Column {name} holds neither dates, times nor numbers that stand for them. Name another.")


def _check_needs(columns: list[TimeColumn], has_event_time: bool, roles: Roles, options: ABOptions) -> None:
    has_dates = (options.first_day, options.last_day) != (None, None)
    is_dated = any((each.start, each.end) != (EARLIEST, LATEST) for each in roles.design)
    if not has_event_time and (has_dates or options.by_day):
        asked = "--from and --to need" if has_dates else "--by-day needs"
        raise InputError(f"{asked} the events' times. Name that column with --event-time.")
    has_starts = len(columns) == 2 or (
        has_event_time and roles.design and min(e.start for e in roles.design) > EARLIEST
    )
    for option, value in (("--window", options.window), ("--cuped", options.cuped)):
        if value not in (None, False) and not has_starts:
            remedy = "Give each experiment a start" if roles.design else "Name them with --assigned-at and --event-time"
            raise InputError(f"{option} needs times on both sides. {remedy}.")
    is_numbered = [each.scale == DAY_NUMBERS for each in columns]
    if any(is_numbered) and (not all(is_numbered) or has_dates or is_dated):
        name = columns[is_numbered.index(True)].column.name
        raise InputError(f"Column {name} holds small numbers, which cannot be compared with dates. Turn it into dates.")


def _days(tables: Colocated, timeline: Timeline, roles: Roles, last: int) -> range:
    """Returns the days from the first on which an event can count to the last on which events were recorded."""
    starts, ends = zip(*map(timeline.dates_of, roles.design), strict=True) if roles.design else ([EARLIEST], [LATEST])
    firsts = [
        _first_day(tables, tables.events, timeline.event_time),
        _first_day(tables, tables.assignments, timeline.assigned_at),
        timeline.day_of(max(timeline.events_from, min(starts))),
    ]
    last = min(last, timeline.day_of(min(timeline.events_until, max(ends)) - 1))
    return range(max(each for each in firsts if each is not None), last + 1)[-MAX_DAY_COUNT:]


def plan_timeline(tables: Colocated, roles: Roles, options: ABOptions) -> Timeline:
    if len(options.planned_shares) > 1 and roles.assigned_at is None:
        raise InputError("Several --split are the steps of a ramp, which needs --assigned-at. Name that column.")
    zone = options.timezone
    assigned_at = time_column(tables, tables.assignments, roles.assigned_at, zone, roles.guesses)
    is_same = roles.events is roles.assignments and roles.assigned_at == roles.event_time
    event_time = assigned_at if is_same else time_column(tables, tables.events, roles.event_time, zone, roles.guesses)
    columns = [each for each in (assigned_at, event_time) if each]
    has_events = bool(tables.snapshot.rowsets(tables.events)["rows"].any())
    if has_events:
        _check_needs(columns, event_time is not None, roles, options)

    # A side that pandas has saved may have dates as midnights. That matters beside times, or in another zone.
    if event_time and has_events and (zone or (assigned_at and not is_same)):
        event_time = _with_midnights(tables, tables.events, event_time, roles.guesses)
    if is_same:
        assigned_at = event_time
    elif assigned_at and (zone or (event_time and event_time.has_only_dates)):
        assigned_at = _with_midnights(tables, tables.assignments, assigned_at, roles.guesses)
    by_date = any(each and each.has_only_dates for each in (assigned_at, event_time))
    tick = DAY_MICROSECONDS if by_date else 1
    window, lookback = options.window_microseconds, options.lookback_microseconds
    for option, length, given in (("--window", window, options.window), ("--cuped", lookback, options.cuped)):
        if length is not None and length % tick:
            raise InputError(f"One side has only dates, so {option} must be a whole number of days, not {given}.")
    if window is not None:
        window //= tick
    if lookback is not None:
        lookback //= tick
    timeline = Timeline(assigned_at, event_time, tick, EARLIEST, LATEST, window, LATEST, lookback, range(0), zone)
    if options.first_day is not None:
        timeline = timeline._replace(events_from=timeline.start_of(options.first_day))
    if options.last_day is not None:
        timeline = timeline._replace(events_until=timeline.start_of(options.last_day + 1))

    wants_days = options.by_day or (options.by_day is None and options.has_page)
    must_end = window is not None and not options.keep_incomplete
    if not (wants_days or must_end) or (last_day := _last_day(tables, timeline, roles.guesses)) is None:
        return timeline
    if window is not None and must_end:
        end = min(timeline.start_of(last_day + 1), timeline.events_until)
        timeline = timeline._replace(last_complete_start=end - window)
    return timeline._replace(days=_days(tables, timeline, roles, last_day)) if wants_days else timeline
