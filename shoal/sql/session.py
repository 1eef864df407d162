"""Runs statements, and remembers USE and SET between them."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, assert_never

import pyarrow as pa
from sqlglot import exp

from shoal.auth.users import OWNER, User, find_again, make_resource_request
from shoal.catalog import edits
from shoal.catalog.schema import DEFAULT_DATABASE, INTERNAL_CATALOG, catalog_of
from shoal.catalog.values import Receipt
from shoal.editlog.errors import (
    AccessError,
    CancelledError,
    ConflictError,
    InputError,
    NotFoundError,
    ReadOnlyError,
    ShoalError,
    SqlSyntaxError,
    UnknownColumnError,
)
from shoal.engine import Engine
from shoal.expressions.variables import USER_PREFIX
from shoal.recovery.progress import Progress, silent
from shoal.scheduling.job import Job
from shoal.sql import long_planning, plan_cache, query_log
from shoal.sql.assignment import assign
from shoal.sql.context import Context
from shoal.sql.ddl import (
    alter_table,
    async_views,
    create_drop,
    indexes,
    jobs,
    lake_catalogs,
    logical_views,
    rebucket,
    routine_loads,
    users_and_groups,
)
from shoal.sql.dml import export, insert, lake_insert, refresh, update_delete
from shoal.sql.executor.run import QueryRun
from shoal.sql.host import Host
from shoal.sql.optimizer.rules import PLAN_CACHE
from shoal.sql.parser import ast as s
from shoal.sql.parser.ast import INFORMATION_SCHEMA
from shoal.sql.parser.quoting import without_constants
from shoal.sql.parser.secrets import MAY_HOLD_KEY
from shoal.sql.parser.statements import Parsed, parse, stand_in_parameters
from shoal.sql.permissions import require_permission
from shoal.sql.show import dispatch
from shoal.sql.show.explain import explain
from shoal.sql.transaction_state import TransactionState
from shoal.sql.variables import Variables
from shoal.sql.variables.definitions import NO_LIMIT, known_name
from shoal.storage.write.transaction import WriteTransaction
from shoal.types.nested import maps

_NOTHING = pa.table({})
_FIRST_WORD = re.compile(r"\s*([A-Za-z]{1,12})\s+\S")

# A call may ask for a compute group, a priority and a time limit.
SchedulingChoices = tuple[str | None, str | int | None, float | None]


def _receipt_rows(receipt: Receipt | None) -> pa.Table:
    if receipt is None:
        return _NOTHING
    names = ("label", "transaction_id", "rows", "duplicate")
    return pa.table({name: [getattr(receipt, name)] for name in names})


def _explain(context: Context, statement: s.Explain) -> pa.Table:
    started = time.perf_counter()
    plan = context.plan(statement.query, context.snapshot())
    if plan.hiding_view:
        raise AccessError(f"Access denied: to EXPLAIN a query on {plan.hiding_view} needs READ on that view's tables.")
    run = context.start(plan)
    planned = time.perf_counter()
    heading = ""
    if statement.is_analysed:
        with run.results() as reader:
            row_count = sum(map(len, reader))
        times = f"time={(time.perf_counter() - planned) * 1000:.1f} ms, planning={(planned - started) * 1000:.1f} ms"
        heading = f" [rows={row_count:,}, {times}]"
    return pa.table({"Explain String": list(explain(run, heading))})


def _check_hints(parsed: Parsed) -> None:
    """A view's query runs with the variables of whoever reads or fills it, so a hint in it would be lost."""
    if isinstance(parsed.statement, s.CreateView | s.CreateAsyncView) and "time_zone" in map(known_name, parsed.hints):
        raise InputError("A view cannot set time_zone for itself. Use convert_tz() in its query.")


def _with_limit(query: s.Query, count: int) -> s.Query:
    assert isinstance(query.tree, exp.Query)
    return query._replace(tree=query.tree.limit(count))


def _limited(query: s.Query, variables: Variables) -> s.Query:
    """A query without a LIMIT of its own gets the session's."""
    tree, count = query.tree, int(variables.get("sql_select_limit"))
    if tree.args.get("order"):
        count = min(count, int(variables.get("default_order_by_limit")))
    if count == NO_LIMIT or tree.args.get("limit") or tree.unnest().args.get("limit"):
        return query
    return _with_limit(query, count)


def _define(context: Context, statement: s.Defining | s.CreateTable) -> Receipt | None:
    """Runs a statement that changes definitions, as one transaction."""

    def attempt(transaction: WriteTransaction) -> tuple[Receipt | None, list[int]]:
        draft = transaction.draft
        match statement:
            case s.CreateDatabase():
                create_drop.create_database(draft, statement)
            case s.DropDatabase():
                create_drop.drop_database(transaction, statement)
            case s.RenameDatabase(name, new_name):
                draft.add(edits.RenameDatabase(draft.base.database_id(name), new_name))
            case s.CreateTable():
                create_drop.create_table(context, transaction, statement)
            case s.CreateView():
                logical_views.create_view(context, draft, statement)
            case s.DropTable():
                create_drop.drop_table(context, transaction, statement)
            case s.Truncate():
                create_drop.truncate(context, transaction, statement)
            case s.Recover():
                create_drop.recover(context, draft, statement)
            case s.Rebucket():
                rebucket.rebucket(context, transaction, statement)
            case _:
                assert_never(statement)
        return transaction.commit(), transaction.changed_table_ids()

    receipt, table_ids = context.transact(attempt)
    if isinstance(statement, s.Recover | s.Rebucket):
        context.catch_up_views(table_ids)
    return receipt


def _is_work(statement: s.Statement) -> bool:
    """Whether a statement waits its turn in a queue before it begins. Any other does once it has a query to run."""
    if isinstance(statement, s.Query):  # It takes its snapshot only afterwards.
        tables = statement.tree.find_all(exp.Table)
        return any(each.db.lower() != INFORMATION_SCHEMA for each in tables)
    is_filled = isinstance(statement, s.CreateTable) and statement.query is not None
    return is_filled or isinstance(
        statement, s.Insert | s.Change | s.Export | s.Explain | s.Alter | s.Rebucket | s.Compact | s.RefreshView
    )


def gives_receipt(parsed: Parsed) -> bool:
    """Whether its result, if it has one, tells of a write."""
    return isinstance(parsed.statement, s.Transact) or not isinstance(parsed.statement, s.Reading | s.ChangeRoutineLoad)


def loggable_text(parsed: Parsed) -> str:
    """Values that are written or deleted should be nowhere but in their table. Nor is a password or a key logged."""
    match parsed.statement:
        case s.Insert(table=table, source=list()):
            return f"INSERT INTO {table.table} VALUES ..."
        case s.ChangeStorage(verb, "RESOURCE", name):
            return f"{verb} RESOURCE {name} ..."
        case s.ChangeCatalog(verb, name):
            return f"{verb} CATALOG {name} ..."
        case s.DefineRoutineLoad(name, table):
            return f"{'CREATE ROUTINE LOAD' if table else 'ALTER ROUTINE LOAD FOR'} {name.table} ..."
        case s.ChangeUser(verb, name):
            return f"{verb} USER {name or ''} ..."
        case s.Insert() | s.Change() | s.CreateJob() | s.CreateTable(query=s.Query()):
            return without_constants(parsed.text[: query_log.MAX_STATEMENT_CHARACTERS])
        case s.SetVariables(values) | s.SetGlobalVariables(values) if any(USER_PREFIX in name for name in values):
            return without_constants(parsed.text[: query_log.MAX_STATEMENT_CHARACTERS])  # An INSERT may use them.
    if key := MAY_HOLD_KEY.search(parsed.text):
        return f"{parsed.text[: key.end()]} ..."
    return parsed.text


class Session:
    """Runs one client's statements. It is for one thread at a time, except that any may call `cancel`."""

    def __init__(
        self,
        engine: Engine,
        host: Host | None = None,
        user: User | None = None,
        session_id: int = 0,
        *,
        is_logged: bool = True,
    ) -> None:
        """Without a user, the session is the owner's."""
        self.engine = engine
        self.database = DEFAULT_DATABASE
        self.variables = Variables(engine.home.snapshot())
        self._host = host or Host()
        self._user = user
        self._id = session_id
        self.job: Job | None = None
        self._is_logged = is_logged
        self.transaction = TransactionState()
        self._parsing_seconds = 0.0  # It goes to the account of the next statement.

    def sql(
        self,
        statements: str,
        parameters: Sequence[Any] = (),
        *,
        compute_group: str | None = None,
        priority: str | int | None = None,
        timeout: float | None = None,
        progress: Progress = silent,
    ) -> pa.Table:
        """Runs statements, and returns the last one's result.

        The first that fails stops the rest. Outside a transaction, each is a commit of its own.
        """
        rows = _NOTHING
        with self.script():
            for each in self.parse(statements, parameters):
                with self.run(each, progress, (compute_group, priority, timeout)) as reader:
                    rows = maps.outward(reader).read_all()
        return rows

    @property
    def is_in_transaction(self) -> bool:
        return self.transaction.is_begun

    @contextmanager
    def script(self) -> Iterator[None]:
        """If statements fail after their own BEGIN, their COMMIT never comes. Later writes must not wait for it."""
        was_in_transaction = self.is_in_transaction
        try:
            yield
        except BaseException:
            if not was_in_transaction:
                self.close()
            raise

    def close(self) -> None:
        """Rolls back a transaction that is open. The session may be used again."""
        if self.transaction.remote.token is not None:
            with suppress(ShoalError):  # The leader then lets it expire.
                self._host.forward(self.context(), parse("ROLLBACK")[0], self.transaction.remote)
        self.transaction.roll_back()

    @contextmanager
    def parsing(self, statements: str) -> Iterator[None]:
        """Encloses reading some SQL, which for a long text is a job of its own."""
        started = time.perf_counter()
        try:
            if len(statements) <= long_planning.SHORT_CHARACTERS:
                yield
            else:
                self.job, is_long = self.context().job, len(statements) > long_planning.LONG_CHARACTERS
                with self.job.running(), long_planning.giving_way(self.job, is_long=is_long):
                    yield
        except InputError as error:
            if MAY_HOLD_KEY.search(statements):  # The usual error quotes the statement.
                unquoted = SqlSyntaxError(
                    "The SQL has a mistake, and is not quoted since it may hold a key. Leave the keys out to see where."
                    " A view or a job cannot keep one."
                )
                self._note_unread(statements, unquoted, time.perf_counter() - started)
                raise unquoted from None
            self._note_unread(statements, error, time.perf_counter() - started)
            raise
        finally:
            self.job = None
        self._parsing_seconds = time.perf_counter() - started

    def _note_unread(self, statements: str, error: InputError, seconds: float) -> None:
        """What could not be parsed may be a write or a password, so only its first word is logged."""
        text = f"{first[1]} ..." if (first := _FIRST_WORD.match(statements)) else "..."
        context = self.context()
        entry = self._new_entry(context, "SyntaxError", text)
        query_log.note_time(entry, seconds, {"parsing": seconds})
        self._finish(entry, query_log.note_error(entry, error), [])

    def _new_entry(self, context: Context, kind: str, text: str) -> query_log.Entry:
        user = context.user if self._user else None
        return query_log.new_entry(context.job.id, self.engine.home.now_ms() * 1000, user, self.database, kind, text)

    def _finish(self, entry: query_log.Entry, message: str, runs: list[QueryRun], *, is_ours: bool = True) -> None:
        self._host.note_finished(entry, message, runs)
        if self._is_logged and is_ours:
            query_log.append(self.engine.home.paths, entry)

    def parse(self, statements: str, parameters: Sequence[Any] = ()) -> list[Parsed]:
        with self.parsing(statements):
            if PLAN_CACHE in self.variables.rules:
                return plan_cache.parse_once(statements, parameters)
            return parse(statements, parameters)

    def describe(self, sql: str) -> pa.Schema:
        """The columns of a statement's result, without reading a row or changing anything.

        There are none for a statement that returns no rows, or whose columns cannot be told without its parameters.
        """
        with self.parsing(sql):
            parameters = stand_in_parameters(sql)
        try:
            statements = self.parse(sql, parameters)
            statement = statements[0].statement if len(statements) == 1 else None
            if isinstance(statement, s.Query):
                statement = _with_limit(statement, 0)
            elif isinstance(statement, s.Explain):
                statement = statement._replace(is_analysed=False)
            elif not isinstance(statement, s.Show):
                return _NOTHING.schema
            with self.run(statements[0]._replace(statement=statement), is_trial=True) as reader:
                return reader.schema
        except InputError as error:
            if not parameters or isinstance(error, NotFoundError | UnknownColumnError | AccessError | CancelledError):
                raise
            return _NOTHING.schema

    def cancel(self) -> None:
        if job := self.job:
            job.cancel()

    def context(
        self,
        progress: Progress = silent,
        asked: SchedulingChoices = (None, None, None),
        job_id: str | None = None,
        parsed: Parsed | None = None,
    ) -> Context:
        """A user is looked up each time, so that a revoked grant is gone at once."""
        user = OWNER
        if self._user is not None:
            found = find_again(self.engine.home.snapshot(), self._user.name, self._user.id)
            if found is None:
                raise AccessError(f"Access denied: user {self._user.name} has been dropped.")
            user = found
        group, priority, seconds = asked
        variables, statement = self.variables, parsed.statement if parsed else None
        if parsed and parsed.hints and not isinstance(statement, s.SetVariables | s.SetGlobalVariables):
            _check_hints(parsed)
            variables = variables.having(parsed.hints)
        is_load = isinstance(statement, s.Insert | s.Change | s.CreateTable)
        seconds = seconds or variables.time_limit(is_query=isinstance(statement, s.Query), is_load=is_load)
        limits = filter(None, (seconds, self._host.max_seconds))
        group = group or variables.get("compute_group")
        priority = priority or variables.get("priority")
        job = self.engine.new_job(make_resource_request(user, group, priority, min(limits, default=None)), job_id)
        return Context(self.engine, self.database, variables, progress, job, user, self._id)

    @contextmanager
    def run(
        self,
        parsed: Parsed,
        progress: Progress = silent,
        asked: SchedulingChoices = (None, None, None),
        job_id: str | None = None,
        *,
        is_trial: bool = False,
    ) -> Iterator[pa.RecordBatchReader]:
        """Runs a statement. A query's rows are computed as they are read.

        A trial is only for its columns. It is no part of a transaction, and is not logged.
        """
        catalog = catalog_of(self.database)
        if catalog != INTERNAL_CATALOG and not isinstance(parsed.statement, s.Query | s.Explain):
            [parsed] = parse(parsed.text, parsed.parameters, catalog)  # An earlier statement may have switched.
            if not indexes.is_of_lake(parsed.statement, self.database):
                lake_catalogs.require_possible(parsed.statement, catalog)
        statement = parsed.statement
        home = self.engine.home
        started = time.perf_counter() - self._parsing_seconds
        context = self.context(progress, asked, job_id, parsed)
        self.job = job = context.job
        job.phase_seconds["parsing"], self._parsing_seconds = self._parsing_seconds, 0
        entry = self._new_entry(context, type(statement).__name__, loggable_text(parsed))
        if isinstance(statement, s.Insert) and not self.is_in_transaction:
            entry["load"] = {
                "table": statement.table.in_lake(self.database) or context.full_name(statement.table),
                "label": None,
                "rows": 0,
                "is_duplicate": False,
            }

        def counted(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
            for batch in reader:
                entry["return_rows"] += len(batch)
                with job.timing("sending rows"):
                    yield batch
                job.resume()

        message, is_ours = "", not is_trial  # What the leader answers, it has logged.
        try:
            require_permission(context, statement)
            is_writing = not isinstance(statement, s.Reading)
            if is_writing and self.variables.is_on("transaction_read_only"):
                raise ReadOnlyError("This session is READ ONLY. To write, say SET SESSION TRANSACTION READ WRITE.")
            if not is_trial:
                context.open_transaction = self.transaction.admit(self.engine, statement)
            if home.read_only and not is_trial and self.transaction.is_for_leader(statement):
                try:
                    answer = self._host.forward(context, parsed, self.transaction.remote)
                except (InputError, ConflictError):
                    is_ours = False
                    raise
                if answer is not None:
                    is_ours = False
                    if isinstance(statement, s.SetGlobalVariables):
                        assign(context, statement, is_forwarded=True)
                    self.transaction.note_done(context, parsed)
                    yield answer.to_reader()
                    return
            with job.running(), ExitStack() as place:
                # This must not refer to the context: a cycle would keep its snapshots, and so their files.
                context.wait_for_turn = cache(lambda: place.enter_context(self.engine.queued(job)))
                if _is_work(statement):
                    context.wait_for_turn()
                if isinstance(statement, s.Query):
                    query = _limited(statement, context.variables)
                    plan = context.plan(query, context.snapshot()) if is_trial else context.plan_once(query, parsed)
                    with context.results(plan) as reader:
                        yield pa.RecordBatchReader.from_batches(reader.schema, counted(reader))
                    return
                rows = self._execute(context, statement)
            if "load" in entry and len(rows):
                [receipt] = rows.to_pylist()
                entry["load"].update(
                    {"label": receipt["label"], "rows": receipt["rows"], "is_duplicate": receipt["duplicate"]}
                )
            self.transaction.note_done(context, parsed)
            yield rows.to_reader()
        except BaseException as error:
            message = query_log.note_error(entry, error)
            if isinstance(error, RecursionError):
                raise InputError("The statement is nested too deeply. Split it up.") from None
            raise
        finally:
            self.job = None
            entry["scan_rows"] = sum(run.scanned_count for run in context.runs)
            query_log.note_time(entry, time.perf_counter() - started, job.phase_seconds)
            self._finish(entry, message, context.runs, is_ours=is_ours)

    def _execute(self, context: Context, statement: s.Statement) -> pa.Table:
        match statement:
            case s.Query():
                raise AssertionError
            case s.Use() | s.Switch():
                self.database = lake_catalogs.database_after(context, statement)
            case s.RefreshLake():
                lake_catalogs.refresh(context, statement)
            case s.SetVariables() | s.SetGlobalVariables():
                assign(context, statement)
            case s.Explain():
                return _explain(context, statement)
            case s.Show():
                return dispatch.show(context, self._host, statement)
            case s.Transact():
                return _receipt_rows(self.transaction.carry_out(context, statement))
            case s.Kill(connection_id, is_query):
                self._host.kill(context.user, connection_id, is_query=is_query)
            case _ if isinstance(statement, s.Administering):
                users_and_groups.administer(context, statement)
            case s.Export():
                return export.export(context, statement)
            case s.Insert(table) if name := table.in_lake(context.database):
                return _receipt_rows(lake_insert.insert(context, statement, name))
            case s.Insert():
                return _receipt_rows(insert.insert(context, statement))
            case s.Change():
                return _receipt_rows(update_delete.change(context, statement))
            case s.Savepoint():
                self.transaction.use_savepoint(statement)
            case s.CreateAsyncView():
                async_views.create(context, statement)
            case s.AlterAsyncView():
                async_views.alter(context, statement)
            case s.RefreshView():
                refresh.refresh(context, statement)
            case s.CreateJob():
                jobs.create_job(context, statement)
            case s.ChangeJob():
                jobs.change_job(context, statement)
            case s.DefineRoutineLoad():
                routine_loads.define(context, statement)
            case s.ChangeRoutineLoad():
                return routine_loads.change(context, statement)
            case s.Alter():
                alter_table.alter(context, statement)
            case s.Compact():
                create_drop.compact(context, statement)
            case s.CreateTable():
                return _receipt_rows(_define(context, statement))
            case _:
                _define(context, statement)
        return _NOTHING
