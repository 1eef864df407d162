"""Finds where a tablet has some keys, at a cost that follows the keys and not the tablet.

Each stretch of it has a hash table, beside its decoded keys. These are made when they are first needed, and are kept
in the cache. A slot has a row's number and a few more bits of its hash, and a match is confirmed by the key itself.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.catalog.memory_cache import MemoryCache
from shoal.catalog.schema import Column, Schema
from shoal.native.kernel import kernel
from shoal.native.working_arrays import Longs, Mask, narrowest_integers, read_only
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.cache.packing import packed, unpacked
from shoal.storage.format.pieces import Piece, Stretch, cache_prefix, read_groups, stretches_of
from shoal.storage.format.reader import column_ranges, range_of
from shoal.storage.key_models import SEQUENCE, Merge, hidden_column
from shoal.types import arrow
from shoal.types.bitmap.murmur import hash_64a

_STRETCH_ROWS = 1 << 22  # This bounds the memory that making an index takes.
_LEAST_CACHED_ROWS = 1 << 17  # A smaller index is kept in memory.
_MOST_LISTED_KEYS = 4096  # Past this, only the least and the greatest say which row groups may have them.
_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)

Hashes = NDArray[np.uint64]
Slots = NDArray[np.uint32]  # 0 for a free one


@kernel()
def _insert(slots: Slots, hashes: Hashes, rows: Longs, row_mask: np.uint32) -> None:
    for row in rows:
        at = (hashes[row] >> _HALF) * np.uint64(len(slots)) >> _HALF
        while slots[at]:
            at = at + np.uint64(1) if at + 1 < len(slots) else np.uint64(0)
        slots[at] = np.uint32(hashes[row]) & ~row_mask | np.uint32(row + 1)


@kernel()
def _probe(slots: Slots, hashes: Hashes, wanted: Longs, row_mask: np.uint32, found: Longs) -> int:
    """Notes pairs of a key and a row that may have it. Returns their count, even if `found` is too small."""
    count = 0
    for key in wanted:
        at = (hashes[key] >> _HALF) * np.uint64(len(slots)) >> _HALF
        while slots[at]:
            if (slots[at] ^ np.uint32(hashes[key])) <= row_mask:
                if count < found.shape[1]:
                    found[0, count], found[1, count] = key, (slots[at] & row_mask) - 1
                count += 1
            at = at + np.uint64(1) if at + 1 < len(slots) else np.uint64(0)
    return count


def _as_words(values: pa.Array) -> Hashes:
    if pa.types.is_string(values.type):
        offsets, content = arrow.text_buffers(values)
        words = hash_64a(read_only(offsets), read_only(content))
    elif pa.types.is_decimal(values.type):
        halves = arrow.raw_values(values, "V16").view(np.uint64)
        words = halves[::2] + halves[1::2] * _FACTOR
    elif pa.types.is_boolean(values.type):
        words = arrow.as_mask(values).astype(np.uint64)
    else:
        words = arrow.integer_values(values).view(np.uint64)
    return words * arrow.validity(values) if values.null_count else words


def _hashes(columns: Sequence[pa.ChunkedArray]) -> Hashes:
    hashes = np.zeros(len(columns[0]), np.uint64)
    for values in columns:
        hashes ^= np.concatenate([_as_words(each) for each in values.chunks])
        for _ in range(2):
            hashes *= _FACTOR
            hashes ^= hashes >> _HALF
    return read_only(hashes)


def _compact(values: pa.ChunkedArray) -> pa.Array:
    if pa.types.is_integer(values.type):
        low, high, *_ = range_of(values)
        values = values.cast(pa.from_numpy_dtype(narrowest_integers(low or 0, high or 0)), safe=False)
    return arrow.one_array(values.cast(pa.large_string()) if pa.types.is_string(values.type) else values)


def _are_equal(stored: pa.Array, given: pa.Array) -> Mask:
    """In a key, NULL equals NULL."""
    are_equal = arrow.as_mask(pc.equal(stored, given))
    return are_equal | ~(arrow.validity(stored) | arrow.validity(given)) if stored.null_count else are_equal


class Keys:
    """Some keys to look for, in the order and with the types of their table's."""

    def __init__(self, columns: Sequence[pa.Array]) -> None:
        self.columns, self.count = columns, len(columns[0])
        self.hashes = _hashes([pa.chunked_array([each]) for each in columns])

    @cached_property
    def _leading(self) -> list[Any]:
        if self.count > _MOST_LISTED_KEYS:
            return [each for each in range_of(self.columns[0])[:2] if each is not None]
        return sorted(arrow.stored_values(self.columns[0].drop_null()))

    def may_be_in(self, group: Stretch, leading_column: Column) -> bool:
        [(file, number)] = group.groups
        low, high, null_count, row_count = column_ranges(file, leading_column)[number]
        if null_count and self.columns[0].null_count:
            return True
        if low is None or not self._leading:
            return null_count < row_count
        if self.count > _MOST_LISTED_KEYS:
            return bool(low <= self._leading[-1] and self._leading[0] <= high)
        at = bisect_left(self._leading, low)
        return at < len(self._leading) and self._leading[at] <= high


class Matches(NamedTuple):
    keys: Longs  # their places among those that were looked for, each once
    positions: Longs
    sequences: pa.Array | None  # of the stored rows


class _Index(NamedTuple):
    slots: Slots
    keys: list[pa.Array]
    sequences: pa.Array | None

    def find(self, keys: Keys, wanted: Longs, start: int) -> Matches:
        found, row_mask = np.empty((2, len(wanted) + len(wanted) // 16 + 16), np.int64), _row_mask(len(self.keys[0]))
        while (count := _probe(self.slots, keys.hashes, wanted, row_mask, found)) > found.shape[1]:
            found = np.empty((2, count), np.int64)
        places, rows = found[:, :count]
        for stored, given in zip(self.keys, keys.columns, strict=True):
            if len(rows):
                is_same = _are_equal(stored.take(rows), given.take(places))
                places, rows = places[is_same], rows[is_same]
        return Matches(places, rows + start, None if self.sequences is None else self.sequences.take(rows))


_IN_MEMORY = MemoryCache[_Index](128 << 20)


def _row_mask(row_count: int) -> np.uint32:
    return np.uint32((1 << row_count.bit_length()) - 1)


def _unpack(row: pa.Table) -> _Index:
    arrays = unpacked(row)
    slots, sequences = arrays.pop("slots").to_numpy(), arrays.pop("sequences", None)
    return _Index(slots, list(arrays.values()), sequences)


class KeyFinder:
    """For the tablets of one UNIQUE table. Threads may share it."""

    def __init__(self, schema: Schema, cache: Cache | None) -> None:
        self.schema, self._cache = schema, cache
        self.key_columns = list(map(schema.column, schema.sort_by))
        self.sequence = hidden_column(schema, SEQUENCE)
        self._suffix = "-keys-" + ".".join(column.cache_name for column in self.key_columns)

    def matches(self, pieces: Sequence[Piece], keys: Keys) -> Iterator[Matches]:
        """Yields, from the newest rows back, at least the winning version of each key, be it a deletion or dead."""
        is_wanted = np.ones(keys.count, np.bool_)
        for stretch in reversed(stretches_of(pieces, _STRETCH_ROWS)):
            if not len(wanted := np.flatnonzero(is_wanted)):
                return
            for start, index in self._indexes(stretch, keys):
                found = index.find(keys, wanted, start)
                if self.sequence is None:  # With a sequence, an older row may be the winner.
                    is_wanted[found.keys] = False
                yield found

    def _indexes(self, stretch: Stretch, keys: Keys) -> list[tuple[int, _Index]]:
        """A few keys, or new ones that follow all the old, should not wait for a whole stretch to be indexed."""
        if (index := self._known(stretch)) is not None:
            return [(stretch.start, index)]
        near = [each for each in stretch.apart() if keys.may_be_in(each, self.key_columns[0])]
        is_of_one_file = stretch.groups[0][0] == stretch.groups[-1][0]
        if near and not (is_of_one_file and 4 * len(near) <= len(stretch.groups)):
            near = [stretch]
        return [(each.start, self._known(each) or self._make(each)) for each in near]

    def _name(self, stretch: Stretch) -> str:
        return cache_prefix(stretch.groups) + self._suffix

    def _known(self, stretch: Stretch) -> _Index | None:
        name = self._name(stretch)
        index = _IN_MEMORY.get(name)
        if index is None and self._cache is not None and stretch.row_count >= _LEAST_CACHED_ROWS:
            self._cache.use([name.rpartition("/")[0]])
            return self._cache.read(name, _unpack)
        return index

    def _make(self, stretch: Stretch) -> _Index:
        columns = [*self.key_columns, *filter(None, [self.sequence])]
        decoded = dict(zip(columns, read_groups(stretch.groups, columns), strict=True))
        hashes = _hashes([decoded[column] for column in self.key_columns])
        arrays = {column: _compact(decoded.pop(column)) for column in columns}
        rows = np.arange(stretch.row_count)
        if stretch.groups[0][0] != stretch.groups[-1][0]:  # Within a file, a tablet's keys are distinct.
            rows = Merge(self.schema, arrays.__getitem__, keeps_deletions=True).winners.astype(np.int64)
        slots = np.zeros(len(rows) * 3 // 2 + 1, np.uint32)
        _insert(slots, hashes, rows, _row_mask(stretch.row_count))
        keys = [arrays[column] for column in self.key_columns]
        index = _Index(read_only(slots), keys, arrays[self.sequence] if self.sequence else None)
        entry = packed(slots=slots, sequences=index.sequences, **{f"key{at}": each for at, each in enumerate(keys)})
        name, is_large = self._name(stretch), stretch.row_count >= _LEAST_CACHED_ROWS
        if not (is_large and self._cache is not None and self._cache.write(name, entry)):
            _IN_MEMORY.put(name, index, entry.nbytes)
        return index
