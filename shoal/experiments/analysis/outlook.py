"""When an experiment that is still unclear will be able to decide."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import special

from shoal.experiments.analysis.verdicts import BETTER, GUARDRAIL, PRIMARY, UNCLEAR, UNDECIDED, Goal
from shoal.experiments.planning.timeline import Timeline
from shoal.experiments.result_types import GroupFigures, Outlook
from shoal.experiments.spec.options import ABOptions
from shoal.experiments.stats.inference import POWER, Criterion
from shoal.experiments.stats.periods import Arrivals
from shoal.experiments.stats.power import MOST_USERS, least_that
from shoal.types.dtypes import DAY_MICROSECONDS

_RATE_DAYS = 7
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


def _pace(arrivals: Arrivals | None, timeline: Timeline) -> tuple[int, float] | None:
    """The last day of the data, and the new users a day in the week before it. The last day itself may be cut short."""
    if arrivals is None or timeline.assigned_at is None:
        return None
    days = np.array([timeline.day_of_arrival(each) for each in arrivals.days.tolist()])
    today = max(int(days[-1]), timeline.recorded_day or int(days[-1]))
    last = max(today - math.ceil((timeline.window or 0) / DAY_MICROSECONDS), int(days[-1]))
    if not (day_count := min(_RATE_DAYS, last - int(days[0]))):
        return None
    return today, float(arrivals.counts[(last - day_count <= days) & (days < last)].sum()) / day_count


class Forecaster:
    """Takes each user's variance to stay as it is, and users to keep coming as they did in the last week."""

    def __init__(
        self, goals: Sequence[Goal], options: ABOptions, arrivals: Arrivals | None, timeline: Timeline
    ) -> None:
        self._goals, self._arrivals, self._timeline = goals, arrivals, timeline
        self._lift, self._criterion = options.planned_lift, options.criterion
        others = [goal for goal in goals if goal.role != GUARDRAIL and goal.better]
        # Of many metrics one would look promising by chance, so only a chosen one, or an only one, is followed.
        self._deciding = [goal for goal in goals if goal.role == PRIMARY] or (others if len(others) == 1 else [])

    def _need(self, goal: Goal, ours: GroupFigures, theirs: GroupFigures) -> tuple[float, Outlook] | None:
        """The growth that one metric needs. A guardrail is taken to come to no harm."""
        lift, basis = (self._lift, "expected") if self._lift else (ours["lift"], "observed")
        detectable, wanted = ours["detectable_lift"], lift
        if goal.margin is not None:
            lift, basis, wanted = None, "margin", goal.margin.value
            detectable = ours["detectable_lift" if goal.margin.is_relative else "detectable_difference"]
        growth = _growth(detectable, wanted, ours["users"] + theirs["users"], self._criterion)
        if growth is None:
            return None
        return growth, {
            "metric": goal.metric,
            "basis": basis,
            "lift": lift,
            "more_users": 0,
            "days": None,
            "date": None,
        }

    def of(
        self, figures: Mapping[str, Mapping[str, GroupFigures]], group: str, control: str, users: int
    ) -> Outlook | None:
        """Any one deciding metric will do, but every guardrail must pass. `users` are those of all groups."""

        def needs(goals: Sequence[Goal]) -> list[tuple[float, Outlook] | None]:
            return [self._need(goal, figures[goal.metric][group], figures[goal.metric][control]) for goal in goals]

        verdicts = {figures[goal.metric][group]["verdict"] for goal in self._deciding}
        if verdicts == {UNCLEAR}:
            found = min(filter(None, needs(self._deciding)), key=lambda each: each[0], default=None)
        elif verdicts <= {BETTER, UNCLEAR}:
            waiting = needs([g for g in self._goals if figures[g.metric][group].get("guardrail") == UNDECIDED])
            found = max(filter(None, waiting), key=lambda each: each[0], default=None) if all(waiting) else None
        else:
            found = None
        if found is None or not verdicts:
            return None
        growth, outlook = found
        outlook["more_users"] = math.ceil(users * (growth - 1))
        pace = _pace(self._arrivals, self._timeline)
        if pace and 0 < outlook["more_users"] <= _MOST_DAYS * pace[1]:
            outlook["days"] = day_count = math.ceil(outlook["more_users"] / pace[1])
            outlook["date"] = self._timeline.name_day(pace[0] + day_count)
        return outlook
