"""What each metric is for, and the plain verdict on a group that follows from its metrics' verdicts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from editlog.errors import InputError
from shoal.experiments.options import ABOptions, as_names
from shoal.experiments.plan import require_metrics

ROLES = PRIMARY, GUARDRAIL, SECONDARY = "primary", "guardrail", "secondary"
BETTER, WORSE, UNCLEAR = "better", "worse", "unclear"


class Goal(NamedTuple):
    metric: str
    role: str
    is_lower_better: bool


def find_goals(names: Sequence[str], options: ABOptions) -> list[Goal]:
    primary, guardrails, lower = map(as_names, (options.primary, options.guardrails, options.lower_is_better))
    for option, given in (("--primary", primary), ("--guardrail", guardrails), ("--lower-is-better", lower)):
        require_metrics(option, given, names)
    if both := [name for name in primary if name in guardrails]:
        raise InputError(f"Metric {both[0]} is named as --primary and as --guardrail. Choose one.")
    return [
        Goal(name, PRIMARY if name in primary else GUARDRAIL if name in guardrails else SECONDARY, name in lower)
        for name in names
    ]


def _are(names: list[str], verdict: str) -> str:
    listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    return f"{listed} {'is' if len(names) == 1 else 'are'} {verdict}"


def decide(verdicts: Mapping[str, str], goals: Sequence[Goal], *, is_mismatched: bool) -> dict[str, str]:
    """Primary metrics decide, or without any, all that are not guardrails. A guardrail can only speak against."""
    deciding = PRIMARY if any(goal.role == PRIMARY for goal in goals) else SECONDARY

    def among(role: str, verdict: str) -> list[str]:
        return [goal.metric for goal in goals if goal.role == role and verdicts[goal.metric] == verdict]

    better, worse, broken = among(deciding, BETTER), among(deciding, WORSE), among(GUARDRAIL, WORSE)
    moves = [_are(names, verdict) for names, verdict in ((better, BETTER), (worse, WORSE)) if names]
    if is_mismatched:
        verdict, reason = UNCLEAR, "the sample ratio is off, so no result can be trusted"
    elif broken:
        verdict, reason = WORSE, "; ".join([f"guardrail {_are(broken, WORSE)}", *moves])
    else:
        verdict = BETTER if better and not worse else WORSE if worse and not better else UNCLEAR
        reason = "; ".join(moves) or f"no {'primary ' * (deciding == PRIMARY)}metric has clearly moved"
    return {"verdict": verdict, "reason": reason}
