"""The rule for a query that only counts or lists what a search has picked. DuckDB would take most of its time."""

import pyarrow.compute as pc
from sqlglot import exp

from shoal.catalog.schema import Column
from shoal.expressions.nodes import as_call
from shoal.search.picking import DISTANCE, SCORE
from shoal.sql.planner.plan import DirectAnswer, QueryPlan, Scan, reference_to, sources_of
from shoal.storage.scan.picked_rows import MOST_WEIGHT

_CLAUSES = {"expressions", "from_", "order", "limit", "offset", "hint"}


def _column(node: exp.Expr, scan: Scan) -> Column | None:
    """Of a type that DuckDB would hand back as it is."""
    column = scan.columns.get(reference[1]) if (reference := reference_to(node)) else None
    return column if column and column.type.has_order else None


def _sorts_alike(column: Column, scan: Scan) -> bool:
    """Arrow and DuckDB differ on where NaN goes."""
    if column == DISTANCE:
        return not any(pc.is_nan(each.given[DISTANCE]).true_count for each in scan.picked)
    return column == SCORE or not column.type.is_float


def _counts_rows(select: exp.Select) -> bool:
    count = as_call(select.expressions[0].unalias(), "count")
    is_of_all = count is not None and all(isinstance(each, exp.Star) for each in count.expressions)
    return is_of_all and len(select.expressions) == 1 and not select.args.get("order")


def answer_directly(plan: QueryPlan) -> None:
    select = plan.query
    if not isinstance(select, exp.Select) or not {key for key, value in select.args.items() if value} <= _CLAUSES:
        return
    scan = next(map(plan.scan_of, sources_of(select)), None)
    if scan is None or scan.search is None or select.args["from_"].this.args.get("joins"):
        return
    offset, limit = (int(each.expression.name) if each else None for each in map(select.args.get, ("offset", "limit")))
    if _counts_rows(select):
        plan.direct_answer = DirectAnswer(scan, None, [], offset or 0, limit)
        return
    results = {each.alias: _column(each, scan) for each in select.expressions}
    columns, order = [each for each in results.values() if each], []
    for each in select.args["order"].expressions if select.args.get("order") else ():
        is_result = isinstance(each.this, exp.Column) and not each.this.table
        column = results[each.this.name] if is_result else _column(each.this, scan)
        if column is None or not _sorts_alike(column, scan):
            return
        direction = "descending" if each.args.get("desc") else "ascending"
        order.append((column, direction, "at_start" if each.args.get("nulls_first") else "at_end"))
    if len(columns) == len(select.expressions) and sum(each.weight for each in scan.picked) <= MOST_WEIGHT:
        plan.direct_answer = DirectAnswer(scan, columns, order, offset or 0, limit)
