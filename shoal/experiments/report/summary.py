"""Arranges the blocks of results into each experiment's part of a result, with its checks and verdicts."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shoal.experiments.analysis import health
from shoal.experiments.analysis.arms import GroupFinder, natural_order
from shoal.experiments.analysis.blocks import BlockPlace, Blocks, Measured
from shoal.experiments.analysis.comparisons import Figures
from shoal.experiments.analysis.outlook import Forecaster
from shoal.experiments.analysis.split_history import SplitHistory
from shoal.experiments.analysis.variation import Variation
from shoal.experiments.analysis.verdicts import UNCLEAR, Goal, check_margin, decide, withhold_verdicts
from shoal.experiments.enrolment.segments import BUCKET, PHASE, SO_FAR, THAT_DAY, WHOLE
from shoal.experiments.inputs.sides import Roles
from shoal.experiments.planning.plan_times import sources_of
from shoal.experiments.result_types import (
    DayResult,
    ExperimentResult,
    JudgedExperiment,
    MeasuredExperiment,
    OptionalParts,
    Outlook,
    PhaseResult,
    Ramp,
    ResultBlock,
    SplitResult,
    Verdict,
)
from shoal.experiments.spec.days import local_day
from shoal.experiments.spec.metrics import Metric
from shoal.experiments.spec.options import ABOptions
from shoal.experiments.stats.moments import USERS
from shoal.storage.order.user_rows import LATEST


class Passes(NamedTuple):
    """What a run has measured."""

    main: Measured
    fading: Measured | None
    interactions: Measured | None


class Summariser:
    """Builds the results of experiments that have the same options, and adds to the run's guesses and warnings."""

    def __init__(
        self, passes: Passes, run: health.Circumstances, goals: Sequence[Goal], roles: Roles, options: ABOptions
    ) -> None:
        (self._plan, self._merged), self._passes, self._run = passes.main, passes, run
        self._goals, self._roles, self._options = goals, roles, options
        finder = GroupFinder(self._merged.spellings, roles, options)
        self._histories = {
            name: SplitHistory(name, finder.find(name), run.arrivals.get(name), self._plan)
            for name in sorted(self._merged.cells_by_experiment, key=natural_order)
        }
        self._blocks = Blocks(passes.main, self._histories)
        self._figures = Figures(self._blocks.arms, self._plan.metrics, goals, options.criterion, options.prior)

    def experiments(self) -> list[ExperimentResult]:
        results = list[ExperimentResult]()
        for name in self._histories:
            judged = self._judge(name, self._measure(name))
            results.append({**judged, **self._optional_parts(name, judged)})
        return results

    def _groups(self, name: str | None) -> list[str]:
        return list(self._histories[name].groups.names.values())

    def _optional_parts(self, name: str | None, judged: JudgedExperiment) -> OptionalParts:
        plan, result = self._plan, self._variation(name, judged)
        if caps := {each.name: each.caps_in(name) for each in plan.metrics if each.caps}:
            result["caps"] = {metric: [cap if cap < math.inf else None for cap in own] for metric, own in caps.items()}
        if plan.eligibility_of(name).trigger is not None:
            result["trigger"] = health.trigger_counts(self._groups(name), name, self._run)
        if plan.timeline.days:
            result["days"] = self.days(name)
        if phases := self._phases(name):
            result["phases"] = phases
        if plan.per_bucket:
            result["buckets"] = [
                {"bucket": bucket, **self._block(name, block, has_totals=True)}
                for (view, bucket), block in self._blocks.places[name].items()
                if view == BUCKET and isinstance(bucket, int)
            ]
        return result

    def _variation(self, name: str | None, judged: JudgedExperiment) -> OptionalParts:
        """After a failed check, nothing is claimed of how an effect varies either."""
        result: OptionalParts = {}
        if judged["failed_checks"] or not judged["verdicts"]:
            return result
        variation = Variation(name, self._histories[name], self._goals, self._options)
        splits = defaultdict(list)
        for split, (_, block) in zip(judged["splits"], self._split_blocks(name), strict=True):
            if not split["failed_checks"]:
                splits[split["by"]].append(block)
        if splits:
            result["heterogeneity"] = variation.between_splits(splits, self._blocks, self._figures)
        if self._passes.fading is not None:
            result["fading"] = variation.over_time(self._passes.fading)
        if self._passes.interactions is not None and self._options.partners:
            result["interactions"] = variation.with_partners(self._passes.interactions)
        return result

    def _measure(self, name: str | None) -> MeasuredExperiment:
        history = self._histories[name]
        ramp: Ramp = {"periods": periods} if (periods := history.periods()) else {}
        return {
            "name": self._options.name or name,
            "control": history.groups.control,
            **self._block(name, self._blocks.places[name][WHOLE, None]),
            "planned_shares": history.planned_shares(),
            "equal_shares_assumed": history.groups.are_shares_assumed,
            **ramp,
            "splits": self._splits(name),
        }

    def _split_blocks(self, name: str | None) -> list[tuple[int, BlockPlace]]:
        return [(view, block) for (view, _), block in self._blocks.places[name].items() if view >= 0]

    def _splits(self, name: str | None) -> list[SplitResult]:
        """Returns an experiment's splits, whose failed checks are left for `_judge` to fill in."""
        return [
            {
                "by": self._plan.splits[view].column.name,
                "value": self._spelling(block),
                **self._block(name, block),
                "failed_checks": [],
            }
            for view, block in self._split_blocks(name)
        ]

    def _phases(self, name: str | None) -> list[PhaseResult]:
        """A quantile over events is left out, since it is exact only near that of all users."""
        groups, timeline = self._histories[name].groups, self._plan.timeline
        metrics = [metric for metric in self._plan.metrics if not metric.is_over_events]
        return [
            {
                "name": groups.phases[at].name,
                "start": timeline.name_day(local_day(groups.phases[at].start, timeline.zone)),
                "planned_shares": groups.plans[at if len(groups.plans) == len(groups.phases) else -1],
                **self._block(name, block, metrics),
            }
            for (view, at), block in self._blocks.places[name].items()
            if view == PHASE and isinstance(at, int)
        ]

    def _last_day(self, name: str | None) -> int:
        timeline, dates = self._plan.timeline, self._plan.eligibility_of(name).dates
        return LATEST if dates.end == LATEST else local_day(dates.end - 1, timeline.zone)

    def days(self, name: str | None) -> list[DayResult]:
        """Days before the experiment's first user, and after its end, are left out."""
        blocks, group_count = self._blocks.places[name], len(self._groups(name))
        metrics = [metric for metric in self._plan.metrics if metric.is_charted]
        return [
            {
                "date": self._plan.timeline.name_day(day),
                "so_far": self._block(name, blocks[SO_FAR, day], metrics),
                "that_day": self._block(name, blocks[THAT_DAY, day], metrics),
            }
            for day in self._plan.timeline.days
            if day <= self._last_day(name) and any(self._blocks.users[blocks[SO_FAR, day].first_arm :][:group_count])
        ]

    def _recorded_day(self, name: str | None) -> int | None:
        """The last day that all its sources have reached, if that has been looked up."""
        timeline = self._plan.timeline
        if timeline.recorded_day is None:
            return None
        used = sources_of(self._plan.metrics, [self._plan.eligibility_of(name).trigger])
        days = (timeline.clocks[at].recorded_day for at in used)
        return min([timeline.recorded_day, self._last_day(name), *(day for day in days if day is not None)])

    def _has_ended(self, name: str | None) -> bool:
        """It goes by the events, so that an experiment whose last days are not loaded yet is still running."""
        if (recorded := self._recorded_day(name)) is not None:
            return recorded == self._last_day(name)
        return self._plan.eligibility_of(name).dates.end <= time.time_ns() // 1000

    def _outlook(
        self, name: str | None, measured: MeasuredExperiment, verdicts: dict[str, Verdict]
    ) -> dict[str, Outlook]:
        """More users in the same clusters add little, so their pace says nothing."""
        unclear = [group for group, each in verdicts.items() if each["verdict"] == UNCLEAR]
        if not unclear or self._plan.cluster or self._has_ended(name):
            return {}
        forecaster = Forecaster(self._goals, self._options, self._histories[name].arrivals, self._run.recorded)
        control, user_count = self._groups(name)[0], sum(measured["users"].values())
        return {g: found for g in unclear if (found := forecaster.of(measured["metrics"], g, control, user_count))}

    def _judge(self, name: str | None, measured: MeasuredExperiment) -> JudgedExperiment:
        """Adds the health checks and the verdicts."""
        for goal in self._goals:
            check_margin(goal, measured["metrics"][goal.metric].values())
        whole = self._blocks.places[name][WHOLE, None]
        by_group = self._figures.moments[whole.first_arm :][: len(self._groups(name))]
        checked = health.check_health(measured, name, by_group, self._blocks, self._run)
        failed = checked["failed_checks"]
        if failed:
            withhold_verdicts(measured, self._goals)
        for split in measured["splits"]:
            split["failed_checks"] = list(failed)
            if "sample_ratio" not in failed and health.is_mismatched(split, len(measured["splits"])):
                split["failed_checks"].insert(0, "sample_ratio")
            if split["failed_checks"]:
                withhold_verdicts(split, self._goals)
        warnings = [finding for own in checked["health"].values() for finding in own]
        warnings += health.empty_metrics(measured, self._plan)
        warnings += health.unadjusted_metrics(measured, self._plan)
        self._roles.warnings += [each for each in warnings if each not in self._roles.warnings]
        verdicts = {
            group: decide({metric: each[group] for metric, each in measured["metrics"].items()}, self._goals, failed)
            for group in (self._groups(name)[1:] if measured["control"] is not None else ())
        }
        recorded = self._recorded_day(name)
        return {
            **measured,
            **checked,
            "verdicts": verdicts,
            "has_ended": self._has_ended(name),
            "counted_to": None if recorded is None else self._plan.timeline.name_day(recorded),
            "outlook": {} if failed else self._outlook(name, measured, verdicts),
            "warnings": warnings,
        }

    def _spelling(self, block: BlockPlace) -> str | int | None:
        """How most users' rows spell a split's value."""
        users: Counter[str | int | None] = Counter()
        for cell in block.cells:
            users[self._merged.cells[cell].value] += int(self._merged.moments[cell, 0, USERS])
        values = sorted(users, key=lambda value: (-users[value], value or ""))
        if len(values) > 1:
            self._roles.guesses.append(f"one value: {', '.join(map(str, values))}")
        return values[0]

    def _block(
        self, name: str | None, block: BlockPlace, metrics: Sequence[Metric] | None = None, *, has_totals: bool = False
    ) -> ResultBlock:
        blocks = self._blocks
        arms = {group: arm for arm, group in enumerate(self._groups(name), block.first_arm)}
        users, active = (
            {group: each[arm] for group, arm in arms.items()} for each in (blocks.users, blocks.active_users)
        )
        figures_of = self._figures.totals_of if has_totals else self._figures.of
        by_metric = zip(*map(figures_of, arms.values()), strict=True)
        figures = {
            metric.name: dict(zip(arms, own, strict=True))
            for metric, own in zip(self._plan.metrics, by_metric, strict=True)
        }
        units, whole = blocks.units_by_cohort(name, block), blocks.places[name][WHOLE, None]
        result: ResultBlock = {
            "users": users,
            "users_with_events": active,
            "share_with_events": sum(active.values()) / sum(users.values()),
            "srm_p": self._histories[name].srm_p(
                units, None if block is whole else blocks.units_by_cohort(name, whole)
            ),
            "metrics": figures if metrics is None else {metric.name: figures[metric.name] for metric in metrics},
        }
        if self._plan.cluster:
            result["clusters"] = dict(zip(arms, map(int, units[0]), strict=True))
        return result
