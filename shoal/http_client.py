"""The one way in which Shoal makes HTTP requests. httpx is slow to import, so import this module only to make one."""

import io
import math
import os
import socket
import ssl

import httpx


def new_client(
    *,
    uses_tls: bool,
    timeout: httpx.Timeout | float,
    ca_file: str | os.PathLike[str] | None = None,
) -> httpx.Client:
    """A client that sends a request, and the password in it, only to the address that it is given.

    It follows no redirect, and ignores proxy variables and .netrc. Without `ca_file` it trusts the system's
    authorities, where httpx would trust a list of its own.
    """
    # Loading authorities takes longer than most requests do. Plain HTTP gets a context that trusts nobody.
    context = ssl.create_default_context(cafile=ca_file) if uses_tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # An answer may take hours, and only keep-alive probes can tell a slow server from one that has vanished.
    transport = httpx.HTTPTransport(verify=context, socket_options=[(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)])
    return httpx.Client(
        transport=transport,
        timeout=timeout,
        trust_env=False,
        follow_redirects=False,
        headers={"Accept-Encoding": "identity"},
    )


def read_body(response: httpx.Response, most_bytes: float = math.inf) -> bytes:
    """Reads a streamed response, and stops once it has more than `most_bytes`.

    Unlike `response.read()`, this never holds the body twice, and does not inflate a compressed one.
    """
    body = io.BytesIO()
    for piece in response.iter_raw():
        body.write(piece)
        if body.tell() > most_bytes:
            break
    return body.getvalue()
