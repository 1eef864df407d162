"""Lets concurrent commits share one sync.

Callers queue their requests, then queue for a lock. Whoever gets it flushes all that has been queued, so most
callers find their work done when their turn comes. There is no thread of its own, and a lone caller never waits.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

MAX_GROUP_COUNT = 4096
MAX_GROUP_BYTES = 64 << 20


class Request(Protocol):
    @property
    def size_bytes(self) -> int: ...

    @property
    def is_answered(self) -> bool: ...


R = TypeVar("R", bound=Request)


class GroupCommit(Generic[R]):
    def __init__(self, flush: Callable[[list[R]], None]) -> None:
        """`flush` runs on one thread at a time, and answers every request that it is given, even if it raises."""
        self._flush = flush
        self._queue: deque[R] = deque()
        self.lock = threading.Lock()  # held during a flush

    def submit(self, requests: Sequence[R]) -> None:
        """Return once all of these are answered. They are flushed in order."""
        self._queue.extend(requests)
        while requests and not requests[-1].is_answered:
            with self.lock:
                if not requests[-1].is_answered:
                    self._flush(self._take_group())

    def _take_group(self) -> list[R]:
        group: list[R] = []
        size_bytes = 0
        while self._queue and len(group) < MAX_GROUP_COUNT and size_bytes < MAX_GROUP_BYTES:
            group.append(self._queue.popleft())
            size_bytes += group[-1].size_bytes
        return group
