"""Adds a load's rows to the orders that its table has in the cache, so that the next run finds them there."""

from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.recovery.paths import HomePaths
from shoal.scheduling.job import Job
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.format.layout import stored_columns
from shoal.storage.order.run_policy import ordering_column_ids, plan_runs
from shoal.storage.order.run_store import Reading, RunPlan, RunStore, cached_reading


def extend_orders(paths: HomePaths, snapshot: Snapshot, table: Table, cache: Cache, job: Job) -> None:
    """Only the columns that runs have asked for are sorted. A table that no run has read twice has no order."""
    columns = stored_columns(table)
    for time_id, folders in ordering_column_ids(table, cache).items():
        time = next((column for column in table.schema.columns if column.id == time_id), None)
        reading = cached_reading([name for folder in folders for name in cache.entries(folder)], time, columns)
        if reading is None or (time_id and time is None):
            continue
        cache.begin([table.id])
        runs, _ = plan_runs(paths, snapshot, table, time, None, cache, only_extends=True)

        def sort(plans: list[RunPlan], job: Job, reading: Reading = reading) -> None:
            RunStore(cache, paths.scratch).read([each for each in plans if each.folder], reading)

        list(job.here(sort, runs.values(), job.threads))
