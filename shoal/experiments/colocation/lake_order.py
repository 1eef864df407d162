"""Lake tables with the speed of colocated ones, and no load step.

The cache has each file's live rows by bucket, with their slots. Those stand in for a table's row groups, so they are
sorted into runs as any are. A new snapshot brings only its new files.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shoal.editlog import record
from shoal.experiments.colocation.held_chunks import HeldChunk, UnreadChunk, concatenated, taken
from shoal.experiments.colocation.id_index import IndexFullError
from shoal.experiments.colocation.lake_dictionary import LakeDictionary
from shoal.experiments.colocation.projection import Projection
from shoal.experiments.colocation.relations import Relation
from shoal.experiments.colocation.streamed import GATHERED_BYTES, GATHERED_ROWS, StreamedInputs, StreamedRows
from shoal.experiments.colocation.time_scales import untimed_clock
from shoal.experiments.inputs.sides import Roles, Side
from shoal.experiments.spec.clocks import SourceClock
from shoal.experiments.spec.options import ABOptions
from shoal.ingest.sources.base import Input
from shoal.ingest.sources.origin import short_hash
from shoal.lake.input import LakeInput
from shoal.lake.reading.rows import in_pieces
from shoal.lake.table import LakeFile, cache_prefix, digest
from shoal.native.counting_sort import counting_sort, take
from shoal.scheduling.job import Job
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.format.layout import SLOT
from shoal.storage.format.reader import ValueRange, range_of
from shoal.storage.order.run_policy import RunChooser
from shoal.storage.order.run_store import RunPlan
from shoal.types import arrow

_FEW_FILES, _LEAST_MEAN_ROWS = 64, 4096  # Many files that are smaller than this are streamed faster.
_WANTED, _RANGES = "order", b"ranges"


def _lake_input(side: Side) -> LakeInput | None:
    """Its one input, if that is a lake table which is worth keeping by bucket."""
    [first, *others] = side.inputs
    if others or not isinstance(first, LakeInput) or side.kept is not None or len(side.unit) != 1:
        return None
    row_counts = first.table.likely_rows
    if len(first.table.files_by_rows) < len(row_counts):  # It has a file twice.
        return None
    return first if len(row_counts) <= _FEW_FILES or row_counts.mean() >= _LEAST_MEAN_ROWS else None


def is_worth_ordering(roles: Roles, options: ABOptions, cache: Cache) -> bool:
    """From the second run on, since one look at a table should cost no writing."""
    table_ids = [own.table.cache_id for side in roles.sources if (own := _lake_input(side))]
    were_wanted = all(cache.were_wanted(each, [_WANTED]) for each in table_ids)
    for each in table_ids:
        cache.note_wanted(each, [_WANTED])
    return bool(table_ids) and (were_wanted or options.incremental)


class _Entry(NamedTuple):
    """One column of one piece of a file, by bucket."""

    values: pa.Array
    ranges: list[ValueRange]  # by bucket, for numbers and times


def _unpack_entry(rows: pa.Table) -> _Entry:
    return _Entry(
        arrow.one_array(rows[0]), [ValueRange(*each) for each in record.decode(rows.schema.metadata[_RANGES])]
    )


class _Layout(NamedTuple):
    token: str  # of the dictionary
    starts: list[list[int]]  # by piece, where each bucket's rows begin, and where the last ends


def _unpack_layout(rows: pa.Table) -> _Layout:
    return _Layout(rows.column_names[0], rows[0].to_pylist())


class _OrderedRows(StreamedRows):
    runs: dict[int, list[RunPlan]]

    def plan_runs(self, clock: SourceClock | None) -> tuple[Mapping[int, Sequence[RunPlan]], Counter[str]]:
        return self.runs, super().plan_runs(clock)[1]


class _BucketedFiles:
    """One side's files in the cache."""

    def __init__(
        self, source: LakeInput, projection: Projection, rows: StreamedRows, users: LakeDictionary, cache: Cache
    ) -> None:
        self._source, self._projection, self._rows, self._users, self._cache = source, projection, rows, users, cache
        self._entry_names = {name: str(rows.columns[name].id) for name in rows.kept_names}

    def _folder(self, file: LakeFile) -> str:
        meaning = digest(file.rows_identity, self._rows.key.id, self._users.first_token)
        return f"{self._source.table.cache_id}/users-{meaning}"

    def _layout(self, folder: str) -> _Layout | None:
        layout = self._cache.read(f"{folder}/layout", _unpack_layout)
        return layout if layout is not None and layout.token in self._users.tokens else None

    def _names(self, folder: str, token: str, piece: int) -> dict[str, str]:
        """Rows go to the same buckets whatever the dictionary has, so only their slots depend on it."""
        return {name: f"{folder}/{piece}-{own}" for name, own in (self._entry_names | {SLOT.name: token}).items()}

    @staticmethod
    def _chunks(identity: str, starts: Sequence[int], entries: Mapping[str, _Entry]) -> Iterator[tuple[int, HeldChunk]]:
        rows = pa.table({name: each.values for name, each in entries.items()})
        for bucket, (start, stop) in enumerate(pairwise(starts)):
            if start < stop:
                ranges = {name: each.ranges[bucket] for name, each in entries.items() if each.ranges}
                yield bucket, HeldChunk(rows.slice(start, stop - start), f"{identity} {bucket}", ranges)

    def cached(self, file: LakeFile) -> list[tuple[int, HeldChunk]] | None:
        """A file's chunks with their buckets, if the cache has all the columns that are needed."""
        self._cache.use([folder := self._folder(file)])
        if (layout := self._layout(folder)) is None:
            return None
        chunks: list[tuple[int, HeldChunk]] = []
        for piece, starts in enumerate(layout.starts):
            names = self._names(folder, layout.token, piece)
            entries = {name: found for name, own in names.items() if (found := self._cache.read(own, _unpack_entry))}
            if len(entries) < len(names):
                return None
            chunks += self._chunks(names[SLOT.name], starts, entries)
        return chunks

    def read(self, file: LakeFile, job: Job) -> Iterable[pa.RecordBatch]:
        """Does what a thread may do. A large file is decoded only as its rows are taken."""
        part = self._source.of_file(file, self._rows.encoded_names)
        batches = self._projection.batches_of([part], self._rows.encoded_names)
        return list(batches) if part.size_bytes * part.compression <= 2 * GATHERED_BYTES else batches

    def _stored(
        self, name: str, values: pa.Array, starts: Sequence[int], keep: Callable[[pa.Table], pa.Table]
    ) -> _Entry:
        has_ranges = pa.types.is_integer(values.type) or pa.types.is_temporal(values.type)
        ranges = [range_of(values[start:stop]) for start, stop in pairwise(starts)] if has_ranges else []
        rows = pa.table([values], ["values"], metadata={_RANGES: record.encode(ranges)})
        if self._cache.write(name, rows) and (mapped := self._cache.read(name, _unpack_entry)):
            return mapped
        return _Entry(arrow.one_array(keep(rows)[0]), ranges)

    def add(
        self, file: LakeFile, batches: Iterable[pa.RecordBatch], job: Job, keep: Callable[[pa.Table], pa.Table]
    ) -> list[tuple[int, HeldChunk]]:
        """Gives a file's users their slots, and stores its rows by bucket. `keep` holds what the cache cannot."""
        folder, users = self._folder(file), self._users
        # With the token that it had, the runs that were sorted from it still count.
        token = known.token if (known := self._layout(folder)) else users.take_token()
        chunks: list[tuple[int, HeldChunk]] = []
        every_start = []
        for piece, parts in enumerate(in_pieces(batches, GATHERED_ROWS)):
            job.check()
            numbers = np.concatenate([users.number(each[self._rows.key.name], adds=True) for each in parts])
            buckets, slots = users.locate(numbers)
            order, edges = counting_sort(buckets, len(users.slot_counts))
            arrays = {name: taken(concatenated([each[name] for each in parts]), order) for name in self._entry_names}
            arrays[SLOT.name], names = pa.array(take(slots, order)), self._names(folder, token, piece)
            every_start.append(starts := edges.tolist())
            entries = {name: self._stored(names[name], values, starts, keep) for name, values in arrays.items()}
            chunks += self._chunks(names[SLOT.name], starts, entries)
        self._cache.write(f"{folder}/layout", pa.table({token: pa.array(every_start, pa.list_(pa.int64()))}))
        return chunks


class OrderedLakeInputs(StreamedInputs):
    """Other inputs are read by each run, and their users get slots in the same dictionary."""

    cache: Cache

    def _read_sides(self, options: ABOptions, bucket_count: int, most_bytes: int) -> None:
        roles = self._roles
        side, first = next((side, own) for side in roles.sources if (own := _lake_input(side)))
        owner = int(cache_prefix(first.table.catalog))
        # Without a catalog, tables have nothing to do with one another.
        scope = digest(first.table.catalog or first.table.location, side.unit[0].lower(), self._is_text)
        table_ids = [own.table.cache_id for each in roles.sides if (own := _lake_input(each))]
        self.cache.begin([owner, *table_ids], will_repeat=True)
        self._users = self._dictionary = LakeDictionary(
            self.cache, f"{owner}/users-{scope}", bucket_count, is_text=self._is_text, most_bytes=most_bytes
        )
        try:
            self.assignments = self._relation(roles.assignments, None)
            self.users = None if roles.users is None else self._relation(roles.users, None)
            self.sources = [
                self.assignments
                if each is roles.assignments
                else self._relation(each, untimed_clock(self.assignments, each, roles, options))
                for each in roles.sources
            ]
        except IndexFullError:  # It may be full of users who are long gone.
            self.cache.remove(f"{owner}/users-{scope}")
            raise
        slot_counts, shared = self._dictionary.finish()
        self.slot_counts, self._shared = slot_counts.tolist(), [shared]

    def _rows_of(self, side: Side, source: LakeInput) -> _OrderedRows:
        """A column's id stands for all that its values follow from, since entries of the cache are named after it."""
        projection, reading = self._projections[id(side)], (source.options.decimal, source.options.date_order)
        source.survey_for(projection.targets)
        rows = _OrderedRows(projection, self._users, keeps_key=self._keeps_key(side))
        columns = dict(rows.columns)
        for target in projection.targets:
            own = source.by_name[str(source.own_name(target.name))].column
            column_id = short_hash(own.id, target.type, target.is_key, source.spelling_of(own.name), *reading) >> 8
            columns[target.name] = columns[target.name]._replace(id=column_id)
        rows.columns, rows.key, rows.runs = columns, columns[projection.key], defaultdict(list)
        return rows

    def _relation(self, side: Side, clock: SourceClock | None) -> Relation:
        if (source := _lake_input(side)) is None:
            return self._stream(side, None)
        rows, files = self._rows_of(side, source), source.table.files_by_rows
        parts: dict[Input, str] = {source.of_file(file, ()): name for name, file in files.items()}
        time = self._bounded_time(side, clock)
        wanted = frozenset(
            map(parts.__getitem__, self._needed_parts(parts, time, clock, rows) if time and clock else parts)
        )
        prefix = f"{source.table.cache_id}/order-{digest(rows.key.id, self._dictionary.first_token)}-"
        chooser = RunChooser(self.cache, prefix, {name: each.likely_rows for name, each in files.items()}, wanted)
        chooser.add_fresh(len(self._users.slot_counts))
        in_runs = frozenset[str]().union(*chooser.runs)
        rows.others = [
            each for each in rows.others if isinstance(each, UnreadChunk) and parts[each.part] not in in_runs
        ]
        chunks = self._bucketed(side, source, rows, {name: file for name, file in files.items() if name in in_runs})
        for run in chooser.runs:
            by_bucket, folder = defaultdict(list), chooser.folder_of(run)
            for bucket, chunk in (each for name, own in chunks.items() if name in run for each in own):
                by_bucket[bucket].append(chunk)
            for bucket, own in by_bucket.items():
                rows.runs[bucket].append(RunPlan(folder, own))
                rows.by_bucket[bucket] += own
        rows.row_count = sum(chunk.row_count for chunk in rows.time_chunks())
        return rows

    def _bucketed(
        self, side: Side, source: LakeInput, rows: StreamedRows, files: Mapping[str, LakeFile]
    ) -> dict[str, list[tuple[int, HeldChunk]]]:
        store = _BucketedFiles(source, self._projections[id(side)], rows, self._dictionary, self.cache)
        found = {name: store.cached(file) for name, file in files.items()}
        missing = [name for name, chunks in found.items() if chunks is None]
        read = self._job.here(store.read, [files[name] for name in missing], self._job.threads)
        for done, (name, batches) in enumerate(zip(missing, read, strict=True), 1):
            found[name] = store.add(files[name], batches, self._job, self._keep)
            self._progress(f"Ordering {side.name}", done, len(missing))
        return {name: chunks or [] for name, chunks in found.items()}
