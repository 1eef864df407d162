"""Arranges the merged cells into each experiment's blocks of results."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shoal.experiments.analysis import health
from shoal.experiments.analysis.arms import GroupFinder, natural_order
from shoal.experiments.analysis.comparisons import NO_FAMILY, Arms, Figures
from shoal.experiments.analysis.verdicts import Goal, decide, withhold_verdicts
from shoal.experiments.enrolment.segments import BUCKET, SO_FAR, THAT_DAY, WHOLE, Partial
from shoal.experiments.inputs.sides import Roles
from shoal.experiments.result_types import (
    DayResult,
    ExperimentResult,
    JudgedExperiment,
    MeasuredExperiment,
    OptionalParts,
    Period,
    Ramp,
    ResultBlock,
    SplitResult,
)
from shoal.experiments.spec.options import ABOptions
from shoal.experiments.stats import moments, sample_ratio
from shoal.experiments.stats.inference import Criterion, sample_ratio_p
from shoal.experiments.stats.moments import MEAN, USERS, VALUE
from shoal.experiments.stats.periods import find_periods
from shoal.experiments.stats.quantiles import Distribution, pooled
from shoal.native.working_arrays import Floats

BlockKey = tuple[int, str | int | None]  # as in a cell, with a split's value folded
_LEAST_SHARE = 1e-9  # stands for 0, so that a user in a group that had no share is unlikely, and not undefined


class _BlockPlace(NamedTuple):
    """Where a block of results lies in the arrays of the whole run."""

    first_arm: int  # There is an arm for each group, in the groups' order.
    first_stratum: int  # Each arm has a stratum for each cohort.
    cells: list[int]


class Summariser:
    """Builds the `experiments` part of a result, and adds to the run's guesses and warnings."""

    def __init__(
        self, merged: Partial, run: health.Circumstances, goals: Sequence[Goal], roles: Roles, options: ABOptions
    ) -> None:
        self._merged, self._run, self._plan = merged, run, run.plan
        self._goals, self._roles, self._options = goals, roles, options
        views: dict[str | None, dict[BlockKey, list[int]]] = defaultdict(lambda: defaultdict(list))
        has_whole = any(cell.view == WHOLE for cell in merged.cells)
        for at, cell in enumerate(merged.cells):
            views[cell.experiment][cell.block].append(at)
            if cell.view == 0 and not has_whole:
                views[cell.experiment][WHOLE, None].append(at)
        finder = GroupFinder(merged.spellings, roles, options)
        self._groups = {name: finder.find(name) for name in sorted(views, key=natural_order)}
        self._blocks: dict[str | None, dict[BlockKey, _BlockPlace]] = defaultdict(dict)
        cohort_counts: list[int] = []  # by arm
        stratum_count = 0
        for name, groups in self._groups.items():
            for key in sorted(views[name], key=lambda key: (key[0], natural_order(key[1]))):
                self._blocks[name][key] = _BlockPlace(len(cohort_counts), stratum_count, views[name][key])
                cohort_counts += [self._cohort_count(name)] * len(groups.names)
                stratum_count += self._cohort_count(name) * len(groups.names)
        self._strata = np.zeros((stratum_count, *merged.moments.shape[1:]))
        arms = self._pool(np.array(cohort_counts))
        self._figures = Figures(
            arms,
            self._plan.metrics,
            goals,
            Criterion(options.tuning_users, options.level, options.one_sided),
            options.prior,
        )
        users = self._strata[:, 0, USERS]
        firsts = arms.cohort_counts.cumsum() - arms.cohort_counts
        self._users = np.add.reduceat(users, firsts).astype(np.int64).tolist()
        self._active = (
            np.rint(np.add.reduceat(users * self._strata[:, 0, MEAN[VALUE]], firsts)).astype(np.int64).tolist()
        )

    def _cohort_count(self, name: str | None) -> int:
        return len(self._plan.cohorts.get(name, ())) or 1

    def _pool(self, cohort_counts: np.ndarray) -> Arms:
        """An experiment's overall comparisons are one family, and those of all its splits another."""
        merged = self._merged
        sources = list[int]()
        targets = list[int]()
        controls = np.full(len(cohort_counts), -1)
        families = np.full(len(cohort_counts), NO_FAMILY)
        is_compared = np.ones(len(self._strata), np.bool_)
        quantiles = [at for at, each in enumerate(self._plan.metrics) if each.quantile is not None]
        parts: dict[tuple[int, int], list[list[Distribution]]] = {}
        for number, (name, groups) in enumerate(self._groups.items()):
            places = {group: at for at, group in enumerate(groups.names)}
            cohort_count = self._cohort_count(name)
            mixed = list(self._mixed_cohorts(name).values())
            for (view, _), (first, first_stratum, cells) in self._blocks[name].items():
                is_compared[first_stratum:][: len(places) * cohort_count].reshape(len(places), -1)[:, mixed] = False
                own = [merged.cells[cell] for cell in cells]
                sources += cells
                targets += [first_stratum + places[cell.group] * cohort_count + cell.cohort for cell in own]
                if groups.control is not None and view != BUCKET:
                    controls[first + 1 : first + len(places)] = first
                if view == WHOLE:
                    families[first : first + len(places)] = 2 * number
                elif view > WHOLE:
                    families[first : first + len(places)] = 2 * number + 1
                for metric in quantiles:
                    if view in (SO_FAR, THAT_DAY) and not self._plan.metrics[metric].is_by_day:
                        continue
                    parts |= {(first + at, metric): [[] for _ in range(cohort_count)] for at in places.values()}
                    for at, cell in zip(cells, own, strict=True):
                        parts[first + places[cell.group], metric][cell.cohort] += merged.distributions.get(
                            (at, metric + 1), []
                        )
        moments.pool(merged.moments, np.array(sources), np.array(targets), self._strata)
        distributions = {key: list(map(pooled, by_cohort)) for key, by_cohort in parts.items()}
        return Arms(
            np.ascontiguousarray(self._strata[:, 1:]), is_compared, distributions, cohort_counts, controls, families
        )

    def experiments(self) -> list[ExperimentResult]:
        return [{**self._judge(name, self._measure(name)), **self._optional_parts(name)} for name in self._groups]

    def _optional_parts(self, name: str | None) -> OptionalParts:
        plan = self._plan
        result: OptionalParts = {}
        if caps := {each.name: each.caps_in(name) for each in plan.metrics if each.caps}:
            result["caps"] = {metric: [cap if cap < math.inf else None for cap in own] for metric, own in caps.items()}
        if plan.trigger is not None:
            result["trigger"] = health.trigger_counts(list(self._groups[name].names.values()), name, self._run)
        if plan.timeline.days:
            result["days"] = self._days(name)
        if plan.per_bucket:
            result["buckets"] = [
                {"bucket": bucket, **self._block(name, block, has_totals=True)}
                for (view, bucket), block in self._blocks[name].items()
                if view == BUCKET and isinstance(bucket, int)
            ]
        return result

    def _measure(self, name: str | None) -> MeasuredExperiment:
        groups = self._groups[name]
        return {
            "name": self._options.name if name is None else name,
            "control": groups.control,
            **self._block(name, self._blocks[name][WHOLE, None]),
            "planned_shares": self._planned_shares(name),
            "equal_shares_assumed": groups.are_shares_assumed,
            **self._ramp(name),
            "splits": self._splits(name),
        }

    def _splits(self, name: str | None) -> list[SplitResult]:
        """Returns an experiment's splits, whose failed checks are left for `_judge` to fill in."""
        return [
            {
                "by": self._plan.splits[view].column.name,
                "value": self._spelling(block),
                **self._block(name, block),
                "failed_checks": [],
            }
            for (view, _), block in self._blocks[name].items()
            if view >= 0
        ]

    def _days(self, name: str | None) -> list[DayResult]:
        """Days before the experiment's first user are left out."""
        blocks = self._blocks[name]
        group_count = len(self._groups[name].names)
        return [
            {
                "date": self._plan.timeline.name_day(day),
                "so_far": self._block(name, blocks[SO_FAR, day]),
                "that_day": self._block(name, blocks[THAT_DAY, day]),
            }
            for day in self._plan.timeline.days
            if any(self._users[blocks[SO_FAR, day].first_arm :][:group_count])
        ]

    def _judge(self, name: str | None, measured: MeasuredExperiment) -> JudgedExperiment:
        """Adds the health checks and the verdicts."""
        groups = self._groups[name]
        whole = self._blocks[name][WHOLE, None]
        by_group = self._figures.moments[whole.first_arm :][: len(groups.names)]
        checked = health.check_health(measured, name, by_group, self._users_by_cohort(name, whole), self._run)
        failed = checked["failed_checks"]
        if failed:
            withhold_verdicts(measured, self._goals)
        for split in measured["splits"]:
            split["failed_checks"] = list(failed)
            if "sample_ratio" not in failed and health.is_mismatched(split, len(measured["splits"])):
                split["failed_checks"].insert(0, "sample_ratio")
            if split["failed_checks"]:
                withhold_verdicts(split, self._goals)
        verdicts = {}
        if groups.control is not None:
            for group in list(groups.names.values())[1:]:
                by_metric = {metric: each[group] for metric, each in measured["metrics"].items()}
                verdicts[group] = decide(by_metric, self._goals, failed)
        result: JudgedExperiment = {**measured, **checked, "verdicts": verdicts}
        findings = [finding for own in result["health"].values() for finding in own]
        findings += health.empty_metrics(result, self._plan)
        findings += health.unadjusted_metrics(result, self._plan)
        self._roles.warnings += [finding for finding in findings if finding not in self._roles.warnings]
        return result

    def _users_by_day(self, name: str | None) -> Floats:
        """How many users were assigned, by day and then by group."""
        _, groups, counts = self._run.arrivals[name]
        columns = dict(zip(groups, counts.T, strict=True))
        nobody = np.zeros(len(counts))
        return np.transpose([columns.get(group, nobody) for group in self._groups[name].names])

    def _mixed_cohorts(self, name: str | None) -> dict[int, int]:
        """The cohort of each day on which the split changed. Such cohorts are left out of the comparisons.

        On that day the groups came at different hours, which dates alone cannot make up for.
        """
        if len(self._groups[name].plans) < 2 or self._plan.timeline.counts_hours:
            return {}
        days = self._run.arrivals[name].days
        firsts = self._plan.cohorts[name]
        cohorts = np.searchsorted(firsts, days, side="right") - 1
        changeovers = sample_ratio.find_changeovers(self._users_by_day(name), self._plans(name))
        return {int(days[at]): int(cohorts[at]) for at in changeovers if np.count_nonzero(cohorts == cohorts[at]) == 1}

    def _ramp(self, name: str | None) -> Ramp:
        if name not in self._plan.cohorts:
            return {}
        arrivals = self._run.arrivals[name]
        counts = self._users_by_day(name)
        periods: list[Period] = []
        for first, end in find_periods(arrivals.counts):
            first_day, last_day = map(self._plan.timeline.name_arrival, arrivals.days[[first, end - 1]].tolist())
            sizes = counts[first:end].sum(axis=0).astype(np.int64).tolist()
            users = dict(zip(self._groups[name].names.values(), sizes, strict=True))
            is_mixed = set(arrivals.days[first:end].tolist()) <= self._mixed_cohorts(name).keys()
            periods.append({"from": first_day, "to": last_day, "users": users, "is_compared": not is_mixed})
        return {"periods": periods}

    def _users_by_cohort(self, name: str | None, block: _BlockPlace) -> Floats:
        """How many users a block has, by cohort and then by group."""
        shape = len(self._groups[name].names), self._cohort_count(name)
        return self._strata[block.first_stratum :][: math.prod(shape), 0, USERS].reshape(shape).T

    def _plans(self, name: str | None) -> Floats:
        groups = self._groups[name]
        plans = [[shares.get(group, 0) for group in groups.names.values()] for shares in groups.plans]
        return np.maximum(plans, _LEAST_SHARE)

    def _planned_shares(self, name: str | None) -> dict[str, float]:
        """Returns the groups' planned shares. For a ramp, they are those under which the latest users were assigned."""
        if len(plans := self._groups[name].plans) == 1:
            return plans[0]
        return plans[int(sample_ratio.plans_by_day(self._users_by_day(name), self._plans(name))[-1])]

    def _srm_p(self, name: str | None, block: _BlockPlace, users: Mapping[str, int]) -> float | None:
        whole = self._blocks[name][WHOLE, None]
        plans = self._groups[name].plans
        if block is not whole and name in self._plan.cohorts:
            return sample_ratio.part_ratio_p(self._users_by_cohort(name, block), self._users_by_cohort(name, whole))
        if len(plans) > 1:
            return sample_ratio.stepped_ratio_p(self._users_by_day(name), self._plans(name))
        return sample_ratio_p(list(users.values()), [plans[0][group] for group in users])

    def _spelling(self, block: _BlockPlace) -> str | int | None:
        """How most users' rows spell a split's value."""
        users: Counter[str | int | None] = Counter()
        for cell in block.cells:
            users[self._merged.cells[cell].value] += int(self._merged.moments[cell, 0, USERS])
        values = sorted(users, key=lambda value: (-users[value], value or ""))
        if len(values) > 1:
            self._roles.guesses.append(f"one value: {', '.join(map(str, values))}")
        return values[0]

    def _block(self, name: str | None, block: _BlockPlace, *, has_totals: bool = False) -> ResultBlock:
        arms = {group: arm for arm, group in enumerate(self._groups[name].names.values(), block.first_arm)}
        users, active = ({group: each[arm] for group, arm in arms.items()} for each in (self._users, self._active))
        figures_of = self._figures.totals_of if has_totals else self._figures.of
        by_metric = zip(*map(figures_of, arms.values()), strict=True)
        return {
            "users": users,
            "users_with_events": active,
            "share_with_events": sum(active.values()) / sum(users.values()),
            "srm_p": self._srm_p(name, block, users),
            "metrics": {
                metric.name: dict(zip(arms, figures, strict=True))
                for metric, figures in zip(self._plan.metrics, by_metric, strict=True)
            },
        }
