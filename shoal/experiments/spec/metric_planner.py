"""Takes a metric's SQL apart into aggregates and formulas."""

from collections.abc import Mapping, Sequence

import pyarrow as pa
from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.catalog.memory_cache import cached
from shoal.editlog.errors import InputError
from shoal.experiments.evaluation.expression import Expression
from shoal.experiments.spec import parsing
from shoal.experiments.spec.metrics import DAYS_COLUMN, SECONDS_COLUMN, Aggregate, Kind, Metric
from shoal.experiments.spec.option_values import parse_length
from shoal.experiments.spec.parsing import RATIO, SourceColumns, calls, columns_of, is_call, parse_over_events
from shoal.expressions import rows
from shoal.expressions.doris_sql import for_doris
from shoal.expressions.functions.conversions import CAST
from shoal.expressions.nodes import Call, Typed, as_call, column_names, is_modifier, quoted_column, without_modifiers
from shoal.types import arrow, dtypes

MAX_FUNNEL_STEPS = 32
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
_NUMERIC_FUNCTIONS = (
    "sum",
    "avg",
    "abs",
    "median",
    "stddev_pop",
    "stddev_samp",
    "var_pop",
    "var_samp",
    parsing.EVENT_QUANTILE,
)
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

_PICKS = {"min": Kind.MIN, "max": Kind.MAX, "first": Kind.FIRST, "last": Kind.LAST}
_SINCE = {parsing.SECONDS_SINCE: (SECONDS_COLUMN, dtypes.DOUBLE), parsing.DAYS_SINCE: (DAYS_COLUMN, dtypes.BIGINT)}

SourceTypes = tuple[tuple[str | None, tuple[tuple[str, ColumnType], ...]], ...]  # each one's name, and its columns


def parse_metrics(texts: Mapping[str, str], sources: Sequence[SourceColumns]) -> dict[str, exp.Expr]:
    if len(texts) > MAX_METRIC_COUNT:
        raise InputError(f"One run takes up to {MAX_METRIC_COUNT:,} metrics. Split these into several runs.")
    return {name: parse_over_events(text, sources, f"Metric {name}") for name, text in texts.items()}


def needs_times(tree: exp.Expr) -> bool:
    """Whether a metric depends on when events happened."""
    own = (parsing.FUNNEL, parsing.TIME_TO_FIRST, parsing.ACTIVE_DAYS, *_SINCE)
    return bool(calls(tree, *own)) or any(not each.find(exp.Order) for each in calls(tree, "first", "last"))


def numeric_columns(tree: exp.Expr, source: str | None = None) -> set[str]:
    """The columns that can only be meant as numbers, which lets a bad value in one be refused by its line."""

    def is_number(node: exp.Expr) -> bool:
        parent = node.parent
        if parent is not None and (isinstance(parent, exp.Paren) or is_call(parent, "coalesce", "ifnull", "nvl")):
            return is_number(parent)
        if isinstance(parent, _COMPARISONS):
            return bool(parent.left.is_number or parent.right.is_number)
        return isinstance(parent, exp.Mul | exp.Div | exp.Neg) or is_call(parent, *_NUMERIC_FUNCTIONS)

    return {column.name for column in columns_of(tree, source) if is_number(column)}


def _typed(tree: exp.Expr, types: Mapping[str, ColumnType], is_condition: bool) -> Typed:
    """As SQL does, but for quotients. SQL cuts ms / 3600000.0 at four places, and the mean of that would be 0."""
    tree = tree.copy()
    for quotient in list(tree.find_all(exp.Div)):
        quotient.set("expression", exp.Cast(this=quotient.expression, to=exp.DataType.build("DOUBLE")))
    typed = rows.compile_expression(tree, types, is_condition=is_condition, may_aggregate=True)
    return Typed(_without_traps(typed.node), typed.dtype)


def compile_for_run(
    tree: exp.Expr, types: Mapping[str, ColumnType], what: str, *, is_condition: bool = False
) -> Expression:
    used = {name: types[name] for name in column_names(tree)}
    try:
        node, dtype = _typed(tree, used, is_condition)
    except InputError as error:
        raise InputError(f"In {what}: {error}") from None
    return Expression(for_doris(tree), node, dtype, used, what)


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


def _all_of(*conditions: exp.Expr | None) -> exp.Expr | None:
    given = [each for each in conditions if each is not None]
    return exp.and_(*given) if given else None


def _is_every_event(node: exp.Expr) -> bool:
    return isinstance(node, exp.Star) or (isinstance(node, exp.Column) and node.name == "*")


class _Planner:
    def __init__(self, what: str, sources: SourceTypes) -> None:
        self._what = what
        self._names = [name for name, _ in sources]
        self._types = [dict(columns) | dict(_SINCE.values()) for _, columns in sources]
        self.aggregates: list[Aggregate] = []
        self._total_types: dict[str, ColumnType] = {}

    def _error(self, message: str) -> InputError:
        return InputError(f"In {self._what}, {message}")

    def formula(self, tree: exp.Expr) -> Expression:
        def replace(node: exp.Expr) -> exp.Expr:
            if is_modifier(node) or isinstance(node, exp.AggFunc):
                return self._replace_call(node)
            if isinstance(node, exp.Column):
                raise self._error(f"a user may have many values of {node.name}. Try sum({node.name}).")
            if is_call(node, *_SINCE):
                raise self._error(f"a user may have many values of {node.name}(). Try min({node.name}()).")
            return node

        if calls(tree, RATIO):
            raise self._error("ratio() must be outermost, as in ratio(sum(clicks), sum(views)).")
        if calls(tree, parsing.EVENT_QUANTILE):
            raise self._error("event_quantile() must be the whole metric, as in event_quantile(ms / 1000, 0.95).")
        return compile_for_run(tree.transform(replace), self._total_types, self._what)

    def _source(self, tree: exp.Expr) -> int:
        named = list(dict.fromkeys(column.table for column in tree.find_all(exp.Column) if column.table))
        if len(named) > 1:
            raise self._error(
                f"columns of both {named[0]} and {named[1]} are asked of one event, but an event is of one source. "
                "Keep each aggregate with its filter, each step of a funnel, and the trigger to one source."
            )
        if not named and len(self._names) > 1:
            raise self._error(
                f"say whose events are meant, as in count({self._names[0]}.*), or by a filter on one of their columns."
            )
        return self._names.index(named[0]) if named else 0

    def _row_expression(self, tree: exp.Expr | None, source: int, *, is_condition: bool = False) -> Expression | None:
        def plain(node: exp.Expr) -> exp.Expr:
            if is_call(node, *_SINCE):
                if node.expressions:
                    raise self._error(f"{node.name}() takes no arguments.")
                return quoted_column(_SINCE[node.name][0])
            if isinstance(node, exp.Column):
                return exp.Star() if node.name == "*" else quoted_column(node.name)
            return node

        if tree is None or _is_every_event(tree):
            return None
        expression = compile_for_run(tree.transform(plain), self._types[source], self._what, is_condition=is_condition)
        if expression.needs_duckdb:  # Running it on no rows finds its faults, and a type that only DuckDB knows.
            kinds = {name: arrow.data_type(dtypes.widened(dtype)) for name, dtype in expression.types.items()}
            nothing = pa.schema(kinds or {"row": pa.null()}).empty_table()
            expression.dtype = arrow.expression_type(rows.compute(expression.node, nothing, self._what).type)
        return expression

    def events(self, kind: Kind, whole: exp.Expr, value: exp.Expr | None, condition: exp.Expr | None) -> Aggregate:
        """An aggregate over the events of the source that `whole` names."""
        source = self._source(whole)
        compiled = self._row_expression(value, source)
        if value and condition and compiled and compiled.column is None and compiled.dtype.is_number:
            # A value is computed for every row, and one that the filter leaves out may overflow.
            compiled = self._row_expression(exp.case().when(condition, value), source)
        return Aggregate(kind, source, compiled, self._row_expression(condition, source, is_condition=True))

    def _split(self, node: exp.Expr) -> tuple[exp.Expr, exp.Expr | None]:
        if len(list(node.find_all(exp.AggFunc))) != 1:
            raise self._error("one aggregate is inside another. Use one, such as sum(spent).")
        return (node.this, node.expression.this) if isinstance(node, exp.Filter) else (node, None)

    def _replace_call(self, node: exp.Expr) -> exp.Expr:
        call, condition = self._split(node)
        if is_call(call, parsing.FUNNEL):
            return self._funnel(call, condition)
        if is_call(call, parsing.TIME_TO_FIRST, parsing.ACTIVE_DAYS):
            if len(call.expressions) > 1 or call.find(exp.Distinct, exp.Order):
                raise self._error(f"{call.name}() takes one condition or none, as in {call.name}(event = 'cart').")
            condition = _all_of(condition, *(each for each in call.expressions if not _is_every_event(each)))
            if call.name == parsing.ACTIVE_DAYS:
                return self._refer(self.events(Kind.ACTIVE_DAYS, node, None, condition))
            return self._refer(self.events(Kind.TIME_TO_FIRST, node, None, condition)._replace(is_zero_if_empty=False))
        is_plain = isinstance(call, exp.AggFunc) and len(call.expressions) <= 1 and not call.find(exp.Order)
        if is_plain and (total := self._by_kernels(node, call, condition)):
            return total
        aggregate = self.events(Kind.OTHER, node, node, None)
        assert aggregate.value is not None
        is_zero_if_empty = is_call(without_modifiers(node), *_ZERO_IF_EMPTY)
        return self._refer(aggregate._replace(is_zero_if_empty=is_zero_if_empty), aggregate.value.dtype)

    def _by_kernels(self, node: exp.Expr, call: exp.Expr, condition: exp.Expr | None) -> exp.Expr | None:
        """Rewrites an aggregate for the kernels. Returns None for one that they do not have."""
        value = call.expressions[0] if call.expressions else None
        if isinstance(value, exp.Distinct):
            is_counted = call.name == "count" and len(value.expressions) == 1
            return self._of_any_type(Kind.DISTINCT, node, value.expressions[0], condition) if is_counted else None
        if call.name == "ndv":
            return self._of_any_type(Kind.DISTINCT, node, value, condition)
        if call.name in _PICKS:
            return self._of_any_type(_PICKS[call.name], node, value, condition)
        if call.name in ("count_if", "bool_or"):
            count = self._refer(self.events(Kind.COUNT, node, None, _all_of(value, condition)))
            return count if call.name == "count_if" else exp.Paren(this=count > 0)
        if call.name not in ("count", "sum", "avg"):
            return None
        aggregate = self.events(Kind.COUNT, node, value, condition)
        if call.name == "count":
            return self._refer(aggregate) if aggregate.value is None or _is_storable(aggregate.value.dtype) else None
        total = self._refer(self._of_numbers(aggregate, "added up")._replace(kind=Kind.SUM))
        return total if call.name == "sum" else exp.Paren(this=exp.Div(this=total, expression=self._refer(aggregate)))

    def _of_numbers(self, aggregate: Aggregate, verb: str) -> Aggregate:
        if aggregate.value is None or not aggregate.value.dtype.is_number:
            text = aggregate.value.text if aggregate.value else "*"
            raise self._error(f"{text} is not a number, so it cannot be {verb}.")
        return aggregate

    def _of_any_type(
        self, kind: Kind, node: exp.Expr, value: exp.Expr | None, condition: exp.Expr | None
    ) -> exp.Expr | None:
        aggregate = self.events(kind, node, value, condition)
        if aggregate.value is not None and _is_storable(dtype := aggregate.value.dtype):
            is_counted = kind is Kind.DISTINCT
            return self._refer(aggregate._replace(is_zero_if_empty=is_counted), dtypes.DOUBLE if is_counted else dtype)
        if kind in (Kind.FIRST, Kind.LAST):
            raise self._error("first() and last() take a number, a text or a time.")
        return None

    def _funnel(self, call: exp.Expr, condition: exp.Expr | None) -> exp.Expr:
        steps, limit = call.expressions, None
        if steps and isinstance(interval := steps[-1], exp.Interval):
            length = f"{interval.this.name} {interval.unit.name}" if interval.unit else interval.this.name
            if not length.strip()[-1:].isalpha():
                raise self._error(f"the funnel's limit needs a unit, as in within = '{length}s' or within = '1h'.")
            steps, limit = steps[:-1], parse_length(f"In {self._what}, the funnel's limit", length)
        if not 1 <= len(steps) <= MAX_FUNNEL_STEPS or any(isinstance(each, exp.Interval) for each in steps):
            raise self._error(
                f"funnel() takes up to {MAX_FUNNEL_STEPS} conditions and then a limit or none, as in "
                "funnel(event = 'cart', event = 'pay', within = '1h')."
            )
        if condition is not None:
            raise self._error("a funnel cannot have a FILTER. Add its condition to each step.")
        counts = tuple(self.events(Kind.COUNT, step, None, step) for step in steps)
        return self._refer(Aggregate(Kind.FUNNEL, counts[0].source, steps=counts, limit=limit))

    def event_values(self, tree: exp.Expr) -> Aggregate:
        call, condition = self._split(tree)
        return self._of_numbers(self.events(Kind.COUNT, tree, call.expressions[0], condition), "ranked")

    def _refer(self, aggregate: Aggregate, dtype: ColumnType = dtypes.DOUBLE) -> exp.Expr:
        if aggregate not in self.aggregates:
            self.aggregates.append(aggregate)
        name = f"a{self.aggregates.index(aggregate)}"
        self._total_types[name] = dtypes.DOUBLE if dtype.is_number else dtype  # Totals of numbers are kept as floats.
        return quoted_column(name)


def _is_storable(dtype: ColumnType) -> bool:
    return dtype.is_number or dtype.is_text or dtype.is_time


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
            level = "0.5" if call.name == "median" else for_doris(call.expressions[-1])
            raise InputError(
                f"In metric {name}, the quantile could be over all events, or the mean of each user's own. For the "
                f"second, write avg({text}). For the first, write event_quantile({value}, {level}); and for a quantile "
                f"over users, quantile(avg({value}), {level})."
            )


def _used_types(tree: exp.Expr, sources: Sequence[tuple[str | None, Mapping[str, ColumnType]]]) -> SourceTypes:
    return tuple(
        (name, tuple({each.name: types[each.name] for each in columns_of(tree, name)}.items()))
        for name, types in sources
    )


def plan_trigger(tree: exp.Expr, sources: Sequence[tuple[str | None, Mapping[str, ColumnType]]]) -> Aggregate:
    if tree.find(exp.AggFunc):
        raise InputError("--trigger looks at one event at a time, so it cannot hold an aggregate. Give a condition.")
    return _Planner("--trigger", _used_types(tree, sources)).events(Kind.COUNT, tree, None, tree)


def plan_metric(
    name: str,
    text: str,
    tree: exp.Expr,
    sources: Sequence[tuple[str | None, Mapping[str, ColumnType]]],
    are_rows_users: bool,
) -> Metric:
    """`sources` has each one's name and columns. The plan is shared between runs, so nothing may change it."""
    return _plan_metric(name, text, tree, _used_types(tree, sources), are_rows_users)


@cached(16 << 20, lambda metric, name, text, *_: 500 * len(text))
def _plan_metric(name: str, text: str, tree: exp.Expr, sources: SourceTypes, are_rows_users: bool) -> Metric:
    planner = _Planner(f"metric {name}", sources)
    tree = tree.unnest().copy()
    if is_call(call := tree.this if isinstance(tree, exp.Filter) else tree, parsing.EVENT_QUANTILE):
        if len(call.expressions) != 2 or call.find(exp.Distinct, exp.Order):
            raise InputError(f"In metric {name}, give a value and a level, as in event_quantile(ms, 0.95).")
        return Metric(name, (planner.event_values(tree),), (), _quantile_level(name, call))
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
