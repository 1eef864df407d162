"""What runs on an open home: its scheduling, transactions, upkeep and cache."""

import gc
import os
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

from shoal.capacity.machine import resident_bytes
from shoal.capacity.units import parse_quantity
from shoal.catalog.registers import Register, read_register
from shoal.editlog import disk
from shoal.editlog.errors import InputError, LockedError, ShoalError
from shoal.expressions import duckdb_pool, isolation
from shoal.ingest.constraints import is_optional
from shoal.ingest.file_load import load_inputs
from shoal.ingest.kafka.runner import DEFAULT_MEMORY_BYTES, Runner
from shoal.ingest.missing_rows import MigratedKeys
from shoal.ingest.options import LoadOptions, LoadReceipt
from shoal.ingest.sources.base import ReadOptions
from shoal.ingest.sources.open import InputSet, Source, as_list
from shoal.lake.input import for_loading
from shoal.lake.lakes import Lakes
from shoal.lake.storage import Fence
from shoal.recovery.home import Home
from shoal.recovery.periodic_task import PeriodicTask
from shoal.recovery.privacy import make_private_folder
from shoal.recovery.progress import Progress
from shoal.recovery.store.cold_stores import read_cold_stores
from shoal.recovery.store.scratch import remove_abandoned
from shoal.scheduling.admission import Admission
from shoal.scheduling.compute_groups import DEFAULT_GROUP, find_group
from shoal.scheduling.cpu_gate import Gate
from shoal.scheduling.job import Job, ResourceRequest
from shoal.scheduling.memory_guard import MemoryGuard
from shoal.scheduling.priority_queues import LOWEST
from shoal.scheduling.threads import core_count
from shoal.storage.cache.disk_cache import DEFAULT_LIMIT_BYTES, MAPPED, Cache, open_cache
from shoal.storage.erasure.sweep import Sweeper
from shoal.storage.format.reader import READ_AHEAD
from shoal.storage.order.extension import extend_orders
from shoal.storage.partitions import dynamic
from shoal.storage.scan.cached_columns import MIN_CACHED_ROWS
from shoal.storage.tiers.cooler import Cooler
from shoal.storage.upkeep.compaction import Compactor
from shoal.storage.upkeep.view_maintenance import ViewMaintainer
from shoal.storage.write.manager import TransactionManager

if TYPE_CHECKING:
    from shoal.backends.dask_cluster import Cluster
    from shoal.backends.dispatch import Roster
    from shoal.storage.erasure.plan import Erasure

CACHE_VARIABLE = "SHOAL_CACHE_SIZE"
_DYNAMIC_PERIOD_SECONDS, _SWEEP_PERIOD_SECONDS, _COOLING_PERIOD_SECONDS = 600, 60, 20
_COOLED_BYTES_AT_CLOSE = 256 << 20
_READER_PATIENCE_SECONDS = 20.0


def default_cache_bytes() -> int:
    text = os.environ.get(CACHE_VARIABLE, "").strip()
    if not text:
        return DEFAULT_LIMIT_BYTES
    return 0 if text == "0" else int(parse_quantity(CACHE_VARIABLE, text, "20GB"))


class MemoryLimits(NamedTuple):
    """A server's."""

    total_bytes: int
    query_bytes: int  # of each instance of DuckDB


class Jobs(Protocol):
    """What runs the home's scheduled jobs. That takes SQL, which lies above the engine."""

    def run_due(self) -> None: ...

    def refresh(self, view_ids: Collection[int]) -> None: ...

    def close(self) -> None: ...


def _resident_bytes() -> int:
    return resident_bytes() + (isolation.children.resident_bytes() if isolation.children else 0)


class Engine:
    """Runs work on one home. Closing it closes the home, and a cluster's connection if it was given as an address."""

    def __init__(
        self,
        home: Home,
        threads: int | None = None,
        cache_bytes: int | None = None,
        *,
        background: bool = True,
        scheduler: "str | os.PathLike[str] | Cluster | None" = None,
        memory: MemoryLimits | None = None,
        fence: Fence | None = None,
    ) -> None:
        """A server has a `fence`. Without one, lake tables may be any files that the process can read."""
        self.home, self._fence = home, fence
        self.threads = threads or core_count()
        self.migrated_keys: MigratedKeys | None = None  # for a home that an earlier release has loaded files into
        self.jobs: Jobs | None = None
        self.admission = Admission()
        self._gate = Gate(self.threads)
        self._owns_cluster = isinstance(scheduler, str | os.PathLike)
        try:
            home.paths.limit_cache(default_cache_bytes() if cache_bytes is None else cache_bytes)
            self.roster = None if scheduler is None else self._join(scheduler)
        except BaseException:
            home.close()
            raise
        is_kept = background and not home.read_only
        for parent in (home.paths.scratch, home.paths.shared_scratch):
            remove_abandoned(parent)
        self.transactions = TransactionManager(home, self.threads)
        self.views = ViewMaintainer(self.transactions, background=is_kept)
        self.compactor = Compactor(self.transactions, self.views, self._upkeep_job, background=is_kept)
        self.instances = duckdb_pool.Pool(home.paths.scratch, memory.query_bytes if memory else None)
        self._guard = None
        if memory is not None:
            release = partial(self.instances.release, 2 * self.threads + 2)  # an urgent query need start none
            self._guard = MemoryGuard(self.admission, memory.total_bytes, _resident_bytes, release)
        self.routine_loads = Runner(self, memory.total_bytes // 4 if memory else DEFAULT_MEMORY_BYTES)
        self._calendar = PeriodicTask("dynamic partitions", self.refresh_dynamic_partitions, _DYNAMIC_PERIOD_SECONDS)
        self._sweeper = Sweeper(home, self.roster.cluster.clear_caches if self.roster else lambda: None)
        self._sweeping = PeriodicTask("erasure", self._sweeper.run, _SWEEP_PERIOD_SECONDS)
        self.cooler, self._is_kept = Cooler(home), is_kept
        self._cooling = PeriodicTask("cooling", self._cool, _COOLING_PERIOD_SECONDS)
        if home.paths.in_bucket or read_cold_stores(home.paths.data):
            make_private_folder(home.paths, home.paths.cache)
        self._sweeping.run_once()
        if is_kept or (background and home.paths.in_bucket and home.paths.replicated.exists()):
            self._sweeping.start()
        if is_kept:
            self._calendar.start()
            self._cooling.start()

    def _cool(self) -> None:
        if self._cooling.stopping.is_set():  # Most processes are too short for the background thread.
            self.cooler.run(most_bytes=_COOLED_BYTES_AT_CLOSE, is_stopping=lambda: False)
        else:
            self.cooler.run(is_stopping=self._cooling.stopping.is_set)

    def _join(self, scheduler: "str | os.PathLike[str] | Cluster") -> "Roster":
        from shoal.backends.dask_cluster import Cluster
        from shoal.backends.dispatch import Roster

        with disk.writing(self.home.paths.data):  # Backends are asked whether they see this folder.
            if not self.home.paths.data.is_dir():
                disk.make_folder(self.home.paths.data)
        return Roster(
            scheduler if isinstance(scheduler, Cluster) else Cluster(scheduler, self.home.paths.root), self.home
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def new_job(self, resources: ResourceRequest, job_id: str | None = None) -> Job:
        job = Job(self.threads, self._gate, resources, job_id)
        if self.roster is not None:
            from shoal.backends.dispatch import DaskDispatcher

            job.dispatcher = DaskDispatcher(
                self.roster, resources.compute_group or DEFAULT_GROUP, self.home.paths.shared_data
            )
        return job

    def queued(self, job: Job) -> AbstractContextManager[None]:
        """Waits for the turn of a job that is `running`."""
        name = job.resources.compute_group or DEFAULT_GROUP
        return self.admission.admitting(job, name, find_group(self.home.snapshot(), name))

    @contextmanager
    def admitted(self, job: Job) -> Iterator[Job]:
        with job.running(), self.queued(job):
            yield job

    def load(self, name: str, source: Source, options: LoadOptions, reading: ReadOptions, job: Job) -> LoadReceipt:
        self.home.require_writable()
        existing = self.home.snapshot().find_table(name)
        expected = tuple(filter(None, (*options.bucket_by, options.partition_by)))
        if existing:
            expected = tuple(column.name for column in existing.schema.visible_columns if not is_optional(column))
        reading, lakes = replace(reading, expected_columns=expected), self.lakes()
        if lakes.has(name):
            raise InputError(f"A load cannot write {name}, which is a lake's. Use INSERT INTO.")
        given = InputSet([own for each in as_list(source) for own in for_loading(lakes, each, reading)], reading)
        receipt = load_inputs(self.transactions, name, given, options, reading.progress, job, self.migrated_keys)
        if existing and receipt.rows >= MIN_CACHED_ROWS and self.roster is None:
            self._extend_orders(name, job)
        return receipt

    def _extend_orders(self, name: str, job: Job) -> None:
        """The load has been committed, so nothing that goes wrong here may look like its failure."""
        snapshot = self.home.snapshot()
        if not self.home.paths.cache.is_dir() or (table := snapshot.find_table(name)) is None:
            return
        with suppress(ShoalError, MemoryError, OSError):
            if cache := self.cache():
                extend_orders(self.home.paths, snapshot, table, cache, job)

    def erase(self, column: str, values: Sequence[str], progress: Progress, *, is_dry_run: bool) -> "Erasure":
        from shoal.storage.erasure.plan import make_plan
        from shoal.storage.erasure.run import take_out

        if is_dry_run:
            return make_plan(self.home.paths, self.home.snapshot(), column, values, progress).summary
        self.home.require_writable()
        summary, emptied_ids = take_out(self.transactions, column, values, progress)
        if self.jobs is not None:
            self.jobs.refresh(emptied_ids)
        self.views.catch_up_all(progress)
        self.home.maintain()  # prepared loads that have expired give up their files
        deadline = time.monotonic() + _READER_PATIENCE_SECONDS
        while not self._sweeper.run():
            if time.monotonic() > deadline:
                raise LockedError(
                    "The rows are out of every table, but a reader that is older still holds their files. End it; "
                    "it may be an open transaction. "
                    "They are then deleted by the process that has the home open, or by the next that writes to it."
                )
            progress("Waiting for readers", 0, None)
            gc.collect()  # a snapshot that nobody uses may be part of a cycle
            time.sleep(0.2)
        if self.roster is None and read_register(self.home.snapshot(), Register.BACKENDS):
            backends = "The caches of backends. Erase again with --scheduler, or through the server."
            summary = replace(summary, not_reached=(backends, *summary.not_reached))
        if self.home.paths.in_bucket and self.home.is_replicated:
            frontends = "The caches and logs of other frontends, until they have run for a minute."
            summary = replace(summary, not_reached=(frontends, *summary.not_reached))
        return replace(summary, is_done=True)

    def _upkeep_job(self) -> Job:
        return self.new_job(ResourceRequest(priority=LOWEST))

    def lakes(self) -> Lakes:
        """For one statement, load or run."""
        return Lakes(self.home.paths, self.home.snapshot(), self._fence)

    def cache(self) -> Cache | None:
        return open_cache(self.home.paths)

    def refresh_dynamic_partitions(self) -> None:
        for table in self.home.snapshot().tables_where(dynamic.has_rule):
            self.transactions.refresh_partitions(table.name)

    def close(self) -> None:
        if self.home.is_inherited:
            return
        MAPPED.release(str(self.home.paths.cache))
        READ_AHEAD.cancel()
        try:
            self.routine_loads.close()
            if self.jobs is not None:
                self.jobs.close()
            if self._guard is not None:
                self._guard.close()
            self.transactions.close()
            self._calendar.stop()
            self._sweeping.stop()
            self.instances.close()
            self.compactor.close()
            self.views.close()
            self._cooling.stop()
            if self._is_kept and not self.home.is_in_doubt and not self.home.is_replicated:
                self._cooling.run_once()
        finally:
            self.home.close()
            if self.roster is not None and self._owns_cluster:
                self.roster.cluster.close()
