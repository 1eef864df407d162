"""Pools the merged cells into blocks of results: a whole experiment, a split, a phase, a day or a bucket."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from shoal.experiments.analysis.arms import natural_order
from shoal.experiments.analysis.comparisons import NO_FAMILY, Arms
from shoal.experiments.analysis.split_history import SplitHistory
from shoal.experiments.enrolment.segments import BUCKET, PHASE, SO_FAR, THAT_DAY, WHOLE, Partial
from shoal.experiments.planning.plan import ExperimentPlan
from shoal.experiments.stats import cluster_totals, moments
from shoal.experiments.stats.moments import MEAN, USERS, VALUE, Moments
from shoal.experiments.stats.quantiles import Distribution, pooled
from shoal.native.working_arrays import Floats, Longs

BlockKey = tuple[int, str | int | None]  # as in a cell, with a split's value folded


class Measured(NamedTuple):
    """One pass over the data: its plan, and what it found."""

    plan: ExperimentPlan
    merged: Partial

    def only(self, experiment: str | None, metrics: Collection[str]) -> "Measured":
        """One experiment's part, with those of these metrics that the pass has."""
        places = {metric.name: at for at, metric in enumerate(self.plan.metrics)}
        chosen = [places[name] for name in metrics if name in places]
        plan = self.plan._replace(metrics=tuple(self.plan.metrics[at] for at in chosen))
        return Measured(plan, self.merged.only(experiment, chosen))


class BlockPlace(NamedTuple):
    """Where a block of results lies in the arrays of the whole run."""

    first_arm: int  # There is an arm for each group, in the groups' order.
    first_stratum: int  # Each arm has a stratum for each cohort.
    cells: list[int]


def _cells_by_block(merged: Partial, name: str | None, history: SplitHistory) -> dict[BlockKey, list[int]]:
    blocks: dict[BlockKey, list[int]] = defaultdict(list)
    places = merged.cells_by_experiment[name]
    for at in places:
        blocks[merged.cells[at].block].append(at)
    if (WHOLE, None) not in blocks:  # Any one split has every user once.
        blocks[WHOLE, None] = [at for at in places if merged.cells[at].view == 0]
    if len(history.groups.phases) > 1:
        for at in blocks[WHOLE, None]:
            blocks[PHASE, history.phase_by_cohort[merged.cells[at].cohort]].append(at)
    return blocks


class Blocks:
    def __init__(self, measured: Measured, histories: Mapping[str | None, SplitHistory]) -> None:
        (self._plan, self._merged), self.histories = measured, histories
        self.places: dict[str | None, dict[BlockKey, BlockPlace]] = defaultdict(dict)
        cohort_counts: list[int] = []  # by arm
        stratum_count = 0
        for name, history in histories.items():
            cells, group_count = _cells_by_block(self._merged, name, history), len(history.groups.names)
            for key in sorted(cells, key=lambda key: (key[0], natural_order(key[1]))):
                self.places[name][key] = BlockPlace(len(cohort_counts), stratum_count, cells[key])
                cohort_counts += [history.cohort_count] * group_count
                stratum_count += history.cohort_count * group_count
        self._strata = np.zeros((stratum_count, *self._merged.moments.shape[1:]))
        self._units = self._strata  # The same, but with clusters those are counted in place of users.
        self._clusters: cluster_totals.ClusterTotals | None = None
        self.arms = self._pool(np.array(cohort_counts))
        users, firsts = self._strata[:, 0, USERS], self.arms.cohort_counts.cumsum() - self.arms.cohort_counts
        self.users: list[int] = np.add.reduceat(users, firsts).astype(np.int64).tolist()  # by arm
        active = np.rint(np.add.reduceat(users * self._strata[:, 0, MEAN[VALUE]], firsts))
        self.active_users: list[int] = active.astype(np.int64).tolist()

    def _has_quantile(self, view: int, at: int) -> bool:
        metric = self._plan.metrics[at]
        return metric.quantile is not None and (metric.is_by_day or view not in (SO_FAR, THAT_DAY))

    def _pool(self, cohort_counts: Longs) -> Arms:
        """An experiment's overall comparisons are one family, and those of all its splits another."""
        merged = self._merged
        sources, targets = list[int](), list[int]()
        controls = np.full(len(cohort_counts), -1)
        families = np.full(len(cohort_counts), NO_FAMILY)
        is_compared = np.ones(len(self._strata), np.bool_)
        quantiles = [at for at, each in enumerate(self._plan.metrics) if each.quantile is not None]
        parts: dict[tuple[int, int], list[list[Distribution]]] = {}
        for number, (name, history) in enumerate(self.histories.items()):
            places = {group: at for at, group in enumerate(history.groups.names)}
            cohort_count, mixed = history.cohort_count, list(history.mixed_cohorts.values())
            for (view, _), (first, first_stratum, cells) in self.places[name].items():
                is_compared[first_stratum:][: len(places) * cohort_count].reshape(len(places), -1)[:, mixed] = False
                own = [merged.cells[cell] for cell in cells]
                sources += cells
                targets += [first_stratum + places[cell.group] * cohort_count + cell.cohort for cell in own]
                if history.groups.control is not None and view != BUCKET:
                    controls[first + 1 : first + len(places)] = first
                if view == WHOLE:
                    families[first : first + len(places)] = 2 * number
                elif view > WHOLE:
                    families[first : first + len(places)] = 2 * number + 1
                for metric in (each for each in quantiles if self._has_quantile(view, each)):
                    parts |= {(first + at, metric): [[] for _ in range(cohort_count)] for at in places.values()}
                    for at, cell in zip(cells, own, strict=True):
                        found = merged.distributions.get((at, metric + 1), [])
                        parts[first + places[cell.group], metric][cell.cohort] += found
        moments.pool(merged.moments, np.array(sources), np.array(targets), self._strata)
        distributions = {key: list(map(pooled, by_cohort)) for key, by_cohort in parts.items()}
        of_users = np.ascontiguousarray(self._strata[:, 1:])
        arms = Arms(of_users, is_compared, distributions, cohort_counts, controls, families, None)
        if not self._plan.cluster:
            return arms
        self._units = self._pool_clusters(sources, targets)
        return arms._replace(moments=np.ascontiguousarray(self._units[:, 1:]), of_users=of_users)

    def _pool_clusters(self, sources: list[int], targets: list[int]) -> Moments:
        """Such a run has no cohorts, and each of its cells is in one block."""
        strata = np.zeros(len(self._merged.cells), np.int64)
        strata[sources] = targets
        self._clusters = cluster_totals.combined(
            [part._replace(cells=strata[part.cells]) for part in self._merged.clusters]
        )
        counts = [1, *(4 if metric.is_adjusted else 2 for metric in self._plan.metrics)]
        return cluster_totals.moments_of(self._clusters, len(self._strata), self._strata.shape[2], counts)

    def units_by_cohort(self, name: str | None, block: BlockPlace) -> Floats:
        """How many users or clusters a block has, by cohort and then by group."""
        shape = len(self.histories[name].groups.names), self.histories[name].cohort_count
        return self._units[block.first_stratum :][: math.prod(shape), 0, USERS].reshape(shape).T

    def torn_cluster_count(self, name: str | None) -> int:
        """How many of an experiment's clusters have users in several groups."""
        if self._clusters is None:
            return 0
        first = self.places[name][WHOLE, None].first_stratum
        low, high = self._clusters.cells.searchsorted([first, first + len(self.histories[name].groups.names)])
        return int(np.count_nonzero(pc.value_counts(self._clusters.keys[low:high]).field("counts").to_numpy() > 1))
