"""Functions that compute with the numbers in an array, or that make an array of numbers or times."""

from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.editlog.errors import InputError
from shoal.expressions.functions import operators
from shoal.expressions.functions.cast_sql import value_type
from shoal.expressions.functions.conversions import number_literal, to_float, to_integer, to_number, to_timestamp
from shoal.expressions.functions.definition import CallSite, Function, as_is, failing, first_type
from shoal.expressions.functions.nested.items import (
    array_parameter,
    at_most_made,
    equally_long,
    item_lambda,
    item_of,
    stretch,
)
from shoal.expressions.functions.once import let
from shoal.expressions.nodes import Call, Typed, call
from shoal.types.dtypes import BIGINT, DATETIME, DOUBLE, LARGEINT, STRING, UNKNOWN, array_of, item_type

_BLOCK_ITEMS = 100
VECTOR = "$vector"

_numbers, _floats = array_parameter(to_number), array_parameter(to_float)
_NUMBER_STEP = at_most_made("({1} - {0}) / nullif({2}, 0)", "CASE WHEN {0} >= 0 AND {1} >= 0 AND {2} > 0 THEN {2} END")
_TIME_STEP = at_most_made("(epoch({1}) - epoch({0})) / nullif(epoch({2}), 0)", "CASE WHEN epoch({2}) > 0 THEN {2} END")


def _wide(sql: str, dtype: ColumnType) -> str:
    return sql if dtype == UNKNOWN else f"CAST({sql} AS {value_type(dtype)})"


def _sum_sql(items: str, dtype: ColumnType) -> str:
    return _wide(f"list_sum(CAST({items} AS HUGEINT[]))" if dtype == LARGEINT else f"list_sum({items})", dtype)


def _average(site: CallSite, array: Typed) -> Typed:
    """The mean of decimals is exact, as that of avg() is."""
    item = item_type(array.dtype)
    if not item.is_decimal:
        return call("array_avg", DOUBLE, array)
    total = call("array_sum", item, Typed(exp.var("__numbers"), array.dtype))
    count = call("$count_of_items", BIGINT, Typed(exp.var("__numbers"), array.dtype))
    mean = operators.divided(total, count, max(item.scale, operators.DIVISION_DIGITS))
    return call("$of_numbers", mean.dtype, item_lambda("__numbers", mean), array)


def _differences_sql(node: Call) -> str:
    item = _wide("__item", item_type(node.dtype))
    return f"list_transform({{0}}, lambda __item, __at: {item} - {{0}}[greatest(__at - 1, 1)])"


def _running_sum_sql(node: Call) -> str:
    """SQL cannot carry a sum along. So that no item is added up often, an array is summed in blocks."""
    dtype, size = item_type(node.dtype), _BLOCK_ITEMS
    block_sum = _sum_sql(stretch("{0}", f"__at * {size} + 1", f"(__at + 1) * {size}"), dtype)
    block = f"(__at - 1) // {size}"
    own = stretch("{0}", f"{block} * {size} + 1", "__at")
    total = _sum_sql(f"list_prepend(@before[{block}], {own})", dtype)
    return let(
        f"list_transform({{0}}, lambda __item, __at: CASE WHEN __item IS NOT NULL THEN {total} END)",
        blocks=f"list_transform(range(len({{0}}) // {size}), lambda __at: {block_sum})",
        before=f"list_transform(@blocks, lambda __item, __at: {_sum_sql(stretch('@blocks', '1', '__at'), dtype)})",
    )


def _range(site: CallSite, *given: Typed) -> Typed:
    if len(given) > 1 and (given[0].dtype.is_time or (given[0].dtype == STRING and "-" in given[0].node.name[1:])):
        step = given[2] if len(given) == 3 else operators.interval(number_literal("1"), "day")
        if step.dtype not in operators.INTERVALS:
            raise InputError("The step between times is an interval, such as INTERVAL 2 DAY.")
        return call("$time_range", array_of(DATETIME), to_timestamp(given[0]), to_timestamp(given[1]), step)
    if len(given) == 1:
        given = (number_literal("0"), *given)
    start, stop, step = (*map(to_integer, given), number_literal("1"))[:3]
    return call("array_range", array_of(BIGINT), start, stop, step)


def _to_vector(value: Typed) -> Typed:
    """A vector that is written out stays one text. As a node for each number, it would take longer than a search."""
    if value.node.is_string and numbers_in(value.node.name) is None:
        raise InputError("A vector is numbers in square brackets, such as [0.1, 0.5], or that as text.")
    if value.node.is_string or (value.dtype.is_array and item_type(value.dtype).is_float):
        return call(VECTOR, array_of(DOUBLE), value)
    return _floats(value)


def numbers_in(text: str) -> list[float] | None:
    """Reads text such as [1, 2.5]."""
    text = text.strip()
    if "_" in text or not (text.isascii() and text.startswith("[") and text.endswith("]")):
        return None
    try:
        return list(map(float, text[1:-1].split(","))) if text[1:-1].strip() else []
    except ValueError:
        return None


def _of_vectors(name: str, sql: str) -> Function:
    """A NULL among the numbers makes the result NULL."""
    whole = f"CASE WHEN list_count({{0}}) + list_count({{1}}) = 2 * len({{0}}) AND len({{0}}) > 0 THEN {sql} END"
    return Function(name, [_to_vector, _to_vector], DOUBLE, equally_long(name, ["{0}", "{1}"], whole))


def _cross_product_sql() -> str:
    items = ", ".join(f"{{0}}[{a}] * {{1}}[{b}] - {{0}}[{b}] * {{1}}[{a}]" for a, b in ((2, 3), (3, 1), (1, 2)))
    sql = failing("len({0}) <> 3", "array_cross_product() takes arrays of three numbers.", f"[{items}]")
    return equally_long("array_cross_product", ["{0}", "{1}"], sql)


_COSINE = "list_inner_product({0}, {1}) / nullif(sqrt(list_inner_product({0}, {0}) * list_inner_product({1}, {1})), 0)"

FUNCTIONS = [
    Function("array_sum", [_numbers], item_of, lambda node: _sum_sql("{0}", node.dtype)),
    Function("array_avg", [_numbers], sql="list_avg({0})", rewrite=_average),
    Function("$count_of_items", [as_is], sql="list_count({0})"),
    Function("$of_numbers", [as_is, as_is], sql="invoke(lambda __numbers: {0}, {1})"),
    Function("array_product", [_floats], DOUBLE, "list_product({0})"),
    Function("array_difference", [_numbers], first_type, _differences_sql),
    Function("array_cum_sum", [_numbers], first_type, _running_sum_sql),
    Function(
        "array_range sequence", [as_is] * 3, sql=f"range({{0}}, {{1}}, {_NUMBER_STEP})", optional=2, rewrite=_range
    ),
    Function("$time_range", [as_is] * 3, sql=f"range({{0}}, {{1}}, {_TIME_STEP})"),
    _of_vectors("l1_distance", "list_sum(list_transform({0}, lambda __item, __at: abs(__item - {1}[__at])))"),
    _of_vectors("l2_distance", "list_distance({0}, {1})"),
    _of_vectors("inner_product", "list_inner_product({0}, {1})"),
    # Where an ANN index does not answer these two, they are exact.
    _of_vectors("l2_distance_approximate", "list_distance({0}, {1})"),
    _of_vectors("inner_product_approximate", "list_inner_product({0}, {1})"),
    Function(VECTOR, [as_is], sql="CAST({0} AS DOUBLE[])"),
    _of_vectors("cosine_similarity", _COSINE),
    _of_vectors("cosine_distance", f"1 - {_COSINE}"),
    Function("array_cross_product", [_floats, _floats], array_of(DOUBLE), _cross_product_sql()),
]
