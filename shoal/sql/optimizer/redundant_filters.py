"""The rule that drops a condition which statistics prove of every row that is left, so its column is not read."""

from datetime import date
from typing import Any

from sqlglot import exp

from shoal.catalog.schema import Column
from shoal.expressions.nodes import conjuncts
from shoal.sql.optimizer.predicate_pushdown import OPERATORS, written
from shoal.sql.planner.domains import Test, domain_of
from shoal.sql.planner.plan import QueryPlan, Scan, reference_to, sources_of
from shoal.types import dtypes


def _is_exact(test: Test, column: Column) -> bool:
    """Whether every value in the test's domain passes the test."""
    value = test.operand
    if column.type.is_text:
        return isinstance(value, str) and test.operator == "=="
    if column.type.is_time:
        return isinstance(value, date) and not getattr(value, "tzinfo", None) and test.operator != "<>"
    return (
        (column.type == dtypes.BOOLEAN or column.type.is_integer) and isinstance(value, int) and test.operator != "<>"
    )


def _comparisons(node: exp.Expr) -> list[tuple[str, Any]]:
    if isinstance(node, exp.Between) and not node.args.get("symmetric") and not node.args.get("negate"):
        return [(">=", node.args["low"]), ("<=", node.args["high"])]
    return [(OPERATORS[type(node)], node.expression)] if type(node) in OPERATORS else []


def _is_proven(node: exp.Expr, alias: str, scan: Scan) -> bool:
    tests = [Test(operator, written(other)) for operator, other in _comparisons(node)]
    reference = reference_to(node.this) if tests else None
    column = scan.columns.get(reference[1]) if reference and reference[0] == alias else None
    if column is None or not all(_is_exact(test, column) for test in tests):
        return False
    domains = [domain_of(test, column) for test in tests]  # each is one interval, so its ends stand for a range
    for group in scan.row_groups:
        low, high, null_count, _ = group.range(column)
        if null_count or not all(each.holds(low) and each.holds(high) for each in domains):
            return False
    return True


def drop_conditions(plan: QueryPlan) -> None:
    """Drops the conditions that pruning has made true of every row.

    It comes after `direct_read`, as DuckDB reads whole files, with the row groups that were ruled out.
    """
    for query in (plan.query, *(each.query for each in plan.exchanges)):
        for where in list(query.find_all(exp.Where)):
            sources = sources_of(where.parent) if isinstance(where.parent, exp.Select) else []
            scan = plan.scan_of(sources[0]) if len(sources) == 1 and not sources[0].alias_column_names else None
            if scan is not None and not (scan.is_direct or scan.search) and scan.chunks and not scan.merged_count:
                kept = [each for each in conjuncts(where) if not _is_proven(each, sources[0].alias_or_name, scan)]
                if len(kept) < len(conjuncts(where)):
                    where.replace(exp.Where(this=exp.and_(*kept, copy=False)) if kept else None)
