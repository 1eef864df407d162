"""`shoal serve` as a process that can be killed, paused and restarted, and a plain HTTP client for it."""

import json
import os
import runpy
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import httpx

from shoal.api.client import Connection
from shoal.drills.zookeeper import LOOPBACK, free_ports
from shoal.editlog import failpoints
from shoal.editlog.errors import UnavailableError
from shoal.http_client import new_client

NO_REPLY = (httpx.TransportError, json.JSONDecodeError)
_START_SECONDS = 120
_PASSWORD = secrets.token_urlsafe(12)


def serve_until_told(orders: str) -> None:
    """Runs in the server's process. At a failpoint whose name is a file in `orders`, it gets the signal in that."""

    def handler(name: str, file: Path | None) -> None:
        with suppress(FileNotFoundError):
            number = int(Path(orders, name).read_text())
            Path(orders, name).unlink()
            os.kill(os.getpid(), number)

    with failpoints.intercept(handler):
        runpy.run_module("shoal", run_name="__main__")


class Reply(NamedTuple):
    status: int
    content: Any  # JSON, or where a redirect leads


class Endpoint(NamedTuple):
    url: str
    password: str

    def ask(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str] = {},
        body: bytes | Iterable[bytes] = b"",
        seconds: httpx.Timeout | float = 60,
    ) -> Reply:
        with new_client(uses_tls=False, timeout=seconds) as client:
            response = client.request(
                method, self.url + path, headers=headers, content=body, auth=("root", self.password)
            )
        return Reply(response.status_code, response.headers.get("Location") or response.json())

    def abandon(self, method: str, path: str, headers: Mapping[str, str], body: bytes, seconds: float) -> None:
        """Sends a whole request, and hangs up `seconds` later. A reply that comes sooner is thrown away."""
        with suppress(httpx.ReadTimeout):
            self.ask(method, path, headers, body, httpx.Timeout(60, read=seconds))


class Server:
    """A server in a process of its own, which keeps its ports over restarts."""

    def __init__(self, home: Path, *options: object, preamble: str = "") -> None:
        """`preamble` is Python to run first, with which a test can break the server on purpose."""
        self.home = home
        self._options = list(map(str, options))
        self._preamble = preamble
        self.mysql_port, self.http_port = free_ports(2)
        self.endpoint = Endpoint(f"http://{LOOPBACK}:{self.http_port}", _PASSWORD)
        self._folder = home.with_name(f"{home.name}-server-{self.http_port}")
        self._folder.mkdir(parents=True)
        self.log = self._folder / "log.jsonl"

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def launch(self) -> None:
        code = f"{self._preamble}\nfrom {__name__} import serve_until_told\nserve_until_told({str(self._folder)!r})"
        ports = "--mysql-port", str(self.mysql_port), "--http-port", str(self.http_port)
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, "serve", "--home", str(self.home), *ports, *self._options],
                stdin=subprocess.DEVNULL,
                stderr=log,
                env=os.environ | {"SHOAL_ROOT_PASSWORD": _PASSWORD},
            )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        with self.log.open("rb") as log:
            while b'"event": "ready"' not in (text := os.pread(log.fileno(), 1 << 20, self._log_start)):
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise UnavailableError(f"A server did not start: {text[-1000:].decode(errors='replace')}")
                time.sleep(0.02)

    @property
    def flight_port(self) -> int:
        """The port that it took last for `--flight-port 0`."""
        events = (json.loads(line) for line in reversed(self.log.read_text().splitlines()) if '"ready"' in line)
        return int(next(events)["flight_port"])

    def start(self) -> None:
        self.launch()
        self.wait_until_ready()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait()

    def kill_at(self, failpoint: str, number: int = signal.SIGKILL) -> None:
        (order := self._folder / "order").write_text(str(int(number)))
        order.rename(self._folder / failpoint)

    def role(self, seconds: float = 2) -> str | None:
        with suppress(*NO_REPLY, KeyError):
            return str(self.endpoint.ask("GET", "/api/health", seconds=seconds).content["data"]["role"])
        return None

    def connect(self) -> Connection:
        return Connection(self.endpoint.url, password=_PASSWORD)
