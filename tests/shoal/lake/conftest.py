import time
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestWriterV2,
    write_manifest_list,
)
from pyiceberg.table.snapshots import Operation, Snapshot, Summary
from pyiceberg.table.update import AddSnapshotUpdate, SetSnapshotRefUpdate
from pyiceberg.typedef import Record

from shoal.lake.storage import Storage


class _DeleteManifestWriter(ManifestWriterV2):
    def content(self):
        return ManifestContent.DELETES

    @property
    def _meta(self):
        return super()._meta | {"content": "deletes"}


class Warehouse:
    """An Iceberg catalog that pyiceberg writes, with a database `d`. pyiceberg writes no deletes, so this does."""

    def __init__(self, folder, location=None, **properties):
        folder.mkdir(exist_ok=True)
        self.folder, self.uri = folder, f"sqlite:///{folder}/catalog.db"
        self.location = location or f"file://{folder}"
        self.catalog = SqlCatalog("default", uri=self.uri, warehouse=self.location, **properties)
        self.catalog.create_namespace("d")

    def definition(self, name="c", **more):
        given = {"type": "iceberg", "iceberg.catalog.type": "sql", "uri": self.uri, "warehouse": self.location}
        return f"CREATE CATALOG {name} PROPERTIES {properties(given | more)}"

    def create(self, name, *parts):
        table = self.catalog.create_table(f"d.{name}", parts[0].schema)
        for rows in filter(len, parts):
            table.append(rows)
        return table

    def delete_positions(self, table, path, positions, partition=()):
        rows = pa.table({"file_path": [path] * len(positions), "pos": pa.array(positions, pa.int64())})
        self._commit_deletes(table, rows, DataFileContent.POSITION_DELETES, None, partition)

    def delete_equal(self, table, rows, partition=()):
        schema = table.schema().select(*rows.column_names)
        rows = rows.select(schema.column_names).cast(schema_to_pyarrow(schema))
        ids = [each.field_id for each in schema.fields]
        self._commit_deletes(table, rows, DataFileContent.EQUALITY_DELETES, ids, partition)

    def _commit_deletes(self, table, rows, content, equality_ids, partition):
        stem, snapshot_id = f"{table.location()}/metadata/{uuid.uuid4()}", uuid.uuid4().int >> 66
        with table.io.new_output(f"{stem}.parquet").create() as file:
            pq.write_table(rows, file)
        file = DataFile.from_args(
            content=content,
            file_path=f"{stem}.parquet",
            file_format=FileFormat.PARQUET,
            partition=Record(*partition),
            record_count=len(rows),
            file_size_in_bytes=len(table.io.new_input(f"{stem}.parquet")),
            equality_ids=equality_ids,
        )
        output = table.io.new_output(f"{stem}.avro")
        with _DeleteManifestWriter(table.spec(), table.schema(), output, snapshot_id, "null") as writer:
            writer.add(
                ManifestEntry.from_args(status=ManifestEntryStatus.ADDED, snapshot_id=snapshot_id, data_file=file)
            )
        parent, sequence = table.current_snapshot(), table.metadata.next_sequence_number()
        output = table.io.new_output(f"{stem}-list.avro")
        with write_manifest_list(2, output, snapshot_id, parent.snapshot_id, sequence, "null") as listing:
            listing.add_manifests([writer.to_manifest_file(), *parent.manifests(table.io)])
        snapshot = Snapshot(
            snapshot_id=snapshot_id,
            parent_snapshot_id=parent.snapshot_id,
            sequence_number=sequence,
            manifest_list=output.location,
            summary=Summary(Operation.DELETE, **parent.summary.additional_properties),
            schema_id=table.schema().schema_id,
        )
        head = SetSnapshotRefUpdate(ref_name="main", type="branch", snapshot_id=snapshot_id)
        table._do_commit((AddSnapshotUpdate(snapshot=snapshot), head), ())


def properties(given):
    return "(" + ", ".join(f"'{name}' = '{value}'" for name, value in given.items()) + ")"


def paths_of(table):
    """Its data files, the oldest first."""
    entries = (
        each for own in table.current_snapshot().manifests(table.io) for each in own.fetch_manifest_entry(table.io)
    )
    data = (each for each in entries if each.data_file.content == DataFileContent.DATA)
    return [each.data_file.file_path for each in sorted(data, key=lambda each: each.sequence_number)]


def settle():
    """A file that has only just been written is not cached."""
    time.sleep(0.02)


@pytest.fixture
def lake(tmp_path, db):
    warehouse = Warehouse(tmp_path / "warehouse")
    db.sql(warehouse.definition())
    return warehouse


@pytest.fixture
def rows(db):
    return lambda sql, *values: list(zip(*(each.to_pylist() for each in db.sql(sql, values).columns), strict=True))


@pytest.fixture
def files_read(db):
    """As EXPLAIN says it: how many of how many."""
    return lambda sql: next(each for each in db.sql(f"EXPLAIN {sql}")[0].to_pylist() if "files=" in each).split()[0][6:]


@pytest.fixture
def opened(monkeypatch):
    """The data files that are opened from now on."""
    seen, real = set(), Storage.open
    monkeypatch.setattr(Storage, "open", lambda self, location: seen.add(location) or real(self, location))
    return seen
