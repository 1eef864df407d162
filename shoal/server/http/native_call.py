"""What all calls of `shoal.connect` share. A body is a line of JSON, and then the files that the line lists."""

import gzip
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from pathlib import Path
from typing import IO, Any, TypeVar

import pyarrow as pa
from starlette.responses import Response

from shoal.api.wire import ListedFile, Request, Scheduling
from shoal.auth import grants, users
from shoal.auth.users import User
from shoal.catalog.schema import check_name, split_table_name
from shoal.catalog.values import GLOBAL_PREFIX
from shoal.editlog import disk
from shoal.editlog.errors import InputError, ShoalError
from shoal.engine import Engine
from shoal.ingest.sources.archives import ZIP_MAGIC, open_archive
from shoal.ingest.sources.arrow_framing import message_sizes
from shoal.ingest.sources.file import GZIP_MAGIC
from shoal.ingest.sources.find import FoundFile
from shoal.ingest.sources.origin import Origin, short_hash
from shoal.ingest.stream.decode import too_large
from shoal.recovery.store.scratch import Scratch
from shoal.scheduling.job import Job
from shoal.server.http.call import HttpCall
from shoal.sql.parser.statements import MAX_CHARACTERS

_MAX_LINE_BYTES = 8 * MAX_CHARACTERS  # JSON may take six bytes for a character
PIECE_BYTES = 1 << 20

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
            while piece := inflated.read(PIECE_BYTES):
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


def as_found(path: Path, listed: ListedFile) -> FoundFile:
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
    parent = engine.home.paths.shared_scratch if job.backends_share_disk else engine.home.paths.scratch
    with disk.writing(parent), Scratch(parent) as scratch:
        folder = scratch.path
        sources: list[Any] = []
        most_bytes, unzipped_bytes = call.service.settings.max_body_bytes, 0
        for at, each in enumerate(listed):
            name = _printable(Path(each["name"]).name)[-100:].strip(".")
            path = Path(folder, str(at), name or "file")
            if each.get("is_withheld"):
                sources.append(as_found(path, each))
                continue
            path.parent.mkdir()
            with path.open("wb") as file:
                for done in range(0, each["bytes"], PIECE_BYTES):
                    if not (piece := body.read(min(PIECE_BYTES, each["bytes"] - done))):
                        raise InputError("The request ends before its files do. Send it again.")
                    file.write(piece)
            upload = as_found(path, each)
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
    if (lakes := engine.lakes()).has(name):  # Only --into gets further with such a name.
        user.require(users.LOAD, database, table)
        if table not in lakes.tables(*database.split(".")):
            user.require(grants.CREATE, database, table)
        return
    check_name("database", database)
    user.require(users.LOAD, database, table)
    if engine.home.snapshot().find_table(f"{database}.{table}") is None:
        user.require(grants.CREATE, database, table)
        if group.startswith(GLOBAL_PREFIX):
            user.require(users.ADMIN)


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
