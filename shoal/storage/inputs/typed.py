"""Inputs that bring their own types: Parquet files, frames and streams, and the tables of a home."""

import hashlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from catalog.snapshot import Snapshot
from catalog.values import Table
from editlog import disk
from editlog.errors import InputError
from recovery.paths import HomePaths
from shoal.expressions import types
from shoal.storage.chunks import scan_table
from shoal.storage.inputs.base import Input, ReadOptions
from shoal.storage.inputs.files import FileInput
from shoal.storage.scan import empty_rows

_PARQUET_COMPRESSION = 8
_BATCH_BYTES = 8 << 20
_MAX_BATCH_ROWS = 1 << 17


def _batch_rows(row_count: int, size_bytes: int) -> int:
    return max(1, min(_MAX_BATCH_ROWS, row_count * _BATCH_BYTES // max(size_bytes, 1)))


def _trimmed(schema: pa.Schema) -> pa.Schema:
    return pa.schema([(field.name.strip() or f"column{at + 1}", field.type) for at, field in enumerate(schema)])


def open_parquet(file: Any) -> pq.ParquetFile:
    """Spark's INT96 times are read in microseconds. In nanoseconds, a date such as 9999-12-31 would wrap around."""
    return pq.ParquetFile(
        file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True, coerce_int96_timestamp_unit="us"
    )


class ParquetInput(FileInput):
    compression = _PARQUET_COMPRESSION

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        try:
            with self._open() as file:
                self._stored_schema = file.schema_arrow
        except (OSError, pa.ArrowException) as error:
            raise self.unreadable(error) from error

    @cached_property
    def schema(self) -> pa.Schema:
        # An unnamed pandas index is not a column of the frame that was saved.
        return pa.schema([each for each in _trimmed(self._stored_schema) if not each.name.startswith("__index_level_")])

    def _open(self) -> pq.ParquetFile:
        return open_parquet(pa.OSFile(str(self.path)))

    def _file_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        stored_names = dict(zip(_trimmed(self._stored_schema).names, self._stored_schema.names, strict=True))
        chosen = [stored_names[column] for column in columns]
        with self._open() as file:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                for batch in file.iter_batches(_batch_rows(group.num_rows, group.total_byte_size), [index], chosen):
                    yield batch.select(chosen).rename_columns(columns)


class FrameInput(Input):
    def __init__(self, frame: object, options: ReadOptions, name: str = "the frame") -> None:
        rows = as_arrow(frame)
        self._rows = rows.rename_columns(_trimmed(rows.schema).names)
        super().__init__(name, rows.get_total_buffer_size(), options)

    @property
    def schema(self) -> pa.Schema:
        return self._rows.schema

    @cached_property
    def digest(self) -> bytes:
        """The same for the same values, however they are chunked and whichever library holds them."""
        total = hashlib.sha256()
        for name in sorted(self.columns):
            type_name = types.type_name(self.schema.field(name).type)
            nulls, lengths, values = hashlib.sha256(), hashlib.sha256(), hashlib.sha256()
            for batch in self.raw_batches([name]) if type_name else ():
                column = batch.column(0)
                column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
                if column.null_count:
                    nulls.update(types.as_mask(column.is_null()).data)
                    column = column.drop_null()
                else:
                    nulls.update(bytes(len(column)))
                if type_name == types.STRING:
                    offsets, content = types.text_buffers(column.cast(pa.string()))
                    lengths.update(np.diff(offsets).data)
                    values.update(content[offsets[0] : offsets[-1]].data)
                elif type_name == types.BOOLEAN:
                    values.update(types.as_mask(column).data)
                else:
                    values.update(types.raw_values(column, f"V{column.type.byte_width}").view(np.uint8).data)
            total.update(f"{name}\0{type_name}\0{len(self._rows)}\0".encode())
            total.update(nulls.digest() + lengths.digest() + values.digest())
        return total.digest()

    def raw_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        yield from self._rows.select(columns).to_batches(_batch_rows(len(self._rows), self.size_bytes))


class TableInput(Input):
    compression = _PARQUET_COMPRESSION

    def __init__(self, paths: HomePaths, snapshot: Snapshot, table: Table, options: ReadOptions) -> None:
        self.paths, self.snapshot, self.table = paths, snapshot, table
        super().__init__(f"table {table.name}", int(snapshot.rowsets(table)["file_bytes"].sum()), options)

    @cached_property
    def schema(self) -> pa.Schema:
        return empty_rows(self.table.schema.visible_columns).schema

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.snapshot.rowsets(self.table).tobytes()).digest()

    def raw_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        by_name = {column.name: column for column in self.table.schema.columns}
        for rows in scan_table(self.paths, self.snapshot, self.table, [by_name[name] for name in columns]):
            yield from rows.to_batches()


def as_arrow(frame: Any) -> pa.Table:
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    try:
        if isinstance(frame, pa.Table | pa.RecordBatch):
            return frame if isinstance(frame, pa.Table) else pa.Table.from_batches([frame])
        if pandas and isinstance(frame, pandas.DataFrame):
            mixed = [name for name, column in frame.items() if pandas.api.types.infer_dtype(column) == "mixed-integer"]
            frame = frame.astype(dict.fromkeys(mixed, "string")) if mixed else frame  # 7 beside "7"
            return pa.Table.from_pandas(frame, preserve_index=all(frame.index.names))
        if polars and isinstance(frame, polars.DataFrame):
            return frame.to_arrow()
        if hasattr(frame, "__arrow_c_stream__"):
            return _spooled(pa.RecordBatchReader.from_stream(frame))
    except (pa.ArrowException, ValueError, OverflowError) as error:
        reason = "; ".join(map(str, error.args))
        raise InputError(f"Cannot read the frame: {reason}. Give each column one name and one type.") from error
    raise InputError(
        f"Cannot read a {type(frame).__name__}. Give a path, a glob, an Arrow table or stream, or a pandas or Polars "
        "DataFrame, or a list of those."
    )


def _spooled(stream: pa.RecordBatchReader) -> pa.Table:
    """A stream can be read only once, so it goes to a mapped temporary file."""
    with disk.writing(tempfile.gettempdir()), tempfile.NamedTemporaryFile(prefix="shoal-") as file:
        with pa.ipc.new_stream(file.name, stream.schema) as writer:
            for batch in stream:
                writer.write_batch(batch)
        return pa.ipc.open_stream(pa.memory_map(file.name)).read_all()
