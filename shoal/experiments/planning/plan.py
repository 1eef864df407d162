"""A run as data that can be sent to a backend: one plan, and for each bucket the pieces of files that it reads."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from sqlglot import exp

from shoal.catalog.schema import Column
from shoal.editlog.errors import InputError
from shoal.experiments.assignment.experiment_file import Experiment
from shoal.experiments.colocation.relations import Colocated, Relation
from shoal.experiments.evaluation.expression import Expression
from shoal.experiments.evaluation.native import has_dictionary
from shoal.experiments.inputs.sides import Roles, Side
from shoal.experiments.planning.plan_times import last_complete_start, plan_timeline, sources_of
from shoal.experiments.planning.timeline import Timeline
from shoal.experiments.spec.metric_planner import compile_for_run, plan_metric, plan_trigger
from shoal.experiments.spec.metrics import Aggregate, Attribute, Kind, Metric
from shoal.experiments.spec.options import EVERY_METRIC, ABOptions, for_experiment
from shoal.experiments.spec.schedule import ALWAYS, Dates
from shoal.experiments.stats import moments
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.order.run_store import RunPlan
from shoal.storage.order.user_rows import EARLIEST, LATEST
from shoal.storage.order.values import Values


class Condition(NamedTuple):
    expression: Expression
    columns: tuple[Column, ...]


class SourcePlan(NamedTuple):
    """What the metrics and the trigger need of one source of events."""

    columns: tuple[Column, ...]
    has_only_sums: bool  # of bare columns, and counts of all rows or of those with some texts
    repeats_rows: bool  # Some aggregate takes a copy of a user's rows for each of its enrolments.
    reach: int | None  # in microseconds from a user's start: the end of the longest window, if all have one


class Eligibility(NamedTuple):
    """Which of an experiment's users count, and from when."""

    dates: Dates = ALWAYS
    trigger: Aggregate | None = None  # a count of the events that meet it
    last_complete_start: int = LATEST  # in ticks. Users who start later have not had their whole window.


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
    sources: tuple[SourcePlan, ...]
    eligibility: Mapping[str | None, Eligibility]  # by experiment, or under None for all
    cluster: tuple[Attribute, ...]
    partners: Mapping[str | None, tuple[str, ...]]  # Each experiment is split by its users' groups in these others.
    metrics: tuple[Metric, ...]
    keeps_incomplete: bool  # A user counts in a metric before its own window has ended.
    per_bucket: bool
    cohorts: Mapping[
        str | None, list[int]
    ]  # their first days, for experiments whose split changed; a first pass finds them

    def eligibility_of(self, experiment: str | None) -> Eligibility:
        return self.eligibility.get(experiment) or self.eligibility.get(None, Eligibility())

    @property
    def has_triggers(self) -> bool:
        return any(each.trigger for each in self.eligibility.values())

    @property
    def knows_arrivals(self) -> bool:
        """Whether it is known when each user came. Without times, users come at the start of their experiment."""
        is_started = all(each.dates.start > EARLIEST for each in self.eligibility.values())
        return self.timeline.assigned_at is not None or is_started

    def narrowed(self, experiments: Collection[str | None]) -> "ExperimentPlan":
        """Returns a plan for only these experiments."""
        if None in experiments:
            return self
        design = tuple(each for each in self.design if each.name in experiments)
        return self._replace(experiments=tuple(map(str, experiments)), design=design)

    def totals_only(self, metrics: Iterable[Metric]) -> "ExperimentPlan":
        """Returns a plan for these metrics, without splits, days or buckets."""
        timeline = self.timeline._replace(days=range(0))
        return self._replace(metrics=tuple(metrics), splits=(), per_bucket=False, timeline=timeline)

    def probe(self, timeline: Timeline) -> "ExperimentPlan":
        """Returns a plan that only counts users and rows, as they would be on another timeline."""
        return self._replace(timeline=timeline, cluster=()).totals_only(())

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
    assignments: Sequence[RunPlan]
    sources: list[Sequence[RunPlan]]
    users: Sequence[RunPlan]
    cache: Cache | None
    spill_folder: Path | None
    by_value: dict[object, tuple[pa.Array, Values]]  # Buckets mostly have equal dictionaries, and so share this.


def _condition(tree: exp.Expr | None, relation: Relation | None) -> Condition | None:
    if tree is None or relation is None:
        return None
    types = {name: column.type for name, column in relation.columns.items()}
    expression = compile_for_run(tree, types, "--where", is_condition=True)
    return Condition(expression, tuple(relation.columns[name] for name in expression.types))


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


def _is_plain_sum(aggregate: Aggregate) -> bool:
    kind, value, condition = aggregate.kind, aggregate.value, aggregate.condition
    if value is None:
        return kind is Kind.COUNT and (condition is None or condition.lists_texts)
    return kind is Kind.SUM and condition is None and value.column is not None and not has_dictionary(value.dtype)


def _plan_source(
    index: int, relation: Relation, metrics: Sequence[Metric], triggers: Iterable[Aggregate], window: int | None
) -> SourcePlan:
    every = [*(each for metric in metrics for each in metric.aggregates), *triggers]
    own = [part for aggregate in every for part in aggregate.parts if part.source == index]
    names = dict.fromkeys(name for each in own for name in each.column_names)
    periods = [metric.period for metric in metrics if metric.period and index in metric.sources]
    is_ranked = any(metric.is_over_events and index in metric.sources for metric in metrics)
    return SourcePlan(
        columns=tuple(relation.columns[name] for name in names if name in relation.columns),
        has_only_sums=all(map(_is_plain_sum, own)) and not any(each.steps for each in every),
        repeats_rows=is_ranked or any(each.is_since_assignment or each.kind is Kind.OTHER for each in own),
        reach=None if window is None else max([window, *(each.delay + (each.window or 0) for each in periods)]),
    )


def _eligibility(
    roles: Roles, options: ABOptions, timeline: Timeline, metrics: Sequence[Metric], triggers: Mapping[str, Aggregate]
) -> dict[str | None, Eligibility]:
    by_experiment = {}
    for name, dates in roles.dates.items():
        own = for_experiment(options.by_experiment, name)
        trigger = None if own.trigger is None else triggers[own.trigger]
        used = sources_of((each for each in metrics if each.name in (own.metrics or roles.metrics)), [trigger])
        last_start = LATEST if options.keep_incomplete else last_complete_start(timeline, used)
        by_experiment[name] = Eligibility(dates, trigger, last_start)
    return by_experiment


def make_plan(tables: Colocated, roles: Roles, options: ABOptions) -> ExperimentPlan:
    assigned = tables.assignments.columns

    def attributes(named: list[tuple[Side, str]]) -> tuple[Attribute, ...]:
        users = tables.users.columns if tables.users else {}
        return tuple(
            Attribute((users if side is roles.users else assigned)[n], side is roles.users) for side, n in named
        )

    for option, names in (("--covariate", roles.covariates), ("--cap", options.cap_rules)):
        require_metrics(option, names.keys() - {EVERY_METRIC}, roles.metrics)
    require_metrics("--delay", options.delays, roles.metrics)
    require_metrics("--window", options.windows, roles.metrics)
    covariates = {metric: attributes(named) for metric, named in roles.covariates.items()}
    types = [
        (side.label, {name: column.type for name, column in relation.columns.items()})
        for side, relation in zip(roles.sources, tables.sources, strict=True)
    ]
    periods, are_rows_users = options.periods, not roles.events.unit
    metrics = [
        plan_metric(name, roles.metric_texts[name], tree, types, are_rows_users)._replace(period=periods.get(name))
        for name, tree in roles.metrics.items()
    ]
    if options.members:
        charted = {name for own in options.members.values() for name in own.charted_metrics}
        metrics = [metric._replace(is_charted=metric.name in charted) for metric in metrics]
    if roles.cluster and (quantiles := [metric.name for metric in metrics if metric.quantile is not None]):
        raise InputError(
            f"Metric {quantiles[0]} is a quantile, which --cluster has no test for. Use a mean or a share."
        )
    triggers = {text: plan_trigger(tree, types) for text, tree in roles.triggers.items()}
    timeline = plan_timeline(tables, roles, options, metrics, list(triggers.values()))
    return ExperimentPlan(
        group=assigned[roles.group] if roles.group else None,
        experiment=assigned[roles.experiment] if roles.experiment else None,
        experiments=tuple(filter(None, roles.dates)) or options.experiments,
        design=tuple(each for each in roles.design if each.name in roles.dates),
        key=tables.assignments.key if roles.design else None,
        lists_users=bool(roles.design) and roles.assignments is not roles.events,
        splits=attributes(roles.by),
        where=_condition(roles.where, tables.assignments),
        has_users=tables.users is not None,
        users_where=_condition(roles.users_where, tables.users),
        timeline=timeline,
        sources=tuple(
            _plan_source(at, each, metrics, triggers.values(), timeline.window)
            for at, each in enumerate(tables.sources)
        ),
        eligibility=_eligibility(roles, options, timeline, metrics, triggers),
        cluster=attributes(roles.cluster),
        partners={},
        metrics=tuple(_with_covariate(metric, covariates, timeline) for metric in metrics),
        keeps_incomplete=options.keep_incomplete,
        per_bucket=options.per_bucket,
        cohorts={},
    )


def make_fragments(tables: Colocated, plan: ExperimentPlan) -> tuple[list[ExperimentFragment], list[Counter[str]]]:
    """Makes a fragment for each bucket, and tallies for each source the events that none of them reads."""
    planned = [each.plan_runs(clock) for each, clock in zip(tables.sources, plan.timeline.clocks, strict=True)]
    sources = [runs for runs, _ in planned]
    assignments, users = (each.plan_runs(None)[0] if each else {} for each in (tables.assignments, tables.users))
    by_value: dict[object, tuple[pa.Array, Values]] = {}
    fragments = [
        ExperimentFragment(
            plan,
            at,
            tables.slot_counts[at],
            assignments.get(at, []),
            [each.get(at, []) for each in sources],
            users.get(at, []),
            tables.cache,
            tables.spill_folder,
            by_value,
        )
        for at in sorted(set(assignments).union(users, *sources))
    ]
    return fragments, [tally for _, tally in planned]
