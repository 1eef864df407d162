"""The rules, in order. Each can be turned off with SET disable_rules, which never changes an answer."""

from collections.abc import Callable, Collection

from sqlglot import exp

from shoal.sql import conditions, distribution, pruning, slots
from shoal.sql.plan import Plan

_PRUNING: dict[str, Callable[[Plan], None]] = {
    "partition_pruning": pruning.prune_partitions,
    "bucket_pruning": pruning.prune_buckets,
    "row_group_pruning": pruning.prune_row_groups,
}
RULES = (*_PRUNING, distribution.COLOCATE_JOIN, distribution.LOCAL_AGGREGATE, distribution.LOCAL_DISTINCT, "slots")


def optimise(plan: Plan, rules: Collection[str]) -> Plan:
    if plan.is_resolved:
        conditions.find_domains(plan)
        for name, rule in _PRUNING.items():
            if name in rules:
                rule(plan)
        distribution.distribute(plan, rules)
        if "slots" in rules:
            slots.use_slots(plan)
    for hint in list(plan.query.find_all(exp.Hint)) + [h for e in plan.exchanges for h in e.query.find_all(exp.Hint)]:
        hint.pop()
    return plan
