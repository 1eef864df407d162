"""Step 1, for one bucket: from assignment rows to one enrolment for each user and experiment that counts."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.experiments.bucket.assignments import Sieve, columns_for, read_assignments
from shoal.experiments.bucket.evidence import SAMPLE_COUNT, Evidence
from shoal.experiments.bucket.row_selection import Coded, SelectedRows, every_row, pair_up
from shoal.experiments.kernels import assignment_kernels
from shoal.experiments.kernels.event_kernels import Floats, Ints, Longs
from shoal.experiments.planning.plan import ExperimentFragment, ExperimentPlan
from shoal.experiments.spec.metrics import Attribute
from shoal.experiments.spec.options import EARLIEST, LATEST
from shoal.experiments.stats.periods import BucketArrivals
from shoal.native.counting_sort import counting_sort
from shoal.native.working_arrays import scratch
from shoal.storage.format.layout import SLOT
from shoal.types.identifiers import fold_header

Arm = tuple[str | None, str, int]  # an experiment, one of its groups, and a cohort of its users


@dataclass
class Enrolments:
    """The users of each experiment, as arrays with an entry for each enrolment."""

    slots: Ints
    starts: Longs
    ends: Longs | None  # of the time in which events count
    arm_codes: Ints
    arms: dict[int, Arm]  # by code, with groups under their folded names, so two codes may have one arm
    splits: list[Coded]
    covariates: dict[Attribute, Floats]
    is_assigned: NDArray[np.bool_]  # by slot + 1: has a row in the experiments asked for, whether it counts or not
    spellings: Counter[tuple[str | None, str]]  # how many rows spell a group of an experiment in each way


class _Users(NamedTuple):
    """What is known of each user, indexed by slot. Of a user's several values, the smallest is kept."""

    is_listed: NDArray[np.bool_]
    splits: dict[Attribute, Coded]
    covariates: dict[Attribute, Floats]


def _read_users(fragment: ExperimentFragment, is_assigned: NDArray[np.bool_], tally: Counter[str]) -> _Users:
    plan = fragment.plan
    splits, covariates = ([each for each in given if each.is_of_users] for given in (plan.splits, plan.covariates))
    columns = columns_for((each.column for each in splits), (each.column for each in covariates), plan.users_where)
    rows = SelectedRows(every_row(chunk.read(*columns, fragment.cache)) for chunk in fragment.users)
    slots = rows.numbers(SLOT, np.int32)
    sieve = Sieve(len(rows), tally)
    sieve.drop("null_id", slots < 0)
    sieve.require(rows, plan.users_where)
    sieve.drop("unassigned_user", ~is_assigned[slots + 1])
    users = _Users(np.zeros_like(is_assigned), {}, {})  # the extra entry takes the -1 of NULL ids
    listed = slots[sieve.kept]
    users.is_listed[listed] = True
    tally.update(used=int(users.is_listed.sum()), repeated=len(listed) - int(users.is_listed.sum()))
    for split in splits:
        codes, names = rows.labels(split.column)
        users.splits[split] = Coded(np.full(len(is_assigned), len(names) - 1, np.int32), names)
        np.minimum.at(users.splits[split].codes, listed, codes[sieve.kept])
    for covariate in covariates:
        users.covariates[covariate] = np.full(len(is_assigned), np.nan)
        np.fmin.at(users.covariates[covariate], listed, rows.floats(covariate.column)[sieve.kept])
    return users


class _Repeats:
    """Which rows are the same user in the same experiment. Mostly none are, and then every row stands for itself."""

    def __init__(self, slots: Ints, experiments: Coded, groups: Coded, times: Longs, slot_count: int) -> None:
        self.earliest: slice | NDArray[np.intp] = slice(None)
        self.row_counts: Longs | None = None
        self.is_in_two_groups = np.zeros(0, np.bool_)
        self._ties = np.zeros((2, 0), np.intp)
        if assignment_kernels.may_repeat(slots, experiments.codes, slot_count, len(experiments.names)):
            folded = np.unique([fold_header(name or "") for name in groups.names], return_inverse=True)[1].astype(
                np.int32
            )
            order, _ = counting_sort(slots, slot_count)
            owners, earliest, enrolled = assignment_kernels.enrol(
                order, slots, experiments.codes, folded.take(groups.codes), times, len(experiments.names)
            )
            self.earliest = earliest.astype(np.intp)
            self.is_in_two_groups = enrolled == assignment_kernels.TWO_GROUPS
            self.row_counts = np.bincount(owners, minlength=len(earliest))
            [tied] = np.nonzero((times == times.take(earliest).take(owners)) & (self.row_counts.take(owners) > 1))
            self._ties = np.stack([owners[tied], tied])

    def smallest(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns each enrolment's value from its earliest row. On a tie the smallest value wins."""
        chosen = values[self.earliest]
        np.fmin.at(chosen, self._ties[0], values[self._ties[1]])
        return chosen


def _note_lost_rows(sieve: Sieve, experiments: Coded, groups: Coded, evidence: Evidence) -> None:
    for reason in sieve.dropped.keys() & {"null_id", "null_time"}:
        [rows] = np.nonzero(sieve.dropped[reason])
        paired = pair_up(experiments.codes[rows], len(experiments.names), groups.codes[rows], len(groups.names))
        for (experiment, group), count in zip(paired.pairs, paired.counts[paired.counts > 0].tolist(), strict=True):
            evidence.lost_rows[experiments.names[experiment], fold_header(groups.names[group] or ""), reason] += count


def _note_two_groups(slots: Ints, experiments: Coded, bucket: int, evidence: Evidence) -> None:
    for code in np.unique(experiments.codes).tolist():
        own = slots[experiments.codes == code]
        name = experiments.names[code]
        evidence.in_two_groups[name] = len(own)
        evidence.samples[name] = [(bucket, slot) for slot in own[:SAMPLE_COUNT].tolist()]


def _count_arrivals(arm_codes: Ints, arms: dict[int, Arm], days: Longs, evidence: Evidence) -> None:
    first_day = int(days.min())
    offsets = np.subtract(days, first_day, out=scratch(len(days), np.int32), casting="unsafe")
    paired = pair_up(arm_codes, max(arms) + 1, offsets, int(offsets.max()) + 1)
    codes, own_offsets = paired.firsts_and_seconds
    named = {code: arm[:2] for code, arm in arms.items()}
    evidence.arrivals.append(BucketArrivals(named, codes, first_day + own_offsets, paired.counts[paired.counts > 0]))


def _by_cohort(arm_codes: Ints, arms: dict[int, Arm], days: Longs, plan: ExperimentPlan) -> tuple[Ints, dict[int, Arm]]:
    """Cuts each arm of an experiment whose split changed into one for each cohort."""
    most = max(map(len, plan.cohorts.values()))
    firsts = np.full((most, max(arms) + 1), LATEST)  # by cohort and arm
    for code, (experiment, _, _) in arms.items():
        own = plan.cohorts.get(experiment, [])
        firsts[: len(own), code] = own
    cohorts = np.zeros(len(days), np.int32)
    for by_arm in firsts[1:]:
        cohorts += days >= by_arm[arm_codes]
    paired = pair_up(arm_codes, max(arms) + 1, cohorts, most)
    codes = np.flatnonzero(paired.counts).tolist()
    return paired.codes, {
        code: (*arms[old][:2], cohort) for code, (old, cohort) in zip(codes, paired.pairs, strict=True)
    }


def enrol_users(
    fragment: ExperimentFragment, tally: Counter[str], users_tally: Counter[str], evidence: Evidence
) -> Enrolments:
    plan, timeline = fragment.plan, fragment.plan.timeline
    rows, sieve, slots, experiments, groups, times = read_assignments(fragment, tally)
    is_assigned = np.zeros(fragment.slot_count + 1, np.bool_)
    assignment_kernels.mark(slots, is_assigned)
    users = _Users(is_assigned, {}, {})
    if plan.has_users:
        users = _read_users(fragment, is_assigned, users_tally)
        sieve.drop("not_in_users", ~users.is_listed[slots])

    _note_lost_rows(sieve, experiments, groups, evidence)
    kept = sieve.selection()
    slots = slots[kept]
    times = times[kept]
    experiments = experiments.take(kept)
    groups = groups.take(kept)
    paired = pair_up(experiments.codes, len(experiments.names), groups.codes, len(groups.names))
    [used_codes] = np.nonzero(paired.counts)
    spelled = [(experiments.names[experiment], groups.names[group] or "") for experiment, group in paired.pairs]

    repeats = _Repeats(slots, experiments, groups, times, fragment.slot_count)
    starts = times[repeats.earliest]
    ends = None if timeline.window is None else starts + timeline.window
    counted = Sieve(len(starts), tally)
    counted.drop("in_two_groups", repeats.is_in_two_groups, repeats.row_counts)
    if repeats.is_in_two_groups.any():
        torn = np.arange(len(slots))[repeats.earliest][repeats.is_in_two_groups]
        _note_two_groups(slots[torn], experiments.take(torn), fragment.bucket, evidence)
    if timeline.events_until < LATEST:
        counted.drop("assigned_after_to", starts >= timeline.events_until, repeats.row_counts)
    if timeline.last_complete_start < LATEST:
        counted.drop("window_incomplete", starts > timeline.last_complete_start, repeats.row_counts)
    if any(experiment.end < LATEST for experiment in plan.design):
        stops = np.array([timeline.dates_of(each)[1] for each in plan.design])[experiments.codes[repeats.earliest]]
        if ends is not None and timeline.last_complete_start < LATEST:
            counted.drop("window_incomplete", ends > stops, repeats.row_counts)
        ends = stops if ends is None else np.minimum(ends, stops)
    staying = counted.selection()
    slots = slots[repeats.earliest][staying]
    starts = starts[staying]
    row_count = len(slots) if repeats.row_counts is None else int(repeats.row_counts[staying].sum())
    tally.update(used=len(slots), repeated=row_count - len(slots))

    arm_codes = paired.codes[repeats.earliest][staying]
    arms = {
        code: (name, fold_header(group), 0) for code, (name, group) in zip(used_codes.tolist(), spelled, strict=True)
    }
    if len(slots) and plan.cohorts:
        arm_codes, arms = _by_cohort(arm_codes, arms, timeline.arrivals_of(starts), plan)
    elif len(slots) and timeline.assigned_at:
        _count_arrivals(arm_codes, arms, timeline.arrivals_of(starts), evidence)

    def split_values(split: Attribute) -> Coded:
        if split.is_of_users:
            return users.splits[split].take(slots)
        codes, names = rows.labels(split.column)
        return Coded(repeats.smallest(codes[kept])[staying], names)

    def covariate_values(covariate: Attribute) -> Floats:
        if covariate.is_of_users:
            return users.covariates[covariate][slots]
        return repeats.smallest(rows.floats(covariate.column)[kept])[staying]

    return Enrolments(
        slots,
        starts if timeline.event_time else np.full(len(slots), EARLIEST),
        None if ends is None or timeline.event_time is None else ends[staying],
        arm_codes,
        arms,
        [split_values(split) for split in plan.splits],
        {covariate: covariate_values(covariate) for covariate in plan.covariates},
        is_assigned,
        Counter(dict(zip(spelled, paired.counts[used_codes].tolist(), strict=True))),
    )
