"""Sends a SELECT to an asynchronous view that is fresh, and that answers it exactly.

Both are flattened into SELECTs on one wide table. From there the matching is that of synchronous views.
"""

from contextlib import suppress
from typing import NamedTuple

from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.catalog.schema import split_table_name
from shoal.catalog.values import Table
from shoal.editlog.errors import InputError
from shoal.expressions.dialect import fold_identifier
from shoal.expressions.functions.conversions import PLAIN_CAST
from shoal.expressions.nodes import AggregateCall, as_call, quoted_column
from shoal.scheduling.timetable import all_jobs
from shoal.sql.async_views.flat_join import FlatJoin, equal_columns, flatten
from shoal.sql.async_views.freshness import BoundView
from shoal.sql.async_views.state import USE_FOR_REWRITE, derivation_of, state_of
from shoal.sql.optimizer.view_rewrite import Matcher, MismatchError
from shoal.sql.planner.bind import Namespace
from shoal.sql.planner.plan import QueryPlan, Scan, grouping_sets, is_aggregation, own_nodes, sources_of
from shoal.storage.views.compiled import CompiledView
from shoal.storage.views.definition import COUNT, HLL_UNION, MAX, MIN, SUM, UNION, Measure, ViewDefinition, ViewKey
from shoal.types import dtypes

Clauses = dict[str, object]

UNROUTED = "unrouted"  # in the meta of a table whose own partitions the statement has to find

_MEASURES = {"count": COUNT, "sum": SUM, "min": MIN, "max": MAX, "bitmap_union": UNION, "hll_union": HLL_UNION}


class _Output(NamedTuple):
    name: str  # of the view's column
    node: exp.Expr


def _is_stored_as_is(dtype: ColumnType) -> bool:
    """A view keeps a TIME as text, for one, and so would give a query another type and another order."""
    return not {dtypes.TIME, dtypes.NULL} & set(dtypes.leaves(dtype))


def _has_aggregate(node: exp.Expr) -> bool:
    return any(map(is_aggregation, own_nodes(node)))


def _as_measure(node: exp.Expr) -> tuple[str, exp.Expr | None] | None:
    """The function and the argument of an aggregate whose results can be merged."""
    if (cast := as_call(node, PLAIN_CAST)) and cast.dtype == dtypes.BIGINT:  # as around a sum of integers
        node = cast.expressions[0] if as_call(cast.expressions[0], "sum") else node
    if not isinstance(node, AggregateCall) or node.name not in _MEASURES:
        return None
    [argument] = node.expressions or [exp.Star()]
    if isinstance(argument, exp.Distinct | exp.Order):
        return None
    return _MEASURES[node.name], None if argument.is_star else argument.unnest()


def _matched(query: FlatJoin, view: Table, keys: list[_Output], measured: list[_Output] | None) -> Clauses:
    """With `measured`, the view's rows are groups, which the query merges."""
    types = {fold_identifier(column.name): column.type for column in view.schema.columns}
    measures = [(name, *found) for name, node in measured or () if (found := _as_measure(node))]
    definition = ViewDefinition(
        (),
        (),
        tuple(ViewKey("", types[name]) for name, _ in keys),
        tuple(Measure(function, "", types[name]) for name, function, _ in measures),
        is_grouped=measured is not None,
    )
    compiled = CompiledView([], [node for _, node in keys], [argument for *_, argument in measures], None)
    names = [*(name for name, _ in keys), *(name for name, *_ in measures)]
    return Matcher(query.select, query.columns, definition, compiled, names).clauses()


def _row_for_row(query: FlatJoin, view: Table, outputs: list[_Output]) -> Clauses:
    """The query has the view's own groups, so it needs no merging, and may use any of the view's aggregates."""
    select = query.select.copy()
    if any(as_call(each, "grouping", "grouping_id") for each in own_nodes(select)):
        raise MismatchError("it asks about its groups")
    select.set("group", None)
    if having := select.args.get("having"):
        select.where(having.pop().this, copy=False)
    clauses = _matched(query._replace(select=select), view, outputs, None)
    parts = (each for value in clauses.values() for each in (value if isinstance(value, list) else [value]))
    if any(_has_aggregate(each) for each in parts if isinstance(each, exp.Expr)):
        raise MismatchError("it has an aggregate that the view lacks")
    return clauses | {"group": None, "having": None}


def _match(query: FlatJoin, own: FlatJoin, bound: BoundView) -> Clauses:
    view = bound.view
    if any(own.select.args.get(key) for key in ("distinct", "having", "qualify", "limit")) or own.select.find(
        exp.Window
    ):
        raise MismatchError("the view has DISTINCT, HAVING, LIMIT or a window, and is another query")
    if query.shape != own.shape or not set(own.conditions) <= set(query.conditions):
        raise MismatchError("it does not repeat the view's joins and WHERE")
    rest = [each for each in query.conditions if each not in own.conditions]
    # Of two equal columns, a grouping set may make only one NULL.
    leaders = equal_columns(own) if len(grouping_sets(query.select) or ()) < 2 else {}
    query.select.set("where", exp.Where(this=exp.and_(*rest)) if rest else None)
    for column in (*query.select.find_all(exp.Column), *own.select.find_all(exp.Column)):
        if column.table and column.name in leaders:
            column.set("this", exp.to_identifier(leaders[column.name], quoted=True))
    outputs = [
        _Output(fold_identifier(column.name), node.unalias().unnest())
        for column, node, dtype in zip(view.schema.columns, own.select.expressions, bound.plan.types, strict=True)
        if _is_stored_as_is(dtype)
    ]
    outputs = [each for each in outputs if each.node.find(exp.Column) or _has_aggregate(each.node)]
    if (own_sets := grouping_sets(own.select)) is None:
        return _matched(query, view, outputs, None)
    if len(own_sets) > 1:
        raise MismatchError("the view has grouping sets, and is another query")
    sets = grouping_sets(query.select) or []
    # Without keys there is one row however few the tables have, and no condition can take it away.
    if list(map(set, sets)) == [set(own_sets[0])] and (own_sets[0] or not rest):
        with suppress(MismatchError):
            return _row_for_row(query, view, outputs)
    if not own_sets[0]:
        raise MismatchError("the view has a single row, which lacks something")
    return _matched(query, view, [each for each in outputs if not _has_aggregate(each.node)], outputs)


def _by_table_ids(plan: QueryPlan, query: exp.Expr) -> exp.Expr | None:
    query = query.copy()
    for node in query.find_all(exp.Table):
        if (
            node.name in plan.virtuals
            or node.name in plan.lakes
            or ((scan := plan.scan_of(node)) and scan.chosen is not None)
        ):
            return None
        if scan:
            node.set("this", exp.to_identifier(str(scan.table.id)))
    return query


def _as_a_whole(plan: QueryPlan, select: exp.Select, bound: BoundView, alias: str) -> Clauses | None:
    """Any query is answered by a view that has just that query."""
    if select.args.get("order") or len(select.expressions) != len(bound.view.schema.columns):
        return None
    if not all(map(_is_stored_as_is, bound.plan.types)):
        return None
    if (own := _by_table_ids(plan, select)) is None or own != _by_table_ids(bound.plan, bound.plan.query):
        return None
    pairs = zip(bound.view.schema.columns, select.expressions, strict=True)
    items = [
        exp.alias_(quoted_column(fold_identifier(column.name), alias), item.alias, quoted=True)
        for column, item in pairs
    ]
    return {**dict.fromkeys(select.args), "expressions": items}


def _candidates(plan: QueryPlan, namespace: Namespace) -> list[Table]:
    """The smallest first."""
    snapshot, read_ids = namespace.snapshot, {scan.table.id for scan in plan.scans.values()}
    views = []
    for view in (snapshot.table_by_id(job.id) for job in all_jobs(snapshot) if not job.statement):
        source_ids = set(derivation_of(view).source_ids)
        is_offered = dict(view.schema.properties).get(USE_FOR_REWRITE, "").lower() != "false"
        is_seen = namespace.user.sees(*split_table_name(view.name))
        if source_ids and source_ids <= read_ids and is_offered and is_seen and state_of(view).is_steady:
            views.append(view)
    return sorted(views, key=lambda view: int(snapshot.rowsets(view)["rows"].sum()))


def _clauses_on(plan: QueryPlan, select: exp.Select, bound: BoundView) -> Clauses | None:
    """None if the two have nothing in common."""
    if any(UNROUTED in each.meta for each in select.find_all(exp.Table)):
        return None
    alias = sources_of(select)[0].alias
    if whole := _as_a_whole(plan, select, bound, alias):
        return whole
    own_select = bound.plan.query
    own = flatten(bound.plan, own_select, alias) if isinstance(own_select, exp.Select) else None
    query = flatten(plan, select, alias) if own else None
    return _match(query, own, bound) if query and own else None


def _send(plan: QueryPlan, select: exp.Select, view: Table, clauses: Clauses) -> None:
    scans = [scan for scan in map(plan.scan_of, select.find_all(exp.Table)) if scan]
    first, alias = scans[0], sources_of(select)[0].args["alias"].this
    for scan in scans:
        del plan.scans[scan.name]
    columns = {fold_identifier(column.name): column for column in view.schema.columns}
    plan.scans[first.name] = Scan(first.name, first.paths, first.snapshot, view, columns, None)
    source = exp.Table(this=exp.to_identifier(first.name, quoted=True), alias=exp.TableAlias(this=alias))
    for key, value in {**clauses, "from_": exp.From(this=source)}.items():
        select.set(key, value)


def route(plan: QueryPlan, namespace: Namespace) -> None:
    for view in _candidates(plan, namespace):
        try:
            bound = BoundView(namespace, view, None)
            if not bound.is_fresh:
                plan.notes.append(f"view {view.name}: passed over, as it is not fresh")
                continue
        except InputError:
            plan.notes.append(f"view {view.name}: passed over, as its query fails; mv_infos() says why")
            continue
        for select in list(plan.query.find_all(exp.Select)):
            is_attached = select.root() is plan.query.root()  # It is not if a SELECT around it has gone to the view.
            try:
                if is_attached and select.args.get("from_") and (clauses := _clauses_on(plan, select, bound)):
                    _send(plan, select, view, clauses)
                    plan.notes.append(f"view {view.name}: chosen")
            except MismatchError as reason:
                plan.notes.append(f"view {view.name}: passed over, as {reason}")
