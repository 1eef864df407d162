"""One column of one row group, as kernels want it: decoded, and from the cache as narrow as its values allow."""

import os
import threading
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.catalog.schema import Column
from shoal.native.counting_sort import slot_order
from shoal.storage.cache.disk_cache import Cache, read_entry
from shoal.storage.format.layout import SLOT
from shoal.storage.format.reader import DataFile, column_ranges, read_row_groups
from shoal.types import arrow

MIN_CACHED_ROWS = 1024  # fewer decode as fast as a file can be mapped
_MAX_MAPPED_COUNT = 30_000  # Linux allows a process 65,530 mappings
_WIDTHS = ((pa.int8(), 2**7), (pa.int16(), 2**15), (pa.int32(), 2**31))

SortableText = tuple[Any, str]  # a value: something that sorts as it does, and its text


class Vector:
    """An array, and what has been found out about it. A cached one is shared between runs."""

    def __init__(self, array: pa.Array) -> None:
        self.array = array
        self.null_count: int = array.null_count
        self._is_finite: bool | None = None
        self._labels: list[SortableText] | None = None
        self._address: int | None = None
        self._numbers: NDArray[Any] | None = None

    @property
    def numbers(self) -> NDArray[Any]:
        """Signed integers, times as integers, or 64-bit floats. What stands in the place of a NULL is undefined."""
        if self._numbers is None:
            array = self.array.dictionary_decode() if pa.types.is_dictionary(self.array.type) else self.array
            if pa.types.is_signed_integer(array.type) or pa.types.is_temporal(array.type):
                self._numbers = arrow.raw_values(array, f"i{array.type.byte_width}")
            elif pa.types.is_boolean(array.type):
                self._numbers = arrow.raw_values(array.cast(pa.int8()), np.int8)
            else:
                floats = array if array.type == pa.float64() else array.cast(pa.float64(), safe=False)
                self._numbers = arrow.raw_values(floats, np.float64)
        return self._numbers

    @property
    def address(self) -> int:
        """The address of `numbers` in memory, which is valid for as long as this vector lives."""
        if self._address is None:
            self._address = self.numbers.ctypes.data
        return self._address

    @property
    def encoded(self) -> pa.DictionaryArray:
        return self.array if pa.types.is_dictionary(self.array.type) else self.array.dictionary_encode()

    @property
    def labels(self) -> list[SortableText]:
        """The values of the dictionary of `encoded`."""
        if self._labels is None:
            values = self.encoded.dictionary
            if pa.types.is_string(values.type):
                keys = texts = values.to_pylist()
            else:
                numbers = Vector(values).numbers
                texts = arrow.as_text(values).to_pylist()
                keys = (np.nan_to_num(numbers, nan=np.inf) if numbers.dtype.kind == "f" else numbers).tolist()
            self._labels = list(zip(keys, texts, strict=True))
        return self._labels

    def is_valid(self) -> NDArray[np.bool_]:
        return arrow.as_mask(self.array.is_valid())

    @property
    def is_finite(self) -> bool:
        if self._is_finite is None:
            self._is_finite = True
            if pa.types.is_floating(self.array.type):
                with np.errstate(all="ignore"):  # a sum is the quickest test, but may overflow or see under NULLs
                    self._is_finite = bool(np.isfinite(self.numbers.sum())) or not pc.is_finite(self.array).false_count
        return self._is_finite


def as_table(batches: Sequence[dict[Column, Vector]], columns: Sequence[Column]) -> pa.Table:
    """Makes a table for DuckDB.

    Integers are widened, since DuckDB keeps to its operands' width and would overflow on the product of two small ones.
    """
    kinds = [pa.int64() if column.type.is_integer else arrow.data_type(column.type) for column in columns]
    arrays = [
        pa.chunked_array([batch[column].array.cast(kind) for batch in batches], kind)
        for column, kind in zip(columns, kinds, strict=True)
    ]
    return pa.table(arrays, [column.name for column in columns])


def narrowest(low: int, high: int) -> pa.DataType:
    return next((kind for kind, bound in _WIDTHS if -bound <= low and high < bound), pa.int64())


def _narrowed(array: pa.Array, file: DataFile, row_group: int, column: Column) -> pa.Array:
    if pa.types.is_dictionary(array.type):
        return pa.DictionaryArray.from_arrays(array.indices.cast(narrowest(0, len(array.dictionary))), array.dictionary)
    if column.type.is_integer and column != SLOT:
        low, high, *_ = column_ranges(file, column)[row_group]
        return array.cast(narrowest(low or 0, high or 0), safe=False)
    return array


class _Mapped:
    """The entries that this process has checked. One whose file has changed since is checked again."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[tuple[int, ...], Vector]] = {}
        self._lock = threading.Lock()

    def get(self, path: str) -> Vector | None:
        known = self._entries.get(path)
        try:
            status = os.stat(path)  # noqa: PTH116
        except OSError:
            status = None
        signature = (status.st_ino, status.st_size, status.st_ctime_ns) if status else ()
        if known is not None and known[0] == signature:
            return known[1]
        rows = read_entry(path) if status else None
        with self._lock:
            self._entries.pop(path, None)
            if rows is None:
                return None
            if len(self._entries) >= _MAX_MAPPED_COUNT:
                del self._entries[next(iter(self._entries))]
            self._entries[path] = signature, (vector := Vector(arrow.one_array(rows[0])))
        return vector

    def release(self, folder: str) -> None:
        """Unmaps the entries in a folder. A mapping holds on to its disk space, even once its file is deleted."""
        with self._lock:
            for path in [path for path in self._entries if path.startswith(f"{folder}/")]:
                del self._entries[path]


MAPPED = _Mapped()


def cache_folder(file: DataFile) -> str:
    """Returns a file's folder within the cache, which is table id/file name."""
    return file.id.key


def read_vectors(
    file: DataFile,
    row_group: int,
    columns: Sequence[Column],
    encoded: Collection[Column],
    cache: Cache | None,
    sorts_by_slot: bool = False,
) -> dict[Column, Vector]:
    """Columns in `encoded` come as dictionary arrays."""
    vectors, names = {}, {}
    if cache is not None:
        prefix = f"{cache_folder(file)}/{file.tail_checksum:08x}-{row_group}{'s' if sorts_by_slot else ''}"
        names = {column: f"{prefix}-{column.id}{'d' if column in encoded else ''}" for column in columns}
        vectors = {column: found for column, name in names.items() if (found := MAPPED.get(f"{cache.root}/{name}"))}
    if missing := [column for column in columns if column not in vectors]:
        texts = [column for column in missing if column in encoded and column.type.is_text]
        wanted = [*missing, SLOT] if sorts_by_slot else missing
        [rows] = read_row_groups(file, [row_group], list(dict.fromkeys(wanted)), texts)
        if sorts_by_slot:
            rows = rows.take(slot_order(arrow.raw_values(arrow.one_array(rows[SLOT.name]), np.int32)))
        for column, chunks in zip(missing, rows.columns, strict=False):
            array = arrow.one_array(chunks)
            if column in encoded and not pa.types.is_dictionary(array.type):
                array = array.dictionary_encode()
            vectors[column] = Vector(array)
            if cache is not None and len(array) >= MIN_CACHED_ROWS and cache.admits(names[column]):
                cache.write(names[column], pa.table([_narrowed(array, file, row_group, column)], ["values"]))
    return vectors
