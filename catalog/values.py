"""What the catalog hands out. These are made on demand from its arrays, and belong to the caller."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.catalog.column_type import ColumnType
from shoal.catalog.schema import Schema

MIN_BOUND, MAX_BOUND = -(2**63), 2**63 - 1  # of partition ranges
EMPTY_VERSION = 1  # as in Doris, a partition's first load has version 2
NO_GROUP = 0
NO_BACKEND = 0
GLOBAL_PREFIX = "__global__"  # of a colocate group that belongs to no database
DEAD_BIT = 1 << 60  # with a table's id, the owner of the files that mark its dead rows
Rows = NDArray[np.void]


class Table(NamedTuple):
    id: int
    database_id: int
    name: str  # `db.table`
    schema: Schema
    schema_version: int
    buckets: int
    group_id: int  # 0 outside a colocate group


class Group(NamedTuple):
    id: int
    name: str
    key_types: tuple[ColumnType, ...]
    buckets: int
    dictionary_length: int  # keys that have a slot, over all buckets
    database_id: int = 0  # 0 for a global group


class Partition(NamedTuple):
    id: int
    lower: int
    upper: int  # excluded
    buckets: int
    version: int  # 1 when empty, and one more with each load


class Receipt(NamedTuple):
    """Proof of a committed load."""

    label: str
    transaction_id: int
    rows: int
    committed_ms: int
    duplicate: bool = False  # the label had been committed before: this is its first receipt, and nothing was added


class Status(IntEnum):
    PREPARED = 1
    COMMITTED = 2
    ABORTED = 3
    EXPIRED = 4


class Transaction(NamedTuple):
    """A load that was committed in two phases, or is waiting for its second."""

    id: int
    label: str
    table_id: int
    status: Status
    rows: int
    until_ms: int  # the deadline while prepared; afterwards, when it ended
    task_key: str = ""


class FeedTotals(NamedTuple):
    commits: int = 0
    messages: int = 0
    size_bytes: int = 0
    loaded_rows: int = 0
    unselected_rows: int = 0
    rejected_messages: int = 0


class Feed(NamedTuple):
    """A job that loads a table from a queue of messages. The catalog keeps how far it has read."""

    table_id: int
    id: int
    epoch: int  # one more with each change to its definition
    committed_ms: int  # of its latest load, or 0
    totals: FeedTotals
    definition: bytes  # an engine's


class Dropped(NamedTuple):
    """A table or partition that can still be recovered."""

    id: int
    table_id: int
    table: str
    bounds: tuple[int, int] | None  # None for a whole table
    dropped_ms: int


class Counts(NamedTuple):
    """Dropped objects are left out of the first four, and hold their rowsets until they are purged."""

    databases: int
    tables: int
    partitions: int
    tablets: int
    groups: int
    rowsets: int
    labels: int
    prepared_loads: int
    dropped: int
    garbage_files: int
    array_bytes: int


class AlreadyCommitted(Exception):  # noqa: N818
    """How an edit declines to repeat a load. The sequencer answers with the receipt, and logs nothing."""

    def __init__(self, receipt: Receipt) -> None:
        self.receipt = receipt
