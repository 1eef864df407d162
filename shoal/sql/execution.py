"""Runs a plan. Rows stream from the scans, through the buckets' queries if there are any, into one last DuckDB."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import duckdb
import pyarrow as pa

from editlog.errors import InputError
from recovery.progress import Progress, silent
from shoal.backends.threads import run_fragments
from shoal.engine import Engine
from shoal.expressions import duck
from shoal.expressions.dialect import folded, for_duckdb
from shoal.sql import assignment, direct
from shoal.sql.feeds import Feed, ScanReader
from shoal.sql.plan import Exchange, Plan, Scan, Virtual
from shoal.storage.chunks import Chunk, cache_folders
from shoal.storage.file_reader import DataFile, check_column

_ROWS_PER_THREAD = 100_000  # fewer do not pay for starting one
_MIN_CACHED_ROWS = 500_000  # a look-up of a few rows should not fill the cache, or wait for it
_BATCH_ROWS = 1 << 17
_REPORT_SECONDS = 0.25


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
        fed = [scan for scan in plan.scans.values() if not scan.direct_columns]
        cache = engine.cache() if fed and self._row_count >= _MIN_CACHED_ROWS else None
        if cache is not None:
            tablets = (chunks for scan in fed for chunks in scan.chunks.values())
            cache.begin((scan.table.id for scan in fed), cache_folders(tablets))
        self._readers = {scan: ScanReader(scan, cache) for scan in fed}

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
        feeds: dict[str, Feed | str] = {name: self._virtual_feed(each) for name, each in plan.virtuals.items()}
        for scan in plan.scans.values():
            if scan not in in_buckets:
                feeds[scan.name] = self._checked_view(scan) if scan.direct_columns else self._scan_feed(scan, None)
        sql = for_duckdb(plan.query)
        try:
            feeds |= {exchange.name: self._exchange_feed(exchange) for exchange in plan.exchanges}
            with self._connected(sql, feeds, self.threads) as connection, self._reporting(connection):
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
    def _connected(
        self, sql: str, feeds: Mapping[str, Feed | str], threads: int
    ) -> Iterator[duckdb.DuckDBPyConnection]:
        with self._engine.instances.connection(threads) as connection:
            with self._lock:
                self._require_running()
                self._connections.add(connection)
            try:
                assignment.provide(connection, sql)
                for name, feed in feeds.items():
                    if isinstance(feed, str):
                        connection.execute(f"CREATE TEMP VIEW {name} AS {feed}")
                    else:
                        connection._register_arrow_source(name, feed)
                yield connection
            finally:
                with self._lock:
                    self._connections.remove(connection)
                for name, feed in feeds.items():
                    if isinstance(feed, str):
                        connection.execute(f"DROP VIEW IF EXISTS {name}")
                    else:
                        connection.unregister(name)

    @contextmanager
    def _reporting(self, connection: duckdb.DuckDBPyConnection) -> Iterator[None]:
        """Feeds report their own progress. Of files that DuckDB reads itself, it has to be asked."""
        if self._progress is silent or not any(scan.direct_columns for scan in self._plan.scans.values()):
            yield
            return
        is_done = threading.Event()

        def report() -> None:
            while not is_done.wait(_REPORT_SECONDS):
                if (percent := connection.query_progress()) >= 0:
                    self._progress("Reading rows", int(self._row_count * percent / 100), self._row_count)

        (reporter := threading.Thread(target=report)).start()
        try:
            yield
        finally:
            is_done.set()
            reporter.join()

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

    def _checked_view(self, scan: Scan) -> str:
        def check(file: DataFile) -> None:
            self._require_running()
            for column in scan.direct_columns.values():
                check_column(file, column)

        started, files = time.perf_counter(), direct.files_of(scan)
        for done, _ in enumerate(run_fragments(check, files, self.threads), 1):
            self._progress("Checking files", done, len(files))
        self.steps[scan.name] = Step(scan.row_count(), time.perf_counter() - started)
        return direct.view_sql(scan)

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
