"""A forecast in words, and as a chart for a terminal."""

import numpy as np

from shoal.capacity.forecast import Forecast, LimitDates, Summary
from shoal.capacity.growth import FLAT, LINEAR
from shoal.capacity.history import Floats, Grower, to_date
from shoal.capacity.units import format_bytes

_WIDTH, _HEIGHT = 66, 14


def _describe_date(summary: Summary, dates: LimitDates, *, is_peak: bool) -> tuple[str, str]:
    """When the limit is reached, and the interval around that."""
    day = dates["peak_limit_date"] if is_peak else dates["limit_date"]
    earliest, latest = dates["peak_limit_date_interval"] if is_peak else dates["limit_date_interval"]
    if day is None:
        return "not at this rate", f"at the earliest {earliest}" if earliest else "not within 50 years"
    if day != summary["history"]["last"]:
        return day, f"90% interval: {earliest} to {latest or 'never'}"
    if summary["peak_bytes_now" if is_peak else "bytes_now"] < summary["memory_limit"]:
        return "at once", "as soon as the change is made"
    return "already reached", f"as of {day}"


def scenarios(summary: Summary) -> dict[str, list[tuple[str, str, str]]]:
    """For things as they are, and for any what-if, each by its name: a state, its date, and the interval."""
    named: dict[str, LimitDates] = {"": summary}
    if unchanged := summary["without_what_if"]:
        named = {"As things are": unchanged, f"With {' and '.join(summary['what_if'])}": summary}
    states = {"in steady running": False, "during a checkpoint": True}
    return {
        name: [(state, *_describe_date(summary, dates, is_peak=is_peak)) for state, is_peak in states.items()]
        for name, dates in named.items()
    }


def growth_heading(summary: Summary) -> str:
    return f"a day, over {summary['growth_days']} days"


def growth_rate(grower: Grower) -> str:
    rate = f"{grower['tablets_per_day']:+,.1f}"
    return f"about {rate}" if grower.get("is_estimate") else rate


def facts(summary: Summary) -> list[tuple[str, str]]:
    rate = f"{summary['tablets_per_day']:+,.0f} tablets a day"
    if summary["model"] == FLAT:
        growth = "none that stands out from the noise"
    elif summary["model"] == LINEAR:
        growth = f"linear, {rate}"
    else:
        growth = f"compound, {summary['growth_per_day']:+.3%} a day, now {rate}"
    errors = ", ".join(f"{model} {error:.2%}" for model, error in summary["backtest_error"].items())
    history = summary["history"]
    base = f", on a base of {format_bytes(summary['base_bytes'])}" if summary["base_bytes"] else ""
    return [
        ("Now", f"{summary['tablets_now']:,} tablets, {format_bytes(summary['bytes_now'])}"),
        ("Growth", growth),
        ("Backtest error", errors),
        ("Memory", f"{format_bytes(summary['bytes_per_tablet'])} a tablet{base}"),
        ("Source", summary["source"]),
        (
            "Room for",
            f"{summary['tablets_at_limit']:,} tablets; {summary['peak_tablets_at_limit']:,} during a checkpoint",
        ),
        ("History", f"{history['days']:,} days, {history['first']} to {history['last']}"),
        *(("What if", change) for change in summary["what_if"]),
    ]


def chart_top(forecast: Forecast) -> float:
    """The limit is shown unless it would flatten everything else."""
    unchanged = 0 if forecast.unchanged_bytes is None else float(forecast.unchanged_bytes.max())
    expected = max(float(forecast.future_bytes[1].max()), unchanged)
    begun = max(float(forecast.past_bytes.max()), float(forecast.future_bytes[1][0]))  # A what-if may start high.
    highest = max(begun, min(expected, 1.15 * forecast.limit_bytes))
    return max(highest, forecast.limit_bytes) * 1.08 if forecast.limit_bytes < 20 * highest else highest * 1.3


def terminal_chart(forecast: Forecast) -> list[str]:
    """The chart is plain ASCII, so that it survives being mailed by cron."""
    top = chart_top(forecast)
    days = np.linspace(forecast.past_days[0], forecast.future_days[-1], _WIDTH)
    grid = np.full((_HEIGHT, _WIDTH), " ")
    is_past = days <= forecast.past_days[-1]
    rows = np.arange(_HEIGHT)[:, None]

    def row_of(values: Floats | float) -> Floats:
        return np.asarray(np.round(values / top * (_HEIGHT - 1)))

    low, steady, high, peak = (row_of(np.interp(days, forecast.future_days, each)) for each in forecast.future_bytes)
    grid[(rows == row_of(forecast.limit_bytes)) & np.ones(_WIDTH, bool)] = "-"
    grid[(rows == peak) & ~is_past] = "^"
    grid[(rows >= low) & (rows <= high) & ~is_past] = ":"
    grid[(rows == steady) & ~is_past] = "*"
    grid[(rows == row_of(np.interp(days, forecast.past_days, forecast.past_bytes))) & is_past] = "#"
    labels = {0: "0", _HEIGHT // 2: format_bytes(top * (_HEIGHT // 2) / (_HEIGHT - 1)), _HEIGHT - 1: format_bytes(top)}
    labels[int(row_of(forecast.limit_bytes))] = format_bytes(forecast.limit_bytes)
    lines = [f"{labels.get(row, ''):>10} |{''.join(grid[row])}".rstrip() for row in reversed(range(_HEIGHT))]
    first = to_date(days[0]).isoformat()
    last = to_date(days[-1]).isoformat()
    return [
        *lines,
        f"{'':10} +{'-' * _WIDTH}",
        f"{'':12}{first}{last:>{_WIDTH - len(first)}}",
        f"{'':12}# history  * forecast  : 90% band  ^ in a checkpoint  - limit",
    ]
