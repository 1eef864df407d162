"""Notes which files' rows a DELETE removes altogether, so that a backfill can load them again."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sqlglot import exp

from shoal.catalog.schema import DUPLICATE, UNIQUE, Schema
from shoal.catalog.sources import NO_HOLDER, Fate
from shoal.catalog.values import Table
from shoal.expressions.dialect import fold_identifier
from shoal.expressions.nodes import conjuncts, quoted_column
from shoal.ingest.reruns.spans import axis_columns, positions_of
from shoal.sql.context import Context
from shoal.sql.parser.ast import Query
from shoal.storage.partitions.details import WHOLE_TABLE
from shoal.storage.partitions.router import Router
from shoal.storage.write.transaction import WriteTransaction

Bounds = NDArray[np.int64]  # a row of lower and upper for each range


def _is_upper_bound(condition: exp.Expr) -> bool:
    smaller = condition.this if isinstance(condition, exp.LT | exp.LTE) else None
    smaller = condition.expression if isinstance(condition, exp.GT | exp.GTE) else smaller
    return smaller is not None and smaller.find(exp.Column) is not None


def _is_by_day(schema: Schema, select: exp.Expr) -> bool:
    """Whether a DELETE chooses rows by when or where they are, and not by whose they are or what they hold."""
    if select.args.get("joins") or any(each is not select for each in select.find_all(exp.Select)):
        return False
    placing = (column for column in schema.columns if column.type.is_time or column in schema.partition_columns)
    names = {fold_identifier(column.name) for column in placing}
    where = select.args.get("where")
    return where is None or all(fold_identifier(each.name) in names for each in where.find_all(exp.Column))


def _is_backfill(schema: Schema, select: exp.Expr) -> bool:
    """Whether a DELETE by day makes room for its days to be loaded again."""
    if (where := select.args.get("where")) is None:
        return True
    is_retention = all(map(_is_upper_bound, conjuncts(where.this)))
    # If a key can move to another day, loading its old day again would undo that.
    can_move = schema.model != DUPLICATE and any(column.id not in schema.sort_by for column in axis_columns(schema))
    return not (is_retention or can_move)


class DeletedDays:
    """Show it the rows that go and those that stay. Then `vacate` the spans that had only the former."""

    def __init__(self, context: Context, transaction: WriteTransaction, table: Table, query: Query, alias: str) -> None:
        """`query` selects the rows that go, from the table under that alias."""
        self._context, self._transaction, self._table = context, transaction, table
        self._snapshot = transaction.visible  # with the rows as they were
        self._sql, self._alias = query.sql, alias
        self._router = Router(table, transaction.base)
        is_by_day = _is_by_day(table.schema, query.tree)
        self._fate = Fate.DROPPED if is_by_day and _is_backfill(table.schema, query.tree) else Fate.KEPT_OUT
        self.ranges: Bounds = np.zeros((0, 2), np.int64)
        # Deleting a few keys of a UNIQUE table reads only those, and should not have to read all the others.
        if table.schema.model != UNIQUE or is_by_day:
            spans = transaction.base.spans(table)
            spans = spans[spans["fate"] == Fate.PRESENT]
            self.ranges = np.unique(np.stack([spans["lower"], spans["upper"]], axis=1), axis=0)
            if table.schema.partition_columns:  # a span that is wider than a partition may have rows in others
                self.ranges = self.ranges[(self.ranges != WHOLE_TABLE).any(axis=1)]
        self.ranges = self.ranges[self._have_rows_of(query.tree)]

    def keep(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        if len(self.ranges) and len(rows):
            self.ranges = self.ranges[~self._have(rows)]
        return rows

    def keep_all(self, select: exp.Expr) -> None:
        self.ranges = self.ranges[~self._have_rows_of(select)]

    def vacate(self) -> None:
        outermost: list[tuple[int, int, int]] = []
        for lower, upper in sorted(self.ranges.tolist(), key=lambda each: (each[0], -each[1])):
            if not outermost or upper > outermost[-1][1]:
                outermost.append((lower, upper, NO_HOLDER))
        self._transaction.draft.vacate(self._table, outermost, self._fate, self._transaction.base.position)

    def _have(self, rows: pa.RecordBatch) -> NDArray[np.bool_]:
        places = np.sort(positions_of(self._router, rows)).searchsorted(self.ranges)
        return places[:, 0] < places[:, 1]

    def _have_rows_of(self, select: exp.Expr) -> NDArray[np.bool_]:
        has_rows = np.zeros(len(self.ranges), np.bool_)
        if not len(self.ranges):
            return has_rows
        names = [column.name for column in axis_columns(self._table.schema)]
        select = select.copy()
        select.set("expressions", [quoted_column(name, self._alias) for name in names] or [exp.Literal.number(0)])
        select.set("distinct", exp.Distinct())
        with self._context.rows(Query(select, self._sql), self._snapshot) as reader:
            for batch in filter(len, reader):
                has_rows |= self._have(batch.rename_columns(names or [""]))
        return has_rows
