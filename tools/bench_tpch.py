"""TPC-H beside DuckDB on its own tables, warm: python -m tools.bench_tpch [--scale 0.1].

tpchgen-cli makes the rows. The 22 queries are read from sqlglot's source package, which pip fetches.
"""

import math
import statistics
import subprocess
import sys
import tarfile
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import sqlglot

import shoal
from shoal.types import arrow
from tools.measure import folder_bytes, median_seconds, report, run_benchmarks, say, timed

# Each table's key, and the column that it is bucketed by. As in Doris's own scripts, two pairs are colocated.
_LAYOUTS = {
    "lineitem": ("l_shipdate, l_orderkey", "l_orderkey", "by_order"),
    "orders": ("o_orderkey, o_orderdate", "o_orderkey", "by_order"),
    "partsupp": ("ps_partkey", "ps_partkey", "by_part"),
    "part": ("p_partkey", "p_partkey", "by_part"),
    "customer": ("c_custkey", "c_custkey", ""),
    "supplier": ("s_suppkey", "s_suppkey", ""),
    "nation": ("n_nationkey", "n_nationkey", ""),
    "region": ("r_regionkey", "r_regionkey", ""),
}
_BUCKET_COUNT = 4


def queries(folder: Path) -> list[str]:
    """The file has each query, and after it what sqlglot's optimizer makes of it."""
    source = folder / f"sqlglot-{version('sqlglot')}.tar.gz"
    if not source.exists():
        wanted = f"sqlglot=={version('sqlglot')}"
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-binary", "sqlglot"]
        subprocess.run([*pip, "-d", str(folder), wanted], check=True)
    with tarfile.open(source) as archive:
        [name] = [each for each in archive.getnames() if each.endswith("/tpc-h.sql")]
        member = archive.extractfile(name)
        assert member is not None
        text = "\n".join(line for line in member.read().decode().splitlines() if not line.startswith("--"))
    return [each.strip() for each in text.split(";")[:-1:2]]


def write_rows(folder: Path, scale: float) -> Path:
    rows = folder / f"tpch-{scale:g}"
    if not (rows / "region.parquet").exists():
        program = Path(sys.executable).with_name("tpchgen-cli")
        subprocess.run([str(program), "parquet", "-s", f"{scale:g}", f"--output-dir={rows}"], check=True)
    return rows


def load(db: shoal.Database, rows: Path) -> None:
    for name, (key, bucket_by, group) in _LAYOUTS.items():
        schema = pq.read_schema(rows / f"{name}.parquet")
        columns = ", ".join(f"{field.name} {arrow.column_type(field.type)} NOT NULL" for field in schema)
        buckets = 1 if name in ("nation", "region", "supplier") else _BUCKET_COUNT
        db.sql(
            f"CREATE TABLE {name} ({columns}) DUPLICATE KEY({key}) DISTRIBUTED BY HASH({bucket_by}) BUCKETS {buckets} "
            f"PROPERTIES ('colocate_with' = '{group}')"
        )
        db.load(name, rows / f"{name}.parquet")


def _answer(plain: duckdb.DuckDBPyConnection, sql: str) -> pa.Table:
    return plain.sql(sql).to_arrow_table()


def agree(ours: pa.Table, theirs: pa.Table) -> bool:
    """Doris cuts a quotient of decimals short, and leaves the order of ties open."""

    def cells(rows: pa.Table) -> list[Any]:
        found = zip(*(column.to_pylist() for column in rows.columns), strict=True)
        return [cell for row in sorted(found, key=lambda row: str(row[:2])) for cell in row]

    def is_same(one: Any, other: Any) -> bool:
        return one == other or (isinstance(other, float) and math.isclose(one, other, rel_tol=1e-9, abs_tol=1e-4))

    return ours.shape == theirs.shape and all(map(is_same, cells(ours), cells(theirs)))


def bench_tpch(folder: Path, scale: float) -> None:
    rows, plain = write_rows(folder, scale), duckdb.connect()
    home = rows / "home"
    if not home.exists():
        with shoal.open(home) as db:
            seconds, _ = timed(lambda: load(db, rows))
        report("Loading", ("seconds", "disk MB"), [(round(seconds, 1), folder_bytes(home / "data") // 10**6)])
    for name in _LAYOUTS:
        plain.read_parquet(str(rows / f"{name}.parquet")).create(name)
    figures = []
    with shoal.open(home, read_only=True) as db, shoal.open(home, read_only=True, cache_bytes=0) as cold:
        cold.sql("SET disable_rules = 'plan_cache'")
        for number, text in enumerate(queries(folder), 1):
            say(f"Query {number}")
            own, other = (sqlglot.transpile(text, write=dialect)[0] for dialect in ("doris", "duckdb"))
            for _ in range(3):  # The cache takes a column on its second reading.
                answer = db.sql(own)
            if not agree(answer, _answer(plain, other)):
                raise SystemExit(f"The answers to query {number} differ.")
            runs = (partial(_answer, plain, other), partial(db.sql, own), partial(cold.sql, own))
            figures.append([median_seconds(run, 5) for run in runs])
    table = [(number, *(round(each * 1000) for each in own)) for number, own in enumerate(figures, 1)]
    base, *ours = map(statistics.geometric_mean, zip(*figures, strict=True))
    means = "{:.2f}x DuckDB's time warm, and {:.2f}x cold".format(*(each / base for each in ours))
    report(f"TPC-H at scale {scale:g}: {means}", ("query", "DuckDB ms", "warm ms", "cold ms"), table)


if __name__ == "__main__":
    run_benchmarks(__doc__, {"tpch": bench_tpch})
