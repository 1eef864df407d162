"""Whether the groups' sizes fit the planned split, which a ramped experiment has several of."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
from scipy import special

from shoal.experiments.periods import Period
from shoal.experiments.statistics import pearson, sample_ratio_p

Sizes = Sequence[int]  # users by group
Shares = Sequence[float]


def _misfit(sizes: Sizes, shares: Shares) -> float:
    return pearson(sizes, [sum(sizes) * share for share in shares])


def nearest_plan(sizes: Sizes, plans: Sequence[Shares]) -> int:
    return min(range(len(plans)), key=lambda at: _misfit(sizes, plans[at]))


def planned_ratio_p(by_period: Sequence[Sizes], periods: Sequence[Period], plans: Sequence[Shares]) -> float | None:
    """Under one plan, of all users together. Under several, of each period against the plan nearest to it."""
    whole = np.sum(by_period, axis=0).tolist()
    if len(plans) == 1 or len(by_period) == 1 or len(whole) < 2:
        return sample_ratio_p(whole, plans[nearest_plan(whole, plans)])
    nearest = [nearest_plan(sizes, plans) for sizes in by_period]
    checked = []
    for at, (sizes, period) in enumerate(zip(by_period, periods, strict=True)):
        # A split is changed in the course of a day, which then has some of each.
        is_changeover = 0 < at < len(periods) - 1 and period.first_day == period.last_day
        if not (is_changeover and nearest[at - 1] != nearest[at + 1]):
            checked.append((nearest[at], sizes))
    misfits = [
        _misfit(np.sum([sizes for _, sizes in run], axis=0).tolist(), plans[plan])
        for plan, run in groupby(checked, lambda each: each[0])
    ]
    return float(special.chdtrc(len(misfits) * (len(whole) - 1), sum(misfits)))


def part_ratio_p(by_period: Sequence[Sizes], all_by_period: Sequence[Sizes]) -> float | None:
    """Of some of a ramped experiment's users, against the shares that all of them have in each period."""
    own, whole = np.array(by_period), np.array(all_by_period)
    expected = own.sum(axis=1) @ (whole / np.maximum(whole.sum(axis=1, keepdims=True), 1))
    return sample_ratio_p(own.sum(axis=0).tolist(), expected.tolist())


def rounded_split(users: Mapping[str, int]) -> str:
    """As --split takes it."""
    return ",".join(f"{group}={max(round(100 * count / sum(users.values())), 1)}" for group, count in users.items())
