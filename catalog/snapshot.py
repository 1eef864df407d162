"""The catalog at one log position, for readers. It never changes and never waits for a writer."""

import weakref
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shoal.catalog.apply.loads import earlier_receipt, read_transaction, task_receipt
from shoal.catalog.apply.objects import read_group
from shoal.catalog.relation import Rows, successor
from shoal.catalog.schema import DEFAULT_DATABASE, decode_schema, split_table_name
from shoal.catalog.state import (
    COUNTER_BIT,
    GLOBAL_PREFIX,
    MAX_BOUND,
    MIN_BOUND,
    NO_BACKEND,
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
from shoal.catalog.values import Counts, Dropped, Group, Partition, Receipt, Status, Table, Transaction
from shoal.editlog.errors import NotFoundError

TABLET = np.dtype(
    [("id", "i8"), ("partition_id", "i8"), ("bucket", "i8"), ("backend", "i8"), ("rows", "i8"), ("bytes", "i8")]
)
LOCATION = np.dtype([("table_id", "i8"), ("partition_id", "i8"), ("bucket", "i8")])


class Snapshot:
    """While a snapshot is referenced, no file that it lists is deleted."""

    def __init__(self, state: State) -> None:
        self.state = state  # frozen
        self.position = state.position

    def digest(self) -> str:
        """Equal for two snapshots exactly when their content is."""
        return self.state.digest()

    def databases(self) -> list[str]:
        return sorted(self._name(database_id) for database_id in self.state.databases.scan()["id"].tolist())

    def find_database_id(self, name: str) -> int | None:
        return self.state.find_id("database", 0, name)

    def database_id(self, name: str) -> int:
        database_id = self.find_database_id(name)
        if database_id is None:
            raise NotFoundError(f"There is no database {name}. SHOW DATABASES lists them.")
        return database_id

    def table_ids(self, database: str | None = None) -> NDArray[np.int64]:
        tables = self.state.tables.scan()
        chosen = tables["live"] == 1
        if database is not None:
            chosen &= tables["database_id"] == self.database_id(database)
        return np.asarray(tables["id"][chosen], np.int64)

    def tables(self, database: str | None = None) -> list[str]:
        """Full names, sorted."""
        return sorted(self.table_by_id(table_id).name for table_id in self.table_ids(database).tolist())

    def find_table(self, name: str) -> Table | None:
        database, table = split_table_name(name)
        table_id = self.state.find_id("table", self.find_database_id(database) or 0, table)
        return None if table_id is None else self._table(table_id, f"{database}.{table}")

    def table(self, name: str) -> Table:
        table = self.find_table(name)
        if table is None:
            database = split_table_name(name)[0]  # the asker may have no business in the others
            table_ids = self.table_ids(database)[:21].tolist() if self.find_database_id(database) else []
            known = [self.table_by_id(table_id).name for table_id in table_ids]
            raise NotFoundError(f"There is no table {name}. The tables of {database} are: {_some(sorted(known))}.")
        return table

    def table_by_id(self, table_id: int) -> Table:
        """Also finds a dropped table, until it is purged."""
        return self._table(int(table_id), None)

    def find_group(self, name: str, database: str = DEFAULT_DATABASE) -> Group | None:
        parent_id = 0 if name.startswith(GLOBAL_PREFIX) else self.find_database_id(database) or 0
        group_id = self.state.find_id("colocate group", parent_id, name)
        return None if group_id is None else self.group_by_id(group_id)

    def group_by_id(self, group_id: int) -> Group:
        return read_group(self.state, group_id)

    def partitions(self, table: Table, lower: int = MIN_BOUND, upper: int = MAX_BOUND) -> Rows:
        """The partitions that overlap [lower, upper), in order, by binary search. Fields are as in `Partition`."""
        start = stop = b""
        if lower < upper:
            last = self._partition_above(table, upper - 1)
            start = partition_key(table.id, lower + 1)
            stop = successor(id_key(table.id) if last is None else partition_key(table.id, last.upper)) or b""
        partitions = self.state.partitions.scan(start, stop)
        return partitions[partitions["lower"] < upper][list(Partition._fields)]

    def partition_at(self, table: Table, value: int = MIN_BOUND) -> Partition | None:
        """The partition that holds a value. An unpartitioned table's only one holds them all."""
        partition = self._partition_above(table, value)
        return partition if partition is not None and partition.lower <= value else None

    def set_aside(self, table: Table, *, are_temporary: bool) -> Rows:
        """Its temporary partitions, or its dropped ones, the oldest first. Fields are as in `Partition`."""
        held = rows_of(self.state.dropped, table.id)
        held = held[(held["id"] != table.id) & ((held["dropped_ms"] == TEMPORARY) == are_temporary)]
        held, partitions = held[held["dropped_ms"].argsort(kind="stable")], np.zeros(len(held), PARTITIONS.dtype)
        for field in Partition._fields:
            partitions[field] = held[field]
        return partitions[list(Partition._fields)]

    def detail(self, partition_id: int) -> bytes:
        return self.state.blob(partition_id)

    def counter(self, table: Table) -> int | None:
        stored = self.state.blob(table.id | COUNTER_BIT)
        return int.from_bytes(stored, "little") if stored else None

    def rowsets(self, table: Table, partitions: Rows | None = None) -> Rows:
        """The rowsets of these partitions, or of all: by partition id, and oldest first."""
        ids = (self.partitions(table) if partitions is None else partitions)["id"]
        low, high = (int(ids.min()), int(ids.max()) + 1) if len(ids) else (0, 0)
        rowsets = self.state.rowsets.scan(pair_key(table.id, low), pair_key(table.id, high))
        return rowsets if len(ids) == 1 else rowsets[np.isin(rowsets["partition_id"], ids)]

    def dictionary_segments(self, group_id: int) -> Rows:
        return rows_of(self.state.rowsets, group_id)

    def entries(self, table_id: int, rowset_id: int) -> Rows:
        """A rowset's share of each tablet that it has rows for, by bucket."""
        return rows_of(self.state.entries, table_id, rowset_id)

    def placement(self, table: Table) -> NDArray[np.int64]:
        """The backend of each bucket; 0 where none was given."""
        placed = rows_of(self.state.placements, table.group_id or table.id)["backend"].astype(np.int64)
        return placed if len(placed) else np.full(table.buckets, NO_BACKEND, np.int64)

    def tablets(self, table: Table) -> Rows:
        """Every tablet, in partition order, with its backend and its totals of rows and bytes."""
        partitions = self.partitions(table)
        partition_ids, sizes = partitions["id"].astype(np.int64), partitions["buckets"].astype(np.int64)
        starts = sizes.cumsum() - sizes
        tablets = np.zeros(int(sizes.sum()), TABLET)
        tablets["partition_id"] = partition_ids.repeat(sizes)
        tablets["bucket"] = np.arange(len(tablets)) - starts.repeat(sizes)
        tablets["id"] = tablets["partition_id"] + 1 + tablets["bucket"]
        tablets["backend"] = self.placement(table)[tablets["bucket"] % table.buckets]
        rowsets, entries = rows_of(self.state.rowsets, table.id), rows_of(self.state.entries, table.id)
        entry_partitions = rowsets["partition_id"][_index_in(rowsets["id"], entries["rowset_id"])]
        at = _index_in(partition_ids, entry_partitions)
        entries, at = entries[at >= 0], at[at >= 0]  # the others are of dropped partitions
        targets = starts[at] + entries["bucket"]
        for field in ("rows", "bytes"):
            np.add.at(tablets[field], targets, entries[field].astype(np.int64))
        return tablets

    def locate_tablets(self, tablet_ids: ArrayLike) -> Rows:
        """The table, partition and bucket of each tablet id; zeros for one that is not of a live partition."""
        ids = np.atleast_1d(np.asarray(tablet_ids, np.int64))
        last_ids, partition_ids, table_ids = self._tablet_ranges
        found = np.zeros(len(ids), LOCATION)
        at = last_ids.searchsorted(ids)
        inside = at < len(last_ids)
        inside[inside] = partition_ids[at[inside]] < ids[inside]
        at = at[inside]
        found["table_id"][inside], found["partition_id"][inside] = table_ids[at], partition_ids[at]
        found["bucket"][inside] = ids[inside] - partition_ids[at] - 1
        return found

    def backend_tablets(self, backend: int) -> NDArray[np.int64]:
        """The ids of the tablets that are placed on a backend, ascending."""
        pages = (self.state.placements.layout.join(*page) for page in self.state.placements.pages())
        placed = np.concatenate([self.state.placements.scan(b"", b"")] + [p[p["backend"] == backend] for p in pages])
        last_ids, partition_ids, table_ids = self._tablet_ranges
        tables = self.state.tables.scan()
        tables = tables[tables["id"].astype(np.int64).searchsorted(table_ids)]
        owners = np.where(tables["group_id"] > 0, tables["group_id"], tables["id"]).astype(np.int64)
        placed_owners = placed["owner_id"].astype(np.int64)
        first = placed_owners.searchsorted(owners)
        ranges, nth = _expand(placed_owners.searchsorted(owners, "right") - first)
        buckets = placed["bucket"][first[ranges] + nth].astype(np.int64)
        # A partition with more buckets than its table repeats the table's placement.
        period = tables["buckets"][ranges].astype(np.int64)
        pairs, lap = _expand(-((partition_ids[ranges] + buckets - last_ids[ranges]) // period))
        return np.sort(partition_ids[ranges[pairs]] + 1 + buckets[pairs] + lap * period[pairs])

    def tablets_by_table(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The ids of all tables, ascending, and how many tablets each has."""
        table_ids, (last_ids, partition_ids, owners) = self.table_ids(), self._tablet_ranges
        tablets = np.bincount(table_ids.searchsorted(owners), last_ids - partition_ids, len(table_ids))
        return table_ids, tablets.astype(np.int64)

    def receipt(self, table: Table, label: str, content: int = 0) -> Receipt | None:
        """The receipt of this very load, if it was committed. Raises if the label stands for another load."""
        row = self.state.labels.get(name_key("label", table.database_id, label))
        if row is None or row[-1] == NOT_COMMITTED:
            return None
        return earlier_receipt(self.state, row, label, table.id, content)

    def task_receipt(self, table: Table, task_key: str) -> Receipt | None:
        """The receipt of the attempt that did a task, if one has."""
        return task_receipt(self.state, table.id, task_key)

    def find_label(self, label: str, database: str = DEFAULT_DATABASE) -> Transaction | None:
        """The load that holds a label: a committed one, or a prepared one, which may be past its deadline."""
        row = self.state.labels.get(name_key("label", self.find_database_id(database) or 0, label))
        if row is None or not ((owner := self.state.table_row(row[0])) and owner.live):
            return None
        table_id, transaction_id, _, rows, at = row
        if at == NOT_COMMITTED:
            return self.transaction(transaction_id)
        return Transaction(transaction_id, label, table_id, Status.COMMITTED, rows, at)

    def transaction(self, transaction_id: int) -> Transaction:
        return read_transaction(self.state, transaction_id)

    def find_prepared(self, label: str, database: str = DEFAULT_DATABASE) -> Transaction | None:
        row = self.state.labels.get(name_key("label", self.find_database_id(database) or 0, label))
        return self.transaction(row[1]) if row is not None and row[-1] == NOT_COMMITTED else None

    def prepared(self) -> list[Transaction]:
        transactions = self.state.transactions.scan()
        return [
            self.transaction(each) for each in transactions["id"][transactions["status"] == Status.PREPARED].tolist()
        ]

    def dropped(self) -> list[Dropped]:
        return [
            Dropped(own_id, table_id, self.table_by_id(table_id).name, None if own_id == table_id else (low, high), at)
            for table_id, own_id, at, low, high, *_ in self.state.dropped.scan().tolist()
            if at != TEMPORARY
        ]

    def counts(self) -> Counts:
        state = self.state
        last_ids, partition_ids, _ = self._tablet_ranges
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
    def _tablet_ranges(self) -> tuple[NDArray[np.int64], ...]:
        ranges, dropped = self.state.tablet_ranges.scan(), self.state.dropped.scan()
        ranges = ranges[~np.isin(ranges["table_id"], dropped["id"])]
        return tuple(ranges[field].astype(np.int64) for field in ("last_tablet_id", "partition_id", "table_id"))

    def _name(self, object_id: int) -> str:
        return self.state.blob(object_id).decode()

    def _table(self, table_id: int, name: str | None) -> Table:
        row = self.state.table_row(table_id)
        if row is None:
            raise NotFoundError(f"There is no table with id {table_id}.")
        name = name or self._name(table_id)
        name = name if "." in name else f"{self._name(row.database_id)}.{name}"
        schema = decode_schema(self.state.blob(row.schema_id))
        return Table(table_id, row.database_id, name, schema, row.schema_version, row.buckets, row.group_id)

    def _partition_above(self, table: Table, value: int) -> Partition | None:
        """The first partition whose upper bound is above the value."""
        if value >= MAX_BOUND:
            return None
        row = self.state.partitions.first(partition_key(table.id, value + 1), successor(id_key(table.id)))
        return None if row is None else Partition._make(row[2:])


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


def _some(names: list[str]) -> str:
    return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "") or "none"


def _index_in(haystack: NDArray[np.integer], needles: NDArray[np.integer]) -> NDArray[np.intp]:
    """Where each needle is in an unsorted array of distinct ids, or -1."""
    if not len(haystack):
        return np.full(len(needles), -1)
    haystack, needles = haystack.astype(np.int64), needles.astype(np.int64)
    order = haystack.argsort()
    at = order[np.minimum(haystack.searchsorted(needles, sorter=order), len(order) - 1)]
    return np.where(haystack[at] == needles, at, -1)


def _expand(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Every pair (i, n) with n < counts[i], as two arrays."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
