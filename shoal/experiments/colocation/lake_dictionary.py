"""The dictionary of users that a catalog's lake tables share. It is in the cache, as a chain of segments.

Each segment has a random token, and names the one before it. Whatever holds slots notes the token of a segment by
which all its users had come, and counts only while the chain has that. So a lost segment, or a race for one, only
costs work.
"""

import uuid
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shoal.experiments.colocation.id_index import likenesses, repeated
from shoal.experiments.colocation.user_slots import UserSlots
from shoal.native.allocators import give_back_memory
from shoal.native.working_arrays import Ints, Longs
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.cache.packing import packed, unpacked
from shoal.storage.partitions.bucket_hash import buckets_of
from shoal.types import arrow

_MAX_SEGMENT_COUNT = 1000  # Each run looks at them all. Past this, the dictionary begins again.
_INDEXED_COUNT = 1 << 19  # at once


class _Segment(NamedTuple):
    parent: str
    token: str
    ids: pa.Array  # that it adds, in the order of their numbers
    slot_counts: Longs  # with them
    shared: Longs  # the likenesses that several ids have, with them


def _unpack(row: pa.Table) -> _Segment:
    arrays = unpacked(row)
    parent, token = arrays["tokens"].to_pylist()
    return _Segment(parent, token, arrays["ids"], arrays["slot_counts"].to_numpy(), arrays["shared"].to_numpy())


def _read_chain(cache: Cache, folder: str) -> list[_Segment]:
    chain: list[_Segment] = []
    while (segment := cache.read(f"{folder}/{len(chain)}", _unpack)) is not None:
        if segment.parent != (chain[-1].token if chain else ""):
            break
        chain.append(segment)
    return chain if len(chain) < _MAX_SEGMENT_COUNT else []


class LakeDictionary(UserSlots):
    """Its ids are indexed only once one is asked for, which a run on cached rows never does."""

    def __init__(self, cache: Cache, folder: str, bucket_count: int, *, is_text: bool, most_bytes: int) -> None:
        cache.use([folder])
        self._cache, self._folder, self._is_text, self._most_bytes = cache, folder, is_text, most_bytes
        self._chain = _read_chain(cache, folder)
        self._ids = [each.ids for each in self._chain]
        self._unindexed = list(self._ids)
        self._stored_count = sum(len(each.ids) for each in self._chain)
        self._new_token, self._is_new_token_used = uuid.uuid4().hex, False
        self.tokens = {each.token for each in self._chain}
        self.first_token = self._chain[0].token if self._chain else self._new_token
        super().__init__(
            len(self._chain[0].slot_counts) if self._chain else bucket_count, is_text=is_text, most_bytes=most_bytes
        )

    def _index_stored(self) -> None:
        while self._unindexed:
            ids = self._unindexed.pop(0)
            for start in range(0, len(ids), _INDEXED_COUNT):
                super().number(ids[start : start + _INDEXED_COUNT], adds=True)

    def number(self, ids: pa.Array, *, adds: bool) -> Ints:
        self._index_stored()
        return super().number(ids, adds=adds)

    @cached_property
    def _stored_buckets(self) -> Ints:
        return np.concatenate([buckets_of([each], len(self.slot_counts)) for each in self._ids])

    def ids_at(self, bucket: int, slots: Ints) -> pa.Array:
        """Call `finish` first. Within a bucket, slots are in the order of the ids."""
        numbers = np.flatnonzero(self._stored_buckets == bucket)[slots]
        return arrow.one_array(pa.chunked_array(self._ids).take(numbers))

    def take_token(self) -> str:
        """For slots that are about to be stored. It is that of the segment which `finish` will write."""
        self._is_new_token_used = True
        return self._new_token

    def finish(self) -> tuple[Longs, Longs]:
        """Stores the new ids, if the cache has their slots. Returns the slot counts and the shared likenesses."""
        if self._chain and len(self.index) <= self._stored_count and not self._is_new_token_used:
            return self._chain[-1].slot_counts, self._chain[-1].shared
        self._index_stored()
        ids, slot_counts = self.index.ids(slice(None)), self.slot_counts
        # The index takes several times the memory of its ids, and the rest of a run does not need it.
        super().__init__(len(slot_counts), is_text=self._is_text, most_bytes=self._most_bytes)
        give_back_memory()
        shared = repeated(np.sort(likenesses(ids))) if self._is_text else np.zeros(0, np.int64)
        self._ids = [ids]
        if self._is_new_token_used:
            tokens = [self._chain[-1].token if self._chain else "", self._new_token]
            segment = packed(tokens=tokens, ids=ids[self._stored_count :], slot_counts=slot_counts, shared=shared)
            self._cache.write(f"{self._folder}/{len(self._chain)}", segment)
        return slot_counts, shared
