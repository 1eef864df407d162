"""One cap for all groups of an experiment. A percentile takes a pass of its own over the data to find."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import product

from shoal.editlog.errors import InputError
from shoal.experiments.enrolment.segments import Partial
from shoal.experiments.planning.plan import ExperimentPlan
from shoal.experiments.spec.metrics import Metric
from shoal.experiments.spec.option_values import Cap
from shoal.experiments.spec.options import EVERY_METRIC
from shoal.experiments.stats.quantiles import Distribution, Quantile, pooled


def _rule(metric: Metric, rules: Mapping[str, Cap]) -> Cap | None:
    rule = rules.get(metric.name, rules.get(EVERY_METRIC))
    if metric.quantile is not None:
        if metric.name in rules:
            raise InputError(f"Metric {metric.name} is a quantile, which extreme values do not move. Remove its cap.")
        return None
    if rule and metric.is_ratio and not rule.is_percentile:
        raise InputError(f"Metric {metric.name} is a ratio, whose two sides need different caps. Give a percentile.")
    return rule


def _percentile(parts: list[Distribution], percent: float) -> float:
    """Returns the percentile among users whose value is not 0.

    Where few buy anything, the 99th percentile of all would be 0.
    """
    values, counts = pooled(parts)
    cap = Quantile(Distribution(values[values != 0], counts[values != 0]), percent / 100).value
    if math.isnan(cap):
        return math.inf
    return max(cap, 0.0) if (values == 0).any() else cap


def with_caps(
    plan: ExperimentPlan, rules: Mapping[str, Cap], run: Callable[[ExperimentPlan], Partial]
) -> ExperimentPlan:
    chosen = {metric.name: rule for metric in plan.metrics if (rule := _rule(metric, rules))}
    probes = [
        Metric(metric.name, metric.aggregates, (formula,), quantile=0.5, period=metric.period)
        for metric in plan.metrics
        for formula in metric.formulas
        if metric.name in chosen and chosen[metric.name].is_percentile
    ]
    caps: dict[str, dict[str | None, tuple[float, ...]]] = {
        name: {} if rule.is_percentile else {None: (rule.value,)} for name, rule in chosen.items()
    }
    if probes:
        found = run(plan._replace(cluster=()).totals_only(probes))
        parts: dict[tuple[int, str | None], list[Distribution]] = defaultdict(list)
        for (cell, at), own in found.distributions.items():
            parts[at, found.cells[cell].experiment] += own
        for (at, probe), experiment in product(enumerate(probes, 1), {cell.experiment for cell in found.cells}):
            cap = _percentile(parts[at, experiment], chosen[probe.name].value)
            caps[probe.name][experiment] = (*caps[probe.name].get(experiment, ()), cap)
    return plan._replace(metrics=tuple(metric._replace(caps=caps.get(metric.name)) for metric in plan.metrics))
