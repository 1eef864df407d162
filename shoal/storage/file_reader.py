"""Reads row groups of a table file. No byte is decoded before its checksum has been checked."""

import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from catalog.schema import Column
from editlog import record
from editlog.errors import DamageError
from shoal.storage.file_format import CHUNK, FILESYSTEM, FORMAT_VERSION


class DataFile(NamedTuple):
    """A file as the catalog knows it. Files never change, so this is also a cache key."""

    path: str
    size_bytes: int
    tail_bytes: int
    tail_checksum: int


class Footer(NamedTuple):
    metadata: pq.FileMetaData
    positions: dict[int, int]  # of each column in the file, by its id
    chunks: NDArray[np.void]  # by row group and position

    def value_range(self, row_group: int, column: Column) -> tuple[Any, Any] | None:
        """The least and greatest value as stored, if the file records them. Dates and times are integers."""
        statistics = self.metadata.row_group(row_group).column(self.positions[column.id]).statistics
        if statistics is None or not statistics.has_min_max:
            return None
        is_text = statistics.physical_type == "BYTE_ARRAY"
        return (statistics.min, statistics.max) if is_text else (statistics.min_raw, statistics.max_raw)


def _damaged(file: DataFile, reason: str) -> DamageError:
    return DamageError(f"{file.path} {reason}. Copy it back from a backup; `shoal meta verify` checks every file.")


@contextmanager
def _opened(file: DataFile) -> Iterator[pa.NativeFile]:
    try:
        with FILESYSTEM.open_input_file(file.path) as source:
            if source.size() != file.size_bytes:
                raise _damaged(file, f"has {source.size():,} bytes instead of {file.size_bytes:,}")
            yield source
    except FileNotFoundError:
        raise _damaged(file, "is missing") from None
    except OSError as error:
        raise _damaged(file, f"cannot be read ({error})") from error


@lru_cache(maxsize=512)
def read_footer(file: DataFile) -> Footer:
    with _opened(file) as source:
        tail = source.read_at(file.tail_bytes, file.size_bytes - file.tail_bytes)
    if zlib.crc32(tail) != file.tail_checksum:
        raise _damaged(file, "has a damaged footer")
    version, *index = record.decode(tail[4 : 4 + int.from_bytes(tail[:4], "little")])
    record.require_version(version, FORMAT_VERSION, file.path)
    column_ids, chunks = index
    positions = {column_id: position for position, column_id in enumerate(column_ids)}
    metadata = pq.read_metadata(pa.BufferReader(tail))
    return Footer(metadata, positions, np.frombuffer(chunks, CHUNK).reshape(-1, len(column_ids)))


class ValueRange(NamedTuple):
    low: Any  # None if there are only NULLs, or the values are too long for statistics
    high: Any
    null_count: int
    row_count: int


@lru_cache(maxsize=4096)
def column_ranges(file: DataFile, column: Column) -> list[ValueRange]:
    """Of every row group."""
    footer = read_footer(file)
    chunks = (footer.metadata.row_group(at).column(footer.positions[column.id]) for at in range(len(footer.chunks)))
    ranges = []
    for at, chunk in enumerate(chunks):
        low, high = footer.value_range(at, column) or (None, None)
        ranges.append(ValueRange(low, high, chunk.statistics.null_count, chunk.num_values))
    return ranges


def read_row_groups(
    file: DataFile, row_groups: Sequence[int], columns: Sequence[Column], encoded: Collection[Column] = ()
) -> Iterator[pa.Table]:
    """Text columns in `encoded` come as dictionary arrays, which spares making a string for every row."""
    footer = read_footer(file)
    positions = [footer.positions[column.id] for column in columns]
    names = [column.name for column in columns]
    with _opened(file) as source:
        reader = pq.ParquetReader()
        as_dictionary = [footer.positions[column.id] for column in encoded]
        reader.open(source, metadata=footer.metadata, read_dictionary=as_dictionary, pre_buffer=False)
        for row_group in row_groups:
            for name, (offset, size_bytes, checksum) in zip(
                names, footer.chunks[row_group, positions].tolist(), strict=True
            ):
                if zlib.crc32(source.read_at(size_bytes, offset)) != checksum:
                    raise _damaged(file, f"is damaged in column {name} of row group {row_group}")
            yield pa.table(reader.read_row_group(row_group, positions, use_threads=False).columns, names)


def read_small_file(file: DataFile, columns: Sequence[Column]) -> pa.Table:
    """All row groups in one read and one decode, for a file so small that each call costs more than its bytes."""
    footer = read_footer(file)
    positions = [footer.positions[column.id] for column in columns]
    with _opened(file) as source:
        content = source.read()
    for offset, size_bytes, checksum in footer.chunks[:, positions].ravel().tolist():
        if zlib.crc32(content[offset : offset + size_bytes]) != checksum:
            raise _damaged(file, f"is damaged at byte {offset:,}")
    reader = pq.ParquetReader()
    reader.open(pa.BufferReader(content), metadata=footer.metadata, pre_buffer=False)
    return pa.table(reader.read_all(positions, use_threads=False).columns, [column.name for column in columns])
