"""A run as plain data: one plan, and for each bucket the pieces of files that it reads."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from sqlglot import exp

from shoal.catalog.schema import Column
from shoal.catalog.values import MIN_BOUND, Rows, Table
from shoal.editlog.errors import InputError
from shoal.experiments.assignment.experiment_file import Experiment
from shoal.experiments.inputs.colocate_inputs import Colocated
from shoal.experiments.inputs.sides import Roles, Side
from shoal.experiments.planning.timeline import Timeline, plan_timeline
from shoal.experiments.spec.metrics import Attribute, Metric, compile_for_run, plan_metric
from shoal.experiments.spec.options import EARLIEST, EVERY_METRIC, LATEST, ABOptions
from shoal.experiments.stats import moments
from shoal.expressions.duckdb_sql import for_duckdb
from shoal.expressions.growth import may_outgrow
from shoal.expressions.nodes import column_names
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.key_models import DUPLICATE
from shoal.storage.scan.tablets import Chunk, cache_folders, plan_chunks


class Condition(NamedTuple):
    sql: str
    columns: tuple[Column, ...]
    is_growing: bool = False


class ExperimentPlan(NamedTuple):
    group: Column | None  # None with a design
    experiment: Column | None
    experiments: tuple[str, ...]  # those asked for; none means all
    design: tuple[Experiment, ...]
    key: Column | None  # the user id, if a design hashes it
    lists_users: bool  # a design's users come from a list, and not from the events
    splits: tuple[Attribute, ...]
    where: Condition | None
    has_users: bool
    users_where: Condition | None
    timeline: Timeline
    metrics: tuple[Metric, ...]
    per_bucket: bool
    saved_folder: str | None  # in the cache, for an incremental run's totals
    cohorts: Mapping[
        str | None, list[int]
    ]  # their first days, for experiments whose split changed; a first pass finds them

    def probe(self, timeline: Timeline) -> "ExperimentPlan":
        """Returns a plan that only counts users and rows, as they would be on another timeline."""
        return self._replace(
            metrics=(), splits=(), per_bucket=False, saved_folder=None, timeline=timeline._replace(days=range(0))
        )

    @property
    def moments_shape(self) -> tuple[int, int]:
        """The shape of one cell's moments. A metric for having any event comes before the plan's own."""
        return 1 + len(self.metrics), moments.row_width(has_covariates=any(each.is_adjusted for each in self.metrics))

    @property
    def covariates(self) -> list[Attribute]:
        return list(dict.fromkeys(each for metric in self.metrics for each in metric.covariate))


class ExperimentFragment(NamedTuple):
    plan: ExperimentPlan
    bucket: int
    slot_count: int
    assignments: list[Chunk]
    events: list[Chunk]
    users: list[Chunk]
    cache: Cache | None


def _columns(table: Table | None) -> dict[str, Column]:
    return {column.name: column for column in table.schema.visible_columns} if table else {}


def _used(tree: exp.Expr, columns: Mapping[str, Column]) -> tuple[Column, ...]:
    return tuple(columns[name] for name in column_names(tree) if name in columns)


def _condition(tree: exp.Expr | None, columns: Mapping[str, Column]) -> Condition | None:
    if tree is None:
        return None
    used = tuple(columns[name] for name in column_names(tree))
    node = compile_for_run(tree, {column.name: column.type for column in used}, is_condition=True)
    return Condition(for_duckdb(node), used, may_outgrow(node))


def require_metrics(option: str, names: Iterable[str], metrics: Collection[str]) -> None:
    if unknown := [name for name in names if name not in metrics]:
        raise InputError(f"{option} names {unknown[0]!r}, which is not a metric. They are: {', '.join(metrics)}.")


def _with_covariate(metric: Metric, covariates: dict[str, tuple[Attribute, ...]], timeline: Timeline) -> Metric:
    if metric.quantile is not None:
        if metric.name in covariates:
            raise InputError(
                f"Metric {metric.name} is a quantile, which no covariate can adjust. Remove its covariate."
            )
        return metric
    covariate = covariates.get(metric.name, covariates.get(EVERY_METRIC, ()))
    if wrong := [each.column.name for each in covariate if not each.column.type.is_number]:
        raise InputError(f"The covariate {wrong[0]} does not hold numbers. Name a column that does.")
    return metric._replace(covariate=covariate, looks_back=not covariate and timeline.lookback is not None)


def make_plan(tables: Colocated, roles: Roles, options: ABOptions) -> ExperimentPlan:
    assigned, events, users = map(_columns, (tables.assignments, tables.events, tables.users))
    where, users_where = _condition(roles.where, assigned), _condition(roles.users_where, users)

    def attributes(named: list[tuple[Side, str]]) -> tuple[Attribute, ...]:
        return tuple(
            Attribute((users if side is roles.users else assigned)[n], side is roles.users) for side, n in named
        )

    for option, names in (("--covariate", roles.covariates), ("--cap", options.cap_rules)):
        require_metrics(option, names.keys() - {EVERY_METRIC}, roles.metrics)
    covariates = {metric: attributes(named) for metric, named in roles.covariates.items()}
    timeline = plan_timeline(tables, roles, options)
    are_rows_users = not roles.events.unit
    metrics = [
        plan_metric(name, roles.metric_texts[name], tree, _used(tree, events), are_rows_users)
        for name, tree in roles.metrics.items()
    ]
    question: tuple[object, ...] = (
        tables.assignments.id,
        options.experiments,
        where,
        users_where,
        timeline.window,
        timeline.events_from,
    )
    question += (tuple(metric.aggregates for metric in metrics),)
    saved_folder = f"{tables.events.id}/totals-{hashlib.sha256(repr(question).encode()).hexdigest()[:16]}"
    return ExperimentPlan(
        group=assigned[roles.group] if roles.group else None,
        experiment=assigned[roles.experiment] if roles.experiment else None,
        experiments=options.experiments or tuple(each.name for each in roles.design),
        design=roles.design,
        key=tables.assignments.schema.key_columns[0] if roles.design else None,
        lists_users=bool(roles.design) and roles.assignments is not roles.events,
        splits=attributes(roles.by),
        where=where,
        has_users=tables.users is not None,
        users_where=users_where,
        timeline=timeline,
        metrics=tuple(_with_covariate(metric, covariates, timeline) for metric in metrics),
        per_bucket=options.per_bucket,
        saved_folder=saved_folder if options.incremental else None,
        cohorts={},
    )


def _event_partitions(tables: Colocated, timeline: Timeline) -> Rows | None:
    """Returns the partitions that overlap the dates asked for, and the one that holds NULL times.

    None means that all must be read.
    """
    time, table = timeline.event_time, tables.events
    if table.schema.model != DUPLICATE:  # how many rows a partition has is known only once they are merged
        return None
    if time is None or time.column.id != table.schema.partition_by or not time.column.type.is_time:
        return None
    if (timeline.events_from, timeline.events_until) == (EARLIEST, LATEST):
        return None
    lower, upper = (
        bound if abs(bound) == LATEST else time.first_value(bound, timeline.tick_microseconds)
        for bound in (timeline.events_from if timeline.lookback is None else EARLIEST, timeline.events_until)
    )
    parts = [tables.snapshot.partitions(table, *each) for each in ((MIN_BOUND, MIN_BOUND + 1), (lower, upper))]
    return np.concatenate(parts)


def make_fragments(
    tables: Colocated, plan: ExperimentPlan, cache: Cache | None
) -> tuple[list[ExperimentFragment], Counter[str]]:
    """Makes a fragment for each bucket, and tallies the events that pruning passes over unread."""
    snapshot = tables.snapshot
    event_rowsets = snapshot.rowsets(tables.events, _event_partitions(tables, plan.timeline))
    pruned_count = int(snapshot.rowsets(tables.events)["rows"].sum()) - int(event_rowsets["rows"].sum())
    events = plan_chunks(tables.paths, snapshot, tables.events, event_rowsets)
    assignments, users = (tables.chunks(table) if table else {} for table in (tables.assignments, tables.users))
    slot_counts = snapshot.slot_counts(snapshot.group_by_id(tables.assignments.group_id)).tolist()
    if cache is not None:
        folders = cache_folders(chunks for side in (assignments, events, users) for chunks in side.values())
        table_ids = [table.id for table in (tables.assignments, tables.events, tables.users) if table]
        cache.begin(table_ids, [*folders, *filter(None, [plan.saved_folder])])
    fragments = [
        ExperimentFragment(
            plan, at, slot_counts[at], assignments.get(at, []), events.get(at, []), users.get(at, []), cache
        )
        for at in sorted({*assignments, *events, *users})
    ]
    return fragments, Counter(outside_dates=pruned_count)
