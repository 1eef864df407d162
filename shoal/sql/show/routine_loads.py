"""SHOW ROUTINE LOAD, its tasks and its definition, with Doris's columns. No secret is shown."""

import json
from collections.abc import Iterable, Mapping

import pyarrow as pa

from shoal.auth.grants import READ
from shoal.catalog.schema import REJECTED_TABLE
from shoal.editlog.errors import InputError
from shoal.ingest.kafka.client_settings import DEFAULT_OFFSETS, HIDDEN, PREFIX
from shoal.ingest.kafka.definition import CLAUSES, PAUSED, STOPPED, RoutineLoad, Source, no_such_load
from shoal.ingest.kafka.status import status_of
from shoal.sql.ddl.routine_loads import visible_loads
from shoal.sql.listings import Row, result
from shoal.sql.parser.quoting import identifier, literal
from shoal.sql.show.request import Request

_JOBS = """
    Id# Name CreateTime PauseTime EndTime DbName TableName IsMultiTable State DataSourceType CurrentTaskNum#
    JobProperties DataSourceProperties CustomProperties Statistic Progress Lag ReasonOfStateChanged ErrorLogUrls
    OtherMsg User Comment
"""
_TASKS = "TaskId TxnId# TxnStatus JobId# CreateTime ExecuteStartTime Timeout# BeId# DataSourceProperties JobName"


def _json(fields: Mapping[str, object] | Mapping[int, object]) -> str:
    return json.dumps(fields, separators=(",", ":"), ensure_ascii=False)


def _loads(request: Request) -> list[RoutineLoad]:
    request.require_database()
    snapshot, statement = request.snapshot, request.statement
    loads = visible_loads(request.context, snapshot, request.database, statement.subject)
    if not statement.what.startswith("ALL"):
        loads = [each for each in loads if not each.has_ended(snapshot)]
    if statement.subject is not None and not loads:
        raise no_such_load(request.database, statement.subject)
    return loads


def _client_settings(source: Source) -> dict[str, str]:
    return dict(source.settings) | dict.fromkeys(source.secret_names, HIDDEN)


def _job(request: Request, load: RoutineLoad) -> Row:
    definition, totals, settings = load.definition, load.feed.totals, load.settings
    status = status_of(request.context.engine.routine_loads, request.snapshot, load)
    (database, table), source = load.place(request.snapshot), definition.source
    offsets = dict.fromkeys(status.lag or (), 0) | request.snapshot.offsets(load.feed)
    limits = {"max_batch_interval": f"{settings.interval_seconds:g}", "max_batch_rows": str(settings.batch_rows)}
    statistic = {
        "receivedBytes": totals.size_bytes,
        "receivedMessages": totals.messages,
        "totalRows": totals.loaded_rows + totals.unselected_rows + totals.rejected_messages,
        "loadedRows": totals.loaded_rows,
        "unselectedRows": totals.unselected_rows,
        "errorRows": totals.rejected_messages,
        "committedTaskNum": totals.commits,
        "loadRowsRate": round(status.rate),
        "lastCommitTime": request.time_text(load.feed.committed_ms) if load.feed.committed_ms else None,
    }
    changed = request.time_text(definition.changed_ms)
    rejected = f"SELECT * FROM {identifier(database)}.{REJECTED_TABLE} WHERE job_id = {load.feed.id}"
    place = {"topic": source.topic, "currentKafkaPartitions": ",".join(map(str, sorted(offsets)))}
    return {
        "Id": load.feed.id,
        "Name": definition.name,
        "CreateTime": request.time_text(definition.created_ms),
        "PauseTime": changed if definition.state == PAUSED else None,
        "EndTime": changed if definition.state == STOPPED else None,
        "DbName": database,
        "TableName": table,
        "IsMultiTable": "false",
        "State": status.state,
        "DataSourceType": "KAFKA",
        "CurrentTaskNum": len(status.tasks),
        "JobProperties": _json({"format": settings.spec.format, **limits, **dict(definition.options)}),
        "DataSourceProperties": _json(place | {"brokerList": source.brokers}),
        "CustomProperties": _json(_client_settings(source)),
        "Statistic": _json(statistic),
        # As in Doris, it is the last offset that has been read.
        "Progress": _json(
            {each: str(offset - 1) if offset else "OFFSET_ZERO" for each, offset in sorted(offsets.items())}
        ),
        "Lag": _json(dict(sorted((status.lag or {}).items()))),
        "ReasonOfStateChanged": status.reason_for(may_read=request.context.user.may(READ, database, table)),
        "ErrorLogUrls": rejected if totals.rejected_messages else "",
        "OtherMsg": status.trouble,
        "User": definition.user,
        "Comment": definition.comment,
    }


def jobs(request: Request) -> pa.Table:
    return result(_JOBS, (_job(request, load) for load in _loads(request)))


def tasks(request: Request) -> pa.Table:
    rows = [
        {
            "TaskId": task.job.id,
            "JobId": load.feed.id,
            "JobName": load.definition.name,
            **dict.fromkeys(("CreateTime", "ExecuteStartTime"), request.time_text(task.started_ms)),
            "DataSourceProperties": _json(task.starts),
        }
        for load in _loads(request)
        for task in status_of(request.context.engine.routine_loads, request.snapshot, load).tasks
    ]
    return result(_TASKS, rows)


def _clause(name: str, value: str) -> str:
    names = ", ".join(map(identifier, value.split(",")))
    return {
        "column_separator": f"COLUMNS TERMINATED BY {literal(value)}",
        "line_delimiter": f"ROWS TERMINATED BY {literal(value)}",
        "columns": f"COLUMNS({value})",
        "preceding_filter": f"PRECEDING FILTER {value}",
        "where": f"WHERE {value}",
        "partitions": f"PARTITION({names})",
        "temporary_partitions": f"TEMPORARY PARTITION({names})",
        "delete": f"DELETE ON {value}",
        "function_column.sequence_col": f"ORDER BY {identifier(value)}",
    }[name]


def _properties(pairs: Iterable[tuple[str, str]]) -> str:
    return "(\n" + ",\n".join(f"    {literal(name)} = {literal(value)}" for name, value in pairs) + "\n)"


def _statement(request: Request, load: RoutineLoad) -> str:
    """It has the job's present offsets, so a job that is made from it goes on where this one is."""
    definition, source, options = load.definition, load.definition.source, dict(load.definition.options)
    head = f"CREATE ROUTINE LOAD {identifier(definition.name)} ON {identifier(load.place(request.snapshot)[1])}"
    clauses = ",\n".join(_clause(name, options[name]) for name in CLAUSES[1:] if name in options)
    offsets, settings = request.snapshot.offsets(load.feed), _client_settings(source)
    given = {"kafka_broker_list": source.brokers, "kafka_topic": source.topic}
    given |= {PREFIX + name: value for name, value in settings.items() if name != DEFAULT_OFFSETS}
    partitions = source.partitions or range(max(offsets, default=0) + 1)
    given["kafka_offsets"] = ", ".join(str(offsets.get(each, 0)) for each in partitions)
    if source.partitions:
        given["kafka_partitions"] = ", ".join(map(str, partitions))
    lines = [
        f"{head} WITH {options.get('merge_type', 'APPEND')}",
        clauses,
        f"PROPERTIES {_properties(each for each in options.items() if each[0] not in CLAUSES)}",
        f"FROM KAFKA {_properties(given.items())}",
        f"COMMENT {literal(definition.comment)}" if definition.comment else "",
    ]
    return "\n".join(filter(None, lines))


def definitions(request: Request) -> pa.Table:
    if request.statement.subject is None:
        raise InputError("Say which: SHOW CREATE ROUTINE LOAD FOR name.")
    rows = (
        {"JobId": each.feed.id, "JobName": each.definition.name, "CreateStmt": _statement(request, each)}
        for each in _loads(request)
    )
    return result("JobId# JobName CreateStmt", rows)
