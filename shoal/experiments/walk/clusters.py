"""Adds a bucket's users' values up by cell and cluster."""

from collections.abc import Sequence

import numpy as np

from shoal.experiments.enrolment.row_selection import Keyed
from shoal.experiments.enrolment.segments import Division
from shoal.experiments.stats.cluster_totals import USER_COUNT, ClusterTotals, require_room
from shoal.experiments.stats.moments import ABSENT
from shoal.native.working_arrays import Floats, Longs, Mask, Places


class ClusterAdder:
    def __init__(self, clusters: Keyed, divisions: Sequence[Division], metric_count: int) -> None:
        first_cells = np.cumsum([0, *(len(each.cells) for each in divisions)])
        cells = [
            first + each.cell_codes.searchsorted(each.codes)
            for first, each in zip(first_cells, divisions, strict=False)
        ]
        width = max(len(clusters.keys), 1)
        used, entries = np.unique(np.array(cells) * width + clusters.codes, return_inverse=True)
        require_room(len(used), metric_count)
        self._entries: Longs = entries.reshape(len(divisions), -1)  # by division and enrolment
        self._of_block = self._entries
        totals = np.zeros((len(used), metric_count, USER_COUNT + 1))
        self.result = ClusterTotals(used // width, clusters.keys.take(used % width), totals)

    def begin(self, block: slice, targets: Places) -> None:
        self._of_block = np.empty_like(self._entries[:, block])
        self._of_block[:, targets] = self._entries[:, block]

    def add(self, metric: int, variables: Sequence[Floats], is_out: Mask | None) -> None:
        """The variables are by target. An absent denominator is 1 for each user."""
        kept = slice(None) if is_out is None else ~is_out
        totals = self.result.totals[:, metric]
        for entries in self._of_block[:, kept]:
            counts = np.bincount(entries, minlength=len(totals))
            totals[:, USER_COUNT] += counts
            for at, values in enumerate(variables):
                totals[:, at] += counts if values is ABSENT else np.bincount(entries, values[kept], len(totals))
