"""From a history, a profile and a limit to the day on which memory runs out."""

from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np

from shoal.capacity import shoal_model
from shoal.capacity.growth import COMPOUND, FLAT, Growth
from shoal.capacity.heap import fit_heap
from shoal.capacity.history import Floats, History, to_date
from shoal.capacity.profiles import Profile
from shoal.capacity.what_if import NewTables, RetentionChange
from shoal.editlog.errors import InputError

MIN_DAY_COUNT, MIN_SPAN_DAYS = 7, 13
HORIZON_DAYS = 50 * 365  # beyond this is never
INTERVAL = (0.05, 0.95)
_DRAW_COUNT = 2000
_STALE_DAYS = 7
_EVERY_DAY = np.arange(HORIZON_DAYS + 1.0)
_SOME_DAYS = np.append(np.arange(500.0), np.geomspace(500, HORIZON_DAYS, 300).round())


@dataclass
class Forecast:
    summary: dict[str, Any]  # the JSON
    limit_bytes: float
    past_days: Floats  # since 1970
    past_bytes: Floats
    future_days: Floats
    future_bytes: Floats  # rows: the band's lower edge, the expected, the upper edge, the expected during a checkpoint


def _first_day(memory: Floats, limit_bytes: float) -> float:
    [reached] = np.nonzero(memory >= limit_bytes * (1 - 1e-9))
    return float(reached[0]) if len(reached) else np.inf


def _crossings(memory: Floats, limit_bytes: float) -> Floats:
    """For each row, the day on which it reaches the limit, interpolated between those of `_SOME_DAYS`."""
    is_reached = memory >= limit_bytes * (1 - 1e-9)
    after = is_reached.argmax(axis=1)
    rows, before = np.arange(len(memory)), np.maximum(after - 1, 0)
    share = (limit_bytes - memory[rows, before]) / np.maximum(memory[rows, after] - memory[rows, before], 1e-9)
    days = _SOME_DAYS[before] + np.ceil(np.clip(share, 1e-9, 1) * (_SOME_DAYS[after] - _SOME_DAYS[before]))
    return np.where(is_reached[rows, after], days, np.inf)


def _require_enough(history: History, days: Floats) -> None:
    span = int(np.ptp(days)) if len(days) else 0
    if len(days) < MIN_DAY_COUNT or span < MIN_SPAN_DAYS:
        raise InputError(
            f"{history.name} is too short for a forecast: it has counts for {len(days)} days. "
            f"That needs at least {MIN_DAY_COUNT} days over two weeks, and three weeks to see a weekly rhythm. "
            "Meanwhile, `shoal capacity fit` says how many tablets fit in a limit."
        )


def _warnings(summary: dict[str, Any], days: Floats, days_left: float, today: date) -> list[str]:
    warnings = []
    if (age := (today - to_date(days[-1])).days) > _STALE_DAYS:
        warnings.append(f"The history ends on {to_date(days[-1])}, {age} days ago. Is it still being sampled?")
    if np.isfinite(days_left) and days_left > 4 * (span := days[-1] - days[0]):
        warnings.append(
            f"The date is {days_left / span:.0f} times as far away as the history is long. Growth may change."
        )
    if summary["peak_bytes_now"] >= summary["memory_limit"] > summary["bytes_now"]:
        warnings.append("A checkpoint may already need more memory than the limit.")
    return warnings


def make_forecast(
    history: History,
    profile: Profile,
    limit_bytes: float,
    today: date,
    new_tables: NewTables | None = None,
    retention: RetentionChange | None = None,
) -> Forecast:
    days, counts = history.daily()
    _require_enough(history, days)
    rng, growth = np.random.default_rng(0), Growth(days, counts)
    lines = np.array([[profile.base_bytes, profile.bytes_per_tablet]])
    notes = list(history.notes)
    if history.heap_bytes is not None:
        order = np.argsort(history.times, kind="stable")
        if fitted := fit_heap(history.tablets[order], history.heap_bytes[order], profile, rng):
            profile, lines = fitted
        else:
            notes.append("There are too few samples of the heap to fit it, so the profile is used.")

    def memory(futures: Floats, ahead: Floats, line: Floats, *, is_peak: bool = False) -> Floats:
        if retention is not None:
            futures = retention.apply(futures, ahead, days - days[-1], counts)
        base, per_tablet = line[:, :1], line[:, 1:]
        held = futures * per_tablet
        if new_tables is not None:
            partitions = new_tables.count * new_tables.partitions_after(ahead)
            shape = shoal_model.Shape(0, 1, new_tables.buckets, 1)
            own = shape.array_bytes * partitions + new_tables.count * shoal_model.TABLE_BYTES
            held = held + (
                own * shoal_model.PAGE_OVERHEAD
                if profile.name == "shoal"
                else partitions * new_tables.buckets * per_tablet
            )
        return np.asarray(base + held * (profile.checkpoint_factor if is_peak else 1))

    def iso(ahead: float) -> str | None:
        return to_date(days[-1] + ahead).isoformat() if np.isfinite(ahead) else None

    expected = growth.expected(_EVERY_DAY)[None]
    expected[0, 0] = counts[-1]
    draws, drawn_lines = growth.draw(_SOME_DAYS, _DRAW_COUNT, rng), rng.choice(lines, _DRAW_COUNT)
    best_line = np.array([[profile.base_bytes, profile.bytes_per_tablet]])
    summary: dict[str, Any] = {"tablets_now": round(counts[-1]), "bytes_per_tablet": profile.bytes_per_tablet}
    paths, days_left, band = [], [], np.zeros(0)
    for prefix, is_peak in (("", False), ("peak_", True)):
        paths.append(memory(expected, _EVERY_DAY, best_line, is_peak=is_peak)[0])
        days_left.append(left := _first_day(paths[-1], limit_bytes))
        drawn = memory(draws, _SOME_DAYS, drawn_lines, is_peak=is_peak)
        band = band if is_peak else np.quantile(drawn, INTERVAL, axis=0)
        earliest, latest = np.quantile(_crossings(drawn, limit_bytes), INTERVAL, method="nearest")
        summary[f"{prefix}limit_date"] = iso(left)
        summary[f"{prefix}limit_date_interval"] = [iso(min(earliest, left)), iso(max(latest, left))]
        summary[f"{prefix}bytes_now"] = round(profile.memory_bytes(counts[-1], is_peak=is_peak))
        summary[f"{prefix}tablets_at_limit"] = profile.tablets_in(limit_bytes, is_peak=is_peak)

    slope, is_compound = float(growth.trend.slope), growth.model == COMPOUND
    notes += [
        f"A one-off change of {size:+,.0f} tablets on {to_date(day)} is left out of the trend."
        for day, size in growth.steps
    ]
    if growth.bend_day is not None:
        change = "levelled off" if growth.model == FLAT else "changed its pace"
        notes.append(f"Growth {change} around {to_date(growth.bend_day)}, so only the days since then are used.")
    summary |= {
        "memory_limit": round(limit_bytes),
        "base_bytes": round(profile.base_bytes),
        "profile": profile.name,
        "source": profile.source,
        "model": growth.model,
        "tablets_per_day": float(np.expm1(slope) * counts[-1]) if is_compound else slope,
        "growth_per_day": float(np.expm1(slope)) if is_compound else None,
        "backtest_error": growth.backtest,
        "history": {"first": to_date(days[0]).isoformat(), "last": iso(0), "days": len(days)},
        "what_if": [change.describe() for change in (new_tables, retention) if change],
        "top_growers": history.top_growers(),
        "notes": notes,
    }
    summary["warnings"] = _warnings(summary, days, days_left[0], today)

    span = days[-1] - days[0]
    shown_days = min(max(1.3 * days_left[0], span / 3), 3650) if np.isfinite(days_left[0]) else span
    ahead = np.unique(np.linspace(0, shown_days, 200).round())
    week = np.maximum(ahead.astype(int) - np.arange(7)[:, None], 0)  # lines are drawn through each week's top
    edges = [np.interp(_EVERY_DAY, _SOME_DAYS, edge) for edge in band]
    low, high, steady, peak = (path[week].max(axis=0) for path in (*edges, *paths))
    past_bytes = profile.base_bytes + profile.bytes_per_tablet * counts
    return Forecast(summary, limit_bytes, days, past_bytes, days[-1] + ahead, np.stack([low, steady, high, peak]))
