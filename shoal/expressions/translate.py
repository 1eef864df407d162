"""Rewrites one expression so that DuckDB gives Doris's answer. Whatever it does not know is refused.

It works from the leaves up, and carries each value's kind along, since that is what the differences depend on.
"""

from collections.abc import Callable, Mapping

from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.editlog.errors import InputError
from shoal.expressions import casts, operators
from shoal.expressions.dialect import DIALECT, blaming, template
from shoal.expressions.functions import registry
from shoal.expressions.functions.resolve import Calls
from shoal.expressions.operators import Typed, applied, comparable, to_truth, unified
from shoal.types import dtypes

MAX_DEPTH = 150
_ARITHMETIC: dict[type, str] = {exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Div: "/", exp.Mod: "%", exp.IntDiv: "DIV"}
_BITWISE: dict[type, str] = {exp.BitwiseAnd: "{0} & {1}", exp.BitwiseOr: "{0} | {1}", exp.BitwiseXor: "xor({0}, {1})"}
_BITWISE |= {exp.BitwiseLeftShift: "{0} << {1}", exp.BitwiseRightShift: "{0} >> {1}", exp.BitwiseNot: "~{0}"}
_COMPARISONS = (exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.NullSafeEQ, exp.NullSafeNEQ)
_CLOTHES = (exp.Window, exp.Filter, exp.WithinGroup, exp.IgnoreNulls, exp.RespectNulls)
# Syntax that means the same in both, once its parts have been rewritten.
_PLAIN = (
    exp.Array, exp.Bracket, exp.Distinct, exp.Dot, exp.Identifier, exp.Lambda, exp.Order, exp.Ordered, exp.PropertyEQ,
    exp.Slice, exp.Star, exp.Struct, exp.Tuple, exp.WindowSpec,
)  # fmt: skip
_TYPE_NAMES = {"INT128": "LARGEINT", "UBIGINT": "LARGEINT", "TIMESTAMPTZ": "DATETIME"}
_EXTRACTED = {"dow": "dayofweek", "doy": "dayofyear"}


class Meaning:
    def __init__(
        self,
        calls: Calls,
        sql: str,
        column_kind: Callable[[exp.Column], ColumnType],
        query_kinds: Callable[[exp.Expr], list[ColumnType]] | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """`query_kinds` rewrites a subquery in place, and returns the kinds of its columns."""
        self._calls, self._sql, self._column_kind, self._query_kinds = calls, sql, column_kind, query_kinds
        self._variables, self._depth = variables or {}, 0

    def __call__(self, node: exp.Expr) -> Typed:
        """The result takes over the node's parts."""
        self._depth += 1
        try:
            if self._depth > MAX_DEPTH:
                raise InputError("An expression is nested too deeply. Compute its parts in a subquery.")
            return self._rewrite(node)
        except InputError as error:
            if "\n" in str(error):
                raise
            raise blaming(node, self._sql, str(error)) from None
        finally:
            self._depth -= 1

    def condition(self, node: exp.Expr) -> exp.Expr:
        return to_truth(self(node)).node

    def _rewrite(self, node: exp.Expr) -> Typed:
        if isinstance(node, exp.Column):
            return Typed(node, self._column_kind(node))
        if isinstance(node, exp.Literal):
            return Typed(node, dtypes.STRING) if node.is_string else operators.number_literal(node.name)
        if isinstance(node, exp.Null | exp.Boolean):
            return Typed(node, dtypes.NULL if isinstance(node, exp.Null) else dtypes.BOOLEAN)
        if isinstance(node, exp.Paren | exp.Alias | exp.Pos):
            inner = self(node.this)
            if isinstance(node, exp.Alias):
                return Typed(_with(node, this=inner.node), inner.kind)
            is_loose = isinstance(inner.node, exp.Predicate | exp.Connector | exp.Not | exp.Escape)
            return inner._replace(node=exp.Paren(this=inner.node)) if is_loose else inner
        if isinstance(node, (*_CLOTHES, exp.AnonymousAggFunc, exp.GroupConcat)):
            return self._over_rows(node)
        if call := _as_call(node):
            return self._calls.scalar(call[0], [self(each) for each in call[1] if each is not None])
        if type(node) in _ARITHMETIC:
            return self._chain(node)
        return self._predicate(node) or self._other(node)

    def _chain(self, node: exp.Expr) -> Typed:
        """a + b + c leans left, and may be much longer than anything is deep."""
        steps = []
        while type(node) in _ARITHMETIC:
            steps.append((_ARITHMETIC[type(node)], node.expression))
            node = node.this
        result = self(node)
        for sign, operand in reversed(steps):
            result = operators.arithmetic(sign, result, self(operand))
        return result

    def _subquery(self, node: exp.Expr) -> ColumnType:
        if self._query_kinds is None:
            raise InputError("A subquery cannot stand here.")
        found = self._query_kinds(node)
        return found[0] if len(found) == 1 else dtypes.UNKNOWN

    def _predicate(self, node: exp.Expr) -> Typed | None:
        if isinstance(node, exp.And | exp.Or):
            parts = [self.condition(each) for each in list(node.flatten(unnest=False))]
            while len(parts) > 1:  # balanced, so that nothing after this recurses once for each part
                pairs = [type(node)(this=a, expression=b) for a, b in zip(parts[::2], parts[1::2], strict=False)]
                parts = pairs + parts[2 * len(pairs) :]
            node = parts[0]
        elif isinstance(node, exp.Not):
            node = exp.Not(this=exp.Paren(this=self.condition(node.this)))
        elif isinstance(node, exp.Xor):
            node = template("{0} <> {1}", self.condition(node.this), self.condition(node.expression))
        elif isinstance(node, _COMPARISONS):
            left, right = comparable([self(node.this), self(node.expression)])
            _with(node, this=_enclosed(left.node), expression=_enclosed(right.node))
        elif isinstance(node, exp.Between):
            value, low, high = comparable([self(node.args[key]) for key in ("this", "low", "high")])
            _with(node, this=_enclosed(value.node), low=low.node, high=high.node)
        elif isinstance(node, exp.In):
            self._membership(node)
        elif isinstance(node, exp.Is):
            is_truth = isinstance(node.expression, exp.Boolean)
            _with(node, this=_enclosed(self.condition(node.this) if is_truth else self(node.this).node))
        elif isinstance(node, exp.Like | exp.ILike | exp.Escape):
            like, escape = (
                (node.this, node.expression) if isinstance(node, exp.Escape) else (node, exp.Literal.string("\\"))
            )
            text, pattern = (operators.to_text(self(each)).node for each in (like.this, like.expression))
            like = _with(like, this=text, expression=pattern)
            is_plain = pattern.is_string and escape.name not in pattern.name  # DuckDB has faster ways for these
            node = like if is_plain else exp.Escape(this=like, expression=self(escape).node)
        elif isinstance(node, exp.Exists):
            self._subquery(node.this)
        else:
            return None
        return Typed(node, dtypes.BOOLEAN)

    def _membership(self, node: exp.In) -> None:
        query = node.args.get("query")
        if not query and not node.expressions:
            raise InputError("IN needs a list of values, or a subquery, in brackets.")
        value, *others = comparable([self(node.this), *map(self, [query] if query else node.expressions)])
        node.set("this", _enclosed(value.node))
        if query is None:
            node.set("expressions", [each.node for each in others])
        elif others[0].node is not query:  # its column has to be converted
            converted = others[0].node
            query.replace(exp.column("v"))
            source = exp.Subquery(
                this=query.this, alias=exp.TableAlias(this=exp.to_identifier("q"), columns=[exp.to_identifier("v")])
            )
            node.set("query", exp.Subquery(this=exp.Select(expressions=[converted]).from_(source, copy=False)))

    def _other(self, node: exp.Expr) -> Typed:
        if isinstance(node, exp.Neg):
            value = operators.to_number(self(node.this))
            if isinstance(value.node, exp.Literal):
                return Typed(exp.Neg(this=value.node), value.kind)
            return operators.arithmetic("*", value, Typed(exp.Literal.number(-1), dtypes.BIGINT))
        if type(node) in _BITWISE:
            operands = [operators.to_integer(self(each)) for each in (node.this, node.args.get("expression")) if each]
            return applied(_BITWISE[type(node)], dtypes.BIGINT, *operands)
        if isinstance(node, exp.Case | exp.If):
            return self._case(node)
        if isinstance(node, exp.Cast):
            return self._cast(self(node.this), node.to)
        if isinstance(node, exp.Interval):
            if (unit := node.text("unit").lower().removesuffix("s")) not in registry.UNITS:
                raise InputError(f"An interval's unit is one of {', '.join(registry.UNITS).upper()}.")
            return operators.interval(self(node.this), unit)
        if isinstance(node, exp.Query):
            return Typed(node, self._subquery(node))
        if isinstance(node, exp.Any | exp.All):
            self._subquery(node.this)
            return Typed(node, dtypes.UNKNOWN)
        if isinstance(node, exp.SessionParameter):
            if (text := self._variables.get(node.name.lower())) is None:
                raise InputError(f"There is no variable {node.name}. SHOW VARIABLES lists them.")
            return (
                operators.number_literal(text) if text.isdecimal() else Typed(exp.Literal.string(text), dtypes.STRING)
            )
        if isinstance(node, _PLAIN):
            self.rewrite_parts(node)
            return Typed(node, dtypes.UNKNOWN)
        raise InputError(f"{node.sql(DIALECT)[:60]} is not supported. See docs/sql.md.")

    def rewrite_parts(self, node: exp.Expr, but: str = "") -> None:
        for key, value in list(node.args.items()):
            if key != but and isinstance(value, exp.Expr):
                node.set(key, self(value).node)
            elif key != but and isinstance(value, list):
                node.set(key, [self(each).node if isinstance(each, exp.Expr) else each for each in value])

    def _case(self, node: exp.Case | exp.If) -> Typed:
        branches = [node] if isinstance(node, exp.If) else node.args["ifs"]
        otherwise = node.args.get("false" if isinstance(node, exp.If) else "default") or exp.Null()
        results, kind = unified([*(self(each.args["true"]) for each in branches), self(otherwise)])
        subject = None
        if isinstance(node, exp.Case) and node.this:
            subject, *tests = (
                each.node for each in comparable([self(node.this), *(self(each.this) for each in branches)])
            )
        else:
            tests = [self.condition(each.this) for each in branches]
        ifs = [exp.If(this=test, true=result.node) for test, result in zip(tests, results, strict=False)]
        return Typed(exp.Case(this=subject, ifs=ifs, default=results[-1].node), kind)

    def _cast(self, value: Typed, to: exp.DataType) -> Typed:
        name = to.this.name if isinstance(to.this, exp.DType) else str(to.this)
        sizes = tuple(int(each.name) for each in to.expressions if each.name.isdecimal())
        if (target := dtypes.from_sql(_TYPE_NAMES.get(name, name), sizes)) is None:
            raise InputError(f"The type {to.sql(DIALECT)} is not supported. See docs/sql.md.")
        kind = dtypes.widened(target)
        if kind.is_time and (moment := operators.to_time(value)).kind == kind == dtypes.DATE:
            return moment
        result = applied(casts.cast_sql(value.kind, target), kind, value)
        if (
            kind == dtypes.DATETIME
            and (step := 10 ** (6 - (sizes[0] if sizes else 0))) > 1
            and value.kind != dtypes.DATE
        ):
            halfway = f"(epoch_us({{0}}) + {step // 2})"
            return applied(f"make_timestamp({halfway} - ({halfway} % {step} + {step}) % {step})", kind, result)
        return applied(f"left({{0}}, {sizes[0]})", kind, result) if kind == dtypes.STRING and sizes else result

    def _over_rows(self, node: exp.Expr) -> Typed:
        clothes = []
        while isinstance(node, _CLOTHES):
            clothes.append(node)
            node = node.this
        for each in clothes:
            each.set("this", exp.Null())
            if isinstance(each, exp.Filter):
                each.expression.set("this", self.condition(each.expression.this))
            else:
                self.rewrite_parts(each, but="this")
        name, given = node.name, list(node.expressions)
        if isinstance(node, exp.GroupConcat):
            name, given = "group_concat", [node.this, *filter(None, [node.args.get("separator")])]
        elif not isinstance(node, exp.Anonymous | exp.AnonymousAggFunc):
            raise InputError("OVER and FILTER go with an aggregate or a window function.")
        order, is_distinct = None, registry.SPECIAL_AGGREGATES.get(name, ("", False))[1]
        for at, each in enumerate(given):
            if isinstance(each, exp.IgnoreNulls | exp.RespectNulls):
                clothes.append(type(each)(this=exp.Null()))
                given[at] = each = each.this
            if isinstance(each, exp.Order):
                given[at], order = each.this, [self(ordered).node for ordered in each.expressions]
        if given and isinstance(given[0], exp.Distinct):
            is_distinct, given = True, [*given[0].expressions, *given[1:]]
        given += [exp.Literal.string(",")] * (name == "group_concat" and len(given) == 1)
        is_collection = name.startswith("collect_")

        def dress(duck_name: str, arguments: list[exp.Expr]) -> exp.Expr:
            first = arguments[0].copy() if is_collection and arguments else None
            if is_distinct and arguments and not isinstance(arguments[0], exp.Distinct):
                arguments[0] = exp.Distinct(expressions=[arguments[0]])
            if order and arguments:
                arguments[-1] = exp.Order(this=arguments[-1], expressions=[each.copy() for each in order])
            call: exp.Expr = (exp.Anonymous if isinstance(node, exp.Anonymous) else exp.AnonymousAggFunc)(
                this=duck_name, expressions=arguments
            )
            if first is not None:
                call = exp.Filter(this=call, expression=exp.Where(this=template("{0} IS NOT NULL", first)))
            for each in reversed(clothes):
                call = _with(each.copy(), this=call)
            return call

        name = registry.SPECIAL_AGGREGATES.get(name, (name,))[0]
        return self._calls.over_rows(name, list(map(self, given)), dress, is_distinct=is_distinct)


def _with(node: exp.Expr, **parts: exp.Expr) -> exp.Expr:
    for key, part in parts.items():
        node.set(key, part)
    return node


def _enclosed(node: exp.Expr) -> exp.Expr:
    """DuckDB does not let comparisons follow one another."""
    return (
        exp.Paren(this=node)
        if isinstance(node, exp.Predicate | exp.Escape) and not isinstance(node, exp.Any | exp.All)
        else node
    )


def _as_call(node: exp.Expr) -> tuple[str, list[exp.Expr | None]] | None:
    """Also for the functions that have a syntax of their own."""
    if isinstance(node, exp.Anonymous):
        return node.name.lower(), list(node.expressions)
    if isinstance(node, exp.Concat):  # of texts that are written side by side
        return "concat", list(node.expressions)
    if isinstance(node, exp.Substring):
        return "substring", [node.this, node.args.get("start"), node.args.get("length")]
    if isinstance(node, exp.Trim):
        side = {"LEADING": "l", "TRAILING": "r"}.get(node.text("position").upper(), "")
        return f"{side}trim", [node.this, node.args.get("expression")]
    if isinstance(node, exp.StrPosition):
        return "locate", [node.args.get("substr"), node.this, node.args.get("position")]
    if isinstance(node, exp.Extract):
        return _EXTRACTED.get(node.name.lower(), node.name.lower()), [node.expression]
    if isinstance(node, exp.RegexpLike):
        return "regexp", [node.this, node.expression]
    if isinstance(node, exp.TsOrDsToDatetime):
        return "timestamp", [node.this]
    if isinstance(node, exp.CurrentTimestamp | exp.Localtimestamp | exp.Localtime):
        return "now", [node.args.get("this")]
    if isinstance(node, exp.CurrentUser):
        return "user", []
    return ("curdate", []) if isinstance(node, exp.CurrentDate) else None
