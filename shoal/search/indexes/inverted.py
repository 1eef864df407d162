"""The inverted index of one segment: a sorted dictionary in pages, and all its terms' occurrences in one list."""

import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.catalog.memory_cache import cached
from shoal.editlog import record
from shoal.native.kernel import kernel
from shoal.native.working_arrays import Ints, Longs, narrowest_integers, read_only, scratch
from shoal.search.indexes import packing
from shoal.search.indexes.definitions import TermIndex
from shoal.search.indexes.parts import IndexBytes, Part, read_arrays, write_arrays, write_part
from shoal.search.masks import NOWHERE, POSITION_BITS
from shoal.search.terms import OneOf, Range, TermTest
from shoal.search.text.tokens import Tokens, grams, tokenize
from shoal.types import arrow

_PAGE_LENGTH = 512  # terms
_OCCURRENCE_BYTES = 20  # while an index is built
_PAGE_BYTES, _TERM_BYTES = 300, 70  # in memory: of a page's entry in its head, and of a term


def tokens_of(values: pa.Array, index: TermIndex) -> Tokens:
    return grams(values, index.gram_size) if index.gram_size else tokenize(values, index.analyzer)


@kernel()
def _sort_by_term(codes: Ints, ranks: Ints, occurrences: Longs, first_row: int, ends: Longs, ordered: Longs) -> None:
    for at, code in enumerate(codes):
        rank = np.uint32(ranks[np.uint32(code)])
        ordered[np.uint64(ends[rank])] = occurrences[at] + (first_row << POSITION_BITS)
        ends[rank] += 1


@kernel()
def _drop_repeats(codes: Ints, occurrences: Longs, counts: Longs) -> int:
    """A row may have a value or an n-gram several times. Moves the others to the front, and counts them by term."""
    latest, kept_count = np.full(len(counts), -1, np.int64), 0
    for at, code in enumerate(codes):
        if latest[np.uint32(code)] != occurrences[at]:
            latest[np.uint32(code)] = occurrences[kept_count] = occurrences[at]
            codes[kept_count] = code
            counts[np.uint32(code)] += 1
            kept_count += 1
    return kept_count


@kernel()
def _count_rows(occurrences: Longs, counts: Longs, row_counts: Longs) -> None:
    start = 0
    for term, count in enumerate(counts):
        last_row = -1
        for each in occurrences[start : start + count]:
            row_counts[term] += each >> POSITION_BITS != last_row
            last_row = each >> POSITION_BITS
        start += count


def _row_counts(occurrences: Longs, counts: Longs) -> Longs:
    """In how many rows each term occurs."""
    _count_rows(occurrences, counts, row_counts := np.zeros(len(counts), np.int64))
    return row_counts


class _Added(NamedTuple):
    terms: pa.Array  # distinct
    counts: Longs  # of each
    codes: Ints
    occurrences: Longs
    first_row: int


class InvertedBuilder:
    def __init__(self, index: TermIndex) -> None:
        self._index = index
        self._added: list[_Added] = []
        self._lengths: list[NDArray[Any]] = []
        self._validity: list[pa.BooleanArray] = []
        self._row_count = self.size_bytes = 0

    def add(self, values: pa.Array) -> None:
        tokens = tokens_of(values, self._index)
        if not self._index.has_values and not self._index.gram_size:
            self._lengths.append(tokens.lengths)
        encoded = tokens.terms.dictionary_encode()
        codes, counts = arrow.raw_values(encoded.indices, np.int32).copy(), np.zeros(len(encoded.dictionary), np.int64)
        count = _drop_repeats(codes, tokens.occurrences, counts)
        self._added.append(
            _Added(encoded.dictionary, counts, codes[:count], tokens.occurrences[:count], self._row_count)
        )
        self._validity.append(values.is_valid())
        self._row_count += len(values)
        self.size_bytes += _OCCURRENCE_BYTES * len(codes) + 3 * encoded.dictionary.nbytes

    def _sorted(self) -> tuple[pa.Array, Longs, Longs]:
        """Returns the terms, how often each occurs, and their occurrences."""
        united = pa.concat_arrays([each.terms for each in self._added]).dictionary_encode()
        order = arrow.raw_values(pc.array_sort_indices(united.dictionary), np.int64)
        ranks = np.empty(len(order), np.int32)
        ranks[order] = np.arange(len(order))
        ranks = ranks[arrow.raw_values(united.indices, np.int32)]
        counts = np.bincount(ranks, np.concatenate([each.counts for each in self._added]), len(order)).astype(np.int64)
        ends, ordered = counts.cumsum() - counts, scratch(int(counts.sum()), np.int64)
        for each in self._added:
            own, ranks = ranks[: len(each.terms)], ranks[len(each.terms) :]
            _sort_by_term(each.codes, own, each.occurrences, each.first_row, ends, ordered)
        self._added = []
        return united.dictionary.take(order), counts, ordered

    def write(self, sink: pa.NativeFile) -> Part:
        """Returns where its head is."""
        terms, counts, occurrences = self._sorted()
        blocks = _write_blocks(sink, occurrences, _row_mask(self._row_count))
        firsts = range(0, len(terms), _PAGE_LENGTH)
        columns = [terms, counts, _row_counts(occurrences, counts)] if self._lengths else [terms, counts]
        pages = [write_arrays(sink, *(each[at : at + _PAGE_LENGTH] for each in columns)) for at in firsts]
        lengths = None
        if self._lengths:
            joined = np.concatenate(self._lengths)
            lengths = write_arrays(sink, joined.astype(narrowest_integers(0, joined.max(initial=0))))
        validity = pa.concat_arrays(self._validity)
        head = Head(
            self._row_count,
            terms[::_PAGE_LENGTH].to_pylist(),
            [*(counts.cumsum() - counts)[::_PAGE_LENGTH].tolist(), len(occurrences)],
            pages,
            blocks.astype("<i8").tobytes(),
            lengths,
            write_arrays(sink, validity) if validity.false_count else None,
        )
        return write_part(sink, record.encode(head))


def _row_mask(row_count: int) -> int:
    return (1 << row_count.bit_length()) - 1


def _write_blocks(sink: pa.NativeFile, occurrences: Longs, row_mask: int) -> Longs:
    blocks = np.zeros((-(-len(occurrences) // packing.BLOCK_LENGTH), len(packing.FIELDS)), np.int64)
    packing.measure(occurrences, row_mask, blocks)
    words = np.zeros(blocks[:, packing.SIZE_BYTES].sum() // 8, "<u8")
    packing.pack(occurrences, row_mask, blocks, words)
    content = words.view(np.uint8).data
    blocks[:, packing.CHECKSUM] = [zlib.crc32(content[at : at + size]) for at, size in blocks[:, :2].tolist()]
    blocks[:, packing.OFFSET] += sink.tell()
    sink.write(content)
    return blocks


class Head(NamedTuple):
    row_count: int
    first_terms: list[Any]  # of each page
    first_occurrences: list[int]  # of each page, and then the number of all
    pages: list[Part]
    blocks: bytes
    lengths: Part | None  # for words
    validity: Part | None  # if a row is NULL


class _Page:
    def __init__(self, first: int, terms: pa.Array, counts: pa.Array, row_counts: pa.Array | None = None) -> None:
        self.array, self.terms, self.row_counts = terms, terms.to_pylist(), row_counts
        self.bounds: Longs = np.append(0, arrow.integer_values(counts)).cumsum() + first  # one more than the terms


@cached(512 << 20, lambda page, *_: 2 * page.array.nbytes + _TERM_BYTES * len(page.terms))
def _read_page(source: IndexBytes, part: Part, name: str, first: int) -> _Page:
    return _Page(first, *read_arrays(source, part, name))


class _StoredIndex:
    def __init__(self, source: IndexBytes, part: Part, name: str) -> None:
        self._source, self._name = source, name
        self.head = Head(*record.decode(source.read([part], name)))
        self.blocks = np.frombuffer(self.head.blocks, "<i8").reshape(-1, len(packing.FIELDS))

    def _page(self, number: int) -> _Page:
        return _read_page(self._source, self.head.pages[number], self._name, self.head.first_occurrences[number])

    def start_of(self, term: Any, *, is_after: bool = False) -> int:
        if term is None:
            return self.head.first_occurrences[-1]
        if (number := bisect_right(self.head.first_terms, term) - 1) < 0:
            return 0
        page = self._page(number)
        return int(page.bounds[(bisect_right if is_after else bisect_left)(page.terms, term)])

    def row_count_of(self, word: str) -> int:
        if (number := bisect_right(self.head.first_terms, word) - 1) < 0:
            return 0
        page = self._page(number)
        at = bisect_right(page.terms, word) - 1
        return int(page.row_counts[at].as_py()) if page.row_counts and page.terms[at] == word else 0

    def ranges_where(self, marks: Callable[[pa.Array], pa.BooleanArray]) -> list[Range]:
        if not (pages := list(map(self._page, range(len(self.head.pages))))):
            return []
        is_marked = arrow.as_mask(marks(pa.concat_arrays([each.array for each in pages])))
        bounds = np.concatenate([[0], *(each.bounds[1:] for each in pages)])
        edges = bounds[np.flatnonzero(np.diff(is_marked, prepend=False, append=False))].tolist()
        return list(zip(edges[::2], edges[1::2], strict=True))


_read_index = cached(128 << 20, lambda index, source, part, name: part[1] + _PAGE_BYTES * len(index.head.pages))(
    _StoredIndex
)


@cached(512 << 20, lambda values, *_: values.nbytes)
def _read_of_rows(source: IndexBytes, part: Part, name: str) -> pa.Array:
    return read_arrays(source, part, name)[0]


class StoredPostings:
    """What a stored index has for some neighbouring rows of its segment."""

    def __init__(self, source: IndexBytes, part: Part, name: str, first_row: int, row_count: int) -> None:
        self._source, self._name, self._index = source, name, _read_index(source, part, name)
        self._head, self._first_row, self.row_count = self._index.head, first_row, row_count
        self._found: dict[TermTest, tuple[Longs, bool]] = {}  # and whether they are sorted

    def _of_rows(self, part: Part) -> pa.Array:
        return _read_of_rows(self._source, part, self._name).slice(self._first_row, self.row_count)

    @cached_property
    def validity(self) -> pa.BooleanArray | None:
        return None if self._head.validity is None else self._of_rows(self._head.validity)

    @property
    def lengths(self) -> NDArray[Any]:
        assert self._head.lengths is not None
        return read_only(self._of_rows(self._head.lengths).to_numpy())

    def share(self, test: TermTest) -> float:
        """About how many of the segment's rows have such a term. It reads no occurrences."""
        return sum(max(stop - start, 0) for start, stop in test.ranges(self._index)) / self._head.row_count

    def row_count_with(self, test: TermTest) -> int | None:
        """How many rows have a word, if the dictionary tells. It does so only for a whole segment."""
        if isinstance(test, OneOf) and len(test.values) == 1 and self.row_count == self._head.row_count:
            return self._index.row_count_of(test.values[0])
        return None

    def _read(self, test: TermTest) -> Longs:
        if not (ranges := [each for each in test.ranges(self._index) if each[0] < each[1]]):
            return NOWHERE
        blocks, spans = self._index.blocks, np.array(ranges)
        first_row, stop_row, wanted = self._first_row, self._first_row + self.row_count, np.empty(len(blocks), np.int64)
        if not len(wanted := wanted[: packing.find_blocks(spans, blocks, first_row, stop_row, wanted)]):
            return NOWHERE
        words = np.frombuffer(self._source.read(blocks[wanted, :3].tolist(), self._name), "<u8")
        most_count = min(ranges[-1][1] - ranges[0][0], len(wanted) * packing.BLOCK_LENGTH)
        found, row_mask = scratch(most_count + 1, np.int64), _row_mask(self._head.row_count)
        return found[: packing.unpack(words, wanted, blocks, row_mask, spans, first_row, stop_row, found)]

    def find(self, test: TermTest, *, is_sorted: bool = True) -> Longs:
        found, was_sorted = self._found.get(test) or (
            self._read(test),
            isinstance(test, OneOf) and len(test.values) == 1,
        )
        if is_sorted and not was_sorted and len(found):
            found.sort()
        self._found[test] = found, is_sorted or was_sorted
        return found
