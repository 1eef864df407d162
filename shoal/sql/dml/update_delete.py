"""DELETE and UPDATE. Each starts again if a partition that it read has had a load meanwhile."""

import numpy as np
import pyarrow as pa
from sqlglot import exp

from shoal.catalog.draft import Draft
from shoal.catalog.schema import Column
from shoal.catalog.values import Receipt, Rows, Table
from shoal.editlog.errors import InputError
from shoal.expressions.dialect import quoted_column
from shoal.sql.context import Context
from shoal.sql.ddl.table_schema import find
from shoal.sql.parser.ast import PARTITIONS, Change, Name, PartitionNames, Query
from shoal.sql.planner.plan import Plan
from shoal.sql.writing import Writer, new_label, writing
from shoal.storage.key_models import DELETE_SIGN, UNIQUE
from shoal.storage.partitions.details import described
from shoal.storage.partitions.router import Router


def _target_node(select: exp.Expr, statement: Change) -> exp.Table:
    """`UPDATE a ... FROM t a` names its target by an alias."""
    return next(each for each in select.find_all(exp.Table) if each.alias_or_name == statement.table.alias_or_name)


def target_name(statement: Change) -> Name:
    node = _target_node(statement.query.tree, statement)
    return Name(node.db or None, node.name)


def _planned(context: Context, draft: Draft, select: exp.Expr, sql: str, table: Table) -> tuple[Plan, Rows]:
    """Also the table's partitions that it reads, on which the commit comes to depend."""
    plan = context.plan(Query(select, sql), draft.base)
    partitions = np.unique(
        np.concatenate([scan.partitions for scan in plan.scans.values() if (scan.base or scan).table.id == table.id])
    )
    return plan, partitions


def _new_values(table: Table, statement: Change) -> dict[Column, exp.Expr]:
    alias, schema = statement.table.alias_or_name, table.schema
    values: dict[Column, exp.Expr] = {c: quoted_column(c.name, alias) for c in schema.columns if not c.generated}
    if statement.assignments is None:
        return values | {column: exp.Literal.number(1) for column in schema.columns if column.name == DELETE_SIGN}
    for name, value in statement.assignments.items():
        column = find(schema, name)
        if column.id in schema.sort_by or column.generated:
            what = "generated" if column.generated else "in the key"
            raise InputError(
                f"Column {column.name} is {what}, so UPDATE cannot set it. Delete the row and insert another."
            )
        values[column] = value.copy()
    return values


def _upsert(context: Context, draft: Draft, writer: Writer, table: Table, statement: Change) -> int:
    """The rows as they are to be, or marked as deleted, are one more load."""
    values, select = _new_values(table, statement), statement.query.tree.copy()
    select.set("expressions", list(values.values()))
    plan, partitions = _planned(context, draft, select, statement.query.sql, table)
    with context.start(plan).results() as reader:
        stager = writer.read(table, writer.conform(table, list(values), reader))
    draft.expect(table, partitions[np.isin(partitions["upper"], [upper for _, upper in stager.ranges])])
    writer.write(stager, new_label())
    return stager.row_count


def _rewrite(context: Context, draft: Draft, writer: Writer, table: Table, statement: Change) -> int:
    """Without a unique key, the partitions that have matching rows are written again without them."""
    select, schema, alias = statement.query.tree.copy(), table.schema, statement.table.alias_or_name
    if statement.assignments is not None or select.args.get("joins"):
        what = "UPDATE" if statement.assignments is not None else "DELETE with USING"
        raise InputError(f"{what} needs a UNIQUE KEY table, and {table.name} is {schema.model}. Use INSERT OVERWRITE.")
    placing = [quoted_column(column.name, alias) for column in schema.partition_columns]
    count = exp.AnonymousAggFunc(this="count", expressions=[exp.Star()])
    select.set("expressions", [*placing, count])
    select.set("group", exp.Group(expressions=[each.copy() for each in placing]) if placing else None)
    plan, partitions = _planned(context, draft, select, statement.query.sql, table)
    router, uppers, row_count = Router(table, draft.base), set[int](), 0
    with context.start(plan).results() as reader:
        for batch in reader:
            if matched := int(batch.columns[-1].to_numpy().sum()):
                row_count += matched
                uppers.update(
                    upper
                    for _, upper in router.route(
                        pa.record_batch(batch.columns, [*(c.name for c in schema.partition_columns), ""])
                    )[0]
                )
    # A default partition may still hold values that have been listed since.
    touched = partitions if schema.is_list and row_count else partitions[np.isin(partitions["upper"], list(uppers))]
    if len(touched):
        kept, where = statement.query.tree.copy(), statement.query.tree.args.get("where")
        kept.set("expressions", [quoted_column(column.name, alias) for column in schema.columns])
        is_doomed = exp.Is(this=exp.Paren(this=where.this.copy()), expression=exp.true()) if where else exp.true()
        kept.set("where", exp.Where(this=exp.Not(this=is_doomed)))
        names = tuple(name for name, *_ in described(draft.base, table, touched))
        _target_node(kept, statement).meta[PARTITIONS] = PartitionNames(names)
        with context.rows(Query(kept, statement.query.sql), draft.base) as reader:
            stager = writer.read(table, (batch.rename_columns([c.name for c in schema.columns]) for batch in reader))
        draft.expect(table, touched)
        draft.clear(table, touched)
        writer.write(stager, new_label())
    return row_count


def change(context: Context, statement: Change) -> Receipt:
    node, name = _target_node(statement.query.tree, statement), target_name(statement)
    if (named := node.meta.get(PARTITIONS)) and named.are_temporary:
        raise InputError("DELETE and UPDATE do not reach temporary partitions. Drop the partition, and fill it again.")

    def attempt(draft: Draft) -> Receipt:
        table = context.table(draft.base, name)
        with writing(context, draft) as writer:
            row_count = (_upsert if table.schema.model == UNIQUE else _rewrite)(
                context, draft, writer, table, statement
            )
            receipt = writer.commit() if row_count else None
        return receipt._replace(rows=row_count) if receipt else Receipt("", 0, 0, 0)

    with context.engine.loader.locked("change", context.full_name(name)):  # rivals would only undo each other's work
        return context.retrying(attempt)
