"""A treatment's difference from its control, and what is known of its error.

The groups are compared within each cohort of users, and the cohorts averaged with the weights of Mantel and Haenszel.
Unless the split changed, all users are one cohort, whose weight is 1.
"""

from typing import NamedTuple

import numpy as np

from shoal.experiments.stats.estimates import Estimates, Flags
from shoal.native.working_arrays import Floats, Longs

_MIN_UNITS = 1.5  # a variance takes more than one user


class GroupEstimate(NamedTuple):
    """The estimates for one of the two groups that are compared."""

    users: Floats
    units: Floats
    mean: Floats
    variance: Floats  # of the mean
    unit_variance: Floats  # the same, corrected for the number of units in place of the number of users


class Contrast:
    """The estimates have a row for each cohort of each comparison. `firsts` says where each comparison's begin."""

    def __init__(self, treatment: Estimates, control: Estimates, firsts: Longs) -> None:
        self._firsts, self._groups = firsts, (treatment, control)
        self._cohort_counts = np.diff(firsts, append=len(treatment.users))
        self.has_cohorts: Flags = (self._cohort_counts > 1)[:, None]
        self._weights = self._weigh()
        self.treatment, self.control = map(self._side, self._groups)
        self.difference = self.treatment.mean - self.control.mean
        self.variance = self.treatment.variance + self.control.variance
        self.unit_variance = self.treatment.unit_variance + self.control.unit_variance
        # Welch and Satterthwaite's degrees of freedom. Where nothing varies, any number will do.
        noise = sum(self._total(_unit_variance(each) ** 2 / (each.units - 1), 4) for each in self._groups)
        self.freedom = np.where(self.unit_variance == 0, np.inf, self.unit_variance**2 / noise)
        self.least = np.minimum.reduceat(
            np.where(self._weights > 0, np.minimum(treatment.least, control.least), np.inf), firsts
        )
        self._pool()

    def _sum(self, by_cohort: Floats) -> Floats:
        return np.add.reduceat(by_cohort, self._firsts)

    def _spread(self, by_comparison: Floats) -> Floats:
        return np.repeat(by_comparison, self._cohort_counts, axis=0)

    def _total(self, by_cohort: Floats, power: int) -> Floats:
        return self._sum(np.where(self._weights > 0, by_cohort, 0) * self._weights**power)

    def _weigh(self) -> Floats:
        """Weighs the cohorts.

        A cohort in which a group has too few users for a variance is left out, unless that would leave none.
        """
        treatment, control = self._groups
        weights = treatment.users * control.users / (treatment.users + control.users)
        # A ratio's cohorts count by how much of its denominator they have, in both groups together.
        totals = treatment.users * treatment.denominator + control.users * control.denominator
        weights = weights * totals / (treatment.users + control.users)
        weights = np.where(np.isfinite(treatment.mean - control.mean), weights, 0)
        testable = np.where(np.minimum(treatment.units, control.units) >= _MIN_UNITS, weights, 0)
        self.is_testable: Flags = self._sum(testable) > 0
        weights = np.where(self._spread(self._sum(testable)) > 0, testable, weights)
        return weights / self._spread(self._sum(weights))

    def _side(self, group: Estimates) -> GroupEstimate:
        variances = (self._total(each, 2) for each in (group.variance / group.users, _unit_variance(group)))
        users = self._sum(np.where(self._weights > 0, group.users, 0))
        return GroupEstimate(users, 1 / self._total(1 / group.units, 2), self._total(group.mean, 1), *variances)

    def _pool(self) -> None:
        """Pools the two groups.

        If there is no effect, both groups have one distribution, and the larger knows its tail better.
        """
        treatment, control = groups = self._groups
        ours, theirs = (each.users * each.denominator for each in groups)
        units = treatment.units + control.units
        squares = sum(each.variance * (each.users - 1) * each.denominator**2 for each in groups)
        cubes = sum(each.third_moment * each.users * each.denominator**3 for each in groups)
        variance = squares / (ours + theirs) * units / (units - 2)
        third_moment = cubes / (ours + theirs)

        # Where there are only two values, as for a conversion, their moments follow from the mean.
        least = np.minimum(treatment.least, control.least)
        most = np.maximum(treatment.most, control.most)
        highs = [(each.mean - least) / (most - least) for each in groups]
        is_binary = ~self.has_cohorts.repeat(self._cohort_counts, axis=0)
        for each, high in zip(groups, highs, strict=True):
            scaled = each.variance * (1 - 1 / each.users) / (most - least) ** 2
            is_binary = is_binary & np.isclose(scaled, high * (1 - high), rtol=1e-9, atol=1e-13)
        share = (highs[0] * ours + highs[1] * theirs) / (ours + theirs)
        variance = np.where(is_binary, share * (1 - share) * (most - least) ** 2, variance)
        third_moment = np.where(is_binary, variance * (1 - 2 * share) * (most - least), third_moment)

        self.is_binary: Flags = is_binary[self._firsts]
        self.step = (most - least)[self._firsts]  # between a binary metric's two values
        self.high_counts = [np.rint(high * each.users)[self._firsts] for each, high in zip(groups, highs, strict=True)]
        # These are of the difference.
        self.pooled_variance = self._total(variance * (1 / ours + 1 / theirs), 2)
        self.pooled_third_moment = self._total(third_moment * (1 / ours**2 - 1 / theirs**2), 3)
        self.pooled_freedom = self._sum(np.where(self._weights > 0, units - 2, 0))


def _unit_variance(group: Estimates) -> Floats:
    return np.asarray(group.variance / group.users * (1 - 1 / group.users) / (1 - 1 / group.units))
