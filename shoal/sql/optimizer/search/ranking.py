"""Recognises an ORDER BY a score, a distance or a column, with a LIMIT, so that a search keeps only the first rows."""

from collections.abc import Sequence
from functools import partial

import pyarrow as pa
from sqlglot import exp

from shoal.catalog.schema import Column
from shoal.expressions import rows
from shoal.expressions.nodes import as_call, balanced, column_names, conjuncts, quoted_column
from shoal.native.working_arrays import Mask
from shoal.search.indexes.definitions import L2_DISTANCE, has_terms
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
    is_own = is_about(key, sources_of(select)[0].alias_or_name)
    return (key, order.expressions[0]) if is_own and _count(select) <= _MAX_COUNT else None


def _count(select: exp.Select) -> int:
    return sum(int(each.expression.name) for each in map(select.args.get, ("limit", "offset")) if each)


def take_page(select: exp.Select) -> range | None:
    """The places of the rows that a SELECT of one table needs, if any that its search picks will do.

    The search then passes over the OFFSET's rows, since pages fit together only if one order decides them all.
    """
    is_unordered = select.args.get("limit") and not (select.args.get("order") or select.args.get("where"))
    if not (is_unordered and len(sources_of(select)) == 1 and is_rowwise(select)):
        return None
    stop = _count(select)
    select.set("offset", None)
    return range(stop - _count(select), stop)


def column_ordered_by(select: exp.Select, columns: dict[str, Column]) -> Column | None:
    """SCORE, or a column of numbers or times."""
    found = _first_key(select)
    column = columns.get(found[0].name) if found and reference_to(found[0]) else None
    is_ranked = column and (column.type.is_float or (has_terms(column.type) and not column.type.is_text))
    return column if is_ranked else None


def nearness_ordered_by(select: exp.Select, reader: ConditionReader) -> Nearness | None:
    if (found := _first_key(select)) is None or (nearness := reader.nearness(found[0])) is None:
        return None
    is_farthest_first = bool(found[1].args.get("desc")) == (nearness.index.metric == L2_DISTANCE)
    return None if is_farthest_first else nearness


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


def top_of(select: exp.Select, alias: str, columns: dict[str, Column], ordered_by: Column) -> Top:
    residue = None
    if rest := conjuncts(select.args.get("where")):
        condition = balanced(exp.And, [exp.Paren(this=each.copy()) for each in rest])
        if ordered_by == DISTANCE:
            _with_distances(select, condition, alias)
        names = column_names(condition)
        for column in condition.find_all(exp.Column):
            column.set("table", None)
        residue = Residue([columns[each] for each in names], partial(_test, condition, names))
    first, *later = select.args["order"].expressions
    keeps_ties = bool(later) or ordered_by not in (SCORE, DISTANCE)
    is_descending, are_nulls_first = bool(first.args.get("desc")), bool(first.args.get("nulls_first"))
    return Top(_count(select), ordered_by, is_descending, are_nulls_first, keeps_ties, residue)
