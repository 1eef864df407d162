"""Creating, dropping, emptying and recovering databases and tables. Each fills a draft, which is one commit."""

from dataclasses import replace
from functools import partial

import pyarrow as pa

from shoal.catalog import edits
from shoal.catalog.draft import Draft
from shoal.catalog.schema import DEFAULT_DATABASE, Schema, split_table_name
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.sources import Fate
from shoal.catalog.values import Dropped, Rows, Table
from shoal.editlog.errors import InputError, NotFoundError
from shoal.ingest.kafka.rewinding import pausing_for_swap
from shoal.sql.context import Context
from shoal.sql.ddl import partitions as partition_changes
from shoal.sql.ddl import properties, table_schema
from shoal.sql.ddl.tiers import require_policies
from shoal.sql.parser import ast as s
from shoal.sql.parser.ast import INFORMATION_SCHEMA
from shoal.sql.query_rows import take_rows
from shoal.sql.result_columns import types_in
from shoal.storage.partitions import dynamic
from shoal.storage.partitions.details import WHOLE_TABLE, find_partitions
from shoal.storage.partitions.router import Router
from shoal.storage.upkeep.merging import kept_rows
from shoal.storage.write.transaction import WriteTransaction


def create_database(draft: Draft, statement: s.CreateDatabase) -> None:
    properties.require_inert(statement.properties)
    if statement.name.lower() == INFORMATION_SCHEMA:
        raise InputError(f"The name {statement.name} is reserved. Choose another.")
    if not (statement.if_not_exists and draft.snapshot.find_database_id(statement.name)):
        draft.add(edits.CreateDatabase(draft.catalog.reserve_ids(), statement.name))


def kind_of(schema: Schema) -> str:
    if schema.derivation is None:
        return "TABLE"
    return "VIEW" if schema.is_logical_view else "MATERIALIZED VIEW"


def _drop_tables(transaction: WriteTransaction, table_ids: list[int], *, is_forced: bool) -> None:
    transaction.draft.add(*map(edits.DropTable, table_ids))
    if is_forced:
        transaction.abort_prepared_loads()
        transaction.draft.add(*(edits.Purge(each, each) for each in table_ids))


def drop_database(transaction: WriteTransaction, statement: s.DropDatabase) -> None:
    snapshot = transaction.base
    if not statement.if_exists or snapshot.find_database_id(statement.name):
        _drop_tables(transaction, snapshot.table_ids(statement.name).tolist(), is_forced=statement.is_forced)
        transaction.draft.add(edits.DropDatabase(snapshot.database_id(statement.name)))


def drop_table(context: Context, transaction: WriteTransaction, statement: s.DropTable) -> None:
    if statement.if_exists and transaction.base.find_table_or_view(context.full_name(statement.name)) is None:
        return
    table = context.table_or_view(transaction.base, statement.name)
    if (kind := kind_of(table.schema)) != statement.kind:
        if statement.if_exists and table.schema.is_logical_view and context.variables.is_restoring:
            return  # A dump drops each view first as a table, and then as a view.
        raise InputError(f"{table.name} is not {statement.kind}, but a {kind.lower()}. Use DROP {kind}.")
    _drop_tables(transaction, [table.id], is_forced=statement.is_forced or table.schema.is_logical_view)


def replace_table(context: Context, transaction: WriteTransaction, table: Table, clause: s.ReplaceTable) -> None:
    """The other table takes this one's name. Each keeps its own rows, labels and views."""
    draft = transaction.draft
    database, name = split_table_name(table.name)
    other = context.table(draft.snapshot, s.Name(database, clause.other))
    if other.id == table.id:
        raise InputError(f"Table {table.name} cannot be replaced with itself. Name another.")
    if (kind := kind_of(table.schema)) != kind_of(other.schema):
        raise InputError(f"{table.name} is a {kind.lower()}, and {other.name} is not. Name two of a kind.")
    # A load that has found the table by its name would put its rows under the other name, so it has to start again.
    for each in (table, other):
        draft.alter(each, each.schema, stops_loads=True)
    if clause.is_swap:
        for each in (table, other):
            draft.add(*pausing_for_swap(transaction.base, each, transaction.home.now_ms()))
        draft.add(edits.RenameTable(table.id, f"#{table.id}"), edits.RenameTable(other.id, name))
        draft.add(edits.RenameTable(table.id, clause.other))
    else:
        _drop_tables(transaction, [table.id], is_forced=clause.is_forced)
        draft.add(edits.RenameTable(other.id, name))


def truncate(context: Context, transaction: WriteTransaction, statement: s.Truncate) -> None:
    snapshot = transaction.base
    table = context.writable_table(snapshot, statement.table)
    if statement.partitions and statement.partitions.names:
        partitions = find_partitions(snapshot, table, statement.partitions.names)
    else:
        partitions = snapshot.partitions(table)
        transaction.start_epoch(table)
    transaction.empty(table, partitions, Fate.EMPTIED, is_recoverable=not statement.is_forced)


def _dropped_tables(draft: Draft) -> list[Dropped]:
    return sorted(
        (each for each in draft.snapshot.dropped() if each.bounds is None), key=lambda each: (each.dropped_ms, each.id)
    )


def _recover_database(draft: Draft, name: str, database_id: int | None, new_name: str) -> None:
    """Recovers a database, and the tables that were dropped with it."""
    snapshot = draft.snapshot
    found = [
        (each, snapshot.table_by_id(each.id).database_id)
        for each in _dropped_tables(draft)
        if split_table_name(each.table)[0] == name
    ]
    found = [
        (each, own) for each, own in found if database_id in (None, own) and own != snapshot.find_database_id(name)
    ]
    if not found:
        raise NotFoundError(f"No dropped database with tables is called {name}. SHOW CATALOG RECYCLE BIN lists them.")
    last, own_id = found[-1]
    draft.add(edits.CreateDatabase(own_id, new_name))
    taken = [each for each, own in found if own == own_id and each.dropped_ms == last.dropped_ms]
    draft.add(*(edits.RecoverTable(each.id, own_id, split_table_name(each.table)[1]) for each in taken))


def recover(context: Context, draft: Draft, statement: s.Recover) -> None:
    name, new_name = statement.name.table, statement.new_name
    if statement.table is not None:
        partition_changes.recover_partition(
            draft, context.writable_table(draft.snapshot, statement.table), name, statement.id, new_name
        )
    elif statement.kind == "DATABASE":
        _recover_database(draft, name, statement.id, new_name or name)
    else:
        full_name = context.full_name(statement.name)
        found = [each for each in _dropped_tables(draft) if each.table == full_name and statement.id in (None, each.id)]
        if not found:
            raise NotFoundError(f"No dropped table is called {full_name}. SHOW CATALOG RECYCLE BIN lists them.")
        draft.add(
            edits.RecoverTable(
                found[-1].id, draft.snapshot.database_id(split_table_name(full_name)[0]), new_name or name
            )
        )


def _all_if_untidy(context: Context, table: Table, snapshot: Snapshot, rowsets: Rows) -> Rows:
    if len(rowsets) == 1:
        kept = kept_rows(context.engine.home.paths, snapshot, table, rowsets)
        return rowsets if any(each.false_count for each in kept.values()) else rowsets[:0]
    return rowsets


def compact(context: Context, statement: s.Compact) -> None:
    """Compacts a table. Each partition is a commit of its own, since none changes an answer."""
    context.engine.home.require_writable()
    snapshot = context.engine.home.snapshot()
    table = context.table(snapshot, statement.table)
    names = statement.partitions.names if statement.partitions else ()
    partitions = find_partitions(snapshot, table, names) if names else snapshot.partitions(table)
    choose, progress = partial(_all_if_untidy, context, table), context.job.watching(context.progress)
    for done, (lower, upper) in enumerate(partitions[["lower", "upper"]].tolist(), 1):
        context.engine.compactor.compact_now((table.id, lower, upper), choose, context.job, progress)
        context.progress("Compacting partitions", done, len(partitions))


def add_table(draft: Draft, name: str, schema: Schema, buckets: int | None, group: str | None) -> Table:
    if (database := split_table_name(name)[0]) != DEFAULT_DATABASE:
        draft.snapshot.database_id(database)
    if buckets is None and not (group and draft.snapshot.find_group(group, database)):
        buckets = properties.DEFAULT_BUCKET_COUNT
    table, _, creation = draft.catalog.plan_table(draft.snapshot, name, schema, buckets, group or None)
    draft.add(*creation)
    if not schema.partition_columns:
        draft.add(draft.catalog.plan_partitions(table, [WHOLE_TABLE])[1])
    return table


def _create_like(draft: Draft, name: str, source: Table) -> None:
    snapshot = draft.snapshot
    columns = tuple(column._replace(fill=None) for column in source.schema.columns)
    group = snapshot.group_by_id(source.group_id).name if source.group_id else None
    table = add_table(
        draft, name, source.schema._replace(columns=columns, epoch=0, views=(), derivation=None), source.buckets, group
    )
    if table.schema.partition_columns:
        for partition_id, lower, upper, buckets, _ in sorted(snapshot.partitions(source).tolist()):
            _, addition = draft.catalog.plan_partitions(table, [(lower, upper)], buckets)
            draft.add(addition._replace(details=(snapshot.detail(partition_id),)))


def bucket_count(statement: s.CreateTable) -> int | None:
    if (how := statement.distribution) is None:
        return None
    return properties.automatic_bucket_count(statement.properties) if how.is_auto else how.buckets


def _create(draft: Draft, name: str, statement: s.CreateTable) -> Table:
    schema = table_schema.make_schema(statement, draft.catalog.now_ms())
    require_policies(draft.snapshot, statement.properties)
    table = add_table(draft, name, schema, bucket_count(statement), statement.properties.get(properties.COLOCATE))
    if statement.partitioning:
        partition_changes.add_partitions(draft, table, statement.partitioning.partitions)
    dynamic.bring_up_to_date(draft, table := draft.snapshot.table_by_id(table.id))
    return table


def _columns_for(results: pa.Schema, names: tuple[str, ...]) -> list[s.ColumnSpec]:
    if names and len(names) != len(results):
        raise InputError(f"The query has {len(results)} columns, and {len(names)} names were given for them.")
    return list(map(s.ColumnSpec, names or results.names, types_in(results)))


def create_table(context: Context, transaction: WriteTransaction, statement: s.CreateTable) -> None:
    draft = transaction.draft
    name = context.full_name(statement.name)
    if statement.if_not_exists and draft.snapshot.find_table_or_view(name):
        return
    if statement.like is not None:
        _create_like(draft, name, context.table(draft.snapshot, statement.like))
    elif statement.query is None:
        _create(draft, name, statement)
    else:
        with context.rows(statement.query, draft.base) as reader:
            columns = statement.columns or _columns_for(reader.schema, statement.column_names)
            table = _create(draft, name, replace(statement, columns=columns))
            if len(reader.schema) != len(columns):
                raise InputError(f"The query has {len(reader.schema)} columns, and the table {len(columns)}.")
            router = Router(table, draft.snapshot)
            rows = take_rows(transaction, router, table.schema.visible_columns, reader, context.variables.insert_policy)
        transaction.load(transaction.stage(rows))
