"""Iceberg tables beside Shoal's own, and beside DuckDB on the same files: python -m tools.bench_lake [--only ab]."""

import statistics
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import sqlglot
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.transforms import DayTransform

import shoal
from shoal.lake.storage import Storage
from tools import bench_ab, bench_tpch, log_workload
from tools.ab_workload import Answer, clear_cache, require_same, warm_up
from tools.log_workload import LogWorkload
from tools.measure import folder_bytes, in_new_process, median_seconds, report, run_benchmarks, say, timed

RUN_COUNT, WARM_RUN_COUNT = 3, 9


def catalog_in(folder: Path) -> SqlCatalog:
    """The home beside it knows it as `lake`. Its tables are in the database `d`."""
    (warehouse := folder / "iceberg").mkdir(parents=True, exist_ok=True)
    catalog = SqlCatalog("default", uri=(uri := f"sqlite:///{warehouse}/catalog.db"), warehouse=f"file://{warehouse}")
    catalog.create_namespace_if_not_exists("d")
    with shoal.open(folder / "lake-home") as db:
        properties = f"'type' = 'iceberg', 'iceberg.catalog.type' = 'sql', 'uri' = '{uri}'"
        db.sql(f"CREATE CATALOG IF NOT EXISTS lake PROPERTIES ({properties})")
    return catalog


def write_table(catalog: SqlCatalog, name: str, files: Iterable[Path], *, is_by_day: bool = False) -> None:
    """Each file is one commit."""
    if catalog.table_exists(f"d.{name}"):
        return
    for at, rows in enumerate(map(pq.read_table, sorted(files))):
        if at == 0:
            table = catalog.create_table(f"d.{name}", rows.schema)
        if at == 0 and is_by_day:
            table.update_spec().add_field("ts", DayTransform(), "day").commit()
        table.append(rows.cast(table.schema().as_arrow()))


class LakeLog(LogWorkload):
    """`ab-log` as Iceberg tables, partitioned by day."""

    @property
    def home(self) -> Path:
        return self.folder / "lake-home"

    @property
    def patterns(self) -> dict[str, str]:
        return {name: f"{self.folder}/iceberg/d/{name}/data/*/*.parquet" for name in ("exposures", "events")}

    @property
    def sources(self) -> dict[str, str]:
        return {name: f"lake.d.{name}" for name in self.patterns}

    def generate(self) -> None:
        super().generate()
        for name in self.patterns:
            write_table(catalog_in(self.folder), name, self.folder.glob(f"{name}/*.parquet"), is_by_day=True)

    def load(self, db: shoal.Database, days: range | None = None) -> int:
        """There is no load step. This only tells another home where the tables are."""
        with shoal.open(self.home, read_only=True) as own:
            db.sql(own.sql("SHOW CREATE CATALOG lake")[1][0].as_py())
        return 0


def one_more_day(work: LakeLog) -> tuple[float, int, Answer]:
    """The seconds, and how many data files are opened. The table is set back by a day while the cache is filled."""
    warm_up(work)
    clear_cache(work.home)
    table = catalog_in(work.folder).load_table("d.events")
    with shoal.open(work.home, read_only=True) as db:
        table.manage_snapshots().set_current_snapshot(table.snapshots()[-2].snapshot_id).commit()
        try:
            for _ in range(3):
                work.query(db)
        finally:
            table.manage_snapshots().set_current_snapshot(table.snapshots()[-1].snapshot_id).commit()
        with mock.patch.object(Storage, "open", autospec=True, side_effect=Storage.open) as opening:
            seconds, answer = timed(lambda: work.query(db))
    return seconds, len({each.args[1] for each in opening.call_args_list if each.args[1].endswith(".parquet")}), answer


def bench_experiment(folder: Path, scale: float) -> None:
    own = bench_ab.prepare(log_workload.log(folder, scale))
    in_new_process((work := LakeLog(*own)).generate)
    (seconds, expected), _ = in_new_process(bench_ab.time_queries, own, 2 + WARM_RUN_COUNT)
    colocated = statistics.median(seconds[2:])
    (duckdb, _), duckdb_peak = in_new_process(bench_ab.time_peer, "DuckDB", work, True, expected)
    firsts = [in_new_process(bench_ab.time_queries, work, 1) for _ in range(RUN_COUNT)]
    first, first_peak = statistics.median(each[0][0][0] for each in firsts), max(peak for _, peak in firsts)
    (seconds, answer), peak = in_new_process(bench_ab.time_queries, work, 2 + WARM_RUN_COUNT)
    warm, cache_bytes = statistics.median(seconds[2:]), folder_bytes(work.home / "cache")
    (next_day, file_count, later), _ = in_new_process(one_more_day, work)
    for each in (answer, later):
        require_same(each, expected, "The lake")
    rows = [
        ("DuckDB on the same files", f"{duckdb:.3f}", "", duckdb_peak // 10**6),
        ("first run", f"{first:.3f}", f"{first / duckdb:.2f}x DuckDB", first_peak // 10**6),
        (f"second run, which caches {cache_bytes // 10**6} MB", f"{seconds[1]:.3f}", "", peak // 10**6),
        ("warm", f"{warm:.3f}", f"{warm / colocated:.2f}x colocated", ""),
        ("colocated tables, warm", f"{colocated:.3f}", "", ""),
        ("after one more day", f"{next_day:.3f}", f"data files opened: {file_count}", ""),
    ]
    report(f"{own.title}, on Iceberg", ("run", "seconds", "against", "peak MB"), rows)


def _time_tpch(folder: Path, rows: Path) -> list[list[float]]:
    figures = []
    with shoal.open(rows / "home", read_only=True) as own, shoal.open(rows / "lake-home", read_only=True) as lake:
        lake.sql("USE lake.d")
        for number, text in enumerate(bench_tpch.queries(folder), 1):
            say(f"Query {number}")
            runs = [partial(db.sql, sqlglot.transpile(text, write="doris")[0]) for db in (own, lake)]
            for _ in range(3):
                answers = [run() for run in runs]
            if not bench_tpch.agree(*answers):
                raise SystemExit(f"The answers to query {number} differ.")
            figures.append([median_seconds(run, 5) for run in runs])
    return figures


def bench_queries(folder: Path, scale: float) -> None:
    rows = bench_tpch.write_rows(folder, scale)
    if not (rows / "home").exists():
        with shoal.open(rows / "home") as db:
            bench_tpch.load(db, rows)
    catalog = catalog_in(rows)
    for path in rows.glob("*.parquet"):
        write_table(catalog, path.stem, [path])
    figures, peak = in_new_process(_time_tpch, folder, rows)
    own, lake = map(statistics.geometric_mean, zip(*figures, strict=True))
    table = [(number, *(round(each * 1000) for each in pair)) for number, pair in enumerate(figures, 1)]
    title = f"TPC-H at scale {scale:g}, warm: {lake / own:.2f}x on Iceberg, with a peak of {peak // 10**6} MB"
    report(title, ("query", "own tables, ms", "Iceberg, ms"), table)


def bench_planning(folder: Path, scale: float) -> None:
    file_count, per_commit = round(10_000 * scale), 100
    catalog = catalog_in(folder := folder / f"files-{file_count}")
    if not catalog.table_exists("d.t"):
        table: Any = catalog.create_table("d.t", pa.schema({"part": pa.int64(), "k": pa.int64(), "s": pa.string()}))
        table.update_spec().add_identity("part").commit()
        for start in range(0, file_count, per_commit):
            parts = range(start, start + per_commit)
            table.append(pa.table({"part": parts, "k": parts, "s": list(map(str, parts))}))
    with shoal.open(folder / "lake-home") as db:
        plan = partial(db.sql, "EXPLAIN SELECT count(s) FROM lake.d.t WHERE part < 5000 AND k > 4990")

        def uncached() -> float:
            db.sql("REFRESH CATALOG lake")
            return timed(plan)[0]

        plan()
        first, later = statistics.median(uncached() for _ in range(RUN_COUNT)), median_seconds(plan, WARM_RUN_COUNT)
    figures = f"{first * 1000:.0f}", f"{later * 1000:.1f}", f"{later / first:.3f}"
    report(f"Planning over {file_count:,} files", ("uncached, ms", "cached, ms", "ratio"), [figures])


if __name__ == "__main__":
    run_benchmarks(__doc__, {"ab": bench_experiment, "tpch": bench_queries, "planning": bench_planning})
