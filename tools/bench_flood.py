"""An urgent query on a server to which 32 clients send the worst that they can: python -m tools.bench_flood"""

import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pymysql

from shoal.drills.servers import Server
from tools import worst_queries
from tools.measure import MemoryCap, report, run_benchmarks, timed

_CLIENT_COUNT, _SECONDS = 32, 300
_LIMIT_BYTES = 1_500_000_000
_PASSWORD = "only on loopback"
_URGENT = "SELECT n % 10, count(DISTINCT uid), sum(n) FROM a GROUP BY 1"


def _connect(port: int, user: str) -> "pymysql.Connection[pymysql.cursors.SSCursor]":
    return pymysql.connect(
        host="127.0.0.1",
        port=port,
        user=user,
        password=_PASSWORD,
        database="main",
        cursorclass=pymysql.cursors.SSCursor,
    )


def _send_worst(port: int, number: int, deadline: float) -> Counter[str]:
    """It asks for P1, and stops reading a long result."""
    rng, outcomes = random.Random(number), Counter[str]()
    while time.time() < deadline:
        connection = _connect(port, f"flooder{number % 4}")
        try:
            cursor = connection.cursor()
            cursor.execute("SET priority = 'P1', query_timeout = 20")
            cursor.execute(rng.choice([*worst_queries.LARGE.values(), *worst_queries.ENDLESS.values()]))
            is_whole = len(cursor.fetchmany(1000)) < 1000
            outcomes["answered" if is_whole else "stalled"] += 1
            time.sleep(0 if is_whole else 10)
        except pymysql.MySQLError as error:
            outcomes["failed unexpectedly" if "unexpectedly" in str(error) else "refused"] += 1
        finally:
            if result := getattr(connection, "_result", None):
                result.unbuffered_active = False  # or PyMySQL would read it to its end
            connection.close()
    return outcomes


def _flood(port: int, deadline: float) -> Counter[str]:
    os.nice(19)  # real clients have cores of their own
    with ThreadPoolExecutor(_CLIENT_COUNT) as pool:
        return sum(pool.map(lambda number: _send_worst(port, number, deadline), range(_CLIENT_COUNT)), Counter())


def _urgent_ms(port: int, seconds: float) -> list[float]:
    """The median and the 95th percentile."""
    times, deadline = [], time.time() + seconds
    with closing(_connect(port, "urgent")) as connection, connection.cursor() as cursor:
        while time.time() < deadline:
            times.append(timed(lambda: (cursor.execute(_URGENT), cursor.fetchall()))[0])
            time.sleep(0.25)
    return [round(each * 1000, 1) for each in np.percentile(times, [50, 95]).tolist()]


def bench_flood(folder: Path, scale: float) -> None:
    options = "--memory", f"{_LIMIT_BYTES // 10**6}MB", "--query-memory", "200MB"
    with tempfile.TemporaryDirectory(dir=folder) as own, Server(Path(own, "home"), *options) as server:
        root, port = server.connect(), server.mysql_port
        root.sql(worst_queries.TABLES)
        for user in ("urgent", *(f"flooder{number}" for number in range(4))):
            root.sql(f"CREATE USER {user} IDENTIFIED BY '{_PASSWORD}'; GRANT READ ON main.* TO {user}")
        root.sql("SET PROPERTY FOR urgent 'priority' = 'P1'")
        _urgent_ms(port, 2)
        idle = _urgent_ms(port, _SECONDS * scale / 10 + 5)
        with (
            MemoryCap(server.process, 2 * _LIMIT_BYTES) as cap,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            outcomes = pool.submit(_flood, port, time.time() + _SECONDS * scale)
            flooded = _urgent_ms(port, _SECONDS * scale)
            title = f"The others' statements: {dict(outcomes.result())}"
    header = "idle p50 ms", "idle p95 ms", "flooded p50 ms", "flooded p95 ms", "peak MB", "limit MB"
    report(title, header, [(*idle, *flooded, cap.peak_bytes // 10**6, _LIMIT_BYTES // 10**6)])


if __name__ == "__main__":
    run_benchmarks(__doc__, {"flood": bench_flood})
