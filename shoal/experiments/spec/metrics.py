"""A metric is taken apart into aggregates over one user's events, and a formula over those aggregates."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

import pyarrow as pa
from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.catalog.schema import Column
from shoal.editlog.errors import InputError
from shoal.expressions import duckdb_pool
from shoal.expressions.checked import column_names, parse_expression, to_duckdb
from shoal.storage.cache.columns import as_table
from shoal.storage.format.layout import SLOT
from shoal.types import arrow, dtypes

MAX_METRIC_COUNT = 2000
_COMPARISONS = (exp.EQ, exp.NEQ, exp.GT, exp.GTE, exp.LT, exp.LTE)
_QUANTILES = (exp.Median, exp.Quantile, exp.PercentileCont)
_NUMERIC_USES = (exp.Sum, exp.Avg, exp.Mul, exp.Div, exp.Neg, exp.Abs, exp.Median, exp.Stddev, exp.Variance)


class Kind(Enum):
    SUM = "sum"
    COUNT = "count"
    MIN = "min"
    MAX = "max"
    OTHER = "other"  # computed by DuckDB, per bucket


class Aggregate(NamedTuple):
    kind: Kind
    sql: str | None = None  # of each row's value, or for OTHER of the whole call; None for a bare column or *
    columns: tuple[Column, ...] = ()
    is_zero_if_empty: bool = True

    @property
    def value_name(self) -> str | None:
        """The column of a batch that holds this aggregate's input, once the row expressions have been added."""
        return self.sql or next((column.name for column in self.columns), None)


EVENT_COUNT = Aggregate(Kind.COUNT)


def inputs_of(aggregates: Iterable[Aggregate]) -> list[Column]:
    return list(dict.fromkeys([SLOT, *(column for aggregate in aggregates for column in aggregate.columns)]))


class Attribute(NamedTuple):
    """A column that describes users: of the assignments, or of the list of users."""

    column: Column
    is_of_users: bool


class Metric(NamedTuple):
    """In the formulas, the column a0 stands for the first aggregate, and so on."""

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


ANY_EVENT = Metric("", (EVENT_COUNT,), (exp.Coalesce(this=exp.column("a0") > 0, expressions=[exp.false()]),))


def parse_metrics(texts: Mapping[str, str], columns: Sequence[str] | None, where: str) -> dict[str, exp.Expr]:
    if len(texts) > MAX_METRIC_COUNT:
        raise InputError(f"One run takes up to {MAX_METRIC_COUNT:,} metrics. Split these into several runs.")
    return {name: parse_expression(text, columns, f"Metric {name}", where, ["ratio"]) for name, text in texts.items()}


def numeric_columns(tree: exp.Expr) -> set[str]:
    """The columns that can only be meant as numbers, which lets a bad value in one be refused by its line."""

    def is_number(node: exp.Expr) -> bool:
        parent = node.parent
        if isinstance(parent, exp.Paren | exp.Coalesce):
            return is_number(parent)
        if isinstance(parent, _COMPARISONS):
            return bool(parent.left.is_number or parent.right.is_number)
        return isinstance(parent, _NUMERIC_USES)

    return {column.name for column in tree.find_all(exp.Column) if is_number(column)}


class _Planner:
    def __init__(self, name: str, columns: Mapping[str, Column]) -> None:
        self._what, self._columns = f"metric {name}", columns
        self.aggregates: list[Aggregate] = []

    def formula(self, tree: exp.Expr) -> exp.Expr:
        def replace(node: exp.Expr) -> exp.Expr:
            if isinstance(node, exp.Filter | exp.WithinGroup | exp.AggFunc):
                return self._replace_call(node)
            if isinstance(node, exp.Column):
                raise InputError(f"In {self._what}, a user may have many values of {node.name}. Try sum({node.name}).")
            if isinstance(node, exp.Anonymous):
                raise InputError(f"In {self._what}, ratio() must be outermost, as in ratio(sum(clicks), sum(views)).")
            return node

        return tree.transform(replace)

    def _replace_call(self, node: exp.Expr) -> exp.Expr:
        if len(list(node.find_all(exp.AggFunc, exp.Anonymous))) != 1:
            raise InputError(f"In {self._what}, one aggregate is inside another. Use one, such as sum(spent).")
        call, condition = (node.this, node.expression.this) if isinstance(node, exp.Filter) else (node, None)
        value = None if isinstance(call.this, exp.Star) else call.this
        if isinstance(call, exp.CountIf):
            value, condition = None, exp.and_(*filter(None, [value, condition]))
        is_count = isinstance(call, exp.Count | exp.CountIf)
        is_plain = not isinstance(value, exp.Distinct | exp.Order) and not call.expressions
        if is_plain and (is_count or isinstance(call, exp.Sum | exp.Avg | exp.Min | exp.Max)):
            if condition is not None:
                value = exp.case().when(condition, value or exp.Literal.number(1))
            is_number = value is None or self._type_of(value).is_number
            if is_count:
                return self._add(Kind.COUNT, value)
            if is_number and isinstance(call, exp.Avg):
                return exp.paren(
                    exp.Div(this=self._add(Kind.SUM, value), expression=self._add(Kind.COUNT, value), safe=True)
                )
            if is_number:
                return self._add(Kind(call.key), value)
            if isinstance(call, exp.Sum | exp.Avg):
                raise InputError(
                    f"In {self._what}, {call.this.sql('doris')} is not a number, so it cannot be added up."
                )
        sql = to_duckdb(node)
        self._try(node)
        return self._refer(
            Aggregate(Kind.OTHER, sql, self._inputs(node), is_count or isinstance(call, exp.Sum | exp.LogicalOr))
        )

    def _inputs(self, tree: exp.Expr) -> tuple[Column, ...]:
        return tuple(self._columns[name] for name in column_names(tree))

    def _try(self, tree: exp.Expr) -> pa.DataType:
        """On no rows, which finds its faults and its type."""
        no_events = as_table([], [SLOT, *self._inputs(tree)])
        return duckdb_pool.query(f"SELECT {to_duckdb(tree)} FROM input", no_events, self._what).schema.types[0]

    def _type_of(self, value: exp.Expr) -> ColumnType:
        return (
            self._columns[value.name].type if isinstance(value, exp.Column) else arrow.expression_type(self._try(value))
        )

    def _add(self, kind: Kind, value: exp.Expr | None) -> exp.Expr:
        if value is None and kind is not Kind.COUNT:
            raise InputError(f"In {self._what}, {kind.value}() needs a column.")
        sql = None if value is None or isinstance(value, exp.Column) else f"({to_duckdb(value)})"
        columns = () if value is None else self._inputs(value)
        return self._refer(Aggregate(kind, sql, columns, kind in (Kind.SUM, Kind.COUNT)))

    def _refer(self, aggregate: Aggregate) -> exp.Expr:
        if aggregate not in self.aggregates:
            self.aggregates.append(aggregate)
        return exp.column(f"a{self.aggregates.index(aggregate)}")


def _with_numeric_truth(tree: exp.Expr, columns: Mapping[str, Column]) -> exp.Expr:
    """As in Doris, a condition is 1 or 0 in arithmetic. DuckDB needs that said."""
    tree = tree.copy()
    for operation in list(tree.find_all(exp.Add, exp.Sub, exp.Mul, exp.Div)):
        for operand in (operation.left, operation.right):
            inner = operand.unnest()
            is_flag = isinstance(inner, exp.Column) and columns[inner.name].type == dtypes.BOOLEAN
            if is_flag or isinstance(inner, exp.Predicate | exp.Connector | exp.Not):
                cast = exp.Cast(to=exp.DataType.build("BIGINT"))
                operand.replace(cast)
                cast.set("this", operand)
    return tree


def _with_false_for_missing(formula: exp.Expr) -> exp.Expr:
    """A condition on a value that a user lacks is false. As NULL it would leave out those who did not do the thing."""

    def settle(node: exp.Expr) -> exp.Expr:
        call = node.this if isinstance(node, exp.Filter) else node
        if isinstance(call, exp.Predicate | exp.Connector | exp.Not | exp.Escape):
            return exp.Coalesce(this=node.copy(), expressions=[exp.false()])
        if isinstance(call, exp.LogicalAnd):  # its totals are numbers
            return exp.Coalesce(this=node.neq(0), expressions=[exp.false()])
        if isinstance(call, exp.WithinGroup | exp.AggFunc):
            return node.copy()  # a copy is not searched further: conditions within it are on events
        return node

    return formula.transform(settle)


def _quantile_level(name: str, tree: exp.Expr) -> float | None:
    """A quantile of an aggregate is over users. A quantile of a column is an aggregate, over one user's events."""
    if not isinstance(tree, _QUANTILES) or not tree.this.find(exp.AggFunc):
        return None
    level = exp.Literal.number(0.5) if isinstance(tree, exp.Median) else tree.args.get("quantile") or tree.expression
    if not (isinstance(level, exp.Literal) and level.is_number and 0 < float(level.name) < 1):
        raise InputError(f"In metric {name}, a quantile's level is between 0 and 1, as in quantile(sum(spent), 0.9).")
    return float(level.name)


def _refuse_bare_quantile(name: str, text: str, tree: exp.Expr) -> None:
    """Most who write one mean that of all events, which the mean of users' own may be far from."""
    for call in tree.find_all(*_QUANTILES, exp.PercentileDisc):
        if not call.find_ancestor(exp.Predicate, exp.AggFunc) and not call.this.find(exp.AggFunc):
            argument = (
                call.parent.expression.expressions[0].this if isinstance(call.parent, exp.WithinGroup) else call.this
            )
            value = argument.sql("doris")
            raise InputError(
                f"In metric {name}, the quantile could be over all events, or the mean of each user's own. For the "
                f"second, write avg({text}). The first has no test here, since a user's events are not independent; "
                f"compare the share of events past a limit, as in ratio(count(*) filter (where {value} > 1000), "
                f"count({value})), or a quantile over users, as in quantile(avg({value}), 0.95)."
            )


def plan_metric(name: str, text: str, tree: exp.Expr, columns: Mapping[str, Column], *, are_rows_users: bool) -> Metric:
    planner, tree = _Planner(name, columns), _with_numeric_truth(tree.unnest(), columns)
    if are_rows_users and isinstance(tree, _QUANTILES) and not tree.this.find(exp.AggFunc):
        tree.set("this", exp.Max(this=tree.this.copy()))  # of one row, which makes the quantile one over users
    _refuse_bare_quantile(name, text, tree)
    if isinstance(tree, exp.Avg) and tree.this.find(exp.AggFunc):  # over users, as every metric is by default
        tree = tree.this.pop()
    level = _quantile_level(name, tree)
    parts = tree.expressions if isinstance(tree, exp.Anonymous) else [tree if level is None else tree.this.pop()]
    if isinstance(tree, exp.Anonymous) and len(parts) != 2:
        raise InputError(f"In metric {name}, ratio() takes two aggregates, as in ratio(sum(clicks), sum(views)).")
    formulas = tuple(planner.formula(_with_false_for_missing(part)) for part in parts)
    if not planner.aggregates:
        raise InputError(f"Metric {name} does not look at a user's events. Use an aggregate, such as count(*).")
    return Metric(name, tuple(planner.aggregates), formulas, level)
