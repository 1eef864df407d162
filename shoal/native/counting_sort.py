"""Stable sorts of small non-negative integers, in linear time."""

import numpy as np
from numpy.typing import NDArray

from shoal.native.kernel import kernel


@kernel()
def counting_sort(codes: NDArray[np.int32], code_count: int) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """The order that sorts the codes, and where each code starts in it, with the end as a last entry."""
    starts = np.zeros(code_count + 2, np.int64)
    for code in codes:
        starts[code + 2] += 1
    for code in range(code_count):
        starts[code + 2] += starts[code + 1]
    order = np.empty(len(codes), np.int32)
    for row in range(len(codes)):
        order[starts[codes[row] + 1]] = row
        starts[codes[row] + 1] += 1
    return order, starts[:-1]


def slot_order(slots: NDArray[np.int32]) -> NDArray[np.integer]:
    """Returns the order that sorts rows by slot. Rows without a slot, which is -1, come first."""
    code_count = int(slots.max()) + 2
    if code_count > 16 * len(slots):  # These are a few rows of a large dictionary.
        return slots.argsort(kind="stable")
    return counting_sort(slots + 1, code_count)[0]
