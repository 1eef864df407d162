"""Cuts a SELECT in two: what runs on each bucket, and what then puts the buckets' results together."""

from collections.abc import Callable

from sqlglot import exp

from shoal.expressions.dialect import Template, quoted_column, template
from shoal.sql.optimizer.bucket_locality import Local, NotLocalError
from shoal.sql.planner.plan import is_aggregation, reference_to

_ABOVE = ("expressions", "having", "qualify", "windows", "order", "distinct")
_BELOW = ("from_", "joins", "where")
REPEATABLE = ("min", "max", "any_value", "bool_and", "bool_or", "bit_and", "bit_or", "bit_xor", "sum")
_TOTAL = "CAST(coalesce(sum({0}), 0) AS BIGINT)"
# Of counts {0}, means {1} and variances {2}. Raw squares would lose the variance of large values to rounding.
_SQUARES = (
    "list_sum(list_transform(list(row(CAST({0} AS DOUBLE), {1}, {2})), "
    "lambda part: part[1] * (part[3] + pow(part[2] - sum({0} * {1}) / sum({0}), 2))))"
)
_SPREADS = {"var_pop": "%s / nullif(sum({0}), 0)", "var_samp": "%s / nullif(greatest(sum({0}) - 1, 0), 0)"}
_SPREADS |= {f"stddev_{name[4:]}": f"sqrt({sql})" for name, sql in _SPREADS.items()}


def counted_distinctly(node: exp.Expr) -> list[exp.Expr] | None:
    """The arguments of a COUNT(DISTINCT ...)."""
    call = node.this if isinstance(node, exp.Filter) else node
    if not (
        isinstance(call, exp.AggFunc)
        and call.name == "count"
        and isinstance(next(iter(call.expressions), None), exp.Distinct)
    ):
        return None
    [value] = call.expressions[0].expressions
    return list(value.expressions) if isinstance(value, Template) and "THEN row({*})" in value.this else [value]


class Splitter:
    """It works on copies, so the SELECT is as it was until `finish`."""

    def __init__(self, select: exp.Select, name: str) -> None:
        self._select, self._name = select, name
        self._items: dict[exp.Expr, exp.Column] = {}
        self._above: dict[str, object] = {}
        self._group: exp.Group | None = None
        self.is_partial = False

    def _passed(self, node: exp.Expr) -> exp.Column:
        """Makes a value one of the buckets' results."""
        return self._items.setdefault(node.copy(), quoted_column(f"__{len(self._items)}", self._name)).copy()

    def _lift(self, replace: Callable[[exp.Expr], exp.Expr]) -> None:
        for key in _ABOVE:
            value = self._select.args.get(key)
            if isinstance(value, list):
                self._above[key] = [each.transform(replace) for each in value]
            elif value:
                self._above[key] = value.transform(replace)

    def after_rows(self) -> None:
        """The buckets join and filter. All else waits for their rows."""

        def replace(node: exp.Expr) -> exp.Expr:
            return self._passed(node) if isinstance(node, exp.Column) and node.table else node

        self._lift(replace)
        self._above["group"] = (group := self._select.args.get("group")) and group.transform(replace)

    def after_groups(self, sets: list[list[exp.Expr]], local: Local, *, is_final: bool, may_add_distinct: bool) -> None:
        """The buckets also aggregate. With `is_final`, each group lies within one bucket."""
        if len({frozenset(each) for each in sets}) < len(sets):
            raise NotLocalError("a grouping set is listed twice")
        keys = list(dict.fromkeys(each for own in sets for each in own if not isinstance(each, exp.Literal)))
        outer_keys = [self._passed(each) for each in keys]
        if len(sets) > 1:
            outer_keys += [self._passed(exp.Anonymous(this="grouping", expressions=[each.copy()])) for each in keys]

        def replace(node: exp.Expr) -> exp.Expr:
            if is_aggregation(node):
                return self._passed(node) if is_final else self._merged(node, local, may_add_distinct)
            if isinstance(node, exp.Anonymous) and node.name == "grouping":
                outer_keys.append(self._passed(node))
                return outer_keys[-1].copy()
            if node in keys and not isinstance(node, exp.Alias | exp.Ordered):
                return self._passed(node)
            if isinstance(node, exp.Column) and node.table:
                raise NotLocalError(f"{node.name} is neither grouped by nor aggregated")
            return node

        self._lift(replace)
        if not keys and sets != [[]]:
            raise NotLocalError("it groups by constants alone")
        if keys:
            is_plain = len(sets) == 1  # by position, since an expression may have become a constant
            self._group = (
                exp.Group(expressions=[exp.Literal.number(at + 1) for at in range(len(keys))])
                if is_plain
                else self._select.args["group"]
            )
        self.is_partial = not is_final
        having = self._above.get("having")
        if is_final and isinstance(having, exp.Having):
            self._above |= {"having": None, "where": exp.Where(this=having.this)}
        self._above["group"] = exp.Group(expressions=outer_keys) if outer_keys and not is_final else None

    def _merged(self, node: exp.Expr, local: Local, may_add_distinct: bool) -> exp.Expr:
        call = node.this if isinstance(node, exp.Filter) else node

        def part(name: str) -> exp.Column:
            own = node.copy()
            (own.this if isinstance(own, exp.Filter) else own).set("this", name)
            return self._passed(own)

        if (counted := counted_distinctly(node)) is not None:
            if not local.key_within(counted, with_nulls=False):
                names = ", ".join(each.name if reference_to(each) else "an expression" for each in counted)
                raise NotLocalError(f"COUNT(DISTINCT {names}) does not count the bucket columns")
            if not may_add_distinct:
                raise NotLocalError("local distinct is off")
            return template(_TOTAL, part("count"))
        is_plain = isinstance(call, exp.AggFunc) and not any(
            isinstance(e, exp.Distinct | exp.Order) for e in call.expressions
        )
        if is_plain and call.name in ("count", "count_if"):
            return template(_TOTAL, part(call.name))
        if is_plain and call.name in REPEATABLE:
            return template(f"{call.name}({{0}})", part(call.name))
        if is_plain and call.name == "avg":
            return template("CAST(sum({0}) AS DOUBLE) / nullif(sum({1}), 0)", part("sum"), part("count"))
        if is_plain and call.name in _SPREADS:
            return template(_SPREADS[call.name] % _SQUARES, part("count"), part("avg"), part("var_pop"))
        raise NotLocalError(f"{call.name}() cannot be put together from the buckets' results")

    def finish(self) -> exp.Select:
        """Makes the SELECT read the buckets' results, and returns the query that gives them."""
        items = [exp.alias_(node, column.name, quoted=True, copy=False) for node, column in self._items.items()]
        inner = exp.Select(
            expressions=items or [exp.alias_(exp.Literal.number(1), "__0", quoted=True)], group=self._group
        )
        for key in _BELOW:
            inner.set(key, self._select.args.pop(key, None))
        for key, value in self._above.items():
            self._select.set(key, value)
        self._select.set("from_", exp.From(this=exp.Table(this=exp.to_identifier(self._name, quoted=True))))
        return inner
