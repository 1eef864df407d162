"""Stores a result in a table, in one commit that removes earlier rows of the same experiments, dates and metrics."""

from functools import reduce
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.draft import Draft
from shoal.catalog.rowsets import rowset_refs
from shoal.catalog.schema import DUPLICATE, Column
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.editlog.errors import InputError
from shoal.experiments.report.result import ROW_SCHEMA, ABResult
from shoal.ingest.file_load import commit_inputs
from shoal.ingest.options import LoadOptions
from shoal.ingest.sources.arrow import FrameInput
from shoal.ingest.sources.base import ReadOptions
from shoal.ingest.sources.open import InputSet
from shoal.lake.lakes import Lakes, split_name
from shoal.storage.scan.rowsets import empty_rows
from shoal.storage.scan.tablets import plan_chunks, read_rows
from shoal.storage.write.manager import TransactionManager
from shoal.storage.write.transaction import WriteTransaction
from shoal.types import arrow, dtypes

_FIRST_COLUMN_COUNT = 30  # in the first release. Later columns are added at the end.


def find_result_table(snapshot: Snapshot, name: str) -> Table | None:
    table = snapshot.find_table(name)
    if table is None:
        return None
    stored = list(empty_rows(table.schema.columns).schema)
    is_alike = len(stored) >= _FIRST_COLUMN_COUNT and stored == list(ROW_SCHEMA)[: len(stored)]
    if not is_alike or table.schema.model != DUPLICATE:
        raise InputError(f"Table {table.name} exists and does not hold A/B results. Give --into another name.")
    return table


def _with_newer_columns(draft: Draft, table: Table) -> Table:
    """Adds the newer columns to a table that an earlier release made. Its old rows read as NULL in them."""
    if missing := list(ROW_SCHEMA)[len(table.schema.columns) :]:
        schema = table.schema
        first_id = max(schema.last_column_id, *(column.id for column in schema.columns)) + 1
        added = [
            Column(at, each.name, arrow.column_type(each.type) or dtypes.STRING)
            for at, each in enumerate(missing, first_id)
        ]
        return draft.alter(table, schema._replace(columns=(*schema.columns, *added), last_column_id=added[-1].id))
    return table


def _superseded_values(result: ABResult) -> dict[str, list[Any]]:
    """An earlier row is replaced if each of these columns has one of these values."""
    names: dict[str, list[Any]] = {
        "experiment": [each["name"] for each in result.experiments],
        "metric": list(result.settings["metrics"]),
    }
    return {column: [day] for column, day in result.dates.items()} | names


def _is_superseded(rows: pa.Table, result: ABResult) -> pa.ChunkedArray:
    values = _superseded_values(result).items()
    return reduce(pc.and_, (pc.is_in(rows[column], pa.array(own, rows[column].type)) for column, own in values))


def _replace_rows(transaction: WriteTransaction, name: str, result: ABResult) -> None:
    snapshot = transaction.base
    kept, replaced = [], []
    if table := find_result_table(snapshot, name):
        transaction.will_rewrite(table)
        table = _with_newer_columns(transaction.draft, table)
        for rowset in snapshot.rowsets(table).reshape(-1, 1):
            chunks = chain.from_iterable(plan_chunks(transaction.home.paths, snapshot, table, rowset).values())
            rows = pa.concat_tables([empty_rows(table.schema.columns), *read_rows(chunks, table.schema.columns)])
            if pc.any(is_superseded := _is_superseded(rows, result)).as_py():
                kept.append(rows.filter(pc.invert(is_superseded)))
                replaced.append(rowset[0])
    source = FrameInput(pa.concat_tables([*kept, result.to_arrow()]), ReadOptions(), "the result")
    commit_inputs(
        transaction, name, InputSet(source, source.options), LoadOptions(again=True), replaces=rowset_refs(replaced)
    )


def write_into(transactions: TransactionManager, name: str, result: ABResult) -> None:
    transactions.run(lambda transaction: _replace_rows(transaction, name, result))


def write_into_lake(lakes: Lakes, name: str, result: ABResult | None) -> None:
    """Into an Iceberg table, which is created if it is new. Without a result, it only checks that it could."""
    catalog, database, table = split_name(name)
    with lakes.catalog(catalog, name) as own:
        from shoal.lake.writing import IcebergWriter

        writer = IcebergWriter(own, database, table, ROW_SCHEMA)
        if [each.name for each in writer.columns] != ROW_SCHEMA.names:
            raise InputError(f"Table {name} exists and does not hold A/B results. Give --into another name.")
        if result is not None:
            with writer.committing():
                writer.delete(_superseded_values(result))
                writer.append(result.to_arrow().to_batches())
