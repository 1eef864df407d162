"""A table as the CREATE TABLE that would make it again."""

from collections.abc import Iterable, Iterator

from shoal.catalog.schema import Column, Index, Schema
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.ingest.constraints import NOW, TODAY
from shoal.lake.table import LakeTable
from shoal.scheduling.timetable import find_job, name_of_refresh
from shoal.sql.async_views.state import derivation_of, state_of
from shoal.sql.ddl.properties import WIDTH_PROPERTY
from shoal.sql.job_listings import refresh_text
from shoal.sql.parser.quoting import identifier, literal
from shoal.sql.planner.information_schema.of_tables import index_properties, type_text
from shoal.sql.planner.information_schema.partition_text import ordered, values_text
from shoal.storage.partitions.details import bounds_of
from shoal.types import dtypes

SINGLE = "'"  # A column's line uses this quote, for clients that read it as MySQL's.


def _names(columns: Iterable[Column]) -> str:
    return ", ".join(identifier(column.name) for column in columns)


def _default_text(column: Column, default: str) -> str:
    if column.type.is_time and default in (NOW, TODAY):
        return default
    return "BITMAP_EMPTY" if column.type == dtypes.BITMAP else literal(default, SINGLE)


def _column_text(column: Column, counter: int | None) -> str:
    parts = [identifier(column.name), type_text(column)]
    if column.aggregate:
        parts.append(column.aggregate)
    if column.generated:
        parts.append(f"AS ({column.generated})")
    parts.append("NULL" if column.is_nullable else "NOT NULL")
    if column.counts_from is not None:
        # A table that is restored from a dump must not hand out the same values again.
        parts.append(f"AUTO_INCREMENT({counter or column.counts_from})")
    if column.default is not None:
        parts.append(f"DEFAULT {_default_text(column, column.default)}")
    if column.on_update is not None:
        parts.append(f"ON UPDATE {_default_text(column, column.on_update)}")
    if column.comment:
        parts.append(f"COMMENT {literal(column.comment, SINGLE)}")
    return " ".join(parts)


def _index_text(index: Index, schema: Schema) -> str:
    text = f"INDEX {identifier(index.name)} ({_names(map(schema.column, index.column_ids))}) USING {index.kind}"
    if index.properties:
        text += f" PROPERTIES{index_properties(index)}"
    return f"{text} COMMENT {literal(index.comment)}" if index.comment else text


def _partition_lines(snapshot: Snapshot, table: Table) -> Iterator[str]:
    schema = table.schema
    for name, partition, detail in ordered(snapshot, table):
        if detail.values is None:
            lower, upper = (values_text(each, schema) for each in bounds_of(partition, detail))
            values = f" VALUES [({lower}), ({upper}))"
        else:
            form = "{}" if len(schema.listed_by) == 1 else "({})"
            listed = ", ".join(form.format(values_text(each, schema)) for each in detail.values)
            values = f" VALUES IN ({listed})" if listed else ""
        yield f"PARTITION {identifier(name)}{values}"


def create_text(snapshot: Snapshot, table: Table) -> str:
    if table.schema.derivation is not None:
        return create_async_view_text(snapshot, table)
    schema = table.schema
    properties = dict(table.schema.properties)
    members = [_column_text(column, snapshot.counter(table)) for column in schema.visible_columns]
    members += [_index_text(index, schema) for index in schema.indexes]
    lines = [
        f"CREATE TABLE {identifier(table.name.partition('.')[2])} (",
        ",\n".join(f"  {each}" for each in members),
        ") ENGINE=OLAP",
    ]
    if schema.sort_by:
        lines.append(f"{schema.model} KEY({_names(map(schema.column, schema.sort_by))})")
    if schema.comment:
        lines.append(f"COMMENT {literal(schema.comment)}")
    if columns := _names(schema.partition_columns):
        unit = schema.partition_unit
        if unit and unit.isdecimal():
            properties[WIDTH_PROPERTY], unit = unit, None
        columns = f"date_trunc({columns}, '{unit}')" if unit and not schema.is_list else columns
        lines.append(f"{'AUTO ' if unit else ''}PARTITION BY {'LIST' if schema.is_list else 'RANGE'} ({columns})")
        lines.append("(" + ",\n".join(_partition_lines(snapshot, table)) + ")")
    return "\n".join([*lines, *_layout_lines(snapshot, table, properties)]) + ";"


def create_lake_text(table: LakeTable) -> str:
    """It describes the table, as Doris's does, and cannot be run."""
    members = ",\n".join(f"  {_column_text(each.column, None)}" for each in table.columns)
    name, location = identifier(table.name.rpartition(".")[2]), literal(table.location, SINGLE)
    return f"CREATE TABLE {name} (\n{members}\n) ENGINE={table.kind.upper()}_EXTERNAL_TABLE\nLOCATION {location};"


def _layout_lines(snapshot: Snapshot, table: Table, properties: dict[str, str]) -> list[str]:
    schema = table.schema
    how = f"HASH({_names(schema.key_columns)})" if schema.bucket_by else "RANDOM"
    lines = [f"DISTRIBUTED BY {how} BUCKETS {table.buckets}"]
    if table.group_id:
        properties["colocate_with"] = snapshot.group_by_id(table.group_id).name
    if properties:
        lines += [
            "PROPERTIES (",
            ",\n".join(f"{literal(key)} = {literal(value)}" for key, value in properties.items()),
            ")",
        ]
    return lines


def create_async_view_text(snapshot: Snapshot, view: Table) -> str:
    schema, job = view.schema, find_job(snapshot, name_of_refresh(view.id))
    assert job is not None
    lines = [f"CREATE MATERIALIZED VIEW {identifier(view.name.partition('.')[2])} ({_commented(schema)})"]
    lines.append(refresh_text(job, view))
    if schema.sort_by:
        lines.append(f"DUPLICATE KEY({_names(map(schema.column, schema.sort_by))})")
    if schema.comment:
        lines.append(f"COMMENT {literal(schema.comment)}")
    if column := _names(schema.partition_columns):
        unit = state_of(view).unit
        lines.append(f"PARTITION BY (date_trunc({column}, '{unit}'))" if unit else f"PARTITION BY ({column})")
    lines += _layout_lines(snapshot, view, dict(schema.properties))
    return "\n".join([*lines, f"AS {derivation_of(view).text}"])


def _commented(schema: Schema) -> str:
    return ", ".join(
        identifier(each.name) + (f" COMMENT {literal(each.comment, SINGLE)}" if each.comment else "")
        for each in schema.columns
    )


def create_view_text(view: Table) -> str:
    schema = view.schema
    columns = _commented(schema)
    comment = f" COMMENT {literal(schema.comment, SINGLE)}" if schema.comment else ""
    return f"CREATE VIEW {identifier(view.name.partition('.')[2])} ({columns}){comment} AS {derivation_of(view).text}"
