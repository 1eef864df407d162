"""INSERT and INSERT OVERWRITE."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from sqlglot import exp

from shoal.catalog.checks import check_label
from shoal.catalog.draft import Draft
from shoal.catalog.schema import Column
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Receipt, Rows, Table
from shoal.editlog.errors import InputError
from shoal.ingest.constraints import default_text
from shoal.sql.context import Context
from shoal.sql.parser.ast import Cell, Default, Insert, Query
from shoal.sql.writing import new_label, writing
from shoal.storage.key_models import SEQUENCE, hidden_column
from shoal.storage.partitions import dynamic
from shoal.storage.partitions.details import find_partitions
from shoal.types import dtypes
from shoal.types.identifiers import require_column

_CELLS_PER_QUERY = 500


def _targets(table: Table, statement: Insert, width: int) -> list[Column]:
    schema = table.schema
    if statement.columns is None:
        every, given = schema.visible_columns, [each for each in schema.visible_columns if not each.generated]
        targets = [] if not width else list(every) if width == len(every) else given
    else:
        by_name = {column.name: column for column in schema.columns}
        targets = [by_name[require_column(name, list(by_name), table.name)] for name in statement.columns]
    if len(set(targets)) != width:
        names = ", ".join(column.name for column in targets[:40])
        raise InputError(f"A row has {width} values, for the {len(set(targets))} columns {names}. Give one for each.")
    if (sequence := hidden_column(schema, SEQUENCE)) and not sequence.generated and sequence not in targets:
        raise InputError(
            f"Table {table.name} has a sequence type, so an INSERT must list {SEQUENCE} among its columns."
        )
    return targets


def _simple_text(node: exp.Expr) -> str | None:
    if isinstance(node, exp.Neg) and isinstance(node.this, exp.Literal) and node.this.is_number:
        return f"-{node.this.name}"
    return str(int(node.this)) if isinstance(node, exp.Boolean) else None


def _as_array(cells: list[Any], column: Column) -> pa.Array:
    if column.type == dtypes.BITMAP and not all(isinstance(each, bytes) or each in (None, "") for each in cells):
        raise InputError(f"Column {column.name} takes bitmaps. Make them with to_bitmap() or bitmap_from_string().")
    return pa.array(cells, pa.binary() if column.type == dtypes.BITMAP else pa.string())


def _values(context: Context, snapshot: Snapshot, rows: list[list[Cell]], columns: Sequence[Column]) -> pa.RecordBatch:
    """As text, which every type can be read from."""
    if odd := [at for at, row in enumerate(rows, 1) if len(row) != len(columns)]:
        raise InputError(f"Row {odd[0]:,} of VALUES does not have {len(columns)} values, as the first has.")
    texts: list[list[Cell]] = [list(cells) for cells in zip(*rows, strict=True)]
    pending: list[tuple[list[Cell], int, exp.Expr]] = []
    for column, cells in zip(columns, texts, strict=True):
        for at, cell in enumerate(cells):
            if isinstance(cell, Default):
                cells[at] = default_text(column, context.engine.home.now_ms())
            elif column.generated:
                raise InputError(
                    f"Column {column.name} is generated, so it takes no value. Leave it out, or say DEFAULT."
                )
            elif isinstance(cell, exp.Expr):
                cells[at] = _simple_text(cell)
                if cells[at] is None:
                    as_text = exp.Cast(this=cell.copy(), to=exp.DataType.build("TEXT"))
                    pending.append((cells, at, cell.copy() if column.type == dtypes.BITMAP else as_text))
    for start in range(0, len(pending), _CELLS_PER_QUERY):
        own = pending[start : start + _CELLS_PER_QUERY]
        with context.rows(Query(exp.Select(expressions=[cell for *_, cell in own]), ""), snapshot) as reader:
            for (cells, at, _), computed in zip(own, reader.read_all().columns, strict=True):
                cells[at] = computed[0].as_py()
    arrays = [_as_array(cells, column) for cells, column in zip(texts, columns, strict=True)] or [pa.nulls(len(rows))]
    return pa.record_batch(arrays, list(map(str, range(len(arrays)))))


@contextmanager
def _source(
    context: Context, snapshot: Snapshot, table: Table, statement: Insert
) -> Iterator[tuple[list[Column], Iterator[pa.RecordBatch]]]:
    if isinstance(statement.source, Query):
        with context.rows(statement.source, snapshot) as reader:
            yield _targets(table, statement, len(reader.schema)), iter(reader)
    else:
        columns = _targets(table, statement, len(statement.source[0]))
        yield columns, iter([_values(context, snapshot, statement.source, columns)])


def _allowed_partitions(context: Context, snapshot: Snapshot, table: Table, statement: Insert) -> Rows | None:
    named = statement.partitions
    if named and named.are_temporary and statement.is_overwrite:
        raise InputError("A temporary partition cannot be overwritten. Drop it, and add it again.")
    if named and named.names:
        return find_partitions(snapshot, table, named.names, are_temporary=named.are_temporary)
    may_create = not statement.is_overwrite or context.variables.is_on("enable_auto_create_when_overwrite")
    return None if may_create else snapshot.partitions(table)


def insert(context: Context, statement: Insert) -> Receipt:
    label = new_label() if statement.label is None else (statement.label, int.from_bytes(statement.digest[:8]))
    check_label(label[0])
    context.engine.home.require_writable()
    dynamic.refresh(context.engine.home, context.table(context.engine.home.snapshot(), statement.table))

    def attempt(draft: Draft) -> Receipt:
        table = context.table(draft.base, statement.table)
        if receipt := draft.base.receipt(table, *label):
            return receipt
        only = _allowed_partitions(context, draft.base, table, statement)
        if statement.is_overwrite and statement.partitions is None:
            table = draft.alter(table, table.schema._replace(epoch=table.schema.epoch + 1))
            draft.expect(table, no_others=True)
        with writing(context, draft) as writer:
            with _source(context, draft.base, table, statement) as (columns, batches):
                stager = writer.read(table, writer.conform(table, columns, batches), only)
            if statement.is_overwrite:
                emptied = draft.base.partitions(table) if only is None else only
                if statement.partitions and not statement.partitions.names:
                    emptied = emptied[np.isin(emptied["upper"], [upper for _, upper in stager.ranges])]
                draft.clear(table, emptied)
            writer.write(stager, label)
            receipt = writer.commit()
        assert receipt is not None
        return receipt

    return context.retrying(attempt)
