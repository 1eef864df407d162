"""The loops over assignment rows, which are in slot order. numpy could do most, but would widen every code first."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.native.kernel import kernel
from shoal.native.working_arrays import Ints, Longs, Mask, Places


@kernel()
def choose(codes: NDArray[Any], is_wanted: Mask, rows: Places) -> int:
    """Lists the rows whose code is wanted, and returns their number. `rows` has room for one more than all."""
    count = 0
    for row in range(len(codes)):
        rows[np.uint32(count)] = row
        count += is_wanted[np.uint32(codes[row])]
    return count


@kernel()
def has_repeats(slots: Ints, experiments: NDArray[Any], last_slots: Ints) -> bool:
    """Whether a user has two rows in one experiment. `last_slots` has a -1 for each experiment."""
    for row in range(len(slots)):
        experiment = np.uint32(experiments[row])
        if last_slots[experiment] == slots[row]:
            return True
        last_slots[experiment] = slots[row]
    return False


@kernel()
def number_enrolments(slots: Ints, experiments: NDArray[Any], last_slots: Ints, latest: Places, owners: Places) -> int:
    """Gives the rows of one user in one experiment the same number, and returns how many numbers that took."""
    count = 0
    for row in range(len(slots)):
        experiment = np.uint32(experiments[row])
        is_new = last_slots[experiment] != slots[row]
        known = np.int64(latest[experiment])
        owners[row] = latest[experiment] = known + is_new * (count - known)  # A branch here cannot be predicted.
        last_slots[experiment] = slots[row]
        count += is_new
    return count


@kernel()
def reduce_repeats(
    owners: Places, groups: NDArray[Any], times: Longs, rows: Places, counts: Ints, starts: Longs, is_torn: Mask
) -> None:
    """Finds for each enrolment one of its rows, their number, their earliest time, and whether their groups differ."""
    for row in range(len(owners)):
        rows[owners[row]] = row
    for row in range(len(owners)):
        at = owners[row]
        counts[at] += 1
        starts[at] = min(starts[at], times[row])
        is_torn[at] |= groups[row] != groups[rows[at]]


@kernel()
def count_pairs(first: NDArray[Any], second: NDArray[Any], origin: int, width: int, pairs: Ints, counts: Longs) -> None:
    """Numbers each row's pair of codes, and counts the rows of each number. The second codes begin at `origin`."""
    for row in range(len(first)):
        pairs[row] = first[row] * width + second[row] - origin
    for row in range(len(first)):
        counts[np.uint32(pairs[row])] += 1
