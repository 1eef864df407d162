"""From CREATE MATERIALIZED VIEW to a recipe. Only what can be added to, a load at a time, is accepted."""

from collections.abc import Callable, Iterator

import pyarrow as pa
from sqlglot import exp

from shoal.catalog import edits
from shoal.catalog.column_type import ColumnType
from shoal.catalog.draft import Draft
from shoal.catalog.schema import Column, Schema, View, check_name
from shoal.catalog.values import Table
from shoal.editlog.errors import AlreadyExistsError, InputError
from shoal.expressions import duckdb_pool
from shoal.expressions.column_values import UNSTEADY_FUNCTIONS
from shoal.expressions.dialect import Template, conjuncts, folded, quoted_column
from shoal.expressions.functions import bitmap
from shoal.sql.context import Context
from shoal.sql.optimizer import time_granularity
from shoal.sql.optimizer.view_rewrite import MismatchError, bare_sql, exploding, is_template
from shoal.sql.parser.ast import PARTITIONS, AddView, Query
from shoal.sql.planner import bind
from shoal.sql.planner.plan import Scan, grouping_sets, is_aggregation, sources_of
from shoal.storage import key_models
from shoal.storage.dictionary import column_ids
from shoal.storage.scan.rowsets import empty_rows
from shoal.storage.views import definition as r
from shoal.storage.views.definition import Key, Measure, Recipe, recipe_of
from shoal.types import arrow, dtypes

MAX_VIEW_COUNT = 64
_WRONG_SHAPE = (
    "A materialized view is one SELECT on one table, with at most one LATERAL VIEW explode_split, "
    "and without HAVING, LIMIT, DISTINCT, grouping sets, windows or subqueries."
)


def _checked_shape(query: Query) -> None:
    tree = query.tree
    is_nested = len(list(tree.find_all(exp.Query))) > 1 or tree.find(exp.Having, exp.Limit, exp.Window, exp.Filter)
    if (
        not isinstance(tree, exp.Select)
        or is_nested
        or tree.args.get("distinct")
        or any(PARTITIONS in t.meta for t in tree.find_all(exp.Table))
    ):
        raise InputError(_WRONG_SHAPE)
    names = {each.name for each in tree.find_all(exp.Anonymous)}
    if tree.find(exp.CurrentTimestamp, exp.CurrentDate) or names & {*UNSTEADY_FUNCTIONS, "ab_group", "ab_hash"}:
        raise InputError("A materialized view cannot use the clock, random values or the assignment functions.")


class _Compiler:
    def __init__(self, scan: Scan, alias: str, dictionary_for: Callable[[str], int]) -> None:
        self._scan, self._alias, self._dictionary_for = scan, alias, dictionary_for
        self.used: dict[str, Column] = {}

    def sql(self, node: exp.Expr) -> str:
        for column in node.find_all(exp.Column):
            if column.table != self._alias or self._scan.columns[column.name] == key_models.VERSION:
                raise InputError(f"In a materialized view, {column.name} can only be grouped by as it is.")
            self.used[column.name] = self._scan.columns[column.name]
        return bare_sql(node)

    def type_of(self, node: exp.Expr) -> ColumnType:
        sql = self.sql(node)
        rows = empty_rows([column._replace(name=name) for name, column in self._scan.columns.items()])
        kind = duckdb_pool.query(f"SELECT {sql} FROM input", rows, "the view").schema.types[0]
        if (
            name := dtypes.BITMAP if kind == pa.binary() else None if kind == pa.uint64() else arrow.column_type(kind)
        ) is None:
            raise InputError(
                f"A materialized view cannot hold values of the type {kind}. Cast them to text or numbers."
            )
        return name

    def is_of_key(self, node: exp.Expr) -> bool:
        """Whether merging rows leaves it as it is."""
        schema = self._scan.table.schema
        return schema.model == key_models.DUPLICATE or all(
            self._scan.columns[c.name].id in schema.sort_by for c in node.find_all(exp.Column)
        )

    def key(self, node: exp.Expr) -> Key:
        found = time_granularity.truncation(node)
        return Key(self.sql(node), self.type_of(node), *((found[0], found[1].name) if found else ()))

    def measures(self, node: exp.Expr) -> Iterator[Measure]:
        """What an aggregate is put together from."""
        [argument, *others] = node.expressions or [exp.Star()]
        is_distinct = isinstance(argument, exp.Distinct)
        argument = argument.expressions[0] if is_distinct else argument
        outer = node.parent.this if isinstance(node.parent, Template) else None
        if node.name == "list" and outer in (bitmap.UNION, bitmap.UNION_COUNT):
            self._require_mergeable(argument, key_models.BITMAP_UNION)
            yield Measure(r.UNION, self.sql(argument), dtypes.BITMAP)
        elif (node.name == "list" and outer == bitmap.FROM) or (node.name == "count" and is_distinct):
            self._require_mergeable(argument, None)
            yield self._ids(argument, is_checked=node.name == "list" or "to_bitmap()" in bare_sql(argument))
        elif node.name in (r.MIN, r.MAX) and not others:
            self._require_mergeable(argument, node.name.upper())
            yield Measure(node.name, self.sql(argument), self.type_of(argument))
        elif node.name in (r.SUM, r.COUNT, "avg") and not is_distinct:
            yield from self._totals(node.name, argument)
        else:
            raise InputError(
                f"A materialized view cannot keep {node.name}(). It keeps sum, count, min, max, avg, "
                f"count(distinct) and bitmap_union."
            )

    def _ids(self, argument: exp.Expr, *, is_checked: bool) -> Measure:
        sql = self.sql(argument)
        if is_checked:
            is_plain = is_template(argument, bitmap.INTEGER_IDS)
            return Measure(r.IDS, sql, dtypes.BITMAP, self.sql(argument.expressions[0]) if is_plain else sql)
        if (dtype := self.type_of(argument)).is_float or dtype == dtypes.BITMAP:
            raise InputError("A materialized view cannot count distinct floats. Cast them to DECIMAL.")
        if dtype.is_integer:
            return Measure(r.DISTINCT, sql, dtypes.BITMAP, sql)
        if is_template(argument, "TRY_CAST({0} AS VARCHAR)") and not self.type_of(argument.expressions[0]).is_float:
            sql = self.sql(argument.expressions[0])  # every dictionary is of text
        return Measure(r.DISTINCT, sql, dtypes.BITMAP, sql, self._dictionary_for(sql))

    def _totals(self, function: str, argument: exp.Expr) -> Iterator[Measure]:
        is_detail = self._scan.table.schema.model == key_models.DUPLICATE
        if not is_detail and (function != r.SUM or self._aggregate_of(argument) != key_models.SUM):
            raise InputError("On an AGGREGATE KEY table, a view can add up only SUM columns, and cannot count rows.")
        if function != r.COUNT:
            dtype = self.type_of(argument)
            yield Measure(
                r.SUM, self.sql(argument), dtypes.decimal(0) if dtype == dtypes.BIGINT else dtypes.widened(dtype)
            )
        is_never_null = isinstance(argument, exp.Column) and not self._scan.columns[argument.name].is_nullable
        if is_detail and not argument.is_star and not is_never_null:
            yield Measure(r.COUNT, self.sql(argument), dtypes.BIGINT)

    def _aggregate_of(self, node: exp.Expr) -> str | None:
        return self._scan.columns[node.name].aggregate if isinstance(node, exp.Column) else None

    def _require_mergeable(self, argument: exp.Expr, aggregate: str | None) -> None:
        if not self.is_of_key(argument) and not (aggregate and self._aggregate_of(argument) == aggregate):
            raise InputError(
                "On an AGGREGATE KEY table, a view aggregates a value column as the table does, and no other way."
            )


def _key_nodes(select: exp.Select, scan: Scan, tag_alias: str | None) -> list[exp.Expr]:
    """In the order that the view is sorted by."""
    sets, schema = grouping_sets(select), scan.table.schema
    named = {each.alias: each.unalias() for each in select.expressions}
    order = [each.this for each in select.args["order"].expressions] if select.args.get("order") else []
    listed = [named.get(e.name, e) if isinstance(e, exp.Column) and not e.table else e for e in order] + list(
        named.values()
    )
    nodes = listed if sets is None else [*(each for each in listed if each in sets[0]), *sets[0]]
    if sets is None and schema.model != key_models.DUPLICATE:  # its rows have to merge as the table's do
        if not all(isinstance(each, exp.Column) for each in nodes):
            raise InputError(f"On a table of the {schema.model} model, a view without GROUP BY has only plain columns.")
        alias = sources_of(select)[0].alias
        nodes += [quoted_column(folded(column.name), alias) for column in key_models.deciding_columns(schema)]
    is_tag = [isinstance(each, exp.Column) and each.table == tag_alias for each in nodes]
    if tag_alias is not None and (sets is None or not any(is_tag)):
        raise InputError("A materialized view with a LATERAL VIEW must group by the exploded item.")
    return list(
        dict.fromkeys(each for each, is_own in zip(nodes, is_tag, strict=True) if not is_own and each.find(exp.Column))
    )


def compile_view(context: Context, draft: Draft, query: Query, dictionary_for: Callable[[str], int]) -> Recipe:
    _checked_shape(query)
    plan = bind.bind(query, context, draft.snapshot)
    select, sets = plan.query, isinstance(plan.query, exp.Select) and grouping_sets(plan.query)
    if not plan.is_resolved:
        raise plan.doubt or InputError(_WRONG_SHAPE)
    assert isinstance(select, exp.Select)
    try:
        lateral, [scan] = exploding(select), plan.scans.values()
    except (MismatchError, ValueError):
        raise InputError(_WRONG_SHAPE) from None
    if sets and (len(sets) > 1 or scan.table.schema.model == key_models.UNIQUE):
        raise InputError(
            _WRONG_SHAPE if len(sets) > 1 else "A materialized view on a UNIQUE KEY table cannot aggregate."
        )
    with context.start(plan.without_rows()).results():  # whatever else is wrong with it as a query
        pass
    compiler = _Compiler(scan, sources_of(select)[0].alias, dictionary_for)
    conditions, nodes = conjuncts(select.args.get("where")), _key_nodes(select, scan, lateral[0] if lateral else None)
    keys = tuple(map(compiler.key, nodes))
    if not all(map(compiler.is_of_key, [*conditions, *(nodes if sets else ()), *(lateral[1:2] if lateral else ())])):
        raise InputError(
            f"On a table of the {scan.table.schema.model} model, a view filters and groups only by key columns."
        )
    if sets and any(key.type == dtypes.BITMAP for key in keys):
        raise InputError("A materialized view cannot group by a bitmap.")
    counted = [Measure(r.COUNT, "", dtypes.BIGINT)] * (bool(sets) and scan.table.schema.model == key_models.DUPLICATE)
    aggregates = [node for each in select.expressions for node in each.walk() if is_aggregation(node)]
    measures = tuple(dict.fromkeys([*counted, *(each for node in aggregates for each in compiler.measures(node))]))
    filters, exploded = tuple(map(compiler.sql, conditions)), (compiler.sql(lateral[1]), lateral[2]) if lateral else ()
    if not keys and not measures and not exploded:
        raise InputError("A materialized view needs a column of its table.")
    sources = tuple(
        (name, column.id) for name, column in (compiler.used or dict([next(iter(scan.columns.items()))])).items()
    )
    return Recipe(sources, filters, keys, measures, bool(sets), *exploded)


def dictionaries(schema: Schema) -> dict[str, int]:
    """By the SQL of their values."""
    return {
        each.sql: each.dictionary_id for view in schema.views for each in recipe_of(view).measures if each.dictionary_id
    }


def add_view(context: Context, draft: Draft, table: Table, clause: AddView) -> Schema:
    check_name("materialized view", clause.name)
    schema, known = table.schema, dictionaries(table.schema)
    if any(view.name == clause.name for view in schema.views):
        if clause.if_not_exists:
            return schema
        raise AlreadyExistsError(f"There is already a materialized view named {clause.name}. Choose another name.")
    if len(schema.views) >= MAX_VIEW_COUNT:
        raise InputError(f"A table has up to {MAX_VIEW_COUNT} materialized views. Drop one first.")

    def dictionary_for(sql: str) -> int:
        if sql not in known:
            known[sql] = group_id = draft.catalog.reserve_ids()
            layout = (dtypes.STRING,), column_ids.BUCKET_COUNT
            draft.add(edits.CreateGroup.of(group_id, table.database_id, f"dictionary#{group_id}", *layout))
        return known[sql]

    recipe = compile_view(context, draft, clause.query, dictionary_for)
    held = tuple(sorted({each.dictionary_id for each in recipe.measures} - {0}))
    return schema._replace(
        views=(*schema.views, View(draft.catalog.reserve_ids(), clause.name, clause.text, recipe.encode(), held))
    )
