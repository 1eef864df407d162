"""Whether an effect is the same for all: in every split, as time goes on, and whatever another experiment does."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from shoal.editlog.errors import InputError
from shoal.experiments.analysis.blocks import BlockPlace, Blocks, Measured
from shoal.experiments.analysis.comparisons import Figures
from shoal.experiments.analysis.split_history import SplitHistory
from shoal.experiments.analysis.verdicts import ROLES, Goal
from shoal.experiments.enrolment.segments import WHOLE, Partial
from shoal.experiments.inputs.sides import Roles
from shoal.experiments.planning.plan import Eligibility, ExperimentPlan
from shoal.experiments.result_types import Fading, Heterogeneity, Interaction, Tested
from shoal.experiments.spec.metrics import Metric, Period
from shoal.experiments.spec.options import ABOptions
from shoal.experiments.spec.schedule import ALWAYS
from shoal.experiments.stats import estimates
from shoal.experiments.stats.contrasts import Contrast
from shoal.experiments.stats.homogeneity import homogeneity_p
from shoal.experiments.stats.inference import Criterion, holm
from shoal.experiments.stats.moments import COVARIATE, VALUE
from shoal.experiments.stats.significance import Comparisons

_MIN_USERS = 30  # in each group of a split, for its variance to be known well enough

Finding = TypeVar("Finding", bound=Tested)
Run = Callable[[ExperimentPlan], Partial]


def _watched_metrics(plan: ExperimentPlan, members: Sequence[ABOptions]) -> list[Metric]:
    every = [metric.name for metric in plan.metrics]
    names = {name for own in members for name in own.watched_metrics or every}
    return [metric for metric in plan.metrics if metric.name in names]


def measure_fading(plan: ExperimentPlan, options: ABOptions, run: Run) -> Measured | None:
    """Measures each user's second stretch of time, with the first in the covariate's place."""
    if (length := options.fading_microseconds) is None:
        return None
    probes = [
        metric._replace(period=Period(length, length), earlier=Period(0, length), covariate=(), looks_back=False)
        for metric in _watched_metrics(plan, list(options.by_experiment.values()))
        if metric.quantile is None and metric.period is None
    ]
    own = plan.totals_only(probes)._replace(keeps_incomplete=False)
    return Measured(own, run(own)) if probes else None


def measure_interactions(plan: ExperimentPlan, roles: Roles, options: ABOptions, run: Run) -> Measured | None:
    """Measures each experiment split by its users' groups in each of its partners."""
    partners = {name: own.partners for name, own in options.by_experiment.items() if own.partners}
    if not partners:
        return None
    if plan.experiment is None and not roles.design:
        raise InputError("--interacts-with needs assignments of several experiments. Name their --experiment-column.")
    named = [partner for own in partners.values() for partner in own]
    metrics = _watched_metrics(plan, [options.by_experiment[name] for name in partners])
    if plan.experiments and not options.members:
        partners = dict.fromkeys(plan.experiments, options.partners)
    involved = [*filter(None, partners), *named]
    eligibility = dict(plan.eligibility)
    for name in named if plan.experiments else ():
        eligibility.setdefault(name, Eligibility(roles.known_dates.get(name, ALWAYS)))
    own = plan.totals_only(each for each in metrics if not each.is_over_events)._replace(
        experiments=tuple(dict.fromkeys(involved)) if plan.experiments else (),
        design=tuple(each for each in roles.design if each.name in involved),
        eligibility=eligibility,
        partners=partners,
    )
    merged = run(own)
    if not options.members and (unknown := set(named) - {name for name, _ in merged.spellings}):
        raise InputError(f"--interacts-with names {min(unknown)!r}, which has no users. Check how it is spelled.")
    return Measured(own, merged)


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


class Variation(NamedTuple):
    """The tests of one experiment."""

    name: str | None
    history: SplitHistory
    goals: Sequence[Goal]
    options: ABOptions

    @property
    def _criterion(self) -> Criterion:
        return self.options.criterion._replace(is_one_sided=False)

    @property
    def _treated(self) -> list[tuple[int, str]]:
        return list(enumerate(self.history.groups.names.values()))[1:]

    def _corrected(self, findings: list[Finding]) -> list[Finding]:
        """Holm's correction, in a family for each role."""
        roles = {goal.metric: ROLES.index(goal.role) for goal in self.goals}
        families = np.array([roles[each["metric"]] for each in findings], np.int64)
        p = np.array([np.nan if each["p"] is None else each["p"] for each in findings])
        for each, adjusted in zip(findings, holm(p, families, self._criterion.alpha)[0].tolist(), strict=True):
            each["p_holm"], each["differs"] = _finite(adjusted), adjusted < self._criterion.alpha
        return findings

    def _among(
        self, places: Sequence[BlockPlace], blocks: Blocks, figures: Figures, metrics: Sequence[str]
    ) -> Iterator[tuple[int, int, Tested]]:
        """Tests whether each lift is the same in all these blocks. Also yields the places of its group and metric."""
        controls = np.array([place.first_arm for place in places], np.int64)
        for at, group in self._treated:
            users = np.array([[blocks.users[arm], blocks.users[arm + at]] for arm in controls]).reshape(-1, 2)
            p = homogeneity_p(figures.effects_of((controls + at).tolist()), users.min(axis=1)[:, None] >= _MIN_USERS)
            for number, (metric, own) in enumerate(
                zip(metrics, self._criterion.p(p, users.sum()).tolist(), strict=True)
            ):
                yield (
                    at,
                    number,
                    {"metric": metric, "group": group, "p": _finite(own), "p_holm": None, "differs": False},
                )

    def between_splits(
        self, splits: dict[str, list[BlockPlace]], blocks: Blocks, figures: Figures
    ) -> list[Heterogeneity]:
        """`splits` has the blocks of each column."""
        metrics = [goal.metric for goal in self.goals]
        findings: list[Heterogeneity] = [
            {"by": column, **tested}
            for column, places in splits.items()
            for _, _, tested in self._among(places, blocks, figures, metrics)
        ]
        return self._corrected(findings)

    def _own_part(self, measured: Measured) -> tuple[Measured, list[Goal]]:
        goals = {goal.metric: goal for goal in self.goals}
        own = measured.only(self.name, self.options.watched_metrics or list(goals))
        return own, [goals[metric.name] for metric in own.plan.metrics]

    def with_partners(self, measured: Measured) -> list[Interaction]:
        own, goals = self._own_part(measured)
        if not goals:
            return []
        blocks = Blocks(own, {self.name: self.history})
        figures = Figures(blocks.arms, own.plan.metrics, goals, self._criterion, None)
        findings: list[Interaction] = []
        for view, partner in enumerate(self.options.partners):
            if partner == self.name:
                continue
            places = [place for (at, value), place in blocks.places[self.name].items() if at == view and value]
            names = [str(own.merged.cells[place.cells[0]].value) for place in places]
            for at, number, tested in self._among(places, blocks, figures, [goal.metric for goal in goals]):
                users = sum(blocks.users[each.first_arm] + blocks.users[each.first_arm + at] for each in places)
                lifts = [figures.of(each.first_arm + at)[number]["lift"] for each in places]
                findings.append(
                    {"experiment": partner, **tested, "users": users, "lifts": dict(zip(names, lifts, strict=True))}
                )
        return self._corrected(findings)

    def over_time(self, measured: Measured) -> list[Fading]:
        """If the lift is the same in both stretches, then the second over the first is the same in both groups."""
        own, goals = self._own_part(measured)
        if not goals:
            return []
        blocks = Blocks(own, {self.name: self.history})
        first = blocks.places[self.name][WHOLE, None].first_arm
        ours, theirs, firsts = blocks.arms.paired(np.array([first + at for at, _ in self._treated]))
        is_ratio = np.array([metric.is_ratio for metric in own.plan.metrics])
        with np.errstate(all="ignore"):
            early, late = (
                Contrast(estimates.estimate(ours, is_ratio, at), estimates.estimate(theirs, is_ratio, at), firsts)
                for at in (COVARIATE, VALUE)
            )
            treatment, control = (estimates.relative_to_covariate(each, is_ratio) for each in (ours, theirs))
            change = Contrast(treatment, control, firsts)
            p = Comparisons(change, np.ones_like(is_ratio), self._criterion).p()
            early_lifts, late_lifts = (each.difference / abs(each.control.mean) for each in (early, late))
        findings: list[Fading] = [
            {
                "metric": goal.metric,
                "group": group,
                "p": _finite(p[at - 1, number]),
                "p_holm": None,
                "differs": False,
                "users": int((late.treatment.users + late.control.users)[at - 1, number]),
                "early_lift": _finite(early_lifts[at - 1, number]),
                "late_lift": _finite(late_lifts[at - 1, number]),
            }
            for number, goal in enumerate(goals)
            for at, group in self._treated
        ]
        return self._corrected(findings)
