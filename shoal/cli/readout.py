"""An A/B result for a terminal: the checks first, then the effects, then what was dropped and why."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from shoal.cli.output import print_table, printable

if TYPE_CHECKING:
    from shoal.experiments.result import ABResult

_HEADER = ("metric", "group", "users", "mean", "difference", "lift", "95% interval of lift", "p")
_REASONS = {
    "after_window": "after the user's window",
    "assigned_after_to": "assigned after --to",
    "before_assignment": "before the user was assigned",
    "in_two_groups": "of users in two groups",
    "not_in_users": "of users not in --users",
    "null_experiment": "without an experiment",
    "null_group": "without a group",
    "null_id": "without a user id",
    "null_time": "without a time",
    "other_experiment": "of other experiments",
    "outside_dates": "outside --from and --to",
    "repeated": "repeating a user",
    "unassigned_user": "of users who were not assigned",
    "user_left_out": "of users who were left out",
    "where": "not matching --where",
    "window_incomplete": "of users whose window has not ended (--keep-incomplete keeps them)",
}


def _number(value: float | None, sign: str = "") -> str:
    """Four significant digits, and never fewer than the whole part has."""
    if value is None:
        return "-"
    if value == 0 or not 1e-5 <= abs(value) < 1e15:
        return f"{value:{sign}.4g}"
    return f"{value:{sign},.{max(3 - math.floor(math.log10(abs(value))), 0)}f}"


def _p(value: float | None) -> str:
    return "-" if value is None else "<0.0001" if value < 1e-4 else f"{value:.4f}"


def _effect_rows(block: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    for metric, groups in block["metrics"].items():
        for index, (group, figures) in enumerate(groups.items()):
            effect = ("",) * 4
            if "difference" in figures:
                lift = "-" if figures["lift"] is None else f"{figures['lift']:+.2%}"
                interval = "{:+.2%} to {:+.2%}".format(*figures["lift_interval"]) if figures["lift_interval"] else "-"
                effect = _number(figures["difference"], "+"), lift, interval, _p(figures["p"])
            yield "" if index else metric, group, f"{figures['users']:,}", _number(figures["mean"]), *effect


def _sample_ratio(block: dict[str, Any], experiment: dict[str, Any]) -> str:
    from shoal.experiments.statistics import SRM_THRESHOLD

    sizes = ", ".join(f"{group} {count:,}" for group, count in block["users"].items())
    if block["srm_p"] is None:
        return f"Sample ratio: not checked. Users: {sizes}."
    planned = ", ".join(f"{group} {share:.1%}" for group, share in experiment["planned_shares"].items())
    verdict = "MISMATCH" if block["srm_p"] < SRM_THRESHOLD else "ok"
    basis = "equal shares assumed" if experiment["equal_shares_assumed"] else f"planned {planned}"
    return f"Sample ratio: {verdict} (p {_p(block['srm_p'])}, {basis}). Users: {sizes}."


def print_readout(result: "ABResult") -> None:
    for warning in result.warnings:
        print(printable(f"Warning: {warning}"), end="\n\n")
    for experiment in result.experiments:
        if experiment["name"] is not None:
            print(printable(f"Experiment {experiment['name']}"))
        for block in (experiment, *experiment["splits"]):
            if "by" in block:
                print(printable(f"{block['by']} = {'(missing)' if block['value'] is None else block['value']}"))
            print(printable(_sample_ratio(block, experiment)))
            control = f" The control is {experiment['control']}." if experiment["control"] and "by" not in block else ""
            print(printable(f"{block['share_with_events']:.1%} of these users have an event.{control}"), end="\n\n")
            print_table(_HEADER, _effect_rows(block), left_count=2)
            print()
    for side, account in reversed(result.rows.items()):
        dropped = account["read"] - account["used"]
        print(f"{side.capitalize()}: {account['read']:,} rows read, {account['used']:,} used, {dropped:,} dropped.")
        for reason, count in account["dropped"].items():
            print(f"  {count:,} {_REASONS[reason]}")
