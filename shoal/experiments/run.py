"""One A/B run, from what the user names to a result."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.editlog.errors import InputError
from shoal.experiments.analysis.brackets import with_brackets
from shoal.experiments.analysis.empty_run import check_outcome
from shoal.experiments.analysis.health import Circumstances, SourceRows
from shoal.experiments.analysis.merge_partials import merge_partials
from shoal.experiments.analysis.misspellings import Misspelling, find_misspellings
from shoal.experiments.analysis.ramps import ByExperiment, plan_cohorts
from shoal.experiments.analysis.verdicts import Goal, find_goals
from shoal.experiments.analysis.winsorize import with_caps
from shoal.experiments.analysis.zone_check import confirm_zone
from shoal.experiments.assignment.experiment_file import Experiment, is_experiment_file, read_design
from shoal.experiments.colocation.colocate import colocated
from shoal.experiments.colocation.relations import Colocated
from shoal.experiments.enrolment.segments import Partial
from shoal.experiments.inputs import name_hints
from shoal.experiments.inputs.column_inference import find_roles
from shoal.experiments.inputs.sides import Roles, Side
from shoal.experiments.inputs.time_columns import confirm_times
from shoal.experiments.planning.plan import ExperimentPlan, make_fragments, make_plan
from shoal.experiments.report.result import ABResult
from shoal.experiments.report.summary import Summariser
from shoal.experiments.result_types import (
    MetricDefinition,
    RowAccount,
    RunSettings,
)
from shoal.experiments.spec.metrics import Metric
from shoal.experiments.spec.option_values import as_names
from shoal.experiments.spec.options import DEFAULT_LOOKBACK, ABOptions
from shoal.experiments.walk.fragment import run_fragment
from shoal.expressions.nodes import column_names
from shoal.ingest.sources.arrow import TableInput
from shoal.ingest.sources.base import Input, ReadOptions, SurveyCutShortError
from shoal.ingest.sources.open import Source, as_list, find_files, open_inputs
from shoal.native.compile_progress import reporting_compilation
from shoal.recovery.home import Home
from shoal.recovery.progress import Progress
from shoal.scheduling.job import Job
from shoal.storage.cache.disk_cache import Cache
from shoal.types.identifiers import find_column, fold_header

MAX_SOURCE_COUNT = 32


def _open(source: Source, options: ReadOptions, home: Home | None, snapshot: Snapshot | None) -> list[Input]:
    """A name is a table if the home has such a table. Write ./name for a file of the same name."""
    tables: dict[int, Input] = {}
    others = []
    for each in as_list(source):
        table = None
        if isinstance(each, Table):
            table = each
        elif snapshot and isinstance(each, str):
            table = snapshot.find_table(each)
        if home and snapshot and table:
            tables[table.id] = TableInput(home.paths, snapshot, snapshot.table_by_id(table.id), options)
        elif isinstance(each, str) and os.sep not in each and not find_files(each):
            known = "For a table, give --home."
            if snapshot:
                known = f"The tables are: {', '.join(snapshot.tables()[:20]) or 'none'}."
            raise InputError(f"There is no file or table {each}. {known}")
        else:
            others.append(each)
    if tables and not others:
        return list(tables.values())
    return [*tables.values(), *open_inputs(others, options)]


def _design(assignments: Source, events: Source, options: ABOptions) -> tuple[Experiment, ...]:
    """The experiments asked for, if the assignments are an experiment file."""
    sources = as_list(assignments)
    if not any(map(is_experiment_file, sources)):
        return ()
    if len(sources) > 1 or events is None:
        raise InputError("Give one experiment file in place of the assignments, and then the events.")
    for name in ("group", "experiment_column", "split"):
        if getattr(options, name) is not None:
            raise InputError(f"{sources[0]} already says what --{name.replace('_', '-')} would. Remove that option.")
    design = {each.name: each for each in read_design(sources[0], options.timezone)}
    if unknown := [name for name in options.experiments if name not in design]:
        raise InputError(f"There is no experiment {unknown[0]!r} in {sources[0]}. It has: {', '.join(design)}.")
    return tuple(design[name] for name in options.experiments or design)


def _named_sources(events: Source, options: ABOptions) -> dict[str | None, Source]:
    sources: dict[str | None, Source] = {} if events is None else {None: events}
    if isinstance(events, Mapping):
        sources = dict(events)
        if odd := [name for name in events if not (isinstance(name, str) and name.isidentifier())]:
            raise InputError(
                f"A source's name is a word, such as orders; not {odd[0]!r}. Give it a file, frame or table."
            )
        if not 1 <= len(set(map(fold_header, events))) == len(events) <= MAX_SOURCE_COUNT:
            raise InputError(f"Give 1 to {MAX_SOURCE_COUNT} sources of events, each with a name of its own.")
    names = [name for name in sources if name]
    for option, given in (("--event-time", options.event_time), ("--event-unit", options.event_unit)):
        for name in given if isinstance(given, Mapping) else ():
            if not find_column(name, names):
                remedy = f"They are: {', '.join(names)}." if names else f"Name it: --events {name}=SOURCE."
                raise InputError(f"{option} names {name!r}, which is not a source of events. {remedy}")
    return sources


class _Opened(NamedTuple):
    assignments: list[Input] | None
    sources: dict[str | None, list[Input]]
    users: list[Input] | None
    design: tuple[Experiment, ...]


def _open_all(
    assignments: Source, events: Source, options: ABOptions, home: Home | None, progress: Progress
) -> _Opened:
    snapshot = home.snapshot() if home else None
    reading = ReadOptions(options.decimal, options.date_order, progress=progress)
    design = _design(assignments, events, options)
    units, event_units = ([unit.split("=")[side] for unit in options.unit_columns] for side in (0, -1))

    def inputs(source: Source, *expected: str | None) -> list[Input]:
        return _open(source, replace(reading, expected_columns=tuple(filter(None, expected))), home, snapshot)

    assigned = None if design else inputs(assignments, *units, options.group)
    sources = {
        name: inputs(source, *(options.event_unit_of(name) or event_units))
        for name, source in _named_sources(events, options).items()
    }
    users = None
    if options.users is not None:
        users = inputs(options.users, *as_names(options.users_unit), *units, *event_units)
    return _Opened(assigned, sources, users, design)


def _find_roles(opened: _Opened, options: ABOptions, job: Job, *, may_glance: bool) -> Roles:
    assigned, sources, users, design = opened
    if design and users is None and len(sources) > 1:
        raise InputError("With an experiment file and several sources, say who its users are: --users SOURCE.")
    roles = find_roles(assigned, sources, users, options, design, threads=job.threads, may_glance=may_glance)
    if design and users is None:
        roles.guesses.append("users: those with an event, from their first; --users would count the others too")
    return roles


def _row_account(tally: Counter[str]) -> RowAccount:
    dropped = {reason: count for reason, count in sorted(tally.items()) if count and reason != "used"}
    return {"read": tally.total(), "used": tally["used"], "dropped": dropped}


def _row_accounts(merged: Partial, roles: Roles) -> dict[str, RowAccount]:
    sources = [tally + side.screened_out for side, tally in zip(roles.sources, merged.source_tallies, strict=True)]
    rows = {"events": _row_account(sum(sources, Counter()))}
    if roles.events.label is not None:
        rows["events"]["sources"] = {str(s.label): _row_account(t) for s, t in zip(roles.sources, sources, strict=True)}
    for name, side in (("assignments", roles.assignments), ("users", roles.users)):
        if side is not None:
            rows[name] = _row_account(merged.tallies[name] + side.screened_out)
    return rows


def _of_sources(roles: Roles, describe: Callable[[Side], str | None]) -> str | None:
    if len(roles.sources) == 1:
        return describe(roles.events)
    return "; ".join(f"{side.label}: {describe(side)}" for side in roles.sources if describe(side)) or None


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _iso_date(day: int | None) -> str | None:
    return None if day is None else (date(1970, 1, 1) + timedelta(days=day)).isoformat()


def _describe(side: Side) -> str:
    """An input's name leaves out its folder, since the result may be passed around as a page."""
    name = Path(side.name).name
    return f"{name} and {len(side.inputs) - 1:,} more" if len(side.inputs) > 1 else name


def _definition(metric: Metric, goal: Goal, roles: Roles, options: ABOptions) -> MetricDefinition:
    if metric.is_over_events:
        kind = "event quantile"
    elif metric.quantile:
        kind = "quantile"
    elif metric.is_ratio:
        kind = "ratio"
    else:
        kind = "mean"
    if metric.looks_back:
        lookback = DEFAULT_LOOKBACK if options.cuped is True else options.cuped
        covariate = f"itself, in the {lookback} before assignment"
    else:
        covariate = " / ".join(each.column.name for each in metric.covariate)
    return {
        "sql": roles.metric_texts[metric.name],
        "kind": kind,
        "role": goal.role,
        "better": goal.better,
        "covariate": covariate or None,
        "delay": _text(options.delays.get(metric.name)),
        "window": _text(options.windows.get(metric.name)),
    }


def _settings(plan: ExperimentPlan, goals: list[Goal], roles: Roles, options: ABOptions) -> RunSettings:
    metrics = {
        metric.name: _definition(metric, goal, roles, options) for metric, goal in zip(plan.metrics, goals, strict=True)
    }
    return {
        "assignments": "an experiment file" if roles.design else _describe(roles.assignments),
        "events": _of_sources(roles, _describe) or "",
        "unit": ", ".join(roles.assignments.unit) or None,
        "assigned_at": roles.assigned_at,
        "event_time": _of_sources(roles, lambda side: side.time),
        "from": _iso_date(options.first_day),
        "to": _iso_date(options.last_day),
        "window": _text(options.window),
        "where": options.where,
        "trigger": options.trigger,
        "by_day": bool(options.by_day),
        "timezone": options.timezone,
        "sequential": options.is_sequential,
        "planned_users": options.tuning_users,
        "metrics": metrics,
    }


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
    misspelled_count = 0
    misspellings = list[Misspelling]()
    if plan.group and has_strangers:
        misspelled_count, misspellings = find_misspellings(tables, plan.group)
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
        ungrouped_count=0 if has_other_rows else merged.tallies["assignments"]["null_group"],
        sources=sources,
        has_one_input=roles.has_one_input,
        has_ids=bool(roles.assignments.unit),
        ids_in_two_groups=lambda experiment: [tables.id_at(*each) for each in samples[experiment]],
        misspelled_count=misspelled_count,
        misspellings=misspellings,
        accepted=as_names(options.accept_checks),
    )


def run_ab(
    assignments: Source,
    events: Source,
    options: ABOptions,
    home: Home | None,
    cache: Cache | None,
    job: Job,
    progress: Progress,
) -> ABResult:
    opened = _open_all(assignments, events, options, home, progress)
    with suppress(SurveyCutShortError):
        return _run(_find_roles(opened, options, job, may_glance=True), options, home, cache, job, progress)
    return _run(_find_roles(opened, options, job, may_glance=False), options, home, cache, job, progress)


def _run(
    roles: Roles, options: ABOptions, home: Home | None, cache: Cache | None, job: Job, progress: Progress
) -> ABResult:
    goals = find_goals(roles.metrics, options)
    with reporting_compilation(progress), colocated(roles, options, home, cache, job, progress) as tables:
        if options.incremental and tables.cache is None:
            roles.warnings.append("--incremental saves nothing here. It needs colocated tables in a home with a cache.")
        compute = partial(_compute, tables, job, progress)
        plan = with_caps(make_plan(tables, roles, options), options.cap_rules, partial(compute, "Finding caps"))
        plan = with_brackets(plan, partial(compute, "Finding quantiles"))
        merged = compute("Computing metrics", plan)
        confirm_times(roles, options, merged.tallies["assignments"], merged.source_tallies)
        confirm_zone(roles, options, plan, merged, partial(compute, "Checking dates"))
        check_outcome(merged, tables, roles, plan)
        plan, arrivals = plan_cohorts(tables, roles, options, plan, merged, partial(compute, "Checking the split"))
        if plan.cohorts:
            merged = compute("Computing metrics by day of assignment", plan)
        circumstances = _circumstances(tables, plan, merged, arrivals, roles, options)
        experiments = Summariser(merged, circumstances, goals, roles, options).experiments()
    rows = _row_accounts(merged, roles)
    readings = [guess for side in roles.sides for each in side.inputs for guess in each.guesses]
    guesses = list(dict.fromkeys([*roles.guesses, *readings]))
    return ABResult(experiments, rows, guesses, roles.warnings, _settings(plan, goals, roles, options))
