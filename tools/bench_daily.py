"""What a nightly run costs after one more day of events, with a short history and a long one."""

import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import shoal
from tools import ab_workload
from tools.ab_workload import DAY_COUNT, FIRST_DAY, LAYOUT, Answer, Workload, require_same, warm_up
from tools.measure import in_new_process, report, say, timed

_TIMED_DAYS = 3


def _add_day(db: shoal.Database, work: Workload, assignments: pa.Table, day: int) -> None:
    """Later days repeat the first fortnight's events."""
    events, date = pq.read_table(work.folder / f"events/{day % DAY_COUNT:02}.parquet"), FIRST_DAY + day
    db.load("events", events.set_column(1, "day", pa.array(np.full(len(events), date))), partition_by="day", **LAYOUT)
    db.load("assignments", assignments.filter(pc.field("first_day") == date.item()), **LAYOUT)


def time_days(work: Workload, histories: tuple[int, ...]) -> list[list[float]]:
    """Each run opens the home anew, as a job would."""

    def run(cache_bytes: int | None, **options: Any) -> tuple[float, Answer]:
        with shoal.open(home, read_only=True, cache_bytes=cache_bytes) as reader:
            return timed(lambda: ab_workload.query(reader, work, **options))

    warm_up(work, incremental=True)
    assignments = pq.read_table(work.folder / "assignments.parquet", filters=[("experiment", "in", work.experiments)])
    times: dict[int, list[list[float]]] = {history: [] for history in histories}
    with tempfile.TemporaryDirectory(dir=work.folder) as folder, shoal.open(home := Path(folder)) as db:
        db.load("events", pq.read_table(work.folder / "events/00.parquet")[:0], partition_by="day", **LAYOUT)
        for day in range(max(histories)):
            _add_day(db, work, assignments, day)
            history = next(each for each in histories if day < each)
            if day >= history - _TIMED_DAYS - 2:  # the first two of these fill the cache and save the totals
                say(f"Day {day + 1}")
                runs = [run(None, incremental=True), run(0, from_=str(FIRST_DAY + day)), run(0), run(None)]
                require_same(runs[0][1], runs[2][1], "The incremental run")
                times[history].append([seconds for seconds, _ in runs])
    return [[statistics.median(each) for each in zip(*runs[-_TIMED_DAYS:], strict=True)] for runs in times.values()]


def bench_daily(work: Workload) -> None:
    histories = (DAY_COUNT, 4 * DAY_COUNT)
    medians, _ = in_new_process(time_days, work, histories)
    header = ("days of events", "incremental", "that day alone, cold", "all days, cold", "all days, from the cache")
    rows = [(days, *(f"{each:.3f}" for each in seconds)) for days, seconds in zip(histories, medians, strict=True)]
    report("A daily run, in seconds", header, rows)
