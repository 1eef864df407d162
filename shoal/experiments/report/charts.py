"""The page's two pictures, as inline SVG: an interval beside zero, and an effect over the days."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

_BAR_WIDTH = 170
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 322, 8, 122


def round_reach(values: Iterable[float]) -> float:
    """A round number that is at least as far from zero as any of these."""
    largest = max(map(abs, values), default=0) or 0.01
    magnitude = 10.0 ** math.floor(math.log10(largest))
    return next(step * magnitude for step in (1, 1.5, 2, 3, 5, 7.5, 10, 20) if step * magnitude >= largest)


def interval_bar(figures: dict[str, Any], reach: float) -> str:
    """Zero is in the middle, and either end is `reach` away."""
    if not figures["lift_interval"]:
        return ""
    low, high, lift = (
        _BAR_WIDTH / 2 + each / reach * (_BAR_WIDTH / 2 - 3) for each in (*figures["lift_interval"], figures["lift"])
    )
    return (
        f'<svg class="bar {figures["verdict"]}" width="{_BAR_WIDTH}" height="20" aria-hidden="true">'
        f'<rect x="{low:.1f}" y="5" width="{max(high - low, 1):.1f}" height="10" rx="3"/>'
        f'<path class="zero" d="M{_BAR_WIDTH / 2} 0v20"/><circle cx="{lift:.1f}" cy="10" r="3"/></svg>'
    )


def effect_over_time(days: Sequence[dict[str, Any]], metric: str, group: str) -> str:
    """The lift so far, with its interval as a band, and each day's own lift as a dot."""
    so_far, that_day = ([day[view]["metrics"][metric][group] for day in days] for view in ("so_far", "that_day"))
    known = [(at, each["lift"], *each["lift_interval"]) for at, each in enumerate(so_far) if each["lift_interval"]]
    if not known:
        return ""
    # The first days' intervals can be so wide that they would flatten the rest. They may run off the chart.
    reach = round_reach(1.2 * end for _, _, *ends in known[len(known) // 4 :] for end in ends)

    def x(at: int) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (at / (len(days) - 1) if len(days) > 1 else 0.5)

    def y(lift: float) -> float:
        return (_TOP + _BOTTOM) / 2 - max(min(lift / reach, 1), -1) * (_BOTTOM - _TOP) / 2

    def points(field: int) -> list[str]:
        return [f"{x(int(each[0])):.1f},{y(each[field]):.1f}" for each in known]

    parts = [
        f'<path class="{"grid" if level else "zero"}" d="M{_LEFT} {y(level):.1f}H{_RIGHT}"/>'
        f'<text x="{_LEFT - 6}" y="{y(level) + 4:.1f}" text-anchor="end">{f"{100 * level:+g}%" if level else 0}</text>'
        for level in (-reach, 0, reach)
    ]
    parts.append(
        f'<polygon points="{" ".join(points(2) + points(3)[::-1])}"/><polyline points="{" ".join(points(1))}"/>'
    )
    parts += [
        f'<circle cx="{x(at):.1f}" cy="{y(each["lift"]):.1f}" r="2">'
        f"<title>{escape(days[at]['date'])}: {each['lift']:+.2%} that day</title></circle>"
        for at, each in enumerate(that_day)
        if each["lift"] is not None
    ]
    parts += [
        f'<text x="{at}" y="{_BOTTOM + 17}" text-anchor="{anchor}">{escape(day["date"])}</text>'
        for at, anchor, day in ((_LEFT, "start", days[0]), (_RIGHT, "end", days[-1]))
    ]
    title = escape(f"{metric}, {group}")
    return (
        f'<figure><figcaption>{title}</figcaption><svg class="days" viewBox="0 0 330 146" role="img" '
        f'aria-label="Lift of {title} by day">{"".join(parts)}</svg></figure>'
    )
