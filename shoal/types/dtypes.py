"""Doris's types: their names, how each is stored, and what two of them have in common."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache

from shoal.catalog.column_type import ColumnType, parse_type
from shoal.editlog.errors import InputError

MAX_PRECISION = 38
MAX_NESTING = 9  # of arrays, maps and structs in a declared type, as in Doris
DAY_MICROSECONDS = 86_400_000_000


def decimal(scale: int, precision: int = MAX_PRECISION) -> ColumnType:
    return ColumnType("DECIMAL", precision=precision, scale=scale)


BOOLEAN = ColumnType("BOOLEAN")
TINYINT = ColumnType("TINYINT")
SMALLINT = ColumnType("SMALLINT")
INT = ColumnType("INT")
BIGINT = ColumnType("BIGINT")
LARGEINT = ColumnType("LARGEINT", storage=decimal(0))  # It uses all 128 bits, and so may have a 39th digit.
FLOAT = ColumnType("FLOAT")
DOUBLE = ColumnType("DOUBLE")
DATE = ColumnType("DATE")
DATETIME = ColumnType("DATETIME")  # Times are in UTC, in microseconds.
STRING = ColumnType("STRING")
JSON = ColumnType("JSON", storage=STRING)
VARIANT = ColumnType("VARIANT", storage=STRING)  # It is JSON, with its keys in order.
IPV4 = ColumnType("IPV4", storage=STRING)  # An address is kept in its one canonical spelling.
IPV6 = ColumnType("IPV6", storage=STRING)
BITMAP = ColumnType("BITMAP")
HLL = ColumnType("HLL")

# An expression may have one of these types, and a column may not.
NULL = ColumnType("NULL")
UNKNOWN = ColumnType("UNKNOWN")  # Only DuckDB knows it, as for the result of one of its own functions.
TIME = ColumnType("TIME")  # It is a span, which may be negative or longer than a day.
DAY_INTERVAL = ColumnType("DAY_INTERVAL")  # It is of whole days, so it keeps a date a date.
TIME_INTERVAL = ColumnType("TIME_INTERVAL")

# Doris lets a map's keys be NULL or repeat, and Arrow and DuckDB do not. So a map is a list of these structs.
KEY, VALUE = "__key", "__value"

_FIELD_NAME = re.compile(r"[\w$#. -]{1,256}")
_INTEGERS = (BOOLEAN, TINYINT, SMALLINT, INT, BIGINT)  # from the narrowest
_UNSIZED = (*_INTEGERS, FLOAT, DOUBLE, DATE, DATETIME, STRING)
_BY_NAME = {each.name: each for each in (*_UNSIZED, LARGEINT, JSON, VARIANT, IPV4, IPV6, BITMAP, HLL, TIME)}
_SYNONYMS = {"BOOL": "BOOLEAN", "INTEGER": "INT", "TEXT": "STRING", "TIMESTAMP": "DATETIME"}
_SQL_SYNONYMS = _SYNONYMS | {
    "DATEV1": "DATE",
    "DATEV2": "DATE",
    "DATETIMEV1": "DATETIME",
    "DATETIMEV2": "DATETIME",
    "DECIMALV2": "DECIMAL",
    "DECIMALV3": "DECIMAL",
    "JSONB": "JSON",
    "NUMERIC": "DECIMAL",
    "REAL": "DOUBLE",
    "SIGNED": "BIGINT",
    "TIMEV2": "TIME",
    "UNSIGNED": "LARGEINT",
}
_DEFAULT_LENGTHS = {"CHAR": 1, "VARCHAR": 65_533}
_NUMBER_NAMES = ("BOOLEAN", "BIGINT", "LARGEINT", "DECIMAL", "DOUBLE")  # each holds those before it


def _nested(name: str, elements: Sequence[tuple[str, ColumnType]]) -> ColumnType:
    stored = ColumnType(name, elements=tuple((field, each.stored) for field, each in elements))
    declared = ColumnType(name, elements=tuple(elements))
    return declared if declared == stored else declared._replace(storage=stored)


def array_of(item: ColumnType) -> ColumnType:
    return _nested("ARRAY", [("", item)])


def map_of(key: ColumnType, value: ColumnType) -> ColumnType:
    return _nested("MAP", [("", key), ("", value)])


def are_field_names(names: Sequence[str]) -> bool:
    """These names need no escapes, in SQL or in JSON."""
    folded = {name.lower() for name in names}
    return 0 < len(folded - {KEY, VALUE}) == len(names) and all(map(_FIELD_NAME.fullmatch, folded))


def struct_of(fields: Sequence[tuple[str, ColumnType]]) -> ColumnType:
    """As in Doris, the names become lower case."""
    if not are_field_names([name for name, _ in fields]):
        raise InputError(
            "A struct has one or more fields, with different names of letters, digits, blanks and _ $ # . or -."
        )
    return _nested("STRUCT", [(name.lower(), each) for name, each in fields])


def element_types(dtype: ColumnType) -> list[ColumnType]:
    return [each for _, each in dtype.elements]


def item_type(dtype: ColumnType) -> ColumnType:
    """The type of an array's items, or of a map's entries. NULL and UNKNOWN stand for arrays of their like."""
    if dtype.is_map:
        return _nested("STRUCT", list(zip((KEY, VALUE), element_types(dtype), strict=True)))
    return dtype.elements[0][1] if dtype.is_array else dtype


def leaves(dtype: ColumnType) -> Iterator[ColumnType]:
    """The types within a type that are not nested themselves."""
    if not dtype.is_nested:
        yield dtype
    for each in element_types(dtype):
        yield from leaves(each)


def with_leaves(dtype: ColumnType, change: Callable[[ColumnType], ColumnType]) -> ColumnType:
    if not dtype.is_nested:
        return change(dtype)
    return _nested(dtype.name, [(name, with_leaves(each, change)) for name, each in dtype.elements])


def nesting(dtype: ColumnType) -> int:
    return 1 + max(map(nesting, element_types(dtype))) if dtype.is_nested else 0


def is_valid_decimal(dtype: ColumnType) -> bool:
    return dtype.is_decimal and dtype.precision is not None and max(1, dtype.scale) <= dtype.precision <= MAX_PRECISION


def from_sql(name: str, sizes: Sequence[int] = ()) -> ColumnType | None:
    """The type that SQL writes as name(sizes), with Doris's defaults. None if there is no such type here."""
    name = _SQL_SYNONYMS.get(name.upper(), name.upper())
    if name == "DECIMAL":
        dtype = decimal(sizes[1] if len(sizes) > 1 else 0, sizes[0]) if sizes else decimal(9)
        return dtype if is_valid_decimal(dtype) else None
    if name in _DEFAULT_LENGTHS:
        return ColumnType(name, sizes[0] if sizes else _DEFAULT_LENGTHS[name], storage=STRING)
    if name in ("DATETIME", "TIME"):
        precision = sizes[0] if sizes else 0
        return ColumnType(name, precision=precision, storage=_BY_NAME[name]) if precision <= 6 else None
    return _BY_NAME.get(name)


def from_text(text: str) -> ColumnType:
    """The inverse of `str`, for a type that SQL can name."""

    def complete(leaf: ColumnType) -> ColumnType:
        sizes = [leaf.length] if leaf.precision is None else [leaf.precision, leaf.scale]
        return from_sql(leaf.name, [each for each in sizes if each is not None]) or leaf

    return with_leaves(parse_type(text), complete)


def from_option(text: str) -> ColumnType:
    """The type that `--type` names, which is one that a file's values can be read as."""
    name = text.upper().replace(" ", "")
    dtype = STRING if name == "VARCHAR" else parse_type(_SYNONYMS.get(name, name))
    if dtype not in _UNSIZED and not is_valid_decimal(dtype):
        raise not_a_type(dtype)
    return dtype


def not_a_type(dtype: ColumnType) -> InputError:
    return InputError(f"{dtype} is not a column type. Use one of: {', '.join(map(str, _UNSIZED))}, DECIMAL(p,s).")


def as_shown(dtype: ColumnType) -> ColumnType:
    """Returns the type with the name and the sizes that Doris would show for a column."""
    if dtype.is_nested:
        return with_leaves(dtype, as_shown)
    if dtype == DATETIME:
        return dtype._replace(precision=6)
    if dtype.stored == DATETIME and dtype.precision == 0:
        return DATETIME
    return ColumnType("TEXT") if dtype == STRING else dtype


@lru_cache(maxsize=1024)
def widened(dtype: ColumnType) -> ColumnType:
    """The widest type of its family. An expression's values have such a type, and so does a stored sum."""
    if dtype.is_nested:
        return with_leaves(dtype, widened)
    if dtype.is_integer:
        return BIGINT
    if dtype.is_float:
        return DOUBLE
    if dtype.is_decimal:
        return decimal(dtype.scale)
    return dtype if dtype == LARGEINT or dtype.is_json or dtype.is_address else dtype.stored


def holding_both(first: ColumnType, second: ColumnType) -> ColumnType | None:
    """The narrowest stored type that holds the values of two files' columns, short of text."""
    if first == second:
        return first
    for ladder in (_INTEGERS, (DATE, DATETIME)):
        if first in ladder and second in ladder:
            return max(first, second, key=ladder.index)
    return DOUBLE if first.is_number and second.is_number else None


def _common_nested(dtypes: Sequence[ColumnType]) -> ColumnType:
    """Fields go by their places, and keep the names of the first struct."""
    first = dtypes[0]
    for other in dtypes:
        if (other.name, len(other.elements)) != (first.name, len(first.elements)):
            raise InputError(f"{first} and {other} have no type in common. Cast one of them.")
    places = zip(first.elements, zip(*map(element_types, dtypes), strict=True), strict=True)
    return _nested(first.name, [(name, common(alike)) for (name, _), alike in places])


def common(dtypes: Iterable[ColumnType]) -> ColumnType:
    """What expressions become when they are alternatives, as in a CASE or a UNION."""
    given = [each for each in dtypes if each != NULL]
    known = set(given)
    if len(known) <= 1:
        return known.pop() if known else NULL
    if UNKNOWN in known:
        return UNKNOWN
    if any(each.is_nested for each in given):
        return _common_nested([each for each in given if not each.is_text])
    if all(each.is_json for each in known):
        return JSON
    if any(each.is_number for each in known):  # Beside a number, a date is one too, such as 20240131.
        known = {BIGINT if each.is_time else each for each in known}
    if all(each.is_number for each in known):
        return max(known, key=lambda each: (_NUMBER_NAMES.index(each.name), each.scale))
    return DATETIME if all(each.is_time for each in known) else STRING
