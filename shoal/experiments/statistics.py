"""From moments to estimates and tests, for whole arrays of them at once. An undefined figure is NaN."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from shoal.experiments import moments
from shoal.experiments.kernels import Floats
from shoal.experiments.moments import COVARIATE, MEANS, USERS, VALUE, Moments, product

ALPHA = 0.05
POWER = 0.8
SRM_THRESHOLD = 0.001
MIN_ADJUSTED_USERS = 50  # in a comparison; a slope fitted to fewer would understate the variance

Flags = NDArray[np.bool_]


class Estimates(NamedTuple):
    users: Floats
    mean: Floats
    variance: Floats  # over users; for a ratio, of each user's linearised value

    @property
    def variance_of_mean(self) -> Floats:
        return self.variance / self.users


class _Ratios:
    """A metric and its covariate as ratios of means, by the delta method. A plain mean is a ratio to 1."""

    def __init__(self, measured: Moments, is_ratio: Flags) -> None:
        self._measured, self.users = measured, measured[..., USERS]
        self._bottom = {
            VALUE: np.where(is_ratio, measured[..., MEANS + VALUE + 1], np.where(self.users > 0, 1.0, 0.0)),
            COVARIATE: measured[..., MEANS + COVARIATE + 1],
        }
        self.mean = {at: measured[..., MEANS + at] / np.where(by == 0, np.nan, by) for at, by in self._bottom.items()}

    def covariance(self, a: int, b: int) -> Floats:
        own, r, s = self._measured, self.mean[a], self.mean[b]
        total = product(own, a, b) - r * product(own, a + 1, b) - s * product(own, a, b + 1)
        total = total + r * s * product(own, a + 1, b + 1)
        covariance: Floats = (
            total / (self._bottom[a] * self._bottom[b]) / np.where(self.users > 1, self.users - 1, np.nan)
        )
        return np.maximum(covariance, 0.0) if a == b else covariance

    def estimates(self, variable: int) -> Estimates:
        return Estimates(self.users, self.mean[variable], self.covariance(variable, variable))


def estimate(measured: Moments, is_ratio: Flags, variable: int = VALUE) -> Estimates:
    return _Ratios(measured, is_ratio).estimates(variable)


def adjust(treatment: Moments, control: Moments, is_ratio: Flags) -> tuple[Estimates, Estimates]:
    """CUPED, with one slope fitted to both groups. A third group has no say in it."""
    both, each = treatment.copy(), np.arange(len(treatment))
    moments.pool(control, each, each, both)
    pooled, *arms = (_Ratios(measured, is_ratio) for measured in (both, treatment, control))
    spread = pooled.covariance(COVARIATE, COVARIATE)
    slope = pooled.covariance(VALUE, COVARIATE) / spread
    is_usable = (pooled.users >= MIN_ADJUSTED_USERS) & (spread > 1e-20 * pooled.mean[COVARIATE] ** 2)
    is_usable &= np.isfinite(slope + sum(arm.covariance(VALUE, COVARIATE) for arm in arms))

    def adjusted(arm: _Ratios) -> Estimates:
        users, mean, variance = arm.estimates(VALUE)
        shift = slope * (arm.mean[COVARIATE] - pooled.mean[COVARIATE])
        saved = slope * (2 * arm.covariance(VALUE, COVARIATE) - slope * arm.covariance(COVARIATE, COVARIATE))
        return Estimates(
            users, mean - np.where(is_usable, shift, 0), np.maximum(variance - np.where(is_usable, saved, 0), 0)
        )

    return adjusted(arms[0]), adjusted(arms[1])


class Looks(NamedTuple):
    """How often a result may be looked at: once, or at any time.

    The second is a normal-mixture confidence sequence (Waudby-Smith and others, "Time-uniform central limit theory
    and asymptotic confidence sequences"), tuned to be narrowest at `planned_users`.
    """

    planned_users: int | None = None

    def _information(self, users: Floats | float) -> Floats:
        assert self.planned_users is not None
        return np.asarray(users / self.planned_users * (-2 * np.log(ALPHA) + np.log(1 - 2 * np.log(ALPHA))))

    def p(self, one_look_p: Floats, users: Floats | float) -> Floats:
        if self.planned_users is None:
            return one_look_p
        r, z = self._information(users), special.ndtri(one_look_p / 2)
        return np.asarray(np.minimum(np.sqrt(1 + r) * np.exp(-z * z * r / (2 * (1 + r))), 1))

    def tail(self, alpha: Floats | float, users: Floats | float) -> Floats:
        """The one-sided level at which one look gives the interval that holds at level `alpha`."""
        if self.planned_users is None:
            return np.asarray(alpha / 2)
        r = self._information(users)
        return np.asarray(special.ndtr(-np.sqrt((1 + 1 / r) * (np.log1p(r) - 2 * np.log(alpha)))))


def _t_quantile(freedom: Floats, tail: Floats | float) -> Floats:
    """With many users, three terms of Fisher's series agree with SciPy to 1e-10, in a small part of its time."""
    z = -special.ndtri(tail)
    terms = (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    quantile: Floats = z + (terms[0] + (terms[1] + terms[2] / freedom) / freedom) / freedom
    is_few = freedom < 200 * np.maximum(z * z, 1)
    quantile[is_few] = -special.stdtrit(freedom[is_few], np.broadcast_to(tail, freedom.shape)[is_few])
    return quantile


class Comparisons:
    """Welch's t for a mean. A ratio's variance is asymptotic already, so it gets a z test."""

    def __init__(self, treatment: Estimates, control: Estimates, is_ratio: Flags, looks: Looks) -> None:
        self._looks, self._users = looks, treatment.users + control.users
        ours, theirs = treatment.variance_of_mean, control.variance_of_mean
        self.baseline = np.where(control.mean == 0, np.nan, abs(control.mean))  # so a lift has its difference's sign
        self.difference = treatment.mean - control.mean
        self.error = np.sqrt(ours + theirs)
        self.lift_error = np.sqrt(ours + theirs * (treatment.mean / self.baseline) ** 2) / self.baseline
        share = ours / (ours + theirs)
        welch = 1 / (share**2 / (treatment.users - 1) + (1 - share) ** 2 / (control.users - 1))
        self._freedom = np.where(is_ratio | (self.error == 0), np.inf, welch)

    def p(self) -> Floats:
        return self._looks.p(2 * special.stdtr(self._freedom, -abs(self.difference) / self.error), self._users)

    def reach(self, alpha: Floats | float) -> Floats:
        """Half an interval, in standard errors."""
        return _t_quantile(self._freedom, self._looks.tail(alpha, self._users))

    def detectable(self) -> Floats:
        """The true difference that would be found with probability POWER."""
        return np.where(
            self.error > 0, (self.reach(ALPHA) + _t_quantile(self._freedom, 1 - POWER)) * self.error, np.nan
        )


def holm(p: Floats, families: NDArray[np.int64]) -> tuple[Floats, Floats]:
    """Adjusted p within each family. Also the level at which the intervals of those not rejected hold together."""
    adjusted, levels = np.full(len(p), np.nan), np.full(len(p), ALPHA)
    [known] = np.nonzero(~np.isnan(p))
    order = known[np.lexsort((p[known], families[known]))]
    for family in np.split(order, np.flatnonzero(np.diff(families[order])) + 1):
        adjusted[family] = np.minimum(np.maximum.accumulate(p[family] * np.arange(len(family), 0, -1)), 1)
        levels[family] = ALPHA / max(int(np.count_nonzero(adjusted[family] >= ALPHA)), 1)
    return adjusted, levels


def sample_ratio_p(counts: Sequence[int], shares: Sequence[float]) -> float | None:
    """Pearson's chi-square of the users in each group against the planned shares."""
    if len(counts) < 2 or not sum(counts):
        return None
    expected = [sum(counts) * share / sum(shares) for share in shares]
    statistic = sum((count - each) ** 2 / each for count, each in zip(counts, expected, strict=True))
    return float(special.chdtrc(len(counts) - 1, statistic))
