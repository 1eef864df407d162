"""Whether the groups' sizes fit the planned split, which a ramped experiment has several of."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import special

from shoal.experiments.stats.inference import pearson, sample_ratio_p
from shoal.native.working_arrays import Floats, Longs, Mask

_MISFIT = 7  # a chi-square that chance gives a day about once in a hundred


def plans_by_day(counts: Floats, plans: Floats, is_allowed: Mask) -> Longs:
    """Which plan each day most likely had, by Viterbi's algorithm.

    The first two arrays have a column for each group. The third says which plans each day may have had.
    """
    deviances = np.where(is_allowed, -2 * counts @ np.log(plans).T, np.inf)
    penalty = 2 * np.log(len(counts) + 1)  # a step must fit this much better, so that noise does not choose the plan
    totals = deviances[0]
    origins = np.zeros(deviances.shape, np.int64)
    for day in range(1, len(counts)):
        stepped = totals.min() + penalty
        origins[day] = np.where(totals <= stepped, np.arange(len(plans)), totals.argmin())
        totals = np.minimum(totals, stepped) + deviances[day]
    chosen = np.full(len(counts), totals.argmin())
    for day in range(len(counts) - 1, 0, -1):
        chosen[day - 1] = origins[day, chosen[day]]
    return chosen


def _is_between(counts: Floats, plans: Floats) -> bool:
    shares = counts / counts.sum()
    return bool(((plans.min(axis=0) <= shares) & (shares <= plans.max(axis=0))).all())


def find_changeovers(counts: Floats, plans: Floats, is_allowed: Mask) -> list[int]:
    """The days in the course of which a step was made, and which so have some of two plans."""
    chosen = plans_by_day(counts, plans, is_allowed)
    misfits = [pearson(own, own.sum() * plans[plan]) for own, plan in zip(counts, chosen, strict=True)]
    candidates = [(day, plans[is_allowed[day]]) for day in (0, len(counts) - 1) if len(counts) > 2]
    for step in np.flatnonzero(np.diff(chosen)).tolist():
        candidates.append((max(step, step + 1, key=misfits.__getitem__), plans[chosen[step : step + 2]]))
    return sorted({day for day, around in candidates if _is_between(counts[day], around) and misfits[day] > _MISFIT})


def stepped_ratio_p(counts: Floats, plans: Floats, is_allowed: Mask) -> float | None:
    """Returns the p-value of each run of days against its own plan, leaving out the changeovers."""
    chosen = plans_by_day(counts, plans, is_allowed)
    checked = counts.copy()
    checked[find_changeovers(counts, plans, is_allowed)] = 0
    [steps] = np.nonzero(np.diff(chosen))
    firsts = np.append(0, steps + 1)
    runs = np.add.reduceat(checked, firsts)
    statistic = sum(pearson(run, run.sum() * plans[plan]) for run, plan in zip(runs, chosen[firsts], strict=True))
    freedom = np.count_nonzero(runs.any(axis=1)) * (counts.shape[1] - 1)
    return float(special.chdtrc(freedom, statistic)) if freedom else None


def part_ratio_p(own: Floats, whole: Floats) -> float | None:
    """Returns the p-value of some of a ramp's users against the shares of all. Both are counted by cohort and group."""
    expected = own.sum(axis=1) @ (whole / np.maximum(whole.sum(axis=1, keepdims=True), 1))
    return sample_ratio_p(own.sum(axis=0).tolist(), expected.tolist())


def togetherness_p(units: Floats) -> float | None:
    """Pearson's test of whether a switchback's units take one group in the same periods. It is by period and group."""
    units = units[:, units.any(axis=0)]
    if min(units.shape) < 2:
        return None
    expected = np.outer(units.sum(axis=1), units.sum(axis=0)) / units.sum()
    return float(special.chdtrc((len(units) - 1) * (units.shape[1] - 1), ((units - expected) ** 2 / expected).sum()))


def persistence_p(switch_count: int, step_count: int, sizes: Sequence[int]) -> float | None:
    """Tests whether units change their group less often from one period to the next than fresh draws would."""
    shares = np.array(sizes) / sum(sizes)
    staying = float((shares**2).sum())
    # Two steps in a row share a period, so with unequal groups they are not independent.
    variance = staying * (1 - staying) + 2 * (float((shares**3).sum()) - staying**2)
    if not step_count or variance <= 0:
        return None
    return float(special.ndtr((switch_count + 0.5 - step_count * (1 - staying)) / np.sqrt(step_count * variance)))


def triggering_p(triggered: Floats, assigned: Floats) -> float | None:
    """Pearson's test of whether every group's users meet a trigger equally often. Both are by cohort and group."""
    shares = assigned / np.maximum(assigned.sum(axis=1, keepdims=True), 1)
    observed = np.array([triggered.sum(axis=0), (assigned - triggered).sum(axis=0)])
    expected = np.array([triggered.sum(axis=1), (assigned - triggered).sum(axis=1)]) @ shares
    if (group_count := np.count_nonzero(assigned.sum(axis=0))) < 2:
        return None
    is_possible = expected > 0
    return float(
        special.chdtrc(group_count - 1, pearson(observed[is_possible].tolist(), expected[is_possible].tolist()))
    )


def waiting_p(users: Floats) -> float | None:
    """Kruskal and Wallis's test of whether all groups wait equally long. `users` is by cohort, group and length.

    Users are ranked within their cohort, since later ones have had less time.
    """
    totals, sizes = users.sum(axis=1), users.sum(axis=2)
    counts = np.maximum(sizes.sum(axis=1, keepdims=True), 1)
    ranks = (totals.cumsum(axis=1) - totals / 2) / counts - 0.5
    sums = np.einsum("cgl,cl->g", users, ranks)
    spreads = (totals * ranks**2).sum(axis=1, keepdims=True) / np.maximum(counts - 1, 1)
    covariance = np.diag((spreads * sizes).sum(axis=0)) - (spreads * sizes / counts).T @ sizes
    if (freedom := np.linalg.matrix_rank(covariance, tol=1e-9 * max(covariance.max(), 1))) == 0:
        return None
    return float(special.chdtrc(freedom, sums @ np.linalg.pinv(covariance, 1e-9) @ sums))


def rounded_split(users: Mapping[str, int]) -> str:
    """Writes the observed shares, rounded, as --split takes them."""
    return ",".join(f"{group}={float(f'{100 * count / sum(users.values()):.2g}'):g}" for group, count in users.items())
