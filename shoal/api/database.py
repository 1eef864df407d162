"""A home with the engine attached: what `shoal.open` returns."""

import atexit
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from shoal.api.opening import start_engine
from shoal.api.wire import as_texts, load_in_transaction
from shoal.auth.users import OWNER, make_resource_request
from shoal.ingest.options import LoadOptions, LoadReceipt
from shoal.ingest.sources.base import ReadOptions
from shoal.ingest.sources.open import Source
from shoal.recovery.home import Home
from shoal.recovery.progress import Progress, silent
from shoal.scheduling.job import Job
from shoal.scheduling.threads import run_fragments
from shoal.sql.parser.quoting import identifier
from shoal.storage.scan.rowsets import empty_rows
from shoal.storage.scan.tablets import plan_chunks, read_rows
from shoal.types.identifiers import require_column

if TYPE_CHECKING:
    from shoal.experiments.report.history import Readout
    from shoal.experiments.report.result import ABResult
    from shoal.sql.session import Session
    from shoal.storage.erasure.plan import Erasure


class Database:
    """An open home, which many threads may share.

    Each call sees one snapshot, which includes every load acknowledged before it.
    """

    def __init__(
        self,
        catalog: Home,
        *,
        threads: int | None = None,
        cache_bytes: int | None = None,
        background: bool = True,
        scheduler: str | os.PathLike[str] | None = None,
    ) -> None:
        self.catalog = catalog
        self._engine = start_engine(catalog, threads, cache_bytes, background=background, scheduler=scheduler)
        self._sessions = threading.local()
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def load(
        self,
        table: str,
        source: Source,
        *,
        label: str | None = None,
        task_key: str | None = None,
        again: bool = False,
        overwrite: bool = False,
        bucket_by: str | Sequence[str] | None = None,
        buckets: int | None = None,
        colocate_with: str | None = None,
        partition_by: str | None = None,
        partition_unit: str | int | None = None,
        types: Mapping[str, str] | None = None,
        exclude: str | Sequence[str] | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
        compute_group: str | None = None,
        priority: str | int | None = None,
        timeout: float | None = None,
        progress: Progress = silent,
    ) -> LoadReceipt:
        """Add rows to a table, all or none and only once, and create the table if it is new.

        `source` is a file, a folder, a glob, an Arrow table or stream, a pandas or Polars frame, or a list of those.
        The columns in `exclude` are not read. With `overwrite`, the rows replace the partitions that they go to.
        Of loads into a table with the same `task_key`, one commits, and the others get its receipt.
        """
        if hasattr(self._sessions, "own") and self._sessions.own.is_in_transaction:
            raise load_in_transaction()
        key = (bucket_by,) if isinstance(bucket_by, str) else tuple(bucket_by or ())
        excluded = (exclude,) if isinstance(exclude, str) else tuple(exclude or ())
        layout = (key, buckets, colocate_with, partition_by, partition_unit, types or {})
        with self._admitted(compute_group, priority, timeout) as job:
            reading = ReadOptions(decimal, date_order, excluded_columns=excluded, progress=job.watching(progress))
            return self._engine.load(
                table, source, LoadOptions(label, again, *layout, task_key, overwrite), reading, job
            )

    def _admitted(
        self, compute_group: str | None, priority: object, timeout: float | None
    ) -> AbstractContextManager[Job]:
        return self._engine.admitted(
            self._engine.new_job(make_resource_request(OWNER, compute_group, priority, timeout))
        )

    def read(self, table: str, columns: Sequence[str] | None = None) -> pa.Table:
        """A table's rows, in no promised order."""
        if self._engine.lakes().has(table):
            selected = ", ".join(map(identifier, dict.fromkeys(columns))) if columns else "*"
            return self.sql(f"SELECT {selected} FROM {'.'.join(map(identifier, table.split('.')))}")
        snapshot = self.catalog.snapshot()
        found = snapshot.table(table)
        by_name = {column.name: column for column in found.schema.visible_columns}
        names = dict.fromkeys(require_column(name, list(by_name), found.name) for name in columns or by_name)
        chosen = [by_name[name] for name in names]
        plan = plan_chunks(self.catalog.paths, snapshot, found, snapshot.rowsets(found))
        tablets = run_fragments(lambda chunks: list(read_rows(chunks, chosen)), plan.values(), self._engine.threads)
        return pa.concat_tables([batch for batches in tablets for batch in batches] or [empty_rows(chosen)])

    def tables(self) -> list[str]:
        return self.catalog.snapshot().tables()

    def ab(
        self,
        assignments: Source = None,
        events: Source = None,
        *,
        compute_group: str | None = None,
        priority: str | int | None = None,
        timeout: float | None = None,
        progress: Progress = silent,
        **options: Any,
    ) -> "ABResult":
        """Experiment results from tables, files or frames. The keywords mirror the options of `shoal ab`."""
        from shoal.api.ab import analyse
        from shoal.experiments.spec.config import with_config

        keywords = with_config({"assignments": assignments, "events": events} | options)
        with self._admitted(compute_group, priority, timeout) as job:
            return analyse(keywords, self._engine, job, progress)

    def power(self, events: Source = None, *, progress: Progress = silent, **options: Any) -> dict[str, Any]:
        """The users and days that an experiment needs. The keywords mirror the options of `shoal power`."""
        from shoal.api.ab import power_keywords, workplace
        from shoal.experiments.power.question import answer_power

        keywords = power_keywords({"events": events} | options)
        with self._admitted(None, None, None) as job:
            return answer_power(keywords, workplace(self._engine, job, progress))

    def readouts(self, experiment: str | None = None, *, database: str | None = None) -> "list[Readout]":
        """The newest readout of each experiment in the history, or all of one experiment's, the newest first."""
        from shoal.experiments.report.history import find_readouts

        snapshot = self.catalog.snapshot()
        return find_readouts(self.catalog.paths, snapshot, [database] if database else snapshot.databases(), experiment)

    def readout(
        self,
        experiment: str,
        *,
        run: int | None = None,
        at: datetime | None = None,
        database: str | None = None,
        programme: str | None = None,
    ) -> "ABResult":
        """A past result as it was: the newest, or the one with this number, or the newest at this time."""
        from shoal.experiments.report.history import choose_readout, read_result

        chosen = choose_readout(self.readouts(experiment, database=database), experiment, run, at, programme)
        return read_result(self.catalog.paths, self.catalog.snapshot(), chosen)

    def sql(
        self,
        statements: str,
        parameters: Sequence[Any] = (),
        *,
        compute_group: str | None = None,
        priority: str | int | None = None,
        timeout: float | None = None,
        progress: Progress = silent,
    ) -> pa.Table:
        """Run Doris SQL, and return the last statement's result. Each `?` stands for the next parameter.

        Each thread has a session of its own, which remembers USE, SET and BEGIN.
        """
        if not hasattr(self._sessions, "own"):
            self._sessions.own = self.session()
        return self._sessions.own.sql(
            statements, parameters, compute_group=compute_group, priority=priority, timeout=timeout, progress=progress
        )

    def erase(self, column: str, values: object, *, dry_run: bool = False, progress: Progress = silent) -> "Erasure":
        """Remove for good the rows that have one of these values in this column, from every table that has it.

        With `dry_run`, only say what that would do.
        """
        return self._engine.erase(column, as_texts(values), progress, is_dry_run=dry_run)

    def consume(self, *jobs: str, follow: bool = False, progress: Progress = silent) -> int:
        """Run routine loads, or all that are not paused, and return how many rows they have loaded.

        It returns once they have what their topics hold now. With `follow` it goes on until they are paused.
        """
        return self._engine.routine_loads.consume(jobs, progress, follows=follow)

    def session(self) -> "Session":
        from shoal.sql.session import Session

        return Session(self._engine)

    def checkpoint(self) -> int:
        """Write an image of the catalog now, and return its log position."""
        return self.catalog.checkpoint()

    def maintain(self) -> None:
        """Do now the jobs, compaction, cooling, expiry, checkpoints and deleting that are due."""
        if self._engine.jobs is not None:
            self._engine.jobs.run_due()
        self._engine.views.catch_up_all()
        self._engine.compactor.run()
        self._engine.refresh_dynamic_partitions()
        try:
            self._engine.cooler.run()
        finally:
            self.catalog.maintain()

    def close(self) -> None:
        atexit.unregister(self.close)
        self._engine.close()
