"""Picks the fields of flat JSON objects in one pass, which is several times faster than asking DuckDB for them.

It gives the very text that DuckDB would. For a block with a nested value, a mistake or a rare spelling it gives none.
"""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.ingest.sources.split_kernels import MAX_EXACT_DIGITS, Bytes, Places
from shoal.native.kernel import kernel
from shoal.native.working_arrays import Mask, scratch
from shoal.types import arrow

_MAX_KEY_COUNT = 200
_ABSENT, _NULL = -1, -2  # in place of a value's start
_DONE, _NOT_FLAT, _NEW_KEY = 0, 1, 2
_QUOTE, _BACKSLASH = b'"\\'
_ESCAPED = np.zeros(256, np.uint8)
_ESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_DIGITS = np.array([int(chr(byte), 16) if chr(byte) in "0123456789abcdefABCDEF" else 1 << 16 for byte in range(256)])
_TRUE, _FALSE, _NULL_WORD, _TINY = (np.frombuffer(each, np.uint8) for each in (b"true", b"false", b"null", b"0.0000"))


@kernel(inline="always")
def _past_blanks(text: Bytes, at: int, stop: int) -> int:
    while at < stop and text[at] <= 32 and (text[at] == 32 or text[at] == 10 or text[at] == 13 or text[at] == 9):
        at += 1
    return at


@kernel(inline="always")
def _has(text: Bytes, at: int, stop: int, wanted: Bytes, start: int, size: int) -> bool:
    if at + size > stop:
        return False
    step = 0
    while step < size and text[np.uint32(at + step)] == wanted[np.uint32(start + step)]:
        step += 1
    return step == size


@kernel(inline="always")
def _past_digits(text: Bytes, at: int, stop: int) -> int:
    while at < stop and ord("0") <= text[np.uint32(at)] <= ord("9"):
        at += 1
    return at


@kernel(inline="always")
def _past_plain_text(text: Bytes, at: int, stop: int) -> int:
    while at < stop:
        byte = text[np.uint32(at)]
        if byte == _QUOTE or byte < 32 or byte == _BACKSLASH:  # noqa: SIM109
            break
        at += 1
    return at


@kernel()
def _code_unit(text: Bytes, at: int, stop: int) -> int:
    """Reads an escape of four digits. Anything else gives a number that is too large to be one."""
    if at + 6 > stop or text[at] != _BACKSLASH or text[at + 1] != ord("u"):
        return 1 << 16
    high, low = _DIGITS[text[at + 2]] << 4 | _DIGITS[text[at + 3]], _DIGITS[text[at + 4]] << 4 | _DIGITS[text[at + 5]]
    return int(high << 8 | low)


@kernel()
def _unescape(text: Bytes, at: int, stop: int) -> tuple[int, int]:
    """Decodes the rest of a string where it lies. Returns where its bytes end, and where its quote is, or -1."""
    to = at
    while at < stop and text[at] != _QUOTE:
        if text[at] < 32 or at + 1 == stop:
            return to, -1
        if text[at] != _BACKSLASH:
            text[to], to, at = text[at], to + 1, at + 1
        elif _ESCAPED[text[at + 1]]:
            text[to], to, at = _ESCAPED[text[at + 1]], to + 1, at + 2
        else:
            code, at = _code_unit(text, at, stop), at + 6
            if code == 0 or code >> 16 or code >> 10 == 0x37:
                return to, -1
            if code >> 10 == 0x36:  # the first half of a surrogate pair
                second, at = _code_unit(text, at, stop), at + 6
                if second >> 10 != 0x37:
                    return to, -1
                code = 0x10000 + ((code & 1023) << 10 | second & 1023)
            more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
            text[to] = code >> 6 * more | (0xFF80 >> more & 0xFF if more else 0)
            for step in range(1, more + 1):
                text[to + step] = 0x80 | code >> 6 * (more - step) & 63
            to += more + 1
    return to, at if at < stop else -1


@kernel(inline="always")
def _number(text: Bytes, start: int, stop: int, keeps_digits: bool) -> tuple[int, int]:
    """Returns where its text ends, and where the number does, or -1."""
    first = start + (text[start] == ord("-"))
    at = _past_digits(text, first, stop)
    if at == first or (text[first] == ord("0") and at > first + 1):
        return at, -1
    point = at
    if at < stop and text[at] == ord("."):
        at = _past_digits(text, at + 1, stop)
        if at == point + 1:
            return at, -1
    if keeps_digits or at - start > MAX_EXACT_DIGITS:
        return at, at
    end = at
    while end > point + 2 and text[end - 1] == ord("0"):
        end -= 1
    is_minus_zero = first > start and text[first] == ord("0") and at == point
    return end, -1 if is_minus_zero or _has(text, first, end, _TINY, 0, len(_TINY)) else at


@kernel()
def _find_values(
    text: Bytes,
    bounds: Places,
    first: int,
    keys: Bytes,
    key_ends: Places,
    fields: Places,
    keeps_digits: bool,
    spans: Places,
) -> tuple[int, int, int]:
    """Notes in `spans`, by field and row, where each value starts and ends. It stops at a new key, and says where."""
    key, key_count = 0, len(fields)
    for row in range(first, len(bounds) - 1):
        stop = bounds[row + 1]
        at = _past_blanks(text, bounds[row], stop)
        mark = ord("{")
        while at < stop and text[at] == mark:
            at = _past_blanks(text, at + 1, stop)
            if at == stop or text[at] != _QUOTE:
                return _NOT_FLAT, 0, 0
            tried_count = 0  # Rows mostly have their keys in one order, so the first guess is mostly right.
            while tried_count < key_count and not _has(
                text, at, stop, keys, key_ends[key], key_ends[key + 1] - key_ends[key]
            ):
                key, tried_count = key + 1 if key + 1 < key_count else 0, tried_count + 1
            if tried_count == key_count:
                return _NEW_KEY, row, at
            at = _past_blanks(text, at + key_ends[key + 1] - key_ends[key], stop)
            if at == stop or text[at] != ord(":"):
                return _NOT_FLAT, 0, 0
            start = end = at = _past_blanks(text, at + 1, stop)
            if at < stop and text[at] == _QUOTE:
                start, at = at + 1, _past_plain_text(text, at + 1, stop)
                end, at = (at, at) if at < stop and text[at] == _QUOTE else _unescape(text, at, stop)
                at += at >= 0
            elif at < stop and text[at] <= ord("9"):
                end, at = _number(text, at, stop, keeps_digits)
            elif _has(text, at, stop, _TRUE, 0, 4) or _has(text, at, stop, _FALSE, 0, 5):
                end = at = at + (4 if text[at] == ord("t") else 5)
            elif _has(text, at, stop, _NULL_WORD, 0, 4):
                start, at = _NULL, at + 4
            else:
                at = -1
            field = fields[key]
            if at < 0 or (field >= 0 and spans[field, row, 0] != _ABSENT):
                return _NOT_FLAT, 0, 0
            if field >= 0:
                spans[field, row, 0], spans[field, row, 1] = start, end
            at, mark, key = _past_blanks(text, at, stop), ord(","), key + 1 if key + 1 < key_count else 0
        if mark == ord("{") or at == stop or text[at] != ord("}") or _past_blanks(text, at + 1, stop) < stop:
            return _NOT_FLAT, 0, 0
    return _DONE, 0, 0


@kernel()
def _gather(text: Bytes, spans: Places, content: Bytes, ends: Places) -> None:
    size = 0
    for row in range(len(spans)):
        start = spans[row, 0]
        for at in range(start, spans[row, 1] if start >= 0 else start):
            content[np.uint32(size)] = text[np.uint32(at)]
            size += 1
        ends[row + 1] = size


def _values(text: Bytes, spans: NDArray[np.int32]) -> pa.Array:
    is_valid = spans[:, 0] >= 0
    content = scratch(int((spans[:, 1] - spans[:, 0]).sum(where=is_valid)), np.uint8)
    ends = scratch(len(spans) + 1, np.int32, 0)
    _gather(text, spans, content, ends)
    validity = None if is_valid.all() else pa.array(is_valid).buffers()[1]
    return pa.Array.from_buffers(pa.string(), len(spans), [validity, pa.py_buffer(ends), pa.py_buffer(content)])


class FlatReader:
    """Remembers the keys that it has met. Threads may share it."""

    def __init__(self, field_count: int, field_of: Callable[[str], int], *, keeps_digits: bool) -> None:
        """`field_of` gives a key's place among the fields, or -1."""
        self._field_count, self._field_of, self._keeps_digits = field_count, field_of, keeps_digits
        self._known: dict[bytes, int] = {}  # by the key with its quotes

    def read(self, documents: pa.Array) -> list[tuple[pa.Array, Mask]] | None:
        """Returns each field's values, and which rows lack it. The documents are UTF-8."""
        offsets, content = arrow.text_buffers(documents)
        bounds, content = offsets - offsets[0], content[offsets[0] : offsets[-1]]
        text, spans = scratch(len(content), np.uint8), scratch((self._field_count, len(documents), 2), np.int32)
        text[:], spans[:], row = content, _ABSENT, 0
        while True:
            known = self._known
            keys, fields = np.frombuffer(b"".join(known), np.uint8), np.array(list(known.values()), np.int32)
            ends = np.array(list(accumulate(map(len, known), initial=0)), np.int32)
            outcome, row, at = _find_values(text, bounds, row, keys, ends, fields, self._keeps_digits, spans)
            if outcome == _DONE:
                return [(_values(text, own), own[:, 0] == _ABSENT) for own in spans]
            start, stop = bounds[row : row + 2]
            if outcome == _NOT_FLAT or not self._learn(content[at:stop].tobytes()):
                return None
            text[start:stop], spans[:, row] = content[start:stop], _ABSENT  # That row is read again.

    def _learn(self, rest: bytes) -> bool:
        key, quote, _ = rest[1:].partition(b'"')
        if not quote or b"\\" in key or min(key, default=32) < 32 or len(self._known) >= _MAX_KEY_COUNT:
            return False
        self._known = self._known | {b'"%s"' % key: self._field_of(key.decode())}
        return True
