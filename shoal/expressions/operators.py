"""Doris's meaning of arithmetic and comparisons, where DuckDB would refuse the operands or answer otherwise."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, time
from typing import NamedTuple

from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.expressions.casts import cast_sql
from shoal.expressions.dialect import template
from shoal.types import dtypes

DIVISION_DIGITS = 4  # that a decimal quotient has beyond its dividend's
_MAX_SCALE = 30
_NUMBER = re.compile(r"\s*([-+]?)(\d{1,18}\.\d{1,18}|\d{1,39})\s*")
_TIME = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[ T](\d\d?):(\d\d?)(?::(\d\d?)(?:\.(\d{1,6}))?)?)?")
_PACKED_TIME = re.compile(r"(\d{4})(\d\d)(\d\d)(?:(\d\d)(\d\d)(\d\d)())?")
_STEPS = {"microsecond": "microseconds", "millisecond": "milliseconds", "second": "seconds", "minute": "minutes"}
_STEPS |= {"hour": "hours"}


class Typed(NamedTuple):
    node: exp.Expr
    kind: ColumnType


def applied(sql: str, kind: ColumnType, *arguments: Typed) -> Typed:
    return Typed(template(sql, *(each.node for each in arguments)), kind)


def number_literal(text: str) -> Typed:
    digits = text.lstrip("0")
    if "e" in text.lower() or len(digits) > 39:
        return Typed(exp.Literal.number(text), dtypes.DOUBLE)
    whole = dtypes.BIGINT if "." in text or int(text) < 2**63 else dtypes.LARGEINT
    return Typed(exp.Literal.number(text), dtypes.decimal(len(text.partition(".")[2])) if "." in text else whole)


def time_literal(moment: datetime, *, is_date: bool) -> Typed:
    text = moment.date().isoformat() if is_date else moment.replace(tzinfo=None).isoformat(" ")
    node = exp.Cast(
        this=exp.Literal.string(text), to=exp.DataType(this=exp.DType.DATE if is_date else exp.DType.TIMESTAMP)
    )
    return Typed(node, dtypes.DATE if is_date else dtypes.DATETIME)


def to_text(value: Typed) -> Typed:
    return value if value.kind == dtypes.STRING else applied(cast_sql(value.kind, dtypes.STRING), dtypes.STRING, value)


def to_number(value: Typed) -> Typed:
    if value.kind == dtypes.STRING:
        return applied(cast_sql(value.kind, dtypes.DOUBLE), dtypes.DOUBLE, value)
    if value.kind in (dtypes.BOOLEAN, dtypes.NULL) or value.kind.is_time:
        return applied(cast_sql(value.kind, dtypes.BIGINT), dtypes.BIGINT, value)
    return value


def to_float(value: Typed) -> Typed:
    return applied("CAST({0} AS DOUBLE)", dtypes.DOUBLE, to_number(value))


def to_integer(value: Typed) -> Typed:
    return applied(cast_sql(value.kind, dtypes.BIGINT), dtypes.BIGINT, value)


def to_truth(value: Typed) -> Typed:
    if value.kind in (dtypes.BOOLEAN, dtypes.UNKNOWN):
        return value
    return applied(cast_sql(value.kind, dtypes.BOOLEAN), dtypes.BOOLEAN, value)


def to_time(value: Typed) -> Typed:
    """A constant becomes one of the right type here, so that it can prune."""
    if value.kind.is_time:
        return value
    if isinstance(value.node, exp.Literal) and (
        match := _TIME.fullmatch(text := value.node.name.strip()) or _PACKED_TIME.fullmatch(text)
    ):
        with suppress(ValueError):
            year, month, day, hour, minute, second = (int(each or 0) for each in match.groups()[:6])
            moment = datetime(year, month, day, hour, minute, second, int((match[7] or "").ljust(6, "0")))
            return time_literal(moment, is_date=match[4] is None and moment.time() == time())
    return applied(cast_sql(value.kind, dtypes.DATETIME), dtypes.DATETIME, value)


def to_timestamp(value: Typed) -> Typed:
    value = to_time(value)
    return value if value.kind == dtypes.DATETIME else applied("CAST({0} AS TIMESTAMP)", dtypes.DATETIME, value)


def unified(values: Sequence[Typed]) -> tuple[list[Typed], ColumnType]:
    """Alternatives, as in a CASE."""
    times = [each for each in values if each.kind.is_time]
    if times and all(each.kind.is_time or each.kind == dtypes.NULL or each.node.is_string for each in values):
        read = [to_time(each) if each.node.is_string else each for each in values]
        values = (
            read
            if all(isinstance(b.node, exp.Cast) for a, b in zip(values, read, strict=True) if a is not b)
            else values
        )
    kind = dtypes.common(each.kind for each in values)
    if kind == dtypes.STRING:
        return list(map(to_text, values)), kind
    is_number = kind.is_number and kind != dtypes.BOOLEAN
    return [to_number(each) if is_number and each.kind == dtypes.BOOLEAN else each for each in values], kind


def comparable(values: Sequence[Typed]) -> list[Typed]:
    """Beside a date, text and numbers are read as dates. Beside a number, text is read as a number."""
    found = {each.kind for each in values}

    def as_number(value: Typed) -> Typed:
        if value.node.is_string and (match := _NUMBER.fullmatch(value.node.name)):  # exactly, as ids need
            literal = number_literal(match[2])
            return literal._replace(node=exp.Neg(this=literal.node)) if match[1] == "-" else literal
        if value.node.is_string and dtypes.BOOLEAN in found:
            return to_number(to_truth(value))
        return to_number(value) if value.kind in (dtypes.STRING, dtypes.BOOLEAN) else value

    if any(each.is_time for each in found):
        return [to_time(each) if each.kind == dtypes.STRING or each.kind.is_number else each for each in values]
    is_mixed = any(each.is_number for each in found) and len(found - {dtypes.NULL, dtypes.UNKNOWN}) > 1
    values = list(map(as_number, values)) if is_mixed else list(values)
    if any(
        len(literal.name) > 38
        for each in values
        if each.kind == dtypes.LARGEINT
        for literal in each.node.find_all(exp.Literal)
    ):
        return [applied("CAST({0} AS HUGEINT)", e.kind, e) if e.kind == dtypes.LARGEINT else e for e in values]
    return values


def interval(amount: Typed, unit: str) -> Typed:
    sql = f"to_{unit}s(CAST({{0}} AS {'BIGINT' if unit in _STEPS else 'INT'}))"
    return applied(sql, dtypes.TIME_INTERVAL if unit in _STEPS else dtypes.DAY_INTERVAL, to_integer(amount))


def shifted(moment: Typed, sign: str, step: Typed) -> Typed:
    moment = to_time(moment)
    if moment.kind == dtypes.DATE and step.kind == dtypes.DAY_INTERVAL:
        return applied(f"CAST({{0}} {sign} {{1}} AS DATE)", dtypes.DATE, moment, step)
    return applied(f"{{0}} {sign} {{1}}", dtypes.DATETIME, moment, step)


def _unscaled(place: int, kind: ColumnType) -> str:
    return f"CAST(CAST({{{place}}} AS DECIMAL(38, {kind.scale})) * {10**kind.scale} AS HUGEINT)"


def divided(left: Typed, right: Typed, scale: int | None = None) -> Typed:
    """Decimals stay exact, and digits past the quotient's scale are cut off. DuckDB would divide floats."""
    scale = left.kind.scale + DIVISION_DIGITS if scale is None else scale
    if not dtypes.common([left.kind, right.kind]).is_decimal or scale + right.kind.scale > _MAX_SCALE:
        return applied("CAST({0} AS DOUBLE) / nullif({1}, 0)", dtypes.DOUBLE, left, right)
    factor = 10 ** (scale - left.kind.scale + right.kind.scale)
    quotient = f"{_unscaled(0, left.kind)} * {factor} // nullif({_unscaled(1, right.kind)}, 0)"
    return applied(
        f"CAST({quotient} AS DECIMAL(38, 0)) * 0.{'1'.rjust(scale, '0')}", dtypes.decimal(scale), left, right
    )


def arithmetic(sign: str, left: Typed, right: Typed) -> Typed:
    """DuckDB keeps to its operands' width, where Doris widens them."""
    if sign in "+-" and right.kind in (dtypes.DAY_INTERVAL, dtypes.TIME_INTERVAL):
        return shifted(left, sign, right)
    if sign == "+" and left.kind in (dtypes.DAY_INTERVAL, dtypes.TIME_INTERVAL):
        return shifted(right, sign, left)
    if dtypes.UNKNOWN in (left.kind, right.kind) and sign in "+-*":
        return applied(f"{{0}} {sign} {{1}}", dtypes.UNKNOWN, left, right)
    left, right = to_number(left), to_number(right)
    kind = dtypes.common([left.kind, right.kind])
    if sign == "/":
        return divided(left, right)
    if sign == "DIV":
        quotient = arithmetic("/", left, right)
        return applied("{0} // nullif({1}, 0)", kind, left, right) if kind == dtypes.BIGINT else to_integer(quotient)
    if kind.is_decimal and sign == "*":
        kind = dtypes.decimal(left.kind.scale + right.kind.scale)
    wide = {dtypes.BIGINT: "BIGINT", dtypes.LARGEINT: "HUGEINT", dtypes.DOUBLE: "DOUBLE"}.get(
        kind, f"DECIMAL(38, {left.kind.scale})"
    )
    first = "{0}" if kind == dtypes.UNKNOWN else f"CAST({{0}} AS {wide})"
    return applied(f"{first} {sign} {'nullif({1}, 0)' if sign == '%' else '{1}'}", kind, left, right)
