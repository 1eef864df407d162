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
from shoal.search.masks import NOWHERE, mask_of
from shoal.search.terms import OneOf, Pattern, Postings, TermTest, escaped, has_surrogate, starting_with
from shoal.search.text.analyzer import NONE, Analyzer
from shoal.search.text.tokens import ITEM_GAP, tokenize

ANY, ALL, PHRASE, PHRASE_PREFIX, PHRASE_EDGE, REGEXP = "ANY", "ALL", "PHRASE", "PHRASE_PREFIX", "PHRASE_EDGE", "REGEXP"
MAX_WORD_COUNT, MAX_CHARACTERS = 1024, 65_536
_MAX_SLOP = 1 << 30  # A greater one could reach into the next row.
_SLOP = re.compile(r" ~([0-9]{1,10})(\+?)\Z")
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
                return NOWHERE
        if not found:
            return NOWHERE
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


def _words(operator: str, text: str, analyzer: Analyzer) -> tuple[list[str], list[int]]:
    """Returns a search string's words and their positions."""
    tokens = tokenize(pa.array([text]), analyzer)
    if operator == PHRASE_PREFIX and not len(tokens.terms):  # "the" may be the start of "theatre".
        return tokenize(pa.array([text]), analyzer._replace(drops_stop_words=False)).terms.to_pylist()[-1:], [0]
    if len(tokens.terms) > MAX_WORD_COUNT:
        raise InputError(f"A search string may have up to {MAX_WORD_COUNT:,} words. Shorten it.")
    return tokens.terms.to_pylist(), tokens.occurrences.tolist()


@lru_cache(maxsize=64)
def text_query(operator: str, text: str, analyzer: Analyzer, is_of_array: bool) -> TextQuery:
    if len(text) > MAX_CHARACTERS or has_surrogate(text):
        raise InputError(f"A search string is valid Unicode, of up to {MAX_CHARACTERS:,} characters. Correct it.")
    if operator == REGEXP:
        (pattern := Pattern(text)).marks(pa.array([""]))  # A mistake in it shows even if there are no rows.
        return TextQuery(operator, (pattern,))
    slop = _SLOP.search(text.rstrip()) if operator == PHRASE and analyzer.parser != NONE else None
    if slop and is_of_array and int(slop[1]) >= ITEM_GAP:
        raise InputError(f"In an array, a phrase's slop is under {ITEM_GAP}. For words at any distance, use MATCH_ALL.")
    words, positions = _words(operator, text[: slop.start()] if slop else text, analyzer)
    if operator in (ANY, ALL) or not words:
        tests = tuple(OneOf((word,)) for word in sorted(set(words)))
        return TextQuery(operator if len(tests) > 1 else ANY, tests)
    query = TextQuery(operator, tuple(_phrase_tests(operator, words)), tuple(at - positions[0] for at in positions))
    return query._replace(slop=min(int(slop[1]), _MAX_SLOP), is_ordered=bool(slop[2])) if slop else query
