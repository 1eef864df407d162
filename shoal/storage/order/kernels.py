"""The loops that sort, search and copy users' rows. A user's rows are a range, from a first row to an excluded end."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.native.intrinsics import array_at, pointer
from shoal.native.kernel import kernel
from shoal.native.lanes import LANES, copy_lanes, count_lanes_below
from shoal.native.working_arrays import Longs, Places

MOST_INSERTED_ROWS = 128  # Sorting by insertion is quadratic, so longer ranges are left to another sort.


@kernel()
def sort_short_ranges(steps: NDArray[Any], offsets: Places, order: Places) -> None:
    """Sorts each short range of `order` by the steps that it points at. Ties stay as they are."""
    for user in range(len(offsets) - 1):
        first, end = np.int64(offsets[user]), np.int64(offsets[user + 1])
        if end - first > MOST_INSERTED_ROWS:
            continue
        for at in range(first + 1, end):
            row, place = order[at], at
            while place > first and steps[order[place - 1]] > steps[row]:
                order[place] = order[place - 1]
                place -= 1
            order[place] = row


@kernel()
def search(
    steps: NDArray[Any], firsts: Places, ends: Places, bounds: Longs, shift: int, unit: int, found: Places
) -> None:
    """Finds each range's first row whose `step * unit` is at least its bound plus `shift`. One bound may serve all."""
    bound = np.int64(0)
    for at in range(len(firsts)):
        first, count = np.int64(firsts[at]), np.int64(ends[at]) - np.int64(firsts[at])
        if at < len(bounds):
            bound = bounds[at] + shift
            if unit != 1:
                bound = (bound + unit - 1) // unit
        below = count_lanes_below(steps, first, count, bound)
        if below == LANES:
            while count > LANES:
                half = count >> 1
                first += half * (steps[np.uint64(first + half - 1)] < bound)
                count -= half
            below = count_lanes_below(steps, first, count, bound)
        found[at] = first + below


@kernel()
def cut(steps: NDArray[Any], firsts: Places, ends: Places, bounds: Longs, edges: Places) -> None:
    """Finds in every range the first row whose step is at least each of some ascending bounds."""
    for at in range(len(firsts)):
        row, end = np.int64(firsts[at]), np.int64(ends[at])
        for bound in range(len(bounds)):
            below = count_lanes_below(steps, row, end - row, bounds[bound])
            while below == LANES:
                row += LANES
                below = count_lanes_below(steps, row, end - row, bounds[bound])
            edges[at, bound] = row + below


@kernel()
def gather(addresses: Longs, lengths: Longs, firsts: Places, ends: Places, into: NDArray[Any]) -> None:
    """Copies ranges of several arrays of the type of `into`, which has LANES to spare. Ranges are by array and user."""
    to = np.int64(0)
    for user in range(firsts.shape[1]):
        for source in range(len(addresses)):
            values = array_at(pointer(addresses[source]), lengths[source], into.dtype)
            first, end = np.int64(firsts[source, user]), np.int64(ends[source, user])
            copy_lanes(values, first, into, to)
            row = first + LANES
            while row < end:
                copy_lanes(values, row, into, to + row - first)
                row += LANES
            to += end - first
