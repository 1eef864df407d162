"""The grant that each statement needs. What its query reads is checked as tables are found, in planner/bind.py."""

from collections.abc import Iterator
from typing import NamedTuple, assert_never

from shoal.auth.grants import ADMIN, ALTER, CREATE, DROP, EVERY_DATABASE, LOAD, PAST, READ
from shoal.auth.users import OWNER
from shoal.catalog.schema import catalog_of
from shoal.catalog.values import GLOBAL_PREFIX
from shoal.editlog.errors import AccessError
from shoal.ingest.kafka.source import moves_only_offsets
from shoal.sql.context import Context
from shoal.sql.ddl import properties
from shoal.sql.dml import update_delete
from shoal.sql.parser import ast as s
from shoal.sql.parser.ast import INFORMATION_SCHEMA

_OF_THE_HOME = (
    "PROC",
    "CATALOG RECYCLE BIN",
    "BACKENDS",
    "FRONTENDS",
    "ROLES",
    "RESOURCES",
    "STORAGE POLICY",
    "CATALOG",
    "CREATE CATALOG",
)
_FILTERED_BY_TABLE = (
    "TABLES",
    "FULL TABLES",
    "VIEWS",
    "TABLE STATUS",
    "DATA",
    "CREATE DATABASE",
    "ALTER TABLE COLUMN",
    "BUILD INDEX",
    "TRANSACTION",
    "LOAD",
)


class _Need(NamedTuple):
    privilege: str | None  # With None, any will do.
    database: str = EVERY_DATABASE
    table: str = ""


def _on(context: Context, name: s.Name, *privileges: str | None) -> list[_Need]:
    return [_Need(each, name.database or context.database, name.table) for each in privileges]


def _of_group(group: str) -> list[_Need]:
    return [_Need(ADMIN)] if group.startswith(GLOBAL_PREFIX) else []


def _of_clause(context: Context, table: s.Name, clause: s.Clause) -> Iterator[_Need]:
    """Grants go by name. So whoever gives rows another name must be able to read them already."""
    match clause:
        case s.SetProperties():
            yield from _of_group(clause.properties.get(properties.COLOCATE, ""))
        case s.Rename("TABLE", _, new_name):
            yield from _on(context, table, READ)
            yield from _on(context, table._replace(table=new_name), CREATE)
        case s.Rename() | s.ModifyColumn(spec=s.ColumnSpec()):
            yield from _on(context, table, READ)
        case s.RollBack():
            yield from _on(context, table, DROP, READ, PAST)
        case s.ReplaceTable(other, is_swap):
            yield from _on(context, table, READ if is_swap else DROP)
            yield from _on(context, table._replace(table=other), READ, ALTER)


def _of_show(context: Context, statement: s.Show) -> Iterator[_Need]:
    what = statement.what
    if what in _OF_THE_HOME:
        yield _Need(ADMIN)
    if what == "DATABASES":
        context.user.require_catalog(catalog_of(statement.database or context.database))
    if what in s.SHOWN_OF_ROUTINE_LOADS:
        context.user.require_entry(statement.database or context.database)
    if statement.table is not None:  # Partitions are named after values, and a view's conditions have some.
        shows_values = "PARTITIONS" in what or what.startswith("CREATE") or what in ("DATA SKEW", "DESCRIBE ALL")
        if (statement.table.database or context.database).lower() != INFORMATION_SCHEMA:
            yield from _on(context, statement.table, READ if shows_values else None)
    elif what in s.SHOWN_OF_DATABASE and (database := statement.database or context.database) != INFORMATION_SCHEMA:
        if what in _FILTERED_BY_TABLE:
            context.user.require_entry(database)
        else:
            yield _Need(None, database)


def _needs(context: Context, statement: s.Statement) -> Iterator[_Need]:
    match statement:
        case s.Query() | s.Explain() | s.SetVariables() | s.Transact() | s.Savepoint() | s.Kill():
            pass
        case s.Export():
            raise AccessError(
                "A statement from the network cannot write the server's files. Save the result in your client."
            )
        case s.Use(database):
            if database != INFORMATION_SCHEMA:
                context.user.require_entry(database)
        case s.Switch(catalog):
            context.user.require_catalog(catalog)
        case s.RefreshLake(database):
            context.user.require_catalog(catalog_of(database or context.database))
        case s.Show():
            yield from _of_show(context, statement)
        case s.Insert():
            yield from _on(context, statement.table, LOAD)
        case s.Change():
            yield from _on(context, update_delete.target_name(statement), LOAD)
        case s.CreateTable():
            yield from _on(context, statement.name, CREATE)
            yield from _of_group(statement.properties.get(properties.COLOCATE, ""))
            if statement.like:
                yield from _on(context, statement.like, READ)
        case s.CreateAsyncView(table):
            yield from _needs(context, table)
        case s.AlterAsyncView(name, change):
            yield from _on(context, name, ALTER)
            if not isinstance(change, s.Refreshing | bool):
                yield from _of_clause(context, name, change)
        case s.RefreshView(name):
            view = context.engine.home.snapshot().find_table_or_view(context.full_name(name))
            derivation = view.schema.derivation if view else None
            if derivation is None or derivation.definer != (context.user.name, context.user.id):
                yield from _on(context, name, ALTER)
        case s.CreateJob() | s.ChangeJob():
            yield _Need(ADMIN)
        case s.DefineRoutineLoad():  # The server calls those brokers, and the mapping says which fields get known.
            is_tuning = not statement.clauses and all(name.startswith("max_") for name in statement.properties)
            if statement.table is not None or not is_tuning or not moves_only_offsets(statement.source):
                yield _Need(ADMIN)
        case s.ChangeRoutineLoad():  # A job is found only by those who may load its table.
            pass
        case s.CreateView(name, verb):
            is_there = context.engine.home.snapshot().find_table_or_view(context.full_name(name)) is not None
            yield from _on(context, name, ALTER if verb == "ALTER" or (verb != "CREATE" and is_there) else CREATE)
        case s.CreateDatabase():
            yield _Need(CREATE, statement.name)
        case s.DropDatabase():
            yield _Need(DROP, statement.name)
        case s.RenameDatabase(name, new_name):
            yield from (_Need(ADMIN, name), _Need(ADMIN, new_name))
        case s.DropTable():
            yield from _on(context, statement.name, DROP)
        case s.Truncate():
            yield from _on(context, statement.table, DROP)
        case s.Compact():
            yield from _on(context, statement.table, ALTER)
        case s.Alter(table, clauses):
            yield from _on(context, table, ALTER)
            for clause in clauses:
                yield from _of_clause(context, table, clause)
        case s.Rebucket(group):
            yield _Need(ADMIN, group.database or context.database)
            yield from _of_group(group.table)
        case s.Recover("DATABASE", name, _, new_name):
            yield from (_Need(ADMIN, name.table), _Need(ADMIN, new_name or name.table))
        case s.Recover():
            yield _Need(ADMIN, (statement.table or statement.name).database or context.database)
        case s.ChangeUser("ALTER", name) if name in (None, context.user.name):
            pass
        case _ if isinstance(statement, s.Administering | s.SetGlobalVariables):
            yield _Need(ADMIN)
        case _:
            assert_never(statement)


def require_permission(context: Context, statement: s.Statement) -> None:
    if context.user is OWNER:
        return
    for need in _needs(context, statement):
        context.user.require(*need)
