"""The `ab-large` query on other engines, each in several plans. The benchmark takes an engine's fastest."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tools.ab_workload import TOTALS, Answer

Plans = Iterator[tuple[str, Callable[[], Answer]]]
_CORE_COUNT = os.cpu_count() or 1


def _answer(rows: Iterable[Sequence[Any]]) -> Answer:
    return {(row[0], row[1], row[2]): [float(value) for value in row[3:]] for row in rows}


def _queries(experiments: Sequence[str], hint: str = "") -> dict[str, str]:
    chosen = f"(SELECT * FROM assignments WHERE experiment IN ({', '.join(map(repr, experiments))}))"
    figures = ", ".join(f"avg({name}), var_samp({name})" for name in TOTALS)
    rollup = (
        f"SELECT experiment, grp, platform, count(*), {figures}, sum(clicks) / sum(views) FROM users GROUP BY 1, 2, 3"
    )
    sums = ", ".join(f"coalesce(sum({name}), 0) AS {name}" for name in TOTALS)
    on = "a.uid = e.uid AND e.day >= a.first_day"
    return {
        "outer join, then totals": f"""
            WITH users AS (
                SELECT experiment, grp, platform, {sums} FROM {chosen} a LEFT JOIN events e ON {on}
                GROUP BY a.uid, experiment, grp, platform)
            {rollup}""",
        "totals, then outer join": f"""
            WITH totals AS (
                SELECT {hint} a.uid, experiment AS own, {sums} FROM events e JOIN {chosen} a ON {on} GROUP BY 1, 2
            ), users AS (
                SELECT experiment, grp, platform, {", ".join(f"coalesce({name}, 0) AS {name}" for name in TOTALS)}
                FROM {chosen} a LEFT JOIN totals t ON a.uid = t.uid AND a.experiment = t.own)
            {rollup}""",
    }


def duckdb_plans(folder: Path, experiments: Sequence[str]) -> Plans:
    import duckdb

    for kind, storage in (("VIEW", "Parquet"), ("TABLE", "own tables")):
        with duckdb.connect() as connection:
            for name, pattern in (("events", "events/*.parquet"), ("assignments", "assignments.parquet")):
                path = str(folder / pattern).replace("'", "''")
                connection.execute(f"CREATE {kind} {name} AS SELECT * FROM read_parquet('{path}')")
            for plan, sql in _queries(experiments).items():
                yield f"{storage}, {plan}", partial(lambda sql: _answer(connection.execute(sql).fetchall()), sql)


def polars_plans(folder: Path, experiments: Sequence[str]) -> Plans:
    import polars as pl

    events = pl.scan_parquet(folder / "events/*.parquet")
    chosen = pl.scan_parquet(folder / "assignments.parquet").filter(pl.col("experiment").is_in(list(experiments)))
    keys = ["uid"] if len(experiments) == 1 else ["uid", "experiment"]
    counted = events.join(chosen.select(*keys, "first_day"), on="uid").filter(pl.col("day") >= pl.col("first_day"))
    users = chosen.join(counted.group_by(keys).agg(pl.col(TOTALS).sum()), on=keys, how="left").fill_null(0)
    figures = [each for name in TOTALS for each in (pl.mean(name).alias(f"m{name}"), pl.var(name).alias(f"v{name}"))]
    ratio = (pl.sum("clicks") / pl.sum("views")).alias("ratio")
    query = users.group_by("experiment", "grp", "platform").agg(pl.len(), *figures, ratio)
    yield "streaming", lambda: _answer(query.collect(engine="streaming").rows())
    yield "in memory", lambda: _answer(query.collect(engine="in-memory").rows())


def spark_plans(folder: Path, experiments: Sequence[str], *, is_bucketed: bool = False) -> Plans:
    """Bucketing is Spark's own kind of colocation: it first rewrites both tables, and then joins without a shuffle."""
    from pyspark.sql import SparkSession

    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    settings = {
        "spark.master": f"local[{_CORE_COUNT}]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": "12g",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "ERROR",
        "spark.sql.shuffle.partitions": str(8 * _CORE_COUNT),
        "spark.sql.join.preferSortMergeJoin": "false",
        "spark.sql.legacy.bucketedTableScan.outputOrdering": "true",
        "spark.sql.warehouse.dir": str(folder / "spark"),
    }
    spark = SparkSession.builder.config(map=settings).getOrCreate()

    def run(sql: str) -> Answer:
        return _answer(spark.sql(sql).collect())

    try:
        for name, path in (("events", "events"), ("assignments", "assignments.parquet")):
            frame = spark.read.parquet(str(folder / path))
            if is_bucketed:
                writer = (
                    frame.repartition(16, "uid").write.mode("overwrite").option("path", str(folder / "spark" / name))
                )
                writer.bucketBy(16, "uid").sortBy("uid").saveAsTable(name)
            else:
                frame.createOrReplaceTempView(name)
        hint = "/*+ BROADCAST(a) */" if len(experiments) == 1 and not is_bucketed else ""
        for plan, sql in _queries(experiments, hint).items():
            yield plan, partial(run, sql)
    finally:
        spark.stop()


PEERS: dict[str, Callable[[Path, Sequence[str]], Plans]] = {
    "Spark": spark_plans,
    "Spark-bucketed": partial(spark_plans, is_bucketed=True),
    "DuckDB": duckdb_plans,
    "Polars": polars_plans,
}
