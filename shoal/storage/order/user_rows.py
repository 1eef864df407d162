"""The rows of chosen users, merged from a bucket's sorted runs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.catalog.schema import Column
from shoal.native.counting_sort import take
from shoal.native.lanes import LANES
from shoal.native.working_arrays import Longs, Places, narrowest_integers, read_only, scratch
from shoal.storage.order import kernels
from shoal.storage.order.sorted_run import Order, SortedRun, time_order
from shoal.storage.order.values import Times, Values, common_dictionary, is_coded
from shoal.types import arrow

EARLIEST, LATEST = -(2**61), 2**61  # times far enough from the integers' ends that a window can be added


def search(times: Times | None, firsts: Places, ends: Places, bounds: Longs | int, shift: int = 0) -> Places:
    """Finds each range's first row at or after its bound plus `shift`."""
    if isinstance(bounds, int):
        if times is None or not times.first < bounds + shift <= times.last:
            return firsts if bounds + shift <= (0 if times is None else times.first) else ends
        bounds = np.array([bounds])
    assert times is not None
    found = scratch(len(firsts), np.uint32)
    kernels.search(read_only(times.steps), firsts, ends, read_only(bounds), shift - times.origin, times.unit, found)
    return found


def cut(times: Times, firsts: Places, ends: Places, bounds: Longs) -> Places:
    """Finds, by range and bound, the first row at or after that bound. The bounds ascend."""
    edges = scratch((len(firsts), len(bounds)), np.uint32)
    kernels.cut(read_only(times.steps), firsts, ends, -((times.origin - bounds) // times.unit), edges)
    return edges


def _with_slots(run: SortedRun, slot_count: int) -> SortedRun:
    """The dictionary may have grown since the run was sorted."""
    offsets = run.order.offsets[: slot_count + 2]
    if len(offsets) < slot_count + 2:
        offsets = np.concatenate([offsets, np.full(slot_count + 2 - len(offsets), offsets[-1])])
    return run._replace(order=run.order._replace(offsets=offsets))


def _no_rows(columns: Sequence[Column]) -> SortedRun:
    def nothing(kind: pa.DataType) -> Values:
        return Values(np.zeros(0, np.int8), None, pa.nulls(1, kind) if is_coded(kind) else None)

    order = Order(np.zeros(2, np.uint32), Times(np.zeros(0, np.int8), 0, 1, 0, 0), 0)
    return SortedRun(order, {column: nothing(arrow.data_type(column.type)) for column in columns})


def count_before(run: SortedRun, bound: int) -> int:
    """Counts the rows of all users that are earlier than a time, with those that were passed over."""
    offsets, times, _, others = run.order
    if times is None or not times.first < bound <= times.last:
        is_after = bound > (0 if times is None else times.last)
        return int(offsets[-1]) + (0 if others is None else len(others)) if is_after else 0
    step = -((times.origin - bound) // times.unit)
    return sum(int(np.count_nonzero(each < step)) for each in (times.steps, others) if each is not None)


def _common_axis(every: Sequence[Times]) -> Times | None:
    """How merged times are written. It is the way of the largest run if all fit, which spares converting that."""
    if not every:
        return None
    largest = max(every, key=lambda times: len(times.steps))
    first, last = min(each.first for each in every), max(each.last for each in every)
    unit = math.gcd(*(part for each in every for part in (each.unit, each.origin - largest.origin)))
    dtype = narrowest_integers((first - largest.origin) // unit, (last - largest.origin) // unit)
    return Times(np.zeros(0, np.promote_types(dtype, largest.steps.dtype)), largest.origin, unit, first, last)


class MergedRuns:
    """All of a bucket's runs. Their times must be integers on one axis."""

    def __init__(self, runs: Sequence[SortedRun], columns: Sequence[Column], slot_count: int) -> None:
        runs = [run for run in runs if run.order.offsets[-1]] or [_no_rows(columns)]
        runs = sorted(runs, key=lambda run: run.order.times.first if run.order.times else 0)
        self.runs = [_with_slots(run, slot_count) for run in runs]
        self.slot_count = slot_count
        self.axis = _common_axis([run.order.times for run in self.runs if run.order.times])
        self._dictionaries: dict[Column, tuple[pa.Array, list[NDArray[Any]] | None]] = {}

    def rows_before(self, index: int) -> int:
        """Counts the rows of the users before one, who is given as slot + 1."""
        return sum(int(run.order.offsets[index]) for run in self.runs)

    def dictionary(self, column: Column) -> tuple[pa.Array, list[NDArray[Any]] | None]:
        """The dictionary of all runs, and each run's new codes, or None if they all have that dictionary."""
        if column not in self._dictionaries:
            [first, *others] = every = [run.columns[column].dictionary for run in self.runs]
            assert first is not None
            is_shared = all(map(first.equals, others))
            self._dictionaries[column] = (first, None) if is_shared else common_dictionary(every)
        return self._dictionaries[column]

    def ranges(self, indexes: Places, since: int, until: int) -> list[tuple[Places, Places]]:
        """For each run, the rows of these users, who are given as slot + 1, from `since` to before `until`."""
        found = []
        for (offsets, times, *_), _ in self.runs:
            firsts, ends = take(offsets, indexes), take(offsets[1:], indexes)
            firsts = search(times, firsts, ends, since)
            found.append((firsts, search(times, firsts, ends, until)))
        return found

    def count_rows(self, indexes: Places, since: int, until: int) -> int:
        if not len(indexes):
            return 0
        return sum(int((ends - firsts).sum()) for firsts, ends in self.ranges(indexes, since, until))


class UserRows(ABC):
    """Users' rows in order of time. A user's begin at `offsets[user]`. Columns are fetched when they are asked for."""

    offsets: Places
    times: Times | None

    @abstractmethod
    def column(self, column: Column, *, marks_nulls: bool = True) -> Values:
        """A sum has no need of `marks_nulls`, since a NULL's number is 0."""


class RowsInPlace(UserRows):
    """The rows of all users from one slot + 1 up to another, where they lie in a bucket's only run."""

    def __init__(self, run: SortedRun, first: int, end: int) -> None:
        offsets, times, *_ = run.order
        self._columns, self._rows = run.columns, slice(int(offsets[first]), int(offsets[end]))
        self.offsets = offsets[first : end + 1] - offsets[first]
        self.times = None if times is None else times._replace(steps=times.steps[self._rows])

    def column(self, column: Column, *, marks_nulls: bool = True) -> Values:
        numbers, is_valid, dictionary, is_finite = self._columns[column]
        return Values(numbers[self._rows], None if is_valid is None else is_valid[self._rows], dictionary, is_finite)


class GatheredRows(UserRows):
    """Only the rows of the chosen users, one after another. Users are slot + 1, ascending, and may repeat."""

    def __init__(self, merged: MergedRuns, indexes: Places, since: int = EARLIEST, until: int = LATEST) -> None:
        self._merged = merged
        firsts, ends = (np.array(each) for each in zip(*merged.ranges(indexes, since, until), strict=True))
        self.offsets = np.zeros(len(indexes) + 1, np.uint32)
        np.cumsum((ends - firsts).sum(axis=0, dtype=np.uint32), out=self.offsets[1:])
        # Only the stretch of each run that holds these users is looked at, or converted.
        lows = firsts[:, :1]
        self._stretches = list(map(slice, lows[:, 0].tolist(), ends[:, -1].tolist()))
        self._firsts, self._ends = firsts - lows, ends - lows
        self._by_time: Places | None = None
        self.times = self._merge_times()

    def _merge_times(self) -> Times | None:
        if (axis := self._merged.axis) is None:
            return None
        every = [run.order.times for run in self._merged.runs if run.order.times]

        def steps(at: int, stretch: slice) -> NDArray[Any]:
            own = every[at]
            if (own.origin, own.unit) == (axis.origin, axis.unit):
                return own.steps[stretch]
            if own.unit == axis.unit and own.steps.dtype == axis.steps.dtype:
                # The sum fits the type, so it comes out right even if the shift itself does not.
                shift = np.int64((own.origin - axis.origin) // axis.unit).astype(axis.steps.dtype)
                shifted = scratch(stretch.stop - stretch.start, shift.dtype)
                np.add(own.steps[stretch], shift, out=shifted)
                return shifted
            return own._replace(origin=(own.origin - axis.origin) // axis.unit, unit=own.unit // axis.unit).at(stretch)

        merged = self._gather(steps, axis.steps.dtype)
        if any(later.first < earlier.last for earlier, later in pairwise(every)):
            self._by_time = time_order(merged, self.offsets)
        return axis._replace(steps=merged if self._by_time is None else take(merged, self._by_time))

    def _gather(self, part_of: Callable[[int, slice], NDArray[Any]], dtype: np.dtype[Any]) -> NDArray[Any]:
        parts = [part_of(at, stretch).astype(dtype, copy=False) for at, stretch in enumerate(self._stretches)]
        row_count = int(self.offsets[-1])
        into = scratch(row_count + LANES, f"u{dtype.itemsize}")
        addresses, lengths = np.array([[each.ctypes.data for each in parts], list(map(len, parts))], np.int64)
        kernels.gather(addresses, lengths, self._firsts, self._ends, into)
        gathered = into[:row_count].view(dtype)
        return gathered if self._by_time is None else take(gathered, self._by_time)

    def column(self, column: Column, *, marks_nulls: bool = True) -> Values:
        every = [run.columns[column] for run in self._merged.runs]
        dictionary, new_codes = (None, None) if every[0].dictionary is None else self._merged.dictionary(column)
        if new_codes is None:
            dtype = np.result_type(*(each.numbers for each in every))
            numbers = self._gather(lambda at, stretch: every[at].numbers[stretch], dtype)
        else:
            numbers = self._gather(
                lambda at, stretch: new_codes[at].take(every[at].numbers[stretch]), new_codes[0].dtype
            )

        def validity(at: int, stretch: slice) -> NDArray[np.bool_]:
            own = every[at]
            return np.ones(len(own.numbers[stretch]), np.bool_) if own.is_valid is None else own.is_valid[stretch]

        has_nulls = marks_nulls and any(each.is_valid is not None for each in every)
        is_valid = self._gather(validity, np.dtype(np.bool_)) if has_nulls else None
        is_finite = all(each.is_finite for each in every) or bool(np.isfinite(numbers).all())
        return Values(numbers, is_valid, dictionary, is_finite)


def all_rows(merged: MergedRuns) -> UserRows:
    if len(merged.runs) == 1:
        return RowsInPlace(merged.runs[0], 0, merged.slot_count + 1)
    return GatheredRows(merged, np.arange(merged.slot_count + 1, dtype=np.uint32))
