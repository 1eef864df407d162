"""Tells whether DuckDB could work on a query for long without asking for rows, and so without a chance to pause it."""

import math

from sqlglot import exp

from shoal.expressions.nodes import conjuncts
from shoal.sql.planner.plan import QueryPlan

_MAX_SELECT_COUNT = 100  # DuckDB's own planning can be neither paused nor cancelled
_MAX_PAIR_COUNT = 10**9


def _row_count(plan: QueryPlan, source: exp.Expr) -> int:
    """Only a table's is known."""
    if scan := plan.table_scan_of(source):
        return scan.row_count()
    virtual = plan.virtuals.get(source.name) if isinstance(source, exp.Table) else None
    return (virtual.row_count if virtual else None) or 1


def _pair_count(plan: QueryPlan, select: exp.Select) -> int:
    """How many combinations of rows a join has to try, if it has no equality to hash."""
    joins, where = select.args.get("joins") or [], select.args.get("where")
    if not joins or any(each.args.get("using") for each in joins):
        return 0
    for condition in (where.this if where else None, *(each.args.get("on") for each in joins)):
        for part in conjuncts(condition):
            if isinstance(part, exp.EQ | exp.NullSafeEQ) and all(
                side.find(exp.Column) for side in part.iter_expressions()
            ):
                return 0
    return math.prod(_row_count(plan, each.this) for each in (select.args["from_"], *joins))


def may_spin(plan: QueryPlan) -> bool:
    selects = list(plan.query.find_all(exp.Select))
    return len(selects) > _MAX_SELECT_COUNT or any(_pair_count(plan, each) > _MAX_PAIR_COUNT for each in selects)
