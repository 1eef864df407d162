"""The coordinates of the readout's two pictures: an interval beside zero, and an effect over the days.

shoal/pages/templates/readout/charts.html draws them. Coordinates are rounded to a tenth of a pixel.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shoal.experiments.result_types import (
    DayResult,
    ExperimentResult,
    GroupFigures,
    ResultBlock,
)

_BAR_WIDTH = 170
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 322, 8, 122


class IntervalBar(NamedTuple):
    left: float
    width: float
    lift: float
    full_width: int = _BAR_WIDTH


class Level(NamedTuple):
    """A horizontal line of the grid."""

    lift: float
    y: float

    @property
    def label(self) -> str:
        return f"{100 * self.lift:+g}%" if self.lift else "0"


class Dot(NamedTuple):
    date: str
    lift: float
    x: float
    y: float


class EffectChart(NamedTuple):
    title: str
    first_date: str
    last_date: str
    levels: list[Level]
    line: str  # the points of the lift so far
    band: str  # the points around its interval
    dots: list[Dot]  # each day's own lift
    left: int = _LEFT
    right: int = _RIGHT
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


def interval_bar(figures: GroupFigures, reach: float) -> IntervalBar | None:
    """Lays out a lift's bar. Zero is in the middle, and either end is `reach` away."""
    if figures["lift"] is None or figures["lift_interval"] is None:
        return None

    def x(lift: float) -> float:
        return _BAR_WIDTH / 2 + lift / reach * (_BAR_WIDTH / 2 - 3)

    left, right = map(x, figures["lift_interval"])
    return IntervalBar(round(left, 1), round(max(right - left, 1.0), 1), round(x(figures["lift"]), 1))


def _effect_over_time(days: Sequence[DayResult], metric: str, group: str) -> EffectChart | None:
    lifts, lows, highs = dict[int, float](), dict[int, float](), dict[int, float]()  # by the day's index
    for at, day in enumerate(days):
        so_far = day["so_far"]["metrics"][metric][group]
        if so_far["lift"] is not None and so_far["lift_interval"] is not None:
            lifts[at] = so_far["lift"]
            lows[at], highs[at] = so_far["lift_interval"]
    if not lifts:
        return None
    # The first days' intervals can be so wide that they would flatten the rest. They may run off the chart.
    later = list(lifts)[len(lifts) // 4 :]
    reach = _round_reach(1.2 * end for at in later for end in (lows[at], highs[at]))

    def x(at: int) -> float:
        share = at / (len(days) - 1) if len(days) > 1 else 0.5
        return round(_LEFT + (_RIGHT - _LEFT) * share, 1)

    def y(lift: float) -> float:
        share = max(min(lift / reach, 1), -1)
        return round((_TOP + _BOTTOM) / 2 - share * (_BOTTOM - _TOP) / 2, 1)

    def points(by_day: Iterable[tuple[int, float]]) -> str:
        return " ".join(f"{x(at)},{y(lift)}" for at, lift in by_day)

    dots = []
    for at, day in enumerate(days):
        lift = day["that_day"]["metrics"][metric][group]["lift"]
        if lift is not None:
            dots.append(Dot(day["date"], lift, x(at), y(lift)))
    return EffectChart(
        title=f"{metric}, {group}",
        first_date=days[0]["date"],
        last_date=days[-1]["date"],
        levels=[Level(lift, y(lift)) for lift in (-reach, 0, reach)],
        line=points(lifts.items()),
        band=points([*lows.items(), *reversed(highs.items())]),
        dots=dots,
    )


def effects_over_time(experiment: ExperimentResult) -> list[EffectChart]:
    """A chart for each metric and treated group whose lift has an interval on some day."""
    charts = []
    for metric in experiment["metrics"]:
        for group in experiment["verdicts"]:
            if chart := _effect_over_time(experiment.get("days", []), metric, group):
                charts.append(chart)
    return charts
