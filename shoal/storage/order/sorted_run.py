"""A sorted run: some of a bucket's chunks, with their rows by user and then by time."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.catalog.schema import Column
from shoal.native.counting_sort import inverse, put, rank, take
from shoal.native.working_arrays import Places, read_only, scratch
from shoal.storage.format.layout import SLOT
from shoal.storage.format.reader import ValueRange
from shoal.storage.order import kernels
from shoal.storage.order.values import Times, Values, is_coded, plain_numbers, times_of, values_of
from shoal.types import arrow

_VALUES_READ_AT_ONCE = 1 << 24


class Chunk(Protocol):
    """Some of a bucket's rows, in any order: of a table's files, or of an input that was streamed."""

    @property
    def identity(self) -> str:
        """Stands for these rows and no others, for good."""

    @property
    def row_count(self) -> int:
        """It may have fewer, if rows have yet to merge."""

    def range(self, column: Column) -> ValueRange: ...

    def read(self, columns: Sequence[Column], encoded: Collection[Column]) -> Mapping[Column, pa.Array]: ...


class Order(NamedTuple):
    offsets: Places  # A slot's rows begin at offsets[slot + 1], so those without an id come first.
    times: Times | None
    untimed_count: int  # of rows that are left out, since their time is NULL


class SortedRun(NamedTuple):
    order: Order
    columns: dict[Column, Values]


def time_order(steps: NDArray[Any], offsets: Places) -> Places | None:
    """The stable order that sorts each user's rows by time, or None if they are sorted already."""
    steps, offsets = read_only(steps), read_only(offsets)
    if not kernels.count_descents(steps, offsets):
        return None
    order = np.arange(len(steps), dtype=np.uint32)
    kernels.sort_short_ranges(steps, offsets, order)
    counts = np.diff(offsets)
    is_long = counts > kernels.MOST_INSERTED_ROWS
    if is_long.any():
        rows = np.flatnonzero(is_long.repeat(counts))
        order[rows] = rows[np.lexsort((steps[rows], np.flatnonzero(is_long).repeat(counts[is_long])))]
    return order


class Sorter:
    """Sorts the rows of some chunks. The same chunks always give the same order, so a column can be added later."""

    def __init__(self, chunks: Sequence[Chunk], time: Column | None) -> None:
        self._chunks = chunks
        keys = [chunk.read([SLOT] if time is None else [SLOT, time], ()) for chunk in chunks]
        self._is_timed = [each[time].is_valid() if time and each[time].null_count else None for each in keys]
        untimed_count = sum(each[time].null_count for each in keys) if time else 0
        slots = [plain_numbers(each) for each in self._timed([each[SLOT] for each in keys])]
        codes = np.concatenate(slots, out=scratch(sum(map(len, slots)), np.int32))
        codes += 1
        self._ranks, starts = rank(codes, int(codes.max(initial=0)) + 1)
        offsets, times = starts.astype(np.uint32), None
        if time is not None:
            times = times_of(list(map(plain_numbers, self._timed([each[time] for each in keys]))))
            times = times._replace(steps=self._sorted(times.steps))
            if (by_time := time_order(times.steps, offsets)) is not None:
                self._ranks = take(inverse(by_time), self._ranks)
                times = times._replace(steps=take(times.steps, by_time))
        self.order = Order(offsets, times, untimed_count)

    def _timed(self, parts: Sequence[pa.Array]) -> list[pa.Array]:
        return [part if kept is None else part.filter(kept) for part, kept in zip(parts, self._is_timed, strict=True)]

    def _sorted(self, values: NDArray[Any]) -> NDArray[Any]:
        return put(values, self._ranks, scratch(len(values), values.dtype))

    def columns(self, wanted: Sequence[Column], labels: Collection[Column]) -> Iterator[tuple[Column, Values]]:
        """Yields each column in the order. Only a few are decoded at once."""
        step = max(_VALUES_READ_AT_ONCE // max(len(self._ranks), 1), 1)
        for first in range(0, len(wanted), step):
            columns = wanted[first : first + step]
            encoded = [each for each in columns if each.type.is_text]
            read = [dict(chunk.read(columns, encoded)) for chunk in self._chunks]
            for column in columns:
                is_label = column in labels or is_coded(arrow.data_type(column.type))
                values = values_of(self._timed([each.pop(column) for each in read]), is_label=is_label)
                is_valid = None if values.is_valid is None else self._sorted(values.is_valid)
                yield column, values._replace(numbers=self._sorted(values.numbers), is_valid=is_valid)
