"""Numbers users' ids in memory, and tells which ids are alike."""

import secrets
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.experiments.colocation import id_kernels
from shoal.experiments.colocation.id_kernels import UNKNOWN
from shoal.native.counting_sort import places_of
from shoal.native.working_arrays import Ints, Longs, Places, read_only, scratch
from shoal.storage.format.layout import NO_SLOT
from shoal.types import arrow

_PLACES_PER_KEY = 3  # at least, so that most look-ups end at the first place


class IndexFullError(Exception):
    """The ids take more memory than they may; or two share a 64-bit hash, which almost never happens."""


def _texts(ids: pa.Array) -> tuple[Ints, NDArray[np.uint8]]:
    offsets, content = arrow.text_buffers(ids)
    return read_only(offsets), read_only(content)


def likenesses(ids: pa.Array, rows: Places | None = None) -> Longs:
    """Hashes text ids, or those of some rows, so that two spellings of one id are equal."""
    rows = np.arange(len(ids), dtype=np.uint32) if rows is None else rows
    hashes = np.empty(len(rows), np.int64)
    if len(rows):
        offsets, content = _texts(ids)
        if content[offsets[0] : offsets[-1]].max(initial=0) > 127:
            offsets, content = _texts(pc.utf8_lower(ids))
        id_kernels.hash_likenesses(offsets, content, rows, hashes)
    return hashes


def repeated(ordered: Longs) -> Longs:
    return np.unique(ordered[1:][ordered[1:] == ordered[:-1]])


def with_room(array: NDArray[Any], length: int) -> NDArray[Any]:
    """Doubles an array that is too short, so that growing it takes linear time."""
    if length <= len(array):
        return array
    grown = np.zeros(max(length, 2 * len(array)), array.dtype)
    grown[: len(array)] = array
    return grown


class KeyIndex:
    """Numbers 64-bit keys in the order in which they were added. Threads may look keys up at once."""

    def __init__(self) -> None:
        self.count = 0
        self._known = np.zeros(-UNKNOWN, np.int64)  # by number less UNKNOWN, so that an empty place needs no test
        self._table = np.full(2, UNKNOWN, np.int32)
        self._odd = np.uint64(secrets.randbits(64) | 1)  # So no input can be made to crowd one place.

    @property
    def keys(self) -> Longs:
        return self._known[-UNKNOWN:]

    @property
    def size_bytes(self) -> int:
        return self.keys.nbytes + self._table.nbytes

    @property
    def _shift(self) -> np.uint64:
        """A key's place is the top bits of its product with the odd number."""
        return np.uint64(65 - len(self._table).bit_length())

    def find(self, keys: Longs) -> Ints:
        found, pending = scratch(len(keys), np.int32), np.arange(len(keys), dtype=np.uint32)
        is_left = scratch(len(keys), np.bool_)
        id_kernels.look_up(read_only(keys), self._table, self._odd, self._shift, self._known, pending, is_left, found)
        return found

    def add(self, keys: Longs) -> Ints:
        found = self.find(keys)
        new = places_of(found == UNKNOWN)
        self._known = with_room(self._known, self.count + len(new) - UNKNOWN)
        if len(self._table) < (needed := _PLACES_PER_KEY * (self.count + len(new))):
            self._table = np.full(1 << needed.bit_length(), UNKNOWN, np.int32)
            known, self.count = self.keys[: self.count].copy(), 0
            self._insert(known, np.arange(len(known), dtype=np.uint32), scratch(len(known), np.int32))
        self._insert(keys, new, found)
        return found

    def _insert(self, keys: Longs, rows: Places, found: Ints) -> None:
        self.count = id_kernels.insert(
            read_only(keys), rows, self._table, self._odd, self._shift, self._known, self.count, found
        )


class IdIndex:
    """Numbers ids, which are all integers or all text. A NULL gets NO_SLOT, and an id that it lacks UNKNOWN."""

    def __init__(self, *, is_text: bool, most_bytes: int) -> None:
        self._is_text, self._most_bytes = is_text, most_bytes
        self._index = KeyIndex()
        self._offsets, self._content = np.zeros(1, np.int64), np.zeros(0, np.uint8)  # of the texts, by number

    def __len__(self) -> int:
        return self._index.count

    def _all_ids(self) -> pa.Array:
        if not self._is_text:
            return pa.array(self._index.keys[: len(self)])
        buffers = [None, pa.py_buffer(self._offsets), pa.py_buffer(self._content)]
        return pa.Array.from_buffers(pa.large_string(), len(self), buffers)

    def ids(self, numbers: NDArray[np.integer] | slice) -> pa.Array:
        """A slice does not copy the texts."""
        ids = self._all_ids()[numbers] if isinstance(numbers, slice) else self._all_ids().take(numbers)
        return ids.cast(pa.string()) if self._is_text else ids

    def _keys(self, ids: pa.Array) -> Longs:
        if not self._is_text:
            return arrow.integer_values(ids)
        hashes = scratch(len(ids), np.int64)
        id_kernels.hash_texts(*_texts(ids), hashes)
        return hashes

    def _unmatch_different(self, ids: pa.Array, found: Ints) -> int:
        """A text is found by its hash, and then compared in full."""
        if not self._is_text:
            return 0
        return id_kernels.unmatch_different(*_texts(ids), self._offsets, self._content, places_of(found >= 0), found)

    def number(self, ids: pa.Array, *, adds: bool) -> Ints:
        if ids.null_count or not len(ids):
            numbers = np.full(len(ids), NO_SLOT, np.int32)
            if ids.null_count < len(ids):
                numbers[arrow.as_mask(ids.is_valid())] = self.number(ids.drop_null(), adds=adds)
            return numbers
        known_count = len(self)
        found = (self._index.add if adds else self._index.find)(self._keys(ids))
        if self._is_text and len(self) > known_count:
            # New numbers first occur in ascending order.
            self._append(
                ids.filter(
                    np.diff(np.maximum.accumulate(np.maximum(found, known_count - 1)), prepend=known_count - 1) > 0
                )
            )
        has_collision = self._unmatch_different(ids, found) > 0
        if adds and (
            has_collision or self._index.size_bytes + self._offsets.nbytes + self._content.nbytes > self._most_bytes
        ):
            raise IndexFullError
        return found

    def _append(self, new: pa.Array) -> None:
        offsets, content = arrow.text_buffers(new)
        first, used_bytes = len(self) - len(new), int(self._offsets[len(self) - len(new)])
        own = content[offsets[0] : offsets[-1]]
        self._offsets, self._content = (
            with_room(self._offsets, len(self) + 1),
            with_room(self._content, used_bytes + len(own)),
        )
        self._offsets[first + 1 : len(self) + 1] = offsets[1:].astype(np.int64) + (used_bytes - int(offsets[0]))
        self._content[used_bytes : used_bytes + len(own)] = own
