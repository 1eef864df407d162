"""SHOW for databases, tables and columns, and DESC."""

from collections.abc import Iterator

import pyarrow as pa

from shoal.auth.grants import READ
from shoal.capacity.units import format_bytes
from shoal.catalog.schema import Column, split_table_name
from shoal.catalog.values import Table
from shoal.editlog.errors import InputError
from shoal.sql.async_views.state import derivation_of
from shoal.sql.listings import Row, result
from shoal.sql.parser.ast import INFORMATION_SCHEMA
from shoal.sql.parser.quoting import identifier
from shoal.sql.planner.information_schema import lookup, of_home, of_tables
from shoal.sql.planner.information_schema.of_home import CHARACTER_SET, COLLATION
from shoal.sql.planner.information_schema.of_tables import column_extras, type_text
from shoal.sql.show import lakes
from shoal.sql.show.create_table import create_lake_text, create_text, create_view_text
from shoal.sql.show.request import Request
from shoal.storage.views.definition import definition_of

# MySQL's columns, and those of information_schema.tables that have their values.
_STATUS = {
    "Name": "TABLE_NAME",
    "Engine": "ENGINE",
    "Version#": "VERSION",
    "Row_format": "ROW_FORMAT",
    "Rows#": "TABLE_ROWS",
    "Avg_row_length#": "AVG_ROW_LENGTH",
    "Data_length#": "DATA_LENGTH",
    "Max_data_length#": "MAX_DATA_LENGTH",
    "Index_length#": "INDEX_LENGTH",
    "Data_free#": "DATA_FREE",
    "Auto_increment#": "AUTO_INCREMENT",
    "Create_time@": "CREATE_TIME",
    "Update_time@": "UPDATE_TIME",
    "Check_time@": "CHECK_TIME",
    "Collation": "TABLE_COLLATION",
    "Checksum#": "CHECKSUM",
    "Create_options": "CREATE_OPTIONS",
    "Comment": "TABLE_COMMENT",
}
# And the same for information_schema.statistics.
_INDEX = {
    "Table": "TABLE_NAME",
    "Non_unique#": "NON_UNIQUE",
    "Key_name": "INDEX_NAME",
    "Seq_in_index#": "SEQ_IN_INDEX",
    "Column_name": "COLUMN_NAME",
    "Collation": "COLLATION",
    "Cardinality#": "CARDINALITY",
    "Sub_part#": "SUB_PART",
    "Packed": "PACKED",
    "Null": "NULLABLE",
    "Index_type": "INDEX_TYPE",
    "Comment": "COMMENT",
    "Properties": "PROPERTIES",
}
_DESCRIPTION = "Field Type Null Key Default Extra"
KEY_TYPES = {"DUPLICATE": "DUP_KEYS", "UNIQUE": "UNIQUE_KEYS", "AGGREGATE": "AGG_KEYS"}


def _own_name(table: Table) -> str:
    return split_table_name(table.name)[1]


def _retitled(titles: dict[str, str], rows: Iterator[Row]) -> pa.Table:
    return result(" ".join(titles), ({new.rstrip("#@"): row.get(old) for new, old in titles.items()} for row in rows))


def databases(request: Request) -> pa.Table:
    if request.is_of_lake:
        return lakes.databases(request)
    return pa.table({"Database": of_home.databases(request.context.user, request.snapshot)})


def create_database(request: Request) -> pa.Table:
    request.require_database()
    words = "CREATE DATABASE IF NOT EXISTS" if request.statement.subject else "CREATE DATABASE"
    return pa.table({"Database": [request.database], "Create Database": [f"{words} {identifier(request.database)}"]})


def table_names(request: Request) -> pa.Table:
    what, title = request.statement.what, f"Tables_in_{request.database.rpartition('.')[2]}"
    if request.is_of_lake:
        types = lakes.table_types(request)
    elif request.database == INFORMATION_SCHEMA:
        types = dict.fromkeys(lookup.TABLE_NAMES, "SYSTEM VIEW")
    else:
        types = {_own_name(table): of_tables.table_type(table) for table in request.tables(title)}
    if what == "VIEWS":
        types = {name: kind for name, kind in types.items() if kind == "VIEW"}
    names = pa.table({title: pa.array(types, pa.string())})
    return names.append_column("Table_type", pa.array(types.values(), pa.string())) if "FULL" in what else names


def _status(request: Request, table: Table) -> Row:
    return of_tables.status(request.snapshot, table) | {"TABLE_NAME": _own_name(table)}


def table_status(request: Request) -> pa.Table:
    return _retitled(_STATUS, (_status(request, table) for table in request.tables("Name")))


def _size(request: Request, table: Table, rows_of: Table) -> Row:
    partitions = request.snapshot.partitions(table)
    rowsets = request.snapshot.rowsets(rows_of, partitions)
    return {
        "TableName": _own_name(table),
        "Size": format_bytes(int(rowsets["file_bytes"].sum())),
        "ReplicaCount": int(partitions["buckets"].sum()),
        "RowCount": int(request.snapshot.row_counts(rowsets).sum()),
    }


def data(request: Request) -> pa.Table:
    """The sizes of a database's tables, or of one table and its materialized views."""
    if request.statement.table is None:
        stored = (table for table in request.tables("TableName") if not table.schema.is_logical_view)
        return result("TableName Size ReplicaCount# RowCount#", (_size(request, table, table) for table in stored))
    table = request.context.table(request.snapshot, request.statement.table)
    indexes = {_own_name(table): table} | {view.name: table._replace(id=view.id) for view in table.schema.views}
    rows = (_size(request, table, each) | {"IndexName": name} for name, each in indexes.items())
    return result("TableName IndexName Size ReplicaCount# RowCount#", rows)


def create_statement(request: Request) -> pa.Table:
    name, context = request.statement.table, request.context
    if name and request.statement.what == "CREATE TABLE" and (in_lake := name.in_lake(context.database)):
        return pa.table({"Table": [name.table], "Create Table": [create_lake_text(context.lakes.table(in_lake))]})
    table = request.table_or_view()
    if table.schema.is_logical_view:
        encoding = {"character_set_client": [CHARACTER_SET], "collation_connection": [COLLATION]}
        return pa.table({"View": [_own_name(table)], "Create View": [create_view_text(table)]} | encoding)
    if request.statement.what == "CREATE VIEW":
        raise InputError(f"{table.name} is not VIEW, but a table. Use SHOW CREATE TABLE.")
    return pa.table({"Table": [_own_name(table)], "Create Table": [create_text(request.snapshot, table)]})


def views_on(request: Request) -> pa.Table:
    """The logical views of a table's database that name the table, and that the user may read."""
    database, name = split_table_name(request.table_or_view().name)
    found = []
    for view in request.snapshot.tables_where(lambda schema: schema.is_logical_view):
        derivation, place = derivation_of(view), split_table_name(view.name)
        sources = {(own or derivation.database or place[0], table) for own, table, *_ in derivation.sources}
        if place[0] == database and (database, name) in sources and request.context.user.may(READ, *place):
            found.append(view)
    texts = {"View": map(_own_name, found), "Create View": map(create_view_text, found)}
    return pa.table({title: pa.array(each, pa.string()) for title, each in texts.items()}).sort_by("View")


def create_async_view(request: Request) -> pa.Table:
    view = request.table_or_view()
    if view.schema.derivation is None or view.schema.is_logical_view:
        raise InputError(f"{view.name} is not an asynchronous materialized view. Use SHOW CREATE TABLE.")
    text = create_text(request.snapshot, view)
    return pa.table({"Materialized View": [_own_name(view)], "Create Materialized View": [text]})


def _described_table(request: Request) -> Table:
    name = request.statement.table
    assert name is not None
    if (name.database or request.context.database).lower() == INFORMATION_SCHEMA:
        return lookup.as_table(name.table)
    return request.context.described(request.snapshot, name)


def _description(table: Table, column: Column) -> Row:
    is_key = column.id in table.schema.sort_by
    extras = column_extras(column)
    if not is_key and not table.schema.is_logical_view:
        extras.insert(0, column.aggregate or "NONE")
    return {
        "Field": column.name,
        "Type": type_text(column),
        "Collation": COLLATION if column.type.is_text else None,
        "Null": "Yes" if column.is_nullable else "No",
        "Key": "true" if is_key else "false",
        "Default": column.default,
        "Extra": ",".join(extras),
        "Privileges": "",
        "Comment": column.comment,
    }


def _descriptions(request: Request, table: Table) -> Iterator[Row]:
    shows_hidden = request.context.variables.is_on("show_hidden_columns")
    return (_description(table, column) for column in table.schema.columns if shows_hidden or not column.is_hidden)


def describe(request: Request) -> pa.Table:
    has_comments = request.context.variables.is_on("show_column_comment_in_describe")
    heading = f"{_DESCRIPTION} Comment" if has_comments else _DESCRIPTION
    return result(heading, _descriptions(request, _described_table(request)))


def describe_all(request: Request) -> pa.Table:
    """Has the columns of the table and then those of each of its materialized views."""
    table = _described_table(request)
    own = {"IndexName": _own_name(table), "IndexKeysType": KEY_TYPES[table.schema.model]}
    rows = [row | own for row in _descriptions(request, table)]
    for view in table.schema.views:
        definition = definition_of(view)
        shared = {
            "IndexName": view.name,
            "IndexKeysType": "AGG_KEYS" if definition.is_grouped else own["IndexKeysType"],
            "WhereClause": " AND ".join(definition.conditions),
        }
        texts = [key.sql for key in definition.keys]
        texts += [f"{measure.function}({measure.sql or '*'})" for measure in definition.measures]
        for text, column in zip(texts, [*definition.key_columns, *definition.measure_columns], strict=True):
            row = {"Field": text, "Type": type_text(column), "Null": "Yes", "Extra": column.aggregate or ""}
            rows.append(row | shared | {"Key": "false" if column.aggregate else "true", "DefineExpr": text})
    heading = "IndexName IndexKeysType Field Type InternalType Null Key Default Extra Visible DefineExpr WhereClause"
    return result(heading, (row | {"InternalType": row["Type"], "Visible": "true"} for row in rows))


def columns(request: Request) -> pa.Table:
    """Unlike DESC it says YES and NO, as Doris does. Drivers go by those words."""
    is_full = "FULL" in request.statement.what
    heading = "Field Type Collation Null Key Default Extra Privileges Comment" if is_full else _DESCRIPTION
    rows = _descriptions(request, _described_table(request))
    return result(
        heading, (row | {"Null": row["Null"].upper(), "Key": "YES" if row["Key"] == "true" else "NO"} for row in rows)
    )


def indexes(request: Request) -> pa.Table:
    """SHOW INDEX has only those that CREATE INDEX makes, as in Doris. Drivers ask SHOW KEYS for the primary key."""
    table = _described_table(request)
    rows = of_tables.key_columns(table) if request.statement.what == "KEYS" else of_tables.index_columns(table)
    return _retitled(_INDEX, (row | {"TABLE_NAME": _own_name(table)} for row in rows))
