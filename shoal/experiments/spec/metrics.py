"""A metric is taken apart into aggregates over one user's events, and a formula over those aggregates."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.catalog.memory_cache import cached
from shoal.catalog.schema import Column
from shoal.editlog.errors import InputError
from shoal.experiments.spec.parsing import RATIO, calls, is_call, parse_option
from shoal.expressions import rows
from shoal.expressions.doris_sql import for_doris
from shoal.expressions.duckdb_sql import for_duckdb
from shoal.expressions.functions.conversions import CAST
from shoal.expressions.growth import may_outgrow
from shoal.expressions.nodes import Call, as_call, column_names, is_modifier, quoted_column, without_modifiers
from shoal.storage.cache.columns import as_table
from shoal.storage.format.layout import SLOT
from shoal.types import arrow, dtypes

MAX_METRIC_COUNT = 2000
_COMPARISONS = (exp.EQ, exp.NEQ, exp.GT, exp.GTE, exp.LT, exp.LTE)
_QUANTILES = (
    "median",
    "quantile",
    "percentile",
    "percentile_cont",
    "percentile_disc",
    "quantile_cont",
    "quantile_disc",
)
_NUMERIC_FUNCTIONS = ("sum", "avg", "abs", "median", "stddev_pop", "stddev_samp", "var_pop", "var_samp")
# For a user without events these are 0, and other aggregates have no value.
_ZERO_IF_EMPTY = (
    "count",
    "count_if",
    "ndv",
    "sum",
    "multi_distinct_sum",
    "bool_or",
    "bitmap_union_count",
    "bitmap_union_int",
)


class Kind(Enum):
    SUM = "sum"
    COUNT = "count"
    MIN = "min"
    MAX = "max"
    OTHER = "other"  # computed by DuckDB, per bucket


class Aggregate(NamedTuple):
    kind: Kind
    sql: str | None = None  # DuckDB's, of each row's value or for OTHER of the whole call; None for a bare column or *
    columns: tuple[Column, ...] = ()
    is_zero_if_empty: bool = True
    text: str = ""  # what `sql` was compiled from, for messages
    is_growing: bool = False  # its values may be too large for DuckDB's limit

    @property
    def value_name(self) -> str | None:
        """The column of a batch that holds this aggregate's input, once the row expressions have been added."""
        return self.sql or (self.columns[0].name if self.columns else None)


EVENT_COUNT = Aggregate(Kind.COUNT)


def inputs_of(aggregates: Iterable[Aggregate]) -> list[Column]:
    return list(dict.fromkeys([SLOT, *(column for aggregate in aggregates for column in aggregate.columns)]))


class Attribute(NamedTuple):
    """A column that describes users: of the assignments, or of the list of users."""

    column: Column
    is_of_users: bool


class Metric(NamedTuple):
    """The formulas are typed trees, in which the column a0 stands for the first aggregate, and so on."""

    name: str
    aggregates: tuple[Aggregate, ...]
    formulas: tuple[exp.Expr, ...]  # one, or two for a ratio of group totals
    quantile: float | None = None  # over users, in place of the mean
    covariate: tuple[Attribute, ...] = ()  # one, or two for a ratio
    looks_back: bool = False  # its covariate is its own value before assignment
    caps: Mapping[str | None, tuple[float, ...]] | None = None  # by experiment, or None for all; one for each formula

    @property
    def is_ratio(self) -> bool:
        return len(self.formulas) == 2

    def caps_in(self, experiment: str | None) -> tuple[float, ...]:
        assert self.caps is not None
        return self.caps[experiment if experiment in self.caps else None]

    @property
    def is_adjusted(self) -> bool:
        return self.looks_back or bool(self.covariate)


ANY_EVENT = Metric(
    "", (EVENT_COUNT,), (rows.compile_expression("coalesce(a0 > 0, false)", {"a0": dtypes.DOUBLE}).node,)
)


def parse_metrics(texts: Mapping[str, str], columns: Sequence[str] | None, where: str) -> dict[str, exp.Expr]:
    if len(texts) > MAX_METRIC_COUNT:
        raise InputError(f"One run takes up to {MAX_METRIC_COUNT:,} metrics. Split these into several runs.")
    return {
        name: parse_option(text, columns, f"Metric {name}", where, may_be_ratio=True) for name, text in texts.items()
    }


def numeric_columns(tree: exp.Expr) -> set[str]:
    """The columns that can only be meant as numbers, which lets a bad value in one be refused by its line."""

    def is_number(node: exp.Expr) -> bool:
        parent = node.parent
        if parent is not None and (isinstance(parent, exp.Paren) or is_call(parent, "coalesce", "ifnull", "nvl")):
            return is_number(parent)
        if isinstance(parent, _COMPARISONS):
            return bool(parent.left.is_number or parent.right.is_number)
        return isinstance(parent, exp.Mul | exp.Div | exp.Neg) or is_call(parent, *_NUMERIC_FUNCTIONS)

    return {column.name for column in tree.find_all(exp.Column) if is_number(column)}


def compile_for_run(
    tree: exp.Expr, types: Mapping[str, ColumnType], *, is_condition: bool = False, may_aggregate: bool = False
) -> exp.Expr:
    """As SQL does, but for quotients. SQL cuts ms / 3600000.0 at four places, and the mean of that would be 0."""
    tree = tree.copy()
    for quotient in list(tree.find_all(exp.Div)):
        quotient.set("expression", exp.Cast(this=quotient.expression, to=exp.DataType.build("DOUBLE")))
    typed = rows.compile_expression(tree, types, is_condition=is_condition, may_aggregate=may_aggregate)
    return _without_traps(typed.node)


def _without_traps(node: exp.Expr) -> exp.Expr:
    """Refuse the conversions that SQL implies and nobody means. In a query they show, but a mean would hide them."""
    for cast in node.find_all(Call):
        if not as_call(cast, CAST):
            continue
        given = cast.arguments[0].dtype
        if given.is_time and cast.dtype.is_number:
            raise InputError(
                "A date or a time would be taken for a number such as 20240131. Use datediff() or date_add(), or "
                "unix_timestamp() for a number."
            )
        if given.is_text and isinstance(cast.parent, exp.Or):
            raise InputError("Text would be taken for a condition, since || means OR. To join texts, use concat().")
    return node


def _aggregate(name: str, argument: exp.Expr) -> exp.Expr:
    return exp.AnonymousAggFunc(this=name, expressions=[argument])


class _Planner:
    def __init__(self, name: str, columns: Mapping[str, Column]) -> None:
        self._what, self._columns = f"metric {name}", columns
        self.aggregates: list[Aggregate] = []
        self._total_types: dict[str, ColumnType] = {}

    def formula(self, tree: exp.Expr) -> exp.Expr:
        def replace(node: exp.Expr) -> exp.Expr:
            if is_modifier(node) or isinstance(node, exp.AggFunc):
                return self._replace_call(node)
            if isinstance(node, exp.Column):
                raise InputError(f"In {self._what}, a user may have many values of {node.name}. Try sum({node.name}).")
            return node

        if calls(tree, RATIO):
            raise InputError(f"In {self._what}, ratio() must be outermost, as in ratio(sum(clicks), sum(views)).")
        return self._compile(tree.transform(replace), self._total_types)

    def _compile(self, tree: exp.Expr, types: Mapping[str, ColumnType]) -> exp.Expr:
        try:
            return compile_for_run(tree, types, may_aggregate=True)
        except InputError as error:
            raise InputError(f"In {self._what}: {error}") from None

    def _replace_call(self, node: exp.Expr) -> exp.Expr:
        if len(list(node.find_all(exp.AggFunc))) != 1:
            raise InputError(f"In {self._what}, one aggregate is inside another. Use one, such as sum(spent).")
        call, condition = (node.this, node.expression.this) if isinstance(node, exp.Filter) else (node, None)
        is_plain = len(call.expressions) <= 1 and not call.find(exp.Distinct, exp.Order)
        is_simple = is_plain and is_call(call, "count", "count_if", "sum", "avg", "min", "max")
        if is_simple and (total := self._by_kernels(call, condition)):
            return total
        aggregate, dtype = self._compiled(Kind.OTHER, node)
        is_zero_if_empty = is_call(without_modifiers(node), *_ZERO_IF_EMPTY)
        return self._refer(aggregate._replace(is_zero_if_empty=is_zero_if_empty), dtype)

    def _by_kernels(self, call: exp.Expr, condition: exp.Expr | None) -> exp.Expr | None:
        """Rewrites an aggregate for the kernels. Returns None for the least or the greatest of what are not numbers."""
        value = next((each for each in call.expressions if not isinstance(each, exp.Star)), None)
        if call.name == "count_if":
            value, condition = None, exp.and_(*filter(None, [value, condition]))
        if condition is not None:
            value = exp.case().when(condition, value or exp.Literal.number(1))
        if value is None:
            return self._refer(EVENT_COUNT)
        if isinstance(value, exp.Column):
            column = self._columns[value.name]
            count = Aggregate(Kind.COUNT, None, (column,))
            dtype = column.type
        else:
            count, dtype = self._compiled(Kind.COUNT, value)
        if call.name in ("count", "count_if"):
            return self._refer(count)
        if call.name in ("min", "max"):
            return (
                self._refer(count._replace(kind=Kind(call.name), is_zero_if_empty=False)) if dtype.is_number else None
            )
        if not dtype.is_number:
            text = for_doris(call.expressions[0])
            raise InputError(f"In {self._what}, {text} is not a number, so it cannot be added up.")
        total = self._refer(count._replace(kind=Kind.SUM))
        return total if call.name == "sum" else exp.Paren(this=exp.Div(this=total, expression=self._refer(count)))

    def _compiled(self, kind: Kind, tree: exp.Expr) -> tuple[Aggregate, ColumnType]:
        """Compiles an aggregate. Running it on no rows finds its faults, and a type that only DuckDB knows."""
        inputs = tuple(self._columns[name] for name in column_names(tree))
        node = self._compile(tree, {column.name: column.type for column in inputs})
        sql, is_growing, nothing = f"({for_duckdb(node)})", may_outgrow(node), as_table([], [SLOT, *inputs])
        [own] = rows.query(f"SELECT {sql} FROM input", nothing, self._what, is_growing=is_growing).schema.types
        return Aggregate(kind, sql, inputs, text=for_doris(tree), is_growing=is_growing), arrow.expression_type(own)

    def _refer(self, aggregate: Aggregate, dtype: ColumnType = dtypes.DOUBLE) -> exp.Expr:
        if aggregate not in self.aggregates:
            self.aggregates.append(aggregate)
        name = f"a{self.aggregates.index(aggregate)}"
        self._total_types[name] = dtypes.DOUBLE if dtype.is_number else dtype  # Totals of numbers are kept as floats.
        return quoted_column(name)


def _with_false_for_missing(formula: exp.Expr) -> exp.Expr:
    """Makes a condition false on a value that a user lacks.

    As NULL it would leave out those who did not do the thing.
    """

    def or_false(condition: exp.Expr) -> exp.Expr:
        return exp.Anonymous(this="coalesce", expressions=[condition, exp.false()])

    def settle(node: exp.Expr) -> exp.Expr:
        call = without_modifiers(node)
        if isinstance(call, exp.Predicate | exp.Connector | exp.Not | exp.Escape):
            return or_false(node.copy())
        if is_call(call, "bool_and"):  # Its totals are numbers.
            return or_false(node.neq(0))
        if isinstance(call, exp.AggFunc):
            return node.copy()  # A copy is not searched further, and conditions within it are on events.
        return node

    return formula.transform(settle)


def _is_over_users(tree: exp.Expr, *names: str) -> bool:
    """An aggregate of an aggregate is over users. One of a column is over one user's events."""
    return is_call(tree, *names) and tree.expressions[0].find(exp.AggFunc) is not None


def _quantile_level(name: str, tree: exp.Expr) -> float:
    level = exp.Literal.number(0.5) if tree.name == "median" else tree.expressions[-1]
    if not (isinstance(level, exp.Literal) and level.is_number and 0 < float(level.name) < 1):
        raise InputError(f"In metric {name}, a quantile's level is between 0 and 1, as in quantile(sum(spent), 0.9).")
    return float(level.name)


def _refuse_bare_quantile(name: str, text: str, tree: exp.Expr) -> None:
    """Refuses a quantile of each user's events.

    Most who write one mean that of all events, which may be far from it.
    """
    for call in calls(tree, *_QUANTILES):
        if not call.find_ancestor(exp.Predicate, exp.AggFunc) and not _is_over_users(call, *_QUANTILES):
            order = call.parent.expression if isinstance(call.parent, exp.WithinGroup) else None
            value = for_doris(order.expressions[0].this if order else call.expressions[0])
            raise InputError(
                f"In metric {name}, the quantile could be over all events, or the mean of each user's own. For the "
                f"second, write avg({text}). The first has no test here, since a user's events are not independent; "
                f"compare the share of events past a limit, as in ratio(count(*) filter (where {value} > 1000), "
                f"count({value})), or a quantile over users, as in quantile(avg({value}), 0.95)."
            )


@cached(16 << 20, lambda metric, name, text, tree, columns, _: 400 * len(text) + 100 * len(columns))
def plan_metric(name: str, text: str, tree: exp.Expr, columns: tuple[Column, ...], are_rows_users: bool) -> Metric:
    """The plan is shared between runs, so nothing may change its formulas."""
    planner = _Planner(name, {column.name: column for column in columns})
    tree = tree.unnest().copy()
    if are_rows_users and is_call(tree, *_QUANTILES) and not _is_over_users(tree, *_QUANTILES):
        # Each user has one row, so its greatest value is its only one.
        tree.expressions[0].replace(_aggregate("max", tree.expressions[0].copy()))
    _refuse_bare_quantile(name, text, tree)
    if _is_over_users(tree, "avg"):  # Every metric is an average over users by default.
        tree = tree.expressions[0].pop()
    level, parts = None, [tree]
    if _is_over_users(tree, *_QUANTILES):
        level = _quantile_level(name, tree)
        parts = tree.expressions[:1]
    elif is_call(tree, RATIO):
        parts = tree.expressions
        if len(parts) != 2:
            raise InputError(f"In metric {name}, ratio() takes two aggregates, as in ratio(sum(clicks), sum(views)).")
    formulas = tuple(planner.formula(_with_false_for_missing(part)) for part in parts)
    if not planner.aggregates:
        raise InputError(f"Metric {name} does not look at a user's events. Use an aggregate, such as count(*).")
    return Metric(name, tuple(planner.aggregates), formulas, level)
