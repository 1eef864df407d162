"""How far in time the events reach. A few rows with a wrong date do not say that the days up to them were recorded."""

from collections import Counter

import numpy as np

_FAR_DAYS, _REMOTE_DAYS = 30, 365
_STRAY_SHARE = 0.05  # Late rows are strays below this share of the rows before them, or of a day's.
_TELLING_ROWS = 15  # had the log gone on, this many would have fallen in the gap
_LONE_ROW_LEVEL = 100  # after days of this many rows, a day with one has not been recorded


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
