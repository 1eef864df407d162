"""DELETE and UPDATE. Loads that commit while one runs take effect after it."""

import numpy as np
import pyarrow as pa
from sqlglot import exp

from shoal.catalog.schema import DUPLICATE, UNIQUE, Column
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Receipt, Rows, Table
from shoal.editlog.errors import ConflictError, InputError
from shoal.expressions.nodes import quoted_column
from shoal.ingest.constraints import default_text
from shoal.ingest.pipeline import Policy
from shoal.sql.async_views.routing import UNROUTED
from shoal.sql.context import Context
from shoal.sql.dml.deleted_days import DeletedDays
from shoal.sql.parser.ast import AS_OF, PARTITIONS, WITH_ADDRESS, Change, Name, PartitionNames, Query
from shoal.sql.planner.plan import sources_of
from shoal.sql.query_rows import take_rows
from shoal.sql.table_columns import find
from shoal.storage.format.layout import ADDRESS
from shoal.storage.key_models import DELETE_SIGN
from shoal.storage.partitions.details import described
from shoal.storage.partitions.router import Router
from shoal.storage.write.deletion import Deletion
from shoal.storage.write.explicit import ExplicitTransaction
from shoal.storage.write.transaction import WriteTransaction
from shoal.types import arrow


def _target_node(select: exp.Expr, statement: Change) -> exp.Table:
    """`UPDATE a ... FROM t a` names its target by an alias."""
    assert isinstance(select, exp.Select)
    alias = statement.table.alias_or_name
    return next(each for each in sources_of(select) if isinstance(each, exp.Table) and each.alias_or_name == alias)


def target_name(statement: Change) -> Name:
    return Name.of(_target_node(statement.query.tree, statement), "")


def _new_values(context: Context, table: Table, statement: Change) -> dict[Column, exp.Expr]:
    alias, schema = statement.table.alias_or_name, table.schema
    values: dict[Column, exp.Expr] = {c: quoted_column(c.name, alias) for c in schema.columns if not c.generated}
    if statement.assignments is None:
        return values | {column: exp.Literal.number(1) for column in schema.columns if column.name == DELETE_SIGN}
    for column in values:
        if column.on_update is not None:
            now = default_text(
                column._replace(default=column.on_update), context.engine.home.now_ms(), context.variables.zone
            )
            values[column] = exp.Literal.string(now)
    for name, value in statement.assignments.items():
        column = find(schema, name)
        if column.id in schema.sort_by or column.generated:
            what = "generated" if column.generated else "in the key"
            raise InputError(
                f"Column {column.name} is {what}, so UPDATE cannot set it. Delete the row and insert another."
            )
        values[column] = value.copy()
    return values


def _kept_rows(snapshot: Snapshot, table: Table, statement: Change, partitions: Rows) -> exp.Expr:
    """A query for the rows that a DELETE leaves in these partitions."""
    kept = statement.query.tree.copy()
    where = statement.query.tree.args.get("where")
    kept.set("expressions", [quoted_column(c.name, statement.table.alias_or_name) for c in table.schema.columns])
    is_doomed = exp.Is(this=exp.Paren(this=where.this.copy()), expression=exp.true()) if where else exp.true()
    kept.set("where", exp.Where(this=exp.Not(this=is_doomed)))
    names = tuple(name for name, *_ in described(snapshot, table, partitions))
    _target_node(kept, statement).meta[PARTITIONS] = PartitionNames(names)
    return kept


def _upsert(context: Context, transaction: WriteTransaction, table: Table, statement: Change) -> int:
    """Writes the changed rows, or marks them as deleted, as one more load."""
    values = _new_values(context, table, statement)
    select = statement.query.tree.copy()
    select.set("expressions", list(values.values()))
    # A JSON column from format 1 may hold text that is not JSON, and such a row can still be deleted.
    policy = Policy(context.variables.zone, is_strict=statement.assignments is not None)
    with context.rows(Query(select, statement.query.sql), transaction.visible) as reader:
        rows = take_rows(transaction, Router(table, transaction.base), list(values), reader, policy)
    if rows.row_count and statement.assignments is None:
        days = DeletedDays(context, transaction, table, statement.query, statement.table.alias_or_name)
        if len(days.ranges):
            partitions = transaction.visible.partitions(table, int(days.ranges.min()), int(days.ranges.max()))
            days.keep_all(_kept_rows(transaction.visible, table, statement, partitions))
            days.vacate()
    if rows.row_count:
        transaction.load(transaction.stage(rows))
    return rows.row_count


def _find_matches(context: Context, snapshot: Snapshot, table: Table, statement: Change) -> tuple[int, Rows]:
    """How many rows match, and the partitions that may hold them."""
    select = statement.query.tree.copy()
    schema = table.schema
    alias = statement.table.alias_or_name
    placing = [quoted_column(column.name, alias) for column in schema.partition_columns]
    select.set("expressions", [*placing, exp.AnonymousAggFunc(this="count", expressions=[exp.Star()])])
    select.set("group", exp.Group(expressions=[each.copy() for each in placing]) if placing else None)
    _target_node(select, statement).meta[UNROUTED] = True
    plan = context.plan(Query(select, statement.query.sql), snapshot)
    own_scans = [scan for scan in plan.scans.values() if (scan.base or scan).table.id == table.id and not scan.is_past]
    partitions = np.unique(np.concatenate([scan.partitions for scan in own_scans]))
    names = [*(column.name for column in schema.partition_columns), ""]
    router = Router(table, snapshot)
    uppers = set[int]()
    row_count = 0
    with context.results(plan) as reader:
        for batch in reader:
            if matched := int(batch.columns[-1].to_numpy().sum()):
                row_count += matched
                ranges, _ = router.route(pa.record_batch(batch.columns, names))
                uppers.update(upper for _, upper in ranges)
    if schema.is_list:  # a default partition may still hold values that have been listed since
        return row_count, partitions
    return row_count, partitions[np.isin(partitions["upper"], list(uppers))]


def _find_addresses(context: Context, transaction: WriteTransaction, table: Table, statement: Change) -> Deletion:
    select = statement.query.tree.copy()
    select.set("expressions", [quoted_column(column.name, statement.table.alias_or_name) for column in ADDRESS])
    _target_node(select, statement).meta.update({UNROUTED: True, WITH_ADDRESS: True})
    deletion = Deletion(transaction, table)
    with context.rows(Query(select, statement.query.sql), transaction.visible) as reader:
        for batch in reader:
            deletion.add(*map(arrow.integer_values, batch.columns))
    return deletion


def _mark(context: Context, transaction: WriteTransaction, table: Table, statement: Change) -> int:
    """In a DUPLICATE table, the rows are marked as dead where they lie."""
    transaction.pin_files(table)
    deletion = _find_addresses(context, transaction, table, statement)
    if not deletion.can_mark():
        if not isinstance(transaction, ExplicitTransaction):
            raise ConflictError("The table has been compacted meanwhile. Try it again.")
        return _rewrite(context, transaction, table, statement)
    if deletion.row_count:
        days = DeletedDays(context, transaction, table, statement.query, statement.table.alias_or_name)
        days.keep_all(_kept_rows(transaction.visible, table, statement, deletion.partitions))
        deletion.stage()
        transaction.write(Router(table, transaction.base), [])  # This gives the statement its label and its receipt.
        days.vacate()
    return deletion.row_count


def _rewrite(context: Context, transaction: WriteTransaction, table: Table, statement: Change) -> int:
    """The partitions that have matching rows are written again without them."""
    snapshot, schema, alias = transaction.visible, table.schema, statement.table.alias_or_name
    row_count, touched = _find_matches(context, snapshot, table, statement)
    if not row_count:
        return 0
    transaction.empty(table, touched, None, is_recoverable=False)
    days = DeletedDays(context, transaction, table, statement.query, alias)
    kept = _kept_rows(snapshot, table, statement, touched)
    with context.rows(Query(kept, statement.query.sql), snapshot) as reader:
        batches = (days.keep(batch.rename_columns([column.name for column in schema.columns])) for batch in reader)
        rows = transaction.sort(Router(table, transaction.base), batches)
    days.vacate()
    transaction.load(transaction.stage(rows), are_new=False)
    return row_count


def change(context: Context, statement: Change) -> Receipt:
    node = _target_node(statement.query.tree, statement)
    name = target_name(statement)
    if context.variables.is_on("sql_safe_updates") and not statement.query.tree.args.get("where"):
        raise InputError("You are using safe update mode, which needs a WHERE. Add one, or SET sql_safe_updates = 0.")
    if AS_OF in node.meta:
        raise InputError("The past cannot be changed. Leave AS OF out of the target, or use ALTER TABLE ... ROLLBACK.")
    if (named := node.meta.get(PARTITIONS)) and named.are_temporary:
        raise InputError("DELETE and UPDATE do not reach temporary partitions. Drop the partition, and fill it again.")

    def attempt(transaction: WriteTransaction) -> Receipt:
        table = context.writable_table(transaction.base, name)
        transaction.will_rewrite(table)
        if table.schema.model == UNIQUE:
            row_count = _upsert(context, transaction, table, statement)
        elif statement.assignments is not None or statement.query.tree.args.get("joins"):
            what = "UPDATE" if statement.assignments is not None else "DELETE with USING"
            raise InputError(
                f"{what} needs a UNIQUE KEY table, and {table.name} is {table.schema.model}. Use INSERT OVERWRITE."
            )
        elif table.schema.model == DUPLICATE:
            row_count = _mark(context, transaction, table, statement)
        else:
            row_count = _rewrite(context, transaction, table, statement)
        receipt = transaction.commit()
        return receipt._replace(rows=row_count) if receipt else Receipt("", 0, 0, 0)

    receipt = context.transact(attempt)
    table = context.engine.home.snapshot().find_table(context.full_name(name))
    if receipt.rows and table and table.schema.views and context.open_transaction is None:
        context.catch_up_views([table.id])
    return receipt
