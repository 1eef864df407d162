"""What runs on an open home: its scheduling, transactions, upkeep and cache."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from shoal.capacity.units import parse_quantity
from shoal.editlog import disk
from shoal.expressions import duckdb_pool
from shoal.ingest.constraints import is_optional
from shoal.ingest.file_load import load_inputs
from shoal.ingest.missing_rows import MigratedKeys
from shoal.ingest.options import LoadOptions, LoadReceipt
from shoal.ingest.sources.base import ReadOptions
from shoal.ingest.sources.open import InputSet, Source
from shoal.recovery.home import Home
from shoal.recovery.periodic_task import PeriodicTask
from shoal.recovery.privacy import make_private_folder
from shoal.recovery.scratch import remove_abandoned
from shoal.scheduling.admission import Admission
from shoal.scheduling.compute_groups import DEFAULT_GROUP, find_group
from shoal.scheduling.cpu_gate import Gate
from shoal.scheduling.job import Job, ResourceRequest
from shoal.scheduling.priority_queues import LOWEST
from shoal.scheduling.threads import core_count
from shoal.storage.cache.columns import MAPPED
from shoal.storage.cache.disk_cache import DEFAULT_LIMIT_BYTES, Cache
from shoal.storage.partitions import dynamic
from shoal.storage.upkeep.compaction import Compactor
from shoal.storage.upkeep.view_maintenance import ViewMaintainer
from shoal.storage.write.manager import TransactionManager

if TYPE_CHECKING:
    from shoal.backends.dask_cluster import Cluster
    from shoal.backends.dispatch import Roster

CACHE_VARIABLE = "SHOAL_CACHE_SIZE"
_DYNAMIC_PERIOD_SECONDS = 600


def default_cache_bytes() -> int:
    text = os.environ.get(CACHE_VARIABLE, "").strip()
    if not text:
        return DEFAULT_LIMIT_BYTES
    return 0 if text == "0" else int(parse_quantity(CACHE_VARIABLE, text, "20GB"))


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
        memory_bytes: int | None = None,
    ) -> None:
        """`memory_bytes` limits each instance of DuckDB."""
        self.home = home
        self.threads = threads or core_count()
        self._cache_bytes = cache_bytes
        self.migrated_keys: MigratedKeys | None = None  # for a home that an earlier release has loaded files into
        self.admission = Admission()
        self._gate = Gate(self.threads)
        self._owns_cluster = isinstance(scheduler, str | os.PathLike)
        try:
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
        self.instances = duckdb_pool.Pool(home.paths.scratch, memory_bytes)
        self._calendar = PeriodicTask("dynamic partitions", self.refresh_dynamic_partitions, _DYNAMIC_PERIOD_SECONDS)
        if is_kept:
            self._calendar.start()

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

            job.dispatcher = DaskDispatcher(self.roster, resources.compute_group or DEFAULT_GROUP, self.home.paths.data)
        return job

    @contextmanager
    def admitted(self, job: Job) -> Iterator[Job]:
        """Waits for the job's turn."""
        name = job.resources.compute_group or DEFAULT_GROUP
        with job.running(), self.admission.admitting(job, name, find_group(self.home.snapshot(), name)):
            yield job

    def load(self, name: str, source: Source, options: LoadOptions, reading: ReadOptions, job: Job) -> LoadReceipt:
        self.home.require_writable()
        existing = self.home.snapshot().find_table(name)
        expected = tuple(filter(None, (*options.bucket_by, options.partition_by)))
        if existing:
            expected = tuple(column.name for column in existing.schema.visible_columns if not is_optional(column))
        given = InputSet(source, replace(reading, expected_columns=expected))
        return load_inputs(self.transactions, name, given, options, reading.progress, job, self.migrated_keys)

    def _upkeep_job(self) -> Job:
        return self.new_job(ResourceRequest(priority=LOWEST))

    def cache(self) -> Cache | None:
        """Returns the disk cache for one run to use, or None if it is turned off."""
        limit_bytes = default_cache_bytes() if self._cache_bytes is None else self._cache_bytes
        if limit_bytes <= 0:
            return None
        make_private_folder(self.home.paths, self.home.paths.cache)
        return Cache(str(self.home.paths.cache), limit_bytes)

    def refresh_dynamic_partitions(self) -> None:
        for table in self.home.snapshot().tables_where(dynamic.has_rule):
            self.transactions.refresh_partitions(table.name)

    def close(self) -> None:
        if self.home.is_inherited:
            return
        MAPPED.release(str(self.home.paths.cache))
        try:
            self._calendar.stop()
            self.instances.close()
            self.compactor.close()
            self.views.close()
        finally:
            self.home.close()
            if self.roster is not None and self._owns_cluster:
                self.roster.cluster.close()
