"""A cell is a set of users whose results are wanted: a group of an experiment, seen in some way."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.experiments.bucket.enrolment import Enrolments
from shoal.experiments.bucket.evidence import Evidence
from shoal.experiments.bucket.row_selection import Coded, pair_up
from shoal.experiments.kernels import assignment_kernels
from shoal.experiments.kernels.event_kernels import Floats, Ints, Longs
from shoal.experiments.stats import moments
from shoal.experiments.stats.quantiles import Distribution
from shoal.native.working_arrays import scratch

# The views. Those from 0 up are the plan's splits, and any one split has every user once.
WHOLE, SO_FAR, THAT_DAY, BUCKET = -1, -2, -3, -4


class Cell(NamedTuple):
    experiment: str | None
    group: str  # folded
    cohort: int  # 0 unless the split changed
    view: int
    value: str | int | None  # of the split; a day, as days since 1970; or a bucket


@dataclass
class Partial:
    """What one bucket, or all of them, found. A cell may be listed more than once, for different users."""

    cells: list[Cell]
    moments: moments.Moments  # These are by cell, and then as `ExperimentPlan.moments_shape` says.
    # The key is a cell and a metric.
    distributions: dict[tuple[int, int], list[Distribution]] = field(default_factory=dict)
    tallies: dict[str, Counter[str]] = field(default_factory=dict)
    spellings: Counter[tuple[str | None, str]] = field(default_factory=Counter)
    evidence: Evidence = field(default_factory=Evidence)


class Grouping(NamedTuple):
    """One way to divide the enrolments. Values in `order` fall into runs between edges, one for each cell."""

    cells: list[Cell]
    edges: Longs
    order: NDArray[np.intp] | None

    def arrange(self, values: Floats) -> Floats:
        return values if self.order is None or not len(values) else values.take(self.order)


def divide(enrolments: Enrolments) -> tuple[Ints, list[Grouping]]:
    """Divides the enrolments into cells.

    It also gives each its place in the totals, such that the first grouping needs no rearranging.
    """
    count, arms = len(enrolments.slots), enrolments.arms
    splits = dict(enumerate(enrolments.splits)) or {WHOLE: Coded(scratch(count, np.int32, 0), [None])}
    targets = np.zeros(0, np.int32)
    groupings = list[Grouping]()
    for view, (codes, names) in splits.items():
        paired = pair_up(enrolments.arm_codes, max(arms, default=0) + 1, codes, len(names))
        ends = paired.counts.cumsum()
        ranks = scratch(count, np.int32)
        order = None
        assignment_kernels.rank(paired.codes, ends - paired.counts, ranks)
        if groupings:
            order = np.empty(count, np.intp)
            order[ranks] = targets
        else:
            targets = ranks
        cells = [Cell(*arms[arm], view, names[value]) for arm, value in paired.pairs]
        groupings.append(Grouping(cells, np.append(0, ends[paired.counts > 0]), order))
    return targets, groupings
