"""A few picked rows say which keys of a joined table can matter, so that it is pruned as if the query listed them."""

from typing import Any

from sqlglot import exp

from shoal.sql.optimizer.predicate_pushdown import Tests, equalities
from shoal.sql.optimizer.search.placement import conjuncts_for
from shoal.sql.planner.domains import OR, Test
from shoal.sql.planner.plan import QueryPlan, reference_to, sources_of
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.scan.picked_rows import read_picked

_MOST_ROWS = 256  # The keys of more are likely to be in every row group.


def _picked_values(plan: QueryPlan, source: exp.Expr, name: str, cache: Cache | None) -> list[Any] | None:
    """All the values but NULL that a source's column can have, if a search has left few."""
    if source.alias_column_names:
        return None
    if isinstance(source, exp.Subquery) and isinstance(inner := source.this, exp.Select):
        found = next((reference_to(each) for each in inner.expressions if each.alias == name), None)
        own = [each for each in sources_of(inner) if found and each.alias_or_name == found[0]]
        return _picked_values(plan, own[0], found[1], cache) if found and own else None
    scan = plan.scan_of(source)
    if scan is None or scan.search is None or scan.row_count() > _MOST_ROWS:
        return None
    if not ((column := scan.columns[name]).type.is_integer or column.type.is_plain_text or column.type.is_time):
        return None
    return list(read_picked(scan.picked, [column], cache)[column].drop_null().unique().to_pylist())


def tests_by_joins(plan: QueryPlan, cache: Cache | None) -> dict[int, Tests]:
    """Returns, by the id of each SELECT, what its sources' columns must be to join a picked row."""
    found: dict[int, Tests] = {}
    for select in plan.query.find_all(exp.Select):
        sources = {each.alias_or_name: each for each in sources_of(select)}
        for alias, source in sources.items() if len(sources) > 1 else ():
            if (scan := plan.table_scan_of(source)) and scan.search:
                continue
            for own, (other, name) in equalities([each.node for each in conjuncts_for(select, source)]):
                is_of_other = own[0] == alias and other != alias and other in sources
                if is_of_other and (values := _picked_values(plan, sources[other], name, cache)) is not None:
                    found.setdefault(id(select), {})[own] = Test(OR, [Test("==", each) for each in values])
    return found
