"""The loops over events. A slot is a dense index, so the join is an array look-up. None of them holds the GIL.

A *span* is a user and a stretch of time, the end excluded. Its totals go to a place of its own, its *target*.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from shoal.native.intrinsics import array_at, pointer, prefetch
from shoal.native.kernel import kernel

Ints = NDArray[np.int32]
Longs = NDArray[np.int64]
Floats = NDArray[np.float64]

SUM, COUNT, MIN, MAX = range(4)
# One compiled kernel takes any number of columns of any type, as a table with these fields for each. The width is
# in bytes; a column without values, as for count(*), has 0, and floats have FLOAT.
ADDRESS, WIDTH, IS_VALID = range(3)
FLOAT = -8
_BLOCK_BITS = 12  # a block's running totals, 32 KB, stay in the core's nearest cache
_BLOCK = 1 << _BLOCK_BITS
_MASK = np.uint32(_BLOCK - 1)
_GUIDE = 1024
_STRIP = 8


@njit(inline="always")
def _combined(total: float, value: float, kind: int) -> float:
    """A minimum or maximum of nothing is NaN."""
    if kind == MIN:
        return value if value < total or np.isnan(total) else total
    if kind == MAX:
        return value if value > total or np.isnan(total) else total
    return total + value


@kernel()
def _fold(totals: Floats, places: Ints, mask: Any, values: Any, rows: Any, is_valid: Any, kind: int) -> None:
    """Folds values into the totals at their places.

    With `rows` None, the values lie beside the places. Numba compiles away the branches on None.
    """
    if kind <= COUNT and not len(is_valid):
        done = 0
        if rows is None:  # what follows these rows is wanted in the next block, and memory is slow to start on it
            coming, width = places.ctypes.data + places.nbytes, 4
            if values is not None:
                coming, width = values.ctypes.data + values.nbytes, values.itemsize
            done = len(places) & -_STRIP
            for strip in range(0, done, _STRIP):
                prefetch(coming + strip * width)
                for step in range(_STRIP):
                    own = np.uint64(strip + step)
                    totals[np.uint32(places[own]) & mask] += 1.0 if values is None else values[own]
        for at in range(done, len(places)):
            value = 1.0 if values is None else values[np.uint32(at if rows is None else rows[at])]
            totals[np.uint32(places[np.uint32(at)]) & mask] += value
        return
    for at in range(len(places)):
        row, place = at if rows is None else rows[at], np.uint32(places[at]) & mask
        if not len(is_valid) or is_valid[row]:
            totals[place] = _combined(totals[place], 1.0 if values is None else values[row], kind)


@kernel()
def _fold_column(
    totals: Floats, places: Ints, mask: Any, column: Longs, first: int, count: int, rows: Any, kind: int
) -> None:
    """Folds `count` rows of a column, from `first` on, into the totals."""
    width = column[WIDTH]
    values = pointer(column[ADDRESS] + first * abs(width))
    is_valid = array_at(pointer(column[IS_VALID] + first), count if column[IS_VALID] else 0, np.bool_)
    if width == 0:
        _fold(totals, places, mask, None, rows, is_valid, kind)
    elif width == 1:
        _fold(totals, places, mask, array_at(values, count, np.int8), rows, is_valid, kind)
    elif width == 2:
        _fold(totals, places, mask, array_at(values, count, np.int16), rows, is_valid, kind)
    elif width == 4:
        _fold(totals, places, mask, array_at(values, count, np.int32), rows, is_valid, kind)
    elif width == 8:
        _fold(totals, places, mask, array_at(values, count, np.int64), rows, is_valid, kind)
    else:
        _fold(totals, places, mask, array_at(values, count, np.float64), rows, is_valid, kind)


@kernel()
def schedule(
    slots: Ints, starts: Longs, targets: Ints, floors: Longs, slot_count: int, keys: Ints, stops: Ints
) -> Longs:
    """Order spans for `sweep`: by block of slots, then by how many batches lie wholly after their start.

    `floors` are the batches' first times, ascending. `stops` gets each span's place in its block, and its target.
    Returns where the spans of each block and number of batches begin. `keys` is working space.
    """
    count, shift = len(floors), 0
    while (floors[-1] - floors[0] + 1) >> shift >= _GUIDE:
        shift += 1
    guide = np.searchsorted(floors, floors[0] + (np.arange(_GUIDE) << shift))  # spares a search for each span
    padded = np.append(floors, floors[-1] + 1)
    edges = np.zeros(((slot_count >> _BLOCK_BITS) + 1) * (count + 1) + 2, np.int64)
    for span in range(len(slots)):
        start = min(max(starts[span], floors[0]), padded[count])
        earlier = guide[np.uint64(start - floors[0]) >> np.uint64(shift)]
        while padded[np.uint64(earlier)] < start:
            earlier += 1
        key = keys[span] = (slots[span] >> _BLOCK_BITS) * (count + 1) + count - earlier
        edges[np.uint64(key + 2)] += 1
    edges = edges.cumsum()
    for span in range(len(slots)):
        key = np.uint32(keys[span] + 1)
        at = np.uint64(edges[key])
        edges[key] += 1
        stops[at, 0], stops[at, 1] = slots[span] & (_BLOCK - 1), targets[span]
    return edges[:-1]


@kernel()
def _first_from(slots: Ints, at: int, slot: int) -> int:
    """Returns the first place from `at` on that has this slot or a later one.

    Walking on from `at` reads only what is wanted next anyway.
    """
    for step in (256, 16, 1):
        while at + step <= len(slots) and slots[np.uint64(at + step - 1)] < slot:
            at += step
    return at


@kernel()
def _hand_over(running: Floats, stops: Ints, totals: Floats, kind: int) -> None:
    if kind <= COUNT:
        for at in range(len(stops)):
            totals[np.uint32(stops[at, 1])] += running[np.uint32(stops[at, 0])]
    else:
        for place, target in stops:
            totals[target] = _combined(totals[target], running[place], kind)


@kernel()
def _add_counts(counts: Longs, running: Floats) -> None:
    for at in range(len(counts)):
        counts[at] += np.int64(running[at])


@kernel()
def sweep(
    batches: Longs, columns: Longs, kinds: Longs, edges: Longs, stops: Ints, totals: Floats, slot_rows: Longs
) -> None:
    """Add to each span the batches that lie wholly after its start, touching an event once however many spans it has.

    Going back in time, a batch is added to a running total for each user, which a span takes when its start is
    reached. `batches`, the newest first, has the address and the length of each one's slots, which ascend. If
    `slot_rows` is not empty, the first aggregate counts rows, and is added to it by slot + 1.
    """
    count, running = len(batches), np.empty(_BLOCK)
    firsts, ends = np.zeros(count, np.int64), np.zeros(count, np.int64)
    for block in range(-1, (len(edges) - 1) // (count + 1)):
        for batch in range(count):
            slots = array_at(pointer(batches[batch, 0]), batches[batch, 1], np.int32)
            firsts[batch], ends[batch] = ends[batch], _first_from(slots, ends[batch], (block + 1) << _BLOCK_BITS)
        if block < 0:  # the rows without an id
            slot_rows[:1] += ends.sum()
            continue
        for aggregate in range(len(kinds) if (ends > firsts).any() else 0):
            kind, own = kinds[aggregate], totals[aggregate]
            running[:] = 0.0 if kind <= COUNT else np.nan
            for batch in range(count):
                first, row_count = firsts[batch], ends[batch] - firsts[batch]
                slots = array_at(pointer(batches[batch, 0] + 4 * first), row_count, np.int32)
                _fold_column(running, slots, _MASK, columns[batch, aggregate], first, row_count, None, kind)
                key = block * (count + 1) + batch + 1
                _hand_over(running, stops[edges[key] : edges[key + 1]], own, kind)
            if aggregate == 0:
                counted = slot_rows[(block << _BLOCK_BITS) + 1 :][:_BLOCK]
                _add_counts(counted, running)


@kernel()
def match(slots: Ints, times: Longs, floor: int, first_of: Ints, spans: Longs, pairs: Ints) -> int:
    """List each row with the target of every span that holds it and starts after `floor`. Returns how many.

    A slot's spans, each a start, an end and a target, begin at first_of[slot + 1]. Whether a row counts cannot be
    predicted, so the loop has no branch on it.
    """
    rows, targets, count = pairs[0], pairs[1], 0
    for row in range(len(slots)):
        at, time = np.uint32(slots[row] + 1), times[row]
        for span in range(np.uint32(first_of[at]), np.uint32(first_of[at + 1])):
            rows[np.uint32(count)], targets[np.uint32(count)] = row, spans[span, 2]
            count += (floor < spans[span, 0]) & (spans[span, 0] <= time) & (time < spans[span, 1])
    return count


@kernel()
def add_pairs(rows: Ints, targets: Ints, columns: Longs, first: int, count: int, kinds: Longs, totals: Floats) -> None:
    """The rows are numbered from `first`, and there are `count` to choose from."""
    for aggregate in range(len(kinds)):
        whole = np.uint32(0xFFFFFFFF)
        _fold_column(totals[aggregate], targets, whole, columns[aggregate], first, count, rows, kinds[aggregate])


@kernel()
def count_fates(
    slots: Ints, targets: Ints, arms: Ints, counts: Floats, slot_rows: Longs, is_assigned: Any, early: Longs
) -> tuple[int, ...]:
    """The rows of users who are unassigned, left out and enrolled; and the sum of each user's largest count.

    The spans have no ends, so a user with more rows than a span holds has earlier ones. `early` counts those by arm.
    """
    most = np.full(len(slot_rows) - 1, -1, np.int32)
    for span in range(len(slots)):
        at, count = np.uint32(slots[span]), np.int32(counts[np.uint32(targets[span])])
        most[at] = max(most[at], count)
        early[np.uint32(arms[span])] += slot_rows[at + np.uint32(1)] > count
    total = assigned = enrolled = largest = 0
    own_rows, own_assigned = slot_rows[1:], is_assigned[1:]
    for slot in range(len(most)):
        rows = own_rows[slot]
        total += rows
        assigned += rows if own_assigned[slot] else 0
        enrolled += rows if most[slot] >= 0 else 0
        largest += int(max(most[slot], 0))
    return total - assigned, assigned - enrolled, enrolled, largest


@kernel()
def find_spans(
    slots: Ints, starts: Longs, ends: Longs, targets: Ints, first_of: Ints, known: Longs, into: Ints
) -> None:
    """Writes, at each span's target, the target of the equal known span, or -1. `known` is laid out as for `match`."""
    for span in range(len(slots)):
        found, slot = -1, np.uint32(slots[span] + 1)
        for at in range(np.uint32(first_of[slot]), np.uint32(first_of[slot + 1])):
            found = known[at, 2] if (known[at, 0] == starts[span]) & (known[at, 1] == ends[span]) else found
        into[np.uint32(targets[span])] = found


@kernel()
def copy_known(known: NDArray[Any], sources: Ints, totals: Floats) -> None:
    for target in range(len(sources)):
        if sources[target] >= 0:
            totals[target] = known[np.uint32(sources[target])]


@kernel()
def cut_overlaps(slots: Ints, starts: Longs, ends: Longs) -> Longs:
    """Returns starts that leave out what a user's earlier spans cover. The spans are in order of slot and start."""
    cut, covered = starts.copy(), 0
    for span in range(len(slots)):
        if span and slots[span] == slots[span - 1]:
            cut[span] = max(starts[span], covered)
        covered = max(cut[span], ends[span])
    return cut
