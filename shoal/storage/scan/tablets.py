"""The one way to a table's rows. A tablet is a list of chunks: plain data, for whoever sees the files.

A chunk is a row group as it is stored; or the live rows of one or a few; or, where rows with equal keys have yet to
merge, all of a tablet's row groups.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import compress, groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shoal.catalog.schema import DUPLICATE, UNIQUE, Column, Schema
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Rows, Table
from shoal.recovery.cooling import are_remote
from shoal.recovery.paths import HomePaths
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.format.pieces import Piece, stretches_of
from shoal.storage.format.reader import READ_AHEAD, DataFile, ValueRange, column_ranges, range_of, read_footer
from shoal.storage.format.writer import ROW_GROUP_ROWS
from shoal.storage.key_models import DELETE_SIGN, Merge, deciding_columns, hidden_column
from shoal.storage.scan.cached_columns import cache_folder, read_columns, read_live_columns
from shoal.storage.scan.live_rows import Tablet, may_have_dead_rows, read_tablets
from shoal.storage.scan.rowsets import plan_scan
from shoal.types import arrow

_SMALL_BATCH_ROWS = 1 << 15


class RowGroup(NamedTuple):
    file: DataFile
    number: int

    @property
    def row_groups(self) -> tuple["RowGroup", ...]:
        return (self,)

    @property
    def row_count(self) -> int:
        return read_footer(self.file).row_counts[self.number]

    @property
    def identity(self) -> str:
        return f"{cache_folder(self.file)} {self.file.tail_checksum} {self.number}"

    def range(self, column: Column, cache: Cache | None = None) -> ValueRange:
        return column_ranges(self.file, column)[self.number]

    def read(
        self, columns: Sequence[Column], encoded: Collection[Column] = (), cache: Cache | None = None
    ) -> dict[Column, pa.Array]:
        """Columns in `encoded` come as dictionary arrays. Integers and decimals may come narrower than their type."""
        return read_columns([self], columns, encoded, cache)


class LiveRows(NamedTuple):
    row_groups: tuple[RowGroup, ...]
    live: pa.BooleanArray | None  # None if no row is dead
    row_count: int

    @property
    def identity(self) -> str:
        stored = "+".join(each.identity for each in self.row_groups)
        if self.live is None:
            return stored
        return f"{stored} {hashlib.sha256(np.packbits(arrow.as_mask(self.live)).data).hexdigest()}"

    def range(self, column: Column, cache: Cache | None = None) -> ValueRange:
        return range_of(self.read([column], (), cache)[column])

    def read(
        self, columns: Sequence[Column], encoded: Collection[Column] = (), cache: Cache | None = None
    ) -> dict[Column, pa.Array]:
        if self.live is None:
            return read_columns(self.row_groups, columns, encoded, cache)
        return read_live_columns(self.row_groups, self.live, columns, encoded, cache)


class MergedTablet(NamedTuple):
    schema: Schema
    row_groups: tuple[RowGroup, ...]  # the oldest first
    keeps_deletions: bool

    @property
    def row_count(self) -> int:
        """Counts the rows before they merge."""
        return sum(each.row_count for each in self.row_groups)

    @property
    def identity(self) -> str:
        return "+".join(each.identity for each in self.row_groups)

    def range(self, column: Column, cache: Cache | None = None) -> ValueRange:
        return range_of(self.read([column], (), cache)[column])

    def read(
        self, columns: Sequence[Column], encoded: Collection[Column] = (), cache: Cache | None = None
    ) -> dict[Column, pa.Array]:
        needed = list(dict.fromkeys([*deciding_columns(self.schema), *columns]))
        parts = [each.read(needed, (), cache) for each in self.row_groups]
        arrays = {c: pa.concat_arrays([arrow.as_type(part[c], c.type) for part in parts]) for c in needed}
        merge = Merge(self.schema, arrays.__getitem__, keeps_deletions=self.keeps_deletions)
        merged = {column: merge.apply(column, arrays[column]) for column in columns}
        return {c: array.dictionary_encode() if c in encoded else array for c, array in merged.items()}


Chunk = RowGroup | LiveRows | MergedTablet
Matching = Callable[[Sequence[int], DataFile], Sequence[int]]  # those of a file's row groups that may be wanted


def _matching_groups(pieces: Iterable[Piece], matching: Matching | None) -> list[RowGroup]:
    return [
        RowGroup(file, at)
        for file, numbers, _ in pieces
        for at in (numbers if matching is None else matching(numbers, file))
    ]


def _stored_chunks(schema: Schema, groups: list[RowGroup], keeps_deletions: bool) -> Sequence[Chunk]:
    sign = hidden_column(schema, DELETE_SIGN)
    # Within a file, a tablet's keys are already distinct.
    is_merged = schema.model == DUPLICATE or len(list(groupby(each.file for each in groups))) <= 1
    if not is_merged or (sign and not keeps_deletions and any(any(each.range(sign)[:2]) for each in groups)):
        return [MergedTablet(schema, tuple(groups), keeps_deletions)]
    return groups


def _live_chunks(tablet: Tablet, rowset_ids: Collection[int], matching: Matching | None) -> Iterator[Chunk]:
    groups = _matching_groups((each for each in tablet.pieces if each.file.id.rowset_id in rowset_ids), matching)
    if tablet.bits is None:
        yield from groups
        return
    wanted = {(file.id.rowset_id, number) for file, number in groups}
    for whole in stretches_of(tablet.pieces, ROW_GROUP_ROWS):
        are_wanted = [(file.id.rowset_id, number) in wanted for file, number in whole.groups]
        if not any(are_wanted):
            continue
        for places, start, row_count in [whole] if all(are_wanted) else compress(whole.apart(), are_wanted):
            own, live = tuple(map(RowGroup._make, places)), tablet.live(start, row_count)
            if live is None:
                yield own[0] if len(own) == 1 else LiveRows(own, None, row_count)
            elif live.true_count:  # It is copied, so that it begins at a word, and a backend is sent no other bits.
                yield LiveRows(own, pa.concat_arrays([live]), live.true_count)


def plan_chunks(
    paths: HomePaths,
    snapshot: Snapshot,
    table: Table,
    rowsets: Rows,
    buckets: Mapping[int, Collection[int]] | None = None,
    matching: Matching | None = None,
    *,
    keeps_deletions: bool = False,
) -> dict[int, list[Chunk]]:
    """By bucket. Keep the snapshot until they have been read.

    `buckets` says, by partition id, which are wanted. Where rows merge on reading, `matching` must go by key columns
    alone. With `keeps_deletions`, a UNIQUE table's rowsets are merged among themselves, as if it had no others.
    """
    schema = table.schema
    chunks: dict[int, list[Chunk]] = defaultdict(list)
    is_marked = may_have_dead_rows(snapshot, table, rowsets) and not (keeps_deletions and schema.model == UNIQUE)
    is_together = schema.model == DUPLICATE and buckets is None and not is_marked
    is_in_store = are_remote(paths, snapshot, rowsets).any()
    if is_in_store and not is_together:  # This fetches the footers of all partitions at once.
        plan_scan(paths, snapshot, rowsets, None if buckets is None else set[int]().union(*buckets.values()))
    parts = [rowsets] if is_together else np.split(rowsets, np.flatnonzero(np.diff(rowsets["partition_id"])) + 1)
    deleted_from = set(rowsets["partition_id"][snapshot.deleted_counts(rowsets) > 0].tolist())
    for own in filter(len, parts):
        partition_id = int(own["partition_id"][0])
        wanted = None if buckets is None else buckets[partition_id]
        if is_marked and (schema.model == UNIQUE or partition_id in deleted_from):
            rowset_ids = set(own["id"].tolist())
            for bucket, tablet in read_tablets(paths, snapshot, table, partition_id, wanted).items():
                chunks[bucket] += _live_chunks(tablet, rowset_ids, matching)
        else:
            for bucket, pieces in plan_scan(paths, snapshot, own, wanted).items():
                chunks[bucket] += _stored_chunks(schema, _matching_groups(pieces, matching), keeps_deletions)
    ordered = {bucket: own for bucket, own in sorted(chunks.items()) if own}
    if is_in_store:
        READ_AHEAD.note_plan(each for own in ordered.values() for chunk in own for each in chunk.row_groups)
    return ordered


def read_rows(chunks: Iterable[Chunk], columns: Sequence[Column]) -> Iterator[pa.Table]:
    """Small chunks are joined, as each batch has a fixed cost downstream."""
    gathered: list[pa.Table] = []
    row_count = 0
    for chunk in chunks:
        arrays = chunk.read(columns)
        gathered.append(pa.table([arrays[column] for column in columns], [column.name for column in columns]))
        row_count += len(gathered[-1])
        if row_count >= _SMALL_BATCH_ROWS:
            yield pa.concat_tables(gathered)
            gathered, row_count = [], 0
    if row_count:
        yield pa.concat_tables(gathered)


def scan_table(paths: HomePaths, snapshot: Snapshot, table: Table, columns: Sequence[Column]) -> Iterator[pa.Table]:
    for chunks in plan_chunks(paths, snapshot, table, snapshot.rowsets(table)).values():
        yield from read_rows(chunks, columns)
