"""A cell is a set of users whose results are wanted: a group of an experiment, seen in some way."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shoal.experiments.enrolment.enrol import Enrolments
from shoal.experiments.enrolment.evidence import Evidence
from shoal.experiments.enrolment.row_selection import pair_up
from shoal.experiments.planning.plan import ExperimentPlan
from shoal.experiments.spec.metrics import BracketKey
from shoal.experiments.stats import moments
from shoal.experiments.stats.cluster_totals import ClusterTotals
from shoal.experiments.stats.quantiles import Distribution
from shoal.native.counting_sort import count_codes
from shoal.native.working_arrays import Ints, Longs
from shoal.types.identifiers import fold_header

# The views. Those from 0 up are the plan's splits, and any one split has every user once.
WHOLE, SO_FAR, THAT_DAY, BUCKET, PHASE = -1, -2, -3, -4, -5


class Cell(NamedTuple):
    experiment: str | None
    group: str  # folded
    cohort: int  # 0 unless the split changed
    view: int
    value: str | int | None  # of the split; a day, as days since 1970; or a bucket

    @property
    def block(self) -> tuple[int, str | int | None]:
        """Its block of results, which it shares with the other groups and with other spellings of its value."""
        return self.view, fold_header(self.value) if isinstance(self.value, str) else self.value

    @property
    def bracket_key(self) -> BracketKey:
        return self.experiment, self.group, *self.block


@dataclass
class Partial:
    """What one bucket, or all of them, found. A cell may be listed more than once, for different users."""

    cells: list[Cell]
    moments: moments.Moments  # These are by cell, and then as `ExperimentPlan.moments_shape` says.
    # The key is a cell and a metric.
    distributions: dict[tuple[int, int], list[Distribution]] = field(default_factory=dict)
    clusters: list[ClusterTotals] = field(default_factory=list)
    tallies: dict[str, Counter[str]] = field(default_factory=dict)  # of the assignments and the users
    source_tallies: list[Counter[str]] = field(default_factory=list)
    spellings: Counter[tuple[str | None, str]] = field(default_factory=Counter)
    evidence: Evidence = field(default_factory=Evidence)

    @property
    def event_tally(self) -> Counter[str]:
        return sum(self.source_tallies, Counter())

    @cached_property
    def cells_by_experiment(self) -> dict[str | None, list[int]]:
        places = defaultdict(list)
        for at, cell in enumerate(self.cells):
            places[cell.experiment].append(at)
        return dict(places)

    def with_experiments_of(self, later: "Partial") -> "Partial":
        """Takes some experiments from a later pass with the same metrics. The rows were accounted for by this one."""
        kept = [at for at, cell in enumerate(self.cells) if cell.experiment not in later.cells_by_experiment]
        places = {old: new for new, old in enumerate(kept)}
        distributions = {(places[cell], at): each for (cell, at), each in self.distributions.items() if cell in places}
        distributions |= {(len(kept) + cell, at): each for (cell, at), each in later.distributions.items()}
        return replace(
            self,
            cells=[*(self.cells[at] for at in kept), *later.cells],
            moments=np.concatenate([self.moments[kept], later.moments]),
            distributions=distributions,
            evidence=self.evidence.with_cohorts_of(later.evidence, later.cells_by_experiment),
        )

    def only(self, experiment: str | None, metrics: Sequence[int]) -> "Partial":
        """One experiment's part, with these of the plan's metrics."""
        cells, places = self.cells_by_experiment.get(experiment, []), [0, *(at + 1 for at in metrics)]
        distributions = {
            (cell, metric): self.distributions[old_cell, old_metric]
            for metric, old_metric in (enumerate(places) if self.distributions else ())
            for cell, old_cell in enumerate(cells)
            if (old_cell, old_metric) in self.distributions
        }
        clusters = []
        for part in self.clusters:
            own = part.take(np.flatnonzero(np.isin(part.cells, cells)))
            clusters.append(ClusterTotals(np.searchsorted(cells, own.cells), own.keys, own.totals[:, places]))
        return replace(
            self,
            cells=[self.cells[at] for at in cells],
            moments=self.moments[np.ix_(cells, places)],
            distributions=distributions,
            clusters=clusters,
            spellings=Counter({key: count for key, count in self.spellings.items() if key[0] == experiment}),
        )


class Division(NamedTuple):
    """One way to divide the enrolments into cells."""

    cells: list[Cell]
    codes: Ints  # by enrolment
    cell_codes: Longs  # by cell, ascending. Other codes do not occur.


def divide(enrolments: Enrolments, plan: ExperimentPlan) -> list[Division]:
    """The results for all users can be pooled from those of a split, unless something else depends on them."""
    arms, divisions = enrolments.arms, []
    if not plan.splits or plan.timeline.days or plan.cluster or any(metric.is_over_events for metric in plan.metrics):
        [codes] = np.nonzero(count_codes(enrolments.arm_codes, max(arms, default=0) + 1))
        cells = [Cell(*arms[code], WHOLE, None) for code in codes.tolist()]
        divisions.append(Division(cells, enrolments.arm_codes, codes))
    for view, (values, names) in enumerate(enrolments.splits):
        paired = pair_up(enrolments.arm_codes, max(arms, default=0) + 1, values, range(len(names)))
        cells = [Cell(*arms[arm], view, names[value]) for arm, value in paired.pairs]
        divisions.append(Division(cells, paired.codes, np.flatnonzero(paired.counts)))
    return divisions
