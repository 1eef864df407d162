"""For one bucket: from assignment rows to one enrolment for each user and experiment that counts."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.experiments.enrolment import kernels
from shoal.experiments.enrolment.assignments import Assignments, Sieve, read_rows, reading_of
from shoal.experiments.enrolment.evidence import SAMPLE_COUNT, Evidence
from shoal.experiments.enrolment.row_selection import Chosen, Coded, chosen_of, pair_up
from shoal.experiments.planning.plan import ExperimentFragment, ExperimentPlan
from shoal.experiments.spec.metrics import Attribute
from shoal.experiments.stats.periods import BucketArrivals
from shoal.native.counting_sort import count_codes, places_of, take
from shoal.native.working_arrays import Floats, Ints, Longs, Mask, Places, read_only, scratch
from shoal.storage.order.run_store import RunStore
from shoal.storage.order.user_rows import LATEST
from shoal.types.identifiers import fold_header

Arm = tuple[str | None, str, int]  # an experiment, one of its groups, and a cohort of its users


class Starts(NamedTuple):
    """From when users' events count, in the timeline's ticks. There is an entry for each enrolment, in slot order."""

    slots: Ints
    assigned: Longs
    starts: Longs  # the time of assignment, or of the trigger
    stops: Longs | None  # the end of the experiment, if an experiment file gives any one

    def part(self, block: slice) -> "Starts":
        stops = None if self.stops is None else self.stops[block]
        return Starts(self.slots[block], self.assigned[block], self.starts[block], stops)


@dataclass
class Enrolments:
    """The users of each experiment, as arrays with an entry for each enrolment."""

    starts: Starts
    arm_codes: Ints
    arms: dict[int, Arm]  # by code, with groups under their folded names, so two codes may have one arm
    splits: list[Coded]
    covariates: dict[Attribute, Floats]
    left_out: Places  # as slot + 1: the users with a row in the experiments asked for, and no enrolment
    spellings: Counter[tuple[str | None, str]]  # how many rows spell a group of an experiment in each way


class _Users(NamedTuple):
    """What is known of each user, indexed by slot. Of a user's several values, the smallest is kept."""

    is_listed: NDArray[np.bool_]
    splits: dict[Attribute, Coded]
    covariates: dict[Attribute, Floats]


def marked(slots: Ints, slot_count: int) -> Mask:
    """Is indexed by slot. An extra entry at the end takes the -1 of NULL ids."""
    is_marked = np.zeros(slot_count + 1, np.bool_)
    is_marked[slots] = True
    return is_marked


def _read_users(fragment: ExperimentFragment, store: RunStore, is_assigned: Mask, tally: Counter[str]) -> _Users:
    plan = fragment.plan
    splits, covariates = ([each for each in given if each.is_of_users] for given in (plan.splits, plan.covariates))
    reading = reading_of((each.column for each in splits), (each.column for each in covariates), plan.users_where)
    rows, _ = read_rows(store, fragment.users, reading, fragment.slot_count)
    slots = rows.slots()
    sieve = Sieve(rows.row_count, tally)
    sieve.drop_null_ids(slots)
    sieve.require(rows, plan.users_where)
    sieve.drop("unassigned_user", ~is_assigned[slots])
    listed = slots[sieve.kept]
    users = _Users(marked(listed, fragment.slot_count), {}, {})
    tally.update(used=int(users.is_listed.sum()), repeated=len(listed) - int(users.is_listed.sum()))
    for split in splits:
        codes, names = rows.labels(split.column)
        users.splits[split] = Coded(np.full(len(is_assigned), len(names) - 1, codes.dtype), names)
        np.minimum.at(users.splits[split].codes, listed, codes[sieve.kept])
    for covariate in covariates:
        users.covariates[covariate] = np.full(len(is_assigned), np.nan)
        np.fmin.at(users.covariates[covariate], listed, rows.floats(covariate.column)[sieve.kept])
    return users


class _Repeats:
    """Which rows are the same user in the same experiment. Mostly none are, and then every row stands for itself."""

    def __init__(self, slots: Ints, experiments: Coded, groups: Coded, times: Longs) -> None:
        self.rows: Chosen = None  # one of each enrolment's
        self.starts = self._times = times
        self.row_counts: Ints | None = None
        self.is_in_two_groups = np.zeros(0, np.bool_)
        given, unseen = (read_only(slots), read_only(experiments.codes)), np.full(len(experiments.names), -1, np.int32)
        if not kernels.has_repeats(*given, unseen.copy()):
            return
        self._owners = scratch(len(slots), np.uint32)
        count = kernels.number_enrolments(*given, unseen, np.zeros(len(unseen), np.uint32), self._owners)
        folded = [fold_header(name or "") for name in groups.names]
        own_groups = groups.codes
        if len(set(folded)) < len(folded):  # Two spellings are one group.
            own_groups = np.unique(folded, return_inverse=True)[1].astype(own_groups.dtype)[own_groups]
        self.rows, self.row_counts = scratch(count, np.uint32), np.zeros(count, np.int32)
        self.starts, self.is_in_two_groups = scratch(count, np.int64, LATEST), np.zeros(count, np.bool_)
        kernels.reduce_repeats(
            self._owners,
            read_only(own_groups),
            read_only(times),
            self.rows,
            self.row_counts,
            self.starts,
            self.is_in_two_groups,
        )

    def smallest(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns each enrolment's value from its earliest row. On a tie the smallest value wins."""
        if self.rows is None:
            return values
        [earliest] = np.nonzero(self._times == take(self.starts, self._owners))
        owners, candidates = self._owners[earliest], values[earliest]
        chosen = np.empty(len(self.rows), values.dtype)
        chosen[owners] = candidates
        np.fmin.at(chosen, owners, candidates)
        return chosen


def _note_lost_rows(sieve: Sieve, experiments: Coded, groups: Coded, evidence: Evidence) -> None:
    for reason in sieve.dropped.keys() & {"null_id", "null_time"}:
        [rows] = np.nonzero(sieve.dropped[reason])
        paired = pair_up(experiments.codes[rows], len(experiments.names), groups.codes[rows], range(len(groups.names)))
        for (experiment, group), count in zip(paired.pairs, paired.counts[paired.counts > 0].tolist(), strict=True):
            evidence.lost_rows[experiments.names[experiment], fold_header(groups.names[group] or ""), reason] += count


def _note_two_groups(slots: Ints, experiments: Coded, bucket: int, evidence: Evidence) -> None:
    for code in np.unique(experiments.codes).tolist():
        own = slots[experiments.codes == code]
        name = experiments.names[code]
        evidence.in_two_groups[name] = len(own)
        evidence.samples[name] = [(bucket, slot) for slot in own[:SAMPLE_COUNT].tolist()]


def _count_arrivals(arm_codes: Ints, arms: dict[int, Arm], days: Longs, evidence: Evidence) -> None:
    paired = pair_up(arm_codes, max(arms) + 1, days, range(int(days.min()), int(days.max()) + 1))
    named = {code: arm[:2] for code, arm in arms.items()}
    evidence.arrivals.append(BucketArrivals(named, *paired.firsts_and_seconds, paired.counts[paired.counts > 0]))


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
    paired = pair_up(arm_codes, max(arms) + 1, cohorts, range(most))
    codes = np.flatnonzero(paired.counts).tolist()
    return paired.codes, {
        code: (*arms[old][:2], cohort) for code, (old, cohort) in zip(codes, paired.pairs, strict=True)
    }


def _count_by_arm(arm_codes: Ints, arms: dict[int, Arm], into: Counter[Arm]) -> None:
    counts = count_codes(arm_codes, max(arms, default=0) + 1).tolist()
    for code, arm in arms.items():
        into[arm] += counts[code]


def _count_waits(arm_codes: Ints, arms: dict[int, Arm], microseconds: Longs, evidence: Evidence) -> None:
    if not len(arm_codes):
        return
    doublings = np.log2(1 + microseconds / 60e6).astype(np.int32)
    paired = pair_up(arm_codes, max(arms) + 1, doublings, range(int(doublings.max()) + 1))
    for (code, doubling), count in zip(paired.pairs, paired.counts[paired.counts > 0].tolist(), strict=True):
        evidence.trigger_waits[*arms[code], doubling] += count


def _left_out(every_slot: Ints, enrolled: Ints, slot_count: int) -> Places:
    return places_of((marked(every_slot, slot_count) & ~marked(enrolled, slot_count))[:-1]) + np.uint32(1)


def enrol_users(
    fragment: ExperimentFragment,
    store: RunStore,
    assignments: Assignments,
    tallies: dict[str, Counter[str]],
    evidence: Evidence,
    find_triggers: Callable[[Starts], Longs],
) -> Enrolments:
    """`find_triggers` gives the time of each user's trigger, or LATEST for none."""
    plan, timeline, tally = fragment.plan, fragment.plan.timeline, tallies["assignments"]
    rows, sieve, every_slot, experiments, groups, times = assignments
    users = _Users(np.zeros(0, np.bool_), {}, {})
    if plan.has_users:
        users = _read_users(fragment, store, marked(every_slot, fragment.slot_count), tallies["users"])
        sieve.drop("not_in_users", ~users.is_listed[every_slot])

    _note_lost_rows(sieve, experiments, groups, evidence)
    kept = sieve.selection()
    slots, experiments, groups = chosen_of(every_slot, kept), experiments.take(kept), groups.take(kept)
    paired = pair_up(experiments.codes, len(experiments.names), groups.codes, range(len(groups.names)))
    [used_codes] = np.nonzero(paired.counts)
    spelled = [(experiments.names[experiment], groups.names[group] or "") for experiment, group in paired.pairs]
    arms = {
        code: (name, fold_header(group), 0) for code, (name, group) in zip(used_codes.tolist(), spelled, strict=True)
    }

    # From here on there is an entry for each enrolment.
    repeats = _Repeats(slots, experiments, groups, chosen_of(times, kept))
    slots, arm_codes, assigned = chosen_of(slots, repeats.rows), chosen_of(paired.codes, repeats.rows), repeats.starts
    counted = Sieve(len(slots), tally)
    counted.drop("in_two_groups", repeats.is_in_two_groups, repeats.row_counts)
    if repeats.is_in_two_groups.any():
        torn = places_of(repeats.is_in_two_groups)
        _note_two_groups(slots[torn], experiments.take(repeats.rows).take(torn), fragment.bucket, evidence)
    if timeline.assigned_until < LATEST:
        counted.drop("assigned_after_to", assigned >= timeline.assigned_until, repeats.row_counts)
    if len(slots) and plan.cohorts:
        arm_codes, arms = _by_cohort(arm_codes, arms, timeline.arrivals_of(assigned), plan)
    stops = None
    if any(experiment.end < LATEST for experiment in plan.design):
        stops = np.array([timeline.dates_of(each)[1] for each in plan.design])[experiments.take(repeats.rows).codes]
    starts = assigned
    if plan.trigger is not None:
        starts = find_triggers(Starts(slots, assigned, assigned, stops))
        _count_by_arm(arm_codes[counted.kept], arms, evidence.assigned_users)
        counted.drop("not_triggered", starts == LATEST, repeats.row_counts)
        _count_by_arm(arm_codes[counted.kept], arms, evidence.triggered_users)
        if timeline.assigned_at is not None:
            waits = (starts - assigned)[counted.kept] * timeline.tick_microseconds
            _count_waits(arm_codes[counted.kept], arms, waits, evidence)
    if timeline.last_complete_start < LATEST:
        counted.drop("window_incomplete", starts > timeline.last_complete_start, repeats.row_counts)
        if stops is not None and timeline.window is not None:
            ends = starts + timeline.window // timeline.tick_microseconds
            counted.drop("window_incomplete", ends > stops, repeats.row_counts)

    staying = counted.selection()
    slots, arm_codes, assigned = (chosen_of(each, staying) for each in (slots, arm_codes, assigned))
    starts = assigned if plan.trigger is None else chosen_of(starts, staying)
    row_count = len(slots) if repeats.row_counts is None else int(chosen_of(repeats.row_counts, staying).sum())
    tally.update(used=len(slots), repeated=row_count - len(slots))
    if len(slots) and timeline.assigned_at and not plan.cohorts:
        _count_arrivals(arm_codes, arms, timeline.arrivals_of(assigned), evidence)

    def of_enrolments(by_row: NDArray[Any]) -> NDArray[Any]:
        return chosen_of(repeats.smallest(chosen_of(by_row, kept)), staying)

    def split_values(split: Attribute) -> Coded:
        if split.is_of_users:
            return users.splits[split].take(slots.view(np.uint32))
        codes, names = rows.labels(split.column)
        return Coded(of_enrolments(codes), names)

    def covariate_values(covariate: Attribute) -> Floats:
        return (
            users.covariates[covariate][slots]
            if covariate.is_of_users
            else of_enrolments(rows.floats(covariate.column))
        )

    is_whole = kept is None and staying is None
    return Enrolments(
        Starts(slots, assigned, starts, None if stops is None else chosen_of(stops, staying)),
        arm_codes,
        arms,
        [split_values(split) for split in plan.splits],
        {covariate: covariate_values(covariate) for covariate in plan.covariates},
        np.zeros(0, np.uint32) if is_whole else _left_out(every_slot, slots, fragment.slot_count),
        Counter(dict(zip(spelled, paired.counts[used_codes].tolist(), strict=True))),
    )
