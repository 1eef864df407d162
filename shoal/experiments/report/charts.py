"""The coordinates of the readout's two pictures: an interval beside zero, and an effect over the days.

shoal/pages/templates/readout/charts.html draws them. Coordinates are rounded to a tenth of a pixel.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shoal.experiments import phrases
from shoal.experiments.result_types import (
    DayResult,
    ExperimentResult,
    GroupFigures,
    MetricDefinition,
    ResultBlock,
    RunSettings,
)

_BAR_WIDTH = 170
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 322, 10, 122
_MOST_NAMED = 8


class IntervalBar(NamedTuple):
    left: float
    width: float
    lift: float
    margin: float | None  # where a guardrail's is, if that is a share and within reach
    full_width: int = _BAR_WIDTH


class Level(NamedTuple):
    """A horizontal line of the grid."""

    effect: float
    y: float
    label: str


class Dot(NamedTuple):
    title: str
    x: float
    y: float
    beyond: int  # 1 if it is above the chart, -1 if below, and otherwise 0


class EffectChart(NamedTuple):
    metric: str
    group: str
    note: str
    first_date: str
    last_date: str
    levels: list[Level]
    line: str  # the points of the effect so far
    band: str  # the points around its interval
    dots: list[Dot]  # each day's own effect
    left: int = _LEFT
    right: int = _RIGHT
    top: int = _TOP
    bottom: int = _BOTTOM


def _round_reach(values: Iterable[float]) -> float:
    """A round number that is at least as far from zero as any of these."""
    largest = max(map(abs, values), default=0) or 0.01
    magnitude = 10.0 ** math.floor(math.log10(largest))
    return next(step * magnitude for step in (1, 1.5, 2, 3, 5, 7.5, 10, 20) if step * magnitude >= largest)


def reach_of_intervals(block: ResultBlock) -> float:
    """The bars of one scorecard share a scale, so that they can be compared by eye."""
    ends: list[float] = []
    for groups in block["metrics"].values():
        for figures in groups.values():
            ends += figures.get("lift_interval") or ()
    return _round_reach(ends)


def interval_bar(figures: GroupFigures, definition: MetricDefinition, reach: float) -> IntervalBar | None:
    """Lays out a lift's bar. Zero is in the middle, and either end is `reach` away."""
    if figures["lift"] is None or figures["lift_interval"] is None:
        return None

    def x(lift: float) -> float:
        return round(_BAR_WIDTH / 2 + lift / reach * (_BAR_WIDTH / 2 - 3), 1)

    margin, text = None, definition["margin"] or ""
    if text.endswith("%") and (share := float(text[:-1]) / 100) <= reach:
        margin = x(share if definition["better"] == "lower" else -share)
    left, right = map(x, figures["lift_interval"])
    return IntervalBar(left, round(max(right - left, 1.0), 1), x(figures["lift"]), margin)


def _effect(figures: GroupFigures, *, is_lift: bool) -> tuple[float | None, list[float] | None]:
    return (figures["lift"], figures["lift_interval"]) if is_lift else (figures["difference"], figures["interval"])


def _effect_over_time(days: Sequence[DayResult], metric: str, group: str) -> EffectChart | None:
    """Where the control may be 0 a lift has no interval, and the difference is drawn instead."""
    is_lift = days[-1]["so_far"]["metrics"][metric][group]["lift_interval"] is not None
    effects, lows, highs = dict[int, float](), dict[int, float](), dict[int, float]()  # by the day's index
    for at, day in enumerate(days):
        effect, interval = _effect(day["so_far"]["metrics"][metric][group], is_lift=is_lift)
        if effect is not None and interval is not None:
            effects[at], (lows[at], highs[at]) = effect, interval
    if not effects:
        return None
    # The first days' intervals can be so wide that they would flatten the rest. They may run off the chart.
    later = list(effects)[len(effects) // 4 :]
    reach = _round_reach(1.2 * end for at in later for end in (lows[at], highs[at]))

    def x(at: int) -> float:
        share = at / (len(days) - 1) if len(days) > 1 else 0.5
        return round(_LEFT + (_RIGHT - _LEFT) * share, 1)

    def y(effect: float, most: float = 100) -> float:
        share = max(min(effect / reach, most), -most)
        return round((_TOP + _BOTTOM) / 2 - share * (_BOTTOM - _TOP) / 2, 1)

    def points(by_day: Iterable[tuple[int, float]]) -> str:
        return " ".join(f"{x(at)},{y(effect)}" for at, effect in by_day)

    def label(effect: float) -> str:
        return f"{100 * effect:+g}%" if is_lift else f"{effect:+.3g}"

    dots = []
    for at, day in enumerate(days):
        effect, _ = _effect(day["that_day"]["metrics"][metric][group], is_lift=is_lift)
        if effect is not None:
            title = f"{day['date']}: {phrases.percent(effect) if is_lift else phrases.number(effect, '+')} that day"
            dots.append(Dot(title, x(at), y(effect, 1), (effect > reach) - (effect < -reach)))
    return EffectChart(
        metric=metric,
        group=group,
        note="" if is_lift else "The difference is drawn, since the control may be 0.",
        first_date=days[0]["date"],
        last_date=days[-1]["date"],
        levels=[Level(each, y(each), label(each) if each else "0") for each in (-reach, 0, reach)],
        line=points(effects.items()),
        band=points([*lows.items(), *reversed(highs.items())]),
        dots=dots,
    )


def _without_days(settings: RunSettings) -> str:
    if settings["cluster"]:
        return "An experiment by clusters has no results by day."
    if not settings["event_time"]:
        return "There is no chart, since the events have no times."
    return "There is no chart, since this run was made without html or by_day, or no day has users."


def effects_over_time(
    experiment: ExperimentResult, settings: RunSettings, metrics: Sequence[str]
) -> tuple[list[EffectChart], list[str]]:
    """A chart for each metric and treated group, and the reasons why some have none."""
    if not (days := experiment.get("days", [])):
        return [], [_without_days(settings)]
    charts, missing = [], dict[str, list[str]]()
    for metric in metrics:
        if settings["metrics"][metric]["kind"] == "quantile":
            reason = "a quantile over users has no results by day"
        elif metric not in days[-1]["so_far"]["metrics"]:
            reason = "a programme draws only primary metrics and guardrails, unless by_day is set"
        else:
            own = list(filter(None, (_effect_over_time(days, metric, group) for group in experiment["verdicts"])))
            charts += own
            if len(own) == len(experiment["verdicts"]):
                continue
            reason = "on no day were there enough users, with values that differ"
        missing.setdefault(reason, []).append(metric)
    reasons = []
    for reason, names in missing.items():
        others = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        reasons.append(f"No chart for {', '.join(names[:_MOST_NAMED])}{others}: {reason}.")
    return charts, reasons
