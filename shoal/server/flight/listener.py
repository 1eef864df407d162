"""The calls of Flight SQL.

GetFlightInfo runs a statement and answers with a ticket, which DoGet trades for the rows. DoPut binds parameters, or
runs a statement for the count of its rows. Actions prepare statements and look after the session.
"""

import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Thread
from typing import Any, NoReturn

import pyarrow as pa
from pyarrow import flight

from shoal.editlog.errors import CancelledError, InputError, NotFoundError, ShoalError, UnavailableError
from shoal.server.flight import messages, metadata, prepared
from shoal.server.flight.gate import LOOPBACK, Gate
from shoal.server.flight.login import Caller, Logins, NoHandshake, as_flight_errors
from shoal.server.flight.messages import Message
from shoal.server.flight.results import STATUS, Result
from shoal.server.flight.sessions import MAX_RESULT_COUNT, FlightSession, Sessions
from shoal.server.service import Service
from shoal.sql.parser.quoting import identifier
from shoal.sql.session import Session

Context = Any  # pyarrow's ServerCallContext
_CALLER = "caller"
_DONE, _NOT_CANCELLABLE = 1, 3
_NO_TRANSACTIONS = "Send BEGIN and COMMIT as statements."
_REMEDIES = {
    "CommandStatementIngest": "Use Stream Load, with format: arrow.",
    "CommandStatementSubstraitPlan": "Send SQL.",
    "BeginTransaction": _NO_TRANSACTIONS,
    "EndTransaction": _NO_TRANSACTIONS,
}


def _refuse(name: str) -> NoReturn:
    raise InputError(f"Flight's call {name[:80]} is not supported. {_REMEDIES.get(name, 'See docs/server.md.')}")


def _query_of(command: Message) -> str:
    if command.transaction_id:
        _refuse("BeginTransaction")
    return str(command.query)


def _serialised(schema: pa.Schema) -> bytes:
    content: bytes = schema.serialize().to_pybytes()
    return content


def _rows(result: Result, has_client_gone: Callable[[], bool]) -> Iterator[pa.RecordBatch]:
    with as_flight_errors(result.id):
        yield from result.batches(has_client_gone)


def _parameters(context: Context, reader: flight.MetadataRecordBatchReader) -> pa.Table:
    """An upload that has been cut off ends just as a whole one does."""
    bound = prepared.receive_parameters(reader)
    if context.is_cancelled():
        raise CancelledError("The client went away before it had sent all the parameters.")
    return bound


class FlightListener(flight.FlightServerBase):  # type: ignore[misc]
    def __init__(self, listener: socket.socket, service: Service) -> None:
        self._service = service
        self._sessions = Sessions(service)
        super().__init__(f"grpc://{LOOPBACK}:0", NoHandshake(), middleware={_CALLER: Logins(service, self._sessions)})
        self._gate = Gate(listener, self.port, service.settings)

    @contextmanager
    def _session_of(self, context: Context, *, is_new_work: bool = True) -> Iterator[FlightSession]:
        with as_flight_errors(uuid.uuid4().hex[:16]):
            if is_new_work and self._service.is_draining:
                raise UnavailableError("The server is stopping. Try again shortly.")
            session: FlightSession = context.get_middleware(_CALLER).session
            session.address = self._gate.note_login(context.peer())
            yield session

    def _sessions_like(self, session: FlightSession) -> list[FlightSession]:
        """A user may fetch a result over another connection, as the workers of a cluster do."""
        return [session, *filter(session.is_of_same_user, self._sessions.all())]

    def get_flight_info(self, context: Context, descriptor: flight.FlightDescriptor) -> flight.FlightInfo:
        with self._session_of(context) as session:
            name, command = messages.unpack(descriptor.command or b"")
            if name in metadata.COMMANDS:  # It is answered for whoever fetches it, so it can be its own ticket.
                schema, ticket = metadata.schema_of(name, command), descriptor.command
            else:
                statement = self._statement(session, name, command)
                parameters = prepared.only_row(statement, session.zone)
                handle, result = session.start(statement.sql, parameters, context.is_cancelled)
                schema, ticket = result.schema, messages.pack("TicketStatementQuery", statement_handle=handle)
            return flight.FlightInfo(schema, descriptor, [flight.FlightEndpoint(ticket, [])], -1, -1)

    def get_schema(self, context: Context, descriptor: flight.FlightDescriptor) -> flight.SchemaResult:
        with self._session_of(context) as session:
            name, command = messages.unpack(descriptor.command or b"")
            if name in metadata.COMMANDS:
                return flight.SchemaResult(metadata.schema_of(name, command))
            schema = session.columns_of(self._statement(session, name, command).sql, context.is_cancelled)
            return flight.SchemaResult(schema if schema.names else STATUS.schema)

    @staticmethod
    def _statement(session: FlightSession, name: str, command: Message) -> prepared.Prepared:
        if name == "CommandStatementQuery":
            return prepared.Prepared(_query_of(command))
        if name == "CommandPreparedStatementQuery":
            return session.prepared(command.prepared_statement_handle)
        _refuse(name)

    def do_get(self, context: Context, ticket: flight.Ticket) -> flight.FlightDataStream:
        with self._session_of(context, is_new_work=False) as session:
            caller: Caller = context.get_middleware(_CALLER)
            caller.cleanup.enter_context(self._sessions.streaming(session))
            name, command = messages.unpack(ticket.ticket)
            if name in metadata.COMMANDS:
                with self._service.frontend.engine() as engine:
                    rows = metadata.answer(Session(engine, self._service, session.user), session.zone, name, command)
                return flight.RecordBatchStream(rows.to_reader(metadata.BATCH_ROWS))
            handle = command.statement_handle if name == "TicketStatementQuery" else b""
            for holder in self._sessions_like(session):
                if result := holder.claim(handle):
                    caller.cleanup.callback(holder.drop, handle)
                    return flight.GeneratorStream(result.schema, _rows(result, context.is_cancelled))
            raise NotFoundError(
                f"You have no result with this ticket. A ticket is used once, and a session keeps its latest "
                f"{MAX_RESULT_COUNT}. Run the statement again."
            )

    def do_put(
        self,
        context: Context,
        descriptor: flight.FlightDescriptor,
        reader: flight.MetadataRecordBatchReader,
        writer: flight.FlightMetadataWriter,
    ) -> None:
        with self._session_of(context) as session:
            name, command = messages.unpack(descriptor.command or b"")
            if name == "CommandStatementUpdate":
                count = session.update(_query_of(command), (), context.is_cancelled)
                reply = messages.encode("DoPutUpdateResult", record_count=count)
            elif name == "CommandPreparedStatementUpdate":
                sql = session.prepared(command.prepared_statement_handle).sql
                count = self._update(session, sql, _parameters(context, reader), context.is_cancelled)
                reply = messages.encode("DoPutUpdateResult", record_count=count)
            elif name == "CommandPreparedStatementQuery":
                handle = command.prepared_statement_handle
                session.keep_prepared(session.prepared(handle)._replace(bound=_parameters(context, reader)), handle)
                reply = messages.encode("DoPutPreparedStatementResult", prepared_statement_handle=handle)
            else:
                _refuse(name)
            writer.write(pa.py_buffer(reply))

    @staticmethod
    def _update(session: FlightSession, sql: str, bound: pa.Table, has_client_gone: Callable[[], bool]) -> int:
        changed_count = done_count = 0
        with session.turn(has_client_gone):
            try:
                for text, parameters, row_count in prepared.executions(sql, bound, session.zone):
                    changed_count += session.update(text, parameters, has_client_gone)
                    done_count += row_count
            except ShoalError as error:
                if done_count:
                    error.args = (f"It has run for the first {done_count:,} rows of parameters only. {error}",)
                raise
        return changed_count

    def do_action(self, context: Context, action: flight.Action) -> list[bytes]:
        is_new_work = action.type in ("CreatePreparedStatement", "SetSessionOptions")
        with self._session_of(context, is_new_work=is_new_work) as session:
            body = action.body.to_pybytes()
            match action.type:
                case "CreatePreparedStatement":
                    sql = _query_of(messages.unpack_as("ActionCreatePreparedStatementRequest", body))
                    return [self._prepare(session, sql, context.is_cancelled)]
                case "ClosePreparedStatement":
                    request = messages.unpack_as("ActionClosePreparedStatementRequest", body)
                    session.close_prepared(request.prepared_statement_handle)
                    return []
                case "CancelFlightInfo":
                    return [self._cancel(session, messages.decode("CancelFlightInfoRequest", body))]
                case "GetSessionOptions":
                    current = {"catalog": metadata.CATALOG, "schema": session.database}
                    options = [{"key": key, "value": {"string_value": value}} for key, value in current.items()]
                    return [messages.encode("SessionOptions", options=options)]
                case "SetSessionOptions":
                    self._set_options(session, messages.decode("SessionOptions", body), context.is_cancelled)
                    return [b""]
                case "CloseSession":
                    session.kill(is_query=False)
                    return [messages.encode("StatusResult", status=_DONE)]
            _refuse(action.type)

    @staticmethod
    def _prepare(session: FlightSession, sql: str, has_client_gone: Callable[[], bool]) -> bytes:
        with session.turn(has_client_gone) as own:
            parameters = prepared.parameter_schema(own, sql)
            columns = session.columns_of(sql, has_client_gone)
        return messages.pack(
            "ActionCreatePreparedStatementResult",
            prepared_statement_handle=session.keep_prepared(prepared.Prepared(sql)),
            dataset_schema=_serialised(columns),
            parameter_schema=_serialised(parameters),
        )

    def _cancel(self, session: FlightSession, request: Message) -> bytes:
        status = _NOT_CANCELLABLE
        for endpoint in request.info.endpoint[:1]:
            name, command = messages.unpack(endpoint.ticket.ticket)
            handle = command.statement_handle if name == "TicketStatementQuery" else b""
            if any(each.drop(handle) for each in self._sessions_like(session)):
                status = _DONE
        return messages.encode("StatusResult", status=status)

    @staticmethod
    def _set_options(session: FlightSession, request: Message, has_client_gone: Callable[[], bool]) -> None:
        options = {each.key: each.value.string_value for each in request.options}
        if options.pop("catalog", metadata.CATALOG) != metadata.CATALOG:
            raise InputError(f"This option takes only the catalog {metadata.CATALOG}. Choose another with SWITCH.")
        database = options.pop("schema", None)
        if options:
            raise InputError(f"The session option {next(iter(options))[:80]} is not supported. Use SET.")
        if database is not None:
            session.update(f"USE {identifier(database)}", (), has_client_gone)

    def list_flights(self, context: Context, criteria: bytes) -> list[flight.FlightInfo]:
        """A result is for the statement's sender alone, so none is listed."""
        return []

    def list_actions(self, context: Context) -> list[tuple[str, str]]:
        names = "CreatePreparedStatement ClosePreparedStatement CancelFlightInfo GetSessionOptions SetSessionOptions"
        return [(name, "") for name in (*names.split(), "CloseSession")]

    def do_exchange(self, context: Context, *arguments: Any) -> None:
        with self._session_of(context):
            _refuse("DoExchange")

    def end_idle_sessions(self) -> None:
        self._sessions.end_idle()

    def drain(self, deadline: float) -> bool:
        """Stops listening. Statements that are running may finish, and their rows be fetched, until the deadline.

        Returns whether gRPC has stopped too. It waits for ever for a client that is no longer reading.
        """
        while time.monotonic() < deadline and any(each.is_busy for each in self._sessions.all()):
            time.sleep(0.02)
        for each in self._sessions.all():
            each.kill(is_query=False)
        closer = Thread(target=self.shutdown, daemon=True)
        closer.start()
        closer.join(2)
        self._gate.close()
        return not closer.is_alive()
