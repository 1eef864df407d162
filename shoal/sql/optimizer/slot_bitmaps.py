"""Counts distinct slots by setting bits, and takes coarser grouping sets from the finest, in one pass over the rows.

A bitmap covers one block of slots, so that a group with few users never pays for a whole bucket's worth.
"""

from sqlglot import exp

from shoal.expressions.dialect import quoted_column, template
from shoal.sql.optimizer.two_phase import REPEATABLE, counted_distinctly
from shoal.sql.planner.plan import Exchange, Plan, grouping_sets, is_aggregation

_BLOCK_BITS = 10


def _call(node: exp.Expr) -> exp.Expr:
    call: exp.Expr = node.this if isinstance(node, exp.Filter) else node
    return call


def _select(items: dict[str, exp.Expr], source: exp.Expr, group: list[exp.Expr]) -> exp.Select:
    named = [exp.alias_(node, name, quoted=True) for name, node in items.items()]
    return exp.Select(
        expressions=named, from_=exp.From(this=source), group=exp.Group(expressions=group) if group else None
    )


def _rewrite(query: exp.Select, slot: exp.Expr, sets: list[list[exp.Expr]]) -> exp.Select:
    keys = {key: quoted_column(f"k{at}") for at, key in enumerate(dict.fromkeys(each for own in sets for each in own))}
    block, totals = quoted_column("block"), list[str]()
    finest = {name.name: key for key, name in keys.items()} | {block.name: template(f"{{0}} >> {_BLOCK_BITS}", slot)}
    by_block: dict[str, exp.Expr] = {}
    by_group: dict[str, exp.Expr] = {}
    for item in query.expressions:
        node, own = item.unalias().copy(), quoted_column(item.alias)
        if not is_aggregation(node):
            by_block[item.alias] = node.transform(lambda each: keys[each].copy() if each in keys else each)
            by_group[item.alias] = own
            continue
        call, finest[item.alias] = _call(node), node
        merging = call.name if call.name in REPEATABLE else "sum"
        is_bitmap = counted_distinctly(node) is not None
        if is_bitmap:
            last = 2**_BLOCK_BITS - 1
            call.set("this", "bitstring_agg")
            call.set("expressions", [template(f"{{0}} & {last}", slot.copy()), *map(exp.Literal.number, (0, last))])
        merged = "bit_count(bit_or({0}))" if is_bitmap else f"{merging}({{0}})"
        by_block[item.alias] = template(f"CASE WHEN grouping({{1}}) = 0 THEN {merged} END", own.copy(), block.copy())
        by_group[item.alias] = template(f"{merging}({{0}})", own)
        totals.append(item.alias)
    rows = _select(finest, query.args["from_"].this, [exp.Literal.number(at + 1) for at in range(len(keys) + 1)])
    for clause in ("joins", "where"):
        rows.set(clause, query.args.get(clause))
    tuples = [exp.Tuple(expressions=[*(keys[key].copy() for key in own), block.copy()]) for own in sets]
    tuples += [exp.Tuple()] * ([] in sets)  # a grand total has its row even if there are no blocks
    blocks = _select(by_block, rows.subquery(copy=False), [exp.GroupingSets(expressions=tuples)])
    return _select(by_group, blocks.subquery(copy=False), [quoted_column(n) for n in by_group if n not in totals])


def _count_by_bits(exchange: Exchange) -> None:
    items = [each.unalias() for each in exchange.query.expressions]
    aggregates = list(filter(is_aggregation, items))
    counted = {each for node in aggregates for each in counted_distinctly(node) or ()}
    if len(counted) != 1 or any(_call(each).name not in (*REPEATABLE, "count", "count_if") for each in aggregates):
        return
    sets = grouping_sets(exchange.query) or []
    if len(sets) == 1:  # a plain GROUP BY is by position
        sets = [[items[int(each.name) - 1] for each in sets[0]]]
    if not any(isinstance(key, exp.Literal) for own in sets for key in own):
        exchange.query = _rewrite(exchange.query, counted.pop().copy(), sets)
        exchange.notes.append("distinct: by bitmaps of slots")


def use_bitmaps(plan: Plan) -> None:
    for exchange in plan.exchanges:
        if exchange.is_partial and all(scan.has_slot_as_key for scan in exchange.scans):
            _count_by_bits(exchange)
