"""A forecast as one HTML page. This works out its chart, and shoal/pages/templates/forecast.html draws it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shoal.capacity.forecast import Forecast
from shoal.capacity.history import GROWTH_DAYS, Floats, to_date
from shoal.capacity.readout import chart_top, describe_date, facts
from shoal.capacity.units import format_bytes
from shoal.pages.render import Link, render

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 890, 14, 330


class _Tick(NamedTuple):
    position: float
    label: str


class _Chart(NamedTuple):
    size_ticks: list[_Tick]
    date_ticks: list[_Tick]
    band: str  # the points around the 90% band
    lines: dict[str, str]  # the points of each line, by its class in the style sheet
    limit_y: float
    left: int = _LEFT
    right: int = _RIGHT
    top: int = _TOP
    bottom: int = _BOTTOM


def _chart(forecast: Forecast) -> _Chart:
    top = chart_top(forecast)
    first = forecast.past_days[0]
    last = forecast.future_days[-1]

    def x(day: float) -> float:
        return round(float(_LEFT + (day - first) / (last - first) * (_RIGHT - _LEFT)), 1)

    def y(size: float) -> float:
        # What is far above the chart is clipped anyway, and compound growth would give huge coordinates.
        return round(float(_BOTTOM - min(size / top, 3) * (_BOTTOM - _TOP)), 1)

    def points(days: Floats, sizes: Floats) -> str:
        return " ".join(f"{x(day)},{y(size)}" for day, size in zip(days, sizes, strict=True))

    magnitude = 10 ** np.floor(np.log10(top / 4))
    step = next(each * magnitude for each in (1, 2, 5, 10) if top / (each * magnitude) <= 6)
    days = forecast.future_days
    low, steady, high, peak = forecast.future_bytes
    return _Chart(
        size_ticks=[_Tick(y(size), format_bytes(size)) for size in np.arange(0, top, step).tolist()],
        date_ticks=[_Tick(x(day), to_date(day).isoformat()) for day in np.linspace(first, last, 5).tolist()],
        band=f"{points(days, low)} {points(days[::-1], high[::-1])}",
        lines={
            "history": points(forecast.past_days, forecast.past_bytes),
            "peak": points(days, peak),
            "expected": points(days, steady),
        },
        limit_y=y(forecast.limit_bytes),
    )


def render_page(forecast: Forecast, name: str, navigation: Sequence[Link] = ()) -> str:
    summary = forecast.summary
    return render(
        "forecast.html",
        navigation=navigation,
        name=name,
        summary=summary,
        limit=format_bytes(forecast.limit_bytes),
        dates={
            "In steady running": describe_date(summary, is_peak=False),
            "During a checkpoint": describe_date(summary, is_peak=True),
        },
        chart=_chart(forecast),
        facts=facts(summary),
        growth_days=GROWTH_DAYS,
    )
