"""From a request to one of the console's pages, or to a page that says what went wrong and what to do."""

import secrets
import threading
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from urllib.parse import parse_qsl

from starlette.responses import HTMLResponse, RedirectResponse, Response

from shoal.auth import users
from shoal.auth.users import User
from shoal.capacity.forecast import Forecast
from shoal.capacity.page import render_page
from shoal.editlog.errors import AccessError, InputError, NotFoundError, UnavailableError
from shoal.engine import Engine
from shoal.pages.render import Frame, Link, render
from shoal.server.console import experiments, frontend, loads, queries, tables
from shoal.server.console.parts import Note, Page, Visit
from shoal.server.http.call import HttpCall, LoginError, error_headers, status_of
from shoal.server.service import explain_failure
from shoal.sql.session import Session

_POLICY = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"}
_MOST_FORM_BYTES = 1 << 20
_HOW_TO_SIGN_IN = (
    "Use the name and password of a user of this server. Those of root come from SHOAL_ROOT_PASSWORD at the first "
    "start, or else are in the file root-password in the home."
)
# Each path has a part of the console, and its page. A part's link leads to its first path.
_VIEWS: dict[str, tuple[str, Callable[[Visit], Page | Forecast]]] = {
    "/": ("Tables", tables.all_tables),
    "/table": ("Tables", tables.one_table),
    "/experiments": ("Experiments", experiments.all_experiments),
    "/experiment": ("Experiments", experiments.one_experiment),
    "/loads": ("Loads", loads.loads),
    "/queries": ("Queries", queries.queries),
    "/sql": ("Run a query", queries.query_box),
    "/checkpoints": ("Checkpoints", frontend.checkpoints),
    "/capacity": ("Capacity", frontend.capacity),
}
_FOR_ADMINISTRATORS = ("Checkpoints", "Capacity")
_FROM_LOGS, _reading_logs = ("Loads", "Queries"), threading.Lock()  # Full logs take much memory, so one at a time.
PATHS = list(_VIEWS)


def _frame(call: HttpCall) -> Frame:
    if (user := call.user) is None:
        return Frame()
    links: dict[str, Link] = {}
    for path, (part, _) in _VIEWS.items():
        if part not in _FOR_ADMINISTRATORS or user.may(users.ADMIN):
            links.setdefault(part, Link(part, path))
    current = _VIEWS[call.request.url.path][0]
    return Frame(list(links.values()), current, user.name, f"/sign-out?once={secrets.token_hex(8)}")


def _html(content: Page | Forecast, frame: Frame) -> str:
    if isinstance(content, Forecast):
        return render_page(content, "This home", frame)
    return render("console.html", frame=frame, page=content, kind_of=lambda part: type(part).__name__)


def _error_page(call: HttpCall, error: Exception) -> Response:
    message, status, again = (
        explain_failure(error, call.id),
        status_of(error),
        Link("Try again.", call.request.url.path),
    )
    if isinstance(error, LoginError):
        page = Page("Sign in", [Note(message, True), Note(_HOW_TO_SIGN_IN, link=again)])
    elif isinstance(error, UnavailableError):
        advice = "If that lasts, see the server's log, and check that it can reach its disk and any ZooKeeper."
        page = Page("The server cannot answer just now", [Note(message, True), Note(advice, link=again)])
    else:
        page = Page(_VIEWS[call.request.url.path][0], [Note(message, True)])
        if isinstance(error, InputError) and not isinstance(error, AccessError | NotFoundError):
            status = (
                200  # The request was sound, as when a forecast still lacks history. The page says what is missing.
            )
    return HTMLResponse(_html(page, _frame(call)), status, _POLICY | error_headers(error))


async def _respond(call: HttpCall, html: Awaitable[str]) -> Response:
    try:
        return HTMLResponse((await html).encode(errors="replace"), headers=_POLICY)
    except Exception as error:
        return _error_page(call, error)


async def page(call: HttpCall) -> Response:
    path = call.request.url.path

    def work(engine: Engine, user: User) -> str:
        with _reading_logs if _VIEWS[path][0] in _FROM_LOGS else nullcontext():
            visit = Visit(call.service, engine, user, path, call.request.query_params)
            return _html(_VIEWS[path][1](visit), _frame(call))

    return await _respond(call, call.run(work))


async def run_query(call: HttpCall) -> Response:
    async def answer() -> str:
        await call.run(lambda engine, user: None)  # Nobody unknown gets to send a body.
        with await call.receive(_MOST_FORM_BYTES) as body:
            body.seek(0)
            form = dict(parse_qsl(body.read().decode(errors="replace")))

        def work(engine: Engine, user: User) -> str:
            session = Session(engine, call.service, user)
            call.cancel, call.doing = session.cancel, "a query from the console"
            return _html(
                queries.answer(Visit(call.service, engine, user, "/sql", form), session, call.id), _frame(call)
            )

        return await call.run_while_wanted(work)

    return await _respond(call, answer())


async def sign_out(call: HttpCall) -> Response:
    """A browser forgets a login that is refused. So this refuses once, and takes the next login to the start."""
    once = call.request.query_params.get("once", "")[:32]
    if once in call.service.sign_outs:
        return RedirectResponse("/", 303)
    if "authorization" in call.headers:
        call.service.sign_outs.append(once)
    content = Page(
        "You are signed out", [Note("Your browser no longer has your password.", link=Link("Sign in again.", "/"))]
    )
    return HTMLResponse(_html(content, Frame()), 401, _POLICY | error_headers(LoginError()))
