"""Parquet and ORC files that other engines have written."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from shoal.catalog.memory_cache import MemoryCache
from shoal.ingest.sources.decoded_size import open_parquet
from shoal.lake.columns import LakeColumn, stored_place
from shoal.lake.reading.calendars import is_hybrid_orc, is_hybrid_parquet, without_ambiguous_times, without_early_values
from shoal.lake.storage import is_local
from shoal.lake.table import UNKNOWN_RANGE, Access, Decoder, LakeFile, Split
from shoal.storage.format.reader import NOT_COUNTED, ValueRange
from shoal.types import arrow

_LEAST_SPLIT_ROWS = 1 << 16  # Smaller row groups are read together, as each batch has a fixed cost.
_MOST_PIECE_ROWS, _PIECE_BYTES = 1 << 18, 32 << 20
_CODE_BYTES = 2  # A column of text that takes less than this a row is all in its dictionary.
_TICKS_PER_SECOND = {"s": 1, "ms": 1000, "us": 10**6, "ns": 10**9}
_MEMORY_PER_BYTE = 8  # of a footer, once it is parsed


class Footer(NamedTuple):
    metadata: pq.FileMetaData
    fields: list[pa.Field]
    leaves: dict[str, int]  # the places of the columns that are not nested, by name
    is_hybrid: bool  # Its early dates are by the Julian calendar.

    def find(self, column: LakeColumn) -> pa.Field | None:
        return None if (at := stored_place(column.field, self.fields)) is None else self.fields[at]


FOOTERS = MemoryCache[Footer](128 << 20)


def _with_moments(field: pa.Field, physical_types: Iterator[str]) -> pa.Field:
    """Spark and Hive write moments as INT96, in UTC, and Arrow reads those without a zone. Takes a type per leaf."""
    kind = field.type
    if isinstance(kind, pa.BaseExtensionType) and kind.storage_type.num_fields:
        _with_moments(field.with_type(kind.storage_type), physical_types)
        return field
    if not kind.num_fields:
        return field.with_type(pa.timestamp("us", "UTC")) if next(physical_types) == "INT96" else field
    parts = [_with_moments(kind.field(at), physical_types) for at in range(kind.num_fields)]
    if all(each.type == kind.field(at).type for at, each in enumerate(parts)):
        return field
    if pa.types.is_map(kind):
        return field.with_type(pa.map_(*parts[0].type))
    return field.with_type(pa.struct(parts) if pa.types.is_struct(kind) else pa.list_(parts[0]))


def _parsed(content: pa.Buffer | pa.NativeFile) -> Footer:
    file = open_parquet(content)
    leaves = [file.schema.column(at) for at in range(len(file.schema))]
    physical_types = (each.physical_type for each in leaves)
    fields = [_with_moments(each, physical_types) for each in file.schema_arrow]
    places = {each.path: at for at, each in enumerate(leaves) if each.path == each.name}
    return Footer(file.metadata, fields, places, is_hybrid_parquet(file.metadata))


def open_unchanged(access: Access, file: LakeFile) -> pa.NativeFile:
    source = access.storage.open(file.location)
    if source.size() != file.size_bytes:
        raise OSError(f"it has {source.size():,} bytes, where {file.size_bytes:,} were listed")
    return source


def read_footer(access: Access, file: LakeFile) -> Footer:
    """The cache keeps it too, so that a new process need not open a file whose columns are there."""
    cache, name = access.cache, f"{access.folder(file)}/footer"
    footer = FOOTERS.get(file.identity)
    if footer is not None and not (cache and cache.admits(name)):
        return footer
    stored = cache.read(name, lambda rows: rows[0][0].as_buffer()) if cache else None
    if footer is None:
        with access.storage.explaining(f"{file.location}, of {access.name}"):
            if stored is not None:
                footer = _parsed(stored)
            else:
                with open_unchanged(access, file) as source:
                    footer = _parsed(source)
        FOOTERS.put(file.identity, footer, _MEMORY_PER_BYTE * footer.metadata.serialized_size)
    is_worthwhile = footer.metadata.num_rows >= _LEAST_SPLIT_ROWS // 64 or not is_local(file.location)
    if cache and stored is None and cache.admits(name) and is_worthwhile:
        footer.metadata.write_metadata_file(sink := pa.BufferOutputStream())
        cache.write(name, pa.table({"footer": [sink.getvalue().to_pybytes()]}))
    return footer


def _bounds(statistics: Any, stored: pa.DataType, wanted: pa.DataType) -> tuple[Any, Any]:
    """Only where the file's order is the column's. Others have no bounds."""
    if not statistics.has_min_max:
        return None, None
    if pa.types.is_timestamp(stored) and pa.types.is_timestamp(wanted) and statistics.physical_type == "INT64":
        ticks = _TICKS_PER_SECOND[stored.unit]
        return statistics.min_raw * 10**6 // ticks, -(-statistics.max_raw * 10**6 // ticks)
    if (pa.types.is_signed_integer(stored) and pa.types.is_integer(wanted)) or stored == wanted == pa.date32():
        return statistics.min_raw, statistics.max_raw
    if pa.types.is_decimal(stored) and pa.types.is_decimal(wanted):
        return statistics.min, statistics.max
    if wanted == pa.string() and stored in arrow.TEXT_TYPES:
        try:
            return statistics.min_raw.decode(), statistics.max_raw.decode()
        except UnicodeDecodeError:  # It was cut short within a character.
            return None, None
    return None, None


def _may_be_early(statistics: Any) -> bool:
    return bool(statistics.has_min_max and statistics.physical_type != "INT96" and statistics.min_raw < 0)


class ParquetDecoder(Decoder):
    def splits(self, access: Access, file: LakeFile) -> list[Split]:
        metadata, splits = read_footer(access, file).metadata, []
        first = first_row = row_count = size_bytes = 0
        for at, group in enumerate(map(metadata.row_group, range(metadata.num_row_groups)), 1):
            row_count += group.num_rows
            size_bytes += group.total_byte_size
            if row_count >= _LEAST_SPLIT_ROWS or (row_count and at == metadata.num_row_groups):
                piece_rows = min(_MOST_PIECE_ROWS, row_count * _PIECE_BYTES // max(size_bytes, 1) + 1)
                splits.append(Split(file, range(first, at), first_row, row_count, piece_rows, size_bytes))
                first, first_row, row_count, size_bytes = at, first_row + row_count, 0, 0
        return splits

    def ranges(self, access: Access, split: Split, column: LakeColumn) -> list[ValueRange]:
        footer = read_footer(access, split.file)
        if (stored := footer.find(column)) is None or stored.name not in footer.leaves:
            return [UNKNOWN_RANGE]
        ranges = []
        for group in map(footer.metadata.row_group, split.row_groups):
            if (statistics := group.column(footer.leaves[stored.name]).statistics) is None:
                return [UNKNOWN_RANGE]
            if (
                footer.is_hybrid and pa.types.is_temporal(stored.type) and _may_be_early(statistics)
            ):  # It is read, so that it is refused.
                return [UNKNOWN_RANGE]
            null_count = statistics.null_count if statistics.has_null_count else NOT_COUNTED
            ranges.append(ValueRange(*_bounds(statistics, stored.type, column.field.type), null_count, group.num_rows))
        return ranges

    def has_few_values(self, access: Access, file: LakeFile, column: LakeColumn) -> bool:
        footer = read_footer(access, file)
        if (stored := footer.find(column)) is None or stored.name not in footer.leaves or not footer.metadata.num_rows:
            return False
        chunk = footer.metadata.row_group(0).column(footer.leaves[stored.name])
        return bool(chunk.total_uncompressed_size < _CODE_BYTES * chunk.num_values)

    def batches(
        self, access: Access, split: Split, columns: Sequence[LakeColumn], encoded: Collection[LakeColumn]
    ) -> Iterator[pa.RecordBatch]:
        footer = read_footer(access, split.file)
        found = {column: stored for column in columns if (stored := footer.find(column)) is not None}
        texts = [own.name for each, own in found.items() if each in encoded and own.type in arrow.TEXT_TYPES]
        with open_unchanged(access, split.file) as source:
            file = open_parquet(source, metadata=footer.metadata, read_dictionary=texts)
            names = list(dict.fromkeys(each.name for each in found.values()))
            batches = file.iter_batches(split.piece_rows, list(split.row_groups), names)
            yield from without_early_values(batches, split.file.location) if footer.is_hybrid else batches


class OrcDecoder(Decoder):
    def batches(
        self, access: Access, split: Split, columns: Sequence[LakeColumn], encoded: Collection[LakeColumn]
    ) -> Iterator[pa.RecordBatch]:
        from pyarrow.orc import ORCFile

        with open_unchanged(access, split.file) as source:
            file = ORCFile(source)
            places = map(partial(stored_place, stored=list(file.schema)), (each.field for each in columns))
            wanted = sorted({at for at in places if at is not None}) or [0]
            batches = (
                file.read_stripe(each, [file.schema.names[at] for at in wanted]) for each in range(file.nstripes)
            )
            yield from without_ambiguous_times(batches, split.file.location) if is_hybrid_orc(file) else batches


PARQUET, ORC = ParquetDecoder(), OrcDecoder()
