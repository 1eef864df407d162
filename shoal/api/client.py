"""`shoal.connect`: SQL, loads and A/B runs on a server, with the arguments and the errors that they have in a home."""

import json
import os
import re
import socket
import ssl
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import fields, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias
from urllib.parse import SplitResult, unquote, urlsplit

import numpy as np
import pyarrow as pa

from shoal.api.wire import (
    ABRequest,
    EraseRequest,
    ListedFile,
    LoadRequest,
    ReadoutRequest,
    Request,
    Scheduling,
    SqlRequest,
    as_texts,
    load_in_transaction,
)
from shoal.catalog.schema import DEFAULT_DATABASE
from shoal.editlog import errors
from shoal.editlog.errors import InputError, OutcomeUnknownError, UnavailableError
from shoal.ingest.options import LoadOptions, LoadReceipt
from shoal.ingest.sources.arrow import as_arrow
from shoal.ingest.sources.find import FoundFile, without_markers
from shoal.ingest.sources.open import Source, as_list, find_files, find_sources
from shoal.types.nested import maps

if TYPE_CHECKING:
    from shoal.experiments.report.history import Readout
    from shoal.experiments.report.result import ABResult
    from shoal.storage.erasure.plan import Erasure

PASSWORD_VARIABLE, AUTHORITY_VARIABLE = "SHOAL_PASSWORD", "SHOAL_TLS_CA"
_LAKE_TABLE = re.compile(r"\w+://.*|[\w-]+\.[\w-]+\.[\w-]+")
_DEFAULT_PORT = 8030
_CONNECT_SECONDS = 15
_MAX_REDIRECT_COUNT = 3
_PIECE_BYTES = 1 << 20

Upload: TypeAlias = FoundFile | pa.Buffer


class _Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    content: bytes


def _plain(value: object) -> object:
    """Turns a value that JSON has no form for into one that the server reads the same way."""
    if isinstance(value, Decimal):
        return {"$decimal": str(value)}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s" if value < timedelta(days=10) else f"{value / timedelta(hours=1):.12f}h"
    if isinstance(value, datetime) and value.tzinfo is not None:
        return str(value.astimezone(UTC).replace(tzinfo=None))
    if not hasattr(value, "isoformat"):
        raise InputError(f"{value!r:.80} cannot be sent to a server. Give text, a number, a date or None.")
    return str(value)


def _uploads(source: Source, excluded_columns: Sequence[str] = ()) -> list[Upload]:
    return [each if isinstance(each, FoundFile) else _packed(each, excluded_columns) for each in find_sources(source)]


def _packed(frame: object, excluded_columns: Sequence[str]) -> pa.Buffer:
    rows = as_arrow(frame, excluded_columns)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)
    return sink.getvalue()


def _listing(upload: Upload) -> ListedFile:
    if not isinstance(upload, FoundFile):
        return {"name": "frame", "bytes": upload.size, "is_frame": True}
    return {
        "name": upload.path.name,
        "bytes": 0 if upload.is_withheld else upload.path.stat().st_size,
        "is_frame": False,
        "sheet": upload.sheet,
        "folders": upload.folders,
        "above_count": upload.above_count,
        "passed_over": upload.passed_over,
        "origin": upload.origin._replace(stamp=upload.origin.lasting_stamp),
        "is_named": upload.is_named,
        "is_withheld": upload.is_withheld,
    }


def _pieces(line: bytes, uploads: Sequence[Upload], sizes: Sequence[int]) -> Iterator[bytes]:
    """Yields a request's body in small pieces, since each is copied on its way to the socket."""
    yield line
    for upload, size_bytes in zip(uploads, sizes, strict=True):
        if not isinstance(upload, FoundFile):
            for done in range(0, size_bytes, _PIECE_BYTES):
                yield upload[done : done + _PIECE_BYTES].to_pybytes()
            continue
        if upload.is_withheld:
            continue
        with upload.path.open("rb") as file:
            for done in range(0, size_bytes, _PIECE_BYTES):
                wanted = min(_PIECE_BYTES, size_bytes - done)
                piece = file.read(wanted)
                if len(piece) < wanted or upload.path.stat().st_size != size_bytes:
                    raise InputError(
                        f"{upload} changed while it was being read. Wait until it is complete, then try again."
                    )
                yield piece


def _take_scheduling(keywords: dict[str, Any]) -> Scheduling:
    """Removes the keywords that say how work is scheduled, and returns them."""
    return {
        "compute_group": keywords.pop("compute_group", None),
        "priority": keywords.pop("priority", None),
        "timeout": keywords.pop("timeout", None),
    }


def _parse_address(url: str) -> SplitResult:
    with suppress(ValueError):  # Reading the port raises this if it is not a number.
        address = urlsplit(url if "://" in url else f"http://{url}")
        if address.scheme in ("http", "https") and address.hostname and address.port != 0:
            return address
    raise InputError("A server's address is like http://host:8030 or https://user@host:8030.")


class Connection:
    """A client of a Shoal server. Each call makes its own HTTP connection. USE and SET are remembered here."""

    def __init__(
        self,
        url: str,
        user: str | None = None,
        password: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        address = _parse_address(url)
        self.url = f"{address.scheme}://{address.netloc.rpartition('@')[2]}"
        self._scheme = address.scheme
        self._login = (
            user or unquote(address.username or "root"),
            unquote(address.password or "") or password or os.environ.get(PASSWORD_VARIABLE, ""),
        )
        self._authority = ca_file or os.environ.get(AUTHORITY_VARIABLE)
        self.database = DEFAULT_DATABASE
        self.variables = dict[str, str | None]()
        self.work_id = ""
        self._of_thread = threading.local()
        self._sockets: set[socket.socket] = set()  # of the calls that are under way

    @property
    def transaction_token(self) -> str | None:
        """Of the open transaction. As in a home, each thread has its own."""
        return getattr(self._of_thread, "transaction_token", None)

    @transaction_token.setter
    def transaction_token(self, token: str | None) -> None:
        self._of_thread.transaction_token = token

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def hang_up(self) -> None:
        """Ends the calls of other threads, which makes the server cancel their work."""
        for each in self._sockets.copy():
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        if self.transaction_token is not None:
            with suppress(errors.ShoalError):  # The server then lets it expire.
                self.sql("ROLLBACK")

    def sql(
        self,
        statements: str,
        parameters: Sequence[Any] = (),
        *,
        compute_group: str | None = None,
        priority: str | int | None = None,
        timeout: float | None = None,
    ) -> pa.Table:
        request: SqlRequest = {
            "sql": statements,
            "parameters": list(parameters),
            "database": self.database,
            "variables": self.variables,
            "transaction": self.transaction_token,
            "compute_group": compute_group,
            "priority": priority,
            "timeout": timeout,
            "files": [],
        }
        return maps.outward(pa.ipc.open_stream(self._call("sql", request).content)).read_all()

    def load(
        self,
        table: str,
        source: Source,
        *,
        exclude: str | Sequence[str] | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
        **keywords: Any,
    ) -> LoadReceipt:
        """The keywords are those of `Database.load`. Files are sent from this machine."""
        if self.transaction_token is not None:
            raise load_in_transaction()
        scheduling = _take_scheduling(keywords)
        if unknown := keywords.keys() - {each.name for each in fields(LoadOptions)}:
            raise InputError(f"There is no option {min(unknown)} of a load. docs/loading.md lists them.")
        key = keywords.get("bucket_by") or ()
        options: dict[str, Any] = keywords | {
            "bucket_by": [key] if isinstance(key, str) else list(key),
            "types": dict(keywords.get("types") or {}),
        }
        excluded = [exclude] if isinstance(exclude, str) else list(exclude or ())
        if isinstance(source, str) and _LAKE_TABLE.fullmatch(source) and not find_files(source):
            raise InputError(
                f"There is no file {source} here. Check the path; or, for a lake table, use INSERT INTO ... SELECT."
            )
        uploads = _uploads(source, excluded)
        request: LoadRequest = {
            "table": table,
            "options": options,
            "exclude": excluded,
            "decimal": decimal,
            "date_order": date_order,
            **scheduling,
            "files": list(map(_listing, uploads)),
        }
        if LoadOptions(**options).skips_known and sum(isinstance(each, FoundFile) for each in uploads) > 1:
            for at in json.loads(self._call("unchanged", request).content):
                uploads[at] = replace(uploads[at], is_withheld=True)
            request["files"] = list(map(_listing, uploads))
        receipt = json.loads(self._call("load", request, uploads).content)
        return LoadReceipt(**receipt | {name: tuple(receipt[name]) for name in ("skipped", "guesses")})

    def _analyse(self, name: str, keywords: dict[str, Any]) -> Any:
        from shoal.experiments.spec.config import inputs_in

        uploads: list[Upload] = []
        sent: dict[object, list[object]] = {}  # A file that several experiments name goes only once.
        for holder, key in inputs_in(keywords):
            own: list[object] = []
            for each in without_markers(as_list(holder[key])):
                if isinstance(each, str) and os.sep not in each and (Path(each).is_dir() or not find_files(each)):
                    own.append(each)
                    continue
                if (mark := str(each) if isinstance(each, str | os.PathLike) else id(each)) not in sent:
                    first = len(uploads)
                    try:
                        uploads.extend(list(_uploads(each)))
                        sent[mark] = list(range(first, len(uploads)))
                    except InputError as error:
                        if "experiments" not in keywords:
                            raise
                        sent[mark] = [{"error": str(error)}]  # It fails only the experiments that need it.
                own += sent[mark]
            holder[key] = own
        scheduling = _take_scheduling(keywords)
        keywords = {key: value for key, value in keywords.items() if key not in ("home", "html")}
        request: ABRequest = {"keywords": keywords, **scheduling, "files": list(map(_listing, uploads))}
        return json.loads(self._call(name, request, uploads).content)

    def ab(self, assignments: Source = None, events: Source = None, **options: Any) -> "ABResult":
        """As `Database.ab`. A name that is no file here is a table of the server's; write a folder as ./name."""
        from shoal.experiments.report import site
        from shoal.experiments.report.result import ABResult
        from shoal.experiments.spec.config import with_config

        keywords = with_config({"assignments": assignments, "events": events} | options)
        if (page := keywords.get("html")) is not None:
            site.check_destination(page, is_programme="experiments" in keywords)
        result = ABResult(**self._analyse("ab", keywords | {"for_page": page is not None}))
        if page is not None:
            site.write_pages(page, result, is_whole=not keywords.get("experiment"))
        return result

    def power(self, events: Source = None, **options: Any) -> dict[str, Any]:
        from shoal.api.ab import power_keywords

        return dict(self._analyse("power", power_keywords({"events": events} | options)))

    def readouts(self, experiment: str | None = None, *, database: str | None = None) -> "list[Readout]":
        from shoal.experiments.report.history import Readout

        request: ReadoutRequest = {"experiment": experiment, "database": database, "files": []}
        rows = json.loads(self._call("readouts", request).content)
        return [Readout(**each | {"made_at": datetime.fromisoformat(each["made_at"])}) for each in rows]

    def readout(
        self,
        experiment: str,
        *,
        run: int | None = None,
        at: datetime | None = None,
        database: str | None = None,
        programme: str | None = None,
    ) -> "ABResult":
        from shoal.experiments.report.result import ABResult

        moment = at.isoformat() if at else None
        request: ReadoutRequest = {
            "experiment": experiment,
            "database": database,
            "run": run,
            "at": moment,
            "programme": programme,
            "files": [],
        }
        return ABResult(**json.loads(self._call("readout", request).content))

    def erase(self, column: str, values: object, *, dry_run: bool = False) -> "Erasure":
        from shoal.storage.erasure.plan import Erasure

        request: EraseRequest = {"column": column, "values": as_texts(values), "dry_run": dry_run, "files": []}
        summary = json.loads(self._call("erase", request).content)
        return Erasure(**summary | {"not_reached": tuple(summary["not_reached"])})

    def checkpoint(self) -> int:
        return int(json.loads(self._call("checkpoint", {"files": []}).content)["position"])

    def _call(self, name: str, request: Request, uploads: Sequence[Upload] = ()) -> _Reply:
        """A standby redirects a write to the leader, which then gets the login and the whole body again.

        httpx would drop the login on such a redirect, and cannot repeat a streamed body, so it is followed here.
        """
        line = json.dumps(request, default=_plain).encode() + b"\n"
        sizes = [each["bytes"] for each in request["files"]] if uploads else []
        url = self.url
        for _ in range(_MAX_REDIRECT_COUNT):
            reply = self._put(url, f"/shoal/{name}", _pieces(line, uploads, sizes), len(line) + sum(sizes))
            if reply.status != HTTPStatus.TEMPORARY_REDIRECT or "Location" not in reply.headers:
                break
            url = reply.headers["Location"]
        if "X-Shoal-Session" in reply.headers:
            session = json.loads(reply.headers["X-Shoal-Session"])
            self.database, self.variables = session["database"], session["variables"]
            self.transaction_token = session["transaction"]
        if reply.status != HTTPStatus.OK:
            raise _error_in(reply, self.url)
        return reply

    def _put(self, url: str, path: str, body: Iterator[bytes], size_bytes: int) -> _Reply:
        """Only the host and the port of `url` are used, so that a redirect cannot take the password out of TLS."""
        import httpx

        from shoal.http_client import new_client, read_body

        address = urlsplit(url)
        headers = {"Content-Length": str(size_bytes), "X-Request-Id": self.work_id}
        timeout = httpx.Timeout(None, connect=_CONNECT_SECONDS)  # The server enforces the time limit of the work.

        def note_socket(event: str, details: Mapping[str, Any]) -> None:
            if event == "connection.connect_tcp.complete":
                # TLS takes over the original socket, but shutting down a duplicate still ends the connection.
                duplicate = stack.enter_context(details["return_value"].get_extra_info("socket").dup())
                self._sockets.add(duplicate)
                stack.callback(self._sockets.discard, duplicate)

        with ExitStack() as stack:
            try:
                port = address.port or _DEFAULT_PORT
                target = httpx.URL(scheme=self._scheme, host=address.hostname or "", port=port, path=path)
                client = new_client(uses_tls=self._scheme == "https", timeout=timeout, ca_file=self._authority)
            except (OSError, httpx.InvalidURL) as error:
                raise _not_connected(url, error) from None
            try:
                with (
                    client,
                    client.stream(
                        "PUT",
                        target,
                        content=body,
                        headers=headers,
                        auth=self._login,
                        extensions={"trace": note_socket},
                    ) as response,
                ):
                    return _Reply(response.status_code, response.headers, read_body(response))
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                raise _not_connected(url, error) from None
            except (OSError, httpx.TransportError) as error:
                raise OutcomeUnknownError(
                    f"The connection to {url} was lost ({error!r}), so it is not known whether anything was committed. "
                    "A load is safe to repeat under the same label or task key."
                ) from None


def _not_connected(url: str, error: Exception) -> errors.ShoalError:
    """Makes the error for a failed connection. Nothing was sent, so the caller knows that nothing was committed."""
    if _is_tls_failure(error):
        return InputError(f"TLS with {url} failed: {error}. Name its authority's file in {AUTHORITY_VARIABLE}.")
    return UnavailableError(f"Cannot reach {url}: {error}. Check the address, and that `shoal serve` runs there.")


def _is_tls_failure(error: BaseException | None) -> bool:
    """httpx wraps an error of TLS as it wraps any other failure to connect, so this looks at what led to it."""
    while error is not None:
        if isinstance(error, ssl.SSLError):
            return True
        error = error.__context__
    return False


def _error_in(reply: _Reply, url: str) -> errors.ShoalError:
    """The error that the server raised, or if the reply is not one of Shoal's, what its status suggests."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        failure = json.loads(reply.content)
        kind: type = getattr(errors, failure["error"])
        if kind is errors.BusyError:
            return errors.BusyError(failure["msg"], failure["retry_seconds"])
        if issubclass(kind, InputError):
            return kind(failure["msg"], failure.get("subject", ""))
        if issubclass(kind, errors.ShoalError):
            return kind(failure["msg"])
    if reply.status in (HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.TEMPORARY_REDIRECT):
        return UnavailableError(f"{url} has too many connections, or no leader. Try again shortly.")
    return InputError(
        f"{url} answered {reply.status}, and not as Shoal does. Check that it is the HTTP port of `shoal serve`."
    )


def connect(
    url: str = "http://127.0.0.1:8030",
    *,
    user: str | None = None,
    password: str | None = None,
    ca_file: str | os.PathLike[str] | None = None,
) -> Connection:
    """Connects to a server.

    The user is root by default, and the password is read from SHOAL_PASSWORD. `ca_file` is for https.
    """
    return Connection(url, user, password, ca_file)
