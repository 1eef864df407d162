"""The HTTP calls with which Doris's clients load."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NotRequired, TypedDict

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from shoal.auth import users
from shoal.auth.grants import READ
from shoal.auth.users import User
from shoal.catalog.values import Receipt, Transaction
from shoal.editlog import failpoints
from shoal.editlog.errors import BusyError, InputError, NotFoundError, UnavailableError
from shoal.editlog.logging import get_logger
from shoal.engine import Engine
from shoal.ingest.partial.load import could_show_values
from shoal.ingest.pipeline import Tally
from shoal.ingest.stream.decode import BodyLimits
from shoal.server.http import stream_load
from shoal.server.http.call import HttpCall, LoginError, Redirect, retry_header
from shoal.server.http.doris_reads import enveloped
from shoal.server.http.stream_load import PREFIX, Attempt, LabelClashError, StreamLoads
from shoal.server.http.stream_load_headers import read_headers
from shoal.server.load_log import LABEL_USED, PREPARED, with_receipt
from shoal.server.service import Service, explain_failure
from shoal.sql.planner.access import find_visible
from shoal.sql.variables import Variables

_REDIRECTED = "redirected"
_log = get_logger("load")


class _Failure(TypedDict):
    """The fields of a Stream Load's reply that say why it failed."""

    Status: str
    Message: str
    ExistingJobStatus: NotRequired[str]
    TxnId: NotRequired[int]


def _failure(error: Exception, work_id: str) -> _Failure:
    message = PREFIX + explain_failure(error, work_id)
    if isinstance(error, LabelClashError):
        return {
            "Status": "Label Already Exists",
            "Message": message,
            "ExistingJobStatus": error.job_status,
            "TxnId": -1,
        }
    return {"Status": "Fail", "Message": message}


def _refused_load(headers: Mapping[str, str]) -> dict[str, object]:
    """The fields that connectors need even in the reply to a load that never began."""
    is_two_phase = headers.get("two_phase_commit", "false").lower()
    return {"TxnId": -1, "Label": headers.get("label", ""), "TwoPhaseCommit": is_two_phase}


async def too_many_connections(scope: Scope, receive: Receive, send: Send) -> None:
    """A refused load is 200 with `Fail`. Kafka's connector takes any other status for success, and loses the rows."""
    error = BusyError("Too many connections. Close one, or try again later.")
    response: Response = PlainTextResponse(str(error), 503, retry_header(error))
    if scope["path"].endswith("/_stream_load"):
        reply = {**_refused_load(Headers(scope=scope)), **_failure(error, "")}
        response = JSONResponse(reply, headers=retry_header(error))
    await response(scope, receive, send)


def _expects_redirect(call: HttpCall) -> bool:
    """Whether the client insists on the 307 that a frontend of Doris sends.

    Python's requests cannot send a stream twice.
    """
    is_from_requests = call.headers.get("user-agent", "").startswith("python-requests")
    is_unrepeatable = is_from_requests and "transfer-encoding" in call.headers
    return "expect" in call.headers and _REDIRECTED not in call.request.query_params and not is_unrepeatable


class DorisApi:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._loads = StreamLoads(
            BodyLimits(service.settings.max_body_bytes, service.settings.query_memory_bytes), service.metrics
        )

    async def stream_load(self, call: HttpCall) -> Response:
        database, table = (call.request.path_params[each] for each in ("db", "table"))
        attempts: list[Attempt] = []
        size_bytes, received = 0, call.started
        outcome: Receipt | Transaction | None = None

        def begin(engine: Engine, user: User) -> Receipt | None:
            if engine.home.read_only or _expects_redirect(call):
                base = (
                    self._service.frontend.leader_url()
                    if engine.home.read_only
                    else str(call.request.base_url).rstrip("/")
                )
                raise Redirect(f"{base}{call.request.scope['raw_path'].decode()}?{_REDIRECTED}=1")
            user.require(users.LOAD, database, table)
            found = find_visible(snapshot := engine.home.snapshot(), user, f"{database}.{table}")
            headers = read_headers(call.headers, Variables(snapshot).zone)
            if headers.spec.partial and could_show_values(found):
                user.require(READ, database, table)
            resources = users.make_resource_request(
                user, headers.compute_group, headers.priority, headers.timeout_seconds
            )
            attempts.append(Attempt(database, table, headers, engine.new_job(resources, call.id)))
            call.loading = f"{database}.{table}", headers.label
            call.doing, call.cancel = f"Stream Load {headers.label} into {database}.{table}", attempts[0].job.cancel
            _log.info("load started", id=call.id, label=headers.label, table=f"{database}.{table}", user=user.name)
            return self._loads.begin(engine, attempts[0])

        def finish(engine: Engine, user: User) -> Receipt | Transaction:
            if engine.home.read_only:
                raise UnavailableError("This frontend is no longer the leader. Nothing was committed; try again.")
            user.require(users.LOAD, database, table)  # A connector keeps an upload open for as long as it likes.
            return self._loads.run(engine, attempts[0], body)

        try:
            with ExitStack() as stack:
                stack.callback(lambda: self._loads.end(attempts[0]) if attempts else None)
                if (outcome := await call.run(begin)) is None:
                    stack.enter_context(call.listed())  # It is listed while its rows arrive, too.
                    body = stack.enter_context(
                        await call.receive(self._service.settings.max_body_bytes, attempts[0].check_upload)
                    )
                    size_bytes, received = body.tell(), time.monotonic()
                    outcome = await call.run(finish)
        except Redirect:
            raise
        except Exception as error:
            if "authorization" not in call.headers and isinstance(error, LoginError):
                raise  # Some clients log in only after a 401. A wrong password is a failed load like any other.
            return self._reply(call, attempts, outcome, error, size_bytes, received)
        return self._reply(call, attempts, outcome, None, size_bytes, received)

    def _reply(
        self,
        call: HttpCall,
        attempts: list[Attempt],
        outcome: Receipt | Transaction | None,
        error: Exception | None,
        size_bytes: int,
        received: float,
    ) -> Response:
        seconds = time.monotonic() - call.started
        reply = _refused_load(call.headers)
        if attempts:
            reply = dict(stream_load.reply(attempts[0], outcome, size_bytes, (received - call.started, seconds)))
            if reasons := attempts[0].tally.reasons:
                file = self._service.keep_error_log(reasons)
                reply["ErrorURL"] = f"{call.request.base_url}api/_load_error_log?file={file}"
        headers = {}
        if error is not None:
            reply.update(_failure(error, call.id))
            headers = retry_header(error)
        self._note_load(call, attempts, outcome, error)
        failpoints.reach("server.before_reply")
        return JSONResponse(reply, headers=headers)

    def _note_load(
        self, call: HttpCall, attempts: list[Attempt], outcome: Receipt | Transaction | None, error: Exception | None
    ) -> None:
        tally, table = attempts[0].tally if attempts else Tally(), "{db}.{table}".format(**call.request.path_params)
        entry = call.finished_load("Stream Load", table, error, rejected=tally.reasons)
        entry["rejected_count"] = tally.filtered
        if isinstance(error, LabelClashError):
            entry["status"] = LABEL_USED
        elif isinstance(outcome, Transaction):
            entry.update({"status": PREPARED, "transaction_id": outcome.id, "rows": outcome.rows})
        elif outcome is not None:
            entry = with_receipt(entry, outcome)
        self._service.note_load(entry)

    async def second_phase(self, call: HttpCall) -> Response:
        database, operation = call.request.path_params["db"], call.headers.get("txn_operation", "").lower()
        number, label = call.headers.get("txn_id", ""), call.headers.get("label")

        def work(engine: Engine, user: User) -> dict[str, str]:
            user.require_entry(database)
            is_named = (number.isdecimal() and len(number) < 20) if number else bool(label)
            if operation not in ("commit", "abort") or not is_named:
                raise InputError("Give the header txn_operation: commit or abort, with txn_id or label.")
            return self._loads.second_phase(
                engine, user, database, int(number) if number else str(label), is_commit=operation == "commit"
            )

        try:
            reply = {"status": "Success"} | await call.run(work, writes=True)
        except (Redirect, LoginError):
            raise
        except Exception as error:
            reply = {"status": "Fail", "msg": PREFIX + explain_failure(error, call.id)}
        _log.info(
            "second phase",
            id=call.id,
            operation=operation[:10],
            transaction=number[:20] or label,
            status=reply["status"],
        )
        failpoints.reach("server.before_reply")
        return JSONResponse(reply)

    async def load_state(self, call: HttpCall) -> Response:
        def work(engine: Engine, user: User) -> str:
            user.require_entry(database := call.request.path_params["db"])
            return self._loads.state(engine, user, database, call.request.query_params.get("label", ""))

        return enveloped(await call.run(work))

    async def error_log(self, call: HttpCall) -> Response:
        """Connectors fetch it without logging in. Its name is known only to whoever sent the rows."""
        if (text := self._service.error_logs.get(call.request.query_params.get("file", ""))) is None:
            raise NotFoundError("There is no such error log. Only those of the latest loads are kept, until a restart.")
        return PlainTextResponse(text)
