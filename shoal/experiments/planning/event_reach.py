"""How far in time the events reach. A few rows with a wrong date do not say that the days up to them were recorded."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from shoal.experiments.colocation.relations import Colocated, Relation
from shoal.experiments.inputs.sides import Roles
from shoal.experiments.planning.timeline import Timeline
from shoal.experiments.spec.clocks import SourceClock, TimeColumn
from shoal.types.dtypes import DAY_MICROSECONDS

_FAR_DAYS, _REMOTE_DAYS = 30, 365
_STRAY_SHARE = 0.05  # Late rows are strays below this share of the rows before them, or of a day's.
_TELLING_ROWS = 15  # had the log gone on, this many would have fallen in the gap
_LONE_ROW_LEVEL = 100  # after days of this many rows, a day with one has not been recorded
_SAMPLED_ROWS = 1_000_000  # No more samples are read once there are this many rows.
_RATE_DAYS = 7
_EVENING_HOURS = 4


def last_recorded_day(rows_by_day: Counter[int]) -> int:
    """The last day with rows, unless those after some day are few and stand apart."""
    days = np.array(sorted(rows_by_day))
    counts = np.array([rows_by_day[day] for day in days.tolist()])
    gaps, before = np.diff(days) - 1, counts.cumsum()[:-1]
    after = counts.sum() - before
    peaks = np.maximum.accumulate(counts[::-1])[::-1][1:]
    levels = np.minimum.reduce([counts[np.maximum(np.arange(len(gaps)) - back, 0)] for back in range(3)])

    is_far = (gaps > np.maximum(_FAR_DAYS, np.arange(len(gaps)))) & (after <= np.maximum(2, _STRAY_SHARE * before))
    is_far |= (gaps > _REMOTE_DAYS) & (2 * after <= before)
    is_thin = (gaps * levels >= _TELLING_ROWS) & (peaks <= np.maximum(1, _STRAY_SHARE * levels))
    is_lone = (peaks == 1) & (levels >= _LONE_ROW_LEVEL)
    [ends] = np.nonzero((is_far | is_thin | is_lone) & (after <= before))
    return int(days[ends[0] if len(ends) else -1])


def _rows_by_day(relation: Relation, time: TimeColumn) -> Counter[int]:
    """Counts the events of each day. A chunk that is all of one day is not read."""
    counts = Counter[int]()
    for chunks in relation.latest_samples(time.column):
        for chunk in chunks:
            low, high, null_count, row_count = chunk.range(time.column)
            first, last = time.bounds(low, high, DAY_MICROSECONDS)
            if first == last:
                counts[first] += row_count - null_count
                continue
            days, own = np.unique(time.read_ticks(chunk, DAY_MICROSECONDS), return_counts=True)
            counts.update(dict(zip(days.tolist(), own.tolist(), strict=True)))
        if counts.total() >= _SAMPLED_ROWS:
            break
    return +counts


def _daily_rate(rows_by_day: Counter[int], last: int) -> float:
    return sum(rows_by_day[last - back] for back in range(_RATE_DAYS)) / _RATE_DAYS


def _has_stopped(rows_by_day: Counter[int], last: int, latest: float) -> bool:
    """Whether a source would have had events by the latest day, had it gone on. A rare one need not have."""
    return _daily_rate(rows_by_day, last) * (latest - last) >= _TELLING_ROWS


def _is_cut_short(relation: Relation, clock: SourceClock, rows_by_day: Counter[int], last: int) -> bool:
    """Whether the last day looks as if the events were exported in the middle of it."""
    if clock.time is None or clock.time.has_only_dates or rows_by_day[last - 1] < 2 * _TELLING_ROWS:
        return False
    largest = relation.extreme(clock.time.column, is_largest=True)
    evening = clock.start_of(last + 1) - _EVENING_HOURS * DAY_MICROSECONDS // 24
    return 2 * rows_by_day[last] < rows_by_day[last - 1] and clock.time.bounds(largest, largest, 1)[1] < evening


def _is_asked_for(day: int, clock: SourceClock, timeline: Timeline, roles: Roles) -> bool:
    if clock.last_day is not None and day > clock.last_day:
        return False
    return timeline.start_of(day) < timeline.dates_of(roles.span).end


def with_recorded_days(
    timeline: Timeline, tables: Colocated, roles: Roles, used: Sequence[int], *, has_windows: bool
) -> Timeline:
    """Gives each source the last day on which it was recorded. Warns if that is in doubt for one that is `used`."""
    clocks = list(timeline.clocks)
    counted = {at: _rows_by_day(tables.sources[at], clock.time) for at, clock in enumerate(clocks) if clock.time}
    lasts = {at: last_recorded_day(rows_by_day) for at, rows_by_day in counted.items() if rows_by_day}
    latest = max((last for at, last in lasts.items() if at in used), default=0)
    # The same, but a day with only some of the usual rows counts in part, as when an export spills past midnight.
    reached = max(
        (
            last - 1 + min(counted[at][last] / _daily_rate(counted[at], last), 1)
            for at, last in lasts.items()
            if at in used
        ),
        default=0,
    )
    for at, last in lasts.items():
        clock, rows_by_day = clocks[at], counted[at]
        events, day = roles.events_of(roles.sources[at]), timeline.name_day(last)
        if last < max(rows_by_day):
            strays = f"not on {timeline.name_day(max(rows_by_day))}, as the later ones are few and stand apart"
            roles.guesses.append(f"{events} end on {day}, {strays}")
        is_rare = last < latest and not _has_stopped(rows_by_day, last, latest)
        clocks[at] = clock._replace(recorded_day=latest if is_rare else last)
        if at not in used:
            continue
        if _has_stopped(rows_by_day, last, reached) and _is_asked_for(last + 1, clock, timeline, roles):
            roles.warnings.append(
                f"T{events[1:]} end on {day}, but others go on to {timeline.name_day(latest)}. Load the days between, "
                f"or say --to {day}."
            )
        elif (
            has_windows
            and _is_asked_for(last, clock, timeline, roles)
            and _is_cut_short(tables.sources[at], clock, rows_by_day, last)
        ):
            roles.warnings.append(
                f"T{events[1:]} stop early on {day}, and windows that end that day are taken as complete. If it is "
                f"not whole, say --to {timeline.name_day(last - 1)}."
            )
    return timeline._replace(clocks=tuple(clocks))
