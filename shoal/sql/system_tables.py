"""The tables of information_schema."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from catalog.snapshot import Snapshot
from editlog.errors import NotFoundError
from shoal.sql import query_log
from shoal.sql.create_text import type_text
from shoal.sql.plan import Virtual

if TYPE_CHECKING:
    from shoal.sql.context import Context

DATABASE = "information_schema"
_NUMBERS = ("TABLE_ROWS", "DATA_LENGTH", "ORDINAL_POSITION")
_COLUMNS = {
    "schemata": "CATALOG_NAME SCHEMA_NAME",
    "tables": "TABLE_CATALOG TABLE_SCHEMA TABLE_NAME TABLE_TYPE ENGINE TABLE_ROWS DATA_LENGTH TABLE_COMMENT",
    "columns": "TABLE_CATALOG TABLE_SCHEMA TABLE_NAME COLUMN_NAME ORDINAL_POSITION COLUMN_DEFAULT IS_NULLABLE "
    "DATA_TYPE "
    "COLUMN_TYPE COLUMN_KEY COLUMN_COMMENT",
}


def _rows(snapshot: Snapshot, name: str) -> Iterator[tuple[Any, ...]]:
    if name == "schemata":
        yield from (("internal", each) for each in (DATABASE, *snapshot.databases()))
        return
    for table in map(snapshot.table_by_id, snapshot.table_ids().tolist()):
        place, schema = ("internal", *table.name.split(".")), table.schema
        if name == "tables":
            rowsets = snapshot.rowsets(table)
            yield (
                *place,
                "BASE TABLE",
                "Shoal",
                int(rowsets["rows"].sum()),
                int(rowsets["file_bytes"].sum()),
                schema.comment,
            )
            continue
        for at, column in enumerate(schema.visible_columns, 1):
            kind, key = type_text(column), schema.model[:3] * (column.id in schema.sort_by)
            nullable = "YES" if column.is_nullable else "NO"
            yield *place, column.name, at, column.default, nullable, kind.partition("(")[0], kind, key, column.comment


def find(context: "Context", snapshot: Snapshot, name: str) -> Virtual:
    name = name.lower()
    if name == "query_log":
        return Virtual.of(query_log.read(context.engine.home.paths.root))
    if name not in _COLUMNS:
        raise NotFoundError(f"There is no table {DATABASE}.{name}. It has: {', '.join(_COLUMNS)}, query_log.")
    schema = pa.schema({each: pa.int64() if each in _NUMBERS else pa.string() for each in _COLUMNS[name].split()})
    return Virtual.of(
        pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in _rows(snapshot, name)], schema)
    )
