"""The values that a condition leaves possible for one column. A domain may be too large, but never too small."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

from shoal.catalog.column_type import ColumnType
from shoal.catalog.schema import Column
from shoal.catalog.values import MAX_BOUND, MIN_BOUND
from shoal.types import arrow, dtypes

Interval = tuple[Any, Any]  # of stored values; both ends are included, and None is no end
AND, OR, IS_NULL = "and", "or", "is null"


class Test(NamedTuple):
    """A comparison with a constant, or an AND or OR of tests, before the column's type is known."""

    operator: str
    operand: Any = None

    @property
    def accepts_null(self) -> bool:
        if self.operator in (AND, OR):
            return (all if self.operator == AND else any)(each.accepts_null for each in self.operand)
        return self.operator == IS_NULL


class Domain(NamedTuple):
    intervals: list[Interval]  # ascending and apart
    has_null: bool = False

    @property
    def points(self) -> list[Any] | None:
        """Returns the domain's values, with None for NULL, or None if it holds more than single values."""
        if any(low is None or low != high for low, high in self.intervals):
            return None
        values = [low for low, _ in self.intervals]
        return [*values, None] if self.has_null else values

    def overlaps(self, low: Any, high: Any) -> bool:
        at = bisect_left(self.intervals, True, key=lambda each: each[1] is None or each[1] >= low)
        return at < len(self.intervals) and (self.intervals[at][0] is None or self.intervals[at][0] <= high)

    def holds(self, value: Any) -> bool:
        return self.has_null if value is None else self.overlaps(value, value)


_ANY_VALUE = Domain([(None, None)])


def _united(domains: Sequence[Domain]) -> Domain:
    merged: list[Interval] = []
    for low, high in sorted((i for each in domains for i in each.intervals), key=lambda i: (i[0] is not None, i[0])):
        if merged and (low is None or merged[-1][1] is None or low <= merged[-1][1]):
            merged[-1] = merged[-1][0], None if high is None or merged[-1][1] is None else max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return Domain(merged, any(each.has_null for each in domains))


def _shared(first: Domain, second: Domain) -> Domain:
    found = []
    ours = first.intervals[::-1]
    theirs = second.intervals[::-1]
    while ours and theirs:
        lows, highs = ([end for end in ends if end is not None] for ends in zip(ours[-1], theirs[-1], strict=True))
        low, high = max(lows, default=None), min(highs, default=None)
        if low is None or high is None or low <= high:
            found.append((low, high))
        (ours if ours[-1][1] == high else theirs).pop()
    return Domain(found, first.has_null and second.has_null)


def _on_axis(value: Any, dtype: ColumnType) -> Fraction | None:
    """Where a constant lies among the integers that the column is stored as, if that can be said exactly."""
    if dtype.is_time:
        if not isinstance(value, date) or getattr(value, "tzinfo", None):
            return None
        moment = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
        microseconds = (moment - datetime(1970, 1, 1)) // timedelta(microseconds=1)
        return Fraction(microseconds, dtypes.DAY_MICROSECONDS if dtype == dtypes.DATE else 1)
    is_exact = isinstance(value, int | Decimal) or (isinstance(value, float) and abs(value) < 2**53)
    return Fraction(value) if is_exact else None


def _compared(operator: str, value: Any, dtype: ColumnType) -> Domain:
    if value is None:
        return Domain([])
    if dtype == dtypes.BOOLEAN or dtype.is_integer or dtype.is_time:
        if (place := _on_axis(value, dtype)) is None:
            return _ANY_VALUE
        bound = 2 ** (arrow.data_type(dtype).bit_width - 1) if dtype.is_integer else -MIN_BOUND
        least, most = (0, 1) if dtype == dtypes.BOOLEAN else (-bound, min(bound - 1, MAX_BOUND))
        low = (
            max(math.floor(place) + 1 if operator == ">" else math.ceil(place), least) if operator[0] != "<" else least
        )
        high = min(math.ceil(place) - 1 if operator == "<" else math.floor(place), most) if operator[0] != ">" else most
        return Domain([(low, high)] if low <= high else [])
    is_comparable = isinstance(value, str if dtype.is_text else int | Decimal) and not dtype.is_float
    if not is_comparable:
        return _ANY_VALUE
    return Domain([(None if operator[0] == "<" else value, None if operator[0] == ">" else value)])


def domain_of(test: Test, column: Column) -> Domain:
    if test.operator in (AND, OR):
        parts = [domain_of(each, column) for each in test.operand]
        return reduce(_shared, parts) if test.operator == AND else _united(parts)
    if test.operator == IS_NULL:
        return Domain([], True)
    return _ANY_VALUE if test.operator == "<>" else _compared(test.operator, test.operand, column.type)
