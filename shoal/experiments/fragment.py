"""Step 3: the whole template on one bucket. What comes back is small, however many rows the bucket has."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.experiments import kernels, labels
from shoal.experiments.enrolment import Enrolments, enrol_users
from shoal.experiments.formula import evaluate
from shoal.experiments.metrics import EVENT_COUNT, Aggregate, Metric
from shoal.experiments.moments import Moments
from shoal.experiments.plan import Fragment
from shoal.experiments.totals import total_events

TOTALS_BUDGET_BYTES = 256 << 20  # for one bucket's per-user totals; more metrics than fit take another scan


class Cell(NamedTuple):
    experiment: str | None
    group: str  # folded
    split: int | None  # an index into the plan's splits; None if it has none
    value: str | None


@dataclass
class Partial:
    """Row 0 of a cell's moments is about having any event, over all its users. Then comes a row for each metric."""

    cells: dict[Cell, Moments] = field(default_factory=dict)
    tallies: dict[str, Counter[str]] = field(default_factory=dict)
    spellings: Counter[tuple[str | None, str]] = field(default_factory=Counter)


def _batches(metrics: Sequence[Metric], enrolment_count: int) -> Iterator[tuple[list[Metric], list[Aggregate]]]:
    batch: list[Metric] = []
    aggregates = [EVENT_COUNT]
    for metric in metrics:
        added = [each for each in metric.aggregates if each not in aggregates]
        if batch and (len(aggregates) + len(added)) * enrolment_count * 8 > TOTALS_BUDGET_BYTES:
            yield batch, aggregates
            batch, aggregates, added = [], [], list(metric.aggregates)
        batch.append(metric)
        aggregates += added
    yield batch, aggregates


def _cells(enrolments: Enrolments) -> Iterator[tuple[NDArray[np.int32], list[Cell]]]:
    """For each split: every enrolment's cell, and the cells."""
    experiments, groups = enrolments.experiments, enrolments.groups
    width = len(groups.names)
    arm_codes, pairs = labels.densify(
        experiments.codes * np.int64(width) + groups.codes, len(experiments.names) * width
    )
    arms = [(experiments.names[pair // width], groups.names[pair % width] or "") for pair in pairs.tolist()]
    if not enrolments.splits:
        yield arm_codes, [Cell(experiment, group, None, None) for experiment, group in arms]
    for index, (codes, names) in enumerate(enrolments.splits):
        cell_codes, pairs = labels.densify(arm_codes * np.int64(len(names)) + codes, len(arms) * len(names))
        parts = (divmod(pair, len(names)) for pair in pairs.tolist())
        yield cell_codes, [Cell(arms[arm][0], arms[arm][1], index, names[value]) for arm, value in parts]


def run_fragment(fragment: Fragment) -> Partial:
    tallies: dict[str, Counter[str]] = {"assignments": Counter(), "users": Counter()}
    enrolments = enrol_users(fragment, tallies["assignments"], tallies["users"])
    groupings = list(_cells(enrolments))
    rows: list[list[Moments]] = [[] for _ in groupings]

    def measure(*values: NDArray[np.float64]) -> None:
        kernel: Callable[..., Moments] = kernels.cell_moments_of_one if len(values) == 1 else kernels.cell_moments
        writable = [np.require(each, requirements="W") for each in values]  # one compiled variant serves all
        for (codes, cells), measured in zip(groupings, rows, strict=True):
            measured.append(kernel(*writable, codes, len(cells)))

    for metrics, aggregates in _batches(fragment.plan.metrics, len(enrolments.slots)):
        totals, fates = total_events(fragment, enrolments, aggregates)
        if "events" not in tallies:
            tallies["events"] = fates
            measure(np.minimum(totals[EVENT_COUNT], 1))
        for metric in metrics:
            own = [totals[aggregate] for aggregate in metric.aggregates]
            formulas = [each for each in (metric.numerator, metric.denominator) if each is not None]
            measure(*(evaluate(formula, own, f"metric {metric.name}") for formula in formulas))

    partial = Partial(tallies=tallies, spellings=enrolments.spellings)
    for (_, cells), measured in zip(groupings, rows, strict=True):
        partial.cells |= zip(cells, np.stack(measured, axis=1), strict=True)
    return partial
