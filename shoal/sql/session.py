"""Runs statements, and remembers USE and SET between them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, assert_never

import pyarrow as pa

from catalog import edits
from catalog.draft import Draft
from catalog.schema import DEFAULT_DATABASE
from catalog.values import Receipt
from editlog.errors import InputError
from recovery.progress import Progress, silent
from shoal.engine import Engine
from shoal.sql import altering, changes, export, inserts, moving, objects, query_log, show, system_tables
from shoal.sql import statements as s
from shoal.sql.context import Context
from shoal.sql.explain import explain
from shoal.sql.parsing import Parsed, parse
from shoal.sql.variables import Variables

_NOTHING = pa.table({})


def _receipt_rows(receipt: Receipt | None) -> pa.Table:
    if receipt is None:
        return _NOTHING
    names = ("label", "transaction_id", "rows", "duplicate")
    return pa.table({name: [getattr(receipt, name)] for name in names})


def _explain(context: Context, statement: s.Explain) -> pa.Table:
    started = time.perf_counter()
    plan = context.plan(statement.query, context.engine.home.snapshot())
    run, planned, heading = context.start(plan), time.perf_counter(), ""
    if statement.is_analysed:
        with run.results() as reader:
            row_count = sum(map(len, reader))
        times = f"time={(time.perf_counter() - planned) * 1000:.1f} ms, planning={(planned - started) * 1000:.1f} ms"
        heading = f" [rows={row_count:,}, {times}]"
    return pa.table(
        {"Explain String": list(explain(plan, run.threads, run if statement.is_analysed else None, heading))}
    )


def _define(context: Context, statement: s.Defining) -> None:
    def committing(fill: Callable[[Draft], object]) -> None:
        context.retrying(lambda draft: (fill(draft), draft.commit()))

    match statement:
        case s.CreateDatabase():
            committing(lambda draft: objects.create_database(draft, statement))
        case s.DropDatabase():
            committing(lambda draft: objects.drop_database(draft, statement))
        case s.RenameDatabase(name, new_name):
            committing(lambda draft: draft.add(edits.RenameDatabase(draft.base.database_id(name), new_name)))
        case s.DropTable():
            committing(lambda draft: objects.drop_table(context, draft, statement))
        case s.Truncate():
            committing(lambda draft: objects.truncate(context, draft, statement))
        case s.Recover():
            committing(lambda draft: objects.recover(context, draft, statement))
        case s.Compact():
            committing(lambda draft: objects.compact(context, draft, statement))
        case s.Alter():
            altering.alter(context, statement)
        case s.Rebucket():
            moving.rebucket(context, statement)
        case _:
            assert_never(statement)


class Session:
    """For one thread at a time, except that any may call `cancel`."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.database, self._variables = engine, DEFAULT_DATABASE, Variables()
        self._context: Context | None = None

    def sql(self, statements: str, parameters: Sequence[Any] = (), *, progress: Progress = silent) -> pa.Table:
        """The last statement's result. Each is a commit of its own, and the first that fails stops the rest."""
        rows = _NOTHING
        for each in parse(statements, parameters):
            with self.run(each, progress) as reader:
                rows = reader.read_all()
        return rows

    def cancel(self) -> None:
        for run in self._context.runs if self._context else ():
            run.stop()

    @contextmanager
    def run(self, parsed: Parsed, progress: Progress = silent) -> Iterator[pa.RecordBatchReader]:
        """A query's rows stream."""
        statement, home, started = parsed.statement, self.engine.home, time.perf_counter()
        self._context = context = Context(self.engine, self.database, self._variables, progress)
        # The rows of an INSERT are in their table, and should not outlive it here.
        is_data = isinstance(statement, s.Insert) and not isinstance(statement.source, s.Query)
        text = (
            f"INSERT INTO {statement.table.table} VALUES ..."
            if isinstance(statement, s.Insert) and is_data
            else parsed.text
        )
        entry: dict[str, Any] = {
            "time": home.now_ms() * 1000,
            "db": self.database,
            "kind": type(statement).__name__,
            "stmt": text,
        }
        entry["return_rows"] = 0

        def counted(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
            for batch in reader:
                entry["return_rows"] += len(batch)
                yield batch

        try:
            if isinstance(statement, s.Query):
                with context.rows(statement, home.snapshot()) as reader:
                    yield pa.RecordBatchReader.from_batches(reader.schema, counted(reader))
            else:
                yield self._execute(context, statement).to_reader()
        except BaseException as error:
            entry["error"] = str(error).partition("\n")[0][:500] or type(error).__name__
            if isinstance(error, RecursionError):
                raise InputError("The statement is nested too deeply. Split it up.") from None
            raise
        finally:
            self._context = None
            entry["scan_rows"] = sum(run.scanned_count for run in context.runs)
            query_log.append(
                home.paths.root, entry | {"query_time_ms": round((time.perf_counter() - started) * 1000, 3)}
            )

    def _execute(self, context: Context, statement: s.Statement) -> pa.Table:
        match statement:
            case s.Query():
                raise AssertionError
            case s.Use(database):
                if database not in (DEFAULT_DATABASE, system_tables.DATABASE):
                    self.engine.home.snapshot().database_id(database)
                self.database = database
            case s.SetVariables(values):
                self._variables.update(values)
            case s.Explain():
                return _explain(context, statement)
            case s.Show():
                return show.show(context, statement)
            case s.Export():
                return export.export(context, statement)
            case s.Insert():
                return _receipt_rows(inserts.insert(context, statement))
            case s.Change():
                return _receipt_rows(changes.change(context, statement))
            case s.CreateTable():
                return _receipt_rows(context.retrying(lambda draft: objects.create_table(context, draft, statement)))
            case _:
                _define(context, statement)
        return _NOTHING
