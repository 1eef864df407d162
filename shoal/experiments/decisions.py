"""What to do about an experiment, and why, in words for someone who is not a statistician."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shoal.experiments import phrases
from shoal.experiments.result_types import ExperimentResult, GroupFigures, Outlook, RunSettings

_MOST_NAMED = 3


class Decision(NamedTuple):
    tone: str  # better, worse, unclear or untrusted
    headline: str
    reason: str


def _listed(items: Sequence[str], word: str = "and") -> str:
    shown = [*items[:_MOST_NAMED], *([f"{len(items) - _MOST_NAMED} more"] if len(items) > _MOST_NAMED else [])]
    return f" {word} ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def _change(figures: GroupFigures) -> str:
    way = "up" if (figures["difference"] or 0) > 0 else "down"
    amount = (
        phrases.number(abs(figures["difference"] or 0)) if figures["lift"] is None else f"{abs(figures['lift']):.1%}"
    )
    return f"{way} {amount} (plausibly {phrases.span(figures['lift_interval'], figures['interval'])})"


def _of_group(experiment: ExperimentResult, group: str) -> dict[str, GroupFigures]:
    return {metric: groups[group] for metric, groups in experiment["metrics"].items()}


def harms(experiment: ExperimentResult, settings: RunSettings, group: str) -> Iterator[str]:
    for metric, figures in _of_group(experiment, group).items():
        if figures.get("guardrail") == "harmed":
            margin = settings["metrics"][metric]["margin"]
            yield f"With {group}, guardrail {metric} is harmed: {_change(figures)}, and its margin is {margin}."


def failures(experiment: ExperimentResult) -> Iterator[str]:
    for check in experiment["failed_checks"]:
        words = phrases.CHECKS[check].failure
        if check == "sample_ratio":
            sizes = phrases.sizes(experiment.get("clusters", experiment["users"]))
            words += f": the groups have {sizes} ({phrases.planned(experiment)})"
        yield f"{words[0].upper()}{words[1:]}."


def deciding_metrics(settings: RunSettings) -> list[str]:
    roles = {name: each["role"] for name, each in settings["metrics"].items()}
    deciding = "primary" if "primary" in roles.values() else "secondary"
    return [name for name, role in roles.items() if role == deciding]


def outlook_words(outlook: Outlook, settings: RunSettings) -> str:
    if outlook["basis"] == "margin":
        goal = f"to pass guardrail {outlook['metric']}, if it does no harm"
    elif outlook["basis"] == "expected":
        goal = f"to find the expected {abs(outlook['lift'] or 0):.1%} change in {outlook['metric']}"
    else:
        goal = f"to confirm the {outlook['lift'] or 0:+.1%} in {outlook['metric']}, if that is real"
    units = phrases.unit_word(settings)
    if not outlook["more_users"]:
        return f"There have been enough {units} {goal}, four times in five."
    need = f"It takes about {float(format(outlook['more_users'], '.2g')):,.0f} more {units} {goal}"
    if outlook["users_per_day"] == 0:
        return f"{need}, but none came in the last week."
    if outlook["date"] is None:
        return f"{need}."
    late = ", which is after its end" if settings["end"] and outlook["date"] > settings["end"] else ""
    days = f"{outlook['days']:,} more {'day' if outlook['days'] == 1 else 'days'}"
    return f"{need}: {days} at the present pace, to {outlook['date']}{late}."


def group_reason(experiment: ExperimentResult, settings: RunSettings, group: str) -> str:
    """Why one group has its verdict."""
    figures, verdict = _of_group(experiment, group), experiment["verdicts"][group]
    deciding = deciding_metrics(settings)
    moves = [f"{name} is {_change(figures[name])}" for name in deciding if figures[name]["verdict"] != "unclear"]
    sentences = [f"With {group}, {_listed(moves)}."] if moves else []
    sentences += harms(experiment, settings, group)
    states = {each["guardrail"] for each in figures.values() if "guardrail" in each}
    if not moves:
        ranges = [
            f"{name} could be {phrases.span(each['possible_lift'], each['possible_difference'])}"
            for name in deciding
            if (each := figures[name])["possible_difference"] and settings["metrics"][name]["role"] == "primary"
        ]
        unmoved = f"With {group}, no {'primary ' if ranges else ''}metric has clearly moved"
        sentences.append(f"{unmoved}: {_listed(ranges)}." if ranges else f"{unmoved}.")
    doubts = [
        phrases.guardrail_doubt(name, each, str(settings["metrics"][name]["margin"]))
        for name, each in figures.items()
        if each.get("guardrail") == "undecided"
    ]
    if doubts and moves and verdict["verdict"] == "unclear":
        sentences.append(f"But {'; '.join(doubts[:_MOST_NAMED])}.")
    elif states == {"passed"}:
        sentences.append("Every guardrail has passed.")
    if costs := [
        f"{name} is {_change(each)}"
        for name, each in figures.items()
        if each["verdict"] == "worse" and name not in deciding and "guardrail" not in each
    ]:
        sentences.append(f"Among the other metrics, {_listed(costs)}.")
    if not any(settings["metrics"][name]["better"] for name in deciding):
        sentences.append("Name a primary metric to get a decision.")
    return " ".join(sentences)


def _rules_out_expected(experiment: ExperimentResult, settings: RunSettings, group: str) -> bool:
    """Whether the interval of every deciding metric falls short of the gain that was expected."""
    if not settings["expected_lift"]:
        return False
    for name in deciding_metrics(settings):
        interval = experiment["metrics"][name][group]["lift_interval"]
        if interval is None:
            return False
        best = -interval[0] if settings["metrics"][name]["better"] == "lower" else interval[1]
        if best >= abs(settings["expected_lift"]) or experiment["metrics"][name][group]["verdict"] != "unclear":
            return False
    return bool(deciding_metrics(settings))


def _by_gain(groups: list[str], experiment: ExperimentResult, settings: RunSettings) -> list[str]:
    """Sorts groups by the first deciding metric, the best first."""
    for name in deciding_metrics(settings):
        sign = 1 if settings["metrics"][name]["better"] == "lower" else -1
        return sorted(groups, key=lambda group: sign * (experiment["metrics"][name][group]["difference"] or 0))
    return groups


def decision(experiment: ExperimentResult, settings: RunSettings) -> Decision:
    verdicts = {group: each["verdict"] for group, each in experiment["verdicts"].items()}
    if experiment["failed_checks"]:
        problems = [*failures(experiment), *(harm for group in verdicts for harm in harms(experiment, settings, group))]
        return Decision("untrusted", "Do not trust these results", " ".join([*problems, "Find the cause first."]))
    if not verdicts:
        return Decision("unclear", "Nothing to compare", "It takes a control and another group.")
    better, worse, unclear = ([g for g in verdicts if verdicts[g] == each] for each in ("better", "worse", "unclear"))
    better = _by_gain(better, experiment, settings)
    named = [*better[:_MOST_NAMED], *(worse if better else worse + unclear)[:_MOST_NAMED]]
    reason = " ".join(group_reason(experiment, settings, group) for group in named)
    stop = f"Stop {_listed(worse)}. " if worse else ""
    is_early = bool(settings["end"]) and not experiment["has_ended"] and not settings["sequential"]
    if better and is_early:
        return Decision(
            "worse" if worse else "unclear",
            f"{stop}Wait for the end",
            f"Its tests allow one look, on {settings['end']}. {reason}",
        )
    if better:
        return Decision("worse" if worse else "better", f"{stop}Ship {_listed(better, 'or')}", reason)
    if not unclear:
        return Decision("worse", f"Do not ship {_listed(worse, 'or')}", reason)
    if all(_rules_out_expected(experiment, settings, group) for group in unclear):
        headline = "No effect of the expected size"
    elif (settings["sequential"] or is_early) and not experiment["has_ended"]:
        headline = "Keep running"
    else:
        headline = "No clear result"
    if worse:
        return Decision("worse", f"{stop}{headline} for the rest", reason)
    return Decision("unclear", headline, reason)


def variations(experiment: ExperimentResult, settings: RunSettings) -> Iterator[tuple[bool, str]]:
    """Yields a sentence for each way in which an effect varies, or was not found to; and whether it does."""
    for column in dict.fromkeys(each["by"] for each in experiment.get("heterogeneity", ())):
        tests = [each for each in experiment["heterogeneity"] if each["by"] == column]
        for each in tests:
            if each["differs"]:
                p = phrases.p_value(each["p_holm"])
                yield True, f"The lift of {each['group']} in {each['metric']} differs by {column} (Holm's p {p})."
        if all(each["p"] is None for each in tests):
            yield False, f"Too few splits by {column} are large enough to tell whether lifts differ."
        elif not any(each["differs"] for each in tests):
            yield False, f"No lift differs by {column} more than chance explains."
    for fading in experiment.get("fading", ()):
        early, late, what = fading["early_lift"], fading["late_lift"], f"{fading['group']} in {fading['metric']}"
        if fading["p"] is None or early is None or late is None:
            yield False, f"Too few users have had twice {settings['fading']} to tell whether the lift of {what} fades."
            continue
        trend = "has not clearly changed"
        if fading["differs"]:
            trend = "grows" if early * late >= 0 and abs(late) > abs(early) else "fades"
        lifts = f"{early:+.1%} in users' first {settings['fading']}, and {late:+.1%} in the next"
        yield fading["differs"], f"The lift of {what} {trend}: {lifts} (Holm's p {phrases.p_value(fading['p_holm'])})."
    for other in dict.fromkeys(each["experiment"] for each in experiment.get("interactions", ())):
        own = [each for each in experiment["interactions"] if each["experiment"] == other]
        for found in own:
            if found["differs"]:
                lifts = ", ".join(f"{phrases.percent(lift)} in its {group}" for group, lift in found["lifts"].items())
                p = phrases.p_value(found["p_holm"])
                yield (
                    True,
                    f"The lift of {found['group']} in {found['metric']} depends on {other}: {lifts} (Holm's p {p}).",
                )
        if all(each["p"] is None for each in own):
            yield False, f"Too few users are also in {other} to tell whether they interact."
        elif not any(each["differs"] for each in own):
            yield False, f"No interaction with {other} was found."


def alarms(experiment: ExperimentResult, settings: RunSettings) -> Iterator[str]:
    """What a scheduler has asked to be told of."""
    lines = list(failures(experiment)) if "health" in settings["fail_on"] else []
    if "guardrail" in settings["fail_on"]:
        lines += [harm for group in experiment["verdicts"] for harm in harms(experiment, settings, group)]
    return (line if experiment["name"] is None else f"{experiment['name']}: {line}" for line in lines)
