"""`ads`: what its batches cost beside DuckDB's, and what they leave for a query."""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import islice, product
from pathlib import Path

import duckdb
import pyarrow as pa

import shoal
from tools import ads_workload as ads

QUERIES = {
    "one sum": "SELECT sum(impressions) FROM {}",
    "by status": "SELECT status, count(*), sum(impressions), max(cost) FROM {} GROUP BY status",
    "by region, filtered": "SELECT region, sum(clicks), max(bid) FROM {} WHERE review = 1 GROUP BY region",
    "by account": "SELECT account_id, sum(budget) AS total FROM {} GROUP BY account_id ORDER BY total DESC LIMIT 10",
}
_UNCOMPACTED = "PROPERTIES ('disable_auto_compaction' = 'true')"


def _seconds(work: Callable[..., object], *arguments: object, **options: object) -> float:
    started = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - started


def _describe(what: str, seconds: list[float]) -> None:
    median_ms, mean_ms = statistics.median(seconds) * 1000, statistics.mean(seconds) * 1000
    print(f"{what}: {len(seconds)} batches, median {median_ms:.0f} ms, mean {mean_ms:.0f} ms", flush=True)


def _answer(rows: pa.Table) -> list[tuple[object, ...]]:
    return sorted(tuple(row.values()) for row in rows.to_pylist())


def _upsert_in_duckdb(folder: Path, options: argparse.Namespace) -> None:
    """Its time does not grow with the number of batches, so a few of them may stand for all."""
    with duckdb.connect(folder / "ads.duckdb") as peer:
        peer.execute("SET checkpoint_threshold = '4GB'")  # By default, it would write a checkpoint every batch or two.
        columns = ", ".join(map(" ".join, ads.COLUMNS.items()))
        peer.execute(f"CREATE TABLE ads ({columns}, PRIMARY KEY (account_id, id))")
        peer.register("given", ads.first_reader(options.rows))
        peer.execute("INSERT INTO ads SELECT * FROM given; CHECKPOINT")
        statements = (
            f"BEGIN; INSERT OR REPLACE INTO ads SELECT * EXCLUDE ({ads.DELETE_SIGN}) FROM given "
            f"WHERE {ads.DELETE_SIGN} = 0; DELETE FROM ads USING given WHERE {ads.DELETE_SIGN} = 1 "
            "AND ads.account_id = given.account_id AND ads.id = given.id; COMMIT"
        )
        seconds = []
        for batch in ads.batches(options.rows, options.peer_batches, options.batch_rows):
            peer.register("given", batch)
            seconds.append(_seconds(peer.execute, statements))
    _describe("DuckDB", seconds)


def _expected(options: argparse.Namespace) -> dict[str, list[tuple[object, ...]]]:
    """The answers, from a plain query over every version of every row."""
    columns = "account_id, id, status, review, region, bid, budget, impressions, clicks, cost"
    with duckdb.connect() as peer:
        peer.register("given", ads.first_reader(options.rows))
        peer.execute(f"CREATE TABLE versions AS SELECT {columns}, 0 AS version, 0 AS is_deleted FROM given")
        for number, batch in enumerate(ads.batches(options.rows, options.batches, options.batch_rows), 1):
            peer.register("given", batch)
            peer.execute(f"INSERT INTO versions SELECT {columns}, {number}, {ads.DELETE_SIGN} FROM given")
        peer.execute(
            "CREATE TABLE ads AS SELECT * FROM versions SEMI JOIN (SELECT id, max(version) AS version FROM versions "
            "GROUP BY id) USING (id, version) WHERE is_deleted = 0"
        )
        return {name: sorted(peer.execute(sql.format("ads")).fetchall()) for name, sql in QUERIES.items()}


def _compare_queries(db: shoal.Database, options: argparse.Namespace) -> None:
    db.sql(f"{ads.definition('plain', 'DUPLICATE')}; INSERT INTO plain SELECT * FROM ads")
    expected = _expected(options)
    for name, sql in QUERIES.items():
        times = {}
        for table in ("ads", "plain"):
            first = _seconds(db.sql, sql.format(table))
            if _answer(db.sql(sql.format(table))) != expected[name]:
                raise SystemExit(f"The answer on {table} differs from DuckDB's: {sql}")
            for _ in range(9):
                db.sql(sql.format(table))
            times[table] = first, statistics.median(_seconds(db.sql, sql.format(table)) for _ in range(9))
        (first, warm), (plain_first, plain_warm) = times.values()
        print(
            f"{name}: warm {warm * 1000:.0f} ms against {plain_warm * 1000:.0f} ms, {warm / plain_warm:.2f}x; "
            f"first {first * 1000:.0f} ms against {plain_first * 1000:.0f} ms",
            flush=True,
        )


def _compare_after_batches(db: shoal.Database, options: argparse.Namespace) -> None:
    """Each query is the first since a batch, so the cache has none of the live rows."""
    seconds = defaultdict(list)
    for batch in islice(ads.batches(options.rows, options.batches + 5, options.batch_rows), options.batches, None):
        db.load("ads", batch, again=True)
        for name, table in product(QUERIES, ("ads", "plain")):
            seconds[name, table].append(_seconds(db.sql, QUERIES[name].format(table)))
    for name in QUERIES:
        own, plain = (statistics.median(seconds[name, table]) for table in ("ads", "plain"))
        print(f"{name}, after another batch: {own * 1000:.0f} ms against {plain * 1000:.0f} ms, {own / plain:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--batches", type=int, default=200)
    parser.add_argument("--batch-rows", type=int, default=50_000)
    parser.add_argument("--peer-batches", type=int, default=5, help="for DuckDB; 0 leaves it out")
    parser.add_argument("--compact", action="store_true", help="leave compaction on, as it is by default")
    parser.add_argument("--no-queries", action="store_true")
    parser.add_argument("--keep", type=Path, help="a folder for the home, which is then not deleted")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        with shoal.open(options.keep or Path(folder, "home")) as db:
            db.sql(ads.definition("ads", "UNIQUE", "" if options.compact else _UNCOMPACTED))
            print(
                f"{options.rows:,} rows: {_seconds(db.load, 'ads', ads.first_reader(options.rows)):.0f} s", flush=True
            )
            batches = ads.batches(options.rows, options.batches, options.batch_rows)
            _describe("Shoal", [_seconds(db.load, "ads", batch, again=True) for batch in batches])
            if not options.no_queries:
                _compare_queries(db, options)
                _compare_after_batches(db, options)
        if options.peer_batches:
            _upsert_in_duckdb(Path(folder), options)


if __name__ == "__main__":
    main()
