"""Inputs that are not colocated tables. Their users are numbered in memory, and the events stream past them.

Only the rows of known users are kept, by bucket. Of any other row only the time is, for the tally.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.schema import Column
from shoal.experiments.colocation.held_chunks import HeldChunk, UnreadChunk, concatenated, taken
from shoal.experiments.colocation.id_index import KeyIndex, likenesses, repeated
from shoal.experiments.colocation.projection import Projection
from shoal.experiments.colocation.relations import Colocated, Relation
from shoal.experiments.colocation.time_scales import scaled_time, untimed_clock
from shoal.experiments.colocation.user_slots import UserSlots
from shoal.experiments.inputs.sides import Roles, Side
from shoal.experiments.spec.clocks import SourceClock
from shoal.experiments.spec.options import ABOptions
from shoal.ingest.sources.base import Input, Target
from shoal.native.counting_sort import counting_sort, places_of, take
from shoal.native.working_arrays import Ints, Longs
from shoal.recovery.progress import Progress
from shoal.scheduling.job import Job
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.cache.spill import spilled
from shoal.storage.format.layout import NO_SLOT, SLOT
from shoal.storage.order.run_store import RunPlan
from shoal.storage.order.sorted_run import Chunk
from shoal.types import dtypes

HELD_BYTES = 256 << 20  # Past this, rows that are kept are mapped from the disk.
GATHERED_ROWS = 1 << 20  # Rows are sorted into buckets this many at a time, as each chunk has a fixed cost.
GATHERED_BYTES = 48 << 20


class StreamedRows(Relation):
    def __init__(self, projection: Projection, users: UserSlots, *, keeps_key: bool) -> None:
        types = {each.name: each.type for each in projection.targets}
        types.setdefault(projection.key, dtypes.STRING if projection.side.unit else dtypes.BIGINT)
        self.columns = {name: Column(at, name, dtype) for at, (name, dtype) in enumerate(types.items(), 1)}
        self.key, self.row_count = self.columns[projection.key], 0
        self.kept_names = [name for name in types if keeps_key or name != projection.key]
        self.encoded_names = [
            name for name, dtype in types.items() if dtype.is_text and name not in projection.side.unit
        ]
        self.by_bucket: dict[int, list[Chunk]] = defaultdict(list)
        self.others: list[Chunk] = []  # of unknown users, or not read
        self.other_ids: list[pa.Array] = []  # a few of those users' ids, and all that are like a known one
        self._users = users

    def chunks(self) -> Mapping[int, Sequence[Chunk]]:
        return self.by_bucket

    def time_chunks(self) -> Iterator[Chunk]:
        return chain(*self.by_bucket.values(), self.others)

    def ids(self) -> Iterator[pa.Array]:
        yield from self.other_ids
        for bucket, chunks in self.by_bucket.items():
            distinct = pc.unique(pa.chunked_array([chunk.read([SLOT], ())[SLOT] for chunk in chunks])).to_numpy()
            yield self._users.ids_at(bucket, distinct[distinct != NO_SLOT])

    def with_ids(self, columns: Sequence[Column]) -> Iterator[list[pa.Array]]:
        for bucket, chunks in self.by_bucket.items():
            parts = [chunk.read([SLOT, *columns], ()) for chunk in chunks]
            slots, *others = (pa.concat_arrays([part[each] for part in parts]) for each in (SLOT, *columns))
            has_id = pc.not_equal(slots, NO_SLOT)
            ids = self._users.ids_at(bucket, slots.filter(has_id).to_numpy())
            yield [ids, *(each.filter(has_id) for each in others)]

    def plan_runs(self, clock: SourceClock | None) -> tuple[Mapping[int, Sequence[RunPlan]], Counter[str]]:
        runs = {bucket: [RunPlan(None, chunks)] for bucket, chunks in self.by_bucket.items()}
        return runs, Counter() if clock is None else clock.tally_chunks(self.others, "unassigned_user")


class _Sorted(NamedTuple):
    """What became of some rows."""

    by_bucket: dict[int, HeldChunk]
    others: HeldChunk
    other_ids: list[pa.Array]


class StreamedInputs(Colocated):
    """Raises `IndexFullError` if the users take more than `most_bytes`."""

    def __init__(
        self,
        roles: Roles,
        projections: Sequence[Projection],
        options: ABOptions,
        job: Job,
        progress: Progress,
        *,
        bucket_count: int,
        most_bytes: int,
        spill_folder: Path | None,
        cache: Cache | None = None,
    ) -> None:
        self.cache = cache
        self._roles, self._job, self._progress, self.spill_folder = roles, job, progress, spill_folder
        self._projections = {id(each.side): each for each in projections}
        self._is_text = projections[0].schema.field(projections[0].key).type == pa.string()
        self._lock, self._held_bytes = threading.Lock(), 0
        self._read_sides(options, bucket_count, most_bytes)

    def _read_sides(self, options: ABOptions, bucket_count: int, most_bytes: int) -> None:
        roles = self._roles
        self._users = UserSlots(bucket_count, is_text=self._is_text, most_bytes=most_bytes)
        self.assignments = self._stream(roles.assignments, None)
        self.users = None if roles.users is None else self._stream(roles.users, None)
        self.slot_counts = self._users.slot_counts.tolist()
        self._alike, self._shared = KeyIndex(), [np.zeros(0, np.int64)]
        if self._is_text and not roles.design:
            hashes = likenesses(self._users.index.ids(slice(None)))
            self._alike.add(hashes)
            if self._alike.count < len(hashes):
                self._shared.append(repeated(np.sort(hashes)))
        self.sources = [
            self.assignments
            if side is roles.assignments
            else self._stream(side, untimed_clock(self.assignments, side, roles, options))
            for side in roles.sources
        ]

    def _keeps_key(self, side: Side) -> bool:
        """Groups follow from the ids if there is an experiment file."""
        has_users = side in (self._roles.assignments, self._roles.users)
        return bool(self._roles.design and has_users) or self._projections[id(side)].key in side.computed_on

    def _bounded_time(self, side: Side, clock: SourceClock | None) -> Target | None:
        """Rows can be passed over by their times only if the run has a first or a last day."""
        targets = self._projections[id(side)].targets if clock and clock.has_bounds else ()
        return next((each for each in targets if each.name == side.time), None)

    def _stream(self, side: Side, clock: SourceClock | None) -> StreamedRows:
        """Without a clock the side's users are added. With one, they are looked up."""
        projection, adds = self._projections[id(side)], clock is None
        rows = StreamedRows(projection, self._users, keeps_key=self._keeps_key(side))
        encoded = rows.encoded_names
        for source in side.inputs:
            source.survey_for(projection.targets)
        time = self._bounded_time(side, clock)
        tasks: list[Sequence[Input]] = [side.inputs]
        if not projection.counts_rows:
            parts: Iterable[Input] = [part for source in side.inputs for part in source.parts(encoded)]
            tasks = [[part] for part in (self._needed_parts(parts, time, clock, rows) if time and clock else parts)]

        def sort(batches: Iterable[pa.RecordBatch]) -> list[_Sorted]:
            return [self._sort(*each, side.time) for each in self._gathered(batches, rows, adds)]

        def read(inputs: Sequence[Input], job: Job) -> Callable[[], list[_Sorted]]:
            """Does what a thread may do, and returns the rest. Users are added in order, so slots are repeatable."""
            batches = projection.batches_of(inputs, encoded)
            if time and clock and inputs[0].is_text:
                batches = self._needed_batches(batches, rows.columns[time.name], clock, rows)
            if not adds:
                results = sort(batches)
                return lambda: results
            is_small = sum(each.size_bytes * each.compression for each in inputs) <= GATHERED_BYTES
            return partial(sort, list(batches) if is_small else batches)

        for done, finish in enumerate(self._job.here(read, tasks, self._job.threads), 1):
            self._progress(f"Reading {side.name}", done, len(tasks))
            for by_bucket, others, other_ids in finish():
                for bucket, chunk in by_bucket.items():
                    rows.by_bucket[bucket].append(chunk)
                rows.others += [others] if others.row_count else []
                rows.other_ids += other_ids
        rows.row_count = sum(chunk.row_count for chunk in rows.time_chunks())
        return rows

    @staticmethod
    def _passes_over(chunk: Chunk, time: Column, clock: SourceClock, rows: StreamedRows) -> bool:
        """Whether a chunk's times show that no metric needs its rows."""
        scaled = scaled_time(time, chunk.range(time).high, None)
        if scaled is None or clock.in_any_zone()._replace(time=scaled).is_needed(chunk):
            return False
        rows.is_complete = False
        return True

    def _needed_parts(
        self, parts: Iterable[Input], target: Target, clock: SourceClock, rows: StreamedRows
    ) -> Iterator[Input]:
        for part in parts:
            times = part.value_range(target)
            if times and self._passes_over(
                chunk := UnreadChunk(part, target, times), rows.columns[target.name], clock, rows
            ):
                rows.others.append(chunk)
            else:
                yield part

    def _needed_batches(
        self, batches: Iterable[pa.RecordBatch], time: Column, clock: SourceClock, rows: StreamedRows
    ) -> Iterator[pa.RecordBatch]:
        """Text has no statistics, so its times have to be read. Its ids still need not be looked up."""
        for batch in batches:
            times = pa.Table.from_batches([batch.select([time.name])])
            if self._passes_over(HeldChunk(times), time, clock, rows):
                rows.others.append(HeldChunk(self._keep(times)))
            else:
                yield batch

    def _gathered(
        self, batches: Iterable[pa.RecordBatch], rows: StreamedRows, adds: bool
    ) -> Iterator[tuple[list[pa.RecordBatch], list[Ints], list[pa.Array]]]:
        """Numbers the ids. Yields batches without them, the numbers, and the ids to keep of unknown users."""
        kept, numbers, other_ids = list[pa.RecordBatch](), list[Ints](), list[pa.Array]()
        for batch in filter(len, batches):
            self._job.check()
            ids = batch.column(rows.key.name)
            numbers.append(self._users.number(ids, adds=adds))
            kept.append(batch.select(rows.kept_names))
            if not adds:
                other_ids += self._telling_ids(ids, numbers[-1], is_first=not other_ids and not rows.other_ids)
            if sum(map(len, numbers)) >= GATHERED_ROWS or sum(each.nbytes for each in kept) >= GATHERED_BYTES:
                yield kept, numbers, other_ids
                kept, numbers, other_ids = [], [], []
        if kept:
            yield kept, numbers, other_ids

    def _telling_ids(self, ids: pa.Array, numbers: Ints, *, is_first: bool) -> list[pa.Array]:
        """Of the unknown ids: the first few, for a message, and those that are like a known one."""
        if not (is_first or self._alike.count):
            return []
        unknown = places_of(numbers < NO_SLOT)
        found = [pc.unique(ids.take(unknown[:1000]))[:3]] if is_first and len(unknown) else []
        if self._alike.count:
            hashes = likenesses(ids, unknown)
            if (is_alike := self._alike.find(hashes) >= 0).any():
                found.append(pc.unique(ids.take(unknown[is_alike])))
                self._shared.append(np.unique(hashes[is_alike]))
        return found

    def _sort(
        self, batches: list[pa.RecordBatch], numbers: list[Ints], other_ids: list[pa.Array], time: str | None
    ) -> _Sorted:
        buckets, slots = self._users.locate(np.concatenate(numbers))
        order, starts = counting_sort(buckets, len(self._users.slot_counts) + 1)
        known, unknown = order[: starts[-2]], order[starts[-2] :]
        columns = {name: concatenated([batch.column(name) for batch in batches]) for name in batches[0].schema.names}
        own = {name: taken(array, known) for name, array in columns.items()} | {SLOT.name: take(slots, known)}
        table = self._keep(pa.table(own))
        times = {time: taken(columns[time], unknown)} if time else {"row": pa.nulls(len(unknown))}
        by_bucket = {
            bucket: HeldChunk(table[starts[bucket] : starts[bucket + 1]])
            for bucket in np.flatnonzero(np.diff(starts[:-1])).tolist()
        }
        return _Sorted(by_bucket, HeldChunk(self._keep(pa.table(times))), other_ids)

    def _keep(self, rows: pa.Table) -> pa.Table:
        with self._lock:
            self._held_bytes += rows.get_total_buffer_size()
            fits = self._held_bytes <= HELD_BYTES
        return rows if fits or not len(rows) else spilled(rows.to_reader(), self.spill_folder)

    def id_at(self, bucket: int, slot: int) -> str:
        return str(self._users.ids_at(bucket, np.array([slot], np.int32))[0].as_py())

    def shared_likenesses(self) -> Longs:
        return np.unique(np.concatenate(self._shared))
