"""Reads row groups of a table file. No byte is decoded before its checksum has been checked."""

import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from shoal.catalog.memory_cache import cached
from shoal.catalog.schema import Column
from shoal.editlog import record
from shoal.editlog.errors import DamageError
from shoal.recovery.store.parallel import in_parallel
from shoal.recovery.store.table_files import FileId, TableFiles
from shoal.search.indexes.segments import Segment
from shoal.storage.format.fetching import Checked, fetch_ahead, open_fetched
from shoal.storage.format.layout import CHUNK, FORMAT_VERSION, ROW, ROWSET, first_leaves
from shoal.storage.format.read_ahead import ReadAhead
from shoal.storage.key_models import VERSION
from shoal.types import arrow
from shoal.types.defaults import default_values

NOT_COUNTED = -1
_TINY_BYTES, _TINY_ROWS = 1 << 16, 2048
_CHUNK_METADATA_BYTES, _ARRAY_BYTES, _RANGE_BYTES = 1000, 300, 200  # in memory, roughly


class DataFile(NamedTuple):
    """A file as the catalog knows it. Files never change, so this is also a cache key."""

    store: TableFiles
    id: FileId
    size_bytes: int
    tail_bytes: int
    tail_checksum: int
    version: int = 0  # This is the last version that the file's rowset covers.

    @property
    def path(self) -> str:
        return self.store.path(self.id)


class Footer(NamedTuple):
    metadata: pq.FileMetaData
    positions: dict[int, int]  # of each column in the file, by its id
    chunks: NDArray[np.void]  # by row group and position
    filters: dict[int, NDArray[np.void]]  # by column id and row group: where Bloom filters are
    first_leaves: Sequence[int]  # by position, and one more: Parquet keeps each leaf of a nested column as a column
    row_counts: list[int]  # by row group
    segments: list[Segment]  # of its indexes

    @property
    def names(self) -> list[str]:
        """The columns' names when the file was written, by position."""
        leaves = self.metadata.schema
        is_flat = all(leaves.column(at).path == name for at, name in enumerate(leaves.names))
        return list(leaves.names if is_flat else leaves.to_arrow_schema().names)

    def leaves(self, column: Column) -> range:
        position = self.positions[column.id]
        return range(self.first_leaves[position], self.first_leaves[position + 1])

    def chunk(self, row_group: int, column: Column) -> pq.ColumnChunkMetaData:
        """That of the column's first leaf."""
        return self.metadata.row_group(row_group).column(self.leaves(column)[0])

    def value_range(self, row_group: int, column: Column) -> tuple[Any, Any] | None:
        """The least and greatest value as stored, if the file records them. Dates and times are integers."""
        statistics = self.chunk(row_group, column).statistics
        if statistics is None or not statistics.has_min_max:
            return None
        is_text = statistics.physical_type.endswith("BYTE_ARRAY")  # or a decimal
        return (statistics.min, statistics.max) if is_text else (statistics.min_raw, statistics.max_raw)


def _damaged(file: DataFile, reason: str) -> DamageError:
    return DamageError(f"{file.path} {reason}. Copy it back from a backup; `shoal meta verify` checks every file.")


READ_AHEAD = ReadAhead[DataFile](lambda file, ranges: fetch_ahead(file.store, file.id, file.size_bytes, ranges))


def _source(file: DataFile, ranges: Sequence[Checked], on_miss: Callable[[], object]) -> pa.NativeFile:
    if file.store.bucket is None:
        with suppress(FileNotFoundError):
            return pa.OSFile(file.path)
    return open_fetched(file.store, file.id, file.size_bytes, ranges, on_miss)


@contextmanager
def _opened(
    file: DataFile, ranges: Sequence[Checked] = (), on_miss: Callable[[], object] = lambda: None
) -> Iterator[pa.NativeFile]:
    """Of a file that is not on this disk, only the given ranges can be read."""
    try:
        with _source(file, ranges, on_miss) as source:
            if source.size() != file.size_bytes:
                raise _damaged(file, f"has {source.size():,} bytes instead of {file.size_bytes:,}")
            yield source
    except FileNotFoundError:
        raise _damaged(file, "is missing") from None
    except OSError as error:
        raise _damaged(file, f"cannot be read ({error})") from error


@cached(512 << 20, lambda footer, file: file.tail_bytes + _CHUNK_METADATA_BYTES * footer.chunks.size)
def read_footer(file: DataFile) -> Footer:
    offset = file.size_bytes - file.tail_bytes
    with _opened(file, [(offset, file.tail_bytes, file.tail_checksum)]) as source:
        tail = source.read_at(file.tail_bytes, offset)
    if zlib.crc32(tail) != file.tail_checksum:
        raise _damaged(file, "has a damaged footer")
    version, *index = record.decode(tail[4 : 4 + int.from_bytes(tail[:4], "little")])
    record.require_version(version, FORMAT_VERSION, file.path)
    column_ids, chunks, *more = index
    filters = {column_id: np.frombuffer(spans, CHUNK) for column_id, spans in more[0]} if more else {}
    positions = {column_id: position for position, column_id in enumerate(column_ids)}
    metadata = pq.read_metadata(pa.BufferReader(tail))
    leaves: Sequence[int] = range(len(column_ids) + 1)
    if metadata.num_columns > len(column_ids):
        leaves = first_leaves(metadata.schema.to_arrow_schema())
    spans = np.frombuffer(chunks, CHUNK).reshape(-1, len(column_ids))
    row_counts = [metadata.row_group(at).num_rows for at in range(len(spans))]
    segments = list(map(Segment._make, more[1])) if len(more) > 1 else []
    return Footer(metadata, positions, spans, filters, leaves, row_counts, segments)


def fetch_footers(files: Iterable[DataFile]) -> None:
    """Reads the footers of files in a store together, where a scan would wait for one after the other."""
    if len(unread := [file for file in files if read_footer.cache.get((file,)) is None]) > 1:
        deque(in_parallel(read_footer, unread), maxlen=0)


class ValueRange(NamedTuple):
    low: Any  # None if there are only NULLs, or the values are too long for statistics
    high: Any
    null_count: int  # NOT_COUNTED for a stored column that has no statistics
    row_count: int


def ranges_bytes(ranges: Sequence[ValueRange]) -> int:
    """Estimates the memory that these ranges take."""
    texts = (end for each in ranges for end in each[:2] if isinstance(end, str | bytes))
    return _RANGE_BYTES * len(ranges) + sum(map(len, texts))


def range_of(values: pa.Array) -> ValueRange:
    if pa.types.is_nested(values.type):
        return ValueRange(None, None, values.null_count, len(values))
    low, high = arrow.stored_values(pa.array(list(pc.min_max(values).values()), values.type))
    return ValueRange(low, high, values.null_count, len(values))


def _absent(file: DataFile, column: Column, row_groups: range) -> pa.Array:
    """Returns the values of a column that is in no file, or was added after this one was written."""
    row_counts = read_footer(file).row_counts
    row_count = sum(row_counts[row_groups.start : row_groups.stop])
    if column == ROW:
        return pa.array(np.arange(row_count) + sum(row_counts[: row_groups.start]))
    return default_values(_constant(file, column), column.type, row_count)


def _constant(file: DataFile, column: Column) -> str | None:
    return {VERSION.id: str(file.version), ROWSET.id: str(file.id.rowset_id)}.get(column.id, column.fill)


def _narrower_type(file: DataFile, column: Column) -> pa.DataType | None:
    """The type that the file has for a column which has been widened since."""
    if not column.former_types or column.id not in (footer := read_footer(file)).positions:
        return None
    own = footer.metadata.schema.to_arrow_schema().field(footer.positions[column.id]).type
    return None if own == arrow.data_type(column.type) else own


def _widened(values: pa.Array, column: Column) -> pa.Array:
    return values.cast(arrow.data_type(column.type))


def _with_absent(file: DataFile, stored: pa.Table, columns: Sequence[Column], row_groups: range) -> pa.Table:
    arrays = iter(stored.columns)
    positions = read_footer(file).positions
    whole = [next(arrays) if column.id in positions else _absent(file, column, row_groups) for column in columns]
    for at, column in enumerate(columns):
        if _narrower_type(file, column):
            whole[at] = _widened(whole[at], column)
    return pa.table(whole, [column.name for column in columns])


def _leaves(footer: Footer, columns: Sequence[Column]) -> list[int]:
    return [leaf for column in columns if column.id in footer.positions for leaf in footer.leaves(column)]


def read_parts(file: DataFile, parts: Sequence[Checked], what: str) -> bytes:
    """Returns ranges that lie between the row groups, side by side. `what` names them, in case they are damaged."""
    with _opened(file, parts) as source:
        contents = [source.read_at(size_bytes, offset) for offset, size_bytes, _ in parts]
    if any(zlib.crc32(content) != part[2] for content, part in zip(contents, parts, strict=True)):
        raise _damaged(file, f"is damaged in {what}")
    return b"".join(contents)


def read_filter(file: DataFile, row_group: int, column: Column) -> bytes | None:
    if (spans := read_footer(file).filters.get(column.id)) is None or _narrower_type(file, column):
        return None
    what = f"the Bloom filter of column {column.name} of row group {row_group}"
    return read_parts(file, [spans[row_group].tolist()], what)


@cached(128 << 20, lambda ranges, *_: ranges_bytes(ranges))
def column_ranges(file: DataFile, column: Column) -> list[ValueRange]:
    """Returns the column's range of values in each row group."""
    footer = read_footer(file)
    counts = footer.row_counts
    if column == ROW:
        return [ValueRange(start, stop - 1, 0, stop - start) for start, stop in pairwise(accumulate(counts, initial=0))]
    if column.id not in footer.positions:
        low, high, null_count, _ = range_of(default_values(_constant(file, column), column.type, 1))
        return [ValueRange(low, high, null_count * count, count) for count in counts]
    if not column.type.has_order:
        return [ValueRange(None, None, NOT_COUNTED, count) for count in counts]
    ranges, narrower = [], _narrower_type(file, column)
    for at in range(len(footer.chunks)):
        chunk = footer.chunk(at, column)
        low, high = footer.value_range(at, column) or (None, None)
        if narrower:
            low, high = arrow.stored_values(_widened(pa.array([low, high], narrower), column))
        ranges.append(ValueRange(low, high, chunk.statistics.null_count, chunk.num_values))
    return ranges


def _column_chunks(columns: Sequence[Column], file: DataFile, row_group: int) -> list[Checked]:
    footer = read_footer(file)
    positions = [footer.positions[column.id] for column in columns if column.id in footer.positions]
    chunks: list[Checked] = footer.chunks[row_group, positions].tolist()
    return chunks


def read_row_groups(
    file: DataFile, row_groups: Sequence[int], columns: Sequence[Column], encoded: Collection[Column] = ()
) -> Iterator[pa.Table]:
    """Text columns in `encoded` come as dictionary arrays, which spares making a string for every row."""
    footer = read_footer(file)
    stored = [column for column in columns if column.id in footer.positions]
    as_dictionary = [footer.leaves(column)[0] for column in encoded if column.id in footer.positions]
    ranges_of = partial(_column_chunks, stored)
    for row_group in row_groups:
        ranges = ranges_of(file, row_group)
        with _opened(file, ranges, partial(READ_AHEAD.note_miss, file, row_group, tuple(stored), ranges_of)) as source:
            for column, (offset, size_bytes, checksum) in zip(stored, ranges, strict=True):
                if zlib.crc32(source.read_at(size_bytes, offset)) != checksum:
                    raise _damaged(file, f"is damaged in column {column.name} of row group {row_group}")
            reader = pq.ParquetReader()
            reader.open(source, metadata=footer.metadata, read_dictionary=as_dictionary, pre_buffer=False)
            rows = reader.read_row_group(row_group, _leaves(footer, columns), use_threads=False)
        yield _with_absent(file, rows, columns, range(row_group, row_group + 1))


def check_column(file: DataFile, column: Column) -> None:
    """Verifies a column's checksums in a local file, for a reader that checks nothing itself.

    It is done once, and again if the file has been touched.
    """
    with _opened(file):
        changed_ns = file.store.changed_ns(file.id)
    _check_column(file, column, changed_ns)


@cached(64 << 20)
def _check_column(file: DataFile, column: Column, changed_ns: int) -> None:
    footer = read_footer(file)
    spans = footer.chunks[:, footer.positions[column.id]].tolist() if column.id in footer.positions else []
    with _opened(file) as source:
        for row_group, (offset, size_bytes, checksum) in enumerate(spans):
            if zlib.crc32(source.read_at(size_bytes, offset)) != checksum:
                raise _damaged(file, f"is damaged in column {column.name} of row group {row_group}")


def read_small_file(file: DataFile, columns: Sequence[Column]) -> pa.Table:
    """Reads all row groups at once, for a file so small that each call costs more than its bytes."""
    footer = read_footer(file)
    positions = [footer.positions[column.id] for column in columns if column.id in footer.positions]
    ranges = cast(list[Checked], footer.chunks[:, positions].ravel().tolist())
    with _opened(file, ranges) as source:
        content = source.read_at(file.size_bytes, 0)
    for offset, size_bytes, checksum in ranges:
        if zlib.crc32(content[offset : offset + size_bytes]) != checksum:
            raise _damaged(file, f"is damaged at byte {offset:,}")
    reader = pq.ParquetReader()
    reader.open(pa.BufferReader(content), metadata=footer.metadata, pre_buffer=False)
    rows = reader.read_all(_leaves(footer, columns), use_threads=False)
    return _with_absent(file, rows, columns, range(len(footer.row_counts)))


def is_tiny(file: DataFile) -> bool:
    return file.size_bytes - file.tail_bytes <= _TINY_BYTES and read_footer(file).metadata.num_rows <= _TINY_ROWS


@cached(64 << 20, lambda arrays, *_: sum(each.nbytes + _ARRAY_BYTES for each in arrays))
def _tiny_column(file: DataFile, column: Column) -> list[pa.Array]:
    """Returns a tiny file's column, by row group.

    Such files come from a stream of small loads, and each query would decode all of them again.
    """
    values = arrow.one_array(read_small_file(file, [column])[0])
    starts = accumulate(read_footer(file).row_counts, initial=0)
    return [values[start:stop] for start, stop in pairwise(starts)]


def read_tiny_row_groups(groups: Sequence[tuple[DataFile, int]], column: Column) -> pa.Array:
    return pa.concat_arrays([_tiny_column(file, column)[number] for file, number in groups])


def forget_files(ids: Collection[FileId]) -> None:
    """Under a stream of loads, what is remembered of retired files would grow for hours, up to the limits above."""
    for function in (read_footer, column_ranges, _tiny_column):
        function.cache.forget(lambda arguments: arguments[0].id in ids)
