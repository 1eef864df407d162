"""Finds out from a column's values how they stand for times, and from the assignments' how early events can matter."""

from collections import Counter

import numpy as np

from shoal.catalog.schema import Column
from shoal.editlog.errors import InputError
from shoal.experiments.colocation.relations import Relation
from shoal.experiments.inputs.sides import Roles, Side
from shoal.experiments.spec.clocks import SourceClock, TimeColumn
from shoal.experiments.spec.options import ABOptions
from shoal.ingest.inference.epoch_units import DAYS, EPOCHS, MICROSECONDS, Scale, scale_for
from shoal.storage.order.values import plain_numbers
from shoal.types import dtypes
from shoal.types.dtypes import DAY_MICROSECONDS

_OTHER_UNIT_SHARE = 0.001
_MOST_CHECKED_ROWS = 1_000_000
_MOST_STRAY_TIMES = 100  # among dates, of which they may also be no more than one in so many


def scaled_time(column: Column, largest: float | None, zone: str | None) -> TimeColumn | None:
    """`largest` is looked at only for a column of numbers. Returns None if the values are not times."""
    if column.type.is_time:
        return TimeColumn(column, DAYS) if column.type == dtypes.DATE else TimeColumn(column, MICROSECONDS, zone)
    if not (column.type.is_integer or column.type.is_float):
        return None
    if (scale := DAYS if largest is None else scale_for(largest)) is None:
        return None
    found = TimeColumn(column, scale)
    return found if found.has_only_dates else found._replace(zone=zone)


def _require_one_unit(relation: Relation, column: Column, scale: Scale) -> None:
    """The largest number gave the unit. A few far smaller ones are missing times or wrong clocks, but many are not."""
    others = [(low, high, each) for low, high, each in EPOCHS if each.microseconds > scale.microseconds]
    counts, read_count = Counter[Scale](), 0
    for chunk in relation.time_chunks() if others else ():
        if (least := chunk.range(column).low) is None or least >= others[-1][1]:
            continue
        values = plain_numbers(chunk.read([column], ())[column].drop_null())
        counts.update({each: np.count_nonzero((low <= values) & (values < high)) for low, high, each in others})
        if (read_count := read_count + len(values)) >= _MOST_CHECKED_ROWS:
            break
    if counts.total() > _OTHER_UNIT_SHARE * min(relation.row_count, _MOST_CHECKED_ROWS):
        raise InputError(
            f"Column {column.name} has both {counts.most_common(1)[0][0].description} and {scale.description}. "
            "Convert them to one unit."
        )


def time_column(relation: Relation, name: str | None, zone: str | None, guesses: list[str]) -> TimeColumn | None:
    if name is None:
        return None
    column = relation.columns[name]
    largest = relation.extreme(column, is_largest=True) if column.type.is_integer or column.type.is_float else None
    if (time := scaled_time(column, largest, zone)) is None:
        raise InputError(f"Column {name} holds neither dates, times nor numbers that stand for them. Name another.")
    if largest is not None:
        _require_one_unit(relation, column, time.scale)
        guesses.append(f"{name}: {time.scale.description}")
    return time


def _show_more_times(relation: Relation, column: Column, count: int) -> bool:
    """Whether the chunks' statistics alone show more times than this that are not midnights."""
    for chunk in relation.time_chunks():
        count -= sum(bool(end % DAY_MICROSECONDS) for end in set(chunk.range(column)[:2]) if end is not None)
        if count < 0:
            return True
    return False


def with_midnights(relation: Relation, time: TimeColumn, roles: Roles) -> TimeColumn:
    """Notes if the times are midnights, as when pandas holds dates. Real times take one chunk at most."""
    if time.column.type.stored != dtypes.DATETIME:
        return time
    name, midnight_count, stray_count = time.column.name, 0, 0
    most_strays = min(_MOST_STRAY_TIMES, relation.row_count // _MOST_STRAY_TIMES)
    if _show_more_times(relation, time.column, most_strays):
        return time
    for chunk in relation.time_chunks():
        low, high, null_count, row_count = chunk.range(time.column)
        own_count = 0
        if low != high or (low or 0) % DAY_MICROSECONDS:
            own_count = int(np.count_nonzero(time.read_ticks(chunk, 1) % DAY_MICROSECONDS))
        midnight_count += row_count - null_count - own_count
        stray_count += own_count
        if stray_count > most_strays:
            break
    if midnight_count and stray_count <= most_strays:
        roles.guesses.append(f"{name}: dates only, as {'nearly ' * bool(stray_count)}every time is midnight")
        return time._replace(zone=None, is_always_midnight=True)
    if midnight_count > max(stray_count, _MOST_STRAY_TIMES):
        roles.warnings.append(
            f"Many times of {name} are midnight, and are compared as such. If those stand for dates, cut all to dates."
        )
    return time


def first_day(relation: Relation, time: TimeColumn | None) -> int | None:
    value = None if time is None else relation.extreme(time.column, is_largest=False)
    return None if time is None or value is None else time.bounds(value, value, DAY_MICROSECONDS)[0]


def untimed_clock(assignments: Relation, side: Side, roles: Roles, options: ABOptions) -> SourceClock:
    """Says on which days a source's events matter. It is known before they are read, so its `time` is still None."""
    clock, lookback = SourceClock(None, options.first_day, options.last_day), options.lookback_microseconds
    if not side.is_large and (lookback is None or options.first_day is None):
        return clock
    assigned_on = first_day(assignments, time_column(assignments, roles.assigned_at, None, []))
    started_on = roles.span.start // DAY_MICROSECONDS
    day = (started_on if assigned_on is None else max(assigned_on, started_on)) - 1  # That allows for any time zone.
    return clock._replace(
        horizon_day=day if side.is_large else None,
        lookback_day=None if lookback is None else day + -lookback // DAY_MICROSECONDS,
    )
