"""From a history, a profile and a limit to the day on which memory runs out."""

from dataclasses import dataclass
from datetime import date
from typing import NamedTuple, TypedDict

import numpy as np

from shoal.capacity import shoal_model
from shoal.capacity.growth import COMPOUND, FLAT, Growth
from shoal.capacity.heap import fit_heap
from shoal.capacity.history import Floats, Grower, SampleHistory, to_date
from shoal.capacity.profiles import Profile
from shoal.capacity.units import format_bytes
from shoal.capacity.what_if import NewTables, RetentionChange
from shoal.editlog.errors import InputError

MIN_DAY_COUNT, MIN_SPAN_DAYS = 7, 13
HORIZON_DAYS = 50 * 365  # beyond this is never
INTERVAL = (0.05, 0.95)
_DRAW_COUNT = 2000
_STALE_DAYS = 7
_EVERY_DAY = np.arange(HORIZON_DAYS + 1.0)
_SOME_DAYS = np.append(np.arange(500.0), np.geomspace(500, HORIZON_DAYS, 300).round())


class HistorySpan(TypedDict):
    first: str
    last: str
    days: int


class LimitDates(TypedDict):
    """A date of None lies beyond the horizon."""

    limit_date: str | None
    limit_date_interval: list[str | None]
    peak_limit_date: str | None
    peak_limit_date_interval: list[str | None]


class Summary(LimitDates):
    """A forecast as JSON, which docs/capacity.md describes."""

    tablets_now: int
    bytes_per_tablet: float
    bytes_now: int
    tablets_at_limit: int
    peak_bytes_now: int
    peak_tablets_at_limit: int
    memory_limit: int
    base_bytes: int
    profile: str
    source: str
    model: str
    tablets_per_day: float
    growth_per_day: float | None
    backtest_error: dict[str, float]  # by model
    history: HistorySpan
    what_if: list[str]
    without_what_if: LimitDates | None
    top_growers: list[Grower]
    growth_days: int | None  # over which those are compared
    notes: list[str]
    warnings: list[str]


class _Outlook(NamedTuple):
    """The future in steady running, or during a checkpoint. Days count from the last of the history."""

    expected_bytes: Floats  # on each of _EVERY_DAY
    drawn_bytes: Floats  # a row for each possible future, on each of _SOME_DAYS
    days_left: float
    days_left_interval: tuple[float, float]


@dataclass
class Forecast:
    summary: Summary
    limit_bytes: float
    past_days: Floats  # since 1970
    past_bytes: Floats
    future_days: Floats
    future_bytes: Floats  # rows: the band's lower edge, the expected, the upper edge, the expected during a checkpoint
    unchanged_bytes: Floats | None  # the expected without the what-if, if there is one


def _first_day(memory: Floats, limit_bytes: float) -> float:
    [reached] = np.nonzero(memory >= limit_bytes * (1 - 1e-9))
    return float(reached[0]) if len(reached) else np.inf


def _crossings(memory: Floats, limit_bytes: float) -> Floats:
    """For each row, the day on which it reaches the limit, interpolated between those of `_SOME_DAYS`."""
    is_reached = memory >= limit_bytes * (1 - 1e-9)
    after = is_reached.argmax(axis=1)
    rows = np.arange(len(memory))
    before = np.maximum(after - 1, 0)
    share = (limit_bytes - memory[rows, before]) / np.maximum(memory[rows, after] - memory[rows, before], 1e-9)
    days = _SOME_DAYS[before] + np.ceil(np.clip(share, 1e-9, 1) * (_SOME_DAYS[after] - _SOME_DAYS[before]))
    return np.where(is_reached[rows, after], days, np.inf)


def _require_enough(history: SampleHistory, days: Floats) -> None:
    span = int(np.ptp(days)) if len(days) else 0
    if len(days) < MIN_DAY_COUNT or span < MIN_SPAN_DAYS:
        raise InputError(
            f"{history.name} is too short for a forecast: it has counts for {len(days)} days. "
            f"That needs at least {MIN_DAY_COUNT} days over two weeks, and three weeks to see a weekly rhythm. "
            "Meanwhile, `shoal capacity fit` says how many tablets fit in a limit."
        )


def _warnings(summary: Summary, days: Floats, days_left: float, today: date) -> list[str]:
    warnings = []
    if (age := (today - to_date(days[-1])).days) > _STALE_DAYS:
        warnings.append(f"The history ends on {to_date(days[-1])}, {age} days ago. Is it still being sampled?")
    if np.isfinite(days_left) and days_left > 4 * (span := days[-1] - days[0]):
        warnings.append(
            f"The date is {days_left / span:.0f} times as far away as the history is long. Growth may change."
        )
    if summary["bytes_now"] >= summary["memory_limit"]:
        sizes = f"{format_bytes(summary['bytes_now'])}, and its limit is {format_bytes(summary['memory_limit'])}"
        warnings.insert(0, f"The frontend is past its limit now: it needs {sizes}.")
    elif summary["peak_bytes_now"] >= summary["memory_limit"]:
        warnings.append("A checkpoint may already need more memory than the limit.")
    return warnings


def make_forecast(
    history: SampleHistory,
    profile: Profile,
    limit_bytes: float,
    today: date,
    new_tables: NewTables | None = None,
    retention: RetentionChange | None = None,
) -> Forecast:
    days, counts = history.daily()
    _require_enough(history, days)
    rng = np.random.default_rng(0)
    growth = Growth(days, counts)
    lines = np.array([[profile.base_bytes, profile.bytes_per_tablet]])
    notes = list(history.notes)
    if history.heap_bytes is not None:
        order = np.argsort(history.times, kind="stable")
        if fitted := fit_heap(history.tablets[order], history.heap_bytes[order], profile, rng):
            profile, lines = fitted
        else:
            notes.append("There are too few samples of the heap to fit it, so the profile is used.")

    def memory(futures: Floats, ahead: Floats, line: Floats, *, is_peak: bool, is_changed: bool) -> Floats:
        if retention is not None and is_changed:
            futures = retention.apply(futures, ahead, days - days[-1], counts)
        base, per_tablet = line[:, :1], line[:, 1:]
        held = futures * per_tablet
        if new_tables is not None and is_changed:
            partitions = new_tables.count * new_tables.partitions_after(ahead)
            if profile.name == "shoal":
                partition = shoal_model.Shape(tables=0, partitions=1, tablets=new_tables.buckets, files=1)
                array_bytes = partition.array_bytes * partitions + new_tables.count * shoal_model.TABLE_BYTES
                held = held + array_bytes * shoal_model.PAGE_OVERHEAD
            else:
                held = held + partitions * new_tables.buckets * per_tablet
        return np.asarray(base + held * (profile.checkpoint_factor if is_peak else 1))

    def iso(ahead: float) -> str | None:
        return to_date(days[-1] + ahead).isoformat() if np.isfinite(ahead) else None

    expected = growth.expected(_EVERY_DAY)[None]
    expected[0, 0] = counts[-1]
    draws = growth.draw(_SOME_DAYS, _DRAW_COUNT, rng)
    drawn_lines = rng.choice(lines, _DRAW_COUNT)
    best_line = np.array([[profile.base_bytes, profile.bytes_per_tablet]])

    def outlook(*, is_peak: bool, is_changed: bool = True) -> _Outlook:
        expected_bytes = memory(expected, _EVERY_DAY, best_line, is_peak=is_peak, is_changed=is_changed)[0]
        drawn_bytes = memory(draws, _SOME_DAYS, drawn_lines, is_peak=is_peak, is_changed=is_changed)
        days_left = _first_day(expected_bytes, limit_bytes)
        earliest, latest = np.quantile(_crossings(drawn_bytes, limit_bytes), INTERVAL, method="nearest")
        return _Outlook(expected_bytes, drawn_bytes, days_left, (min(earliest, days_left), max(latest, days_left)))

    def limit_dates(steady: _Outlook, peak: _Outlook) -> LimitDates:
        return {
            "limit_date": iso(steady.days_left),
            "limit_date_interval": list(map(iso, steady.days_left_interval)),
            "peak_limit_date": iso(peak.days_left),
            "peak_limit_date_interval": list(map(iso, peak.days_left_interval)),
        }

    steady, peak = outlook(is_peak=False), outlook(is_peak=True)
    unchanged = [outlook(is_peak=each, is_changed=False) for each in (False, True)] if new_tables or retention else None
    slope = float(growth.trend.slope)
    is_compound = growth.model == COMPOUND
    notes += [
        f"A one-off change of {size:+,.0f} tablets on {to_date(day)} is left out of the trend."
        for day, size in growth.steps
    ]
    if growth.bend_day is not None:
        change = "levelled off" if growth.model == FLAT else "changed its pace"
        notes.append(f"Growth {change} around {to_date(growth.bend_day)}, so only the days since then are used.")
    growers, growth_days = history.top_growers()
    summary: Summary = {
        "tablets_now": round(counts[-1]),
        "bytes_per_tablet": profile.bytes_per_tablet,
        **limit_dates(steady, peak),
        "bytes_now": round(profile.memory_bytes(counts[-1])),
        "tablets_at_limit": profile.tablets_in(limit_bytes),
        "peak_bytes_now": round(profile.memory_bytes(counts[-1], is_peak=True)),
        "peak_tablets_at_limit": profile.tablets_in(limit_bytes, is_peak=True),
        "memory_limit": round(limit_bytes),
        "base_bytes": round(profile.base_bytes),
        "profile": profile.name,
        "source": profile.source,
        "model": growth.model,
        "tablets_per_day": float(np.expm1(slope) * counts[-1]) if is_compound else slope,
        "growth_per_day": float(np.expm1(slope)) if is_compound else None,
        "backtest_error": growth.backtest,
        "history": {"first": to_date(days[0]).isoformat(), "last": to_date(days[-1]).isoformat(), "days": len(days)},
        "what_if": [change.describe() for change in (new_tables, retention) if change],
        "without_what_if": limit_dates(*unchanged) if unchanged else None,
        "top_growers": growers,
        "growth_days": growth_days,
        "notes": notes,
        "warnings": [],
    }
    summary["warnings"] += _warnings(summary, days, steady.days_left, today)
    past_bytes = profile.base_bytes + profile.bytes_per_tablet * counts
    ahead, future_bytes = _chart_lines(steady, peak, unchanged[0] if unchanged else steady, days[-1] - days[0])
    unchanged_bytes = future_bytes[-1] if unchanged else None
    return Forecast(summary, limit_bytes, days, past_bytes, days[-1] + ahead, future_bytes[:-1], unchanged_bytes)


def _chart_lines(steady: _Outlook, peak: _Outlook, unchanged: _Outlook, history_days: float) -> tuple[Floats, Floats]:
    """The days ahead that a chart shows, and on those the rows of `Forecast.future_bytes`, and the unchanged line."""
    shown_days = history_days
    if reached := [each.days_left for each in (steady, unchanged) if np.isfinite(each.days_left)]:
        shown_days = min(max(1.3 * max(reached), history_days / 3), 3650)
    ahead = np.unique(np.linspace(0, shown_days, 200).round())
    low, high = (np.interp(_EVERY_DAY, _SOME_DAYS, edge) for edge in np.quantile(steady.drawn_bytes, INTERVAL, axis=0))
    # A line is drawn through the top of each week, since the busiest day is the first to reach the limit.
    week = np.maximum(ahead.astype(int) - np.arange(7)[:, None], 0)
    lines = low, steady.expected_bytes, high, peak.expected_bytes, unchanged.expected_bytes
    return ahead, np.stack([line[week].max(axis=0) for line in lines])
