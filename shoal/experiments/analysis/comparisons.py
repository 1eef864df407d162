"""Every figure of a result, as arrays by arm and metric. An arm is one group within one block of results."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shoal.experiments.analysis.verdicts import GUARDRAIL, LOWER, ROLES, UNCLEAR, Goal, judge_guardrail
from shoal.experiments.result_types import (
    ConfidenceInterval,
    GroupFigures,
)
from shoal.experiments.spec.metrics import Metric
from shoal.experiments.stats import estimates, inference, moments
from shoal.experiments.stats.contrasts import Contrast
from shoal.experiments.stats.inference import Criterion
from shoal.experiments.stats.moments import COVARIATE, USERS, Moments
from shoal.experiments.stats.posterior import Effects, chance_and_loss
from shoal.experiments.stats.quantiles import (
    Distribution,
    Quantile,
    QuantileComparison,
    clusters_of,
    pooled,
    standardised,
)
from shoal.experiments.stats.significance import Comparisons
from shoal.native.working_arrays import Floats, Longs

NO_FAMILY = -1

Cell = TypeVar("Cell")
Grid = list[list[Cell | None]]  # by treated arm, and then by metric


class Arms(NamedTuple):
    """The arms of a run, by stratum.

    A stratum is the users of one arm in one cohort. An arm's strata follow each other.
    """

    moments: Moments  # by stratum and metric
    is_compared: NDArray[np.bool_]  # by stratum
    distributions: dict[tuple[int, int], list[Distribution]]  # by arm and metric, and then by cohort
    cohort_counts: Longs  # by arm
    controls: Longs  # the arm that each is compared with, or -1
    families: Longs  # arms whose p are adjusted together share a number; those of NO_FAMILY get no verdict
    of_users: Moments | None  # If the moments are over clusters, these are the ones over users.

    def paired(self, treated: Longs) -> tuple[Moments, Moments, Longs]:
        """The strata of these arms, those of their controls, and where each arm's begin."""
        counts, first_strata = self.cohort_counts[treated], self.cohort_counts.cumsum() - self.cohort_counts
        firsts = counts.cumsum() - counts
        cohorts = np.arange(counts.sum()) - firsts.repeat(counts)
        strata = [first_strata[side].repeat(counts) + cohorts for side in (treated, self.controls[treated])]
        ours, theirs = (self.moments[each] for each in strata)
        ours[~self.is_compared[strata[0]]] = 0
        return ours, theirs, firsts


class _AdjustedMeans(NamedTuple):
    treatment: Grid[float]
    control: Grid[float]
    unadjusted_difference: Grid[float]


class _Cuped(NamedTuple):
    variance_saved: Grid[float]
    covariate_p: Grid[float]


class _Compared(NamedTuple):
    """The comparison of every treated arm with its control. The fields are those of `GroupFigures`."""

    difference: Grid[float]
    interval: Grid[ConfidenceInterval]
    lift: Grid[float]
    lift_interval: Grid[ConfidenceInterval]
    p: Grid[float]
    p_holm: Grid[float]
    test: Grid[str]
    more_users_needed: Grid[int]
    verdict: list[list[str]]
    possible_difference: Grid[ConfidenceInterval]
    possible_lift: Grid[ConfidenceInterval]
    detectable_difference: Grid[float]
    detectable_lift: Grid[float]
    chance_to_beat: Grid[float]
    expected_loss: Grid[float]
    effects: Effects
    adjusted_means: _AdjustedMeans | None  # None unless the run has CUPED or a ramp
    cuped: _Cuped | None


def _plain(values: NDArray[Any]) -> list[list[Any]]:
    """Lists that JSON can hold, with None for what is not finite. A third axis holds the two ends of an interval."""
    plain: list[list[Any]] = values.tolist()
    if values.dtype != object:
        is_known = np.isfinite(values) if values.ndim == 2 else np.isfinite(values).all(axis=-1)
        for arm, metric in np.argwhere(~is_known).tolist():
            plain[arm][metric] = None
    return plain


def _whole_numbers(values: Floats) -> NDArray[np.object_]:
    numbers = np.full(values.shape, None)
    numbers[np.isfinite(values)] = values[np.isfinite(values)].astype(np.int64)
    return numbers


class Figures:
    def __init__(
        self,
        arms: Arms,
        metrics: Sequence[Metric],
        goals: Sequence[Goal],
        criterion: Criterion,
        prior: tuple[float, float] | None,
    ) -> None:
        self._arms = arms
        self._metrics = metrics
        self._goals = goals
        self._criterion, self._prior = criterion, prior
        self._signs = np.array([-1.0 if goal.better == LOWER else 1.0 for goal in goals])
        self._is_ratio = np.array([metric.is_ratio or arms.of_users is not None for metric in metrics])
        self._is_quantile = np.array([metric.quantile is not None for metric in metrics])
        [self._treated] = np.nonzero(arms.controls >= 0)
        self.moments = np.zeros((len(arms.controls), *arms.moments.shape[1:]))  # by arm and metric
        self._first_strata = arms.cohort_counts.cumsum() - arms.cohort_counts
        owners = np.arange(len(arms.controls)).repeat(arms.cohort_counts)
        moments.pool(arms.moments, np.arange(len(owners)), owners, self.moments)
        self._quantiles = {at: self._quantile(pooled(own), *at) for at, own in arms.distributions.items()}
        with np.errstate(all="ignore"):
            means, variances = self._estimate()
            self._compared = self._compare(means) if len(self._treated) else None
        if arms.of_users is not None:  # The variance over the users is still that of the estimate.
            variances *= arms.of_users[..., USERS] / np.maximum(self.moments[..., USERS], 1)
            self.moments = arms.of_users
        self._users = self.moments[..., USERS].astype(np.int64).tolist()
        self._means, self._variances = _plain(means), _plain(variances)
        self._rows = dict(zip(self._treated.tolist(), range(len(self._treated)), strict=True))

    def _quantile(self, distribution: Distribution, arm: int, metric: int) -> Quantile:
        level = self._metrics[metric].quantile
        assert level is not None
        is_over_events = self._metrics[metric].is_over_events
        return Quantile(distribution, level, clusters_of(self.moments[arm, metric]) if is_over_events else None)

    def _estimate(self) -> tuple[Floats, Floats]:
        _, means, variances, *_ = estimates.estimate(self.moments, self._is_ratio)
        means[:, self._is_quantile] = variances[:, self._is_quantile] = np.nan
        for at, quantile in self._quantiles.items():
            means[at], variances[at] = quantile.value, quantile.variance
        return means, variances

    def _contrast(self) -> tuple[Contrast, _Cuped | None]:
        """Compares each treated arm with its control, by metric. Also returns what adjusting by covariates did."""
        is_ratio = self._is_ratio
        ours, theirs, firsts = self._arms.paired(self._treated)
        plain = Contrast(estimates.estimate(ours, is_ratio), estimates.estimate(theirs, is_ratio), firsts)
        if not any(metric.is_adjusted for metric in self._metrics):
            return plain, None
        treatment, control, is_adjusted = estimates.adjust(ours, theirs, is_ratio)
        adjusted = Contrast(treatment, control, firsts)
        before = [estimates.estimate(each, is_ratio, COVARIATE) for each in (ours, theirs)]
        balance = Comparisons(Contrast(before[0], before[1], firsts), is_ratio, Criterion()).p()
        return adjusted, _Cuped(
            variance_saved=_plain(1 - adjusted.variance / plain.variance),
            covariate_p=_plain(np.where(np.logical_or.reduceat(is_adjusted, firsts), balance, np.nan)),
        )

    def _compare_quantiles(self) -> dict[tuple[int, int], QuantileComparison]:
        arms, comparisons = self._arms, {}
        for metric in np.flatnonzero(self._is_quantile).tolist():
            for row, arm in enumerate(self._treated.tolist()):
                keys = (arm, metric), (int(arms.controls[arm]), metric)
                if keys[0] not in self._quantiles:
                    continue
                ours, theirs = (self._quantiles[key] for key in keys)
                if arms.cohort_counts[arm] > 1:
                    is_compared = arms.is_compared[self._first_strata[arm] :]
                    our_cohorts, their_cohorts = (list(compress(arms.distributions[key], is_compared)) for key in keys)
                    weighted = standardised(our_cohorts, their_cohorts)
                    ours, theirs = (self._quantile(each, *key) for each, key in zip(weighted, keys, strict=True))
                comparisons[row, metric] = QuantileComparison(ours, theirs, self._criterion)
        return comparisons

    def _judge(self, two_sided_p: Floats, difference: Floats) -> tuple[Floats, Floats, Floats, NDArray[np.object_]]:
        """Returns p, Holm's p, the levels at which intervals hold together, and the verdicts.

        A one-sided test looks for a gain, or in a guardrail for harm. A move the other way is still named, if a
        two-sided test finds it.
        """
        criterion, p = self._criterion, two_sided_p
        roles = np.array([ROLES.index(goal.role) for goal in self._goals], np.int64)
        families = (self._arms.families[self._treated, None] * len(ROLES) + roles).ravel()

        def holm(p: Floats) -> list[Floats]:
            return [each.reshape(p.shape) for each in inference.holm(p.ravel(), families, criterion.alpha)]

        p_holm, levels = holm(p)
        has_moved = p_holm < criterion.alpha
        if criterion.is_one_sided:
            is_sought = difference * self._signs * np.where(roles == ROLES.index(GUARDRAIL), -1, 1) > 0
            p = np.where(is_sought, p / 2, 1 - p / 2)
            p_holm, levels = holm(p)
            has_moved, levels = np.where(is_sought, p_holm < criterion.alpha, has_moved), 2 * levels
        rises, falls = (
            np.array([goal.verdict(has_risen=each) for goal in self._goals], object) for each in (True, False)
        )
        return p, p_holm, levels, np.where(has_moved, np.where(difference > 0, rises, falls), UNCLEAR)

    def _compare(self, means: Floats) -> _Compared:
        contrast, cuped = self._contrast()
        of_quantiles = self._compare_quantiles()
        test = Comparisons(contrast, self._is_ratio, self._criterion)

        def overlaid(values: NDArray[Any], figure: Callable[[QuantileComparison], Any]) -> NDArray[Any]:
            """A quantile has a test of its own, whose figure replaces the one that the test of means gave."""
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
        p, p_holm, levels, verdicts = self._judge(overlaid(test.p(), QuantileComparison.p), difference)
        detectable = overlaid(test.detectable(), QuantileComparison.detectable)
        interval, lift_interval = intervals(np.full(p.shape, self._criterion.level))
        # The effects that are still possible are given only where no effect was found.
        possible, possible_lift = (np.where(verdicts[..., None] == UNCLEAR, each, np.nan) for each in intervals(levels))
        ours, theirs = test.variances()
        effects = Effects(
            overlaid(contrast.treatment.mean, lambda each: each.values[0]),
            overlaid(contrast.control.mean, lambda each: each.values[1]),
            overlaid(ours, lambda each: each.variances()[0]),
            overlaid(theirs, lambda each: each.variances()[1]),
        )
        chance, loss = chance_and_loss(effects, self._signs, self._prior)
        has_direction = np.array([goal.better is not None for goal in self._goals])
        test_names = overlaid(test.tests, lambda _: "order statistics")
        more_users_needed = overlaid(test.more_users_needed, lambda each: each.more_users_needed)
        adjusted_means = None
        if cuped is not None or contrast.has_cohorts.any():
            adjusted_means = _AdjustedMeans(
                treatment=_plain(effects.treatment),
                control=_plain(effects.control),
                unadjusted_difference=_plain(means[self._treated] - means[self._arms.controls[self._treated]]),
            )
        return _Compared(
            difference=_plain(difference),
            interval=_plain(interval),
            lift=_plain(difference / baseline),
            lift_interval=_plain(lift_interval),
            p=_plain(p),
            p_holm=_plain(p_holm),
            test=_plain(np.where(np.isnan(p), np.array(None), test_names)),
            more_users_needed=_plain(_whole_numbers(more_users_needed)),
            verdict=_plain(verdicts),
            possible_difference=_plain(possible),
            possible_lift=_plain(possible_lift),
            detectable_difference=_plain(detectable),
            detectable_lift=_plain(detectable / baseline),
            chance_to_beat=_plain(np.where(has_direction, chance, np.nan)),
            expected_loss=_plain(np.where(has_direction, loss, np.nan)),
            effects=effects,
            adjusted_means=adjusted_means,
            cuped=cuped,
        )

    def of(self, arm: int) -> list[GroupFigures]:
        """An arm's figures for each metric."""
        figures: list[GroupFigures] = [
            {"users": users, "mean": mean, "variance": variance}
            for users, mean, variance in zip(self._users[arm], self._means[arm], self._variances[arm], strict=True)
        ]
        compared, row = self._compared, self._rows.get(arm)
        if compared is None or row is None:
            return figures
        is_judged = self._arms.families[arm] != NO_FAMILY
        has_cohorts = self._arms.cohort_counts[arm] > 1
        for at, (own, metric) in enumerate(zip(figures, self._metrics, strict=True)):
            own["difference"] = compared.difference[row][at]
            own["interval"] = compared.interval[row][at]
            own["lift"] = compared.lift[row][at]
            own["lift_interval"] = compared.lift_interval[row][at]
            own["p"] = compared.p[row][at]
            if compared.cuped and metric.is_adjusted:
                own["variance_saved"] = compared.cuped.variance_saved[row][at]
            if not is_judged:
                continue
            own["p_holm"] = compared.p_holm[row][at]
            own["test"] = compared.test[row][at]
            own["more_users_needed"] = compared.more_users_needed[row][at]
            own["verdict"] = compared.verdict[row][at]
            own["possible_difference"] = compared.possible_difference[row][at]
            own["possible_lift"] = compared.possible_lift[row][at]
            own["detectable_difference"] = compared.detectable_difference[row][at]
            own["detectable_lift"] = compared.detectable_lift[row][at]
            own["chance_to_beat"] = compared.chance_to_beat[row][at]
            own["expected_loss"] = compared.expected_loss[row][at]
            if self._goals[at].role == GUARDRAIL:
                control = int(self._arms.controls[arm])
                is_idle = not any(self._means[each][at] or self._variances[each][at] for each in (arm, control))
                judge_guardrail(own, self._goals[at], self._criterion, is_idle=is_idle)
            if compared.adjusted_means and (metric.is_adjusted or has_cohorts):
                own["adjusted_mean"] = compared.adjusted_means.treatment[row][at]
                own["adjusted_control_mean"] = compared.adjusted_means.control[row][at]
                own["unadjusted_difference"] = compared.adjusted_means.unadjusted_difference[row][at]
            if compared.cuped and metric.is_adjusted:
                own["covariate_p"] = compared.cuped.covariate_p[row][at]
        return figures

    def effects_of(self, arms: Sequence[int]) -> Effects:
        """What was compared for these treated arms, by arm and metric."""
        assert self._compared is not None
        rows = [self._rows[arm] for arm in arms]
        return Effects(*(each[rows] for each in self._compared.effects))

    def totals_of(self, arm: int) -> list[GroupFigures]:
        """Returns the figures of `of`, with the sums from which any set of buckets can be rolled up."""
        figures = self.of(arm)
        totals, denominators = estimates.totals(self.moments[arm])
        for own, metric, total, denominator in zip(
            figures, self._metrics, totals.tolist(), denominators.tolist(), strict=True
        ):
            own["total"] = None if metric.quantile else total
            own["denominator_total"] = denominator if metric.is_ratio and not metric.quantile else None
        return figures
