"""A query on its way to DuckDB. The rules each change it a little; what they leave is what runs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.catalog.schema import Column
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Rows, Table
from shoal.expressions.duckdb_sql import for_duckdb
from shoal.expressions.nodes import Call, is_modified, is_modifier
from shoal.ingest.sources.origin import short_hash
from shoal.lake.columns import LakeColumn
from shoal.lake.reading.searched import PickedSplit
from shoal.lake.table import LakeTable
from shoal.recovery.paths import HomePaths
from shoal.search.indexes.definitions import SearchIndex, declared_indexes
from shoal.search.picking import Search
from shoal.sql.planner.domains import Domain
from shoal.storage.format.reader import DataFile
from shoal.storage.scan.picked_rows import PickedRows
from shoal.storage.scan.tablets import Chunk, Matching, MergedTablet, RowGroup, plan_chunks

Reference = tuple[str, str]  # a source's alias, and a column
ScanChunk = Chunk | PickedRows
LAKE_BUCKET_COUNT = 32
MIN_CACHED_ROWS = 500_000  # A look-up of a few rows should not fill the cache, or wait for it.


class TableScan(Protocol):
    """One mention of a table, whether it is the home's or a lake's: what the planner asks of either."""

    name: str
    columns: dict[str, Column]
    domains: dict[Column, Domain]
    is_past: bool
    scored: list[Call]  # the MATCHes that its score() is of
    search: Search | None  # that has picked its rows

    @property
    def indexes(self) -> Sequence[SearchIndex]: ...

    @property
    def stored_count(self) -> int:
        """About how many rows it has before row groups are pruned or rows are picked."""

    def row_count(self, bucket: int | None = None) -> int: ...


@dataclass(eq=False)
class Scan:
    """One mention of a stored table."""

    name: str  # what DuckDB calls it
    paths: HomePaths
    snapshot: Snapshot
    table: Table
    columns: dict[str, Column]  # by folded name
    chosen: Rows | None  # its partitions, unless it has them all
    domains: dict[Column, Domain] = field(default_factory=dict)  # No row outside these values matters to the query.
    buckets: dict[int, set[int]] | None = None  # those wanted, by how many a partition has
    tablets: dict[int, set[int]] | None = None  # the buckets of each partition that the query names with TABLET
    matching: Matching | None = None
    skipped_counts: list[int] = field(default_factory=list)  # of row groups, for each tablet's share of a file
    has_slot_as_key: bool = False
    is_past: bool = False  # Its snapshot is an earlier one than the statement's.
    base: "Scan | None" = None  # A scan of a view stands in for this scan of its table.
    view_name: str = ""
    summed: set[Column] = field(default_factory=set)  # integers that are only ever added up, and so may be narrow
    substrings: dict[str, bytes] = field(default_factory=dict)  # No row that lacks one matters. By folded name.
    used_columns: dict[str, Column] = field(default_factory=dict)  # of a large scan, whose integers are fed narrow
    is_direct: bool = False  # DuckDB may read the files itself.
    is_grouped_by_text: bool = False
    scored: list[Call] = field(default_factory=list)
    search: Search | None = None

    @cached_property
    def indexes(self) -> Sequence[SearchIndex]:
        return declared_indexes(self.table.schema)

    @cached_property
    def stored_count(self) -> int:
        return int(self.snapshot.rowsets(self.table, self.chosen)["rows"].sum())

    @cached_property
    def partitions(self) -> Rows:
        return self.snapshot.partitions(self.table) if self.chosen is None else self.chosen

    def keep_to(self, partitions: Rows) -> None:
        self.chosen = self.partitions = partitions

    @property
    def wanted_buckets(self) -> dict[int, set[int]] | None:
        """By partition id, unless all are."""
        partitions, wanted = self.partitions, None
        if self.buckets is not None:
            wanted = {each: self.buckets[count] for each, count in partitions[["id", "buckets"]].tolist()}
        if self.tablets is not None:
            named = {each: self.tablets[each] for each in partitions["id"].tolist()}
            wanted = named if wanted is None else {each: own & wanted[each] for each, own in named.items()}
        return wanted

    @cached_property
    def chunks(self) -> Mapping[int, Sequence[ScanChunk]]:
        """The chunks to read, by bucket. They must not be asked for before the pruning and any search are done."""
        rowsets = self.snapshot.rowsets(self.table, self.partitions)
        rowsets = rowsets[rowsets["rows"] > 0] if self.base else rowsets
        return plan_chunks(self.paths, self.snapshot, self.table, rowsets, self.wanted_buckets, self.matching)

    @property
    def row_groups(self) -> list[RowGroup]:
        return [each for chunks in self.chunks.values() for chunk in chunks for each in chunk.row_groups]

    @property
    def files(self) -> set[DataFile]:
        if self.search is None:
            return {each.file for each in self.row_groups}
        return {each.file for each in self.picked}

    @property
    def picked(self) -> list[PickedRows]:
        return [each for chunks in self.chunks.values() for each in chunks if isinstance(each, PickedRows)]

    @property
    def merged_count(self) -> int:
        """Counts the tablets whose rows merge as they are read."""
        return sum(isinstance(chunk, MergedTablet) for chunks in self.chunks.values() for chunk in chunks)

    def row_count(self, bucket: int | None = None) -> int:
        """Counts the live rows, before any merge."""
        tablets = self.chunks.values() if bucket is None else [self.chunks.get(bucket, [])]
        return sum(chunk.row_count for chunks in tablets for chunk in chunks)


@dataclass(eq=False)
class LakeScan:
    """One mention of a lake table, or of some files."""

    name: str
    table: LakeTable
    columns: dict[str, Column]
    zone: str  # in which its moments are shown
    is_past: bool
    places: NDArray[np.intp]  # of the table's files that are to be read
    domains: dict[Column, Domain] = field(default_factory=dict)
    row_group_domains: dict[LakeColumn, Domain] = field(default_factory=dict)  # of values as the files have them
    indexes: Sequence[SearchIndex] = ()
    scored: list[Call] = field(default_factory=list)
    search: Search | None = None
    picked: dict[str, list[PickedSplit]] | None = None  # by the locations of their files

    @property
    def stored_count(self) -> int:
        return int(self.table.likely_rows.sum())

    @cached_property
    def by_bucket(self) -> dict[int, list[int]]:
        """The same file is always in the same bucket, and so goes to the backend that has it in its cache."""
        places = defaultdict(list)
        for at in self.places.tolist():
            places[short_hash(self.table.files[at].location) % LAKE_BUCKET_COUNT].append(at)
        return dict(sorted(places.items()))

    def row_count(self, bucket: int | None = None) -> int:
        return self.rows_in(self.places.tolist() if bucket is None else self.by_bucket[bucket])

    def rows_in(self, places: Sequence[int]) -> int:
        """It is an estimate, unless they have been picked."""
        if self.picked is None:
            return int(self.table.likely_rows[list(places)].sum())
        return sum(each.row_count for at in places for each in self.picked[self.table.files[at].location])


class Virtual(NamedTuple):
    """A table that is not stored."""

    schema: pa.Schema
    row_count: int | None
    produce: Callable[[], Iterator[pa.Table]]

    @classmethod
    def of(cls, rows: pa.Table) -> "Virtual":
        return cls(rows.schema, len(rows), lambda: iter([rows]))


def buckets_read(scans: list[Scan], lake: LakeScan | None) -> list[int]:
    return list(lake.by_bucket) if lake else sorted({bucket for scan in scans for bucket in scan.chunks})


@dataclass(eq=False)
class Exchange:
    """A query that runs once for each bucket. To the rest of the plan, its results together are a table."""

    name: str
    query: exp.Select
    scans: list[Scan]
    notes: list[str]
    is_partial: bool  # its results are aggregates that have yet to be merged
    lake: LakeScan | None = None  # It then has no other scan.
    schema: pa.Schema | None = None  # of its results, once a run has asked DuckDB

    @cached_property
    def sql(self) -> str:
        """It must not be asked for before the rules are done."""
        return for_duckdb(self.query)

    @property
    def buckets(self) -> list[int]:
        return buckets_read(self.scans, self.lake)


class DirectAnswer(NamedTuple):
    """All that is left to do of a query, once a search has picked its rows."""

    scan: Scan
    columns: list[Column] | None  # With None, the rows are counted.
    order: list[tuple[Column, str, str]]  # as Arrow takes it
    offset: int
    limit: int | None


@dataclass
class QueryPlan:
    query: exp.Expr
    titles: list[str]  # of its columns
    types: list[ColumnType]
    scans: dict[str, Scan]
    virtuals: dict[str, Virtual]
    lakes: dict[str, LakeScan] = field(default_factory=dict)
    has_backends: bool = False
    has_match: bool = False
    direct_answer: DirectAnswer | None = None
    exchanges: list[Exchange] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_long: bool = False  # to plan
    is_isolated: bool = False  # it runs in a process of its own
    hiding_view: str = ""  # a view of the query, through which it reads rows that its user may not read directly

    @cached_property
    def sql(self) -> str:
        """It must not be asked for before the rules are done."""
        return for_duckdb(self.query)

    @cached_property
    def column_names(self) -> set[str]:
        """Of all its tables together. It must not be asked for before the rules are done."""
        queries = [self.query, *(each.query for each in self.exchanges)]
        return {each.name for query in queries for each in query.find_all(exp.Column)}

    def without_rows(self) -> "QueryPlan":
        scans = {name: replace(scan, chosen=scan.partitions[:0]) for name, scan in self.scans.items()}
        lakes = {name: replace(scan, places=scan.places[:0]) for name, scan in self.lakes.items()}
        return replace(self, scans=scans, lakes=lakes)

    @property
    def table_scans(self) -> dict[str, TableScan]:
        return {**self.scans, **self.lakes}

    def table_scan_of(self, source: exp.Expr) -> TableScan | None:
        return self.scan_of(source) or (self.lakes.get(source.name) if isinstance(source, exp.Table) else None)

    def scan_of(self, source: exp.Expr) -> Scan | None:
        return self.scans.get(source.name) if isinstance(source, exp.Table) else None


def sources_of(select: exp.Select) -> list[exp.Expr]:
    first = select.args.get("from_")
    return [first.this, *(join.this for join in select.args.get("joins") or ())] if first else []


def reference_to(node: exp.Expr) -> Reference | None:
    node = node.unalias()
    return (node.table, node.name) if isinstance(node, exp.Column) and node.table else None


def own_nodes(root: exp.Expr) -> Iterator[exp.Expr]:
    """Subqueries are yielded, but not what is in them."""
    return root.walk(prune=lambda node: node is not root and isinstance(node, exp.Query))


def is_aggregation(node: exp.Expr) -> bool:
    """An aggregate with its FILTER, unless it is a window function."""
    bare = node
    while is_modifier(bare) and not isinstance(bare, exp.Window):
        bare = bare.this
    return isinstance(bare, exp.AggFunc) and not is_modified(node)


def grouping_sets(select: exp.Select) -> list[list[exp.Expr]] | None:
    """Returns the sets of expressions that a SELECT groups by, or None if it does not aggregate."""
    if not (group := select.args.get("group")):
        return [[]] if any(map(is_aggregation, own_nodes(select))) else None
    [first, *_] = group.expressions or [None]
    return (
        [each.expressions for each in first.expressions] if isinstance(first, exp.GroupingSets) else [group.expressions]
    )
