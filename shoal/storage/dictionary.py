"""A colocate group's dictionary, which gives every key a dense slot within its bucket, for good.

It is a list of immutable segments, each sorted by key within a bucket and cut into small row groups. A look-up reads
only the groups whose key range it needs, so a few new rows cost little however many users there are.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from catalog.schema import Column
from catalog.snapshot import Snapshot
from catalog.state import rows_of
from catalog.values import Group
from editlog.errors import InputError
from recovery.paths import HomePaths
from shoal.storage.file_format import NO_SLOT, SLOT
from shoal.storage.file_reader import DataFile, read_footer, read_row_groups
from shoal.storage.scan import plan_scan
from shoal.storage.types import as_mask, one_array, raw_values

SEGMENT_GROUP_ROWS = 8192
_MAX_SLOT_COUNT = 2**31 - 2


def segment_columns(group: Group) -> tuple[Column, Column]:
    return Column(1, "key", group.key_types[0]), SLOT


def segment_groups(entries: pa.Table) -> Iterator[pa.Table]:
    """Cut one bucket's keys and slots, sorted by key, into row groups."""
    return (entries.slice(start, SEGMENT_GROUP_ROWS) for start in range(0, len(entries), SEGMENT_GROUP_ROWS))


@lru_cache(maxsize=256)
def _read_group(file: DataFile, row_group: int, key: Column) -> tuple[pa.Array, NDArray[np.int32]]:
    [entries] = read_row_groups(file, [row_group], (key, SLOT))
    return one_array(entries[0]), raw_values(one_array(entries[1]), np.int32)


@lru_cache(maxsize=4096)
def _key_ranges(file: DataFile, row_groups: range, key: Column) -> list[tuple[Any, Any] | None]:
    footer = read_footer(file)
    return [footer.value_range(row_group, key) for row_group in row_groups]


def _as_python(scalar: pa.Scalar) -> Any:
    return scalar.as_py()


def bucket_lengths(snapshot: Snapshot, group: Group) -> NDArray[np.int64]:
    """How many slots each bucket has given out."""
    entries = rows_of(snapshot.state.entries, group.id)
    return np.bincount(entries["bucket"], entries["rows"], group.buckets).astype(np.int64)


class Dictionary:
    """The dictionary as of one snapshot. Threads may work on different buckets at once."""

    def __init__(self, paths: HomePaths, snapshot: Snapshot, group: Group) -> None:
        self._snapshot = snapshot  # keeps the segments' files
        self._key = segment_columns(group)[0]
        self._pieces = plan_scan(paths, snapshot, snapshot.dictionary_segments(group.id))
        self._lengths = bucket_lengths(snapshot, group)
        self.length = int(self._lengths.sum())

    def assign(self, bucket: int, keys: pa.Array) -> tuple[NDArray[np.int32], pa.Table]:
        """The slots of distinct keys, and the entries to append for those that are new, sorted by key."""
        order = pc.sort_indices(keys)
        ascending = keys.take(order)
        found = self._look_up(bucket, ascending)
        is_new = found == NO_SLOT
        first = int(self._lengths[bucket])
        end = first + int(is_new.sum())
        if end > _MAX_SLOT_COUNT:
            raise InputError("A bucket cannot hold more than 2 billion users. Use a colocate group with more buckets.")
        found[is_new] = new_slots = np.arange(first, end, dtype=np.int32)
        slots = np.empty_like(found)
        slots[raw_values(order, np.int64)] = found
        return slots, pa.table([ascending.filter(is_new), new_slots], [self._key.name, SLOT.name])

    def _look_up(self, bucket: int, ascending: pa.Array) -> NDArray[np.int32]:
        found = np.full(len(ascending), NO_SLOT, np.int32)
        missing_at, missing = np.arange(len(ascending)), ascending
        for file, row_groups in self._pieces.get(bucket, ()):
            has_found = False
            for row_group, bounds in zip(row_groups, _key_ranges(file, row_groups, self._key), strict=True):
                start = bisect_left(missing, bounds[0], key=_as_python) if bounds else 0
                stop = bisect_right(missing, bounds[1], start, key=_as_python) if bounds else len(missing)
                if start < stop:
                    keys, slots = _read_group(file, row_group, self._key)
                    matches = pc.index_in(missing[start:stop], value_set=keys)
                    if matches.null_count < len(matches):
                        has_found, is_match = True, as_mask(matches.is_valid())
                        found[missing_at[start:stop][is_match]] = slots[raw_values(matches, np.int32)[is_match]]
            if has_found:
                missing_at = np.flatnonzero(found == NO_SLOT)
                missing = ascending.take(missing_at)
        return found
