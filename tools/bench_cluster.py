"""Backends, priorities and the replicated log, all on loopback: python -m tools.bench_cluster"""

import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

import shoal
from shoal.recovery.log_migration import replicate
from shoal.recovery.paths import HomePaths
from shoal.recovery.replication import end_sessions, session_for
from tools import ab_workload, zookeeper
from tools.ab_workload import Workload, require_same
from tools.bench_ab import prepare
from tools.bench_commits import BATCH_SIZE, load_maker
from tools.measure import report, run_benchmarks, say, timed

_FLOOD_COUNT = 8


@contextmanager
def trial_cluster(worker_count: int) -> Iterator[Path]:
    """Its folder. Each worker has one thread."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "shoal", "cluster", "up", "--workers", str(worker_count), "--folder", folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            try:
                if not (process.stdout and process.stdout.readline()):
                    raise SystemExit("The cluster did not start.")
                yield Path(folder)
            finally:
                process.terminate()


@contextmanager
def _opened(work: Workload, worker_count: int, cache_bytes: int | None = None) -> Iterator[shoal.Database]:
    """Without workers, it is embedded with two threads. Any cache has been filled."""
    with ExitStack() as stack:
        scheduler = stack.enter_context(trial_cluster(worker_count)) if worker_count else None
        db = stack.enter_context(
            shoal.open(work.home, read_only=True, threads=2, scheduler=scheduler, cache_bytes=cache_bytes)
        )
        for _ in range(3):
            work.query(db)
        yield db


def _time_runs(work: Workload, worker_count: int, cache_bytes: int | None) -> tuple[float, int, ab_workload.Answer]:
    with _opened(work, worker_count, cache_bytes) as db:
        roster = db._engine.roster
        before = roster.cluster.received_bytes if roster else 0
        runs = [timed(lambda: work.query(db)) for _ in range(9)]
        sent_bytes = (roster.cluster.received_bytes - before) // len(runs) if roster else 0
    return statistics.median(seconds for seconds, _ in runs), sent_bytes, runs[0][1]


def bench_workers(folder: Path, scale: float) -> None:
    every, rows = prepare(ab_workload.large(folder, scale)), list[tuple[object, ...]]()
    one = every._replace(experiments=every.experiments[:1])
    for name, work, cache_bytes in (("one, cold", one, 0), ("one, warm", one, None), ("all 8, warm", every, None)):
        say(name)
        (embedded, _, expected), (single, *_), (pair, sent_bytes, answer) = (
            _time_runs(work, n, cache_bytes) for n in range(3)
        )
        require_same(answer, expected, "The cluster")
        rows.append(
            (name, *(round(each, 3) for each in (embedded, single, pair, single / pair, pair / embedded)), sent_bytes)
        )
    tenth = prepare(ab_workload.large(folder, scale / 10))
    rows.append(("all 8, a tenth of the rows", *[None] * 5, _time_runs(tenth, 2, None)[1]))
    header = "experiments", "2 threads s", "1 worker s", "2 workers s", "speed-up", "of embedded time", "bytes back"
    report("ab-large on one-thread workers", header, rows)


def _p95_under_flood(db: shoal.Database, urgent: Workload, heavy: Workload, flood_count: int) -> float:
    def flood() -> None:
        while not is_over.is_set():
            heavy.query(db, priority="P4")

    is_over, seconds = threading.Event(), []
    with ThreadPoolExecutor(_FLOOD_COUNT) as pool:
        floods = [pool.submit(flood) for _ in range(flood_count)]
        for pause in np.random.default_rng(1).uniform(0.05, 0.25, 60):
            time.sleep(pause)
            seconds.append(timed(lambda: urgent.query(db, priority="P1"))[0])
        is_over.set()
    for each in floods:
        each.result()
    return float(np.percentile(seconds, 95))


def bench_priorities(folder: Path, scale: float) -> None:
    heavy, rows = prepare(ab_workload.large(folder, scale)), []
    urgent = heavy._replace(experiments=heavy.experiments[:1])
    for name, worker_count in (("embedded", 0), ("2 workers", 2)):
        with _opened(heavy, worker_count) as db:
            fragment = 2 * timed(lambda: heavy.query(db))[0] / db.catalog.snapshot().table("events").buckets
            idle, flooded = (_p95_under_flood(db, urgent, heavy, count) for count in (0, _FLOOD_COUNT))
        rows.append((name, *(round(each * 1000) for each in (idle, fragment, 2 * idle + fragment, flooded))))
    header = "where", "idle p95 ms", "a P4 fragment ms", "allowed ms", "flooded p95 ms"
    report(f"One experiment at P1, while {_FLOOD_COUNT} clients run all 8 at P4", header, rows)


def bench_replication(folder: Path, scale: float) -> None:
    rows, count = [], 40 * BATCH_SIZE
    for size in (1, 3):
        with tempfile.TemporaryDirectory(dir=folder) as home, zookeeper.running(size) as ensemble:
            replicate(paths := HomePaths(home), ensemble.hosts)
            session = session_for(paths, ensemble.hosts)
            with shoal.open_catalog(home) as catalog:
                make, rates = load_maker(catalog), []
                for turn in range(4):
                    loads, nodes = (
                        [make() for _ in range(2 * count)],
                        [session.path(f"{turn}-{n}") for n in range(count)],
                    )
                    batches = [loads[at : at + BATCH_SIZE] for at in range(0, count, BATCH_SIZE)]
                    steps = (
                        (lambda node: session.client.create(node, bytes(150)), nodes),  # noqa: B023
                        (catalog.commit, loads[count:]),
                        (catalog.commit_many, batches),
                    )
                    rates.append([count / timed(lambda: list(map(*step)))[0] for step in steps])  # noqa: B023
            end_sessions()
        bare, single, batched = np.median(rates[1:], axis=0).tolist()  # the first turn warms Java up
        rows.append((size, round(bare), round(single), round(batched), round(batched / bare, 1)))
    header = "servers", "bare writes/s", "commits/s", f"in batches of {BATCH_SIZE}", "batched over bare"
    report("The log in ZooKeeper", header, rows)


if __name__ == "__main__":
    run_benchmarks(
        __doc__, {"workers": bench_workers, "priorities": bench_priorities, "replication": bench_replication}
    )
