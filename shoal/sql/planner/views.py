"""From a view's query to its definition. Only what can be added to, a load at a time, is accepted."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import pyarrow as pa
from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.catalog.schema import AGGREGATE, DUPLICATE, UNIQUE, Column, Schema
from shoal.editlog.errors import InputError
from shoal.expressions import rows
from shoal.expressions.dialect import fold_identifier
from shoal.expressions.doris_sql import for_doris
from shoal.expressions.functions.conversions import CAST
from shoal.expressions.functions.definition import Environment
from shoal.expressions.nodes import Typed, as_call, conjuncts, quoted_column, with_table
from shoal.expressions.translate import Translator
from shoal.sql.parser.ast import TABLE_PARTS, Query
from shoal.sql.parser.quoting import identifier
from shoal.sql.planner.plan import grouping_sets, is_aggregation, sources_of
from shoal.sql.planner.resolve import Resolved, Tables, point_at, resolve
from shoal.sql.planner.size import expanded_size
from shoal.sql.planner.supported import require_supported
from shoal.storage import key_models
from shoal.storage.scan.rowsets import empty_rows
from shoal.storage.views.definition import (
    COUNT,
    DISTINCT,
    HLL_UNION,
    MAX,
    MIN,
    SUM,
    UNION,
    Measure,
    ViewDefinition,
    ViewKey,
)
from shoal.types import arrow, dtypes

_SPELLING = "spelling"  # in a typed node's meta: the Doris's SQL that it was translated from
_WRONG_SHAPE = (
    "A materialized view is one SELECT on one table, with at most one LATERAL VIEW explode_split, "
    "and without HAVING, LIMIT, DISTINCT, grouping sets, windows or subqueries."
)


class Explosion(NamedTuple):
    alias: str
    listed: exp.Expr
    separator: str


def explosion_of(select: exp.Select) -> Explosion | None:
    """Returns a SELECT's lateral view, if that is all that it joins, and it splits text at a constant."""
    joins = select.args.get("joins") or []
    lateral = joins[0].this if len(joins) == 1 else None
    if lateral is None or not lateral.args.get("view") or not as_call(lateral.this, "explode_split"):
        return None
    listed, separator = lateral.this.expressions
    return Explosion(lateral.alias, listed, separator.name) if separator.is_string and separator.name else None


def without_text_cast(node: exp.Expr) -> exp.Expr:
    """Strips a cast to text, if a dictionary would make the same text. The two then count alike."""
    cast = as_call(node, CAST)
    if cast is None or cast.dtype != dtypes.STRING:
        return node
    [inner] = cast.arguments
    return node if inner.dtype in (dtypes.BOOLEAN, dtypes.DOUBLE, dtypes.UNKNOWN) else inner.node


class _SpellingTranslator(Translator):
    """Notes on each typed node what it was translated from, since that is what a definition stores."""

    def translate(self, node: exp.Expr) -> Typed:
        text = for_doris(with_table(node, None)) if isinstance(node, exp.Condition) else None
        typed = super().translate(node)
        if text is not None:
            typed.node.meta.setdefault(_SPELLING, text)
        return typed


def spelling_of(node: exp.Expr) -> str | None:
    """Doris's SQL for a node that `resolve_over` made. A conversion that was only implied is written out."""
    if isinstance(node, exp.Column):
        return identifier(node.name)
    if text := node.meta.get(_SPELLING):
        return str(text)
    implied = as_call(node, CAST, "to_bitmap")
    if implied is None or (inner := spelling_of(implied.expressions[0])) is None:
        return None
    return f"CAST({inner} AS {implied.dtype})" if implied.name == CAST else f"to_bitmap({inner})"


def resolve_over(query: Query, columns: Mapping[str, Column], zone: str) -> Resolved:
    """A view's query over these columns, whatever it calls their table."""
    tree, tables = query.tree.copy(), Tables()
    for node in list(tree.find_all(exp.Table)):
        point_at(node, "__table")
    tables.add_stored("__table", columns, shows_hidden=False)
    return resolve(tree, query.sql, tables, Environment(zone=zone), _SpellingTranslator)


class _Definer:
    def __init__(self, schema: Schema, alias: str, zone: str, dictionary_for: Callable[[str], int]) -> None:
        self._schema, self._alias, self._dictionary_for = schema, alias, dictionary_for
        self._columns = {fold_identifier(column.name): column for column in schema.columns}
        self._environment = Environment(zone=zone)
        self.used: dict[str, Column] = {}

    def _use(self, node: exp.Expr) -> None:
        for column in node.find_all(exp.Column):
            if column.table != self._alias:
                raise InputError(f"In a materialized view, {column.name} can only be grouped by as it is.")
            self.used[column.name] = self._columns[column.name]

    def sql(self, node: exp.Expr) -> str:
        """Returns the text to store for an expression.

        The view's rows will be computed from this text, so it is checked to mean what the query did.
        """
        self._use(node)
        text = spelling_of(node)
        types = {name: column.type for name, column in self.used.items()}
        again = rows.compile_expression(text, types, self._environment).node if text else None
        if not text or not again or with_table(again, self._alias) != node.unnest():
            raise InputError(f"A materialized view cannot keep {text or 'that expression'}. Write it in another way.")
        return text

    def type_of(self, node: exp.Expr) -> ColumnType:
        """Returns the type that DuckDB computes, which may be narrower than the expression's own."""
        self._use(node)
        nothing = empty_rows([column._replace(name=name) for name, column in self._columns.items()])
        own = rows.compute(with_table(node, None), nothing, "the view").type
        dtype = arrow.table_type(own)
        if dtype is None or own == pa.uint64():
            raise InputError(f"A materialized view cannot hold values of the type {own}. Cast them to text or numbers.")
        return dtype

    def is_of_key(self, node: exp.Expr) -> bool:
        """Whether an expression keeps its value when rows with equal keys merge."""
        if self._schema.model == DUPLICATE:
            return True
        self._use(node)
        return all(self._columns[each.name].id in self._schema.sort_by for each in node.find_all(exp.Column))

    def _column(self, node: exp.Expr) -> Column | None:
        return self._columns.get(node.name) if isinstance(node, exp.Column) else None

    def _source_id(self, node: exp.Expr) -> int:
        return column.id if (column := self._column(node)) else 0

    def key(self, node: exp.Expr) -> ViewKey:
        dtype = self.type_of(node)
        return ViewKey(self.sql(node), dtype, self._source_id(node))

    def _measure(self, function: str, node: exp.Expr, dtype: ColumnType) -> Measure:
        return Measure(function, self.sql(node), dtype, self._source_id(node))

    def measures(self, node: exp.Expr, title: str) -> Iterator[Measure]:
        """Yields the measures that an aggregate is put together from. `title` is that of its column."""
        [argument, *_] = node.expressions or [exp.Star()]
        is_distinct = isinstance(argument, exp.Distinct)
        argument = argument.expressions[0] if is_distinct else argument
        if node.name in ("bitmap_union", "bitmap_union_count"):
            self._require_mergeable(argument, key_models.BITMAP_UNION)
            yield self._measure(UNION, argument, dtypes.BITMAP)
        elif node.name == HLL_UNION:
            self._require_mergeable(argument, key_models.HLL_UNION)
            yield self._measure(HLL_UNION, argument, dtypes.HLL)
        elif node.name == "count" and is_distinct:
            self._require_mergeable(argument, None)
            yield self._distinct(argument)
        elif node.name in (MIN, MAX):
            self._require_mergeable(argument, node.name.upper())
            if not (dtype := self.type_of(argument)).has_order:
                raise InputError(f"A materialized view cannot keep {node.name}() of {dtype} values.")
            yield self._measure(node.name, argument, dtype)
        elif node.name in (SUM, COUNT, "avg") and not is_distinct:
            yield from self._totals(node.name, argument)
        else:
            raise InputError(
                f"A materialized view cannot keep {title}. It keeps sum, count, min, max, avg, "
                "count(distinct), bitmap_union and hll_union."
            )

    def _distinct(self, argument: exp.Expr) -> Measure:
        """Returns the measure for a distinct count.

        Integers are their own ids. Other values get theirs from a dictionary, by their text.
        """
        dtype = self.type_of(argument)
        if dtype.is_float or not dtype.has_order:
            raise InputError(f"A materialized view cannot count distinct {dtype} values. Cast them to DECIMAL or text.")
        if dtype.is_integer:
            return self._measure(DISTINCT, argument, dtypes.BITMAP)
        measure = self._measure(DISTINCT, without_text_cast(argument), dtypes.BITMAP)
        return measure._replace(dictionary_id=self._dictionary_for(measure.sql))

    def _totals(self, function: str, argument: exp.Expr) -> Iterator[Measure]:
        column = self._column(argument)
        is_detail = self._schema.model == DUPLICATE
        if not is_detail and not (function == SUM and column and column.aggregate == key_models.SUM):
            raise InputError("On an AGGREGATE KEY table, a view can add up only SUM columns, and cannot count rows.")
        if function != COUNT:
            dtype = self.type_of(argument)
            yield self._measure(SUM, argument, dtypes.decimal(0) if dtype == dtypes.BIGINT else dtypes.widened(dtype))
        if is_detail and not argument.is_star and (column is None or column.is_nullable):
            yield self._measure(COUNT, argument, dtypes.BIGINT)

    def _require_mergeable(self, argument: exp.Expr, aggregate: str | None) -> None:
        column = self._column(argument)
        if not self.is_of_key(argument) and not (aggregate and column and column.aggregate == aggregate):
            raise InputError(
                "On an AGGREGATE KEY table, a view aggregates a value column as the table does, and no other way."
            )


def _key_nodes(select: exp.Select, schema: Schema, tag_alias: str | None) -> list[exp.Expr]:
    """Returns the view's keys, in the order that it is sorted by."""
    sets = grouping_sets(select)
    named = {each.alias: each.unalias() for each in select.expressions}
    order = [each.this for each in select.args["order"].expressions] if select.args.get("order") else []
    listed = [named.get(each.name, each) if isinstance(each, exp.Column) and not each.table else each for each in order]
    listed += named.values()
    nodes = listed if sets is None else [*(each for each in listed if each in sets[0]), *sets[0]]
    if sets is None and schema.model != DUPLICATE:  # Its rows have to merge as the table's do.
        if schema.model == AGGREGATE and not all(isinstance(each, exp.Column) for each in nodes):
            raise InputError("On a table of the AGGREGATE model, a view without GROUP BY has only plain columns.")
        alias = sources_of(select)[0].alias
        nodes += [quoted_column(fold_identifier(column.name), alias) for column in key_models.deciding_columns(schema)]
    others = [each for each in nodes if not (isinstance(each, exp.Column) and each.table == tag_alias)]
    if tag_alias is not None and (sets is None or len(others) == len(nodes)):
        raise InputError("A materialized view with a LATERAL VIEW must group by the exploded item.")
    return list(dict.fromkeys(each for each in others if each.find(exp.Column)))


def _resolved_select(query: Query, schema: Schema, zone: str) -> tuple[exp.Select, list[str]]:
    tree = query.tree
    is_nested = len(list(tree.find_all(exp.Query))) > 1 or tree.find(exp.Having, exp.Limit, exp.Window, exp.Filter)
    is_partial = any(key in each.meta for each in tree.find_all(exp.Table) for key in TABLE_PARTS)
    if not isinstance(tree, exp.Select) or is_nested or is_partial or tree.args.get("distinct"):
        raise InputError(_WRONG_SHAPE)
    require_supported(tree, query.sql)
    select, titles, _ = resolve_over(query, {fold_identifier(column.name): column for column in schema.columns}, zone)
    assert isinstance(select, exp.Select)
    if len(grouping_sets(select) or ()) > 1 or (select.args.get("joins") and explosion_of(select) is None):
        raise InputError(_WRONG_SHAPE)
    return select, titles


def define_view(query: Query, schema: Schema, zone: str, dictionary_for: Callable[[str], int]) -> ViewDefinition:
    """`dictionary_for` gives the id of a dictionary for the values of an expression."""
    expanded_size(query.tree)
    select, titles = _resolved_select(query, schema, zone)
    explosion = explosion_of(select)
    is_grouped = grouping_sets(select) is not None
    if is_grouped and schema.model == UNIQUE:
        raise InputError("A materialized view on a UNIQUE KEY table cannot aggregate.")
    definer = _Definer(schema, sources_of(select)[0].alias, zone, dictionary_for)
    conditions = conjuncts(select.args.get("where"))
    nodes = _key_nodes(select, schema, explosion.alias if explosion else None)
    keys = tuple(map(definer.key, nodes))
    deciding = [*conditions, *(nodes if is_grouped else ()), *([explosion.listed] if explosion else ())]
    if not all(map(definer.is_of_key, deciding)):
        raise InputError(f"On a table of the {schema.model} model, a view filters and groups only by key columns.")
    if is_grouped and (unordered := [key.type for key in keys if not key.type.has_order]):
        raise InputError(f"A materialized view cannot group by {unordered[0]} values.")
    measures = [Measure(COUNT, "", dtypes.BIGINT)] if is_grouped and schema.model == DUPLICATE else []
    for item, title in zip(select.expressions, titles, strict=True):
        measures += (each for node in item.walk() if is_aggregation(node) for each in definer.measures(node, title))
    filters = tuple(map(definer.sql, conditions))
    exploded, separator = (definer.sql(explosion.listed), explosion.separator) if explosion else ("", "")
    if not keys and not measures and not exploded:
        raise InputError("A materialized view needs a column of its table.")
    # Even a view that only counts rows has to read some column.
    used = definer.used or {fold_identifier(schema.columns[0].name): schema.columns[0]}
    sources = tuple((name, column.id) for name, column in used.items())
    return ViewDefinition(sources, filters, keys, tuple(dict.fromkeys(measures)), is_grouped, exploded, separator, zone)
