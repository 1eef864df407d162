"""The loops over assignment rows. numpy could do most, but would first widen every index to 64 bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.experiments.kernels.event_kernels import Ints, Longs
from shoal.native.kernel import kernel

TWO_GROUPS = -1
_MAX_SEEN_WORDS = 8


@kernel()
def choose(indexes: NDArray[Any], is_wanted: NDArray[np.bool_], rows: Ints) -> int:
    """List the rows whose value is wanted, and return their number. `rows` has room for one more than all."""
    count = 0
    for row in range(len(indexes)):
        rows[np.uint32(count)] = row
        count += is_wanted[np.uint32(indexes[row])]
    return count


@kernel()
def gather(values: NDArray[Any], rows: Ints, into: NDArray[Any]) -> None:
    for at in range(len(rows)):
        into[at] = values[np.uint32(rows[at])]


@kernel()
def recode(indexes: NDArray[Any], rows: Ints, codes: Ints, into: Ints) -> None:
    for at in range(len(rows)):
        into[at] = codes[np.uint32(indexes[np.uint32(rows[at])])]


@kernel()
def mark(slots: Ints, is_marked: NDArray[np.bool_]) -> None:
    """Marks each slot that occurs. `is_marked` is indexed by slot + 1."""
    for slot in slots:
        is_marked[np.uint32(slot + 1)] = True


@kernel()
def may_repeat(slots: Ints, experiments: Ints, slot_count: int, experiment_count: int) -> bool:
    """Returns False only if no user has two rows in one experiment. Past 512 experiments, some share a bit."""
    shift = 0
    while 8 << shift < min(experiment_count, 64 * _MAX_SEEN_WORDS):
        shift += 1
    seen, repeats = np.zeros(slot_count << shift, np.uint8), 0
    for row in range(len(slots)):
        at = np.uint64((np.int64(slots[row]) << shift) + (experiments[row] >> 3 & (1 << shift) - 1))
        bit = 1 << (experiments[row] & 7)
        repeats |= seen[at] & bit
        seen[at] |= bit
    return repeats != 0


@kernel()
def enrol(
    order: Ints, slots: Ints, experiments: Ints, groups: Ints, times: Longs, experiment_count: int
) -> tuple[Ints, Ints, Ints]:
    """Reduce assignment rows, visited in slot order, to one enrolment for each user and experiment.

    Returns each row's enrolment, and each enrolment's earliest row and its group, or TWO_GROUPS.
    """
    enrolment_of_row = np.empty(len(order), np.int32)
    earliest_rows = np.empty(len(order), np.int32)
    enrolled_groups = np.empty(len(order), np.int32)
    latest = np.full(experiment_count, -1, np.int32)
    count, first_of_slot, slot = 0, 0, -1
    for row in order:
        if slots[row] != slot:
            slot, first_of_slot = slots[row], count
        at = latest[experiments[row]]
        if at < first_of_slot:
            at = latest[experiments[row]] = count
            earliest_rows[at], enrolled_groups[at] = row, groups[row]
            count += 1
        else:
            if groups[row] != enrolled_groups[at]:
                enrolled_groups[at] = TWO_GROUPS
            if times[row] < times[earliest_rows[at]]:
                earliest_rows[at] = row
        enrolment_of_row[row] = at
    return enrolment_of_row, earliest_rows[:count], enrolled_groups[:count]


@kernel()
def count_pairs(first: Ints, second: Ints, width: int, pair_count: int, pairs: Ints) -> Longs:
    """Number each row's pair of codes, and count the rows of each number."""
    counts = np.zeros(pair_count, np.int64)
    for row in range(len(first)):
        pair = pairs[row] = first[row] * width + second[row]
        counts[np.uint32(pair)] += 1
    return counts


@kernel()
def rank(codes: Ints, firsts: Longs, ranks: Ints) -> None:
    """Where each row goes if rows are sorted by code, given where each code's rows begin."""
    following = firsts.copy()
    for row in range(len(codes)):
        code = np.uint32(codes[row])
        ranks[row] = following[code]
        following[code] += 1
