"""A view's rowsets lie in its table's partitions and carry their versions. So whether it has every load can be seen."""

import numpy as np

from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Rows, Table


def uncovered(snapshot: Snapshot, table: Table, view_id: int, partitions: Rows) -> Rows:
    """Those with rows whose view rowsets do not run, without a gap, from the first load to the present version."""
    if not len(base := snapshot.rowsets(table, partitions)):
        return partitions[:0]
    own = snapshot.rowsets(table._replace(id=view_id), partitions)
    ids, firsts = np.unique(base["partition_id"], return_index=True)
    own = own[np.isin(own["partition_id"], ids)]
    places = ids.searchsorted(own["partition_id"])
    starts = np.maximum(own["first_version"], base["first_version"][firsts][places]).astype(np.int64)
    counts = np.bincount(places, np.maximum(own["last_version"].astype(np.int64) - starts + 1, 0), len(ids))
    loaded = np.sort(partitions[np.isin(partitions["id"], ids)], order="id")
    return loaded.compress(counts != loaded["version"] - base["first_version"][firsts] + 1)
