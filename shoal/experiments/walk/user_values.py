"""From a block's totals to each user's value of a metric. NaN stands for NULL: the user is left out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shoal.experiments.evaluation.expression import Expression
from shoal.experiments.evaluation.native import is_never_null
from shoal.experiments.planning.plan import ExperimentPlan
from shoal.experiments.spec.metrics import Aggregate, Kind, Metric, Period
from shoal.experiments.walk.aggregates import Totals, Walk
from shoal.experiments.walk.block_events import Stretch
from shoal.native.working_arrays import Floats, Mask
from shoal.storage.order.values import Values, values_of

# For these, the total up to a day follows from the total up to the day before and the day's own.
_CARRIED: dict[Kind, Any] = {Kind.SUM: np.add, Kind.COUNT: np.add, Kind.MIN: np.fmin, Kind.MAX: np.fmax}


class _Totals:
    """The `Inputs` of a formula."""

    def __init__(self, totals: Sequence[Totals]) -> None:
        self._totals = totals
        self.row_count = len(totals[0])
        self.by_value: dict[object, tuple[pa.Array, Values]] = {}

    def values(self, name: str) -> Values:
        own = self._totals[int(name[1:])]
        return Values(own) if isinstance(own, np.ndarray) else values_of([own])

    def arrow(self, name: str) -> pa.Array:
        return pa.array(self._totals[int(name[1:])], from_pandas=True)


def _evaluate(formula: Expression, totals: Sequence[Totals]) -> Floats:
    if formula.column is not None and isinstance(bare := totals[int(formula.column[1:])], np.ndarray):
        return bare
    return formula.floats(_Totals(totals))


def may_be_missing(metric: Metric) -> bool:
    def is_always_known(formula: Expression) -> bool:
        if formula.column is None:
            return is_never_null(formula.node)
        return metric.aggregates[int(formula.column[1:])].is_zero_if_empty

    return not all(map(is_always_known, metric.formulas))


class UserValues:
    """Works out the values of metrics for a block, and keeps the totals that they share."""

    def __init__(self, walk: Walk, plan: ExperimentPlan) -> None:
        self._walk, self._plan = walk, plan
        self._totals: dict[tuple[Aggregate, Stretch], Totals] = {}

    def _total(self, aggregate: Aggregate, stretch: Stretch) -> Totals:
        key = aggregate, stretch
        if key not in self._totals:
            period, first_day, day = stretch
            before = None
            if first_day is None and day is not None and aggregate.kind in _CARRIED:
                before = self._totals.get((aggregate, Stretch(period, None, day - 1)))
            if isinstance(before, np.ndarray):
                self._totals[key] = _CARRIED[aggregate.kind](before, self._total(aggregate, Stretch(period, day, day)))
            else:
                self._totals[key] = self._walk.totals(aggregate, stretch)
        return self._totals[key]

    def move_on_to(self, day: int) -> None:
        """Forgets the totals that this day cannot use."""
        self._totals = {key: each for key, each in self._totals.items() if key[1][1:] == (None, day - 1)}

    def of(self, metric: Metric, stretch: Stretch, caps: Mapping[str, Sequence[Any]]) -> list[Floats]:
        """Returns its value, and a ratio's denominator too. `caps` has, by metric, one for each or for each user."""
        totals = [self._total(aggregate, stretch) for aggregate in metric.aggregates]
        values = [_evaluate(formula, totals) for formula in metric.formulas]
        return list(map(np.minimum, values, caps[metric.name])) if metric.name in caps else values

    def has_events(self, stretch: Stretch) -> Floats:
        ranges = [self._walk.of_source(index).ranges(stretch) for index in range(len(self._plan.sources))]
        has_any = ranges[0].firsts < ranges[0].ends
        for firsts, ends in ranges[1:]:
            has_any |= firsts < ends
        return self._walk.arranged(has_any)

    def left_out(self, metric: Metric, stretch: Stretch) -> Mask | None:
        """Marks, by target, the users whom a metric's own period does not yet, or no longer, let count."""
        if metric.period is None:
            return None
        is_out = np.zeros(len(self._walk.targets), np.bool_)
        for source in metric.sources:
            if self._walk.of_source(source).clock.time is not None:
                is_out |= self._is_out(source, metric.period, stretch)
        return self._walk.arranged(is_out, np.bool_)

    def _is_out(self, source: int, period: Period, stretch: Stretch) -> Mask:
        events, starts = self._walk.of_source(source), self._walk.starts.starts
        opening = np.add(*events.moment(starts, period.delay))
        closing = None if period.window is None else np.add(*events.moment(starts, period.delay + period.window))
        # A user counts once the window has ended. One that never ends, or need not, has only to have begun.
        due = opening + 1 if closing is None or self._plan.keeps_incomplete else closing
        is_out = np.zeros(len(starts), np.bool_)
        if not self._plan.keeps_incomplete:
            is_out = due > (events.clock.end if events.stops is None else np.minimum(events.stops, events.clock.end))
        if stretch.last_day is not None and stretch.first_day is None:
            is_out |= due > events.clock.start_of(stretch.last_day + 1)
        elif stretch.last_day is not None:
            is_out |= opening >= events.clock.start_of(stretch.last_day + 1)
            is_out |= closing is not None and closing <= events.clock.start_of(stretch.last_day)
        return is_out
