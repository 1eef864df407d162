"""Stores a result in a table, in one commit that also removes an earlier run's rows for the same question."""

from contextlib import suppress
from datetime import date
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from catalog.schema import split_table_name
from catalog.service import rowset_refs
from catalog.snapshot import Snapshot
from catalog.values import Table
from editlog.errors import ConflictError, InputError
from recovery.home import Home
from shoal.experiments.result import ROW_SCHEMA, ABResult
from shoal.storage.inputs.base import ReadOptions
from shoal.storage.inputs.typed import FrameInput
from shoal.storage.load_options import LoadOptions
from shoal.storage.loader import Loader
from shoal.storage.merging import DUPLICATE
from shoal.storage.scan import empty_rows, plan_scan, scan

_RETRY_COUNT = 20


def find_result_table(snapshot: Snapshot, name: str) -> Table | None:
    table = snapshot.find_table(name)
    if table is not None and (empty_rows(table.schema.columns).schema != ROW_SCHEMA or table.schema.model != DUPLICATE):
        raise InputError(f"Table {table.name} exists and does not hold A/B results. Give --into another name.")
    return table


def _is_superseded(rows: pa.Table, result: ABResult) -> pa.ChunkedArray:
    def among(column: str, values: list[str | None] | list[date | None]) -> pa.ChunkedArray:
        return pc.is_in(rows[column], value_set=pa.array(values, rows[column].type))

    same_dates = pc.and_(*(among(column, [day]) for column, day in result.dates.items()))
    return pc.and_(same_dates, among("experiment", [experiment["name"] for experiment in result.experiments]))


def _replace_rows(home: Home, loader: Loader, name: str, result: ABResult) -> None:
    snapshot = home.snapshot()
    kept, replaced = [], []
    if table := find_result_table(snapshot, name):
        for rowset in snapshot.rowsets(table).reshape(-1, 1):
            pieces = chain.from_iterable(plan_scan(home.paths, snapshot, rowset).values())
            rows = pa.concat_tables(scan(pieces, table.schema.columns))
            if pc.any(is_superseded := _is_superseded(rows, result)).as_py():
                kept.append(rows.filter(pc.invert(is_superseded)))
                replaced.append(rowset[0])
    source = FrameInput(pa.concat_tables([*kept, result.to_arrow()]), ReadOptions(), "the result")
    loader.load(name, [source], LoadOptions(again=True), replaces=rowset_refs(replaced))


def write_into(home: Home, loader: Loader, name: str, result: ABResult) -> None:
    with loader.locked("into", *split_table_name(name)):
        for _ in range(_RETRY_COUNT):
            with suppress(ConflictError):  # a compaction merged a rowset that was to be replaced
                return _replace_rows(home, loader, name, result)
        return _replace_rows(home, loader, name, result)
