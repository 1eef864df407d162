"""For one bucket: from assignment rows to one enrolment for each user and experiment that counts."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.experiments.enrolment.assignments import Assignments, Sieve
from shoal.experiments.enrolment.evidence import SAMPLE_COUNT, Evidence
from shoal.experiments.enrolment.listed_users import ListedUsers, marked, read_users
from shoal.experiments.enrolment.repeats import Repeats, periods_of
from shoal.experiments.enrolment.row_selection import Coded, Keyed, chosen_of, pair_up
from shoal.experiments.planning.plan import ExperimentFragment, ExperimentPlan
from shoal.experiments.spec.metrics import Aggregate, Attribute
from shoal.experiments.stats.periods import BucketArrivals
from shoal.native.counting_sort import count_codes, places_of
from shoal.native.working_arrays import Floats, Ints, Longs, Mask, Places
from shoal.storage.order.run_store import RunStore
from shoal.storage.order.user_rows import LATEST
from shoal.types.identifiers import fold_header

Arm = tuple[str | None, str, int]  # an experiment, one of its groups, and a cohort of its users


class Starts(NamedTuple):
    """From when users' events count, in the timeline's ticks. There is an entry for each enrolment, in slot order."""

    slots: Ints
    assigned: Longs
    starts: Longs  # the time of assignment, or of the trigger
    stops: Longs | None  # the end of the experiment, if any has one

    def part(self, block: slice | Places) -> "Starts":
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
    clusters: Keyed | None
    left_out: Places  # as slot + 1: the users with a row in the experiments asked for, and no enrolment
    spellings: Counter[tuple[str | None, str]]  # how many rows spell a group of an experiment in each way


def _note_lost_rows(sieve: Sieve, experiments: Coded, groups: Coded, evidence: Evidence) -> None:
    for reason in sieve.dropped.keys() & {"null_id", "null_group", "null_time", "null_cluster"}:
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


def _count_steps(slots: Ints, arm_codes: Ints, arms: dict[int, Arm], times: Longs, evidence: Evidence) -> None:
    for experiment in {arm[0] for arm in arms.values()}:
        groups = {code: arm[1] for code, arm in arms.items() if arm[0] == experiment}
        numbers = np.full(max(arms) + 1, -1)
        numbers[list(groups)] = np.unique(list(groups.values()), return_inverse=True)[1]
        [own] = np.nonzero(numbers[arm_codes] >= 0)
        own = own[np.lexsort((times[own], slots[own]))]
        has_changed = (np.diff(numbers[arm_codes[own]]) != 0)[np.diff(slots[own]) == 0]
        evidence.steps.update(
            {(experiment, True): int(has_changed.sum()), (experiment, False): int((~has_changed).sum())}
        )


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


def _groups_in_partners(
    plan: ExperimentPlan, slots: Ints, experiments: Coded, groups: Coded, is_kept: Mask
) -> Iterator[Coded]:
    """Yields each enrolment's group in its experiment's first partner, then in the second, and so on."""
    width, codes = len(experiments.names) + 1, {name: code for code, name in enumerate(experiments.names)}
    keys = np.where(is_kept, slots.astype(np.int64) * width + experiments.codes, -1)
    order = keys.argsort()
    partners = [plan.partners.get(name, plan.partners.get(None, ())) for name in experiments.names]
    for at in range(max(map(len, plan.partners.values()))):
        others = [codes.get(own[at], width - 1) if at < len(own) else width - 1 for own in partners]
        wanted = slots.astype(np.int64) * width + experiments.spread(others)
        places = order[keys[order].searchsorted(wanted).clip(max=len(keys) - 1)]
        yield Coded(np.where(keys[places] == wanted, groups.codes[places], len(groups.names) - 1), groups.names)


def enrol_users(
    fragment: ExperimentFragment,
    store: RunStore,
    assignments: Assignments,
    tallies: dict[str, Counter[str]],
    evidence: Evidence,
    find_triggers: Callable[[list[Aggregate | None], Ints, Starts], Longs],
) -> Enrolments:
    """`find_triggers` gives the time of each user's trigger, or LATEST for none."""
    plan, timeline, tally = fragment.plan, fragment.plan.timeline, tallies["assignments"]
    rows, sieve, every_slot, experiments, groups, times = assignments
    users = ListedUsers(np.zeros(0, np.bool_), {}, {})
    if plan.has_users:
        users = read_users(fragment, store, marked(every_slot, fragment.slot_count), tallies["users"])
        sieve.drop("not_in_users", ~users.is_listed[every_slot])

    clusters = None
    if users.clusters is not None:
        clusters = Keyed(users.clusters.codes[every_slot], users.clusters.keys)
    elif plan.cluster:
        clusters = rows.keyed([each.column for each in plan.cluster])
    if clusters is not None:
        sieve.drop("null_cluster", clusters.codes == len(clusters.keys))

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
    times, units = chosen_of(times, kept), (experiments.codes, len(experiments.names))
    if timeline.switchback is not None:
        units = periods_of(slots, experiments, times, timeline)
        times = times + timeline.washout // timeline.tick_microseconds
    repeats = Repeats(slots, *units, groups, times)
    experiments = experiments.take(repeats.rows)
    slots, arm_codes, assigned = chosen_of(slots, repeats.rows), chosen_of(paired.codes, repeats.rows), repeats.starts
    counted = Sieve(len(slots), tally)
    counted.drop("in_two_groups", repeats.is_in_two_groups, repeats.row_counts)
    if repeats.is_in_two_groups.any():
        torn = places_of(repeats.is_in_two_groups)
        _note_two_groups(slots[torn], experiments.take(torn), fragment.bucket, evidence)
    if timeline.assigned_until < LATEST:
        counted.drop("assigned_after_to", assigned >= timeline.assigned_until, repeats.row_counts)
    if len(slots) and plan.cohorts:
        arm_codes, arms = _by_cohort(arm_codes, arms, timeline.arrivals_of(assigned), plan)
    in_partners = []
    if plan.partners:
        in_partners = list(_groups_in_partners(plan, slots, experiments, groups.take(repeats.rows), counted.kept))
        is_measured = [name in plan.partners or None in plan.partners for name in experiments.names]
        counted.drop("other_experiment", experiments.spread(is_measured) == 0)
    eligibility = list(map(plan.eligibility_of, experiments.names))
    stops = None
    if any(each.dates.end < LATEST for each in eligibility):
        stops = experiments.spread([timeline.dates_of(each.dates).end for each in eligibility])
    starts = assigned
    if plan.has_triggers:
        triggers = [each.trigger for each in eligibility]
        starts = find_triggers(triggers, experiments.codes, Starts(slots, assigned, assigned, stops))
        _count_by_arm(arm_codes[counted.kept], arms, evidence.assigned_users)
        counted.drop("not_triggered", starts == LATEST, repeats.row_counts)
        _count_by_arm(arm_codes[counted.kept], arms, evidence.triggered_users)
        if timeline.assigned_at is not None:
            waits = (starts - assigned)[counted.kept] * timeline.tick_microseconds
            _count_waits(arm_codes[counted.kept], arms, waits, evidence)
    if any(each.last_complete_start < LATEST for each in eligibility):
        last_starts = experiments.spread([each.last_complete_start for each in eligibility])
        counted.drop("window_incomplete", starts > last_starts, repeats.row_counts)
        if stops is not None and timeline.window is not None:
            ends = starts + timeline.window // timeline.tick_microseconds
            counted.drop("window_incomplete", ends > stops, repeats.row_counts)

    staying = counted.selection()
    slots, arm_codes, assigned = (chosen_of(each, staying) for each in (slots, arm_codes, assigned))
    starts = chosen_of(starts, staying) if plan.has_triggers else assigned
    row_count = len(slots) if repeats.row_counts is None else int(chosen_of(repeats.row_counts, staying).sum())
    tally.update(used=len(slots), repeated=row_count - len(slots))
    if len(slots) and plan.knows_arrivals and not plan.cohorts:
        _count_arrivals(arm_codes, arms, timeline.arrivals_of(assigned), evidence)
    if len(slots) and timeline.switchback is not None:
        _count_steps(slots, arm_codes, arms, assigned, evidence)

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
        [*map(split_values, plan.splits), *(each.take(staying) for each in in_partners)],
        {covariate: covariate_values(covariate) for covariate in plan.covariates},
        clusters and Keyed(of_enrolments(clusters.codes), clusters.keys),
        np.zeros(0, np.uint32) if is_whole else _left_out(every_slot, slots, fragment.slot_count),
        Counter(dict(zip(spelled, paired.counts[used_codes].tolist(), strict=True))),
    )
