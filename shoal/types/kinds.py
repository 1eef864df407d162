"""As much of a value's type as decides what Doris does with it."""

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa


class Kind(NamedTuple):
    name: str
    scale: int = 0  # of a decimal


BOOLEAN, INTEGER, LARGE, FLOAT, TEXT, DATE, DATETIME, NULL, OTHER = map(
    Kind, ("boolean", "integer", "large", "float", "text", "date", "datetime", "null", "other")
)
BITMAP = Kind("bitmap")
DAYS, MOMENTS = Kind("days"), Kind("moments")  # intervals: those that keep a date a date, and the others
TIMES = (DATE, DATETIME)
_NUMBERS = ("boolean", "integer", "large", "decimal", "float")


def decimal(scale: int) -> Kind:
    return Kind("decimal", scale)


def is_number(kind: Kind) -> bool:
    return kind.name in _NUMBERS


def kind_of(arrow: pa.DataType) -> Kind:
    if pa.types.is_dictionary(arrow):
        return kind_of(arrow.value_type)
    if pa.types.is_decimal(arrow):
        return decimal(arrow.scale)
    tests = {
        BOOLEAN: pa.types.is_boolean,
        INTEGER: pa.types.is_integer,
        FLOAT: pa.types.is_floating,
        TEXT: lambda each: pa.types.is_string(each) or pa.types.is_large_string(each),
        DATE: pa.types.is_date,
        DATETIME: pa.types.is_timestamp,
        NULL: pa.types.is_null,
        BITMAP: pa.types.is_binary,
    }
    return next((kind for kind, test in tests.items() if test(arrow)), OTHER)


def common(kinds: Iterable[Kind]) -> Kind:
    """What values become when they are alternatives, as in a CASE or a UNION."""
    known = set(kinds) - {NULL}
    if len(known) <= 1:
        return known.pop() if known else NULL
    if OTHER in known:
        return OTHER
    if all(map(is_number, known)):
        return max(known, key=lambda kind: (_NUMBERS.index(kind.name), kind.scale))
    return DATETIME if known <= set(TIMES) else TEXT
