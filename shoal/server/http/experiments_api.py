"""The calls of `shoal.connect` that are about experiments."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import IO, Any

from starlette.responses import Response

from shoal.api.ab import analyse, named_inputs, time_as_of, wants_history, workplace
from shoal.api.wire import ABRequest, ReadoutRequest
from shoal.auth import users
from shoal.auth.grants import PAST
from shoal.auth.users import User
from shoal.catalog.schema import split_table_name
from shoal.editlog.errors import AccessError, InputError, NotFoundError
from shoal.engine import Engine
from shoal.experiments.power.question import answer_power
from shoal.experiments.report import history
from shoal.experiments.spec.config import Keywords, inputs_in
from shoal.lake.table import Moment
from shoal.recovery.progress import silent
from shoal.scheduling.job import Job
from shoal.server.http.call import HttpCall
from shoal.server.http.native_call import handle, new_job, other_version, require_load, unpacked
from shoal.server.readouts import readable_readouts
from shoal.sql.planner.access import find_visible
from shoal.sql.planner.lake_tables import find_in_catalog
from shoal.sql.planner.past import require_past
from shoal.sql.query_log import Entry


def _json(value: object) -> Response:
    return Response(json.dumps(value, default=str), media_type="application/json")


def _with_inputs(given: Keywords, engine: Engine, user: User, uploads: list[Any]) -> Keywords:
    """An input is a table or an upload. No text from the client is ever taken for a path."""
    home, lakes, moment = engine.home, engine.lakes(), None
    snapshot, is_past = home.snapshot(), given.get("as_of") is not None
    if is_past:
        if not any(each.privilege in (PAST, users.ADMIN) for each in user.all_grants):
            raise AccessError("Access denied: --as-of needs the grant PAST on the tables that it reads.")
        moment = Moment(time_as_of(given["as_of"]), None)
        names = [each for each in named_inputs(given) if isinstance(each, str)]
        if not names:
            raise InputError("--as-of reads the past of tables, and no input is a table. Files have no past.")
        if not all(map(lakes.has, names)):  # A lake's past may be longer than the home's.
            snapshot = home.past_snapshot(time_ms=moment.time_ms)
        given = given | {"as_of": snapshot}

    def source(each: object) -> Any:
        if isinstance(each, int) and 0 <= each < len(uploads):
            return uploads[each]
        if isinstance(each, dict):  # The client could not read this file.
            return InputError(str(each.get("error")))
        if not isinstance(each, str):
            raise InputError("An input is a table's name, a file or a frame.")
        try:
            user.require(users.READ, *split_table_name(each))
            if lakes.has(each):
                return find_in_catalog(lakes, user, each, moment)
            if is_past:
                user.require(PAST, *split_table_name(each))
                require_past(home.snapshot(), snapshot, user, snapshot.table(each).id)
            return snapshot.table(find_visible(snapshot, user, each).name)
        except (AccessError, NotFoundError) as error:
            return error  # It is raised if an experiment needs it.

    keywords = {key: value for key, value in given.items() if key not in ("html", "home")}
    for holder, key in inputs_in(keywords):
        holder[key] = list(map(source, holder[key] if isinstance(holder[key], list) else [holder[key]]))
    return keywords


@contextmanager
def _running(
    call: HttpCall, engine: Engine, user: User, asked: ABRequest, body: IO[bytes], doing: str
) -> Iterator[tuple[Keywords, Job, Entry]]:
    call.doing, job = doing, new_job(call, engine, user, asked, call.service.max_seconds)
    with (
        call.service.recording(engine, user, job, "AB", doing) as entry,
        engine.admitted(job),
        unpacked(call, engine, job, body, asked["files"]) as uploads,
    ):
        yield _with_inputs(asked["keywords"], engine, user, uploads), job, entry


def _keywords_of(asked: ABRequest) -> Keywords:
    if not isinstance(asked.get("keywords"), dict):
        raise other_version()
    return asked["keywords"]


def _described(command: str, keywords: Keywords) -> str:
    """Names a run by its file or its tables. Its conditions may name people, and are left out."""
    names = (each for holder, key in inputs_in(keywords) for each in holder[key] if isinstance(each, str))
    file = keywords.get("config_file")
    return " ".join([command, *(["--config", str(file[0])] if file else dict.fromkeys(names))])[:1000]


async def ab(call: HttpCall) -> Response:
    def work(engine: Engine, user: User, asked: ABRequest, body: IO[bytes]) -> Response:
        if _keywords_of(asked).get("into") is not None or wants_history(asked["keywords"]):
            call.require_leader(engine)
        with _running(call, engine, user, asked, body, _described("ab", asked["keywords"])) as (keywords, job, entry):
            result = analyse(keywords, engine, job, silent, partial(require_load, engine, user))
            entry["scan_rows"] = sum(each["read"] for each in result.rows.values())
            entry["return_rows"] = len(result.experiments)
            return _json(vars(result))

    return await handle(call, work)


async def power(call: HttpCall) -> Response:
    def work(engine: Engine, user: User, asked: ABRequest, body: IO[bytes]) -> Response:
        if "as_of" in _keywords_of(asked):
            raise InputError("There is no option as_of. docs/planning.md lists them.")
        with _running(call, engine, user, asked, body, _described("power", _keywords_of(asked))) as (keywords, job, _):
            return _json(answer_power(keywords, workplace(engine, job, silent)))

    return await handle(call, work)


async def readouts(call: HttpCall) -> Response:
    def work(engine: Engine, user: User, asked: ReadoutRequest, body: IO[bytes]) -> Response:
        found = readable_readouts(engine, engine.home.snapshot(), user, asked["database"], asked["experiment"])
        return _json([each._asdict() for each in found])

    return await handle(call, work)


async def readout(call: HttpCall) -> Response:
    def work(engine: Engine, user: User, asked: ReadoutRequest, body: IO[bytes]) -> Response:
        snapshot, name, at = engine.home.snapshot(), str(asked["experiment"]), asked.get("at")
        found = readable_readouts(engine, snapshot, user, asked["database"], name)
        moment = datetime.fromisoformat(at) if at else None
        chosen = history.choose_readout(found, name, asked.get("run"), moment, asked.get("programme"))
        return _json(vars(history.read_result(engine.home.paths, snapshot, chosen)))

    return await handle(call, work)
