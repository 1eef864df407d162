"""A span is some neighbouring rows of one file, and is what a search works on at a time.

It gives the same postings whether the file has an index for them or its values have to be read.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import pyarrow as pa

from shoal.catalog.schema import Column
from shoal.native.working_arrays import Longs
from shoal.search.indexes.definitions import SearchIndex, TermIndex, VectorIndex
from shoal.search.indexes.inverted import StoredPostings, tokens_of
from shoal.search.indexes.parts import IndexBytes, Part
from shoal.search.indexes.segments import Segment
from shoal.search.indexes.vectors import StoredVectors, read_vectors
from shoal.search.terms import Postings


class Source(Protocol):
    """A file of the home, or a split of a lake's file."""

    @property
    def index_bytes(self) -> IndexBytes: ...

    def take(self, columns: Sequence[Column], rows: Longs) -> list[pa.Array]:
        """The values of some rows, which ascend."""


def head_of(segment: Segment | None, index: SearchIndex) -> Part | None:
    """An index without a name only says how to cut a column's values into terms."""
    return segment.heads.get(index.key) if segment and index.name else None


@dataclass
class Span:
    source: Source
    start: int
    row_count: int
    read_column: Callable[[Column], pa.Array]
    live: pa.BooleanArray | None = None  # None if no row is dead
    identity: Hashable = None  # of its live rows, for good
    segment: Segment | None = None
    _postings: dict[TermIndex, Postings] = field(default_factory=dict)

    def has(self, index: SearchIndex) -> bool:
        return head_of(self.segment, index) is not None

    def postings(self, index: TermIndex) -> Postings:
        if (found := self._postings.get(index)) is None:
            if self.segment and (head := head_of(self.segment, index)):
                first_row = self.start - self.segment.start
                found = StoredPostings(self.source.index_bytes, head, index.name, first_row, self.row_count)
            else:
                found = tokens_of(self.read_column(index.column), index)
            self._postings[index] = found
        return found

    def vectors(self, index: VectorIndex) -> StoredVectors | None:
        head = head_of(self.segment, index)
        return read_vectors(self.source.index_bytes, head, index) if head else None

    def of_rows(self, rows: Longs) -> "Span":
        """Some of its rows, as if they were neighbours and had no index."""
        return Span(self.source, 0, len(rows), lambda column: self.source.take([column], rows + self.start)[0])
