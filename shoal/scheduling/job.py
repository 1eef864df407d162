"""One query, A/B run, load or compaction while it runs: its priority, its time limit, and where its fragments go."""

import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from shoal.editlog.errors import CancelledError
from shoal.recovery.progress import Progress
from shoal.scheduling.cpu_gate import Gate
from shoal.scheduling.priority_queues import DEFAULT_PRIORITY, HIGHEST
from shoal.scheduling.threads import run_fragments

Fragment = TypeVar("Fragment")
Result = TypeVar("Result")

BACKEND_CACHE = "shoal-cache"  # within a job's `local_folder`
_STALL_SECONDS = 3


class ResourceRequest(NamedTuple):
    """Where a caller wants a job to run, how urgently, and within what limits."""

    compute_group: str | None = None
    priority: int = DEFAULT_PRIORITY
    timeout_seconds: float | None = None  # waiting in a queue counts
    user: str | None = None
    max_per_second: float | None = None  # This limits how many jobs the user may start.


class Owner(NamedTuple):
    """The owner of the buckets that fragments work on: a colocate group, or a table outside any."""

    id: int
    buckets: int


class Dispatcher(Protocol):
    """Sends a job's fragments to backends."""

    data: Path | None  # the folder that they share with this process, if there is one

    def backend_count(self) -> int:
        """How many of its group's backends work."""

    def by_bucket(
        self,
        job: "Job",
        run: Callable[[Fragment, "Job"], Result],
        fragments: Mapping[int, Fragment],
        owner: Owner,
        progress: Callable[[int], None],
        combine: Callable[[list[Result]], Result] | None,
    ) -> list[Result]: ...

    def anywhere(
        self, job: "Job", run: Callable[[Fragment, "Job"], Result], make: Callable[[], Fragment]
    ) -> Result: ...


class Job:
    def __init__(
        self,
        threads: int,
        gate: Gate | None = None,
        resources: ResourceRequest | None = None,
        job_id: str | None = None,
        local_folder: Path | None = None,
    ) -> None:
        """`local_folder` is a backend's own, for its cache and for what spills."""
        self.id = job_id or uuid.uuid4().hex[:16]
        self.threads = threads
        self.resources = resources or ResourceRequest()
        self.local_folder = local_folder
        self._gate = gate or Gate(threads)
        self.dispatcher: Dispatcher | None = None  # with one, fragments run on backends
        # This gives up its place among its compute group's running jobs, when it has to wait for another job.
        self.step_aside: Callable[[], None] = lambda: None
        self.step_back: Callable[[], None] = lambda: None  # waits for a place again
        self.stalled_at: float | None = None  # since when its client has not taken the batch that is ready
        self.phase_seconds: dict[str, float] = {}  # the time that went into other things than running
        self._meters: list[Callable[[], int]] = []
        self._reason: str | None = None
        self._callbacks: list[Callable[[], object]] = []
        self._lock = threading.Lock()

    def cancel(self, reason: str = "The statement was cancelled.") -> None:
        """Cancels the job. Any thread may call this."""
        with self._lock:
            self._reason = self._reason or reason
            for callback in self._callbacks:
                callback()

    def check(self) -> None:
        if self._reason is not None:
            raise CancelledError(self._reason)

    @contextmanager
    def on_cancel(self, callback: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            self.check()
            self._callbacks.append(callback)
        try:
            yield
        finally:
            with self._lock:
                self._callbacks.remove(callback)

    @contextmanager
    def metering(self, measure: Callable[[], int]) -> Iterator[None]:
        """Says how to find out how much memory some part of the job has."""
        with self._lock:
            self._meters.append(measure)
        try:
            yield
        finally:
            with self._lock:
                self._meters.remove(measure)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.phase_seconds[phase] = self.phase_seconds.get(phase, 0) + time.perf_counter() - started

    def memory_bytes(self) -> int:
        with self._lock:
            return sum(measure() for measure in self._meters)

    @property
    def is_cancelled(self) -> bool:
        return self._reason is not None

    def wait_aside(self) -> None:
        """For a job that has to wait for something else than a core. It calls `step_back` when that is over."""
        self.step_aside()
        self.check()

    def stall(self) -> None:
        """Its client has stopped reading. It calls `resume` before it makes more rows."""
        self.stalled_at = self.stalled_at or time.monotonic()
        self.step_aside()

    def resume(self) -> None:
        self.stalled_at = None
        self.step_back()

    def end_if_stalled(self) -> bool:
        """For when others wait for what it holds. Returns whether it has been cancelled."""
        if (since := self.stalled_at) is None or time.monotonic() - since < _STALL_SECONDS:
            return False
        self.cancel("The query was cancelled, as others needed its memory while its rows were not being read.")
        return True

    def give_way(self) -> None:
        """Between two pieces of work: stops if the job is cancelled, and pauses while an urgent one runs."""
        self.check()
        self._gate.give_way(self.resources.priority)

    @contextmanager
    def giving_way_anywhere(self) -> Iterator[None]:
        """For a library's long work under the GIL. It halves the speed, so it is done only among urgent jobs."""
        gate, level = self._gate, self.resources.priority
        if level == HIGHEST or not gate.is_often_urgent or sys.getprofile() is not None:
            yield
            return
        sys.setprofile(lambda frame, event, argument: gate.give_way(level) if event == "call" else None)
        try:
            yield
        finally:
            sys.setprofile(None)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keeps the time limit. A cancellation is repeated, as DuckDB overlooks one that comes before its query."""
        is_over = threading.Event()
        seconds = self.resources.timeout_seconds

        def watch() -> None:
            if not is_over.wait(seconds):
                self.cancel(
                    f"The work was cancelled at its time limit of {seconds:g} s. Narrow it, or allow it longer."
                )
            while not is_over.wait(0.1):
                self.cancel()

        if seconds is not None:
            threading.Thread(target=watch, name="shoal-time-limit", daemon=True).start()
        self._gate.announce(self.resources.priority)
        try:
            with self._gate.hurrying(self.resources.priority):
                yield
        finally:
            is_over.set()

    def watching(self, progress: Progress) -> Progress:
        """Work that reports its progress can be cancelled each time that it does."""

        def report(step: str, done: int, total: int | None) -> None:
            self.check()
            progress(step, done, total)

        return report

    def here(
        self, run: Callable[[Fragment, "Job"], Result], fragments: Iterable[Fragment], threads: int
    ) -> Iterator[Result]:
        def gated(fragment: Fragment) -> Result:
            self.check()
            with self._gate.turn(self.resources.priority, self.check):
                return run(fragment, self)

        return run_fragments(gated, fragments, threads)

    @property
    def backends_share_disk(self) -> bool:
        """Whether there are backends, and they can read and write this process's files."""
        return self.dispatcher is not None and self.dispatcher.data is not None

    def by_bucket(
        self,
        run: Callable[[Fragment, "Job"], Result],
        fragments: Mapping[int, Fragment],
        owner: Owner | None,
        progress: Callable[[int], None],
        combine: Callable[[list[Result]], Result] | None = None,
        threads: int | None = None,
    ) -> Iterator[Result]:
        """Runs a fragment for each bucket. `combine` lets a backend send one result for all its buckets.

        Buckets without an owner are in this process's memory, and so are worked on here.
        """
        if self.dispatcher is not None and owner is not None:
            yield from self.dispatcher.by_bucket(self, run, fragments, owner, progress, combine)
            return
        for done, result in enumerate(self.here(run, fragments.values(), threads or self.threads), 1):
            progress(done)
            yield result
