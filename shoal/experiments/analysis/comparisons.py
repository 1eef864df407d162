"""Every figure of a result, as arrays by arm and metric. An arm is one group within one block of results."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.experiments.analysis.verdicts import ROLES, UNCLEAR, Goal
from shoal.experiments.kernels.events import Floats, Longs
from shoal.experiments.spec.metrics import Metric
from shoal.experiments.stats import estimates, inference, moments
from shoal.experiments.stats.contrasts import Contrast
from shoal.experiments.stats.inference import ALPHA, Looks
from shoal.experiments.stats.moments import COVARIATE, USERS, Moments
from shoal.experiments.stats.quantiles import Distribution, Quantile, QuantileComparison, pooled, standardised
from shoal.experiments.stats.significance import Comparisons

NO_FAMILY = -1
_UNJUDGED = ("difference", "interval", "lift", "lift_interval", "p")  # all that an arm of NO_FAMILY gets
_ADJUSTED = ("adjusted_mean", "adjusted_control_mean", "unadjusted_difference")
_CUPED = ("variance_saved", "covariate_p")


class Arms(NamedTuple):
    """A stratum is the users of one arm in one cohort. An arm's strata follow each other."""

    moments: Moments  # by stratum and metric
    is_compared: NDArray[np.bool_]  # by stratum
    distributions: dict[tuple[int, int], list[Distribution]]  # by arm and metric, and then by cohort
    cohort_counts: Longs  # by arm
    controls: Longs  # the arm that each is compared with, or -1
    families: Longs  # arms whose p are adjusted together share a number; those of NO_FAMILY get no verdict


def _plain(values: NDArray[Any]) -> list[list[Any]]:
    """For JSON. A last axis of two is an interval, which needs both its ends."""
    plain: list[list[Any]] = values.tolist()
    if values.dtype != object:
        is_known = np.isfinite(values) if values.ndim == 2 else np.isfinite(values).all(axis=-1)
        for arm, metric in zip(*np.nonzero(~is_known), strict=True):
            plain[arm][metric] = None
    return plain


def _whole_numbers(values: Floats) -> NDArray[np.object_]:
    numbers = np.full(values.shape, None)
    numbers[np.isfinite(values)] = values[np.isfinite(values)].astype(np.int64)
    return numbers


class Figures:
    def __init__(self, arms: Arms, metrics: Sequence[Metric], goals: Sequence[Goal], looks: Looks) -> None:
        self._arms, self._metrics, self._goals, self._looks = arms, metrics, goals, looks
        self._is_ratio = np.array([metric.is_ratio for metric in metrics])
        self._is_quantile = np.array([metric.quantile is not None for metric in metrics])
        [self._treated] = np.nonzero(arms.controls >= 0)
        self.moments = np.zeros((len(arms.controls), *arms.moments.shape[1:]))  # by arm and metric
        self._first_strata = arms.cohort_counts.cumsum() - arms.cohort_counts
        owners = np.arange(len(arms.controls)).repeat(arms.cohort_counts)
        moments.pool(arms.moments, np.arange(len(owners)), owners, self.moments)
        self._quantiles = {at: self._quantile(pooled(own), at[1]) for at, own in arms.distributions.items()}
        with np.errstate(all="ignore"):
            means, variances = self._estimate()
            compared = self._compare(means) if len(self._treated) else {}
        self._users = self.moments[..., USERS].astype(np.int64).tolist()
        self._means, self._variances = _plain(means), _plain(variances)
        self._rows = dict(zip(self._treated.tolist(), range(len(self._treated)), strict=True))
        self._compared = {name: _plain(each) for name, each in compared.items()}

    def _quantile(self, distribution: Distribution, metric: int) -> Quantile:
        level = self._metrics[metric].quantile
        assert level is not None
        return Quantile(distribution, level)

    def _estimate(self) -> tuple[Floats, Floats]:
        _, means, variances, *_ = estimates.estimate(self.moments, self._is_ratio)
        means[:, self._is_quantile] = variances[:, self._is_quantile] = np.nan
        for at, quantile in self._quantiles.items():
            means[at], variances[at] = quantile.value, quantile.variance
        return means, variances

    def _contrast(self) -> tuple[Contrast, dict[str, Floats]]:
        """By treated arm and metric. Also the figures about covariates."""
        arms, is_ratio = self._arms, self._is_ratio
        counts = arms.cohort_counts[self._treated]
        firsts = counts.cumsum() - counts
        cohorts = np.arange(counts.sum()) - firsts.repeat(counts)
        strata = [
            self._first_strata[side].repeat(counts) + cohorts for side in (self._treated, arms.controls[self._treated])
        ]
        ours, theirs = (arms.moments[each] for each in strata)
        ours[~arms.is_compared[strata[0]]] = 0
        plain = Contrast(estimates.estimate(ours, is_ratio), estimates.estimate(theirs, is_ratio), firsts)
        if not any(metric.is_adjusted for metric in self._metrics):
            return plain, {}
        treatment, control, is_adjusted = estimates.adjust(ours, theirs, is_ratio)
        adjusted = Contrast(treatment, control, firsts)
        before = [estimates.estimate(each, is_ratio, COVARIATE) for each in (ours, theirs)]
        balance = Comparisons(Contrast(before[0], before[1], firsts), is_ratio, Looks()).p()
        return adjusted, {
            "variance_saved": 1 - adjusted.variance / plain.variance,
            "covariate_p": np.where(np.logical_or.reduceat(is_adjusted, firsts), balance, np.nan),
        }

    def _compare_quantiles(self) -> dict[tuple[int, int], QuantileComparison]:
        arms, comparisons = self._arms, {}
        for metric in np.flatnonzero(self._is_quantile).tolist():
            for row, arm in enumerate(self._treated.tolist()):
                keys = (arm, metric), (int(arms.controls[arm]), metric)
                if keys[0] not in self._quantiles:
                    continue
                ours, theirs = (self._quantiles[key] for key in keys)
                if arms.cohort_counts[arm] > 1:
                    weighted = standardised(
                        *(
                            list(compress(arms.distributions[key], arms.is_compared[self._first_strata[arm] :]))
                            for key in keys
                        )
                    )
                    ours, theirs = (self._quantile(each, metric) for each in weighted)
                comparisons[row, metric] = QuantileComparison(ours, theirs, self._looks)
        return comparisons

    def _compare(self, means: Floats) -> dict[str, NDArray[Any]]:
        """By treated arm and metric."""
        (contrast, of_covariates), of_quantiles = self._contrast(), self._compare_quantiles()
        test = Comparisons(contrast, self._is_ratio, self._looks)

        def overlaid(values: NDArray[Any], figure: Callable[[QuantileComparison], Any]) -> NDArray[Any]:
            values = values.copy()
            values[:, self._is_quantile] = None if values.dtype == object else np.nan
            for at, comparison in of_quantiles.items():
                values[at] = figure(comparison)
            return values

        def intervals(levels: Floats) -> tuple[Floats, Floats]:
            absolute, relative = test.intervals(levels)
            absolute[:, self._is_quantile] = relative[:, self._is_quantile] = np.nan
            for at, comparison in of_quantiles.items():
                absolute[at], relative[at] = comparison.interval(levels[at]), comparison.lift_interval(levels[at])
            relative[np.isnan(difference / baseline)] = np.nan
            return absolute, relative

        difference = overlaid(test.difference, lambda each: each.difference)
        baseline = overlaid(test.baseline, lambda each: each.baseline)
        p, detectable = (
            overlaid(test.p(), QuantileComparison.p),
            overlaid(test.detectable(), QuantileComparison.detectable),
        )
        roles = np.array([ROLES.index(goal.role) for goal in self._goals], np.int64)
        families = self._arms.families[self._treated, None] * len(ROLES) + roles
        p_holm, levels = (each.reshape(p.shape) for each in inference.holm(p.ravel(), families.ravel()))
        rises, falls = (
            np.array([goal.verdict(has_risen=each) for goal in self._goals], object) for each in (True, False)
        )
        interval, lift_interval = intervals(np.full(p.shape, ALPHA))
        possible = [np.where(p_holm[..., None] < ALPHA, np.nan, each) for each in intervals(levels)]
        figures: dict[str, NDArray[Any]] = {
            "difference": difference,
            "interval": interval,
            "lift": difference / baseline,
            "lift_interval": lift_interval,
            "p": p,
            "p_holm": p_holm,
            "test": np.where(np.isnan(p), np.array(None), overlaid(test.tests, lambda _: "order statistics")),
            "more_users_needed": _whole_numbers(overlaid(test.more_users_needed, lambda each: each.more_users_needed)),
            "verdict": np.where(p_holm < ALPHA, np.where(difference > 0, rises, falls), UNCLEAR),
            "possible_difference": possible[0],
            "possible_lift": possible[1],
            "detectable_difference": detectable,
            "detectable_lift": detectable / baseline,
        }
        if of_covariates or contrast.has_cohorts.any():
            figures["adjusted_mean"] = overlaid(contrast.treatment.mean, lambda each: each.values[0])
            figures["adjusted_control_mean"] = overlaid(contrast.control.mean, lambda each: each.values[1])
            figures["unadjusted_difference"] = means[self._treated] - means[self._arms.controls[self._treated]]
        return figures | of_covariates

    def of(self, arm: int) -> list[dict[str, Any]]:
        """By metric."""
        columns = {"users": self._users[arm], "mean": self._means[arm], "variance": self._variances[arm]}
        row, is_judged = self._rows.get(arm), self._arms.families[arm] != NO_FAMILY
        if row is not None:
            columns |= {name: self._compared[name][row] for name in (self._compared if is_judged else _UNJUDGED)}
        figures = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        if _ADJUSTED[0] in columns:
            unwanted = _CUPED if self._arms.cohort_counts[arm] > 1 else _CUPED + _ADJUSTED
            for own, metric in zip(figures, self._metrics, strict=True):
                for name in () if metric.is_adjusted else unwanted:
                    own.pop(name, None)
        return figures

    def totals_of(self, arm: int) -> list[dict[str, Any]]:
        """As `of`, with the sums from which any set of buckets can be rolled up."""
        figures, (totals, denominators) = self.of(arm), estimates.totals(self.moments[arm])
        for own, metric, total, denominator in zip(
            figures, self._metrics, totals.tolist(), denominators.tolist(), strict=True
        ):
            own["total"] = None if metric.quantile else total
            own["denominator_total"] = denominator if metric.is_ratio else None
        return figures
