"""Every figure of a result, as arrays by arm and metric. An arm is one group within one block of results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shoal.experiments import statistics
from shoal.experiments.goals import BETTER, ROLES, UNCLEAR, WORSE, Goal
from shoal.experiments.kernels import Floats, Longs
from shoal.experiments.metrics import Metric
from shoal.experiments.moments import COVARIATE, DENOMINATOR, MEANS, VALUE, Moments
from shoal.experiments.quantiles import Quantile, QuantileComparison
from shoal.experiments.statistics import ALPHA, Comparisons, Looks

NO_FAMILY = -1
_ADJUSTED = ("adjusted_mean", "adjusted_control_mean", "unadjusted_difference", "variance_saved", "covariate_p")


class Arms(NamedTuple):
    moments: Moments  # by arm and metric
    quantiles: dict[tuple[int, int], Quantile]  # by the same two
    controls: Longs  # the arm that each is compared with, or -1
    families: Longs  # arms whose p are adjusted together share a number; those of NO_FAMILY get no verdict


def _plain(values: Floats) -> list[list[Any]]:
    """For JSON. A last axis of two is an interval, which needs both its ends."""
    is_known = np.isfinite(values) if values.ndim == 2 else np.isfinite(values).all(axis=-1)
    plain: list[list[Any]] = values.tolist()
    for arm, metric in zip(*np.nonzero(~is_known), strict=True):
        plain[arm][metric] = None
    return plain


class Figures:
    def __init__(self, arms: Arms, metrics: Sequence[Metric], goals: Sequence[Goal], looks: Looks) -> None:
        self._arms, self._metrics, self._looks = arms, metrics, looks
        self._is_ratio = np.array([metric.is_ratio for metric in metrics])
        [self._treated] = np.nonzero(arms.controls >= 0)
        with np.errstate(all="ignore"):
            estimates = self._estimate()
            self._users = estimates.users.astype(np.int64).tolist()
            self._means, self._variances = _plain(estimates.mean), _plain(estimates.variance)
            compared = self._compare(estimates, goals)
        self._rows = dict(zip(self._treated.tolist(), range(len(self._treated)), strict=True))
        self._compared = {
            name: each.tolist() if each.dtype == object else _plain(each) for name, each in compared.items()
        }

    def _estimate(self) -> statistics.Estimates:
        estimates = statistics.estimate(self._arms.moments, self._is_ratio)
        is_quantile = np.array([metric.quantile is not None for metric in self._metrics])
        estimates.mean[:, is_quantile] = estimates.variance[:, is_quantile] = np.nan
        for at, quantile in self._arms.quantiles.items():
            estimates.mean[at], estimates.variance[at] = quantile.value, quantile.variance
        return estimates

    def _compare(self, raw: statistics.Estimates, goals: Sequence[Goal]) -> dict[str, Floats]:
        """By treated arm and metric."""
        arms, is_ratio, sides = self._arms, self._is_ratio, (self._treated, self._arms.controls[self._treated])
        ours, theirs = (statistics.Estimates(*(field[side] for field in raw)) for side in sides)
        test, adjusted = Comparisons(ours, theirs, is_ratio, self._looks), {}
        if any(metric.is_adjusted for metric in self._metrics):
            plain, pair = test, [arms.moments[side] for side in sides]
            ours, theirs = statistics.adjust(pair[0], pair[1], is_ratio)
            test = Comparisons(ours, theirs, is_ratio, self._looks)
            before = [statistics.estimate(each, is_ratio, COVARIATE) for each in pair]
            balance = Comparisons(before[0], before[1], is_ratio, Looks())
            figures = (ours.mean, theirs.mean, plain.difference, 1 - (test.error / plain.error) ** 2, balance.p())
            adjusted = dict(zip(_ADJUSTED, figures, strict=True))
        of_quantiles = {
            (row, metric): QuantileComparison(arms.quantiles[arm, metric], arms.quantiles[control, metric], self._looks)
            for metric in {metric for _, metric in arms.quantiles}
            for row, (arm, control) in enumerate(np.transpose(sides).tolist())
            if (arm, metric) in arms.quantiles
        }

        def overlaid(values: Floats, figure: Callable[[QuantileComparison], Any]) -> Floats:
            for at, comparison in of_quantiles.items():
                values[at] = figure(comparison)
            return values

        def intervals(alpha: Floats) -> tuple[Floats, Floats]:
            reach = test.reach(alpha)[..., None] * [-1, 1]
            absolute = difference[..., None] + reach * test.error[..., None]
            relative = lift[..., None] + reach * test.lift_error[..., None]
            for at, comparison in of_quantiles.items():
                level = float(np.broadcast_to(alpha, difference.shape)[at])
                absolute[at], relative[at] = comparison.interval(level), comparison.lift_interval(level)
            return absolute, relative

        difference = overlaid(test.difference.copy(), lambda each: each.difference)
        baseline = overlaid(test.baseline.copy(), lambda each: each.baseline)
        lift, p = difference / baseline, overlaid(test.p(), QuantileComparison.p)
        detectable = overlaid(test.detectable(), QuantileComparison.detectable)
        roles = np.array([ROLES.index(goal.role) for goal in goals], np.int64)
        families = arms.families[self._treated, None] * len(ROLES) + roles
        p_holm, levels = (each.reshape(p.shape) for each in statistics.holm(p.ravel(), families.ravel()))
        is_good = (difference < 0) == [goal.is_lower_better for goal in goals]
        verdicts = np.array([UNCLEAR, WORSE, BETTER], object)[(p_holm < ALPHA) * (1 + is_good)]
        interval, lift_interval = intervals(np.asarray(ALPHA))
        possible = [np.where(p_holm[..., None] < ALPHA, np.nan, each) for each in intervals(levels)]
        return {
            "difference": difference,
            "interval": interval,
            "lift": lift,
            "lift_interval": lift_interval,
            "p": p,
            "p_holm": p_holm,
            "verdict": verdicts,
            "possible_difference": possible[0],
            "possible_lift": possible[1],
            "detectable_difference": detectable,
            "detectable_lift": detectable / baseline,
        } | adjusted

    def of(self, arm: int) -> list[dict[str, Any]]:
        """By metric."""
        columns = {"users": self._users[arm], "mean": self._means[arm], "variance": self._variances[arm]}
        if (row := self._rows.get(arm)) is not None:
            names = list(self._compared)[: 5 if self._arms.families[arm] == NO_FAMILY else None]
            columns |= {name: self._compared[name][row] for name in names}
        figures = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        for own, metric in zip(figures, self._metrics, strict=True) if _ADJUSTED[0] in columns else ():
            for name in () if metric.is_adjusted else _ADJUSTED:
                del own[name]
        return figures

    def totals_of(self, arm: int) -> list[dict[str, Any]]:
        """As `of`, with the sums from which any set of buckets can be rolled up."""
        figures = self.of(arm)
        for own, metric, means in zip(figures, self._metrics, self._arms.moments[arm, :, MEANS:].tolist(), strict=True):
            own["total"] = None if metric.quantile else means[VALUE] * own["users"]
            own["denominator_total"] = means[DENOMINATOR] * own["users"] if metric.is_ratio else None
        return figures
