"""The loops over events. Each enrolment has a range of rows, in order of time, from a first to an excluded end.

A result goes to the enrolment's *target*, a place that puts it beside the others of its cell.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.native.intrinsics import least_of
from shoal.native.kernel import kernel
from shoal.native.lanes import LANES, count_lanes_below, sum_lanes
from shoal.native.working_arrays import Floats, Ints, Longs, Mask, Places
from shoal.types.dtypes import DAY_MICROSECONDS

_LONG_AGO = 10**7 * DAY_MICROSECONDS  # Adding it makes any time positive, and so quicker to divide.


@kernel()
def add_up(values: NDArray[Any], firsts: Places, ends: Places, targets: Places, totals: Floats) -> None:
    for at in range(len(firsts)):
        row, end = np.int64(firsts[at]), np.int64(ends[at])
        total = sum_lanes(values, row, end - row)
        while row + LANES < end:
            row += LANES
            total += sum_lanes(values, row, end - row)
        totals[targets[at]] = total


@kernel()
def run_up(values: NDArray[Any], running: Ints) -> None:
    """Gives each row the sum of those before it. Such a sum may wrap around, and a difference of two is still right."""
    total = running[0] = 0
    for row in range(len(values)):
        total += values[row]
        running[row + 1] = total


@kernel()
def subtract_ends(running: Ints, firsts: Places, ends: Places, targets: Places, totals: Floats) -> None:
    for at in range(len(firsts)):
        totals[targets[at]] = np.int32(running[ends[at]] - running[firsts[at]])


@kernel()
def mark_new_days(steps: NDArray[Any], origin: int, unit: int, is_new: Mask) -> None:
    """Marks the rows whose time, in microseconds, is on another day in UTC than that of the row before."""
    shift, before = np.uint64(origin + _LONG_AGO), np.uint64(0)
    for row in range(len(steps)):
        day = (np.uint64(steps[row] * unit) + shift) // np.uint64(DAY_MICROSECONDS)
        is_new[row], before = day != before, day


@kernel()
def count_days(running: Ints, firsts: Places, ends: Places, targets: Places, totals: Floats) -> None:
    """`running` counts the rows that begin a day. A range's first row begins one of its days in any case."""
    for at in range(len(firsts)):
        second = min(np.uint32(firsts[at] + 1), ends[at])
        totals[targets[at]] = running[ends[at]] - running[second] + np.int32(second - firsts[at])


@kernel()
def select(is_selected: Mask, ranks: Places, rows: Places) -> int:
    """Lists the selected rows, and for each row how many of them come before it. Both arrays have one entry more."""
    count = np.uint32(0)
    for row in range(len(is_selected)):
        ranks[row], rows[count] = count, row
        count = np.uint32(count + is_selected[row])
    ranks[len(is_selected)] = count
    return int(count)


@kernel()
def find_first_meeting(codes: Ints, meets: Mask, conditions: Ints, firsts: Places, ends: Places, rows: Places) -> None:
    """Finds each range's first row that meets its own condition, or else its end. `meets` is by condition and code."""
    for at in range(len(firsts)):
        row, end = np.int64(firsts[at]), np.int64(ends[at])
        while row < end and not meets[conditions[at], codes[row]]:
            row += 1
        rows[at] = row


@kernel()
def link_equal_codes(codes: Places, latest: Ints, previous: Ints) -> None:
    """Finds for each row the nearest one before it with the same code. `latest` has a -1 for each code."""
    for row in range(len(codes)):
        previous[row] = latest[codes[row]]
        latest[codes[row]] = row


@kernel()
def count_distinct(previous: Ints, firsts: Places, ends: Places, targets: Places, totals: Floats) -> None:
    """A value is new to a range if the row that last had it lies before the range."""
    for at in range(len(firsts)):
        row = first = np.int64(firsts[at])
        end = np.int64(ends[at])
        count = count_lanes_below(previous, row, end - row, first)
        while row + LANES < end:
            row += LANES
            count += count_lanes_below(previous, row, end - row, first)
        totals[targets[at]] = count


@kernel()
def find_extremes(values: NDArray[Any], firsts: Places, ends: Places, is_largest: bool, rows: Places) -> None:
    """Finds the row with each range's least or greatest value. No range is empty."""
    for at in range(len(firsts)):
        best: Any = np.uint64(firsts[at])
        for row in range(best, np.uint64(ends[at])):
            is_better = values[row] > values[best] if is_largest else values[row] < values[best]
            best = row if is_better else best
        rows[at] = best


@kernel()
def find_funnels(times: Longs, rows: Places, ends: Places, limit: int, targets: Places, totals: Floats) -> None:
    """`rows` and `ends` have each enrolment's range for each step. `rows` is used up.

    From a given first event it is best to take each further step as early as possible. A later first event can only
    move those steps on, so no range is walked twice.
    """
    step_count = rows.shape[1]
    for at in range(len(rows)):
        is_done, step = False, 1
        while step and not is_done and rows[at, 0] < ends[at, 0]:
            began = time = times[rows[at, 0]]
            rows[at, 0] += 1
            step = 1
            while 0 < step < step_count:
                while rows[at, step] < ends[at, step] and times[rows[at, step]] <= time:
                    rows[at, step] += 1
                if rows[at, step] == ends[at, step]:
                    step = 0  # No later beginning can reach this step either.
                else:
                    time = times[rows[at, step]]
                    step += 1
            is_done = step == step_count and time - began <= limit
        totals[targets[at]] = is_done


@kernel(fastmath=True)
def count_covered(firsts: Places, ends: Places) -> int:
    """Counts the rows in any range, where a user's ranges follow each other and end alike. Floats need no branch."""
    count, reached = 0.0, float(ends[-1])
    for at in range(len(firsts) - 1, -1, -1):
        # Going backwards, the rows from `reached` on have been counted, or are of later users.
        end = least_of(reached, float(ends[np.uint64(at)]))
        reached = least_of(reached, float(firsts[np.uint64(at)]))
        count += end - reached
    return int(count)


@kernel()
def add_by_code(codes: Places, values: NDArray[np.int8], totals: Longs) -> None:
    for at in range(len(codes)):
        totals[codes[at]] += values[at]
