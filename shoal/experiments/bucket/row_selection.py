"""Chosen rows of some row groups, read out one column at a time as an array for all of them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.catalog.schema import Column
from shoal.editlog.errors import InputError
from shoal.experiments.bucket.formula import not_finite
from shoal.experiments.kernels import assignment_kernels
from shoal.experiments.kernels.event_kernels import Floats, Ints, Longs
from shoal.native.working_arrays import scratch
from shoal.storage.cache.columns import SortableText, Vector, as_table
from shoal.storage.format.layout import SLOT
from shoal.storage.format.writer import ROW_GROUP_ROWS
from shoal.types import arrow

MAX_LABEL_COUNT = 10_000
_FEW_LABELS = 256  # up to here, carrying unused ones along is cheaper than finding them
_EVERY_ROW = np.arange(ROW_GROUP_ROWS, dtype=np.int32)

Share = tuple[dict[Column, Vector], Ints]  # a row group's columns, and the numbers of the rows chosen from it


class Coded(NamedTuple):
    codes: Ints  # ascending with the value; NULL has the last
    names: list[str | None]  # by code, ending with None

    def take(self, chosen: slice | NDArray[np.integer]) -> "Coded":
        return Coded(self.codes[chosen], self.names)


def check_label_count(count: int, column: str) -> None:
    if count > MAX_LABEL_COUNT:
        raise InputError(f"Column {column} has over {MAX_LABEL_COUNT:,} different values. Is it the right column?")


def _indexes(vector: Vector) -> NDArray[Any]:
    """Returns each row's index into the vector's labels. A NULL's index is one past them."""
    encoded = vector.encoded
    indexes = encoded.indices.fill_null(len(encoded.dictionary)) if vector.null_count else encoded.indices
    return arrow.raw_values(indexes, f"i{indexes.type.byte_width}")


def every_row(columns: dict[Column, Vector]) -> Share:
    count = len(columns[SLOT].array)
    return columns, _EVERY_ROW[:count] if count <= len(_EVERY_ROW) else np.arange(count, dtype=np.int32)


def rows_among(columns: dict[Column, Vector], column: Column, names: Sequence[str]) -> Share:
    indexes, wanted = _indexes(columns[column]), set(names)
    is_wanted = np.array([*(text in wanted for _, text in columns[column].labels), False])
    chosen = scratch(len(indexes) + 1, np.int32)
    return columns, chosen[: assignment_kernels.choose(indexes, is_wanted, chosen)]


class SelectedRows:
    def __init__(self, shares: Iterable[Share]) -> None:
        self.shares = [share for share in shares if len(share[1])]
        self._edges = np.cumsum([0, *(len(chosen) for _, chosen in self.shares)]).tolist()

    def __len__(self) -> int:
        return int(self._edges[-1])

    def _each(self, column: Column, into: NDArray[Any]) -> Iterator[tuple[Vector, Ints, NDArray[Any]]]:
        for at, (columns, chosen) in enumerate(self.shares):
            yield columns[column], chosen, into[self._edges[at] : self._edges[at + 1]]

    def take(self, ascending: NDArray[np.integer]) -> "SelectedRows":
        parts = np.split(ascending, ascending.searchsorted(self._edges[1:-1])) if self.shares else []
        return SelectedRows(
            (columns, chosen[part - first])
            for (columns, chosen), part, first in zip(self.shares, parts, self._edges, strict=False)
        )

    def numbers(self, column: Column, dtype: Any) -> NDArray[Any]:
        numbers = scratch(len(self), dtype)
        for vector, chosen, into in self._each(column, numbers):
            if not vector.is_finite:
                raise not_finite(column.name)
            assignment_kernels.gather(vector.numbers, chosen, into)
        return numbers

    def nulls(self, column: Column) -> NDArray[np.bool_]:
        nulls = np.zeros(len(self), np.bool_)
        for vector, chosen, into in self._each(column, nulls):
            if vector.null_count:
                into[:] = ~vector.is_valid()[chosen]
        return nulls

    def floats(self, column: Column) -> Floats:
        """Returns the column as floats, with NaN for NULL."""
        return np.where(self.nulls(column), np.nan, self.numbers(column, np.float64))

    def table(self, columns: Sequence[Column]) -> pa.Table:
        taken = [{each: Vector(own[each].array.take(chosen)) for each in columns} for own, chosen in self.shares]
        return as_table(taken, columns)

    def labels(self, column: Column) -> Coded:
        codes = scratch(len(self), np.int32)
        parts = [(_indexes(vector), vector.labels, rows, into) for vector, rows, into in self._each(column, codes)]
        used: set[SortableText] = set()
        for indexes, labels, chosen, _ in parts:
            is_many = len(labels) > _FEW_LABELS
            used.update(compress(labels, np.bincount(indexes[chosen]).tolist()) if is_many else labels)
            check_label_count(len(used), column.name)
        ranks = {label: rank for rank, label in enumerate(sorted(used))}
        for indexes, labels, chosen, into in parts:
            by_index = np.array([*(ranks.get(label, 0) for label in labels), len(ranks)], np.int32)
            assignment_kernels.recode(indexes, chosen, by_index, into)
        return Coded(codes, [*(text for _, text in ranks), None])


class Paired(NamedTuple):
    """Rows that are numbered by the pair of codes that each has."""

    codes: Ints
    counts: NDArray[np.int64]  # of rows, by code; some may be 0
    firsts_and_seconds: tuple[Longs, Longs]  # of the pairs with rows, in the order of their codes

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return list(zip(*(each.tolist() for each in self.firsts_and_seconds), strict=True))


def pair_up(first: Ints, first_count: int, second: Ints, second_count: int) -> Paired:
    """Gives each row one code for its two.

    Where few of the possible pairs can occur, they are numbered without gaps.
    """
    if first_count * second_count > max(len(first), 1 << 16):
        used, dense, counts = np.unique(first * np.int64(second_count) + second, False, True, True)
        codes = dense.astype(np.int32)
    else:
        codes = scratch(len(first), np.int32)
        counts = assignment_kernels.count_pairs(first, second, second_count, first_count * second_count, codes)
        used = np.flatnonzero(counts)
    return Paired(codes, counts, np.divmod(used, second_count))
