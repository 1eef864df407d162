"""A colocate group's dictionary, which gives every key a dense slot within its bucket, for good.

It is a list of immutable segments, each sorted by key within a bucket and cut into small row groups. A look-up reads
only the groups whose key range it needs, so a few new rows cost little however many users there are.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.catalog.edits import AppendDictionary
from shoal.catalog.memory_cache import cached
from shoal.catalog.schema import Column
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Group
from shoal.editlog.errors import InputError
from shoal.recovery.paths import HomePaths
from shoal.recovery.staging import Staging
from shoal.storage.format.layout import NO_SLOT, SLOT
from shoal.storage.format.reader import DataFile, read_footer, read_row_groups
from shoal.storage.format.writer import write_rowset
from shoal.storage.scan.rowsets import plan_scan
from shoal.types.arrow import as_mask, one_array, raw_values

SEGMENT_GROUP_ROWS = 8192
_MAX_RECENT_COUNT = 100_000
_MAX_SLOT_COUNT = 2**31 - 2


def segment_columns(group: Group) -> tuple[Column, Column]:
    return Column(1, "key", group.key_types[0]), SLOT


def segment_groups(entries: pa.Table) -> Iterator[pa.Table]:
    """Cut one bucket's keys and slots, sorted by key, into row groups."""
    return (entries.slice(start, SEGMENT_GROUP_ROWS) for start in range(0, len(entries), SEGMENT_GROUP_ROWS))


@cached(128 << 20, lambda entries, *_: entries[0].nbytes + entries[1].nbytes)
def _read_group(file: DataFile, row_group: int, key: Column) -> tuple[pa.Array, NDArray[np.int32]]:
    [entries] = read_row_groups(file, [row_group], (key, SLOT))
    return one_array(entries[0]), raw_values(one_array(entries[1]), np.int32)


def _candidates(
    file: DataFile, row_groups: Sequence[int], key: Column, ascending: pa.Array
) -> Iterator[tuple[int, int, int]]:
    """The row groups that may hold some of these keys, each with the keys' range. Groups are found by binary search."""
    footer = read_footer(file)
    start = 0
    at = 0

    def highest(row_group: int) -> Any:
        bounds = footer.value_range(row_group, key)
        if bounds is None:  # the keys are too long for statistics, or these slots have none
            return _read_group(file, row_group, key)[0][-1].as_py()
        return bounds[1]

    while start < len(ascending):
        wanted = ascending[start].as_py()
        at = bisect_left(row_groups, True, at, key=lambda each: (top := highest(each)) is None or top >= wanted)
        if at == len(row_groups):
            return
        top = highest(row_groups[at])
        stop = len(ascending) if top is None else bisect_right(ascending, top, start, key=lambda each: each.as_py())
        yield row_groups[at], start, stop
        start, at = stop, at + 1


class RecentKeys:
    """The entries of the small segments that this process has appended, from one version of a dictionary on.

    A stream of small loads then finds them here, instead of in a file for each load. Hold the dictionary's lock.
    """

    def __init__(self) -> None:
        self.slots: dict[object, int] = {}
        self.first_version = 0
        # Keys go in before they are committed, so they hold only while this segment is the dictionary's newest.
        self.newest_segment_id: int | None = None


class Dictionary:
    """The dictionary as of one snapshot. Threads may work on different buckets at once."""

    def __init__(self, paths: HomePaths, snapshot: Snapshot, group: Group, recent: RecentKeys | None = None) -> None:
        """Give `recent` only for a small load: it is searched, and added to, one key at a time."""
        self._snapshot, self._recent = snapshot, recent  # the snapshot keeps the segments' files
        self._group_id = group.id
        self._key = segment_columns(group)[0]
        self._lengths = snapshot.slot_counts(group)
        self.length = int(self._lengths.sum())
        segments = snapshot.dictionary_segments(group.id)
        if recent is not None:
            newest_segment_id = int(segments["id"][-1]) if len(segments) else 0
            if recent.newest_segment_id != newest_segment_id or len(recent.slots) > _MAX_RECENT_COUNT:
                recent.slots, recent.newest_segment_id = {}, newest_segment_id
                recent.first_version = int(segments["last_version"].max(initial=0)) + 1
            segments = segments[segments["first_version"] < recent.first_version]
        self._pieces = plan_scan(paths, snapshot, segments)

    def assign(self, bucket: int, keys: pa.Array) -> tuple[NDArray[np.int32], pa.Table]:
        """The slots of distinct keys, and the entries to append for those that are new, sorted by key."""
        order = pc.sort_indices(keys) if len(keys) > 1 else None
        ascending = keys if order is None else keys.take(order)
        found = self._look_up(bucket, ascending)
        [new_at] = np.nonzero(found == NO_SLOT)
        first = int(self._lengths[bucket])
        if first + len(new_at) > _MAX_SLOT_COUNT:
            raise InputError("A bucket cannot hold more than 2 billion users. Use a colocate group with more buckets.")
        found[new_at] = new_slots = np.arange(first, first + len(new_at), dtype=np.int32)
        new_keys = ascending if len(new_at) == len(keys) else ascending.take(new_at)
        if self._recent is not None and len(new_at):
            self._recent.newest_segment_id = None  # It stays unknown until `stage` is called.
            self._recent.slots.update(zip(new_keys.to_pylist(), new_slots.tolist(), strict=True))
        slots = np.empty_like(found)
        slots[slice(None) if order is None else raw_values(order, np.int64)] = found
        return slots, pa.table([new_keys, new_slots], [self._key.name, SLOT.name])

    def stage(self, staging: Staging, new_entries: Iterable[tuple[int, pa.Table]]) -> AppendDictionary | None:
        """Write all that `assign` has returned, by ascending bucket. The slots hold once this edit is committed."""
        groups = ((bucket, each) for bucket, entries in new_entries for each in segment_groups(entries))
        segment = write_rowset(staging, self._group_id, (self._key, SLOT), groups)
        if segment is None:
            return None
        if self._recent is not None:
            self._recent.newest_segment_id = segment.id
        return AppendDictionary(self._group_id, self.length, segment)

    def _look_up(self, bucket: int, ascending: pa.Array) -> NDArray[np.int32]:
        found = np.full(len(ascending), NO_SLOT, np.int32)
        if self._recent is not None:
            found[:] = [self._recent.slots.get(key, NO_SLOT) for key in ascending.to_pylist()]
        missing_at = np.arange(len(ascending))
        missing = ascending
        for file, row_groups, _ in self._pieces.get(bucket, ()):
            if np.count_nonzero(found == NO_SLOT) < len(missing):
                missing_at = np.flatnonzero(found == NO_SLOT)
                missing = ascending.take(missing_at)
            for row_group, start, stop in _candidates(file, row_groups, self._key, missing):
                keys, slots = _read_group(file, row_group, self._key)
                at = np.minimum(raw_values(pc.search_sorted(keys, missing[start:stop]), np.int64), len(keys) - 1)
                is_match = as_mask(pc.equal(keys.take(at), missing[start:stop]))
                found[missing_at[start:stop][is_match]] = slots[at[is_match]]
        return found
