"""Times at a grain: which expressions truncate one, and which need no more of it than a truncated one has."""

import re
from datetime import date

from sqlglot import exp

from shoal.catalog.schema import Column
from shoal.expressions.dialect import Template
from shoal.sql.optimizer.predicate_pushdown import constant, tests_of
from shoal.sql.planner.domains import domain_of
from shoal.types import calendar

_UNITS = list(calendar.UNITS)
_TRUNCATION = re.compile(r"(?:TRY_)?CAST\((?:\{0\} AS DATE|date_trunc\('(\w+)', \{0\}\) AS \w+)\)")
_PART = re.compile(r"(year|quarter|month|day|weekofyear|isodow|last_day|hour|minute)\w*\(\{[0*]\}\)( [-+] 1)?")
_FORMAT_UNITS = {"year": "Yy", "month": "mbB", "day": "djaAwUVG", "hour": "HIp", "minute": "M"}


def _column_under(node: exp.Expr) -> exp.Column | None:
    is_widened = isinstance(node, Template) and node.this == "CAST({0} AS TIMESTAMP)"
    inner = node.expressions[0] if is_widened else node
    return inner if isinstance(inner, exp.Column) else None


def truncation(node: exp.Expr) -> tuple[str, exp.Column] | None:
    if isinstance(node, Template) and (match := _TRUNCATION.fullmatch(node.this)):
        column = _column_under(node.expressions[0])
        return (match[1] or "day", column) if column and (match[1] or "day") in _UNITS else None
    return None


def _needed(node: exp.Expr) -> tuple[str, exp.Column] | None:
    if (found := truncation(node)) or not isinstance(node, Template) or not node.expressions:
        return found
    column = _column_under(node.expressions[0])
    if column and (match := _PART.fullmatch(node.this)):
        return match[1] if match[1] in _UNITS else "day", column
    if column and node.this == "strftime({0}, {1})":
        letters = re.findall("%-?(.)", node.expressions[1].name)
        units = [next((unit for unit, own in _FORMAT_UNITS.items() if each in own), "") for each in letters]
        return (min(units, key=_UNITS.index), column) if units and all(units) else None
    return None


def _is_aligned(node: exp.Expr, column: Column, grain: str) -> bool:
    """Whether a comparison takes whole periods."""
    ends = [node.args["low"], node.args["high"]] if isinstance(node, exp.Between) else [node.expression]
    if not all(isinstance(constant(each), date) for each in ends) or not (tests := tests_of(node)):
        return False
    [test], step = tests.values(), 1_000_000 if column.type.precision == 0 else 1
    edges = [
        -(-edge // step) * step
        for low, high in domain_of(test, column).intervals
        for edge in (low, high + 1)
        if abs(edge) < 2**62
    ]
    starts = calendar.start_of(calendar.period_of(edges, column.type, grain), column.type, grain)
    return bool(starts.tolist() == edges)


def needs_only(node: exp.Expr, name: str, column: Column, grain: str) -> bool:
    """Whether an expression over just this column gives the same for all the times of a period."""
    if not column.type.is_time:
        return False
    if isinstance(node, exp.LT | exp.LTE | exp.GT | exp.GTE | exp.Between):
        return isinstance(node.this, exp.Column) and node.this.name == name and _is_aligned(node, column, grain)
    if (found := _needed(node)) is None or found[1].name != name:
        return False
    return found[0] == grain or (_UNITS.index(grain) < _UNITS.index(found[0]) and grain != "week")
