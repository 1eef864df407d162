"""A real server: the rate of Stream Load, and 64 clients for a minute. python -m tools.bench_server"""

import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pymysql

import shoal
from shoal.drills.servers import Server
from tools.measure import median_seconds, memory_bytes, report, run_benchmarks, say, timed

CLIENT_COUNT = 64
_TABLE = """CREATE TABLE {} (uid BIGINT, day DATE, platform VARCHAR(16), views INT, revenue DOUBLE)
    AUTO PARTITION BY RANGE (date_trunc(day, 'day')) () DISTRIBUTED BY HASH(uid) BUCKETS 16"""
_QUERIES = (
    "SELECT count(*), sum(views) FROM mixed WHERE uid = {}",
    "SELECT platform, count(DISTINCT uid), avg(revenue) FROM mixed WHERE views > {} % 9 GROUP BY platform",
    "SELECT * FROM mixed WHERE uid > {} LIMIT 100",
)


def _write_csv(file: Path, row_count: int) -> Path:
    rng = np.random.default_rng(7)
    columns = {
        "uid": rng.integers(2**40, size=row_count),
        "day": np.datetime64("2026-01-01") + rng.integers(2, size=row_count),
        "platform": pa.array(["android", "ios", "tv", "web"]).take(rng.integers(4, size=row_count)),
        "views": rng.poisson(8, row_count),
        "revenue": rng.lognormal(2, 1, row_count).round(2),
    }
    pyarrow.csv.write_csv(pa.table(columns), file, pyarrow.csv.WriteOptions(quoting_style="none"))
    return file


def _stream(server: Server, table: str, file: Path) -> int:
    headers = {"format": "csv_with_names", "column_separator": ",", "Content-Length": str(file.stat().st_size)}
    with file.open("rb") as body:
        pieces = iter(lambda: body.read(1 << 20), b"")
        reply = server.endpoint.ask("PUT", f"/api/main/{table}/_stream_load", headers, pieces, seconds=900).content
    if reply["Status"] != "Success":
        raise SystemExit(reply["Message"])
    return int(reply["NumberLoadedRows"])


def bench_stream_load(folder: Path, scale: float) -> None:
    file = _write_csv(folder / "rows.csv", row_count := int(1e7 * scale))
    with shoal.open(folder / "embedded") as db:
        db.sql(_TABLE.format("t"))
        embedded = median_seconds(lambda: db.load("t", file, again=True))
    with Server(folder / "served") as server, ThreadPoolExecutor() as pool:
        server.connect().sql(_TABLE.format("t"))
        running, peak_bytes = pool.submit(median_seconds, lambda: _stream(server, "t", file)), 0
        while not running.done():
            peak_bytes = max(peak_bytes, memory_bytes("RssAnon", server.process.pid))
            time.sleep(0.05)
    ways = {"db.load": embedded, "Stream Load": running.result()}
    rows = [(way, round(s, 2), round(row_count / s), round(embedded / s, 2)) for way, s in ways.items()]
    title = f"{file.stat().st_size // 10**6} MB of CSV; the server peaked at {peak_bytes // 10**6} MB"
    report(title, ("way", "seconds", "rows/s", "of db.load's rate"), rows)


def _be_a_client(server: Server, file: Path, deadline: float, seed: int) -> tuple[int, list[float], list[float]]:
    """Any error ends the benchmark."""
    rng, row_count, queries, loads = random.Random(seed), 0, list[float](), list[float]()
    login = server.endpoint.password
    with pymysql.connect(host="127.0.0.1", port=server.mysql_port, user="root", password=login) as connection:
        while time.monotonic() < deadline:
            if rng.random() < 0.5:
                queries.append(timed(lambda: connection.query(rng.choice(_QUERIES).format(rng.randrange(2**40))))[0])
            else:
                seconds, loaded = timed(lambda: _stream(server, "mixed", file))
                row_count, loads = row_count + loaded, [*loads, seconds]
    return row_count, queries, loads


def bench_clients(folder: Path, scale: float) -> None:
    file, seconds = _write_csv(folder / "small.csv", 100), 60 * scale
    with Server(folder / "mixed") as server, ThreadPoolExecutor(CLIENT_COUNT) as pool:
        server.connect().sql(_TABLE.format("mixed"))
        first_count = _stream(server, "mixed", _write_csv(folder / "first.csv", 200_000))
        running = pool.map(partial(_be_a_client, server, file, time.monotonic() + seconds), range(CLIENT_COUNT))
        samples = []
        for _ in range(6):
            time.sleep(seconds / 6)
            samples.append(memory_bytes("RssAnon", server.process.pid) // 10**6)
            say(f"{samples[-1]} MB")
        counts, *timings = zip(*running, strict=True)
        if server.connect().sql("SELECT count(*) FROM mixed")[0][0].as_py() != first_count + sum(counts):
            raise SystemExit("The table does not have the acknowledged rows.")
        if complaints := [each for each in server.log.read_text().splitlines() if '"level": "info"' not in each]:
            raise SystemExit(complaints[0])
    flat = {
        kind: [s * 1000 for each in own for s in each] for kind, own in zip(("queries", "loads"), timings, strict=True)
    }
    rows = [(k, len(own), round(statistics.median(own)), round(np.percentile(own, 95))) for k, own in flat.items()]
    report(
        f"{CLIENT_COUNT} clients for {seconds:g} s, no error; MB {samples}",
        ("work", "count", "median ms", "p95 ms"),
        rows,
    )


def _in_scratch(benchmark: Callable[[Path, float], None], folder: Path, scale: float) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        benchmark(Path(scratch), scale)


if __name__ == "__main__":
    run_benchmarks(
        __doc__, {"stream": partial(_in_scratch, bench_stream_load), "clients": partial(_in_scratch, bench_clients)}
    )
