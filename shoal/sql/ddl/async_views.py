"""CREATE and ALTER of asynchronous materialized views. Each is a table that only its refresh writes, and a job."""

from dataclasses import replace
from functools import partial

from shoal.catalog.schema import Schema
from shoal.catalog.snapshot import Snapshot
from shoal.editlog.errors import InputError
from shoal.scheduling import timetable
from shoal.scheduling.timetable import ScheduledJob
from shoal.sql.async_views import following
from shoal.sql.async_views.freshness import BoundView
from shoal.sql.async_views.state import RefreshState, derivation_of, state_of
from shoal.sql.context import Context
from shoal.sql.ddl import alter_table, create_drop, jobs, logical_views, properties, table_schema
from shoal.sql.dml import refresh
from shoal.sql.parser import ast as s
from shoal.sql.planner.plan import QueryPlan
from shoal.sql.table_columns import find
from shoal.storage.partitions import dynamic
from shoal.storage.partitions.router import settle_unit
from shoal.storage.write.transaction import WriteTransaction


def _partitioned(schema: Schema, plan: QueryPlan, given: s.Partitioning) -> Schema:
    if len(given.columns) != 1 or given.partitions:
        raise InputError("A view's partitions follow its table's. Say PARTITION BY (column), or date_trunc of it.")
    column = find(schema, given.columns[0])
    is_list = following.trace(plan, schema.columns.index(column)).scan.table.schema.is_list
    if given.unit is not None:
        if is_list or not column.type.is_time:
            raise InputError("date_trunc needs a table with RANGE partitions of dates or times. Name the column alone.")
        settle_unit(column.name, column.type, given.unit)
    return schema._replace(listed_by=(column.id,), is_list=True) if is_list else schema._replace(partition_by=column.id)


def _schema(context: Context, snapshot: Snapshot, statement: s.CreateAsyncView) -> Schema:
    table, given = statement.table, statement.table.properties
    assert table.query is not None
    properties.check_properties(given, is_of_view=True)
    if any(key.startswith(dynamic.PREFIX) for key in given):
        raise InputError("A view's partitions follow its table's, so they cannot be dynamic. Remove the properties.")
    plan = logical_views.bind_query(context, snapshot, table.query)
    if plan.virtuals or plan.lakes:
        raise InputError(
            "A materialized view reads only the home's tables and views, whose changes it can see. Use CREATE JOB."
        )
    columns = logical_views.named_columns(context, plan, statement.columns)
    specs = [s.ColumnSpec(each.name, each.type, comment=each.comment) for each in columns]
    layout = {key: value for key, value in given.items() if key in (properties.COLOCATE, properties.UNSORTED)}
    schema = table_schema.make_schema(replace(table, columns=specs, partitioning=None, properties=layout), 0)
    schema = schema._replace(properties=tuple(each for each in given.items() if each[0] != properties.COLOCATE))
    table_schema.check_schema(schema, 0)
    if table.partitioning is not None:
        schema = _partitioned(schema, plan, table.partitioning)
    state = RefreshState(
        context.variables.zone,
        statement.refreshing.method == "COMPLETE",
        statement.is_deferred,
        not properties.is_on(given, properties.NONDETERMINISTIC, default=False),
        table.partitioning.unit if table.partitioning else None,
    )
    name = context.full_name(table.name)
    derivation = logical_views.derive(context, snapshot, name, table.query, statement.text, plan)
    return schema._replace(derivation=derivation._replace(refresh=state.encode()))


def _triggered(context: Context, trigger: s.Timing | str | None, job: ScheduledJob) -> ScheduledJob:
    if isinstance(trigger, s.Timing):
        return job._replace(schedule=jobs.schedule_of(context, trigger), is_on_commit=False, done_ms=0)
    return job if trigger is None else job._replace(schedule=None, is_on_commit=trigger == "COMMIT")


def _create(context: Context, statement: s.CreateAsyncView, transaction: WriteTransaction) -> refresh.Refreshed | None:
    draft, table, user = transaction.draft, statement.table, context.user
    name = context.full_name(table.name)
    if table.if_not_exists and draft.base.find_table_or_view(name):
        return None
    schema, group = _schema(context, draft.base, statement), table.properties.get(properties.COLOCATE)
    view = create_drop.add_table(draft, name, schema, create_drop.bucket_count(table), group)
    job = ScheduledJob(timetable.name_of_refresh(view.id), view.id, draft.catalog.now_ms(), (user.name, user.id), None)
    draft.add(timetable.adding(draft.base, _triggered(context, statement.refreshing.trigger, job)))
    try:
        bound = BoundView(context.namespace(draft.base), view, context.environment.now)
    except InputError as error:  # It was bound a moment ago, with the clock. So that is what it lacks.
        raise InputError(
            f'{error}\nTo allow that, add PROPERTIES ("{properties.NONDETERMINISTIC}" = "true").'
        ) from None
    return refresh.fill(context, transaction, bound, [] if statement.is_deferred else bound.shares)


def create(context: Context, statement: s.CreateAsyncView) -> None:
    """Unless it is deferred, the view is filled in the commit that creates it."""
    started_ms = context.engine.home.now_ms()
    if (refreshed := context.transact(partial(_create, context, statement))) and not statement.is_deferred:
        refresh.note_task(context, refreshed, started_ms)


def _set_method(context: Context, name: s.Name, method: str, transaction: WriteTransaction) -> None:
    view = refresh.find_view(context, transaction.base, name)
    state = state_of(view)._replace(is_complete=method == "COMPLETE")
    derivation = derivation_of(view)._replace(refresh=state.encode())
    transaction.draft.alter(view, view.schema._replace(derivation=derivation))
    transaction.commit()


def alter(context: Context, statement: s.AlterAsyncView) -> None:
    home, change = context.engine.home, statement.change
    home.require_writable()
    view = refresh.find_view(context, home.snapshot(), statement.name)
    job_name = timetable.name_of_refresh(view.id)
    if isinstance(change, bool):
        timetable.change_job(home, job_name, lambda job: job._replace(is_paused=change))
    elif isinstance(change, s.Refreshing):
        timetable.change_job(home, job_name, partial(_triggered, context, change.trigger))
        if change.method is not None:
            context.transact(partial(_set_method, context, statement.name, change.method))
    else:
        alter_table.alter(context, s.Alter(statement.name, [change]))
