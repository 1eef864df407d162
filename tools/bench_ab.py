"""`ab-large` on Shoal and its peers: python -m tools.bench_ab [--scale 0.1] [--peers DuckDB Polars]."""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

import shoal
from tools import ab_workload
from tools.ab_peers import PEERS
from tools.ab_workload import EXPERIMENTS, FIRST_DAY, TOTALS, Answer
from tools.measure import folder_bytes, in_new_process, median_seconds, report, say, timed

RUN_COUNT = 3


def _warm_up(folder: Path) -> None:
    """Imports and compiles, on other data."""
    with tempfile.TemporaryDirectory(dir=folder) as home, shoal.open(home) as db:
        ab_workload.load(db, folder / "tiny")
        ab_workload.query(db, EXPERIMENTS[:1])


def time_load(folder: Path) -> tuple[float, int]:
    _warm_up(folder)
    shutil.rmtree(folder / "home", ignore_errors=True)
    with shoal.open(folder / "home") as db:
        return timed(lambda: ab_workload.load(db, folder))


def time_cold_query(folder: Path, experiments: tuple[str, ...]) -> tuple[float, Answer]:
    _warm_up(folder)
    with shoal.open(folder / "home", read_only=True) as db:
        return timed(lambda: ab_workload.query(db, experiments))


def time_three_rows(folder: Path, home: Path, seed: int) -> float:
    """From opening the home to closing it. The three users are new, so the dictionary is searched and grows."""
    _warm_up(folder)
    columns = {name: pa.array([1] * 3, pa.float64() if name == "revenue" else pa.int32()) for name in TOTALS}
    rows = pa.table({"uid": np.random.default_rng(seed).integers(0, 2**40, 3), "day": np.full(3, FIRST_DAY)} | columns)

    def load(source: pa.Table) -> None:
        with shoal.open(home) as db:
            db.load("events", source, bucket_by="uid", colocate_with="users", partition_by="day")

    if not home.exists():
        load(rows[:0])
    return timed(lambda: load(rows))[0]


def require_same(answer: Answer, expected: Answer, who: str) -> None:
    if answer.keys() != expected.keys() or not all(np.allclose(answer[k], expected[k], 1e-9, 0) for k in expected):
        raise SystemExit(f"{who} and Shoal disagree.")


def time_peer(name: str, folder: Path, experiments: tuple[str, ...], expected: Answer) -> tuple[float, str]:
    """Each plan's first run warms it, and its answer is checked. Plans far behind are not run again."""
    results: list[tuple[float, str]] = []
    for plan, run in PEERS[name](folder, experiments):
        seconds, answer = timed(run)
        require_same(answer, expected, f"{name} ({plan})")
        if not results or seconds < 2 * min(results)[0]:
            seconds = median_seconds(run, RUN_COUNT)
        say(f"  {name}, {plan}: {seconds:.2f} s")
        results.append((seconds, plan))
    return min(results)


def bench_load(folder: Path) -> None:
    say("Loading")
    runs = [in_new_process(time_load, folder) for _ in range(RUN_COUNT)]
    seconds, row_count = statistics.median_low(result for result, _ in runs)
    rows = [
        ("rows", f"{row_count:,}"),
        ("seconds", f"{seconds:.2f}"),
        ("million rows a second", f"{row_count / seconds / 1e6:.2f}"),
        ("peak memory, MB", f"{max(peak for _, peak in runs) / 1e6:,.0f}"),
        ("on disk, MB", f"{folder_bytes(folder / 'home') / 1e6:,.0f}"),
    ]
    report("Loading ab-large from Parquet", ("measure", "value"), rows)


def bench_query(folder: Path, experiments: tuple[str, ...], peers: list[str]) -> None:
    say(f"Querying {len(experiments)} of the experiments")
    runs = [in_new_process(time_cold_query, folder, experiments) for _ in range(RUN_COUNT)]
    cold, expected = statistics.median(seconds for (seconds, _), _ in runs), runs[0][0][1]
    rows = [("Shoal, cold", f"{cold:.3f}", "", f"{max(peak for _, peak in runs) / 1e6:,.0f}")]
    for name in peers:
        (seconds, plan), peak_bytes = in_new_process(time_peer, name, folder, experiments, expected)
        memory = "" if name.startswith("Spark") else f"{peak_bytes / 1e6:,.0f}"  # Spark's is in its JVM
        rows.append((f"{name}: {plan}", f"{seconds:.3f}", f"{seconds / cold:.1f}x", memory))
    report(f"ab-large, {len(experiments)} of 8 experiments", ("engine", "seconds", "Shoal's lead", "peak MB"), rows)


def bench_three_rows(folder: Path) -> None:
    rows = []
    for name in ("home", "empty"):
        seconds = []
        for seed in range(5):
            shutil.rmtree(folder / "empty", ignore_errors=True)
            seconds.append(in_new_process(time_three_rows, folder, folder / name, seed)[0])
        rows.append(("ab-large" if name == "home" else "an empty table", f"{statistics.median(seconds) * 1000:.1f}"))
    report("Three more rows, from a new process", ("into", "milliseconds"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="where the data is kept between runs")
    options = parser.parse_args()
    folder = options.folder.resolve() / f"ab-large-{options.scale:g}"
    say("Generating")
    in_new_process(ab_workload.generate, folder, options.scale)
    ab_workload.generate(folder / "tiny", 0.002)
    bench_load(folder)
    bench_query(folder, EXPERIMENTS[:1], options.peers)
    bench_three_rows(folder)


if __name__ == "__main__":
    main()
