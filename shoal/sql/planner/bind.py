"""From a parsed query to a plan. Here its tables are found in the catalog; DuckDB is given no other way to data."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from sqlglot import exp

from shoal.auth.grants import READ
from shoal.auth.users import User
from shoal.catalog.schema import UNIQUE, split_table_name
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import NO_GROUP, Table
from shoal.editlog.errors import InputError, NotFoundError
from shoal.expressions.dialect import blaming, fold_identifier
from shoal.expressions.functions.definition import Environment
from shoal.ingest.stream.decode import in_zone
from shoal.lake.lakes import Lakes
from shoal.recovery.paths import HomePaths
from shoal.search.indexes.definitions import declared_indexes
from shoal.sql.parser.ast import AS_OF, INFORMATION_SCHEMA, PARTITIONS, TABLETS, WITH_ADDRESS, AsOf, Name, Query
from shoal.sql.planner import access, lake_tables, logical_views, text_search
from shoal.sql.planner.ctes import inline_ctes, rename_ctes
from shoal.sql.planner.information_schema import lookup
from shoal.sql.planner.past import find_past_table, lake_moment
from shoal.sql.planner.plan import LakeScan, QueryPlan, Scan, Virtual
from shoal.sql.planner.resolve import Tables, point_at, resolve
from shoal.sql.planner.size import balance_chains
from shoal.sql.planner.supported import require_supported
from shoal.sql.planner.table_parts import keep_to_tablets, read_named_views, require_whole
from shoal.storage.dictionary import column_ids
from shoal.storage.format.layout import ADDRESS
from shoal.storage.key_models import DELETE_SIGN, VERSION
from shoal.storage.partitions.details import find_partitions
from shoal.storage.scan.tablets import scan_table
from shoal.storage.views.compiled import dictionary_values
from shoal.storage.views.definition import definition_of
from shoal.types.nested import maps

MAX_TABLE_COUNT = 1000
_NUMBERS_BATCH_ROWS = 1 << 20


Listing = Callable[["Namespace", dict[str, str]], pa.Table]  # It is given the properties of its call.


class Namespace(NamedTuple):
    """The tables that a query may name, and who is asking."""

    snapshot: Snapshot
    paths: HomePaths
    user: User
    shows_hidden: bool
    given: Mapping[str, Virtual]  # These hide stored tables of the same names.
    variables: Callable[[bool], list[tuple[str, ...]]] = lambda are_global: []  # lists those, or the session's
    listings: Mapping[str, Listing] = MappingProxyType({})  # more table functions, by name
    past: Callable[[AsOf], Snapshot] | None = None
    lakes: Lakes | None = None


def _drop_dual(tree: exp.Expr) -> None:
    for first in list(tree.find_all(exp.From)):
        if isinstance(first.this, exp.Table) and first.this.name.lower() == "dual" and not first.this.this.quoted:
            first.pop()


def _properties(call: exp.Expr) -> dict[str, str]:
    return {each.this.name.lower(): each.expression.name for each in call.expressions if isinstance(each, exp.EQ)}


def _numbers(call: exp.Expr) -> Virtual:
    given = _properties(call)
    written, value = given.pop("number", ""), given.pop("const_value", None)
    if given or not written.isdecimal() or (value is not None and not re.fullmatch(r"-?\d{1,18}", value)):
        raise InputError('numbers() takes a count and perhaps a value: numbers("number" = "10", "const_value" = "7").')
    count = int(written)

    def produce() -> Iterator[pa.Table]:
        for first in range(0, count, _NUMBERS_BATCH_ROWS):
            numbers = np.arange(first, min(first + _NUMBERS_BATCH_ROWS, count))
            yield pa.table({"number": numbers if value is None else np.full_like(numbers, int(value))})

    return Virtual(pa.schema({"number": pa.int64()}), count, produce)


def _live_entries(namespace: Namespace, table: Table, dictionary_id: int) -> Iterator[pa.Table]:
    """A dictionary keeps the values of rows that have been deleted, and no query may show those."""
    paths, snapshot = namespace.paths, namespace.snapshot
    live = dictionary_values(table, dictionary_id, partial(scan_table, paths, snapshot, table))
    yield from column_ids.entries_of(paths, snapshot, dictionary_id, live)


class _Binder:
    def __init__(self, namespace: Namespace, environment: Environment) -> None:
        self._namespace, self._snapshot = namespace, namespace.snapshot
        self._database, self._zone = environment.database, environment.zone
        self.scans: dict[str, Scan] = {}
        self.lakes: dict[str, LakeScan] = {}
        self.virtuals: dict[str, Virtual] = {}
        self.tables = Tables()
        self.mentions: dict[str, access.Mention] = {}  # by the names of their scans

    def add(self, node: exp.Table, name: str) -> None:
        written = Name.of(node, self._database)
        if (virtual := self._virtual(node, written)) is not None:
            require_whole(node)
            self.virtuals[name] = virtual
            self.tables.add_virtual(name, virtual.schema)
        elif lake_tables.is_file_function(node) or written.in_lake(self._database):
            self._add_lake(node, name, written)
        else:
            self._add_stored(node, name, written)
        point_at(node, name, written.database or self._database)

    def _virtual(self, node: exp.Table, written: Name) -> Virtual | None:
        namespace = self._namespace
        if lake_tables.is_file_function(node):
            return None
        if isinstance(node.this, exp.Anonymous):
            if listing := namespace.listings.get(node.this.name):
                return Virtual.of(listing(namespace, _properties(node.this)))
            return _numbers(node.this) if node.this.name == "numbers" else self._dictionary(node.this)
        if written.table in namespace.given and not written.database:
            return namespace.given[written.table]
        if (written.database or self._database).lower() == INFORMATION_SCHEMA:
            asker = lookup.Asker(namespace.user, self._snapshot, namespace.paths, self._database, namespace.variables)
            return lookup.find(asker, node)
        if written.table.endswith(lake_tables.SNAPSHOTS) and (name := written.in_lake(self._database)):
            return self._snapshots(name.removesuffix(lake_tables.SNAPSHOTS))
        return None

    def _snapshots(self, name: str) -> Virtual:
        self._namespace.user.require(READ, *split_table_name(name))
        rows = lake_tables.require_lakes(self._namespace.lakes).snapshots(name)
        columns = (maps.inward(in_zone(each.combine_chunks(), self._zone)) for each in rows.columns)
        return Virtual.of(pa.table(list(columns), rows.column_names))

    def _add_lake(self, node: exp.Table, name: str, written: Name) -> None:
        lake_tables.require_all_files(node)
        lakes, moment = lake_tables.require_lakes(self._namespace.lakes), lake_moment(node.meta.get(AS_OF), self._zone)
        reader = logical_views.reader_of(node, self._snapshot, self._namespace.user)
        if lake_tables.is_file_function(node):
            table = lake_tables.find_files(lakes, reader, node.this, moment)
            described = table.described
        else:
            table = lake_tables.find_in_catalog(
                lakes, reader, full_name := str(written.in_lake(self._database)), moment
            )
            described = lakes.described(full_name, moment)
            self.mentions[name] = logical_views.mention_at(node, reader, described)
        columns = {fold_identifier(each.name): each.column for each in table.columns}
        self.lakes[name] = LakeScan(name, table, columns, self._zone, moment is not None, np.arange(len(table.files)))
        self.lakes[name].indexes = declared_indexes(described.schema)
        self.tables.add_stored(name, columns, shows_hidden=False)

    def _dictionary(self, call: exp.Expr) -> Virtual:
        if len(call.expressions) != 2 or not all(each.is_string for each in call.expressions):
            raise InputError("dictionary() takes a table's name and a column's, as in dictionary('events', 'user_id').")
        (database, _, name) = call.expressions[0].name.rpartition(".")
        column = call.expressions[1].name
        user = self._namespace.user
        table = access.find_readable(self._snapshot, user, Name(database or None, name).within(self._database))
        access.require_columns(user, table, [column])
        schema = table.schema
        ids = [each.id for each in schema.columns if fold_identifier(each.name) == fold_identifier(column)]
        for view in schema.views:
            for each in definition_of(view).measures:
                if each.dictionary_id and each.source_id in ids:
                    count = self._snapshot.group_by_id(each.dictionary_id).dictionary_length
                    entries = partial(_live_entries, self._namespace, table, each.dictionary_id)
                    return Virtual(column_ids.SCHEMA, count, entries)
        raise NotFoundError(f"Column {column} has no dictionary. Make one with CREATE DICTIONARY ON {name} ({column}).")

    def _find(self, node: exp.Table, reader: User, name: str) -> tuple[Snapshot, Table]:
        if (moment := node.meta.get(AS_OF)) is None:
            return self._snapshot, access.find_readable(self._snapshot, reader, name)
        if self._namespace.past is None:
            raise InputError("The past cannot be read here. Leave out AS OF.")
        past, table = find_past_table(self._snapshot, reader, name, partial(self._namespace.past, moment))
        # Its group and its views have moved on, so no rule may count on them.
        return past, table._replace(group_id=NO_GROUP, schema=table.schema._replace(views=()))

    def _add_stored(self, node: exp.Table, name: str, written: Name) -> None:
        reader = logical_views.reader_of(node, self._snapshot, self._namespace.user)
        snapshot, table = self._find(node, reader, written.within(self._database))
        self.mentions[name] = logical_views.mention_at(node, reader, table)
        shows_hidden = self._namespace.shows_hidden and not logical_views.is_within_view(node)
        listed = list(table.schema.columns)
        if table.schema.model == UNIQUE:
            listed.insert([each.name for each in listed].index(DELETE_SIGN) + 1, VERSION)
        if WITH_ADDRESS in node.meta:
            listed += ADDRESS
        columns = {fold_identifier(column.name): column for column in listed}
        chosen = None
        if (named := node.meta.get(PARTITIONS)) and named.names:
            access.require_columns(reader, table, [column.name for column in table.schema.partition_columns])
            chosen = find_partitions(snapshot, table, named.names, are_temporary=named.are_temporary)
        self.scans[name] = Scan(
            name, self._namespace.paths, snapshot, table, columns, chosen, is_past=AS_OF in node.meta
        )
        if tablet_ids := node.meta.get(TABLETS):
            access.require_columns(reader, table, [column.name for column in table.schema.key_columns])
            access.require_columns(reader, table, [column.name for column in table.schema.partition_columns])
            keep_to_tablets(self.scans[name], tablet_ids)
        self.tables.add_stored(name, columns, shows_hidden=shows_hidden)


def _check_columns(plan: QueryPlan, binder: _Binder, views: Sequence[access.Mention]) -> None:
    for mention in (*views, *binder.mentions.values()):
        if mention.is_limited:
            used = access.used_columns(plan.query, mention)
            access.require_columns(mention.reader, mention.table, used)
    for name, mention in binder.mentions.items():
        if mention.is_limited:  # Whatever the check may have missed, DuckDB is not given the other columns.
            granted = mention.reader.granted_columns(*split_table_name(mention.table.name))
            scan = plan.table_scans[name]
            scan.columns = {own: each for own, each in scan.columns.items() if own in granted or each in ADDRESS}


class Expanded(NamedTuple):
    """A query in which views have given way to their definitions. It is good for one call of `bind`."""

    query: Query
    views: list[access.Mention]
    name: str = ""  # of the asynchronous view whose query it is


def expand(query: Query, namespace: Namespace, database: str) -> Expanded:
    require_supported(query.tree, query.sql)
    balance_chains(query.tree)
    tree = query.tree.copy()
    expansion = logical_views.Expansion(namespace.snapshot, namespace.lakes, namespace.user, database)
    if not namespace.given:
        expansion.expand(tree)
    if expansion.mentions:
        balance_chains(tree)
    return Expanded(query._replace(tree=tree), expansion.mentions)


def bind(expanded: Expanded, namespace: Namespace, environment: Environment) -> QueryPlan:
    query, tree = expanded.query, expanded.query.tree
    binder = _Binder(namespace, environment)
    read_named_views(tree, namespace.snapshot, namespace.user, environment)
    inline_ctes(tree)
    _drop_dual(tree)
    tables = [
        each
        for each in tree.find_all(exp.Table)
        if isinstance(each.this, exp.Identifier)
        or each.this.name in ("numbers", "dictionary", *namespace.listings)
        or lake_tables.is_file_function(each)
    ]
    if len(tables) > MAX_TABLE_COUNT:
        raise InputError(f"A query may name tables up to {MAX_TABLE_COUNT:,} times. Split this one up.")
    for at, table in enumerate(rename_ctes(tree, tables)):
        try:
            binder.add(table, f"__table{at}")
        except InputError as error:
            placed = blaming(table, query.sql, str(error))
            raise type(error)(str(placed), error.subject) from None
    resolved = resolve(tree, query.sql, binder.tables, environment)
    plan = QueryPlan(resolved.query, resolved.titles, resolved.types, binder.scans, binder.virtuals, binder.lakes)
    _check_columns(plan, binder, expanded.views)
    text_search.bind_searches(plan)
    borrowed = (each for each in (*expanded.views, *binder.mentions.values()) if each.reader != namespace.user)
    if any(each._replace(reader=namespace.user).is_limited for each in borrowed):
        plan.hiding_view = expanded.name or expanded.views[0].table.name
    return plan
