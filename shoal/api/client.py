"""`shoal.connect`: SQL, loads and A/B runs on a server, with the arguments and the errors that they have in a home."""

import base64
import http.client
import json
import os
import socket
import ssl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa

from shoal.catalog.schema import DEFAULT_DATABASE
from shoal.editlog import errors
from shoal.editlog.errors import InputError, OutcomeUnknownError, UnavailableError
from shoal.ingest.options import LoadOptions, LoadReceipt
from shoal.ingest.sources.arrow import as_arrow
from shoal.ingest.sources.find import FoundFile, without_markers
from shoal.ingest.sources.open import Source, as_list, find_files, find_sources

if TYPE_CHECKING:
    from shoal.experiments.report.result import ABResult

PASSWORD_VARIABLE, AUTHORITY_VARIABLE = "SHOAL_PASSWORD", "SHOAL_TLS_CA"
_CONNECT_SECONDS = 15
_MAX_REDIRECT_COUNT = 3
_PIECE_BYTES = 1 << 20
_CHOICES = ("compute_group", "priority", "timeout")

Upload: TypeAlias = FoundFile | pa.Buffer


def _plain(value: object) -> object:
    """What JSON has no form for."""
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
    rows, sink = as_arrow(frame, excluded_columns), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)
    return sink.getvalue()


def _listing(upload: Upload) -> dict[str, Any]:
    """What the server has to know of an upload, since it does not see its path."""
    if not isinstance(upload, FoundFile):
        return {"name": "frame", "bytes": upload.size, "is_frame": True}
    return {
        "name": upload.path.name,
        "bytes": upload.path.stat().st_size,
        "is_frame": False,
        "sheet": upload.sheet,
        "folders": upload.folders,
        "above_count": upload.above_count,
        "passed_over": upload.passed_over,
    }


def _pieces(line: bytes, uploads: Sequence[Upload], sizes: Sequence[int]) -> Iterator[bytes | memoryview]:
    yield line
    for upload, size_bytes in zip(uploads, sizes, strict=True):
        if not isinstance(upload, FoundFile):
            yield memoryview(upload)
            continue
        with upload.path.open("rb") as file:
            for done in range(0, size_bytes, _PIECE_BYTES):
                piece = file.read(wanted := min(_PIECE_BYTES, size_bytes - done))
                if len(piece) < wanted or upload.path.stat().st_size != size_bytes:
                    raise InputError(
                        f"{upload} changed while it was being read. Wait until it is complete, then try again."
                    )
                yield piece


class Connection:
    """Each call makes its own HTTP connection. USE and SET are remembered here."""

    def __init__(
        self,
        url: str,
        user: str | None = None,
        password: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        address = urlsplit(url if "://" in url else f"http://{url}")
        with suppress(ValueError):
            if address.scheme in ("http", "https") and address.hostname and address.port != 0:
                self.url = f"{address.scheme}://{address.netloc.rpartition('@')[2]}"
        if not hasattr(self, "url"):
            raise InputError("A server's address is like http://host:8030 or https://user@host:8030.")
        secret = unquote(address.password or "") or password or os.environ.get(PASSWORD_VARIABLE, "")
        self._login = (
            "Basic " + base64.b64encode(f"{user or unquote(address.username or 'root')}:{secret}".encode()).decode()
        )
        self._authority = ca_file or os.environ.get(AUTHORITY_VARIABLE)
        self.database, self.variables, self.work_id = DEFAULT_DATABASE, dict[str, str | None](), ""
        self._open: set[http.client.HTTPConnection] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.hang_up()

    def hang_up(self) -> None:
        """Ends the calls of other threads, which makes the server cancel their work."""
        for each in self._open.copy():
            with suppress(OSError, AttributeError):
                socket.socket.shutdown(each.sock, socket.SHUT_RDWR)

    close = hang_up

    def sql(
        self,
        statements: str,
        parameters: Sequence[Any] = (),
        *,
        compute_group: str | None = None,
        priority: str | int | None = None,
        timeout: float | None = None,
    ) -> pa.Table:
        asked = {
            "sql": statements,
            "parameters": list(parameters),
            "database": self.database,
            "variables": self.variables,
        }
        content, headers = self._call(
            "sql", asked | dict(zip(_CHOICES, (compute_group, priority, timeout), strict=True))
        )
        self.database, self.variables = json.loads(headers["X-Shoal-Session"]).values()
        return pa.ipc.open_stream(content).read_all()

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
        if unknown := keywords.keys() - {*_CHOICES, *(each.name for each in fields(LoadOptions))}:
            raise InputError(f"There is no option {min(unknown)} of a load. docs/loading.md lists them.")
        key, choices = keywords.get("bucket_by") or (), {name: keywords.pop(name, None) for name in _CHOICES}
        options = keywords | {
            "bucket_by": [key] if isinstance(key, str) else list(key),
            "types": dict(keywords.get("types") or {}),
        }
        excluded = [exclude] if isinstance(exclude, str) else list(exclude or ())
        uploads = _uploads(source, excluded)
        asked = {"table": table, "options": options, "exclude": excluded, "decimal": decimal, "date_order": date_order}
        receipt = json.loads(self._call("load", asked | choices, uploads)[0])
        return LoadReceipt(**receipt | {name: tuple(receipt[name]) for name in ("skipped", "guesses")})

    def ab(self, assignments: Source = None, events: Source = None, **options: Any) -> "ABResult":
        """As `Database.ab`. A name that is no file here is a table of the server's; write a folder as ./name."""
        from shoal.experiments.report.result import ABResult
        from shoal.experiments.spec.config import with_config
        from shoal.storage import atomic_file

        options = with_config({"assignments": assignments, "events": events} | options)
        uploads: list[Upload] = []
        sources: dict[str, list[str | int]] = {key: [] for key in ("assignments", "events", "users") if key in options}
        for key, own in sources.items():
            for each in without_markers(as_list(options.pop(key))):
                if isinstance(each, str) and os.sep not in each and (Path(each).is_dir() or not find_files(each)):
                    own.append(each)
                else:
                    own += range(len(uploads), len(uploads) + len(more := _uploads(each)))
                    uploads += more
        choices, page = {name: options.pop(name, None) for name in _CHOICES}, options.pop("html", None)
        options.pop("home", None)
        if page is not None:
            atomic_file.check_destination(page)
        options["for_page"] = page is not None
        result = ABResult(
            **json.loads(self._call("ab", {"sources": sources, "options": options} | choices, uploads)[0])
        )
        if page is not None:
            atomic_file.write_text(page, result.to_html())
        return result

    def checkpoint(self) -> int:
        return int(json.loads(self._call("checkpoint", {})[0])["position"])

    def _connect(self, url: str) -> http.client.HTTPConnection:
        address = urlsplit(url)
        place = address.hostname or "", address.port or 8030
        try:
            if self.url.startswith("https"):  # whatever a redirect says
                context = ssl.create_default_context(cafile=self._authority)
                connection: http.client.HTTPConnection = http.client.HTTPSConnection(
                    *place, timeout=_CONNECT_SECONDS, context=context
                )
            else:
                connection = http.client.HTTPConnection(*place, timeout=_CONNECT_SECONDS)
            connection.connect()
        except ssl.SSLError as error:
            raise InputError(
                f"TLS with {url} failed: {error}. Name its authority's file in {AUTHORITY_VARIABLE}."
            ) from None
        except OSError as error:
            raise UnavailableError(
                f"Cannot reach {url}: {error}. Check the address, and that `shoal serve` runs there."
            ) from None
        connection.sock.settimeout(None)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return connection

    def _call(self, name: str, asked: Mapping[str, Any], uploads: Sequence[Upload] = ()) -> tuple[bytes, Any]:
        files = list(map(_listing, uploads))
        sizes = [each["bytes"] for each in files]
        line, url = json.dumps({**asked, "files": files}, default=_plain).encode() + b"\n", self.url
        headers = {
            "Authorization": self._login,
            "Content-Length": str(len(line) + sum(sizes)),
            "X-Request-Id": self.work_id,
        }
        for _ in range(_MAX_REDIRECT_COUNT):
            self._open.add(connection := self._connect(url))
            try:
                connection.request("PUT", f"/shoal/{name}", _pieces(line, uploads, sizes), headers)
                content = (response := connection.getresponse()).read()
            except (OSError, http.client.HTTPException) as error:
                raise OutcomeUnknownError(
                    f"The connection to {url} was lost ({error!r}), so it is not known whether anything was committed. "
                    "A load is safe to repeat under the same label or task key."
                ) from None
            finally:
                self._open.discard(connection)
                connection.close()
            if response.status != http.client.TEMPORARY_REDIRECT:
                break
            url = response.headers["Location"]
        if response.status != http.client.OK:
            raise _error_in(content, response.status, self.url)
        return content, response.headers


def _error_in(content: bytes, status: int, url: str) -> Exception:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        reply = json.loads(content)
        if issubclass(kind := getattr(errors, reply["error"]), errors.ShoalError):
            error: Exception = (
                kind(reply["msg"], reply["retry_seconds"]) if kind is errors.BusyError else kind(reply["msg"])
            )
            return error
    if status in (http.client.SERVICE_UNAVAILABLE, http.client.TEMPORARY_REDIRECT):
        return UnavailableError(f"{url} has too many connections, or no leader. Try again shortly.")
    return InputError(
        f"{url} answered {status}, and not as Shoal does. Check that it is the HTTP port of `shoal serve`."
    )


def connect(
    url: str = "http://127.0.0.1:8030",
    *,
    user: str | None = None,
    password: str | None = None,
    ca_file: str | os.PathLike[str] | None = None,
) -> Connection:
    """The user is root by default, and the password that in SHOAL_PASSWORD. `ca_file` is for https."""
    return Connection(url, user, password, ca_file)
