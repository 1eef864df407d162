"""Doris's types: their names, how each is stored, and what two of them have in common."""

from collections.abc import Iterable, Sequence

from shoal.catalog.column_type import ColumnType, parse_type
from shoal.editlog.errors import InputError

MAX_PRECISION = 38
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
BITMAP = ColumnType("BITMAP")

# An expression may have one of these types, and a column may not.
NULL = ColumnType("NULL")
UNKNOWN = ColumnType("UNKNOWN")  # Only DuckDB knows it, as for an array.
DAY_INTERVAL = ColumnType("DAY_INTERVAL")  # It is of whole days, so it keeps a date a date.
TIME_INTERVAL = ColumnType("TIME_INTERVAL")

_INTEGERS = (BOOLEAN, TINYINT, SMALLINT, INT, BIGINT)  # from the narrowest
_UNSIZED = (*_INTEGERS, FLOAT, DOUBLE, DATE, DATETIME, STRING)
_BY_NAME = {each.name: each for each in (*_UNSIZED, LARGEINT, JSON, BITMAP)}
_SYNONYMS = {"BOOL": "BOOLEAN", "INTEGER": "INT", "TEXT": "STRING", "TIMESTAMP": "DATETIME"}
_SQL_SYNONYMS = _SYNONYMS | {
    "DATEV2": "DATE",
    "DATETIMEV2": "DATETIME",
    "DECIMALV2": "DECIMAL",
    "DECIMALV3": "DECIMAL",
    "JSONB": "JSON",
    "NUMERIC": "DECIMAL",
    "REAL": "DOUBLE",
    "SIGNED": "BIGINT",
    "UNSIGNED": "LARGEINT",
}
_DEFAULT_LENGTHS = {"CHAR": 1, "VARCHAR": 65_533}
_NUMBER_NAMES = ("BOOLEAN", "BIGINT", "LARGEINT", "DECIMAL", "DOUBLE")  # each holds those before it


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
    if name == "DATETIME":
        precision = sizes[0] if sizes else 0
        return ColumnType(name, precision=precision, storage=DATETIME) if precision <= 6 else None
    return _BY_NAME.get(name)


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
    if dtype == DATETIME:
        return dtype._replace(precision=6)
    if dtype.stored == DATETIME and dtype.precision == 0:
        return DATETIME
    return ColumnType("TEXT") if dtype == STRING else dtype


def widened(dtype: ColumnType) -> ColumnType:
    """The widest type of its family. An expression's values have such a type, and so does a stored sum."""
    if dtype.is_integer:
        return BIGINT
    if dtype.is_float:
        return DOUBLE
    if dtype.is_decimal:
        return decimal(dtype.scale)
    return dtype if dtype == LARGEINT else dtype.stored


def holding_both(first: ColumnType, second: ColumnType) -> ColumnType | None:
    """The narrowest stored type that holds the values of two files' columns, short of text."""
    if first == second:
        return first
    for ladder in (_INTEGERS, (DATE, DATETIME)):
        if first in ladder and second in ladder:
            return max(first, second, key=ladder.index)
    return DOUBLE if first.is_number and second.is_number else None


def common(dtypes: Iterable[ColumnType]) -> ColumnType:
    """What expressions become when they are alternatives, as in a CASE or a UNION."""
    known = set(dtypes) - {NULL}
    if len(known) <= 1:
        return known.pop() if known else NULL
    if UNKNOWN in known:
        return UNKNOWN
    if all(each.is_number for each in known):
        return max(known, key=lambda each: (_NUMBER_NAMES.index(each.name), each.scale))
    return DATETIME if all(each.is_time for each in known) else STRING
