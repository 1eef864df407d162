"""The rows that information_schema has for each table. Those of its three first columns are added by the caller."""

from collections.abc import Callable, Iterator

import numpy as np

from shoal.auth.grants import READ
from shoal.auth.users import User
from shoal.catalog.column_type import ColumnType
from shoal.catalog.schema import INTERNAL_CATALOG, UNIQUE, Column, Index, split_table_name
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Rows, Table
from shoal.sql.listings import Row
from shoal.sql.parser.quoting import literal
from shoal.sql.planner.information_schema.of_home import CHARACTER_SET, COLLATION, account
from shoal.sql.planner.information_schema.partition_text import ordered, values_text
from shoal.storage.partitions.details import bounds_of
from shoal.types import dtypes

_DIGITS = {"BOOLEAN": 1, "TINYINT": 3, "SMALLINT": 5, "INT": 10, "BIGINT": 19, "LARGEINT": 39, "FLOAT": 7, "DOUBLE": 15}
_PRIMARY = "PRIMARY"
_MAX_TEXT_BYTES = 2_147_483_643  # what Doris reports for text without a length
# These are the DATA_TYPE and the COLUMN_TYPE by which MySQL's tools know two types that MySQL lacks.
_AS_IN_MYSQL = {"BOOLEAN": ("tinyint", "tinyint(1)"), "LARGEINT": ("bigint unsigned", "largeint")}


def table_type(table: Table) -> str:
    return "VIEW" if table.schema.is_logical_view else "BASE TABLE"


def type_text(column: Column) -> str:
    return str(dtypes.as_shown(column.type)).lower()


def column_extras(column: Column) -> list[str]:
    """MySQL's words, by which a dump knows the columns that take no value."""
    extras = []
    if column.counts_from is not None:
        extras.append("auto_increment")
    if column.generated:
        extras.append("STORED GENERATED")
    if column.on_update:
        extras.append(f"on update {column.on_update}")
    return extras


def partition_totals(snapshot: Snapshot, table: Table, partitions: Rows) -> dict[int, tuple[int, int]]:
    """The stored rows and bytes of each of these partitions that has any, by its id."""
    rowsets = snapshot.rowsets(table, partitions)
    rowsets["rows"] = snapshot.row_counts(rowsets)
    ids, places = np.unique(rowsets["partition_id"], return_inverse=True)
    rows, sizes = (np.bincount(places, rowsets[field]).astype(np.int64).tolist() for field in ("rows", "file_bytes"))
    return dict(zip(ids.tolist(), zip(rows, sizes, strict=True), strict=True))


def _sizes(row_count: int, size_bytes: int) -> Row:
    return {
        "TABLE_ROWS": row_count,
        "AVG_ROW_LENGTH": size_bytes // row_count if row_count else 0,
        "DATA_LENGTH": size_bytes,
        "INDEX_LENGTH": 0,
    }


def status(snapshot: Snapshot, table: Table) -> Row:
    row: Row = {"TABLE_TYPE": table_type(table), "TABLE_COMMENT": table.schema.comment}
    if table.schema.is_logical_view:
        return row
    rowsets = snapshot.rowsets(table)
    sizes = _sizes(int(snapshot.row_counts(rowsets).sum()), int(rowsets["file_bytes"].sum()))
    return row | sizes | {"ENGINE": "Doris", "TABLE_COLLATION": COLLATION, "CREATE_OPTIONS": ""}


def _type_sizes(dtype: ColumnType) -> Row:
    if dtype.is_text:
        length = dtype.length or _MAX_TEXT_BYTES
        lengths = dict.fromkeys(("CHARACTER_MAXIMUM_LENGTH", "CHARACTER_OCTET_LENGTH", "COLUMN_SIZE"), length)
        return lengths | {"CHARACTER_SET_NAME": CHARACTER_SET, "COLLATION_NAME": COLLATION}
    if dtype.is_number:
        digits, scale = dtype.precision or _DIGITS[dtype.name], None if dtype.is_float else dtype.scale
        return {"NUMERIC_PRECISION": digits, "COLUMN_SIZE": digits, "NUMERIC_SCALE": scale, "DECIMAL_DIGITS": scale}
    if dtype.stored == dtypes.DATETIME:
        return dict.fromkeys(("DATETIME_PRECISION", "DECIMAL_DIGITS"), dtypes.as_shown(dtype).precision or 0)
    return {}


def _columns(user: User, snapshot: Snapshot, table: Table) -> Iterator[Row]:
    schema = table.schema
    for at, column in enumerate(schema.visible_columns, 1):
        name = dtypes.as_shown(column.type).name
        data_type, column_type = _AS_IN_MYSQL.get(name) or (name.lower(), type_text(column))
        yield _type_sizes(column.type) | {
            "COLUMN_NAME": column.name,
            "ORDINAL_POSITION": at,
            "COLUMN_DEFAULT": column.default,
            "IS_NULLABLE": "YES" if column.is_nullable else "NO",
            "DATA_TYPE": data_type,
            "COLUMN_TYPE": column_type,
            "COLUMN_KEY": schema.model[:3] if column.id in schema.sort_by else "",
            "EXTRA": " ".join(column_extras(column)),
            "PRIVILEGES": "",
            "COLUMN_COMMENT": column.comment,
            "GENERATION_EXPRESSION": column.generated or "",
        }


def index_properties(index: Index) -> str:
    listed = ", ".join(f"{literal(name)} = {literal(value)}" for name, value in index.properties)
    return f"({listed})" if listed else ""


def _index(table: Table, index: Index) -> Iterator[Row]:
    for at, column in enumerate(map(table.schema.column, index.column_ids), 1):
        yield {
            "NON_UNIQUE": int(index.name != _PRIMARY),
            "INDEX_SCHEMA": split_table_name(table.name)[0],
            "INDEX_NAME": index.name,
            "SEQ_IN_INDEX": at,
            "COLUMN_NAME": column.name,
            "NULLABLE": "YES" if column.is_nullable else "",
            "INDEX_TYPE": index.kind,
            "COMMENT": index.comment,
            "INDEX_COMMENT": index.comment,
            "PROPERTIES": index_properties(index),
            "IS_VISIBLE": "YES",
        }


def index_columns(table: Table) -> Iterator[Row]:
    for index in table.schema.indexes:
        yield from _index(table, index)


def _primary_key(table: Table) -> tuple[int, ...]:
    """Tools take a UNIQUE table's key for what it is, if it has MySQL's name."""
    return table.schema.sort_by if table.schema.model == UNIQUE else ()


def key_columns(table: Table) -> Iterator[Row]:
    """The columns of its primary key, and then those of its indexes."""
    yield from _index(table, Index(_PRIMARY, "BTREE", _primary_key(table)))
    yield from index_columns(table)


def _constraints(user: User, snapshot: Snapshot, table: Table) -> Iterator[Row]:
    if _primary_key(table):
        place = {"CONSTRAINT_CATALOG": INTERNAL_CATALOG, "CONSTRAINT_SCHEMA": split_table_name(table.name)[0]}
        yield place | {"CONSTRAINT_NAME": _PRIMARY, "CONSTRAINT_TYPE": "PRIMARY KEY"}


def _constrained_columns(user: User, snapshot: Snapshot, table: Table) -> Iterator[Row]:
    for constraint in _constraints(user, snapshot, table):
        for at, column in enumerate(map(table.schema.column, _primary_key(table)), 1):
            yield constraint | {"COLUMN_NAME": column.name, "ORDINAL_POSITION": at}


def _may_read(user: User, table: Table) -> bool:
    return user.may(READ, *split_table_name(table.name))


def _partitions(user: User, snapshot: Snapshot, table: Table) -> Iterator[Row]:
    """Their names and bounds are values of the table, so they are for those who may read it."""
    schema = table.schema
    if schema.is_logical_view or not _may_read(user, table):
        return
    totals = partition_totals(snapshot, table, snapshot.partitions(table))
    columns = ", ".join(column.name for column in schema.partition_columns)
    for at, (name, partition, detail) in enumerate(ordered(snapshot, table), 1):
        row = {"PARTITION_NAME": name, "PARTITION_ORDINAL_POSITION": at, "PARTITION_METHOD": "UNPARTITIONED"}
        if columns:
            listed = bounds_of(partition, detail) if detail.values is None else detail.values
            description = ", ".join(f"({values_text(each, schema)})" for each in listed)
            row |= {
                "PARTITION_METHOD": "LIST" if schema.is_list else "RANGE",
                "PARTITION_EXPRESSION": columns,
                "PARTITION_DESCRIPTION": description if schema.is_list else f"[{description})",
            }
        yield row | _sizes(*totals.get(partition.id, (0, 0)))


def _views(user: User, snapshot: Snapshot, table: Table) -> Iterator[Row]:
    if table.schema.is_logical_view and (derivation := table.schema.derivation):
        yield {
            "VIEW_DEFINITION": derivation.text if _may_read(user, table) else "",
            "CHECK_OPTION": "NONE",
            "IS_UPDATABLE": "NO",
            "DEFINER": account(derivation.definer[0]).replace("'", ""),
            "SECURITY_TYPE": "DEFINER",
            "CHARACTER_SET_CLIENT": CHARACTER_SET,
            "COLLATION_CONNECTION": COLLATION,
        }


def _properties(user: User, snapshot: Snapshot, table: Table) -> Iterator[Row]:
    if _may_read(user, table):
        yield from ({"PROPERTY_NAME": name, "PROPERTY_VALUE": value} for name, value in table.schema.properties)


def _ids(user: User, snapshot: Snapshot, table: Table) -> Iterator[Row]:
    catalog = {"CATALOG_ID": 0, "CATALOG_NAME": INTERNAL_CATALOG}
    database = {"DATABASE_ID": table.database_id, "DATABASE_NAME": split_table_name(table.name)[0]}
    yield catalog | database | {"TABLE_ID": table.id}


ROWS: dict[str, Callable[[User, Snapshot, Table], Iterator[Row]]] = {
    "columns": _columns,
    "key_column_usage": _constrained_columns,
    "metadata_name_ids": _ids,
    "partitions": _partitions,
    "statistics": lambda user, snapshot, table: key_columns(table),
    "table_constraints": _constraints,
    "table_properties": _properties,
    "tables": lambda user, snapshot, table: iter([status(snapshot, table)]),
    "views": _views,
}
