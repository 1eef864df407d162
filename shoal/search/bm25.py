"""BM25, with the statistics of all a table's live rows. So a score does not depend on how the rows lie in files."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.catalog.memory_cache import MemoryCache
from shoal.native.kernel import kernel
from shoal.native.working_arrays import Floats, Longs, read_only
from shoal.search.conditions import Match
from shoal.search.indexes.definitions import TermIndex
from shoal.search.indexes.inverted import StoredPostings
from shoal.search.masks import POSITION_BITS, mask_of, rows_of
from shoal.search.spans import Span
from shoal.search.terms import TermTest
from shoal.search.text.query import ALL
from shoal.types import arrow

K1, B = 1.2, 0.75

# What is counted: with a test the rows that have such a term, and without one the words of all rows.
Counted = tuple[TermIndex, TermTest | None]
_COUNTS = MemoryCache[int](64 << 20)


def _count(span: Span, index: TermIndex, test: TermTest | None) -> int:
    postings = span.postings(index)
    if test is None:
        lengths = postings.lengths
        dead_count = 0 if span.live is None else int(lengths[rows_of(pc.invert(span.live))].sum(dtype=np.int64))
        return int(lengths.sum(dtype=np.int64)) - dead_count
    if (
        span.live is None
        and isinstance(postings, StoredPostings)
        and (count := postings.row_count_with(test)) is not None
    ):
        return count
    if not len(occurrences := postings.find(test, is_sorted=False)):
        return 0
    mask = mask_of(occurrences, span.row_count)
    return int((mask if span.live is None else pc.and_(mask, span.live)).true_count)


@kernel()
def _add_scores(
    occurrences: Longs, rows: Longs, lengths: NDArray[Any], weight: float, mean_length: float, scores: Floats
) -> None:
    """Both lists ascend."""
    at = 0
    for place, row in enumerate(rows):
        while at < len(occurrences) and occurrences[np.uint64(at)] >> POSITION_BITS < row:
            at += 1
        first = at
        while at < len(occurrences) and occurrences[np.uint64(at)] >> POSITION_BITS == row:
            at += 1
        if at > first:
            frequency, length = at - first, lengths[np.uint64(row)]
            scores[place] += weight * frequency * (K1 + 1) / (frequency + K1 * (1 - B + B * length / mean_length))


class Scorer:
    """Give `count` every span of the table, and `take_counts` the results. Then it scores any of them."""

    def __init__(self, matches: Sequence[Match], required: Collection[object]) -> None:
        """The `required` conditions are true of every row that is to be scored."""
        self._matches, self._required = matches, required
        counted = ((each.index, test) for each in matches for test in (None, *each.query.tests))
        self._counted: list[Counted] = list(dict.fromkeys(counted))
        self._keys = [(index.key, test) for index, test in self._counted]
        self._row_count, self._totals = 0, dict[Counted, int]()

    def count(self, span: Span) -> list[int]:
        counts = [span.row_count if span.live is None else span.live.true_count]
        for each, key in zip(self._counted, self._keys, strict=True):
            if (count := _COUNTS.get((span.identity, key))) is None:
                _COUNTS.put((span.identity, key), count := _count(span, *each), len(repr(key)))
            counts.append(count)
        return counts

    def take_counts(self, counts: Iterable[Sequence[int]]) -> None:
        self._row_count, *totals = map(sum, zip([0] * (len(self._counted) + 1), *counts, strict=True))
        self._totals = dict(zip(self._counted, totals, strict=True))

    def _idf(self, index: TermIndex, test: TermTest) -> float:
        count = self._totals[index, test]
        return math.log(1 + (self._row_count - count + 0.5) / (count + 0.5))

    def _add(self, match: Match, span: Span, rows: Longs, scores: Floats) -> None:
        """A phrase counts as one term, which weighs as much as its words together."""
        postings, query = span.postings(match.index), match.query
        weights = [self._idf(match.index, each) for each in query.tests]
        terms = (
            [(query.phrase_starts(postings), sum(weights))]
            if query.is_phrase
            else zip(map(postings.find, query.tests), weights, strict=True)
        )
        lengths, mean_length = read_only(postings.lengths), self._totals[match.index, None] / self._row_count
        for occurrences, weight in terms:
            _add_scores(occurrences, rows, lengths, weight, mean_length, scores)

    def scores(self, span: Span, rows: Longs) -> Floats:
        """Each MATCH adds to the score of the rows for which it is true."""
        total = np.zeros(len(rows))
        for match in self._matches:
            self._add(match, span, rows, scores := np.zeros(len(rows)))
            if match.query.operator == ALL and match not in self._required:
                scores *= arrow.as_mask(match.mask(span).take(rows))
            total += scores
        return total
