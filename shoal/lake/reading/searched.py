"""A lake table as a search sees it. A split's live rows are numbered in order, and its indexes are in the cache."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shoal.catalog.schema import Column
from shoal.editlog import record
from shoal.editlog.errors import DamageError
from shoal.lake.columns import LakeColumn, has_moments
from shoal.lake.reading.rows import SplitReader, splits_of
from shoal.lake.table import Access, LakeTable, Split, digest
from shoal.native.working_arrays import Longs
from shoal.search.indexes.definitions import SearchIndex
from shoal.search.indexes.parts import Part
from shoal.search.indexes.segments import Segment, SegmentWriter, cut_by_segments
from shoal.search.masks import rows_of
from shoal.search.picking import Picks
from shoal.search.spans import Span, head_of
from shoal.storage.cache.disk_cache import MAPPED, Cache
from shoal.types import arrow

_SEGMENTS = b"segments"  # in an entry's metadata


def only_rows(batches: Iterable[pa.RecordBatch], rows: Longs) -> Iterator[pa.RecordBatch]:
    """`rows` ascend, and count through the batches."""
    start = 0
    for batch in batches:
        first, stop = rows.searchsorted([start, start + len(batch)])
        if first < stop:
            yield batch.take(rows[first:stop] - start) if batch.num_columns else batch.slice(0, stop - first)
        if stop == len(rows):
            return
        start += len(batch)


@dataclass(frozen=True)
class _Entry:
    """It is known by its path and its segments' checksums, so what is remembered of it outlasts its mapping."""

    key: tuple[str, bytes]
    segments: Sequence[Segment] = field(compare=False)
    content: Callable[[], pa.Buffer | None] = field(compare=False)

    def read(self, parts: Sequence[Part], index_name: str) -> bytes:
        content = memoryview(self.content() or b"")
        pieces = [content[offset : offset + size_bytes] for offset, size_bytes, _ in parts]
        if any(zlib.crc32(piece) != part[2] for piece, part in zip(pieces, parts, strict=True)):
            raise DamageError(f"{self.key[0]}, which has index {index_name}, has been damaged or evicted. Try again.")
        return b"".join(pieces)


class _SplitSource(NamedTuple):
    access: Access
    split: Split
    columns: Mapping[Column, LakeColumn]
    index_bytes: _Entry

    def batches(self, columns: Sequence[Column]) -> Iterator[pa.RecordBatch]:
        return iter(SplitReader(self.access, self.split, [self.columns[each] for each in columns]))

    def take(self, columns: Sequence[Column], rows: Longs) -> list[pa.Array]:
        return list(pa.concat_batches(list(only_rows(self.batches(columns), rows))).columns) if columns else []

    def read_column(self, start: int, stop: int, column: Column) -> pa.Array:
        return self.take([column], np.arange(start, stop))[0]


def _decoded(rows: pa.Table) -> tuple[bytes, pa.Buffer]:
    return rows.schema.metadata[_SEGMENTS], arrow.one_array(rows[0]).buffers()[1]


def _content(root: str, name: str) -> pa.Buffer | None:
    found = MAPPED.get(f"{root}/{name}", _decoded)
    return None if found is None else found[1]


_NO_ENTRY = _Entry(("", b""), (), lambda: None)


class SearchedLake:
    def __init__(
        self,
        table: LakeTable,
        indexes: Sequence[SearchIndex],
        cache: Cache | None,
        wanted_splits: Callable[[Access], Iterable[Split]] | None = None,
    ) -> None:
        """All its `indexes` are built for a split when one of them is first needed."""
        self._table, self._access, self._wanted_splits = table, table.access(cache), wanted_splits
        self._columns = {each.column: each for each in table.columns}
        self._indexes = [each for each in indexes if not has_moments(self._columns[each.column].kind)]
        self.index_keys = sorted(each.key for each in self._indexes)
        self._has_room = cache is not None
        if cache is not None:
            cache.begin([table.cache_id], will_repeat=bool(self._indexes))

    def _build(self, source: _SplitSource) -> pa.Table:
        columns, sink = list({each.column for each in self._indexes}), pa.BufferOutputStream()
        writer = SegmentWriter(self._indexes, sink)
        for batch in source.batches(columns):
            writer.add(dict(zip(columns, batch.columns, strict=True)))
        writer.flush()
        content = pa.array(np.frombuffer(sink.getvalue(), np.uint8))
        return pa.table([content], ["bytes"], metadata={_SEGMENTS: record.encode(writer.segments)})

    def _entry(self, source: _SplitSource) -> _Entry:
        if (cache := self._access.cache) is None:
            return _NO_ENTRY
        file, first_row = source.split.file, source.split.first_row
        folder = self._access.folder(file)
        name = f"{folder}/{first_row}-indexes-{digest(file.rows_identity, *self.index_keys)}"
        cache.use([folder])
        if (found := cache.read(name, _decoded)) is None and self._has_room:
            self._has_room = cache.write(name, self._build(source))  # Without room, the other splits are scanned.
            found = cache.read(name, _decoded)
        if found is None:
            return _NO_ENTRY
        segments = found[0]
        return _Entry(
            (f"{cache.root}/{name}", segments),
            list(map(Segment._make, record.decode(segments))),
            partial(_content, cache.root, name),
        )

    def _spans_of(self, split: Split, indexes: Sequence[SearchIndex]) -> Iterator[Span]:
        source = _SplitSource(self._access, split, self._columns, _NO_ENTRY)
        if any(each.name and each.key in self.index_keys for each in indexes):
            source = source._replace(index_bytes=self._entry(source))
        segments, identity = source.index_bytes.segments, (split.file.rows_identity, split.first_row)
        if segments and all(head_of(segment, each) for segment in segments for each in indexes):
            for segment in segments:
                start, stop = segment.start, segment.start + segment.row_count
                read_column = partial(source.read_column, start, stop)
                yield Span(source, start, stop - start, read_column, None, (identity, start, stop), segment)
            return
        columns, first = list({each.column for each in indexes}), 0
        for batch in filter(len, source.batches(columns)):
            for own, start, stop in cut_by_segments(segments, first, first + len(batch)):
                arrays = dict(zip(columns, batch.slice(start - first, stop - start).columns, strict=True))
                yield Span(source, start, stop - start, arrays.__getitem__, None, (identity, start, stop), own)
            first += len(batch)

    def spans(self, indexes: Sequence[SearchIndex], *, is_pruned: bool) -> Iterator[Span]:
        if is_pruned and self._wanted_splits:
            splits = self._wanted_splits(self._access)
        else:
            splits = (each for file in self._table.files for each in splits_of(self._access, file))
        for split in splits:
            yield from self._spans_of(split, indexes)


class PickedSplit(NamedTuple):
    split: Split
    picks: list[tuple[int, pa.BooleanArray]]  # masks, each with the row that it begins at
    given: Mapping[Column, pa.Array]

    @property
    def row_count(self) -> int:
        return sum(mask.true_count for _, mask in self.picks)

    @property
    def rows(self) -> Longs:
        return np.concatenate([rows_of(mask) + start for start, mask in self.picks])


def by_file(found: Iterable[Picks]) -> dict[str, list[PickedSplit]]:
    """Returns the picks by their files' locations."""
    files: dict[str, list[PickedSplit]] = {}
    for _, run in groupby(found, lambda each: id(each.source)):
        own = list(run)
        source = own[0].source
        assert isinstance(source, _SplitSource)
        given = {column: pa.concat_arrays([each.given[column] for each in own]) for column in own[0].given}
        picked = PickedSplit(source.split, [(each.start, each.mask) for each in own], given)
        files.setdefault(source.split.file.location, []).append(picked)
    return files
