"""Tells whether a query could make values so large that DuckDB's memory limit would not hold.

That limit covers hash tables and sorts, and not the 2,048 values that each step of an expression makes at a time. So
this works out, from the leaves up, about how many bytes one row can take. A query that may take too many is isolated.
"""

import math
from collections.abc import Sequence

from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.expressions.functions import registry
from shoal.expressions.nodes import Call, as_call
from shoal.types import dtypes

_MAX_ROW_BYTES = 64 << 10
_STORED_BYTES, _FIXED_BYTES = 256, 16  # of a column's text, as a guess; and of a number or a time
# A stored text may be far longer than that guess, so no value may be many times as long as those that it is made of.
_LONG_BYTES, _MAX_FACTOR = 1 << 20, 16
_MAX_CTE_COUNT = 8  # DuckDB may copy each into all that use it
# Each of these gives one of its arguments, or a part of one.
_CHOOSING = """
    min max any_value max_by min_by first_value last_value nth_value lag lead coalesce ifnull nullif if greatest least
    lower upper trim ltrim rtrim reverse substring left right split_part substring_index regexp_extract json_extract
    get_json_string element_at explode explode_outer $cast $plain_cast
""".split()
_GATHERING = ("group_concat", "array_agg", "collect_list", "collect_set")  # a whole group becomes one value
_ANY_OTHER_FACTOR = 4


def _constant(node: exp.Expr) -> float:
    while as_call(node, "$cast", "$plain_cast"):
        node = node.expressions[0]
    return float(node.name) if isinstance(node, exp.Literal) and node.name.isdecimal() else math.inf


def _is_fixed(dtype: ColumnType) -> bool:
    return dtype.is_number or dtype.is_time or dtype == dtypes.BOOLEAN


def _call_bytes(node: Call, sizes: Sequence[float]) -> float:
    name, arguments = node.this, node.expressions
    if not registry.is_shoals(name):  # nothing is known of DuckDB's own functions
        return math.inf
    if name == "space" or name.startswith("explode_numbers"):
        return 8 * _constant(arguments[0])
    if _is_fixed(node.dtype):
        return _FIXED_BYTES
    sizes = [_FIXED_BYTES if _is_fixed(kind) else own for own, kind in zip(sizes, node.args["takes"], strict=True)]
    if name in _CHOOSING:
        return max(*sizes, 2 * _FIXED_BYTES)
    if name == "concat":
        return sum(sizes)
    if name == "concat_ws":
        return sum(sizes) + sizes[0] * len(sizes)
    if name == "repeat":
        return (sizes[0] + 1) * max(_constant(arguments[1]), 1)
    if name in ("lpad", "rpad"):
        return 4 * _constant(arguments[1])
    if name == "array_join":
        return (sizes[0] + 1) * (max(sizes[1:], default=0) + 1)
    if name == "replace" and isinstance(arguments[1], exp.Literal):
        return (sizes[0] + 1) * max(sizes[2] / max(sizes[1], 1), 1)
    if name in ("replace", "regexp_replace", "regexp_replace_one"):
        return (sizes[0] + 1) * (sizes[2] + 1)
    if name in _GATHERING:
        return math.inf
    return _ANY_OTHER_FACTOR * max(sizes, default=0) + sum(sizes[1:]) + 2 * _FIXED_BYTES


def may_outgrow(tree: exp.Expr) -> bool:
    ctes = list(tree.find_all(exp.CTE))
    if len(ctes) > _MAX_CTE_COUNT or any(each.parent and each.parent.args.get("recursive") for each in ctes):
        return True
    nodes = _sources_first(tree)
    if _is_past(nodes, _STORED_BYTES, _MAX_ROW_BYTES, _MAX_ROW_BYTES):
        return True
    return _is_past(nodes, _LONG_BYTES, _MAX_FACTOR * _LONG_BYTES + _MAX_ROW_BYTES, math.inf)


def _is_past(nodes: Sequence[exp.Expr], column_bytes: float, most_value_bytes: float, most_row_bytes: float) -> bool:
    """A column is taken to be as large as the largest that any query within this one selects."""
    total_bytes = 0.0
    sizes: dict[int, float] = {}
    for node in nodes:
        parts = [sizes[id(each)] for each in node.iter_expressions()]
        size: float = max(parts, default=0)
        if isinstance(node, exp.Literal):
            size = len(node.name)
        elif isinstance(node, exp.Column | exp.Star):
            size = column_bytes
        elif isinstance(node, Call):
            size = _call_bytes(node, parts)
            total_bytes += size
        elif isinstance(node, exp.Array | exp.Struct | exp.Tuple):
            size = sum(parts)
            total_bytes += 0 if isinstance(node, exp.Tuple) else size
        elif isinstance(node, exp.Select | exp.Values | exp.Lateral | exp.Unnest):
            selected = [sizes[id(each)] for each in node.expressions] or parts
            size = max(selected, default=0)
            column_bytes = max(column_bytes, size)
            if isinstance(node, exp.Select):
                total_bytes += sum(max(each - _STORED_BYTES, _FIXED_BYTES) for each in selected)
        sizes[id(node)] = size
        if size > most_value_bytes or total_bytes > most_row_bytes:
            return True
    return False


def _sources_first(tree: exp.Expr) -> list[exp.Expr]:
    """Every node after its parts, and a query's tables before the expressions that read them."""
    nodes, pending = [], [tree]
    while pending:
        nodes.append(node := pending.pop())
        parts = list(node.iter_expressions())
        if isinstance(node, exp.Query):
            parts.sort(key=lambda each: {"with_": 0, "from_": 1, "joins": 2}.get(each.arg_key or "", 3))
        pending += parts
    return nodes[::-1]
