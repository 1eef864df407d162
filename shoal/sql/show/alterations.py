"""SHOW for changes to tables. In Doris they are jobs, whose state a script polls until it is FINISHED."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from shoal.auth.grants import READ
from shoal.catalog.schema import split_table_name
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.catalog.view_coverage import uncovered
from shoal.search.indexes.definitions import declared_indexes
from shoal.sql.listings import Row, result
from shoal.sql.show.request import Request
from shoal.storage.format.layout import stored_indexes
from shoal.storage.scan.searched_files import lacking

_COLUMN_JOBS = """
    JobId# TableName CreateTime FinishTime IndexName IndexId# OriginIndexId# SchemaVersion TransactionId# State Msg
    Progress Timeout#
"""
_VIEW_JOBS = """
    JobId# TableName CreateTime FinishTime BaseIndexName RollupIndexName RollupId# TransactionId# State Msg Progress
    Timeout# ViewName CreateStmt RowCount# DataSize#
"""
_INDEX_JOBS = """
    JobId# TableName PartitionName AlterInvertedIndexes CreateTime FinishTime TransactionId# State Msg Progress
"""
_VIEWS = "TableName ViewName CreateStmt State RowCount# DataSize# Msg"
_FINISHED = {"State": "FINISHED", "Msg": ""}


def _job_on(table: Table) -> Row:
    return _FINISHED | {"JobId": table.id, "TableName": split_table_name(table.name)[1]}


def column_jobs(request: Request) -> pa.Table:
    """An ALTER TABLE is done when it returns, and leaves no record. So each table has one row, which says so."""
    jobs = (
        _job_on(table) | {"IndexId": table.id, "OriginIndexId": table.id, "SchemaVersion": str(table.schema_version)}
        for table in request.tables("TableName")
        if not table.schema.is_logical_view
    )
    return result(_COLUMN_JOBS, (job | {"IndexName": job["TableName"]} for job in jobs))


def _index_rows(request: Request, table: Table) -> Iterator[Row]:
    """BUILD INDEX leaves no record. So each index has one row, which says how many of the stored rows have it."""
    engine, snapshot = request.context.engine, request.snapshot
    rowsets, keys = snapshot.rowsets(table), {each.key for each in stored_indexes(table.schema)}
    stored = {each.name: each for each in declared_indexes(table.schema) if each.key in keys}
    row_count = int(rowsets["rows"].sum())
    for index in table.schema.indexes:
        row = _job_on(table) | {"AlterInvertedIndexes": index.name}
        if index.name in stored:
            missing_count = int(lacking(engine.home.paths, snapshot, rowsets, [stored[index.name]])["rows"].sum())
            row["Progress"] = f"{row_count - missing_count}/{row_count}"
            if missing_count and table.id in engine.compactor.indexed_table_ids:
                row["State"] = "RUNNING"
            elif missing_count:
                row["Msg"] = f"{missing_count:,} rows lack it, and are scanned. BUILD INDEX adds it to them."
        yield row


def index_jobs(request: Request) -> pa.Table:
    tables = (each for each in request.tables("TableName") if each.schema.indexes)
    return result(_INDEX_JOBS, (row for table in tables for row in _index_rows(request, table)))


def _view_rows(snapshot: Snapshot, tables: Iterable[Table]) -> Iterator[Row]:
    """A view is finished once it has every load, and no load that was prepared without it is still to come."""
    for table in tables:
        loads = [snapshot.prepared_load(each.id) for each in snapshot.prepared() if each.table_id == table.id]
        for view in table.schema.views:
            is_waiting = any(load.rowsets and view.id not in dict(load.view_rowsets) for load in loads)
            is_behind = is_waiting or len(uncovered(snapshot, table, view.id, snapshot.partitions(table))) > 0
            rowsets = snapshot.rowsets(table._replace(id=view.id), snapshot.partitions(table))
            row = _job_on(table) | {"JobId": view.id, "RollupId": view.id, "CreateStmt": view.text}
            row |= {"BaseIndexName": row["TableName"], "RollupIndexName": view.name, "ViewName": view.name}
            row |= {"RowCount": int(rowsets["rows"].sum()), "DataSize": int(rowsets["file_bytes"].sum())}
            if view.failure:
                remedy = "Drop the view, mend the cause, and create it again."
                row |= {"State": "CANCELLED", "Msg": f"{view.failure} {remedy}"}
            elif is_behind:
                row["State"] = "RUNNING"
            yield row


def views(snapshot: Snapshot, tables: Iterable[Table]) -> pa.Table:
    return result(_VIEWS, _view_rows(snapshot, tables))


def _tables_with_views(request: Request) -> list[Table]:
    if request.statement.table:
        return [request.context.table(request.snapshot, request.statement.table)]
    with_views = request.snapshot.tables_where(lambda schema: schema.views)
    return [each for each in with_views if split_table_name(each.name)[0] == request.database]


def _shown_views(request: Request) -> Iterator[Row]:
    """A view's conditions and its failure may quote values of its table, so they are for those who may read that."""
    for table in _tables_with_views(request):
        is_readable = request.context.user.may(READ, *split_table_name(table.name))
        for row in _view_rows(request.snapshot, [table]):
            yield row if is_readable else row | {"CreateStmt": "", "Msg": ""}


def materialized_views(request: Request) -> pa.Table:
    rows, name = result(_VIEWS, _shown_views(request)), request.statement.subject
    return rows.filter(pc.field("ViewName") == name) if name else rows


def view_jobs(request: Request) -> pa.Table:
    return result(_VIEW_JOBS, _shown_views(request))
