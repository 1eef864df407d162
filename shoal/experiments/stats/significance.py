"""Tests and intervals that keep their error rate. docs/statistics.md gives the reasons and the measurements.

Welch's test takes each group's variance from that group. A small group that has seen none of the rare, large values
has a low mean and a low variance together, and is called worse far too often. Where that can happen, a difference
must also pass a test on the pooled variance, or for a metric with two values Fisher's exact test instead.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import special

from shoal.experiments.stats.contrasts import Contrast
from shoal.experiments.stats.estimates import Flags
from shoal.experiments.stats.fisher import fisher_p
from shoal.experiments.stats.inference import MIN_USERS, POWER, Criterion, fieller, t_quantile
from shoal.native.working_arrays import Floats

_MAX_SKEW = 0.13  # of the difference. By Edgeworth's expansion, Welch's 5% is then at most 5.4%.
_MAX_ONE_SIDED_SKEW = 0.04  # It is less, since the errors of the two sides no longer cancel.
_MAX_TAIL_SKEW = 0.6  # of skew x z squared, since skew matters more for the small p that Holm's correction needs
_FARTHEST_Z = 3.3  # a p of 0.001
_MIN_RATIO_FREEDOM = 100  # for a z test in place of a t test
_MAX_LATTICE_USERS = 60  # up to here, the steps between possible proportions can take Welch's 5% past 5.7%
_MIN_EVENTS = 3  # in each group. With fewer, its own variance makes an interval far too narrow.
_UNREMARKABLE_P = 0.2  # a larger p claims nothing, and needs no second test


def _t_test(difference: Floats, variance: Floats, freedom: Floats) -> Floats:
    return np.asarray(2 * special.stdtr(freedom, -abs(difference) / np.sqrt(variance)))


class Comparisons:
    """Tests and intervals for many comparisons. An interval leaves out zero exactly if p is below its level."""

    def __init__(self, contrast: Contrast, is_ratio: Flags, criterion: Criterion) -> None:
        self._contrast, self._criterion = contrast, criterion
        treatment, control = contrast.treatment, contrast.control
        self._users = treatment.users + control.users
        fewest = np.minimum(treatment.users, control.users)
        self.difference = contrast.difference
        self.baseline = np.where(control.mean == 0, np.nan, abs(control.mean))  # so a lift has its difference's sign

        is_doubtful = self._is_doubtful(is_ratio)
        rarest = np.minimum.reduce(
            [
                np.minimum(highs, each.users - highs)
                for highs, each in zip(contrast.high_counts, (treatment, control), strict=True)
            ]
        )
        self._is_exact = contrast.is_binary & (is_doubtful | (fewest <= _MAX_LATTICE_USERS) | (rarest < _MIN_EVENTS))
        is_enough = self._is_exact | (contrast.is_testable & (fewest >= MIN_USERS))
        is_tested = is_enough & (contrast.pooled_variance > 0)
        self._is_pooled = is_tested & is_doubtful & ~self._is_exact
        self.tests: NDArray[np.object_] = np.select(
            [~is_tested, self._is_exact, self._is_pooled, is_ratio],
            [np.array(name, object) for name in (None, "fisher", "pooled", "z")],
            np.array("welch", object),
        )
        shortfalls = [
            np.maximum(MIN_USERS, np.ceil(2 * each.users / each.units)) - each.users for each in (treatment, control)
        ]
        self.more_users_needed = np.where(is_enough, np.nan, np.maximum(np.fmax(*shortfalls), 1))

        self._variances = [
            np.where(is_tested, np.where(self._is_pooled, each.unit_variance, each.variance), np.nan)
            for each in (treatment, control)
        ]
        self._freedom = np.where(is_ratio & ~self._is_pooled, np.inf, contrast.freedom)
        self._one_look_p = np.where(is_tested, self._test(is_ratio), np.nan)

    def _is_doubtful(self, is_ratio: Flags) -> Flags:
        contrast = self._contrast
        skew = abs(contrast.pooled_third_moment) / contrast.pooled_variance**1.5
        z = np.fmax(
            abs(self.difference) / np.sqrt(contrast.variance),
            -special.ndtri(self._criterion.tail(self._criterion.level, self._users)),
        )
        most_skew = _MAX_ONE_SIDED_SKEW if self._criterion.is_one_sided else _MAX_SKEW
        is_skewed = skew > np.minimum(most_skew, _MAX_TAIL_SKEW / np.minimum(z, _FARTHEST_Z) ** 2)
        # A few users cannot show that their values are not skewed, so a skewness of 1 is assumed.
        ours, theirs = 1 / contrast.treatment.units, 1 / contrast.control.units
        is_uneven = abs(ours**2 - theirs**2) / (ours + theirs) ** 1.5 > _MAX_SKEW
        is_constant = np.minimum(contrast.treatment.variance, contrast.control.variance) == 0
        return np.asarray(
            is_skewed
            | is_uneven
            | is_constant
            | contrast.has_cohorts
            | (is_ratio & (contrast.freedom < _MIN_RATIO_FREEDOM))
        )

    def _test(self, is_ratio: Flags) -> Floats:
        contrast = self._contrast
        p = _t_test(self.difference, contrast.variance, np.where(is_ratio, np.inf, contrast.freedom))
        at = self._is_pooled & (p <= max(_UNREMARKABLE_P, self._criterion.level))
        p[at] = np.maximum(
            _t_test(self.difference[at], contrast.unit_variance[at], contrast.freedom[at]),
            _t_test(self.difference[at], contrast.pooled_variance[at], contrast.pooled_freedom[at]),
        )
        if (at := self._is_exact).any():
            ours, theirs = contrast.high_counts
            counts = ours[at], contrast.treatment.users[at], theirs[at], contrast.control.users[at]
            p[at] = fisher_p(*counts, self._criterion.is_one_sided)
        return p

    def p(self) -> Floats:
        return self._criterion.p(self._one_look_p, self._users)

    def variances(self) -> tuple[Floats, Floats]:
        """Of the two groups' estimates. Where the usual test is in doubt, they are widened to agree with the p."""
        ours, theirs = self._variances
        usual = ours + theirs
        floor = np.where(self._is_pooled | self._is_exact, self._contrast.pooled_variance, 0)
        # A p near 1 says little of the variance, so the test is heeded only from one standard error on.
        z = -special.ndtri(self._one_look_p / 2)
        needed = np.fmax(floor, np.where(np.isfinite(z), self.difference**2 / np.maximum(z, 1) ** 2, 0))
        is_plain = np.isinf(self._freedom) | (self._freedom >= _MIN_RATIO_FREEDOM)
        missing = np.where(is_plain & (floor == 0), 0, np.maximum(needed - usual, 0))
        share = self._contrast.control.units / (self._contrast.treatment.units + self._contrast.control.units)
        return ours + missing * share, theirs + missing * (1 - share)

    def _score_interval(self, reach: Floats, margin: Floats) -> tuple[Floats, Floats]:
        """Wilson's interval, for any distribution: the variance is the pooled one, as it would be at each end."""
        contrast = self._contrast
        variance, ends = contrast.pooled_variance, []
        for side in (-1, 1):
            centre = self.difference + side * margin
            slope = contrast.pooled_third_moment / variance
            slope = np.where(variance + slope * centre < 0, -variance / centre, slope)
            shift = reach**2 * slope / 2
            ends.append(centre + shift + side * np.sqrt(reach**2 * np.maximum(variance + slope * centre, 0) + shift**2))
        return ends[0], ends[1]

    def _exact_interval(self, tail: Floats) -> tuple[Floats, Floats]:
        """The score interval with Yates's correction, whose end nearer to zero is brought in line with Fisher's p."""
        contrast = self._contrast
        z = -special.ndtri(tail)
        exact_z = -special.ndtri(self._one_look_p / 2)
        half_step = contrast.step / 2 * (1 / contrast.treatment.users + 1 / contrast.control.users)
        low, high = self._score_interval(z, half_step)
        is_clear = exact_z > z
        is_at_odds = is_clear != ((low > 0) | (high < 0))
        near = self.difference * (1 - z / np.maximum(exact_z, z / 2))
        low = np.where(is_at_odds & (self.difference > 0), near, low)
        high = np.where(is_at_odds & (self.difference < 0), near, high)
        return np.maximum(low, -contrast.step), np.minimum(high, contrast.step)

    def _as_lift(self, end: Floats) -> Floats:
        """Converts one end of a difference's interval to a lift.

        Were the difference at this end, the control's mean would have taken its share of the error.
        """
        treatment, control = self._contrast.treatment, self._contrast.control
        baseline = control.mean + (self.difference - end) * treatment.units / (treatment.units + control.units)
        return np.where(baseline * control.mean > 0, end / abs(baseline), np.nan)

    def intervals(self, alpha: Floats | float) -> tuple[Floats, Floats]:
        """Returns the intervals of the difference and of the lift. The last axis has the two ends."""
        contrast = self._contrast
        tail = self._criterion.tail(alpha, self._users)
        reach = t_quantile(self._freedom, tail)
        ours, theirs = (reach * np.sqrt(each) for each in self._variances)
        absolute = self.difference[..., None] + np.hypot(ours, theirs)[..., None] * [-1, 1]
        relative = fieller(contrast.treatment.mean, (ours, ours), contrast.control.mean, (theirs, theirs))
        if self._is_pooled.any():
            ends = np.stack(self._score_interval(t_quantile(contrast.pooled_freedom, tail), np.zeros(())), -1)
            lifts = np.stack([self._as_lift(ends[..., side]) for side in (0, 1)], -1)
            for own, other in ((absolute, ends), (relative, lifts)):
                widest = np.stack([np.minimum(own, other)[..., 0], np.maximum(own, other)[..., 1]], -1)
                own[self._is_pooled] = widest[self._is_pooled]
        if self._is_exact.any():
            exact = self._exact_interval(tail)
            absolute[self._is_exact] = np.stack(exact, -1)[self._is_exact]
            relative[self._is_exact] = np.stack(list(map(self._as_lift, exact)), -1)[self._is_exact]
        relative[contrast.least >= 0] = np.maximum(relative[contrast.least >= 0], -1)
        return absolute, relative

    def detectable(self) -> Floats:
        """The true difference that would be found with probability POWER."""
        is_plain = ~(self._is_pooled | self._is_exact)
        variance = np.maximum(sum(self._variances), np.where(is_plain, 0, self._contrast.pooled_variance))
        reach = t_quantile(self._freedom, self._criterion.tail(self._criterion.level, self._users))
        return np.asarray((reach + t_quantile(self._freedom, 1 - POWER)) * np.sqrt(variance))
