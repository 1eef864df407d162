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
    colocate.COLOCATE_JOIN,
    colocate.LOCAL_AGGREGATE,
    colocate.LOCAL_DISTINCT,
    *_READING,
    PLAN_CACHE,
)


def optimise(plan: QueryPlan, rules: Collection[str]) -> QueryPlan:
    def prune(scan: Scan) -> None:
        for name, rule in _PRUNING.items():
            if name in rules:
                rule(scan)

    predicate_pushdown.find_domains(plan)
    if "partition_pruning" in rules:
        for scan in plan.scans.values():
            pruning.prune_partitions(scan)
    for lake in plan.lakes.values():
        if "partition_pruning" in rules:
            lake_pruning.prune_files(lake)
        if "row_group_pruning" in rules:
            lake_pruning.prune_row_groups(lake)
    if "routing" in rules:
        choose_view.route(plan, prune)
    for scan in plan.scans.values():
        if scan.base is None:
            prune(scan)
    if not plan.is_isolated:
        colocate.distribute(plan, rules)
    for name, rule in _READING.items():
        if name in rules:
            rule(plan)
    return plan
