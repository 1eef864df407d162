"""Cuts Parquet and Arrow into batches by what they decode to. One value of a dictionary can stand for gigabytes."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

BATCH_BYTES = 8 << 20
_MAX_BATCH_ROWS = 1 << 17
_HARMLESS_BYTES = 64 << 20
_MIN_ROW_BYTES = 64  # a column of NULLs takes none until it is converted
_PREFIXED_BATCH_ROWS = 64  # each value of this encoding may repeat the one before, and nothing says how long it is


def batch_rows(row_count: int, size_bytes: int) -> int:
    return max(1, min(_MAX_BATCH_ROWS, row_count * BATCH_BYTES // max(size_bytes, 1)))


def open_parquet(file: Any, **options: Any) -> pq.ParquetFile:
    """Spark's INT96 times are read in microseconds. In nanoseconds, a date such as 9999-12-31 would wrap around."""
    options |= {"pre_buffer": False, "page_checksum_verification": True, "coerce_int96_timestamp_unit": "us"}
    return pq.ParquetFile(file, buffer_size=1 << 20, **options)


def _shared_bytes(array: pa.Array) -> int:
    """The most that a row can take from what all rows share."""
    kind = array.type
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        values = array.dictionary if pa.types.is_dictionary(kind) else array.values
        if values.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
            return int(pc.max(pc.binary_length(values)).as_py() or 0)
        return int(values.nbytes if pa.types.is_nested(values.type) else 0)
    if kind in (pa.string_view(), pa.binary_view()) and len(array):  # each view starts with its length
        lengths = pa.Array.from_buffers(pa.int32(), 4 * len(array), [None, array.buffers()[1]], offset=4 * array.offset)
        return int(lengths.to_numpy()[::4].max())
    if pa.types.is_struct(kind):
        return sum(map(_shared_bytes, array.flatten()))
    return _shared_bytes(array.values) if pa.types.is_nested(kind) and hasattr(array, "values") else 0


def arrow_batches(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    count = max(1, _HARMLESS_BYTES // max(sum(map(_shared_bytes, batch.columns)), _MIN_ROW_BYTES))
    return (
        iter([batch]) if len(batch) <= count else (batch.slice(start, count) for start in range(0, len(batch), count))
    )


def parquet_batches(
    source: Any, columns: Sequence[str] | None = None, row_groups: range | None = None, **options: Any
) -> Iterator[pa.RecordBatch]:
    """`options` are those of pyarrow's `ParquetFile`."""
    file = open_parquet(source, **options)
    fixed_bytes = sum(file.schema.column(at).length for at in range(len(file.schema)))  # 0 for most types
    for index in range(file.num_row_groups) if row_groups is None else row_groups:
        group = file.metadata.row_group(index)
        count = batch_rows(group.num_rows, max(group.total_byte_size, group.num_rows * fixed_bytes))
        chunks = [
            chunk
            for chunk in map(group.column, range(group.num_columns))
            if chunk.physical_type == "BYTE_ARRAY"
            and chunk.total_uncompressed_size * min(count, group.num_rows) > BATCH_BYTES
            if columns is None or any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns)
        ]
        if any("DELTA_BYTE_ARRAY" in each.encodings for each in chunks):
            count = min(count, _PREFIXED_BATCH_ROWS)
        elif paths := [each.path_in_schema for each in chunks if each.has_dictionary_page]:
            # The first row comes with its whole dictionary.
            encoded = open_parquet(source, metadata=file.metadata, read_dictionary=paths)
            for first in encoded.iter_batches(1, [index], paths, use_threads=False):
                count = min(count, max(1, _HARMLESS_BYTES // max(sum(map(_shared_bytes, first.columns)), 1)))
                break
        for batch in file.iter_batches(count, [index], columns):
            yield from arrow_batches(batch)
