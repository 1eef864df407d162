"""Where a bucket's query only ever asks whether two ids are the same, it reads their slots instead.

Slots are small dense integers, so DuckDB joins and groups by position, and no text is decoded.
"""

from sqlglot import exp

from shoal.expressions.dialect import fold_identifier
from shoal.sql.planner.plan import QueryPlan, Reference, own_nodes, reference_to, sources_of
from shoal.storage.format.layout import has_slots


class _ValueNeededError(Exception):
    pass


def _key_positions(plan: QueryPlan, query: exp.Expr) -> set[int]:
    """Returns the positions of the query's results that are the key. Raises if anything in it needs the key's value."""
    if isinstance(query, exp.Subquery):
        return _key_positions(plan, query.this)
    if isinstance(query, exp.SetOperation):
        if (positions := _key_positions(plan, query.this)) != _key_positions(plan, query.expression):
            raise _ValueNeededError
        return positions
    assert isinstance(query, exp.Select)
    keys: set[Reference | None] = set()
    sources = sources_of(query)
    for source in sources:
        if scan := plan.scan_of(source):
            keys.add((source.alias_or_name, fold_identifier(scan.table.schema.key_columns[0].name)))
        elif isinstance(source, exp.Subquery):
            keys.update((source.alias, source.this.named_selects[at]) for at in _key_positions(plan, source.this))
    known = {source.alias_or_name for source in sources}
    for node in own_nodes(query):
        if isinstance(node, exp.Query) and node is not query and not any(node is each for each in sources):
            if not (
                isinstance(node.parent, exp.In)
                and _key_positions(plan, node)
                and reference_to(node.parent.this) in keys
            ):
                raise _ValueNeededError
        elif isinstance(node, exp.Column) and (
            node.table not in known or (reference_to(node) in keys and not _is_only_compared(node, query, keys))
        ):
            raise _ValueNeededError
    return {at for at, each in enumerate(query.expressions) if reference_to(each) in keys}


def _is_only_compared(column: exp.Column, select: exp.Select, keys: set[Reference | None]) -> bool:
    parent = column.parent
    assert parent is not None
    if isinstance(parent, exp.EQ | exp.NullSafeEQ):
        return reference_to(parent.this) in keys and reference_to(parent.expression) in keys
    if isinstance(parent, exp.Distinct | exp.AggFunc):
        call = parent.parent if isinstance(parent, exp.Distinct) else parent
        return isinstance(call, exp.AggFunc) and call.name == "count"
    if isinstance(parent, exp.In):
        return bool(parent.args.get("query"))
    if isinstance(parent, exp.Is):
        return isinstance(parent.expression, exp.Null)
    is_grouped = (
        isinstance(parent, exp.Group) or isinstance(parent.parent, exp.GroupingSets) or column.arg_key == "partition_by"
    )
    return is_grouped or (isinstance(parent, exp.Alias) and parent.parent is select)


def use_slots(plan: QueryPlan) -> None:
    for exchange in plan.exchanges:
        if exchange.scans and all(has_slots(scan.table) for scan in exchange.scans):
            try:
                is_unseen = not _key_positions(plan, exchange.query)
            except _ValueNeededError:
                continue
            for scan in exchange.scans:
                scan.has_slot_as_key = is_unseen
