"""Finds a table of information_schema by its name, with the rows that one mention of it can need."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from sqlglot import exp

from shoal.auth.users import User
from shoal.catalog.schema import INTERNAL_CATALOG, Column, Schema, split_table_name
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import NO_GROUP, Table
from shoal.editlog.errors import UnknownTableError
from shoal.recovery.paths import HomePaths
from shoal.sql import query_log
from shoal.sql.listings import Row, heading_schema, result
from shoal.sql.parser.ast import INFORMATION_SCHEMA
from shoal.sql.planner.information_schema import of_home, of_tables
from shoal.sql.planner.information_schema.headings import HEADINGS
from shoal.sql.planner.information_schema.narrowing import visible_tables, wanted_of
from shoal.sql.planner.plan import Virtual
from shoal.types import arrow

_QUERY_LOG = "query_log"
TABLE_NAMES = sorted([*HEADINGS, _QUERY_LOG])


class Asker(NamedTuple):
    user: User
    snapshot: Snapshot
    paths: HomePaths
    database: str  # the session's
    variables: Callable[[bool], list[tuple[str, ...]]]  # lists the global ones, or else the session's


def _known_name(written: str) -> str:
    if written.lower() not in TABLE_NAMES:
        name = f"{INFORMATION_SCHEMA}.{written}"
        raise UnknownTableError(f"There is no table {name}. SHOW TABLES FROM {INFORMATION_SCHEMA} lists them.", name)
    return written.lower()


def as_table(written: str) -> Table:
    """Describes one of them, for DESC."""
    name = _known_name(written)
    fields = query_log.SCHEMA if name == _QUERY_LOG else heading_schema(HEADINGS[name])
    columns = tuple(Column(at, field.name, arrow.expression_type(field.type)) for at, field in enumerate(fields, 1))
    return Table(0, 0, f"{INFORMATION_SCHEMA}.{name}", Schema(columns), 0, 0, NO_GROUP)


def _rows(asker: Asker, name: str, node: exp.Table) -> Iterator[Row]:
    user, snapshot = asker.user, asker.snapshot
    if name in of_tables.ROWS:
        database_column = "database_name" if name == "metadata_name_ids" else "table_schema"
        wanted = [wanted_of(node, column, asker.database) for column in (database_column, "table_name")]
        for table in visible_tables(user, snapshot, *wanted):
            database, own_name = split_table_name(table.name)
            place = {"TABLE_CATALOG": INTERNAL_CATALOG, "TABLE_SCHEMA": database, "TABLE_NAME": own_name}
            yield from (place | row for row in of_tables.ROWS[name](user, snapshot, table))
    elif name in of_home.ROWS:
        yield from of_home.ROWS[name](user, snapshot)
    elif name in of_home.CONSTANT_ROWS:
        yield of_home.CONSTANT_ROWS[name]
    elif name in ("global_variables", "session_variables"):
        for values in asker.variables(name == "global_variables"):
            yield dict(zip(HEADINGS[name].split(), values, strict=True))


def _group_by_every_column(node: exp.Table) -> None:
    """mariadb-dump selects a column of `files` that it does not group by. The table is empty, so no group changes."""
    select = node.parent_select
    if select and (group := select.args.get("group")) and group.expressions and not select.args.get("joins"):
        for column in select.expressions:
            if isinstance(column, exp.Column) and not column.is_star and column not in group.expressions:
                group.append("expressions", column.copy())


def find(asker: Asker, node: exp.Table) -> Virtual:
    name = _known_name(node.name)
    if name == _QUERY_LOG:
        return Virtual.of(query_log.read(asker.paths, asker.user))
    if name == "files":
        _group_by_every_column(node)
    return Virtual.of(result(HEADINGS[name], _rows(asker, name, node)))
