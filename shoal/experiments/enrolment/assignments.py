"""A bucket's assignment rows: read from a table, or worked out from ids by an experiment file."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.catalog.schema import Column
from shoal.experiments.assignment.growthbook_hash import Positions
from shoal.experiments.enrolment.row_selection import Chosen, Coded, SelectedRows
from shoal.experiments.planning.plan import Condition, ExperimentFragment, ExperimentPlan
from shoal.experiments.spec.schedule import ALWAYS, Dates
from shoal.native.counting_sort import counting_sort, places_of
from shoal.native.working_arrays import Ints, Longs, Mask, Places, scratch
from shoal.storage.format.layout import SLOT
from shoal.storage.order.run_store import Reading, RunPlan, RunStore
from shoal.storage.order.sorted_run import Chunk
from shoal.storage.order.user_rows import EARLIEST, LATEST, MergedRuns, all_rows
from shoal.types.identifiers import fold_header


class Sieve:
    """Drops rows reason by reason, so that each is tallied under the first that applies."""

    def __init__(self, row_count: int, tally: Counter[str]) -> None:
        self.dropped: dict[str, Mask] = {}  # by reason
        self._row_count, self._tally = row_count, tally
        self._kept: Mask | None = None  # Mostly nothing is dropped.

    @property
    def kept(self) -> Mask:
        return np.ones(self._row_count, np.bool_) if self._kept is None else self._kept

    def selection(self) -> Chosen:
        return None if self._kept is None else places_of(self._kept)

    def drop(self, reason: str, is_dropped: Mask, weights: Ints | None = None) -> None:
        if is_dropped.any():
            is_dropped = self.dropped[reason] = is_dropped & self.kept
            self._tally[reason] += int(np.count_nonzero(is_dropped) if weights is None else weights[is_dropped].sum())
            self._kept = self.kept & ~is_dropped

    def drop_null_ids(self, slots: Ints) -> None:
        if len(slots) and slots[0] < 0:  # They are in slot order.
            self.drop("null_id", slots < 0)

    def require(self, rows: SelectedRows, condition: Condition | None) -> None:
        if condition is not None:
            self.drop("where", ~condition.expression.holds(rows))


class Assignments(NamedTuple):
    """The assignment rows, in slot order. The entries of rows that the sieve has dropped are undefined."""

    rows: SelectedRows
    sieve: Sieve
    slots: Ints
    experiments: Coded
    groups: Coded  # as they are spelled
    times: Longs


def reading_of(
    labels: Iterable[Column | None], others: Iterable[Column | None], condition: Condition | None
) -> Reading:
    """A column that is only a label is best read with a dictionary."""
    plain = [SLOT, *filter(None, others), *(condition.columns if condition else ())]
    encoded = [each for each in labels if each and each not in plain]
    return Reading(None, list(dict.fromkeys([*plain, *encoded])), set(encoded))


def read_rows(
    store: RunStore,
    plans: Sequence[RunPlan],
    reading: Reading,
    slot_count: int,
    is_needed: Callable[[Chunk], bool] | None = None,
) -> tuple[SelectedRows, list[Chunk]]:
    """Also returns the chunks that were not read."""
    runs, skipped = store.read(plans, reading, is_needed)
    return SelectedRows(all_rows(MergedRuns(runs, reading.columns, slot_count)), reading.columns), skipped


def _rows_asked_for(fragment: ExperimentFragment, store: RunStore, tally: Counter[str]) -> SelectedRows:
    """Reads the assignment rows. Chunks whose statistics rule out every experiment that was asked for are not read."""
    plan, time = fragment.plan, fragment.plan.timeline.assigned_at
    reading = reading_of(
        [plan.group, plan.experiment, *(each.column for each in plan.splits + plan.cluster if not each.is_of_users)],
        [plan.key, time.column if time else None, *(each.column for each in plan.covariates if not each.is_of_users)],
        plan.where,
    )
    column, names = plan.experiment, plan.experiments
    if column is None or not names:
        return read_rows(store, fragment.assignments, reading, fragment.slot_count)[0]

    def may_hold(chunk: Chunk) -> bool:
        if not (column.type.is_text or column.type.is_integer) or (bounds := chunk.range(column)).low is None:
            return True
        wanted = names if column.type.is_text else [int(name) for name in names if name.lstrip("-").isdecimal()]
        return any(bounds.low <= name <= bounds.high for name in wanted)

    rows, skipped = read_rows(store, fragment.assignments, reading, fragment.slot_count, may_hold)
    chosen = rows.among(column, names)
    skipped_count = sum(chunk.range(column).row_count for chunk in skipped)
    tally["other_experiment"] += skipped_count + rows.row_count - chosen.row_count
    return chosen


def _times(rows: SelectedRows, plan: ExperimentPlan, sieve: Sieve) -> Longs:
    time = plan.timeline.assigned_at
    if time is None:
        return scratch(rows.row_count, np.int64, EARLIEST)
    values = rows.finite(time.column)
    if values.is_valid is not None:
        sieve.drop("null_time", ~values.is_valid)
    return plan.timeline.assigned_ticks(values.numbers)


def read_assignments(fragment: ExperimentFragment, store: RunStore, tally: Counter[str]) -> Assignments:
    plan = fragment.plan
    rows = _rows_asked_for(fragment, store, tally)
    if plan.group is None:
        return _assign(fragment, rows, tally)
    slots = rows.slots()
    sieve = Sieve(rows.row_count, tally)
    sieve.drop_null_ids(slots)
    if plan.experiment and len(plan.experiments) != 1:
        experiments = rows.labels(plan.experiment)
        sieve.drop("null_experiment", experiments.codes == len(experiments.names) - 1)
    else:
        experiments = Coded(scratch(rows.row_count, np.int8, 0), [*plan.experiments, None])
    groups = rows.labels(plan.group)
    for code, name in enumerate(groups.names):
        if not fold_header(name or ""):
            sieve.drop("null_group", groups.codes == code)
    times = _times(rows, plan, sieve)
    sieve.require(rows, plan.where)
    if any(each.dates != ALWAYS for each in plan.eligibility.values()):
        dates = [plan.timeline.dates_of(plan.eligibility_of(name).dates) for name in experiments.names]
        starts, ends = (experiments.spread(each) for each in zip(*dates, strict=True))
        if plan.timeline.assigned_at is None:
            times = starts
        sieve.drop("outside_experiment", (times < starts) | (times >= ends))
    return Assignments(rows, sieve, slots, experiments, groups, times)


class _Arrivals(NamedTuple):
    """The rows with which users arrive within some dates: each user's earliest, and any that tie with it."""

    rows: Places
    times: Longs
    positions: Positions
    dropped: Counter[str]


def _arrivals(fragment: ExperimentFragment, rows: SelectedRows, start: int, end: int) -> _Arrivals:
    plan, dropped = fragment.plan, Counter[str]()
    assert plan.key is not None
    slots = rows.slots()
    sieve = Sieve(rows.row_count, dropped)
    sieve.drop_null_ids(slots)
    times = _times(rows, plan, sieve)
    sieve.require(rows, plan.where)
    if plan.lists_users:  # A user who was there before the start arrives at the start.
        times = np.maximum(times, start)
    if plan.lists_users or plan.timeline.assigned_at:
        sieve.drop("outside_experiment", (times < start) | (times >= end))
    earliest = np.full(fragment.slot_count + 1, LATEST)
    np.minimum.at(earliest, slots, np.where(sieve.kept, times, LATEST))
    sieve.drop("repeated", times > earliest.take(slots))
    kept = places_of(sieve.kept)
    return _Arrivals(kept, times[kept], Positions(rows.take(kept).arrow(plan.key.name)), dropped)


def _assign(fragment: ExperimentFragment, candidates: SelectedRows, tally: Counter[str]) -> Assignments:
    """Assigns users to groups by hashing.

    Each row is a candidate for each experiment. Only a user's first within its dates is hashed.
    """
    plan = fragment.plan
    names = sorted({group for experiment in plan.design for group in experiment.groups})
    parts: list[tuple[NDArray[Any], ...]] = []
    phases: dict[Dates, list[tuple[int, int]]] = defaultdict(list)  # by their dates, as an experiment and a phase
    for code, experiment in enumerate(plan.design):
        for phase, dates in enumerate(experiment.dates_of_phases(plan.eligibility_of(experiment.name).dates)):
            if dates.start < dates.end or phase == 0:
                phases[plan.timeline.dates_of(dates)].append((code, phase))
    for dates, own_phases in phases.items():
        arrivals = _arrivals(fragment, candidates, *dates)
        for code, phase in own_phases:
            groups = plan.design[code].groups_of(arrivals.positions, phase)
            [members] = np.nonzero(groups >= 0)
            tally.update(arrivals.dropped, not_in_traffic=len(groups) - len(members))
            codes = np.array([names.index(group) for group in plan.design[code].groups], np.int32)
            own = np.full(len(members), code, np.int32), codes[groups[members]]
            parts.append((arrivals.rows[members], *own, arrivals.times[members]))
    chosen, experiments, arms, times = map(np.concatenate, zip(*parts, strict=True))
    order, _ = counting_sort(chosen, candidates.row_count)
    rows = candidates.take(chosen[order])
    return Assignments(
        rows,
        Sieve(rows.row_count, tally),
        rows.slots(),
        Coded(experiments[order], [*(each.name for each in plan.design), None]),
        Coded(arms[order], [*names, None]),
        times[order],
    )
