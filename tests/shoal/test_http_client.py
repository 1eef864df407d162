"""Where requests and passwords go, and what their failures become, against stand-in servers on loopback."""

import base64
import json
import socket
import ssl
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import NamedTuple

import pyarrow as pa
import pytest
import trustme

import shoal
from shoal.capacity import frontend

PASSWORD = "s3cret päss"
LOGIN = "Basic " + base64.b64encode(f"ann:{PASSWORD}".encode()).decode()
POSITION = b'{"position": 7}'


class Seen(NamedTuple):
    path: str
    login: str | None
    body_bytes: int


class Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        size_bytes, body_bytes = int(self.headers.get("Content-Length", 0)), 0
        while piece := self.rfile.read(min(size_bytes - body_bytes, 1 << 16)):
            body_bytes += len(piece)
        self.server.seen.append(Seen(self.path, self.headers["Authorization"], body_bytes))
        self.server.respond(self)

    def do_GET(self):
        self.do_PUT()

    def log_message(self, *arguments):
        pass


def answer(status, content=b"", **headers):
    def respond(handler):
        handler.send_response(status)
        for name, value in headers.items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(content)

    return respond


@pytest.fixture
def authority(tmp_path, monkeypatch):
    made = trustme.CA()
    made.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SHOAL_TLS_CA", str(tmp_path / "authority.pem"))
    return made


@pytest.fixture
def stand_in():
    """Starts a server that notes each request in `seen`. With an authority it speaks only TLS."""
    with ExitStack() as stack:

        def start(respond, authority=None):
            server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
            server.respond, server.seen, scheme = respond, [], "http"
            if authority:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                authority.issue_cert("127.0.0.1").configure_cert(context)
                server.socket, scheme = context.wrap_socket(server.socket, server_side=True), "https"
            server.url = f"{scheme}://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
            return server

        yield start


def connect(server):
    return shoal.connect(server.url, user="ann", password=PASSWORD)


def test_proxy_variables_and_netrc_change_nothing(stand_in, write, monkeypatch):
    proxy, server = stand_in(answer(200, POSITION)), stand_in(answer(200, POSITION))
    for name in ("http_proxy", "all_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(write("netrc", "machine 127.0.0.1 login bob password other")))
    assert connect(server).checkpoint() == 7
    frontend.fetch_metrics(server.url, "ann", PASSWORD)
    assert proxy.seen == []
    assert [(each.path, each.login) for each in server.seen] == [("/shoal/checkpoint", LOGIN), ("/metrics", None)]


@pytest.mark.parametrize("kind", ["file", "frame"])
def test_the_leader_gets_the_login_and_the_whole_body_in_bounded_memory(stand_in, write, kind):
    leader = stand_in(answer(404, json.dumps({"error": "NotFoundError", "msg": "No table."}).encode()))
    standby = stand_in(answer(307, Location=f"{leader.url}/elsewhere"))
    source = write("rows.csv", b"1\n" * 20_000_000) if kind == "file" else pa.table({"k": pa.repeat(1, 5_000_000)})
    with pytest.raises(shoal.NotFoundError, match="No table"):
        connect(leader).checkpoint()  # The first call makes the imports, whose memory would count.
    tracemalloc.start()
    try:
        with pytest.raises(shoal.NotFoundError):
            connect(standby).load("t", source)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert leader.seen[-1] == standby.seen[0]
    assert leader.seen[-1].login == LOGIN
    assert leader.seen[-1].body_bytes > 40_000_000
    assert peak_bytes < 10_000_000


def test_a_redirect_cannot_take_the_password_out_of_tls(stand_in, authority):
    plain = stand_in(answer(200, POSITION))
    standby = stand_in(answer(307, Location=plain.url), authority)
    with pytest.raises(shoal.InputError, match="TLS with"):
        connect(standby).checkpoint()
    assert len(standby.seen) == 1
    assert plain.seen == []


def test_redirects_in_a_circle_mean_that_there_is_no_leader(stand_in):
    server = stand_in(None)
    server.respond = answer(307, Location=server.url)
    with pytest.raises(shoal.UnavailableError, match="no leader"):
        connect(server).checkpoint()


def test_a_server_that_is_down_is_told_from_one_that_goes_away(stand_in):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(shoal.UnavailableError, match="Cannot reach"):
            shoal.connect(f"127.0.0.1:{not_listening.getsockname()[1]}").checkpoint()
    for respond in (lambda handler: None, answer(200, b"{", **{"Content-Length": "15"})):
        with pytest.raises(shoal.OutcomeUnknownError):
            connect(stand_in(respond)).checkpoint()


@pytest.mark.parametrize("uses_tls", [False, True])
def test_hanging_up_ends_the_call_of_another_thread(stand_in, authority, uses_tls):
    has_arrived, is_over = threading.Event(), threading.Event()

    def keep_waiting(handler):
        has_arrived.set()
        is_over.wait(60)

    connection = connect(stand_in(keep_waiting, authority if uses_tls else None))
    with ThreadPoolExecutor() as threads:
        call = threads.submit(connection.checkpoint)
        try:
            assert has_arrived.wait(30)
            connection.hang_up()
            assert isinstance(call.exception(30), shoal.OutcomeUnknownError)
        finally:
            is_over.set()


def test_sampling_follows_no_redirect(stand_in):
    other = stand_in(answer(401))
    with pytest.raises(shoal.InputError, match="answered 302"):
        frontend.fetch_metrics(stand_in(answer(302, Location=other.url)).url, "ann", PASSWORD)
    assert other.seen == []


def test_sampling_refuses_a_huge_answer(stand_in, monkeypatch):
    monkeypatch.setattr(frontend, "MAX_ANSWER_BYTES", 1000)
    with pytest.raises(shoal.InputError, match="answered with over"):
        frontend.fetch_metrics(stand_in(answer(200, b"x" * 1001)).url, "ann", PASSWORD)
