"""How a server is set up, and its limits."""

import ipaddress
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path

from shoal.editlog.errors import InputError

STALL_SECONDS = 300


@dataclass(frozen=True, kw_only=True)
class Settings:
    home: Path
    host: str = "127.0.0.1"
    advertised_host: str | None = None
    mysql_port: int = 9030
    http_port: int = 8030
    flight_port: int | None = None  # Arrow Flight SQL is off without one.
    certificate: Path | None = None
    key: Path | None = None
    authority: Path | None = None  # This authority signed the other frontends' certificates.
    allows_plaintext: bool = False
    zookeeper: str | None = None
    session_seconds: float = 6.0
    scheduler: str | None = None
    lake_folders: tuple[Path, ...] = ()  # without links
    max_connections: int = 256  # on each port
    query_seconds: float = 900.0
    memory_bytes: int  # of the server, with the processes that it starts
    query_memory_bytes: int
    max_body_bytes: int = 10_000_000_000  # after a compressed body has been inflated

    @property
    def is_loopback(self) -> bool:
        try:
            return self.host == "localhost" or ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    @property
    def public_host(self) -> str:
        return self.advertised_host or (socket.gethostname() if self.host in ("0.0.0.0", "::", "") else self.host)

    def url(self, port: int) -> str:
        host = f"[{self.public_host}]" if ":" in self.public_host else self.public_host
        scheme = "https" if self.certificate else "http"
        return f"{scheme}://{host}:{port}"

    def tls(self) -> ssl.SSLContext | None:
        """The context for the ports, or None for plain text. Plain text is refused where it would be unsafe."""
        if self.certificate is None:
            if self.key or not (self.is_loopback or self.allows_plaintext):
                raise InputError(
                    f"Listening on {self.host} needs TLS, or passwords and rows would cross the network in the clear. "
                    "Give --tls-cert and --tls-key, or waive it with --allow-plaintext."
                )
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.certificate, self.key)
        except OSError as error:
            raise InputError(f"Cannot use {self.certificate} and its key: {error}. Give both as PEM files.") from None
        return context

    def listen(self, port: int, option: str) -> socket.socket:
        try:
            family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
            listener = socket.create_server((self.host, port), family=family, backlog=512)
        except (OSError, OverflowError) as error:
            raise InputError(f"Cannot listen on {self.host}:{port}: {error}. Choose another {option}.") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # ends a connection whose client has stopped reading
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)
        return listener
