"""The buckets' partial results become one."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from shoal.experiments.enrolment.row_selection import check_label_count
from shoal.experiments.enrolment.segments import Cell, Partial
from shoal.experiments.evaluation.expression import not_finite
from shoal.experiments.planning.plan import ExperimentPlan
from shoal.experiments.stats import moments
from shoal.experiments.stats.cluster_totals import combined
from shoal.experiments.stats.quantiles import add_part


def _check_label_counts(cells: Iterable[Cell], plan: ExperimentPlan) -> None:
    groups, values = set[str](), defaultdict(set)
    for cell in cells:
        groups.add(cell.group)
        values[cell.view].add(cell.value)
    check_label_count(len(groups), plan.group.name if plan.group else "groups")
    for view, split in enumerate(plan.splits):
        check_label_count(len(values[view]), split.column.name)


def merge_partials(partials: Iterable[Partial], plan: ExperimentPlan) -> Partial:
    """Adds up the buckets' partial results, so that each cell is listed once."""
    merged = Partial([], np.zeros((0, *plan.moments_shape)), tallies=defaultdict(Counter))
    merged.source_tallies = [Counter() for _ in plan.sources]
    places: dict[Cell, int] = {}
    for partial in partials:
        targets = np.array([places.setdefault(cell, len(places)) for cell in partial.cells], np.int64)
        if len(places) > len(merged.moments):
            _check_label_counts(places, plan)
            grown = np.zeros((max(len(places), 2 * len(merged.moments)), *merged.moments.shape[1:]))
            grown[: len(merged.moments)] = merged.moments
            merged.moments = grown
        moments.pool(partial.moments, np.arange(len(targets)), targets, merged.moments)
        for (cell, metric), parts in partial.distributions.items():
            kept = merged.distributions.setdefault((int(targets[cell]), metric), [])
            own = plan.metrics[metric - 1]
            for part in parts:
                add_part(
                    kept, part, own.bracket_of(partial.cells[cell].bracket_key).ends if own.is_over_events else None
                )
        merged.clusters += [each._replace(cells=targets[each.cells]) for each in partial.clusters]
        # Waiting until the new parts outweigh the first adds each entry up only a few times.
        if merged.clusters[1:] and sum(len(each.cells) for each in merged.clusters[1:]) >= len(
            merged.clusters[0].cells
        ):
            merged.clusters = [combined(merged.clusters)]
        for total, tally in zip(merged.source_tallies, partial.source_tallies, strict=True):
            total.update(tally)
        for name, tally in partial.tallies.items():
            merged.tallies[name].update(tally)
        merged.spellings.update(partial.spellings)
        merged.evidence.add(partial.evidence)
    _check_label_counts(places, plan)
    merged.cells, merged.moments = list(places), merged.moments[: len(places)]
    for at, planned in enumerate(plan.metrics, 1):
        if not np.isfinite(merged.moments[:, at]).all():
            raise not_finite(f"the variance of metric {planned.name}")
    return merged
