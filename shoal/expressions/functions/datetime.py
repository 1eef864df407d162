"""Doris's functions of dates and times that take a unit, a format, a mode or a zone."""

import re
from collections.abc import Callable
from datetime import datetime

from sqlglot import exp

from shoal.editlog.errors import InputError
from shoal.expressions.functions.registry import UNITS
from shoal.expressions.operators import (
    Typed,
    applied,
    interval,
    shifted,
    time_literal,
    to_integer,
    to_text,
    to_time,
    to_timestamp,
)
from shoal.types import dtypes, time_zones

_SAME_SPECIFIERS = "abdfHIjmpSUwYy%"  # in MySQL's formats and in strftime's
_SPECIFIERS = {"c": "%-m", "e": "%-d", "h": "%I", "i": "%M", "k": "%-H", "l": "%-I", "M": "%B", "s": "%S", "v": "%V"}
_SPECIFIERS |= {"r": "%I:%M:%S %p", "T": "%H:%M:%S", "W": "%A", "x": "%G"} | {c: f"%{c}" for c in _SAME_SPECIFIERS}
_JAVA_FORMATS = {"yyyyMMdd": "%Y%m%d", "yyyy-MM-dd": "%Y-%m-%d", "yyyy-MM-dd HH:mm:ss": "%Y-%m-%d %H:%i:%s"}


def constant_text(value: Typed, what: str) -> str:
    if not isinstance(value.node, exp.Literal):
        raise InputError(f"{what} must be a constant.")
    return value.node.name


def _format(value: Typed) -> Typed:
    def translate(match: re.Match[str]) -> str:
        if match[1] in "DuVX":
            raise InputError(f"The format %{match[1]} is not supported. Use week() or day() for that part.")
        return _SPECIFIERS.get(match[1], match[1])

    text = constant_text(value, "A date's format")
    return Typed(exp.Literal.string(re.sub("%(.)", translate, _JAVA_FORMATS.get(text, text))), dtypes.STRING)


def _parsed(text: Typed, form: Typed) -> Typed:
    """As in MySQL, a date may be followed by a time that the format does not ask for."""
    form = _format(form)
    if re.search("%-?[HIMSf]", form.node.name):
        return applied("try_strptime({0}, [{1}, {1} || '.%f'])", dtypes.DATETIME, to_text(text), form)
    return applied("CAST(try_strptime({0}, [{1}, {1} || ' %H:%M:%S']) AS DATE)", dtypes.DATE, to_text(text), form)


def _week(moment: Typed, mode: int, *, has_year: bool) -> Typed:
    """MySQL's modes: 1 starts weeks on Monday, 2 avoids a week 0, and 4 swaps the rule for the first week."""
    into_week = "(isodow({0}) - 1)" if mode & 1 else "dayofweek({0})"
    # A week belongs to the year of its fourth day, or else of its first.
    deciding = f"(CAST({{0}} AS DATE) + CAST({3 * (bool(mode & 1) != bool(mode & 4))} - {into_week} AS INT))"
    if has_year or mode & 2:
        sql = f"(dayofyear({deciding}) + 6) // 7" + f" + 100 * year({deciding})" * has_year
    else:
        sql = f"({deciding} - make_date(year({{0}}), 1, 1) + 7) // 7"
    return applied(sql, dtypes.BIGINT, to_time(moment))


def _truncated(first: Typed, second: Typed) -> Typed:
    moment, unit = (second, first) if first.node.is_string and first.node.name.lower() in UNITS else (first, second)
    if (name := constant_text(unit, "The unit of date_trunc").lower()) not in UNITS:
        raise InputError(f"The unit of date_trunc is one of {', '.join(UNITS)}.")
    moment = to_time(moment)
    duck_type = "DATE" if moment.kind == dtypes.DATE else "TIMESTAMP"
    return applied(f"CAST(date_trunc('{name}', {{0}}) AS {duck_type})", moment.kind, moment)


def time_functions(zone: str, now: datetime) -> dict[str, Callable[..., Typed]]:
    """`now` is the statement's one moment, with a zone."""
    to_local, to_utc = time_zones.conversions(zone)
    local = now.astimezone(time_zones.find_zone(zone))

    def current(digits: Typed | None = None, moment: datetime = local) -> Typed:
        step = 10 ** (6 - min(int(constant_text(digits, "The precision")) if digits else 0, 6))
        return time_literal(moment.replace(microsecond=moment.microsecond // step * step), is_date=False)

    def seconds(moment: Typed | None = None, form: Typed | None = None) -> Typed:
        given = current() if moment is None else _parsed(moment, form) if form else moment
        in_utc = applied(to_utc, dtypes.DATETIME, to_timestamp(given))
        return applied("CASE WHEN year({0}) < 1970 THEN 0 ELSE epoch_us({0}) // 1000000 END", dtypes.BIGINT, in_utc)

    def from_seconds(count: Typed, form: Typed | None = None) -> Typed:
        sql = "CASE WHEN {0} BETWEEN 0 AND 253402300799 THEN make_timestamp({0} * 1000000) END"
        moment = applied(to_local, dtypes.DATETIME, applied(sql, dtypes.DATETIME, to_integer(count)))
        return formatted(moment, form) if form else to_text(moment)

    def formatted(moment: Typed, form: Typed) -> Typed:
        return applied("strftime({0}, {1})", dtypes.STRING, to_timestamp(moment), _format(form))

    def converted(moment: Typed, source: Typed, target: Typed) -> Typed:
        back, forth = (time_zones.conversions(constant_text(each, "A time zone")) for each in (source, target))
        return applied(forth[0], dtypes.DATETIME, applied(back[1], dtypes.DATETIME, to_timestamp(moment)))

    def shift(sign: str, unit: str) -> Callable[..., Typed]:
        return lambda moment, step: shifted(
            moment, sign, step if step.kind in (dtypes.DAY_INTERVAL, dtypes.TIME_INTERVAL) else interval(step, unit)
        )

    def difference(unit: str) -> Callable[..., Typed]:
        return lambda a, b: applied(
            f"date_sub('{unit}', {{1}}, {{0}})", dtypes.BIGINT, to_timestamp(a), to_timestamp(b)
        )

    def week(has_year: bool) -> Callable[..., Typed]:
        return lambda moment, mode=None: _week(
            moment, int(constant_text(mode, "The mode")) if mode else 0, has_year=has_year
        )

    return {
        **dict.fromkeys(
            ("now", "current_timestamp", "localtime", "localtimestamp"), lambda digits=None: current(digits)
        ),
        **dict.fromkeys(("curdate", "current_date"), lambda: time_literal(local, is_date=True)),
        **dict.fromkeys(("date_add", "adddate"), shift("+", "day")),
        **dict.fromkeys(("date_sub", "subdate"), shift("-", "day")),
        **{f"{unit}s_{verb}": shift(sign, unit) for unit in UNITS for verb, sign in (("add", "+"), ("sub", "-"))},
        **{f"{unit}s_diff": difference(unit) for unit in UNITS},
        "utc_timestamp": lambda: current(None, now),
        "add_months": shift("+", "month"),
        "date_trunc": _truncated,
        "date_format": formatted,
        "str_to_date": _parsed,
        "unix_timestamp": seconds,
        "from_unixtime": from_seconds,
        "convert_tz": converted,
        "week": week(False),
        "yearweek": week(True),
    }
