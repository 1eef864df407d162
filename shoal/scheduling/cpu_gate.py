"""Shares one machine's cores among running jobs, a fragment at a time, so urgent work waits for no whole query."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shoal.scheduling.priority_queues import HIGHEST, PRIORITIES, in_turn

_PATIENCE_SECONDS = 1.0  # also how long a fragment counts as holding a core, so that a slow one holds up nobody
_WORK_SECONDS = 0.5
_RECENT_SECONDS = 30
_PAUSE_SECONDS = 0.02  # a job between two of its fragments is still at work


class Gate:
    def __init__(self, cores: int) -> None:
        self._cores, self._changed = cores, threading.Condition()
        self._waiting: list[deque[object]] = [deque() for _ in PRIORITIES]
        self._started: dict[object, tuple[float, int]] = {}  # when, and at which level
        self._served_at = [0.0] * len(PRIORITIES)
        self._active_at = [-_PAUSE_SECONDS] * len(PRIORITIES)
        self._urgent_since: dict[object, float] = {}
        self._calm, self._starved_at = threading.Condition(), 0.0

    def announce(self, level: int) -> None:
        self._active_at[level] = time.monotonic()

    @contextmanager
    def hurrying(self, level: int) -> Iterator[None]:
        """Encloses a job. Others give way to one of the highest priority, but only for its first second."""
        ticket = object()
        if level == HIGHEST:
            self._urgent_since[ticket] = time.monotonic()
        try:
            yield
        finally:
            if self._urgent_since.pop(ticket, None) is not None:
                with self._calm:
                    self._calm.notify_all()

    @property
    def is_often_urgent(self) -> bool:
        return 0 < self._active_at[HIGHEST] > time.monotonic() - _RECENT_SECONDS

    def give_way(self, level: int) -> None:
        if level == HIGHEST or not self._urgent_since:
            return

        def is_calm() -> bool:
            return max(self._urgent_since.copy().values(), default=0) < time.monotonic() - _PATIENCE_SECONDS

        now = time.monotonic()
        if not now - _WORK_SECONDS < self._starved_at <= now:
            with self._calm:
                if not self._calm.wait_for(is_calm, _PATIENCE_SECONDS):
                    self._starved_at = time.monotonic()  # urgent jobs keep coming, so the others work for a while

    def _is_next(self, ticket: object, level: int) -> bool:
        now = time.monotonic()
        long_ago = now - _PATIENCE_SECONDS
        if self._waiting[level][0] is not ticket or in_turn(self._waiting, self._served_at, long_ago)[0] != level:
            return False
        must_yield = any(now - each < _PAUSE_SECONDS for each in self._active_at[:level])
        # An urgent fragment does not wait for others' cores, since those may be giving way to it.
        held = (at > long_ago and (level != HIGHEST or own == HIGHEST) for at, own in self._started.values())
        is_free = sum(held) < self._cores
        return is_free and (not must_yield or self._served_at[level] < long_ago)

    @contextmanager
    def turn(self, level: int, check: Callable[[], None]) -> Iterator[None]:
        """Waits for a core, and holds it. `check` raises if the job has been cancelled."""
        ticket, queue = object(), self._waiting[level]
        with self._changed:
            if not queue:
                self._served_at[level] = time.monotonic()
            queue.append(ticket)
            try:
                while not self._is_next(ticket, level):
                    check()
                    self._changed.wait(_PAUSE_SECONDS if queue[0] is ticket else 0.25)
            finally:
                queue.remove(ticket)
                self._changed.notify_all()
            self._served_at[level] = time.monotonic()
            self._started[ticket] = self._served_at[level], level
        try:
            yield
        finally:
            with self._changed:
                del self._started[ticket]
                self.announce(level)
                self._changed.notify_all()
