"""One A/B run, from what the user names to a result."""

import os
from collections import Counter
from dataclasses import replace
from datetime import date, timedelta
from functools import partial
from pathlib import Path

from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.editlog.errors import InputError
from shoal.experiments.analysis import sample_ids
from shoal.experiments.analysis.empty_run import check_outcome
from shoal.experiments.analysis.health import Circumstances
from shoal.experiments.analysis.merge_partials import merge_partials
from shoal.experiments.analysis.ramps import ByExperiment, plan_cohorts
from shoal.experiments.analysis.verdicts import Goal, find_goals
from shoal.experiments.analysis.winsorize import with_caps
from shoal.experiments.analysis.zone_check import confirm_zone
from shoal.experiments.assignment.experiment_file import Experiment, is_experiment_file, read_design
from shoal.experiments.bucket.fragment import run_fragment
from shoal.experiments.bucket.segments import Partial
from shoal.experiments.inputs import name_hints
from shoal.experiments.inputs.colocate_inputs import Colocated, colocated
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
from shoal.experiments.spec.options import DEFAULT_LOOKBACK, ABOptions, as_names
from shoal.expressions.nodes import column_names
from shoal.ingest.sources.arrow import TableInput
from shoal.ingest.sources.base import Input, ReadOptions
from shoal.ingest.sources.open import Source, as_list, find_files, open_inputs
from shoal.native.compile_progress import reporting_compilation
from shoal.recovery.home import Home
from shoal.recovery.progress import Progress
from shoal.scheduling.job import Job, Owner
from shoal.storage.cache.disk_cache import Cache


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


def _find_roles(
    assignments: Source, events: Source, options: ABOptions, home: Home | None, progress: Progress
) -> Roles:
    snapshot = home.snapshot() if home else None
    reading = ReadOptions(options.decimal, options.date_order, progress=progress)
    design = _design(assignments, events, options)
    units, event_units = ([unit.split("=")[side] for unit in options.unit_columns] for side in (0, -1))

    def inputs(source: Source, *expected: str | None) -> list[Input]:
        return _open(source, replace(reading, expected_columns=tuple(filter(None, expected))), home, snapshot)

    first = inputs(events if design else assignments, *units, options.group)
    second = None if design or events is None else inputs(events, *event_units)
    users = None
    if options.users is not None:
        users = inputs(options.users, *as_names(options.users_unit), *units, *event_units)
    roles = find_roles(first, second, users, options, design)
    if design and users is None:
        roles.guesses.append("users: those with an event, from their first; --users would count the others too")
    return roles


def _row_account(tally: Counter[str]) -> RowAccount:
    dropped = {reason: count for reason, count in sorted(tally.items()) if count and reason != "used"}
    return {"read": tally.total(), "used": tally["used"], "dropped": dropped}


def _iso_date(day: int | None) -> str | None:
    return None if day is None else (date(1970, 1, 1) + timedelta(days=day)).isoformat()


def _describe(side: Side) -> str:
    """An input's name leaves out its folder, since the result may be passed around as a page."""
    name = Path(side.name).name
    return f"{name} and {len(side.inputs) - 1:,} more" if len(side.inputs) > 1 else name


def _definition(metric: Metric, goal: Goal, roles: Roles, options: ABOptions) -> MetricDefinition:
    if metric.quantile:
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
    }


def _settings(plan: ExperimentPlan, goals: list[Goal], roles: Roles, options: ABOptions) -> RunSettings:
    metrics = {
        metric.name: _definition(metric, goal, roles, options) for metric, goal in zip(plan.metrics, goals, strict=True)
    }
    return {
        "assignments": "an experiment file" if roles.design else _describe(roles.assignments),
        "events": _describe(roles.events),
        "unit": ", ".join(roles.assignments.unit) or None,
        "assigned_at": roles.assigned_at,
        "event_time": roles.event_time,
        "from": _iso_date(options.first_day),
        "to": _iso_date(options.last_day),
        "window": None if options.window is None else str(options.window),
        "where": options.where,
        "by_day": bool(options.by_day),
        "timezone": options.timezone,
        "sequential": options.is_sequential,
        "planned_users": options.tuning_users,
        "metrics": metrics,
    }


def _compute(
    tables: Colocated, cache: Cache | None, job: Job, progress: Progress, step: str, plan: ExperimentPlan
) -> Partial:
    fragments, pruned = make_fragments(tables, plan, cache)
    owner = Owner(tables.assignments.group_id, tables.assignments.buckets)
    merge = partial(merge_partials, plan=plan)
    by_bucket = {each.bucket: each for each in fragments}
    with reporting_compilation(progress):
        merged = merge(
            job.by_bucket(run_fragment, by_bucket, owner, lambda done: progress(step, done, len(fragments)), merge)
        )
    merged.tallies["events"].update(pruned)
    return merged


def _circumstances(
    tables: Colocated,
    plan: ExperimentPlan,
    merged: Partial,
    arrivals: ByExperiment,
    roles: Roles,
    options: ABOptions,
) -> Circumstances:
    events = merged.tallies["events"]
    samples = merged.evidence.samples
    has_strangers = events["user_left_out" if roles.has_one_input else "unassigned_user"]
    misspelled_count = 0
    misspellings = list[sample_ids.Misspelling]()
    if plan.group and has_strangers:
        misspelled_count, misspellings = sample_ids.find_misspellings(tables, plan.group)
    # A log has rows that assign nobody, and a --where on the group shows that the user knows of them.
    has_other_rows = roles.has_one_input or any(map(name_hints.is_event_name, roles.assignments.columns))
    has_other_rows |= roles.where is not None and roles.group in column_names(roles.where)
    has_visitors = sum(map(name_hints.is_user_id, roles.events.columns)) > len(roles.events.unit)
    return Circumstances(
        plan=plan,
        evidence=merged.evidence,
        arrivals=arrivals,
        ungrouped_count=0 if has_other_rows else merged.tallies["assignments"]["null_group"],
        events=events,
        has_visitors=has_visitors,
        has_one_input=roles.has_one_input,
        has_ids=bool(roles.assignments.unit),
        ids_in_two_groups=lambda experiment: list(sample_ids.ids_at(tables, samples[experiment])),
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
    roles = _find_roles(assignments, events, options, home, progress)
    goals = find_goals(roles.metrics, options)
    with colocated(roles, home, job, progress) as tables:
        cache = cache if home and tables.paths is home.paths else None  # a scratch copy is read only once
        if options.incremental and cache is None:
            roles.warnings.append("--incremental saves nothing here. It needs colocated tables in a home with a cache.")
        plan = make_plan(tables, roles, options)
        compute = partial(_compute, tables, cache, job, progress)
        plan = with_caps(plan, options.cap_rules, partial(compute, "Finding caps"))
        merged = compute("Computing metrics", plan)
        confirm_times(roles, options, merged.tallies)
        confirm_zone(
            roles, options, plan, merged.tallies["events"]["before_assignment"], partial(compute, "Checking dates")
        )
        check_outcome(merged, tables, roles, plan)
        plan, arrivals = plan_cohorts(tables, roles, options, plan, merged, partial(compute, "Checking the split"))
        if plan.cohorts:
            merged = compute("Computing metrics by day of assignment", plan)
        circumstances = _circumstances(tables, plan, merged, arrivals, roles, options)
        experiments = Summariser(merged, circumstances, goals, roles, options).experiments()
    sides = {"events": roles.events, "assignments": roles.assignments, "users": roles.users}
    rows = {name: _row_account(merged.tallies[name] + side.screened_out) for name, side in sides.items() if side}
    readings = [guess for side in roles.sides for each in side.inputs for guess in each.guesses]
    guesses = list(dict.fromkeys([*roles.guesses, *readings]))
    return ABResult(experiments, rows, guesses, roles.warnings, _settings(plan, goals, roles, options))
