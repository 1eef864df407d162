"""The catalog at one log position, for readers. It never changes and never waits for a writer."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shoal.catalog.edits import CommitLoad, ExpectRowsets
from shoal.catalog.queries import (
    earlier_receipt,
    prepared_load,
    read_group,
    read_transaction,
    rowsets_digest,
    task_receipt,
    version_sum,
)
from shoal.catalog.relation import successor
from shoal.catalog.schema import DEFAULT_DATABASE, Schema, View, decode_schema, split_table_name
from shoal.catalog.sources import FILE, SAMPLE_COUNT, Fate, Source, Span
from shoal.catalog.state import (
    COUNTER_BIT,
    NOT_COMMITTED,
    PARTITIONS,
    TEMPORARY,
    State,
    id_key,
    name_key,
    pair_key,
    partition_key,
    rows_of,
)
from shoal.catalog.tablets import Tablets
from shoal.catalog.values import (
    DEAD_BIT,
    GLOBAL_PREFIX,
    MAX_BOUND,
    MIN_BOUND,
    NO_BACKEND,
    Counts,
    Dropped,
    Feed,
    FeedTotals,
    Group,
    Partition,
    Receipt,
    Rows,
    Status,
    Table,
    Transaction,
)
from shoal.editlog.errors import InputError, NotFoundError, UnknownDatabaseError, UnknownTableError


class Snapshot:
    """While a snapshot is referenced, no file that it lists is deleted."""

    def __init__(self, state: State) -> None:
        self._state = state  # frozen
        self.position = state.position
        self._last_table: Table | None = None  # a load asks for its table many times
        self.time_ms = state.time_ms  # of the newest commit
        self.incarnation = state.incarnation  # changes with each restore and salvage

    def digest(self) -> str:
        """Equal for two snapshots exactly when their content is."""
        return self._state.digest()

    def databases(self) -> list[str]:
        return sorted(self._name(database_id) for database_id in self._state.databases.scan()["id"].tolist())

    def find_database_id(self, name: str) -> int | None:
        return self._state.find_id("database", 0, name)

    def database_id(self, name: str) -> int:
        database_id = self.find_database_id(name)
        if database_id is None:
            raise UnknownDatabaseError(f"There is no database {name}. SHOW DATABASES lists them.", name)
        return database_id

    def table_ids(self, database: str | None = None) -> NDArray[np.int64]:
        tables = self._state.tables.scan()
        chosen = tables["live"] == 1
        if database is not None:
            chosen &= tables["database_id"] == self.database_id(database)
        return np.asarray(tables["id"][chosen], np.int64)

    def tables(self, database: str | None = None) -> list[str]:
        """Full names, sorted. Views are among them."""
        return sorted(self.table_by_id(table_id).name for table_id in self.table_ids(database).tolist())

    def find_table_or_view(self, name: str) -> Table | None:
        database, table = split_table_name(name)
        if (last := self._last_table) is not None and last.name == f"{database}.{table}":
            return last
        table_id = self._state.find_id("table", self.find_database_id(database) or 0, table)
        if table_id is None:
            return None
        self._last_table = found = self._table(table_id, f"{database}.{table}")
        return found

    def table_or_view(self, name: str) -> Table:
        table = self.find_table_or_view(name)
        if table is None:
            database = split_table_name(name)[0]  # the asker may have no business in the others
            table_ids = self.table_ids(database)[:21].tolist() if self.find_database_id(database) else []
            known = [self.table_by_id(table_id).name for table_id in table_ids]
            message = f"There is no table {name}. The tables of {database} are: {_some(sorted(known))}."
            raise UnknownTableError(message, name)
        return table

    def find_table(self, name: str) -> Table | None:
        """Raises for a logical view, which would otherwise pass for an empty table."""
        table = self.find_table_or_view(name)
        return None if table is None else _stored(table)

    def table(self, name: str) -> Table:
        return _stored(self.table_or_view(name))

    def table_by_id(self, table_id: int) -> Table:
        """Also finds a dropped table, until it is purged."""
        return self._table(int(table_id), None)

    def find_table_by_id(self, table_id: int) -> Table | None:
        """Also finds a dropped table, until it is purged."""
        if (last := self._last_table) is not None and last.id == table_id:
            return last
        return None if self._state.table_row(table_id) is None else self._table(table_id, None)

    def is_live(self, table_id: int) -> bool:
        """Whether there is such a table, and it has not been dropped."""
        row = self._state.table_row(table_id)
        return row is not None and bool(row.live)

    def tables_where(self, is_wanted: Callable[[Schema], object], *, with_dropped: bool = False) -> list[Table]:
        """Equal schemas are stored once, so `is_wanted` is asked once for all tables that share one."""
        schema_ids = self._state.schemas.scan()["id"].tolist()
        wanted = [each for each in schema_ids if is_wanted(decode_schema(self._state.blob(each)))]
        if not wanted:
            return []
        tables = self._state.tables.scan()
        return self._chosen_tables(tables[np.isin(tables["schema_id"], np.array(wanted, np.uint64))], with_dropped)

    def find_group(self, name: str, database: str = DEFAULT_DATABASE) -> Group | None:
        parent_id = 0 if name.startswith(GLOBAL_PREFIX) else self.find_database_id(database) or 0
        group_id = self._state.find_id("colocate group", parent_id, name)
        return None if group_id is None else self.group_by_id(group_id)

    def group_by_id(self, group_id: int) -> Group:
        return read_group(self._state, group_id)

    def find_group_by_id(self, group_id: int) -> Group | None:
        return None if self._state.group_row(group_id) is None else read_group(self._state, group_id)

    def groups(self) -> list[Group]:
        """The colocate groups, and the groups without tables that hold a column's dictionary."""
        return [self.group_by_id(group_id) for group_id in self._state.groups.scan()["id"].tolist()]

    def members(self, group_id: int, *, with_dropped: bool = False) -> list[Table]:
        """The tables of a colocate group, oldest first."""
        tables = self._state.tables.scan()
        return self._chosen_tables(tables[tables["group_id"] == group_id], with_dropped)

    def partitions(self, table: Table, lower: int = MIN_BOUND, upper: int = MAX_BOUND) -> Rows:
        """The partitions that overlap [lower, upper), in order, by binary search. Fields are as in `Partition`."""
        start = stop = b""
        if lower < upper:
            last = self._partition_above(table, upper - 1)
            start = partition_key(table.id, lower + 1)
            stop = successor(id_key(table.id) if last is None else partition_key(table.id, last.upper)) or b""
        partitions = self._state.partitions.scan(start, stop)
        return partitions[partitions["lower"] < upper][list(Partition._fields)]

    def partition_at(self, table: Table, value: int = MIN_BOUND) -> Partition | None:
        """The partition that holds a value. An unpartitioned table's only one holds them all."""
        partition = self._partition_above(table, value)
        return partition if partition is not None and partition.lower <= value else None

    def set_aside(self, table: Table, *, are_temporary: bool) -> Rows:
        """Its temporary partitions, or its dropped ones, the oldest first. Fields are as in `Partition`."""
        held = rows_of(self._state.dropped, table.id)
        held = held[(held["id"] != table.id) & ((held["dropped_ms"] == TEMPORARY) == are_temporary)]
        held, partitions = held[held["dropped_ms"].argsort(kind="stable")], np.zeros(len(held), PARTITIONS.dtype)
        for field in Partition._fields:
            partitions[field] = held[field]
        return partitions[list(Partition._fields)]

    def dropped_ms(self, table: Table, partition_id: int) -> int:
        """When a partition that can still be recovered was dropped."""
        row = self._state.dropped.get(pair_key(table.id, partition_id))
        if row is None:
            raise NotFoundError(f"Partition {partition_id} is not among the dropped partitions that can be recovered.")
        return int(row[0])

    def detail(self, partition_id: int) -> bytes:
        return self._state.blob(partition_id)

    def counter(self, table: Table) -> int | None:
        stored = self._state.blob(table.id | COUNTER_BIT)
        return int.from_bytes(stored, "little") if stored else None

    def rowsets(self, table: Table, partitions: Rows | None = None) -> Rows:
        """The rowsets of these partitions, or of all: by partition id, and oldest first."""
        ids = (self.partitions(table) if partitions is None else partitions)["id"]
        low, high = (int(ids.min()), int(ids.max()) + 1) if len(ids) else (0, 0)
        rowsets = self._state.rowsets.scan(pair_key(table.id, low), pair_key(table.id, high))
        return rowsets if len(ids) == 1 else rowsets[np.isin(rowsets["partition_id"], ids)]

    def stored_rowsets(self, owner_id: int) -> Rows:
        """All of a table's or a view's, with those of dropped and temporary partitions."""
        return rows_of(self._state.rowsets, owner_id)

    def partition_rowsets(self, owner_id: int, partition_id: int) -> Rows:
        """Oldest first. The partition may be a dropped or a temporary one."""
        return rows_of(self._state.rowsets, owner_id, partition_id)

    def marks(self, table_id: int, partition_id: int) -> Rows:
        """The rowsets that hold the bitmaps of a partition's dead rows, oldest first."""
        return self.partition_rowsets(table_id | DEAD_BIT, partition_id)

    def expecting(self, table_id: int, partition_id: int, through_version: int) -> ExpectRowsets:
        """The edit that holds while a partition's rowsets up to a version, and its marks, are as they are here."""
        digest = rowsets_digest(self._state, table_id, partition_id, through_version)
        return ExpectRowsets(table_id, partition_id, through_version, digest)

    def deleted_counts(self, rowsets: Rows) -> NDArray[np.uint64]:
        """For each of these rowsets of one DUPLICATE table, how many of its rows DELETE has marked."""
        counts = np.zeros(len(rowsets), np.uint64)
        if self._state.deleted.count and len(rowsets):
            deleted = rows_of(self._state.deleted, int(rowsets["table_id"][0]))
            totals = np.append(np.uint64(0), deleted["rows"].cumsum())
            ids = deleted["rowset_id"]
            counts = totals[ids.searchsorted(rowsets["id"], "right")] - totals[ids.searchsorted(rowsets["id"])]
        return counts

    def row_counts(self, rowsets: Rows) -> NDArray[np.uint64]:
        """The rows of each of a table's rowsets, less those that DELETE has marked. Equal keys have yet to merge."""
        counts: NDArray[np.uint64] = rowsets["rows"] - self.deleted_counts(rowsets)
        return counts

    def retired_since(self, position: int) -> Rows:
        """The garbage of later commits. It is all there if someone has a snapshot of that position."""
        return self._state.garbage.scan(id_key(position + 1), id_key(self.position + 1))

    def cold_stores_of(self, rowsets: Rows) -> NDArray[np.uint64]:
        """For each of these rowsets, or of these garbage files, the id of the store that it has cooled to, or 0."""
        if not self._state.cooled.count or not len(rowsets):
            return np.zeros(len(rowsets), np.uint64)
        owner_ids = rowsets["table_id"]
        cooled = self._state.cooled.scan(id_key(int(owner_ids.min())), id_key(int(owner_ids.max()) + 1))
        cooled = np.append(np.zeros(1, cooled.dtype), np.sort(cooled, order="id"))
        found = cooled[cooled["id"].searchsorted(rowsets["id"], "right") - 1]
        store_ids: NDArray[np.uint64] = found["store_id"] * (found["id"] == rowsets["id"])
        return store_ids

    def dictionary_segments(self, group_id: int) -> Rows:
        return rows_of(self._state.rowsets, group_id)

    def slot_counts(self, group: Group) -> NDArray[np.int64]:
        """How many slots each bucket of a group's dictionary has given out."""
        entries = rows_of(self._state.entries, group.id)
        return np.bincount(entries["bucket"], entries["rows"], group.buckets).astype(np.int64)

    def entries(self, table_id: int, rowset_id: int) -> Rows:
        """A rowset's share of each tablet that it has rows for, by bucket."""
        return rows_of(self._state.entries, table_id, rowset_id)

    def placement(self, table: Table) -> NDArray[np.int64]:
        """The backend of each bucket; 0 where none was given."""
        placed = self.placement_of(table.group_id or table.id)
        return placed if len(placed) else np.full(table.buckets, NO_BACKEND, np.int64)

    def placement_of(self, owner_id: int) -> NDArray[np.int64]:
        """Of a colocate group, or of a table outside any. It is empty if none was given."""
        return rows_of(self._state.placements, owner_id)["backend"].astype(np.int64)

    def tablets(self, table: Table) -> Rows:
        """Every tablet, in partition order, with its backend and its totals of rows and bytes."""
        return self._tablets.of_table(table, self.partitions(table), self.placement(table))

    def locate_tablets(self, tablet_ids: ArrayLike) -> Rows:
        """The table, partition and bucket of each tablet id; zeros for one that is not of a live partition."""
        return self._tablets.locate(tablet_ids)

    def backend_tablets(self, backend: int) -> NDArray[np.int64]:
        """The ids of the tablets that are placed on a backend, ascending."""
        return self._tablets.on_backend(backend)

    def tablets_by_table(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The ids of all tables, ascending, and how many tablets each has."""
        table_ids = self.table_ids()
        return table_ids, self._tablets.counts_by_table(table_ids)

    def tablets_by_backend(self) -> dict[int, int]:
        """How many tablets are placed on each backend."""
        return self._tablets.counts_by_backend(self.table_ids())

    def partition_count(self, table_ids: NDArray[np.int64]) -> int:
        """Counts the partitions of these tables together."""
        return int(np.isin(self._tablets.ranges[2], table_ids).sum())

    def sources(self, table: Table, key: int = FILE) -> list[Source]:
        """The table's files, or the frames that have this digest. The oldest are first."""
        if self._state.sources.first(pair_key(table.id, key), successor(pair_key(table.id, key))) is None:
            return []  # as for most frames, and cheaper to find out than an array is to make
        return [Source._make(row[1:]) for row in rows_of(self._state.sources, table.id, key).tolist()]

    def samples(self, table: Table) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
        """The ids of the table's files, and for each a row of hashes of some of its rows."""
        rows = rows_of(self._state.samples, table.id)
        return rows["source_id"], np.frombuffer(rows["hashes"].tobytes(), "<u8").reshape(-1, SAMPLE_COUNT)

    def spans(self, table: Table) -> Rows:
        """Every span of the table's sources once, with its fate now, by source and range. Fields are as in `Span`."""
        spans = rows_of(self._state.spans, table.id)
        is_present = spans["fate"] == Fate.PRESENT
        spans = spans[np.lexsort([spans["position"], is_present, spans["order"], spans["source_id"]])]
        keys = spans[["source_id", "order"]]
        is_last = np.ones(len(spans), np.bool_)
        is_last[:-1] = keys[1:] != keys[:-1]
        latest: Rows = spans[is_last][list(Span._fields)]
        return latest

    def feeds(self) -> list[Feed]:
        """Those of dropped tables too."""
        return [
            Feed(table_id, feed_id, epoch, committed_ms, FeedTotals(*totals), self._state.blob(feed_id))
            for table_id, feed_id, epoch, committed_ms, *totals in self._state.feeds.scan().tolist()
        ]

    def feed_epoch(self, feed: Feed) -> int:
        """Its epoch in this snapshot, or 0 if it is not there."""
        epoch: int = (self._state.feeds.get(pair_key(feed.table_id, feed.id)) or (0,))[0]
        return epoch

    def offsets(self, feed: Feed) -> dict[int, int]:
        """By partition, the next offset to be read. One that is not listed is read from 0."""
        return dict(rows_of(self._state.offsets, feed.table_id, feed.id)[["partition", "next"]].tolist())

    def version_sum(self, table: Table) -> int:
        """A number that changes with every write to the table."""
        return version_sum(self._state, table.id)

    def committed_labels(self) -> Rows:
        """The hash, table, transaction, content and row count of each label that stands for a committed load."""
        labels = self._state.labels.scan()
        committed: Rows = labels[labels["committed_ms"] != NOT_COMMITTED]
        return committed

    def receipt(self, table: Table, label: str, content: int = 0) -> Receipt | None:
        """The receipt of this very load, if it was committed. Raises if the label stands for another load."""
        row = self._state.labels.get(name_key("label", table.database_id, label))
        if row is None or row[-1] == NOT_COMMITTED:
            return None
        return earlier_receipt(self._state, row, label, table.id, content)

    def task_receipt(self, table: Table, task_key: str) -> Receipt | None:
        """The receipt of the attempt that did a task, if one has."""
        return task_receipt(self._state, table.id, task_key)

    def find_label(self, label: str, database: str = DEFAULT_DATABASE) -> Transaction | None:
        """The load that holds a label: a committed one, or a prepared one, which may be past its deadline."""
        row = self._state.labels.get(name_key("label", self.find_database_id(database) or 0, label))
        if row is None or not ((owner := self._state.table_row(row[0])) and owner.live):
            return None
        table_id, transaction_id, _, rows, at = row
        if at == NOT_COMMITTED:
            return self.transaction(transaction_id)
        return Transaction(transaction_id, label, table_id, Status.COMMITTED, rows, at)

    def transaction(self, transaction_id: int) -> Transaction:
        return read_transaction(self._state, transaction_id)

    def find_committed(self, transaction_id: int) -> Transaction | None:
        """A committed load by its id, while its label lasts. Labels are kept as hashes, so it has none to show."""
        labels = self._state.labels.scan()
        found = labels[(labels["transaction_id"] == transaction_id) & (labels["committed_ms"] != NOT_COMMITTED)]
        if not len(found):
            return None
        table_id, rows, at = found[["table_id", "rows", "committed_ms"]][0].tolist()
        return Transaction(transaction_id, "", table_id, Status.COMMITTED, rows, at)

    def transactions(self, *statuses: Status) -> Iterator[Transaction]:
        """The loads of two phases that are still remembered and have one of these statuses, newest first."""
        rows = self._state.transactions.scan()
        return map(self.transaction, rows["id"][np.isin(rows["status"], statuses)][::-1].tolist())

    def prepared_load(self, transaction_id: int) -> CommitLoad:
        """What a load that is still prepared will publish."""
        return prepared_load(self._state, transaction_id)[1]

    def prepared_incarnation(self, transaction_id: int) -> int:
        """The incarnation in the names of a prepared load's files."""
        return prepared_load(self._state, transaction_id)[2]

    def could_commit(self, load: CommitLoad) -> bool:
        """Whether its table and its partitions are still as they were when its files were written."""
        if not self.is_live(load.table_id):
            return False
        table = self.table_by_id(load.table_id)
        present = np.append(self.partitions(table)["id"], self.set_aside(table, are_temporary=True)["id"])
        wanted = [rowset.partition_id for rowset in load.rowsets]
        return table.schema_version == load.schema_version and bool(np.isin(wanted, present).all())

    def find_prepared(self, label: str, database: str = DEFAULT_DATABASE) -> Transaction | None:
        row = self._state.labels.get(name_key("label", self.find_database_id(database) or 0, label))
        return self.transaction(row[1]) if row is not None and row[-1] == NOT_COMMITTED else None

    def prepared(self) -> list[Transaction]:
        return list(self.transactions(Status.PREPARED))[::-1]

    def dropped(self) -> list[Dropped]:
        return [
            Dropped(own_id, table_id, self.table_by_id(table_id).name, None if own_id == table_id else (low, high), at)
            for table_id, own_id, at, low, high, *_ in self._state.dropped.scan().tolist()
            if at != TEMPORARY
        ]

    def counts(self) -> Counts:
        state = self._state
        last_ids, partition_ids, _ = self._tablets.ranges
        return Counts(
            databases=state.databases.count,
            tables=int(state.databases.scan()["table_count"].sum()),
            partitions=len(last_ids),
            tablets=int((last_ids - partition_ids).sum()),
            groups=state.groups.count,
            rowsets=state.rowsets.count,
            labels=state.labels.count,
            prepared_loads=int((state.transactions.scan()["status"] == Status.PREPARED).sum()),
            dropped=int((state.dropped.scan()["dropped_ms"] != TEMPORARY).sum()),
            garbage_files=state.garbage.count,
            array_bytes=state.size_bytes,
        )

    @cached_property
    def _tablets(self) -> Tablets:
        return Tablets(self._state)

    def _chosen_tables(self, tables: Rows, with_dropped: bool) -> list[Table]:
        if not with_dropped:
            tables = tables[tables["live"] == 1]
        return [self.table_by_id(table_id) for table_id in tables["id"].tolist()]

    def _name(self, object_id: int) -> str:
        return self._state.blob(object_id).decode()

    def _table(self, table_id: int, name: str | None) -> Table:
        row = self._state.table_row(table_id)
        if row is None:
            raise NotFoundError(f"There is no table with id {table_id}.")
        name = name or self._name(table_id)
        name = name if "." in name else f"{self._name(row.database_id)}.{name}"
        schema = decode_schema(self._state.blob(row.schema_id))
        return Table(table_id, row.database_id, name, schema, row.schema_version, row.buckets, row.group_id)

    def _partition_above(self, table: Table, value: int) -> Partition | None:
        """The first partition whose upper bound is above the value."""
        if value >= MAX_BOUND:
            return None
        row = self._state.partitions.first(partition_key(table.id, value + 1), successor(id_key(table.id)))
        return None if row is None else Partition._make(row[2:])


class WithViews(Snapshot):
    """A snapshot that shows other views in place of some of those that are stored."""

    def __init__(self, stored: Snapshot, views: Mapping[View, View]) -> None:
        super().__init__(stored._state)
        self._stored, self._views = stored, views  # the first keeps the files

    def _table(self, table_id: int, name: str | None) -> Table:
        table = super()._table(table_id, name)
        views = tuple(self._views.get(view, view) for view in table.schema.views)
        return table._replace(schema=table.schema._replace(views=views))


class OpenSnapshots:
    """Knows which snapshots are still referenced in this process."""

    def __init__(self) -> None:
        self._positions: dict[weakref.ref[Snapshot], int] = {}

    def take(self, draft: State) -> Snapshot:
        snapshot = Snapshot(draft.freeze())
        self._positions[weakref.ref(snapshot, self._positions.pop)] = snapshot.position
        return snapshot

    def oldest_position(self) -> int:
        return min(self._positions.copy().values())  # any thread may drop one meanwhile


def _stored(table: Table) -> Table:
    if table.schema.is_logical_view:
        raise InputError(f"{table.name} is a view, and has no rows of its own. Name a table, or a materialized view.")
    return table


def _some(names: list[str]) -> str:
    return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "") or "none"
