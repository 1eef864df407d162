"""Holds a job back until its user's rate and its compute group's queues let it start."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from shoal.editlog.errors import BusyError
from shoal.scheduling.compute_groups import ComputeGroup
from shoal.scheduling.job import Job
from shoal.scheduling.priority_queues import HIGHEST, Queues


class Admission:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[str, Queues[threading.Event]] = {}
        self._allowances: dict[str | None, tuple[float, float]] = {}  # by user: jobs that may start, and as of when
        self.jobs: dict[Job, float] = {}  # that have started, and when
        self.is_short_of_memory = False  # only urgent jobs start meanwhile

    def load(self, name: str) -> tuple[int, list[int]]:
        """How many of a group's jobs run, and how many wait at each priority."""
        queues = self._queues.get(name) or Queues(1, 0)
        return sum(queues.running), list(map(len, queues.waiting))

    def _count_against_rate(self, user: str | None, per_second: float) -> None:
        now = time.monotonic()
        allowance, then = self._allowances.get(user, (math.inf, now))
        allowance = min(allowance + (now - then) * per_second, max(per_second, 1))
        if allowance < 1:
            seconds = math.ceil(100 * (1 - allowance) / per_second) / 100
            raise BusyError(
                f"User {user} is over the limit of {per_second:g} requests a second. Try again in {seconds} s.", seconds
            )
        self._allowances[user] = allowance - 1, now

    @staticmethod
    def _start_next(queues: Queues[threading.Event]) -> None:
        while turn := queues.take(time.monotonic()):
            turn.set()

    @contextmanager
    def admitting(self, job: Job, name: str, group: ComputeGroup) -> Iterator[None]:
        level, turn = job.resources.priority, threading.Event()
        with self._lock:
            if job.resources.max_per_second:
                self._count_against_rate(job.resources.user, job.resources.max_per_second)
            queues = self._queues.get(name) or self._queues.setdefault(name, Queues(1, 0))
            queues.max_running, queues.max_queued = group.max_concurrency, group.max_queue_size
            delay_seconds = queues.delay_seconds(level)
        if delay_seconds:
            with job.timing("waiting in a queue"):
                time.sleep(delay_seconds)
        started, has_place = time.monotonic(), False

        def enter() -> None:
            nonlocal started, has_place
            with self._lock:
                if has_place:
                    return
                turn.clear()
                queues.offer(turn, level, time.monotonic(), is_returning=job in self.jobs)
                has_place = True
                self._start_next(queues)
            with job.timing("waiting in a queue"):
                while not turn.wait(0.05):
                    job.check()
            started = time.monotonic()

        def leave() -> None:
            nonlocal has_place
            with self._lock:
                if not has_place:
                    return
                has_place = False
                if turn.is_set():
                    queues.finish(level, time.monotonic() - started)
                else:
                    queues.waiting[level].remove(turn)
                self._start_next(queues)

        try:
            enter()
            while self.is_short_of_memory and level != HIGHEST and self.jobs:
                job.check()
                for other in self.jobs.copy():
                    if not other.is_cancelled and other.end_if_stalled():
                        break
                time.sleep(0.05)
            job.step_aside, job.step_back = leave, enter
            self.jobs[job] = time.monotonic()
            yield
        finally:
            job.step_back = lambda: None
            self.jobs.pop(job, None)
            leave()
