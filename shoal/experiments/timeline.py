"""Puts assignment times, event times, the dates asked for and the window on one integer axis."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from catalog.relation import Rows
from catalog.schema import Column
from catalog.values import Table
from editlog.errors import InputError
from shoal.experiments.colocation import Colocated
from shoal.experiments.design import Experiment
from shoal.experiments.options import EARLIEST, LATEST, ABOptions
from shoal.experiments.roles import Roles
from shoal.expressions import types
from shoal.expressions.types import DAY_MICROSECONDS
from shoal.storage.chunks import Chunk, read_rows
from shoal.storage.time_scales import DAY_NUMBERS, DAYS, MICROSECONDS, Scale, scale_for

MAX_DAY_COUNT = 366


class TimeColumn(NamedTuple):
    column: Column
    scale: Scale

    @property
    def has_only_dates(self) -> bool:
        return self.scale.microseconds == DAY_MICROSECONDS and self.column.type not in types.FLOATS

    def bounds(self, low: float | None, high: float | None, tick_microseconds: int) -> tuple[int, int]:
        """A least and a greatest value, in ticks."""
        if low is None:
            return EARLIEST, LATEST - 1
        first, last = self.scale.ticks(np.array([low, high]), tick_microseconds).tolist()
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

    @property
    def day_ticks(self) -> int:
        return DAY_MICROSECONDS // self.tick_microseconds

    def dates_of(self, experiment: Experiment) -> tuple[int, int]:
        """Its start and end in ticks. Where dates are compared, a day that it ran for part of is in."""
        start = EARLIEST if experiment.start == EARLIEST else experiment.start // self.tick_microseconds
        return start, LATEST if experiment.end == LATEST else -(-experiment.end // self.tick_microseconds)

    def name_day(self, day: int) -> str:
        is_numbered = self.event_time is not None and self.event_time.scale == DAY_NUMBERS
        return str(day if is_numbered else np.datetime64(day, "D"))


def _chunks(tables: Colocated, table: Table, partitions: Rows) -> Iterator[Chunk]:
    """Opening no file before it is needed."""
    for partition in partitions.reshape(-1, 1):
        yield from chain.from_iterable(tables.chunks(table, partition).values())


def _extreme(tables: Colocated, table: Table, column: Column, *, is_largest: bool = True) -> float | None:
    """From the files' statistics; if the table is partitioned by the column, from one partition's alone."""
    partitions = tables.snapshot.partitions(table)[:: -1 if is_largest else 1]
    for candidates in partitions.reshape(-1, 1) if column.id == table.schema.partition_by else [partitions]:
        ends = (chunk.range(column)[is_largest] for chunk in _chunks(tables, table, candidates))
        if found := [float(end) if isinstance(end, float) else int(end) for end in ends if end is not None]:
            return max(found) if is_largest else min(found)
    return None


def _extreme_day(tables: Colocated, table: Table, time: TimeColumn | None, *, is_largest: bool) -> int | None:
    value = None if time is None else _extreme(tables, table, time.column, is_largest=is_largest)
    return None if time is None or value is None else time.bounds(value, value, DAY_MICROSECONDS)[0]


def _is_always_midnight(tables: Colocated, table: Table, column: Column) -> bool:
    """As when pandas holds dates. With real times, the first row group's statistics settle it."""
    for chunk in _chunks(tables, table, tables.snapshot.partitions(table)[::-1]):
        first, last = (end or 0 for end in chunk.range(column)[:2])
        if first % DAY_MICROSECONDS or last % DAY_MICROSECONDS:
            return False
        for rows in read_rows([chunk], [column]) if first != last else ():
            if (types.integer_values(types.one_array(rows[0].drop_null())) % DAY_MICROSECONDS).any():
                return False
    return True


def _time_column(tables: Colocated, table: Table, name: str | None, guesses: list[str]) -> TimeColumn | None:
    if name is None:
        return None
    column = next(column for column in table.schema.columns if column.name == name)
    if column.type in types.TIMES:
        return TimeColumn(column, DAYS if column.type == types.DATE else MICROSECONDS)
    if column.type in (*types.INTEGERS, *types.FLOATS):
        if (largest := _extreme(tables, table, column)) is None:
            return TimeColumn(column, DAYS)
        if scale := scale_for(largest):
            guesses.append(f"{name}: {scale.description}")
            return TimeColumn(column, scale)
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


def _days(tables: Colocated, timeline: Timeline, roles: Roles) -> range:
    """From the first on which an event can count to the last with an event."""
    first, last = (_extreme_day(tables, tables.events, timeline.event_time, is_largest=each) for each in (False, True))
    if first is None or last is None:
        return range(0)
    first_assigned = _extreme_day(tables, tables.assignments, timeline.assigned_at, is_largest=False)
    starts, ends = zip(*map(timeline.dates_of, roles.design), strict=True) if roles.design else ([EARLIEST], [LATEST])
    first = max(first, first_assigned or first, max(timeline.events_from, min(starts)) // timeline.day_ticks)
    last = min(last, (min(timeline.events_until, max(ends)) - 1) // timeline.day_ticks)
    return range(first, last + 1)[-MAX_DAY_COUNT:]


def plan_timeline(tables: Colocated, roles: Roles, options: ABOptions) -> Timeline:
    assigned_at = _time_column(tables, tables.assignments, roles.assigned_at, roles.guesses)
    is_same = roles.events is roles.assignments and roles.assigned_at == roles.event_time
    event_time = assigned_at if is_same else _time_column(tables, tables.events, roles.event_time, roles.guesses)
    columns = [each for each in (assigned_at, event_time) if each]
    first_day, last_day = options.first_day, options.last_day
    has_events = bool(tables.snapshot.rowsets(tables.events)["rows"].any())
    if has_events:
        _check_needs(columns, event_time is not None, roles, options)

    by_date = any(each.has_only_dates for each in columns)
    if not by_date and not is_same and assigned_at and event_time and event_time.column.type == types.DATETIME:
        by_date = has_events and _is_always_midnight(tables, tables.events, event_time.column)
        roles.guesses += [f"{event_time.column.name}: dates only, as every time is midnight"] if by_date else []
    tick = DAY_MICROSECONDS if by_date else 1
    day = DAY_MICROSECONDS // tick
    window, lookback = options.window_microseconds, options.lookback_microseconds
    for option, length, given in (("--window", window, options.window), ("--cuped", lookback, options.cuped)):
        if length is not None and length % tick:
            raise InputError(f"One side has only dates, so {option} must be a whole number of days, not {given}.")
    until = LATEST if last_day is None else (last_day + 1) * day

    last_complete_start = LATEST
    if window is not None and not options.keep_incomplete:
        last_event_day = _extreme_day(tables, tables.events, event_time, is_largest=True)
        if last_event_day is not None:
            last_complete_start = min((last_event_day + 1) * day, until) - window // tick
    start = EARLIEST if first_day is None else first_day * day
    window, lookback = window and window // tick, lookback and lookback // tick
    timeline = Timeline(assigned_at, event_time, tick, start, until, window, last_complete_start, lookback, range(0))
    wants_days = options.by_day or (options.by_day is None and options.html is not None)
    return timeline._replace(days=_days(tables, timeline, roles)) if wants_days else timeline
