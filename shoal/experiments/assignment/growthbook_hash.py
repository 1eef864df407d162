"""GrowthBook's hashes of a user id and a salt: 32-bit FNV-1a over UTF-16 code units. Nothing is allocated per id."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numba import njit
from numpy.typing import NDArray

from shoal.native.kernel import kernel
from shoal.types import arrow

POSITION_COUNTS = {1: 1000, 2: 10_000}  # by version
NO_POSITION = -1  # An id that is NULL or empty has this position.
_BASIS, _PRIME = np.uint32(0x811C9DC5), np.uint32(0x01000193)
_FOUR_DIGITS, _BITS = np.uint64(10_000), np.uint64(16)
_WRITTEN = (np.arange(10_000)[:, None] // [1000, 100, 10, 1] % 10 + ord("0")).astype(np.uint8)


class Hash(NamedTuple):
    salt: str
    version: int


@njit(inline="always")
def _step(state: Any, unit: Any) -> Any:
    return np.uint32((state ^ np.uint32(unit)) * _PRIME)


@njit(inline="always")
def _digits(state: Any, number: Any) -> Any:
    """Adds a number's decimal digits to the hash. Four digits at a time are stacked, last first, in one register."""
    stack, count = np.uint64(0), 0
    while number >= _FOUR_DIGITS:
        rest = number // _FOUR_DIGITS
        stack = stack << _BITS | number - rest * _FOUR_DIGITS
        number, count = rest, count + 1
    for at in range(3 - (number >= 10) - (number >= 100) - (number >= 1000), 4):
        state = _step(state, _WRITTEN[number, at])
    for _ in range(count):
        for at in range(4):
            state = _step(state, _WRITTEN[stack & np.uint64(0xFFFF), at])
        stack = stack >> _BITS
    return state


@njit(inline="always")
def _start(salt: NDArray[np.uint16], version: int) -> Any:
    state = _BASIS
    for at in range(len(salt) if version == 2 else 0):
        state = _step(state, salt[at])
    return state


@njit(inline="always")
def _finish(state: Any, salt: NDArray[np.uint16], version: int) -> Any:
    """Version 2 has the salt first, and hashes the hash's digits again. Version 1 has the salt last."""
    if version == 2:
        return _digits(_BASIS, np.uint64(state)) % np.uint32(10_000)
    for at in range(len(salt)):
        state = _step(state, salt[at])
    return state % np.uint32(1000)


@kernel()
def _of_integers(ids: NDArray[np.int64], salt: NDArray[np.uint16], version: int, into: NDArray[np.int16]) -> None:
    salted = _start(salt, version)
    for row in range(len(ids)):
        state = _step(salted, 45) if ids[row] < 0 else salted
        into[row] = _finish(_digits(state, np.uint64(abs(ids[row]))), salt, version)


@kernel()
def _of_texts(
    offsets: NDArray[np.int32], utf8: NDArray[np.uint8], salt: NDArray[np.uint16], version: int, into: NDArray[np.int16]
) -> None:
    salted = _start(salt, version)
    for row in range(len(into)):
        state, point, missing = salted, 0, 0
        for at in range(np.uint32(offsets[row]), np.uint32(offsets[row + 1])):
            byte = utf8[at]
            if byte < 0x80:
                state = _step(state, byte)
            elif byte >= 0xC0:
                missing = 1 + (byte >= 0xE0) + (byte >= 0xF0)
                point = byte & 0x3F >> missing
            else:
                point, missing = point << 6 | byte & 0x3F, missing - 1
                if not missing and point >= 0x10000:  # a surrogate pair
                    state = _step(_step(state, 0xD7C0 + (point >> 10)), 0xDC00 + (point & 0x3FF))
                elif not missing:
                    state = _step(state, point)
        into[row] = _finish(state, salt, version) if offsets[row] < offsets[row + 1] else NO_POSITION


class Positions:
    """Where some ids, 64-bit integers or text, fall under each hash. A layer's is computed once for its experiments."""

    def __init__(self, ids: pa.Array) -> None:
        self._ids = ids
        self._known: dict[Hash, NDArray[np.int16]] = {}

    def of(self, hash_: Hash, *, is_shared: bool) -> NDArray[np.int16]:
        if hash_ in self._known:
            return self._known[hash_]
        ids = self._ids
        positions = np.empty(len(self._ids), np.int16)
        salt = np.frombuffer(hash_.salt.encode("utf-16-le"), np.uint16)
        if not pa.types.is_string(ids.type):
            _of_integers(arrow.raw_values(ids, np.int64), salt, hash_.version, positions)
        elif len(ids):
            _of_texts(*arrow.text_buffers(ids), salt, hash_.version, positions)
        if ids.null_count:
            positions[arrow.as_mask(ids.is_null())] = NO_POSITION
        if is_shared:
            self._known[hash_] = positions
        return positions
