"""The conditions that a search tests by itself. Each marks a span's rows as SQL would, with NULL for unknown."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc

from shoal.search.indexes.definitions import SearchIndex, TermIndex
from shoal.search.indexes.inverted import StoredPostings
from shoal.search.masks import POSITION_BITS, mask_of
from shoal.search.nearness import Nearness
from shoal.search.spans import Span
from shoal.search.terms import OneOf, TermTest
from shoal.search.text.query import TextQuery
from shoal.search.text.tokens import grams, whole_terms

_LOOKED_UP_GRAMS = 32  # of a long pattern
_READ_GRAMS = 6  # The rarest few rule out nearly all that the others would.


class Condition(Protocol):
    @property
    def indexes(self) -> Sequence[SearchIndex]: ...

    def mask(self, span: Span) -> pa.BooleanArray: ...

    def share(self, span: Span) -> float:
        """About how many of the rows pass, by the indexes' dictionaries alone. Without an index, it is all."""


def _stored(span: Span, index: TermIndex) -> StoredPostings | None:
    postings = span.postings(index) if span.has(index) else None
    return postings if isinstance(postings, StoredPostings) else None


@dataclass(frozen=True)
class _OfOneIndex:
    index: TermIndex

    @property
    def indexes(self) -> Sequence[SearchIndex]:
        return (self.index,)


@dataclass(frozen=True)
class Match(_OfOneIndex):
    query: TextQuery

    def mask(self, span: Span) -> pa.BooleanArray:
        return self.query.mask(span.postings(self.index))

    def share(self, span: Span) -> float:
        return 1.0


@dataclass(frozen=True)
class HasValue(_OfOneIndex):
    """The column's value passes a test, or one of its items does."""

    test: TermTest

    def mask(self, span: Span) -> pa.BooleanArray:
        if not span.has(self.index) and not self.index.column.type.is_array:
            values = span.read_column(self.index.column)
            marks = self.test.marks(whole_terms(values))
            return pc.if_else(values.is_valid(), marks, None) if values.null_count else marks
        postings = span.postings(self.index)
        return mask_of(postings.find(self.test, is_sorted=False), span.row_count, postings.validity)

    def share(self, span: Span) -> float:
        return stored.share(self.test) if (stored := _stored(span, self.index)) else 1.0


@dataclass(frozen=True)
class IsNull(_OfOneIndex):
    def mask(self, span: Span) -> pa.BooleanArray:
        if (stored := _stored(span, self.index)) is None:
            return span.read_column(self.index.column).is_null()
        return pa.repeat(False, span.row_count) if stored.validity is None else pc.invert(stored.validity)

    def share(self, span: Span) -> float:
        return self.mask(span).true_count / span.row_count if span.has(self.index) else 1.0


@dataclass(frozen=True)
class MayContain(_OfOneIndex):
    """It marks every text that has some substrings, and perhaps others."""

    tests: tuple[TermTest, ...]  # one for each n-gram

    @classmethod
    def of(cls, index: TermIndex, substrings: Sequence[str]) -> "MayContain | None":
        """It is None if they are all shorter than an n-gram."""
        hashes = grams(pa.array(substrings, pa.string()), index.gram_size).terms.unique().to_pylist()
        spread = hashes[:: len(hashes) // _LOOKED_UP_GRAMS + 1]
        return cls(index, tuple(OneOf((each,)) for each in spread)) if spread else None

    def mask(self, span: Span) -> pa.BooleanArray:
        if (stored := _stored(span, self.index)) is None:
            return pa.repeat(True, span.row_count)
        rarest = sorted(self.tests, key=stored.share)[:_READ_GRAMS]
        return reduce(pc.and_, (mask_of(stored.find(each), span.row_count) for each in rarest))

    def share(self, span: Span) -> float:
        """N-grams go together, but not always. So the second rarest counts for less."""
        if (stored := _stored(span, self.index)) is None:
            return 1.0
        rarest, second, *_ = sorted([*map(stored.share, self.tests), 1.0])
        return float(rarest * second**0.5)


@dataclass(frozen=True)
class Near:
    """A vector is nearer than a bound. It marks no NULL, and so may not be negated."""

    nearness: Nearness
    bound: float
    includes_bound: bool

    @property
    def indexes(self) -> Sequence[SearchIndex]:
        return (self.nearness.index,)

    def mask(self, span: Span) -> pa.BooleanArray:
        rows = self.nearness.within(span, self.bound, includes_bound=self.includes_bound)
        return mask_of(rows << POSITION_BITS, span.row_count)

    def share(self, span: Span) -> float:
        return 0.0 if span.has(self.nearness.index) else 1.0


@dataclass(frozen=True)
class Not:
    inner: Condition

    @property
    def indexes(self) -> Sequence[SearchIndex]:
        return self.inner.indexes

    def mask(self, span: Span) -> pa.BooleanArray:
        return pc.invert(self.inner.mask(span))

    def share(self, span: Span) -> float:
        return 1.0 - self.inner.share(span) if all(map(span.has, self.indexes)) else 1.0


@dataclass(frozen=True)
class _OfSeveral:
    parts: tuple[Condition, ...]

    @property
    def indexes(self) -> Sequence[SearchIndex]:
        return [index for each in self.parts for index in each.indexes]


class And(_OfSeveral):
    def mask(self, span: Span) -> pa.BooleanArray:
        mask = self.parts[0].mask(span)
        for each in self.parts[1:]:
            if mask.false_count < len(mask):
                mask = pc.and_kleene(mask, each.mask(span))
        return mask

    def share(self, span: Span) -> float:
        return min(each.share(span) for each in self.parts)


class Or(_OfSeveral):
    def mask(self, span: Span) -> pa.BooleanArray:
        return reduce(pc.or_kleene, (each.mask(span) for each in self.parts))

    def share(self, span: Span) -> float:
        return min(sum(each.share(span) for each in self.parts), 1.0)
