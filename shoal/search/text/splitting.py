"""Finds the words of a column of text in one pass over its bytes, by a table of what each character is to a parser."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.native.kernel import kernel
from shoal.native.working_arrays import Ints, read_only, scratch
from shoal.search.text.analyzer import CHINESE, ENGLISH, UNICODE
from shoal.types import arrow

Bytes = NDArray[np.uint8]

# A word is a run of letters, digits and connectors; or a run of the class RUN; or one character that stands ALONE.
_OTHER, _LETTER, _DIGIT, _CONNECTOR, _RUN, _ALONE, _MARK = range(7)
# Between two letters or two digits, these keep a word together, as in it's, qq.com and 1,000.5.
_IN_LETTERS, _IN_DIGITS, _IN_EITHER = range(7, 10)
_CODE_COUNT = 0x40000  # Later characters are no letters.
_SURROGATES = range(0xD800, 0xE000)
HAN = r"\p{Han}"
# Later entries take precedence. Those of unicode follow Unicode's rules for word boundaries (UAX 29).
_WORDS = {r"\pL": _LETTER, r"\pN": _DIGIT, r"\pM": _MARK}
_KANA = {r"\p{Hiragana}": _ALONE, r"[\p{Katakana}\x{30FC}]": _RUN}
_JOINERS = {r"\p{Pc}": _CONNECTOR, "[:·]": _IN_LETTERS, "[,;]": _IN_DIGITS, "[.']": _IN_EITHER}
_CLASSES = {
    ENGLISH: {"[A-Za-z0-9]": _LETTER},
    UNICODE: _WORDS | _KANA | {HAN: _ALONE} | _JOINERS,
    CHINESE: _WORDS | {HAN: _RUN},
}
_BASIC_CLASSES = _WORDS | _KANA | {HAN: _ALONE}


class Words(NamedTuple):
    texts: pa.Array
    counts: Ints  # of each value


@cache
def _class_table(parser: str) -> Bytes:
    codes = np.arange(128 if parser == ENGLISH else _CODE_COUNT, dtype="<u4")
    codes[_SURROGATES.start : _SURROGATES.stop] = 0
    characters = pa.array(list(codes.tobytes().decode("utf-32-le")))
    table = np.zeros(_CODE_COUNT + 1, np.uint8)
    for pattern, kind in _CLASSES.get(parser, _BASIC_CLASSES).items():
        table[np.flatnonzero(arrow.as_mask(pc.match_substring_regex(characters, pattern)))] = kind
    return table


@kernel(inline="always")
def _character(content: Bytes, at: int, stop: int, classes: Bytes) -> tuple[int, int]:
    """Returns the class of the character that begins here, and where it ends."""
    first: Any = np.int64(content[np.uint64(at)])
    if first < 0x80:
        return classes[np.uint64(first)], at + 1
    end = min(at + (2 if first < 0xE0 else 3 if first < 0xF0 else 4), stop)
    code = first & (0x7F >> (end - at))
    for later in range(at + 1, end):
        code = code << 6 | content[later] & 0x3F
    return classes[min(code, _CODE_COUNT)], end


@kernel(inline="always")
def _word_end(content: Bytes, at: int, stop: int, classes: Bytes, last: int) -> int:
    """`at` follows a word's first character, which is of the class `last`."""
    while at < stop:
        kind, end = _character(content, at, stop, classes)
        if _LETTER <= last <= _CONNECTOR and _LETTER <= kind <= _CONNECTOR:
            last = kind
        elif kind >= _IN_LETTERS and end < stop:
            joins = (last == _LETTER and kind != _IN_DIGITS) or (last == _DIGIT and kind != _IN_LETTERS)
            if not joins or _character(content, end, stop, classes)[0] != last:
                break
        elif kind != _MARK and not (kind == last == _RUN):
            break
        at = end
    return at


@kernel()
def _split(offsets: Ints, content: Bytes, classes: Bytes, ends: Ints, copied: Bytes, counts: Ints) -> int:
    """Copies the words side by side, and returns how many there are."""
    word_count = size = 0
    for row in range(len(counts)):
        at: Any = np.int64(offsets[row])
        stop, first_word = offsets[row + 1], word_count
        while at < stop:
            kind, end = _character(content, at, stop, classes)
            if _LETTER <= kind <= _ALONE:
                end = _word_end(content, end, stop, classes, kind)
                for each in range(at, end):
                    copied[np.uint64(size)] = content[np.uint64(each)]
                    size += 1
                word_count += 1
                ends[np.uint64(word_count)] = size
            at = end
        counts[row] = word_count - first_word
    return word_count


def split_words(texts: pa.Array, parser: str) -> Words:
    """`texts` has no NULLs."""
    offsets, content = arrow.text_buffers(texts)
    size_bytes = int(offsets[-1] - offsets[0])
    # A word and what ends it take at least two bytes, unless it is a value's last.
    ends = scratch(size_bytes // 2 + len(texts) + 1, np.int32)
    ends[0] = 0
    copied, counts = scratch(size_bytes, np.uint8), np.zeros(len(texts), np.int32)
    count = _split(read_only(offsets), read_only(content), _class_table(parser), ends, copied, counts)
    return Words(pa.Array.from_buffers(pa.string(), count, [None, pa.py_buffer(ends), pa.py_buffer(copied)]), counts)
