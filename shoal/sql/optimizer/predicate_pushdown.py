"""The first rule: which values of each scan's columns can matter, by the conditions above it."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from sqlglot import exp

from shoal.catalog.schema import Column
from shoal.editlog.errors import InputError
from shoal.expressions import duckdb_pool
from shoal.expressions.duckdb_sql import for_duckdb
from shoal.expressions.functions import registry
from shoal.expressions.functions.definition import Volatility
from shoal.expressions.growth import may_outgrow
from shoal.expressions.nodes import Call, conjuncts
from shoal.search.picking import SCORE
from shoal.sql.planner.domains import AND, IS_NULL, OR, Domain, Test, domain_of
from shoal.sql.planner.plan import QueryPlan, Reference, Scan, grouping_sets, own_nodes, reference_to, sources_of

OPERATORS: dict[type, str] = {
    exp.EQ: "==",
    exp.NEQ: "<>",
    exp.LT: "<",
    exp.LTE: "<=",
    exp.GT: ">",
    exp.GTE: ">=",
    exp.NullSafeEQ: "==",
}
MIRRORED = str.maketrans("<>", "><")
_UNKNOWN = object()
_MAX_COMPUTED_COUNT = 8  # of one list's constants, since each takes a query

Tests = dict[Reference, Test]


def written(node: exp.Expr) -> Any:
    if isinstance(node, exp.Null | exp.Boolean):
        return node.this if isinstance(node, exp.Boolean) else None
    if isinstance(node, exp.Literal):
        text = node.name
        if node.is_string:
            return text
        if "e" in text.lower():
            return float(text)
        return Decimal(text) if "." in text else int(text)
    if isinstance(node, exp.Neg) and isinstance(node.this, exp.Literal):
        return value.copy_negate() if isinstance(value := written(node.this), Decimal) else -value
    if isinstance(node, exp.Cast) and node.this.is_string:  # only a time is cast like this
        return (date if node.to.this is exp.DType.DATE else datetime).fromisoformat(node.this.name)
    return _UNKNOWN


def _is_computed_early(node: exp.Expr) -> bool:
    """Whether to compute a constant while planning.

    A function in Python would cost more to import than pruning by its value is likely to save.
    """
    if isinstance(node, Call):
        function = registry.function_of(node)
        return function.volatility is not Volatility.PER_ROW and not function.udfs
    return not isinstance(node, exp.Column | exp.Query | exp.Any | exp.All)


def constant(node: exp.Expr) -> Any:
    if (value := written(node)) is not _UNKNOWN:
        return value
    if all(map(_is_computed_early, node.walk())) and not may_outgrow(node):
        with suppress(InputError, OverflowError, ValueError):
            return duckdb_pool.query(f"SELECT {for_duckdb(node)}", None, "a constant")[0][0].as_py()
    return _UNKNOWN


def _combined(operator: str, parts: list[Tests]) -> Tests:
    """An OR says something only of a column that all its sides speak of."""
    by_column = defaultdict(list)
    for tests in parts:
        for reference, test in tests.items():
            by_column[reference].append(test)
    return {key: Test(operator, own) for key, own in by_column.items() if operator == AND or len(own) == len(parts)}


def _comparison(operator: str, column: exp.Expr, other: exp.Expr) -> Tests:
    if not reference_to(column):
        column, other, operator = other, column, operator if operator == "<>" else operator.translate(MIRRORED)
    if not (reference := reference_to(column)) or (value := constant(other)) is _UNKNOWN:
        return {}
    return {reference: Test(operator, value)}


def tests_of(node: exp.Expr) -> Tests:
    node = node.unnest()
    if isinstance(node, exp.And | exp.Or):
        return _combined(AND if isinstance(node, exp.And) else OR, [tests_of(each) for each in node.flatten()])
    if type(node) in OPERATORS:
        found = _comparison(OPERATORS[type(node)], node.this, node.expression)
        is_null_safe = isinstance(node, exp.NullSafeEQ)
        return {key: Test(IS_NULL) if is_null_safe and test.operand is None else test for key, test in found.items()}
    if isinstance(node, exp.Predicate) and reference_to(node.this) and not node.args.get("negate"):
        if isinstance(node, exp.Between) and not node.args.get("symmetric"):
            ends = ((">=", node.args["low"]), ("<=", node.args["high"]))
            return _combined(AND, [_comparison(operator, node.this, end) for operator, end in ends])
        if (
            isinstance(node, exp.In)
            and sum(written(each) is _UNKNOWN for each in node.expressions) <= _MAX_COMPUTED_COUNT
        ):
            return _combined(OR, [_comparison("==", node.this, each) for each in node.expressions])
        if isinstance(node, exp.Is) and isinstance(node.expression, exp.Null):
            return {(node.this.table, node.this.name): Test(IS_NULL)}
    return {}


def equalities(conditions: list[exp.Expr], kind: type[exp.Expr] = exp.EQ) -> set[tuple[Reference, Reference]]:
    """Returns the pairs of columns that the conditions equate, both ways round."""
    pairs = [(reference_to(each.this), reference_to(each.expression)) for each in conditions if type(each) is kind]
    return {pair for left, right in pairs if left and right for pair in ((left, right), (right, left))}


def _from_above(select: exp.Select, wanted: dict[int, Test]) -> Tests:
    """Returns those tests of a SELECT's results, by position, that may as well be made of its sources."""
    sets = grouping_sets(select)
    distinct = select.args.get("distinct")
    is_distinct_on = bool(distinct and distinct.args.get("on"))
    is_barrier = is_distinct_on or any(select.args.get(key) for key in ("limit", "offset", "qualify"))
    if is_barrier or len(sets or ()) > 1 or any(isinstance(node, exp.Window) for node in own_nodes(select)):
        return {}
    found = [{key: test} for at, test in wanted.items() if (key := reference_to(select.expressions[at]))]
    return _combined(AND, found)


def _select_tests(select: exp.Select, wanted: dict[int, Test]) -> Tests:
    """A row that an outer join loses comes back as NULLs, so there a test counts only if NULL fails it."""
    joins = select.args.get("joins") or []
    everywhere = list(conjuncts(select.args.get("where")))
    parts = [_from_above(select, wanted)]
    for join in joins:
        if (
            not join.side
            and join.kind not in ("SEMI", "ANTI")
            and not any(each.side in ("RIGHT", "FULL") for each in joins)
        ):
            everywhere += conjuncts(join.args.get("on"))
        elif join.side == "LEFT" and (on := join.args.get("on")):
            parts.append({key: test for key, test in tests_of(on).items() if key[0] == join.this.alias_or_name})
    tests = _combined(AND, [*parts, *map(tests_of, everywhere)])
    if any(join.side for join in joins):
        tests = {key: test for key, test in tests.items() if not test.accepts_null}
    certain = _combined(AND, [parts[0], *map(tests_of, everywhere)]) if (pairs := equalities(everywhere)) else {}
    implied = [{other: certain[own]} for own, other in pairs if own in certain and not certain[own].accepts_null]
    return _combined(AND, [tests, *implied])


def _narrow(plan: QueryPlan, query: exp.Expr, wanted: dict[int, Test], known: Mapping[int, Tests]) -> None:
    if isinstance(query, exp.Subquery | exp.SetOperation):
        is_open = not (query.args.get("limit") or query.args.get("offset") or query.args.get("by_name"))
        for side in filter(None, (query.this, query.args.get("expression"))):
            _narrow(plan, side, wanted if is_open and isinstance(query, exp.Subquery | exp.Union) else {}, known)
    if not isinstance(query, exp.Select):
        return
    tests = _combined(AND, [_select_tests(query, wanted), known.get(id(query), {})])
    for source in sources_of(query):
        own = {name: test for (alias, name), test in tests.items() if alias == source.alias_or_name}
        if scan := plan.table_scan_of(source):
            stored = (name for name in own if name in scan.columns and name != SCORE.name)
            scan.domains = {scan.columns[name]: domain_of(own[name], scan.columns[name]) for name in stored}
        elif isinstance(source, exp.Subquery) and isinstance(source.this, exp.Query):
            names = source.alias_column_names or source.this.named_selects
            _narrow(plan, source.this, {names.index(name): test for name, test in own.items() if name in names}, known)


def domains_within(where: exp.Where, scan: Scan) -> dict[Column, Domain]:
    """Returns the values that a condition on one table alone allows for each column."""
    return {scan.columns[name]: domain_of(test, scan.columns[name]) for (_, name), test in tests_of(where.this).items()}


def find_domains(plan: QueryPlan, known: Mapping[int, Tests]) -> None:
    """`known` has further tests of sources, by the id of their SELECT."""
    for query in plan.query.find_all(exp.Query):
        parent = query.parent
        is_source = isinstance(parent, exp.From | exp.Join) and query.arg_key == "this"
        if not is_source and not (isinstance(parent, exp.Subquery | exp.SetOperation) and isinstance(query, exp.Query)):
            _narrow(plan, query, {}, known)
