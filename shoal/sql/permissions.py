"""The grant that each statement needs. What its query reads is checked as tables are found, in planner/bind.py."""

from collections.abc import Iterator
from typing import assert_never

from shoal.auth.users import ADMIN, EVERY_DATABASE, LOAD, OWNER, READ
from shoal.catalog.values import GLOBAL_PREFIX
from shoal.editlog.errors import AccessError
from shoal.sql.context import Context
from shoal.sql.ddl import properties
from shoal.sql.dml import update_delete
from shoal.sql.parser import ast as s
from shoal.sql.parser.ast import INFORMATION_SCHEMA

_OF_THE_HOME = ("PROC", "CATALOG RECYCLE BIN", "BACKENDS", "FRONTENDS")


def _needs(context: Context, statement: s.Statement) -> Iterator[tuple[str | None, str]]:
    def within(name: s.Name) -> str:
        return name.database or context.database

    def of_group(group: str) -> Iterator[tuple[str, str]]:
        if group.startswith(GLOBAL_PREFIX):
            yield ADMIN, EVERY_DATABASE

    match statement:
        case s.Query() | s.Explain() | s.SetVariables() | s.Transact() | s.Kill():
            pass
        case s.Export():
            raise AccessError(
                "A statement from the network cannot write the server's files. Save the result in your client."
            )
        case s.Use(database):
            if database != INFORMATION_SCHEMA:
                yield None, database
        case s.Show(what, database, table):
            if what in _OF_THE_HOME:
                yield ADMIN, EVERY_DATABASE
            if table is not None:  # partitions are named after values
                yield READ if "PARTITIONS" in what or what in ("CREATE TABLE", "DATA SKEW") else None, within(table)
            elif what in s.SHOWN_OF_DATABASE and (database or context.database) != INFORMATION_SCHEMA:
                yield None, database or context.database
        case s.Insert():
            yield LOAD, within(statement.table)
        case s.Change():
            yield LOAD, within(update_delete.target_name(statement))
        case s.CreateTable():
            yield ADMIN, within(statement.name)
            yield from of_group(statement.properties.get(properties.COLOCATE, ""))
            yield from [(READ, within(statement.like))] if statement.like else []
        case s.CreateDatabase() | s.DropDatabase():
            yield ADMIN, statement.name
        case s.RenameDatabase(name, new_name):
            yield from ((ADMIN, name), (ADMIN, new_name))
        case s.DropTable():
            yield ADMIN, within(statement.name)
        case s.Truncate() | s.Compact():
            yield ADMIN, within(statement.table)
        case s.Alter(table, clauses):
            yield ADMIN, within(table)
            for clause in clauses:
                yield from of_group(
                    clause.properties.get(properties.COLOCATE, "") if isinstance(clause, s.SetProperties) else ""
                )
        case s.Rebucket(group):
            yield ADMIN, within(group)
            yield from of_group(group.table)
        case s.Recover("DATABASE", name, _, new_name):
            yield from ((ADMIN, name.table), (ADMIN, new_name or name.table))
        case s.Recover():
            yield ADMIN, within(statement.table or statement.name)
        case s.ChangeUser("ALTER", name) if name in (None, context.user.name):
            pass
        case s.ChangeUser() | s.Grant() | s.SetUserProperties() | s.ChangeComputeGroup():
            yield ADMIN, EVERY_DATABASE
        case _:
            assert_never(statement)


def require_permission(context: Context, statement: s.Statement) -> None:
    if context.user is OWNER:
        return
    for privilege, database in _needs(context, statement):
        context.user.require(privilege, database)
