"""What `shoal.connect` calls. A body is a line of JSON, and then the files that the line lists."""

import gzip
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from decimal import Decimal
from pathlib import Path
from typing import IO, Any, TypeVar

import pyarrow as pa
from starlette.responses import JSONResponse, Response, StreamingResponse

from shoal.api.wire import EraseRequest, ListedFile, LoadRequest, Request, Scheduling, SqlRequest, as_texts
from shoal.auth import users
from shoal.auth.users import User
from shoal.catalog.schema import check_name, split_table_name
from shoal.catalog.values import GLOBAL_PREFIX
from shoal.editlog import disk
from shoal.editlog.errors import InputError, ShoalError
from shoal.engine import Engine
from shoal.ingest.options import LoadOptions
from shoal.ingest.reruns.memory import Memory
from shoal.ingest.sources.archives import ZIP_MAGIC, open_archive
from shoal.ingest.sources.arrow_framing import message_sizes
from shoal.ingest.sources.base import ReadOptions
from shoal.ingest.sources.file import GZIP_MAGIC
from shoal.ingest.sources.find import FoundFile
from shoal.ingest.sources.origin import Origin, short_hash
from shoal.ingest.stream.decode import too_large
from shoal.recovery.progress import silent
from shoal.recovery.scratch import Scratch
from shoal.scheduling.job import Job
from shoal.server.http.call import HttpCall, spooled_file
from shoal.server.load_log import with_receipt
from shoal.sql.parser.statements import MAX_CHARACTERS
from shoal.sql.session import Session, loggable_text

_MAX_LINE_BYTES = 8 * MAX_CHARACTERS  # JSON may take six bytes for a character
_PIECE_BYTES = 1 << 20

Asked = TypeVar("Asked", bound=Request)


def other_version() -> InputError:
    return InputError("The request is not one that this version of Shoal sends. Use the same version as the server.")


def _read_line(body: IO[bytes]) -> Any:
    """The parsed JSON, which the route takes to be its own kind of `Request`."""
    body.seek(0)
    line = body.readline(_MAX_LINE_BYTES)
    try:
        return dict(
            json.loads(line, object_hook=lambda each: Decimal(each["$decimal"]) if "$decimal" in each else each)
        )
    except (ValueError, TypeError, ArithmeticError, RecursionError):
        raise other_version() from None


def _check_inflated(upload: FoundFile, most_bytes: int, job: Job) -> int:
    """Returns the bytes that it will add to the disk: a zip is unpacked, while gzip is read as a stream."""
    size_bytes = 0

    def count(more_bytes: int) -> None:
        nonlocal size_bytes
        job.check()
        size_bytes += more_bytes
        if size_bytes > most_bytes:
            raise too_large(most_bytes)

    def count_gzipped(file: IO[bytes]) -> None:
        if file.read(len(GZIP_MAGIC)) != GZIP_MAGIC:
            return
        file.seek(0)
        with suppress(OSError, EOFError, zlib.error), gzip.open(file) as inflated:  # the reader says what is wrong
            while piece := inflated.read(_PIECE_BYTES):
                count(len(piece))

    with upload.path.open("rb") as file:
        if file.read(len(ZIP_MAGIC)) != ZIP_MAGIC:
            file.seek(0)
            count_gzipped(file)
            return 0
    with open_archive(upload) as archive:
        for member in archive.infolist():
            count(member.file_size)
            with archive.open(member) as inner:
                count_gzipped(inner)
        return sum(member.file_size for member in archive.infolist())


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))


def _as_found(path: Path, listed: ListedFile) -> FoundFile:
    """The client's folders give the partition columns and the name. They are never part of a path here."""
    folders = tuple(map(str, listed.get("folders", ())))
    above_count = int(listed.get("above_count", 0))
    sheet = listed.get("sheet")
    if sheet:
        sheet = _printable(sheet)[:100]
    name = "/".join((*folders[above_count:], path.name))
    passed_over = tuple(map(str, listed.get("passed_over", ())))
    origin = Origin(*(int(each) % 2**64 for each in listed.get("origin", [short_hash(name)])))
    origin = origin._replace(modified_ns=origin.modified_ns % 2**63, changed_ns=0)  # the client has judged its stamp
    is_named, is_withheld = bool(listed.get("is_named", True)), bool(listed.get("is_withheld"))
    return FoundFile(path, name, sheet, folders, above_count, None, passed_over, origin, is_named, is_withheld)


def _mapped_frame(path: Path) -> pa.Table:
    """It takes no memory, unless it is compressed. Shoal's client never compresses one."""
    with path.open("rb") as file:
        if any(inflated_bytes for _, inflated_bytes in message_sizes(file)):
            raise InputError("A frame cannot be sent compressed. Use Stream Load for that.")
    frame = pa.ipc.open_stream(pa.memory_map(str(path))).read_all()
    frame.validate(full=True)
    return frame


@contextmanager
def unpacked(
    call: HttpCall, engine: Engine, job: Job, body: IO[bytes], listed: list[ListedFile]
) -> Iterator[list[Any]]:
    """Yields each uploaded file as a `FoundFile`, and each frame as a table. Errors name them as the client does."""
    parent = engine.home.paths.shared_scratch if job.dispatcher else engine.home.paths.scratch
    with disk.writing(parent), Scratch(parent) as scratch:
        folder = scratch.path
        sources: list[Any] = []
        most_bytes, unzipped_bytes = call.service.settings.max_body_bytes, 0
        for at, each in enumerate(listed):
            name = _printable(Path(each["name"]).name)[-100:].strip(".")
            path = Path(folder, str(at), name or "file")
            if each.get("is_withheld"):
                sources.append(_as_found(path, each))
                continue
            path.parent.mkdir()
            with path.open("wb") as file:
                for done in range(0, each["bytes"], _PIECE_BYTES):
                    if not (piece := body.read(min(_PIECE_BYTES, each["bytes"] - done))):
                        raise InputError("The request ends before its files do. Send it again.")
                    file.write(piece)
            upload = _as_found(path, each)
            unzipped_bytes += _check_inflated(upload, most_bytes, job)
            if unzipped_bytes > most_bytes:
                raise too_large(most_bytes)
            if each["is_frame"]:
                sources.append(_mapped_frame(path))
            else:
                sources.append(upload)
        try:
            yield sources
        except ShoalError as error:
            error.args = (_as_the_client_names(str(error), folder, len(listed)),)
            raise


def _as_the_client_names(text: str, folder: object, count: int) -> str:
    for at in range(count):
        text = text.replace(f"{folder}/{at}/", "")
    return text


def require_load(engine: Engine, user: User, name: str, group: str = "") -> None:
    database, table = split_table_name(name)
    check_name("database", database)
    user.require(users.LOAD, database)
    if engine.home.snapshot().find_table(f"{database}.{table}") is None:
        user.require(users.ADMIN, users.EVERY_DATABASE if group.startswith(GLOBAL_PREFIX) else database)


async def handle(
    call: HttpCall, work: Callable[[Engine, User, Asked, IO[bytes]], Response], *, writes: bool = False
) -> Response:
    await call.run(lambda engine, user: None, writes=writes)  # nobody unknown gets to fill the disk
    with await call.receive(call.service.settings.max_body_bytes) as body:
        return await call.run_while_wanted(
            lambda engine, user: work(engine, user, _read_line(body), body), writes=writes
        )


def new_job(call: HttpCall, engine: Engine, user: User, asked: Scheduling, most_seconds: float | None) -> Job:
    seconds = min(filter(None, (asked.get("timeout"), most_seconds)), default=None)
    job = engine.new_job(
        users.make_resource_request(user, asked.get("compute_group"), asked.get("priority"), seconds), call.id
    )
    call.cancel = job.cancel
    return job


def _streamed(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while piece := file.read(_PIECE_BYTES):
            yield piece


async def sql(call: HttpCall) -> Response:
    """The session is the client's, and travels with each call. The result is whole before any of it is sent."""

    def work(engine: Engine, user: User, asked: SqlRequest, body: IO[bytes]) -> Response:
        session = Session(engine, call.service, user)
        most_bytes = call.service.settings.max_body_bytes
        session.database = asked["database"]
        call.cancel = session.cancel
        session.variables.update(asked["variables"])
        file = spooled_file(engine.home.paths.root)
        pa.ipc.new_stream(file, pa.schema([])).close()
        choices = asked["compute_group"], asked["priority"], asked["timeout"]
        for parsed in session.parse(asked["sql"], asked["parameters"]):
            call.doing = loggable_text(parsed)[:1000]
            file.seek(0)
            file.truncate()
            with (
                session.run(parsed, silent, choices, call.id) as reader,
                disk.writing("the result"),
                pa.ipc.new_stream(file, reader.schema) as writer,
            ):
                for batch in reader:
                    writer.write_batch(batch)
                    if file.tell() > most_bytes:
                        raise InputError(
                            "The result is too large for this call. Fetch it in parts, or with a MySQL client."
                        )
        state = json.dumps({"database": session.database, "variables": session.variables.changed()})
        headers = {"X-Shoal-Session": state, "Content-Length": str(file.tell())}
        return StreamingResponse(_streamed(file), headers=headers, media_type="application/vnd.apache.arrow.stream")

    return await handle(call, work)


async def unchanged(call: HttpCall) -> Response:
    """Comes before a load of many files, and says which of them need not be sent."""

    def work(engine: Engine, user: User, asked: LoadRequest, body: IO[bytes]) -> Response:
        user.require(users.LOAD, split_table_name(asked["table"])[0])
        snapshot = engine.home.snapshot()
        listed = enumerate(asked["files"])
        places = {_as_found(Path(str(at)), each): at for at, each in listed if not each["is_frame"]}
        table = snapshot.find_table(asked["table"])
        return JSONResponse([places[each] for each in Memory(snapshot, table).unchanged(list(places))] if table else [])

    return await handle(call, work, writes=True)


async def load(call: HttpCall) -> Response:
    def work(engine: Engine, user: User, asked: LoadRequest, body: IO[bytes]) -> Response:
        options = LoadOptions(**{**asked["options"], "bucket_by": tuple(asked["options"]["bucket_by"])})
        require_load(engine, user, asked["table"], options.colocate_with or "")
        call.doing, job = f"load into {asked['table']}", new_job(call, engine, user, asked, None)
        call.loading = asked["table"], options.label
        try:
            with engine.admitted(job), unpacked(call, engine, job, body, asked["files"]) as sources:
                excluded, progress = tuple(asked.get("exclude", ())), job.watching(silent)
                reading = ReadOptions(
                    asked["decimal"], asked["date_order"], (), excluded, call.service.settings.max_body_bytes, progress
                )
                receipt = engine.load(asked["table"], sources, options, reading, job)
        except Exception as error:
            call.service.note_load(call.finished_load("shoal load", asked["table"], error))
            raise
        call.service.note_load(with_receipt(call.finished_load("shoal load", asked["table"], None), receipt))
        return Response(json.dumps(asdict(receipt)))

    return await handle(call, work, writes=True)


async def erase(call: HttpCall) -> Response:
    def work(engine: Engine, user: User, asked: EraseRequest, body: IO[bytes]) -> Response:
        user.require(users.ADMIN)
        call.doing = "erase"
        try:
            summary = engine.erase(asked["column"], as_texts(asked["values"]), silent, is_dry_run=asked["dry_run"])
        finally:
            if not asked["dry_run"]:
                call.service.forget_recent_work()
        return JSONResponse(asdict(summary))

    return await handle(call, work, writes=True)


async def checkpoint(call: HttpCall) -> Response:
    def work(engine: Engine, user: User) -> int:
        user.require(users.ADMIN)
        return engine.home.checkpoint()

    return JSONResponse({"position": await call.run(work, writes=True)})


async def digest(call: HttpCall) -> Response:
    """A hash of this frontend's own catalog. Frontends at one position must agree on it."""

    def work(engine: Engine, user: User) -> dict[str, object]:
        user.require(users.ADMIN)
        snapshot = engine.home.snapshot()
        return {"position": snapshot.position, "digest": snapshot.digest()}

    return JSONResponse(await call.run(work))
