"""Finds whether an experiment's split changed, as when a treatment is ramped up, and which users are then alike.

Users who arrive later differ from earlier ones, and have had less time. If the groups take different shares of
them, only a comparison within days is of like with like. Once a split is known to change, and if assignments have
times, the days of this module are hours.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from shoal.native.counting_sort import counting_sort
from shoal.native.working_arrays import Floats, Longs, Places

_FIRST_CHANGE_P = 0.001
_STEP_ODDS, _MOST_STEPS = 3, 3
_FURTHER_CHANGE_P = 0.01  # once a split is known to change, missing a step costs more than seeing one too many
_COHORT_USERS = 4  # A cohort should expect this many users in its smallest group.
_MAX_COHORT_COUNT = 40  # This many cohorts are allowed beside the one for each period.


class BucketArrivals(NamedTuple):
    """The arrays have an entry for each arm and day on which any user was assigned to it."""

    arms: dict[int, tuple[str | None, str]]  # the experiment and the group, by code
    codes: Longs
    days: Longs
    counts: Longs


class Arrivals(NamedTuple):
    """How many users of one experiment were assigned on each day."""

    days: Longs  # ascending; those on which anyone was assigned
    groups: list[str]
    counts: Floats  # of users, by day and group


DayRange = tuple[int, int]  # of rows of `Arrivals.counts`, the end excluded


def by_experiment(parts: Sequence[BucketArrivals]) -> dict[str | None, Arrivals]:
    if not parts:
        return {}
    numbers: dict[tuple[str | None, str], int] = {}  # of the arms, which each bucket has its own codes for
    numbered = []
    for part in parts:
        by_code = np.zeros(max(part.arms) + 1, np.int64)
        by_code[list(part.arms)] = [numbers.setdefault(arm, len(numbers)) for arm in part.arms.values()]
        numbered.append(by_code[part.codes])
    order, edges = counting_sort(np.concatenate(numbered).astype(np.int32), len(numbers))
    days = np.concatenate([part.days for part in parts])
    counts = np.concatenate([part.counts for part in parts])
    entries: dict[str | None, dict[str, Places]] = defaultdict(dict)
    for (experiment, group), number in numbers.items():
        if len(own := order[edges[number] : edges[number + 1]]):
            entries[experiment][group] = own
    tables = {}
    for experiment, by_group in entries.items():
        own_days = np.unique(days[np.concatenate(list(by_group.values()))])
        groups = sorted(by_group)
        columns = [
            np.bincount(own_days.searchsorted(days[by_group[each]]), counts[by_group[each]], len(own_days))
            for each in groups
        ]
        tables[experiment] = Arrivals(own_days, groups, np.array(columns, np.float64).T)
    return tables


def _log_likelihood(counts: Floats) -> Floats:
    """Returns the log likelihood of the counts under their own shares. The last axis is the group."""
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


def _trend_p(counts: Floats) -> float:
    """Whether one group's users came later than another's, which a slow ramp shows best."""
    ranks = np.arange(len(counts))
    by_day = counts.sum(axis=1)
    by_group = counts.sum(axis=0)
    centred = ranks - by_day @ ranks / by_day.sum()
    statistic = ((centred @ counts) ** 2 / by_group).sum() / (by_day @ centred**2 / by_day.sum())
    return float(special.chdtrc(len(by_group) - 1, statistic))


def find_periods(counts: Floats) -> list[DayRange]:
    """Runs of days with one split, as far as the counts can tell."""
    if min(counts.shape) < 2:
        return [(0, len(counts))]
    runs, waiting = [], [(0, len(counts))]
    level = np.inf if _trend_p(counts) < _FIRST_CHANGE_P else _FIRST_CHANGE_P
    while waiting:
        first, end = waiting.pop()
        if cuts := [first + cut for cut in _find_change(counts[first:end], level)]:
            waiting += zip([first, *cuts], [*cuts, end], strict=True)
            level = _FURTHER_CHANGE_P
        else:
            runs.append((first, end))
    return sorted(runs)


def has_plain_steps(counts: Floats) -> bool:
    """Whether the split changed in a few large steps, as people change it, and as no treatment moves users' dates."""
    periods = find_periods(counts)
    logs = np.log([counts[first:end].sum(axis=0) + 0.5 for first, end in periods])
    is_large = np.ptp(np.diff(logs, axis=0), axis=1) >= np.log(_STEP_ODDS)
    return len(periods) <= _MOST_STEPS + 1 and bool(is_large.all())


def find_cohorts(arrivals: Arrivals) -> Iterator[int]:
    """The first day of each set of users that is compared by itself.

    Periods would not do, since small steps go unseen. A cohort is a day, or as many of one period as it takes to have
    users of every group. That is judged by the days' totals, so where a group's users fell does not move a cut.
    """
    days, _, counts = arrivals
    for first, end in find_periods(counts):
        by_group, by_day = counts[first:end].sum(axis=0), counts[first:end].sum(axis=1)
        least_share = by_group[by_group > 0].min() / by_group.sum()
        size = max(_COHORT_USERS / least_share, counts.sum() / _MAX_COHORT_COUNT)
        count = max(int(by_day.sum() / size), 1)
        numbers = ((by_day.cumsum() - by_day / 2) * count / by_day.sum()).astype(np.int64)
        yield from days[first:end][np.unique(numbers, return_index=True)[1]].tolist()
