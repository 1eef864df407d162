"""Functions of numbers, conditions, JSON and arrays."""

from collections.abc import Sequence
from functools import partial

from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.editlog.errors import InputError
from shoal.expressions.functions.conversions import (
    comparable,
    to_float,
    to_integer,
    to_number,
    to_text,
    to_truth,
    unified,
)
from shoal.expressions.functions.definition import (
    CallSite,
    Function,
    Volatility,
    alike,
    as_is,
    common_type,
    constant,
    first_type,
)
from shoal.expressions.nodes import Call, Typed, call
from shoal.types.dtypes import BIGINT, BOOLEAN, DOUBLE, MAX_PRECISION, STRING, UNKNOWN


def _digit_count(digits: Typed) -> float:
    written = constant("For a decimal, the number of digits")(digits).node
    if written.is_string:
        raise InputError("For a decimal, the number of digits must be a number, without quotes.")
    return min(float(written.name), MAX_PRECISION)


def _rounded_type(arguments: Sequence[Typed]) -> ColumnType:
    value, *digits = arguments
    if not value.dtype.is_decimal or not digits or isinstance(digits[0].node, exp.Neg):
        return value.dtype._replace(scale=0)
    count = int(_digit_count(digits[0]))
    return value.dtype._replace(scale=min(count, value.dtype.scale))


def _rounding_sql(name: str, node: Call) -> str:
    if len(node.expressions) == 1:
        return f"{name}({{0}})"
    if node.dtype.is_decimal:
        digits = "{1}" if isinstance(node.expressions[1], exp.Neg) else node.dtype.scale
        return f"CAST({name}({{0}}, {digits}) AS DECIMAL(38, {node.dtype.scale}))"
    return f"{name}({{0}}, CAST({{1}} AS INT))"


def _extreme(name: str, site: CallSite, *given: Typed) -> Typed:
    values, dtype = unified(comparable(given))
    return call(name, dtype, *values)


def _extreme_sql(node: Call) -> str:
    """DuckDB passes over a NULL, which in Doris makes the result NULL."""
    any_null = " OR ".join(f"{{{at}}} IS NULL" for at in range(len(node.expressions)))
    return f"CASE WHEN NOT ({any_null}) THEN {node.name}({{*}}) END"


_NUMBERS = [
    Function("abs", [to_number], first_type),
    Function("sign", [to_number], BIGINT),
    Function("ceil ceiling dceil", [to_number], _rounded_type),
    Function("floor dfloor", [to_number], _rounded_type),
    Function("round", [to_number, as_is], _rounded_type, partial(_rounding_sql, "round"), optional=1),
    Function("truncate", [to_number, as_is], _rounded_type, partial(_rounding_sql, "trunc"), optional=1),
    Function("sqrt dsqrt", [to_float], DOUBLE, "CASE WHEN {0} >= 0 THEN sqrt({0}) END"),
    Function("ln log dlog1", [to_float], DOUBLE, "CASE WHEN {0} > 0 THEN ln({0}) END"),
    Function(
        "log", [to_float, to_float], DOUBLE, "CASE WHEN {0} > 0 AND {0} <> 1 AND {1} > 0 THEN ln({1}) / ln({0}) END"
    ),
    Function("log2", [to_float], DOUBLE, "CASE WHEN {0} > 0 THEN log2({0}) END"),
    Function("log10 dlog10", [to_float], DOUBLE, "CASE WHEN {0} > 0 THEN log10({0}) END"),
    Function("asin", [to_float], DOUBLE, "CASE WHEN abs({0}) <= 1 THEN asin({0}) END"),
    Function("acos", [to_float], DOUBLE, "CASE WHEN abs({0}) <= 1 THEN acos({0}) END"),
    *(Function(name, [to_float], DOUBLE) for name in "exp sin cos tan atan cbrt degrees radians".split()),
    Function("pow power dpow fpow", [to_float, to_float], DOUBLE),
    Function("atan2", [to_float, to_float], DOUBLE),
    Function("pi", [], DOUBLE),
    Function("e", [], DOUBLE, "exp(1)"),
    Function("rand random", [], DOUBLE, "random()", volatility=Volatility.PER_ROW),
    Function("positive", [to_number], first_type, "{0}"),
    Function("negative", [to_number], first_type, "-{0}"),
    Function("pmod", [alike, alike], first_type, "({0} % nullif({1}, 0) + {1}) % nullif({1}, 0)"),
]
_CONDITIONS = [
    Function(
        "if", [to_truth, alike, alike], lambda given: common_type(given[1:]), "CASE WHEN {0} THEN {1} ELSE {2} END"
    ),
    Function("coalesce", [alike], common_type, is_variadic=True),
    Function("ifnull nvl", [alike, alike], rewrite=lambda site, *given: call("coalesce", common_type(given), *given)),
    Function("nullif", [alike, alike], common_type),
    Function("isnull", [as_is], BOOLEAN, "{0} IS NULL"),
    Function("greatest", [as_is], sql=_extreme_sql, is_variadic=True, rewrite=partial(_extreme, "greatest")),
    Function("least", [as_is], sql=_extreme_sql, is_variadic=True, rewrite=partial(_extreme, "least")),
    Function("field", [alike], BIGINT, "coalesce(list_position([{*}][2:], {0}), 0)", is_variadic=True),
    Function("grouping grouping_id", [as_is], BIGINT, is_variadic=True),
]
_JSON_VALUE = "CASE WHEN json_valid({0}) THEN json_extract_string({0}, {1}) END"
_JSON = [
    Function("get_json_string json_extract_string jsonb_extract_string", [to_text, to_text], STRING, _JSON_VALUE),
    Function(
        "get_json_int get_json_bigint json_extract_int json_extract_bigint",
        [to_text, to_text],
        BIGINT,
        f"TRY_CAST({_JSON_VALUE} AS BIGINT)",
    ),
    Function("get_json_double json_extract_double", [to_text, to_text], DOUBLE, f"TRY_CAST({_JSON_VALUE} AS DOUBLE)"),
    Function(
        "json_extract jsonb_extract",
        [to_text, to_text],
        STRING,
        "CASE WHEN json_valid({0}) THEN CAST(json_extract({0}, {1}) AS VARCHAR) END",
    ),
]
_ARRAYS = [
    Function("array", [as_is], UNKNOWN, "[{*}]", optional=1, is_variadic=True),
    Function("size array_size cardinality", [as_is], BIGINT, "len({0})"),
    Function("array_contains", [as_is, as_is], BOOLEAN, "list_contains({0}, {1})"),
    Function("array_join", [as_is, to_text], STRING, "array_to_string({0}, {1})"),
    Function("array_sort", [as_is], UNKNOWN, "list_sort({0}, 'ASC', 'NULLS FIRST')"),
    Function("element_at", [as_is, to_integer], UNKNOWN, "{0}[{1}]"),
]
# These are for LATERAL VIEW. Their SQL gives a list, and their type is that of its items.
_EXPLODING = [
    Function("explode", [as_is], UNKNOWN, "{0}"),
    Function("explode_outer", [as_is], UNKNOWN, "CASE WHEN len({0}) > 0 THEN {0} ELSE [NULL] END"),
    Function("explode_split", [to_text, to_text], STRING, "string_split({0}, {1})"),
    Function("explode_split_outer", [to_text, to_text], STRING, "coalesce(string_split({0}, {1}), [NULL])"),
    Function("explode_numbers", [to_integer], BIGINT, "range({0})"),
    Function("explode_numbers_outer", [to_integer], BIGINT, "CASE WHEN {0} > 0 THEN range({0}) ELSE [NULL] END"),
]
FUNCTIONS = _NUMBERS + _CONDITIONS + _JSON + _ARRAYS + _EXPLODING
