"""Finds the function that answers a SHOW or a DESC, and then applies its LIKE, WHERE, ORDER BY and LIMIT."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from shoal.expressions.functions import registry
from shoal.sql.context import Context
from shoal.sql.host import Host
from shoal.sql.listings import result
from shoal.sql.parser.ast import Show
from shoal.sql.planner.plan import Virtual
from shoal.sql.show import (
    alterations,
    cluster,
    home,
    lakes,
    mysql_compat,
    partitions_tablets,
    routine_loads,
    tables,
    tiers,
    transactions,
)
from shoal.sql.show.request import Request


def _variables(request: Request) -> pa.Table:
    titles = ("Variable_name", "Value", "Default_Value", "Changed")
    rows = request.context.list_variables(request.statement.what == "GLOBAL VARIABLES")
    return result(" ".join(titles), (dict(zip(titles, row, strict=True)) for row in rows))


def _functions(request: Request) -> pa.Table:
    names = {name for function in registry.FUNCTIONS for name in function.names.split()}
    return pa.table({"Function Name": sorted(filter(str.isidentifier, names))})  # The others are operators.


# The keys are those of parser/session.py, which has turned other spellings into them.
_ANSWERS: dict[str, Callable[[Request], pa.Table]] = {
    "ALTER TABLE COLUMN": alterations.column_jobs,
    "ALTER TABLE MATERIALIZED VIEW": alterations.view_jobs,
    "BACKENDS": lambda request: cluster.backends(request.context.engine),
    "BUILD INDEX": alterations.index_jobs,
    "BUILTIN FUNCTIONS": _functions,
    "CATALOG RECYCLE BIN": home.recycle_bin,
    "CATALOG": lakes.catalog,
    "CATALOGS": lakes.catalogs,
    "CREATE CATALOG": lakes.create_catalog,
    "COMPUTE GROUPS": lambda request: cluster.compute_groups(request.context.engine),
    "CREATE DATABASE": tables.create_database,
    "CREATE MATERIALIZED VIEW": tables.create_async_view,
    "DATA": tables.data,
    "DATABASES": tables.databases,
    "DESCRIBE": tables.describe,
    "DESCRIBE ALL": tables.describe_all,
    "DYNAMIC PARTITION TABLES": partitions_tablets.dynamic_tables,
    "FRONTENDS": lambda request: result(cluster.FRONTENDS, request.host.frontends()),
    "LOAD": transactions.loads,
    "MATERIALIZED VIEWS": alterations.materialized_views,
    "PROC": home.proc,
    "PROCESSLIST": lambda request: result(cluster.PROCESSLIST, request.host.processes(request.context.user)),
    "ROLES": lambda request: cluster.show_roles(request.snapshot),
    "RESOURCES": tiers.resources,
    "ROUTINE LOAD TASK": routine_loads.tasks,
    "STORAGE POLICY": tiers.storage_policies,
    "TABLE STATUS": tables.table_status,
    "TRANSACTION": transactions.transactions,
    "VIEW": tables.views_on,
    **dict.fromkeys(("COLUMNS", "FULL COLUMNS"), tables.columns),
    **dict.fromkeys(("CREATE TABLE", "CREATE VIEW"), tables.create_statement),
    **dict.fromkeys(("GRANTS", "ALL GRANTS"), lambda request: cluster.show_grants(request.context, request.statement)),
    **dict.fromkeys(("INDEX", "KEYS"), tables.indexes),
    **dict.fromkeys(("PARTITIONS", "TEMPORARY PARTITIONS", "TABLETS", "DATA SKEW"), partitions_tablets.layout),
    **dict.fromkeys(("ROUTINE LOAD", "ALL ROUTINE LOAD"), routine_loads.jobs),
    **dict.fromkeys(("CREATE ROUTINE LOAD", "ALL CREATE ROUTINE LOAD"), routine_loads.definitions),
    **dict.fromkeys(("TABLES", "FULL TABLES", "VIEWS"), tables.table_names),
    **dict.fromkeys(("VARIABLES", "GLOBAL VARIABLES"), _variables),
    **dict.fromkeys(mysql_compat.STATEMENTS, mysql_compat.answer),
}


def _like(rows: pa.Table, what: str, pattern: str) -> pa.Table:
    """Names of variables and of columns match in any letter case, as they do everywhere."""
    named_by = {
        "CATALOGS": "CatalogName",
        "ROUTINE LOAD": "Name",
        "ALL ROUTINE LOAD": "Name",
        "ROUTINE LOAD TASK": "JobName",
    }
    names = rows[named_by.get(what, 0)].cast(pa.string())
    return rows.filter(pc.match_like(names, pattern, ignore_case=what.endswith(("VARIABLES", "COLUMNS"))))


def show(context: Context, host: Host, statement: Show) -> pa.Table:
    snapshot = context.engine.home.snapshot()
    rows = _ANSWERS[statement.what](Request(context, host, snapshot, statement))
    if statement.text is not None:
        rows = _like(rows, statement.what, statement.text)
    if statement.narrowing is None:
        return rows
    select = statement.narrowing.tree.copy()
    if statement.what == "TRANSACTION":  # Its WHERE does not name the result's columns, and has been applied.
        select.set("where", None)
    select.set("from_", exp.From(this=exp.to_table("shown")))
    with context.rows(statement.narrowing._replace(tree=select), snapshot, {"shown": Virtual.of(rows)}) as reader:
        return reader.read_all()
