"""The loops over users' ids. Texts are given as Arrow holds them: offsets, and the bytes that those point into."""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from shoal.native.intrinsics import array_at, pointer
from shoal.native.kernel import kernel
from shoal.native.working_arrays import Ints, Longs

Bytes = NDArray[np.uint8]
ABSENT = -2  # -1 is for a NULL.
_ODD, _OTHER_ODD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)
_SPACE, _ZERO, _DASH, _BAR = b" 0-|"
_LOWER = np.frombuffer(bytes(range(256)).lower(), np.uint8)


@njit(inline="always")
def _word(content: Bytes, at: Any) -> Any:
    return array_at(pointer(np.int64(content.ctypes.data) + at), 1, np.uint64)[0]


@njit(inline="always")
def _mixed(state: Any, word: Any) -> Any:
    state = (state ^ word) * _ODD
    state = (state ^ state >> np.uint64(29)) * _OTHER_ODD
    return state ^ state >> np.uint64(32)


@kernel()
def hash_texts(offsets: Ints, content: Bytes, hashes: Longs) -> None:
    for row in range(len(hashes)):
        first, end = np.int64(offsets[row]), np.int64(offsets[row + 1])
        state, last = np.uint64(end - first) * _ODD, np.uint64(0)
        if end - first >= 8:
            last = _word(content, end - 8)
            while first + 8 < end:
                state = _mixed(state, _word(content, first))
                first += 8
        else:
            for at in range(first, end):
                last = last << np.uint64(8) | np.uint64(content[at])
        hashes[row] = _mixed(state, last)


@kernel()
def unmatch_different(offsets: Ints, content: Bytes, known_offsets: Longs, known: Bytes, found: Ints) -> int:
    """Marks as absent each text that is not the known one that was found for it. Returns how many those are."""
    count = 0
    for row in range(len(found)):
        if found[row] < 0:
            continue
        ours, theirs = np.int64(offsets[row]), known_offsets[np.uint32(found[row])]
        length = offsets[row + 1] - ours
        difference = np.uint64(length != known_offsets[np.uint32(found[row] + 1)] - theirs)
        if difference == 0 and length >= 8:
            difference = _word(content, ours + length - 8) ^ _word(known, theirs + length - 8)
            for at in range(0, length - 8, 8):
                difference |= _word(content, ours + at) ^ _word(known, theirs + at)
        elif difference == 0:
            for at in range(length):
                difference |= np.uint64(content[ours + at] != known[theirs + at])
        if difference != 0:
            found[row] = ABSENT
            count += 1
    return count


@kernel()
def look_up(keys: Longs, table: Ints, odd: Any, shift: Any, known: Longs, count: int, adds: bool, found: Ints) -> int:
    """Finds each key's number in an open-addressing table, whose empty places are ABSENT. Returns the keys it has."""
    mask = np.uint64(len(table) - 1)
    for row in range(len(keys)):  # No step of this loop waits for another, so many fetches from memory overlap.
        found[row] = table[np.uint64(keys[row]) * odd >> shift]
    for row in range(len(keys)):
        number, key = found[row], keys[row]
        if known[np.uint32(max(number, 0))] == key and number >= 0:
            continue
        place = np.uint64(key) * odd >> shift
        while table[place] != ABSENT and known[np.uint32(table[place])] != key:
            place = place + np.uint64(1) & mask
        if adds and table[place] == ABSENT:
            table[place], known[count] = count, key
            count += 1
        found[row] = table[place]
    return count


@kernel()
def hash_likenesses(offsets: Ints, content: Bytes, hashes: Longs) -> None:
    """Ids that differ only in letter case, spaces around them, leading zeros or dashes get the same hash.

    A bar comes before each further part of a unit, which may have a leading zero of its own.
    """
    for row in range(len(hashes)):
        first, end = np.uint64(offsets[row]), np.uint64(offsets[row + 1])
        while first < end and content[end - np.uint64(1)] == _SPACE:
            end -= np.uint64(1)
        while first < end and (content[first] == _SPACE or content[first] == _ZERO):
            first += np.uint64(1)
        state, previous = np.uint64(0), 0
        for at in range(first, end):
            byte = content[at]
            is_skipped = (byte == _DASH) | ((byte == _ZERO) & (previous == _BAR))
            state = state if is_skipped else (state + np.uint64(_LOWER[byte])) * _ODD
            previous = byte
        hashes[row] = state
