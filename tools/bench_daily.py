"""What a nightly run costs after one more day has been loaded, and what keeping the order costs that load."""

import shutil
import statistics
import tempfile
from functools import partial
from pathlib import Path

import shoal
from tools.ab_workload import AnyWorkload, require_same, warm_up
from tools.measure import folder_bytes, in_new_process, report, timed

_TIMED_DAYS = 3


def time_days(work: AnyWorkload) -> list[float]:
    """Loads the last days one at a time into two homes, of which one has no cache."""
    warm_up(work)
    days, times = range(work.day_count), []
    with tempfile.TemporaryDirectory(dir=work.folder) as folder:
        with shoal.open(Path(folder, "plain")) as db:
            work.load(db, days[:-_TIMED_DAYS])
        home = Path(shutil.copytree(Path(folder, "plain"), Path(folder, "ordered")))
        with shoal.open(Path(folder, "plain"), cache_bytes=0) as plain, shoal.open(home) as db:
            work.query(db, incremental=True)
            for day in days[-_TIMED_DAYS:]:
                loads = [timed(partial(work.load, each, range(day, day + 1)))[0] for each in (plain, db)]
                runs = [timed(partial(work.query, db)) for _ in range(4)]
                require_same(runs[0][1], work.query(plain), "A run without a cache")
                times.append((*loads, runs[0][0], statistics.median(seconds for seconds, _ in runs[1:])))
        sizes = [folder_bytes(home / name) / 1e6 for name in ("data", "cache")]
    return [*(statistics.median(each) for each in zip(*times, strict=True)), *sizes]


def bench_daily(*workloads: AnyWorkload) -> None:
    rows = []
    for work in workloads:
        *seconds, data, cache = in_new_process(time_days, work)[0]
        rows.append((work.title, *(f"{each:.3f}" for each in seconds), f"{data:,.0f}", f"{cache:,.0f}"))
    header = ("workload", "load", "load with the order", "first run", "later runs", "tables, MB", "order, MB")
    report("One more day, in seconds", header, rows)
