"""Doris's arithmetic, where DuckDB would refuse the operands or answer otherwise. An operator's name is its sign."""

from shoal.catalog.column_type import ColumnType
from shoal.expressions.functions.conversions import text_literal, to_integer, to_number, to_time, to_truth
from shoal.expressions.functions.definition import Function, as_is
from shoal.expressions.nodes import Call, Typed, call
from shoal.types import dtypes

DIVISION_DIGITS = 4  # A decimal quotient has this many digits more than its dividend.
INTERVALS = (dtypes.DAY_INTERVAL, dtypes.TIME_INTERVAL)
_TIME_UNITS = ("microsecond", "millisecond", "second", "minute", "hour")
UNITS = (*_TIME_UNITS, "day", "week", "month", "quarter", "year")
_MAX_SCALE = 30
_WIDE_TYPES = {dtypes.BIGINT: "BIGINT", dtypes.LARGEINT: "HUGEINT", dtypes.DOUBLE: "DOUBLE"}


def interval(amount: Typed, unit: str) -> Typed:
    dtype = dtypes.TIME_INTERVAL if unit in _TIME_UNITS else dtypes.DAY_INTERVAL
    return call("$interval", dtype, to_integer(amount), text_literal(unit))


def shifted(moment: Typed, sign: str, step: Typed) -> Typed:
    moment = to_time(moment)
    is_date = moment.dtype == dtypes.DATE and step.dtype == dtypes.DAY_INTERVAL
    return call(sign, dtypes.DATE if is_date else dtypes.DATETIME, moment, step)


def divided(left: Typed, right: Typed, scale: int | None = None) -> Typed:
    """Decimals stay exact, and digits past the quotient's scale are cut off."""
    scale = left.dtype.scale + DIVISION_DIGITS if scale is None else scale
    is_exact = dtypes.common([left.dtype, right.dtype]).is_decimal and scale + right.dtype.scale <= _MAX_SCALE
    return call("/", dtypes.decimal(scale) if is_exact else dtypes.DOUBLE, left, right)


def arithmetic(sign: str, left: Typed, right: Typed) -> Typed:
    if sign in ("+", "-") and right.dtype in INTERVALS:
        return shifted(left, sign, right)
    if sign == "+" and left.dtype in INTERVALS:
        return shifted(right, sign, left)
    if dtypes.UNKNOWN in (left.dtype, right.dtype) and sign in ("+", "-", "*"):
        return call(sign, dtypes.UNKNOWN, left, right)
    left, right = to_number(left), to_number(right)
    dtype = dtypes.common([left.dtype, right.dtype])
    if sign == "/":
        return divided(left, right)
    if sign == "DIV":
        return call("//", dtype, left, right) if dtype == dtypes.BIGINT else to_integer(divided(left, right))
    if dtype.is_decimal and sign == "*":
        dtype = dtypes.decimal(left.dtype.scale + right.dtype.scale)
    return call(sign, dtype, left, right)


def _arithmetic_sql(node: Call) -> str:
    """DuckDB keeps to its operands' width, where Doris widens them."""
    first = "{0}"
    second = "nullif({1}, 0)" if node.name == "%" else "{1}"
    if node.dtype != dtypes.UNKNOWN and not node.dtype.is_time:
        wide = _WIDE_TYPES.get(node.dtype) or f"DECIMAL(38, {node.arguments[0].dtype.scale})"
        first = f"CAST({{0}} AS {wide})"
    sql = f"{first} {node.name} {second}"
    return f"CAST({sql} AS DATE)" if node.dtype == dtypes.DATE else sql


def _unscaled(place: int, dtype: ColumnType) -> str:
    return f"CAST(CAST({{{place}}} AS DECIMAL(38, {dtype.scale})) * {10**dtype.scale} AS HUGEINT)"


def _division_sql(node: Call) -> str:
    """DuckDB would divide decimals as floats, so they are divided as integers."""
    if not node.dtype.is_decimal:
        return "CAST({0} AS DOUBLE) / nullif({1}, 0)"
    left, right = (each.dtype for each in node.arguments)
    factor = 10 ** (node.dtype.scale - left.scale + right.scale)
    quotient = f"{_unscaled(0, left)} * {factor} // nullif({_unscaled(1, right)}, 0)"
    return f"CAST({quotient} AS DECIMAL(38, 0)) * 0.{'1'.rjust(node.dtype.scale, '0')}"


def _interval_sql(node: Call) -> str:
    amount_type = "BIGINT" if node.dtype == dtypes.TIME_INTERVAL else "INT"
    return f"to_{node.expressions[1].name}s(CAST({{0}} AS {amount_type}))"


FUNCTIONS = [
    *(Function(sign, [as_is, as_is], sql=_arithmetic_sql) for sign in "+-*%"),
    Function("/", [as_is, as_is], sql=_division_sql),
    Function("//", [as_is, as_is], sql="{0} // nullif({1}, 0)"),
    Function("$interval", [as_is, as_is], sql=_interval_sql),
    Function("mod", [as_is, as_is], rewrite=lambda site, left, right: arithmetic("%", left, right)),
    Function("$xor", [to_truth, to_truth], dtypes.BOOLEAN, "{0} <> {1}"),
    Function("& bitand", [to_integer, to_integer], dtypes.BIGINT, "{0} & {1}"),
    Function("| bitor", [to_integer, to_integer], dtypes.BIGINT, "{0} | {1}"),
    Function("^ bitxor", [to_integer, to_integer], dtypes.BIGINT, "xor({0}, {1})"),
    Function("~ bitnot", [to_integer], dtypes.BIGINT, "~{0}"),
    Function("<<", [to_integer, to_integer], dtypes.BIGINT, "{0} << {1}"),
    Function(">>", [to_integer, to_integer], dtypes.BIGINT, "{0} >> {1}"),
]
