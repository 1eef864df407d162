"""Runs a plan. Rows stream from the scans, through the buckets' queries if there are any, into one last DuckDB."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import pyarrow as pa

from shoal.editlog.errors import UnavailableError
from shoal.engine import Engine
from shoal.recovery.paths import HomePaths
from shoal.recovery.progress import Progress
from shoal.recovery.store.location import Location
from shoal.recovery.store.scratch import Scratch
from shoal.scheduling.job import Job, Owner
from shoal.sql import long_planning
from shoal.sql.executor import direct_answer
from shoal.sql.executor.arrow_source import ScanReader, StoredSource
from shoal.sql.executor.fragment import (
    Execution,
    FragmentInput,
    FragmentResult,
    OpenFragment,
    QueryFragment,
    Step,
    run_fragment,
)
from shoal.sql.executor.lake_source import LakeSource
from shoal.sql.optimizer import direct_read
from shoal.sql.planner.plan import (
    LAKE_BUCKET_COUNT,
    MIN_CACHED_ROWS,
    DirectAnswer,
    Exchange,
    LakeScan,
    QueryPlan,
    Scan,
    Virtual,
)
from shoal.storage.scan.cached_columns import cache_folder
from shoal.types import arrow

_ROWS_PER_THREAD = 100_000  # Fewer rows than this do not pay for starting a thread.
_MIN_FRAGMENT_COUNT = 4  # so that one large bucket does not keep many small ones waiting


@contextmanager
def _shared_folder(paths: HomePaths, keys: list[str]) -> Iterator[Location]:
    """`keys` are of the results that have come through it by the end. A checkpoint deletes any others later."""
    if paths.bucket is None:
        with Scratch(paths.shared_scratch) as scratch:
            yield Location(f"file://{scratch.path}")
        return
    folder = paths.bucket.scratch_folder(time.time())
    try:
        yield folder
    finally:
        with suppress(UnavailableError):
            folder.store.delete(keys)


class QueryRun:
    def __init__(self, engine: Engine, plan: QueryPlan, job: Job, progress: Progress) -> None:
        self._pool = engine.instances
        self.plan = plan
        self._job = job
        self._progress = progress
        self._result_keys: list[str] = []
        self.steps: dict[str, Step] = defaultdict(Step)  # by the name of a scan or an exchange
        row_count = sum(scan.row_count() for scan in plan.table_scans.values())
        other_count = sum(each.row_count or 0 for each in plan.virtuals.values())
        self.threads = min(engine.threads, (row_count + other_count) // _ROWS_PER_THREAD + 1)
        is_repeated = any(scan.base for scan in plan.scans.values())  # a view is made for reports that run again
        is_costly = any(scan.table.is_costly for scan in plan.lakes.values())
        # Searches come again and again, and each reads a few rows from many row groups.
        is_searched = any(scan.search and scan.stored_count >= MIN_CACHED_ROWS for scan in plan.table_scans.values())
        is_worth_caching = is_repeated or is_costly or is_searched or row_count >= MIN_CACHED_ROWS
        cache = engine.cache() if plan.table_scans and is_worth_caching else None
        self.direct_scans = [scan for scan in plan.scans.values() if scan.is_direct]
        # Any backend may get such a scan, and each has its own cache.
        if self.direct_scans and cache is not None and job.dispatcher is None:
            cached = direct_read.worth_caching(self.direct_scans, cache)
            self.direct_scans = [scan for scan in self.direct_scans if scan not in cached]
        fed = [scan for scan in plan.scans.values() if scan not in self.direct_scans]
        if cache is not None:
            cache.begin([*(scan.table.id for scan in fed), *(scan.table.cache_id for scan in plan.lakes.values())])
            cache.use({cache_folder(file) for scan in fed for file in scan.files})
            for lake in plan.lakes.values():
                cache.use(map(lake.table.access(cache).folder, map(lake.table.files.__getitem__, lake.places)))
        if plan.scans:
            engine.compactor.note_query(scan.table.id for scan in plan.scans.values())
        self._cache = cache
        self._readers = {scan: ScanReader(scan, cache) for scan in fed if not plan.direct_answer}
        self._paths = engine.home.paths
        self._folder: Location | None = None  # for results that are too large for a backend to send
        self._open: set[OpenFragment] = set()
        self.has_run = self._is_over = False

    @property
    def scanned_count(self) -> int:
        return sum(step.rows for name, step in self.steps.copy().items() if name in self.plan.table_scans)

    @contextmanager
    def results(self) -> Iterator[pa.RecordBatchReader]:
        plan, self.has_run = self.plan, True
        if plan.direct_answer:
            yield self._titled(self._answer_directly(plan.direct_answer).to_reader())
            return
        if self._cache is not None:
            for scan in self.direct_scans:
                self._cache.note_wanted(scan.table.id, (each.cache_name for each in scan.used_columns.values()))
        in_buckets = {scan for exchange in self.plan.exchanges for scan in exchange.scans}
        scans = {name: self._source(scan, None) for name, scan in plan.scans.items() if scan not in in_buckets}
        shared_out = {exchange.lake for exchange in plan.exchanges}
        whole = (each for each in plan.lakes.values() if each not in shared_out)
        scans |= {each.name: self._lake_source(each, each.places.tolist()) for each in whole}
        with ExitStack() as stack:
            stack.callback(self._close_fragments)
            if self._job.dispatcher:
                self._folder = stack.enter_context(_shared_folder(self._paths, self._result_keys))
            sources = plan.virtuals | scans | {each.name: self._exchanged(each) for each in plan.exchanges}
            with long_planning.giving_way(self._job, is_long=plan.is_long):
                sql = plan.sql
            fragment = QueryFragment(sql, sources, self.threads, self._pool, is_isolated=plan.is_isolated)
            if self._job.dispatcher and scans and not plan.is_isolated:
                sent = fragment._replace(
                    threads=self.threads if self.threads == 1 else 1 << 10, result_folder=self._folder
                )
                outcome = self._job.dispatcher.anywhere(self._job, run_fragment, lambda: sent)
                self._count(outcome.steps)
                self._note_key(outcome)
                reader = outcome.open()
            else:
                execution = Execution(fragment, self._job, self._progress)
                stack.callback(self._count, execution.steps)
                reader = stack.enter_context(execution.results())
            yield self._titled(reader)

    def _answer_directly(self, wanted: DirectAnswer) -> pa.Table:
        started = time.perf_counter()
        arrays = direct_answer.answer(wanted, self._cache)
        self.steps[wanted.scan.name] = Step(wanted.scan.row_count(), time.perf_counter() - started)
        return pa.table(arrays, self.plan.titles)

    def _titled(self, reader: pa.RecordBatchReader) -> pa.RecordBatchReader:
        columns = zip(self.plan.titles, reader.schema.types, self.plan.types, strict=True)
        schema = pa.schema([arrow.field(*each) for each in columns])
        return pa.RecordBatchReader.from_batches(schema, (each.rename_columns(schema.names) for each in reader))

    def _note_key(self, outcome: FragmentResult) -> None:
        if isinstance(outcome.content, tuple):
            self._result_keys.append(outcome.content[1])

    def _count(self, steps: dict[str, Step]) -> None:
        for name, step in steps.copy().items():
            self.steps[name].rows += step.rows
            self.steps[name].seconds += step.seconds

    def _source(self, scan: Scan, buckets: Sequence[int] | None) -> FragmentInput:
        if scan in self.direct_scans:
            return direct_read.direct_scan(scan)
        if buckets is None:
            return StoredSource(self._readers[scan], [c for own in scan.chunks.values() for c in own], scan.row_count())
        chunks = [chunk for bucket in buckets for chunk in scan.chunks.get(bucket, [])]
        return StoredSource(self._readers[scan], chunks, sum(map(scan.row_count, buckets)))

    def _lake_source(self, scan: LakeScan, places: Sequence[int]) -> FragmentInput:
        return LakeSource(scan, places, self.plan.column_names, self._cache)

    def _shares(self, exchange: Exchange) -> list[Sequence[int]]:
        """The buckets of each fragment. Small ones share a fragment, since starting a query costs more than they do."""
        buckets = list(exchange.buckets)
        # A backend owns single buckets, and a slot means one user only within its bucket.
        if self._job.dispatcher or any(scan.has_slot_as_key for scan in exchange.scans):
            return [[bucket] for bucket in buckets]
        row_count = sum(scan.row_count() for scan in exchange.scans)
        fitting = _ROWS_PER_THREAD * len(buckets) // max(row_count, 1)
        size = max(min(fitting, len(buckets) // max(self.threads, _MIN_FRAGMENT_COUNT)), 1)
        return [buckets[start : start + size] for start in range(0, len(buckets), size)]

    def _exchanged(self, exchange: Exchange) -> Virtual:
        def fragment(buckets: Sequence[int], folder: Location | None) -> QueryFragment:
            sources = {scan.name: self._source(scan, buckets) for scan in exchange.scans}
            if lake := exchange.lake:
                sources[lake.name] = self._lake_source(lake, [at for each in buckets for at in lake.by_bucket[each]])
            return QueryFragment(exchange.sql, sources, 1, self._pool, folder)

        fragments = {buckets[0]: fragment(buckets, self._folder) for buckets in self._shares(exchange)}
        if (schema := exchange.schema) is None:
            schema = exchange.schema = Execution(fragment([], None), self._job).table().schema
        if self._job.dispatcher is None:
            return Virtual(schema, None, partial(self._rows_here, exchange, list(fragments.values())))

        def report(done: int) -> None:
            self._progress("Reading buckets", done, len(fragments))

        outcomes = list(self._job.by_bucket(run_fragment, fragments, _owner(exchange), report))
        for outcome in outcomes:
            self._count(outcome.steps | {exchange.name: outcome.whole})
            self._note_key(outcome)
        return Virtual(schema, None, partial(_tables, outcomes))

    def _rows_here(self, exchange: Exchange, fragments: Sequence[QueryFragment]) -> Iterator[pa.Table]:
        def start(fragment: QueryFragment, job: Job) -> OpenFragment:
            self._open.add(started := OpenFragment(fragment, job))
            if self._is_over:
                started.close()
            return started

        for done, each in enumerate(self._job.here(start, fragments, self.threads), 1):
            self.steps[exchange.name].seconds += each.seconds
            for batch in each.rows:
                self.steps[exchange.name].rows += len(batch)
                yield pa.Table.from_batches([batch])
            self._open.discard(each)
            each.close()
            self._count(each.execution.steps)
            self._progress("Reading buckets", done, len(fragments))

    def _close_fragments(self) -> None:
        """A query that has had enough rows leaves some unfinished."""
        self._is_over = True
        while self._open:
            self._open.pop().close()


def _owner(exchange: Exchange) -> Owner:
    if exchange.lake is not None:  # Its id is none of the home's, so the catalog keeps no placement for it.
        return Owner(1 << 62 | exchange.lake.table.cache_id % (1 << 61), LAKE_BUCKET_COUNT)
    table = exchange.scans[0].table
    return Owner(table.group_id or table.id, table.buckets)


def _tables(outcomes: Sequence[FragmentResult]) -> Iterator[pa.Table]:
    return (pa.Table.from_batches([batch]) for outcome in outcomes for batch in outcome.open())
