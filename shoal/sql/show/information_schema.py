"""The tables of information_schema."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from shoal.auth.users import ADMIN
from shoal.catalog.schema import DEFAULT_DATABASE
from shoal.catalog.snapshot import Snapshot
from shoal.editlog.errors import NotFoundError
from shoal.sql import query_log
from shoal.sql.parser.ast import INFORMATION_SCHEMA
from shoal.sql.planner.plan import Virtual
from shoal.sql.show.create_table import shown_type, type_text
from shoal.types import dtypes

if TYPE_CHECKING:
    from shoal.sql.context import Context

# A # marks a number.
_COLUMNS = {
    "schemata": "CATALOG_NAME SCHEMA_NAME",
    "tables": "TABLE_CATALOG TABLE_SCHEMA TABLE_NAME TABLE_TYPE ENGINE TABLE_ROWS# DATA_LENGTH# TABLE_COMMENT",
    "columns": """
        TABLE_CATALOG TABLE_SCHEMA TABLE_NAME COLUMN_NAME ORDINAL_POSITION# COLUMN_DEFAULT IS_NULLABLE DATA_TYPE
        COLUMN_TYPE COLUMN_KEY COLUMN_COMMENT EXTRA COLUMN_SIZE# DECIMAL_DIGITS# CHARACTER_MAXIMUM_LENGTH#
        CHARACTER_OCTET_LENGTH# CHARACTER_SET_NAME COLLATION_NAME NUMERIC_PRECISION# NUMERIC_SCALE# DATETIME_PRECISION#
    """,
}


def databases(context: "Context", snapshot: Snapshot) -> list[str]:
    return sorted({INFORMATION_SCHEMA, *filter(context.user.sees, {DEFAULT_DATABASE, *snapshot.databases()})})


def _rows(context: "Context", snapshot: Snapshot, name: str) -> Iterator[tuple[Any, ...]]:
    if name == "schemata":
        yield from (("internal", each) for each in databases(context, snapshot))
        return
    for table in map(snapshot.table_by_id, snapshot.table_ids().tolist()):
        place, schema = ("internal", *table.name.split(".")), table.schema
        if not context.user.sees(place[1]):
            continue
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
            shown = shown_type(column)
            sizes = (
                shown.precision if shown.length is None else shown.length,
                shown.scale if shown.is_decimal else None,
            )
            yield (
                *place,
                column.name,
                at,
                column.default,
                nullable,
                shown.name.lower(),
                kind,
                key,
                column.comment,
                "auto_increment" * (column.counts_from is not None),
                *sizes,
                *((sizes[0], sizes[0], "utf8mb4", "utf8mb4_bin") if column.type.is_text else [None] * 4),
                *(sizes if shown.is_decimal else [None] * 2),
                (sizes[0] or 0) if column.type.stored == dtypes.DATETIME else None,
            )


def find(context: "Context", snapshot: Snapshot, name: str) -> Virtual:
    name = name.lower()
    if name == "query_log":
        entries = query_log.read(context.engine.home.paths.root)
        return Virtual.of(entries if context.user.may(ADMIN) else entries.filter(pc.field("user") == context.user.name))
    if name not in _COLUMNS:
        raise NotFoundError(f"There is no table {INFORMATION_SCHEMA}.{name}. It has: {', '.join(_COLUMNS)}, query_log.")
    schema = pa.schema(
        {each.rstrip("#"): pa.int64() if "#" in each else pa.string() for each in _COLUMNS[name].split()}
    )
    return Virtual.of(
        pa.Table.from_pylist(
            [dict(zip(schema.names, row, strict=True)) for row in _rows(context, snapshot, name)], schema
        )
    )
