"""Which conditions of a SELECT may be tested on one of its sources alone, before it is joined."""

from typing import NamedTuple

from sqlglot import exp

from shoal.expressions.functions import registry
from shoal.expressions.nodes import Call, balanced, conjuncts
from shoal.sql.planner.plan import grouping_sets, own_nodes, reference_to, sources_of


class Conjunct(NamedTuple):
    node: exp.Expr
    may_go: bool  # Once the source's rows have passed it, it need not be tested again.


def _is_inner(join: exp.Join) -> bool:
    return not join.side and join.kind not in ("SEMI", "ANTI")


def conjuncts_for(select: exp.Select, source: exp.Expr) -> list[Conjunct]:
    """They may be about any source. Rows that fail one which is about this source alone do not matter.

    A row that an outer join loses comes back as NULLs. There a condition counts only if NULLs fail it, and it stays.
    """
    joins, where = select.args.get("joins") or [], conjuncts(select.args.get("where"))
    own = source.parent if isinstance(source.parent, exp.Join) else None
    has_right_join = any(each.side in ("RIGHT", "FULL") for each in joins)
    if has_right_join or source.args.get("joins") or (own and not _is_inner(own)):
        found = [Conjunct(each, may_go=False) for each in where if not each.find(exp.Is)]
        if own and own.side in ("", "LEFT") and not source.args.get("joins"):
            found += (Conjunct(each, may_go=True) for each in conjuncts(own.args.get("on")))
        return found
    on = (each for join in joins if _is_inner(join) for each in conjuncts(join.args.get("on")))
    return [Conjunct(each, may_go=True) for each in (*where, *on)]


def drop(select: exp.Select, nodes: list[exp.Expr]) -> None:
    """Takes conjuncts out of the WHERE and the ONs."""
    dropped = set(map(id, nodes))
    for owner, key in ((select, "where"), *((join, "on") for join in select.args.get("joins") or ())):
        written = conjuncts(owner.args.get(key))
        if len(kept := [each for each in written if id(each) not in dropped]) < len(written):
            enclosed = [exp.Paren(this=each) if isinstance(each, exp.Connector) else each for each in kept]
            condition = balanced(exp.And, enclosed) if kept else None
            owner.set(key, condition or exp.true() if key == "on" else condition and exp.Where(this=condition))


def is_rowwise(select: exp.Select) -> bool:
    """Whether each row that passes its WHERE gives one result, whatever the other rows are."""
    if grouping_sets(select) is not None or any(map(select.args.get, ("distinct", "having", "qualify"))):
        return False
    nodes = (node for each in (*select.expressions, select.args.get("order")) if each for node in own_nodes(each))
    return not any(isinstance(each, exp.Window) or (isinstance(each, Call) and _gives_rows(each)) for each in nodes)


def _gives_rows(node: Call) -> bool:
    return "explode" in node.name or node.name in (
        "$rows",
        "unnest",
        "unlist",
        "generate_subscripts",
        "regexp_split_to_table",
    )


def is_about(node: exp.Expr, alias: str) -> bool:
    """Whether its value follows from one row of that source."""
    return not any(
        isinstance(each, exp.Query)
        or registry.varies_by_row(each)
        or (isinstance(each, exp.Column) and each.table != alias)
        for each in node.walk()
    )


def push_into_subqueries(select: exp.Select) -> None:
    """Moves conditions on plain columns of a view or a subquery into it, where they are beside their table."""
    for source in sources_of(select):
        inner = source.this
        is_open = isinstance(source, exp.Subquery) and isinstance(inner, exp.Select) and not source.alias_column_names
        if (
            not is_open
            or not is_rowwise(inner)
            or any(each.args.get(key) for each in (source, inner) for key in ("limit", "offset"))
        ):
            continue
        plain = {each.alias: each.unalias() for each in inner.expressions if reference_to(each)}
        moved = []
        for node, may_go in conjuncts_for(select, source):
            names = {each.name for each in node.find_all(exp.Column)}
            if may_go and names and names <= plain.keys() and is_about(node, source.alias):
                moved.append(node)
        drop(select, moved)
        for node in moved:
            own = node.transform(
                lambda each, plain=plain: plain[each.name].copy() if isinstance(each, exp.Column) else each
            )
            inner.where(own, copy=False)
