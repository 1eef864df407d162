"""Exact quantiles over users or events, and intervals for them from order statistics, which assume no distribution."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from shoal.experiments.stats.estimates import estimate
from shoal.experiments.stats.inference import ALPHA, MIN_USERS, POWER, Criterion, fieller
from shoal.experiments.stats.moments import Moments
from shoal.native.working_arrays import Floats

SKETCH_POINTS = 4096
_MIN_UNITS = 1.5  # A variance takes more than one user.
_Z_GRID = np.append(np.arange(0, 6, 0.002), np.arange(6, 38, 0.1))


class Distribution(NamedTuple):
    values: Floats  # distinct and ascending
    counts: NDArray[Any]  # of users or events; fractions once they have been weighted

    @property
    def users(self) -> int:
        return round(float(self.counts.sum()))


def distribution_of(values: Floats) -> Distribution:
    """Counts each distinct value, and leaves NaN out."""
    return Distribution(*np.unique(values[~np.isnan(values)], return_counts=True))


def pooled(parts: Sequence[Distribution]) -> Distribution:
    values = np.concatenate([np.zeros(0), *(part.values for part in parts)])
    order = values.argsort(kind="stable")  # merges sorted runs
    values = values[order]
    counts = np.concatenate([np.zeros(0, np.int64), *(part.counts for part in parts)])[order]
    [firsts] = np.nonzero(np.diff(values, prepend=-np.inf))
    return Distribution(values[firsts], np.add.reduceat(counts, firsts) if len(firsts) else counts)


def _thinned(values: Floats, counts: NDArray[Any], step: float) -> Distribution:
    """Lets one value in the middle stand for each stretch of about `step` ranks. A frequent value stays as it is."""
    if not len(values):
        return Distribution(values, counts)
    ends = counts.cumsum()
    is_first = np.append(True, np.diff(ends // step) > 0) | (counts >= step)
    is_first[1:] |= counts[:-1] >= step
    [firsts] = np.nonzero(is_first)
    totals = np.add.reduceat(counts, firsts)
    return Distribution(values[ends.searchsorted(ends[firsts] - counts[firsts] + totals / 2)], totals)


def add_part(parts: list[Distribution], part: Distribution, exact: tuple[float, float] | None = None) -> None:
    """Adds to a distribution that is kept in parts. Waiting to pool them merges each value only a few times.

    With `exact`, only the values between those two have to stay as they are. That bounds the memory for many events.
    """
    parts.append(part)
    if len(parts) > 1 and sum(len(each.values) for each in parts[1:]) >= len(parts[0].values):
        parts[:] = [pooled(parts)]
    values, counts = parts[-1]
    if exact is not None and len(values) > 2 * SKETCH_POINTS:
        low, high = values.searchsorted(exact[0]), values.searchsorted(exact[1], "right")
        step = counts.sum() / SKETCH_POINTS
        below, above = _thinned(values[:low], counts[:low], step), _thinned(values[high:], counts[high:], step)
        parts[-1] = pooled([below, Distribution(values[low:high], counts[low:high]), above])


def standardised(treatment: Sequence[Distribution], control: Sequence[Distribution]) -> list[Distribution]:
    """Each group's distributions by cohort as one, in which a cohort has the same weight for both groups.

    The counts add up to Kish's effective number of users.
    """
    shared = [pair for pair in zip(treatment, control, strict=True) if pair[0].users and pair[1].users]
    weights = np.array([ours.users * theirs.users / (ours.users + theirs.users) for ours, theirs in shared])
    weights /= weights.sum()
    result = []
    for parts in ([pair[side] for pair in shared] for side in (0, 1)):
        per_user = weights / [part.users for part in parts]
        effective_count = round(1 / (weights @ per_user)) if parts else 0
        scales = per_user * effective_count * (1 + 1e-12)  # so that rounding leaves no rank out of reach
        result.append(
            pooled([Distribution(each.values, each.counts * by) for each, by in zip(parts, scales, strict=True)])
        )
    return result


class Clusters(NamedTuple):
    """How the events of a distribution hang together by user (Deng, Knoblich and Lu, 2018)."""

    users: int
    design_effect: float  # how many times the variance of a rank is that of as many independent events
    freedom: float  # of the estimate of that


def clusters_of(measured: Moments) -> Clusters:
    """`measured` are the moments of how many of each user's events are up to a threshold, over how many it has."""
    with np.errstate(all="ignore"):
        users, share, variance, _, size, units, *_ = map(float, estimate(measured, np.array(True)))
    if not units > _MIN_UNITS:
        return Clusters(round(users), max(size, 1) if users else 1, 1)
    if not 0 < share < 1:  # All values are the same. A user's further events then add nothing.
        return Clusters(round(users), size, units - 1)
    of_share = variance / users * (1 - 1 / users) / (1 - 1 / units)
    return Clusters(round(users), max(of_share / (share * (1 - share) / (users * size)), 1), units - 1)


class Quantile:
    def __init__(self, distribution: Distribution, level: float, clusters: Clusters | None = None) -> None:
        """With `clusters`, the distribution is of events."""
        self._values = np.concatenate([[-np.inf], distribution.values, [np.inf]])
        self._ranks = np.append(0, distribution.counts.cumsum())
        self._level = level
        self._clusters = clusters
        users = distribution.users
        self.users = users if clusters is None else clusters.users
        self._centre = users * level
        self._spread = math.sqrt(users * level * (1 - level) * (1 if clusters is None else clusters.design_effect))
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
        if self._clusters is not None:
            z = np.minimum(-special.stdtrit(self._clusters.freedom, np.maximum(special.ndtr(-z), 1e-300)), 1e9)
        low = self._ranked(np.floor(self._centre + 0.5 - z * self._spread))
        high = self._ranked(np.ceil(self._centre + 0.5 + z * self._spread))
        return np.maximum(self.value - low, 0), np.maximum(high - self.value, 0)

    def least_users(self) -> int:
        """The fewest users with which an interval has both its ends, at one look."""
        share = min(self._level, 1 - self._level)
        spread = -special.ndtri(ALPHA / 2) * math.sqrt(share * (1 - share))
        return math.ceil(((spread + math.sqrt(spread**2 + 2 * share)) / (2 * share)) ** 2)

    @property
    def variance(self) -> float:
        """The variance for which variance / users is that of the estimate, as for a mean."""
        z = -special.ndtri(ALPHA / 2)
        return float((sum(self.reach(np.asarray(z))) / (2 * z)) ** 2 * self.users)


class QuantileComparison:
    """Each side of an interval combines the two groups' reaches that face it (Zou and Donner's MOVER).

    Unlike a standard error taken from the intervals' width, this stays safe where many users have the same value.
    """

    def __init__(self, treatment: Quantile, control: Quantile, criterion: Criterion) -> None:
        self._treatment, self._control, self._criterion = treatment, control, criterion
        self._users = treatment.users + control.users
        self.difference = treatment.value - control.value
        self.baseline = abs(control.value) or math.nan
        self.values = treatment.value, control.value
        # Without a user on either side of the estimate's interval, it has no end there.
        fewest = min(treatment.users, control.users)
        reaches = self._reach(self._z(self._criterion.level))
        self._is_testable = fewest >= MIN_USERS and bool(np.isfinite(reaches).all())
        self.more_users_needed = math.nan if self._is_testable else max(treatment.least_users() - fewest, 1)

    def _reach(self, z: Floats) -> tuple[Floats, Floats]:
        """Returns how far the interval reaches below and above the difference."""
        ours, theirs = self._treatment.reach(z), self._control.reach(z)
        return np.hypot(ours[0], theirs[1]), np.hypot(ours[1], theirs[0])

    def _z(self, alpha: float) -> Floats:
        return np.asarray(-special.ndtri(self._criterion.tail(alpha, self._users)))

    @cached_property
    def _clear_z(self) -> float:
        """Of the widest interval that leaves out zero."""
        # With the level itself in the grid, p falls on the same side of alpha as the interval shown.
        grid = np.append(_Z_GRID, self._z(self._criterion.level) + 1e-9)
        return float(grid[self._reach(grid)[self.difference < 0] < abs(self.difference)].max(initial=0))

    def p(self) -> float:
        if not self._is_testable:
            return math.nan
        return float(self._criterion.p(np.asarray(2 * special.ndtr(-self._clear_z)), self._users))

    def interval(self, alpha: float) -> tuple[float, float]:
        below, above = self._reach(self._z(alpha))
        return self.difference - float(below), self.difference + float(above)

    def lift_interval(self, alpha: float) -> Floats:
        ours = self._treatment
        theirs = self._control
        z = self._z(alpha)
        return fieller(np.asarray(ours.value), ours.reach(z), np.asarray(theirs.value), theirs.reach(z))

    def variances(self) -> tuple[float, float]:
        """Of the two groups' estimates, from their intervals' widths. Under ties, they are widened to agree with p."""
        if not self._is_testable:
            return math.nan, math.nan
        ours, theirs = (each.variance / each.users for each in (self._treatment, self._control))
        missing = max((self.difference / max(self._clear_z, 1)) ** 2 - ours - theirs, 0)
        return ours + missing / 2, theirs + missing / 2

    def detectable(self) -> float:
        (low, high), z = self.interval(self._criterion.level), self._z(self._criterion.level)
        return float((high - low) / (2 * z) * (z + special.ndtri(POWER))) or math.nan
