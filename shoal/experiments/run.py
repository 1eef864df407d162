"""One A/B run, from what the user names to a result."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, TypeVar

from shoal.editlog.errors import CancelledError, InputError
from shoal.experiments.analysis.blocks import Measured
from shoal.experiments.analysis.brackets import with_brackets
from shoal.experiments.analysis.empty_run import check_sources, require_users_left
from shoal.experiments.analysis.health import Circumstances, SourceRows
from shoal.experiments.analysis.merge_partials import merge_partials
from shoal.experiments.analysis.misspellings import find_misspellings
from shoal.experiments.analysis.ramps import ByExperiment, plan_cohorts
from shoal.experiments.analysis.variation import measure_fading, measure_interactions
from shoal.experiments.analysis.verdicts import find_goals
from shoal.experiments.analysis.winsorize import with_caps
from shoal.experiments.analysis.zone_check import confirm_zone
from shoal.experiments.colocation.colocate import colocated
from shoal.experiments.colocation.relations import Colocated
from shoal.experiments.enrolment.segments import Partial
from shoal.experiments.inputs import name_hints
from shoal.experiments.inputs.opening import Opened, Opener, Tables, require_users, settle_roles
from shoal.experiments.inputs.sides import Roles
from shoal.experiments.inputs.time_columns import confirm_times
from shoal.experiments.planning.event_reach import with_recorded_days
from shoal.experiments.planning.plan import ExperimentPlan, make_fragments, make_plan
from shoal.experiments.planning.timeline import Timeline
from shoal.experiments.report.result import ABResult
from shoal.experiments.report.settings import describe_settings, mark_proportions, row_accounts
from shoal.experiments.report.summary import Passes, Summariser
from shoal.experiments.spec.options import ABOptions
from shoal.experiments.walk.fragment import run_fragment
from shoal.expressions.nodes import column_names
from shoal.ingest.sources.base import SurveyCutShortError
from shoal.ingest.sources.open import Source
from shoal.native.compile_progress import reporting_compilation
from shoal.recovery.progress import Progress
from shoal.scheduling.job import Job
from shoal.storage.cache.disk_cache import Cache

_MOST_WASTE = 2

Outcome = TypeVar("Outcome")


class Workplace(NamedTuple):
    """Where a run takes place. All its passes see one snapshot."""

    tables: Tables
    cache: Cache | None
    job: Job
    progress: Progress

    @property
    def position(self) -> int | None:
        return None if self.tables.snapshot is None else self.tables.snapshot.position

    def opener(self) -> Opener:
        return Opener(self.tables, self.progress)


class SharedInputError(InputError):
    """The fault is in the inputs of a pass, and so is that of all its experiments."""


class Findings(NamedTuple):
    passes: Passes
    circumstances: Circumstances
    charts: Mapping[str | None, Measured]  # by experiment: its results by day, if those took a pass of their own


def _compute(tables: Colocated, job: Job, progress: Progress, step: str, plan: ExperimentPlan) -> Partial:
    fragments, unread = make_fragments(tables, plan)
    merge = partial(merge_partials, plan=plan)
    by_bucket = {each.bucket: each for each in fragments}
    merged = merge(
        job.by_bucket(run_fragment, by_bucket, tables.owner, lambda done: progress(step, done, len(fragments)), merge)
    )
    for tally, own in zip(merged.source_tallies, unread, strict=True):
        tally.update(own)
    return merged


def _circumstances(
    tables: Colocated,
    plan: ExperimentPlan,
    merged: Partial,
    arrivals: ByExperiment,
    roles: Roles,
    options: ABOptions,
) -> Circumstances:
    events = merged.event_tally
    samples = merged.evidence.samples
    has_strangers = events["user_left_out" if roles.has_one_input else "unassigned_user"]
    misspelled = find_misspellings(tables, plan.group, plan.experiment) if plan.group and has_strangers else {}

    @cache
    def recorded() -> Timeline:
        if plan.timeline.recorded_day is not None:
            return plan.timeline
        unheard = replace(roles, guesses=[], warnings=[])
        return with_recorded_days(plan.timeline, tables, unheard, range(len(sources)), has_windows=False)

    # A log has rows that assign nobody, and a --where on the group shows that the user knows of them.
    has_other_rows = roles.has_one_input or any(map(name_hints.is_event_name, roles.assignments.columns))
    has_other_rows |= roles.where is not None and roles.group in column_names(roles.where)
    sources = [
        SourceRows(
            name=roles.events_of(side).removeprefix("the "),
            tally=tally,
            has_visitors=sum(map(name_hints.is_user_id, side.columns)) > len(side.unit),
            has_times=side.time is not None,
        )
        for side, tally in zip(roles.sources, merged.source_tallies, strict=True)
    ]
    return Circumstances(
        plan=plan,
        evidence=merged.evidence,
        arrivals=arrivals,
        has_other_rows=has_other_rows,
        sources=sources,
        has_one_input=roles.has_one_input,
        has_ids=bool(roles.assignments.unit),
        ids_in_two_groups=lambda experiment: [tables.id_at(*each) for each in samples[experiment]],
        misspelled=misspelled,
        recorded=recorded,
        accepted=options.accepted_checks,
        quotes_ids=not options.history,
    )


def with_tables(
    opened: Opened, options: ABOptions, place: Workplace, work: Callable[[Colocated, Roles], Outcome]
) -> Outcome:
    """Colocates the inputs for some work. If a glance at a large file has misled it, all is done again."""
    (home, *_), kept, job, progress = place

    def attempt(*, may_glance: bool) -> Outcome:
        roles = settle_roles(opened, options, job, may_glance=may_glance)
        if not options.members:
            find_goals(roles.metrics, options)  # A mistake in these is refused before the inputs are read.
        with reporting_compilation(progress), colocated(roles, options, home, kept, job, progress) as tables:
            if options.incremental and tables.cache is None:
                roles.warnings.append(
                    "--incremental saves nothing here. It needs colocated or lake tables, and a home with a cache."
                )
            return work(tables, roles)

    with suppress(SurveyCutShortError):
        return attempt(may_glance=True)
    return attempt(may_glance=False)


def _by_charts(plan: ExperimentPlan, options: ABOptions) -> dict[frozenset[str], list[str | None]]:
    """Groups a programme's experiments by the metrics that they chart, if a pass for each group is the cheaper way.

    Days cost far more than totals, and one pass would give every experiment the days of all those metrics.
    """
    groups = defaultdict(list)
    for name, own in options.members.items() if plan.timeline.days else ():
        groups[frozenset(own.charted_metrics)].append(name)
    needed = sum(len(names) * len(experiments) for names, experiments in groups.items())
    return groups if len(frozenset().union(*groups)) * len(options.members) > _MOST_WASTE * needed else {}


def measure(tables: Colocated, roles: Roles, options: ABOptions, place: Workplace) -> Findings:
    """Makes all the passes over the data. In a programme, an experiment without users is left to the caller."""
    compute = partial(_compute, tables, place.job, place.progress)
    plan = with_caps(make_plan(tables, roles, options), options.cap_rules, partial(compute, "Finding caps"))
    plan = with_brackets(plan, partial(compute, "Finding quantiles"))
    days, by_charts = plan.timeline.days, _by_charts(plan, options)
    if by_charts:
        plan = plan._replace(timeline=plan.timeline._replace(days=range(0)))
    merged = compute("Computing metrics", plan)
    try:
        confirm_times(roles, options, merged.tallies["assignments"], merged.source_tallies)
        confirm_zone(roles, options, plan, merged, partial(compute, "Checking dates"))
        if not options.members:
            require_users_left(merged, tables, roles, plan)
        if merged.cells:
            check_sources(merged, tables, roles)
    except InputError as error:
        if options.members and not isinstance(error, CancelledError):
            raise SharedInputError(str(error)) from error
        raise
    plan, arrivals = plan_cohorts(tables, roles, options, plan, merged, partial(compute, "Checking the split"))
    if plan.cohorts:
        merged = merged.with_experiments_of(
            compute("Computing metrics by day of assignment", plan.narrowed(plan.cohorts))
        )
    passes = Passes(
        Measured(plan, merged),
        measure_fading(plan, options, partial(compute, "Checking whether effects fade")),
        measure_interactions(plan, roles, options, partial(compute, "Checking for interactions")),
    )
    charts: dict[str | None, Measured] = {}
    for names, experiments in by_charts.items():
        own = plan.narrowed(experiments).totals_only(metric for metric in plan.metrics if metric.name in names)
        own = own._replace(timeline=own.timeline._replace(days=days))
        charts |= dict.fromkeys(experiments, Measured(own, compute("Computing effects by day", own)))
    return Findings(passes, _circumstances(tables, plan, merged, arrivals, roles, options), charts)


def guesses_of(roles: Roles) -> list[str]:
    readings = [guess for side in roles.sides for each in side.inputs for guess in each.guesses]
    return list(dict.fromkeys([*roles.guesses, *readings]))


def summarise(tables: Colocated, roles: Roles, options: ABOptions, place: Workplace) -> ABResult:
    goals = find_goals(roles.metrics, options)
    passes, circumstances, _ = measure(tables, roles, options, place)
    experiments = Summariser(passes, circumstances, goals, roles, options).experiments()
    settings = describe_settings(passes.main.plan, goals, roles, options, roles.span, place.position)
    mark_proportions(settings, experiments)
    return ABResult(
        experiments, row_accounts(passes.main.merged, roles, options), guesses_of(roles), roles.warnings, settings
    )


def run_ab(assignments: Source, events: Source, options: ABOptions, place: Workplace) -> ABResult:
    opened = place.opener().all(assignments, events, options)
    if opened.design:
        require_users(len(opened.sources), options)
    return with_tables(opened, options, place, partial(summarise, options=options, place=place))
