"""Inputs that are tables of one colocate group, and are read where they lie."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.memory_cache import MemoryCache
from shoal.catalog.schema import Column
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import MAX_BOUND, MIN_BOUND, Rows, Table
from shoal.experiments.colocation.id_index import likenesses, repeated
from shoal.experiments.colocation.relations import Colocated, Relation, extreme_of
from shoal.experiments.spec.clocks import SourceClock
from shoal.native.working_arrays import Longs
from shoal.recovery.paths import HomePaths
from shoal.scheduling.job import Owner
from shoal.scheduling.threads import run_fragments
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.dictionary.slots import segment_columns
from shoal.storage.format.layout import SLOT
from shoal.storage.format.pieces import Piece
from shoal.storage.format.reader import DataFile
from shoal.storage.key_models import merges_on_read
from shoal.storage.order.run_policy import plan_runs
from shoal.storage.order.run_store import RunPlan
from shoal.storage.order.user_rows import EARLIEST, LATEST
from shoal.storage.scan.cached_columns import MIN_CACHED_ROWS, cache_folder
from shoal.storage.scan.rowsets import plan_scan, scan
from shoal.storage.scan.tablets import Chunk, plan_chunks, read_rows, scan_table
from shoal.types import arrow

_LATEST_PARTITION_COUNT = 400  # These show where the events end.
_SHARED = MemoryCache[Longs](16 << 20)  # likenesses, by the files of a dictionary


class StoredTable(Relation):
    def __init__(self, paths: HomePaths, snapshot: Snapshot, table: Table, cache: Cache | None) -> None:
        self._paths, self._snapshot, self._table, self._cache = paths, snapshot, table, cache
        self.columns = {column.name: column for column in table.schema.visible_columns}
        self.key = table.schema.key_columns[0]
        self.row_count = int(snapshot.row_counts(snapshot.rowsets(table)).sum())

    def chunks(self, partitions: Rows | None = None) -> dict[int, list[Chunk]]:
        return plan_chunks(self._paths, self._snapshot, self._table, self._snapshot.rowsets(self._table, partitions))

    def _chunks_of(self, partitions: Rows) -> Iterator[Chunk]:
        for partition in partitions.reshape(-1, 1):
            yield from chain.from_iterable(self.chunks(partition).values())

    def time_chunks(self) -> Iterator[Chunk]:
        return self._chunks_of(self._snapshot.partitions(self._table)[::-1])

    def _is_partitioned_by(self, column: Column) -> bool:
        return column.id == self._table.schema.partition_by

    def extreme(self, column: Column, *, is_largest: bool) -> float | None:
        """If the table is partitioned by the column, one partition is enough."""
        if not self._is_partitioned_by(column):
            return super().extreme(column, is_largest=is_largest)
        partitions = self._snapshot.partitions(self._table)[:: -1 if is_largest else 1]
        found = (extreme_of(self._chunks_of(each), column, is_largest=is_largest) for each in partitions.reshape(-1, 1))
        return next((each for each in found if each is not None), None)

    def latest_samples(self, column: Column) -> Iterator[Iterable[Chunk]]:
        """Buckets are fair samples of the users."""
        partitions = self._snapshot.partitions(self._table)
        return iter(
            self.chunks(partitions[-_LATEST_PARTITION_COUNT if self._is_partitioned_by(column) else 0 :]).values()
        )

    def ids(self) -> Iterator[pa.Array]:
        return (ids for [ids] in self.with_ids(()))

    def with_ids(self, columns: Sequence[Column]) -> Iterator[list[pa.Array]]:
        for rows in scan_table(self._paths, self._snapshot, self._table, [self.key, *columns]):
            yield list(map(arrow.one_array, rows.columns))

    def _overlapping(self, clock: SourceClock, since: int, until: int) -> Rows:
        """Returns the partitions with any time between two of a clock's ticks."""
        assert clock.time is not None
        lower = MIN_BOUND if since == EARLIEST else clock.time.first_value(since, clock.tick_microseconds)
        upper = MAX_BOUND if until == LATEST else clock.time.first_value(until, clock.tick_microseconds)
        return self._snapshot.partitions(self._table, lower, upper)

    def _needed(self, clock: SourceClock) -> Rows | None:
        """Returns the partitions that must be read, or None for all. Any other's rows all have one fate."""
        time = clock.time
        if merges_on_read(self._table.schema):  # how many rows a partition has is known only once they are merged
            return None
        if time is None or not self._is_partitioned_by(time.column) or not time.column.type.is_time:
            return None
        if (clock.read_from, clock.until) == (EARLIEST, LATEST):
            return None
        of_nulls = self._snapshot.partitions(self._table, MIN_BOUND, MIN_BOUND + 1)
        parts = [of_nulls, self._overlapping(clock, clock.read_from, clock.until)]
        for bound in {clock.since, clock.until} - {EARLIEST, LATEST}:
            after = self._overlapping(clock, bound, bound + 1)
            parts.append(after[np.isin(after["id"], self._overlapping(clock, bound - 1, bound)["id"])])
        return np.concatenate(parts)

    def plan_runs(self, clock: SourceClock | None) -> tuple[Mapping[int, Sequence[RunPlan]], Counter[str]]:
        time = clock.time.column if clock and clock.time else None
        needed = self._needed(clock) if clock else None
        runs, unread = plan_runs(self._paths, self._snapshot, self._table, time, needed, self._cache)
        if clock is None or not len(unread):
            return runs, Counter()
        is_dated = np.isin(unread["partition_id"], self._overlapping(clock, clock.since, clock.until)["id"])
        counts = unread["rows"]
        return runs, Counter(outside_dates=int(counts[~is_dated].sum()), before_experiment=int(counts[is_dated].sum()))


class _Likenesses(NamedTuple):
    """Of the ids in one segment of a dictionary."""

    ascending: Longs
    shared: Longs


def _hash_segment(pieces: Sequence[Piece], key: Column, threads: int) -> _Likenesses:
    def hashed(piece: Piece) -> Longs:
        return np.concatenate([likenesses(arrow.one_array(rows[0].drop_null())) for rows in scan([piece], [key])])

    ascending = np.sort(np.concatenate(list(run_fragments(hashed, pieces, threads))))
    return _Likenesses(ascending, repeated(ascending))


def _unpack_likenesses(rows: pa.Table) -> _Likenesses:
    both, count = rows[0].to_numpy(), int(rows.column_names[0])
    return _Likenesses(both[:count], both[count:])


class StoredTables(Colocated):
    def __init__(
        self,
        paths: HomePaths,
        snapshot: Snapshot,
        tables: tuple[Table, Sequence[Table], Table | None],
        cache: Cache | None,
        threads: int,
    ) -> None:
        """`tables` are those of the assignments, the sources and the users."""
        assignments, sources, users = tables
        self._paths, self._snapshot, self._threads = paths, snapshot, threads
        self._group = snapshot.group_by_id(assignments.group_id)
        self._assignments = self.assignments = StoredTable(paths, snapshot, assignments, cache)
        self.sources = [StoredTable(paths, snapshot, table, cache) for table in sources]
        self.users = None if users is None else StoredTable(paths, snapshot, users, cache)
        self.slot_counts = snapshot.slot_counts(self._group).tolist()
        self.owner, self.cache = Owner(assignments.group_id, assignments.buckets), cache
        self.spill_folder = paths.scratch if os.access(paths.root, os.W_OK) else None

    def id_at(self, bucket: int, slot: int) -> str:
        batches = read_rows(self._assignments.chunks()[bucket], [self.assignments.key, SLOT])
        found = (rows[0].filter(pc.equal(rows[1], slot)) for rows in batches)
        return next(str(ids[0].as_py()) for ids in found if len(ids))

    def _segment_likenesses(self, file: DataFile, pieces: Sequence[Piece]) -> _Likenesses:
        name = f"{cache_folder(file)}/{file.tail_checksum:08x}-likenesses"
        if self.cache is not None and (known := self.cache.read(name, _unpack_likenesses)) is not None:
            return known
        found = _hash_segment(pieces, segment_columns(self._group)[0], self._threads)
        if self.cache is not None and self.cache.admits(name) and len(found.ascending) >= MIN_CACHED_ROWS:
            self.cache.write(name, pa.table({str(len(found.ascending)): np.concatenate(found)}))
        return found

    def shared_likenesses(self) -> Longs:
        """A dictionary has each spelling once, and its files never change."""
        by_file = defaultdict(list)
        for pieces in plan_scan(
            self._paths, self._snapshot, self._snapshot.dictionary_segments(self._group.id)
        ).values():
            for piece in pieces:
                by_file[piece.file].append(piece)
        key = tuple(by_file)
        if (known := _SHARED.get(key)) is None:
            _SHARED.put(key, known := self._find_shared(by_file), known.nbytes + 200 * len(key))
        return known

    def _find_shared(self, by_file: Mapping[DataFile, Sequence[Piece]]) -> Longs:
        segments = sorted((self._segment_likenesses(*each) for each in by_file.items()), key=lambda each: -len(each[0]))
        if not segments or not len(largest := segments[0].ascending):
            return np.zeros(0, np.int64)
        others = np.sort(np.concatenate([largest[:0], *(each.ascending for each in segments[1:])]))
        is_in_largest = largest[largest.searchsorted(others).clip(max=len(largest) - 1)] == others
        return np.unique(np.concatenate([segments[0].shared, repeated(others), others[is_in_largest]]))
