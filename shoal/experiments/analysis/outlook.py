"""When an experiment that is still unclear will be able to decide."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from scipy import special

from shoal.experiments.analysis.verdicts import BETTER, GUARDRAIL, PRIMARY, UNCLEAR, UNDECIDED, Goal
from shoal.experiments.planning.timeline import Timeline
from shoal.experiments.result_types import GroupFigures, Outlook
from shoal.experiments.spec.options import ABOptions
from shoal.experiments.stats.inference import POWER, Criterion
from shoal.experiments.stats.periods import Arrivals
from shoal.experiments.stats.power import MOST_USERS, PACE_DAYS, least_that
from shoal.native.working_arrays import Floats, Longs
from shoal.types.dtypes import DAY_MICROSECONDS

_MOST_DAYS = 3650


def _growth(detectable: float | None, wanted: float | None, users: int, criterion: Criterion) -> float | None:
    """How many times the users it takes for the smallest detectable effect to fall to the one wanted."""
    if not (detectable and wanted and users):
        return None

    def reach(growth: float) -> float:
        z = -special.ndtri(criterion.tail(criterion.level, users * growth)) + special.ndtri(POWER)
        return float(z / math.sqrt(growth))

    if detectable <= abs(wanted):
        return 1
    now = reach(1)
    if criterion.planned_users is None:
        growth = (detectable / wanted) ** 2
        return growth if growth * users < MOST_USERS else None
    return least_that(lambda each: detectable * reach(each) / now <= abs(wanted), 1, MOST_USERS / users, 1e-3)


class _Calendar(NamedTuple):
    days: Longs  # on which users came
    counts: Floats  # by those days, and by group
    today: int  # the last day of the data
    timeline: Timeline

    def users_older_than(self, microseconds: int) -> float:
        return float(self.counts[self.days <= self.today - math.ceil(microseconds / DAY_MICROSECONDS)].sum())

    def pace(self) -> float | None:
        """The new users a day in the last week whose users can count. The last day itself may be cut short."""
        last = max(self.today - math.ceil((self.timeline.window or 0) / DAY_MICROSECONDS), int(self.days[-1]))
        if not (day_count := min(PACE_DAYS, last - int(self.days[0]))):
            return None
        return float(self.counts[(last - day_count <= self.days) & (self.days < last)].sum()) / day_count


class Forecaster:
    """Takes each user's variance to stay as it is, and users to keep coming as they did in the last week."""

    def __init__(
        self, goals: Sequence[Goal], options: ABOptions, arrivals: Arrivals | None, recorded: Callable[[], Timeline]
    ) -> None:
        self._goals, self._arrivals, self._recorded = goals, arrivals, recorded
        self._lift, self._criterion = options.planned_lift, options.criterion
        self._periods = {} if options.keep_incomplete else options.periods
        others = [goal for goal in goals if goal.role != GUARDRAIL and goal.better]
        # Of many metrics one would look promising by chance, so only a chosen one, or an only one, is followed.
        self._deciding = [goal for goal in goals if goal.role == PRIMARY] or (others if len(others) == 1 else [])

    @cached_property
    def _calendar(self) -> _Calendar | None:
        if self._arrivals is None or (timeline := self._recorded()).assigned_at is None:
            return None
        days = np.array([timeline.day_of_arrival(each) for each in self._arrivals.days.tolist()])
        return _Calendar(days, self._arrivals.counts, max(int(days[-1]), timeline.recorded_day or 0), timeline)

    def _counted(self, goal: Goal, groups: Mapping[str, GroupFigures], users: int) -> float:
        """How many users bear on a metric. Those whose own window is still open do not."""
        if (period := self._periods.get(goal.metric)) is None:
            return users
        with_values = sum(each["users"] for each in groups.values())
        if self._calendar is None:
            return with_values
        return max(with_values, self._calendar.users_older_than(period.delay + (period.window or 0)))

    def _need(
        self, goal: Goal, groups: Mapping[str, GroupFigures], pair: tuple[str, str], users: int
    ) -> Outlook | None:
        """What one metric needs. A guardrail is taken to come to no harm."""
        ours, theirs = (groups[each] for each in pair)
        lift, basis = (self._lift, "expected") if self._lift else (ours["lift"], "observed")
        detectable, wanted = ours["detectable_lift"], lift
        if goal.margin is not None:
            lift, basis, wanted = None, "margin", goal.margin.value
            detectable = ours["detectable_lift" if goal.margin.is_relative else "detectable_difference"]
        growth = _growth(detectable, wanted, ours["users"] + theirs["users"], self._criterion)
        if growth is None:
            return None
        return {
            "metric": goal.metric,
            "basis": basis,
            "lift": lift,
            "more_users": math.ceil(self._counted(goal, groups, users) * (growth - 1)),
            "users_per_day": None,
            "days": None,
            "date": None,
        }

    def of(
        self, figures: Mapping[str, Mapping[str, GroupFigures]], group: str, control: str, users: int
    ) -> Outlook | None:
        """Any one deciding metric will do, but every guardrail must pass. `users` are those of all groups."""

        def needs(goals: Sequence[Goal]) -> list[Outlook | None]:
            return [self._need(goal, figures[goal.metric], (group, control), users) for goal in goals]

        verdicts, size = {figures[goal.metric][group]["verdict"] for goal in self._deciding}, itemgetter("more_users")
        if verdicts == {UNCLEAR}:
            outlook = min(filter(None, needs(self._deciding)), key=size, default=None)
        elif verdicts and verdicts <= {BETTER, UNCLEAR}:
            waiting = needs([g for g in self._goals if figures[g.metric][group].get("guardrail") == UNDECIDED])
            outlook = max(filter(None, waiting), key=size, default=None) if all(waiting) else None
        else:
            outlook = None
        if outlook is None or self._calendar is None:
            return outlook
        pace = outlook["users_per_day"] = self._calendar.pace()
        if pace and 0 < outlook["more_users"] <= _MOST_DAYS * pace:
            outlook["days"] = day_count = math.ceil(outlook["more_users"] / pace)
            outlook["date"] = self._calendar.timeline.name_day(self._calendar.today + day_count)
        return outlook
