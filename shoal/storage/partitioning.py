"""Which range partition a row belongs to. Ranges are over integers: days for a DATE, microseconds for a DATETIME."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from catalog.schema import Column
from catalog.snapshot import Snapshot
from catalog.state import MAX_BOUND, MIN_BOUND
from catalog.values import Table
from editlog.errors import InputError
from shoal.storage import types

Range = tuple[int, int]

WHOLE_TABLE = (MIN_BOUND, MAX_BOUND)
NULL_RANGE = (MIN_BOUND, MIN_BOUND + 1)  # as in Doris, NULL belongs to the range that starts at the minimum
MAX_PARTITIONS_PER_LOAD = 10_000
_CALENDAR_UNITS = {"hour": "M8[h]", "day": "M8[D]", "month": "M8[M]", "year": "M8[Y]"}


def settle_unit(column: str, type_name: str, unit: str | int | None) -> str:
    text = None if unit is None else str(unit).lower()
    if type_name in types.INTEGERS:
        if text is None or (text.isdecimal() and 0 < int(text) < 2**62):
            return text or "1"
        raise InputError(
            f"Column {column} holds integers, so its partition unit is a width such as 1000, not {unit!r}."
        )
    if type_name not in types.TIMES:
        raise InputError(f"Cannot partition by {column}, which is {type_name}. Choose a date, time or integer column.")
    units = [name for name in _CALENDAR_UNITS if name != "hour" or type_name == types.DATETIME]
    if text is not None and text not in units:
        raise InputError(f"The partition unit of {column} is one of {', '.join(units)}; not {unit!r}.")
    return text or "day"


def check_partition_count(count: int, table: Table) -> None:
    if count > MAX_PARTITIONS_PER_LOAD:
        raise InputError(
            f"The rows would go to more than {MAX_PARTITIONS_PER_LOAD:,} partitions of {table.name}. "
            "Choose a wider --partition-unit or another column, or load them in several parts."
        )


def _distinct(values: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.sort(types.integer_values(pc.unique(pa.array(values))))


def _new_ranges(values: NDArray[np.int64], column: Column, table: Table) -> list[Range]:
    unit = table.schema.partition_unit
    if unit is None:
        raise InputError(f"Table {table.name} has no partition for {column.name} = {values[0]}. Add one first.")
    if column.type in types.INTEGERS:
        steps = _distinct(values // int(unit))
        check_partition_count(len(steps), table)
        return [(max(n * int(unit), NULL_RANGE[1]), min((n + 1) * int(unit), MAX_BOUND)) for n in steps.tolist()]
    stored = "M8[D]" if column.type == types.DATE else "M8[us]"
    if column.type == types.DATE:
        values = _distinct(values)
    periods = _distinct(values.view(stored).astype(_CALENDAR_UNITS[unit]).view(np.int64))
    check_partition_count(len(periods), table)
    bounds = np.stack([periods, periods + 1], axis=1).view(_CALENDAR_UNITS[unit]).astype(stored).view(np.int64)
    return [(lower, upper) for lower, upper in bounds.tolist()]


def ranges_of(rows: pa.RecordBatch, table: Table, snapshot: Snapshot) -> tuple[list[Range], NDArray[np.int32] | None]:
    """The ranges that may hold these rows, existing or to be created, and each row's index among them if several."""
    if table.schema.partition_by is None:
        return [WHOLE_TABLE], None
    column = table.schema.column(table.schema.partition_by)
    array = rows.column(column.name)
    values = types.integer_values(array)
    nulls = types.as_mask(array.is_null()) if array.null_count else None
    present = values if nulls is None else values[~nulls]
    ranges: list[Range] = []
    if len(present):
        lowest, highest = int(present.min()), int(present.max())
        if lowest == MIN_BOUND or highest == MAX_BOUND:
            raise InputError(f"Column {column.name} holds the lowest or highest BIGINT, which no partition can take.")
        existing = snapshot.partitions(table, lowest, highest + 1)
        if len(existing):
            at = np.minimum(existing["upper"].searchsorted(present, "right"), len(existing) - 1)
            is_covered = (existing["lower"][at] <= present) & (present < existing["upper"][at])
            ranges = existing[np.bincount(at[is_covered], minlength=len(existing)) > 0][["lower", "upper"]].tolist()
            present = present[~is_covered]
        if len(present):
            ranges += _new_ranges(present, column, table)
    if nulls is not None:
        values = np.where(nulls, MIN_BOUND, values)
        first = snapshot.partition_at(table, MIN_BOUND)
        ranges.append((first.lower, first.upper) if first else NULL_RANGE)
    ranges = sorted(set(ranges))
    if len(ranges) == 1:
        return ranges, None
    return ranges, np.array([upper for _, upper in ranges]).searchsorted(values, "right").astype(np.int32)
