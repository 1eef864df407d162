"""Writes one rowset's file: ordinary ZSTD Parquet, bucket after bucket, with a checksum for every column chunk.

Parquet's own page checksums leave out the page headers and the footer. So an index of chunk checksums goes between
the last row group and the footer, where other readers do not look, and the catalog keeps a checksum of both.
"""

import math
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shoal.catalog.edits import Rowset
from shoal.catalog.rowsets import Entry, pack_entries
from shoal.catalog.schema import DUPLICATE, Column, Schema
from shoal.catalog.values import Table
from shoal.editlog import record
from shoal.native.counting_sort import slot_order
from shoal.recovery.staging import Staging
from shoal.search.indexes.definitions import TermIndex
from shoal.search.indexes.parts import Part, write_part
from shoal.search.indexes.segments import Segment, SegmentWriter
from shoal.storage.format import bloom
from shoal.storage.format.fetching import keep_copy
from shoal.storage.format.key_ranges import key_ranges, sort_order
from shoal.storage.format.layout import (
    CHUNK,
    FORMAT_VERSION,
    SLOT,
    arrow_schema,
    first_leaves,
    stored_columns,
    stored_indexes,
)
from shoal.storage.key_models import merge_rows
from shoal.types.arrow import as_type, one_array, raw_values

ROW_GROUP_ROWS = 1 << 18  # small enough to keep the order of the input, so that statistics can skip most groups
ROW_GROUP_BYTES = 64 << 20
_KEYED_GROUP_ROWS = 1 << 16  # the least that a look-up by key reads
SORT_BYTES = 512 << 20  # a tablet's share of a load that is larger is sorted in stretches
_SAMPLE_ROWS = 4096
TINY_ROWS = 16

Group = tuple[int, pa.Table]  # a bucket, and a row group of it


def _gathered(pieces: Iterable[pa.Table], most_rows: float, most_bytes: float) -> Iterator[pa.Table]:
    gathered: list[pa.Table] = []
    row_count = size_bytes = 0
    for piece in pieces:
        if gathered and (row_count + len(piece) > most_rows or size_bytes > most_bytes):
            yield pa.concat_tables(gathered)
            gathered, row_count, size_bytes = [], 0, 0
        gathered.append(piece)
        row_count += len(piece)
        size_bytes += piece.nbytes if len(piece) >= TINY_ROWS else 0
    if gathered:
        yield pa.concat_tables(gathered)


def row_groups(
    pieces: Iterable[pa.Table], table: Table, *, is_one_file: bool = False, sort_bytes: int = SORT_BYTES
) -> Iterator[pa.Table]:
    """Regroup one tablet's rows, which are given oldest first. Those of one file need neither merging nor sorting.

    With a key they are merged and sorted by it. Without, each group is sorted by slot, so that a scan walks
    per-user arrays in order.
    """
    schema = table.schema
    if not schema.sort_by:
        for rows in _gathered(pieces, ROW_GROUP_ROWS, ROW_GROUP_BYTES):
            for start in range(0, len(rows), ROW_GROUP_ROWS):
                group = rows.slice(start, ROW_GROUP_ROWS)
                if SLOT.name in group.schema.names and len(group) > 1:
                    group = group.take(slot_order(raw_values(one_array(group[SLOT.name]), np.int32)))
                yield group
        return
    if is_one_file:
        yield from _gathered(pieces, _KEYED_GROUP_ROWS, ROW_GROUP_BYTES)
        return
    key_places = [schema.columns.index(schema.column(each)) for each in schema.sort_by]
    order, stretches = sort_order(key_places), _gathered(pieces, math.inf, sort_bytes)
    if schema.model != DUPLICATE:
        stretches = (each for rows in _gathered(pieces, math.inf, math.inf) for each in key_ranges(rows, key_places))
    for rows in stretches:
        if schema.model != DUPLICATE:
            rows = merge_rows(rows, schema, stored_columns(table))
        rows = rows.take(pc.sort_indices(rows, order)) if len(rows) > 1 else rows
        size_bytes = rows.get_total_buffer_size() if len(rows) >= TINY_ROWS else 0
        count = min(_KEYED_GROUP_ROWS, len(rows) * ROW_GROUP_BYTES // max(size_bytes, 1) + 1)
        yield from (rows.slice(start, count) for start in range(0, len(rows), count))


def _repeats(values: pa.ChunkedArray) -> bool:
    """Whether a dictionary would pay. Amounts that are mostly zero have few values too, but keep bringing new ones."""
    is_float = pa.types.is_floating(values.type)
    return len(pc.unique(values)) < (1.5 * len(pc.unique(values[::2])) if is_float else 0.9 * len(values))


class _Encodings(TypedDict, total=False):
    """Keywords for pyarrow's `ParquetWriter`."""

    use_dictionary: bool | list[str]
    column_encoding: dict[str, str] | None
    write_statistics: list[str]


def _encodings(sample: pa.Table) -> _Encodings:
    """A dictionary decodes fastest, but building one for values that never repeat is most of the cost of a write."""
    comparable = [field for field in sample.schema if field.type != pa.binary() and not pa.types.is_nested(field.type)]
    statistics: _Encodings = {}
    if len(comparable) < len(sample.schema):
        statistics["write_statistics"] = [field.name for field in comparable]
    if len(sample) < TINY_ROWS:
        return {"use_dictionary": False, **statistics}
    repeating, deltas = [], {}
    for field in comparable:
        is_encoded = pa.types.is_dictionary(field.type)
        if field.name != SLOT.name and (is_encoded or len(sample) < _SAMPLE_ROWS or _repeats(sample[field.name])):
            repeating.append(field.name)
        elif pa.types.is_integer(field.type) or pa.types.is_temporal(field.type):
            deltas[field.name] = "DELTA_BINARY_PACKED"
    return {"use_dictionary": repeating, "column_encoding": deltas or None, **statistics}


def _marking_last(first: Group, later: Iterator[Group]) -> Iterator[tuple[int, pa.Table, bool]]:
    for following in later:
        yield *first, False
        first = following
    yield *first, True


def write_rowset(
    staging: Staging,
    owner_id: int,
    columns: Sequence[Column],
    groups: Iterable[Group],
    table_schema: Schema | None = None,
    *,
    is_tiny: bool = False,
) -> Rowset | None:
    """Stage a file of row groups, given with their buckets in ascending order. Without any, write nothing.

    With a table's schema, the file gets its indexes. A tiny file is not compressed, which would only make it larger.
    """
    remaining = iter(groups)
    first = next(remaining, None)
    if first is None:
        return None
    buckets: list[int] = []
    indexes = stored_indexes(table_schema) if table_schema else []
    indexed = {each.column for each in indexes}
    by_value = {each.column for each in indexes if isinstance(each, TermIndex) and each.has_values}
    filtered = [each for each in (bloom.filtered_columns(table_schema) if table_schema else ()) if each not in by_value]
    filters: dict[int, list[Part]] = {column.id: [] for column in filtered}
    collected: list[pq.FileMetaData] = []
    schema = arrow_schema(tuple(columns))
    for at, kind in enumerate(first[1].schema.types):
        schema = schema.set(at, schema.field(at).with_type(kind)) if pa.types.is_dictionary(kind) else schema
    with staging.creating(owner_id) as (file, path):
        with (
            pa.output_stream(str(path), compression=None, buffer_size=1 << 18) as sink,
            pq.ParquetWriter(
                sink,
                schema,
                compression="none" if is_tiny else "zstd",
                compression_level=None if is_tiny else 1,
                write_page_checksum=True,
                max_rows_per_page=ROW_GROUP_ROWS,  # nothing skips by page, and each costs time to open
                store_schema=False,
                metadata_collector=collected,
                **_encodings(first[1].slice(0, _SAMPLE_ROWS)),
            ) as writer,
        ):
            # Filters and segments go before a row group, where other readers do not look.
            segments = SegmentWriter(indexes, sink)
            for bucket, group, is_last in _marking_last(first, remaining):
                for column in filtered:
                    filters[column.id].append(write_part(sink, bloom.build(one_array(group[column.name]))))
                if indexes:
                    segments.add({each: as_type(one_array(group[each.name]), each.type) for each in indexed})
                    if is_last:
                        segments.flush()
                writer.write_table(group, len(group))
                buckets.append(bucket)
        rowset = _add_checksums(path, file.rowset_id, columns, buckets, collected[0], filters, segments.segments)
        keep_copy(staging.store, file, path)
        return rowset


def _span(group: pq.RowGroupMetaData, first: int, stop: int) -> tuple[int, int]:
    """The offset and the size of a column's leaves, which lie side by side."""
    parts = [group.column(at) for at in range(first, stop)]
    offset = parts[0].dictionary_page_offset or parts[0].data_page_offset
    return offset, sum(each.total_compressed_size for each in parts)


def _add_checksums(
    path: Path,
    rowset_id: int,
    columns: Sequence[Column],
    buckets: list[int],
    metadata: pq.FileMetaData,
    filters: dict[int, list[Part]],
    segments: Sequence[Segment],
) -> Rowset:
    chunks = []
    rows: Counter[int] = Counter()
    sizes: Counter[int] = Counter()
    checksums: dict[int, int] = {}
    leaves = list(pairwise(first_leaves(arrow_schema(tuple(columns)))))
    with path.open("r+b") as file:
        for index, bucket in enumerate(buckets):
            group, start = metadata.row_group(index), file.tell()
            spans = [_span(group, first, stop) for first, stop in leaves]
            content = memoryview(file.read(sum(spans[-1]) - start))
            chunks += [(at, size, zlib.crc32(content[at - start : at - start + size])) for at, size in spans]
            rows[bucket] += group.num_rows
            sizes[bucket] += len(content)
            checksums[bucket] = zlib.crc32(content, checksums.get(bucket, 0))
        footer = file.read()
        places = [(column_id, np.array(each, CHUNK).tobytes()) for column_id, each in filters.items()]
        fields = FORMAT_VERSION, [c.id for c in columns], np.array(chunks, CHUNK).tobytes(), places
        index_bytes = record.encode((*fields, segments) if segments else fields)
        tail = len(index_bytes).to_bytes(4, "little") + index_bytes + footer
        file.seek(-len(footer), os.SEEK_END)
        file.write(tail)
    counts = Counter(buckets)
    entries = {bucket: Entry(rows[bucket], sizes[bucket], checksums[bucket], counts[bucket]) for bucket in counts}
    rowset = pack_entries(rowset_id, entries)
    return rowset._replace(file_bytes=sizes.total() + len(tail), tail_bytes=len(tail), tail_checksum=zlib.crc32(tail))
