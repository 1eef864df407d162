"""Closes HTTP connections that have no request under way. uvicorn would wait for ever for a first or a slow one."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

FIRST_REQUEST_SECONDS, NEXT_REQUEST_SECONDS = 10, 90


def protocol(max_connections: int) -> type[asyncio.Protocol]:
    waiting: dict[H11Protocol, asyncio.TimerHandle] = {}  # the longest first

    class Impatient(H11Protocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            if len(self.connections) > max_connections and waiting:  # a client that has something to say goes first
                oldest = next(iter(waiting))
                waiting.pop(oldest).cancel()
                self.connections.discard(oldest)
                oldest.transport.close()
            self._wait(FIRST_REQUEST_SECONDS)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self._stop_waiting_if_busy()

        def on_response_complete(self) -> None:
            self._wait(NEXT_REQUEST_SECONDS)
            super().on_response_complete()
            self._stop_waiting_if_busy()  # the next request may have come already

        def connection_lost(self, exc: Exception | None) -> None:
            if self in waiting:
                waiting.pop(self).cancel()
            super().connection_lost(exc)

        def _wait(self, seconds: float) -> None:
            if self not in waiting and not self.transport.is_closing():
                waiting[self] = self.loop.call_later(seconds, self.transport.abort)

        def _stop_waiting_if_busy(self) -> None:
            if self.cycle is not None and not self.cycle.response_complete and self in waiting:
                waiting.pop(self).cancel()

    return Impatient
