"""How a result's figures are put in words, in the terminal and on the page alike."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

REASONS = {
    "after_window": "after the user's window, or the experiment's end",
    "assigned_after_to": "assigned after --to",
    "before_assignment": "before the user was assigned",
    "in_two_groups": "of users in two groups",
    "not_in_traffic": "of users outside the experiment's traffic",
    "not_in_users": "of users not in --users",
    "null_experiment": "without an experiment",
    "null_group": "without a group",
    "null_id": "without a user id",
    "null_time": "without a time",
    "other_experiment": "of other experiments",
    "outside_dates": "outside --from and --to",
    "outside_experiment": "outside the experiment's dates",
    "repeated": "repeating a user",
    "unassigned_user": "of users who were not assigned",
    "user_left_out": "of users who were left out",
    "where": "not matching --where",
    "window_incomplete": "of users whose window has not ended (--keep-incomplete keeps them)",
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
    return "-" if value is None else "<0.0001" if value < 1e-4 else f"{value:.4f}"


def span(lifts: Sequence[float] | None, differences: Sequence[float] | None = None) -> str:
    """Where the control's mean is 0 there is no lift, and the differences stand in."""
    if lifts:
        return " to ".join(map(percent, lifts))
    return " to ".join(number(each, "+") for each in differences) if differences else "-"


def metric_verdict(figures: dict[str, Any]) -> str:
    if figures["possible_difference"] is None:
        return str(figures["verdict"])
    return f"{figures['verdict']}: {span(figures['possible_lift'], figures['possible_difference'])} possible"


def verdicts(experiment: dict[str, Any]) -> Iterator[str]:
    for group, each in experiment["verdicts"].items():
        yield f"{group} against {experiment['control']}: {each['verdict']} ({each['reason']})."


def metric_notes(definition: dict[str, Any]) -> list[str]:
    notes = [definition["role"]] * (definition["role"] != "secondary")
    return notes + ["lower is better"] * (definition["better"] == "lower")


def sizes(block: dict[str, Any]) -> str:
    return ", ".join(f"{group} {count:,}" for group, count in block["users"].items())


def planned(experiment: dict[str, Any]) -> str:
    shares = ", ".join(f"{group} {share:.1%}" for group, share in experiment["planned_shares"].items())
    return "equal shares assumed" if experiment["equal_shares_assumed"] else f"planned {shares}"


def split_title(split: dict[str, Any]) -> str:
    return f"{split['by']} = {'(missing)' if split['value'] is None else split['value']}"


def caps(experiment: dict[str, Any]) -> Iterator[str]:
    for metric, values in experiment.get("caps", {}).items():
        if any(each is not None for each in values):
            yield f"{metric} is capped at {' over '.join(map(number, values))} for each user, in every group."


def method(settings: dict[str, Any]) -> str:
    looks = (
        "Intervals and p are sequential: they hold however often you look."
        if settings["sequential"]
        else "Intervals and p assume one look, at a time fixed in advance; to check daily, use --sequential."
    )
    return f"{looks} Verdicts use Holm's p at 5%, and take higher as better unless marked."
