"""Finds the days on which an experiment's split changed, as when a treatment is ramped up.

Users who arrive later differ from earlier ones, and have had less time. If the groups take different shares of
them, only a comparison within each period of one split is of like with like.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
from scipy import special

from shoal.experiments.kernels import Floats

_FIRST_CHANGE_P = 0.001
_FURTHER_CHANGE_P = 0.01  # once a split is known to change, missing a step costs more than seeing one too many


class Arrival(NamedTuple):
    experiment: str | None
    group: str
    day: int  # of assignment


class Period(NamedTuple):
    first_day: int
    last_day: int


def _log_likelihood(counts: Floats) -> Floats:
    """Of users by group, which is the last axis, under their own shares."""
    totals = counts.sum(axis=-1)
    return np.asarray(special.xlogy(counts, counts).sum(axis=-1) - special.xlogy(totals, totals))


def _find_change(counts: Floats, level: float) -> list[int]:
    """Where to cut these days: after the first few, or around one, if they differ from the rest by a G test."""
    day_count, whole = len(counts), counts.sum(axis=0)
    if day_count < 2:
        return []
    parts = np.concatenate([counts.cumsum(axis=0)[:-1], counts[1:-1]])
    statistics = 2 * (_log_likelihood(parts) + _log_likelihood(whole - parts) - _log_likelihood(whole))
    best = int(statistics.argmax())
    if not special.chdtrc(np.count_nonzero(whole) - 1, statistics[best]) * len(parts) < level:
        return []
    if best < day_count - 1:
        return [best + 1]
    odd_day = best - (day_count - 1) + 1
    return [odd_day, odd_day + 1]


def _segment(counts: Floats) -> list[tuple[int, int]]:
    """Runs of days, each with its end excluded."""
    runs, waiting, level = [], [(0, len(counts))], _FIRST_CHANGE_P
    while waiting:
        first, end = waiting.pop()
        if cuts := [first + cut for cut in _find_change(counts[first:end], level)]:
            waiting += zip([first, *cuts], [*cuts, end], strict=True)
            level = _FURTHER_CHANGE_P
        else:
            runs.append((first, end))
    return sorted(runs)


def find_periods(arrivals: Counter[Arrival]) -> dict[str | None, list[Period]]:
    """By experiment, in order."""
    by_experiment: dict[str | None, list[tuple[str, int, int]]] = defaultdict(list)
    for (experiment, group, day), user_count in arrivals.items():
        by_experiment[experiment].append((group, day, user_count))
    periods = {}
    for experiment, own in by_experiment.items():
        groups, days, user_counts = zip(*own, strict=True)
        (_, columns), (distinct_days, rows) = (np.unique(each, return_inverse=True) for each in (groups, days))
        counts = np.zeros((len(distinct_days), columns.max() + 1))
        counts[rows, columns] = user_counts
        periods[experiment] = [
            Period(int(distinct_days[first]), int(distinct_days[end - 1])) for first, end in _segment(counts)
        ]
    return periods
