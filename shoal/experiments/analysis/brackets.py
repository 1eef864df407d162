"""The first of the two passes that a quantile over events takes. It finds out roughly where each quantile lies.

The second then keeps exact values only near there, and counts each user's events up to there, for the interval.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from shoal.experiments.enrolment.segments import Partial
from shoal.experiments.planning.plan import ExperimentPlan
from shoal.experiments.spec.metrics import EVERY_VALUE, Bracket, BracketKey
from shoal.experiments.stats.quantiles import Distribution, pooled

_MARGIN = 0.005  # as a share of the events. It is twenty times the error of one thinning.


def _bracket(distribution: Distribution, level: float) -> Bracket:
    values, counts = distribution
    shares = counts.cumsum() / counts.sum()
    low, high = shares.searchsorted([level - _MARGIN, level + _MARGIN])
    # The threshold must have values on both sides. Where many are equal, that may be the value below the quantile.
    nearest = int(np.abs(shares[: max(len(shares) - 1, 1)] - level).argmin())
    padded = np.concatenate([[-np.inf], values, [np.inf, np.inf]])
    return Bracket(float(values[nearest]), (float(padded[low]), float(padded[high + 2])))


def with_brackets(plan: ExperimentPlan, run: Callable[[ExperimentPlan], Partial]) -> ExperimentPlan:
    probes = tuple(metric for metric in plan.metrics if metric.is_over_events)
    if not probes:
        return plan
    found = run(plan._replace(metrics=probes, per_bucket=False))
    parts: dict[tuple[int, BracketKey], list[Distribution]] = defaultdict(list)
    for (cell, at), own in found.distributions.items():
        parts[at, found.cells[cell].bracket_key] += own
    brackets: dict[str, dict[BracketKey, Bracket]] = {metric.name: {} for metric in probes}
    for (at, key), own in parts.items():
        metric = probes[at - 1]
        assert metric.quantile is not None
        bracket = _bracket(pooled(own), metric.quantile)
        # A bucket's own quantile may lie anywhere.
        brackets[metric.name][key] = bracket._replace(ends=EVERY_VALUE) if plan.per_bucket else bracket
    return plan._replace(metrics=tuple(each._replace(brackets=brackets.get(each.name)) for each in plan.metrics))
