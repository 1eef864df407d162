"""The pages of tables, down to their tablets."""

from functools import cache, partial
from typing import Any

import numpy as np

from shoal.auth import users
from shoal.capacity.units import format_bytes
from shoal.catalog.schema import DUPLICATE, split_table_name
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import MAX_BOUND, Partition, Rows, Table
from shoal.pages.render import Link
from shoal.server.console.parts import Bar, Column, Facts, Figure, Note, Page, Part, Visit, link, long_list, short_list
from shoal.sql.planner.access import find_visible
from shoal.sql.planner.information_schema.partition_text import ordered
from shoal.sql.show import alterations, partitions_tablets
from shoal.sql.show.create_table import create_view_text
from shoal.storage.partitions.details import NULL_RANGE, Detail, Values, bounds_of, find_partitions, value_text
from shoal.storage.scan.tablets import scan_table

_MOST_COUNTED_ROWS = 1_000_000  # Past this, the rows of a table with a key are not merged just to be counted.


def _row_count(table: Table, stored_count: int) -> Figure:
    """In a table with a key, stored rows include those that later ones have replaced."""
    return Figure(
        f"{stored_count:,}" if table.schema.model == DUPLICATE or not stored_count else f"up to {stored_count:,}"
    )


def _size_column(size_of: Any) -> Column:
    return Column("size", size_of, lambda item: Figure(format_bytes(size_of(item))), is_number=True)


def _model(table: Table) -> str:
    return "VIEW" if table.schema.is_logical_view else table.schema.model


def all_tables(visit: Visit) -> Page:
    snapshot, user = visit.engine.home.snapshot(), visit.user
    names = [name for name in snapshot.tables() if user.sees(*split_table_name(name))]
    table = cache(snapshot.table_or_view)

    def total(field: str, name: str) -> int:
        rowsets = snapshot.rowsets(table(name))
        return int((snapshot.row_counts(rowsets) if field == "rows" else rowsets[field]).sum())

    columns = [
        Column("table", str, lambda name: link(name, "/table", name=name), is_searched=True, is_long=True),
        Column("model", lambda name: _model(table(name)), lambda name: Figure(_model(table(name)))),
        Column("partitions", lambda name: len(snapshot.partitions(table(name))), is_number=True),
        Column("tablets", lambda name: int(snapshot.partitions(table(name))["buckets"].sum()), is_number=True),
        Column(
            "rows", partial(total, "rows"), lambda name: _row_count(table(name), total("rows", name)), is_number=True
        ),
        _size_column(partial(total, "file_bytes")),
    ]
    if_empty = "There are no tables yet. Add one with `shoal load TABLE FILE --server URL`, or with CREATE TABLE."
    if not user.all_grants:
        if_empty = f"You have no grants yet. Ask an administrator for GRANT READ ON DATABASE.* TO {user.name}."
    parts: list[Part] = [long_list(visit, "", columns, names, if_empty)]
    if user.may(users.ADMIN) and visit.engine.home.recovered.damaged_images:
        parts.insert(0, Note("This frontend started past a damaged image.", True, Link("See why.", "/checkpoints")))
    return Page("Tables", parts)


def _range_words(table: Table, partition: Partition, detail: Detail) -> str:
    columns = table.schema.partition_columns

    def words(values: Values) -> str:
        texts = list(map(value_text, values, columns))
        return texts[0] if len(texts) == 1 else f"({', '.join(texts)})"

    if not columns:
        return "all rows"
    if detail.values is not None:
        return ", ".join(map(words, detail.values)) or "all other values"
    lower, upper = bounds_of(partition, detail)
    if upper[0] in NULL_RANGE:
        return "NULL"
    # The later columns of a bound may be left open.
    lower, upper = (tuple(value for value in each if value not in (*NULL_RANGE, MAX_BOUND)) for each in (lower, upper))
    ends = [f"from {words(lower)}" if lower else "", f"before {words(upper)}" if upper else ""]
    return ", ".join(filter(None, ends)) or "all rows"


def _by_partition(rows: Rows, field: str, reduce: np.ufunc) -> dict[int, int]:
    ids, places = np.unique(rows["partition_id"], return_inverse=True)
    totals = np.zeros(len(ids), np.int64)
    reduce.at(totals, places, rows[field].astype(np.int64))
    return dict(zip(ids.tolist(), totals.tolist(), strict=True))


def _partitions(visit: Visit, snapshot: Snapshot, table: Table) -> Part:
    tablets, found = snapshot.tablets(table), ordered(snapshot, table)[::-1]
    rows, largest = (_by_partition(tablets, "rows", each) for each in (np.add, np.maximum))
    sizes = _by_partition(snapshot.rowsets(table), "file_bytes", np.add)

    def skew(partition: Partition) -> float | None:
        return round(largest[partition.id] * partition.buckets / rows[partition.id], 2) if rows[partition.id] else None

    columns = [
        Column(
            "partition",
            lambda p: p[0],
            lambda p: link(p[0], "/table", name=table.name, partition=p[0]),
            True,
            is_long=True,
        ),
        Column("range", lambda p: _range_words(table, *p[1:]), is_searched=True, is_long=True),
        Column("buckets", lambda p: p[1].buckets, is_number=True),
        Column("version", lambda p: p[1].version, lambda p: str(p[1].version), is_number=True),
        Column("rows", lambda p: rows[p[1].id], lambda p: _row_count(table, rows[p[1].id]), is_number=True),
        _size_column(lambda p: sizes.get(p[1].id, 0)),
        Column("largest tablet over mean", lambda p: skew(p[1]), is_number=True),
    ]
    return long_list(visit, "Partitions", columns, found, "It has no partitions yet.")


def _tablets(visit: Visit, snapshot: Snapshot, table: Table, partition: str) -> Part:
    chosen = find_partitions(snapshot, table, [partition])
    listed = partitions_tablets.tablets(visit.engine.home.paths, snapshot, table, chosen).to_pylist()
    tablets = [each | {"DataSize": each["LocalDataSize"] + each["RemoteDataSize"]} for each in listed]
    most_bytes = max(each["DataSize"] for each in tablets) or 1
    columns = [
        # An id is shown as text, so that it gets no thousands marks.
        Column("tablet", lambda t: t[1]["TabletId"], lambda t: Figure(str(t[1]["TabletId"])), is_searched=True),
        Column("bucket", lambda t: t[0], lambda t: str(t[0]), is_number=True),
        Column("backend", lambda t: t[1]["BackendId"], lambda t: str(t[1]["BackendId"]), is_number=True),
        Column("rows", lambda t: t[1]["RowCount"], lambda t: _row_count(table, t[1]["RowCount"]), is_number=True),
        _size_column(lambda t: t[1]["DataSize"]),
        Column("skew", lambda t: t[1]["DataSize"], lambda t: Bar(t[1]["DataSize"] / most_bytes), is_long=True),
    ]
    return long_list(visit, "Tablets", columns, list(enumerate(tablets)), "")


def _facts(visit: Visit, snapshot: Snapshot, table: Table) -> Facts:
    schema, stored_count = table.schema, int(snapshot.row_counts(snapshot.rowsets(table)).sum())
    rows = _row_count(table, stored_count).text
    if schema.model != DUPLICATE and stored_count <= _MOST_COUNTED_ROWS:
        rows = f"{sum(map(len, scan_table(visit.engine.home.paths, snapshot, table, schema.visible_columns[:1]))):,}"
    older = f"{stored_count:,}, with the older rows of a key until compaction merges them"
    facts = {
        "model": schema.model,
        "rows": rows,
        "stored rows": None if schema.model == DUPLICATE else older,
        "columns": ", ".join(f"{column.name} {column.type}" for column in schema.visible_columns),
        "bucketed by": ", ".join(column.name for column in schema.key_columns) or None,
    }
    return Facts("", facts)


def one_table(visit: Visit) -> Page:
    name, snapshot = visit.query.get("name", ""), visit.engine.home.snapshot()
    visit.user.require(users.READ, *split_table_name(name))
    table = find_visible(snapshot, visit.user, name)
    if table.schema.is_logical_view:
        return Page(table.name, [short_list("View", [Column("definition", create_view_text, is_long=True)], [table])])
    if partition := visit.query.get("partition"):
        return Page(f"{table.name}, partition {partition}", [_tablets(visit, snapshot, table, partition)])
    parts = [_facts(visit, snapshot, table), _partitions(visit, snapshot, table)]
    if views := alterations.views(snapshot, [table]).to_pylist():
        columns = [
            Column("view", lambda view: view["ViewName"]),
            Column("state", lambda view: Figure(view["State"])),
            Column("stored rows", lambda view: view["RowCount"], is_number=True),
            Column("definition", lambda view: view["CreateStmt"], is_long=True),
        ]
        parts.append(short_list("Materialized views", columns, views))
    return Page(table.name, parts)
