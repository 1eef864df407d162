"""The rule that sends a SELECT to the cheapest view that answers it exactly, unless its table is cheaper still."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from sqlglot import exp

from shoal.catalog.schema import UNIQUE, View
from shoal.catalog.view_coverage import uncovered
from shoal.expressions.dialect import fold_identifier
from shoal.sql.optimizer.predicate_pushdown import domains_within
from shoal.sql.optimizer.view_rewrite import Matcher, MismatchError
from shoal.sql.planner.plan import QueryPlan, Scan, sources_of
from shoal.storage.views.compiled import CompiledView, compiled_view
from shoal.storage.views.definition import definition_of, view_table

_BITMAP_COST = 2  # Uniting a stored bitmap costs as much as reading this many rows of the table.
_MERGE_COST = 10
_NEGLIGIBLE_ROWS = 10_000


class _Candidate(NamedTuple):
    view: View
    scan: Scan
    clauses: dict[str, object]
    weight: int


def _compiled(select: exp.Select, scan: Scan, view: View) -> CompiledView:
    return compiled_view(scan.table.schema, view, sources_of(select)[0].alias)


def match(select: exp.Select, scan: Scan, view: View) -> _Candidate:
    """Returns how the view would answer the SELECT, or raises `MismatchError`."""
    definition = definition_of(view)
    table = view_table(scan.table, view)
    columns = {fold_identifier(column.name): column for column in table.schema.columns}
    names = list(columns)[2:] if definition.exploded else list(columns)
    matcher = Matcher(select, scan.columns, definition, _compiled(select, scan, view), names)
    clauses = matcher.clauses()
    own = Scan(scan.name, scan.paths, scan.snapshot, table, columns, scan.partitions, base=scan, view_name=view.name)
    return _Candidate(view, own, clauses, _BITMAP_COST if matcher.uses_bitmaps else 1)


def _merge_weight(scan: Scan) -> int:
    """The rows of a UNIQUE table's view merge as they are read, which those of the table do not."""
    return _MERGE_COST if scan.table.schema.model == UNIQUE and scan.merged_count else 1


def _choose(select: exp.Select, scan: Scan, prune: Callable[[Scan], None], notes: list[str]) -> _Candidate | None:
    def stored_rows(view: View) -> int:
        return int(scan.snapshot.rowsets(scan.table._replace(id=view.id), scan.chosen)["rows"].sum())

    costs: dict[exp.Expr | None, tuple[int, _Candidate]] = {}
    for view in sorted(scan.table.schema.views, key=stored_rows):
        try:
            if view.failure:
                raise MismatchError("it has failed, and SHOW MATERIALIZED VIEWS says why")
            compiled = _compiled(select, scan, view)
            leading = compiled.exploded or next(iter(compiled.keys), None)
            if leading in costs:  # They are sorted alike, so the smaller reads less.
                raise MismatchError(f"{costs[leading][1].view.name} is smaller")
            each = match(select, scan, view)
            if len(uncovered(scan.snapshot, scan.table, view.id, scan.partitions)):
                raise MismatchError("it is still being built")
        except MismatchError as reason:
            notes.append(f"view {view.name}: passed over, as {reason}")
            continue
        where = each.clauses["where"]
        each.scan.domains = domains_within(where, each.scan) if isinstance(where, exp.Where) else {}
        prune(each.scan)
        costs[leading] = each.scan.row_count() * each.weight * _merge_weight(each.scan), each
    if not costs:
        return None
    cost, best = min(costs.values(), key=lambda pair: pair[0])
    notes += [
        f"view {each.view.name}: passed over, as {best.view.name} reads less"
        for _, each in costs.values()
        if each is not best
    ]
    if scan.domains.keys() - set(scan.table.schema.partition_columns):
        prune(detail := replace(scan))
        detail_rows = detail.row_count()
    else:
        detail_rows = int(scan.snapshot.rowsets(scan.table, scan.partitions)["rows"].sum())
    if cost > max(detail_rows, _NEGLIGIBLE_ROWS):
        notes.append(f"view {best.view.name}: passed over, as the table has only {detail_rows:,} rows to read")
        return None
    notes.append(f"view {best.view.name}: chosen, with {best.scan.row_count():,} rows to read against {detail_rows:,}")
    return best


def route(plan: QueryPlan, prune: Callable[[Scan], None]) -> None:
    """Sends each SELECT to the view that answers it best, if any does.

    `prune` chooses a scan's buckets and row groups.
    """
    if not any(scan.table.schema.views for scan in plan.scans.values()):
        return
    for select in list(plan.query.find_all(exp.Select)):
        for at, source in enumerate(sources_of(select)):
            if (scan := plan.scan_of(source)) is None or not scan.table.schema.views:
                continue
            if at or source.alias_column_names:
                plan.notes.append(f"views of {scan.table.name}: passed over, as it is joined")
            elif scan.scored:
                plan.notes.append(f"views of {scan.table.name}: passed over, as its rows are scored")
            elif scan.tablets is not None:
                plan.notes.append(f"views of {scan.table.name}: passed over, as it names tablets")
            elif best := _choose(select, scan, prune, plan.notes):
                plan.scans[scan.name] = best.scan
                for key, value in best.clauses.items():
                    select.set(key, value)
