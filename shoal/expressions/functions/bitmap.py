"""Doris's bitmap functions as DuckDB's SQL over those of bitmap_functions.py."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.editlog.errors import InputError
from shoal.expressions import operators
from shoal.expressions.dialect import Template, template
from shoal.expressions.operators import Typed, applied
from shoal.types import dtypes

OF, FROM, UNION, UNION_COUNT = (f"shoal_bitmap_{name}({{0}})" for name in ("of", "from", "union", "union_count"))
_REFUSAL = (
    "error('to_bitmap() takes whole numbers from 0 to 2^64 - 1, not ' || left(CAST({0} AS VARCHAR), "
    "80) || '. For other ids, use count(distinct ...).')"
)
INTEGER_IDS = f"CASE WHEN {{0}} < 0 THEN {_REFUSAL} ELSE CAST({{0}} AS UBIGINT) END"
_CHECKED_IDS = (
    f"CASE WHEN {{0}} IS NOT NULL THEN coalesce(CASE WHEN %s THEN TRY_CAST({{0}} AS UBIGINT) END, {_REFUSAL}) END"
)

Dress = Callable[[str, list[exp.Expr]], exp.Expr]  # makes a call with the DISTINCT, ORDER BY, FILTER and OVER given


def _ids(value: Typed) -> Typed:
    """Doris makes nothing of an id that it cannot hold, and so a user vanishes from every count."""
    if value.kind == dtypes.STRING:
        return applied(_CHECKED_IDS % r"regexp_full_match({0}, '\s*\d+\s*')", dtypes.UNKNOWN, value)
    value = operators.to_number(value)
    return applied(
        INTEGER_IDS if value.kind == dtypes.BIGINT else _CHECKED_IDS % "{0} = trunc({0})", dtypes.UNKNOWN, value
    )


def _bitmap(value: Typed) -> Typed:
    if value.kind not in (dtypes.BITMAP, dtypes.NULL):
        raise InputError("That function takes a bitmap. Make one with to_bitmap().")
    return value


def _call(name: str, kind: ColumnType, *arguments: Typed) -> Typed:
    return applied(f"shoal_bitmap_{name}({{*}})", kind, *arguments)


def _folded(name: str, first: Typed, second: Typed, *others: Typed) -> Typed:
    sets = list(map(_bitmap, (first, second, *others)))
    if name == "or":
        return applied("shoal_bitmap_union([{*}]::BLOB[])", dtypes.BITMAP, *sets)
    return reduce(partial(_call, name, dtypes.BITMAP), sets)


def _count(value: Typed) -> Typed:
    if isinstance(value.node, Template) and value.node.this == UNION:
        return Typed(template(UNION_COUNT, *value.node.expressions), dtypes.BIGINT)
    return _call("count", dtypes.BIGINT, _bitmap(value))


def _listed(sql: str, kind: ColumnType) -> Callable[[Typed], Typed]:
    return lambda value: applied(sql, kind, _call("ids", dtypes.UNKNOWN, _bitmap(value)))


def _hashed(name: str) -> Callable[[Typed], Typed]:
    return lambda value: applied(OF, dtypes.BITMAP, _call(name, dtypes.UNKNOWN, operators.to_text(value)))


def _counted(name: str) -> Callable[..., Typed]:
    return lambda first, second, *others: _count(_folded(name, first, second, *others))


SCALARS: dict[str, Callable[..., Typed]] = {
    "to_bitmap": lambda value: applied(OF, dtypes.BITMAP, _ids(value)),
    "to_bitmap_with_check": lambda value: applied(OF, dtypes.BITMAP, _ids(value)),
    "bitmap_hash": _hashed("hash"),
    "bitmap_hash64": _hashed("hash64"),
    "bitmap_empty": lambda: applied("''::BLOB", dtypes.BITMAP),
    "bitmap_from_string": lambda text: _call("parse", dtypes.BITMAP, operators.to_text(text)),
    "bitmap_from_array": lambda ids: applied("shoal_bitmap_from({0}::UBIGINT[])", dtypes.BITMAP, ids),
    "bitmap_from_base64": lambda text: _call("from_base64", dtypes.BITMAP, operators.to_text(text)),
    "bitmap_to_base64": lambda value: _call("to_base64", dtypes.STRING, _bitmap(value)),
    "bitmap_to_string": _listed("array_to_string({0}, ',')", dtypes.STRING),
    "bitmap_to_array": _listed("{0}", dtypes.UNKNOWN),
    "bitmap_min": _listed("{0}[1]", dtypes.BIGINT),
    "bitmap_max": _listed("{0}[-1]", dtypes.BIGINT),
    "explode_bitmap": _listed("{0}", dtypes.BIGINT),
    "bitmap_count": _count,
    "bitmap_contains": lambda value, wanted: applied(
        "CASE WHEN {1} < 0 THEN false ELSE shoal_bitmap_contains({0}, TRY_CAST({1} AS UBIGINT)) END",
        dtypes.BOOLEAN,
        _bitmap(value),
        operators.to_number(wanted),
    ),
    "bitmap_has_any": lambda first, second: applied("{0} > 0", dtypes.BOOLEAN, _counted("and")(first, second)),
    "bitmap_has_all": lambda first, second: applied("{0} = 0", dtypes.BOOLEAN, _counted("and_not")(second, first)),
    "bitmap_not": partial(_folded, "and_not"),
    **{f"bitmap_{name}": partial(_folded, name) for name in ("or", "and", "xor", "and_not")},
    **{f"bitmap_{name}_count": _counted(name) for name in ("or", "and", "xor", "and_not")},
}


def aggregate(name: str, given: Sequence[Typed], dress: Dress) -> Typed:
    if name == "intersect_count" and len(given) >= 3:
        wanted = operators.comparable(given[1:])
        cases = ", ".join(f"CASE WHEN {{1}} = {{{at}}} THEN {{0}} END" for at in range(2, len(given)))
        rows = dress("list", [applied(f"[{cases}]", dtypes.UNKNOWN, _bitmap(given[0]), *wanted).node])
        return Typed(template("shoal_bitmap_common_count({0})", rows), dtypes.BIGINT)
    if len(given) != 1 or name == "intersect_count":
        raise InputError(f"{name}() does not take {len(given)} arguments.")
    value = SCALARS["to_bitmap"](given[0]) if name in ("bitmap_agg", "bitmap_union_int") else _bitmap(given[0])
    is_counted = name in ("bitmap_union_count", "bitmap_union_int")
    if name == "bitmap_intersect":
        return Typed(template("shoal_bitmap_intersect({0})", dress("list", [value.node])), dtypes.BITMAP)
    if not (isinstance(value.node, Template) and value.node.this == OF):
        united = Typed(template(UNION, dress("list", [value.node])), dtypes.BITMAP)
        return _count(united) if is_counted else united
    [ids] = value.node.expressions  # no bitmap need be made for each row
    if is_counted:
        return Typed(dress("count", [exp.Distinct(expressions=[ids])]), dtypes.BIGINT)
    return Typed(template(FROM, dress("list", [ids])), dtypes.BITMAP)
