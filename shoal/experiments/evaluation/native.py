"""Turns a typed tree into array operations, where those give what DuckDB would. NaN stands for NULL.

They are several times faster than a query for each block of rows. A part of the tree that depends on one
dictionary-coded column alone may be anything, since it is evaluated only once for each of that column's values.
"""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.expressions import rows
from shoal.expressions.functions.conversions import CAST
from shoal.expressions.nodes import Call, as_call, column_names
from shoal.storage.order.values import Values, values_of
from shoal.types import dtypes

_EXACT_LIMIT = 2**53  # From here on, neighbouring integers share a float.
_FEW_CODES = 4  # Comparing with each of so few is faster than looking every row up.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": lambda left, right: np.divide(left, np.where(right == 0, np.nan, right)),
    "abs": np.abs,
    "least": lambda *values: reduce(np.minimum, values),
    "greatest": lambda *values: reduce(np.maximum, values),
    "coalesce": lambda *values: reduce(lambda known, other: np.where(np.isnan(known), other, known), values),
}
_COMPARISONS: dict[type[exp.Expr], Callable[[Any, Any], Any]] = {
    exp.EQ: np.equal,
    exp.NEQ: lambda left, right: (left < right) | (left > right),  # numpy's would hold for NaN
    exp.GT: np.greater,
    exp.GTE: np.greater_equal,
    exp.LT: np.less,
    exp.LTE: np.less_equal,
}
_OPPOSITES: dict[type[exp.Expr], type[exp.Expr]] = {
    exp.EQ: exp.NEQ,
    exp.NEQ: exp.EQ,
    exp.GT: exp.LTE,
    exp.LTE: exp.GT,
    exp.LT: exp.GTE,
    exp.GTE: exp.LT,
}


class NotNativeError(Exception):
    """DuckDB has to evaluate the expression: always, or for these rows."""


class Inputs(Protocol):
    @property
    def row_count(self) -> int: ...

    @property
    def by_value(self) -> dict[object, tuple[pa.Array, Values]]:
        """Keeps what `ByValue` has worked out, for later rows with the same dictionary."""

    def values(self, name: str) -> Values: ...

    def arrow(self, name: str) -> pa.Array: ...


Operation = Callable[[Inputs], Any]  # It gives an array, or one value for all rows.


def has_dictionary(dtype: ColumnType) -> bool:
    return dtype.is_text or dtype.stored.is_decimal


class ByValue:
    """An expression of one dictionary-coded column."""

    def __init__(self, node: exp.Expr, what: str) -> None:
        self._node, self._what = node.unnest(), what
        [self._name] = column_names(node)

    @property
    def needs_duckdb(self) -> bool:
        return not isinstance(self._node, exp.Column) and self._listed_texts() is None

    def _listed_texts(self) -> list[str] | None:
        """The texts that the column is compared with, if that is all. This is the usual filter on a log."""
        node = self._node
        if not isinstance(node, exp.EQ | exp.NEQ | exp.In) or not isinstance(node.this, exp.Column):
            return None
        others = node.expressions if isinstance(node, exp.In) else [node.expression]
        return [each.name for each in others] if all(each.is_string for each in others) else None

    def _compute(self, dictionary: pa.Array) -> Values:
        if isinstance(self._node, exp.Column):
            return Values(np.arange(len(dictionary)), None, dictionary)
        if (texts := self._listed_texts()) is None or dictionary.type != pa.string():
            return values_of([rows.compute(self._node, pa.table({self._name: dictionary}), self._what)])
        is_listed = pc.is_in(dictionary, value_set=pa.array(texts, pa.string())).to_numpy(zero_copy_only=False)
        is_valid = np.arange(len(dictionary)) < len(dictionary) - 1
        holds = ~is_listed & is_valid if isinstance(self._node, exp.NEQ) else is_listed
        return Values(holds.view(np.int8), is_valid)

    def look_up(self, inputs: Inputs) -> tuple[Values, Any]:
        """Returns the expression's value for each code, and the rows' codes."""
        codes, _, dictionary, _ = inputs.values(self._name)
        known = inputs.by_value.get(self)
        if known is None or not known[0].equals(dictionary):
            known = inputs.by_value[self] = dictionary, self._compute(dictionary)
        return known[1], codes

    def numbers(self, inputs: Inputs) -> Any:
        by_code, codes = self.look_up(inputs)
        return _exact_floats(by_code).take(codes)

    def is_(self, wanted: bool, inputs: Inputs) -> Any:
        by_code, codes = self.look_up(inputs)
        matches = by_code.numbers != 0 if wanted else by_code.floats() == 0
        [matching] = np.nonzero(matches)
        if not 0 < len(matching) <= _FEW_CODES:
            return matches.take(codes)
        return reduce(np.logical_or, (codes == code for code in matching.tolist()))


def _exact_floats(values: Values) -> Any:
    numbers = values.numbers
    is_large = numbers.dtype == np.int64 and max(-numbers.min(initial=0), numbers.max(initial=0)) >= _EXACT_LIMIT
    if is_large or not values.is_finite:
        raise NotNativeError
    return values.floats()


def _or_false(node: exp.Expr) -> exp.Expr | None:
    """The condition within a node that makes it false where it would be NULL."""
    is_such = as_call(node, "coalesce") is not None and node.expressions[1:] == [exp.false()]
    return node.expressions[0] if is_such and node.args["gives"] == dtypes.BOOLEAN else None


def is_never_null(node: exp.Expr) -> bool:
    return _or_false(node.unnest()) is not None


class Compiler:
    """Its methods raise `NotNativeError` for a tree that needs DuckDB."""

    def __init__(self, types: Mapping[str, ColumnType], what: str) -> None:
        self._types, self._what = types, what
        self.needs_duckdb = False  # for the values of a dictionary

    def by_value(self, node: exp.Expr) -> ByValue | None:
        names = column_names(node)
        if len(names) != 1 or not has_dictionary(self._types[names[0]]):
            return None
        found = ByValue(node, self._what)
        self.needs_duckdb |= found.needs_duckdb
        return found

    def number(self, node: exp.Expr, *, may_round: bool = False) -> Operation:
        """With `may_round`, the value will only be added up as a float, so a product of decimals may be one too."""
        node = node.unnest()
        if isinstance(node, exp.Column):
            dtype, name = self._types[node.name], node.name
            if dtype.is_integer or dtype in (dtypes.DOUBLE, dtypes.BOOLEAN) or (dtype.is_decimal and may_round):
                return lambda inputs: _exact_floats(inputs.values(name))
            raise NotNativeError
        if node.is_number or isinstance(node, exp.Boolean | exp.Null):
            constant = np.float64(np.nan if isinstance(node, exp.Null) else node.to_py())
            if abs(constant) >= _EXACT_LIMIT or (node.is_number and len(node.name.lstrip("0.")) > 16):
                raise NotNativeError
            return lambda inputs: constant
        if (condition := _or_false(node)) is not None:
            return self._as_number(self.truth(condition, True), None)
        if isinstance(node, exp.Predicate | exp.Connector | exp.Not):
            return self._as_number(self.truth(node, True), self.truth(node, False))
        if isinstance(node, exp.Case) and node.this is None:
            return self._case(node, may_round)
        if isinstance(node, Call):
            return self._call(node, may_round)
        raise NotNativeError

    @staticmethod
    def _as_number(is_true: Operation, is_false: Operation | None) -> Operation:
        if is_false is None:
            return lambda inputs: np.asarray(is_true(inputs), np.float64)
        return lambda inputs: np.where(is_true(inputs), 1.0, np.where(is_false(inputs), 0.0, np.nan))

    def _case(self, node: exp.Case, may_round: bool) -> Operation:
        conditions = [self.truth(each.this, True) for each in node.args["ifs"]]
        results = [self.number(each.args["true"], may_round=may_round) for each in node.args["ifs"]]
        default = self.number(node.args.get("default") or exp.null(), may_round=may_round)

        def choose(inputs: Inputs) -> Any:
            chosen = default(inputs)
            for condition, result in zip(reversed(conditions), reversed(results), strict=True):
                chosen = np.where(condition(inputs), result(inputs), chosen)
            return chosen

        return choose

    def _call(self, node: Call, may_round: bool) -> Operation:
        is_float_or_integer = node.dtype.is_integer or node.dtype == dtypes.DOUBLE
        if (is_float_or_integer or (node.dtype.is_decimal and may_round)) and (found := self.by_value(node)):
            return found.numbers
        if node.name == CAST and (node.dtype == dtypes.DOUBLE or node.arguments[0].dtype == dtypes.BOOLEAN):
            if is_float_or_integer and node.arguments[0].dtype.is_number:
                return self.number(node.expressions[0])
            raise NotNativeError
        may_round = may_round and node.name == "*"
        if node.name not in _FUNCTIONS or not (is_float_or_integer or (node.dtype.is_decimal and may_round)):
            raise NotNativeError
        function, is_integer = _FUNCTIONS[node.name], node.dtype.is_integer
        arguments = [self.number(each, may_round=may_round) for each in node.expressions]

        def compute(inputs: Inputs) -> Any:
            result = function(*[each(inputs) for each in arguments])
            if is_integer and (np.abs(result) >= _EXACT_LIMIT).any():
                raise NotNativeError
            return result

        return compute

    def truth(self, node: exp.Expr, wanted: bool) -> Operation:
        """Marks the rows for which a condition is true, or those for which it is false. NULL is neither."""
        node = node.unnest()
        if (condition := _or_false(node)) is not None:
            holds = self.truth(condition, True)
            return holds if wanted else lambda inputs: ~holds(inputs)
        if isinstance(node, exp.Not):
            return self.truth(node.this, not wanted)
        if isinstance(node, exp.And | exp.Or):
            join = np.logical_and if isinstance(node, exp.And) == wanted else np.logical_or
            first, second = self.truth(node.left, wanted), self.truth(node.right, wanted)
            return lambda inputs: join(first(inputs), second(inputs))
        if (found := self.by_value(node)) is not None:
            return lambda inputs: found.is_(wanted, inputs)
        if type(node) in _COMPARISONS:
            compare = _COMPARISONS[type(node) if wanted else _OPPOSITES[type(node)]]
            left, right = self.number(node.this), self.number(node.expression)
            return lambda inputs: compare(left(inputs), right(inputs))
        return self._other_truth(node, wanted)

    def _other_truth(self, node: exp.Expr, wanted: bool) -> Operation:
        if isinstance(node, exp.Between) and not node.args.get("symmetric"):
            low, high = (node.args[end].copy() for end in ("low", "high"))
            above, below = (
                exp.GTE(this=node.this.copy(), expression=low),
                exp.LTE(this=node.this.copy(), expression=high),
            )
            return self.truth(exp.And(this=above, expression=below), wanted)
        if isinstance(node, exp.In) and all(each.is_number for each in node.expressions):
            tested, listed = self.number(node.this), list(map(self.number, node.expressions))

            def is_listed(inputs: Inputs) -> Any:
                values = tested(inputs)
                return np.isin(values, [each(inputs) for each in listed], invert=not wanted) & ~np.isnan(values)

            return is_listed
        if isinstance(node, exp.Is) and isinstance(node.expression, exp.Null) and not node.args.get("negate"):
            value = self.number(node.this)
            return lambda inputs: np.isnan(value(inputs)) == wanted
        if (cast := as_call(node, CAST)) is not None and cast.arguments[0].dtype.is_number:
            node = node.expressions[0]
        elif not isinstance(node, exp.Column | exp.Boolean):
            raise NotNativeError
        number, compare = self.number(node), _COMPARISONS[exp.NEQ if wanted else exp.EQ]
        return lambda inputs: compare(number(inputs), 0)
