"""Tablets are not stored one by one. They are worked out from partitions, entries and placements."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shoal.catalog.state import State, rows_of
from shoal.catalog.values import Rows, Table

TABLET = np.dtype(
    [("id", "i8"), ("partition_id", "i8"), ("bucket", "i8"), ("backend", "i8"), ("rows", "i8"), ("bytes", "i8")]
)
LOCATION = np.dtype([("table_id", "i8"), ("partition_id", "i8"), ("bucket", "i8")])


class Tablets:
    """The tablets of one frozen state. `Snapshot` says what each question means."""

    def __init__(self, state: State) -> None:
        self._state = state

    @cached_property
    def ranges(self) -> tuple[NDArray[np.int64], ...]:
        """For each partition of a live table: its last tablet's id, its own id, and its table's."""
        ranges, dropped = self._state.tablet_ranges.scan(), self._state.dropped.scan()
        ranges = ranges[~np.isin(ranges["table_id"], dropped["id"])]
        return tuple(ranges[field].astype(np.int64) for field in ("last_tablet_id", "partition_id", "table_id"))

    def of_table(self, table: Table, partitions: Rows, placement: NDArray[np.int64]) -> Rows:
        partition_ids = partitions["id"].astype(np.int64)
        sizes = partitions["buckets"].astype(np.int64)
        starts = sizes.cumsum() - sizes
        tablets = np.zeros(int(sizes.sum()), TABLET)
        tablets["partition_id"] = partition_ids.repeat(sizes)
        tablets["bucket"] = np.arange(len(tablets)) - starts.repeat(sizes)
        tablets["id"] = tablets["partition_id"] + 1 + tablets["bucket"]
        tablets["backend"] = placement[tablets["bucket"] % table.buckets]
        rowsets = rows_of(self._state.rowsets, table.id)

        def add(field: str, entries: Rows, sign: int) -> None:
            entry_partitions = rowsets["partition_id"][_index_in(rowsets["id"], entries["rowset_id"])]
            at = _index_in(partition_ids, entry_partitions)
            entries, at = entries[at >= 0], at[at >= 0]  # the others are of dropped partitions
            np.add.at(tablets[field], starts[at] + entries["bucket"], sign * entries[field].astype(np.int64))

        stored = rows_of(self._state.entries, table.id)
        add("rows", stored, 1)
        add("bytes", stored, 1)
        add("rows", rows_of(self._state.deleted, table.id), -1)
        return tablets

    def locate(self, tablet_ids: ArrayLike) -> Rows:
        ids = np.atleast_1d(np.asarray(tablet_ids, np.int64))
        last_ids, partition_ids, table_ids = self.ranges
        found = np.zeros(len(ids), LOCATION)
        at = last_ids.searchsorted(ids)
        inside = at < len(last_ids)
        inside[inside] = partition_ids[at[inside]] < ids[inside]
        at = at[inside]
        found["table_id"][inside], found["partition_id"][inside] = table_ids[at], partition_ids[at]
        found["bucket"][inside] = ids[inside] - partition_ids[at] - 1
        return found

    def on_backend(self, backend: int) -> NDArray[np.int64]:
        pages = (self._state.placements.layout.join(*page) for page in self._state.placements.pages())
        placed = np.concatenate([self._state.placements.scan(b"", b"")] + [p[p["backend"] == backend] for p in pages])
        last_ids, partition_ids, table_ids = self.ranges
        tables = self._state.tables.scan()
        tables = tables[tables["id"].astype(np.int64).searchsorted(table_ids)]
        owners = np.where(tables["group_id"] > 0, tables["group_id"], tables["id"]).astype(np.int64)
        placed_owners = placed["owner_id"].astype(np.int64)
        first = placed_owners.searchsorted(owners)
        ranges, nth = _expand(placed_owners.searchsorted(owners, "right") - first)
        buckets = placed["bucket"][first[ranges] + nth].astype(np.int64)
        # A partition with more buckets than its table repeats the table's placement.
        period = tables["buckets"][ranges].astype(np.int64)
        pairs, lap = _expand(-((partition_ids[ranges] + buckets - last_ids[ranges]) // period))
        return np.sort(partition_ids[ranges[pairs]] + 1 + buckets[pairs] + lap * period[pairs])

    def counts_by_table(self, table_ids: NDArray[np.int64]) -> NDArray[np.int64]:
        last_ids, partition_ids, owners = self.ranges
        tablets = np.bincount(table_ids.searchsorted(owners), last_ids - partition_ids, len(table_ids))
        return tablets.astype(np.int64)

    def counts_by_backend(self, table_ids: NDArray[np.int64]) -> dict[int, int]:
        tables, placed = self._state.tables.scan(), self._state.placements.scan()
        tables = tables[np.isin(tables["id"], table_ids)]
        owner_ids = np.where(tables["group_id"] > 0, tables["group_id"], tables["id"])
        owners, places = np.unique(owner_ids, return_inverse=True)
        placed = placed[np.isin(placed["owner_id"], owners)]
        per_bucket = np.bincount(places, self.counts_by_table(table_ids) / tables["buckets"], len(owners))
        backends, places = np.unique(placed["backend"], return_inverse=True)
        counts = np.bincount(places, per_bucket[owners.searchsorted(placed["owner_id"])])
        return dict(zip(backends.tolist(), counts.round().astype(np.int64).tolist(), strict=True))


def _index_in(haystack: NDArray[np.integer], needles: NDArray[np.integer]) -> NDArray[np.intp]:
    """Where each needle is in an unsorted array of distinct ids, or -1."""
    if not len(haystack):
        return np.full(len(needles), -1)
    haystack, needles = haystack.astype(np.int64), needles.astype(np.int64)
    order = haystack.argsort()
    at = order[np.minimum(haystack.searchsorted(needles, sorter=order), len(order) - 1)]
    return np.where(haystack[at] == needles, at, -1)


def _expand(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Every pair (i, n) with n < counts[i], as two arrays."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
