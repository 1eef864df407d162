"""Rewrites a SELECT on a table as one on a view of it, or says why that would not give the same answer."""

import pyarrow as pa
from sqlglot import exp

from shoal.expressions import casts, duckdb_pool
from shoal.expressions.dialect import Template, conjuncts, for_duckdb, quoted_column, template
from shoal.expressions.functions import bitmap, registry
from shoal.sql.optimizer import time_granularity
from shoal.sql.optimizer.predicate_pushdown import is_unsteady
from shoal.sql.planner.plan import Scan, grouping_sets, is_aggregation, own_nodes
from shoal.storage.scan.rowsets import empty_rows
from shoal.storage.views import definition as r
from shoal.storage.views.definition import Recipe

_CLAUSES = ("expressions", "group", "having", "qualify", "windows", "order", "distinct")
_IDEMPOTENT = ("min", "max", "any_value", "bool_and", "bool_or", "bit_and", "bit_or")  # repeating a row changes nothing
_FIND_IN_SET, _SPLIT, _EXPLODE = (
    registry.SCALARS[name][0].sql for name in ("find_in_set", "split_by_string", "explode_split")
)
_TOTAL = "CAST(coalesce({0}, 0) AS BIGINT)"


class MismatchError(Exception):
    """The message is for EXPLAIN."""


def bare_sql(node: exp.Expr) -> str:
    """Without the table's name, as a recipe has it."""
    if isinstance(node, exp.Column):
        return duckdb_pool.quote(node.name)
    node = node.unnest().copy()
    for column in node.find_all(exp.Column):
        column.set("table", None)
    return for_duckdb(node)


def is_template(node: exp.Expr, text: str) -> bool:
    return isinstance(node, Template) and node.this == text


def exploding(select: exp.Select) -> tuple[str, exp.Expr, str] | None:
    """A lateral view's alias, list and separator, if that is all that is joined."""
    joins = select.args.get("joins") or []
    call = joins[0].this.this if len(joins) == 1 and joins[0].this.args.get("view") else None
    if joins and not (
        call and is_template(call, _EXPLODE) and call.expressions[1].is_string and call.expressions[1].name
    ):
        raise MismatchError("it has a join, or a lateral view other than explode_split")
    return call and (joins[0].this.alias, call.expressions[0], call.expressions[1].name)


def _membership(condition: exp.Expr) -> tuple[exp.Expr, str, exp.Expr] | None:
    """The list, its separator and the one item that a condition looks for."""
    node = condition.unnest()
    if is_template(node, "list_contains({0}, {1})") and is_template(split := node.expressions[0], _SPLIT):
        (listed, separator), item = split.expressions, node.expressions[1]
        return (listed, separator.name, item) if separator.is_string and item.is_string and item.name else None
    is_tested = (type(node), node.text("expression")) in ((exp.GT, "0"), (exp.NEQ, "0"), (exp.GTE, "1"))
    if is_tested and node.expression.is_int:
        node = node.this
    elif is_template(node, "TRY_CAST({0} AS BOOLEAN)"):
        node = node.expressions[0]
    else:
        return None
    if is_template(node, _FIND_IN_SET) and not node.expressions[0].find(exp.Column, exp.Query):
        return node.expressions[1], ",", node.expressions[0]
    return None


class Matcher:
    def __init__(self, select: exp.Select, scan: Scan, recipe: Recipe, names: list[str]) -> None:
        """`names` are those of the view's keys and measures."""
        self._select, self._scan, self._recipe = select, scan, recipe
        self._alias, self._tag_alias = select.args["from_"].this.alias, ""
        self._keys = {key.sql: name for key, name in zip(recipe.keys, names, strict=False)}
        self._measures = list(zip(recipe.measures, names[len(recipe.keys) :], strict=True))
        self._has_computed_keys = any(not key.sql.startswith('"') or key.sql.count('"') > 2 for key in recipe.keys)
        self.uses_bitmaps = False

    def clauses(self) -> dict[str, object]:
        """The SELECT's, as they would be on the view."""
        select, recipe = self._select, self._recipe
        nodes = list(own_nodes(select))
        if any(isinstance(each, exp.Query) and each is not select for each in nodes) or any(map(is_unsteady, nodes)):
            raise MismatchError("it has a subquery, or a random value")
        is_distinct = select.args.get("distinct") and not any(isinstance(each, exp.Window) for each in nodes)
        if recipe.is_grouped and grouping_sets(select) is None and not is_distinct:
            raise MismatchError("it does not aggregate")
        conditions = self._unfiltered(list(conjuncts(select.args.get("where"))))
        kept = [*self._pick_items(conditions), *(each.transform(self._keyed) for each in conditions)]
        clauses: dict[str, object] = {
            "joins": None,
            "where": exp.Where(this=exp.and_(*kept, copy=False)) if kept else None,
        }
        for key in _CLAUSES:
            if value := select.args.get(key):
                clauses[key] = (
                    [e.transform(self._lifted) for e in value]
                    if isinstance(value, list)
                    else value.transform(self._lifted)
                )
        return clauses

    def _own(self, name: str) -> exp.Column:
        return quoted_column(name, self._alias)

    def _sql(self, node: exp.Expr) -> str | None:
        """None unless all its columns are the table's."""
        return bare_sql(node) if all(each.table == self._alias for each in node.find_all(exp.Column)) else None

    def _unfiltered(self, conditions: list[exp.Expr]) -> list[exp.Expr]:
        texts = [self._sql(each) for each in conditions] if self._recipe.conditions else [None] * len(conditions)
        if not set(self._recipe.conditions) <= set(texts):
            raise MismatchError("it does not repeat the view's WHERE")
        return [each for each, text in zip(conditions, texts, strict=True) if text not in self._recipe.conditions]

    def _pick_items(self, conditions: list[exp.Expr]) -> list[exp.Expr]:
        """The view has a row once for each item of its list. Takes the condition that picks one out of the others."""
        wanted, lateral = (self._recipe.exploded, self._recipe.separator), exploding(self._select)
        if lateral and (self._sql(lateral[1]), lateral[2]) != wanted:
            raise MismatchError("it explodes a list that the view does not")
        if lateral or not self._recipe.exploded:
            self._tag_alias = lateral[0] if lateral else ""
            return []
        for at, condition in enumerate(conditions):
            if (found := _membership(condition)) and (self._sql(found[0]), found[1]) == wanted:
                del conditions[at]
                is_first = exp.EQ(this=self._own(r.IS_REPEAT.name), expression=exp.false())
                return [exp.EQ(this=self._own(r.TAG.name), expression=found[2].copy()), is_first]
        if any(self._sql(like.this) == wanted[0] for each in conditions for like in each.find_all(exp.Like)):
            raise MismatchError("LIKE also matches longer ids; use find_in_set")
        raise MismatchError("it does not pick one item of the list with find_in_set, so rows would count once for each")

    def _keyed(self, node: exp.Expr) -> exp.Expr:
        if isinstance(node, exp.Column):
            if not node.table:  # the name of a result
                return node
            if node.table == self._tag_alias:
                return self._own(r.TAG.name)
            if (name := self._keys.get(self._sql(node) or "")) is None:
                raise MismatchError(f"it needs {node.name}")
            return self._own(name)
        if not self._has_computed_keys or not isinstance(node, exp.Condition) or not node.find(exp.Column):
            return node
        if name := self._keys.get(self._sql(node) or ""):
            return self._own(name)
        for key in self._recipe.keys:
            column = self._scan.columns[key.of] if key.grain else None
            if column and self._sql(node) and time_granularity.needs_only(node, key.of, column, key.grain):
                truncated = self._own(self._keys[key.sql])
                as_it_was = (
                    truncated
                    if key.type == column.type.stored
                    else template(f"CAST({{0}} AS {casts.duck_type(column.type)})", truncated)
                )
                return node.transform(lambda each: as_it_was.copy() if isinstance(each, exp.Column) else each)  # noqa: B023
        return node

    def _measure(self, function: str, argument: exp.Expr | None) -> exp.Column | None:
        sql = "" if argument is None else self._sql(argument)
        return next(
            (self._own(name) for each, name in self._measures if (each.function, each.sql) == (function, sql)), None
        )

    def _lifted(self, node: exp.Expr) -> exp.Expr:
        if not self._recipe.is_grouped:
            return self._keyed(node)
        if isinstance(node, Template) and node.this in (
            bitmap.FROM,
            bitmap.UNION,
            bitmap.UNION_COUNT,
        ):
            call = node.expressions[0].this if isinstance(node.expressions[0], exp.Filter) else node.expressions[0]
            function = r.IDS if node.this == bitmap.FROM else r.UNION
            if is_aggregation(node.expressions[0]) and (column := self._measure(function, call.expressions[0])):
                self.uses_bitmaps = True
                united = bitmap.UNION if function == r.IDS else node.this
                return template(united, self._call("list", column, node.expressions[0]))
        return self._aggregate(node) if is_aggregation(node) else self._keyed(node)

    def _call(self, name: str, argument: exp.Expr, like: exp.Expr) -> exp.Expr:
        """With the FILTER of `like`."""
        call = exp.AnonymousAggFunc(this=name, expressions=[argument])
        return (
            exp.Filter(this=call, expression=like.expression.transform(self._keyed))
            if isinstance(like, exp.Filter)
            else call
        )

    def _aggregate(self, node: exp.Expr) -> exp.Expr:
        call = node.this if isinstance(node, exp.Filter) else node
        if not isinstance(call, exp.AggFunc):
            raise MismatchError("it has an aggregate that a view cannot serve")
        [first, *others] = call.expressions or [exp.Star()]
        if call.name == "count" and isinstance(first, exp.Distinct):
            sql = self._sql(first.expressions[0])
            for each, name in self._measures:
                if each.function in (r.DISTINCT, r.IDS) and sql in (each.sql, each.of):
                    self.uses_bitmaps = True
                    return template(bitmap.UNION_COUNT, self._call("list", self._own(name), node))
        if call.name in (r.MIN, r.MAX) and not others and (column := self._measure(call.name, first)):
            return self._call(call.name, column, node)
        if isinstance(first, exp.Distinct) or call.name in _IDEMPOTENT:
            return node.transform(self._keyed)
        if call.name in (r.SUM, r.COUNT):
            return self._sum(first, node) if call.name == r.SUM else self._count(first, node)
        if call.name == "avg":
            return template("CAST({0} AS DOUBLE) / nullif({1}, 0)", self._sum(first, node), self._count(first, node))
        if call.name == "count_if":
            return self._sum(template("CAST({0} AS TINYINT)", first.copy()), node)
        raise MismatchError(f"{call.name}() cannot be put together from a view's rows")

    def _row_count(self) -> exp.Column:
        if (column := self._measure(r.COUNT, None)) is None:
            raise MismatchError("it counts rows, which a table that merges them has fewer of")
        return column

    def _count(self, argument: exp.Expr, like: exp.Expr) -> exp.Expr:
        counts: exp.Expr | None = self._row_count() if argument.is_star else self._measure(r.COUNT, argument)
        if counts is None and (column := self._scan.columns.get(argument.name)) and isinstance(argument, exp.Column):
            counts = None if column.is_nullable or argument.table != self._alias else self._row_count()
        counts = counts or template(
            "CASE WHEN {0} IS NOT NULL THEN {1} END", argument.transform(self._keyed), self._row_count()
        )
        return template(_TOTAL, self._call("sum", counts, like))

    def _sum(self, argument: exp.Expr, like: exp.Expr) -> exp.Expr:
        if column := self._measure(r.SUM, argument):
            return self._call("sum", column, like)
        value = argument.transform(self._keyed)  # a dimension, which counts once for each of its rows
        columns = [c._replace(name=name) for c, name in zip(self._recipe.key_columns, self._keys.values(), strict=True)]
        kind = duckdb_pool.query(
            f"SELECT {bare_sql(value)} FROM input", empty_rows([r.TAG, *columns]), "a sum"
        ).schema.types[0]
        wide = (
            f"DECIMAL(38, {kind.scale})"
            if pa.types.is_decimal(kind)
            else "DOUBLE"
            if pa.types.is_floating(kind)
            else "HUGEINT"
        )
        return self._call("sum", template(f"CAST({{0}} AS {wide}) * {{1}}", value, self._row_count()), like)
