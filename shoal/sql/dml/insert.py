"""INSERT and INSERT OVERWRITE."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from sqlglot import exp

from shoal.auth.grants import READ
from shoal.catalog import edits
from shoal.catalog.checks import check_label
from shoal.catalog.schema import UNIQUE, Column, split_table_name
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.sources import Fate
from shoal.catalog.values import Receipt, Rows, Table
from shoal.editlog.errors import InputError
from shoal.expressions import duckdb_pool
from shoal.ingest.constraints import default_text
from shoal.ingest.partial.load import could_show_values
from shoal.sql.context import Context
from shoal.sql.parser.ast import Default, Insert, InsertValue, Query
from shoal.sql.query_rows import table_rows, take_partial_rows, take_rows
from shoal.storage.key_models import SEQUENCE, hidden_column
from shoal.storage.partitions.details import Range, find_partitions
from shoal.storage.partitions.router import NoPartitionError, Router
from shoal.storage.write.explicit import ExplicitTransaction
from shoal.storage.write.transaction import WriteTransaction, unnamed_label
from shoal.types import dtypes
from shoal.types.arrow import one_array
from shoal.types.arrow_as_text import as_json
from shoal.types.identifiers import require_column
from shoal.types.mysql_text import mysql_text

_CELLS_PER_QUERY = 500


def _is_partial(context: Context, table: Table, statement: Insert) -> bool:
    """As in Doris, the variable bears only on an INSERT INTO a UNIQUE table that lists its columns."""
    is_asked = context.variables.is_on("enable_unique_key_partial_update")
    return is_asked and table.schema.model == UNIQUE and bool(statement.columns) and not statement.is_overwrite


def _targets(context: Context, table: Table, statement: Insert, width: int) -> list[Column]:
    schema = table.schema
    if statement.columns is None:
        if not width:
            targets = []
        elif width == len(schema.visible_columns):
            targets = list(schema.visible_columns)
        else:
            targets = [each for each in schema.visible_columns if not each.generated]
    else:
        by_name = {column.name: column for column in schema.columns}
        targets = [by_name[require_column(name, list(by_name), table.name)] for name in statement.columns]
    if len(set(targets)) != width:
        names = ", ".join(column.name for column in targets[:40])
        raise InputError(f"A row has {width} values, for the {len(set(targets))} columns {names}. Give one for each.")
    sequence = hidden_column(schema, SEQUENCE)
    if sequence and not sequence.generated and sequence not in targets and not _is_partial(context, table, statement):
        raise InputError(
            f"Table {table.name} has a sequence type, so an INSERT must list {SEQUENCE} among its columns."
        )
    return targets


def _simple_text(node: exp.Expr) -> str | None:
    if isinstance(node, exp.Neg) and isinstance(node.this, exp.Literal) and node.this.is_number:
        return f"-{node.this.name}"
    return str(int(node.this)) if isinstance(node, exp.Boolean) else None


def _nested_text(node: exp.Expr) -> str | None:
    """The text of an array, a map or a struct of constants. Planning a query for each would take far longer."""
    if isinstance(node, exp.Literal):
        return json.dumps(node.name, ensure_ascii=False) if node.is_string else node.name
    if not isinstance(node, exp.Anonymous) or node.name not in ("array", "map", "struct"):
        return _simple_text(node)
    items = ["null" if isinstance(each, exp.Null) else _nested_text(each) or "" for each in node.expressions]
    if "" in items or (node.name == "map" and len(items) % 2):
        return None
    if node.name == "map":
        items = [f"{key}:{value}" for key, value in zip(items[::2], items[1::2], strict=True)]
    return f"[{','.join(items)}]" if node.name == "array" else f"{{{','.join(items)}}}"


def _as_array(cells: list[Any], column: Column) -> pa.Array:
    if column.type.is_sketch and not all(isinstance(each, bytes) or each in (None, "") for each in cells):
        if column.type == dtypes.HLL:
            raise InputError(f"Column {column.name} takes HLL values. Make them with hll_hash() or hll_empty().")
        raise InputError(f"Column {column.name} takes bitmaps. Make them with to_bitmap() or bitmap_from_string().")
    return pa.array(cells, pa.binary() if column.type.is_sketch else pa.string())


def _to_compute(cell: exp.Expr, column: Column) -> exp.Expr:
    if not column.type.has_order or column.type.is_json:
        return cell.copy()
    return exp.Cast(this=cell.copy(), to=exp.DataType.build("TEXT"))


def _cell(computed: pa.Array, column: Column) -> Any:
    """A struct is written without its names, since its fields go by their places."""
    if column.type.is_json and not pa.types.is_string(computed.type):
        computed = as_json(computed)
    elif column.type.is_nested:
        computed = mysql_text(computed, has_names=False)
    return computed[0].as_py()


def _values(
    context: Context, snapshot: Snapshot, rows: list[list[InsertValue]], columns: Sequence[Column]
) -> pa.RecordBatch:
    """Returns the rows of VALUES as text, which every type can be read from."""
    if odd := [at for at, row in enumerate(rows, 1) if len(row) != len(columns)]:
        raise InputError(f"Row {odd[0]:,} of VALUES does not have {len(columns)} values, as the first has.")
    texts: list[list[InsertValue]] = [list(cells) for cells in zip(*rows, strict=True)]
    pending: list[tuple[list[InsertValue], int, Column, exp.Expr]] = []
    for column, cells in zip(columns, texts, strict=True):
        for at, cell in enumerate(cells):
            if isinstance(cell, Default):
                cells[at] = default_text(column, context.engine.home.now_ms(), context.variables.zone)
            elif column.generated and context.variables.is_restoring:
                cells[at] = None  # A dump has its values, and they are computed again.
            elif column.generated:
                raise InputError(
                    f"Column {column.name} is generated, so it takes no value. Leave it out, or say DEFAULT."
                )
            elif isinstance(cell, exp.Expr):
                cells[at] = _nested_text(cell) if column.type.is_nested else _simple_text(cell)
                if cells[at] is None:
                    pending.append((cells, at, column, _to_compute(cell, column)))
    for start in range(0, len(pending), _CELLS_PER_QUERY):
        own = pending[start : start + _CELLS_PER_QUERY]
        with context.rows(Query(exp.Select(expressions=[cell for *_, cell in own]), ""), snapshot) as reader:
            for (cells, at, column, _), computed in zip(own, reader.read_all().columns, strict=True):
                cells[at] = _cell(one_array(computed), column)
    arrays = [_as_array(cells, column) for cells, column in zip(texts, columns, strict=True)] or [pa.nulls(len(rows))]
    return pa.record_batch(arrays, list(map(str, range(len(arrays)))))


@contextmanager
def source_rows(
    context: Context, snapshot: Snapshot, table: Table, statement: Insert
) -> Iterator[tuple[list[Column], Iterator[pa.RecordBatch]]]:
    if isinstance(statement.source, Query):
        with context.rows(statement.source, snapshot) as reader:
            yield _targets(context, table, statement, len(reader.schema)), iter(reader)
    else:
        columns = _targets(context, table, statement, len(statement.source[0]))
        yield columns, iter([_values(context, snapshot, statement.source, columns)])


def _allowed_partitions(context: Context, snapshot: Snapshot, table: Table, statement: Insert) -> Rows | None:
    named = statement.partitions
    if named and named.are_temporary and statement.is_overwrite:
        raise InputError("A temporary partition cannot be overwritten. Drop it, and add it again.")
    if named and named.names:
        return find_partitions(snapshot, table, named.names, are_temporary=named.are_temporary)
    may_create = not statement.is_overwrite or context.variables.is_on("enable_auto_create_when_overwrite")
    return None if may_create else snapshot.partitions(table)


class _Content:
    """A digest of a statement and of its query's rows, in any order. Under one label, a retry has the same."""

    def __init__(self, statement: Insert) -> None:
        self.digest = int.from_bytes(statement.digest[:8])

    def watching(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in filter(len, batches):
            names = [f"c{at}" for at in range(batch.num_columns)]
            sql = f"SELECT sum(hash(hash({', '.join(names)}))) FROM input"
            total = duckdb_pool.query(sql, pa.table(batch.columns, names), "the rows' digest")[0][0].as_py()
            self.digest = (self.digest + int(total)) % 2**64
            yield batch


def _overwrite(
    context: Context, transaction: WriteTransaction, statement: Insert, only: Rows | None, written: Sequence[Range]
) -> None:
    table = context.table(transaction.base, statement.table)
    emptied = transaction.base.partitions(table) if only is None else only
    # Rows that are made from the table's own still stand for the files that they came from.
    read = ((scan.base or scan).table for run in context.runs for scan in run.plan.scans.values() if not scan.is_past)
    is_update = any(table.id in (each.id, *each.schema.source_ids) for each in read)
    if statement.partitions is None and not is_update:
        transaction.start_epoch(table)
    if statement.partitions and not statement.partitions.names:  # PARTITION(*) stands for those that get rows
        emptied = emptied[np.isin(emptied["upper"], [upper for _, upper in written])]
    transaction.empty(table, emptied, None if is_update else Fate.KEPT_OUT, is_recoverable=True)


def _is_plain(statement: Insert) -> bool:
    """Whether it only adds constant rows, and so depends on nothing that came before it."""
    if isinstance(statement.source, Query) or statement.is_overwrite or statement.label or statement.partitions:
        return False
    return not any(isinstance(cell, exp.Expr) and cell.find(exp.Table) for row in statement.source for cell in row)


def _insert(context: Context, statement: Insert, transaction: WriteTransaction) -> Receipt:
    table = context.writable_table(transaction.base, statement.table)
    if isinstance(transaction, ExplicitTransaction):
        if _is_plain(statement) and not _is_partial(context, table, statement):
            with source_rows(context, transaction.base, table, statement) as (columns, batches):
                router = Router(table, transaction.base)
                return transaction.gather(
                    table, table_rows(transaction, router, columns, batches, context.variables.insert_policy)
                )
        if statement.is_overwrite and transaction.has_written(table):
            raise InputError("In a transaction, INSERT OVERWRITE must be the first write to its table. Move it up.")
    snapshot = transaction.visible
    label = statement.label
    content = _Content(statement)
    is_query = isinstance(statement.source, Query)
    if label is not None and not is_query and (receipt := snapshot.receipt(table, label, content.digest)):
        return receipt
    if statement.is_overwrite:
        transaction.will_rewrite(table)
    only = _allowed_partitions(context, transaction.base, table, statement)
    with source_rows(context, snapshot, table, statement) as (columns, batches):
        if label is not None and is_query:
            batches = content.watching(batches)
        router, policy = Router(table, transaction.base, only), context.variables.insert_policy
        try:
            if _is_partial(context, table, statement):
                if could_show_values(table):
                    context.user.require(READ, *split_table_name(table.name))
                may_add_keys = context.variables.get("partial_update_new_key_behavior") == "APPEND"
                update = take_partial_rows(transaction, router, columns, batches, policy, may_add_keys=may_add_keys)
                rows = update.given
            else:
                update, rows = None, take_rows(transaction, router, columns, batches, policy)
        except NoPartitionError as error:
            is_named = statement.partitions is not None and bool(statement.partitions.names)
            if not statement.is_overwrite or is_named or not table.schema.partition_unit:
                raise
            raise InputError(
                f"A row has no partition in {table.name} yet, and as in Doris an overwrite creates none. "
                "To let it, SET enable_auto_create_when_overwrite = true."
            ) from error
    if label is not None and (receipt := snapshot.receipt(table, label, content.digest)):
        return receipt
    if statement.is_overwrite:
        _overwrite(context, transaction, statement, only, rows.ranges)
    labels = [] if label is None else [edits.Label(label, content.digest, rows.row_count)]
    if label is None and update is not None:  # The receipt counts the rows that were given, as for any INSERT.
        labels = [unnamed_label(rows.row_count)]
    transaction.load(transaction.stage(update.whole_rows() if update else rows), labels)
    receipt = transaction.commit()
    assert receipt is not None
    return receipt


def insert(context: Context, statement: Insert) -> Receipt:
    if statement.label is not None:
        check_label(statement.label)
    context.engine.transactions.refresh_partitions(context.full_name(statement.table))
    return context.transact(partial(_insert, context, statement))
