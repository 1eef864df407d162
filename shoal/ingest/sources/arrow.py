"""Inputs that bring their own types: Parquet and ORC files, frames and streams, and the tables of a home."""

import copy
import hashlib
import json
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shoal.catalog.column_type import ColumnType
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.editlog.errors import InputError
from shoal.ingest.inference.text_formats import cast_exactly
from shoal.ingest.sources.base import Input, ReadOptions, Target
from shoal.ingest.sources.decoded_size import arrow_batches, batch_rows, open_parquet, parquet_batches
from shoal.ingest.sources.file import FileInput
from shoal.ingest.sources.find import FoundFile
from shoal.recovery.paths import HomePaths
from shoal.storage.cache.spill import spilled
from shoal.storage.format.reader import ValueRange, range_of
from shoal.storage.scan.rowsets import empty_rows
from shoal.storage.scan.tablets import scan_table
from shoal.types import arrow, dtypes
from shoal.types.arrow_as_text import storable, storable_type
from shoal.types.identifiers import fold_header

_PARQUET_COMPRESSION = 8
_LEAST_PART_ROWS = 1 << 17


def _delivered(schema: pa.Schema) -> pa.Schema:
    """Returns the schema with trimmed names, and text in place of the types that Shoal lacks."""
    return pa.schema(
        [(field.name.strip() or f"column{at + 1}", storable_type(field.type)) for at, field in enumerate(schema)]
    )


class ParquetInput(FileInput):
    compression = _PARQUET_COMPRESSION

    def __init__(self, file: FoundFile, options: ReadOptions) -> None:
        super().__init__(file, options)
        # A part has only some of the row groups.
        self._row_groups: range | None = None
        self._first_row = 0
        self._reading: dict[str, Any] = {}
        try:
            with self._open() as opened:
                self._stored_schema = opened.schema_arrow
                self._interval_paths = [each.path for each in opened.schema if each.converted_type == "INTERVAL"]
        except (OSError, pa.ArrowException) as error:
            raise self.unreadable(error) from error

    @cached_property
    def _file_schema(self) -> pa.Schema:
        # An unnamed pandas index is not a column of the frame that was saved.
        fields = _delivered(self._stored_schema)
        return pa.schema([each for each in fields if not each.name.startswith("__index_level_")])

    def _open(self) -> pq.ParquetFile:
        return open_parquet(pa.OSFile(str(self.path)))

    def _file_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        stored_names = dict(zip(_delivered(self._stored_schema).names, self._stored_schema.names, strict=True))
        chosen = [stored_names[column] for column in columns]
        with pa.OSFile(str(self.path)) as file:
            for batch in parquet_batches(file, chosen, self._row_groups, **self._reading):
                arrays = [
                    storable(
                        batch.column(name),
                        has_parquet_intervals=self._has_intervals(name),
                        keeps_nan=own in self._nested,
                    )
                    for own, name in zip(columns, chosen, strict=True)
                ]
                yield pa.record_batch(arrays, list(columns))

    def parts(self, encoded: Sequence[str]) -> Sequence[Input]:
        with self._open() as opened:
            metadata = opened.metadata
        own = set(map(self.own_name, encoded))
        texts = [each.name for each in self._stored_schema if each.name in own and each.type in arrow.TEXT_TYPES]
        parts: list[Input] = []
        first = first_row = row_count = 0
        for end in range(1, metadata.num_row_groups + 1):
            row_count += metadata.row_group(end - 1).num_rows
            if row_count - first_row >= _LEAST_PART_ROWS or end == metadata.num_row_groups:
                parts.append(part := copy.copy(self))
                part.size_bytes = self.size_bytes * (row_count - first_row) // max(metadata.num_rows, 1)
                part._row_groups, part._first_row = range(first, end), first_row
                part._reading = {"metadata": metadata, "read_dictionary": texts}
                first, first_row = end, row_count
        return parts

    def locate(self, row: int) -> str:
        return super().locate(self._first_row + row)

    def value_range(self, target: Target) -> ValueRange | None:
        own = self.own_name(target.name)
        if self._row_groups is None or own is None or self.likely_type(own) != target.type:
            return None
        groups = list(map(self._reading["metadata"].row_group, self._row_groups))
        row_count = sum(each.num_rows for each in groups)
        if own in self.partition_columns:
            low, high, null_count, _ = range_of(pa.repeat(self.partition.values[own], 1))
            return ValueRange(low, high, null_count * row_count, row_count)
        paths = [groups[0].column(at).path_in_schema for at in range(groups[0].num_columns)]
        kind = self.schema.field(own).type
        if own not in paths or not (pa.types.is_timestamp(kind) or kind in (pa.date32(), pa.int32(), pa.int64())):
            return None
        statistics = [each.column(paths.index(own)).statistics for each in groups]
        physical = f"INT{kind.bit_width}"
        if not all(s and s.physical_type == physical and s.has_min_max and s.has_null_count for s in statistics):
            return None
        ends = pa.array([end for each in statistics for end in (each.min_raw, each.max_raw)], physical.lower())
        low, high, *_ = range_of(cast_exactly(ends.view(kind), target.type))
        return ValueRange(low, high, sum(each.null_count for each in statistics), row_count)

    def _has_intervals(self, name: str) -> bool:
        return any(path == name or path.startswith(f"{name}.") for path in self._interval_paths)


class OrcInput(FileInput):
    compression = _PARQUET_COMPRESSION

    def __init__(self, file: FoundFile, options: ReadOptions) -> None:
        super().__init__(file, options)
        try:
            self._stored_schema = self._open().schema
        except (OSError, pa.ArrowException) as error:
            raise self.unreadable(error) from error

    @cached_property
    def _file_schema(self) -> pa.Schema:
        return _delivered(self._stored_schema)

    def _open(self) -> Any:
        from pyarrow.orc import ORCFile

        return ORCFile(str(self.path))

    def _file_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        file, chosen = (
            self._open(),
            [self._stored_schema.names[self._file_schema.names.index(each)] for each in columns],
        )
        for stripe in range(file.nstripes):
            rows = pa.table(file.read_stripe(stripe, chosen)).select(chosen)
            for batch in rows.to_batches(batch_rows(len(rows), rows.nbytes)):
                arrays = [storable(batch[at], keeps_nan=own in self._nested) for at, own in enumerate(columns)]
                yield pa.record_batch(arrays, list(columns))


class _ColumnHasher:
    def __init__(self, dtype: ColumnType | None) -> None:
        self.dtype = dtype
        self._nulls, self._lengths, self._values = hashlib.sha256(), hashlib.sha256(), hashlib.sha256()

    def update(self, column: pa.Array) -> None:
        if self.dtype is None:
            return
        column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        if column.null_count:
            self._nulls.update(arrow.as_mask(column.is_null()).data)
            column = column.drop_null()
        else:
            self._nulls.update(bytes(len(column)))
        if self.dtype == dtypes.STRING:
            offsets, content = arrow.text_buffers(column.cast(pa.string()))
            self._lengths.update(np.diff(offsets).data)
            self._values.update(content[offsets[0] : offsets[-1]].data)
        elif self.dtype == dtypes.BOOLEAN:
            self._values.update(arrow.as_mask(column).data)
        elif len(column):
            width = column.type.byte_width
            self._values.update(column.buffers()[1].slice(column.offset * width, len(column) * width))

    def digest(self) -> bytes:
        return self._nulls.digest() + self._lengths.digest() + self._values.digest()


class FrameInput(Input):
    def __init__(self, frame: object, options: ReadOptions, name: str = "the frame") -> None:
        rows = as_arrow(frame, options.excluded_columns)
        self._schema = _delivered(rows.schema)
        self._rows = rows.rename_columns(self._schema.names)
        super().__init__(name, rows.get_total_buffer_size(), options)

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    @cached_property
    def digest(self) -> bytes:
        """Hashes the values, however they are chunked and whichever library holds them."""
        names = sorted(self.columns)
        hashers = [_ColumnHasher(arrow.column_type(self.schema.field(name).type)) for name in names]
        for batch in self._batches(names, nested=()):
            for hasher, column in zip(hashers, batch.columns, strict=True):
                hasher.update(column)
        total = hashlib.sha256()
        for name, hasher in zip(names, hashers, strict=True):
            total.update(f"{name}\0{hasher.dtype}\0{len(self._rows)}\0".encode() + hasher.digest())
        return total.digest()

    def raw_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return self._batches(columns, self._nested)

    def _batches(self, columns: Sequence[str], nested: Collection[str]) -> Iterator[pa.RecordBatch]:
        for whole in self._rows.select(columns).to_batches(batch_rows(len(self._rows), self.size_bytes)):
            for batch in arrow_batches(whole):
                arrays = [storable(batch.column(at), keeps_nan=own in nested) for at, own in enumerate(columns)]
                yield pa.record_batch(arrays, list(columns))


class TableInput(Input):
    is_table = True
    compression = _PARQUET_COMPRESSION

    def __init__(self, paths: HomePaths, snapshot: Snapshot, table: Table, options: ReadOptions) -> None:
        self.paths, self.snapshot, self.table = paths, snapshot, table
        super().__init__(f"table {table.name}", int(snapshot.rowsets(table)["file_bytes"].sum()), options)

    @cached_property
    def schema(self) -> pa.Schema:
        return empty_rows(self.table.schema.visible_columns).schema

    @property
    def digest(self) -> bytes:
        rowsets = self.snapshot.rowsets(self.table)
        rowsets["rows"] = self.snapshot.row_counts(rowsets)
        return hashlib.sha256(rowsets.tobytes()).digest()

    def likely_type(self, name: str) -> ColumnType | None:
        """A column keeps a type that Arrow's does not tell."""
        own = self.own_name(name)
        dtype = next((column.type for column in self.table.schema.columns if column.name == own), dtypes.NULL)
        return dtype if dtype.is_nested or dtype.is_json or dtype.is_address else super().likely_type(name)

    def raw_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        by_name = {column.name: column for column in self.table.schema.columns}
        for rows in scan_table(self.paths, self.snapshot, self.table, [by_name[name] for name in columns]):
            yield from rows.to_batches()


def as_arrow(frame: Any, excluded_columns: Sequence[str] = ()) -> pa.Table:
    """An excluded column keeps its name, and has no values."""
    excluded = set(map(fold_header, excluded_columns))
    rows = _converted(frame, excluded)
    for at, name in enumerate(rows.column_names):
        if fold_header(name) in excluded:
            rows = rows.set_column(at, name, pa.nulls(len(rows)))
    return rows


def _converted(frame: Any, excluded: set[str]) -> pa.Table:
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    try:
        if isinstance(frame, pa.Table | pa.RecordBatch):
            return frame if isinstance(frame, pa.Table) else pa.Table.from_batches([frame])
        if pandas and isinstance(frame, pandas.DataFrame):
            return _from_pandas(frame, excluded)
        if polars and isinstance(frame, polars.DataFrame):
            return frame.to_arrow()
        if hasattr(frame, "__arrow_c_stream__"):
            return spilled(pa.RecordBatchReader.from_stream(frame))  # A stream can be read only once.
    except (pa.ArrowException, ValueError, OverflowError) as error:
        reason = "; ".join(map(str, error.args))
        raise InputError(f"Cannot read the frame: {reason}. Give each column one name and one type.") from error
    raise InputError(
        f"Cannot read a {type(frame).__name__}. Give a path, a glob, an Arrow table or stream, or a pandas or Polars "
        "DataFrame, or a list of those."
    )


def _from_pandas(frame: Any, excluded: set[str]) -> pa.Table:
    if all(frame.index.names):
        levels = [name for name in frame.index.names if name not in frame.columns]
        frame = frame.assign(**{str(name): frame.index.get_level_values(name) for name in levels})
    arrays = [
        pa.nulls(len(frame)) if fold_header(str(name)) in excluded else _from_series(series)
        for name, series in frame.items()
    ]
    return pa.table(arrays, list(map(str, frame.columns)))


def _from_series(series: Any) -> pa.Array:
    """Python objects that have no Arrow type in common, such as 7 beside "7", become text."""

    def as_text(value: object) -> str:
        return json.dumps(value, default=str, ensure_ascii=False) if isinstance(value, dict | list) else str(value)

    if sys.modules["pandas"].api.types.infer_dtype(series) != "mixed-integer":  # Arrow reads 7 beside a date as one
        with suppress(pa.ArrowException, OverflowError, TypeError):
            return pa.array(series, from_pandas=True)
    return pa.array(series.astype(object).map(as_text, na_action="ignore"), pa.string(), from_pandas=True)
