"""How one experiment's users were split among its groups as time went on, beside what was planned."""

from functools import cached_property

import numpy as np

from shoal.experiments.analysis.arms import Groups
from shoal.experiments.planning.plan import ExperimentPlan
from shoal.experiments.result_types import Period
from shoal.experiments.stats import sample_ratio
from shoal.experiments.stats.inference import sample_ratio_p
from shoal.experiments.stats.periods import Arrivals, find_periods
from shoal.native.working_arrays import Floats, Mask
from shoal.storage.order.user_rows import EARLIEST, LATEST
from shoal.types.dtypes import DAY_MICROSECONDS

_LEAST_SHARE = 1e-9  # stands for 0, so that a user in a group that had no share is unlikely, and not undefined


class SplitHistory:
    """Its days are hours where the plan's timeline counts those."""

    def __init__(self, name: str | None, groups: Groups, arrivals: Arrivals | None, plan: ExperimentPlan) -> None:
        self.groups, self.arrivals, self._timeline = groups, arrivals, plan.timeline
        self._cohorts = plan.cohorts.get(name, [])
        self.has_cohorts, self.cohort_count = bool(self._cohorts), len(self._cohorts) or 1
        self._is_ramp = len(groups.plans) > 1
        self.is_scheduled = self._is_ramp and any(phase.shares for phase in groups.phases)

    @cached_property
    def _users_by_day(self) -> Floats:
        """How many users were assigned, by day and then by group."""
        assert self.arrivals is not None
        _, groups, counts = self.arrivals
        columns = dict(zip(groups, counts.T, strict=True))
        nobody = np.zeros(len(counts))
        return np.transpose([columns.get(group, nobody) for group in self.groups.names])

    @cached_property
    def _steps(self) -> tuple[Floats, Floats, Mask]:
        """The users by day, the plans, and which of those each day may have had."""
        assert self.arrivals is not None
        plans = [[shares.get(group, 0) for group in self.groups.names.values()] for shares in self.groups.plans]
        days, later = self.arrivals.days[:, None], self.groups.phases[1:]
        is_allowed = np.ones((len(days), len(plans)), np.bool_)
        if self.is_scheduled:
            at = self._timeline.arrival_at
            firsts = [EARLIEST, *(at(each.start) for each in later)]
            lasts = [*(at(each.start + (0 if each.is_exact else DAY_MICROSECONDS - 1)) for each in later), LATEST]
            is_allowed = (days >= firsts) & (days <= lasts)
        return self._users_by_day, np.maximum(plans, _LEAST_SHARE), is_allowed

    @cached_property
    def mixed_cohorts(self) -> dict[int, int]:
        """The cohort of each day on which the split changed. Such cohorts are left out of the comparisons.

        On that day the groups came at different hours, which dates alone cannot make up for.
        """
        if not self._is_ramp or self._timeline.counts_hours:
            return {}
        assert self.arrivals is not None
        days = self.arrivals.days
        cohorts = np.searchsorted(self._cohorts, days, side="right") - 1
        changeovers = sample_ratio.find_changeovers(*self._steps)
        return {int(days[at]): int(cohorts[at]) for at in changeovers if np.count_nonzero(cohorts == cohorts[at]) == 1}

    @cached_property
    def phase_by_cohort(self) -> list[int]:
        starts = [self._timeline.arrival_at(phase.start) for phase in self.groups.phases[1:]]
        return list(map(int, np.searchsorted(starts, self._cohorts, side="right")))

    def periods(self) -> list[Period]:
        """The stretches with one split. There are none unless it changed, or was planned to."""
        if self.arrivals is None or not self.has_cohorts:
            return []
        days, periods = self.arrivals.days, list[Period]()
        for first, end in find_periods(self.arrivals.counts):
            first_day, last_day = map(self._timeline.name_arrival, days[[first, end - 1]].tolist())
            sizes = self._users_by_day[first:end].sum(axis=0).astype(np.int64).tolist()
            users = dict(zip(self.groups.names.values(), sizes, strict=True))
            is_mixed = set(days[first:end].tolist()) <= self.mixed_cohorts.keys()
            periods.append({"from": first_day, "to": last_day, "users": users, "is_compared": not is_mixed})
        return periods if self._is_ramp or len(periods) > 1 or not self.groups.phases else []

    def planned_shares(self) -> dict[str, float]:
        """For a ramp, they are those under which the latest users were assigned."""
        return self.groups.plans[int(sample_ratio.plans_by_day(*self._steps)[-1]) if self._is_ramp else 0]

    def srm_p(self, units: Floats, whole: Floats | None) -> float | None:
        """Tests a block's sizes, which are by cohort and group. For a part of the users, `whole` has those of all."""
        if whole is not None and self.has_cohorts:
            return sample_ratio.part_ratio_p(units, whole)
        if self._is_ramp:
            return sample_ratio.stepped_ratio_p(*self._steps)
        return sample_ratio_p(units.sum(axis=0).tolist(), [self.groups.plans[0][g] for g in self.groups.names.values()])
