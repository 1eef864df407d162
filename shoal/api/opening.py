"""Starts the engine on a home, which may be of an earlier release."""

import os
from typing import TYPE_CHECKING

from shoal.api.job_runner import JobRunner
from shoal.engine import Engine, MemoryLimits
from shoal.lake.storage import Fence
from shoal.migration import format_1, loaded_files
from shoal.recovery.home import Home
from shoal.recovery.progress import Progress, silent

if TYPE_CHECKING:
    from shoal.backends.dask_cluster import Cluster


def start_engine(
    home: Home,
    threads: int | None = None,
    cache_bytes: int | None = None,
    *,
    background: bool = True,
    scheduler: "str | os.PathLike[str] | Cluster | None" = None,
    memory: MemoryLimits | None = None,
    progress: Progress = silent,
    is_standby: bool = False,
    fence: Fence | None = None,
) -> Engine:
    """Starts an engine, which owns the home from now on. A standby leaves the checking of old rows to its leader."""
    try:
        if not format_1.is_migrated(home.snapshot()):
            if home.read_only:
                format_1.read_in_place(home, progress, is_checked=not is_standby)
            else:
                format_1.migrate(home, progress)
    except BaseException:
        home.close()
        raise
    engine = Engine(home, threads, cache_bytes, background=background, scheduler=scheduler, memory=memory, fence=fence)
    if not home.read_only:
        engine.jobs = JobRunner(engine, background=background, is_served=memory is not None)
        if memory is not None:
            engine.routine_loads.start()
    if format_1.has_migrated_files(home.snapshot()):
        engine.migrated_keys = loaded_files.keys_of
    return engine
