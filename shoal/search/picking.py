"""Runs one table's search: finds the rows that pass its conditions, scores them, and keeps the best."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.schema import Column
from shoal.native.working_arrays import Floats, Longs, Mask
from shoal.scheduling.threads import run_fragments
from shoal.search.bm25 import Scorer
from shoal.search.conditions import And, Condition, Match
from shoal.search.indexes.definitions import SearchIndex
from shoal.search.masks import POSITION_BITS, mask_of, rows_of
from shoal.search.nearness import Nearness
from shoal.search.spans import Source, Span
from shoal.search.text.tokens import whole_terms
from shoal.types import arrow, dtypes

Result = TypeVar("Result")

# These are in no file. A search gives them to the rows that it picks.
SCORE = Column(-4, "__shoal_score", dtypes.DOUBLE, is_hidden=True)
DISTANCE = Column(-5, "__shoal_distance", dtypes.DOUBLE, is_hidden=True)

_SERIAL_SECONDS = 0.003  # A span that takes less is mostly Python, and threads would only contend for the GIL.
_FIRST_FACTOR, _GROWTH = 4, 8  # of the rows that are ranked, while too few of them pass the rest of the WHERE
_TESTED_AT_ONCE = 4096  # rows, which may be long, and between which a query can be cancelled
_GREATEST = np.finfo(np.float64).max


class Spanned(Protocol):
    """A table, as one query sees it."""

    def spans(self, indexes: Sequence[SearchIndex], *, is_pruned: bool) -> Iterable[Span]:
        """All its rows, or those that pruning has left. A span that lacks one of the indexes is small."""


class Runner(NamedTuple):
    threads: int
    note_done: Callable[[int], None]  # is told each span's number of rows, and raises if the query is cancelled

    def each(self, work: Callable[[Span], Result], spans: Iterable[Span]) -> Iterator[Result]:
        """Spans are done one by one, until one takes long enough to show that threads would pay."""

        def noted(span: Span) -> Result:
            result = work(span)
            self.note_done(span.row_count)
            return result

        remaining = iter(spans)
        for span in remaining:
            started = time.perf_counter()
            yield noted(span)
            if time.perf_counter() - started > _SERIAL_SECONDS:
                break
        yield from run_fragments(noted, remaining, self.threads)


class Picks(NamedTuple):
    source: Source
    start: int  # the row that the mask begins at
    mask: pa.BooleanArray
    given: Mapping[Column, pa.Array]  # a value for each row that is picked


class Residue(NamedTuple):
    """The rest of a WHERE, which only SQL can test."""

    columns: Sequence[Column]
    test: Callable[[Sequence[pa.Array], int], Mask]  # is given their values, and the number of rows


class Top(NamedTuple):
    """The first rows in the order of one column, which may be SCORE or DISTANCE."""

    row_count: int
    column: Column
    is_descending: bool
    are_nulls_first: bool
    keeps_ties: bool  # since the ORDER BY has further keys, or different values may have one rank
    residue: Residue | None

    def ranks(self, values: pa.Array) -> Floats:
        """The first in the order has the greatest. To SQL, NaN is greater than any number."""
        numbers = (values if pa.types.is_floating(values.type) else whole_terms(values)).to_numpy(zero_copy_only=False)
        ranks: Floats = np.asarray(numbers, np.float64)
        if self.column != SCORE:
            ranks = np.nan_to_num(ranks, nan=_GREATEST, posinf=_GREATEST, neginf=-_GREATEST)
        ranks = ranks if self.is_descending else -ranks
        if values.null_count:
            ranks[~arrow.validity(values)] = np.inf if self.are_nulls_first else -np.inf
        return ranks


class _Hits(NamedTuple):
    source: Source
    rows: Longs
    given: Mapping[Column, pa.Array]
    ranks: Floats  # The best is the greatest.

    def only(self, places: Longs) -> "_Hits":
        if len(places) == len(self.rows):
            return self
        given = {column: values.take(places) for column, values in self.given.items()}
        return _Hits(self.source, self.rows[places], given, self.ranks[places])

    def values(self, columns: Sequence[Column]) -> list[pa.Array]:
        stored = [each for each in columns if each not in self.given]
        found = {**dict(zip(stored, self.source.take(stored, self.rows), strict=True)), **self.given}
        return [arrow.as_type(found[each], each.type) for each in columns]

    def picks(self) -> Picks:
        first = int(self.rows[0])
        mask = mask_of(self.rows - first << POSITION_BITS, int(self.rows[-1]) - first + 1)
        return Picks(self.source, first, mask, self.given)


def _best_places(ranks: Floats, count: int, keeps_ties: bool) -> Longs:
    """Of rows that tie, the first are kept, since those lie in the fewest row groups."""
    if len(ranks) <= count:
        return np.arange(len(ranks))
    least = np.partition(ranks, len(ranks) - count)[len(ranks) - count]
    places = np.flatnonzero(ranks >= least)
    if keeps_ties or len(places) == count:
        return places
    is_tied = ranks[places] == least
    return places.compress(~is_tied | (is_tied.cumsum() <= count - np.count_nonzero(~is_tied)))


def _split(found: Sequence[_Hits], places: Longs) -> list[_Hits]:
    """`places` count through the rows of all."""
    starts = np.cumsum([0, *(len(each.rows) for each in found)])
    bounds = places.searchsorted(starts).tolist()
    shares = zip(found, starts.tolist(), bounds, bounds[1:], strict=False)
    return [each.only(places[first:stop] - start) for each, start, first, stop in shares if first < stop]


def _best(found: Sequence[_Hits], count: int, keeps_ties: bool) -> list[_Hits]:
    return _split(found, _best_places(np.concatenate([[], *(each.ranks for each in found)]), count, keeps_ties))


def _passing(found: Sequence[_Hits], residue: Residue, runner: Runner) -> Iterator[_Hits]:
    row_count = sum(len(each.rows) for each in found)
    for start in range(0, row_count, _TESTED_AT_ONCE):
        tested = _split(found, places := np.arange(start, min(start + _TESTED_AT_ONCE, row_count)))
        columns = zip(*(each.values(residue.columns) for each in tested), strict=True)
        yield from _split(tested, np.flatnonzero(residue.test(list(map(pa.concat_arrays, columns)), len(places))))
        runner.note_done(0)


def _passing_rows(span: Span, rows: Longs, condition: Condition) -> Longs:
    are_short = not any(each.column.type.is_text or each.column.type.is_array for each in condition.indexes)
    step = len(rows) if are_short else _TESTED_AT_ONCE
    shares = (rows[at : at + step] for at in range(0, len(rows), step))
    return np.concatenate([own[rows_of(condition.mask(span.of_rows(own)))] for own in shares])


@dataclass
class Search:
    condition: Condition | None = None
    row_condition: Condition | None = None  # It is tested on the values of the rows that pass the other.
    scored: Sequence[Match] = ()
    nearness: Nearness | None = None  # for a `top` by DISTANCE
    top: Top | None = None
    page: range | None = None  # Of the rows that pass, only those at these places are wanted.
    # For EXPLAIN: how many rows were searched, and how many of those each index had.
    searched_count: int = 0
    indexed_counts: Counter[str] = field(default_factory=Counter)

    @property
    def indexes(self) -> list[SearchIndex]:
        of_conditions = self.condition.indexes if self.condition else ()
        of_nearness = [self.nearness.index] if self.nearness else []
        return list(dict.fromkeys([*of_conditions, *(each.index for each in self.scored), *of_nearness]))

    def _counted(self, table: Spanned) -> Iterator[Span]:
        indexes = self.indexes
        self.searched_count, self.indexed_counts = 0, Counter({each.name: 0 for each in indexes if each.name})
        for span in table.spans(indexes, is_pruned=True):
            self.searched_count += span.row_count
            for each in filter(span.has, indexes):
                self.indexed_counts[each.name] += span.row_count
            yield span

    def _mask(self, span: Span) -> pa.BooleanArray | None:
        """It is None if all rows pass."""
        mask = span.live
        if self.condition:
            own = self.condition.mask(span)
            own = own.fill_null(False) if own.null_count else own
            mask = own if mask is None else pc.and_(mask, own)
        if self.row_condition and (mask is None or mask.true_count):
            rows = np.arange(span.row_count) if mask is None else rows_of(mask)
            mask = mask_of(_passing_rows(span, rows, self.row_condition) << POSITION_BITS, span.row_count)
        return mask

    def _pick_all(self, scorer: Scorer | None, span: Span) -> Picks | None:
        mask = self._mask(span)
        if not (mask := pa.repeat(True, span.row_count) if mask is None else mask).true_count:
            return None
        given = {SCORE: pa.array(scorer.scores(span, rows_of(mask)))} if scorer else {}
        return Picks(span.source, span.start, mask, given)

    def _pick_best(self, scorer: Scorer | None, count: int, span: Span) -> _Hits | None:
        top = self.top
        assert top is not None
        if (mask := self._mask(span)) is not None and not mask.true_count:
            return None
        given: dict[Column, pa.Array] = {}
        if self.nearness:
            rows, given[DISTANCE] = self.nearness.nearest(span, mask, count)
        else:
            rows = np.arange(span.row_count) if mask is None else rows_of(mask)
        if scorer and top.column == SCORE:
            given[SCORE] = pa.array(scorer.scores(span, rows))
        values = given[top.column] if given else span.source.take([top.column], rows + span.start)[0]
        hits = _Hits(span.source, rows, given, top.ranks(values))
        hits = hits.only(_best_places(hits.ranks, count, top.keeps_ties))
        if scorer and top.column != SCORE:
            hits = hits._replace(given={**hits.given, SCORE: pa.array(scorer.scores(span, hits.rows))})
        return hits._replace(rows=hits.rows + span.start)

    def _run_all(self, table: Spanned, scorer: Scorer | None, runner: Runner) -> list[Picks]:
        passing = filter(None, runner.each(partial(self._pick_all, scorer), self._counted(table)))
        if self.page is None:
            return list(passing)
        found, start, stop = list[Picks](), self.page.start, self.page.stop
        for picks in passing:
            if start < (count := picks.mask.true_count):
                wanted = slice(max(start, 0), min(stop, count))
                given = {column: values[wanted] for column, values in picks.given.items()}
                mask = mask_of(rows_of(picks.mask)[wanted] << POSITION_BITS, len(picks.mask))
                found.append(picks._replace(mask=mask, given=given))
            start, stop = start - count, stop - count
            if stop <= 0:
                break
        return found

    def _run_top(self, top: Top, table: Spanned, scorer: Scorer | None, runner: Runner) -> list[_Hits]:
        count = top.row_count * _FIRST_FACTOR if top.residue else top.row_count
        while True:
            found = list(filter(None, runner.each(partial(self._pick_best, scorer, count), self._counted(table))))
            found = _best(found, count, top.keeps_ties)
            if top.residue is None:
                return found
            found_count, passing = sum(len(each.rows) for each in found), list(_passing(found, top.residue, runner))
            passing_count = sum(len(each.rows) for each in passing)
            if passing_count >= top.row_count or found_count < count:
                return _best(passing, top.row_count, top.keeps_ties)
            count = found_count * max(_GROWTH, 2 * top.row_count // (passing_count + 1))

    def run(self, table: Spanned, runner: Runner) -> list[Picks]:
        """The picks are in the order of the table's spans."""
        if self.page == range(0) or (self.top and not self.top.row_count):
            return []
        required = self.condition.parts if isinstance(self.condition, And) else [self.condition]
        if scorer := Scorer(self.scored, required) if self.scored else None:
            spans = table.spans([each.index for each in self.scored], is_pruned=False)
            scorer.take_counts(runner.each(scorer.count, spans))
        if self.top is None:
            return self._run_all(table, scorer, runner)
        return [each.picks() for each in self._run_top(self.top, table, scorer, runner)]
