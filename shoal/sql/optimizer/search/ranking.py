"""Recognises ORDER BY score() DESC or a distance, with a LIMIT, so that a search keeps only the best rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa
from sqlglot import exp

from shoal.catalog.schema import Column
from shoal.expressions import rows
from shoal.expressions.nodes import as_call, balanced, column_names, conjuncts, quoted_column
from shoal.native.working_arrays import Mask
from shoal.search.indexes.definitions import L2_DISTANCE
from shoal.search.nearness import Nearness
from shoal.search.picking import DISTANCE, SCORE, Residue, Top
from shoal.sql.optimizer.search.conditions import ConditionReader
from shoal.sql.optimizer.search.placement import is_about, is_rowwise
from shoal.sql.planner.plan import own_nodes, reference_to, sources_of
from shoal.types import arrow

_MAX_COUNT = 1 << 20  # With a greater LIMIT, sorting all rows is no slower.


def _first_key(select: exp.Select) -> tuple[exp.Expr, exp.Ordered] | None:
    """The value that a SELECT of one table is first ordered by, if it has a LIMIT and could stop early."""
    order = select.args.get("order")
    if not (order and select.args.get("limit") and len(sources_of(select)) == 1 and is_rowwise(select)):
        return None
    key = order.expressions[0].this.unnest()
    if isinstance(key, exp.Column) and not key.table:
        key = next(each.unalias().unnest() for each in select.expressions if each.alias == key.name)
    return (key, order.expressions[0]) if _count(select) <= _MAX_COUNT else None


def _count(select: exp.Select) -> int:
    return sum(int(each.expression.name) for each in map(select.args.get, ("limit", "offset")) if each)


def is_by_score(select: exp.Select, alias: str) -> bool:
    found = _first_key(select)
    return found is not None and reference_to(found[0]) == (alias, SCORE.name) and bool(found[1].args.get("desc"))


def nearness_ordered_by(select: exp.Select, reader: ConditionReader) -> Nearness | None:
    if (found := _first_key(select)) is None or (nearness := reader.nearness(found[0])) is None:
        return None
    if bool(found[1].args.get("desc")) == (nearness.index.metric == L2_DISTANCE):  # The farthest come first.
        return None
    return replace(nearness, are_nulls_first=bool(found[1].args.get("nulls_first")))


def _with_distances(select: exp.Select, tree: exp.Expr, alias: str) -> None:
    found = _first_key(select)
    assert found is not None
    key = found[0].copy()
    for each in [node for node in own_nodes(tree) if as_call(node, key.name) and node == key]:
        each.replace(quoted_column(DISTANCE.name, alias))


def use_distances(select: exp.Select, alias: str) -> None:
    """The search has the distances that it is ordered by, so SQL need not read the vectors for them."""
    _with_distances(select, select, alias)


def _test(condition: exp.Expr, names: Sequence[str], arrays: Sequence[pa.Array], row_count: int) -> Mask:
    given = pa.table([*arrays, pa.nulls(row_count)], [*names, "__shoal_none"])
    return arrow.as_mask(rows.compute(condition, given, "the WHERE").cast(pa.bool_()))


def can_test_early(rest: Sequence[exp.Expr], alias: str, columns: dict[str, Column]) -> bool:
    """Whether what a search leaves of a WHERE can be tested on some rows by themselves."""
    return all(is_about(each, alias) and {*column_names(each)} <= {*columns, SCORE.name} for each in rest)


def top_of(select: exp.Select, alias: str, columns: dict[str, Column], *, by_distance: bool) -> Top:
    residue = None
    if rest := conjuncts(select.args.get("where")):
        condition = balanced(exp.And, [exp.Paren(this=each.copy()) for each in rest])
        if by_distance:
            _with_distances(select, condition, alias)
        names = column_names(condition)
        for column in condition.find_all(exp.Column):
            column.set("table", None)
        residue = Residue([columns[each] for each in names], partial(_test, condition, names))
    return Top(_count(select), len(select.args["order"].expressions) > 1, residue)
