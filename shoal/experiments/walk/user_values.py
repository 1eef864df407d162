"""From a block's totals to each user's value of a metric. NaN stands for NULL: the user is left out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shoal.experiments.evaluation.expression import Expression
from shoal.experiments.evaluation.native import is_never_null
from shoal.experiments.planning.plan import ExperimentPlan
from shoal.experiments.spec.clocks import SourceClock
from shoal.experiments.spec.metrics import Aggregate, Metric, Period
from shoal.experiments.walk.aggregates import Totals, Walk
from shoal.experiments.walk.block_events import Stretch
from shoal.native.working_arrays import Floats, Longs, Mask
from shoal.storage.order.values import Values, values_of


class _FormulaInputs:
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
    return formula.floats(_FormulaInputs(totals))


def may_be_missing(metric: Metric) -> bool:
    def is_always_known(formula: Expression) -> bool:
        if formula.column is None:
            return is_never_null(formula.node)
        return metric.aggregates[int(formula.column[1:])].is_zero_if_empty

    return not all(map(is_always_known, metric.formulas))


class _OwnWindow(NamedTuple):
    """When a metric's own period opens and closes for each target, in the ticks of one source."""

    clock: SourceClock
    opening: Longs
    closing: Longs | None
    due: Longs  # A user counts once the window has ended. One that never ends, or need not, has only to have begun.
    is_unfinished: Mask


class UserValues:
    """Works out the values of metrics for a block, and keeps the totals that they share."""

    def __init__(self, walk: Walk, plan: ExperimentPlan) -> None:
        self._walk, self._plan = walk, plan
        self._totals: dict[tuple[Aggregate, Stretch], Totals] = {}
        self._periods: dict[tuple[int, Period], _OwnWindow] = {}

    def forget_totals(self) -> None:
        self._totals = {}

    def of(self, metric: Metric, stretch: Stretch) -> list[Floats]:
        """Returns its value, and a ratio's denominator too."""
        for aggregate in metric.aggregates:
            if (aggregate, stretch) not in self._totals:
                self._totals[aggregate, stretch] = self._walk.totals(aggregate, stretch)
        totals = [self._totals[aggregate, stretch] for aggregate in metric.aggregates]
        return [_evaluate(formula, totals) for formula in metric.formulas]

    def _period(self, source: int, period: Period) -> _OwnWindow:
        if (source, period) not in self._periods:
            walk, events = self._walk, self._walk.of_source(source)

            def moments(microseconds: int) -> Longs:
                return walk.arranged(np.add(*events.moment(walk.starts.starts, microseconds)), np.int64)

            opening = moments(period.delay)
            closing = None if period.window is None else moments(period.delay + period.window)
            due = opening + 1 if closing is None or self._plan.keeps_incomplete else closing
            is_unfinished = due > events.clock.end
            if events.stops is not None and not self._plan.keeps_incomplete:
                is_unfinished |= due > walk.arranged(events.stops, np.int64)
            is_unfinished &= not self._plan.keeps_incomplete
            self._periods[source, period] = _OwnWindow(events.clock, opening, closing, due, is_unfinished)
        return self._periods[source, period]

    def left_out(self, metric: Metric, day: int | None, *, is_so_far: bool) -> Mask | None:
        """Marks, by target, the users whom a metric's own period does not yet, or no longer, let count."""
        if metric.period is None:
            return None
        is_out = np.zeros(len(self._walk.targets), np.bool_)
        for source in metric.sources:
            clock, opening, closing, due, is_unfinished = self._period(source, metric.period)
            is_out |= is_unfinished
            if day is not None and is_so_far:
                is_out |= due > clock.start_of(day + 1)
            elif day is not None:
                is_out |= opening >= clock.start_of(day + 1)
                if closing is not None:
                    is_out |= closing <= clock.start_of(day)
        return is_out
