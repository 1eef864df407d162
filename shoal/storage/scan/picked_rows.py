"""The rows that a search has picked, as a scan's chunks."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa

from shoal.catalog.schema import Column
from shoal.search.masks import rows_of
from shoal.search.picking import Picks
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.format.pieces import row_weight
from shoal.storage.format.reader import DataFile
from shoal.storage.scan.searched_files import FileSource, group_starts, groups_between, take_rows
from shoal.storage.scan.tablets import RowGroup
from shoal.types import arrow

MOST_WEIGHT = 1 << 15  # More than so many usual rows are read a row group at a time.


class PickedRows(NamedTuple):
    """Some live rows of one tablet's share of one file."""

    file: DataFile
    start: int  # the row that the mask begins at
    mask: pa.BooleanArray
    row_count: int
    given: Mapping[Column, pa.Array]  # values that are in no file

    @property
    def weight(self) -> int:
        return self.row_count * row_weight(self.file)

    @property
    def row_groups(self) -> tuple[RowGroup, ...]:
        return tuple(RowGroup(self.file, groups_between(self.file, each.start, 0).start) for each in self.by_group())

    def cut(self, bounds: Iterable[int]) -> Iterator["PickedRows"]:
        """Yields those of its rows that lie between each two bounds, where there are any."""
        done_count = 0
        for start, stop in pairwise(bounds):
            start = max(start, self.start)
            if count := (mask := self.mask[start - self.start : stop - self.start]).true_count:
                given = {column: values.slice(done_count, count) for column, values in self.given.items()}
                yield PickedRows(self.file, start, mask, count, given)
                done_count += count

    def by_group(self) -> Iterator["PickedRows"]:
        groups = groups_between(self.file, self.start, self.start + len(self.mask))
        return self.cut(group_starts(self.file)[groups.start : groups.stop + 1])

    def read(self, columns: Sequence[Column], cache: Cache | None) -> dict[Column, pa.Array]:
        stored = list(dict.fromkeys(each for each in columns if each not in self.given))
        arrays = take_rows(self.file, stored, rows_of(self.mask) + self.start, cache) if stored else []
        return {**dict(zip(stored, arrays, strict=True)), **self.given}


def read_picked(chunks: Sequence[PickedRows], columns: Sequence[Column], cache: Cache | None) -> dict[Column, pa.Array]:
    parts = [each.read(columns, cache) for each in chunks]
    if not parts:
        return {column: pa.nulls(0, arrow.data_type(column.type)) for column in columns}
    return {column: pa.concat_arrays([each[column] for each in parts]) for column in columns}


def by_bucket(found: Iterable[Picks]) -> dict[int, list[PickedRows]]:
    chunks: dict[int, list[PickedRows]] = defaultdict(list)
    for source, start, mask, given in found:
        assert isinstance(source, FileSource)
        buckets, starts = list(source.live_file.groups), source.live_file.bucket_starts
        bounds = starts[bisect_right(starts, start) - 1 : bisect_right(starts, start + len(mask) - 1) + 1]
        for each in PickedRows(source.live_file.file, start, mask, 0, given).cut(bounds):
            own = chunks[buckets[bisect_right(starts, each.start) - 1]]
            own += [each] if each.weight <= MOST_WEIGHT else each.by_group()
    return dict(sorted(chunks.items()))
