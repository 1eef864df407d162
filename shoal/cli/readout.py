"""An A/B result for a terminal: the checks first, then the effects and verdicts, then what was dropped and why."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from shoal.cli.output import print_table, printable
from shoal.experiments import phrases

if TYPE_CHECKING:
    from shoal.experiments.report.result import ABResult

_TITLES = (
    "metric", "group", "users", "mean", "adjusted", "difference", "lift", "95% interval of lift", "variance saved", "p",
    "Holm's p", "verdict",
)  # fmt: skip


def _say(*lines: str) -> None:
    print("\n".join(map(printable, lines)), end="\n\n")


def _cells(figures: dict[str, Any]) -> dict[str, str]:
    """By the title of their column."""
    cells = {"users": f"{figures['users']:,}", "mean": phrases.number(figures["mean"])}
    if "p" not in figures:
        return cells
    if means := phrases.compared_means(figures):
        cells["adjusted"] = means
    if figures.get("variance_saved") is not None:
        cells["variance saved"] = f"{figures['variance_saved']:.0%}"
    return cells | {
        "difference": phrases.number(figures["difference"], "+"),
        "lift": phrases.percent(figures["lift"]),
        "95% interval of lift": phrases.span(figures["lift_interval"], figures["interval"]),
        "p": phrases.p_value(figures["p"]),
        "Holm's p": phrases.p_value(figures["p_holm"]),
        "verdict": figures["verdict"],
    }


def _print_effects(block: dict[str, Any], definitions: dict[str, Any]) -> None:
    rows = []
    for metric, groups in block["metrics"].items():
        notes = ", ".join(phrases.metric_notes(definitions[metric]))
        title = f"{metric} ({notes})" if notes else metric
        for index, (group, figures) in enumerate(groups.items()):
            rows.append({"metric": "" if index else title, "group": group} | _cells(figures))
    header = [title for title in _TITLES if any(title in row for row in rows)]
    print_table(header, [[row.get(title, "") for title in header] for row in rows], left_count=2)
    print()


def _sample_ratio(block: dict[str, Any], experiment: dict[str, Any]) -> str:
    from shoal.experiments.analysis.health import is_mismatched

    status = "not checked"
    if block["srm_p"] is not None:
        check_count = 1 if block is experiment else len(experiment["splits"])
        verdict = "MISMATCH" if is_mismatched(block, check_count) else "ok"
        status = f"{verdict} (p {phrases.p_value(block['srm_p'])}, {phrases.planned(experiment)})"
    return f"Sample ratio: {status}. Users: {phrases.sizes(block)}."


def _conclusions(experiment: dict[str, Any]) -> Iterator[str]:
    for group, line in zip(experiment["verdicts"], phrases.verdicts(experiment), strict=True):
        yield line
        for metric, groups in experiment["metrics"].items():
            if groups[group]["possible_difference"] or groups[group]["more_users_needed"]:
                detectable = groups[group]["detectable_lift"]
                power = "" if detectable is None else f"; the smallest detectable lift is {detectable:.2%}"
                yield f"  {metric} is {phrases.metric_verdict(groups[group])}{power}."
    yield from phrases.caps(experiment)
    yield from phrases.other_tests(experiment)


def _print_days(experiment: dict[str, Any]) -> None:
    rows = []
    for metric in experiment["metrics"]:
        for group in experiment["verdicts"]:
            for day in experiment.get("days", ()):
                own, so_far = (day[view]["metrics"][metric][group] for view in ("that_day", "so_far"))
                lifts = phrases.percent(own["lift"]), phrases.percent(so_far["lift"])
                interval = phrases.span(so_far["lift_interval"], so_far["interval"])
                rows += [(metric, group, day["date"], f"{so_far['users']:,}", *lifts, interval)] * bool(so_far["users"])
    print_table(("metric", "group", "day", "users", "lift that day", "lift so far", "95% interval so far"), rows, 3)
    print()


def print_readout(result: "ABResult") -> None:
    for warning in result.warnings:
        _say(f"Warning: {warning}")
    for experiment in result.experiments:
        if experiment["name"] is not None:
            print(printable(f"Experiment {experiment['name']}"))
        for block in (experiment, *experiment["splits"]):
            control = f" The control is {experiment['control']}." * bool(experiment["control"] and block is experiment)
            _say(
                *([] if block is experiment else [phrases.split_title(block)]),
                _sample_ratio(block, experiment),
                f"{block['share_with_events']:.1%} of these users have an event.{control}",
                *(phrases.not_checked(experiment) if block is experiment else ()),
            )
            _print_effects(block, result.settings["metrics"])
            if block is experiment and experiment["verdicts"]:
                _say(*_conclusions(experiment))
        if result.settings["by_day"]:
            _print_days(experiment)
    _say(phrases.method(result.settings))
    for side, account in reversed(result.rows.items()):
        dropped = account["read"] - account["used"]
        print(f"{side.capitalize()}: {account['read']:,} rows read, {account['used']:,} used, {dropped:,} dropped.")
        for reason, count in account["dropped"].items():
            print(f"  {count:,} {phrases.REASONS[reason]}")
