"""A file's indexes are built a segment at a time, which is as many neighbouring rows as fit in a budget of memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from shoal.catalog.schema import Column
from shoal.search.indexes.definitions import SearchIndex, TermIndex
from shoal.search.indexes.inverted import InvertedBuilder
from shoal.search.indexes.parts import Part
from shoal.search.indexes.vectors import VectorBuilder

SEGMENT_BYTES = 256 << 20
SEGMENT_ROWS = 1 << 21
_ADDED_BYTES = 4 << 20  # of values at a time, whose n-grams take twenty times as much


class Segment(NamedTuple):
    start: int  # its first row in the file
    row_count: int
    heads: Mapping[str, Part]  # by the key of each index


class SegmentWriter:
    def __init__(self, indexes: Sequence[SearchIndex], sink: pa.NativeFile) -> None:
        self._indexes, self._sink = indexes, sink
        self.segments: list[Segment] = []
        self._begin(0)

    def _begin(self, start: int) -> None:
        self._start, self._row_count = start, 0
        self._builders = [
            InvertedBuilder(each) if isinstance(each, TermIndex) else VectorBuilder(each) for each in self._indexes
        ]

    def add(self, values: Mapping[Column, pa.Array]) -> None:
        """Takes the next rows of the file, and writes each segment that they fill."""
        row_count = len(values[self._indexes[0].column])
        step = max(row_count * _ADDED_BYTES // (sum(each.nbytes for each in values.values()) + 1), 1)
        for start in range(0, row_count, step):
            for index, builder in zip(self._indexes, self._builders, strict=True):
                builder.add(values[index.column].slice(start, step))
            self._row_count += min(step, row_count - start)
            if self._row_count >= SEGMENT_ROWS or sum(each.size_bytes for each in self._builders) >= SEGMENT_BYTES:
                self.flush()

    def flush(self) -> None:
        if self._row_count:
            parts = (builder.write(self._sink) for builder in self._builders)
            heads = {index.key: part for index, part in zip(self._indexes, parts, strict=True) if part}
            self.segments.append(Segment(self._start, self._row_count, heads))
            self._begin(self._start + self._row_count)


def cut_by_segments(segments: Sequence[Segment], start: int, stop: int) -> list[tuple[Segment | None, int, int]]:
    """Cuts a range of a file's rows where its segments meet. A file has segments for all its rows, or none."""
    if not segments:
        return [(None, start, stop)]
    shares = ((each, max(each.start, start), min(each.start + each.row_count, stop)) for each in segments)
    return [share for share in shares if share[1] < share[2]]
