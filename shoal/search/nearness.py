"""Finds the rows of a span whose vectors are nearest to a given one. Only the choice of rows is approximate."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.editlog.errors import InputError
from shoal.native.working_arrays import Floats, Longs
from shoal.search.indexes.definitions import FLAT, L2_DISTANCE, VectorIndex
from shoal.search.indexes.vectors import Effort, StoredVectors, are_malformed, matrix_of, measure
from shoal.search.masks import rows_of
from shoal.search.spans import Span
from shoal.types import arrow

# A step through a graph costs as much as measuring so many vectors that lie side by side.
_STEP_COST = 4
_RERANKED_FACTOR = 8  # A quantized index is asked for more rows, since it has them only roughly in order.
_MEASURED_AT_ONCE = 4096
_FIRST_RANGE_COUNT, _RANGE_GROWTH = 256, 4


@dataclass(frozen=True, eq=False)
class Nearness:
    index: VectorIndex
    query: Floats
    effort: Effort

    def _of_column(self, vectors: pa.Array) -> pa.Array:
        has_other_length, has_bad_item = are_malformed(vectors, len(self.query))
        if has_other_length.any():
            column = self.index.column.name
            raise InputError(f"A vector of {column} lacks the query's length, {len(self.query)}. Correct or delete it.")
        is_valid, values = arrow.validity(vectors), np.zeros(len(vectors))
        values[is_valid] = measure(matrix_of(vectors, len(self.query)), self.query, self.index.metric)
        if has_bad_item.any():  # A NULL among the numbers makes the result NULL.
            has_null = arrow.as_mask(vectors.flatten().is_null()).reshape(-1, len(self.query)).any(axis=1)
            is_valid = is_valid.copy()
            is_valid[is_valid] = ~has_null
        return pa.array(values, mask=~is_valid)

    def _measured(self, span: Span, stored: StoredVectors, rows: Longs) -> pa.Array:
        """Of rows that are not NULL."""
        assert span.segment is not None

        if stored.has_exact_vectors:
            return pa.array(stored.measure(rows + (span.start - span.segment.start), self.query))
        values = np.empty(len(rows))
        for at in range(0, len(rows), _MEASURED_AT_ONCE):
            [vectors] = span.source.take([self.index.column], rows[at : at + _MEASURED_AT_ONCE] + span.start)
            values[at : at + len(vectors)] = measure(matrix_of(vectors, len(self.query)), self.query, self.index.metric)
        return pa.array(values)

    def _candidates(self, span: Span, stored: StoredVectors, allowed: pa.BooleanArray | None, count: int) -> Longs:
        """All the allowed rows, if they are so few that the index would save nothing, or if it finds too few."""
        assert span.segment is not None
        first_row = span.start - span.segment.start
        allowed_count = span.row_count if allowed is None else allowed.true_count
        asked_count = count if self.index.quantizer == FLAT else count * _RERANKED_FACTOR
        step_count = max(self.effort.ef_search, asked_count) * stored.row_count / max(allowed_count, 1)
        if allowed_count > _STEP_COST * step_count:
            in_segment = allowed
            if span.row_count < stored.row_count:
                own = _all_of(span.row_count) if allowed is None else allowed
                after_count = stored.row_count - first_row - span.row_count
                in_segment = pa.concat_arrays([pa.repeat(False, first_row), own, pa.repeat(False, after_count)])
            found = stored.nearest(self.query, asked_count, in_segment, self.effort)
            if len(found) >= count:
                return found - first_row
        return np.arange(span.row_count) if allowed is None else rows_of(allowed)

    def nearest(self, span: Span, allowed: pa.BooleanArray | None, count: int) -> tuple[Longs, pa.Array]:
        """Returns rows and their distances: at least `count` of those allowed, and all those that have no vector."""
        if (stored := span.vectors(self.index)) is None:
            vectors = span.read_column(self.index.column)
            if allowed is None:
                return np.arange(span.row_count), self._of_column(vectors)
            return rows_of(allowed), self._of_column(vectors.filter(allowed))
        if stored.validity is None:
            rows = self._candidates(span, stored, allowed, count)
            return rows, self._measured(span, stored, rows)
        assert span.segment is not None
        validity = stored.validity.slice(span.start - span.segment.start, span.row_count)
        allowed = _all_of(span.row_count) if allowed is None else allowed
        rows = self._candidates(span, stored, pc.and_(allowed, validity), count)
        null_rows = rows_of(pc.and_not(allowed, validity))
        values = pa.concat_arrays([self._measured(span, stored, rows), pa.nulls(len(null_rows), pa.float64())])
        order = (rows := np.append(rows, null_rows)).argsort()
        return rows[order], values.take(order)

    def within(self, span: Span, bound: float, *, includes_bound: bool) -> Longs:
        """The live rows that are nearer than a bound. More and more are asked for, until many of them are not."""
        is_l2 = self.index.metric == L2_DISTANCE
        passes = getattr(pc, ("less" if is_l2 else "greater") + ("_equal" if includes_bound else ""))
        live_count, count = span.row_count if span.live is None else span.live.true_count, _FIRST_RANGE_COUNT
        while True:
            rows, values = self.nearest(span, span.live, count)
            is_near = pc.or_(passes(values, bound), pc.and_(pc.is_nan(values), not is_l2))
            if 2 * is_near.true_count < count or len(rows) == live_count:
                return rows[arrow.as_mask(is_near)]
            count *= _RANGE_GROWTH


def _all_of(row_count: int) -> pa.BooleanArray:
    return pa.repeat(True, row_count)
