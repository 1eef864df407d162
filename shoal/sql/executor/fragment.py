"""One query on one DuckDB, as plain data, and running it: in this process or on a backend."""

import tempfile
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import duckdb
import pyarrow as pa

from shoal.editlog import disk
from shoal.editlog.errors import CancelledError, InputError
from shoal.expressions import batches, duckdb_pool, isolation
from shoal.expressions.dialect import fold_identifier
from shoal.expressions.feed import Feed, register_inputs
from shoal.expressions.functions import registry
from shoal.recovery.progress import Progress, silent
from shoal.recovery.store.location import Location
from shoal.scheduling.job import Job
from shoal.scheduling.threads import run_fragments
from shoal.sql.executor.source import TableSource
from shoal.sql.optimizer.direct_read import DirectScan
from shoal.sql.planner.plan import Virtual
from shoal.storage.format.reader import DataFile, check_column

_REPORT_SECONDS = 0.25
_MAX_SENT_BYTES = 1 << 20  # a larger result goes through a file, so that neither side has to hold it


@dataclass
class Step:
    rows: int = 0
    seconds: float = 0  # over all threads


FragmentInput = TableSource | DirectScan | Virtual


class QueryFragment(NamedTuple):
    sql: str
    sources: Mapping[str, FragmentInput]
    threads: int
    pool: duckdb_pool.Pool
    result_folder: Location | None = None  # for a backend
    is_isolated: bool = False


class Execution:
    def __init__(self, fragment: QueryFragment, job: Job, progress: Progress = silent) -> None:
        self._fragment, self._job, self._progress = fragment, job, progress
        self._threads = min(fragment.threads, job.threads)
        self.steps: dict[str, Step] = defaultdict(Step)  # by source
        self._lock = threading.Lock()
        self._errors = list[BaseException]()
        self._is_over = False
        self._row_count = sum(each.row_count for each in fragment.sources.values() if not isinstance(each, Virtual))

    @contextmanager
    def results(self) -> Iterator[pa.RecordBatchReader]:
        if self._fragment.is_isolated and isolation.children is not None:
            with self._isolated(isolation.children) as reader:
                yield pa.RecordBatchReader.from_batches(reader.schema, self._batches(reader))
            return
        with self._connected() as connection:
            reader = connection.sql(self._fragment.sql).to_arrow_reader(batches.VECTOR_ROWS)
            try:
                yield pa.RecordBatchReader.from_batches(reader.schema, self._batches(reader))
            finally:
                self._is_over = True
                connection.interrupt()
                reader.close()

    def table(self) -> pa.Table:
        with self._connected() as connection:
            return connection.sql(self._fragment.sql).to_arrow_table()

    def _batches(self, reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
        def checked(batch: pa.RecordBatch) -> pa.RecordBatch:
            self._job.give_way()
            return batch

        try:
            yield from batches.evened_out(map(checked, reader))
        except (duckdb.Error, OSError, pa.ArrowException) as error:
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> BaseException:
        self._job.check()
        if self._errors:
            return self._errors[0]
        if isinstance(error, duckdb.InterruptException):
            return KeyboardInterrupt()
        if isinstance(error, duckdb.OutOfMemoryException):
            return InputError("The query is past its memory limit. Narrow it down.")
        return InputError(f"The query failed: {duckdb_pool.reason(error)}")

    def _inputs(self) -> tuple[dict[str, Feed], dict[str, str], frozenset[str]]:
        """Returns what DuckDB is given: feeds and views by their names, and the files that the views read."""
        feeds, views, files = {}, {}, set[str]()
        for name, source in self._fragment.sources.items():
            if isinstance(source, DirectScan):
                self._check_files(name, source)
                views[name] = source.sql
                files.update(file.path for file in source.files)
            elif not isinstance(source, Virtual) and (sql := source.widening_sql(narrow := f"{name}_narrow")):
                feeds[narrow], views[name] = self._feed(name, source), sql
            else:
                feeds[name] = self._feed(name, source)
        return feeds, views, frozenset(files)

    @contextmanager
    def _isolated(self, children: isolation.Children) -> Iterator[pa.RecordBatchReader]:
        job = self._job
        feeds, views, files = self._inputs()
        with children.lending(job.resources.user, job.wait_aside, job.end_if_stalled) as child:
            job.step_back()
            try:
                with job.on_cancel(child.kill), job.metering(child.resident_bytes):
                    yield child.run(self._fragment.sql, feeds, views, files, job.check)
            except duckdb.Error as error:
                raise self._explained(error) from error

    @contextmanager
    def _connected(self) -> Iterator[duckdb.DuckDBPyConnection]:
        sql, pool = self._fragment.sql, self._fragment.pool
        if self._job.local_folder is not None:
            pool = duckdb_pool.pool_in(self._job.local_folder, pool.memory_bytes)
        feeds, views, files = self._inputs()
        try:
            with pool.connection(self._threads, files) as connection, ExitStack() as stack:
                registry.provide_udfs(connection, sql)
                register_inputs(connection, feeds, views, stack)
                if self._progress is not silent and files:
                    stack.enter_context(self._reporting(connection))
                stack.enter_context(self._job.on_cancel(connection.interrupt))
                stack.enter_context(self._job.metering(partial(duckdb_pool.memory_of, connection)))
                yield connection
        except duckdb.Error as error:
            raise self._explained(error) from error

    @contextmanager
    def _reporting(self, connection: duckdb.DuckDBPyConnection) -> Iterator[None]:
        """Feeds report their own progress. Of files that DuckDB reads itself, it has to be asked."""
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
        self._job.give_way()
        if self._is_over:
            raise CancelledError("No more rows are wanted.")

    def _check_files(self, name: str, scan: DirectScan) -> None:
        def check(file: DataFile) -> None:
            self._job.check()
            for column in scan.columns:
                check_column(file, column)

        started = time.perf_counter()
        for done, _ in enumerate(run_fragments(check, scan.files, self._threads), 1):
            self._progress("Checking files", done, len(scan.files))
        self.steps[name] = Step(scan.row_count, time.perf_counter() - started)

    def _feed(self, name: str, source: TableSource | Virtual) -> Feed:
        if isinstance(source, Virtual):
            schema = pa.schema(zip(map(fold_identifier, source.schema.names), source.schema.types, strict=True))

            def select(places: Sequence[int]) -> Iterator[pa.RecordBatch]:
                for rows in source.produce():
                    self._require_running()
                    yield from rows.rename_columns(schema.names).select(places).to_batches()

            return Feed(schema, source.row_count, select, self._errors.append)

        def meter(read: Callable[[], pa.RecordBatch | None]) -> pa.RecordBatch | None:
            self._require_running()
            started = time.perf_counter()
            rows = read()
            with self._lock:
                self.steps[name].rows += 0 if rows is None else len(rows)
                self.steps[name].seconds += time.perf_counter() - started
                read_count = sum(step.rows for step in self.steps.values())
            self._progress("Reading rows", read_count, max(self._row_count, read_count))
            return rows

        produce = partial(source.batches, job=self._job, threads=self._threads, meter=meter)
        return Feed(source.schema, source.row_count, produce, self._errors.append)


class FragmentResult(NamedTuple):
    content: pa.Table | tuple[Location, str]  # or a store that both sides reach, and a key in it
    steps: dict[str, Step]
    whole: Step

    def open(self) -> pa.RecordBatchReader:
        if isinstance(self.content, pa.Table):
            return self.content.to_reader()
        place, key = self.content
        return pa.ipc.open_stream(place.store.open(key))


def _first_batches(reader: pa.RecordBatchReader, most_bytes: int) -> tuple[list[pa.RecordBatch], bool]:
    """Also says whether those are all."""
    first, size_bytes = [], 0
    for batch in reader:
        first.append(batch)
        if (size_bytes := size_bytes + batch.get_total_buffer_size()) > most_bytes:
            return first, False
    return first, True


def run_fragment(fragment: QueryFragment, job: Job) -> FragmentResult:
    """On a backend. The rows go through a file if they are many."""
    assert fragment.result_folder is not None
    started = time.perf_counter()
    execution = Execution(fragment, job)
    with execution.results() as reader:
        first, is_whole = _first_batches(reader, _MAX_SENT_BYTES)
        content: pa.Table | tuple[Location, str] = pa.Table.from_batches(first, reader.schema)
        row_count = sum(map(len, first))
        if not is_whole:
            content, row_count = (fragment.result_folder, f"{uuid.uuid4().hex}.arrow"), 0
            with disk.writing(job.local_folder), tempfile.TemporaryFile(dir=job.local_folder) as file:
                with pa.ipc.new_stream(file, reader.schema) as writer:
                    for batch in chain(first, reader):
                        writer.write_batch(batch)
                        row_count += len(batch)
                file.seek(0)
                fragment.result_folder.store.put(content[1], file)
    return FragmentResult(content, dict(execution.steps), Step(row_count, time.perf_counter() - started))


class OpenFragment:
    """A fragment that runs here. A small result is computed at once, and a large one as its rows are taken."""

    def __init__(self, fragment: QueryFragment, job: Job) -> None:
        started = time.perf_counter()
        self.execution = Execution(fragment, job)
        with ExitStack() as stack:
            reader = stack.enter_context(self.execution.results())
            first, is_whole = _first_batches(reader, batches.BATCH_BYTES)
            self.rows: Iterator[pa.RecordBatch] = iter(first) if is_whole else chain(first, reader)
            self.close = (ExitStack() if is_whole else stack.pop_all()).close
        self.seconds = time.perf_counter() - started
