"""A bucket's assignment rows: read from a table, or worked out from ids by an experiment file."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.catalog.schema import Column
from shoal.experiments.assignment.growthbook_hash import Positions
from shoal.experiments.bucket.row_selection import Coded, SelectedRows, Share, every_row, rows_among
from shoal.experiments.kernels.event_kernels import Ints, Longs
from shoal.experiments.planning.plan import Condition, ExperimentFragment, ExperimentPlan
from shoal.experiments.spec.options import EARLIEST, LATEST
from shoal.expressions.rows import query
from shoal.native.working_arrays import scratch
from shoal.storage.format.layout import SLOT
from shoal.storage.format.reader import ValueRange
from shoal.types import arrow
from shoal.types.identifiers import fold_header


class Sieve:
    """Drops rows reason by reason, so that each is tallied under the first that applies."""

    def __init__(self, row_count: int, tally: Counter[str]) -> None:
        self.kept = np.ones(row_count, np.bool_)
        self.dropped: dict[str, NDArray[np.bool_]] = {}  # by reason
        self._tally = tally

    def selection(self) -> slice | NDArray[np.intp]:
        """An index that picks what is kept, and costs nothing if that is everything."""
        return slice(None) if self.kept.all() else np.flatnonzero(self.kept)

    def drop(self, reason: str, is_dropped: NDArray[np.bool_], weights: Longs | None = None) -> None:
        if is_dropped.any():
            is_dropped = self.dropped[reason] = is_dropped & self.kept
            self._tally[reason] += int(np.count_nonzero(is_dropped) if weights is None else weights[is_dropped].sum())
            self.kept &= ~is_dropped

    def require(self, rows: SelectedRows, condition: Condition | None) -> None:
        if condition is not None:
            sql = f"SELECT CAST({condition.sql} AS BOOLEAN) FROM input"
            holds = query(sql, rows.table([SLOT, *condition.columns]), "--where", is_growing=condition.is_growing)[0]
            self.drop("where", ~arrow.as_mask(arrow.one_array(holds)))


class Assignments(NamedTuple):
    """The assignment rows, as arrays. The entries of rows that the sieve has dropped are undefined."""

    rows: SelectedRows
    sieve: Sieve
    slots: Ints
    experiments: Coded
    groups: Coded  # as they are spelled
    times: Longs


def columns_for(
    labels: Iterable[Column | None], others: Iterable[Column | None], condition: Condition | None
) -> tuple[list[Column], set[Column]]:
    """The columns to read, and those of them that are only labels, which are best read as dictionaries."""
    plain = [SLOT, *filter(None, others), *(condition.columns if condition else ())]
    encoded = [each for each in labels if each and each not in plain]
    return list(dict.fromkeys([*plain, *encoded])), set(encoded)


def _may_hold(column: Column, bounds: ValueRange, names: Sequence[str]) -> bool:
    if bounds.low is None or not (column.type.is_text or column.type.is_integer):
        return True
    wanted = names if column.type.is_text else [int(name) for name in names if name.lstrip("-").isdecimal()]
    return any(bounds.low <= name <= bounds.high for name in wanted)


def _shares(fragment: ExperimentFragment, tally: Counter[str]) -> Iterator[Share]:
    """Reads the assignment rows.

    Row groups whose statistics rule out every experiment that was asked for are not read.
    """
    plan, time = fragment.plan, fragment.plan.timeline.assigned_at
    columns, encoded = columns_for(
        [plan.group, plan.experiment, *(each.column for each in plan.splits if not each.is_of_users)],
        [plan.key, time.column if time else None, *(each.column for each in plan.covariates if not each.is_of_users)],
        plan.where,
    )
    for chunk in fragment.assignments:
        if plan.experiment is None or not plan.experiments:
            yield every_row(chunk.read(columns, encoded, fragment.cache))
            continue
        bounds = chunk.range(plan.experiment, fragment.cache)
        tally["other_experiment"] += bounds.row_count
        if _may_hold(plan.experiment, bounds, plan.experiments):
            share = rows_among(chunk.read(columns, encoded, fragment.cache), plan.experiment, plan.experiments)
            tally["other_experiment"] -= len(share[1])
            yield share


def _times(rows: SelectedRows, plan: ExperimentPlan, sieve: Sieve) -> Longs:
    time = plan.timeline.assigned_at
    if time is None:
        return scratch(len(rows), np.int64, EARLIEST)
    sieve.drop("null_time", rows.nulls(time.column))
    numbers = rows.numbers(time.column, np.float64 if time.column.type.is_float else np.int64)
    return time.ticks(numbers, plan.timeline.tick_microseconds)


def read_assignments(fragment: ExperimentFragment, tally: Counter[str]) -> Assignments:
    plan = fragment.plan
    rows = SelectedRows(_shares(fragment, tally))
    if plan.group is None:
        return _assign(fragment, rows, tally)
    slots = rows.numbers(SLOT, np.int32)
    sieve = Sieve(len(rows), tally)
    sieve.drop("null_id", slots < 0)
    if plan.experiment and len(plan.experiments) != 1:
        experiments = rows.labels(plan.experiment)
        sieve.drop("null_experiment", np.equal(experiments.codes, len(experiments.names) - 1))
    else:
        experiments = Coded(scratch(len(rows), np.int32, 0), [*plan.experiments, None])
    groups = rows.labels(plan.group)
    for code, name in enumerate(groups.names):
        if not fold_header(name or ""):
            sieve.drop("null_group", np.equal(groups.codes, code))
    times = _times(rows, plan, sieve)
    sieve.require(rows, plan.where)
    return Assignments(rows, sieve, slots, experiments, groups, times)


class _Arrivals(NamedTuple):
    """The rows with which users arrive within some dates: each user's earliest, and any that tie with it."""

    rows: SelectedRows
    times: Longs
    positions: Positions
    dropped: Counter[str]


def _arrivals(fragment: ExperimentFragment, rows: SelectedRows, start: int, end: int) -> _Arrivals:
    plan, dropped = fragment.plan, Counter[str]()
    assert plan.key is not None
    slots = rows.numbers(SLOT, np.int32)
    sieve = Sieve(len(rows), dropped)
    sieve.drop("null_id", slots < 0)
    times = _times(rows, plan, sieve)
    sieve.require(rows, plan.where)
    if plan.lists_users:  # A user who was there before the start arrives at the start.
        times = np.maximum(times, start)
    if plan.lists_users or plan.timeline.assigned_at:
        sieve.drop("outside_experiment", (times < start) | (times >= end))
    earliest = np.full(fragment.slot_count + 1, LATEST)
    np.minimum.at(earliest, slots, np.where(sieve.kept, times, LATEST))
    sieve.drop("repeated", times > earliest.take(slots))
    [kept] = np.nonzero(sieve.kept)
    firsts = rows.take(kept)
    return _Arrivals(firsts, times[kept], Positions(arrow.one_array(firsts.table([plan.key])[0])), dropped)


def _assign(fragment: ExperimentFragment, candidates: SelectedRows, tally: Counter[str]) -> Assignments:
    """Assigns users to groups by hashing.

    Each row is a candidate for each experiment. Only a user's first within its dates is hashed.
    """
    plan = fragment.plan
    names = sorted({group for experiment in plan.design for group in experiment.groups})
    shares: list[Share] = []
    parts: list[tuple[NDArray[Any], ...]] = []
    for dates in dict.fromkeys(map(plan.timeline.dates_of, plan.design)):
        arrivals = _arrivals(fragment, candidates, *dates)
        for code, experiment in enumerate(plan.design):
            if plan.timeline.dates_of(experiment) == dates:
                groups = experiment.groups_of(arrivals.positions)
                [members] = np.nonzero(groups >= 0)
                tally.update(arrivals.dropped, not_in_traffic=len(groups) - len(members))
                shares += arrivals.rows.take(members).shares
                codes = np.array([names.index(group) for group in experiment.groups], np.int32)
                parts.append((np.full(len(members), code, np.int32), codes[groups[members]], arrivals.times[members]))
    rows = SelectedRows(shares)
    (experiments, arms, times) = map(np.concatenate, zip(*parts, strict=True))
    return Assignments(
        rows,
        Sieve(len(rows), tally),
        rows.numbers(SLOT, np.int32),
        Coded(experiments, [*(each.name for each in plan.design), None]),
        Coded(arms, [*names, None]),
        times,
    )
