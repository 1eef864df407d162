"""Evaluates a metric's formula for all of a bucket's users at once. NaN stands for NULL: the user is left out."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sqlglot import exp

from editlog.errors import InputError
from shoal.experiments.memory import scratch
from shoal.expressions import duck, types
from shoal.expressions.checked import to_duckdb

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
_NATIVE = (*_OPERATORS, exp.Neg, exp.Paren, exp.Column, exp.Identifier)


def not_finite(what: str) -> InputError:
    return InputError(f"There is a NaN or an infinity in {what}. Correct the data, or make such values NULL.")


def as_floats(values: pa.Array, what: str) -> Floats:
    if not types.is_number(types.type_name(values.type)) and values.null_count < len(values):
        raise InputError(f"The value of {what} is of type {values.type}, not a number. Compare it with something.")
    if values.null_count == len(values):
        return np.full(len(values), np.nan)
    floats: Floats = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if np.count_nonzero(~np.isfinite(floats)) > values.null_count:
        raise not_finite(what)
    return floats


def _is_truth_as_number(node: exp.Expr) -> bool:
    cast = node.parent if isinstance(node, exp.DataType) else node
    return isinstance(cast, exp.Cast) and cast.is_type("BIGINT") and type(cast.this.unnest()) in _COMPARISONS


def evaluate(formula: exp.Expr, totals: Sequence[Totals], what: str) -> Floats:
    if isinstance(formula, exp.Column) and isinstance(bare := totals[int(formula.name[1:])], np.ndarray):
        return bare
    is_native = all(isinstance(node, _NATIVE) or node.is_number or _is_truth_as_number(node) for node in formula.walk())
    if is_native and all(isinstance(each, np.ndarray) for each in totals):
        with np.errstate(all="ignore"):
            values = np.asarray(_evaluate(formula, totals), np.float64)
        if type(formula) not in _COMPARISONS and np.isinf(values).any():
            raise not_finite(what)
        return np.full(len(totals[0]), values) if values.ndim == 0 else values
    columns = {f"a{index}": pa.array(each, from_pandas=True) for index, each in enumerate(totals)}
    result = duck.query(f"SELECT {to_duckdb(formula)} FROM input", pa.table(columns), what)
    return as_floats(types.one_array(result[0]), what)


def _evaluate(node: exp.Expr, totals: Sequence[Floats]) -> Any:
    if isinstance(node, exp.Column):
        return totals[int(node.name[1:])]
    if isinstance(node, exp.Literal):
        return np.float64(node.name)
    left = _evaluate(node.this, totals)
    if isinstance(node, exp.Paren | exp.Neg | exp.Cast):
        return -left if isinstance(node, exp.Neg) else left
    right, result = _evaluate(node.expression, totals), scratch(len(totals[0]), np.float64)
    _OPERATORS[type(node)](left, right, out=result)
    if type(node) not in _ARITHMETIC:
        is_null = right == 0 if isinstance(node, exp.Div) else np.isnan(left) | np.isnan(right)
        if is_null.any():
            np.copyto(result, np.nan, where=is_null)
    return result
