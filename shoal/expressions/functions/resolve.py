"""From a call of one of Doris's functions to DuckDB's SQL. A name that Doris lacks may be one of DuckDB's own."""

import difflib
import inspect
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cached_property, partial, reduce
from importlib.metadata import version

from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.editlog.errors import InputError
from shoal.expressions import duckdb_pool, operators
from shoal.expressions.dialect import template
from shoal.expressions.functions import bitmap, registry
from shoal.expressions.functions.bitmap import Dress
from shoal.expressions.functions.datetime import constant_text, time_functions
from shoal.expressions.functions.registry import Signature
from shoal.expressions.operators import Typed, applied, unified
from shoal.types import dtypes

_RESULTS = {
    "boolean": dtypes.BOOLEAN,
    "integer": dtypes.BIGINT,
    "float": dtypes.DOUBLE,
    "text": dtypes.STRING,
    "date": dtypes.DATE,
    "datetime": dtypes.DATETIME,
    "other": dtypes.UNKNOWN,
}
_CONVERSIONS: dict[str, Callable[[Typed], Typed]] = {
    "t": operators.to_text,
    "n": operators.to_number,
    "f": operators.to_float,
    "i": operators.to_integer,
    "d": operators.to_time,
    "s": operators.to_timestamp,
    "b": operators.to_truth,
}


def _matched(name: str, signatures: Sequence[Signature], given: Sequence[Typed]) -> tuple[str, list[Typed], ColumnType]:
    for signature in signatures:
        if (letters := signature.letters_for(len(given))) is not None:
            alike, common = unified([each for each, letter in zip(given, letters, strict=True) if letter == "u"])
            arguments = [
                alike.pop(0) if letter == "u" else _CONVERSIONS.get(letter, lambda same: same)(each)
                for each, letter in zip(given, letters, strict=True)
            ]
            first = arguments[0].kind if arguments else dtypes.UNKNOWN
            results = {"0": first, "common": common, "whole": first._replace(scale=0)}
            return signature.sql, arguments, (_RESULTS | results)[signature.result]
    raise _miscounted(name, len(given))


def _miscounted(name: str, count: int) -> InputError:
    return InputError(f"{name}() does not take {count} argument{'s' * (count != 1)}.")


def _require_duckdbs(name: str) -> None:
    if name.startswith("hll_"):
        raise InputError(f"{name}() is not supported, as there is no HLL type. Use a bitmap, or count(distinct ...).")
    if name not in duckdb_pool.pure_functions():
        close = difflib.get_close_matches(
            name, [*registry.SCALARS, *registry.AGGREGATES, *registry.SPECIAL, *bitmap.SCALARS], 1
        )
        raise InputError(
            f"There is no function {name}. " + (f"Did you mean {close[0]}?" if close else "See docs/sql.md.")
        )


def _concatenated(first: Typed, *others: Typed) -> Typed:
    texts = list(map(operators.to_text, (first, *others)))
    return applied(" || ".join(f"{{{at}}}" for at in range(len(texts))), dtypes.STRING, *texts)


def _extreme(name: str, first: Typed, *others: Typed) -> Typed:
    values, kind = unified(operators.comparable([first, *others]))
    any_null = " OR ".join(f"{{{at}}} IS NULL" for at in range(len(values)))
    return applied(f"CASE WHEN NOT ({any_null}) THEN {name}({{*}}) END", kind, *values)


def _rounded(name: str, value: Typed, digits: Typed | None = None) -> Typed:
    value = operators.to_number(value)
    if digits is None or not value.kind.is_decimal:
        more = [applied("CAST({0} AS INT)", dtypes.BIGINT, digits)] if digits else []
        return applied(f"{name}({{*}})", value.kind._replace(scale=0), value, *more)
    count = (
        0 if isinstance(digits.node, exp.Neg) else int(constant_text(digits, f"For a decimal, the digits of {name}()"))
    )
    sql = f"CAST({name}({{0}}, {{1}}) AS DECIMAL(38, {min(count, value.kind.scale)}))"
    return applied(sql, dtypes.decimal(min(count, value.kind.scale)), value, digits)


class Calls:
    """What a statement's calls depend on besides their arguments."""

    def __init__(
        self, now: datetime, zone: str = "UTC", database: str = "", user: str = "", session_id: int = 0
    ) -> None:
        self._now, self._zone, self._database, self._user, self._session_id = now, zone, database, user, session_id

    @cached_property
    def _special(self) -> dict[str, Callable[..., Typed]]:
        def text(value: str) -> Typed:
            return Typed(exp.Literal.string(value), dtypes.STRING)

        return (
            time_functions(self._zone, self._now)
            | bitmap.SCALARS
            | {
                "concat": _concatenated,
                "greatest": partial(_extreme, "greatest"),
                "least": partial(_extreme, "least"),
                "round": partial(_rounded, "round"),
                "truncate": partial(_rounded, "trunc"),
                "mod": partial(operators.arithmetic, "%"),
                "version": lambda: text(f"5.7.99-Shoal-{version('shoal')}"),
                **dict.fromkeys(("user", "current_user"), lambda: text(f"'{self._user}'@'%'")),
                "connection_id": lambda: operators.number_literal(str(self._session_id)),
                **dict.fromkeys(("database", "schema"), lambda: text(self._database)),
            }
        )

    def scalar(self, name: str, given: Sequence[Typed]) -> Typed:
        if name in registry.SPECIAL or name in bitmap.SCALARS:
            try:
                inspect.signature(self._special[name]).bind(*given)
            except TypeError:
                raise _miscounted(name, len(given)) from None
            return self._special[name](*given)
        if name not in registry.SCALARS:
            _require_duckdbs(name)
            return Typed(exp.Anonymous(this=name, expressions=[each.node for each in given]), dtypes.UNKNOWN)
        sql, arguments, kind = _matched(name, registry.SCALARS[name], given)
        if sql.startswith("grouping"):  # stays a call, for the rules to find
            return Typed(exp.Anonymous(this="grouping", expressions=[each.node for each in arguments]), kind)
        return applied(sql or f"{name}({{*}})", kind, *arguments)

    def over_rows(self, name: str, given: Sequence[Typed], dress: Dress, *, is_distinct: bool) -> Typed:
        """An aggregate or a window function."""
        if name == "count" and is_distinct and [each.kind for each in given] == [dtypes.BITMAP]:
            name = "bitmap_union_count"
        if name in registry.BITMAP_AGGREGATES:
            return bitmap.aggregate(name, given, dress)
        signatures = registry.AGGREGATE_SIGNATURES.get(name) or registry.WINDOWED.get(name)
        if signatures is None:
            _require_duckdbs(name)
            return Typed(dress(name, [each.node for each in given]), dtypes.UNKNOWN)
        sql, arguments, kind = _matched(name, signatures, given)
        nodes = [each.node for each in arguments]
        if name == "count" and len(nodes) > 1:
            if not is_distinct:
                raise _miscounted(name, len(nodes))
            known = reduce(lambda a, b: f"{a} AND {b}", (f"{{{at}}} IS NOT NULL" for at in range(len(nodes))))
            nodes = [template(f"CASE WHEN {known} THEN row({{*}}) END", *nodes)]
        if name == "avg" and arguments[0].kind.is_decimal:
            total, count = (dress(each, [nodes[0].copy()]) for each in ("sum", "count"))
            scale = max(arguments[0].kind.scale, operators.DIVISION_DIGITS)
            return operators.divided(Typed(total, arguments[0].kind), Typed(count, dtypes.BIGINT), scale)
        result = Typed(dress(sql or name, nodes), kind)
        is_widened = name in ("sum", "count_if") and kind == dtypes.BIGINT  # by DuckDB, to 128 bits
        return applied("CAST({0} AS BIGINT)", kind, result) if is_widened else result
