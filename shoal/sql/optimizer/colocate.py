"""The rule that moves work into the buckets: colocate joins, groups within a bucket, and local distinct."""

from collections.abc import Collection

from sqlglot import exp

from shoal.editlog.errors import InputError
from shoal.sql.optimizer.bucket_locality import Local, Locality, NotLocalError
from shoal.sql.optimizer.two_phase import Splitter, counted_distinctly
from shoal.sql.planner.plan import (
    Exchange,
    QueryPlan,
    buckets_read,
    grouping_sets,
    is_aggregation,
    own_nodes,
    sources_of,
)

COLOCATE_JOIN, LOCAL_AGGREGATE, LOCAL_DISTINCT = "colocate_join", "local_aggregate", "local_distinct"
FORCE, FORBID = "LOCAL_DISTINCT", "NO_LOCAL_DISTINCT"


def _hints(select: exp.Select) -> set[str]:
    return {each.name for each in hint.expressions} if (hint := select.args.get("hint")) else set()


def _split(select: exp.Select, name: str, local: Local, rules: Collection[str]) -> tuple[Splitter, list[str]]:
    """Cuts a SELECT as late as it can be cut, and returns EXPLAIN's notes on that.

    Raises if no cut would gain anything.
    """
    notes = [f"join op: {join}(COLOCATE[])[]" for join in local.joins]
    counts_distinct = any(counted_distinctly(node) for node in own_nodes(select) if is_aggregation(node))
    may_add = FORCE in _hints(select) or (LOCAL_DISTINCT in rules and FORBID not in _hints(select))
    is_worthwhile = bool(local.joins) or (local.is_worthwhile and LOCAL_AGGREGATE in rules)
    if (sets := grouping_sets(select)) is not None:
        is_final = bool(local.keys_in_every(sets)) and LOCAL_AGGREGATE in rules
        try:
            (splitter := Splitter(select, name)).after_groups(sets, local, is_final=is_final, may_add_distinct=may_add)
        except NotLocalError as obstacle:
            if not is_worthwhile or (FORCE in _hints(select) and counts_distinct):
                raise
            notes.append(f"aggregate: after the buckets, as {obstacle}")
        else:
            if is_final:
                return splitter, [*notes, "aggregate: LOCAL, as each group lies in one bucket"]
            if is_worthwhile or counts_distinct:
                return splitter, [
                    *notes,
                    "aggregate: partial, with LOCAL DISTINCT" if counts_distinct else "aggregate: partial",
                ]
    if not is_worthwhile:
        raise NotLocalError("one DuckDB does as well")
    (splitter := Splitter(select, name)).after_rows()
    return splitter, notes


def _row_limit(select: exp.Select) -> exp.Limit | None:
    """If any rows will do, no bucket needs to give more than the query does."""
    limit, offset = select.args.get("limit"), select.args.get("offset")
    is_plain = grouping_sets(select) is None and not any(
        map(select.args.get, ("order", "distinct", "having", "qualify"))
    )
    if limit is None or not is_plain or select.find(exp.Window):
        return None
    count = sum(int(each.expression.name) for each in (limit, offset) if each is not None)
    return exp.Limit(expression=exp.Literal.number(count)) if count < 2**62 else None


def _distribute_select(plan: QueryPlan, select: exp.Select, locality: Locality, rules: Collection[str]) -> bool:
    name, local = f"__buckets{len(plan.exchanges)}", None
    try:
        local = locality.of_rows(select)
        splitter, notes = _split(select, name, local, rules)
    except NotLocalError as obstacle:
        if local is None and any(not join.this.args.get("view") for join in select.args.get("joins") or ()):
            plan.notes.append(f"join: colocate: false, reason: {obstacle}")
        if any(counted_distinctly(node) for node in own_nodes(select) if is_aggregation(node)):
            if FORCE in _hints(select):
                raise InputError(
                    f"The hint {FORCE} cannot give the right answer here: {obstacle}. Remove it."
                ) from None
            plan.notes.append(f"distinct: over all buckets, as {obstacle}")
        return False
    if len(buckets_read(local.scans, local.lake)) <= (0 if local.lake else 1):
        plan.notes += [*notes, "at most one bucket has rows, so nothing fans out"]
    else:
        limit = _row_limit(select)
        query = splitter.finish()
        query.set("limit", limit)
        plan.exchanges.append(Exchange(name, query, local.scans, notes, splitter.is_partial, local.lake))
    return True


def distribute(plan: QueryPlan, rules: Collection[str]) -> None:
    """Moves what it can of a plan into the buckets.

    It works from the top down, and stays out of a subquery within an expression, which may depend on the row at hand.
    """
    if plan.scans and all(scan.base and scan.chunks.keys() <= {0} for scan in plan.scans.values()):
        return  # a view's groups are one bucket
    locality = Locality(plan, may_join=COLOCATE_JOIN in rules)
    pending = [plan.query]
    while pending:
        query = pending.pop()
        if (ctes := query.args.get("with_")) and not ctes.args.get("recursive"):
            pending += [cte.this for cte in ctes.expressions]
        if isinstance(query, exp.Subquery | exp.SetOperation):
            pending += filter(None, (query.this, query.args.get("expression")))
        elif isinstance(query, exp.Select) and not _distribute_select(plan, query, locality, rules):
            pending += [source for source in sources_of(query) if isinstance(source, exp.Subquery)]
