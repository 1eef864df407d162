"""Numbers users' ids in memory, and tells which ids are alike."""

import secrets
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.experiments.colocation import id_kernels
from shoal.experiments.colocation.id_kernels import ABSENT
from shoal.native.working_arrays import Ints, Longs, read_only, scratch
from shoal.storage.format.layout import NO_SLOT
from shoal.types import arrow

_PLACES_PER_KEY = 3  # at least, so that most look-ups end at the first place


class IndexFullError(Exception):
    """The ids take more memory than they may; or two share a 64-bit hash, which almost never happens."""


def _texts(ids: pa.Array) -> tuple[Ints, NDArray[np.uint8]]:
    offsets, content = arrow.text_buffers(ids)
    return read_only(offsets), read_only(content)


def likenesses(ids: pa.Array) -> Longs:
    """Hashes text ids so that two spellings of one id are equal."""
    hashes = np.empty(len(ids), np.int64)
    if len(ids):
        is_ascii = pc.all(pc.string_is_ascii(ids)).as_py()
        id_kernels.hash_likenesses(*_texts(ids if is_ascii else pc.utf8_lower(ids)), hashes)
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
        self.keys = np.zeros(1, np.int64)
        self._table = np.full(2, ABSENT, np.int32)
        self._odd = np.uint64(secrets.randbits(64) | 1)  # So no input can be made to crowd one place.

    @property
    def size_bytes(self) -> int:
        return self.keys.nbytes + self._table.nbytes

    def find(self, keys: Longs) -> Ints:
        return self._look_up(keys, adds=False)

    def add(self, keys: Longs) -> Ints:
        self.keys = with_room(self.keys, self.count + len(keys))
        if len(self._table) < (needed := _PLACES_PER_KEY * self.count + 3 * len(keys) // 2):
            self._table = np.full(1 << needed.bit_length(), ABSENT, np.int32)
            known, self.count = self.keys[: self.count].copy(), 0
            self._look_up(known, adds=True)
        return self._look_up(keys, adds=True)

    def _look_up(self, keys: Longs, *, adds: bool) -> Ints:
        found, shift = scratch(len(keys), np.int32), np.uint64(65 - len(self._table).bit_length())
        self.count = id_kernels.look_up(
            read_only(keys), self._table, self._odd, shift, self.keys, self.count, adds, found
        )
        return found


class IdIndex:
    """Numbers ids, which are all integers or all text. A NULL gets NO_SLOT, and an id that it lacks ABSENT."""

    def __init__(self, *, is_text: bool, most_bytes: int) -> None:
        self._is_text, self._most_bytes = is_text, most_bytes
        self._index = KeyIndex()
        self._offsets, self._content = np.zeros(1, np.int64), np.zeros(0, np.uint8)  # of the texts, by number

    def __len__(self) -> int:
        return self._index.count

    def ids(self, numbers: NDArray[np.integer]) -> pa.Array:
        if not self._is_text:
            return pa.array(self._index.keys[numbers])
        buffers = [None, pa.py_buffer(self._offsets), pa.py_buffer(self._content)]
        return pa.Array.from_buffers(pa.large_string(), len(self), buffers).take(numbers).cast(pa.string())

    def _keys(self, ids: pa.Array) -> Longs:
        if not self._is_text:
            return arrow.integer_values(ids)
        hashes = scratch(len(ids), np.int64)
        id_kernels.hash_texts(*_texts(ids), hashes)
        return hashes

    def _unmatch_different(self, ids: pa.Array, found: Ints) -> int:
        """A text is found by its hash, and then compared in full."""
        return id_kernels.unmatch_different(*_texts(ids), self._offsets, self._content, found) if self._is_text else 0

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
