"""Iceberg. pyiceberg reads the metadata; the rows are read here, since it cannot apply equality deletes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import pyarrow as pa
from pyiceberg import transforms
from pyiceberg.avro.file import AvroFile
from pyiceberg.conversions import from_bytes
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import MANIFEST_ENTRY_SCHEMAS, DataFile, ManifestEntry, ManifestFile, read_manifest_list
from pyiceberg.schema import Schema
from pyiceberg.serializers import FromInputFile
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.types import NestedField, TimestampNanoType, TimestamptzNanoType

from shoal.editlog.errors import NotFoundError, NotSupportedError
from shoal.lake.columns import Aliases, LakeColumn, id_of, lake_column
from shoal.lake.formats.iceberg_deletes import DeleteFile, DeleteIndex, IcebergDeletes
from shoal.lake.formats.iceberg_io import StorageIO
from shoal.lake.reading.columnar import ORC, PARQUET
from shoal.lake.reading.rows import FOOTER_THREADS
from shoal.lake.storage import Storage
from shoal.lake.table import (
    METADATA,
    UNKNOWN_RANGE,
    LakeFile,
    LakeTable,
    Moment,
    Partitioning,
    Ranges,
    constant_range,
    digest,
    remembered,
)
from shoal.recovery.past.history import format_time
from shoal.scheduling.threads import run_fragments
from shoal.storage.format.reader import NOT_COUNTED, ValueRange

_DELETED = 2  # a manifest entry's status
_EQUALITY_DELETES = 2  # its content
_PATH_ID = 2147483546  # of the column file_path, in position deletes
_REFERENCED_FILE, _OFFSET, _SIZE = 17, 18, 19  # the places of format 3's fields, for which pyiceberg has no names
_DECODERS = {"PARQUET": PARQUET, "ORC": ORC, "PUFFIN": PARQUET}
_ENTRY_BYTES, _STATISTIC_BYTES = 1000, 250
_METADATA_FILE = re.compile(r"v?(\d+)(-[^/]*|\.gz)?\.metadata\.json(\.gz)?")


class _Entry(NamedTuple):
    """What is kept of a manifest's entry."""

    file: LakeFile
    sequence: int
    partition: tuple[Any, ...]  # its spec's id, and then its values
    lows: Mapping[int, bytes]
    highs: Mapping[int, bytes]
    null_counts: Mapping[int, int]
    delete: DeleteFile | None


def _as_delete(data: DataFile, file: LakeFile, sequence: int, partition: tuple[Any, ...], *, is_global: bool) -> Any:
    if data.content == _EQUALITY_DELETES:
        return DeleteFile(
            file, sequence, None if is_global else partition, tuple(data.equality_ids or ()), (None, None), None
        )
    bounds = ((each or {}).get(_PATH_ID) for each in (data.lower_bounds, data.upper_bounds))
    low, high = (data[_REFERENCED_FILE] or (each and each.decode()) or None for each in bounds)
    vector = None if data[_OFFSET] is None else (data[_OFFSET], data[_SIZE])
    return DeleteFile(file, sequence, partition, (), (low, high), vector)


def _read_manifest(name: str, io: StorageIO, metadata: TableMetadata, manifest: ManifestFile) -> list[_Entry]:
    key = name, io.storage, manifest.manifest_path, manifest.sequence_number
    entries: list[_Entry] | None = METADATA.get(key)
    if entries is not None:
        return entries
    fields = metadata.specs()[manifest.partition_spec_id].fields  # Version 1 keeps a dropped one, as void.
    entries, is_global = [], all(str(each.transform) == "void" for each in fields)
    source = io.new_input(manifest.manifest_path)
    with AvroFile[ManifestEntry](
        source, MANIFEST_ENTRY_SCHEMAS[3], read_types={-1: ManifestEntry, 2: DataFile}
    ) as reader:
        for entry in (each for each in reader if each.status != _DELETED):
            data, kind = entry.data_file, str(entry.data_file.file_format).upper()
            if kind not in _DECODERS or data.key_metadata:
                what = "Encryption" if data.key_metadata else f"The file format {kind}"
                raise NotSupportedError(f"{what} is not supported, and {name} has it. Rewrite its files as Parquet.")
            sequence = manifest.sequence_number if entry.sequence_number is None else entry.sequence_number
            added_at = manifest.sequence_number if entry.file_sequence_number is None else entry.file_sequence_number
            # A file that is added in another's place has another sequence number.
            identity = digest(metadata.table_uuid, data.file_path, data.file_size_in_bytes, added_at)
            file = LakeFile(data.file_path, data.file_size_in_bytes, identity, _DECODERS[kind], data.record_count)
            partition = manifest.partition_spec_id, *(data.partition[at] for at in range(len(data.partition)))
            delete = _as_delete(data, file, sequence, partition, is_global=is_global) if data.content else None
            statistics = (dict(each or {}) for each in (data.lower_bounds, data.upper_bounds, data.null_value_counts))
            entries.append(_Entry(file, sequence, partition, *statistics, delete))  # type: ignore[call-arg, arg-type]
    METADATA.put(key, entries, sum(_ENTRY_BYTES + _STATISTIC_BYTES * len(each.lows) for each in entries))
    return entries


def _mapped_names(fields: Iterable[Any]) -> Iterator[tuple[int, list[str]]]:
    for each in fields:
        yield each.field_id, each.names
        yield from _mapped_names(each.fields)


def _is_in_nanoseconds(field: NestedField) -> bool:
    return isinstance(field.field_type, TimestampNanoType | TimestamptzNanoType)


class _Columns:
    """A snapshot's columns, and those that its deletes still go by."""

    def __init__(self, name: str, metadata: TableMetadata, schema: Schema) -> None:
        self._name, self._schemas = name, [schema, *reversed(metadata.schemas)]
        mapping = metadata.name_mapping()
        self._names = None if mapping is None else dict(_mapped_names(mapping))
        self.by_id = cache(self._column)
        self.fields = {each.name: each for each in schema.fields}
        nested = (schema.find_field(each) for each in schema.field_ids - {each.field_id for each in schema.fields})
        if any(each.initial_default is not None for each in nested):
            raise NotSupportedError(f"A default within a struct is not supported, and {name} has one.")

    def _aliases(self, field: pa.Field) -> Aliases:
        field_id = int(id_of(field) or 0)
        return Aliases(field_id, None if self._names is None else self._names.get(field_id, []))

    def _column(self, field_id: int) -> LakeColumn:
        found = (each for schema in self._schemas for each in schema.fields if each.field_id == field_id)
        if (field := next(found, None)) is None:
            raise NotSupportedError(f"Equality deletes by a struct's field are not supported. Compact {self._name}.")
        [own] = schema_to_pyarrow(Schema(field))
        return lake_column(own, self._aliases, field.initial_default, field.doc or "")

    def is_plain(self, column: LakeColumn) -> bool:
        """Whether the metadata has its values as Shoal stores them."""
        is_same = column.field.type == column.kind and not column.column.type.is_nested
        return is_same and not _is_in_nanoseconds(self.fields[column.name])


def _bound(content: bytes | None, field: NestedField, kind: pa.DataType) -> Any:
    if content is None or pa.types.is_floating(kind) or (pa.types.is_timestamp(kind) and len(content) != 8):
        return None
    if pa.types.is_decimal(kind) or kind == pa.string():
        return from_bytes(field.field_type, content)  # type: ignore[arg-type]
    return int.from_bytes(content, "little", signed=True)


def _statistics(entries: Sequence[_Entry], columns: _Columns, at: int, column: LakeColumn) -> ValueRange:
    if not columns.is_plain(column):
        return UNKNOWN_RANGE
    entry, field = entries[at], columns.fields[column.name]
    low, high = (_bound(each.get(field.field_id), field, column.kind) for each in (entry.lows, entry.highs))
    return ValueRange(low, high, entry.null_counts.get(field.field_id, NOT_COUNTED), entry.file.row_count or 0)


def _partition_fields(metadata: TableMetadata, columns: _Columns) -> Iterator[tuple[int, int, LakeColumn, Any]]:
    """Yields a spec's id, a place in its partitions, and the column and the transform that give that value."""
    ids = {each.field_id for each in columns.fields.values()}
    for spec in metadata.partition_specs:
        for at, field in enumerate(spec.fields, 1):
            if field.source_id in ids and columns.is_plain(column := columns.by_id(field.source_id)):
                yield spec.spec_id, at, column, field.transform


def _partitionings(metadata: TableMetadata, columns: _Columns, entries: Sequence[_Entry]) -> Iterator[Partitioning]:
    for spec_id, at, column, transform in _partition_fields(metadata, columns):
        dtype = column.column.type
        is_known = isinstance(
            transform, transforms.TimeTransform | transforms.BucketTransform | transforms.TruncateTransform
        )
        if is_known and (dtype.is_integer or dtype.is_time or dtype.is_text):
            values = [
                constant_range(e.partition[at], 1) if e.partition[0] == spec_id else UNKNOWN_RANGE for e in entries
            ]
            function = transform.transform(columns.fields[column.name].field_type)
            yield Partitioning(column.name, function, transform.preserves_order, Ranges.of(values))


def _snapshot(name: str, metadata: TableMetadata, moment: Moment | None) -> tuple[Snapshot | None, Schema]:
    """As in Spark, the past has the columns that it had, and a branch has those of the table."""
    if moment is None:
        return metadata.current_snapshot(), metadata.schema()
    snapshot_id, reference = moment.version, metadata.refs.get(str(moment.version))
    if moment.time_ms is not None:
        logged = (each.snapshot_id for each in reversed(metadata.snapshot_log) if each.timestamp_ms <= moment.time_ms)
        snapshot_id = next(logged, None)
    elif reference is not None:
        snapshot_id = reference.snapshot_id
    if (
        snapshot := next((each for each in metadata.snapshots if str(each.snapshot_id) == str(snapshot_id)), None)
    ) is None:
        wanted = moment.version if moment.time_ms is None else f"from {format_time(moment.time_ms)} or before"
        raise NotFoundError(f"{name} has no snapshot {wanted}. It may have expired. {name}$snapshots lists them.")
    is_branch = reference is not None and reference.snapshot_ref_type == "branch"
    own = None if is_branch or snapshot.schema_id is None else metadata.schema_by_id(snapshot.schema_id)
    return snapshot, own or metadata.schema()


def columns_of(name: str, metadata: TableMetadata) -> list[LakeColumn]:
    columns = _Columns(name, metadata, metadata.schema())
    return [columns.by_id(each.field_id) for each in columns.fields.values()]


def _make_table(name: str, storage: Storage, metadata: TableMetadata, moment: Moment | None) -> LakeTable:
    io, (snapshot, schema) = StorageIO(storage), _snapshot(name, metadata, moment)
    manifests = read_manifest_list(io.new_input(snapshot.manifest_list)) if snapshot else ()
    read = run_fragments(partial(_read_manifest, name, io, metadata), manifests, FOOTER_THREADS)
    every = [entry for own in read for entry in own]
    entries = sorted((each for each in every if not each.delete), key=lambda each: (each.sequence, each.file.location))
    index, columns = DeleteIndex([each.delete for each in every if each.delete]), _Columns(name, metadata, schema)
    places = defaultdict[int, dict[str, int]](dict)  # by spec: where its partitions have columns' own values
    for spec_id, at, column, transform in _partition_fields(metadata, columns):
        if isinstance(transform, transforms.IdentityTransform):
            places[spec_id][column.name] = at
    files = []
    for file, sequence, partition, *_ in entries:
        deletes = index.applying_to(file.location, sequence, partition)
        constants = {column: partition[at] for column, at in places[partition[0]].items()}
        files.append(
            file._replace(constants=constants, deletes=IcebergDeletes(deletes, columns.by_id) if deletes else None)
        )
    return LakeTable(
        name,
        "Iceberg",
        f"snapshot {snapshot.snapshot_id if snapshot else 'none'}",
        metadata.location,
        storage,
        [columns.by_id(each.field_id) for each in schema.fields],
        files,
        partial(_statistics, entries, columns),
        list(_partitionings(metadata, columns, entries)),
    )


def read_metadata(name: str, storage: Storage, location: str, stamp: str = "") -> TableMetadata:
    """A catalog never gives one location to two files. Without a catalog, give the file's stamp."""
    metadata: TableMetadata | None = METADATA.get(key := (name, storage, location, stamp))
    if metadata is None:
        metadata = FromInputFile.table_metadata(StorageIO(storage).new_input(location))
        METADATA.put(key, metadata, 2000 * (len(metadata.snapshots) + len(metadata.schemas) + 10))
    return metadata


def newest_metadata(name: str, storage: Storage, folder: str) -> TableMetadata:
    """For a table that is found by its folder. Only one of a Hadoop catalog says there which commits have succeeded."""
    entries = storage.listing(f"{folder}/metadata")[0]
    found = [(own, each) for each in entries if (own := _METADATA_FILE.fullmatch(each.location.rpartition("/")[2]))]
    if not found or not all(own[0].startswith("v") for own, _ in found):
        raise NotSupportedError(
            f"{folder} is an Iceberg table whose present state only its catalog knows. "
            "Say CREATE CATALOG, and name it as catalog.database.table."
        )
    newest = max(found, key=lambda each: int(each[0][1]))[1]
    return read_metadata(name, storage, newest.location, newest.stamp)


def load_table(name: str, storage: Storage, metadata: TableMetadata, moment: Moment | None) -> LakeTable:
    snapshot, schema = _snapshot(name, metadata, moment)
    state = metadata.table_uuid, snapshot and snapshot.manifest_list, schema.schema_id, metadata.last_updated_ms
    return remembered((name, storage, state), lambda: _make_table(name, storage, metadata, moment))


def list_snapshots(metadata: TableMetadata) -> pa.Table:
    """The columns are those of Doris's and Spark's `snapshots`."""
    snapshots = metadata.snapshots
    summaries = [each.summary.additional_properties if each.summary else {} for each in snapshots]
    columns = {
        "committed_at": pa.array([each.timestamp_ms for each in snapshots], pa.timestamp("ms", "UTC")),
        "snapshot_id": pa.array([each.snapshot_id for each in snapshots], pa.int64()),
        "parent_id": pa.array([each.parent_snapshot_id for each in snapshots], pa.int64()),
        "operation": pa.array(
            [each.summary.operation.value if each.summary else None for each in snapshots], pa.string()
        ),
        "manifest_list": pa.array([each.manifest_list for each in snapshots], pa.string()),
        "summary": pa.array([list(each.items()) for each in summaries], pa.map_(pa.string(), pa.string())),
    }
    return pa.table(columns)
