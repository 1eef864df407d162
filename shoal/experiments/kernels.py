"""The loops over rows. A slot is a dense index, so the join is an array look-up. None of them holds the GIL."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Times = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

TWO_GROUPS = -1
EVENT_FATES = ("used", "null_id", "unassigned_user", "user_left_out", "before_assignment", "after_window")
USED, NULL_ID, UNASSIGNED, LEFT_OUT, BEFORE, AFTER = range(len(EVENT_FATES))
COUNT, MEAN_X, MEAN_Y, SQUARES_X, SQUARES_Y, PRODUCTS = range(6)


@njit(nogil=True, cache=True)
def enrol(
    order: Ints, slots: Ints, experiments: Ints, groups: Ints, times: Times, experiment_count: int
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


@njit(nogil=True, cache=True)
def match_single(
    slots: Ints, times: NDArray[np.integer], window: int, enrolment_of: Ints, start_of: Times, pairs: Ints, tally: Times
) -> int:
    """List each event row that counts, with its enrolment, where no user has more than one. Returns their number.

    The tables are indexed by slot + 1. Without an enrolment, one holds minus the event's fate, and the other a start
    after every event. Whether a row counts cannot be predicted, so the loop has no branch on it.
    """
    pair_rows, pair_enrolments = pairs[0], pairs[1]
    count = null_ids = unassigned = left_out = started = 0
    for row in range(len(slots)):
        at = np.uint32(slots[row] + 1)
        enrolment, elapsed = enrolment_of[at], times[row] - start_of[at]
        pair_rows[np.uint32(count)], pair_enrolments[np.uint32(count)] = row, enrolment
        count += bool(np.uint64(elapsed) < np.uint64(window))
        started += elapsed >= 0
        unassigned += enrolment == -UNASSIGNED
        left_out += enrolment == -LEFT_OUT
        null_ids += at == 0
    tally[USED] += count
    tally[NULL_ID] += null_ids
    tally[UNASSIGNED] += unassigned
    tally[LEFT_OUT] += left_out
    tally[BEFORE] += len(slots) - null_ids - unassigned - left_out - started
    tally[AFTER] += started - count
    return count


@njit(nogil=True, cache=True)
def match_several(
    slots: Ints,
    times: NDArray[np.integer],
    window: int,
    first_of: Ints,
    fate_of: Ints,
    starts: Times,
    pairs: Ints,
    tally: Times,
) -> int:
    """As `match_single`, for users in several experiments. A user's enrolments start at first_of[slot + 1]."""
    pair_rows, pair_enrolments = pairs[0], pairs[1]
    count = 0
    for row in range(len(slots)):
        at = np.uint32(slots[row] + 1)
        fate, count_before = fate_of[at], count
        for enrolment in range(first_of[at], first_of[at + 1]):
            elapsed = times[row] - starts[np.uint32(enrolment)]
            pair_rows[np.uint32(count)], pair_enrolments[np.uint32(count)] = row, enrolment
            count += bool(np.uint64(elapsed) < np.uint64(window))
            fate = max(fate, BEFORE + (elapsed >= 0))
        tally[USED if count > count_before else fate] += 1
    return count


@njit(nogil=True, cache=True)
def add_ones(enrolments: Ints, totals: Floats) -> None:
    for enrolment in enrolments:
        totals[np.uint32(enrolment)] += 1


@njit(nogil=True, cache=True)
def add_values(values: NDArray[np.number], rows: Ints, enrolments: Ints, totals: Floats) -> None:
    for pair in range(len(rows)):
        totals[np.uint32(enrolments[pair])] += values[np.uint32(rows[pair])]


@njit(nogil=True, cache=True)
def keep_extremes(values: NDArray[np.number], rows: Ints, enrolments: Ints, totals: Floats, sign: float) -> None:
    """The largest value if the sign is 1, the smallest if it is -1. Totals start as NaN."""
    for pair in range(len(rows)):
        value = values[rows[pair]]
        if not sign * value <= sign * totals[enrolments[pair]]:
            totals[enrolments[pair]] = value


@njit(nogil=True, cache=True)
def cell_moments_of_one(x: Floats, cells: Ints, cell_count: int) -> Floats:
    """`cell_moments` without a denominator, which is most metrics and half the work."""
    moments = np.zeros((cell_count, 6))
    counts, first, sums = np.zeros(cell_count, np.int64), np.zeros(cell_count), np.zeros(cell_count)
    for user in range(len(x)):
        cell, value = np.uint32(cells[user]), x[user]
        if not np.isnan(value):
            if counts[cell] == 0:
                first[cell] = value
            counts[cell] += 1
            sums[cell] += value - first[cell]
    for at in range(cell_count):
        moments[at, COUNT], moments[at, MEAN_X] = counts[at], first[at] + sums[at] / max(counts[at], 1)
    for user in range(len(x)):
        cell = np.uint32(cells[user])
        if not np.isnan(x[user]):
            moments[cell, SQUARES_X] += (x[user] - moments[cell, MEAN_X]) ** 2
    return moments


@njit(nogil=True, cache=True)
def cell_moments(x: Floats, y: Floats, cells: Ints, cell_count: int) -> Floats:
    """The count, means and centred sums of squares and products of each cell, for a ratio of x to y.

    Values are taken relative to their cell's first, so a constant has a variance of exactly zero.
    """
    moments = np.zeros((cell_count, 6))
    first = np.zeros((cell_count, 2))
    for user in range(len(x)):
        cell, u, v = np.uint32(cells[user]), x[user], y[user]
        if not (np.isnan(u) or np.isnan(v)):
            if moments[cell, COUNT] == 0:
                first[cell, 0], first[cell, 1] = u, v
            moments[cell, COUNT] += 1
            moments[cell, MEAN_X] += u - first[cell, 0]
            moments[cell, MEAN_Y] += v - first[cell, 1]
    for at in range(cell_count):
        moments[at, MEAN_X] = first[at, 0] + moments[at, MEAN_X] / max(moments[at, COUNT], 1)
        moments[at, MEAN_Y] = first[at, 1] + moments[at, MEAN_Y] / max(moments[at, COUNT], 1)
    for user in range(len(x)):
        cell = np.uint32(cells[user])
        u, v = x[user] - moments[cell, MEAN_X], y[user] - moments[cell, MEAN_Y]
        if not (np.isnan(u) or np.isnan(v)):
            moments[cell, SQUARES_X] += u * u
            moments[cell, SQUARES_Y] += v * v
            moments[cell, PRODUCTS] += u * v
    return moments
