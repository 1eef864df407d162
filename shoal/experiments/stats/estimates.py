"""From a group's moments to the estimate of a metric, for whole arrays of them at once. An undefined figure is NaN."""

from collections.abc import Mapping
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.experiments.stats import moments
from shoal.experiments.stats.moments import (
    COVARIATE,
    DENOMINATOR,
    LEAST,
    MEAN,
    MOST,
    PAIR,
    TRIPLE,
    USERS,
    VALUE,
    Moments,
)
from shoal.native.working_arrays import Floats

MIN_ADJUSTED_USERS = 50  # A slope fitted to fewer users in a comparison would understate the variance.

Flags = NDArray[np.bool_]
Weights = Mapping[int, Floats]  # by variable: a user's linearised value is this sum of their centred variables


class Estimates(NamedTuple):
    users: Floats
    mean: Floats
    variance: Floats  # over users; for a ratio, of each user's linearised value
    third_moment: Floats  # central, of the same values
    denominator: Floats  # its mean; 1 unless the metric is a ratio
    units: Floats  # how many users really bear on the estimate: all, or for a ratio those with large denominators
    least: Floats  # of the values. NaN for a ratio, and once adjusted.
    most: Floats


class _Ratios:
    """A metric and its covariate as ratios of means, by the delta method. A plain mean is a ratio to 1."""

    def __init__(self, measured: Moments, is_ratio: Flags) -> None:
        self._measured = measured
        self._is_ratio = is_ratio
        self.users = measured[..., USERS]

    def _denominator(self, variable: int) -> Floats:
        mean = self._measured[..., MEAN[variable + 1]]
        if variable == VALUE:
            mean = np.where(self._is_ratio, mean, self.users > 0)
        return np.where(mean == 0, np.nan, mean)

    def mean(self, variable: int) -> Floats:
        return self._measured[..., MEAN[variable]] / self._denominator(variable)

    def weights(self, variable: int) -> dict[int, Floats]:
        denominator = self._denominator(variable)
        return {variable: 1 / denominator, variable + 1: -self.mean(variable) / denominator}

    def covariance(self, first: Weights, second: Weights) -> Floats:
        total = sum(first[a] * second[b] * self._measured[..., PAIR[a, b]] for a in first for b in second)
        return np.asarray(total / np.where(self.users > 1, self.users - 1, np.nan))

    def _third_moment(self, weights: Weights) -> Floats:
        total = np.zeros_like(self.users)
        for a, b, c in combinations_with_replacement(weights, 3):
            order_count = (1, 3, 6)[len({a, b, c}) - 1]
            total += order_count * weights[a] * weights[b] * weights[c] * self._measured[..., TRIPLE[a, b, c]]
        return total / self.users

    def effective_users(self, at: int) -> Floats:
        """With y for users' values of a denominator, sum(y) sum(y^2) / sum(y^3): one over the leverage of a typical
        part of the variance. If they are all 0 or 1, it counts the ones."""
        mean = self._denominator(at - 1) if at in (DENOMINATOR, COVARIATE + 1) else self._measured[..., MEAN[at]]
        spread = self._measured[..., PAIR[at, at]] / (self.users * mean**2)
        skew = self._measured[..., TRIPLE[at, at, at]] / (self.users * mean**3)
        return np.asarray(self.users * (1 + spread) / np.maximum(1 + 3 * spread + skew, (1 + spread) ** 2))

    def estimates(self, variable: int, mean: Floats, weights: Weights, is_as_measured: Flags) -> Estimates:
        denominator = abs(self._denominator(variable))
        units = self.effective_users(variable + 1)
        variance = np.maximum(self.covariance(weights, weights), 0)
        least, most = (np.where(is_as_measured, self._measured[..., end], np.nan) for end in (LEAST, MOST))
        return Estimates(self.users, mean, variance, self._third_moment(weights), denominator, units, least, most)


def estimate(measured: Moments, is_ratio: Flags, variable: int = VALUE) -> Estimates:
    ratios = _Ratios(measured, is_ratio)
    return ratios.estimates(variable, ratios.mean(variable), ratios.weights(variable), ~is_ratio & (variable == VALUE))


def totals(measured: Moments) -> tuple[Floats, Floats]:
    """Returns the sums of the value and of the denominator."""
    return measured[..., USERS] * measured[..., MEAN[VALUE]], measured[..., USERS] * measured[..., MEAN[DENOMINATOR]]


def adjust(treatment: Moments, control: Moments, is_ratio: Flags) -> tuple[Estimates, Estimates, Flags]:
    """CUPED, with one slope fitted to both groups. A third group has no say in it. Also says where it applied."""
    both, each = treatment.copy(), np.arange(len(treatment))
    moments.pool(control, each, each, both)
    pooled, *arms = (_Ratios(measured, is_ratio) for measured in (both, treatment, control))
    covariate = pooled.weights(COVARIATE)
    spread = pooled.covariance(covariate, covariate)
    slope = pooled.covariance(pooled.weights(VALUE), covariate) / spread
    is_usable = (pooled.users >= MIN_ADJUSTED_USERS) & (spread > 1e-20 * pooled.mean(COVARIATE) ** 2)
    is_usable &= np.isfinite(slope + sum(arm.covariance(arm.weights(VALUE), arm.weights(COVARIATE)) for arm in arms))

    def adjusted(arm: _Ratios) -> Estimates:
        shift = np.where(is_usable, slope * (arm.mean(COVARIATE) - pooled.mean(COVARIATE)), 0)
        removed = {at: np.where(is_usable, -slope * weight, 0) for at, weight in arm.weights(COVARIATE).items()}
        return arm.estimates(VALUE, arm.mean(VALUE) - shift, arm.weights(VALUE) | removed, ~is_ratio & ~is_usable)

    return adjusted(arms[0]), adjusted(arms[1]), is_usable


def relative_to_covariate(measured: Moments, is_ratio: Flags) -> Estimates:
    """The metric over its covariate, by the delta method."""
    ratios = _Ratios(measured, is_ratio)
    below = ratios.mean(COVARIATE)
    quotient = ratios.mean(VALUE) / np.where(below == 0, np.nan, below)
    weights = {at: weight / below for at, weight in ratios.weights(VALUE).items()}
    weights |= {at: -quotient * weight / below for at, weight in ratios.weights(COVARIATE).items()}
    found = ratios.estimates(VALUE, quotient, weights, np.zeros(quotient.shape, np.bool_))
    # If few users have any of the covariate, the quotient rests on them alone.
    return found._replace(units=np.fmin(found.units, ratios.effective_users(COVARIATE)))
