"""The rules, in order. Each can be turned off with SET disable_rules, which never changes an answer."""

from collections.abc import Callable, Collection

from shoal.sql.optimizer import (
    choose_view,
    colocate,
    direct_read,
    lake_pruning,
    narrow_sums,
    predicate_pushdown,
    pruning,
    redundant_filters,
    slot_bitmaps,
    slot_keys,
    substrings,
)
from shoal.sql.optimizer.search.direct_answer import answer_directly
from shoal.sql.optimizer.search.join_keys import tests_by_joins
from shoal.sql.optimizer.search.rule import SearchResources, pick_rows
from shoal.sql.planner.plan import QueryPlan, Scan

_PRUNING: dict[str, Callable[[Scan], None]] = {
    "bucket_pruning": pruning.prune_buckets,
    "row_group_pruning": pruning.prune_row_groups,
}
_READING: dict[str, Callable[[QueryPlan], None]] = {
    "slots": slot_keys.use_slots,
    "slot_bitmaps": slot_bitmaps.use_bitmaps,
    "narrow_sums": narrow_sums.find_summed,
    "substrings": substrings.find_substrings,
    "direct_read": direct_read.read_directly,
    "proven_conditions": redundant_filters.drop_conditions,
}
PLAN_CACHE = "plan_cache"
RULES = (
    "partition_pruning",
    "routing",
    *_PRUNING,
    "indexes",
    "join_keys",
    "direct_answer",
    colocate.COLOCATE_JOIN,
    colocate.LOCAL_AGGREGATE,
    colocate.LOCAL_DISTINCT,
    *_READING,
    PLAN_CACHE,
)


def _prune_partitions(plan: QueryPlan, rules: Collection[str]) -> None:
    for scan in plan.scans.values():
        if "partition_pruning" in rules and _is_open(scan):
            pruning.prune_partitions(scan)
    for lake in plan.lakes.values():
        if "partition_pruning" in rules and lake.search is None:
            lake_pruning.prune_files(lake)
        if "row_group_pruning" in rules and lake.search is None:
            lake_pruning.prune_row_groups(lake)


def _is_open(scan: Scan) -> bool:
    """Whether its rows have yet to be chosen, by a view's own pruning or by a search."""
    return scan.base is None and scan.search is None


def optimise(plan: QueryPlan, rules: Collection[str], resources: SearchResources) -> QueryPlan:
    def prune(scan: Scan) -> None:
        for name, rule in _PRUNING.items():
            if name in rules:
                rule(scan)

    predicate_pushdown.find_domains(plan, {})
    _prune_partitions(plan, rules)
    if "routing" in rules:
        choose_view.route(plan, prune)
    for scan in filter(_is_open, plan.scans.values()):
        prune(scan)
    pick_rows(plan, resources, uses_indexes="indexes" in rules)
    is_joined = len(plan.table_scans) > 1 and any(scan.search for scan in plan.scans.values())
    if is_joined and "join_keys" in rules and (known := tests_by_joins(plan, resources.cache())):
        predicate_pushdown.find_domains(plan, known)
        _prune_partitions(plan, rules)
        for scan in filter(_is_open, plan.scans.values()):
            prune(scan)
    if "direct_answer" in rules:
        answer_directly(plan)
    if plan.direct_answer:
        return plan
    if not plan.is_isolated:
        colocate.distribute(plan, rules)
    for name, rule in _READING.items():
        if name in rules:
            rule(plan)
    return plan
