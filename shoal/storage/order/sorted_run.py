"""A sorted run: some of a bucket's chunks, with their rows by user and then by time."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.catalog.schema import Column
from shoal.native.counting_sort import inverse, put, rank, take
from shoal.native.working_arrays import Mask, Places, read_only, scratch
from shoal.storage.format.layout import SLOT
from shoal.storage.format.reader import ValueRange
from shoal.storage.order import kernels
from shoal.storage.order.values import Times, Values, is_coded, joined, narrowed, plain_numbers, values_of
from shoal.types import arrow

_VALUES_READ_AT_ONCE = 1 << 24
_SPARE_SLOTS = 8  # Offsets have room for one more slot in so many, since padding them costs each query a copy.


class Chunk(Protocol):
    """Some of a bucket's rows, in any order: of a table's files, or of an input that was streamed."""

    @property
    def identity(self) -> str:
        """Stands for these rows and no others, for good. Rows that are never cached need none."""

    @property
    def row_count(self) -> int:
        """It may have fewer, if rows have yet to merge."""

    def range(self, column: Column) -> ValueRange: ...

    def read(self, columns: Sequence[Column], encoded: Collection[Column]) -> Mapping[Column, pa.Array]: ...


class Order(NamedTuple):
    offsets: Places  # A slot's rows begin at offsets[slot + 1], so those without an id come first.
    times: Times | None
    untimed_count: int  # of rows that are left out, since their time is NULL
    passed_over: NDArray[Any] | None = None  # in no order: the steps of the rows of users who were not wanted


class SortedRun(NamedTuple):
    order: Order
    columns: dict[Column, Values]


def time_order(steps: NDArray[Any], offsets: Places) -> Places | None:
    """The stable order that sorts each user's rows by time, or None if they are sorted already."""
    is_earlier = scratch(len(steps) + 1, np.bool_, 0)  # than the same user's row before it
    np.less(steps[1:], steps[:-1], out=is_earlier[1:-1])
    is_earlier[offsets] = False
    if not is_earlier.any():
        return None
    order = np.arange(len(steps), dtype=np.uint32)
    kernels.sort_short_ranges(read_only(steps), read_only(offsets), order)
    counts = np.diff(offsets)
    is_long = counts > kernels.MOST_INSERTED_ROWS
    if is_long.any():
        rows = np.flatnonzero(is_long.repeat(counts))
        order[rows] = rows[np.lexsort((steps[rows], np.flatnonzero(is_long).repeat(counts[is_long])))]
    return order


class Sorter:
    """Sorts the rows of some chunks. The same chunks always give the same order, so a column can be added later.

    A run that will be used only once can be given `is_wanted`, by slot + 1.
    """

    def __init__(
        self,
        chunks: Sequence[Chunk],
        time: Column | None,
        columns: Sequence[Column],
        slot_count: int,
        is_wanted: Mask | None,
    ) -> None:
        self._chunks, self._is_kept = chunks, is_wanted is None
        step = max(_VALUES_READ_AT_ONCE // max(sum(chunk.row_count for chunk in chunks), 1), 1)
        self._groups = [columns[first : first + step] for first in range(0, len(columns), step)] or [[]]
        self._read = self._read_columns([SLOT, *filter(None, [time]), *self._groups[0]])
        slots = [plain_numbers(read[SLOT]) for read in self._read]
        self._edges = np.cumsum([0, *map(len, slots)]).tolist()
        # Rows are sorted by slot + 1. Two more codes put those of unwanted users, and those without a time, at the end.
        unwanted = slot_count + slot_count // _SPARE_SLOTS + 1
        codes = joined(slots, np.uint32)
        codes += 1
        if is_wanted is not None:
            codes = take(np.where(is_wanted, np.arange(len(is_wanted), dtype=np.uint32), unwanted), codes)
        times = [] if time is None else [read[time] for read in self._read]
        if any(each.null_count for each in times):
            codes[~joined(list(map(arrow.validity, times)), np.bool_)] = unwanted + 1
        self._ranks, starts = rank(codes, unwanted + 2)
        self._wanted_count, timed_count = starts[-3:-1].tolist()
        others = None if is_wanted is None else np.zeros(timed_count - self._wanted_count, np.int8)
        self.order = Order(starts[:-2], None, len(codes) - timed_count, others)
        if times:
            self._sort_by_time(times, timed_count)
        # Other columns are needed only of the wanted rows. The rest all go to one spare place.
        np.minimum(self._ranks, self._wanted_count, out=self._ranks)

    def _read_columns(self, columns: Sequence[Column]) -> list[dict[Column, pa.Array]]:
        encoded = [each for each in columns if each.type.is_text]
        return [dict(chunk.read(list(dict.fromkeys(columns)), encoded)) for chunk in self._chunks]

    def _sort_by_time(self, parts: Sequence[pa.Array], timed_count: int) -> None:
        numbers = list(map(plain_numbers, parts))
        dtype = np.result_type(np.int32, *{each.dtype for each in numbers})
        every = self._place(numbers, scratch(len(self._ranks), dtype))[:timed_count]
        first, last = (every.min().item(), every.max().item()) if timed_count else (0, 0)
        times = Times(every[: self._wanted_count], 0, 1, first, last)
        times = narrowed(times) if self._is_kept else times
        if (by_time := time_order(times.steps, self.order.offsets)) is not None:
            others = np.arange(self._wanted_count, len(self._ranks), dtype=np.uint32)
            self._ranks = take(np.concatenate([inverse(by_time), others]), self._ranks)
            times = times._replace(steps=take(times.steps, by_time))
        passed_over = None if self._is_kept else every[self._wanted_count :]
        self.order = self.order._replace(times=times, passed_over=passed_over)

    def _place(self, parts: Sequence[NDArray[Any]], into: NDArray[Any]) -> NDArray[Any]:
        for values, (first, end) in zip(parts, pairwise(self._edges), strict=True):
            put(values, self._ranks[first:end], into)
        return into

    def _sorted(self, parts: Sequence[NDArray[Any]], dtype: np.dtype[Any]) -> NDArray[Any]:
        return self._place(parts, scratch(self._wanted_count + 1, dtype))[:-1]

    def columns(self, labels: Collection[Column]) -> Iterator[tuple[Column, Values]]:
        """Yields each column in the order. Only a few are decoded at once."""
        for columns in self._groups:
            read, self._read = self._read or self._read_columns(columns), []
            for column in columns:
                is_label = column in labels or is_coded(arrow.data_type(column.type))
                parts = [each.pop(column) for each in read]
                yield column, values_of(parts, self._sorted, is_label=is_label, narrows=self._is_kept)
