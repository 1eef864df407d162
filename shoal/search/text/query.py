"""What each MATCH operator means. A search string is only cut into words, and has no syntax but a phrase's slop."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.editlog.errors import InputError
from shoal.native.working_arrays import Longs
from shoal.search.masks import mask_of
from shoal.search.terms import OneOf, Pattern, Postings, TermTest, escaped, starting_with
from shoal.search.text.analyzer import NONE, Analyzer
from shoal.search.text.tokens import tokenize

ANY, ALL, PHRASE, PHRASE_PREFIX, PHRASE_EDGE, REGEXP = "ANY", "ALL", "PHRASE", "PHRASE_PREFIX", "PHRASE_EDGE", "REGEXP"
MAX_WORD_COUNT = 1024
_MAX_SLOP = 1 << 30  # A greater one could reach into the next row.
_SLOP = re.compile(r" ~([0-9]{1,10})(\+?)\Z")
_NOWHERE = np.zeros(0, np.int64)
_BEYOND = 1 << 62


def _next_from(occurrences: Longs, starts: Longs, skipped_count: int = 0) -> Longs:
    """For each start, the first occurrence there or later, after so many others."""
    places = occurrences.searchsorted(starts) + skipped_count
    return np.where(places < len(occurrences), occurrences.take(places, mode="clip"), _BEYOND)


class TextQuery(NamedTuple):
    operator: str
    tests: tuple[TermTest, ...]  # one for each word
    positions: tuple[int, ...] = ()  # of a phrase's words, from 0
    slop: int = 0  # how many more words a phrase may have within it
    is_ordered: bool = True

    @property
    def is_phrase(self) -> bool:
        return self.operator not in (ANY, ALL) and len(self.tests) > 1

    def mask(self, postings: Postings) -> pa.BooleanArray:
        def marked(occurrences: Longs) -> pa.BooleanArray:
            return mask_of(occurrences, postings.row_count, postings.validity)

        if self.is_phrase or not self.tests:
            return marked(self.phrase_starts(postings))
        masks = (marked(postings.find(test, is_sorted=False)) for test in self.tests)
        return reduce(pc.and_ if self.operator == ALL else pc.or_, masks)

    def phrase_starts(self, postings: Postings) -> Longs:
        found = []
        for test in self.tests:
            found.append(postings.find(test))
            if not len(found[-1]):
                return _NOWHERE
        if not found:
            return _NOWHERE
        if not self.slop:
            return self._exact(found)
        return self._in_order(found) if self.is_ordered else self._in_any_order(found)

    def _exact(self, found: Sequence[Longs]) -> Longs:
        """The rarest word leads, so that the others are only looked up."""
        (rarest, position), *others = sorted(zip(found, self.positions, strict=True), key=lambda each: len(each[0]))
        starts = rarest - position
        for occurrences, position in others:
            starts = starts[_next_from(occurrences, starts + position) == starts + position]
        return starts

    def _in_order(self, found: Sequence[Longs]) -> Longs:
        ends = found[0]
        for occurrences, (before, position) in zip(found[1:], pairwise(self.positions), strict=True):
            ends = _next_from(occurrences, ends + position - before)
        return found[0][ends - found[0] <= self.positions[-1] + self.slop]

    def _in_any_order(self, found: Sequence[Longs]) -> Longs:
        by_test = dict(zip(self.tests, found, strict=True))
        starts = np.unique(np.concatenate(list(by_test.values())))
        for test, count in Counter(self.tests).items():
            starts = starts[_next_from(by_test[test], starts, count - 1) - starts <= self.positions[-1] + self.slop]
        return starts


def _phrase_tests(operator: str, words: Sequence[str]) -> list[TermTest]:
    tests: list[TermTest] = [OneOf((word,)) for word in words]
    if operator in (PHRASE_PREFIX, PHRASE_EDGE):
        tests[-1] = starting_with(words[-1])
    if operator == PHRASE_EDGE:
        tests[0] = Pattern(escaped(words[0]) + ("$" if len(words) > 1 else ""))
    return tests


@lru_cache(maxsize=64)
def text_query(operator: str, text: str, analyzer: Analyzer) -> TextQuery:
    if operator == REGEXP:
        (pattern := Pattern(text)).marks(pa.array([""]))  # A mistake in it shows even if there are no rows.
        return TextQuery(operator, (pattern,))
    slop = _SLOP.search(text) if operator == PHRASE and analyzer.parser != NONE else None
    if operator == PHRASE_PREFIX:  # The start of a word may look like a stop word, as "the" of "theatre" does.
        words, positions = _words_to_the_last(text, analyzer)
    else:
        tokens = tokenize(pa.array([text[: slop.start()] if slop else text]), analyzer)
        words, positions = tokens.terms.to_pylist(), tokens.occurrences.tolist()
    if len(words) > MAX_WORD_COUNT:
        raise InputError(f"A search string may have up to {MAX_WORD_COUNT:,} words, not {len(words):,}. Shorten it.")
    if operator in (ANY, ALL) or not words:
        return TextQuery(operator, tuple(OneOf((word,)) for word in sorted(set(words))))
    query = TextQuery(operator, tuple(_phrase_tests(operator, words)), tuple(at - positions[0] for at in positions))
    return query._replace(slop=min(int(slop[1]), _MAX_SLOP), is_ordered=bool(slop[2])) if slop else query


def _words_to_the_last(text: str, analyzer: Analyzer) -> tuple[list[str], list[int]]:
    kept, every = (tokenize(pa.array([text]), each) for each in (analyzer, analyzer._replace(drops_stop_words=False)))
    words, positions = kept.terms.to_pylist(), kept.occurrences.tolist()
    if len(every.terms) and (last := int(every.occurrences[-1])) not in positions:
        return [*words, every.terms[-1].as_py()], [*positions, last]
    return words, positions
