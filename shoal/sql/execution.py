"""Runs a plan. Rows stream from the scans, through the buckets' queries if there are any, into one last DuckDB."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import duckdb
import pyarrow as pa

from editlog.errors import InputError
from recovery.progress import Progress
from shoal.backends.threads import run_fragments
from shoal.engine import Engine
from shoal.expressions import duck
from shoal.expressions.dialect import folded, for_duckdb
from shoal.sql import assignment
from shoal.sql.feeds import Feed, ScanReader
from shoal.sql.plan import Exchange, Plan, Scan, Virtual
from shoal.storage.chunks import Chunk, cache_folders

_ROWS_PER_THREAD = 100_000  # fewer do not pay for starting one
_MIN_CACHED_ROWS = 500_000  # a look-up of a few rows should not fill the cache, or wait for it
_BATCH_ROWS = 1 << 17


@dataclass
class Step:
    rows: int = 0
    seconds: float = 0  # over all threads


class Run:
    def __init__(self, engine: Engine, plan: Plan, progress: Progress) -> None:
        self._engine, self._plan, self._progress = engine, plan, progress
        self.steps: dict[str, Step] = defaultdict(Step)  # by the name of a scan or an exchange
        self._lock, self._errors = threading.Lock(), list[BaseException]()
        self._connections: set[duckdb.DuckDBPyConnection] = set()
        self._is_over = False
        self._row_count = sum(scan.row_count() for scan in plan.scans.values())
        other_count = sum(each.row_count or 0 for each in plan.virtuals.values())
        self.threads = min(engine.threads, (self._row_count + other_count) // _ROWS_PER_THREAD + 1)
        cache = engine.cache() if self._row_count >= _MIN_CACHED_ROWS else None
        if cache is not None:
            tablets = (chunks for scan in plan.scans.values() for chunks in scan.chunks.values())
            cache.begin((scan.table.id for scan in plan.scans.values()), cache_folders(tablets))
        self._readers = {scan: ScanReader(scan, cache) for scan in plan.scans.values()}

    @property
    def scanned_count(self) -> int:
        with self._lock:
            return sum(step.rows for name, step in self.steps.items() if name in self._plan.scans)

    def stop(self) -> None:
        """From any thread."""
        with self._lock:
            self._is_over = True
            for connection in self._connections:
                connection.interrupt()

    @contextmanager
    def results(self) -> Iterator[pa.RecordBatchReader]:
        plan = self._plan
        in_buckets = {scan for exchange in plan.exchanges for scan in exchange.scans}
        feeds = {name: self._virtual_feed(each) for name, each in plan.virtuals.items()}
        feeds |= {name: self._scan_feed(scan, None) for name, scan in plan.scans.items() if scan not in in_buckets}
        sql = for_duckdb(plan.query)
        try:
            feeds |= {exchange.name: self._exchange_feed(exchange) for exchange in plan.exchanges}
            with self._connected(sql, feeds, self.threads) as connection:
                reader = connection.sql(sql).to_arrow_reader(_BATCH_ROWS)
                schema = pa.schema(zip(plan.titles or reader.schema.names, reader.schema.types, strict=True))
                try:
                    yield pa.RecordBatchReader.from_batches(schema, self._batches(reader, schema))
                finally:
                    self.stop()
                    reader.close()
        except duckdb.Error as error:
            raise self._explained(error) from error

    def _batches(self, reader: pa.RecordBatchReader, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        try:
            for batch in reader:
                yield batch.rename_columns(schema.names)
        except (duckdb.Error, OSError, pa.ArrowException) as error:
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> BaseException:
        if self._errors and not isinstance(self._errors[0], duckdb.Error):
            return self._errors[0]
        error = self._errors[0] if self._errors and isinstance(self._errors[0], Exception) else error
        if isinstance(error, duckdb.InterruptException) or "INTERRUPT" in str(error)[:30].upper():
            return InputError("The statement was cancelled.") if self._is_over else KeyboardInterrupt()
        if isinstance(error, duckdb.BinderException) and self._plan.doubt:
            return self._plan.doubt
        return InputError(f"The query failed: {duck.reason(error)}")

    @contextmanager
    def _connected(self, sql: str, feeds: dict[str, Feed], threads: int) -> Iterator[duckdb.DuckDBPyConnection]:
        with self._engine.instances.connection(threads) as connection:
            with self._lock:
                self._require_running()
                self._connections.add(connection)
            try:
                assignment.provide(connection, sql)
                for name, feed in feeds.items():
                    connection._register_arrow_source(name, feed)
                yield connection
            finally:
                with self._lock:
                    self._connections.remove(connection)
                for name in feeds:
                    connection.unregister(name)

    def _require_running(self) -> None:
        if self._is_over:
            raise InputError("The statement was cancelled.")

    def _count(self, name: str, rows: pa.Table, started: float) -> pa.Table:
        with self._lock:
            self.steps[name].rows += len(rows)
            self.steps[name].seconds += time.perf_counter() - started
        read_count = self.scanned_count
        self._progress("Reading rows", read_count, max(self._row_count, read_count))
        return rows

    def _virtual_feed(self, virtual: Virtual) -> Feed:
        schema = pa.schema(zip(map(folded, virtual.schema.names), virtual.schema.types, strict=True))
        return Feed(
            schema, virtual.row_count, lambda at: (each.select(at) for each in virtual.produce()), self._errors.append
        )

    def _scan_feed(self, scan: Scan, bucket: int | None) -> Feed:
        reader = self._readers[scan]
        chunks = [c for own in scan.chunks.values() for c in own] if bucket is None else scan.chunks.get(bucket, [])

        def read(places: Sequence[int], chunk: Chunk) -> pa.Table:
            self._require_running()
            started = time.perf_counter()
            return self._count(scan.name, reader.read(chunk, places), started)

        def produce(places: Sequence[int]) -> Iterator[pa.Table]:
            return run_fragments(partial(read, places), chunks, self.threads if bucket is None else 1)

        return Feed(reader.schema, scan.row_count(bucket), produce, self._errors.append)

    def _exchange_feed(self, exchange: Exchange) -> Feed:
        sql = for_duckdb(exchange.query)

        def run(bucket: int) -> pa.Table:
            started, feeds = time.perf_counter(), {scan.name: self._scan_feed(scan, bucket) for scan in exchange.scans}
            with self._connected(sql, feeds, 1) as connection:
                rows = connection.sql(sql).to_arrow_table()
            return self._count(exchange.name, rows, started) if bucket >= 0 else rows

        def produce(places: Sequence[int]) -> Iterator[pa.Table]:
            return (rows.select(places) for rows in run_fragments(run, exchange.buckets, self.threads))

        return Feed(run(-1).schema, None, produce, self._errors.append)  # no bucket has that number, or any rows
