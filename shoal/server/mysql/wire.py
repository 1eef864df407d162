"""Packets on a socket. Each has a length of three bytes and a sequence number."""

import socket
import ssl
from collections.abc import Callable

from shoal.editlog.errors import InputError
from shoal.server.settings import STALL_SECONDS

MAX_PAYLOAD_BYTES = 0xFFFFFF
_FLUSH_BYTES = 1 << 16
_PATIENCE_SECONDS = 0.25


class TooLargeError(InputError):
    """The rest of the packet is unread, so the connection cannot go on."""


class Wire:
    """Reads and writes MySQL packets.

    It reads no further than it is asked to, so that TLS can take over between two packets.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self.sequence = connection, 0
        self._unsent = bytearray()
        self.on_stall: Callable[[], None] = lambda: None  # is called while the client takes nothing

    def start_tls(self, context: ssl.SSLContext) -> None:
        self.socket = context.wrap_socket(self.socket, server_side=True)

    def _receive(self, count: int) -> bytes:
        content = bytearray()
        while len(content) < count:
            if not (part := self.socket.recv(min(count - len(content), 1 << 20))):
                raise EOFError
            content += part
        return bytes(content)

    def read(self, most_bytes: int) -> bytes:
        payload = b""
        while True:
            header = self._receive(4)
            size_bytes = int.from_bytes(header[:3], "little")
            self.sequence = header[3] + 1
            if len(payload) + size_bytes > most_bytes:
                self._skip(size_bytes, most_bytes)
                raise TooLargeError(f"A packet may have up to {most_bytes:,} bytes. For many rows, use Stream Load.")
            payload += self._receive(size_bytes)
            if size_bytes < MAX_PAYLOAD_BYTES:
                return payload

    def _skip(self, size_bytes: int, most_bytes: int) -> None:
        """Reads past a packet that is too large, since a client that is still sending would not see the refusal."""
        for _ in range(16 if most_bytes >= MAX_PAYLOAD_BYTES else 0):
            self._receive(size_bytes)
            if size_bytes < MAX_PAYLOAD_BYTES:
                return
            header = self._receive(4)
            size_bytes = int.from_bytes(header[:3], "little")
            self.sequence = header[3] + 1

    def write(self, payload: bytes) -> None:
        for start in range(0, len(payload) + 1, MAX_PAYLOAD_BYTES):
            part = payload[start : start + MAX_PAYLOAD_BYTES]
            self.write_framed(len(part).to_bytes(3, "little") + bytes([self.sequence % 256]) + part, 1)

    def write_framed(self, packets: bytes | memoryview, count: int) -> None:
        self._unsent += packets
        self.sequence += count
        if len(self._unsent) >= _FLUSH_BYTES:
            self.flush()

    def flush(self) -> None:
        unsent, self._unsent = memoryview(self._unsent), bytearray()
        seconds, stalled_seconds = self.socket.gettimeout(), 0.0
        self.socket.settimeout(_PATIENCE_SECONDS)
        try:
            while unsent:
                try:
                    unsent, stalled_seconds = unsent[self.socket.send(unsent) :], 0.0
                except TimeoutError:
                    stalled_seconds += _PATIENCE_SECONDS
                    if stalled_seconds >= STALL_SECONDS:
                        raise
                    self.on_stall()
        finally:
            self.socket.settimeout(seconds)
