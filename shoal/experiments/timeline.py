"""Puts assignment times, event times, the dates asked for and the window on one integer axis."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from catalog.relation import Rows
from catalog.schema import Column
from catalog.values import Table
from editlog.errors import InputError
from shoal.experiments.colocation import Colocated
from shoal.experiments.options import ABOptions
from shoal.experiments.roles import Roles
from shoal.storage import types
from shoal.storage.file_reader import read_footer
from shoal.storage.scan import Piece, plan_scan, scan
from shoal.storage.time_scales import DAY_NUMBERS, DAYS, MICROSECONDS, Scale, scale_for
from shoal.storage.types import DAY_MICROSECONDS

EARLIEST, LATEST = -(2**61), 2**61  # far enough from the integers' ends that a window can be added


class TimeColumn(NamedTuple):
    column: Column
    scale: Scale

    @property
    def has_only_dates(self) -> bool:
        return self.scale.microseconds == DAY_MICROSECONDS and self.column.type not in types.FLOATS

    def read(self, array: pa.Array, tick_microseconds: int) -> NDArray[np.integer]:
        kind = "f" if pa.types.is_floating(array.type) else "i"
        values = types.raw_values(array, f"{kind}{array.type.byte_width}")
        is_on_axis = self.column.type in types.TIMES and self.scale.microseconds == tick_microseconds
        return values if is_on_axis else self.scale.ticks(values, tick_microseconds)


class Timeline(NamedTuple):
    assigned_at: TimeColumn | None
    event_time: TimeColumn | None
    tick_microseconds: int  # a day if either side has only dates
    events_from: int
    events_until: int  # excluded; also the end for assignments
    window: int | None
    last_complete_start: int  # users assigned later have not had their whole window


def _row_groups(tables: Colocated, table: Table, partitions: Rows | None = None) -> Iterator[Piece]:
    """Newest first, and opening no file before it is needed."""
    for rowset in tables.snapshot.rowsets(table, partitions)[::-1].reshape(-1, 1):
        for [(file, row_groups)] in plan_scan(tables.paths, tables.snapshot, rowset).values():
            yield from (Piece(file, [row_group]) for row_group in row_groups)


def _bounds(piece: Piece, column: Column) -> tuple[float, float] | None:
    return read_footer(piece.file).value_range(piece.row_groups[0], column)


def _largest(tables: Colocated, table: Table, column: Column) -> float | None:
    """From the files' statistics; if the table is partitioned by the column, from its last partition's alone."""
    partitions = tables.snapshot.partitions(table)
    for candidates in partitions[::-1].reshape(-1, 1) if column.id == table.schema.partition_by else [partitions]:
        pieces = _row_groups(tables, table, candidates)
        if highs := [bounds[1] for piece in pieces if (bounds := _bounds(piece, column))]:
            return max(highs)
    return None


def _is_always_midnight(tables: Colocated, table: Table, column: Column) -> bool:
    """As when pandas holds dates. With real times, the first row group's statistics settle it."""
    for piece in _row_groups(tables, table):
        first, last = _bounds(piece, column) or (0, 0)
        if first % DAY_MICROSECONDS or last % DAY_MICROSECONDS:
            return False
        for rows in scan([piece], [column]) if first != last else ():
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
        if (largest := _largest(tables, table, column)) is None:
            return TimeColumn(column, DAYS)
        if scale := scale_for(largest):
            guesses.append(f"{name}: {scale.description}")
            return TimeColumn(column, scale)
    raise InputError(f"Column {name} holds neither dates, times nor numbers that stand for them. Name another.")


def plan_timeline(tables: Colocated, roles: Roles, options: ABOptions) -> Timeline:
    assigned_at = _time_column(tables, tables.assignments, roles.assigned_at, roles.guesses)
    is_same = roles.events is roles.assignments and roles.assigned_at == roles.event_time
    event_time = assigned_at if is_same else _time_column(tables, tables.events, roles.event_time, roles.guesses)
    columns = [each for each in (assigned_at, event_time) if each]
    first_day, last_day, window = options.first_day, options.last_day, options.window_microseconds
    has_events = bool(tables.snapshot.rowsets(tables.events)["rows"].any())
    if has_events and event_time is None and (first_day, last_day) != (None, None):
        raise InputError("--from and --to need the events' times. Name that column with --event-time.")
    if has_events and window is not None and len(columns) < 2:
        raise InputError("--window needs times on both sides. Name them with --assigned-at and --event-time.")
    is_numbered = [each.scale == DAY_NUMBERS for each in columns]
    if has_events and any(is_numbered) and (not all(is_numbered) or (first_day, last_day) != (None, None)):
        name = columns[is_numbered.index(True)].column.name
        raise InputError(f"Column {name} holds small numbers, which cannot be compared with dates. Turn it into dates.")

    by_date = any(each.has_only_dates for each in columns)
    if not by_date and not is_same and assigned_at and event_time and event_time.column.type == types.DATETIME:
        by_date = has_events and _is_always_midnight(tables, tables.events, event_time.column)
        roles.guesses += [f"{event_time.column.name}: dates only, as every time is midnight"] if by_date else []
    tick = DAY_MICROSECONDS if by_date else 1
    day = DAY_MICROSECONDS // tick
    if window is not None and window % tick:
        raise InputError(f"One side has only dates, so --window must be a whole number of days, not {options.window}.")
    until = LATEST if last_day is None else (last_day + 1) * day

    last_complete_start = LATEST
    if window is not None and event_time and not options.keep_incomplete:
        largest = _largest(tables, tables.events, event_time.column)
        if largest is not None:
            end_of_data = (int(event_time.scale.ticks(np.array([largest]), DAY_MICROSECONDS)[0]) + 1) * day
            last_complete_start = min(end_of_data, until) - window // tick
    start = EARLIEST if first_day is None else first_day * day
    return Timeline(assigned_at, event_time, tick, start, until, window and window // tick, last_complete_start)
