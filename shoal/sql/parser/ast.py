"""Statements as the parser hands them on: what was written, with nothing looked up yet."""

from dataclasses import dataclass, field
from typing import NamedTuple

from sqlglot import exp

from shoal.auth.grants import Grant
from shoal.catalog.column_type import ColumnType
from shoal.catalog.schema import INTERNAL_CATALOG, catalog_of, check_name
from shoal.editlog.errors import InputError, NotSupportedError

Properties = dict[str, str]
Constants = tuple[str | None, ...]  # as written, without quotes
MAXVALUE = "\0max"
SHOWN_OF_DATABASE = (
    "FULL TABLES",
    "TABLES",
    "VIEWS",
    "TRANSACTION",
    "MATERIALIZED VIEWS",
    "ALTER TABLE COLUMN",
    "ALTER TABLE MATERIALIZED VIEW",
    "BUILD INDEX",
    "LOAD",
    "DYNAMIC PARTITION TABLES",
    "TABLE STATUS",
    "DATA",
    "CREATE DATABASE",
)
SHOWN_OF_ROUTINE_LOADS = (
    "ROUTINE LOAD TASK",
    "ROUTINE LOAD",
    "ALL ROUTINE LOAD",
    "CREATE ROUTINE LOAD",
    "ALL CREATE ROUTINE LOAD",
)
PARTITIONS = "partitions"  # in the meta of a table in a query: those that it names
INDEX, TABLETS = "index", "tablets"  # also there: the name of one of its views, and the ids of some tablets
AS_OF = "as_of"  # and the moment at which it is to be read
WITH_ADDRESS = "with_address"  # No SQL can say this: it gives a DELETE the columns that say where a row is.
TABLE_PARTS = (INDEX, PARTITIONS, TABLETS, AS_OF)
INFORMATION_SCHEMA = "information_schema"
EVERY_VARIABLE = "*"  # in place of a name, for UNSET VARIABLE ALL


class Name(NamedTuple):
    """A lake's database is written catalog.database. After SWITCH, a session's is the catalog and a dot."""

    database: str | None
    table: str

    @classmethod
    def of(cls, node: exp.Table, database: str) -> "Name":
        """A query's table, for a session in this database."""
        if node.catalog and not node.db:
            raise InputError(f"{node.catalog}..{node.name} lacks its database. Write catalog.database.table.")
        is_of_home = not node.catalog and (node.db.lower() == INFORMATION_SCHEMA or "." in node.db)
        catalog = INTERNAL_CATALOG if is_of_home else node.catalog or catalog_of(database)
        return cls(in_catalog(catalog, node.db) if node.db else None, node.name)

    def in_lake(self, database: str) -> str | None:
        """Returns catalog.database.table, or None if it is not of a lake."""
        database = self.database or database
        if database.endswith("."):
            raise InputError(
                f"No database of {database[:-1]} has been chosen. Say USE, or write database.{self.table}."
            )
        return f"{database}.{self.table}" if "." in database else None

    def within(self, database: str) -> str:
        """Returns the name as the home's catalog has it, in this database unless it names its own."""
        check_name("table", self.table)
        if name := self.in_lake(database):
            raise NotSupportedError(
                f"That is not supported for {name}. A lake's tables can be read, and Iceberg's take INSERT INTO. "
                f"The home's own are called {INTERNAL_CATALOG}.database.table."
            )
        check_name("database", self.database or database)
        return f"{self.database or database}.{self.table}"


def in_catalog(catalog: str, database: str) -> str:
    return database if catalog == INTERNAL_CATALOG else f"{catalog}.{database}"


class AsOf(NamedTuple):
    """A moment of the past: either a time as it was written, or a version."""

    time: str | None
    position: int | str | None  # of the log. For a lake table, its own version, or a tag or a branch.


class PartitionNames(NamedTuple):
    names: tuple[str, ...]  # none stands for *
    are_temporary: bool = False


@dataclass
class ColumnSpec:
    name: str
    type: ColumnType
    is_key: bool = False
    aggregate: str | None = None
    is_nullable: bool = True
    default: str | None = None
    generated: str | None = None
    counts_from: int | None = None
    comment: str = ""
    on_update: str | None = None


class IndexSpec(NamedTuple):
    name: str
    kind: str
    columns: tuple[str, ...]
    properties: Properties
    comment: str


class PartitionSpec(NamedTuple):
    """A LIST partition without values is the default one."""

    name: str
    lower: Constants | None = None  # None for LESS THAN
    upper: Constants | None = None
    values: tuple[Constants, ...] = ()
    if_not_exists: bool = False
    properties: Properties | None = None


class PartitionSeries(NamedTuple):
    start: Constants
    stop: Constants
    step: int
    unit: str | None


class Partitioning(NamedTuple):
    is_list: bool
    is_auto: bool
    columns: tuple[str, ...]
    unit: str | None  # of date_trunc
    partitions: list[PartitionSpec | PartitionSeries]


class DistributedBy(NamedTuple):
    columns: tuple[str, ...]  # none for RANDOM
    buckets: int | None
    is_auto: bool = False


class Query(NamedTuple):
    tree: exp.Expr
    sql: str  # all the text that it is part of, for pointing at errors


@dataclass
class CreateTable:
    name: Name
    if_not_exists: bool
    columns: list[ColumnSpec] = field(default_factory=list)
    column_names: tuple[str, ...] = ()  # for AS SELECT
    indexes: list[IndexSpec] = field(default_factory=list)
    model: str | None = None
    key: tuple[str, ...] = ()
    comment: str = ""
    partitioning: Partitioning | None = None
    distribution: DistributedBy | None = None
    properties: Properties = field(default_factory=dict)
    like: Name | None = None
    query: Query | None = None


class CreateView(NamedTuple):
    name: Name
    verb: str  # CREATE, CREATE OR REPLACE or ALTER
    if_not_exists: bool
    columns: list[tuple[str, str]]  # names and comments, if they are given
    comment: str | None
    query: Query
    text: str


class Timing(NamedTuple):
    """ON SCHEDULE, with its times as they were written."""

    every: int  # 0 for AT
    unit: str
    starts: str | None  # empty for CURRENT_TIMESTAMP
    ends: str | None = None


class Refreshing(NamedTuple):
    """What follows REFRESH. Either part may be left out."""

    method: str | None = None  # AUTO or COMPLETE
    trigger: Timing | str | None = None  # MANUAL or COMMIT, if it is not a schedule


class CreateAsyncView(NamedTuple):
    table: CreateTable  # its name, layout and query
    columns: list[tuple[str, str]]
    is_deferred: bool
    refreshing: Refreshing
    text: str


class AlterAsyncView(NamedTuple):
    name: Name
    change: "Refreshing | Clause | bool"  # True pauses its job, and False resumes it.


class RefreshView(NamedTuple):
    name: Name
    is_complete: bool
    partitions: PartitionNames | None = None


class CreateJob(NamedTuple):
    name: str
    timing: Timing
    comment: str
    insert: "Insert"
    text: str  # of the INSERT


class ChangeJob(NamedTuple):
    verb: str  # PAUSE, RESUME or DROP
    name: str
    if_exists: bool


class DefineRoutineLoad(NamedTuple):
    name: Name
    table: Name | None  # None for ALTER
    clauses: Properties  # under the names of Stream Load's headers
    properties: Properties
    source: Properties
    comment: str = ""


class ChangeRoutineLoad(NamedTuple):
    verb: str  # PAUSE, RESUME, STOP or REPLAY
    name: Name | None  # None for all of the database's


class CreateDatabase(NamedTuple):
    name: str
    if_not_exists: bool
    properties: Properties


class DropDatabase(NamedTuple):
    name: str
    if_exists: bool
    is_forced: bool


class RenameDatabase(NamedTuple):
    name: str
    new_name: str


class DropTable(NamedTuple):
    name: Name
    if_exists: bool
    is_forced: bool
    kind: str = "TABLE"  # or VIEW, or MATERIALIZED VIEW


class Truncate(NamedTuple):
    table: Name
    partitions: PartitionNames | None
    is_forced: bool


class Recover(NamedTuple):
    kind: str  # DATABASE, TABLE or PARTITION
    name: Name
    id: int | None
    new_name: str | None
    table: Name | None  # of a partition


class Rebucket(NamedTuple):
    group: Name
    properties: Properties


class Compact(NamedTuple):
    table: Name
    partitions: PartitionNames | None


class AddColumns(NamedTuple):
    columns: list[ColumnSpec]
    after: str | None  # empty for FIRST


class ModifyColumn(NamedTuple):
    name: str
    spec: ColumnSpec | None
    comment: str | None
    after: str | None = None  # empty for FIRST


class ReorderColumns(NamedTuple):
    names: tuple[str, ...]


class Drop(NamedTuple):
    kind: str  # COLUMN, INDEX, VIEW, PARTITION or TEMPORARY PARTITION
    name: str
    if_exists: bool = False
    is_forced: bool = False


class Rename(NamedTuple):
    kind: str  # TABLE, COLUMN or PARTITION
    name: str
    new_name: str


class AddPartitions(NamedTuple):
    spec: PartitionSpec | PartitionSeries
    is_temporary: bool
    distribution: DistributedBy | None


class ReplacePartitions(NamedTuple):
    old: tuple[str, ...]
    new: tuple[str, ...]
    properties: Properties


class ReplaceTable(NamedTuple):
    other: str
    is_swap: bool
    is_forced: bool


class BuildIndex(NamedTuple):
    name: str | None  # With None, all of them.
    partitions: PartitionNames | None


class SetProperties(NamedTuple):
    properties: Properties
    partitions: PartitionNames | None = None


class SetComment(NamedTuple):
    comment: str


class AddIndex(NamedTuple):
    spec: IndexSpec
    if_not_exists: bool


class AddView(NamedTuple):
    name: str
    query: Query
    text: str
    if_not_exists: bool = False


class RollBack(NamedTuple):
    moment: AsOf


Clause = (
    RollBack
    | AddColumns
    | ModifyColumn
    | ReorderColumns
    | Drop
    | Rename
    | AddPartitions
    | ReplacePartitions
    | ReplaceTable
    | SetProperties
    | SetComment
    | AddIndex
    | BuildIndex
    | AddView
    | DistributedBy
)


class Alter(NamedTuple):
    table: Name
    clauses: list[Clause]
    options: Properties | None = None  # that follow its clauses, and are not the table's


class Default(NamedTuple):
    """The word DEFAULT among VALUES."""


InsertValue = str | exp.Expr | Default | None


class Insert(NamedTuple):
    table: Name
    is_overwrite: bool
    partitions: PartitionNames | None
    label: str | None
    columns: tuple[str, ...] | None
    source: Query | list[list[InsertValue]]
    digest: bytes  # of the statement, which tells a retry under a label from another load


class Change(NamedTuple):
    """A DELETE, or with assignments an UPDATE. The query has its FROM and WHERE, and selects nothing yet."""

    table: exp.Table
    query: Query
    assignments: dict[str, exp.Expr] | None


class Export(NamedTuple):
    query: Query
    path: str
    properties: Properties


class Explain(NamedTuple):
    query: Query
    is_analysed: bool


class Show(NamedTuple):
    what: str
    database: str | None = None
    table: Name | None = None
    partitions: PartitionNames | None = None
    text: str | None = None  # a pattern for LIKE
    narrowing: Query | None = None  # a SELECT with its WHERE, ORDER BY and LIMIT
    subject: str | None = None  # a user, a view, the path of a PROC, or the words IF NOT EXISTS


class Use(NamedTuple):
    database: str


class Switch(NamedTuple):
    catalog: str


class RefreshLake(NamedTuple):
    database: str | None  # For a whole catalog, its name and a dot.
    table: str


class ChangeCatalog(NamedTuple):
    verb: str  # CREATE, ALTER or DROP
    name: str
    is_lenient: bool
    comment: str | None
    properties: Properties


class SetVariables(NamedTuple):
    values: dict[str, "str | Query | None"]  # None for DEFAULT. A user variable's name begins with @.


class SetGlobalVariables(NamedTuple):
    values: dict[str, "str | Query | None"]  # with any of the session's that the same statement sets
    global_names: tuple[str, ...]


class Transact(NamedTuple):
    verb: str  # BEGIN, COMMIT or ROLLBACK
    label: str | None = None
    is_read_only: bool = False
    is_pinned: bool = False  # It takes its snapshot at once.


class Savepoint(NamedTuple):
    verb: str  # SAVEPOINT, ROLLBACK or RELEASE
    name: str


class Kill(NamedTuple):
    connection_id: int
    is_query: bool


class ChangeUser(NamedTuple):
    verb: str  # CREATE, ALTER or DROP
    name: str | None  # None for oneself
    is_lenient: bool
    password: str | None
    login: str | None = None  # what follows IDENTIFIED WITH
    roles: tuple[str, ...] = ()


class ChangeRole(NamedTuple):
    verb: str
    name: str
    is_lenient: bool
    comment: str


class ChangeMembership(NamedTuple):
    name: str  # a user's
    roles: tuple[str, ...]
    is_revoked: bool


class ChangeGrants(NamedTuple):
    name: str
    is_of_role: bool
    grants: tuple[Grant, ...]
    is_revoked: bool


class SetUserProperties(NamedTuple):
    name: str
    properties: Properties


class ChangeComputeGroup(NamedTuple):
    verb: str
    name: str
    is_lenient: bool
    properties: Properties


class ChangeStorage(NamedTuple):
    verb: str
    kind: str  # RESOURCE or STORAGE POLICY
    name: str
    is_lenient: bool
    properties: Properties


class SetConfig(NamedTuple):
    properties: Properties


Reading = Query | Export | Explain | Show | Use | Switch | RefreshLake | SetVariables | Transact | Savepoint | Kill
Defining = CreateView | CreateDatabase | DropDatabase | RenameDatabase | DropTable | Truncate | Recover | Rebucket
Administering = (
    ChangeUser
    | ChangeRole
    | ChangeMembership
    | ChangeGrants
    | SetUserProperties
    | ChangeComputeGroup
    | ChangeStorage
    | ChangeCatalog
    | SetConfig
)
OfJobs = CreateAsyncView | AlterAsyncView | RefreshView | CreateJob | ChangeJob | DefineRoutineLoad | ChangeRoutineLoad
Statement = (
    OfJobs | Reading | Defining | Administering | SetGlobalVariables | CreateTable | Alter | Compact | Insert | Change
)
