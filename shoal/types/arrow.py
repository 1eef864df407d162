"""Column types as Arrow's types, and their values as Arrow's arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.catalog.column_type import ColumnType
from shoal.types import dtypes

_DATA_TYPES = {
    dtypes.BOOLEAN: pa.bool_(),
    dtypes.TINYINT: pa.int8(),
    dtypes.SMALLINT: pa.int16(),
    dtypes.INT: pa.int32(),
    dtypes.BIGINT: pa.int64(),
    dtypes.FLOAT: pa.float32(),
    dtypes.DOUBLE: pa.float64(),
    dtypes.DATE: pa.date32(),
    dtypes.DATETIME: pa.timestamp("us"),
    dtypes.STRING: pa.string(),
    dtypes.BITMAP: pa.binary(),
    dtypes.HLL: pa.binary(),
}
# Bytes from elsewhere are never taken for a bitmap.
_COLUMN_TYPES = {own: dtype for dtype, own in _DATA_TYPES.items() if not dtype.is_sketch} | {
    pa.uint8(): dtypes.SMALLINT,
    pa.uint16(): dtypes.INT,
    pa.uint32(): dtypes.BIGINT,
    pa.uint64(): dtypes.BIGINT,
    pa.float16(): dtypes.FLOAT,
    pa.date64(): dtypes.DATE,
    pa.large_string(): dtypes.STRING,
    pa.string_view(): dtypes.STRING,
}


TEXT_TYPES = (pa.string(), pa.large_string())
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
INTERVAL = np.dtype([("months", "<i4"), ("days", "<i4"), ("ns", "<i8")])
_DECLARED = b"shoal.type"  # in a field's metadata


def is_list(own: pa.DataType) -> bool:
    return isinstance(own, _LIST_TYPES) and not pa.types.is_map(own)


def is_entries(own: pa.DataType) -> bool:
    """Whether it is the list that stands for a map."""
    return is_list(own) and pa.types.is_struct(own.value_type) and own.value_type.names == [dtypes.KEY, dtypes.VALUE]


def data_type(dtype: ColumnType) -> pa.DataType:
    stored = dtype.stored
    if (found := _DATA_TYPES.get(stored)) is not None:
        return found
    if stored.is_struct:
        return pa.struct([(name, data_type(each)) for name, each in stored.elements])
    if stored.is_nested:
        return pa.list_(data_type(dtypes.item_type(stored)))
    if not dtypes.is_valid_decimal(stored):
        raise dtypes.not_a_type(stored)
    return pa.decimal128(stored.precision, stored.scale)


def column_type(own: pa.DataType) -> ColumnType | None:
    """The plain type that can hold an Arrow type's values, if any can. A file's nested values are read as text."""
    if pa.types.is_dictionary(own):
        return column_type(own.value_type)
    if pa.types.is_timestamp(own):
        return dtypes.DATETIME
    if pa.types.is_decimal(own) and 0 <= own.scale <= own.precision <= dtypes.MAX_PRECISION:
        return dtypes.decimal(own.scale, own.precision)
    return _COLUMN_TYPES.get(own)


def _nested_type(own: pa.DataType, leaf_type: Callable[[pa.DataType], ColumnType]) -> ColumnType:
    if is_entries(own):
        return dtypes.map_of(*(_nested_type(each.type, leaf_type) for each in own.value_type))
    if is_list(own):
        return dtypes.array_of(_nested_type(own.value_type, leaf_type))
    if pa.types.is_struct(own) and dtypes.are_field_names(own.names):
        return dtypes.struct_of([(each.name, _nested_type(each.type, leaf_type)) for each in own])
    return leaf_type(own)


def _leaf_type(own: pa.DataType) -> ColumnType:
    """Bytes in an expression are Shoal's own, and are taken for bitmaps."""
    others = {pa.null(): dtypes.NULL, pa.binary(): dtypes.BITMAP, pa.month_day_nano_interval(): dtypes.TIME}
    return others.get(own) or column_type(own) or dtypes.UNKNOWN


def expression_type(own: pa.DataType) -> ColumnType:
    """The type that such values have in an expression."""
    return dtypes.widened(_nested_type(own, _leaf_type))


def table_type(own: pa.DataType) -> ColumnType | None:
    """The type of a column that can hold such results of a query, if any can."""
    stand_ins = {dtypes.NULL: dtypes.TINYINT, dtypes.TIME: dtypes.STRING}
    dtype = dtypes.with_leaves(_nested_type(own, _leaf_type), lambda leaf: stand_ins.get(leaf, leaf))
    return None if dtypes.UNKNOWN in dtypes.leaves(dtype) else dtype


def field(name: str, own: pa.DataType, dtype: ColumnType | None) -> pa.Field:
    """A column of a query's result. It notes the expression's type, where Arrow's does not tell it."""
    if dtype is None or not (dtype.is_json or dtype.is_address or dtype == dtypes.HLL):
        return pa.field(name, own)
    return pa.field(name, own, metadata={_DECLARED: str(dtype)})


def field_type(result: pa.Field) -> ColumnType | None:
    """The type of a column that can hold a `field`."""
    declared = (result.metadata or {}).get(_DECLARED)
    return dtypes.from_text(declared.decode()) if declared else table_type(result.type)


def is_number(own: pa.DataType) -> bool:
    return expression_type(own).is_number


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


def durations(intervals: pa.Array) -> pa.Array:
    """DuckDB gives a TIME as an interval. To it a month has 30 days."""
    parts = raw_values(intervals, INTERVAL)
    days = parts["months"].astype(np.int64) * 30 + parts["days"]
    return pa.array(days * dtypes.DAY_MICROSECONDS + parts["ns"] // 1000, pa.duration("us"), mask=~validity(intervals))


def text_buffers(array: pa.Array) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """A string array's offsets, one more than it has rows, and the bytes that they point into."""
    _, offsets, content = array.buffers()
    return np.frombuffer(offsets, np.int32, len(array) + 1, array.offset * 4), np.frombuffer(content or b"", np.uint8)


def stored_values(array: pa.Array) -> list[Any]:
    """Returns Python values, with dates, times and booleans as integers."""
    if pa.types.is_temporal(array.type) or pa.types.is_boolean(array.type):
        array = array.cast(pa.int64() if pa.types.is_timestamp(array.type) else pa.int32())
    values: list[Any] = array.to_pylist()
    return values


def from_stored(values: Sequence[Any], dtype: ColumnType) -> pa.Array:
    if dtype == dtypes.BOOLEAN:
        return pa.array(values, pa.int8()).cast(pa.bool_())
    return pa.array(values, data_type(dtype))


def from_text(texts: Sequence[str | None], dtype: ColumnType) -> pa.Array:
    """Parses values that are spelled as Arrow spells them."""
    return pa.array(texts, pa.string()).cast(data_type(dtype))


def constant(text: str | None, dtype: ColumnType, count: int) -> pa.Array:
    """For a type that is not nested. A column's default may be, so it goes through `default_values`."""
    return pa.nulls(count, data_type(dtype)) if text is None else pa.repeat(from_text([text], dtype)[0], count)


def as_type(array: pa.Array, dtype: ColumnType) -> pa.Array:
    wanted = data_type(dtype)
    return array if array.type == wanted else array.cast(wanted)


def as_text(values: pa.Array) -> pa.Array:
    text = values.cast(pa.string())
    return (
        pc.replace_substring_regex(text, r"( 00:00:00)?\.000000$", "") if pa.types.is_timestamp(values.type) else text
    )


def as_mask(booleans: pa.Array) -> NDArray[np.bool_]:
    """Converts booleans to a NumPy mask, in which NULL is false."""
    mask: NDArray[np.bool_] = (booleans.fill_null(False) if booleans.null_count else booleans).to_numpy(False)
    return mask


def validity(array: pa.Array) -> NDArray[np.bool_]:
    """Marks the values that are not NULL."""
    if not array.null_count or array.null_count == len(array):
        return np.full(len(array), not array.null_count)
    first, skipped = divmod(array.offset, 8)
    bits = np.frombuffer(array.buffers()[0], np.uint8)[first:]
    return np.unpackbits(bits, count=skipped + len(array), bitorder="little")[skipped:].view(np.bool_)


def one_array(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def size_bytes(rows: pa.RecordBatch | pa.Table) -> int:
    """Arrow's exact count is slow, so a few rows are counted by their whole buffers."""
    whole_bytes: int = rows.get_total_buffer_size()
    return whole_bytes if whole_bytes < 4096 else int(rows.nbytes)


def joined_key(parts: list[pa.Array]) -> pa.Array:
    """Joins the parts of a unit into one key.

    Bars within a part are escaped, so that different parts never give one key. It is NULL if any part is.
    """
    escaped = (pc.replace_substring_regex(as_text(part), r"([|\\])", r"\\\1") for part in parts)
    return pc.binary_join_element_wise(*escaped, "|")
