"""CREATE, PAUSE, RESUME and DROP JOB."""

from datetime import datetime

from shoal.catalog.schema import check_name
from shoal.editlog.errors import InputError, NotFoundError, NotSupportedError
from shoal.scheduling import timetable
from shoal.scheduling.timetable import UNIT_MS, Schedule, ScheduledJob
from shoal.sql.context import Context
from shoal.sql.parser import ast as s
from shoal.sql.result_columns import result_types
from shoal.storage.write.transaction import WriteTransaction
from shoal.types import time_zones

_MAX_STATEMENT_CHARACTERS = 64_000


def _moment_ms(context: Context, text: str) -> int:
    """A time is in the session's zone, unless it names its own."""
    if not text:
        return context.engine.home.now_ms()
    try:
        moment = datetime.fromisoformat(text)
        moment = moment.replace(tzinfo=moment.tzinfo or time_zones.find_zone(context.variables.zone))
        return int(moment.timestamp() * 1000)
    except (ValueError, OverflowError):
        raise InputError(f"{text[:80]!r} is not a time. Write it as '2030-01-31 04:00:00'.") from None


def schedule_of(context: Context, timing: s.Timing) -> Schedule:
    """Without STARTS, the first run is one interval from now. A STARTS in the past only says when in the day."""
    now_ms, period_ms = context.engine.home.now_ms(), timing.every * UNIT_MS[timing.unit]
    if period_ms > 3660 * UNIT_MS["DAY"]:
        raise InputError("A schedule's interval may be up to ten years. Choose a shorter one.")
    first_ms = now_ms + period_ms if timing.starts is None else _moment_ms(context, timing.starts)
    if first_ms < now_ms and timing.starts:
        if not period_ms:
            raise InputError(f"{timing.starts} has passed. Give a later time, or CURRENT_TIMESTAMP.")
        first_ms = now_ms + (first_ms - now_ms) % period_ms
    last_ms = None if timing.ends is None else _moment_ms(context, timing.ends)
    if last_ms is not None and last_ms < first_ms:
        raise InputError("The job would end before its first run. Give a later ENDS.")
    return Schedule(first_ms, timing.every, timing.unit, last_ms)


def create_job(context: Context, statement: s.CreateJob) -> None:
    check_name("job", statement.name)
    if statement.name.startswith(timetable.name_of_refresh(0)[:-1]):
        raise InputError(f"The name {statement.name} is reserved. Choose another.")
    if statement.insert.label is not None:
        raise InputError("Each run of a job gets a label of its own. Leave out WITH LABEL.")
    if name := statement.insert.table.in_lake(context.database):
        raise NotSupportedError(f"A job cannot write {name}, as a run could not be made exactly once. Use the home.")
    if len(statement.text) > _MAX_STATEMENT_CHARACTERS:
        raise InputError(f"A job's statement has up to {_MAX_STATEMENT_CHARACTERS:,} characters. Put some in a view.")
    home, user = context.engine.home, context.user

    def attempt(transaction: WriteTransaction) -> None:
        context.writable_table(transaction.base, statement.insert.table)
        if isinstance(statement.insert.source, s.Query):
            result_types(context, context.bind(statement.insert.source, transaction.base))
        job = ScheduledJob(
            statement.name,
            home.reserve_ids(),
            home.now_ms(),
            (user.name, user.id),
            schedule_of(context, statement.timing),
            statement=statement.text,
            database=context.database,
            variables=tuple(context.variables.changed().items()),
            comment=statement.comment,
        )
        transaction.commit(timetable.adding(transaction.base, job))

    context.transact(attempt)


def change_job(context: Context, statement: s.ChangeJob) -> None:
    def changed(job: ScheduledJob) -> ScheduledJob | None:
        if not job.statement:
            raise InputError(f"Job {job.name} is a view's. Say PAUSE MATERIALIZED VIEW JOB ON it, or drop the view.")
        return None if statement.verb == "DROP" else job._replace(is_paused=statement.verb == "PAUSE")

    context.engine.home.require_writable()
    try:
        timetable.change_job(context.engine.home, statement.name, changed)
    except NotFoundError:
        if not statement.if_exists:
            raise
