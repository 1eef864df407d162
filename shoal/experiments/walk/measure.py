"""From users' values to the moments and distributions of a bucket's cells, a block of users at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shoal.experiments.enrolment.enrol import Enrolments, Starts
from shoal.experiments.enrolment.segments import BUCKET, SO_FAR, THAT_DAY, Partial, divide
from shoal.experiments.evaluation.native import is_never_null
from shoal.experiments.planning.plan import ExperimentPlan
from shoal.experiments.spec.metrics import Aggregate, Metric, Period
from shoal.experiments.stats.moments import ABSENT, Measurer
from shoal.experiments.stats.quantiles import Distribution, add_part, distribution_of
from shoal.experiments.walk.aggregates import Walk
from shoal.experiments.walk.block_events import BEFORE_ASSIGNMENT, Ranges, Stretch
from shoal.experiments.walk.clusters import ClusterAdder
from shoal.experiments.walk.user_days import spans_of
from shoal.experiments.walk.user_values import UserValues, may_be_missing
from shoal.native.counting_sort import places_of, put, rank, take
from shoal.native.working_arrays import Floats, Mask, Places, scratch

AGGREGATES_AT_ONCE = 16  # Their totals and columns are in memory together.


class _Layout(NamedTuple):
    """Where some cells' users are among a block's totals. In `order`, each cell's are a range."""

    first_cell: int
    firsts: Places
    ends: Places
    order: Places | None = None

    def arrange(self, values: Any) -> Any:
        return values if self.order is None or values is ABSENT else take(values, self.order)


class BlockCells(NamedTuple):
    targets: Places  # by enrolment. They are such that the first layout needs no order.
    layouts: list[_Layout]
    ends_by_day: Places  # by day and cell of the first layout: the end of the users who have started by then


def _is_capped(metric: Metric) -> bool:
    """A condition is 0 or 1, so its percentile caps nothing."""
    if not metric.caps:
        return False
    is_condition = all(is_never_null(formula.node) for formula in metric.formulas)
    return not is_condition or min(min(own) for own in metric.caps.values()) < 1


def _capped(values: Floats, cap: Any) -> Floats:
    return values if cap is None else np.minimum(values, cap, out=scratch(len(values), np.float64))


def _batches(metrics: Sequence[Metric]) -> Iterator[dict[int, Metric]]:
    """The metrics that are walked together, by their place in the moments. Place 0 is for having any event."""
    batch: dict[int, Metric] = {}
    aggregates: set[Aggregate] = set()
    for at, metric in enumerate(metrics, 1):
        if batch and len(aggregates.union(metric.aggregates)) > AGGREGATES_AT_ONCE:
            yield batch
            batch, aggregates = {}, set()
        batch[at] = metric
        aggregates.update(metric.aggregates)
    yield batch


class BucketMeasurer:
    def __init__(self, plan: ExperimentPlan, enrolments: Enrolments) -> None:
        self._plan, self._enrolments = plan, enrolments
        self._divisions = divide(enrolments, plan)
        self._cells = [cell for each in self._divisions for cell in each.cells]
        self.cell_count = len(self._cells)  # without those of days
        for day in plan.timeline.days:
            first = self._divisions[0].cells
            self._cells += [cell._replace(view=view, value=day) for view in (SO_FAR, THAT_DAY) for cell in first]
        self._moments = Measurer(len(self._cells), *plan.moments_shape)
        self._distributions: dict[tuple[int, int], list[Distribution]] = {}
        self._batches = list(_batches(plan.metrics))
        self._may_be_missing = [False, *map(may_be_missing, plan.metrics)]
        self._period = Period(0, plan.timeline.window)
        self._clusters = enrolments.clusters and ClusterAdder(
            enrolments.clusters, self._divisions, 1 + len(plan.metrics)
        )

    def lay_out(self, block: slice, starts: Starts) -> BlockCells:
        """Sorts a block's enrolments by cell, and for results by day also by the day on which they start."""
        [(_, codes, cell_codes), *others] = self._divisions
        days, codes = self._plan.timeline.days, codes[block]
        width = len(days) + 1
        if days:
            offsets = (self._plan.timeline.days_of(starts.starts) - days[0]).clip(0, len(days))
            cells = np.zeros(cell_codes[-1] + 1, np.int32)
            cells[cell_codes] = np.arange(len(cell_codes)) * width
            codes = take(cells, codes.view(np.uint32)) + offsets.astype(np.int32)
            cell_codes = np.arange(len(cell_codes))
        targets, edges = rank(codes, (int(cell_codes[-1]) + 1) * width)
        layouts = [_Layout(0, edges[cell_codes * width], edges[(cell_codes + 1) * width])]
        ends_by_day = edges[cell_codes * width + np.arange(1, width)[:, None]]
        for _, codes, cell_codes in others:
            ranks, edges = rank(codes[block], int(cell_codes[-1]) + 1)
            order = put(targets, ranks, scratch(len(targets), np.uint32))
            first_cell = layouts[-1].first_cell + len(layouts[-1].firsts)
            layouts.append(_Layout(first_cell, edges[cell_codes], edges[cell_codes + 1], order))
        return BlockCells(targets, layouts, ends_by_day)

    def _stretches(self, walk: Walk, is_by_day: bool) -> Iterator[Stretch]:
        yield Stretch(self._period)
        for span in spans_of(self._plan.timeline.days, len(walk.targets)) if is_by_day else ():
            days = walk.user_days(span)
            yield Stretch(self._period, days)
            yield Stretch(self._period, days, is_so_far=True)

    def _steps(
        self, cells: BlockCells, stretch: Stretch, variables: Sequence[Any], caps: Sequence[Any] | None = None
    ) -> Iterator[tuple[int | None, list[Any], list[_Layout]]]:
        """Yields each day of a stretch, or None for the whole, with the variables by target and their cells."""
        caps = caps or [None] * len(variables)
        if stretch.days is None:
            yield None, list(map(_capped, variables, caps)), cells.layouts
            return
        spread = partial(stretch.days.spread, is_so_far=stretch.is_so_far)
        firsts = cells.layouts[0].firsts
        for day, *own in zip(stretch.days.span, *map(spread, variables, caps), strict=True):
            index = day - self._plan.timeline.days.start
            first_cell = self.cell_count + (2 * index + (not stretch.is_so_far)) * len(firsts)
            yield day, own, [_Layout(first_cell, firsts, cells.ends_by_day[index])]

    def measure(self, walk: Walk, block: slice, cells: BlockCells) -> None:
        if self._clusters:
            self._clusters.begin(block, cells.targets)
        for batch in self._batches:
            is_first = batch is self._batches[0]
            values = UserValues(walk, self._plan)
            caps = {at: self._caps(metric, cells.layouts[0]) for at, metric in batch.items()}
            covariates = {at: self._covariate(metric, walk, block, values, caps[at]) for at, metric in batch.items()}
            for stretch in self._stretches(walk, is_first or any(each.is_by_day for each in batch.values())):
                values.forget_totals()
                if is_first:
                    for _, marks, layouts in self._steps(cells, stretch, [walk.has_events(stretch)]):
                        self._add(0, marks, None, layouts)
                for at, metric in batch.items():
                    if stretch.days is not None and not metric.is_by_day:
                        continue
                    own = stretch if metric.period is None else stretch._replace(period=metric.period)
                    if metric.is_over_events:
                        self._measure_events(at, walk, values, own, cells)
                    else:
                        self._measure_users(at, values, own, cells, caps[at], covariates[at])
            walk.forget_columns()

    def _measure_users(
        self, at: int, values: UserValues, stretch: Stretch, cells: BlockCells, caps: list[Any], covariate: list[Floats]
    ) -> None:
        metric = self._plan.metrics[at - 1]
        for day, variables, layouts in self._steps(cells, stretch, values.of(metric, stretch), caps):
            value, denominator, *_ = [*variables, ABSENT]
            is_out = values.left_out(metric, day, is_so_far=stretch.is_so_far)
            if self._may_be_missing[at]:
                is_missing = np.isnan(value if denominator is ABSENT else value + denominator)
                is_out = is_missing if is_out is None else is_out | is_missing
            self._add(at, [value, denominator, *covariate], is_out, layouts)

    def _caps(self, metric: Metric, layout: _Layout) -> list[Any]:
        """For each of its formulas, one cap for all, or one for each target; or else None."""
        if not _is_capped(metric):
            return [None] * len(metric.formulas)
        caps = np.array([metric.caps_in(cell.experiment) for cell in self._divisions[0].cells]).T
        return [each[0] if (each == each[0]).all() else each.repeat(layout.ends - layout.firsts) for each in caps]

    def _covariate(self, metric: Metric, walk: Walk, block: slice, values: UserValues, caps: list[Any]) -> list[Floats]:
        """It is a ratio, in which a user without a value is 0 over 0, which counts as being at the mean."""
        if metric.covariate:
            top, bottom, *_ = [
                *(walk.arranged(self._enrolments.covariates[c][block]) for c in metric.covariate),
                ABSENT,
            ]
        elif metric.is_adjusted:
            before = BEFORE_ASSIGNMENT if metric.earlier is None else Stretch(metric.earlier)
            top, bottom, *_ = [*map(_capped, values.of(metric, before), caps), ABSENT]
        else:
            return []
        is_known = ~np.isnan(top if bottom is ABSENT else top + bottom)
        if is_known.all():
            return [top, bottom]
        return [np.where(is_known, top, 0.0), np.where(is_known, 1.0 if bottom is ABSENT else bottom, 0.0)]

    def _add(self, at: int, variables: list[Floats], is_out: Mask | None, layouts: list[_Layout]) -> None:
        is_ranked = at > 0 and self._plan.metrics[at - 1].is_over_users
        is_whole = is_out is None or not is_out.any()
        if self._clusters:
            self._clusters.add(at, variables, is_out)
        for layout in layouts:
            if not is_whole:
                kept = places_of(~layout.arrange(is_out))
                order = kept if layout.order is None else take(layout.order, kept)
                firsts, ends = kept.searchsorted([layout.firsts, layout.ends]).astype(np.uint32)
                layout = _Layout(layout.first_cell, firsts, ends, order)
            arranged = list(map(layout.arrange, variables))
            self._moments.add(at, arranged, layout.firsts, layout.ends, layout.first_cell)
            for cell, own in _ranges_by_cell(layout.first_cell, layout.firsts, layout.ends) if is_ranked else ():
                add_part(self._distributions.setdefault((cell, at), []), distribution_of(arranged[0][own]))

    def _measure_events(self, at: int, walk: Walk, values: UserValues, stretch: Stretch, cells: BlockCells) -> None:
        metric = self._plan.metrics[at - 1]
        [aggregate] = metric.aggregates
        events = walk.events(aggregate, stretch)
        selection = events.selection(aggregate)
        floats = events.kept((aggregate, "floats"), lambda: selection.values(events.values_of(aggregate)).floats())
        for day, (firsts, ends), layouts in self._steps(cells, stretch, walk.selected_ranges(aggregate, stretch)):
            is_out = values.left_out(metric, day, is_so_far=stretch.is_so_far)
            is_out = firsts == ends if is_out is None else is_out | (firsts == ends)
            self._add_events(at, floats, Ranges(firsts, np.where(is_out, firsts, ends)), is_out, layouts)

    def _add_events(self, at: int, floats: Floats, ranges: Ranges, is_out: Mask, layouts: list[_Layout]) -> None:
        """Adds to a quantile over events. Its moments are of how many of each user's values are up to a threshold."""
        metric = self._plan.metrics[at - 1]
        for layout in layouts:
            own = Ranges(*map(layout.arrange, ranges))
            rows, owners = own.expanded()
            values, is_low = floats[rows], np.zeros(len(rows), np.bool_)
            for cell, part in _ranges_by_cell(layout.first_cell, *owners.searchsorted([layout.firsts, layout.ends])):
                bracket = metric.bracket_of(self._cells[cell].bracket_key)
                add_part(self._distributions.setdefault((cell, at), []), distribution_of(values[part]), bracket.ends)
                is_low[part] = values[part] <= bracket.threshold
            counts = [np.bincount(owners, is_low, len(own.firsts)).astype(np.float64), (own.ends - own.firsts) * 1.0]
            self._add(at, counts, layout.arrange(is_out), [layout._replace(order=None)])

    def finish(self, bucket: int) -> Partial:
        result = Partial(self._cells, self._moments.finish(), self._distributions)
        if self._clusters:
            result.clusters.append(self._clusters.result)
        if self._plan.per_bucket:
            first, count = self._divisions[0].cells, len(self._cells)
            result.cells += [cell._replace(view=BUCKET, value=bucket) for cell in first]
            result.moments = np.concatenate([result.moments, result.moments[: len(first)]])
            for (cell, at), parts in list(self._distributions.items()):
                if cell < len(first):
                    result.distributions[count + cell, at] = list(parts)
        return result


def _ranges_by_cell(first_cell: int, firsts: Places, ends: Places) -> Iterator[tuple[int, slice]]:
    """Yields the cells that are not empty."""
    for at in np.flatnonzero(firsts < ends).tolist():
        yield first_cell + at, slice(firsts[at], ends[at])
