"""Runs one routine load, in rounds: it asks where the partitions end, shares them among tasks, and waits for those."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from shoal.editlog import failpoints
from shoal.editlog.errors import CancelledError, ConflictError, InputError, ShoalError, UnavailableError
from shoal.editlog.logging import get_logger
from shoal.ingest.kafka.definition import PAUSED, RoutineLoad
from shoal.ingest.kafka.loader import ColumnsChangedError, Host, OvertakenError, TopicLoader
from shoal.ingest.kafka.reader import Limits, Reader, out_of_range
from shoal.ingest.kafka.staging import RemoteMessages, is_portable, may_be_of_a_message
from shoal.ingest.kafka.topic import Topic, access_to
from shoal.scheduling.job import Job, ResourceRequest
from shoal.scheduling.threads import run_fragments

_POLL_SECONDS, _ROUND_SECONDS, _DESCRIBE_SECONDS, _RATE_SECONDS = 0.1, 2.0, 2.0, 10.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2.0
_MESSAGES_PER_TASK = 50_000  # of lag
_log = get_logger("routine_load")


class Task(NamedTuple):
    job: Job
    starts: dict[int, int]
    started_ms: int


class Budget:
    """How many tasks, of all jobs, may have a batch in memory."""

    def __init__(self, task_count: int) -> None:
        self.task_count, self._free = task_count, threading.Semaphore(task_count)

    @contextmanager
    def spending(self, job: Job, reader: Reader) -> Iterator[None]:
        while not self._free.acquire(timeout=_POLL_SECONDS):
            reader.stop_fetching()
            job.check()
        try:
            yield
        finally:
            self._free.release()


class Driver:
    """For one definition of one job. Other threads may read its public attributes, and call `stop`."""

    def __init__(self, host: Host, load: RoutineLoad, budget: Budget, *, follows: bool) -> None:
        """Unless it `follows` the topic, it ends once it has the messages that were there when it began."""
        self._host, self.load, self._budget, self._follows = host, load, budget, follows
        self._home, self._settings = host.transactions.home, load.settings
        self._task_rows = min(self._settings.batch_rows, _MESSAGES_PER_TASK)
        self.ends: dict[int, int] = {}  # of the partitions, when they were last asked for
        self.tasks: list[Task] = []
        self.trouble, self.troubled_at = "", 0.0  # what it is waiting to pass, and since when
        self.failure: Exception | None = None  # that has ended it, which only happens if it does not follow
        self._readers: list[Reader] = []
        self._topic: Topic | None = None
        self._loader = TopicLoader(host, load, self._describe)
        self._partitions, self._described_at = list[int](), -math.inf
        self._goal: dict[int, int] | None = None
        self._next_round_at = 0.0
        self._samples = deque[tuple[float, int]]()  # times, and the sum of the offsets then
        self._stopping = threading.Event()
        self.thread = threading.Thread(target=self._run, name="shoal-routine-load", daemon=True)

    def stop(self) -> None:
        self._stopping.set()
        for task in self.tasks:
            task.job.cancel()

    def lag(self, offsets: Mapping[int, int]) -> dict[int, int]:
        return {partition: max(end - offsets.get(partition, 0), 0) for partition, end in self.ends.items()}

    @property
    def rate(self) -> float:
        """In messages a second, over the last few."""
        samples = list(self._samples)
        if len(samples) < 2 or self.trouble:
            return 0
        return (samples[-1][1] - samples[0][1]) / max(samples[-1][0] - samples[0][0], 1)

    def _run(self) -> None:
        pause_seconds = _FIRST_PAUSE_SECONDS
        try:
            while not self._stopping.is_set() and self.load.is_running(self._home.snapshot()):
                try:
                    self._round()
                    self.trouble, pause_seconds = "", _FIRST_PAUSE_SECONDS
                except Exception as error:
                    self._note_failure(error)
                    self._stopping.wait(pause_seconds)
                    pause_seconds = min(2 * pause_seconds, _LONGEST_PAUSE_SECONDS)
        finally:
            self._keep_readers(0)
            self._topic = None

    def _note_failure(self, error: Exception) -> None:
        """What no waiting can mend pauses the job. The log is not told why, since that may quote a message."""
        if isinstance(error, OvertakenError) or self._stopping.is_set():
            return
        if isinstance(error, InputError) and not isinstance(error, CancelledError):
            with suppress(ShoalError):  # Someone has changed it meanwhile, or the home cannot be written.
                paused = self.load.definition.in_state(PAUSED, self._home.now_ms(), str(error))
                if isinstance(error, ColumnsChangedError):
                    paused = paused.knowing(self._home.snapshot().table_by_id(self.load.feed.table_id))
                self._home.commit_edits(self.load.putting(paused))
                _log.warning("a routine load has paused; SHOW ROUTINE LOAD says why", job=self.load.feed.id)
                return
        if not self._follows and not isinstance(error, UnavailableError | ConflictError):
            self.failure = error
            self._stopping.set()
            return
        if not self.trouble:
            self.troubled_at = time.monotonic()
            _log.warning("a routine load waits, and will try again", job=self.load.feed.id, error=type(error).__name__)
        self.trouble = str(error) if isinstance(error, ShoalError) else repr(error)
        self._keep_readers(0)  # New connections find brokers that have moved, and a leader that has gone back.
        self._described_at = -math.inf

    def _keep_readers(self, count: int) -> None:
        while len(self._readers) > count:
            self._readers.pop().close()

    def _describe(self) -> Topic:
        source = self.load.definition.source
        topic = self._topic = self._topic or Topic(access_to(self._home.paths, source))
        partitions = topic.require_same(source.topic_id)
        self._partitions, self._described_at = list(source.partitions or partitions), time.monotonic()
        return topic

    def _look(self) -> dict[int, int]:
        """Learns where the partitions end, and returns the job's offsets in them."""
        topic = self._topic
        if topic is None or time.monotonic() > self._described_at + _DESCRIBE_SECONDS:
            topic = self._describe()
        self.ends, committed = topic.ends(self._partitions), self._home.snapshot().offsets(self.load.feed)
        offsets = {partition: committed.get(partition, 0) for partition in self.ends}
        if ahead := [partition for partition, end in self.ends.items() if offsets[partition] > end]:
            for partition, end in self._describe().ends(ahead, is_committed=False).items():
                if offsets[partition] > end:
                    why = f"it ends at {end}, so it has been cut short or made anew"
                    raise out_of_range(topic.name, partition, offsets[partition], why)
        now = time.monotonic()
        self._samples.append((now, sum(offsets.values())))
        while now - self._samples[1 % len(self._samples)][0] > _RATE_SECONDS:
            self._samples.popleft()
        return offsets

    def _round(self) -> None:
        offsets = self._look()
        lag = sum(self.lag(offsets).values())
        if not self._follows:
            self._goal = self.ends if self._goal is None else self._goal
            if all(offsets[partition] >= end for partition, end in self._goal.items()):
                self._stopping.set()
                return
        elif not lag or (time.monotonic() < self._next_round_at and lag < self._task_rows):
            wait_seconds = self._next_round_at - time.monotonic()
            self._stopping.wait(min(wait_seconds, 1) if wait_seconds > 0 else _POLL_SECONDS)
            return
        started, ends = time.monotonic(), self.ends
        self._load(offsets, lag)
        assert self._topic is not None
        self._topic.report(offsets := self._home.snapshot().offsets(self.load.feed))
        is_behind = any(offsets.get(partition, 0) < end for partition, end in ends.items())
        self._next_round_at = 0 if is_behind else started + self._settings.interval_seconds

    def _task_count(self, job: Job, lag: int) -> int:
        """It grows at once, and shrinks by one a round, since a task that has other partitions fetches anew."""
        wanted = max(math.ceil(lag / self._task_rows), len(self._readers) - 1)
        workers = self._host.threads
        if job.dispatcher is not None and (backend_count := job.dispatcher.backend_count()):
            workers = backend_count
        most = min(self._settings.most_tasks, len(self.ends), workers, self._budget.task_count)
        return 1 if self._settings.spec.partial else max(min(wanted, most), 1)  # Partial updates take turns anyway.

    def _load(self, offsets: dict[int, int], lag: int) -> None:
        request = ResourceRequest(self._settings.compute_group, self._settings.priority)
        count = self._task_count(self._host.new_job(request), lag)
        self._keep_readers(count)
        access = access_to(self._home.paths, self.load.definition.source)
        self._readers += [Reader(access) for _ in range(count - len(self._readers))]
        shares = (dict(sorted(offsets.items())[at::count]) for at in range(count))
        self.tasks = [Task(self._host.new_job(request), share, self._home.now_ms()) for share in shares]
        try:
            if not self._stopping.is_set():
                list(run_fragments(lambda at: self._run_task(self.tasks[at], self._readers[at]), range(count), count))
        finally:
            self.tasks = []

    def _run_task(self, task: Task, reader: Reader) -> None:
        """It takes several batches of a backlog, so that tasks need not wait for each other after each."""
        deadline = time.monotonic() + _ROUND_SECONDS
        while any(start < self.ends[partition] for partition, start in task.starts.items()):
            self._load_batch(task, reader)
            if time.monotonic() > deadline or self._stopping.is_set():
                return
            offsets = self._home.snapshot().offsets(self.load.feed)
            task = task._replace(starts={partition: offsets.get(partition, 0) for partition in task.starts})

    def _load_batch(self, task: Task, reader: Reader) -> None:
        job, limits = task.job, Limits(self._settings.batch_rows, self._settings.batch_bytes)
        with self._budget.spending(job, reader):
            if self._has_loaded_on_backend(task, limits):
                return
            batch = reader.read(task.starts, self.ends, limits, job.check)
            failpoints.reach("routine_load.fetched")
            with self._host.admitted(job):
                self._loader.load_batch(job, batch, {})

    def _has_loaded_on_backend(self, task: Task, limits: Limits) -> bool:
        """A batch with a bad message is left to the frontend, as are all while the group has no backend."""
        table, job = self._home.snapshot().table_by_id(self.load.feed.table_id), task.job
        if job.dispatcher is None or self._loader.has_bad_messages or not is_portable(table, self._settings):
            return False
        access = access_to(self._home.paths, self.load.definition.source)
        remote = RemoteMessages(access, task.starts, self.ends, limits, self._settings.spec, self._home.now_ms())
        try:
            with self._host.admitted(job):
                self._loader.load_on_backend(job, remote)
        except UnavailableError:
            return False
        except InputError as error:
            if not may_be_of_a_message(error):
                raise
            return False
        return True
