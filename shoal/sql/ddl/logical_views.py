"""CREATE VIEW and ALTER VIEW."""

from collections.abc import Sequence
from dataclasses import replace

from sqlglot import exp

from shoal.catalog.draft import Draft
from shoal.catalog.schema import DEFAULT_DATABASE, Column, Derivation, Schema, split_table_name
from shoal.catalog.snapshot import Snapshot
from shoal.editlog.errors import InputError
from shoal.sql.context import Context
from shoal.sql.parser.ast import INFORMATION_SCHEMA, CreateView, Name, Query
from shoal.sql.planner import logical_views
from shoal.sql.planner.access import used_columns
from shoal.sql.planner.lake_tables import SNAPSHOTS, is_file_function
from shoal.sql.planner.plan import QueryPlan
from shoal.sql.result_columns import result_types
from shoal.types.identifiers import fold_header


def require_present(plan: QueryPlan) -> None:
    if any(scan.is_past for scan in plan.table_scans.values()):
        raise InputError("A view cannot read the past, which does not last. Keep it with CREATE TABLE ... AS SELECT.")


def derive(context: Context, snapshot: Snapshot, name: str, query: Query, text: str, plan: QueryPlan) -> Derivation:
    """Notes what a query's names stand for now. `name` is the view's."""
    if query.tree.find(exp.Parameter, exp.SessionParameter):
        raise InputError("A view cannot use a variable, whose value is one session's. Write the value into it.")
    if any(each.name == "dictionary" for each in query.tree.find_all(exp.Anonymous)):
        raise InputError("A view cannot read dictionary(), whose table it cannot follow. Use SELECT DISTINCT.")
    require_present(plan)
    if any(is_file_function(each) or each.name.endswith(SNAPSHOTS) for each in query.tree.find_all(exp.Table)):
        raise InputError("A view reads tables, and not files or a list of snapshots. For files, CREATE CATALOG.")
    used: dict[Name, set[str]] = {}
    for node in logical_views.named_tables(query.tree):
        written = Name.of(node, context.database)
        if (written.database or context.database).lower() != INFORMATION_SCHEMA:
            mention = logical_views.mention_at(node, context.user, context.described(snapshot, written))
            used.setdefault(written, set()).update(used_columns(plan.query, mention))
    sources = []
    for written, names in used.items():
        database, own_name, schema = written.database or "", written.table, context.described(snapshot, written).schema
        known = tuple(column.name for column in schema.visible_columns)
        sources.append((database, own_name, known, tuple(each.name for each in schema.columns if each.name in names)))
    database = "" if context.database == split_table_name(name)[0] else context.database
    return Derivation(text, database, (context.user.name, context.user.id), tuple(sources))


def bind_query(context: Context, snapshot: Snapshot, query: Query) -> QueryPlan:
    """As it will be bound within the view, where a star never has the hidden columns."""
    return replace(context, variables=context.variables.having({"show_hidden_columns": "false"})).bind(query, snapshot)


def named_columns(context: Context, plan: QueryPlan, given: Sequence[tuple[str, str]]) -> tuple[Column, ...]:
    found = result_types(context, plan)
    if given and len(given) != len(found):
        raise InputError(f"The query has {len(found)} columns, and {len(given)} names were given for them.")
    named = given or [(title, "") for title, _ in found]
    folded = [fold_header(name) for name, _ in named]
    if repeated := [name for at, (name, _) in enumerate(named) if folded[at] in folded[:at]]:
        raise InputError(f"Duplicate column name {repeated[0]}. Give one of them an alias.")
    pairs = zip(named, found, strict=True)
    return tuple(Column(at, name, dtype, comment=comment) for at, ((name, comment), (_, dtype)) in enumerate(pairs, 1))


def create_view(context: Context, draft: Draft, statement: CreateView) -> None:
    snapshot, name = draft.snapshot, context.full_name(statement.name)
    old = snapshot.find_table_or_view(name)
    if statement.verb == "ALTER":
        old = context.table_or_view(snapshot, statement.name)
    if old is not None and statement.if_not_exists:
        return
    if old is not None and statement.verb != "CREATE" and not old.schema.is_logical_view:
        raise InputError(f"{name} is a table, and not a view. Drop it first, or choose another name.")
    plan = bind_query(context, snapshot, statement.query)
    derivation = derive(context, snapshot, name, statement.query, statement.text, plan)
    comment = statement.comment
    if comment is None:
        comment = old.schema.comment if old and statement.verb == "ALTER" else ""
    schema = Schema(named_columns(context, plan, statement.columns), comment=comment, derivation=derivation)
    if old is None or statement.verb == "CREATE":
        if (database := split_table_name(name)[0]) != DEFAULT_DATABASE:
            snapshot.database_id(database)
        draft.add(*draft.catalog.plan_table(snapshot, name, schema, 1, None)[2])
    else:
        draft.alter(old, schema)
    # This finds a view that is now defined by way of itself, or is nested too deeply.
    logical_views.Expansion(draft.snapshot, context.lakes, context.user, context.database).expand(
        statement.query.tree.copy(), (name,)
    )
