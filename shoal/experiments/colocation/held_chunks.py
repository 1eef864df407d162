"""Chunks of rows that are in memory or mapped, and not in a table's files."""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shoal.catalog.schema import Column
from shoal.ingest.sources.base import Input, Target
from shoal.native.counting_sort import take
from shoal.native.working_arrays import Places
from shoal.storage.format.reader import ValueRange, range_of
from shoal.storage.order.values import is_coded
from shoal.types import arrow


class HeldChunk(NamedTuple):
    rows: pa.Table
    identity: str = ""  # Without one, it is never cached.
    ranges: Mapping[str, ValueRange] = MappingProxyType({})  # of some columns, by name

    @property
    def row_count(self) -> int:
        return len(self.rows)

    def range(self, column: Column) -> ValueRange:
        return self.ranges.get(column.name) or range_of(self.read([column], ())[column])

    def read(self, columns: Sequence[Column], encoded: Collection[Column]) -> dict[Column, pa.Array]:
        arrays = {column: arrow.one_array(self.rows[column.name]) for column in columns}
        for column, array in arrays.items():
            if pa.types.is_dictionary(array.type):
                arrays[column] = _without_spare_values(array) if column in encoded else array.dictionary_decode()
        return arrays


class UnreadChunk(NamedTuple):
    """A part of a file that the statistics of its times let the run pass over. Only those times can be read."""

    part: Input
    target: Target
    times: ValueRange

    @property
    def identity(self) -> str:
        return ""

    @property
    def row_count(self) -> int:
        return self.times.row_count

    def range(self, column: Column) -> ValueRange:
        return self.times

    def read(self, columns: Sequence[Column], encoded: Collection[Column]) -> dict[Column, pa.Array]:
        return {columns[0]: pa.concat_arrays([batch[0] for batch in self.part.read([self.target])])}


def concatenated(parts: list[pa.Array]) -> pa.Array:
    """Text gets a dictionary, since its codes are cheaper to move."""
    return pa.concat_arrays([each.dictionary_encode() if each.type == pa.string() else each for each in parts])


def _without_spare_values(array: pa.DictionaryArray) -> pa.DictionaryArray:
    """Some rows of many still have the dictionary of all, which for order ids or URLs is far larger than they are."""
    if len(array.dictionary) <= len(array):
        return array
    used = array.indices.dictionary_encode()
    return pa.DictionaryArray.from_arrays(used.indices, array.dictionary.take(used.dictionary), safe=False)


def taken(array: pa.Array, rows: Places) -> pa.Array:
    """As Arrow's `take`, which is several times slower for plain numbers."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        codes = taken(array.indices, rows)
        return _without_spare_values(pa.DictionaryArray.from_arrays(codes, array.dictionary, safe=False))
    if is_coded(kind) or kind == pa.bool_():
        return array.take(rows)
    numbers = take(arrow.raw_values(array, f"u{kind.byte_width}"), rows)
    valid = np.packbits(take(arrow.validity(array), rows), bitorder="little") if array.null_count else None
    return pa.Array.from_buffers(
        kind, len(rows), [None if valid is None else pa.py_buffer(valid), pa.py_buffer(numbers)]
    )
