"""Exact quantiles over users, and intervals for them from order statistics, which assume no distribution."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from shoal.experiments.kernels import Floats, Longs
from shoal.experiments.statistics import ALPHA, POWER, Looks

_Z_GRID = np.append(np.arange(0, 6, 0.002), np.arange(6, 38, 0.1))


class Distribution(NamedTuple):
    values: Floats  # distinct and ascending
    counts: Longs

    @property
    def users(self) -> int:
        return int(self.counts.sum())


def distribution_of(values: Floats) -> Distribution:
    """NaN is left out."""
    return Distribution(*np.unique(values[~np.isnan(values)], return_counts=True))


def pooled(parts: Sequence[Distribution]) -> Distribution:
    values = np.concatenate([np.zeros(0), *(part.values for part in parts)])
    order = values.argsort(kind="stable")  # merges sorted runs
    values, counts = values[order], np.concatenate([np.zeros(0, np.int64), *(part.counts for part in parts)])[order]
    [firsts] = np.nonzero(np.diff(values, prepend=-np.inf))
    return Distribution(values[firsts], np.add.reduceat(counts, firsts) if len(firsts) else counts)


class Quantile:
    def __init__(self, distribution: Distribution, level: float) -> None:
        self._values = np.concatenate([[-np.inf], distribution.values, [np.inf]])
        self._ranks = np.append(0, distribution.counts.cumsum())
        self.users = users = distribution.users
        self._centre, self._spread = users * level, math.sqrt(users * level * (1 - level))
        self.value = math.nan
        if users:  # between the two nearest users, as numpy and SQL's percentile_cont have it
            below, share = divmod((users - 1) * level, 1)
            low, high = self._ranked([below + 1, min(below + 2, users)]).tolist()
            self.value = low + (high - low) * share

    def _ranked(self, ranks: ArrayLike) -> Floats:
        """Rank 1 is the smallest value. Past either end lies infinity."""
        return self._values[self._ranks.searchsorted(ranks)]

    def reach(self, z: Floats) -> tuple[Floats, Floats]:
        """How far below and above the estimate the interval of `z` standard errors ends."""
        low = self._ranked(np.floor(self._centre + 0.5 - z * self._spread))
        high = self._ranked(np.ceil(self._centre + 0.5 + z * self._spread))
        return np.maximum(self.value - low, 0), np.maximum(high - self.value, 0)

    @property
    def variance(self) -> float:
        """Such that variance / users is that of the estimate, as for a mean."""
        z = -special.ndtri(ALPHA / 2)
        return float((sum(self.reach(np.asarray(z))) / (2 * z)) ** 2 * self.users)


class QuantileComparison:
    """Each side of an interval combines the two groups' reaches that face it (Zou and Donner's MOVER).

    Unlike a standard error taken from the intervals' width, this stays safe where many users have the same value.
    """

    def __init__(self, treatment: Quantile, control: Quantile, looks: Looks) -> None:
        self._treatment, self._control, self._looks = treatment, control, looks
        self._users = treatment.users + control.users
        self.difference = treatment.value - control.value
        self.baseline = abs(control.value) or math.nan

    def _reach(self, z: Floats, weight: float = 1) -> tuple[Floats, Floats]:
        """Below and above treatment - weight x control."""
        ours, theirs = self._treatment.reach(z), self._control.reach(z)[:: -1 if weight >= 0 else 1]
        return np.hypot(ours[0], weight * theirs[0]), np.hypot(ours[1], weight * theirs[1])

    def _z(self, alpha: float) -> Floats:
        return np.asarray(-special.ndtri(self._looks.tail(alpha, self._users)))

    def p(self) -> float:
        """The least level at which the interval leaves out zero."""
        if min(self._treatment.users, self._control.users) < 2:
            return math.nan
        is_clear = self._reach(_Z_GRID)[self.difference < 0] < abs(self.difference)
        return float(self._looks.p(2 * special.ndtr(-_Z_GRID[is_clear].max(initial=0)), self._users))

    def interval(self, alpha: float) -> tuple[float, float]:
        below, above = self._reach(self._z(alpha))
        return self.difference - float(below), self.difference + float(above)

    def lift_interval(self, alpha: float) -> tuple[float, float]:
        below, above = self._reach(self._z(alpha), self._treatment.value / (self._control.value or math.nan))
        return (self.difference - float(below)) / self.baseline, (self.difference + float(above)) / self.baseline

    def detectable(self) -> float:
        (low, high), z = self.interval(ALPHA), self._z(ALPHA)
        return float((high - low) / (2 * z) * (z + special.ndtri(POWER))) or math.nan
