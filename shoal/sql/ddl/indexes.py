"""CREATE, DROP and BUILD INDEX, for the home's tables and for a lake's."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from shoal.catalog.registers import Entries, Register, change_register
from shoal.catalog.schema import Schema
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Rows
from shoal.editlog.errors import InputError, NotFoundError
from shoal.lake.lakes import split_name
from shoal.lake.reading.searched import SearchedLake
from shoal.search.indexes.definitions import SearchIndex, TermIndex, buildable, check_indexes, declared_indexes
from shoal.sql.context import Context
from shoal.sql.ddl.table_schema import make_index
from shoal.sql.parser import ast as s
from shoal.storage.key_models import merges_on_read
from shoal.storage.partitions.details import find_partitions
from shoal.storage.scan.searched_files import lacking


def _require_index(schema: Schema, name: str) -> None:
    if name not in (each.name for each in schema.indexes):
        raise NotFoundError(f"There is no index {name} on this table. SHOW INDEX lists those that it has.")


def changed(schema: Schema, clause: s.AddIndex | s.Drop) -> Schema:
    """Only the definition changes. Files get an index, or lose one, when they are written."""
    if isinstance(clause, s.Drop):
        if not clause.if_exists:
            _require_index(schema, clause.name)
        return schema._replace(indexes=tuple(each for each in schema.indexes if each.name != clause.name))
    if clause.if_not_exists and any(each.name == clause.spec.name for each in schema.indexes):
        return schema
    return schema._replace(indexes=(*schema.indexes, make_index(clause.spec, schema)))


def _to_build(schema: Schema, name: str | None) -> list[SearchIndex]:
    if name is not None:
        _require_index(schema, name)
    named = [each for each in declared_indexes(schema) if name in (None, each.name)]
    for each in named if name is not None else ():
        each.require_usable()
    return [] if merges_on_read(schema) else buildable(named)


def _require_built(indexes: Sequence[SearchIndex], is_missing: Callable[[SearchIndex], bool]) -> None:
    for index in indexes:
        if not isinstance(index, TermIndex) and is_missing(index):
            raise InputError(
                f"Some rows are left without index {index.name}: a vector of {index.column.name} is not "
                f"{index.dimension_count} finite numbers. Correct or delete those rows, and build it again."
            )


def _lacking_version(
    context: Context, indexes: Sequence[SearchIndex], version: int, snapshot: Snapshot, rowsets: Rows
) -> Rows:
    """A compaction may have merged the rowset with that version meanwhile."""
    own = rowsets[(rowsets["first_version"] <= version) & (version <= rowsets["last_version"])]
    return lacking(context.engine.home.paths, snapshot, own, indexes)


def build(context: Context, name: s.Name, clause: s.BuildIndex) -> None:
    """Writes each rowset that lacks an index again, as a compaction of its own. Loads and queries go on meanwhile."""
    home, compactor = context.engine.home, context.engine.compactor
    home.require_writable()
    table = context.table(snapshot := home.snapshot(), name)
    indexes = _to_build(table.schema, clause.name)
    partitions = snapshot.partitions(table)
    if (named := clause.partitions) and named.names:
        partitions = find_partitions(snapshot, table, named.names, are_temporary=named.are_temporary)
    rowsets = lacking(home.paths, snapshot, snapshot.rowsets(table, partitions), indexes)
    bounds = {own_id: (lower, upper) for own_id, lower, upper in partitions[["id", "lower", "upper"]].tolist()}
    progress, done_count, row_count = context.job.watching(context.progress), 0, int(rowsets["rows"].sum())
    with compactor.indexing(table.id):
        for partition_id, version, own_count in rowsets[["partition_id", "last_version", "rows"]].tolist():

            def report(written_count: int, before_count: int = done_count) -> None:
                progress("Indexing rows", min(before_count + written_count, row_count), row_count)

            report(0)
            choose = partial(_lacking_version, context, indexes, version)
            compactor.compact_now((table.id, *bounds[partition_id]), choose, context.job, progress, report)
            done_count += own_count
    now = home.snapshot()
    earlier, versions = now.rowsets(table, partitions), dict(partitions[["id", "version"]].tolist())
    # A load that began before the index was created may have committed since.
    earlier = earlier[earlier["first_version"] <= np.array(list(map(versions.get, earlier["partition_id"].tolist())))]
    _require_built(indexes, lambda index: len(lacking(home.paths, now, earlier, [index])) > 0)


def is_of_lake(statement: s.Statement, database: str) -> bool:
    """Whether it changes only the indexes of a lake table. The home keeps those, and the lake knows nothing of them."""
    if not isinstance(statement, s.Alter) or not statement.table.in_lake(database):
        return False
    kinds = (each.kind if isinstance(each, s.Drop) else type(each) for each in statement.clauses)
    return all(each in ("INDEX", s.AddIndex, s.BuildIndex) for each in kinds)


def _build_in_cache(context: Context, name: str, clause: s.BuildIndex) -> None:
    if clause.partitions:
        raise InputError("A lake table's indexes are built for all its files. Leave out PARTITIONS.")
    table, schema = context.lakes.table(name), context.lakes.described(name).schema
    indexes, progress = _to_build(schema, clause.name), context.job.watching(context.progress)
    searched = SearchedLake(table, buildable(declared_indexes(schema)), context.engine.cache())
    indexes = [each for each in indexes if each.key in searched.index_keys]
    done_count, missing = 0, set[SearchIndex]()
    for span in searched.spans(indexes, is_pruned=False) if indexes else ():
        if span.segment is None:
            raise InputError(f"The cache has no room for the indexes of {name}. Raise SHOAL_CACHE_SIZE.")
        missing.update(each for each in indexes if not span.has(each))
        progress("Indexing rows", done_count := done_count + span.row_count, None)
    _require_built(indexes, missing.__contains__)


def change_in_lake(context: Context, statement: s.Alter) -> None:
    name = str(statement.table.in_lake(context.database))

    def change(entries: Entries) -> None:
        lakes = context.engine.lakes()
        before = schema = lakes.described(name).schema
        for clause in statement.clauses:
            assert isinstance(clause, s.AddIndex | s.Drop)
            schema = changed(schema, clause)
        check_indexes(schema)
        catalog = split_name(name)[0]
        entries[catalog] = lakes.definition(catalog).indexing(name, schema, before)

    if isinstance(statement.clauses[0], s.BuildIndex):
        _build_in_cache(context, name, statement.clauses[0])
    else:
        change_register(context.engine.home, Register.LAKE_CATALOGS, change)
