"""How a result's figures are put in words, in the terminal and on the page alike."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shoal.experiments.result_types import (
    ExperimentResult,
    GroupFigures,
    MetricDefinition,
    Period,
    ResultBlock,
    RowAccount,
    RunSettings,
    SplitResult,
)

REASONS = {
    "after_window": "after the user's window, or the experiment's end",
    "assigned_after_to": "assigned after --to",
    "before_assignment": "before the user was assigned",
    "before_experiment": "from before anyone was assigned",
    "before_trigger": "before the user met --trigger",
    "exact_repeat": "the same as an earlier row",
    "in_two_groups": "of users in two groups",
    "no_figures": "without any figure (--blank-rows zero keeps them)",
    "not_in_traffic": "of users outside the experiment's traffic",
    "not_in_users": "of users not in --users",
    "not_triggered": "of users who never met --trigger",
    "null_cluster": "without a cluster",
    "null_experiment": "without an experiment",
    "null_group": "without a group",
    "null_id": "without a user id",
    "null_time": "without a time",
    "other_experiment": "of other experiments",
    "outside_dates": "outside --from and --to",
    "outside_experiment": "outside the experiment's dates",
    "outside_periods": "in a washout, or in no period",
    "repeated": "repeating a user",
    "unassigned_user": "of users who were not assigned",
    "user_left_out": "of users who were left out",
    "where": "not matching --where",
    "window_incomplete": "of users whose window has not ended (--keep-incomplete keeps them)",
}


class Check(NamedTuple):
    title: str
    passed: str
    failure: str = ""  # Only a check that withholds the verdicts has these words.


CHECKS = {
    "sample_ratio": Check("Sample ratio", "The groups' sizes fit the plan.", "the sample ratio is off"),
    "trigger": Check("Trigger", "The groups meet it equally often.", "the triggered users are not a fair sample"),
    "trigger_time": Check("Time to the trigger", "The groups meet it equally soon.", "a group meets the trigger later"),
    "split_by_day": Check("Split by day", "The groups had the same shares on every day of assignment."),
    "dropped_rows": Check("Dropped rows", "No large or one-sided share was lost.", "too many rows were dropped"),
    "early_events": Check(
        "Events before assignment",
        "No group has more of them than chance explains.",
        "the groups differed before assignment",
    ),
    "ids": Check("Ids", "Assignments and events spell them alike.", "ids are spelled in two ways"),
    "clusters": Check("Clusters", "Their users are in one group.", "clusters have users in several groups"),
    "switching": Check("Switching", "Each period gets its group independently.", "the periods are not independent"),
    "outliers": Check("Extreme users", "No one user makes up a fifth of the variance in a group of 200 or more."),
    "covariate_balance": Check(
        "Covariate balance", "The groups were alike before assignment.", "a covariate differs between groups"
    ),
}
# These may have an innocent cause, which only the user knows. For the sample ratio, that is another --split.
ACCEPTABLE_CHECKS = (
    "dropped_rows",
    "early_events",
    "ids",
    "covariate_balance",
    "trigger_time",
    "clusters",
    "switching",
)
_TESTS = {
    "fisher": "Fisher's exact test",
    "pooled": "the stricter of Welch's test and one on the pooled variance",
}


def number(value: float | None, sign: str = "") -> str:
    """Four significant digits, and never fewer than the whole part has."""
    if value is None:
        return "-"
    if value == 0 or not 1e-5 <= abs(value) < 1e15:
        return f"{value:{sign}.4g}"
    return f"{value:{sign},.{max(3 - math.floor(math.log10(abs(value))), 0)}f}"


def percent(value: float | None, sign: str = "+") -> str:
    return "-" if value is None else f"{value:{sign}.2%}"


def p_value(value: float | None) -> str:
    if value is None:
        return "-"
    return "<0.0001" if value < 1e-4 else f"{value:.4f}"


def span(lifts: Sequence[float] | None, differences: Sequence[float] | None = None) -> str:
    """Writes an interval. Where the control's mean could be 0 a lift has no bounds, and the differences stand in."""
    if lifts:
        return " to ".join(map(percent, lifts))
    return f"difference {' to '.join(number(each, '+') for each in differences)}" if differences else "-"


def verdict_detail(figures: GroupFigures, settings: RunSettings) -> str:
    """Why a metric's verdict is unclear, or nothing if there is no more to say."""
    if count := figures["more_users_needed"]:
        units = "clusters" if settings["cluster"] else unit_word(settings)
        return f"a test needs at least {count:,} more {units[:-1] if count == 1 else units} in a group"
    if figures["possible_difference"] is None:
        return ""
    return f"{span(figures['possible_lift'], figures['possible_difference'])} possible"


def guardrail_doubt(metric: str, figures: GroupFigures, margin: str) -> str:
    """Why a guardrail has not passed."""
    if (harm := figures["possible_harm"]) is None:
        return f"guardrail {metric} has too little data to rule out harm beyond its margin of {margin}"
    if margin.endswith("pp"):
        amount = f"{100 * harm:.3g} points"
    else:
        amount = f"{harm:.1%}" if margin.endswith("%") else number(harm)
    return f"guardrail {metric} may be up to {amount} worse, and its margin is {margin}"


def verdicts(experiment: ExperimentResult) -> Iterator[str]:
    for group, each in experiment["verdicts"].items():
        yield f"{group} against {experiment['control']}: {each['verdict']} ({each['reason']})."


def metric_notes(definition: MetricDefinition) -> list[str]:
    notes = []
    if definition["role"] != "secondary":
        notes.append(definition["role"])
    if definition["better"] == "lower":
        notes.append("lower is better")
    if definition["margin"]:
        notes.append(f"margin {definition['margin']}")
    if definition["delay"]:
        notes.append(f"after {definition['delay']}")
    if definition["window"]:
        notes.append(f"for {definition['window']}")
    return notes


def sizes(count_by_group: Mapping[str, int]) -> str:
    return ", ".join(f"{group} {count:,}" for group, count in count_by_group.items())


def triggered(experiment: ExperimentResult) -> Iterator[str]:
    if counts := experiment.get("trigger"):
        shares = (f"{group} {count:,} of {counts['assigned'][group]:,}" for group, count in counts["triggered"].items())
        yield f"Met the trigger: {', '.join(shares)}."


def row_accounts(rows: Mapping[str, RowAccount]) -> Iterator[tuple[str, RowAccount]]:
    """Yields each input with a title, in the order in which they are shown."""
    for side, account in reversed(list(rows.items())):
        named = account.get("sources", {})
        yield from [(f"{side} of {name}", each) for name, each in named.items()] or [(side, account)]


def planned(experiment: ExperimentResult) -> str:
    if experiment["equal_shares_assumed"]:
        return "equal shares assumed"
    shares = ", ".join(f"{group} {share:.1%}" for group, share in experiment["planned_shares"].items())
    return f"the latest planned split is {shares}" if "periods" in experiment else f"planned {shares}"


def period(each: Period) -> str:
    days = each["from"] if each["from"] == each["to"] else f"{each['from']} to {each['to']}"
    total = sum(each["users"].values())
    shares = " and ".join(f"{group} {count / total:.0%}" for group, count in each["users"].items())
    return f"{days}, {shares}" if each["is_compared"] else f"{days}, {shares} (a day of two splits, and not compared)"


def value(amount: float | None, definition: MetricDefinition) -> str:
    """A share of users is a percentage, with three significant digits."""
    if amount is None or not definition["is_proportion"]:
        return number(amount)
    digits = 2 - math.floor(math.log10(abs(100 * amount))) if amount else 0
    return f"{amount:.{min(max(digits, 2), 8)}%}"


def difference(amount: float | None, definition: MetricDefinition) -> str:
    if amount is None or not definition["is_proportion"]:
        return number(amount, "+")
    return f"{'+' if amount >= 0 else ''}{value(amount, definition).removesuffix('%')} points"


def chance(share: float | None) -> str:
    """Nothing is ever certain, so a chance is not rounded to 0% or 100%."""
    if share is None:
        return "-"
    if not 0.001 <= share <= 0.999:
        return ">99.9%" if share > 0.5 else "<0.1%"
    return f"{share:.0%}" if 0.01 <= share <= 0.99 else f"{share:.1%}"


def confidence(settings: RunSettings) -> str:
    """The level of the intervals. In a one-sided test, each end is a bound at alpha."""
    return f"{100 * (1 - settings['alpha'] * (2 if settings['one_sided'] else 1)):g}%"


def compared_means(figures: GroupFigures, definition: MetricDefinition) -> str | None:
    """The two means that were compared, or None if they are the plain ones."""
    if "adjusted_mean" not in figures:
        return None
    return (
        f"{value(figures['adjusted_mean'], definition)} against {value(figures['adjusted_control_mean'], definition)}"
    )


def health_status(failed_checks: Sequence[str], experiment: ExperimentResult) -> str:
    """A word for a table of results. A split may have failed checks that its experiment passed."""
    if failed_checks:
        return "failed"
    if any(experiment["health"].values()):
        return "warning"
    return "ok" if "sample_ratio" in experiment["health"] else "not checked"


def not_checked(experiment: ExperimentResult) -> Iterator[str]:
    if reasons := experiment["not_checked"]:
        yield f"Not checked: {'; '.join(f'{CHECKS[check].title.lower()} ({why})' for check, why in reasons.items())}."


def other_tests(block: ResultBlock) -> Iterator[str]:
    for test, words in _TESTS.items():
        used = [
            metric
            for metric, groups in block["metrics"].items()
            if any(each.get("test") == test for each in groups.values())
        ]
        if used:
            yield f"For {', '.join(used)}, the usual test may not hold, so p is from {words}."


def split_title(split: SplitResult) -> str:
    return f"{split['by']} = {'(missing)' if split['value'] is None else split['value']}"


def caps(experiment: ExperimentResult) -> Iterator[str]:
    for metric, values in experiment.get("caps", {}).items():
        if any(each is not None for each in values):
            yield f"{metric} is capped at {' over '.join(map(number, values))} for each user, in every group."


def unit_word(settings: RunSettings) -> str:
    return "periods" if settings["switchback"] else "users"


def dates(settings: RunSettings) -> str | None:
    start, end = settings["start"] or settings["from"], settings["end"] or settings["to"]
    if start and end:
        return f"{start} to {end}"
    return (start and f"since {start}") or (end and f"until {end}") or None


def scope(settings: RunSettings) -> Iterator[str]:
    if settings["trigger"]:
        yield f"Users count from their first event with {settings['trigger']}."
    if settings["window"]:
        yield f"Each user's events count for {settings['window']}."
    if settings["switchback"]:
        washout = f", without its first {settings['washout']}" if settings["washout"] else ""
        yield f"The unit is one {settings['unit']} for a period of {settings['switchback']}{washout}."
    if settings["cluster"]:
        yield f"Groups were assigned by {settings['cluster']}, and the tests count those clusters."


def method(settings: RunSettings) -> str:
    if settings["sequential"]:
        looks = "Intervals and p are sequential: they hold however often you look."
    else:
        looks = "Intervals and p assume one look, at a time fixed in advance; to check daily, use --sequential."
    test = f"Verdicts use Holm's {'one-sided ' if settings['one_sided'] else ''}p at {100 * settings['alpha']:g}%"
    if any(each["better"] for each in settings["metrics"].values()):
        return f"{looks} {test}, and take higher as better unless marked."
    return f"{looks} {test}."
