"""The loops over users' ids. Texts are given as Arrow holds them: offsets, and the bytes that those point into."""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from shoal.native.intrinsics import array_at, pointer, prefetch
from shoal.native.kernel import kernel
from shoal.native.working_arrays import Ints, Longs, Mask, Places

Bytes = NDArray[np.uint8]
UNKNOWN = -2  # -1 is for a NULL.
_ODD, _OTHER_ODD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)
_AHEAD = 16  # What a row will need from memory is asked for this many rows before.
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
def unmatch_different(
    offsets: Ints, content: Bytes, known_offsets: Longs, known: Bytes, rows: Places, found: Ints
) -> int:
    """Marks as absent each of these rows' texts that is not the known one found for it. Returns how many those are."""
    count = 0
    for step in range(len(rows)):
        if step + 2 * _AHEAD < len(rows):
            prefetch(np.int64(known_offsets.ctypes.data) + 8 * found[rows[step + 2 * _AHEAD]])
            prefetch(np.int64(known.ctypes.data) + known_offsets[np.uint32(found[rows[step + _AHEAD]])] + 4)
        row = rows[step]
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
            found[row] = UNKNOWN
            count += 1
    return count


@kernel()
def look_up(
    keys: Longs, table: Ints, odd: Any, shift: Any, known: Longs, pending: Places, is_left: Mask, found: Ints
) -> None:
    """Finds each key's number in an open-addressing table, whose empty places are UNKNOWN. `pending` lists all rows.

    Each round tries one more place for the keys that are left. No step waits for another, so fetches overlap.
    """
    count, mask, distance = len(keys), np.uint64(len(table) - 1), np.uint64(0)
    while count:
        for at in range(count):
            found[pending[at]] = table[(np.uint64(keys[pending[at]]) * odd >> shift) + distance & mask]
        for at in range(count):
            number = found[pending[at]]
            is_left[at] = (known[np.uint32(number - UNKNOWN)] != keys[pending[at]]) & (number != UNKNOWN)
        left = 0
        for at in range(count):
            pending[np.uint32(left)] = pending[at]
            left += is_left[at]
        count, distance = left, distance + np.uint64(1)


@kernel()
def insert(keys: Longs, rows: Places, table: Ints, odd: Any, shift: Any, known: Longs, count: int, found: Ints) -> int:
    """Numbers the keys of these rows from `count` on, unless they have a number. Returns the new count."""
    mask = np.uint64(len(table) - 1)
    for at in range(len(rows)):
        if at + _AHEAD < len(rows):
            prefetch(np.int64(table.ctypes.data) + 4 * np.int64(np.uint64(keys[rows[at + _AHEAD]]) * odd >> shift))
        key = keys[rows[at]]
        place = np.uint64(key) * odd >> shift
        while table[place] != UNKNOWN and known[np.uint32(table[place] - UNKNOWN)] != key:
            place = place + np.uint64(1) & mask
        if table[place] == UNKNOWN:
            table[place], known[count - UNKNOWN] = count, key
            count += 1
        found[rows[at]] = table[place]
    return count


@kernel()
def hash_likenesses(offsets: Ints, content: Bytes, rows: Places, hashes: Longs) -> None:
    """Ids that differ only in letter case, spaces around them, leading zeros or dashes get the same hash.

    A bar comes before each further part of a unit, which may have a leading zero of its own.
    """
    for row in range(len(rows)):
        first, end = np.uint64(offsets[rows[row]]), np.uint64(offsets[rows[row] + 1])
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
