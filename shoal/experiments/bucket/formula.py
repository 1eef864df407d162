"""Evaluates a metric's formula for all of a bucket's users at once. NaN stands for NULL: the user is left out."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sqlglot import exp

from shoal.editlog.errors import InputError
from shoal.expressions import duckdb_pool
from shoal.expressions.checked import to_duckdb
from shoal.native.working_arrays import scratch
from shoal.types import arrow

Floats = NDArray[np.float64]
Totals: TypeAlias = "Floats | pa.Array"  # a value for each user; Arrow where DuckDB computed other than numbers

_ARITHMETIC: dict[type[exp.Expr], np.ufunc] = {exp.Add: np.add, exp.Sub: np.subtract, exp.Mul: np.multiply}
_COMPARISONS: dict[type[exp.Expr], np.ufunc] = {
    exp.EQ: np.equal,
    exp.NEQ: np.not_equal,
    exp.GT: np.greater,
    exp.GTE: np.greater_equal,
    exp.LT: np.less,
    exp.LTE: np.less_equal,
}
_OPERATORS = _ARITHMETIC | _COMPARISONS | {exp.Div: np.divide}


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


def _is_comparison(node: exp.Expr) -> bool:
    """As the planner writes it: false where a side is NULL."""
    node = node.unnest()
    return isinstance(node, exp.Coalesce) and type(node.this) in _COMPARISONS and node.expressions == [exp.false()]


def _is_native(node: exp.Expr) -> bool:
    if _is_comparison(node):
        return all(map(_is_native, node.unnest().this.iter_expressions()))
    if isinstance(node, exp.Cast):
        return node.is_type("BIGINT") and _is_comparison(node.this) and _is_native(node.this)
    if isinstance(node, (*_ARITHMETIC, exp.Div, exp.Neg, exp.Paren)):
        return all(map(_is_native, node.iter_expressions()))
    return isinstance(node, exp.Column) or (isinstance(node, exp.Literal) and node.is_number)


def evaluate(formula: exp.Expr, totals: Sequence[Totals], what: str) -> Floats:
    if isinstance(formula, exp.Column) and isinstance(bare := totals[int(formula.name[1:])], np.ndarray):
        return bare
    if _is_native(formula) and all(isinstance(each, np.ndarray) for each in totals):
        with np.errstate(all="ignore"):
            values = np.asarray(_evaluate(formula, totals), np.float64)
        if not _is_comparison(formula) and np.isinf(values).any():
            raise not_finite(what)
        return np.full(len(totals[0]), values) if values.ndim == 0 else values
    columns = {f"a{index}": pa.array(each, from_pandas=True) for index, each in enumerate(totals)}
    result = duckdb_pool.query(f"SELECT {to_duckdb(formula)} FROM input", pa.table(columns), what)
    return as_floats(arrow.one_array(result[0]), what)


def _evaluate(node: exp.Expr, totals: Sequence[Floats]) -> Any:
    if isinstance(node, exp.Column):
        return totals[int(node.name[1:])]
    if isinstance(node, exp.Literal):
        return np.float64(node.name)
    left = _evaluate(node.this, totals)
    if isinstance(node, exp.Paren | exp.Neg | exp.Cast | exp.Coalesce):
        return -left if isinstance(node, exp.Neg) else left
    right, result = _evaluate(node.expression, totals), scratch(len(totals[0]), np.float64)
    _OPERATORS[type(node)](left, right, out=result)
    if isinstance(node, exp.Div):
        np.copyto(result, np.nan, where=right == 0)
    elif isinstance(node, exp.NEQ):  # the only comparison that holds for NaN
        np.copyto(result, 0, where=np.isnan(left) | np.isnan(right))
    return result
