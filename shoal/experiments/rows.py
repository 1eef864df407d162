"""Chosen rows of some row groups, read out one column at a time as an array for all of them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from catalog.schema import Column
from editlog.errors import InputError
from shoal.experiments import row_kernels
from shoal.experiments.formula import not_finite
from shoal.experiments.kernels import Floats, Ints
from shoal.experiments.memory import scratch
from shoal.storage import types
from shoal.storage.file_format import SLOT
from shoal.storage.file_writer import ROW_GROUP_ROWS
from shoal.storage.vectors import Vector, as_table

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


def as_text(values: pa.Array) -> pa.Array:
    text = values.cast(pa.string())
    return (
        pc.replace_substring_regex(text, r"( 00:00:00)?\.000000$", "") if pa.types.is_timestamp(values.type) else text
    )


def _dictionary_form(vector: Vector) -> tuple[NDArray[Any], pa.Array]:
    """Indexes into distinct values. A NULL's index is one past them."""
    encoded = vector.array if pa.types.is_dictionary(vector.array.type) else vector.array.dictionary_encode()
    indexes = encoded.indices.fill_null(len(encoded.dictionary)) if vector.null_count else encoded.indices
    return types.raw_values(indexes, f"i{indexes.type.byte_width}"), encoded.dictionary


def every_row(columns: dict[Column, Vector]) -> Share:
    return columns, _EVERY_ROW[: len(columns[SLOT].array)]


def rows_among(columns: dict[Column, Vector], column: Column, names: Sequence[str]) -> Share:
    indexes, values = _dictionary_form(columns[column])
    is_wanted = np.append(types.as_mask(pc.is_in(as_text(values), value_set=types.text_array(names))), False)
    chosen = scratch(len(indexes) + 1, np.int32)
    return columns, chosen[: row_kernels.choose(indexes, is_wanted, chosen)]


class Rows:
    def __init__(self, shares: Iterable[Share]) -> None:
        self.shares = [share for share in shares if len(share[1])]
        self._edges = np.cumsum([0, *(len(chosen) for _, chosen in self.shares)]).tolist()

    def __len__(self) -> int:
        return int(self._edges[-1])

    def _each(self, column: Column, into: NDArray[Any]) -> Iterator[tuple[Vector, Ints, NDArray[Any]]]:
        for at, (columns, chosen) in enumerate(self.shares):
            yield columns[column], chosen, into[self._edges[at] : self._edges[at + 1]]

    def take(self, ascending: NDArray[np.integer]) -> "Rows":
        parts = np.split(ascending, ascending.searchsorted(self._edges[1:-1])) if self.shares else []
        return Rows(
            (columns, chosen[part - first])
            for (columns, chosen), part, first in zip(self.shares, parts, self._edges, strict=False)
        )

    def numbers(self, column: Column, dtype: Any) -> NDArray[Any]:
        numbers = scratch(len(self), dtype)
        for vector, chosen, into in self._each(column, numbers):
            if not vector.is_finite:
                raise not_finite(column.name)
            row_kernels.gather(vector.numbers, chosen, into)
        return numbers

    def nulls(self, column: Column) -> NDArray[np.bool_]:
        nulls = np.zeros(len(self), np.bool_)
        for vector, chosen, into in self._each(column, nulls):
            if vector.null_count:
                into[:] = ~vector.is_valid()[chosen]
        return nulls

    def floats(self, column: Column) -> Floats:
        """NULL is NaN."""
        return np.where(self.nulls(column), np.nan, self.numbers(column, np.float64))

    def table(self, columns: Sequence[Column]) -> pa.Table:
        taken = [{each: Vector(own[each].array.take(chosen)) for each in columns} for own, chosen in self.shares]
        return as_table(taken, columns)

    def labels(self, column: Column) -> Coded:
        codes = scratch(len(self), np.int32)
        forms = [(*_dictionary_form(vector), chosen, into) for vector, chosen, into in self._each(column, codes)]
        used = [
            np.flatnonzero(np.bincount(indexes[chosen], minlength=len(values) + 1)[:-1])
            if len(values) > _FEW_LABELS
            else slice(len(values))
            for indexes, values, chosen, _ in forms
        ]
        kind = types.arrow_type(column.type)
        seen = [form[1] if isinstance(at, slice) else form[1].take(at) for form, at in zip(forms, used, strict=True)]
        all_seen = pa.concat_arrays([each.cast(kind) for each in seen] or [pa.nulls(0, kind)])
        distinct = all_seen.unique()
        check_label_count(len(distinct), column.name)
        distinct = distinct.take(pc.array_sort_indices(distinct))
        ranks, first = types.raw_values(pc.index_in(all_seen, value_set=distinct), np.int32), 0
        for (indexes, values, chosen, into), at, own in zip(forms, used, seen, strict=True):
            by_index = np.full(len(values) + 1, len(distinct), np.int32)
            by_index[at] = ranks[first : first + len(own)]
            first += len(own)
            row_kernels.recode(indexes, chosen, by_index, into)
        return Coded(codes, [*as_text(distinct).to_pylist(), None])


class Paired(NamedTuple):
    """Rows by their two codes."""

    codes: Ints
    counts: NDArray[np.int64]  # of rows, by code; some may be 0
    pairs: list[tuple[int, int]]  # those with rows, in the order of their codes


def pair_up(first: Ints, first_count: int, second: Ints, second_count: int) -> Paired:
    """Where few of the possible pairs can occur, they are numbered without gaps."""
    if first_count * second_count > max(len(first), 1 << 16):
        used, dense, counts = np.unique(first * np.int64(second_count) + second, False, True, True)
        codes = dense.astype(np.int32)
    else:
        codes = scratch(len(first), np.int32)
        counts = row_kernels.count_pairs(first, second, second_count, first_count * second_count, codes)
        used = np.flatnonzero(counts)
    return Paired(codes, counts, [divmod(pair, second_count) for pair in used.tolist()])
