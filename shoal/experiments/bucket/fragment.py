"""Step 3: the whole template on one bucket. What comes back is small, however many rows the bucket has."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.experiments.bucket.daily_totals import total_by_day
from shoal.experiments.bucket.enrolment import Enrolments, enrol_users
from shoal.experiments.bucket.events import Events
from shoal.experiments.bucket.evidence import Evidence
from shoal.experiments.bucket.formula import Totals, evaluate
from shoal.experiments.bucket.row_accounting import Account
from shoal.experiments.bucket.saved_totals import feed
from shoal.experiments.bucket.segments import BUCKET, SO_FAR, THAT_DAY, Grouping, Partial, divide
from shoal.experiments.bucket.user_totals import Spans, Totaller
from shoal.experiments.kernels.event_kernels import Floats
from shoal.experiments.planning.plan import ExperimentFragment, ExperimentPlan
from shoal.experiments.spec.metrics import ANY_EVENT, Aggregate, Kind, Metric
from shoal.experiments.stats import moments
from shoal.experiments.stats.moments import ABSENT
from shoal.experiments.stats.quantiles import distribution_of
from shoal.scheduling.job import Job

TOTALS_BUDGET_BYTES = 256 << 20  # for one bucket's per-user totals; more metrics than fit take another scan

Pair = tuple[Floats, Floats]  # a value, and a denominator or ABSENT


def _aggregates(metrics: Mapping[int, Metric]) -> list[Aggregate]:
    return list(dict.fromkeys(aggregate for metric in metrics.values() for aggregate in metric.aggregates))


def _scans(plan: ExperimentPlan, enrolment_count: int) -> Iterator[dict[int, Metric]]:
    """The metrics that share each scan, by their place in the moments. The first scan starts with ANY_EVENT."""
    copies = 1
    if plan.timeline.lookback is not None:
        copies += 1
    if plan.timeline.days:
        copies += 1
    most = TOTALS_BUDGET_BYTES // (8 * copies * max(enrolment_count, 1))
    numbered = list(enumerate((ANY_EVENT, *plan.metrics)))
    # DuckDB's aggregates cannot be saved, and must not keep the others from it.
    apart = {at for at, each in numbered if plan.saved_folder and any(a.kind is Kind.OTHER for a in each.aggregates)}
    for chosen in ([each for each in numbered if each[0] not in apart], [numbered[at] for at in sorted(apart)]):
        metrics: dict[int, Metric] = {}
        aggregates: set[Aggregate] = set()
        for at, metric in chosen:
            if metrics and len(aggregates.union(metric.aggregates)) > most:
                yield metrics
                metrics, aggregates = {}, set()
            metrics[at] = metric
            aggregates.update(metric.aggregates)
        yield from [metrics] if metrics else ()


class _Measurer:
    """Turns totals into each user's values, and those into each cell's moments. Arrays are in the totals' order."""

    def __init__(self, fragment: ExperimentFragment, enrolments: Enrolments) -> None:
        self._plan, self._enrolments = fragment.plan, enrolments
        self.targets, self._groupings = divide(enrolments)
        first = self._groupings[0].cells
        cells = [cell for each in self._groupings for cell in each.cells]
        self._first_day_cell = len(cells)
        for day in self._plan.timeline.days:
            cells += [cell._replace(view=view, value=day) for view in (SO_FAR, THAT_DAY) for cell in first]
        self._first_bucket_cell = len(cells)
        cells += [cell._replace(view=BUCKET, value=fragment.bucket) for cell in first if self._plan.per_bucket]
        self.partial = Partial(cells, np.zeros((len(cells), *self._plan.moments_shape)))

    def in_order(self, by_enrolment: NDArray[Any]) -> NDArray[Any]:
        ordered = np.empty_like(by_enrolment)
        ordered[self.targets] = by_enrolment
        return ordered

    def values(self, metric: Metric, totals: Mapping[Aggregate, Totals]) -> Pair:
        own = [totals[aggregate] for aggregate in metric.aggregates]
        pair = [ABSENT, ABSENT]
        for side, formula in enumerate(metric.formulas):
            pair[side] = np.require(evaluate(formula, own, f"metric {metric.name}"), requirements="W")
            if metric.caps:
                cells, edges, _ = self._groupings[0]
                caps = [metric.caps_in(cell.experiment)[side] for cell in cells]
                pair[side] = np.minimum(pair[side], np.repeat(caps, np.diff(edges)))
        return pair[0], pair[1]

    def covariate(self, metric: Metric, earlier: Mapping[Aggregate, Totals]) -> Pair:
        """Returns a metric's covariate.

        It is always a ratio: a user without a value is 0 over 0, which counts as being at the mean.
        """
        if metric.covariate:
            top, bottom, *_ = [*(self.in_order(self._enrolments.covariates[each]) for each in metric.covariate), ABSENT]
        elif metric.looks_back:
            top, bottom = self.values(metric, earlier)
        else:
            return ABSENT, ABSENT
        is_known = ~np.isnan(top + bottom if len(bottom) else top)
        return np.where(is_known, top, 0.0), np.where(is_known, bottom if len(bottom) else 1.0, 0.0)

    def _measure(self, at: int, grouping: Grouping, first_cell: int, variables: Sequence[Floats]) -> None:
        into = self.partial.moments[first_cell : first_cell + len(grouping.cells)]
        x, y, u, v = map(grouping.arrange, variables)
        moments.measure(x, y, u, v, grouping.edges, into, at)

    def measure(self, at: int, metric: Metric, variables: Sequence[Floats]) -> None:
        places = [(self._groupings[0], self._first_bucket_cell)] if self._plan.per_bucket else []
        first_cell = 0
        for grouping in self._groupings:
            places.append((grouping, first_cell))
            first_cell += len(grouping.cells)
        for grouping, first_cell in places:
            self._measure(at, grouping, first_cell, variables)
            if metric.quantile is not None:
                runs = np.split(grouping.arrange(variables[0]), grouping.edges[1:])[:-1]
                for cell, values in enumerate(runs, first_cell):
                    self.partial.distributions[cell, at] = [distribution_of(values)]

    def measure_day(self, at: int, step: int, is_assigned: NDArray[np.bool_], variables: Sequence[Floats]) -> None:
        """Measures one step of the results by day. Each day has two steps, one for each of its views."""
        grouping = self._groupings[0]
        (value, *others) = variables
        first_cell = self._first_day_cell + step * len(grouping.cells)
        self._measure(at, grouping, first_cell, [np.where(is_assigned, value, np.nan), *others])


def run_fragment(fragment: ExperimentFragment, job: Job) -> Partial:
    if fragment.cache:
        fragment = fragment._replace(cache=fragment.cache.on(job))
    plan, timeline = fragment.plan, fragment.plan.timeline
    tallies: dict[str, Counter[str]] = {"assignments": Counter(), "users": Counter()}
    evidence = Evidence()
    enrolments = enrol_users(fragment, tallies["assignments"], tallies["users"], evidence)
    measurer = _Measurer(fragment, enrolments)
    spans = Spans(enrolments.slots, enrolments.starts, enrolments.ends, measurer.targets, fragment.slot_count)
    events = Events(fragment, timeline.events_from, timeline.events_until)

    def earlier_totals(metrics: Mapping[int, Metric]) -> dict[Aggregate, Totals]:
        aggregates = _aggregates({at: metric for at, metric in metrics.items() if metric.looks_back})
        if timeline.lookback is None or not aggregates:
            return {}
        before = Spans(spans.slots, spans.starts - timeline.lookback, spans.starts, spans.targets, spans.slot_count)
        feed(Events(fragment), [totaller := Totaller(before, aggregates)], "before")
        return totaller.results()

    def counted_totals(aggregates: list[Aggregate]) -> dict[Aggregate, Totals]:
        account = None if "events" in tallies else Account(spans, aggregates)
        totallers = account.totallers if account else [Totaller(spans, aggregates)]
        feed(events, totallers, f"counted {bool(account)} {spans.ends is None}")
        if account:
            tallies["events"] = account.tally(events, enrolments, evidence)
        return totallers[0].results()

    for metrics in _scans(plan, len(spans)):
        totals = counted_totals(_aggregates(metrics))
        earlier = earlier_totals(metrics)
        covariates = {at: measurer.covariate(metric, earlier) for at, metric in metrics.items()}
        for at, metric in metrics.items():
            measurer.measure(at, metric, (*measurer.values(metric, totals), *covariates[at]))
        del totals, earlier
        daily = {at: metric for at, metric in metrics.items() if metric.quantile is None}
        if timeline.days and daily:
            starts = measurer.in_order(spans.starts)
            for index, both in enumerate(total_by_day(events, spans, _aggregates(daily))):
                is_assigned = starts < timeline.start_of(timeline.days[index] + 1)
                for step, totals in enumerate(both, 2 * index):
                    for at, metric in daily.items():
                        measurer.measure_day(at, step, is_assigned, (*measurer.values(metric, totals), *covariates[at]))
    return replace(measurer.partial, tallies=tallies, spellings=enrolments.spellings, evidence=evidence)
