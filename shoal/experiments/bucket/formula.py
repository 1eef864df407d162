"""Evaluates a metric's formula for all of a bucket's users at once. NaN stands for NULL: the user is left out."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sqlglot import exp

from shoal.editlog.errors import InputError
from shoal.expressions import rows
from shoal.expressions.functions.conversions import CAST
from shoal.expressions.nodes import Call, as_call
from shoal.native.working_arrays import scratch
from shoal.types import arrow, dtypes

Floats = NDArray[np.float64]
Totals: TypeAlias = "Floats | pa.Array"  # a value for each user; Arrow where DuckDB computed other than numbers

_ARITHMETIC: dict[str, np.ufunc] = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}
_COMPARISONS: dict[type[exp.Expr], np.ufunc] = {
    exp.EQ: np.equal,
    exp.NEQ: np.not_equal,
    exp.GT: np.greater,
    exp.GTE: np.greater_equal,
    exp.LT: np.less,
    exp.LTE: np.less_equal,
}


def not_finite(what: str) -> InputError:
    return InputError(f"There is a NaN or an infinity in {what}. Correct the data, or make such values NULL.")


def as_floats(values: pa.Array, what: str) -> Floats:
    if not arrow.is_number(values.type) and values.null_count < len(values):
        raise InputError(f"The value of {what} is of type {values.type}, not a number. Compare it with something.")
    if values.null_count == len(values):
        return np.full(len(values), np.nan)
    floats: Floats = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if np.count_nonzero(~np.isfinite(floats)) > values.null_count:
        raise not_finite(what)
    return floats


def _comparison(node: exp.Expr) -> exp.Expr | None:
    """The comparison in a condition as the planner writes it, which is false where a side is NULL."""
    node = node.unnest()
    if (
        as_call(node, "coalesce")
        and node.expressions[1:] == [exp.false()]
        and type(node.expressions[0]) in _COMPARISONS
    ):
        comparison: exp.Expr = node.expressions[0]
        return comparison
    return None


def _is_native(node: exp.Expr) -> bool:
    """Whether numpy's floats give what DuckDB would. They are several times faster than a query for each bucket."""
    if comparison := _comparison(node):
        return all(map(_is_native, comparison.iter_expressions()))
    if not isinstance(node, Call):
        return isinstance(node, exp.Column) or node.is_number
    if node.name == CAST:
        return (
            node.dtype == dtypes.BIGINT
            and node.arguments[0].dtype == dtypes.BOOLEAN
            and _is_native(node.expressions[0])
        )
    is_cut_short = node.name == "/" and node.dtype.is_decimal
    return node.name in _ARITHMETIC and not is_cut_short and all(map(_is_native, node.expressions))


def evaluate(formula: exp.Expr, totals: Sequence[Totals], what: str) -> Floats:
    if isinstance(formula, exp.Column) and isinstance(bare := totals[int(formula.name[1:])], np.ndarray):
        return bare
    if _is_native(formula) and all(isinstance(each, np.ndarray) for each in totals):
        with np.errstate(all="ignore"):
            values = np.asarray(_evaluate(formula, totals), np.float64)
        if _comparison(formula) is None and np.isinf(values).any():
            raise not_finite(what)
        return np.full(len(totals[0]), values) if values.ndim == 0 else values
    columns = {f"a{index}": pa.array(each, from_pandas=True) for index, each in enumerate(totals)}
    return as_floats(rows.compute(formula, pa.table(columns), what), what)


def _evaluate(node: exp.Expr, totals: Sequence[Floats]) -> Any:
    if isinstance(node, exp.Column):
        return totals[int(node.name[1:])]
    if node.is_number:
        return np.float64(node.to_py())
    if as_call(node, CAST):
        return _evaluate(node.expressions[0], totals)
    comparison = _comparison(node)
    operands = (comparison.this, comparison.expression) if comparison else node.expressions
    left, right = (_evaluate(each, totals) for each in operands)
    operator = _COMPARISONS[type(comparison)] if comparison else _ARITHMETIC[node.name]
    result = scratch(len(totals[0]), np.float64)
    operator(left, right, out=result)
    if operator is np.divide:
        np.copyto(result, np.nan, where=right == 0)
    elif operator is np.not_equal:  # It is the only comparison that holds for NaN.
        np.copyto(result, 0, where=np.isnan(left) | np.isnan(right))
    return result
