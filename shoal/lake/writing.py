"""Adds rows to an Iceberg table, in one commit of that table."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC
from itertools import count
from typing import Any

import pyarrow as pa
from pyiceberg import expressions
from pyiceberg.exceptions import CommitFailedException, TableAlreadyExistsError, ValidationException
from pyiceberg.io.pyarrow import _dataframe_to_data_files, schema_to_pyarrow
from pyiceberg.table import Table, Transaction

from shoal.editlog.errors import ConflictError, NotSupportedError, OutcomeUnknownError, UnknownTableError
from shoal.expressions import duckdb_pool
from shoal.lake.catalogs.base import LakeCatalog
from shoal.lake.columns import LakeColumn, has_moments, leaves
from shoal.lake.formats.iceberg import columns_of
from shoal.lake.formats.iceberg_io import StorageIO
from shoal.types import arrow, dtypes, time_zones

_HELD_BYTES = 128 << 20  # of rows, before they are written


def _require_writable(name: str, table: Table) -> None:
    properties = table.metadata.properties
    refusals = {
        "Format version 3": table.metadata.format_version > 2,
        "A file format other than Parquet": properties.get("write.format.default", "parquet").lower() != "parquet",
        "A location provider": any(key.endswith("location-provider.impl") for key in properties),
        "Write-audit-publish": properties.get("write.wap.enabled", "").lower() == "true",
    }
    if refused := [what for what, is_used in refusals.items() if is_used]:
        raise NotSupportedError(f"{refused[0]} is not supported for writing, and {name} has it.")


def _as_stored(values: pa.Array, column: LakeColumn, kind: pa.DataType, zone: str) -> pa.Array:
    """`values` are of the column's type in Shoal. A moment is what the zone's clocks showed."""
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    is_shifted = has_moments(column.kind) and time_zones.find_zone(zone) is not UTC
    is_text_for_other = list(leaves(column.kind)) != list(leaves(column.field.type))
    if is_text_for_other or column.column.type == dtypes.JSON or (is_shifted and column.column.type.is_nested):
        raise NotSupportedError(f"Writing column {column.name} is not supported, as it is {kind}. Leave it out.")
    if is_shifted:
        in_utc = time_zones.conversions(zone)[1].format("local")
        values = arrow.one_array(
            duckdb_pool.query(f"SELECT {in_utc} FROM input", pa.table({"local": values}), "the times")[0]
        )
    return _in_form(values, kind)


def _in_form(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """A struct's fields go by their places, since Shoal has their names in lower case. Arrow's cast goes by name."""
    if not pa.types.is_nested(kind):
        return values.cast(kind)
    mask = values.is_null() if values.null_count else None
    if pa.types.is_struct(kind):
        parts = (_in_form(each, field.type) for each, field in zip(values.flatten(), kind, strict=True))
        return pa.StructArray.from_arrays(list(parts), fields=list(kind), mask=mask)
    whole = pa.concat_arrays([values])  # A slice cannot be given a mask.
    if pa.types.is_map(kind):
        keys, items = map(_in_form, whole.values.flatten(), (kind.key_type, kind.item_type))
        return pa.MapArray.from_arrays(whole.offsets, keys, items, kind, mask=mask)
    lists = pa.ListArray.from_arrays(whole.offsets, _in_form(whole.values, kind.value_type), mask=mask)
    return lists.cast(kind)


class IcebergWriter:
    """For one commit. Nothing is seen of it until `commit`."""

    def __init__(self, catalog: LakeCatalog, database: str, table: str, schema: pa.Schema | None = None) -> None:
        """With a `schema`, the table is created in that commit if it is not there."""
        self.name, committer = catalog.full_name(database, table), catalog.committer()
        self.is_new = False
        try:
            catalog.iceberg_metadata(database, table)
            found = committer.load_table((database, table))
            _require_writable(self.name, found)
            self._transaction: Transaction = found.transaction()
        except UnknownTableError:
            if schema is None:
                raise
            if database not in catalog.databases():
                raise catalog.no_database(database) from None
            self._transaction, self.is_new = committer.create_table_transaction((database, table), schema), True
        io = self._transaction._table.io
        assert isinstance(io, StorageIO)
        self._io = io
        self.columns = columns_of(self.name, self._transaction.table_metadata)

    def _gathered(self, batches: Iterable[pa.RecordBatch], zone: str) -> Iterator[pa.Table]:
        schema = schema_to_pyarrow(self._transaction.table_metadata.schema(), include_field_ids=False)
        held, size_bytes = [], 0
        for batch in filter(len, batches):
            pairs = zip(self.columns, schema.types, strict=True)
            held.append(
                pa.record_batch([_as_stored(batch[each.name], each, kind, zone) for each, kind in pairs], schema=schema)
            )
            if (size_bytes := size_bytes + held[-1].nbytes) >= _HELD_BYTES:
                yield pa.Table.from_batches(held)
                held, size_bytes = [], 0
        if held:
            yield pa.Table.from_batches(held)

    def delete(self, among: Mapping[str, Sequence[Any]]) -> None:
        """Deletes the rows in which each of these columns has one of its values."""
        if self.is_new:
            return
        condition: Any = expressions.AlwaysTrue()
        for name, values in among.items():
            own = expressions.In(name, [each for each in values if each is not None])  # type: ignore[call-arg, arg-type]
            condition &= own | expressions.IsNull(name) if None in values else own  # type: ignore[call-arg, arg-type]
        with warnings.catch_warnings(action="ignore"):  # It warns if there is no such row.
            self._transaction.delete(condition)

    def append(self, batches: Iterable[pa.RecordBatch], zone: str = "UTC") -> int:
        """Writes the files of one new snapshot, and returns its id. Batches have every column."""
        numbers = count()
        with self._transaction._append_snapshot_producer({}) as snapshot:
            for rows in self._gathered(batches, zone):
                metadata = self._transaction.table_metadata
                for file in _dataframe_to_data_files(metadata, rows, self._io, snapshot.commit_uuid, numbers):
                    snapshot.append_data_file(file)
        return int(snapshot.snapshot_id)

    @contextmanager
    def committing(self) -> Iterator[None]:
        """Commits what is done within. If that fails for certain, the files that were written are deleted."""
        try:
            yield
        except BaseException:
            self._discard()
            raise
        try:
            self._transaction.commit_transaction()
        except (CommitFailedException, ValidationException, TableAlreadyExistsError):
            self._discard()
            raise ConflictError(
                f"Other writers have changed {self.name} meanwhile. Nothing was written. Try again."
            ) from None
        except Exception as error:
            raise OutcomeUnknownError(
                f"The commit to {self.name} ended with {type(error).__name__}, and may or may not have been made. "
                f"Look at {self.name}$snapshots before you write the rows again."
            ) from None

    def _discard(self) -> None:
        for location in self._io.written:
            with suppress(OSError):
                self._io.delete(location)
