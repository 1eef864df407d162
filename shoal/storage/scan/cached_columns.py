"""A column of one row group or of a few, decoded, and from the cache as narrow as its values allow."""

from collections.abc import Collection, Sequence

import pyarrow as pa

from shoal.catalog.column_type import ColumnType
from shoal.catalog.memory_cache import MemoryCache, cached
from shoal.catalog.schema import Column
from shoal.native.working_arrays import narrowest_integers, scratch
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.dead_rows.selection import selected
from shoal.storage.format.layout import ADDRESS, SLOT
from shoal.storage.format.pieces import Place, cache_prefix, read_groups
from shoal.storage.format.reader import DataFile, column_ranges, read_footer
from shoal.types import arrow

MIN_CACHED_ROWS = 1024  # fewer decode as fast as a file can be mapped
_NARROW_DIGITS = 18
_VALUE_BYTES = 8
_LIVE = "live"  # ends the name of an entry that has only live rows, and is the key of their bitmap in its metadata
_READS_BEFORE_COPY = 8  # Caching live rows costs about as much as picking them out this many times.
_LIVE_READS = MemoryCache[tuple[int, int]](16 << 20)  # by entry: how many rows are live, and how often those were read


def narrowest(low: int, high: int) -> pa.DataType:
    return pa.from_numpy_dtype(narrowest_integers(low, high))


def narrow_decimal(dtype: ColumnType) -> pa.DataType | None:
    """The type of 64 bits that holds a decimal's values, if one does. DuckDB reads that without a copy."""
    kind = arrow.data_type(dtype)
    is_narrow = pa.types.is_decimal(kind) and kind.precision <= _NARROW_DIGITS
    return pa.decimal64(kind.precision, kind.scale) if is_narrow else None


def _narrowed(array: pa.Array, groups: Sequence[Place], column: Column) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        return pa.DictionaryArray.from_arrays(array.indices.cast(narrowest(0, len(array.dictionary))), array.dictionary)
    if column.type.is_integer and column != SLOT:
        ends = [end or 0 for file, number in groups for end in column_ranges(file, column)[number][:2]]
        return array.cast(narrowest(min(ends), max(ends)), safe=False)
    if kind := narrow_decimal(column.type):
        return array.cast(kind, safe=False)
    return array


@cached(16 << 20)
def decoded_bytes(file: DataFile, column: Column) -> int:
    """Estimates what a file's column takes in the cache."""
    footer = read_footer(file)
    size_bytes: int = footer.metadata.num_rows * _VALUE_BYTES
    if column.id in footer.positions and pa.types.is_string(arrow.data_type(column.type)):
        size_bytes += sum(footer.chunk(at, column).total_uncompressed_size for at in range(len(footer.chunks)))
    return size_bytes


def cache_folder(file: DataFile) -> str:
    """Returns a file's folder within the cache, which is table id/file name."""
    return file.id.key


def _only_column(rows: pa.Table) -> pa.Array:
    return arrow.one_array(rows[0])


def _entry_names(groups: Sequence[Place], columns: Sequence[Column], encoded: Collection[Column]) -> dict[Column, str]:
    prefix, stored = cache_prefix(groups), (column for column in columns if column not in ADDRESS)
    return {column: f"{prefix}-{column.cache_name}{'d' if column in encoded else ''}" for column in stored}


def _only_time(groups: Sequence[Place], column: Column) -> int | None:
    """The one value of a column of times that has no other, as in a partition of one day. It needs no reading."""
    if not column.type.is_time or len(groups) > 1:
        return None
    [(file, number)] = groups
    low, high, null_count, _ = column_ranges(file, column)[number]
    return low if low == high and not null_count else None


def _live_entry(rows: pa.Table) -> tuple[pa.Buffer, pa.Array]:
    return pa.py_buffer(rows.schema.metadata[_LIVE.encode()]), _only_column(rows)


def _cached_live_rows(name: str, live: pa.BooleanArray, cache: Cache) -> pa.Array | None:
    if (entry := cache.read(f"{name}-{_LIVE}", _live_entry)) is None:
        return None
    bits, array = entry
    return array if live.equals(pa.Array.from_buffers(pa.bool_(), len(live), [None, bits])) else None


def are_cached(
    groups: Sequence[Place],
    columns: Sequence[Column],
    encoded: Collection[Column],
    cache: Cache,
    live: pa.BooleanArray | None = None,
) -> bool:
    names = _entry_names(groups, columns, encoded)
    if live is not None:
        return all(_cached_live_rows(name, live, cache) is not None for name in names.values())
    needed = (name for column, name in names.items() if _only_time(groups, column) is None)
    return all(cache.read(name, _only_column) is not None for name in needed)


def read_columns(
    groups: Sequence[Place], columns: Sequence[Column], encoded: Collection[Column], cache: Cache | None
) -> dict[Column, pa.Array]:
    """Columns in `encoded` come as dictionary arrays."""
    arrays, names = {}, {}
    if cache is not None:
        names = _entry_names(groups, columns, encoded)
        found = {column: cache.read(name, _only_column) for column, name in names.items()}
        arrays = {column: array for column, array in found.items() if array is not None}
    for column in columns:
        if column not in arrays and column not in encoded and (time := _only_time(groups, column)) is not None:
            [(file, number)] = groups
            kind, row_count = arrow.data_type(column.type), read_footer(file).row_counts[number]
            arrays[column] = pa.array(scratch(row_count, f"i{kind.byte_width}", time)).view(kind)
    if missing := list(dict.fromkeys(column for column in columns if column not in arrays)):
        texts = [column for column in missing if column in encoded and column.type.is_text]
        for column, chunks in zip(missing, read_groups(groups, missing, texts), strict=True):
            array = arrow.one_array(chunks)
            if column in encoded and not pa.types.is_dictionary(array.type):
                array = array.dictionary_encode()
            arrays[column] = array
            if cache is not None and len(array) >= MIN_CACHED_ROWS and cache.admits(names.get(column, "")):
                cache.write(names[column], pa.table([_narrowed(array, groups, column)], ["values"]))
    return arrays


def read_live_columns(
    groups: Sequence[Place],
    live: pa.BooleanArray,
    columns: Sequence[Column],
    encoded: Collection[Column],
    cache: Cache | None,
) -> dict[Column, pa.Array]:
    """Live rows that are read often with no change between are cached too."""
    names = {} if cache is None else _entry_names(groups, columns, encoded)
    found = {column: _cached_live_rows(name, live, cache) for column, name in names.items() if cache}
    arrays = {column: array for column, array in found.items() if array is not None}
    if missing := [column for column in columns if column not in arrays]:
        stored = read_columns(groups, missing, encoded, cache)
        for column, array in zip(stored, selected(list(stored.values()), live), strict=True):
            arrays[column] = array
            if cache is None or len(array) < MIN_CACHED_ROWS or not cache.admits(name := names.get(column, "")):
                continue
            row_count, read_count = _LIVE_READS.get(name) or (0, 0)
            read_count = read_count + 1 if row_count == len(array) else 1
            _LIVE_READS.put(name, (len(array), read_count), 0)
            if read_count >= _READS_BEFORE_COPY:
                bits = pa.concat_arrays([live]).buffers()[1].to_pybytes()
                rows = pa.table([_narrowed(array, groups, column)], ["values"], metadata={_LIVE: bits})
                cache.write(f"{name}-{_LIVE}", rows)
    return arrays
