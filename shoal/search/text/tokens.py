"""Turns a column's values into terms. A load builds an index from them, and a scan searches them as they are."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.native.kernel import kernel
from shoal.native.working_arrays import Ints, Longs, read_only, scratch
from shoal.search.masks import POSITION_BITS, rows_of, validity_of
from shoal.search.terms import TermTest, escaped
from shoal.search.text.analyzer import CHINESE, NONE, Analyzer
from shoal.search.text.splitting import split_words
from shoal.types import arrow

# Lucene's list for English, which Doris has too.
_CURLY = "\N{RIGHT SINGLE QUOTATION MARK}"
_STOP_WORDS = """
    a an and are as at be but by for if in into is it no not of on or such that the their then there these they this to
    was will with
""".split()
ITEM_GAP = 100  # positions between the items of an array, so that no phrase runs from one into the next
_GRAM_FACTOR = 0x100000001B3


class Tokens(NamedTuple):
    terms: pa.Array
    occurrences: Longs  # one for each term, ascending
    row_count: int
    validity: pa.BooleanArray | None

    @property
    def lengths(self) -> NDArray[Any]:
        return np.bincount(self.occurrences >> POSITION_BITS, minlength=self.row_count)

    def find(self, test: TermTest, *, is_sorted: bool = True) -> Longs:
        return self.occurrences[rows_of(test.marks(self.terms))]


def whole_terms(values: pa.Array) -> pa.Array:
    """Text stays as it is. Times and decimals become the integers that they are stored as."""
    kind = values.type
    if pa.types.is_string(kind):
        return values
    if pa.types.is_decimal(kind):
        values = values.cast(pa.decimal64(kind.precision, kind.scale)).view(pa.int64())
    elif pa.types.is_temporal(kind):
        values = values.view(pa.int32() if kind.byte_width == 4 else pa.int64())
    return values.cast(pa.int64())


@kernel()
def _number_words(counts: Ints, occurrences: Longs) -> None:
    at = 0
    for row, count in enumerate(counts):
        for position in range(count):
            occurrences[np.uint64(at)] = row << POSITION_BITS | position
            at += 1


def _in_rows(rows: Longs, widths: Longs, places: Longs, sources: Longs) -> Longs:
    """Places words that lie in parts of rows. Each part is in one of `rows`, and takes `widths` positions there."""
    starts = widths.cumsum() - widths
    firsts: Longs = (rows << POSITION_BITS) + starts - starts[rows.searchsorted(rows)]
    return firsts[sources] + places


def _words(texts: pa.Array, analyzer: Analyzer) -> tuple[pa.Array, Longs]:
    """A stop word keeps its position, so that the words around it are not taken for neighbours."""
    texts = texts.fill_null("") if texts.null_count else texts
    is_ascii = not pc.string_is_ascii(texts).false_count
    if not is_ascii:  # An accent may be part of its letter or follow it, and an apostrophe may be curly.
        texts = pc.replace_substring(pc.utf8_normalize(texts, "NFC"), _CURLY, "'")
    if analyzer.replaced:
        replacement = analyzer.replacement.replace("\\", "\\\\")
        replaced = escaped(analyzer.replaced.replace(_CURLY, "'"))
        texts = pc.replace_substring_regex(texts, f"[{replaced}]", replacement)
    words, counts = split_words(texts, analyzer.parser)
    occurrences = scratch(len(words), np.int64)
    _number_words(counts, occurrences)
    if analyzer.parser == CHINESE:
        from shoal.search.text.chinese import cut_runs

        words, runs, places, widths = cut_runs(words, is_fine_grained=analyzer.is_fine_grained)
        occurrences = _in_rows(occurrences >> POSITION_BITS, widths, places, runs)
    if analyzer.lowers_case and is_ascii:
        words = pc.ascii_lower(words)
    elif analyzer.lowers_case:
        words = pc.replace_substring(
            pc.utf8_lower(words), "\N{GREEK SMALL LETTER FINAL SIGMA}", "\N{GREEK SMALL LETTER SIGMA}"
        )
    if analyzer.drops_stop_words:
        is_kept = pc.invert(pc.is_in(words, pa.array(_STOP_WORDS)))
        words, occurrences = words.filter(is_kept), occurrences[arrow.as_mask(is_kept)]
    return words, occurrences


def _whole(values: pa.Array, rows: Longs) -> tuple[pa.Array, Longs]:
    if values.null_count:
        values, rows = values.drop_null(), rows[arrow.validity(values)]
    return whole_terms(values), rows << POSITION_BITS


def _of_items(lists: pa.Array, analyzer: Analyzer) -> tuple[pa.Array, Longs]:
    items = lists.flatten()
    rows = np.repeat(np.arange(len(lists)), arrow.integer_values(pc.list_value_length(lists).fill_null(0)))
    if analyzer.parser == NONE:
        return _whole(items, rows)
    words, within = _words(items, analyzer)
    sources, places = within >> POSITION_BITS, within & (1 << POSITION_BITS) - 1
    widths = np.zeros(len(items), np.int64)
    widths[sources] = places + 1 + ITEM_GAP  # The last word of each item is assigned last.
    return words, _in_rows(rows, widths, places, sources)


def tokenize(values: pa.Array, analyzer: Analyzer) -> Tokens:
    if arrow.is_list(values.type):
        terms, occurrences = _of_items(values, analyzer)
    elif analyzer.parser == NONE:
        terms, occurrences = _whole(values, np.arange(len(values)))
    else:
        terms, occurrences = _words(values, analyzer)
    return Tokens(terms, occurrences, len(values), validity_of(values))


@kernel()
def _hash_grams(offsets: Ints, content: NDArray[np.uint8], size: int, hashes: Longs, occurrences: Longs) -> int:
    count = 0
    for row in range(len(offsets) - 1):
        for start in range(offsets[row], offsets[row + 1] - size + 1):
            mixed = 0
            for byte in content[start : start + size]:
                mixed = mixed * _GRAM_FACTOR + byte
            hashes[count], occurrences[count] = mixed, row << POSITION_BITS
            count += 1
    return count


def grams(texts: pa.Array, size: int) -> Tokens:
    """The hashes of all runs of so many bytes."""
    offsets, content = arrow.text_buffers(texts)
    hashes, occurrences = (scratch(int(offsets[-1] - offsets[0]), np.int64) for _ in range(2))
    count = _hash_grams(read_only(offsets), read_only(content), size, hashes, occurrences)
    return Tokens(pa.array(hashes[:count]), occurrences[:count], len(texts), validity_of(texts))
