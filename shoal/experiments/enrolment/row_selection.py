"""Chosen rows of a bucket's assignments or users, in slot order, read out one column at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.catalog.schema import Column
from shoal.editlog.errors import InputError
from shoal.experiments.enrolment import kernels
from shoal.experiments.evaluation.expression import not_finite
from shoal.native.counting_sort import take
from shoal.native.working_arrays import Floats, Ints, Longs, Places, read_only, scratch
from shoal.storage.format.layout import SLOT
from shoal.storage.order.user_rows import UserRows
from shoal.storage.order.values import Values, values_of
from shoal.types import arrow

MAX_LABEL_COUNT = 10_000
_FEW_LABELS = 256  # up to here, carrying unused ones along is cheaper than finding them

Chosen = Places | None  # None is for all


def chosen_of(values: NDArray[Any], chosen: Chosen) -> NDArray[Any]:
    return values if chosen is None else take(values, chosen)


class Coded(NamedTuple):
    codes: NDArray[Any]  # ascending with the value; NULL has the last
    names: list[str | None]  # by code, ending with None

    def take(self, chosen: Chosen) -> "Coded":
        return Coded(chosen_of(self.codes, chosen), self.names)

    def spread(self, by_code: Sequence[int]) -> Longs:
        """Gives each row the number that goes with its code."""
        return np.array(by_code, np.int64).take(self.codes)


class Keyed(NamedTuple):
    """As `Coded`, for values that are too many to be Python's."""

    codes: Ints  # ascending with the value; NULL has the one past the last
    keys: pa.Array


def check_label_count(count: int, column: str) -> None:
    if count > MAX_LABEL_COUNT:
        raise InputError(f"Column {column} has over {MAX_LABEL_COUNT:,} different values. Is it the right column?")


class SelectedRows:
    """It is also the `Inputs` of a condition on these rows."""

    def __init__(self, rows: UserRows, columns: Sequence[Column], chosen: Chosen = None) -> None:
        self._rows, self._chosen = rows, chosen
        self._columns = {column.name: column for column in columns}
        self.row_count = int(rows.offsets[-1]) if chosen is None else len(chosen)
        self.by_value: dict[object, tuple[pa.Array, Values]] = {}

    def take(self, chosen: Places) -> "SelectedRows":
        own = chosen if self._chosen is None else take(self._chosen, chosen)
        return SelectedRows(self._rows, list(self._columns.values()), own)

    def values(self, name: str) -> Values:
        values = self._rows.column(self._columns[name])
        return values if self._chosen is None else values.take(self._chosen)

    def arrow(self, name: str) -> pa.Array:
        return self.values(name).to_arrow(self._columns[name].type)

    def slots(self) -> Ints:
        return self.values(SLOT.name).numbers.astype(np.int32, copy=False)

    def finite(self, column: Column) -> Values:
        values = self.values(column.name)
        if not values.is_finite and not np.isfinite(values.numbers).all():
            raise not_finite(column.name)
        return values

    def floats(self, column: Column) -> Floats:
        """Returns the column as floats, with NaN for NULL."""
        return self.finite(column).floats()

    def _coded(self, column: Column) -> tuple[NDArray[Any], pa.Array]:
        values = self.values(column.name)
        if values.dictionary is None:  # It is also computed on.
            values = values_of([values.to_arrow(column.type)], is_label=True)
        return values.numbers, values.dictionary

    def labels(self, column: Column) -> Coded:
        codes, dictionary = self._coded(column)
        if len(dictionary) > _FEW_LABELS:
            used = np.union1d(codes, len(dictionary) - 1)
            check_label_count(len(used) - 1, column.name)
            codes, dictionary = used.searchsorted(codes).astype(np.int16), dictionary.take(used)
        return Coded(codes, arrow.as_text(dictionary).to_pylist())

    def keyed(self, columns: Sequence[Column]) -> Keyed:
        """Joins these columns into one key. It is NULL if any part is NULL or empty."""
        parts = (arrow.as_text(self.arrow(column.name)) for column in columns)
        texts = arrow.joined_key([pc.if_else(pc.equal(part, ""), None, part) for part in parts])
        keys = pc.unique(texts).drop_null().sort()
        return Keyed(pc.index_in(texts, value_set=keys).fill_null(len(keys)).to_numpy(), keys)

    def among(self, column: Column, names: Sequence[str]) -> "SelectedRows":
        codes, dictionary = self._coded(column)
        wanted = set(names)
        is_wanted = np.array([text in wanted for text in arrow.as_text(dictionary).to_pylist()])
        if is_wanted[:-1].all() and codes.max(initial=0) < len(dictionary) - 1:
            return self
        chosen = scratch(len(codes) + 1, np.uint32)
        return self.take(chosen[: kernels.choose(read_only(codes), is_wanted, chosen)])


class Paired(NamedTuple):
    """Rows that are numbered by the pair of codes that each has."""

    codes: Ints
    counts: Longs  # of rows, by code; some may be 0
    firsts_and_seconds: tuple[Longs, Longs]  # of the pairs with rows, in the order of their codes

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return list(zip(*(each.tolist() for each in self.firsts_and_seconds), strict=True))


def pair_up(first: NDArray[Any], first_count: int, second: NDArray[Any], seconds: range) -> Paired:
    """Gives each row one code for its two. Where few of the possible pairs can occur, the codes have no gaps."""
    if first_count * len(seconds) > max(len(first), 1 << 16):
        numbers = first.astype(np.int64) * len(seconds) + second - seconds.start
        used, dense, counts = np.unique(numbers, return_inverse=True, return_counts=True)
        codes = dense.astype(np.int32)
    else:
        codes, counts = scratch(len(first), np.int32), np.zeros(first_count * len(seconds), np.int64)
        kernels.count_pairs(read_only(first), read_only(second), seconds.start, len(seconds), codes, counts)
        used = np.flatnonzero(counts)
    firsts, own_seconds = np.divmod(used, len(seconds))
    return Paired(codes, counts, (firsts, own_seconds + seconds.start))
