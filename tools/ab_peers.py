"""A workload's query on other engines, each in several plans. The benchmark takes an engine's fastest."""

import csv
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import shoal
from tools.ab_workload import Answer, Workload

Plans = Iterator[tuple[str, Callable[[], Answer]]]
_CORE_COUNT = os.cpu_count() or 1


def _answer(rows: Iterable[Sequence[Any]]) -> Answer:
    return {(row[0], row[1], row[2]): [float(value) for value in row[3:]] for row in rows}


def _sources(work: Workload) -> Iterator[tuple[str, dict[str, str]]]:
    """Patterns for each table's files: as generated, and as Shoal has sorted them."""
    yield "Parquet", {"events": f"{work.folder}/events/*.parquet", "assignments": f"{work.folder}/assignments.parquet"}
    with shoal.open_catalog(work.home, read_only=True) as catalog:
        ids = {name: catalog.snapshot().table(name).id for name in ("events", "assignments")}
    yield "Shoal's files", {name: f"{work.home}/data/{table_id}/*.parquet" for name, table_id in ids.items()}


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def queries(work: Workload, hint: str = "") -> dict[str, str]:
    chosen = f"(SELECT * FROM assignments WHERE experiment IN ({', '.join(map(_literal, work.experiments))}))"
    figures = ", ".join(f"avg({name}), var_samp({name})" for name in work.totals)
    rollup = (
        f"SELECT experiment, grp, platform, count(*), {figures}, sum(clicks) / sum(views) FROM users GROUP BY 1, 2, 3"
    )
    sums = ", ".join(f"coalesce(sum({name}), 0) AS {name}" for name in work.totals)
    on = "a.uid = e.uid AND e.day >= a.first_day"
    plans = {
        "outer join, then totals": f"""
            WITH users AS (
                SELECT experiment, grp, platform, {sums} FROM {chosen} a LEFT JOIN events e ON {on}
                GROUP BY a.uid, experiment, grp, platform)
            {rollup}""",
        "totals, then outer join": f"""
            WITH totals AS (
                SELECT {hint} a.uid AS uid, experiment AS own, {sums} FROM events e JOIN {chosen} a ON {on}
                GROUP BY 1, 2
            ), users AS (
                SELECT experiment, grp, platform, {", ".join(f"coalesce({name}, 0) AS {name}" for name in work.totals)}
                FROM {chosen} a LEFT JOIN totals t ON a.uid = t.uid AND a.experiment = t.own)
            {rollup}""",
    }
    return dict(reversed(plans.items()))  # the one that is usually faster first, so that the other runs only once


def duckdb_plans(work: Workload) -> Plans:
    import duckdb

    for source, patterns in _sources(work):
        with duckdb.connect() as connection:
            connection.execute("SET enable_progress_bar = false")
            for name, pattern in patterns.items():
                connection.execute(f"CREATE TABLE {name} AS SELECT * FROM read_parquet({_literal(pattern)})")
            for plan, sql in queries(work).items():
                yield (
                    f"own tables from {source}, {plan}",
                    partial(lambda q: _answer(connection.execute(q).fetchall()), sql),
                )


def polars_plans(work: Workload) -> Plans:
    import polars as pl

    for source, patterns in _sources(work):
        events, assignments = (pl.scan_parquet(pattern) for pattern in patterns.values())
        chosen = assignments.filter(pl.col("experiment").is_in(list(work.experiments)))
        keys = ["uid"] if len(work.experiments) == 1 else ["uid", "experiment"]
        counted = events.join(chosen.select(*keys, "first_day"), on="uid").filter(pl.col("day") >= pl.col("first_day"))
        users = chosen.join(counted.group_by(keys).agg(pl.col(work.totals).sum()), on=keys, how="left").fill_null(0)
        figures = [each for n in work.totals for each in (pl.mean(n).alias(f"m{n}"), pl.var(n).alias(f"v{n}"))]
        ratio = (pl.sum("clicks") / pl.sum("views")).alias("ratio")
        query = users.group_by("experiment", "grp", "platform").agg(pl.len(), *figures, ratio)
        yield f"streaming from {source}", partial(lambda q: _answer(q.collect(engine="streaming").rows()), query)


def chdb_plans(work: Workload) -> Plans:
    from chdb import session

    def run(sql: str) -> Answer:
        return _answer(csv.reader(connection.query(sql, "CSV").data().splitlines()))

    with tempfile.TemporaryDirectory(dir=work.folder) as folder, session.Session(folder) as connection:
        connection.query("SET prefer_column_name_to_alias = 1, schema_inference_make_columns_nullable = 0")
        for name, pattern in next(_sources(work))[1].items():
            order = "uid" if name == "events" else "(experiment, uid)"
            rows = f"SELECT * FROM file({_literal(pattern)}, Parquet)"
            connection.query(f"CREATE TABLE {name} ENGINE = MergeTree ORDER BY {order} AS {rows}")
            connection.query(f"OPTIMIZE TABLE {name} FINAL")
        yield from ((f"MergeTree, {plan}", partial(run, sql)) for plan, sql in queries(work).items())


def spark_plans(work: Workload, *, is_bucketed: bool = False) -> Plans:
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
        "spark.sql.warehouse.dir": str(work.folder / "spark"),
    }
    spark = SparkSession.builder.config(map=settings).getOrCreate()

    def run(sql: str) -> Answer:
        return _answer(spark.sql(sql).collect())

    try:
        for name, path in (("events", "events"), ("assignments", "assignments.parquet")):
            frame = spark.read.parquet(str(work.folder / path))
            if is_bucketed:
                writer = (
                    frame.repartition(16, "uid")
                    .write.mode("overwrite")
                    .option("path", str(work.folder / "spark" / name))
                )
                writer.bucketBy(16, "uid").sortBy("uid").saveAsTable(name)
            else:
                frame.createOrReplaceTempView(name)
        hint = "/*+ BROADCAST(a) */" if len(work.experiments) == 1 and not is_bucketed else ""
        for plan, sql in queries(work, hint).items():
            yield plan, partial(run, sql)
    finally:
        spark.stop()


PEERS: dict[str, Callable[[Workload], Plans]] = {
    "Spark": spark_plans,
    "Spark-bucketed": partial(spark_plans, is_bucketed=True),
    "DuckDB": duckdb_plans,
    "Polars": polars_plans,
    "chDB": chdb_plans,
}
