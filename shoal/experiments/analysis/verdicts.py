"""What each metric is for, and the plain verdict on a group that follows from its metrics' verdicts."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from sqlglot import exp

from shoal.editlog.errors import InputError
from shoal.experiments import phrases
from shoal.experiments.inputs import name_hints
from shoal.experiments.planning.plan import require_metrics
from shoal.experiments.result_types import (
    GroupFigures,
    ResultBlock,
    Verdict,
)
from shoal.experiments.spec.option_values import Margin, as_names
from shoal.experiments.spec.options import DEFAULT_MARGIN, EVERY_METRIC, ABOptions
from shoal.experiments.spec.parsing import EVENT_QUANTILE, TIME_TO_FIRST, calls
from shoal.experiments.stats.inference import Criterion

ROLES = PRIMARY, GUARDRAIL, SECONDARY = "primary", "guardrail", "secondary"
BETTER, WORSE, UNCLEAR = "better", "worse", "unclear"
HIGHER, LOWER = "higher", "lower"
PASSED, HARMED, UNDECIDED = "passed", "harmed", "undecided"  # of a guardrail


class Goal(NamedTuple):
    metric: str
    role: str
    better: str | None  # HIGHER or LOWER; None if nobody has said, and it cannot be assumed
    margin: Margin | None = None  # of a guardrail

    def verdict(self, *, has_risen: bool) -> str:
        move = HIGHER if has_risen else LOWER
        if self.better is None:
            return move
        return BETTER if move == self.better else WORSE


@lru_cache(maxsize=4096)  # Each experiment of a programme asks again.
def _harmful_word(name: str, tree: exp.Expr) -> str | None:
    """A word such as "error", which suggests that less is better.

    It is looked for in the metric's name and, unless the name means something good, in the metric's columns and values.
    """
    if name_hints.turns_harm_around(name):
        return None
    texts = [name]
    if not name_hints.means_benefit(name):
        parts = tree.walk(prune=lambda node: isinstance(node, exp.NEQ | exp.Not))
        texts += [node.name for node in parts if isinstance(node, exp.Column) or node.is_string]
    return next(filter(None, map(name_hints.harmful_word, texts)), None)


@lru_cache(maxsize=4096)
def _may_be_a_wait(name: str, tree: exp.Expr) -> bool:
    """Whether it is of a kind that mostly measures how long users wait, so that more cannot be taken for better."""
    is_condition = isinstance(tree.unnest(), exp.Predicate)
    return bool(calls(tree, TIME_TO_FIRST, EVENT_QUANTILE)) and not is_condition and not name_hints.means_benefit(name)


def find_goals(metrics: Mapping[str, exp.Expr], options: ABOptions) -> list[Goal]:
    given = {
        "--primary": as_names(options.primary),
        "--guardrail": as_names(options.guardrails),
        "--lower-is-better": as_names(options.lower_is_better),
        "--higher-is-better": as_names(options.higher_is_better),
    }
    for option, listed in given.items():
        require_metrics(option, listed, metrics)
    for first, second in (("--primary", "--guardrail"), ("--lower-is-better", "--higher-is-better")):
        if both := [name for name in given[first] if name in given[second]]:
            raise InputError(f"Metric {both[0]} is named as {first} and as {second}. Choose one.")
    primary, guardrails, lower, higher = given.values()
    roles = dict.fromkeys(primary, PRIMARY) | dict.fromkeys(guardrails, GUARDRAIL)
    directions = dict.fromkeys(lower, LOWER) | dict.fromkeys(higher, HIGHER)
    margins = options.margin_rules
    if idle := [name for name in margins if name != EVERY_METRIC and name not in guardrails]:
        raise InputError(f"--margin names {idle[0]!r}, which is not a guardrail. Add --guardrail {idle[0]}.")
    goals = []
    for name, tree in metrics.items():
        role = roles.get(name, SECONDARY)
        better = directions.get(name)
        if better is None and (options.metrics or role != SECONDARY):
            word = _harmful_word(name, tree)
            may_be_wait = _may_be_a_wait(name, tree)
            if word or role == GUARDRAIL or (may_be_wait and role == PRIMARY):
                doubt = "is a guardrail" if role == GUARDRAIL else "may be a waiting time"
                doubt = f"is about {word}" if word else doubt
                raise InputError(
                    f"Metric {name} {doubt}, so say which way is good: "
                    f"--lower-is-better {name} or --higher-is-better {name}. In a config file, give it "
                    'better = "lower" or "higher".'
                )
            better = None if may_be_wait else HIGHER
        margin = margins.get(name, margins.get(EVERY_METRIC, DEFAULT_MARGIN)) if role == GUARDRAIL else None
        goals.append(Goal(name, role, better, margin))
    return goals


def _harm(values: Sequence[float | None] | None, goal: Goal) -> float:
    """The most harmful of these changes, as a positive number if it is harm. What is unknown could be any harm."""
    sign = 1 if goal.better == LOWER else -1
    return max((math.inf if each is None else sign * each for each in values or ()), default=math.inf)


def are_yes_or_no(groups: Collection[GroupFigures]) -> bool:
    """Whether the groups' variances are those of values that are all 0 or 1, with some of each."""
    for each in groups:
        mean, variance = each["mean"] or 0, (each["variance"] or 0) * (1 - 1 / max(each["users"], 1))
        if not math.isclose(variance, mean * (1 - mean), rel_tol=1e-9, abs_tol=1e-13):
            return False
    return any(each["variance"] for each in groups)


def check_margin(goal: Goal, groups: Collection[GroupFigures]) -> None:
    """Refuses a margin in a unit that the metric does not have, since that is off by a factor of a hundred."""
    if goal.margin is None or goal.margin.is_relative:
        return
    if goal.margin.is_in_points and all(abs(each["mean"] or 0) > 1 for each in groups):
        raise InputError(
            f"Metric {goal.metric} is no share of anything, so it has no percentage points. Give its --margin as "
            f"{100 * goal.margin.value:g}% or as {100 * goal.margin.value:g}abs."
        )
    if not goal.margin.is_in_points and goal.margin.value >= 1 and are_yes_or_no(groups):
        raise InputError(
            f"Metric {goal.metric} is a share of users, so any harm is within a --margin of {goal.margin}abs. "
            f"For percentage points, write {goal.margin}pp."
        )


def judge_guardrail(figures: GroupFigures, goal: Goal, criterion: Criterion, *, is_idle: bool) -> None:
    """It passes only if its interval rules out harm beyond the margin. `is_idle` says that every user has 0."""
    assert goal.margin is not None
    margin, worst = goal.margin, _harm(figures["lift_interval" if goal.margin.is_relative else "interval"], goal)
    if is_idle and not margin.is_relative and figures["users"]:
        # By the rule of three, at most this share of users could have a value of 1.
        worst = -math.log(float(criterion.tail(criterion.level, 2 * figures["users"]))) / figures["users"]
    # Nobody has agreed to the default margin, so it excuses no harm that has been shown.
    is_beyond = _harm([figures["lift" if margin.is_relative else "difference"]], goal) > margin.value
    if figures["verdict"] == WORSE and (is_beyond or margin.is_default):
        figures["guardrail"] = HARMED
    else:
        figures["guardrail"] = PASSED if worst <= margin.value else UNDECIDED
    figures["possible_harm"] = worst if math.isfinite(worst) else None


def withhold_verdicts(block: ResultBlock, goals: Sequence[Goal]) -> None:
    """Makes the verdicts unclear, after a failed check. That a guardrail was harmed is too important to withhold."""
    for goal in goals:
        for figures in block["metrics"][goal.metric].values():
            if "verdict" in figures and figures.get("guardrail") != HARMED:
                figures["verdict"] = UNCLEAR
                figures["chance_to_beat"] = figures["expected_loss"] = None
                if "guardrail" in figures:
                    figures["guardrail"] = UNDECIDED


def _are(metrics: list[str], verdict: str) -> str:
    listed = ", ".join(metrics[:5])
    if len(metrics) > 5:
        listed += f" and {len(metrics) - 5} more"
    return f"{listed} {'is' if len(metrics) == 1 else 'are'} {verdict}"


def decide(figures: Mapping[str, GroupFigures], goals: Sequence[Goal], failed_checks: Sequence[str]) -> Verdict:
    """Primary metrics decide, or without any, all that are not guardrails. To be better, every guardrail must pass."""
    deciding = PRIMARY if any(goal.role == PRIMARY for goal in goals) else SECONDARY

    def among(role: str, verdict: str) -> list[str]:
        return [goal.metric for goal in goals if goal.role == role and figures[goal.metric]["verdict"] == verdict]

    def guardrails(state: str) -> list[Goal]:
        return [goal for goal in goals if figures[goal.metric].get("guardrail") == state]

    moves = [_are(own, verdict) for verdict in (BETTER, WORSE, HIGHER, LOWER) if (own := among(deciding, verdict))]
    broken = [f"guardrail {_are([each.metric for each in harmed], WORSE)}"] if (harmed := guardrails(HARMED)) else []
    if failed_checks:
        problems = " and ".join(phrases.CHECKS[check].failure for check in failed_checks)
        return {"verdict": UNCLEAR, "reason": "; ".join([f"{problems}, so no result can be trusted", *broken])}
    if broken:
        return {"verdict": WORSE, "reason": "; ".join([*broken, *moves])}
    if not any(goal.role == deciding and goal.better for goal in goals):
        return {"verdict": UNCLEAR, "reason": "; ".join([*moves, "name a metric with --primary to get a verdict"])}
    better, worse = among(deciding, BETTER), among(deciding, WORSE)
    if better and not worse and (undecided := guardrails(UNDECIDED)):
        doubts = [phrases.guardrail_doubt(g.metric, figures[g.metric], str(g.margin)) for g in undecided[:3]]
        if len(undecided) > 3:
            doubts.append(f"{len(undecided) - 3} more have not passed")
        return {"verdict": UNCLEAR, "reason": f"{moves[0]}, but {'; '.join(doubts)}"}
    if better and not worse:
        verdict = BETTER
    elif worse and not better:
        verdict = WORSE
    else:
        verdict = UNCLEAR
    unmoved = "no primary metric has clearly moved" if deciding == PRIMARY else "no metric has clearly moved"
    return {"verdict": verdict, "reason": "; ".join(moves) or unmoved}
