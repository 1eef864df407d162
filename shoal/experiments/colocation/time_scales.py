"""Finds out from a column's values how they stand for times, and from the assignments' how early events can matter."""

import numpy as np

from shoal.catalog.schema import Column
from shoal.editlog.errors import InputError
from shoal.experiments.colocation.relations import Relation
from shoal.experiments.inputs.sides import Roles, Side
from shoal.experiments.spec.clocks import SourceClock, TimeColumn
from shoal.experiments.spec.options import ABOptions
from shoal.ingest.inference.epoch_units import DAYS, MICROSECONDS, scale_for
from shoal.storage.order.user_rows import EARLIEST
from shoal.types import dtypes
from shoal.types.dtypes import DAY_MICROSECONDS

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


def _require_one_unit(name: str, least: float, largest: float) -> None:
    """A small number, such as 0, stands for a missing time. One that is itself a time since 1970 is in another unit."""
    ours, theirs = scale_for(largest), scale_for(least)
    if ours and theirs and ours != theirs and theirs.microseconds < DAY_MICROSECONDS:
        raise InputError(
            f"Column {name} has {least}, which is {theirs.description}, and {largest}, which is {ours.description}. "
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
        _require_one_unit(name, relation.extreme(column, is_largest=False) or 0, largest)
        guesses.append(f"{name}: {time.scale.description}")
    return time


def with_midnights(relation: Relation, time: TimeColumn, roles: Roles) -> TimeColumn:
    """Notes if the times are midnights, as when pandas holds dates. With real times, the first chunk settles it."""
    if time.column.type.stored != dtypes.DATETIME:
        return time
    name, midnight_count, stray_count = time.column.name, 0, 0
    most_strays = min(_MOST_STRAY_TIMES, relation.row_count // _MOST_STRAY_TIMES)
    for chunk in relation.time_chunks():
        low, high, null_count, row_count = chunk.range(time.column)
        if (low or 0) % DAY_MICROSECONDS and (high or 0) % DAY_MICROSECONDS:
            own_count = row_count - null_count
        else:
            own_count = int(np.count_nonzero(time.read_ticks(chunk, 1) % DAY_MICROSECONDS)) if low != high else 0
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
    started_on = min((each.start for each in roles.design), default=EARLIEST) // DAY_MICROSECONDS
    day = (started_on if assigned_on is None else max(assigned_on, started_on)) - 1  # That allows for any time zone.
    return clock._replace(
        horizon_day=day if side.is_large else None,
        lookback_day=None if lookback is None else day + -lookback // DAY_MICROSECONDS,
    )
