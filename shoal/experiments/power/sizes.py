"""Answers from a metric's mean and variance, wherever those came from."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypedDict

from shoal.experiments.stats.inference import MIN_USERS, Criterion
from shoal.experiments.stats.power import MOST_USERS, least_that, one_look_power, sequential_power

DEFAULT_LOOK_COUNT = 14


class Spread(NamedTuple):
    """What is known of a metric among users who get no treatment."""

    mean: float
    variance: float
    is_proportion: bool = False  # Its variance then follows its mean.
    variance_saved: float = 0  # by CUPED

    def variance_at(self, difference: float) -> float:
        moved = self.mean + difference
        variance = max(moved * (1 - moved), 0) if self.is_proportion and difference else self.variance
        return variance * (1 - self.variance_saved)


class Sizes(TypedDict):
    """What is needed to find a lift. It is None where no number of users would do."""

    users_per_group: int | None  # in the smallest group
    users_by_group: dict[str, int] | None
    total_users: int | None
    planned_users: int | None  # what a sequential test should be tuned for


class Trial(NamedTuple):
    """An experiment that has yet to be run."""

    shares: Mapping[str, float]  # They add up to 1, and the control's is first.
    criterion: Criterion  # Without planned users, a sequential test is tuned for the users that it gets.
    is_sequential: bool
    power: float

    @property
    def _pair(self) -> tuple[float, float]:
        """The control's share and that of the smallest other group, whose comparison is the hardest."""
        control, *others = self.shares.values()
        return control, min(others)

    def power_at(self, spread: Spread, difference: float, user_count: float, look_count: int) -> float:
        theirs, ours = (share * user_count for share in self._pair)
        if min(theirs, ours) < MIN_USERS / 2:
            return 0
        z = abs(difference) / math.sqrt(spread.variance_at(0) / theirs + spread.variance_at(difference) / ours)
        # Holm's correction holds the smallest p to this level.
        criterion = self.criterion._replace(alpha=self.criterion.alpha / (len(self.shares) - 1))
        if not self.is_sequential:
            return one_look_power(z, theirs + ours - 2, criterion)
        criterion = criterion._replace(planned_users=criterion.planned_users or math.ceil(theirs + ours))
        return sequential_power(z, theirs + ours, criterion, look_count)

    def sizes(self, spread: Spread, difference: float, users_per_day: float | None, look_count: int | None) -> Sizes:
        """Unless the looks are given, there is one each day."""

        def is_enough(user_count: float) -> bool:
            daily = DEFAULT_LOOK_COUNT if users_per_day is None else math.ceil(user_count / users_per_day)
            return self.power_at(spread, difference, user_count, look_count or daily) >= self.power

        total = least_that(is_enough, 1, MOST_USERS, self._precision)
        if total is None:
            return {"users_per_group": None, "users_by_group": None, "total_users": None, "planned_users": None}
        users = {group: max(math.ceil(share * total), MIN_USERS) for group, share in self.shares.items()}
        tuned = self.criterion.planned_users or sum(math.ceil(share * total) for share in self._pair)
        return {
            "users_per_group": min(users.values()),
            "users_by_group": users,
            "total_users": sum(users.values()),
            "planned_users": tuned if self.is_sequential else None,
        }

    def detectable(self, spread: Spread, user_count: float, look_count: int, sign: float = 1) -> float | None:
        """The smallest difference in this direction that so many users find."""
        most = 1000 * math.sqrt(spread.variance)
        if spread.is_proportion:
            most = 1 - spread.mean if sign > 0 else spread.mean

        def is_enough(size: float) -> bool:
            return self.power_at(spread, sign * size, user_count, look_count) >= self.power

        return least_that(is_enough, most * 1e-12, most, self._precision)

    @property
    def _precision(self) -> float:
        return 1e-4 if self.is_sequential else 1e-10
