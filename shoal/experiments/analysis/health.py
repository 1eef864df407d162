"""Reasons to distrust an experiment's results. Each finding is a sentence, under the name of its check.

A check that fails withholds the verdicts. One that could not run says so, and is never counted as passed.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shoal.experiments import phrases
from shoal.experiments.analysis.arms import of_experiment
from shoal.experiments.analysis.blocks import Blocks
from shoal.experiments.analysis.misspellings import Misspelled
from shoal.experiments.enrolment.evidence import Evidence
from shoal.experiments.enrolment.segments import WHOLE
from shoal.experiments.planning.plan import ExperimentPlan
from shoal.experiments.planning.timeline import Timeline
from shoal.experiments.result_types import (
    GroupFigures,
    Health,
    MeasuredExperiment,
    ResultBlock,
    Triggered,
)
from shoal.experiments.spec.metrics import Metric
from shoal.experiments.stats.fisher import fisher_p
from shoal.experiments.stats.inference import CHECK_LEVEL, sample_ratio_p
from shoal.experiments.stats.moments import LEAST, MEAN, MOST, PAIR, USERS, VALUE, Moments
from shoal.experiments.stats.periods import Arrivals
from shoal.experiments.stats.sample_ratio import persistence_p, rounded_split, togetherness_p, triggering_p, waiting_p
from shoal.native.working_arrays import Floats
from shoal.types.identifiers import fold_header

_DOMINANT_SHARE = 0.2  # of a group's variance: five users like that one would be all of it
_MIN_USERS = 200  # among fewer, such a share is nothing unusual
_LARGE_SHARE = 0.1  # of users or rows, lost without having been asked for
_GUEST_SHARE = 0.25  # of events, which may be of people who were not signed in
_NOTABLE_SHARE = 0.01  # of users, where the loss falls on one group or comes from the spelling of ids
_MIN_LOPSIDED_ROWS = 10
_MOST_DOUBLINGS = 33  # A minute that has doubled so often is longer than the calendar.
_LACKING = {"null_id": "a user id", "null_time": "a time", "null_cluster": "a cluster"}


class SourceRows(NamedTuple):
    name: str  # for a sentence, as in "12 events of orders"
    tally: Counter[str]  # how many were used, and how many were dropped for each reason
    has_visitors: bool  # The events have a second kind of id, for those who lack the first.
    has_times: bool


class Circumstances(NamedTuple):
    """What the checks need to know of the whole run."""

    plan: ExperimentPlan
    evidence: Evidence
    arrivals: Mapping[str | None, Arrivals]  # by experiment
    has_other_rows: bool  # Rows without a group are expected, as in a log.
    sources: list[SourceRows]
    has_one_input: bool
    has_ids: bool
    ids_in_two_groups: Callable[[str | None], list[str]]  # by experiment
    misspelled: Mapping[str | None, Misspelled]  # by experiment
    recorded: Callable[[], Timeline]  # The plan's timeline, with the last day of each source. That may take a read.
    accepted: Sequence[str]  # checks that do not withhold the verdicts
    quotes_ids: bool  # A result that is kept does not, since it would outlive the erasure of those users.


def is_mismatched(block: ResultBlock, check_count: int = 1) -> bool:
    return block["srm_p"] is not None and block["srm_p"] < CHECK_LEVEL / check_count


def _expected_split(experiment: MeasuredExperiment) -> str:
    """The words for what the groups' sizes were tested against."""
    is_assumed = experiment["equal_shares_assumed"]
    periods = experiment.get("periods", [])
    if is_mismatched(experiment) and len(periods) > 1:
        plan = "an equal split" if is_assumed else "what was planned"
        seen = dict.fromkeys(f"--split {rounded_split(period['users'])}" for period in periods)
        return f"{plan}. If it was ramped, give each split that was planned; those seen are {' '.join(seen)}"
    return "an equal split, which was assumed; give another with --split" if is_assumed else "the planned split"


def _sample_ratio(experiment: MeasuredExperiment, where: str) -> Iterator[str]:
    def finding(block: ResultBlock, place: str, suspect: str) -> str:
        return (
            f"Sample ratio mismatch{place} (p = {block['srm_p']:.2g}): the groups' sizes do not fit "
            f"{_expected_split(experiment)}. Find the cause before trusting {suspect}."
        )

    if is_mismatched(experiment):
        yield finding(experiment, where, "the results")
        return
    for split in experiment["splits"]:
        if is_mismatched(split, len(experiment["splits"])):
            yield finding(split, f"{where} where {split['by']} is {split['value'] or 'missing'}", "that split")


def _split_by_day(experiment: MeasuredExperiment, where: str, *, is_scheduled: bool) -> Iterator[str]:
    """Where phases say when the split changes, it is the sample ratio that tells of any other change."""
    periods = experiment.get("periods")
    if not periods or is_scheduled:
        return
    if len(periods) > 1:
        change = f"changed{where}: {'; '.join(map(phrases.period, periods))}"
    else:
        change = f"was planned to change{where}"
    yield (
        f"The split {change}. Groups are compared among users who were assigned on the same days, so a difference "
        "is not that of their plain means."
    )


def _dropped_rows(experiment: MeasuredExperiment, key: str | None, run: Circumstances, where: str) -> Iterator[str]:
    users = experiment["users"]
    user_count = sum(experiment["users"].values())
    torn_count = run.evidence.in_two_groups[key]
    if torn_count > _LARGE_SHARE * (user_count + torn_count):
        samples = f", such as {', '.join(map(repr, run.ids_in_two_groups(key)))}" if run.quotes_ids else ""
        yield (
            f"{torn_count:,} of {user_count + torn_count:,} users{where} are in two groups and were left out"
            f"{samples}. Check that assignment sticks to --unit, and that "
            "the rows are of one experiment."
        )
    ungrouped_count = 0 if run.has_other_rows else run.evidence.lost_rows[key, "", "null_group"]
    if ungrouped_count > _LARGE_SHARE * (user_count + ungrouped_count):
        yield (
            f"{ungrouped_count:,} assignments{where} lack a group and were left out. "
            "Check that they are outside the experiment."
        )
    for reason, lacking in _LACKING.items():
        lost = {group: run.evidence.lost_rows[key, fold_header(group), reason] for group in users}
        total = sum(lost.values())
        p = sample_ratio_p(list(lost.values()), list(users.values()))
        is_lopsided = (
            total >= max(_MIN_LOPSIDED_ROWS, _NOTABLE_SHARE * user_count) and p is not None and p < CHECK_LEVEL
        )
        is_lopsided &= not run.plan.cluster  # The rows of one cluster are lost together, and fall on one group.
        is_large = total > _LARGE_SHARE * (user_count + total)
        if is_lopsided or is_large:
            sizes = phrases.sizes(lost)
            yield f"{total:,} assignments{where} lack {lacking} and were left out: {sizes}. Find out whose they are."
    for name, events, has_visitors, _ in run.sources:
        # An event without a time is a fault, unless its row is also that of a user who did nothing.
        limits = {
            "null_id": 1 if has_visitors else _GUEST_SHARE,
            "null_time": 1 if run.has_one_input else _NOTABLE_SHARE,
        }
        for reason, limit in limits.items():
            # The ids of events before the experiment are not looked at.
            total = events.total() - (events["before_experiment"] if reason == "null_id" else 0)
            if events[reason] > limit * total:
                yield (
                    f"{events[reason]:,} of {total:,} {name} lack {_LACKING[reason]} and do not count. "
                    "Check that the right column is used, and whose they are."
                )


def _early_events(
    experiment: MeasuredExperiment, key: str | None, users: Floats, run: Circumstances, where: str
) -> Iterator[str]:
    """No treatment acts before assignment, so the groups must be alike in how many users had events by then."""
    control, *others = groups = list(experiment["users"])
    early = _by_cohort(run.evidence.early_users, groups, key, run).T.copy()
    for at, group in enumerate(others, 1):
        ours = early[at]
        our_users = users[:, at].copy()
        theirs = early[0]
        their_users = users[:, 0].copy()
        level = CHECK_LEVEL / (len(others) * len(users))
        if (ours + theirs).any() and fisher_p(ours, our_users, theirs, their_users, False).min() < level:
            yield (
                f"Events before assignment were dropped for {ours.sum() / our_users.sum():.1%} of {group}'s users"
                f"{where}, and for {theirs.sum() / their_users.sum():.1%} of {control}'s. Check that every group's "
                "assignment is logged at the same step."
            )


def _cohorts(key: str | None, run: Circumstances) -> range:
    return range(len(run.plan.cohorts.get(key, ())) or 1)


def _by_cohort(
    counts: Counter[tuple[str | None, str, int]], groups: list[str], key: str | None, run: Circumstances
) -> Floats:
    return np.array([[counts[key, fold_header(group), at] for group in groups] for at in _cohorts(key, run)], float)


def trigger_counts(groups: list[str], key: str | None, run: Circumstances) -> Triggered:
    assigned, triggered = (
        _by_cohort(each, groups, key, run) for each in (run.evidence.assigned_users, run.evidence.triggered_users)
    )
    return {
        "assigned": dict(zip(groups, map(int, assigned.sum(axis=0)), strict=True)),
        "triggered": dict(zip(groups, map(int, triggered.sum(axis=0)), strict=True)),
        "p": triggering_p(triggered, assigned),
    }


def _trigger(experiment: MeasuredExperiment, key: str | None, run: Circumstances, where: str) -> Iterator[str]:
    """If a treatment changes who meets the trigger, the users who are compared are no longer alike."""
    counts = trigger_counts(list(experiment["users"]), key, run)
    assigned = counts["assigned"]
    if counts["p"] is not None and counts["p"] < CHECK_LEVEL:
        shares = ", ".join(
            f"{group} {count / max(assigned[group], 1):.1%}" for group, count in counts["triggered"].items()
        )
        yield (
            f"The groups{where} meet the trigger at different rates (p = {counts['p']:.2g}): {shares}. Choose an event "
            "that comes before users can see a difference, and that every group logs."
        )
    if "periods" not in experiment:
        p = sample_ratio_p(list(assigned.values()), [experiment["planned_shares"][group] for group in assigned])
        if p is not None and p < CHECK_LEVEL and not is_mismatched(experiment):
            yield (
                f"Sample ratio mismatch{where} before the trigger (p = {p:.2g}): {phrases.sizes(assigned)} do not fit "
                f"{_expected_split(experiment)}. Find the cause before trusting the results."
            )


def _trigger_time(experiment: MeasuredExperiment, key: str | None, run: Circumstances, where: str) -> Iterator[str]:
    """A group that meets the trigger later has less time left for its events to count in."""
    groups, waits = list(experiment["users"]), run.evidence.trigger_waits
    lengths, cohorts = range(_MOST_DOUBLINGS), _cohorts(key, run)
    users = np.array(
        [[[waits[key, fold_header(group), at, each] for each in lengths] for group in groups] for at in cohorts], float
    )
    if (p := waiting_p(users)) is not None and p < CHECK_LEVEL:
        typical = users.sum(axis=0) @ np.array(lengths) / np.maximum(users.sum(axis=(0, 2)), 1)
        yield (
            f"Group {groups[typical.argmax()]}{where} takes longer to meet the trigger than {groups[typical.argmin()]} "
            f"(p = {p:.2g}), so their events count from different moments. Choose an event that comes before users can "
            "see a difference."
        )


def _clusters(experiment: MeasuredExperiment, torn_count: int, where: str) -> Iterator[str]:
    count = sum(experiment["clusters"].values()) - torn_count
    if torn_count > _LARGE_SHARE * count:
        yield (
            f"{torn_count:,} of {count:,} clusters{where} have users in several groups. Check that --cluster names "
            "what was assigned."
        )


def _switching(experiment: MeasuredExperiment, key: str | None, run: Circumstances, where: str) -> Iterator[str]:
    """Periods that get their group together, in several units or in a row, are not independent."""
    time = run.plan.timeline.assigned_at
    if time and (p := togetherness_p(run.arrivals[key].counts)) is not None and p < CHECK_LEVEL:
        yield (
            f"The units{where} tend to have the same group in the same period (p = {p:.2g}), so the intervals are too "
            f"narrow. If they were switched together, add --cluster {time.column.name}."
        )
    steps, switches = (run.evidence.steps[key, False] + run.evidence.steps[key, True]), run.evidence.steps[key, True]
    if (p := persistence_p(switches, steps, list(experiment["users"].values()))) is not None and p < CHECK_LEVEL:
        yield (
            f"The units{where} change their group after only {switches / steps:.0%} of their periods (p = {p:.2g}), so "
            "the intervals are too narrow. Give --switchback the length for which a group was drawn."
        )


def _ids(experiment: MeasuredExperiment, key: str | None, run: Circumstances) -> Iterator[str]:
    count, misspellings = run.misspelled.get(key, Misspelled(0, []))
    if count > _NOTABLE_SHARE * sum(experiment["users_with_events"].values()):
        samples = ", ".join(f"{each.in_events!r} for {each.assigned!r}" for each in misspellings)
        how = f"such as {samples}" if run.quotes_ids else "in letter case, spaces, leading zeros or dashes"
        yield (
            f"The events spell {count:,} ids differently from the assignments, {how}. "
            "Those events do not count. Spell the ids alike."
        )


def _outliers(groups: list[str], measured: Moments, run: Circumstances, where: str) -> Iterator[str]:
    mean = measured[..., MEAN[VALUE]]
    least = measured[..., LEAST]
    most = measured[..., MOST]
    extremes = np.where(most - mean >= mean - least, most, least)
    squares = measured[..., PAIR[VALUE, VALUE]]
    shares = (extremes - mean) ** 2 / np.where((measured[..., USERS] >= _MIN_USERS) & (squares > 0), squares, np.inf)
    for at in np.flatnonzero(shares.max(axis=0) >= _DOMINANT_SHARE).tolist():
        metric = run.plan.metrics[at]
        group = int(shares[:, at].argmax())
        if metric.quantile is not None:  # An extreme user does not move a quantile.
            continue
        can_cap = metric.caps is None and extremes[group, at] > max(mean[group, at], 1)
        advice = f"--cap {metric.name}=99% would narrow its interval." if can_cap else "That widens its interval."
        value = f" with {extremes[group, at]:,.6g}" if run.quotes_ids else ""
        yield (
            f"A few users drive {metric.name}{where}: in group {groups[group]}, one{value} "
            f"makes up {shares[group, at]:.0%} of the variance. {advice}"
        )


def _covariate_tests(experiment: MeasuredExperiment) -> list[tuple[float, str, str]]:
    return [
        (p, metric, group)
        for metric, groups in experiment["metrics"].items()
        for group, figures in groups.items()
        if (p := figures.get("covariate_p")) is not None
    ]


def _balance(experiment: MeasuredExperiment, where: str) -> Iterator[str]:
    tests = _covariate_tests(experiment)
    for p, metric, group in tests:
        if p < CHECK_LEVEL / len(tests):
            yield (
                f"The covariate of {metric}{where} differs between {group} and the control (p = {p:.2g}). If it was "
                "measured after assignment, adjusting by it hides the effect; otherwise the groups were not random."
            )


def unadjusted_metrics(experiment: MeasuredExperiment, plan: ExperimentPlan) -> Iterator[str]:
    """A warning about the metrics that were to be adjusted by a covariate, and could not be."""
    adjusted = {metric for _, metric, _ in _covariate_tests(experiment)}
    missed = [metric for metric in plan.metrics if metric.is_adjusted and metric.name not in adjusted]
    if missed and experiment["control"] is not None and len(experiment["users"]) > 1:
        cause = "no user has such events before assignment" if missed[0].looks_back else "the covariate does not vary"
        yield (
            f"Nothing was adjusted in {', '.join(metric.name for metric in missed)}"
            f"{of_experiment(experiment['name'])}: {cause}, or there are too few users."
        )


def _matches_nothing(metric: Metric, groups: Collection[GroupFigures], user_count: int) -> bool:
    if metric.quantile is not None or not any(each.condition or each.steps for each in metric.aggregates):
        return False
    is_zero = not any(each["mean"] or each["variance"] for each in groups)
    # If only some users have a value, as with an average, then they are those who matched.
    return is_zero and sum(each["users"] for each in groups) in (0, user_count)


def empty_metrics(experiment: MeasuredExperiment, plan: ExperimentPlan) -> Iterator[str]:
    """Warnings about the metrics that say nothing, which would otherwise look as if they had not moved."""
    of = of_experiment(experiment["name"])
    for metric in plan.metrics if sum(experiment["users_with_events"].values()) else ():
        groups = experiment["metrics"][metric.name].values()
        if metric.period and not any(each["users"] for each in groups):
            yield f"No user{of} counts in {metric.name}. Its window has to end by the last day of the events."
        elif _matches_nothing(metric, groups, sum(experiment["users"].values())):
            yield f"No user{of} has any {metric.name}. Check how its condition spells the values."


def _obstacles(experiment: MeasuredExperiment, measured: Moments, run: Circumstances) -> dict[str, str]:
    """Returns, for each check that cannot run, the reason why."""
    plan, reasons = run.plan, {}
    if not run.has_ids:
        reasons["ids"] = "each row is a user"
    elif not any(source.tally.total() for source in run.sources):
        reasons["ids"] = "there are no events"
    if plan.timeline.assigned_at is None:
        reasons["split_by_day"] = reasons["trigger_time"] = "the assignments have no times"
    if plan.timeline.assigned_at is None or not any(source.has_times for source in run.sources):
        reasons["early_events"] = "it takes times of both assignments and events"
    if plan.cluster or plan.timeline.switchback is not None:
        of_users = "split_by_day", "early_events", "trigger", "trigger_time"
        reasons |= dict.fromkeys(of_users, "it takes users who were assigned one by one")
    if len(experiment["users"]) < 2:
        comparing = "sample_ratio", "split_by_day", "early_events", "trigger", "trigger_time"
        reasons |= dict.fromkeys(comparing, "there is only one group")
    if measured[..., USERS].max() < _MIN_USERS:
        reasons["outliers"] = f"no group has {_MIN_USERS} users"
    if not _covariate_tests(experiment):
        reasons["covariate_balance"] = "nothing was adjusted"
    return reasons


def check_health(
    experiment: MeasuredExperiment, key: str | None, measured: Moments, blocks: Blocks, run: Circumstances
) -> Health:
    """`key` is the experiment's name in the data. `measured` is by group and metric."""
    users = blocks.units_by_cohort(key, blocks.places[key][WHOLE, None])
    where = of_experiment(experiment["name"], "in")
    is_scheduled = blocks.histories[key].is_scheduled and not is_mismatched(experiment)
    checks = {
        "sample_ratio": _sample_ratio(experiment, where),
        "split_by_day": _split_by_day(experiment, where, is_scheduled=is_scheduled),
        "dropped_rows": _dropped_rows(experiment, key, run, where),
        "early_events": _early_events(experiment, key, users, run, where),
        "ids": _ids(experiment, key, run),
        "outliers": _outliers(list(experiment["users"]), measured, run, where),
    }
    if run.plan.cluster:
        checks["clusters"] = _clusters(experiment, blocks.torn_cluster_count(key), where)
    elif run.plan.timeline.switchback is not None:
        checks["switching"] = _switching(experiment, key, run, where)
    if run.plan.eligibility_of(key).trigger is not None:
        checks["trigger"] = _trigger(experiment, key, run, where)
        checks["trigger_time"] = _trigger_time(experiment, key, run, where)
    if run.plan.design:  # An experiment file assigns the events' own ids, so their spellings cannot differ.
        del checks["ids"]
    if any(metric.is_adjusted for metric in run.plan.metrics):
        checks["covariate_balance"] = _balance(experiment, where)
    obstacles = _obstacles(experiment, measured, run)
    findings = {check: list(found) for check, found in checks.items() if check not in obstacles}
    failed = ["sample_ratio"] if is_mismatched(experiment) else []
    failed += ["trigger"] if findings.get("trigger") else []
    failed += [check for check in phrases.ACCEPTABLE_CHECKS if findings.get(check) and check not in run.accepted]
    for check in set(failed) & set(phrases.ACCEPTABLE_CHECKS):
        findings[check][-1] += f" If the cause is harmless, say --accept-check {check}."
    not_checked = {check: obstacles[check] for check in checks if check in obstacles}
    return {"health": findings, "failed_checks": failed, "not_checked": not_checked}
