"""A run as plain data: one plan, and for each bucket the pieces of files that it reads."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from catalog.relation import Rows
from catalog.schema import Column
from catalog.state import MIN_BOUND
from catalog.values import Table
from shoal.experiments.colocation import Colocated
from shoal.experiments.metrics import Metric, plan_metric
from shoal.experiments.options import ABOptions
from shoal.experiments.roles import Roles
from shoal.experiments.timeline import EARLIEST, LATEST, Timeline, plan_timeline
from shoal.sql.expressions import column_names, to_duckdb
from shoal.storage import types
from shoal.storage.dictionary import bucket_lengths
from shoal.storage.scan import Piece, empty_rows, plan_scan


class Condition(NamedTuple):
    sql: str
    columns: tuple[Column, ...]


class Split(NamedTuple):
    column: Column
    is_of_users: bool


class Plan(NamedTuple):
    group: Column
    experiment: Column | None
    experiments: tuple[str, ...]  # those asked for; none means all
    splits: tuple[Split, ...]
    where: Condition | None
    has_users: bool
    users_where: Condition | None
    timeline: Timeline
    metrics: tuple[Metric, ...]
    event_columns: dict[str, Column]


class Fragment(NamedTuple):
    plan: Plan
    slot_count: int
    assignments: list[Piece]
    events: list[Piece]
    users: list[Piece]


def _columns(table: Table | None) -> dict[str, Column]:
    return {column.name: column for column in table.schema.columns} if table else {}


def make_plan(tables: Colocated, roles: Roles, options: ABOptions) -> Plan:
    assigned, users = _columns(tables.assignments), _columns(tables.users)
    where, users_where = (
        None if tree is None else Condition(to_duckdb(tree), tuple(columns[name] for name in column_names(tree)))
        for tree, columns in ((roles.where, assigned), (roles.users_where, users))
    )
    no_events = empty_rows(tables.events.schema.columns)
    return Plan(
        group=assigned[roles.group],
        experiment=assigned[roles.experiment] if roles.experiment else None,
        experiments=options.experiments,
        splits=tuple(
            Split(users[name], True) if side is roles.users else Split(assigned[name], False) for side, name in roles.by
        ),
        where=where,
        has_users=tables.users is not None,
        users_where=users_where,
        timeline=plan_timeline(tables, roles, options),
        metrics=tuple(plan_metric(name, tree, no_events) for name, tree in roles.metrics.items()),
        event_columns=_columns(tables.events),
    )


def _event_partitions(tables: Colocated, timeline: Timeline) -> Rows | None:
    """Those that overlap the dates asked for, with the one that holds NULL times. None if all must be read."""
    time, table = timeline.event_time, tables.events
    if time is None or time.column.id != table.schema.partition_by or time.column.type not in types.TIMES:
        return None
    if (timeline.events_from, timeline.events_until) == (EARLIEST, LATEST):
        return None
    lower, upper = (
        bound if abs(bound) == LATEST else bound * timeline.tick_microseconds // int(time.scale.microseconds)
        for bound in (timeline.events_from, timeline.events_until)
    )
    parts = [tables.snapshot.partitions(table, *each) for each in ((MIN_BOUND, MIN_BOUND + 1), (lower, upper))]
    return np.concatenate(parts)


def make_fragments(tables: Colocated, plan: Plan) -> tuple[list[Fragment], Counter[str]]:
    """Also tallies the events that pruning passes over unread."""
    snapshot = tables.snapshot
    event_rowsets = snapshot.rowsets(tables.events, _event_partitions(tables, plan.timeline))
    pruned_count = int(snapshot.rowsets(tables.events)["rows"].sum()) - int(event_rowsets["rows"].sum())
    assignments = plan_scan(tables.paths, snapshot, snapshot.rowsets(tables.assignments))
    events = plan_scan(tables.paths, snapshot, event_rowsets)
    users = plan_scan(tables.paths, snapshot, snapshot.rowsets(tables.users)) if tables.users else {}
    slot_counts = bucket_lengths(snapshot, snapshot.group_by_id(tables.assignments.group_id)).tolist()
    fragments = [
        Fragment(plan, slot_counts[bucket], assignments.get(bucket, []), events.get(bucket, []), users.get(bucket, []))
        for bucket in sorted({*assignments, *events, *users})
    ]
    return fragments, Counter(outside_dates=pruned_count)
