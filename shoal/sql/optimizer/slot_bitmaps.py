"""Counts distinct slots by setting bits, and takes coarser grouping sets from the finest, in one pass over the rows.

A bitmap covers one block of slots, so that a group with few users never pays for a whole bucket's worth.
"""

from sqlglot import exp

from shoal.expressions.functions.aggregate.basic import COUNT_BITS, SET_BITS
from shoal.expressions.functions.conversions import number_literal
from shoal.expressions.nodes import Typed, aggregate_call, call, quoted_column, without_modifiers
from shoal.sql.optimizer.two_phase import REPEATABLE, counted_distinctly, grouping_of
from shoal.sql.planner.plan import Exchange, QueryPlan, grouping_sets, is_aggregation
from shoal.types import dtypes

_BLOCK_BITS = 10


def _of_slot(operator: str, slot: exp.Expr, number: int) -> Typed:
    return call(operator, dtypes.BIGINT, Typed(slot.copy(), dtypes.BIGINT), number_literal(str(number)))


def _bits_set(node: exp.Expr, slot: exp.Expr) -> exp.Expr:
    """Returns the aggregate that replaces a count of distinct slots, with the same FILTER."""
    last = 2**_BLOCK_BITS - 1
    bounds = number_literal("0"), number_literal(str(last))
    bits = aggregate_call(SET_BITS, dtypes.UNKNOWN, _of_slot("&", slot, last), *bounds).node
    return exp.Filter(this=bits, expression=node.expression) if isinstance(node, exp.Filter) else bits


def _aggregated(name: str, column: exp.Column) -> exp.Expr:
    return aggregate_call(name, dtypes.UNKNOWN, Typed(column.copy(), dtypes.UNKNOWN)).node


def _select(items: dict[str, exp.Expr], source: exp.Expr, group: list[exp.Expr]) -> exp.Select:
    named = [exp.alias_(node, name, quoted=True) for name, node in items.items()]
    return exp.Select(
        expressions=named, from_=exp.From(this=source), group=exp.Group(expressions=group) if group else None
    )


def _rewrite(query: exp.Select, slot: exp.Expr, sets: list[list[exp.Expr]]) -> exp.Select:
    keys = {key: quoted_column(f"k{at}") for at, key in enumerate(dict.fromkeys(each for own in sets for each in own))}
    block, totals = quoted_column("block"), list[str]()
    finest = {name.name: key for key, name in keys.items()} | {block.name: _of_slot(">>", slot, _BLOCK_BITS).node}
    by_block: dict[str, exp.Expr] = {}
    by_group: dict[str, exp.Expr] = {}
    for item in query.expressions:
        node = item.unalias().copy()
        own = quoted_column(item.alias)
        if not is_aggregation(node):
            by_block[item.alias] = node.transform(lambda each: keys[each].copy() if each in keys else each)
            by_group[item.alias] = own
            continue
        name = without_modifiers(node).name
        merging = name if name in REPEATABLE else "sum"
        is_bitmap = counted_distinctly(node) is not None
        finest[item.alias] = _bits_set(node, slot) if is_bitmap else node
        is_of_block = exp.EQ(this=grouping_of(block.copy()), expression=exp.Literal.number(0))
        merged = _aggregated(COUNT_BITS if is_bitmap else merging, own)
        by_block[item.alias] = exp.Case(ifs=[exp.If(this=is_of_block, true=merged)])
        by_group[item.alias] = _aggregated(merging, own)
        totals.append(item.alias)
    rows = _select(finest, query.args["from_"].this, [exp.Literal.number(at + 1) for at in range(len(keys) + 1)])
    for clause in ("joins", "where"):
        rows.set(clause, query.args.get(clause))
    tuples = [exp.Tuple(expressions=[*(keys[key].copy() for key in own), block.copy()]) for own in sets]
    if [] in sets:  # A grand total has its row even if there are no blocks.
        tuples.append(exp.Tuple())
    blocks = _select(by_block, rows.subquery(copy=False), [exp.GroupingSets(expressions=tuples)])
    return _select(by_group, blocks.subquery(copy=False), [quoted_column(n) for n in by_group if n not in totals])


def _count_by_bits(exchange: Exchange) -> None:
    items = [each.unalias() for each in exchange.query.expressions]
    aggregates = list(filter(is_aggregation, items))
    counted = {each for node in aggregates for each in counted_distinctly(node) or ()}
    names = {without_modifiers(each).name for each in aggregates}
    if len(counted) != 1 or not names <= {*REPEATABLE, "count", "count_if"}:
        return
    sets = grouping_sets(exchange.query) or []
    if len(sets) == 1:  # a plain GROUP BY is by position
        sets = [[items[int(each.name) - 1] for each in sets[0]]]
    if not any(isinstance(key, exp.Literal) for own in sets for key in own):
        exchange.query = _rewrite(exchange.query, counted.pop().copy(), sets)
        exchange.notes.append("distinct: by bitmaps of slots")


def use_bitmaps(plan: QueryPlan) -> None:
    for exchange in plan.exchanges:
        if exchange.is_partial and exchange.scans and all(scan.has_slot_as_key for scan in exchange.scans):
            _count_by_bits(exchange)
