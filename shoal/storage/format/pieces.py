"""A tablet's rows as they lie in files: a piece of each, and stretches of row groups that are read as one.

A row's *position* counts through a tablet's pieces, oldest first.
"""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import pyarrow as pa

from shoal.catalog.memory_cache import cached
from shoal.catalog.schema import Column
from shoal.storage.format.reader import DataFile, is_tiny, read_footer, read_row_groups, read_tiny_row_groups
from shoal.types.arrow import one_array

_SMALL_ROWS = 1 << 14
_JOINED_COUNTS = (64, 8, 1)
_USUAL_ROW_BYTES = 256

Place = tuple[DataFile, int]  # of a row group


class Piece(NamedTuple):
    """One tablet's share of one file."""

    file: DataFile
    row_groups: Sequence[int]
    row_count: int


class Stretch(NamedTuple):
    """Neighbouring row groups of a tablet."""

    groups: tuple[Place, ...]
    start: int  # the position of its first row
    row_count: int

    def apart(self) -> Iterator["Stretch"]:
        start = self.start
        for file, number in self.groups:
            row_count = read_footer(file).row_counts[number]
            yield Stretch(((file, number),), start, row_count)
            start += row_count


def starts_of(pieces: Sequence[Piece]) -> list[int]:
    """The position at which each piece begins, and the one at which the last ends."""
    return list(accumulate((piece.row_count for piece in pieces), initial=0))


def places_of(pieces: Sequence[Piece]) -> tuple[Place, ...]:
    return tuple((file, number) for file, numbers, _ in pieces for number in numbers)


@cached(16 << 20)
def row_weight(file: DataFile) -> int:
    """How many usual rows one of this file's stands for, so that rows of long texts are joined less."""
    metadata = read_footer(file).metadata
    size_bytes: int = sum(metadata.row_group(at).total_byte_size for at in range(metadata.num_row_groups))
    return 1 if is_tiny(file) else size_bytes // max(metadata.num_rows * _USUAL_ROW_BYTES, 1) + 1


def _of_small(pieces: Sequence[Piece], starts: Sequence[int], first: int, stop: int) -> Iterator[Stretch]:
    """They are joined by count, from the oldest on. So a new load leaves most stretches as the cache has them."""
    for count in _JOINED_COUNTS:
        while first + count <= stop:
            yield Stretch(
                places_of(pieces[first : first + count]), starts[first], starts[first + count] - starts[first]
            )
            first += count


def _of_large(piece: Piece, start: int, most_rows: int) -> Iterator[Stretch]:
    row_counts = read_footer(piece.file).row_counts
    groups: list[Place] = []
    row_count = 0
    for number in piece.row_groups:
        if groups and row_count + row_counts[number] > most_rows:
            yield Stretch(tuple(groups), start, row_count)
            groups, start, row_count = [], start + row_count, 0
        groups.append((piece.file, number))
        row_count += row_counts[number]
    yield Stretch(tuple(groups), start, row_count)


def stretches_of(pieces: Sequence[Piece], most_rows: int = 0) -> list[Stretch]:
    """Small pieces are joined, as each stretch has a fixed cost. So are a large one's row groups, up to `most_rows`."""
    starts, stretches = starts_of(pieces), list[Stretch]()
    weights = [row_weight(piece.file) for piece in pieces]
    for are_small, run in groupby(
        range(len(pieces)), lambda at: (starts[at + 1] - starts[at]) * weights[at] < _SMALL_ROWS
    ):
        places = list(run)
        if are_small:
            stretches += _of_small(pieces, starts, places[0], places[-1] + 1)
        else:
            stretches += (each for at in places for each in _of_large(pieces[at], starts[at], most_rows // weights[at]))
    return stretches


def cache_prefix(groups: Sequence[Place]) -> str:
    """Begins the names of these row groups' entries in the cache. They lie in the folder of the last one's file."""
    file, number = groups[-1]
    prefix = f"{file.id.key}/{file.tail_checksum:08x}-{number}"
    if len(groups) == 1:
        return prefix
    members = repr([(file.id.rowset_id, file.tail_checksum, number) for file, number in groups])
    return f"{prefix}-{hashlib.sha256(members.encode()).hexdigest()[:24]}"


def read_groups(
    groups: Sequence[Place], columns: Sequence[Column], encoded: Collection[Column] = ()
) -> list[pa.ChunkedArray]:
    """Decodes these columns. Those in `encoded` may come as dictionary arrays, each chunk with its own values."""
    if len(groups) > 1 and all(is_tiny(file) for file, _ in groups):
        return [pa.chunked_array([read_tiny_row_groups(groups, column)]) for column in columns]
    if not all(column.id in read_footer(file).positions for column in encoded for file, _ in groups):
        encoded = ()
    parts = [rows for file, number in groups for rows in read_row_groups(file, [number], columns, encoded)]
    return [pa.chunked_array([one_array(rows[at]) for rows in parts]) for at in range(len(columns))]
