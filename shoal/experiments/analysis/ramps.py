"""Plans the second pass of a run in which a split changed, once it is clear that the times are those of assignment."""

from collections.abc import Callable

from shoal.editlog.errors import InputError
from shoal.experiments.analysis.arms import phases_of
from shoal.experiments.colocation.relations import Colocated
from shoal.experiments.colocation.time_scales import time_column
from shoal.experiments.enrolment.segments import Partial
from shoal.experiments.inputs import name_hints
from shoal.experiments.inputs.name_hints import TimeKind
from shoal.experiments.inputs.sides import Roles
from shoal.experiments.inputs.time_columns import ask_if_assignment
from shoal.experiments.planning.plan import ExperimentPlan
from shoal.experiments.planning.timeline import Timeline
from shoal.experiments.spec.days import day_starts
from shoal.experiments.spec.options import ABOptions, for_experiment
from shoal.experiments.stats import periods
from shoal.experiments.stats.periods import Arrivals
from shoal.types.dtypes import DAY_MICROSECONDS

ByExperiment = dict[str | None, Arrivals]


def _changed(arrivals: ByExperiment) -> ByExperiment:
    return {name: own for name, own in arrivals.items() if len(periods.find_periods(own.counts)) > 1}


def _at_noon(arrivals: Arrivals, timeline: Timeline) -> Arrivals:
    """Puts days on a timeline of hours. Of an experiment with one split, only the days are ever looked at."""
    return arrivals._replace(
        days=timeline.arrivals_of(day_starts(arrivals.days, timeline.zone) + DAY_MICROSECONDS // 2)
    )


def _question(column: str) -> InputError:
    return InputError(f"The groups' shares change with {column}, as in a ramp. {ask_if_assignment(column)}")


def _may_be_an_effect(roles: Roles, first_pass: Partial, changed: ByExperiment) -> bool:
    """Whether the change of split may be the treatment's doing.

    A treatment can move a first purchase or a last visit, and a comparison within such days would be wrong.
    """
    assert roles.assigned_at is not None
    kind = name_hints.time_kind(roles.assigned_at)
    tally = first_pass.tallies["assignments"]
    has_exposures = tally["null_group"] or tally["null_experiment"] or tally["where"]
    if kind is TimeKind.ASSIGNMENT or not roles.has_one_input or has_exposures:
        return False
    return (
        kind is TimeKind.UNKNOWN
        or bool(tally["repeated"])
        or not all(periods.has_plain_steps(own.counts) for own in changed.values())
    )


def plan_cohorts(
    tables: Colocated,
    roles: Roles,
    options: ABOptions,
    plan: ExperimentPlan,
    first_pass: Partial,
    run: Callable[[ExperimentPlan], Partial],
) -> tuple[ExperimentPlan, ByExperiment]:
    """The plan has cohorts only if a split changed. The arrivals are by its timeline's days or hours."""
    timeline = plan.timeline
    arrivals = periods.by_experiment(first_pass.evidence.arrivals)

    if plan.cluster or timeline.switchback is not None:  # Their units do not arrive one by one, and by chance.
        return plan, arrivals
    if roles.signed_up_at is not None:
        signed_up = time_column(tables.assignments, roles.signed_up_at, timeline.zone, [])
        untimed = plan._replace(eligibility={}).probe(timeline._replace(assigned_at=signed_up))
        if _changed(periods.by_experiment(run(untimed).evidence.arrivals)):
            raise _question(roles.signed_up_at)
    own = {name: for_experiment(options.by_experiment, name) for name in arrivals}
    phases = {name: phases_of(name, roles, own[name])[1:] for name in arrivals}
    planned = {name for name in arrivals if len(own[name].planned_shares) > 1}
    changed = _changed({name: each for name, each in arrivals.items() if name not in planned})
    stepped = [name for name in arrivals if name in planned or name in changed or phases[name]]
    if not stepped:
        return plan, arrivals
    if changed and not options.assigned_at and _may_be_an_effect(roles, first_pass, changed):
        raise _question(str(roles.assigned_at))
    if not (timeline.is_by_date or (timeline.assigned_at and timeline.assigned_at.has_only_dates)):
        timeline = timeline._replace(counts_hours=True)
        by_hour = periods.by_experiment(run(plan.narrowed(stepped).probe(timeline)).evidence.arrivals)
        arrivals = {name: by_hour.get(name) or _at_noon(each, timeline) for name, each in arrivals.items()}
    cohorts = {}
    for name, each in arrivals.items():
        is_ramped = name in planned or name in changed
        if is_ramped or phases[name]:
            firsts = list(periods.find_cohorts(each)) if is_ramped else [int(each.days[0])]
            starts = (timeline.arrival_at(phase.start) for phase in phases[name])
            cohorts[name] = sorted({*firsts, *(start for start in starts if firsts[0] < start <= each.days[-1])})
    return plan._replace(cohorts=cohorts, timeline=timeline), arrivals
