"""ALTER TABLE. All its clauses are one commit."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from shoal.catalog import edits
from shoal.catalog.draft import Draft
from shoal.catalog.schema import Schema
from shoal.catalog.sources import Fate
from shoal.catalog.values import Table
from shoal.editlog.errors import InputError, NotFoundError, ShoalError
from shoal.ingest.kafka.rewinding import noting_old_name
from shoal.sql import table_columns
from shoal.sql.context import Context
from shoal.sql.ddl import columns as column_changes
from shoal.sql.ddl import create_drop, indexes, partitions, properties, rebucket, rewrite, rollback, table_schema, tiers
from shoal.sql.ddl.properties import WIDTH_PROPERTY
from shoal.sql.ddl.views import add_view
from shoal.sql.parser import ast as s
from shoal.storage.format import bloom
from shoal.storage.partitions import dynamic
from shoal.storage.partitions.details import find_partitions
from shoal.storage.tiers import policies
from shoal.storage.write.transaction import WriteTransaction

_AT_CREATION = (
    properties.NONDETERMINISTIC,
    properties.SEQUENCE_COLUMN,
    properties.SEQUENCE_TYPE,
    properties.UNSORTED,
    WIDTH_PROPERTY,
)


def _bucket_count(table: Table, given: s.DistributedBy) -> int:
    if table_schema.ids_of(table.schema, given.columns) != table.schema.bucket_by:
        raise InputError("Only the number of buckets can change, not what is hashed. Use CREATE TABLE ... AS SELECT.")
    if table.group_id and given.buckets not in (None, table.buckets):
        raise InputError(
            f"Colocate tables must have same bucket num: {given.buckets} should be {table.buckets}. "
            'To change it, use ALTER COLOCATE GROUP ... SET ("buckets" = ...).'
        )
    return table.buckets if given.buckets is None else given.buckets


def _without(kind: str, entries: Iterable[tuple[str, ...]], clause: s.Drop) -> None:
    if not clause.if_exists and clause.name not in [entry[0] for entry in entries]:
        raise NotFoundError(f"There is no {kind} {clause.name} on this table.")


def _changed_schema(context: Context, draft: Draft, table: Table, clause: s.Clause) -> Schema | None:
    """Returns the schema after the clause, or None for a clause that is not about the schema alone."""
    schema = table.schema
    match clause:
        case s.AddColumns(columns, after):
            for spec in columns:
                schema = column_changes.add_column(schema, spec, after, draft.catalog.now_ms(), context.variables.zone)
                after = None if after is None else spec.name
            return schema
        case s.ModifyColumn():
            return column_changes.modify_column(schema, clause)
        case s.ReorderColumns(names):
            return column_changes.reorder_columns(schema, names)
        case s.Drop("COLUMN", name):
            return column_changes.drop_column(schema, name)
        case s.Rename("COLUMN", name, new_name):
            return column_changes.rename_column(schema, name, new_name)
        case s.SetComment(comment):
            return schema._replace(comment=comment)
        case s.AddIndex() | s.Drop("INDEX"):
            return indexes.changed(schema, clause)
        case s.AddView():
            return add_view(context, draft, table, clause)
        case s.Drop("VIEW", name):
            _without("materialized view", [(each.name,) for each in schema.views], clause)
            return schema._replace(views=tuple(each for each in schema.views if each.name != name))
    return None


def _set_properties(transaction: WriteTransaction, table: Table, clause: s.SetProperties) -> None:
    draft, given = transaction.draft, dict(clause.properties)
    properties.check_properties(given, is_of_view=table.schema.derivation is not None)
    if clause.partitions:
        policy = given.pop(policies.PROPERTY, None)
        properties.require_inert(given)
        named = clause.partitions
        found = find_partitions(draft.snapshot, table, named.names, are_temporary=named.are_temporary)
        if policy is not None:
            uppers = (found if named.names else draft.snapshot.partitions(table))["upper"].tolist()
            tiers.set_for_partitions(draft, table, dict.fromkeys(uppers, policy), are_temporary=named.are_temporary)
        return
    tiers.require_policies(draft.snapshot, given)
    if fixed := [key for key in given if key in _AT_CREATION]:
        raise InputError(f"The property {fixed[0]} can be given only when a table is created.")
    group = given.pop(properties.COLOCATE, None)
    schema = table.schema._replace(properties=tuple((dict(table.schema.properties) | given).items()))
    table_schema.check_schema(schema, draft.catalog.now_ms())
    dynamic.bring_up_to_date(draft, table := draft.alter(table, schema))
    if group is not None:
        rebucket.join_group(transaction, table, group)


def _drop_partition(draft: Draft, table: Table, clause: s.Drop) -> None:
    if not table.schema.partition_columns:
        raise InputError(f"Table {table.name} is not partitioned. To empty it, use TRUNCATE TABLE.")
    is_temporary = clause.kind.startswith("TEMPORARY")
    try:
        found = find_partitions(draft.snapshot, table, [clause.name], are_temporary=is_temporary)
    except NotFoundError:
        if clause.if_exists:
            return
        raise
    if is_temporary:
        draft.purge(table, found)
    else:
        draft.drop_partitions(table, found, Fate.DROPPED, for_good=clause.is_forced)


def _apply(context: Context, transaction: WriteTransaction, table: Table, clause: s.Clause, *, is_alone: bool) -> None:
    draft = transaction.draft
    if (schema := _changed_schema(context, draft, table, clause)) is not None:
        if not schema.is_logical_view:
            table_schema.check_schema(schema, draft.catalog.now_ms())
        if column_changes.needs_rewrite(table.schema, schema):
            if not is_alone:
                raise InputError(
                    "A change that rewrites the table's rows needs an ALTER TABLE of its own. Split it up."
                )
            rewrite.change_schema(transaction, table, schema, context.variables.zone)
        else:
            draft.alter(table, schema)
        if isinstance(clause, s.Rename):
            draft.add(*noting_old_name(draft.snapshot, table, table_columns.find(table.schema, clause.name)))
        return
    match clause:
        case s.Rename("TABLE", _, new_name):
            draft.add(edits.RenameTable(table.id, new_name))
        case s.Rename(_, name, new_name):
            partitions.rename_partition(draft, table, name, new_name)
        case s.Drop():
            if clause.is_forced:
                transaction.abort_prepared_loads()
            _drop_partition(draft, table, clause)
        case s.AddPartitions(spec, is_temporary, distribution):
            buckets = _bucket_count(table, distribution) if distribution else None
            partitions.add_partitions(draft, table, [spec], buckets, are_temporary=is_temporary)
        case s.ReplacePartitions(old, new, given):
            partitions.replace_partitions(draft, table, old, new, given)
        case s.RollBack():
            rollback.roll_back(context, transaction, table, clause)
        case s.ReplaceTable():
            create_drop.replace_table(context, transaction, table, clause)
        case s.SetProperties():
            _set_properties(transaction, table, clause)
        case s.DistributedBy():
            draft.alter(table, table.schema, buckets=_bucket_count(table, clause))


def _suits_a_view(clause: s.Clause) -> bool:
    """Whether it changes only a name or a comment."""
    if isinstance(clause, s.ModifyColumn):
        return clause.spec is None
    return isinstance(clause, s.SetComment) or (isinstance(clause, s.Rename) and clause.kind == "TABLE")


def _suits_an_async_view(clause: s.Clause) -> bool:
    """Whether it leaves the rows and the columns as they are."""
    if isinstance(clause, s.Drop):
        return clause.kind in ("INDEX", "VIEW")
    if isinstance(clause, s.SetProperties):
        return not any(key.startswith(dynamic.PREFIX) for key in clause.properties)
    return _suits_a_view(clause) or isinstance(clause, s.AddIndex | s.AddView | s.ReplaceTable)


def _alter(context: Context, statement: s.Alter, transaction: WriteTransaction) -> tuple[int, list[int]]:
    """Returns the table's id, and those of its new views."""
    draft = transaction.draft
    before = context.table_or_view(draft.base, statement.table)
    if not all(map(_suits_a_view, statement.clauses)):
        context.table(draft.base, statement.table)
    if not all(map(_suits_an_async_view, statement.clauses)):
        context.writable_table(draft.base, statement.table)
    if len(statement.clauses) > 1 and any(isinstance(each, s.ReplaceTable | s.RollBack) for each in statement.clauses):
        raise InputError("REPLACE WITH TABLE and ROLLBACK go with no other change. Give that a statement of its own.")
    options = statement.options or {}
    properties.require_inert({key: value for key, value in options.items() if key != bloom.PROPERTY})
    transaction.will_change(before)
    lists_change = any(isinstance(clause, s.AddPartitions | s.ReplacePartitions) for clause in statement.clauses)
    if before.schema.listed_by and lists_change:  # the catalog can tell that ranges overlap, but not that lists do
        draft.expect(before, no_others=True)
    for clause in statement.clauses:
        _apply(
            context, transaction, draft.snapshot.table_by_id(before.id), clause, is_alone=len(statement.clauses) == 1
        )
    after = draft.snapshot.find_table_by_id(before.id) or before  # REPLACE ... FORCE leaves nothing of it.
    transaction.commit()
    return before.id, [view.id for view in after.schema.views if view not in before.schema.views]


def _drop_views(table_id: int, view_ids: list[int], transaction: WriteTransaction) -> None:
    table = transaction.base.table_by_id(table_id)
    kept = tuple(view for view in table.schema.views if view.id not in view_ids)
    transaction.draft.replace_schema(table, table.schema._replace(views=kept))
    transaction.commit()


def alter(context: Context, statement: s.Alter) -> None:
    """Runs ALTER TABLE. A view that it creates is built before it returns, or is dropped again."""
    if indexes.is_of_lake(statement, context.database):
        indexes.change_in_lake(context, statement)
        return
    if isinstance(statement.clauses[0], s.BuildIndex):
        indexes.build(context, statement.table, statement.clauses[0])
        return
    table_id, new_view_ids = context.transact(partial(_alter, context, statement))
    if not new_view_ids:
        context.catch_up_views([table_id])
        return
    try:
        context.engine.views.catch_up(table_id, context.job.watching(context.progress))
        for view in context.engine.home.snapshot().table_by_id(table_id).schema.views:
            if view.failure and view.id in new_view_ids:
                raise InputError(view.failure)
    except BaseException:
        with suppress(ShoalError):  # the first error says more, and a view that stays is built in the background
            context.engine.transactions.run(partial(_drop_views, table_id, new_view_ids))
        raise
