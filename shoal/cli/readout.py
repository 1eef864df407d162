"""An A/B result for a terminal: the checks first, then the effects and verdicts, then what was dropped and why."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from shoal.cli.output import Format, note, print_csv, print_json, print_table, printable
from shoal.experiments import decisions, phrases
from shoal.experiments.result_types import (
    ExperimentResult,
    GroupFigures,
    MetricDefinition,
    ResultBlock,
    RunSettings,
)

if TYPE_CHECKING:
    from shoal.experiments.report.result import ABResult

_TITLES = (
    "metric", "group", "users", "mean", "adjusted", "difference", "lift", "interval of lift", "variance saved", "p",
    "Holm's p", "chance to beat", "verdict",
)  # fmt: skip


def _say(*lines: str) -> None:
    print("\n".join(map(printable, lines)), end="\n\n")


def _cells(figures: GroupFigures, definition: MetricDefinition) -> dict[str, str]:
    """The cells of one row, each under the title of its column."""
    cells = {"users": f"{figures['users']:,}", "mean": phrases.value(figures["mean"], definition)}
    if "p" not in figures:
        return cells
    if means := phrases.compared_means(figures, definition):
        cells["adjusted"] = means
    if figures.get("variance_saved") is not None:
        cells["variance saved"] = f"{figures['variance_saved']:.0%}"
    return cells | {
        "difference": phrases.difference(figures["difference"], definition),
        "lift": phrases.percent(figures["lift"]),
        "interval of lift": phrases.span(figures["lift_interval"], figures["interval"]),
        "p": phrases.p_value(figures["p"]),
        "Holm's p": phrases.p_value(figures["p_holm"]),
        "chance to beat": phrases.chance(figures["chance_to_beat"]),
        "verdict": figures.get("guardrail") or figures["verdict"],
    }


def _print_effects(block: ResultBlock, settings: RunSettings) -> None:
    rows, definitions = [], settings["metrics"]
    for metric, groups in block["metrics"].items():
        notes = ", ".join(phrases.metric_notes(definitions[metric]))
        title = f"{metric} ({notes})" if notes else metric
        for index, (group, figures) in enumerate(groups.items()):
            rows.append({"metric": "" if index else title, "group": group} | _cells(figures, definitions[metric]))
    header = [title for title in _TITLES if any(title in row for row in rows)]
    titles = [f"{phrases.confidence(settings)} {title}" if title.startswith("interval") else title for title in header]
    print_table(titles, [[row.get(title, "") for title in header] for row in rows], left_count=2)
    print()


def _sample_ratio(block: ResultBlock, experiment: ExperimentResult, settings: RunSettings) -> str:
    from shoal.experiments.analysis.health import is_mismatched

    status = "not checked"
    if block["srm_p"] is not None:
        check_count = 1 if block is experiment else len(experiment["splits"])
        verdict = "MISMATCH" if is_mismatched(block, check_count) else "ok"
        status = f"{verdict} (p {phrases.p_value(block['srm_p'])}, {phrases.planned(experiment)})"
    clusters = f" Clusters: {phrases.sizes(block['clusters'])}." if "clusters" in block else ""
    units = phrases.unit_word(settings).capitalize()
    return f"Sample ratio: {status}. {units}: {phrases.sizes(block['users'])}.{clusters}"


def _conclusions(experiment: ExperimentResult, settings: RunSettings) -> Iterator[str]:
    for group, line in zip(experiment["verdicts"], phrases.verdicts(experiment), strict=True):
        yield line
        for metric, groups in experiment["metrics"].items():
            figures = groups[group]
            if figures.get("guardrail") == "undecided":
                doubt = phrases.guardrail_doubt(metric, figures, str(settings["metrics"][metric]["margin"]))
                if doubt not in line:
                    yield f"  {doubt}."
            elif "guardrail" not in figures and (detail := phrases.verdict_detail(figures, settings)):
                detectable = figures["detectable_lift"]
                power = "" if detectable is None else f"; the smallest detectable lift is {detectable:.2%}"
                yield f"  {metric} is {figures['verdict']}: {detail}{power}."
        if outlook := experiment["outlook"].get(group):
            yield f"  {decisions.outlook_words(outlook, settings)}"
    yield from (sentence for _, sentence in decisions.variations(experiment, settings))
    yield from phrases.caps(experiment)
    yield from phrases.other_tests(experiment)


def _print_days(experiment: ExperimentResult, settings: RunSettings) -> None:
    rows = []
    for metric in experiment["metrics"]:
        for group in experiment["verdicts"]:
            for day in experiment.get("days", ()):
                own = day["that_day"]["metrics"][metric][group]
                so_far = day["so_far"]["metrics"][metric][group]
                if not so_far["users"]:
                    continue
                lifts = phrases.percent(own["lift"]), phrases.percent(so_far["lift"])
                interval = phrases.span(so_far["lift_interval"], so_far["interval"])
                rows.append((metric, group, day["date"], f"{so_far['users']:,}", *lifts, interval))
    print_table(
        (
            "metric",
            "group",
            "day",
            "users",
            "lift that day",
            "lift so far",
            f"{phrases.confidence(settings)} interval so far",
        ),
        rows,
        3,
    )
    print()


def _activity(block: ResultBlock, settings: RunSettings) -> str:
    return f"{block['share_with_events']:.1%} of these {phrases.unit_word(settings)} have an event."


def _print_experiment(experiment: ExperimentResult, settings: RunSettings) -> None:
    if experiment["name"] is not None:
        print(printable(f"Experiment {experiment['name']}"))
    activity = _activity(experiment, settings)
    if experiment["control"]:
        activity += f" The control is {experiment['control']}."
    _say(
        _sample_ratio(experiment, experiment, settings),
        *phrases.triggered(experiment),
        activity,
        *phrases.not_checked(experiment),
    )
    _print_effects(experiment, settings)
    if experiment["verdicts"]:
        _say(*_conclusions(experiment, settings), f"Decision: {decisions.decision(experiment, settings).headline}.")
    for split in experiment["splits"]:
        _say(phrases.split_title(split), _sample_ratio(split, experiment, settings), _activity(split, settings))
        _print_effects(split, settings)
    if settings["by_day"]:
        _print_days(experiment, settings)


def _print_index(result: "ABResult") -> None:
    """A programme has too much for a terminal, so each experiment gets its decision and the reason."""
    for experiment in result.experiments:
        settings = result.settings_of(experiment)
        decision = decisions.decision(experiment, settings)
        lines = [decision.reason, *(decisions.outlook_words(each, settings) for each in experiment["outlook"].values())]
        lines += [sentence for differs, sentence in decisions.variations(experiment, settings) if differs]
        _say(f"{experiment['name']}: {decision.headline}", *(f"  {line}" for line in lines))
    alike = defaultdict(list)
    for absence in result.absent:
        alike[absence["status"], absence["reason"]].append(absence["name"])
    for (status, reason), names in alike.items():
        _say(f"{', '.join(names)}: {status.capitalize()}", f"  {reason}")
    if result.experiments:
        print("For one experiment's figures, add --experiment NAME.")


def print_result(result: "ABResult", output: Format) -> None:
    is_index = result.settings["programme"] is not None and (len(result.experiments) != 1 or bool(result.absent))
    if output is Format.TABLE and not is_index:
        _print_readout(result)
        return
    for warning in result.warnings:
        note(f"Warning: {warning}")
    if output is Format.TABLE:
        _print_index(result)
    elif output is Format.JSON:
        print_json(result.parts())
    else:
        rows = result.to_arrow()
        print_csv(rows.column_names, rows.to_pylist())


def _print_readout(result: "ABResult") -> None:
    for warning in result.warnings:
        _say(f"Warning: {warning}")
    for experiment in result.experiments:
        _print_experiment(experiment, result.settings)
    _say(*phrases.scope(result.settings), phrases.method(result.settings))
    if result.settings["programme"] is not None:
        print("These rows are counted for all the experiments that shared its pass.")
    for side, account in phrases.row_accounts(result.rows):
        dropped = account["read"] - account["used"]
        title = printable(side[0].upper() + side[1:])
        print(f"{title}: {account['read']:,} rows read, {account['used']:,} used, {dropped:,} dropped.")
        for reason, count in account["dropped"].items():
            print(f"  {count:,} {phrases.REASONS[reason]}")
