"""Column types: Doris's names in the catalog, Arrow's types in memory. Times are UTC, in microseconds."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.editlog.errors import InputError

BOOLEAN, BIGINT, DOUBLE, DATE, DATETIME, STRING = "BOOLEAN", "BIGINT", "DOUBLE", "DATE", "DATETIME", "STRING"
BITMAP = "BITMAP"
INTEGERS = ("TINYINT", "SMALLINT", "INT", BIGINT)
FLOATS = ("FLOAT", DOUBLE)
TIMES = (DATE, DATETIME)
DAY_MICROSECONDS = 86_400_000_000

_ARROW_TYPES = {
    BOOLEAN: pa.bool_(),
    "TINYINT": pa.int8(),
    "SMALLINT": pa.int16(),
    "INT": pa.int32(),
    BIGINT: pa.int64(),
    "FLOAT": pa.float32(),
    DOUBLE: pa.float64(),
    DATE: pa.date32(),
    DATETIME: pa.timestamp("us"),
    STRING: pa.string(),
}
_NAMES = {arrow: name for name, arrow in _ARROW_TYPES.items()} | {
    pa.uint8(): "SMALLINT",
    pa.uint16(): "INT",
    pa.uint32(): BIGINT,
    pa.uint64(): BIGINT,
    pa.float16(): "FLOAT",
    pa.date64(): DATE,
    pa.large_string(): STRING,
    pa.string_view(): STRING,
}
_SYNONYMS = {"TEXT": STRING, "VARCHAR": STRING, "BOOL": BOOLEAN, "INTEGER": "INT", "TIMESTAMP": DATETIME}
_DECIMAL = re.compile(r"DECIMAL\((\d{1,2}),(\d{1,2})\)")


@lru_cache(maxsize=256)
def arrow_type(name: str) -> pa.DataType:
    if (decimal := _DECIMAL.fullmatch(name)) and max(1, int(decimal[2])) <= int(decimal[1]) <= 38:
        return pa.decimal128(int(decimal[1]), int(decimal[2]))
    if name == BITMAP:  # bytes from elsewhere are never taken for one
        return pa.binary()
    if name not in _ARROW_TYPES:
        raise InputError(f"{name} is not a column type. Use one of: {', '.join(_ARROW_TYPES)}, DECIMAL(p,s).")
    return _ARROW_TYPES[name]


def parse_type(text: str) -> str:
    name = text.upper().replace(" ", "")
    name = _SYNONYMS.get(name, name.replace(BITMAP, BITMAP.lower()))
    arrow_type(name)
    return name


def type_name(arrow: pa.DataType) -> str | None:
    """The type that can hold an Arrow type's values, if any can."""
    if pa.types.is_dictionary(arrow):
        return type_name(arrow.value_type)
    if pa.types.is_timestamp(arrow):
        return DATETIME
    if pa.types.is_decimal(arrow) and 0 <= arrow.scale <= arrow.precision <= 38:
        return f"DECIMAL({arrow.precision},{arrow.scale})"
    return _NAMES.get(arrow)


def is_number(name: str | None) -> bool:
    """Booleans count, as 0 and 1."""
    return name is not None and name not in (STRING, BITMAP, *TIMES)


def common_type(first: str, second: str) -> str | None:
    """The narrowest type that holds both, short of text."""
    if first == second:
        return first
    for ladder in ((BOOLEAN, *INTEGERS), TIMES):
        if first in ladder and second in ladder:
            return max(first, second, key=ladder.index)
    return DOUBLE if is_number(first) and is_number(second) else None


def raw_values(array: pa.Array, dtype: Any) -> NDArray[Any]:
    """A fixed-width array's buffer, without a copy. What stands in the place of a NULL is undefined."""
    if not len(array):
        return np.frombuffer(b"", dtype)
    values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * np.dtype(dtype).itemsize)
    values.flags.writeable = False  # so that numba compiles one variant of each kernel
    return values


def integer_values(array: pa.Array) -> NDArray[np.int64]:
    """Integers as they are, dates in days and times in microseconds since 1970."""
    return raw_values(array, f"i{array.type.byte_width}").astype(np.int64, copy=False)


def text_buffers(array: pa.Array) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """A string array's offsets, one more than it has rows, and the bytes that they point into."""
    _, offsets, content = array.buffers()
    return np.frombuffer(offsets, np.int32, len(array) + 1, array.offset * 4), np.frombuffer(content or b"", np.uint8)


def stored_values(array: pa.Array) -> list[Any]:
    """As Python's values, with dates, times and booleans as integers."""
    if pa.types.is_temporal(array.type) or pa.types.is_boolean(array.type):
        array = array.cast(pa.int64() if pa.types.is_timestamp(array.type) else pa.int32())
    values: list[Any] = array.to_pylist()
    return values


def from_stored(values: Sequence[Any], name: str) -> pa.Array:
    return pa.array(values, pa.int8()).cast(pa.bool_()) if name == BOOLEAN else pa.array(values, arrow_type(name))


def from_text(texts: Sequence[str | None], name: str) -> pa.Array:
    """Of values that are spelled as Arrow spells them."""
    return pa.array(texts, pa.string()).cast(arrow_type(name))


def constant(text: str | None, name: str, count: int) -> pa.Array:
    return pa.nulls(count, arrow_type(name)) if text is None else pa.repeat(from_text([text], name)[0], count)


def as_type(array: pa.Array, name: str) -> pa.Array:
    return array if array.type == arrow_type(name) else array.cast(arrow_type(name))


def as_text(values: pa.Array) -> pa.Array:
    text = values.cast(pa.string())
    return (
        pc.replace_substring_regex(text, r"( 00:00:00)?\.000000$", "") if pa.types.is_timestamp(values.type) else text
    )


def as_mask(booleans: pa.Array) -> NDArray[np.bool_]:
    """NULL is false."""
    mask: NDArray[np.bool_] = (booleans.fill_null(False) if booleans.null_count else booleans).to_numpy(False)
    return mask


def one_array(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
