"""Where whole clusters of users were assigned, a cluster is the unit, and every metric is a ratio of its totals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shoal.editlog.errors import InputError
from shoal.experiments.stats.moments import Measurer, Moments
from shoal.native.working_arrays import Floats, Longs

USER_COUNT = 4  # A total's place, after those of the four variables of `moments`.
MAX_TOTAL_COUNT = 20_000_000  # of clusters times metrics


class ClusterTotals(NamedTuple):
    """There is an entry for each cell and cluster with users. A cluster's users may lie in many buckets."""

    cells: Longs
    keys: pa.Array
    totals: Floats  # by entry, metric and variable

    def take(self, entries: Longs) -> "ClusterTotals":
        return ClusterTotals(self.cells[entries], self.keys.take(entries), self.totals[entries])


def require_room(entry_count: int, metric_count: int) -> None:
    if entry_count * metric_count > MAX_TOTAL_COUNT:
        raise InputError(
            f"--cluster takes up to {MAX_TOTAL_COUNT:,} clusters times metrics, counted again for each split. "
            "Use fewer metrics, or if the events have the cluster's id, name that as --unit."
        )


def combined(parts: Sequence[ClusterTotals]) -> ClusterTotals:
    """Adds up the entries of the same cell and cluster, and sorts them by cell."""
    encoded = pa.concat_arrays([each.keys for each in parts]).dictionary_encode()
    cells, totals = np.concatenate([each.cells for each in parts]), np.concatenate([each.totals for each in parts])
    numbers = cells * len(encoded.dictionary) + encoded.indices.to_numpy()
    order = numbers.argsort(kind="stable")
    [firsts] = np.nonzero(np.diff(numbers[order], prepend=-1))
    require_room(len(firsts), totals.shape[1])
    keys = encoded.take(order[firsts]).dictionary_decode()
    return ClusterTotals(cells[order[firsts]], keys, np.add.reduceat(totals[order], firsts) if len(firsts) else totals)


def moments_of(clusters: ClusterTotals, cell_count: int, width: int, variable_counts: Sequence[int]) -> Moments:
    """The moments over each cell's clusters, which are sorted by cell. A metric has two variables, or four."""
    measurer = Measurer(cell_count, len(variable_counts), width)
    for metric, count in enumerate(variable_counts):
        has_users = clusters.totals[:, metric, USER_COUNT] > 0
        edges = clusters.cells[has_users].searchsorted(np.arange(cell_count + 1)).astype(np.uint32)
        variables = np.ascontiguousarray(clusters.totals[has_users, metric, :count].T)
        measurer.add(metric, list(variables), edges[:-1], edges[1:])
    return measurer.finish()
