"""A forecast as one HTML page. This works out its chart, and shoal/pages/templates/forecast.html draws it."""

from typing import NamedTuple

import numpy as np

from shoal.capacity import readout
from shoal.capacity.forecast import Forecast
from shoal.capacity.history import Floats, to_date
from shoal.capacity.units import format_bytes
from shoal.pages.render import Frame, render

_LEFT, _TOP = 62, 14
# A chart is drawn twice, since text that is scaled down to a phone cannot be read. Each has a width, height and dates.
_SIZES = {"wide": (900, 330, 5), "narrow": (350, 230, 2)}


class _Tick(NamedTuple):
    position: float
    label: str


class _Chart(NamedTuple):
    size_ticks: list[_Tick]
    date_ticks: list[_Tick]
    band: str  # the points around the 90% band
    lines: dict[str, str]  # the points of each line, by its class in the style sheet
    limit_y: float
    right: int
    bottom: int
    left: int = _LEFT
    top: int = _TOP


def _chart(forecast: Forecast, width: int, bottom: int, date_count: int) -> _Chart:
    top, right = readout.chart_top(forecast), width - 10
    first = forecast.past_days[0]
    last = forecast.future_days[-1]

    def x(day: float) -> float:
        return round(float(_LEFT + (day - first) / (last - first) * (right - _LEFT)), 1)

    def y(size: float) -> float:
        # What is far above the chart is clipped anyway, and compound growth would give huge coordinates.
        return round(float(bottom - min(size / top, 3) * (bottom - _TOP)), 1)

    def points(days: Floats, sizes: Floats) -> str:
        return " ".join(f"{x(day)},{y(size)}" for day, size in zip(days, sizes, strict=True))

    magnitude = 10 ** np.floor(np.log10(top / 4))
    step = next(each * magnitude for each in (1, 2, 5, 10) if top / (each * magnitude) <= 6)
    days = forecast.future_days
    low, steady, high, peak = forecast.future_bytes
    return _Chart(
        size_ticks=[_Tick(y(size), format_bytes(size)) for size in np.arange(0, top, step).tolist()],
        date_ticks=[_Tick(x(day), to_date(day).isoformat()) for day in np.linspace(first, last, date_count).tolist()],
        band=f"{points(days, low)} {points(days[::-1], high[::-1])}",
        lines={
            "history": points(forecast.past_days, forecast.past_bytes),
            "peak": points(days, peak),
            **({} if forecast.unchanged_bytes is None else {"unchanged": points(days, forecast.unchanged_bytes)}),
            "expected": points(days, steady),
        },
        limit_y=y(forecast.limit_bytes),
        right=right,
        bottom=bottom,
    )


def render_page(forecast: Forecast, name: str, frame: Frame | None = None) -> str:
    summary = forecast.summary
    return render(
        "forecast.html",
        frame=frame,
        name=name,
        summary=summary,
        limit=format_bytes(forecast.limit_bytes),
        charts={kind: _chart(forecast, *size) for kind, size in _SIZES.items()},
        is_peak_shown=forecast.future_bytes[3].min() < readout.chart_top(forecast),
        readout=readout,
    )
