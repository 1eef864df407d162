"""Which of a tablet's stored rows are live, in one snapshot.

That is what its files of bitmaps say. In a UNIQUE table the newest loads may have none yet, as in an open transaction
or for a moment after a commit. Their dead rows are then worked out here, just as their writer will.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.catalog.memory_cache import MemoryCache
from shoal.catalog.schema import UNIQUE
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Rows, Table
from shoal.native.working_arrays import Longs, Mask
from shoal.recovery.paths import HomePaths
from shoal.storage.cache.disk_cache import open_cache
from shoal.storage.dead_rows import bitmaps
from shoal.storage.dead_rows.key_index import KeyFinder
from shoal.storage.dead_rows.superseded import superseded
from shoal.storage.format.pieces import Piece, starts_of
from shoal.storage.key_models import merges_on_read
from shoal.storage.scan.rowsets import plan_scan

_ALL_BITS = ~np.uint64(0)
_PIECE_BYTES = 150


class Tablet(NamedTuple):
    pieces: list[Piece]  # all that it has
    marks: frozenset[Piece]
    bits: NDArray[np.uint64] | None  # one for each position, set if the row is live; None if all are

    def live(self, start: int, row_count: int) -> pa.BooleanArray | None:
        """Marks the live rows among these, unless all are."""
        if self.bits is None:
            return None
        live = pa.Array.from_buffers(pa.bool_(), row_count, [None, pa.py_buffer(self.bits)], 0, start)
        return live if live.true_count < row_count else None

    def are_live(self, positions: Longs) -> Mask:
        if self.bits is None:
            return np.ones(len(positions), np.bool_)
        return np.asarray(self.bits[positions >> 6] >> (positions & 63).view(np.uint64) & np.uint64(1), np.bool_)


_LATEST = MemoryCache[Tablet](512 << 20)  # The next snapshot's is made from it, at the cost of what is new.


def may_have_dead_rows(snapshot: Snapshot, table: Table, rowsets: Rows) -> bool:
    if table.schema.model == UNIQUE:
        return not merges_on_read(table.schema)
    return bool(snapshot.deleted_counts(rowsets).any())


def settled_version(marks: Rows) -> int:
    """In a UNIQUE table, the bitmaps have all the rows that died with the loads up to this."""
    return int(marks["last_version"].max(initial=0))


def settled_count(pieces: Sequence[Piece], version: int) -> int:
    return sum(piece.file.version <= version for piece in pieces)


def _following(
    earlier: Tablet | None, pieces: list[Piece], marks: frozenset[Piece], finder: KeyFinder | None, version: int
) -> Tablet:
    if earlier is None or not earlier.marks <= marks or earlier.pieces != pieces[: len(earlier.pieces)]:
        earlier = Tablet([], frozenset(), None)
    elif earlier.marks == marks and len(earlier.pieces) == len(pieces):
        return earlier
    parts = [bitmaps.read_words(list(marks - earlier.marks))]
    if finder is not None:
        parts.append(superseded(finder, pieces, max(settled_count(pieces, version), len(earlier.pieces))))
    if earlier.bits is None and not any(map(len, parts)):
        return Tablet(pieces, marks, None)
    bits = np.full(starts_of(pieces)[-1] // 64 + 2, _ALL_BITS)
    if earlier.bits is not None:
        bits[: len(earlier.bits)] = earlier.bits
    for words in filter(len, parts):
        bitmaps.clear(bits, pieces, words)
    return Tablet(pieces, marks, bits)


def read_tablets(
    paths: HomePaths, snapshot: Snapshot, table: Table, partition_id: int, buckets: Collection[int] | None = None
) -> dict[int, Tablet]:
    """Returns a partition's tablets that have files, by bucket."""
    marks = snapshot.marks(table.id, partition_id)
    version, marks = settled_version(marks), marks[marks["file_bytes"] > 0]
    marks_by_bucket = plan_scan(paths, snapshot, marks, buckets) if len(marks) else {}
    finder = KeyFinder(table.schema, open_cache(paths)) if table.schema.model == UNIQUE else None
    tablets = {}
    for bucket, pieces in plan_scan(
        paths, snapshot, snapshot.partition_rowsets(table.id, partition_id), buckets
    ).items():
        key, own_marks = (paths.files.root, partition_id, bucket), frozenset(marks_by_bucket.get(bucket, ()))
        earlier = _LATEST.get(key)
        tablets[bucket] = tablet = _following(earlier, pieces, own_marks, finder, version)
        if tablet is not earlier:
            bit_bytes = 0 if tablet.bits is None else tablet.bits.nbytes
            _LATEST.put(key, tablet, bit_bytes + _PIECE_BYTES * (len(pieces) + len(own_marks)))
    return tablets


def live_counts(paths: HomePaths, snapshot: Snapshot, table: Table, rowsets: Rows) -> NDArray[np.int64]:
    """How many rows of each of these rowsets are live. Rows that merge on reading are all counted."""
    if table.schema.model != UNIQUE or merges_on_read(table.schema):
        return snapshot.row_counts(rowsets).astype(np.int64)
    dead_counts = dict.fromkeys(rowsets["id"].tolist(), 0)
    for partition_id in np.unique(rowsets["partition_id"]).tolist():
        for tablet in read_tablets(paths, snapshot, table, partition_id).values():
            for piece, start in zip(tablet.pieces, starts_of(tablet.pieces), strict=False):
                if piece.file.id.rowset_id in dead_counts and (live := tablet.live(start, piece.row_count)):
                    dead_counts[piece.file.id.rowset_id] += live.false_count
    return rowsets["rows"].astype(np.int64) - np.array(list(dead_counts.values()), np.int64)
