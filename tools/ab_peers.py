"""A workload's query on other engines, each in several plans. The benchmark takes an engine's fastest."""

import csv
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import shoal
from shoal.expressions.duckdb_pool import literal
from tools.ab_workload import Answer, AnyWorkload, Workload

Plans = Iterator[tuple[str, Callable[[], Answer]]]
_CORE_COUNT = os.cpu_count() or 1


def _sources(work: AnyWorkload) -> Iterator[tuple[str, dict[str, str]]]:
    """Patterns for each table's files: as generated, and as Shoal has sorted them."""
    yield "Parquet", work.patterns
    with shoal.open_catalog(work.home, read_only=True) as catalog:
        ids = {name: catalog.snapshot().table(name).id for name in work.patterns}
    yield "Shoal's files", {name: f"{work.home}/data/{table_id}/*.parquet" for name, table_id in ids.items()}


def duckdb_plans(work: AnyWorkload, *, has_tables: bool = True) -> Plans:
    import duckdb

    for source, patterns in _sources(work) if has_tables else [("the files", work.patterns)]:
        with duckdb.connect() as connection:
            connection.execute("SET enable_progress_bar = false")
            for name, pattern in patterns.items():
                connection.execute(f"CREATE {'TABLE' if has_tables else 'VIEW'} {name} AS FROM {literal(pattern)}")
            for plan, sql in work.queries().items():
                title = f"{'own tables ' if has_tables else ''}from {source}, {plan}"
                yield title, partial(lambda q: work.answer(connection.execute(q).fetchall()), sql)


def polars_plans(work: AnyWorkload, *, has_tables: bool = True) -> Plans:
    import polars as pl

    def scan(pattern: str) -> Any:
        is_text = pattern.endswith(".csv")
        return (
            pl.scan_csv(pattern, schema_overrides={"ts": pl.Datetime("ms"), "amount": pl.Float64})
            if is_text
            else pl.scan_parquet(pattern)
        )

    for source, patterns in _sources(work) if has_tables else [("the files", work.patterns)]:
        query = work.polars_query({name: scan(pattern) for name, pattern in patterns.items()})
        yield f"streaming from {source}", partial(lambda q: work.answer(q.collect(engine="streaming").rows()), query)


def chdb_plans(work: AnyWorkload) -> Plans:
    from chdb import session

    def run(sql: str) -> Answer:
        return work.answer(csv.reader(connection.query(sql, "CSV").data().splitlines()))

    with tempfile.TemporaryDirectory(dir=work.folder) as folder, session.Session(folder) as connection:
        connection.query("SET prefer_column_name_to_alias = 1, schema_inference_make_columns_nullable = 0")
        for name, pattern in next(_sources(work))[1].items():
            order = "uid" if name == "events" else "(experiment, uid)"
            rows = f"SELECT * FROM file({literal(pattern)}, Parquet)"
            connection.query(f"CREATE TABLE {name} ENGINE = MergeTree ORDER BY {order} AS {rows}")
            connection.query(f"OPTIMIZE TABLE {name} FINAL")
        yield from ((f"MergeTree, {plan}", partial(run, sql)) for plan, sql in work.queries().items())


def spark_plans(work: AnyWorkload, *, is_bucketed: bool = False) -> Plans:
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
        return work.answer(spark.sql(sql).collect())

    try:
        for name, pattern in work.patterns.items():
            frame = spark.read.parquet(pattern)
            key = frame.columns[0]
            if is_bucketed:
                writer = (
                    frame.repartition(16, key).write.mode("overwrite").option("path", str(work.folder / "spark" / name))
                )
                writer.bucketBy(16, key).sortBy(key).saveAsTable(name)
            else:
                frame.createOrReplaceTempView(name)
        has_many = isinstance(work, Workload) and len(work.experiments) > 1
        hint = "" if has_many or is_bucketed else "/*+ BROADCAST(a) */"
        for plan, sql in work.queries(hint).items():
            yield plan, partial(run, sql)
    finally:
        spark.stop()


PEERS: dict[str, Callable[[AnyWorkload], Plans]] = {
    "Spark": spark_plans,
    "Spark-bucketed": partial(spark_plans, is_bucketed=True),
    "DuckDB": duckdb_plans,
    "Polars": polars_plans,
    "chDB": chdb_plans,
}
PEERS_ON_FILES: dict[str, Callable[[AnyWorkload], Plans]] = {
    "DuckDB": partial(duckdb_plans, has_tables=False),
    "Polars": partial(polars_plans, has_tables=False),
}
