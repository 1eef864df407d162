"""Gives the users of inputs that have no dictionary their buckets and slots, in memory."""

import numpy as np
import pyarrow as pa

from shoal.experiments.colocation.id_index import IdIndex, with_room
from shoal.native.counting_sort import rank, take
from shoal.native.working_arrays import Ints
from shoal.storage.format.layout import NO_SLOT
from shoal.storage.partitions.bucket_hash import buckets_of

_SPECIAL_COUNT = 2  # An id's number is its place in these arrays less this, which leaves room for UNKNOWN and NO_SLOT.


class UserSlots:
    """Gives each id a bucket, as a table would, and a slot within it."""

    def __init__(self, bucket_count: int, *, is_text: bool, most_bytes: int) -> None:
        self.index = IdIndex(is_text=is_text, most_bytes=most_bytes)
        self.slot_counts = np.zeros(bucket_count, np.int64)
        # Unknown ids go to a bucket past the last.
        self._buckets, self._slots = np.array([bucket_count, 0], np.int32), np.full(_SPECIAL_COUNT, NO_SLOT, np.int32)

    def number(self, ids: pa.Array, *, adds: bool) -> Ints:
        first = len(self.index)
        numbers = self.index.number(ids, adds=adds)
        if len(self.index) > first:
            buckets = buckets_of([self.index.ids(np.arange(first, len(self.index)))], len(self.slot_counts))
            ranks, starts = rank(buckets, len(self.slot_counts))
            new = slice(first + _SPECIAL_COUNT, len(self.index) + _SPECIAL_COUNT)
            self._buckets, self._slots = with_room(self._buckets, new.stop), with_room(self._slots, new.stop)
            self._buckets[new], self._slots[new] = buckets, ranks + (self.slot_counts - starts[:-1])[buckets]
            self.slot_counts += np.diff(starts)
        return numbers

    def locate(self, numbers: Ints) -> tuple[Ints, Ints]:
        """Returns the buckets and the slots."""
        places = (numbers + _SPECIAL_COUNT).view(np.uint32)
        return take(self._buckets, places), take(self._slots, places)

    def ids_at(self, bucket: int, slots: Ints) -> pa.Array:
        numbers = np.flatnonzero(self._buckets[_SPECIAL_COUNT : _SPECIAL_COUNT + len(self.index)] == bucket)
        return self.index.ids(numbers[slots])
