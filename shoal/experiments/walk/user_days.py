"""Results by day. Most users have no event on a given day, so only the days on which one has any are walked."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.native.counting_sort import places_of, put, rank, take
from shoal.native.working_arrays import Places, scratch

MOST_USER_DAYS = 1 << 20  # A block's days are taken in spans, so that no more totals than this are in memory.


def spans_of(days: range, enrolment_count: int) -> Iterator[range]:
    length = max(MOST_USER_DAYS // enrolment_count, 1)
    return (days[first : first + length] for first in range(0, len(days), length))


class UserDays:
    """The pairs of an enrolment and a day on which it has events. All the time before the span counts as one more day.

    Totals are by day, and have a last entry for a user without events.
    """

    def __init__(self, span: range, edges: Sequence[Places], user_targets: Places) -> None:
        """`edges` has for each source, by enrolment: its first row, where each day begins, and where the last ends."""
        self.span, self._user_count = span, len(user_targets)
        is_active = np.zeros(edges[0].shape, np.bool_)
        is_active.ravel()[:-1] = reduce(np.logical_or, (each.ravel()[:-1] < each.ravel()[1:] for each in edges))
        is_active[:, -1] = False
        width = np.uint32(len(span) + 2)
        self.places = places_of(is_active)  # in the flattened edges
        self.enrolments = self.places // width
        self.targets, starts = rank(self.places - self.enrolments * width, len(span) + 1)
        self._by_day = [slice(*each) for each in pairwise(starts.tolist())]
        self._user_targets = put(
            take(user_targets, self.enrolments), self.targets, scratch(len(self.places), np.uint32)
        )

    def spread(self, totals: NDArray[Any], cap: Any, *, is_so_far: bool) -> Iterator[NDArray[Any]]:
        """Yields every user's value for each day, in one array that is written again. A cap may be by user."""
        idle, active = totals[-1], totals[:-1]
        if cap is not None:
            idle = np.minimum(idle, cap)
            active = np.minimum(active, take(cap, self._user_targets) if np.ndim(cap) else cap)
        values = scratch(self._user_count, totals.dtype)
        for at, own in enumerate(self._by_day):
            if at == 0 or not is_so_far:
                values[:] = idle
            put(active[own], self._user_targets[own], values)
            if at > 0:
                yield values
