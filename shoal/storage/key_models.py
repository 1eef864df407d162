"""The three table models: how rows with equal keys become one. Loads, reads and compaction all come through here."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.catalog.schema import AGGREGATE, UNIQUE, Column, Schema
from shoal.native.counting_sort import counting_sort
from shoal.types import arrow, dtypes

SUM, MIN, MAX, REPLACE, REPLACE_IF_NOT_NULL, BITMAP_UNION, HLL_UNION = AGGREGATES = (
    "SUM",
    "MIN",
    "MAX",
    "REPLACE",
    "REPLACE_IF_NOT_NULL",
    "BITMAP_UNION",
    "HLL_UNION",
)
DELETE_SIGN, SEQUENCE = "__DORIS_DELETE_SIGN__", "__DORIS_SEQUENCE_COL__"
VERSION = Column(-1, "__DORIS_VERSION_COL__", dtypes.BIGINT, is_hidden=True)  # in no file: it is the rowset's
MERGE_ON_READ = ("shoal.merge_on_read", "true")  # a property that only the rows of a UNIQUE table's view have

Indexes = NDArray[np.integer]


def hidden_column(schema: Schema, name: str) -> Column | None:
    return (
        next((column for column in schema.columns[::-1] if column.name == name), None)
        if schema.model == UNIQUE
        else None
    )


def merges_on_read(schema: Schema) -> bool:
    """Otherwise each stored row is either a row of the table as it is, or dead."""
    return schema.model == AGGREGATE or MERGE_ON_READ in schema.properties


def deciding_columns(schema: Schema) -> list[Column]:
    """What a merge needs, whichever columns are wanted of it."""
    hidden = (hidden_column(schema, name) for name in (SEQUENCE, DELETE_SIGN))
    return [*map(schema.column, schema.sort_by), *filter(None, hidden)]


def _encode(array: pa.Array) -> tuple[Indexes, int]:
    encoded = pc.dictionary_encode(array, null_encoding="encode")
    return arrow.raw_values(encoded.indices, np.int32), len(encoded.dictionary)


def number_rows(arrays: Sequence[pa.Array]) -> tuple[Indexes, Indexes]:
    """A number for each row, equal for equal rows and without gaps; and the last row with each number."""
    numbers, count = _encode(arrays[0])
    for array in arrays[1:]:
        if count == len(numbers):
            break
        codes, code_count = _encode(array)
        if code_count > 1:
            numbers, count = _encode(pa.array(numbers.astype(np.int64) * code_count + codes))
    return numbers, last_rows(numbers, count, np.arange(len(numbers)))


def last_rows(numbers: Indexes, count: int, rows: Indexes) -> Indexes:
    """Returns, for each number, the last of these rows that has it, or -1."""
    lasts = np.full(count, -1)
    np.maximum.at(lasts, numbers[rows], np.arange(len(rows)))
    return np.append(rows, -1).take(lasts)


def fold_values(values: pa.Array, numbers: Indexes, count: int, aggregate: str) -> pa.Array:
    """Aggregates the values into one for each number below `count`, all of which must occur."""
    if aggregate in (BITMAP_UNION, HLL_UNION):
        from shoal.types import hll
        from shoal.types.bitmap import bitmaps

        order, starts = counting_sort(numbers.astype(np.int32), count)
        union = hll.union if aggregate == HLL_UNION else bitmaps.union
        return union(values.take(order), starts)
    grouped = pa.table([numbers, values], ["number", "value"]).group_by("number", use_threads=False)
    found, totals = grouped.aggregate([("value", aggregate.lower())]).columns
    places = np.empty(count, np.int64)
    places[found.to_numpy()] = np.arange(count)
    totals = arrow.one_array(totals).take(places).cast(values.type, safe=False)
    if aggregate == MAX and pa.types.is_floating(values.type):  # to SQL, NaN is the greatest
        has_nan = np.bincount(numbers, arrow.as_mask(values.is_nan()), count) > 0
        return pc.if_else(has_nan, pa.scalar(np.nan, values.type), totals)
    return totals


class Merge:
    """Merges rows with equal keys, which are given oldest first. `column_of` need only give the deciding columns."""

    def __init__(self, schema: Schema, column_of: Callable[[Column], pa.Array], *, keeps_deletions: bool) -> None:
        self._numbers, self.winners = number_rows([column_of(schema.column(each)) for each in schema.sort_by])
        self._is_aggregated = schema.model == AGGREGATE and len(self.winners) < len(self._numbers)
        if (sequence := hidden_column(schema, SEQUENCE)) and len(self.winners) < len(self._numbers):
            order = pc.array_sort_indices(
                column_of(sequence), null_placement="at_start"
            )  # stable: a tie goes to the later
            self.winners = last_rows(self._numbers, len(self.winners), arrow.raw_values(order, np.int64))
        if (sign := hidden_column(schema, DELETE_SIGN)) and not keeps_deletions:
            self.winners = self.winners[arrow.integer_values(column_of(sign))[self.winners] == 0]

    def apply(self, column: Column, values: pa.Array) -> pa.Array:
        if not self._is_aggregated or column.aggregate in (None, REPLACE):
            return values.take(self.winners)
        if column.aggregate == REPLACE_IF_NOT_NULL:
            lasts = last_rows(self._numbers, len(self.winners), np.flatnonzero(arrow.as_mask(values.is_valid())))
            return values.take(pa.array(lasts, mask=lasts < 0))
        return fold_values(values, self._numbers, len(self.winners), str(column.aggregate))


def merge_rows(rows: pa.Table, schema: Schema, columns: Sequence[Column]) -> pa.Table:
    """Merges rows with equal keys, and keeps deletions. `rows` has these columns, in this order."""
    arrays = dict(zip(columns, map(arrow.one_array, rows.columns), strict=True))
    merge = Merge(schema, arrays.__getitem__, keeps_deletions=True)
    return pa.table([merge.apply(*each) for each in arrays.items()], rows.column_names)
