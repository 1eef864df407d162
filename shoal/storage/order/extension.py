"""Adds a load's rows to the orders that its table has in the cache, so that the next run finds them there."""

from functools import partial

from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.recovery.paths import HomePaths
from shoal.scheduling.job import Job
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.format.layout import stored_columns
from shoal.storage.order.run_policy import folders_by_time, plan_runs
from shoal.storage.order.run_store import Reading, RunPlan, RunStore, cached_reading


def _sort(reading: Reading, work: tuple[RunStore, list[RunPlan]], job: Job) -> None:
    store, plans = work
    store.read([each for each in plans if each.folder], reading)


def extend_orders(paths: HomePaths, snapshot: Snapshot, table: Table, cache: Cache, job: Job) -> None:
    """Only the columns that runs have asked for are sorted. A table that no run has read twice has no order."""
    for time_id, folders in folders_by_time(table, cache).items():
        time = next((column for column in table.schema.columns if column.id == time_id), None)
        entries = [name for folder in folders for name in cache.entries(folder)]
        reading = cached_reading(entries, time, stored_columns(table))
        if reading is None or (time_id and time is None):
            continue
        cache.begin([table.id])
        runs, _ = plan_runs(paths, snapshot, table, time, None, cache, only_extends=True)
        slot_counts = snapshot.slot_counts(snapshot.group_by_id(table.group_id)).tolist()
        work = [(RunStore(cache, paths.scratch, slot_counts[bucket]), plans) for bucket, plans in runs.items()]
        list(job.here(partial(_sort, reading), work, job.threads))
