"""SQL on `ab-large`, beside one DuckDB on the same Parquet files: python -m tools.bench_sql [--scale 0.1]."""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import shoal
from tools import ab_workload
from tools.ab_workload import Workload, clear_cache
from tools.bench_ab import prepare
from tools.measure import in_new_process, median_seconds, memory_bytes, report, say, timed

_POINT_COUNT = 300
_OTHERS = {
    "grouping sets with distinct users": """
        SELECT experiment, grp, platform, count(DISTINCT uid), count(*) FROM assignments
        GROUP BY GROUPING SETS ((experiment, grp, platform), (experiment, grp), (platform), ())""",
    "no rule: totals by day": "SELECT day, count(*), sum(views), avg(watch), sum(revenue) FROM events GROUP BY day",
    "no rule: a filter, by text": "SELECT platform, grp, count(*) FROM assignments WHERE grp <> 'A' GROUP BY 1, 2",
    "no rule: distinct of another column": "SELECT clicks, count(DISTINCT watch) FROM events GROUP BY clicks",
    "no rule: the largest ten": "SELECT uid, revenue FROM events ORDER BY revenue DESC LIMIT 10",
    "no rule: a join on other columns": """
        SELECT count(*), sum(n) FROM events JOIN (SELECT first_day, count(*) AS n FROM assignments GROUP BY 1) a
        ON day = first_day WHERE views > 12""",
}


def _sorted(rows: pa.Table) -> list[tuple[Any, ...]]:
    return sorted(zip(*(column.to_pylist() for column in rows.columns), strict=True), key=lambda row: str(row[:3]))


def time_query(work: Workload, sql: str, engine: str) -> tuple[float, int, list[tuple[Any, ...]]]:
    """The median, the anonymous memory before the first run, and the answer."""
    with ExitStack() as stack:
        db = stack.enter_context(shoal.open(work.home, read_only=True, cache_bytes=0 if engine == "cold" else None))
        run: Callable[[str], pa.Table] = db.sql
        if engine == "DuckDB":
            import duckdb

            connection = stack.enter_context(duckdb.connect())
            connection.execute("SET enable_progress_bar = false")
            for name in ("events", "assignments"):
                connection.read_parquet(
                    f"{work.home}/data/{db.catalog.snapshot().table(name).id}/*.parquet"
                ).create_view(name)

            def run(text: str) -> pa.Table:
                return connection.sql(text).to_arrow_table()

        run("SELECT 1")
        idle_bytes = memory_bytes("RssAnon")
        for _ in range(3 if engine == "warm" else 1):
            answer = run(sql)
        return median_seconds(lambda: run(sql), 7), idle_bytes, _sorted(answer)


def _agree(ours: list[tuple[Any, ...]], theirs: list[tuple[Any, ...]]) -> bool:
    pairs = [pair for rows in zip(ours, theirs, strict=False) for pair in zip(*rows, strict=True)]
    return len(ours) == len(theirs) and all(
        np.isclose(a, b, 1e-9) if isinstance(a, float) else a == b for a, b in pairs
    )


def bench_queries(work: Workload, only: str) -> None:
    joins = {
        f"A/B join: {plan}": sql for plan, sql in work._replace(experiments=work.experiments[:1]).queries().items()
    }
    rows = []
    for name, sql in (joins | _OTHERS).items():
        if only in name:
            say(name)
            clear_cache(work.home)
            runs = [in_new_process(time_query, work, sql, engine) for engine in ("DuckDB", "cold", "warm")]
            (theirs, _, expected), _ = runs[0]
            if not all(_agree(answer, expected) for (*_, answer), _ in runs):
                raise SystemExit(f"DuckDB and Shoal disagree on {name}.")
            times = [f"{seconds:.2f} ({theirs / seconds:.2f}x)" for (seconds, *_), _ in runs[1:]]
            rows.append(
                (name, f"{theirs:.2f}", *times, *(f"{(peak - idle) / 1e6:,.0f}" for (_, idle, _), peak in runs))
            )
    header = ("query", "DuckDB, s", "cold (speed-up)", "warm (speed-up)", "DuckDB, MB", "cold, MB", "warm, MB")
    report(f"SQL on {work.folder.name}", header, rows)


def time_points(folder: Path, partition_count: int) -> float:
    """Each query is for another partition, so most of the large table's files have not been opened before."""
    rng, hour = np.random.default_rng(0), np.timedelta64(1, "h")
    with tempfile.TemporaryDirectory(dir=folder) as home, shoal.open(home) as db:
        db.sql(
            f"""CREATE TABLE report (at DATETIME, account BIGINT, cost BIGINT SUM) AGGREGATE KEY(at, account)
            AUTO PARTITION BY RANGE (date_trunc(at, 'hour')) () DISTRIBUTED BY HASH(account) BUCKETS 2;
            INSERT INTO report SELECT hours_add('2024-01-01', number DIV 100), number % 100, 1
            FROM numbers("number" = "{100 * partition_count}")"""
        )
        times = []
        for _ in range(_POINT_COUNT):
            given = (np.datetime64("2024-01-01") + hour * rng.integers(partition_count)).item(), rng.integers(100)
            seconds, found = timed(lambda: db.sql("SELECT cost FROM report WHERE at = ? AND account = ?", given))  # noqa: B023
            if found["cost"].to_pylist() != [1]:
                raise SystemExit("A point query gave the wrong answer.")
            times.append(seconds)
    return statistics.median(times)


def bench_points(folder: Path) -> None:
    few, many = (in_new_process(time_points, folder, count)[0] for count in (10, 10_000))
    report(
        "A point query, in ms",
        ("10 partitions", "10,000", "ratio"),
        [(f"{few * 1e3:.2f}", f"{many * 1e3:.2f}", f"{many / few:.2f}x")],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="words from the names of the queries to run, or point")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="where the data is kept between runs")
    options = parser.parse_args()
    work = prepare(ab_workload.large(options.folder.resolve(), options.scale))
    if options.only != "point":
        bench_queries(work, options.only)
    if options.only in "point":
        bench_points(work.folder)


if __name__ == "__main__":
    main()
