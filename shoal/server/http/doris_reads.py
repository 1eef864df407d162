"""What Doris's connectors ask over HTTP: a table's columns and tablets, the nodes, and the result of a statement.

They then read the tablets over Flight SQL.
"""

import time
from collections.abc import Callable
from typing import NotRequired, TypedDict, TypeVar

import msgspec
import pyarrow as pa
from starlette.responses import JSONResponse, Response

from shoal.auth.users import User
from shoal.catalog.column_type import ColumnType
from shoal.catalog.schema import Column
from shoal.catalog.values import Table
from shoal.editlog.errors import InputError
from shoal.engine import Engine
from shoal.server.http.call import HttpCall, LoginError
from shoal.server.service import explain_failure
from shoal.sql.parser import ast
from shoal.sql.parser.quoting import identifier
from shoal.sql.parser.statements import MAX_CHARACTERS, Parsed
from shoal.sql.planner.access import find_visible
from shoal.sql.session import Session, loggable_text
from shoal.sql.show.tables import KEY_TYPES
from shoal.types import arrow
from shoal.types.mysql_text import mysql_text

Request = TypeVar("Request")

_DEFAULT_ROW_COUNT, _MAX_ROW_COUNT, _MAX_RESULT_BYTES = 1000, 10_000, 64 << 20
# Connectors go by the names of Doris's source. With DECIMAL, for example, they would expect text.
# Addresses are sent as text, and under their own names connectors would expect numbers.
_TYPE_NAMES = {"DATE": "DATEV2", "DATETIME": "DATETIMEV2", "JSON": "JSONB", "IPV4": "STRING", "IPV6": "STRING"}
_DECIMAL_NAMES = {9: "DECIMAL32", 18: "DECIMAL64", 38: "DECIMAL128I"}  # by the most digits that each holds


class ColumnReply(TypedDict):
    name: str
    type: str
    comment: str
    aggregation_type: str
    precision: NotRequired[str]  # Only a decimal has a precision and a scale.
    scale: NotRequired[str]
    is_nullable: str


class _PlanRequest(msgspec.Struct):
    sql: str


class _StatementRequest(msgspec.Struct):
    stmt: str
    limit: int = _DEFAULT_ROW_COUNT
    is_sync: bool = True


def enveloped(content: object, *, code: int = 0, message: str = "success") -> Response:
    return JSONResponse({"msg": message, "code": code, "data": content, "count": 0})


def _column_reply(column: Column) -> ColumnReply:
    kind = column.type
    if kind.name == "LARGEINT":  # That is how it is stored, and so how Flight SQL sends it.
        kind = ColumnType("DECIMAL", precision=38)
    described: ColumnReply = {
        "name": column.name,
        "type": _TYPE_NAMES.get(kind.name, kind.name),
        "comment": column.comment,
        "aggregation_type": column.aggregate or "",
        "is_nullable": "Yes" if column.is_nullable else "No",
    }
    if kind.is_decimal:
        described["type"] = next(name for most, name in _DECIMAL_NAMES.items() if (kind.precision or 0) <= most)
        described["precision"] = str(kind.precision)
        described["scale"] = str(kind.scale)
    return described


def _table_in_path(call: HttpCall, engine: Engine, user: User) -> Table:
    database, name = call.request.path_params["db"], call.request.path_params["table"]
    user.require(None, database, name)
    return find_visible(engine.home.snapshot(), user, ast.Name(database, name).within(database))


async def schema(call: HttpCall) -> Response:
    own = (await call.run(lambda engine, user: _table_in_path(call, engine, user))).schema
    columns = list(map(_column_reply, own.visible_columns))
    return enveloped({"status": 200, "keysType": KEY_TYPES[own.model], "properties": columns})


async def backends(call: HttpCall) -> Response:
    """Connectors send their loads to the backends listed here. The frontend takes all loads, so it lists itself."""
    await call.run(lambda engine, user: None)
    url = call.request.url
    return enveloped({"backends": [{"ip": url.hostname, "http_port": url.port, "is_alive": True}]})


async def frontends(call: HttpCall) -> Response:
    rows = await call.run(lambda engine, user: Session(engine, call.service, user).sql("SHOW FRONTENDS"))
    return enveloped({"columnNames": rows.column_names, "rows": _as_lists(rows, mysql_text)})


def _as_lists(rows: pa.Table, spell: Callable[[pa.Array], pa.Array]) -> list[tuple[object, ...]]:
    return list(zip(*(spell(arrow.one_array(each)).to_pylist() for each in rows.columns), strict=True))


async def _receive_json(call: HttpCall) -> bytes:
    await call.run(lambda engine, user: None)  # Nothing is received from a stranger.
    with await call.receive(MAX_CHARACTERS) as body:
        body.seek(0)
        return body.read()


def _one_statement(call: HttpCall, session: Session, sql: str) -> Parsed:
    call.cancel = session.cancel
    statements = session.parse(sql)
    if len(statements) != 1:
        raise InputError(f"This call takes one statement, not {len(statements)}.")
    call.doing = loggable_text(statements[0])[:1000]
    return statements[0]


def _tablets_to_read(session: Session, table: Table, query: ast.Statement) -> list[int]:
    """The tablets that pruning leaves. A partition's tablets have the ids after its own."""
    scans = []
    if isinstance(query, ast.Query):
        session.variables.update({"disable_rules": "routing"})  # No view answers a query that names tablets.
        context = session.context()
        session.job = context.job
        with context.job.running():
            plan = context.plan(query, session.engine.home.snapshot())
        scans = list(plan.scans.values())
    if [each.table.id for each in scans] != [table.id]:
        raise InputError(f"This call takes a SELECT from the stored table {table.name} alone. Read a view by JDBC.")
    [scan] = scans
    return [
        partition_id + 1 + bucket
        for partition_id, count in scan.partitions[["id", "buckets"]].tolist()
        for bucket in (range(count) if scan.buckets is None else sorted(scan.buckets[count]))
    ]


async def query_plan(call: HttpCall) -> Response:
    """Lists a query's tablets. Doris also gives a plan for its Thrift service, which Shoal does not have."""

    def work(engine: Engine, user: User) -> dict[str, object]:
        if (port := call.service.frontend.flight_port) < 0:
            raise InputError(
                "Connectors read over Arrow Flight SQL. Start the server with --flight-port, and set "
                "doris.read.mode to arrow in Spark, or source.use-flight-sql in Flink. Or read by JDBC."
            )
        table, session = _table_in_path(call, engine, user), Session(engine, call.service, user)
        session.database = call.request.path_params["db"]
        parsed = _one_statement(call, session, _decoded(body, _PlanRequest).sql)
        place = {"routings": [f"{call.request.url.hostname}:{port}"], "version": 1, "versionHash": 0, "schemaHash": 0}
        tablets = dict.fromkeys(map(str, _tablets_to_read(session, table, parsed.statement)), place)
        return {"partitions": tablets, "opaqued_query_plan": "", "status": 200}

    body = await _receive_json(call)
    try:
        return enveloped(await call.run_while_wanted(work))
    except InputError as error:  # Connectors show the message only if it comes like this.
        if isinstance(error, LoginError):
            raise
        return enveloped({"exception": str(error), "status": 400})


def _decoded(body: bytes, kind: type[Request]) -> Request:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"The body is not the JSON that this call takes: {error}.") from None


def _as_json(values: pa.Array) -> pa.Array:
    return values if pa.types.is_integer(values.type) or pa.types.is_boolean(values.type) else mysql_text(values)


def _first_rows(reader: pa.RecordBatchReader, count: int) -> pa.Table:
    batches: list[pa.RecordBatch] = []
    size_bytes = 0
    for batch in reader:
        batches.append(batch.slice(0, count))
        count, size_bytes = count - len(batches[-1]), size_bytes + batches[-1].nbytes
        if size_bytes > _MAX_RESULT_BYTES:
            raise InputError("The result is larger than 64 MB. Fetch it with Flight SQL or a MySQL client.")
        if not count:
            break
    return pa.Table.from_batches(batches, reader.schema)


async def statement(call: HttpCall) -> Response:
    """Runs one statement. Connectors create tables and change their columns like this."""

    def work(engine: Engine, user: User) -> dict[str, object]:
        asked = _decoded(body, _StatementRequest)
        if not asked.is_sync or not 0 < asked.limit <= _MAX_ROW_COUNT:
            raise InputError(f"This call takes is_sync: true, and a limit from 1 to {_MAX_ROW_COUNT:,}.")
        if call.request.path_params["catalog"] not in ("default_cluster", "internal"):
            raise InputError("This call takes only the catalog internal. Name another in the statement.")
        session = Session(engine, call.service, user)
        session.sql(f"USE {identifier(call.request.path_params['db'])}")
        parsed = _one_statement(call, session, asked.stmt)
        if isinstance(parsed.statement, ast.Transact | ast.Savepoint | ast.SetVariables | ast.Use):
            raise InputError(
                "A transaction, a SET or a USE cannot outlast this call. Use a MySQL client or Flight SQL."
            )
        with session.run(parsed, job_id=call.id) as reader:
            rows = _first_rows(reader, asked.limit)
        reply: dict[str, object] = {"type": "exec_status", "status": {}}
        if rows.column_names and isinstance(parsed.statement, ast.Reading):
            kinds = [{"name": each.name, "type": arrow.expression_type(each.type).name} for each in rows.schema]
            reply = {"type": "result_set", "meta": kinds, "data": _as_lists(rows, _as_json)}
        return reply | {"time": round((time.monotonic() - call.started) * 1000)}

    # Another site's page can make a browser POST a form or plain text, with the console's login, but not JSON.
    if call.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise InputError("Send this call with the header Content-Type: application/json.")
    body = await _receive_json(call)
    try:
        return enveloped(await call.run_while_wanted(work))
    except LoginError:
        raise
    except Exception as error:
        return enveloped(explain_failure(error, call.id), code=1, message="Error")
