"""What one statement runs in: the engine, its session's database and variables, and one moment."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import TypeVar

import pyarrow as pa
from sqlglot import exp

from shoal.auth.users import OWNER, ROOT, User
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Table
from shoal.editlog.errors import CancelledError, InputError, ShoalError
from shoal.engine import Engine
from shoal.expressions import isolation
from shoal.expressions.functions.definition import Environment
from shoal.expressions.growth import may_outgrow
from shoal.lake.lakes import Lakes
from shoal.recovery.progress import Progress
from shoal.scheduling.job import Job
from shoal.search.indexes.vectors import Effort
from shoal.search.picking import Runner
from shoal.sql import long_planning, plan_cache
from shoal.sql.async_views import routing
from shoal.sql.executor.run import QueryRun
from shoal.sql.job_listings import LISTINGS
from shoal.sql.open_transaction import OpenTransaction
from shoal.sql.optimizer import rules
from shoal.sql.optimizer.search.rule import SearchResources
from shoal.sql.parser.ast import AsOf, Name, Query
from shoal.sql.parser.statements import Parsed
from shoal.sql.plan_cache import PlanKey
from shoal.sql.planner import bind
from shoal.sql.planner.access import find_visible
from shoal.sql.planner.bind import Namespace
from shoal.sql.planner.past import snapshot_at
from shoal.sql.planner.plan import QueryPlan, Virtual
from shoal.sql.planner.size import expanded_size
from shoal.sql.planner.spinning import may_spin
from shoal.sql.variables import Variables
from shoal.storage.write.transaction import WriteTransaction, require_own_rows

Result = TypeVar("Result")

_TRIFLING_ROWS = 1000
_MAX_MOMENT_COUNT = 4  # Each is a whole catalog in memory.


def _is_trifle(plan: QueryPlan) -> bool:
    """Whether a query is sure to be quick. It waits in no queue, so that a busy server can be looked at and steered."""
    row_counts = [math.inf if each.row_count is None else each.row_count for each in plan.virtuals.values()]
    is_plain = not (
        plan.table_scans or plan.is_long or plan.is_isolated or plan.query.find(exp.Lateral, exp.CTE, exp.Values)
    )
    return is_plain and math.prod(max(each, 1) for each in row_counts) <= _TRIFLING_ROWS


@contextmanager
def _hiding_values(plan: QueryPlan) -> Iterator[None]:
    """A condition may be tried on rows that a view leaves out, and its error may quote them."""
    try:
        yield
    except InputError as error:
        if not plan.hiding_view or isinstance(error, CancelledError):
            raise
        raise InputError(
            f"The query failed on the view {plan.hiding_view}. The cause is withheld, since it may quote what the "
            "view hides. Check its types and conversions, or ask someone who may read the view's tables to run it."
        ) from None


def _without_values(plan: QueryPlan, reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    with _hiding_values(plan):
        yield from reader


@dataclass
class Context:
    engine: Engine
    database: str
    variables: Variables
    progress: Progress
    job: Job
    user: User = OWNER
    session_id: int = 0
    # These keep the files that the statement reads from being deleted.
    snapshots: list[Snapshot] = field(default_factory=list)
    past_snapshots: dict[AsOf, Snapshot] = field(default_factory=dict)
    runs: list[QueryRun] = field(default_factory=list)
    volatile_names: list[str] = field(default_factory=list)  # of functions and variables, as they are translated
    transaction: WriteTransaction | None = None
    open_transaction: OpenTransaction | None = None  # between BEGIN and COMMIT
    wait_for_turn: Callable[[], None] = lambda: None  # in the job's queue, unless it has done so already

    @cached_property
    def environment(self) -> Environment:
        return Environment(
            datetime.fromtimestamp(self.engine.home.now_ms() / 1000, UTC),
            self.variables.zone,
            self.database,
            self.user.name or ROOT,
            self.session_id,
            self.variables.for_expressions(self.engine.home.snapshot),
            self.volatile_names.append,
        )

    @cached_property
    def lakes(self) -> Lakes:
        return self.engine.lakes()

    def snapshot(self) -> Snapshot:
        """What a statement that only reads is to read."""
        return self.open_transaction.snapshot() if self.open_transaction else self.engine.home.snapshot()

    def list_variables(self, are_global: bool) -> list[tuple[str, ...]]:
        return (Variables(self.engine.home.snapshot()) if are_global else self.variables).listing()

    def full_name(self, name: Name) -> str:
        return name.within(self.database)

    def table_or_view(self, snapshot: Snapshot, name: Name) -> Table:
        return find_visible(snapshot, self.user, self.full_name(name))

    def described(self, snapshot: Snapshot, name: Name) -> Table:
        """As `table_or_view`, for what needs only the columns, and so takes a lake table too."""
        in_lake = name.in_lake(self.database)
        return self.lakes.described(in_lake) if in_lake else self.table_or_view(snapshot, name)

    def table(self, snapshot: Snapshot, name: Name) -> Table:
        return snapshot.table(self.table_or_view(snapshot, name).name)

    def writable_table(self, snapshot: Snapshot, name: Name) -> Table:
        return require_own_rows(self.table(snapshot, name))

    def namespace(self, snapshot: Snapshot, given: dict[str, Virtual] | None = None) -> Namespace:
        shows_hidden = self.variables.is_on("show_hidden_columns")
        paths = self.engine.home.paths
        return Namespace(
            snapshot, paths, self.user, shows_hidden, given or {}, self.list_variables, LISTINGS, self.past, self.lakes
        )

    def past(self, moment: AsOf) -> Snapshot:
        if moment not in self.past_snapshots:
            if len(self.past_snapshots) >= _MAX_MOMENT_COUNT:
                raise InputError(f"A statement may read up to {_MAX_MOMENT_COUNT} moments of the past. Split it up.")
            self.wait_for_turn()
            self.past_snapshots[moment] = snapshot_at(self.engine.home, moment, self.variables.zone)
        return self.past_snapshots[moment]

    def bind(self, query: Query, snapshot: Snapshot) -> QueryPlan:
        """A plan to which no rule has been applied."""
        namespace = self.namespace(snapshot)
        expanded = bind.expand(query, namespace, self.database)
        expanded_size(expanded.query.tree)
        return bind.bind(expanded, namespace, self.environment)

    def plan(self, query: Query, snapshot: Snapshot, given: dict[str, Virtual] | None = None) -> QueryPlan:
        namespace = self.namespace(snapshot, given)
        with long_planning.giving_way(self.job, is_long=False):
            expanded = bind.expand(query, namespace, self.database)
            is_long = expanded_size(expanded.query.tree) > long_planning.LONG_NODE_COUNT
        with self.job.timing("planning"), long_planning.giving_way(self.job, is_long=is_long):
            plan = bind.bind(expanded, namespace, self.environment)
            plan.is_long = is_long
            return self.optimise(plan, namespace, may_route=True)

    def plan_once(self, query: Query, parsed: Parsed) -> QueryPlan:
        """Plans the query of a statement, unless that has been done since the last commit."""
        snapshot, values = self.snapshot(), plan_cache.spelled(parsed.parameters)
        # A transaction has to be told what is read.
        if values is None or self.open_transaction is not None or rules.PLAN_CACHE not in self.variables.rules:
            return self.plan(query, snapshot)
        key = PlanKey(parsed.text, values, self.database, self.user, self.variables.frozen())
        plan = plan_cache.find(snapshot, key)
        if plan and all(self.lakes.table(each.table.name) is each.table for each in plan.lakes.values()):
            self.snapshots.append(snapshot)
            return plan
        plan = self.plan(query, snapshot)
        are_named = all(each.table.catalog and not each.is_past for each in plan.lakes.values())
        is_searched = any(each.search for each in plan.table_scans.values())  # Such a plan holds rows.
        if (
            plan.table_scans
            and are_named
            and not (is_searched or plan.virtuals or self.volatile_names or self.past_snapshots)
        ):
            plan_cache.keep(snapshot, key, plan)
        return plan

    def optimise(self, plan: QueryPlan, namespace: Namespace, *, may_route: bool) -> QueryPlan:
        """`may_route` is about asynchronous views. A refresh must not be answered by the view that it is to fill."""
        self.snapshots.append(namespace.snapshot)
        if plan.scans and (transaction := self._reading_transaction()):
            for scan in plan.scans.values():
                transaction.depend_on(scan.table)
        if may_route and plan.scans and not self.past_snapshots and "routing" in self._rules():
            routing.route(plan, namespace)
        plan.has_backends = self.job.dispatcher is not None
        plan.is_isolated = isolation.children is not None and (may_outgrow(plan.query) or may_spin(plan))
        return rules.optimise(plan, self._rules(), self._search_resources())

    def _search_resources(self) -> SearchResources:
        job, progress, searched_count = self.job, self.progress, 0

        def note_done(row_count: int) -> None:
            nonlocal searched_count
            job.give_way()
            progress("Searching rows", searched_count := searched_count + row_count, None)

        effort = Effort(*(int(float(self.variables.get(name))) for name in ("hnsw_ef_search", "ivf_nprobe")))
        return SearchResources(self.engine.cache, Runner(min(self.engine.threads, job.threads), note_done), effort)

    def _rules(self) -> set[str]:
        """An open transaction's own rows may have slots that the dictionaries of its snapshot lack."""
        if self.open_transaction and self.open_transaction.has_written:
            return self.variables.rules - {"slots", "slot_bitmaps"}
        return self.variables.rules

    def _reading_transaction(self) -> WriteTransaction | None:
        """The one whose writes may follow from what is read."""
        if self.open_transaction and self.open_transaction.may_write:
            return self.open_transaction.writes()
        return self.transaction

    def start(self, plan: QueryPlan) -> QueryRun:
        if self.engine.admission.is_short_of_memory or not _is_trifle(plan):
            self.wait_for_turn()
        self.runs.append(QueryRun(self.engine, plan, self.job, self.progress))
        return self.runs[-1]

    def rows(
        self, query: Query, snapshot: Snapshot, given: dict[str, Virtual] | None = None
    ) -> AbstractContextManager[pa.RecordBatchReader]:
        return self.results(self.plan(query, snapshot, given))

    @contextmanager
    def results(self, plan: QueryPlan) -> Iterator[pa.RecordBatchReader]:
        with ExitStack() as stack:
            with _hiding_values(plan):
                reader = stack.enter_context(self.start(plan).results())
            if plan.hiding_view:
                reader = pa.RecordBatchReader.from_batches(reader.schema, _without_values(plan, reader))
            yield reader

    def transact(self, work: Callable[[WriteTransaction], Result]) -> Result:
        """Runs `work`, which commits the transaction. That depends on every table that is queried meanwhile."""

        def attempt(transaction: WriteTransaction) -> Result:
            self.transaction = transaction
            try:
                return work(transaction)
            finally:
                self.transaction = None

        if self.open_transaction is not None:
            explicit = self.open_transaction.writes()
            with explicit.statement(self.job.watching(self.progress), self.job):
                return attempt(explicit)
        return self.engine.transactions.run(attempt, self.job.watching(self.progress), self.job)

    def catch_up_views(self, table_ids: Iterable[int]) -> None:
        """Brings views up to date after a commit, which stands whatever happens here.

        What is left undone is done in the background.
        """
        with suppress(ShoalError):
            for table_id in table_ids:
                self.engine.views.catch_up(table_id, self.job.watching(self.progress))
