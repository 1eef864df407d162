"""The rules, in order. Each can be turned off with SET disable_rules, which never changes an answer."""

from collections.abc import Callable, Collection

from sqlglot import exp

from shoal.sql import conditions, direct, distribution, narrowing, proven, pruning, routing, slot_bitmaps, slots
from shoal.sql.plan import Plan, Scan

_PRUNING: dict[str, Callable[[Scan], None]] = {
    "bucket_pruning": pruning.prune_buckets,
    "row_group_pruning": pruning.prune_row_groups,
}
_READING: dict[str, Callable[[Plan], None]] = {
    "slots": slots.use_slots,
    "slot_bitmaps": slot_bitmaps.use_bitmaps,
    "narrow_sums": narrowing.find_summed,
    "direct_read": direct.read_directly,
    "proven_conditions": proven.drop_conditions,
}
RULES = (
    "partition_pruning",
    "routing",
    *_PRUNING,
    distribution.COLOCATE_JOIN,
    distribution.LOCAL_AGGREGATE,
    distribution.LOCAL_DISTINCT,
    *_READING,
)


def optimise(plan: Plan, rules: Collection[str]) -> Plan:
    def prune(scan: Scan) -> None:
        for name, rule in _PRUNING.items():
            if name in rules:
                rule(scan)

    if plan.is_resolved:
        conditions.find_domains(plan)
        for scan in plan.scans.values() if "partition_pruning" in rules else ():
            pruning.prune_partitions(scan)
        if "routing" in rules:
            routing.route(plan, prune)
        for scan in plan.scans.values():
            if scan.base is None:
                prune(scan)
        distribution.distribute(plan, rules)
        for name, rule in _READING.items():
            if name in rules:
                rule(plan)
    for hint in list(plan.query.find_all(exp.Hint)) + [h for e in plan.exchanges for h in e.query.find_all(exp.Hint)]:
        hint.pop()
    return plan
