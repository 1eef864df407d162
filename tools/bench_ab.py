"""The A/B workloads on Shoal and its peers: python -m tools.bench_ab [--only one] [--scale 0.1] [--peers DuckDB]."""

import argparse
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

import shoal
from tools import ab_workload, bench_daily, bench_startup, log_workload
from tools.ab_peers import PEERS, PEERS_ON_FILES
from tools.ab_workload import FIRST_DAY, LAYOUT, Answer, AnyWorkload, Workload, clear_cache, require_same, warm_up
from tools.measure import folder_bytes, in_new_process, median_seconds, report, say, timed

RUN_COUNT = 3
WARM_RUN_COUNT = 9

Work = TypeVar("Work", bound=AnyWorkload)


def time_load(work: AnyWorkload) -> tuple[float, int]:
    warm_up(work)
    shutil.rmtree(work.home, ignore_errors=True)
    with shoal.open(work.home) as db:
        return timed(lambda: work.load(db))


def time_rewrite(work: Workload) -> float:
    import duckdb

    def rewrite() -> None:
        for pattern in ("events/*.parquet", "assignments.parquet"):
            connection.read_parquet(str(work.folder / pattern)).write_parquet(
                f"{folder}/copy.parquet", compression="zstd"
            )

    with tempfile.TemporaryDirectory(dir=work.folder) as folder, duckdb.connect() as connection:
        connection.execute("SET enable_progress_bar = false")
        return median_seconds(rewrite, RUN_COUNT)


def time_queries(work: AnyWorkload, count: int, is_cold: bool = True) -> tuple[list[float], Answer]:
    """From an empty cache, the first run is cold and the second fills the cache."""
    warm_up(work)
    if is_cold:
        clear_cache(work.home)
    with shoal.open(work.home, read_only=True) as db:
        runs = [timed(lambda: work.query(db)) for _ in range(count)]
    for _, answer in runs:
        require_same(answer, runs[0][1], "A later run")
    return [seconds for seconds, _ in runs], runs[0][1]


def time_three_rows(work: Workload, home: Path, seed: int) -> float:
    """From opening the home to closing it. The three users are new, so the dictionary is searched and grows."""
    warm_up(work)
    columns = {name: pa.array([1] * 3, pa.float64() if name == "revenue" else pa.int32()) for name in work.totals}
    rows = pa.table({"uid": np.random.default_rng(seed).integers(0, 2**40, 3), "day": np.full(3, FIRST_DAY)} | columns)

    def load(source: pa.Table) -> None:
        with shoal.open(home) as db:
            db.load("events", source, partition_by="day", **LAYOUT)

    if not home.exists():
        load(rows[:0])
    return timed(lambda: load(rows))[0]


def time_peer(name: str, work: AnyWorkload, is_on_files: bool, expected: Answer) -> tuple[float, str]:
    """Each plan's first run warms it, and its answer is checked. A plan that is then well behind is not run again."""
    results: list[tuple[float, str]] = []
    best_first = float("inf")
    for plan, run in (PEERS_ON_FILES if is_on_files else PEERS)[name](work):
        seconds, answer = timed(run)
        require_same(answer, expected, f"{name} ({plan})")
        best_first = min(best_first, seconds)
        if seconds < 1.15 * best_first:
            seconds = median_seconds(run, RUN_COUNT)
        say(f"  {name}, {plan}: {seconds:.2f} s")
        results.append((seconds, plan))
    return min(results)


def prepare(work: Work) -> Work:
    say(f"Preparing {work.folder.name}")
    in_new_process(work.generate)
    if not work.home.exists():
        in_new_process(time_load, work)
    return work


def _cold(work: AnyWorkload) -> tuple[float, int]:
    runs = [in_new_process(time_queries, work, 1) for _ in range(RUN_COUNT)]
    return statistics.median(seconds[0] for (seconds, _), _ in runs), max(peak for _, peak in runs)


def _one(work: Workload) -> Workload:
    return work._replace(experiments=work.experiments[:1])


def bench_load(work: Workload) -> None:
    runs = [in_new_process(time_load, work) for _ in range(RUN_COUNT)]
    seconds, row_count = statistics.median_low(result for result, _ in runs)
    rewrite, _ = in_new_process(time_rewrite, work)
    rows = [
        ("rows", f"{row_count:,}"),
        ("seconds", f"{seconds:.2f}"),
        ("million rows a second", f"{row_count / seconds / 1e6:.2f}"),
        ("DuckDB's rewrite as ZSTD Parquet, seconds", f"{rewrite:.2f} (Shoal takes {seconds / rewrite:.1f}x)"),
        ("peak memory, MB", f"{max(peak for _, peak in runs) / 1e6:,.0f}"),
        ("on disk, MB", f"{folder_bytes(work.home) / 1e6:,.0f}"),
    ]
    with tempfile.TemporaryDirectory(dir=work.folder) as folder:
        shutil.copytree(work.home, f"{folder}/loaded")
        for name, words in (
            ("loaded", "three more rows from a new process"),
            ("empty", "the same, into an empty table"),
        ):
            times = []
            for seed in range(5):
                shutil.rmtree(f"{folder}/empty", ignore_errors=True)
                times.append(in_new_process(time_three_rows, work, Path(folder, name), seed)[0])
            rows.append((f"{words}, ms", f"{statistics.median(times) * 1000:.1f}"))
    report(f"Loading {work.folder.name} from Parquet", ("measure", "value"), rows)


def bench_query(work: AnyWorkload, peers: list[str]) -> None:
    cold, cold_peak = _cold(work)
    (seconds, expected), peak = in_new_process(time_queries, work, 2 + WARM_RUN_COUNT)
    warm, cache_bytes = statistics.median(seconds[2:]), folder_bytes(work.home / "cache")
    anew = statistics.median(in_new_process(time_queries, work, 1, False)[0][0][0] for _ in range(RUN_COUNT))
    rows = [
        ("Shoal, cold", f"{cold:.3f}", "", "", f"{cold_peak / 1e6:,.0f}"),
        (f"Shoal, filling a cache of {cache_bytes / 1e6:,.0f} MB", f"{seconds[1]:.3f}", "", "", ""),
        ("Shoal, warm in a new process", f"{anew:.3f}", "", f"{anew / warm:.1f}x", ""),
        ("Shoal, warm", f"{warm:.3f}", "", "", f"{peak / 1e6:,.0f}"),
    ]
    for name in peers:
        (theirs, plan), peak = in_new_process(time_peer, name, work, False, expected)
        memory = "" if name.startswith("Spark") else f"{peak / 1e6:,.0f}"  # Spark's is in its JVM
        rows.append((f"{name}: {plan}", f"{theirs:.3f}", f"{theirs / cold:.1f}x", f"{theirs / warm:.1f}x", memory))
    report(work.title, ("engine", "seconds", "of cold", "of warm", "peak MB"), rows)


def bench_files(*workloads: AnyWorkload) -> None:
    for work in workloads:
        (seconds, expected), peak = in_new_process(time_queries, work, 1 + RUN_COUNT)
        ours = statistics.median(seconds[1:])
        rows = [("Shoal", f"{ours:.3f}", "", f"{peak / 1e6:,.0f}")]
        for name in PEERS_ON_FILES:
            (theirs, plan), peak = in_new_process(time_peer, name, work, True, expected)
            rows.append((f"{name}: {plan}", f"{theirs:.3f}", f"{theirs / ours:.2f}x", f"{peak / 1e6:,.0f}"))
        report(work.title, ("engine", "seconds", "of Shoal's", "peak MB"), rows)


def bench_growth(*workloads: AnyWorkload) -> None:
    rows = []
    for work in workloads:
        in_new_process(work.generate)
        (load_seconds, row_count), load_peak = in_new_process(time_load, work)
        cold, peak = _cold(work)
        with shoal.open_catalog(work.home, read_only=True) as catalog:
            buckets = catalog.snapshot().table("events").buckets
        figures = f"{load_seconds:.1f}", f"{load_peak / 1e6:,.0f}", f"{cold:.3f}", f"{peak / 1e6:,.0f}"
        rows.append((work.title, f"{row_count:,}", buckets, *figures))
    report("More rows", ("workload", "rows", "buckets", "load, s", "peak MB", "cold, s", "peak MB"), rows)


def main() -> None:
    def large(factor: float = 1) -> Workload:
        return ab_workload.large(options.folder.resolve(), options.scale * factor)

    def log(factor: float = 1, *, has_giant: bool = False) -> log_workload.LogWorkload:
        return log_workload.log(options.folder.resolve(), options.scale * factor, has_giant=has_giant)

    parts: dict[str, Callable[[], None]] = {
        "load": lambda: bench_load(prepare(large())),
        "one": lambda: bench_query(_one(prepare(large())), options.peers),
        "all": lambda: bench_query(prepare(large()), options.peers),
        "wide": lambda: bench_query(prepare(ab_workload.wide(options.folder.resolve(), options.scale)), options.peers),
        "growth": lambda: bench_growth(_one(large()), _one(large(10))),
        "log": lambda: bench_query(prepare(log()), [each for each in options.peers if each != "chDB"]),
        "nightly": lambda: bench_query(prepare(log()._replace(form="nightly")), []),
        "full": lambda: bench_query(prepare(log()._replace(form="full")), ["DuckDB"]),
        "files": lambda: bench_files(*(prepare(log()._replace(files=each)) for each in ("parquet", "csv"))),
        "log-growth": lambda: bench_growth(log(), log(has_giant=True), log(10)),
        "daily": lambda: bench_daily.bench_daily(_one(prepare(large())), prepare(log())),
        "assign": lambda: bench_startup.bench_assign(options.scale),
        "command": lambda: bench_startup.bench_command(options.command_on),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=["load", "one", "log"])
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="where the data is kept between runs")
    parser.add_argument("--command-on", type=Path, help="a folder with the GloBox files; default: generated ones")
    options = parser.parse_args()
    for name in options.only:
        parts[name]()


if __name__ == "__main__":
    main()
