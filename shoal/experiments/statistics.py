"""From moments to estimates and tests. An undefined figure is None."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from scipy import special

from shoal.experiments.moments import Moments

CONFIDENCE = 0.95
SRM_THRESHOLD = 0.001

Interval = tuple[float, float]


class Estimate(NamedTuple):
    users: int
    mean: float | None
    variance: float | None  # over users; for a ratio, of each user's linearised value

    @property
    def variance_of_mean(self) -> float | None:
        return None if self.variance is None else self.variance / self.users


class Comparison(NamedTuple):
    difference: float | None = None
    interval: Interval | None = None
    lift: float | None = None
    lift_interval: Interval | None = None
    p: float | None = None


def estimate(moments: Moments, *, is_ratio: bool) -> Estimate:
    count, mean, mean_y, squares, squares_y, products = moments.tolist()
    if count == 0 or (is_ratio and mean_y == 0):
        return Estimate(int(count), None, None)
    if is_ratio:  # the delta method
        mean /= mean_y
        squares = max(squares - 2 * mean * products + mean * mean * squares_y, 0.0) / (mean_y * mean_y)
    return Estimate(int(count), mean, squares / (count - 1) if count > 1 else None)


def compare(treatment: Estimate, control: Estimate, *, is_ratio: bool) -> Comparison:
    """Welch's t for a mean. A ratio's variance is asymptotic already, so it gets a z test."""
    if treatment.mean is None or control.mean is None:
        return Comparison()
    difference = treatment.mean - control.mean
    lift = difference / abs(control.mean) if control.mean else None  # so that its sign is the difference's
    ours, theirs = treatment.variance_of_mean, control.variance_of_mean
    if ours is None or theirs is None:
        return Comparison(difference, lift=lift)
    error = math.sqrt(ours + theirs)
    freedom = math.inf
    if not is_ratio and error:
        share = ours / (ours + theirs)
        freedom = 1 / (share**2 / (treatment.users - 1) + (1 - share) ** 2 / (control.users - 1))
    reach = float(special.stdtrit(freedom, (1 + CONFIDENCE) / 2))
    p = 2 * float(special.stdtr(freedom, -abs(difference) / error)) if error else 0.0 if difference else None
    lift_interval = None
    if lift is not None:
        quotient = treatment.mean / control.mean
        lift_error = math.sqrt(ours + theirs * quotient * quotient) / abs(control.mean)
        lift_interval = lift - reach * lift_error, lift + reach * lift_error
    return Comparison(difference, (difference - reach * error, difference + reach * error), lift, lift_interval, p)


def sample_ratio_p(counts: Sequence[int], shares: Sequence[float]) -> float | None:
    """Pearson's chi-square of the users in each group against the planned shares."""
    if len(counts) < 2 or not sum(counts):
        return None
    expected = [sum(counts) * share / sum(shares) for share in shares]
    statistic = sum((count - each) ** 2 / each for count, each in zip(counts, expected, strict=True))
    return float(special.chdtrc(len(counts) - 1, statistic))
