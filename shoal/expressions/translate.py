"""From an expression as it was parsed to a typed tree with Doris's meaning. Whatever it does not know is refused.

It works from the leaves up and carries each value's type along, since the types decide which conversions are implied.
"""

from collections import ChainMap
from collections.abc import Callable, Sequence

from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.editlog.errors import InputError
from shoal.expressions.deep_stack import recursive
from shoal.expressions.dialect import DIALECT, PlacedError, blaming, written_call
from shoal.expressions.functions import conversions, operators, registry
from shoal.expressions.functions.conversions import (
    comparable,
    number_literal,
    require_order,
    sort_key,
    text_literal,
    to_truth,
    unified,
    with_choices,
)
from shoal.expressions.functions.definition import CallSite, Environment, Function, Role
from shoal.expressions.functions.nested import lambdas
from shoal.expressions.functions.nested.items import item_lambda
from shoal.expressions.functions.text import matching
from shoal.expressions.functions.text.patterns import to_like_pattern
from shoal.expressions.nodes import Typed, balanced, call, is_modifier
from shoal.expressions.type_syntax import cast_target
from shoal.expressions.variables import variable_value
from shoal.types import dtypes

MAX_DEPTH = 150
_ARITHMETIC: dict[type, str] = {exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Div: "/", exp.Mod: "%", exp.IntDiv: "DIV"}
# These operators need no more than their entries in the registry.
_OPERATORS: dict[type, str] = {
    exp.Xor: "$xor",
    exp.BitwiseAnd: "&",
    exp.BitwiseOr: "|",
    exp.BitwiseXor: "^",
    exp.BitwiseNot: "~",
    exp.BitwiseLeftShift: "<<",
    exp.BitwiseRightShift: ">>",
}
_COMPARISONS = (exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.NullSafeEQ, exp.NullSafeNEQ)
# This syntax means the same to Doris and to DuckDB, once its parts have been translated.
_PLAIN = (exp.Distinct, exp.Order, exp.Star, exp.Tuple, exp.WindowSpec)


class Translator:
    def __init__(
        self,
        environment: Environment,
        sql: str,
        column_type: Callable[[exp.Column], ColumnType],
        query_types: Callable[[exp.Expr], list[ColumnType]] | None = None,
    ) -> None:
        """`sql` is for errors to point into. `query_types` translates a subquery in place, and returns its types."""
        self._site, self._sql = CallSite(environment), sql
        self._column_type, self._query_types = column_type, query_types
        self._depth = 0
        self._scopes: list[dict[str, Typed]] = []  # the variables of the lambdas around here, the innermost last

    @recursive
    def translate(self, node: exp.Expr) -> Typed:
        """Translates a node. The result reuses the node's parts, so the node must not be used again."""
        self._depth += 1
        try:
            if self._depth > MAX_DEPTH:
                raise InputError("An expression is nested too deeply. Compute its parts in a subquery.")
            return self._rewrite(node)
        except InputError as error:
            if isinstance(error, PlacedError) or error.subject or not self._sql:
                raise
            raise blaming(node, self._sql, str(error)) from None
        finally:
            self._depth -= 1

    def condition(self, node: exp.Expr) -> exp.Expr:
        return to_truth(self.translate(node)).node

    def _rewrite(self, node: exp.Expr) -> Typed:
        if isinstance(node, exp.Column):
            return Typed(node, self._column_type(node))
        if isinstance(node, exp.Literal):
            return Typed(node, dtypes.STRING) if node.is_string else number_literal(node.name)
        if isinstance(node, exp.Null | exp.Boolean):
            return Typed(node, dtypes.NULL if isinstance(node, exp.Null) else dtypes.BOOLEAN)
        if isinstance(node, exp.Paren | exp.Alias | exp.Pos):
            inner = self.translate(node.this)
            if isinstance(node, exp.Alias):
                return Typed(_with(node, this=inner.node), inner.dtype)
            is_loose = isinstance(inner.node, exp.Predicate | exp.Connector | exp.Not | exp.Escape)
            return inner._replace(node=exp.Paren(this=inner.node)) if is_loose else inner
        if is_modifier(node) or isinstance(node, exp.AnonymousAggFunc | exp.GroupConcat):
            return self._over_rows(node)
        if written := written_call(node):
            return self._scalar(written.name, self._arguments(written.name, written.arguments))
        if type(node) in _ARITHMETIC:
            return self._chain(node)
        if type(node) in _OPERATORS:
            operands = [self.translate(each) for each in (node.this, node.args.get("expression")) if each]
            return registry.bind(registry.named(_OPERATORS[type(node)], len(operands)), self._site, operands)
        return self._predicate(node) or self._other(node)

    def _arguments(self, name: str, written: Sequence[exp.Expr]) -> list[Typed]:
        """A lambda is translated after its arrays, since its variables have the types of their items."""
        if not any(isinstance(each, exp.Lambda) for each in written) or not registry.is_shoals(name):
            registry.overloads(name)
            return [self.translate(each) for each in written]
        function, *others = written
        if name not in lambdas.NAMES or any(isinstance(each, exp.Lambda) for each in others):
            raise InputError(f"{name}() takes no lambda there. docs/types.md lists the functions that do.")
        names = [each.name.lower() for each in function.expressions]
        if len(set(names)) != len(others) or len(names) != len(others):
            raise InputError(f"The lambda of {name}() needs a variable of its own for each array that follows it.")
        arrays = [conversions.to_array(self.translate(each)) for each in others]
        variable = f"__variable{len(self._scopes)}"
        body = self._within(dict(zip(names, lambdas.items_of(variable, arrays), strict=True)), function.this)
        return [item_lambda(variable, body), *arrays]

    def _within(self, scope: dict[str, Typed], body: exp.Expr) -> Typed:
        if body.find(exp.Query):
            raise InputError("A lambda cannot hold a subquery. Select its value as a column first.")
        self._scopes.append(scope)
        try:
            return self.translate(body)
        finally:
            self._scopes.pop()

    def _bind(self, function: Function, site: CallSite, given: list[Typed]) -> Typed:
        """Addresses are text underneath, so a function that goes by order is given their keys."""
        if function.name in ("max_by", "min_by") and len(given) > 1:
            given = [given[0], sort_key(given[1]), *given[2:]]
        elif function.name in ("min", "max", "least", "greatest"):
            require_order(given)
            if any(each.dtype.is_address for each in given):
                values = comparable(given)
                extreme = registry.bind(function, site, list(map(sort_key, values)))
                return conversions.from_sort_key(extreme, values[0].dtype)
        return registry.bind(function, site, given)

    def _scalar(self, name: str, given: list[Typed]) -> Typed:
        function = registry.find(name, len(given))
        if function.role is not Role.SCALAR:
            raise InputError(f"{name}() needs OVER (...).")
        registry.require_allowed(function, name, self._site.environment)
        return self._bind(function, self._site, given)

    def _chain(self, node: exp.Expr) -> Typed:
        """Translates a chain such as a + b + c, which leans left and may be too long for recursion."""
        steps = []
        while type(node) in _ARITHMETIC:
            steps.append((_ARITHMETIC[type(node)], node.expression))
            node = node.this
        result = self.translate(node)
        for sign, operand in reversed(steps):
            result = operators.arithmetic(sign, result, self.translate(operand))
        return result

    def _subquery(self, node: exp.Expr) -> list[ColumnType]:
        if self._query_types is None:
            raise InputError("A subquery is not supported here.")
        if not isinstance(node, exp.Query):
            raise InputError("Expected a subquery in brackets.")
        return self._query_types(node)

    def _predicate(self, node: exp.Expr) -> Typed | None:
        if isinstance(node, exp.And | exp.Or):
            node = balanced(type(node), [self.condition(each) for each in list(node.flatten(unnest=False))])
        elif isinstance(node, exp.Not):
            node = exp.Not(this=exp.Paren(this=self.condition(_unwrapped(node.this))))
        elif isinstance(node, _COMPARISONS):
            is_ordering = isinstance(node, exp.LT | exp.LTE | exp.GT | exp.GTE)
            if isinstance(node.expression, exp.Any | exp.All) and isinstance(node.expression.this, exp.Query):
                left, right = self._beside_query(node.this, node.expression.this, is_ordering=is_ordering)
                right = _with(node.expression, this=right)
            else:
                left, right = self._compared([node.this, node.expression], is_ordering=is_ordering)
            _with(node, this=_enclosed(left), expression=_enclosed(right))
        elif isinstance(node, exp.Between):
            value, low, high = self._compared([node.args[key] for key in ("this", "low", "high")], is_ordering=True)
            _with(node, this=_enclosed(value), low=low, high=high)
        elif isinstance(node, exp.In):
            self._membership(node)
        elif isinstance(node, exp.Is):
            if not isinstance(node.expression, exp.Boolean | exp.Null):
                raise InputError("IS is followed by NULL, TRUE or FALSE. Put brackets around it to compute with it.")
            is_truth = isinstance(node.expression, exp.Boolean)
            _with(node, this=_enclosed(self.condition(node.this) if is_truth else self.translate(node.this).node))
        elif isinstance(node, exp.Like | exp.ILike | exp.Escape):
            like, escape = (
                (node.this, node.expression) if isinstance(node, exp.Escape) else (node, exp.Literal.string("\\"))
            )
            to_pattern = conversions.to_text if isinstance(node, exp.Escape) else to_like_pattern
            text = conversions.to_text(self.translate(like.this)).node
            pattern = to_pattern(self.translate(like.expression)).node
            like = _with(like, this=text, expression=pattern)
            is_plain = pattern.is_string and escape.name not in pattern.name  # DuckDB has faster ways for these.
            node = like if is_plain else exp.Escape(this=like, expression=self.translate(escape).node)
        elif isinstance(node, exp.Exists):
            self._subquery(node.this)
        else:
            return None
        return Typed(node, dtypes.BOOLEAN)

    def _compared(self, written: Sequence[exp.Expr], *, is_ordering: bool = False) -> list[exp.Expr]:
        """Translates values that are compared with one another. Rows such as (a, b) are compared place by place."""
        if all(isinstance(each, exp.Tuple) for each in written):
            if len({len(each.expressions) for each in written}) > 1:
                raise InputError("The rows that are compared differ in length.")
            places = zip(*(each.expressions for each in written), strict=True)
            rows = zip(*(self._compared(each, is_ordering=is_ordering) for each in places), strict=True)
            return [exp.Tuple(expressions=list(each)) for each in rows]
        return _comparable_nodes([self.translate(each) for each in written], is_ordering)

    def _beside_query(self, value: exp.Expr, query: exp.Expr, *, is_ordering: bool = False) -> list[exp.Expr]:
        """Translates a value or a row, and the subquery with whose rows it is compared."""
        values = [self.translate(each) for each in (value.expressions if isinstance(value, exp.Tuple) else [value])]
        found = self._subquery(query)
        if len(found) != len(values):
            raise InputError(f"A subquery has {len(found)} columns, in a place that takes {len(values)}.")
        columns = [Typed(exp.column(f"v{at}"), dtype) for at, dtype in enumerate(found)]
        compared = columns
        if found == [dtypes.BITMAP] and values[0].dtype != dtypes.BITMAP:  # Its ids are the values.
            compared = [call("$rows", dtypes.BIGINT, self._scalar("bitmap_to_array", columns))]
        pairs = [_comparable_nodes(pair, is_ordering) for pair in zip(values, compared, strict=True)]
        if any(pair[1] is not column.node for pair, column in zip(pairs, columns, strict=True)):
            names = [exp.to_identifier(f"v{at}") for at in range(len(columns))]
            source = exp.Subquery(this=query.unnest(), alias=exp.TableAlias(this=exp.to_identifier("q"), columns=names))
            query = exp.Subquery(this=exp.Select(expressions=[pair[1] for pair in pairs]).from_(source, copy=False))
        return [exp.Tuple(expressions=[pair[0] for pair in pairs]) if len(pairs) > 1 else pairs[0][0], query]

    def _membership(self, node: exp.In) -> None:
        if query := node.args.get("query"):
            value, query = self._beside_query(node.this, query)
            node.set("query", query)
        elif node.expressions:
            value, *others = self._compared([node.this, *node.expressions])
            node.set("expressions", others)
        else:
            raise InputError("IN needs a list of values, or a subquery, in brackets.")
        node.set("this", _enclosed(value))

    def _other(self, node: exp.Expr) -> Typed:
        if isinstance(node, exp.Neg):
            value = conversions.to_number(self.translate(node.this))
            if isinstance(value.node, exp.Literal):
                return Typed(exp.Neg(this=value.node), value.dtype)
            return operators.arithmetic("-", number_literal("0"), value)
        if isinstance(node, exp.Case | exp.If):
            return self._case(node)
        if isinstance(node, exp.Cast):
            return self._cast(self.translate(node.this), cast_target(node.to))
        if isinstance(node, exp.Match):
            value, search_string = self.translate(node.this), self.translate(node.expression)
            if any(map(registry.varies_by_row, search_string.node.walk())):
                raise registry.not_steady("A random search string")
            return matching.match(value, search_string, node.args.get("kind"), node.text("analyzer"))
        if isinstance(node, exp.Interval):
            return operators.written_interval(self.translate(node.this), node.text("unit"))
        if isinstance(node, exp.Query):
            found = self._subquery(node)
            return Typed(node, found[0] if len(found) == 1 else dtypes.UNKNOWN)
        if isinstance(node, exp.Any | exp.All):
            if isinstance(node.this, exp.Query):
                self._subquery(node.this)
            else:  # an array
                node.set("this", exp.Paren(this=self.translate(node.this).node))
            return Typed(node, dtypes.UNKNOWN)
        if isinstance(node, exp.SessionParameter | exp.Parameter):
            return variable_value(node, self._site.environment)
        if isinstance(node, exp.Identifier):
            variable = ChainMap(*self._scopes[::-1]).get(node.name.lower())
            return Typed(node, dtypes.UNKNOWN) if variable is None else Typed(variable.node.copy(), variable.dtype)
        if isinstance(node, exp.Lambda):  # of one of DuckDB's own functions
            scope = {each.name.lower(): Typed(each, dtypes.UNKNOWN) for each in node.expressions}
            return Typed(_with(node, this=self._within(scope, node.this).node), dtypes.UNKNOWN)
        if isinstance(node, exp.Dot) and isinstance(node.expression, exp.Identifier):
            return self._scalar("element_at", [self.translate(node.this), text_literal(node.expression.name)])
        if isinstance(node, exp.Ordered):
            return Typed(_with(node, this=sort_key(self.translate(node.this)).node), dtypes.UNKNOWN)
        if isinstance(node, _PLAIN):
            self.translate_parts(node)
            return Typed(node, dtypes.UNKNOWN)
        raise InputError(f"{node.sql(DIALECT)[:60]} is not supported. See docs/sql.md.")

    def translate_parts(self, node: exp.Expr, but: str = "") -> None:
        for key, value in list(node.args.items()):
            if key != but and isinstance(value, exp.Expr):
                node.set(key, self.translate(value).node)
            elif key != but and isinstance(value, list):
                node.set(key, [self.translate(each).node if isinstance(each, exp.Expr) else each for each in value])

    def _case(self, node: exp.Case | exp.If) -> Typed:
        branches = [node] if isinstance(node, exp.If) else node.args["ifs"]
        otherwise = node.args.get("false" if isinstance(node, exp.If) else "default") or exp.Null()
        results, dtype = unified([*(self.translate(each.args["true"]) for each in branches), self.translate(otherwise)])
        subject = None
        if isinstance(node, exp.Case) and node.this:
            values = [self.translate(node.this), *(self.translate(each.this) for each in branches)]
            subject, *tests = _comparable_nodes(values, is_ordering=False)
        else:
            tests = [self.condition(each.this) for each in branches]
        ifs = [exp.If(this=test, true=result.node) for test, result in zip(tests, results, strict=False)]
        return Typed(exp.Case(this=subject, ifs=ifs, default=results[-1].node), dtype)

    def _cast(self, value: Typed, target: ColumnType) -> Typed:
        """A constant date stays a constant, so that it can prune."""
        if target == dtypes.DATE and (moment := conversions.to_time(value)).dtype == dtypes.DATE:
            return moment
        return conversions.cast(value, target)

    def _over_rows(self, node: exp.Expr) -> Typed:
        """An aggregate or a window function, with whatever is written around its arguments."""
        modifiers = []
        while is_modifier(node):
            modifiers.append(node)
            node = node.this
        for each in modifiers:
            each.set("this", exp.Null())
            if isinstance(each, exp.Filter):
                each.expression.set("this", self.condition(each.expression.this))
            else:
                self.translate_parts(each, but="this")
        name, given = node.name, list(node.expressions)
        if isinstance(node, exp.GroupConcat):
            name = "group_concat"
            given = [node.this, *filter(None, [node.args.get("separator")])]
        elif (
            not isinstance(node, exp.Anonymous | exp.AnonymousAggFunc)
            or registry.overloads(name)[0].role is Role.SCALAR
        ):
            raise InputError("OVER and FILTER go with an aggregate or a window function.")
        order: list[exp.Expr] = []
        for at, each in enumerate(given):
            if isinstance(each, exp.IgnoreNulls | exp.RespectNulls):
                modifiers.append(type(each)(this=exp.Null()))
                given[at] = each = each.this
            if isinstance(each, exp.Order):
                given[at], order = each.this, [self.translate(ordered).node for ordered in each.expressions]
        is_distinct = bool(given) and isinstance(given[0], exp.Distinct)
        if is_distinct:
            given = [*given[0].expressions, *given[1:]]
        site = CallSite(self._site.environment, is_distinct, order, modifiers)
        return self._bind(registry.find(name, len(given)), site, [self.translate(each) for each in given])


def _comparable_nodes(values: Sequence[Typed], is_ordering: bool) -> list[exp.Expr]:
    if not is_ordering:
        return [each.node for each in with_choices(values)]
    require_order(values)
    return [sort_key(each).node for each in comparable(values)]


def _unwrapped(node: exp.Expr) -> exp.Expr:
    while isinstance(node, exp.Paren):
        node = node.this
    return node


def _with(node: exp.Expr, **parts: exp.Expr) -> exp.Expr:
    for key, part in parts.items():
        node.set(key, part)
    return node


def _enclosed(node: exp.Expr) -> exp.Expr:
    """Puts brackets where they are needed, since DuckDB does not let comparisons follow one another."""
    return (
        exp.Paren(this=node)
        if isinstance(node, exp.Predicate | exp.Escape) and not isinstance(node, exp.Any | exp.All)
        else node
    )
