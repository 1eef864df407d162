"""Tells whether a query could make values so large that DuckDB's memory limit would not hold.

That limit covers hash tables and sorts, and not the 2,048 values that each step of an expression makes at a time. So
this works out, from the leaves up, about how many bytes one row can take. A query that may take too many is isolated.
"""

import math
from collections.abc import Sequence

from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.expressions.functions import registry
from shoal.expressions.functions.aggregate.building import GATHERED
from shoal.expressions.functions.definition import constant_integer
from shoal.expressions.nodes import AggregateCall, Call
from shoal.types import dtypes

_MAX_ROW_BYTES = 64 << 10
_STORED_BYTES, _FIXED_BYTES = 256, 16  # of a column's text, as a guess; and of a number or a time
# A stored text may be far longer than that guess, so no value may be many times as long as those that it is made of.
_LONG_BYTES, _MAX_FACTOR = 1 << 20, 16
_MAX_CTE_COUNT = 8  # DuckDB may copy each into all that use it
# Each of these gives one of its arguments, or a part of one.
_CHOOSING = """
    min max any_value max_by min_by first_value last_value nth_value lag lead coalesce ifnull nullif if greatest least
    non_nullable elt lower upper initcap trim ltrim rtrim trim_in ltrim_in rtrim_in reverse substring left right
    split_part substring_index regexp_extract regexp_extract_or_null parse_url extract_url_parameter domain
    domain_without_www url_decode unhex from_base64 json_extract json_parse get_json_string element_at struct_element
    array_slice array_sort array_distinct array_min array_max map_keys map_values explode explode_outer
    $vector $cast $plain_cast $encoded $decoded $decoded_or_null
""".split()
_JOINING = "concat overlay sub_replace array map struct named_struct array_concat json_array json_object".split()
# These give no more than so many bytes, whatever they are given.
_SHORT = dict.fromkeys("md5 md5sum sha1 sha2 sm3 conv bin soundex".split(), 128) | {"format_round": 2048}
# With these a whole group becomes one value, or a short argument asks for a long one.
_UNBOUNDED = "group_concat array_agg $tally $time_range format printf uncompress".split()
_ANY_OTHER_FACTOR = 4


def _constant(node: exp.Expr) -> float:
    number = constant_integer(node)
    return math.inf if number is None else abs(number)


def _is_fixed(dtype: ColumnType) -> bool:
    return dtype.is_number or dtype.is_time or dtype in (dtypes.BOOLEAN, dtypes.TIME)


def _repeating_bytes(node: Call, sizes: Sequence[float]) -> float | None:
    """The size of a call that is as large as one argument says, or that copies one for each part of another."""
    name, arguments = node.this, node.expressions
    if name in ("space", "random_bytes") or name.startswith("explode_numbers"):
        return 8 * _constant(arguments[0])
    if name == "array_range":
        return _FIXED_BYTES * sum(map(_constant, arguments))
    if name in ("repeat", "array_repeat"):
        return (sizes[0] + 1) * max(_constant(arguments[1]), 1)
    if name == "ngram_search":
        return sizes[0] * _constant(arguments[2])
    if name in ("lpad", "rpad"):
        return 4 * _constant(arguments[1])
    if name == "export_set":
        return 64 * sum(sizes[1:])
    if name == "concat_ws" and any(each.dtype.is_array for each in node.arguments):
        return (sizes[0] + 1) * sum(sizes)
    if name == "concat_ws":
        return sum(sizes) + sizes[0] * len(sizes)
    if name == "array_join":
        return (sizes[0] + 1) * (max(sizes[1:], default=0) + 1)
    if name == "replace" and isinstance(arguments[1], exp.Literal):
        return (sizes[0] + 1) * max(sizes[2] / max(sizes[1], 1), 1)
    if name in ("replace", "replace_empty", "regexp_replace", "regexp_replace_one"):
        return (sizes[0] + 1) * (sizes[2] + 1)
    if bodies := [size for size, each in zip(sizes, arguments, strict=True) if isinstance(each, exp.Lambda)]:
        longest = max(size for size, each in zip(sizes, arguments, strict=True) if not isinstance(each, exp.Lambda))
        return max(*bodies, _FIXED_BYTES) * max(longest / _FIXED_BYTES, 1)
    return None


def _lists_each_frame(node: Call) -> bool:
    """An aggregate that Python computes is given a list of its rows, which with OVER is made again for each row."""
    is_listing = isinstance(node, AggregateCall) and (node.this == GATHERED or registry.function_of(node).udfs)
    return bool(is_listing and node.find_ancestor(exp.Window))


def _call_bytes(node: Call, sizes: Sequence[float]) -> float:
    name = node.this
    is_known = registry.is_shoals(name)  # Nothing is known of DuckDB's own functions.
    if not is_known or name in _UNBOUNDED or _lists_each_frame(node):
        return math.inf
    sizes = [
        _FIXED_BYTES if _is_fixed(kind) and not isinstance(each, exp.Lambda) else own
        for own, (each, kind) in zip(sizes, node.arguments, strict=True)
    ]
    if (repeated := _repeating_bytes(node, sizes)) is not None:
        return repeated
    if _is_fixed(node.dtype):
        return _FIXED_BYTES
    if name in _SHORT:
        return _SHORT[name]
    is_escaped = name == "$cast" and node.dtype.is_text and node.arguments[0].dtype.is_nested
    if name in _CHOOSING and not is_escaped:
        return max(*sizes, 2 * _FIXED_BYTES)
    if name in _JOINING:
        return sum(sizes)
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
        elif isinstance(node, exp.Var):  # a lambda's item
            size = _FIXED_BYTES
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
