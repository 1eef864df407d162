"""Decides what each scan's search tests and ranks, runs it, and leaves the rest of the query to DuckDB."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from sqlglot import exp

from shoal.catalog.schema import Column
from shoal.editlog.errors import CancelledError, InputError
from shoal.expressions.functions.text.matching import MATCH
from shoal.expressions.nodes import Call, as_call, conjuncts
from shoal.lake.columns import has_moments
from shoal.lake.reading.searched import SearchedLake, by_file
from shoal.lake.table import Access, Split
from shoal.search.conditions import And, Condition, Near
from shoal.search.indexes.definitions import VectorIndex, buildable
from shoal.search.indexes.vectors import Effort
from shoal.search.picking import DISTANCE, SCORE, Picks, Runner, Search, Spanned
from shoal.sql.optimizer.lake_pruning import wanted_splits
from shoal.sql.optimizer.search import placement, ranking
from shoal.sql.optimizer.search.conditions import ConditionReader, Translated, one_range
from shoal.sql.planner.plan import MIN_CACHED_ROWS, LakeScan, QueryPlan, Scan, sources_of
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.format.layout import ADDRESS
from shoal.storage.key_models import merges_on_read
from shoal.storage.scan import picked_rows
from shoal.storage.scan.searched_files import SearchedTable

_MOST_SHARE = 0.2  # If more rows than this pass a comparison, DuckDB tests it faster than an index finds them.
_MOST_SHARE_OF_VECTORS = 0.99  # A vector index leaves out only rows that are known to fail before it is asked.
_SAMPLED_SPANS = 8
_UNINDEXED_DISTANCE = (
    "a distance is computed from the vectors. An ANN index serves only its own metric and a constant vector, "
    "nearest first with a LIMIT on one table, or within a bound"
)
_MOST_TESTED_GROUPS = 64  # Within so few beyond one a file, a search also compares columns that have no index.


class SearchResources(NamedTuple):
    """What a statement gives its searches."""

    cache: Callable[[], Cache | None]
    runner: Runner
    effort: Effort


class _Tested(NamedTuple):
    """A condition that a search could test, and the conjuncts that could then go."""

    condition: Condition
    nodes: list[exp.Expr]
    has_match: bool


def _splits(scan: LakeScan, access: Access) -> Iterator[Split]:
    for at in scan.places.tolist():
        yield from wanted_splits(access, scan.row_group_domains, scan.table.files[at])


def _searched(scan: Scan | LakeScan, resources: SearchResources, *, uses_indexes: bool) -> SearchedTable | SearchedLake:
    if isinstance(scan, LakeScan):
        indexes = buildable(scan.indexes) if uses_indexes else []
        return SearchedLake(scan.table, indexes, resources.cache(), partial(_splits, scan))
    if (cache := resources.cache() if scan.stored_count >= MIN_CACHED_ROWS else None) is not None:
        cache.begin([scan.table.id])
    return SearchedTable(
        scan.paths, scan.snapshot, scan.table, scan.partitions, scan.wanted_buckets, scan.matching, cache
    )


def _testable_columns(scan: Scan | LakeScan) -> dict[str, Column]:
    """A lake's moments are stored in UTC, and compared in the session's zone."""
    left_out = (
        {each.column for each in scan.table.columns if has_moments(each.kind)}
        if isinstance(scan, LakeScan)
        else ADDRESS
    )
    return {name: column for name, column in scan.columns.items() if column not in left_out and column != SCORE}


def _all_of(tested: list[_Tested]) -> Condition | None:
    conditions = tuple(each.condition for each in tested)
    return And(conditions) if len(conditions) > 1 else next(iter(conditions), None)


def _tested(select: exp.Select, source: exp.Expr, reader: ConditionReader) -> list[_Tested]:
    found: list[_Tested] = []
    for node, may_go in placement.conjuncts_for(select, source):
        near = reader.near(node)
        if (translated := Translated(near) if near else reader.read(node)) is None:
            continue
        nodes = [node] if may_go and translated.is_exact else []
        for at, earlier in enumerate(found):
            if joined := one_range(earlier.condition, translated.condition):
                found[at] = _Tested(joined, earlier.nodes + nodes, has_match=False)
                break
        else:
            found.append(_Tested(translated.condition, nodes, any(as_call(each, MATCH) for each in node.walk())))
    return found


def _is_indexed(tested: _Tested) -> bool:
    return not tested.has_match and all(each.name for each in tested.condition.indexes)


def _selective(tested: list[_Tested], table: Spanned, most_share: float) -> list[_Tested]:
    """Those that indexes answer, and that few rows pass. The largest of the first few spans stands for the table."""
    if not (indexed := list(filter(_is_indexed, tested))):
        return []
    spans = table.spans([index for each in indexed for index in each.condition.indexes], is_pruned=True)
    sample = max(islice(spans, _SAMPLED_SPANS), key=lambda each: each.row_count, default=None)
    return [each for each in indexed if sample and each.condition.share(sample) <= most_share]


def _give_picks(scan: Scan | LakeScan, found: list[Picks]) -> None:
    if isinstance(scan, Scan):
        scan.chunks = picked_rows.by_bucket(found)
    else:
        scan.picked = by_file(found)
        scan.places = scan.places[np.array([scan.table.files[at].location in scan.picked for at in scan.places], bool)]


class _Searcher:
    """Searches one source of one SELECT."""

    def __init__(
        self, source: exp.Expr, scan: Scan | LakeScan, resources: SearchResources, *, uses_indexes: bool
    ) -> None:
        assert source.parent_select is not None
        self._select, self._source, self._scan = source.parent_select, source, scan
        self._resources, self._uses_indexes = resources, uses_indexes
        self._alias, self._columns = source.alias_or_name, _testable_columns(scan)
        indexes = buildable(scan.indexes) if uses_indexes else ()
        self._reader = ConditionReader(self._alias, self._columns, indexes, resources.effort)

    def _ranked(self, search: Search, table: Spanned) -> list[Picks] | None:
        """It is None if the best rows cannot be told yet. DuckDB then orders all that match."""
        select, alias, columns = self._select, self._alias, self._columns | {SCORE.name: SCORE, DISTANCE.name: DISTANCE}
        ordered_by = DISTANCE if search.nearness else ranking.column_ordered_by(select, columns)
        if not self._uses_indexes or ordered_by is None:
            return None
        if not ranking.can_test_early(conjuncts(select.args.get("where")), alias, self._columns):
            return None
        search.top = ranking.top_of(select, alias, columns, ordered_by)
        try:
            found = search.run(table, self._resources.runner)
        except CancelledError:
            raise
        except InputError:  # The query fails again as it runs, where what a view hides is kept out of the message.
            return None
        if search.nearness:
            ranking.use_distances(select, alias)
            self._scan.columns = self._scan.columns | {DISTANCE.name: DISTANCE}
        return found

    def run(self) -> None:
        scan, select, reader = self._scan, self._select, self._reader
        tested = _tested(select, self._source, reader) if self._uses_indexes else []
        nearness, matching = ranking.nearness_ordered_by(select, reader), [each for each in tested if each.has_match]
        if not (scan.scored or nearness or matching or any(map(_is_indexed, tested))):
            return
        table = _searched(scan, self._resources, uses_indexes=self._uses_indexes)
        chosen = _selective(tested, table, _MOST_SHARE_OF_VECTORS if nearness else _MOST_SHARE) + matching
        if not (scan.scored or nearness or chosen):
            return
        by_values = []
        if isinstance(table, SearchedTable) and table.spare_group_count <= _MOST_TESTED_GROUPS:
            others = (each for each in tested if each.nodes and not any(each is own for own in chosen))
            by_values = [each for each in others if not isinstance(each.condition, Near)]
        scored = list(filter(None, map(reader.match, scan.scored)))
        if len(scored) < len(scan.scored):
            raise InputError("With score(), a search string is text or a parameter. Work it out beforehand.")
        search = Search(_all_of(chosen), _all_of(by_values), scored, nearness)
        placement.drop(select, [node for each in chosen + by_values for node in each.nodes])
        if (found := self._ranked(search, table)) is None:
            search.top = search.nearness = None
            search.page = ranking.take_page(select) if self._uses_indexes else None
            found = search.run(table, self._resources.runner)
        scan.search = search
        _give_picks(scan, found)


def pick_rows(plan: QueryPlan, resources: SearchResources, *, uses_indexes: bool) -> None:
    """Without `uses_indexes` it only gives rows their scores, which nothing else can."""
    scans = plan.table_scans.values()
    if not any(scan.scored or (uses_indexes and (plan.has_match or scan.indexes)) for scan in scans):
        return
    for select in list(plan.query.find_all(exp.Select)):  # the outer ones first
        if uses_indexes:
            placement.push_into_subqueries(select)
        for source in sources_of(select):
            scan = plan.table_scan_of(source)
            merges = isinstance(scan, Scan) and (scan.base is not None or merges_on_read(scan.table.schema))
            if isinstance(scan, Scan | LakeScan) and not merges and not source.alias_column_names:
                _Searcher(source, scan, resources, uses_indexes=uses_indexes).run()
    has_vectors = any(isinstance(index, VectorIndex) for scan in scans for index in scan.indexes)
    if has_vectors and any(each.name.endswith("_approximate") for each in plan.query.find_all(Call)):
        plan.notes.append(_UNINDEXED_DISTANCE)
