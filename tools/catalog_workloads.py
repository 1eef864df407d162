"""The catalog workloads, built through the catalog's own commits, and the same objects in SQLite."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

import shoal
from shoal.catalog import edits
from shoal.catalog.internals import state_of
from shoal.catalog.schema import make_schema
from shoal.catalog.state import rows_of

BACKEND_COUNT = 2000
HOUR_MICROSECONDS = 3_600_000_000
_TABLETS_PER_COMMIT = 20_000


class Shape(NamedTuple):
    tables: int
    partitions: int  # in each table
    buckets: int
    databases: int = 1
    schemas: int = 1

    @property
    def tablets(self) -> int:
        return self.tables * self.partitions * self.buckets

    def table_name(self, number: int) -> str:
        return f"db{number % self.databases}.table_{number}"


def shapes(scale: float) -> dict[str, Shape]:
    return {
        "catalog-wide": Shape(round(1000 * scale), 100, 100),
        "catalog-many": Shape(round(1_000_000 * scale), 1, 10, databases=100, schemas=1000),
        "catalog-deep": Shape(1, round(100_000 * scale), 2),
    }


def hours(first: int, count: int) -> list[tuple[int, int]]:
    return [(hour * HOUR_MICROSECONDS, (hour + 1) * HOUR_MICROSECONDS) for hour in range(first, first + count)]


def add_tables(catalog: shoal.Catalog, shape: Shape, first_number: int = 0) -> None:
    """Every tablet is placed on a backend, and has one file entry with its own row and byte counts."""
    rng = np.random.default_rng(11)
    columns = [{f"column_{variant}_{n}": "BIGINT" for n in range(18)} for variant in range(shape.schemas)]
    schemas = [make_schema({"uid": "BIGINT", "hour": "DATETIME", **each}, ("uid",), "hour") for each in columns]
    for number in range(shape.databases):
        if catalog.snapshot().find_database_id(f"db{number}") is None:
            catalog.create_database(f"db{number}")
    buckets, ranges = np.arange(shape.buckets), hours(0, shape.partitions)
    commit: list[edits.Edit] = []
    for number in range(first_number, first_number + shape.tables):
        name, schema = shape.table_name(number), schemas[number % shape.schemas]
        table, _, creation = catalog.plan_table(catalog.snapshot(), name, schema, shape.buckets, None)
        partitions, addition = catalog.plan_partitions(table, ranges)
        rows = rng.integers(1, 10**7, (shape.partitions, shape.buckets))
        rowsets = [catalog.new_rowset(p, buckets, n, n * 40, n) for p, n in zip(partitions, rows, strict=True)]
        backends = ((number * shape.buckets + buckets) % BACKEND_COUNT + 1).astype("<u4").tobytes()
        commit += [
            *creation,
            addition,
            edits.Place(table.id, backends),
            catalog.new_load(table, f"load-{number}", rowsets),
        ]
        if len(commit) // 4 * shape.partitions * shape.buckets >= _TABLETS_PER_COMMIT:
            catalog.commit_edits(*commit)
            commit = []
    if commit:
        catalog.commit_edits(*commit)


def build_home(home: Path, *parts: Shape) -> None:
    """Kept between runs. Its labels are kept too, however old they grow, so that every run measures the same."""
    if (home / "complete").exists():
        return
    shutil.rmtree(home, ignore_errors=True)
    with shoal.open_catalog(home, background=False) as catalog:
        for index, shape in enumerate(parts):
            add_tables(catalog, shape, sum(each.tables for each in parts[:index]))
        for _ in range(2):  # the second lets the log be trimmed
            catalog.commit_edits(edits.ReserveIds(0))
            catalog.checkpoint()
    (home / "complete").touch()


SQLITE_SCHEMA = """
CREATE TABLE schemas (id INTEGER PRIMARY KEY, body BLOB);
CREATE TABLE tables (id INTEGER PRIMARY KEY, name TEXT UNIQUE, database_id INT, schema_id INT, buckets INT);
CREATE TABLE partitions (id INTEGER PRIMARY KEY, table_id INT, lower INT, upper INT, buckets INT, version INT);
CREATE UNIQUE INDEX partitions_by_range ON partitions (table_id, upper);
CREATE TABLE rowsets (id INTEGER PRIMARY KEY, partition_id INT, first_version INT, last_version INT, rows INT);
CREATE INDEX rowsets_by_partition ON rowsets (partition_id);
CREATE TABLE entries (
    rowset_id INT, bucket INT, rows INT, bytes INT, checksum INT, PRIMARY KEY (rowset_id, bucket)) WITHOUT ROWID;
CREATE TABLE placements (table_id INT, bucket INT, backend INT, PRIMARY KEY (table_id, bucket)) WITHOUT ROWID;
CREATE INDEX placements_by_backend ON placements (backend);
CREATE TABLE labels (
    hash BLOB PRIMARY KEY, table_id INT, transaction_id INT, content INT, rows INT, committed_ms INT) WITHOUT ROWID;
"""
SQLITE_TABLETS = """
SELECT p.id + 1 + e.bucket, p.id, e.bucket, l.backend, sum(e.rows), sum(e.bytes)
FROM tables t JOIN partitions p ON p.table_id = t.id JOIN rowsets r ON r.partition_id = p.id
JOIN entries e ON e.rowset_id = r.id JOIN placements l ON l.table_id = t.id AND l.bucket = e.bucket
WHERE t.name = ? GROUP BY p.upper, e.bucket
"""
SQLITE_BACKEND_TABLETS = """
SELECT p.id + 1 + l.bucket FROM placements l JOIN partitions p ON p.table_id = l.table_id WHERE l.backend = ? ORDER BY 1
"""


def build_sqlite(home: Path, path: Path) -> None:
    if path.exists():
        return
    fields = {
        "partitions": ["id", "table_id", "lower", "upper", "buckets", "version"],
        "rowsets": ["id", "partition_id", "first_version", "last_version", "rows"],
        "entries": ["rowset_id", "bucket", "rows", "bytes", "checksum"],
        "placements": ["owner_id", "bucket", "backend"],
        "labels": ["hash", "table_id", "transaction_id", "content", "rows", "committed_ms"],
    }
    partial = path.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    with shoal.open_catalog(home, read_only=True) as catalog, closing(sqlite3.connect(partial)) as database, database:
        snapshot = catalog.snapshot()
        state = state_of(snapshot)
        database.executescript(SQLITE_SCHEMA)
        schemas = ((each >> 1, state.blob(each)) for each in state.schemas.scan()["id"].tolist())
        database.executemany("INSERT INTO schemas VALUES (?, ?)", schemas)
        tables = (
            (table_id, snapshot.table_by_id(table_id).name, database_id, schema_id >> 1, buckets)
            for table_id, database_id, schema_id, buckets in rows_of(state.tables)[
                ["id", "database_id", "schema_id", "buckets"]
            ].tolist()
        )
        database.executemany("INSERT INTO tables VALUES (?, ?, ?, ?, ?)", tables)
        for name, columns in fields.items():
            relation, insert = state.relations[name], f"INSERT INTO {name} VALUES ({', '.join('?' * len(columns))})"
            for page in relation.pages():
                database.executemany(insert, relation.layout.join(*page)[columns].tolist())
    partial.rename(path)
