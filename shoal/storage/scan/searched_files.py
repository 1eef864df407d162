"""A table's files as a search sees them: each as one run of rows, with one bitmap of those that are live."""

import hashlib
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shoal.catalog.memory_cache import MemoryCache, cached
from shoal.catalog.schema import Column
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Rows, Table
from shoal.native.working_arrays import Longs
from shoal.recovery.paths import HomePaths
from shoal.search.indexes.definitions import SearchIndex
from shoal.search.indexes.parts import Part
from shoal.search.indexes.segments import cut_by_segments
from shoal.search.masks import bits_of
from shoal.search.spans import Span, head_of
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.format.pieces import starts_of
from shoal.storage.format.reader import DataFile, read_footer, read_parts
from shoal.storage.scan.cached_columns import cache_folder, read_columns
from shoal.storage.scan.live_rows import read_tablets
from shoal.storage.scan.rowsets import plan_scan
from shoal.storage.scan.tablets import Matching
from shoal.types import arrow

_SCANNED_ROWS = 1 << 16  # of small row groups, that are scanned as one span
_SHARE_BYTES = 200


@cached(32 << 20, lambda starts, file: 40 * len(starts))
def group_starts(file: DataFile) -> list[int]:
    """The row at which each row group begins, and the one at which the last ends."""
    return list(accumulate(read_footer(file).row_counts, initial=0))


def groups_between(file: DataFile, start: int, stop: int) -> range:
    starts = group_starts(file)
    return range(bisect_right(starts, start) - 1, bisect_left(starts, stop))


def take_rows(file: DataFile, columns: Sequence[Column], rows: Longs, cache: Cache | None) -> list[pa.Array]:
    """Only the row groups that have some of the rows are read."""
    starts, parts = group_starts(file), []
    groups = groups_between(file, int(rows[0]), int(rows[-1]) + 1)
    bounds = rows.searchsorted(starts[groups.start : groups.stop + 1]).tolist()
    for number, first, stop in zip(groups, bounds, bounds[1:], strict=False):
        if first < stop and columns:
            arrays = read_columns([(file, number)], columns, (), cache)
            if stop - first < starts[number + 1] - starts[number]:
                places = pa.array(rows[first:stop] - starts[number])
                arrays = {column: values.take(places) for column, values in arrays.items()}
            parts.append([arrow.as_type(arrays[column], column.type) for column in columns])
    return [own[0] if len(own) == 1 else pa.concat_arrays(own) for own in zip(*parts, strict=True)]


def lacking(paths: HomePaths, snapshot: Snapshot, rowsets: Rows, indexes: Sequence[SearchIndex]) -> Rows:
    """Those of the rowsets whose files lack one of the indexes."""
    rowsets = rowsets[rowsets["file_bytes"] > 0] if indexes else rowsets[:0]
    files = {piece.file for pieces in plan_scan(paths, snapshot, rowsets).values() for piece in pieces}
    return rowsets[np.isin(rowsets["id"], [each.id.rowset_id for each in files if not has_all(each, indexes)])]


def has_all(file: DataFile, indexes: Sequence[SearchIndex]) -> bool:
    segments = read_footer(file).segments
    return bool(segments) and all(head_of(segment, each) for segment in segments for each in indexes)


class FileIndexes(NamedTuple):
    file: DataFile

    def read(self, parts: Sequence[Part], index_name: str) -> bytes:
        return read_parts(self.file, parts, f"index {index_name}")


@dataclass(eq=False)
class LiveFile:
    file: DataFile
    groups: dict[int, Sequence[int]]  # by bucket, in order
    live: pa.BooleanArray | None

    @cached_property
    def identity(self) -> bytes:
        """Stands for its live rows."""
        own = hashlib.sha256(f"{self.file.path} {self.file.tail_checksum}".encode())
        if self.live is not None:
            own.update(bits_of(self.live).data)
        return own.digest()

    @cached_property
    def bucket_starts(self) -> list[int]:
        starts = group_starts(self.file)
        return [*(starts[own[0]] for own in self.groups.values()), starts[-1]]


class FileSource(NamedTuple):
    live_file: LiveFile
    cache: Cache | None

    @property
    def index_bytes(self) -> FileIndexes:
        return FileIndexes(self.live_file.file)

    def take(self, columns: Sequence[Column], rows: Longs) -> list[pa.Array]:
        return take_rows(self.live_file.file, columns, rows, self.cache)

    def read_column(self, start: int, stop: int, column: Column) -> pa.Array:
        file = self.live_file.file
        groups = groups_between(file, start, stop)
        values = read_columns([(file, number) for number in groups], [column], (), self.cache)[column]
        return values.slice(start - group_starts(file)[groups.start], stop - start)


_LATEST = MemoryCache[tuple[bytes, list[LiveFile]]](256 << 20)  # by partition, with what they were made from


def _live_files(paths: HomePaths, snapshot: Snapshot, table: Table, partition_id: int) -> list[LiveFile]:
    rowsets, marks = snapshot.partition_rowsets(table.id, partition_id), snapshot.marks(table.id, partition_id)
    key, made_from = (paths.files, table.id, partition_id), rowsets.tobytes() + marks.tobytes()
    if (known := _LATEST.get(key)) is not None and known[0] == made_from:
        return known[1]
    groups: dict[DataFile, dict[int, Sequence[int]]] = defaultdict(dict)
    masks: dict[DataFile, list[pa.BooleanArray]] = defaultdict(list)
    for bucket, tablet in read_tablets(paths, snapshot, table, partition_id).items():
        for (file, numbers, row_count), start in zip(tablet.pieces, starts_of(tablet.pieces), strict=False):
            live = tablet.live(start, row_count)
            groups[file][bucket] = numbers
            masks[file].append(pa.repeat(True, row_count) if live is None else live)
    files = []
    for file in sorted(groups, key=lambda each: each.version):
        if (live := pa.concat_arrays(masks[file])).true_count:
            files.append(LiveFile(file, groups[file], live if live.false_count else None))
    size_bytes = sum(_SHARE_BYTES * len(each.groups) + (each.live.nbytes if each.live else 0) for each in files)
    _LATEST.put(key, (made_from, files), size_bytes + len(made_from))
    return files


def _runs(file: DataFile, groups: Sequence[int], most_rows: float) -> list[tuple[int, int]]:
    """Joins neighbouring row groups into ranges of rows."""
    starts, runs = group_starts(file), list[tuple[int, int]]()
    for number in groups:
        if runs and runs[-1][1] == starts[number] and starts[number + 1] - runs[-1][0] <= most_rows:
            runs[-1] = runs[-1][0], starts[number + 1]
        else:
            runs.append((starts[number], starts[number + 1]))
    return runs


@dataclass
class SearchedTable:
    """`partitions`, `buckets` and `matching` are what pruning has left, as `plan_chunks` takes them."""

    paths: HomePaths
    snapshot: Snapshot
    table: Table
    partitions: Rows
    buckets: Mapping[int, Collection[int]] | None
    matching: Matching | None
    cache: Cache | None
    _files: dict[int, list[LiveFile]] = field(default_factory=dict)

    def _files_of(self, partition_id: int) -> list[LiveFile]:
        if partition_id not in self._files:
            self._files[partition_id] = _live_files(self.paths, self.snapshot, self.table, partition_id)
            if self.cache:
                self.cache.use(cache_folder(each.file) for each in self._files[partition_id])
        return self._files[partition_id]

    def _wanted_groups(self, live_file: LiveFile, partition_id: int) -> Sequence[int]:
        if self.buckets is None and self.matching is None:
            return range(len(group_starts(live_file.file)) - 1)
        buckets = live_file.groups.keys() if self.buckets is None else self.buckets[partition_id]
        shares = [live_file.groups[each] for each in sorted(buckets) if each in live_file.groups]
        return [at for own in shares for at in (own if self.matching is None else self.matching(own, live_file.file))]

    @cached_property
    def _pruned(self) -> list[tuple[LiveFile, Sequence[int]]]:
        ids = self.partitions["id"].tolist()
        return [(each, self._wanted_groups(each, own)) for own in ids for each in self._files_of(own)]

    @property
    def spare_group_count(self) -> int:
        """Counts the row groups that pruning has left, beyond the first of each file."""
        return sum(len(groups) - 1 for _, groups in self._pruned if groups)

    def _spans_of(self, live_file: LiveFile, groups: Sequence[int], indexes: Sequence[SearchIndex]) -> Iterator[Span]:
        source, segments = FileSource(live_file, self.cache), read_footer(live_file.file).segments
        is_indexed = has_all(live_file.file, indexes)
        if is_indexed and isinstance(groups, range):
            runs = [(0, group_starts(live_file.file)[-1])]
        else:
            runs = _runs(live_file.file, groups, float("inf") if is_indexed else _SCANNED_ROWS)
        for run in runs:
            for segment, start, stop in cut_by_segments(segments, *run):
                live = None if live_file.live is None else live_file.live.slice(start, stop - start)
                read_column, identity = partial(source.read_column, start, stop), (live_file.identity, start, stop)
                yield Span(source, start, stop - start, read_column, live, identity, segment)

    def spans(self, indexes: Sequence[SearchIndex], *, is_pruned: bool) -> Iterator[Span]:
        if is_pruned:
            files = self._pruned
        else:
            ids = self.snapshot.partitions(self.table)["id"].tolist()
            files = [(each, range(len(group_starts(each.file)) - 1)) for own in ids for each in self._files_of(own)]
        for live_file, groups in files:
            yield from self._spans_of(live_file, groups, indexes)
