"""Where in a table a file's rows are: in which partitions, and within those on which days."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.catalog.column_type import parse_type
from shoal.catalog.schema import Column, Schema
from shoal.catalog.values import MAX_BOUND, MIN_BOUND
from shoal.storage.partitions.details import WHOLE_TABLE, Range, placing_values
from shoal.storage.partitions.router import NoPartitionError, Router, ordinals
from shoal.types import dtypes

_MAX_DAY_COUNT = 100  # a file with more, such as one of birthdays, is known only by its partitions
Positions = NDArray[np.int64]


def axis_columns(schema: Schema) -> tuple[Column, ...]:
    """The columns that spans are of: those that partition the table, or else its first date or time."""
    if schema.partition_columns:
        return schema.partition_columns
    for expected_id, column in enumerate(sorted(schema.columns), 1):
        if column.id != expected_id:  # the column that was dropped may be the one that older spans are of
            break
        types = [column.type, *map(parse_type, column.former_types)]
        if column.former_types and any(each.is_time for each in types):  # older spans may be in other units
            break
        if column.type.is_time and not column.is_hidden:
            return (column,)
    return ()


def positions_of(router: Router, rows: pa.RecordBatch) -> Positions:
    """Each row's place among spans, in the terms of partitions' ranges."""
    schema = router.table.schema
    if not schema.listed_by:
        columns = axis_columns(schema)
        return ordinals(placing_values(rows.column(columns[0].name))) if columns else np.zeros(len(rows), np.int64)
    try:
        ranges, codes = router.route(rows)
    except NoPartitionError as error:
        positions = np.full(len(rows), MIN_BOUND)
        if not error.rows.all():
            positions[~error.rows] = positions_of(router, rows.filter(~error.rows))
        return positions
    lowers = np.array([lower for lower, _ in ranges])
    return lowers.repeat(len(rows)) if codes is None else lowers[codes]


def overlap(firsts: Positions, lasts: Positions, ranges: Sequence[Range]) -> NDArray[np.bool_]:
    """Whether each stretch of positions meets any of the ranges, which may overlap one another."""
    lowers, uppers = np.sort(np.array(ranges, np.int64).reshape(-1, 2), axis=0).T
    meets: NDArray[np.bool_] = lowers.searchsorted(lasts, "right") > uppers.searchsorted(firsts, "right")
    return meets


def are_within(positions: Positions, ranges: Sequence[Range]) -> NDArray[np.bool_]:
    return overlap(positions, positions, ranges)


class Extent:
    """Gathers the positions of a file's rows. It may cover more than they do, which at worst costs a needless read."""

    def __init__(self, schema: Schema) -> None:
        self._lowest, self._highest = MAX_BOUND, MIN_BOUND
        self._has_axis = bool(columns := axis_columns(schema))
        self._step = 0  # of the steps that are told apart: days, or a list's partitions
        if schema.listed_by or (columns and columns[0].type == dtypes.DATE):
            self._step = 1
        elif columns and columns[0].type.is_time:
            self._step = dtypes.DAY_MICROSECONDS
        self._steps: set[int] = set()

    def add(self, router: Router, rows: pa.RecordBatch) -> None:
        if not len(rows):
            return
        positions = positions_of(router, rows) if self._has_axis else np.zeros(1, np.int64)
        lowest, highest = int(positions.min()), int(positions.max())
        self._lowest, self._highest = min(self._lowest, lowest), max(self._highest, highest)
        if self._step and lowest // self._step == highest // self._step:
            self._steps.add(lowest // self._step)
        elif self._step:
            self._steps.update(pc.unique(pa.array(positions // self._step)).to_pylist())
        if len(self._steps) > _MAX_DAY_COUNT:
            self._step = 0

    def spans(self, partitions: Sequence[Range]) -> list[Range]:
        """Its parts within these ascending ranges."""
        if not self._has_axis:
            return [WHOLE_TABLE] if partitions and self._lowest <= self._highest else []
        steps = [(each * self._step, (each + 1) * self._step) for each in sorted(self._steps)]
        spans = []
        for lower, upper in steps if self._step else [WHOLE_TABLE]:
            start = bisect_right(partitions, max(lower, self._lowest), key=lambda each: each[1])
            stop = bisect_left(partitions, min(upper, self._highest + 1), key=lambda each: each[0])
            spans += [(max(low, lower), min(high, upper)) for low, high in partitions[start:stop]]
        return spans
