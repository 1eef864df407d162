"""Which assignment rows are of the same enrolment, and which of their values it takes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.editlog.errors import InputError
from shoal.experiments.enrolment import kernels
from shoal.experiments.enrolment.row_selection import Chosen, Coded
from shoal.experiments.planning.timeline import Timeline
from shoal.native.counting_sort import take
from shoal.native.working_arrays import Ints, Longs, read_only, scratch
from shoal.storage.order.user_rows import LATEST
from shoal.types.identifiers import fold_header


def periods_of(slots: Ints, experiments: Coded, times: Longs, timeline: Timeline) -> tuple[NDArray[Any], int]:
    """Numbers the rows of a switchback by their experiment and period, and says how many numbers that takes."""
    assert timeline.switchback is not None
    order = np.lexsort((times, experiments.codes, slots))
    gaps = np.diff(times[order])
    is_same_unit = (np.diff(slots[order]) == 0) & (np.diff(experiments.codes[order]) == 0)
    if (is_same_unit & (gaps > 0) & (gaps < timeline.switchback // timeline.tick_microseconds)).any():
        raise InputError(
            "A unit has assignments that are closer together than --switchback. Give each row the time at which its "
            "period began; or, if the events have a column for the period, name that as a second --unit instead."
        )
    starts, numbers = np.unique(times, return_inverse=True)
    used, codes = np.unique(experiments.codes.astype(np.int64) * len(starts) + numbers, return_inverse=True)
    return codes.astype(np.int32), len(used)


class Repeats:
    """Which rows are the same user in the same experiment. Mostly none are, and then every row stands for itself."""

    def __init__(
        self, slots: Ints, experiments: NDArray[Any], experiment_count: int, groups: Coded, times: Longs
    ) -> None:
        self.rows: Chosen = None  # one of each enrolment's
        self.starts = self._times = times
        self.row_counts: Ints | None = None
        self.is_in_two_groups = np.zeros(0, np.bool_)
        given, unseen = (read_only(slots), read_only(experiments)), np.full(experiment_count, -1, np.int32)
        if not kernels.has_repeats(*given, unseen.copy()):
            return
        self._owners = scratch(len(slots), np.uint32)
        count = kernels.number_enrolments(*given, unseen, np.zeros(len(unseen), np.uint32), self._owners)
        folded = [fold_header(name or "") for name in groups.names]
        own_groups = groups.codes
        if len(set(folded)) < len(folded):  # Two spellings are one group.
            own_groups = np.unique(folded, return_inverse=True)[1].astype(own_groups.dtype)[own_groups]
        self.rows, self.row_counts = scratch(count, np.uint32), np.zeros(count, np.int32)
        self.starts, self.is_in_two_groups = scratch(count, np.int64, LATEST), np.zeros(count, np.bool_)
        kernels.reduce_repeats(
            self._owners,
            read_only(own_groups),
            read_only(times),
            self.rows,
            self.row_counts,
            self.starts,
            self.is_in_two_groups,
        )

    def smallest(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns each enrolment's value from its earliest row. On a tie the smallest value wins."""
        if self.rows is None:
            return values
        [earliest] = np.nonzero(self._times == take(self.starts, self._owners))
        owners, candidates = self._owners[earliest], values[earliest]
        chosen = np.empty(len(self.rows), values.dtype)
        chosen[owners] = candidates
        np.fmin.at(chosen, owners, candidates)
        return chosen
