"""The whole catalog as a set of relations. docs/formats.md lists their columns, since images store them as they are."""

import hashlib
from struct import Struct
from typing import NamedTuple, Self

from shoal.catalog.relation import Change, Layout, Relation, successor
from shoal.catalog.values import MAX_BOUND, MIN_BOUND, Rows
from shoal.editlog import record

DICTIONARY_PARTITION = 0  # a group's dictionary is stored like a table with this one partition
NOT_COMMITTED = -1
TEMPORARY = MAX_BOUND  # as a time of dropping: a temporary partition is kept like a dropped one that never expires
COUNTER_BIT = 1 << 62  # with a table's id, the owner of its counter's blob
REGISTER_BIT = 1 << 61  # with a register's number, the owner of its blob
_BLOB_PIECE_BYTES = 52

NAMES = Layout({"hash": "V16"}, {"id": "u8"})
BLOBS = Layout({"owner_id": "u8", "piece": "u4"}, {"content": f"V{_BLOB_PIECE_BYTES}"})
DATABASES = Layout({"id": "u8"}, {"table_count": "u8"})
SCHEMAS = Layout({"id": "u8"}, {"table_count": "u8"})
GROUPS = Layout(
    {"id": "u8"},
    {"database_id": "u8", "buckets": "u4", "table_count": "u8", "dictionary_version": "u8", "dictionary_length": "u8"},
)
TABLES = Layout(
    {"id": "u8"},
    {"database_id": "u8", "schema_id": "u8", "schema_version": "u4", "group_id": "u8", "buckets": "u4", "live": "u1"},
)
# Ordered by upper bound, so that the partition for a value is the first one above it.
PARTITIONS = Layout(
    {"table_id": "u8", "order": "u8"}, {"id": "u8", "lower": "i8", "upper": "i8", "buckets": "u4", "version": "u8"}
)
# A partition's tablets take the ids that follow its own.
TABLET_RANGES = Layout({"last_tablet_id": "u8"}, {"partition_id": "u8", "table_id": "u8"})
ROWSETS = Layout(
    {"table_id": "u8", "partition_id": "u8", "last_version": "u8"},
    {
        "id": "u8",
        "first_version": "u8",
        "incarnation": "u8",
        "schema_version": "u4",
        "dictionary_length": "u8",
        "rows": "u8",
        "file_bytes": "u8",
        "tail_bytes": "u4",
        "tail_checksum": "u4",
    },
)
ENTRIES = Layout(
    {"table_id": "u8", "rowset_id": "u8", "bucket": "u2"},
    {"rows": "u8", "bytes": "u8", "checksum": "u4", "row_groups": "u2"},
)
PLACEMENTS = Layout({"owner_id": "u8", "bucket": "u2"}, {"backend": "u4"})
LABELS = Layout(
    {"hash": "V16"}, {"table_id": "u8", "transaction_id": "u8", "content": "u8", "rows": "u8", "committed_ms": "i8"}
)
TRANSACTIONS = Layout({"id": "u8"}, {"table_id": "u8", "status": "u1", "until_ms": "i8", "rows": "u8"})
# A dropped table has its own id twice, and no range.
DROPPED = Layout(
    {"table_id": "u8", "id": "u8"},
    {"dropped_ms": "i8", "lower": "i8", "upper": "i8", "buckets": "u4", "version": "u8"},
)
GARBAGE = Layout({"position": "u8", "id": "u8"}, {"table_id": "u8", "incarnation": "u8", "retired_ms": "i8"})
# The files that are in a cold store, until they are deleted there.
COOLED = Layout({"table_id": "u8", "id": "u8"}, {"store_id": "u8"})
# How many of an entry's rows DELETE has marked as dead, in a DUPLICATE table.
DELETED = Layout({"table_id": "u8", "rowset_id": "u8", "bucket": "u2"}, {"rows": "u8"})
# A feed is a job that loads a table from a queue. Its blob is its definition, and its epoch counts the changes to that.
FEEDS = Layout(
    {"table_id": "u8", "id": "u8"},
    {
        "epoch": "u8",
        "committed_ms": "i8",
        "commits": "u8",
        "messages": "u8",
        "bytes": "u8",
        "loaded_rows": "u8",
        "unselected_rows": "u8",
        "rejected_messages": "u8",
    },
)
OFFSETS = Layout({"table_id": "u8", "feed_id": "u8", "partition": "u4"}, {"next": "i8"})
# The files and frames that a table has loaded. catalog/sources.py explains these three.
SOURCES = Layout(
    {"table_id": "u8", "key": "u8", "id": "u8"},
    {
        "name": "u8",
        "stamp": "u8",
        "inode": "u8",
        "modified_ns": "i8",
        "archive": "u8",
        "folders": "u8",
        "digest": "u8",
        "content": "u8",
        "rows": "u8",
        "transaction_id": "u8",
        "loaded_ms": "i8",
        "columns": "u8",
        "version_sum": "u8",
    },
)
SAMPLES = Layout({"table_id": "u8", "source_id": "u8"}, {"hashes": "V128"})
SPANS = Layout(
    {"table_id": "u8", "source_id": "u8", "order": "u8", "holder_id": "u8"},
    {"lower": "i8", "upper": "i8", "fate": "u1", "position": "u8"},
)

LAYOUTS = {
    "names": NAMES,
    "blobs": BLOBS,
    "databases": DATABASES,
    "schemas": SCHEMAS,
    "groups": GROUPS,
    "tables": TABLES,
    "partitions": PARTITIONS,
    "tablet_ranges": TABLET_RANGES,
    "rowsets": ROWSETS,
    "entries": ENTRIES,
    "placements": PLACEMENTS,
    "labels": LABELS,
    "transactions": TRANSACTIONS,
    "dropped": DROPPED,
    "garbage": GARBAGE,
    "sources": SOURCES,
    "samples": SAMPLES,
    "spans": SPANS,
    "cooled": COOLED,
    "deleted": DELETED,
    "feeds": FEEDS,
    "offsets": OFFSETS,
}

id_key = Struct(">Q").pack
pair_key = Struct(">QQ").pack
triple_key = Struct(">QQQ").pack


def partition_key(table_id: int, upper: int) -> bytes:
    return pair_key(table_id, upper - MIN_BOUND)


def name_key(kind: str, parent_id: int, name: str) -> bytes:
    """Names and labels are found by a 128-bit hash, which makes their rows fixed in width."""
    return hashlib.blake2b(f"{kind} {parent_id} {name}".encode(errors="surrogatepass"), digest_size=16).digest()


def rows_of(relation: Relation, *ids: int) -> Rows:
    """The rows whose keys begin with these ids."""
    prefix = b"".join(map(id_key, ids))
    return relation.scan(prefix, successor(prefix))


class TableRow(NamedTuple):
    database_id: int
    schema_id: int
    schema_version: int
    group_id: int
    buckets: int
    live: int  # 0 once dropped, until it is recovered or purged


class GroupRow(NamedTuple):
    database_id: int
    buckets: int
    table_count: int  # dropped tables included, since they may come back
    dictionary_version: int
    dictionary_length: int


class Scalars(NamedTuple):
    position: int = 0  # of the last record applied
    time_ms: int = 0  # of that record
    next_id: int = 1  # every id below this has been reserved
    incarnation: int = 0


class State:
    names: Relation
    blobs: Relation
    databases: Relation
    schemas: Relation
    groups: Relation
    tables: Relation
    partitions: Relation
    tablet_ranges: Relation
    rowsets: Relation
    entries: Relation
    placements: Relation
    labels: Relation
    transactions: Relation
    dropped: Relation
    garbage: Relation
    sources: Relation
    samples: Relation
    spans: Relation
    cooled: Relation
    deleted: Relation
    feeds: Relation
    offsets: Relation

    def __init__(self, scalars: Scalars, relations: dict[str, Relation]) -> None:
        self.position, self.time_ms, self.next_id, self.incarnation = scalars
        self.relations = relations
        self.__dict__.update(relations)

    @classmethod
    def empty(cls) -> Self:
        return cls(Scalars(), {name: Relation(layout) for name, layout in LAYOUTS.items()})

    @property
    def scalars(self) -> Scalars:
        return Scalars(self.position, self.time_ms, self.next_id, self.incarnation)

    @property
    def size_bytes(self) -> int:
        return sum(relation.count * relation.layout.dtype.itemsize for relation in self.relations.values())

    def freeze(self) -> Self:
        """This state as it is now, for readers."""
        return type(self)(self.scalars, {name: relation.freeze() for name, relation in self.relations.items()})

    def draft(self) -> Self:
        """A copy that one thread may change."""
        return type(self)(self.scalars, {name: relation.copy() for name, relation in self.relations.items()})

    def record_changes(self, changes: list[Change]) -> None:
        """From now on, adds every change to this list. Copies of the state do not."""
        for relation in self.relations.values():
            relation.changes = changes

    def digest(self) -> str:
        """Equal for equal content, however it is cut into pages."""
        total = hashlib.sha256(record.encode(self.scalars))
        for name in LAYOUTS:
            keys, values = hashlib.sha256(), hashlib.sha256()
            for page_keys, page_values in self.relations[name].pages():
                keys.update(page_keys)
                values.update(page_values)
            total.update(keys.digest() + values.digest())
        return total.hexdigest()

    def find_id(self, kind: str, parent_id: int, name: str) -> int | None:
        row = self.names.get(name_key(kind, parent_id, name))
        return None if row is None else row[0]

    def table_row(self, table_id: int) -> TableRow | None:
        row = self.tables.get(id_key(table_id))
        return None if row is None else TableRow._make(row)

    def group_row(self, group_id: int) -> GroupRow | None:
        row = self.groups.get(id_key(group_id))
        return None if row is None else GroupRow._make(row)

    def blob(self, owner_id: int) -> bytes:
        """An object's part of variable length: a name, a schema or a prepared load. Empty if it has none."""
        stored = b"".join([values for _, values in self.blobs.pages(id_key(owner_id), successor(id_key(owner_id)))])
        return stored[4 : 4 + int.from_bytes(stored[:4], "little")]

    def put_blob(self, owner_id: int, content: bytes) -> None:
        stored = len(content).to_bytes(4, "little") + content
        count = -(-len(stored) // _BLOB_PIECE_BYTES)
        keys = b"".join([BLOBS.key.pack(owner_id, piece) for piece in range(count)])
        self.blobs.insert_run(keys, stored.ljust(count * _BLOB_PIECE_BYTES, b"\0"))

    def replace_blob(self, owner_id: int, content: bytes) -> None:
        self.blobs.delete(id_key(owner_id))
        self.put_blob(owner_id, content)
