"""The inverted index of one segment: a sorted dictionary in pages, and all its terms' occurrences in one list."""

import zlib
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
from shoal.search.masks import POSITION_BITS, rows_of
from shoal.search.terms import TermTest
from shoal.search.text.tokens import Tokens, grams, tokenize
from shoal.types import arrow

_PAGE_LENGTH = 1024  # terms
_OCCURRENCE_BYTES = 20  # while an index is built
_PAGE_BYTES = 300  # of its entry in a head, in memory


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
        pages = [write_arrays(sink, terms[at : at + _PAGE_LENGTH], counts[at : at + _PAGE_LENGTH]) for at in firsts]
        lengths = None
        if self._lengths:
            joined = np.concatenate(self._lengths)
            lengths = write_arrays(sink, joined.astype(narrowest_integers(0, joined.max(initial=0))))
        validity = pa.concat_arrays(self._validity)
        head = Head(
            self._row_count,
            terms[::_PAGE_LENGTH].to_pylist(),
            (counts.cumsum() - counts)[::_PAGE_LENGTH].tolist(),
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
    first_occurrences: list[int]  # of each page
    pages: list[Part]
    blocks: bytes
    lengths: Part | None  # for words
    validity: Part | None  # if a row is NULL


@cached(128 << 20, lambda head, source, part, name: part[1] + _PAGE_BYTES * len(head.pages))
def _read_head(source: IndexBytes, part: Part, name: str) -> Head:
    return Head(*record.decode(source.read([part], name)))


@cached(512 << 20, lambda page, *_: page[0].nbytes + page[1].nbytes)
def _read_page(source: IndexBytes, part: Part, name: str, first: int) -> tuple[pa.Array, Longs]:
    """Returns its terms, where the occurrences of each begin, and where those of the last end."""
    terms, counts = read_arrays(source, part, name)
    return terms, np.append(0, arrow.integer_values(counts)).cumsum() + first


@cached(512 << 20, lambda values, *_: values.nbytes)
def _read_of_rows(source: IndexBytes, part: Part, name: str) -> pa.Array:
    return read_arrays(source, part, name)[0]


class StoredPostings:
    """What a stored index has for some neighbouring rows of its segment."""

    def __init__(self, source: IndexBytes, part: Part, name: str, first_row: int, row_count: int) -> None:
        self._source, self._name, self._head = source, name, _read_head(source, part, name)
        self._first_row, self.row_count = first_row, row_count
        self._blocks = np.frombuffer(self._head.blocks, "<i8").reshape(-1, len(packing.FIELDS))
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

    def _ranges(self, test: TermTest) -> tuple[Longs, Longs]:
        """Where the occurrences of each term that passes begin and end."""
        head = self._head
        places = test.pages(head.first_terms)
        pages = [_read_page(self._source, head.pages[at], self._name, head.first_occurrences[at]) for at in places]
        if len(pages) == 1:
            [(terms, bounds)] = pages
            found = rows_of(test.marks(terms))
            return bounds[found], bounds[found + 1]
        if not pages:
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        found = rows_of(test.marks(pa.concat_arrays([terms for terms, _ in pages])))
        starts = np.concatenate([bounds[:-1] for _, bounds in pages])
        return starts[found], np.concatenate([bounds[1:] for _, bounds in pages])[found]

    def share(self, test: TermTest) -> float:
        """About how many of the segment's rows have such a term. It reads no occurrences."""
        starts, stops = self._ranges(test)
        return int((stops - starts).sum()) / self._head.row_count

    def _read(self, test: TermTest) -> tuple[Longs, bool]:
        starts, stops = self._ranges(test)
        first, stop = self._first_row, self._first_row + self.row_count
        wanted = packing.wanted_blocks(starts, stops, self._blocks, first, stop)
        if not len(wanted):
            return wanted, True
        words = np.frombuffer(self._source.read(self._blocks[wanted, :3].tolist(), self._name), "<u8")
        most_count = min(int(stops[-1] - starts[0]), len(wanted) * packing.BLOCK_LENGTH)
        found, row_mask = scratch(most_count + 1, np.int64), _row_mask(self._head.row_count)
        count = packing.unpack(words, wanted, self._blocks, row_mask, starts, stops, np.array([first, stop]), found)
        return found[:count], len(starts) == 1

    def find(self, test: TermTest, *, is_sorted: bool = True) -> Longs:
        found, was_sorted = self._found.get(test) or self._read(test)
        if is_sorted and not was_sorted:
            found.sort()
        self._found[test] = found, is_sorted or was_sorted
        return found
