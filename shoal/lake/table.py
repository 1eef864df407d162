"""One snapshot of a lake table, whatever its format. It never changes, so statements and threads share it."""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.catalog.memory_cache import MemoryCache
from shoal.catalog.schema import Schema
from shoal.catalog.values import NO_GROUP, Table
from shoal.editlog.errors import InputError
from shoal.ingest.sources.origin import short_hash
from shoal.lake.columns import LakeColumn
from shoal.lake.storage import Storage, is_local
from shoal.recovery.past.history import format_time
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.format.reader import NOT_COUNTED, ValueRange
from shoal.types.identifiers import fold_header

PIECE_ROWS = 1 << 16  # are decoded and cached at once, unless a format knows better
UNKNOWN_RANGE = ValueRange(None, None, NOT_COUNTED, 0)
_FILE_BYTES, _STATISTIC_BYTES = 1000, 100  # in memory, roughly
_BYTES_PER_ROW = 30  # of a file that does not say how many rows it has


def digest(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="surrogatepass")).hexdigest()[:32]


def cache_prefix(catalog: str) -> str:
    """What the cache's ids for a catalog's tables begin with. They are longer than any id of the home's."""
    return str(10**19 + short_hash(catalog))


class Moment(NamedTuple):
    """One of the two is given."""

    time_ms: int | None
    version: int | str | None  # a snapshot's id or a version's number; or a tag or a branch

    def require_past(self) -> None:
        """What a table has at a later time may still change."""
        if self.time_ms is not None and self.time_ms > time.time() * 1000:
            raise InputError(f"{format_time(self.time_ms)} is in the future. Give an earlier time, or leave out AS OF.")


class Access(NamedTuple):
    """What it takes to read one table's files, here or on a backend."""

    name: str
    storage: Storage
    cache_id: int
    cache: Cache | None = None

    def folder(self, file: "LakeFile") -> str:
        return f"{self.cache_id}/{file.identity}"


class Split(NamedTuple):
    """A part of a file that can be read by itself."""

    file: "LakeFile"
    row_groups: range = range(0)
    first_row: int = 0
    row_count: int | None = None  # with the rows that have been deleted
    piece_rows: int = PIECE_ROWS
    decoded_bytes: int | None = None


class Decoder(ABC):
    """Reads files of one kind."""

    is_slow = False  # Its files are worth caching whatever their size.

    def splits(self, access: Access, file: "LakeFile") -> list[Split]:
        return [Split(file, row_count=file.row_count)]

    def ranges(self, access: Access, split: Split, column: LakeColumn) -> list[ValueRange]:
        """A column's values in each row group."""
        return [UNKNOWN_RANGE]

    def has_few_values(self, access: Access, file: "LakeFile", column: LakeColumn) -> bool:
        return False

    @abstractmethod
    def batches(
        self, access: Access, split: Split, columns: Sequence[LakeColumn], encoded: Collection[LakeColumn]
    ) -> Iterator[pa.RecordBatch]:
        """Yields at least those of these columns that the file has, as it has them."""


class Deletes(ABC):
    """Says which rows of one file are dead."""

    identity: str
    columns: Sequence[LakeColumn] = ()  # that it goes by

    @abstractmethod
    def are_dead(
        self, access: Access, file: "LakeFile", rows: range, arrays: Mapping[LakeColumn, pa.Array]
    ) -> NDArray[np.bool_]: ...


class LakeFile(NamedTuple):
    location: str
    size_bytes: int
    identity: str  # It stands for these bytes, read in this way, for good.
    decoder: Decoder
    row_count: int | None = None
    constants: Mapping[str, Any] = {}  # by column: its partition's values, as they are stored
    deletes: Deletes | None = None
    stamp: str = ""  # of a file that could be written again in its place

    @property
    def rows_identity(self) -> str:
        """Stands for its live rows."""
        if self.deletes is None and not self.constants:
            return self.identity
        return digest(self.identity, self.deletes and self.deletes.identity, *self.constants.items())

    @property
    def likely_rows(self) -> int:
        return self.size_bytes // _BYTES_PER_ROW + 1 if self.row_count is None else self.row_count


def constant_range(value: Any, row_count: int | None) -> ValueRange:
    count = 1 if row_count is None else row_count
    return ValueRange(value, value, count if value is None else 0, count)


class Ranges(NamedTuple):
    """What is known of one column's values, for each file."""

    is_bounded: NDArray[np.bool_]
    lows: NDArray[Any]  # of the bounded files only
    highs: NDArray[Any]
    may_have_null: NDArray[np.bool_]
    may_have_value: NDArray[np.bool_]

    @classmethod
    def of(cls, ranges: Sequence[ValueRange]) -> "Ranges":
        lows, highs, null_counts, row_counts = np.array(ranges, object).reshape(-1, 4).T
        is_bounded = np.array([each.low is not None and each.high is not None for each in ranges], np.bool_)
        is_bounded &= (lows == lows) & (highs == highs)
        return cls(is_bounded, lows[is_bounded], highs[is_bounded], null_counts != 0, null_counts != row_counts)


class Partitioning(NamedTuple):
    """A function of a column, of which each file has one value."""

    column: str
    transform: Callable[[Any], Any]
    keeps_order: bool
    ranges: Ranges  # of the function's values. Files of another partitioning have no bounds.


def as_table(name: str, columns: Sequence[LakeColumn]) -> Table:
    """As the home would have it, for grants, views, DESCRIBE and the checks of an INSERT."""
    return Table(0, 0, name, Schema(tuple(each.column for each in columns)), 0, 1, NO_GROUP)


@dataclass(eq=False)
class LakeTable:
    name: str  # catalog.database.table, or where it lies
    kind: str  # its format
    version: str  # for EXPLAIN
    location: str
    storage: Storage
    columns: Sequence[LakeColumn]
    files: Sequence[LakeFile]  # the oldest first, as far as that is known
    statistics: Callable[[int, LakeColumn], ValueRange] = lambda at, column: UNKNOWN_RANGE  # by a file's place
    partitionings: Sequence[Partitioning] = ()
    catalog: str = ""
    notes: Sequence[str] = ()  # on what has been guessed
    _ranges: dict[LakeColumn, Ranges] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len({fold_header(each.name) for each in self.columns}) < len(self.columns):
            raise InputError(f"{self.name} has two columns whose names differ only in case. Rename one of them.")
        if not self.columns:
            raise InputError(f"{self.name} has no columns, or no files to take them from. Check its path.")

    @cached_property
    def cache_id(self) -> int:
        return int(f"{cache_prefix(self.catalog)}{short_hash(self.location) >> 32}")

    def access(self, cache: Cache | None) -> Access:
        return Access(self.name, self.storage, self.cache_id, cache)

    @cached_property
    def described(self) -> Table:
        return as_table(self.name, self.columns)

    @cached_property
    def likely_rows(self) -> NDArray[np.int64]:
        return np.array([each.likely_rows for each in self.files], np.int64)

    @cached_property
    def files_by_rows(self) -> dict[str, LakeFile]:
        return {each.rows_identity: each for each in self.files}

    @cached_property
    def is_costly(self) -> bool:
        """Whether even a few of its rows are worth caching."""
        return not is_local(self.location) or any(each.decoder.is_slow for each in self.files)

    @property
    def has_statistics(self) -> bool:
        return self.kind in ("Iceberg", "Delta")

    @property
    def memory_bytes(self) -> int:
        return (len(self.files) + 1) * (_FILE_BYTES + _STATISTIC_BYTES * len(self.columns))

    def file_range(self, at: int, column: LakeColumn) -> ValueRange:
        """It may be wider than the values are."""
        file = self.files[at]
        if column.name in file.constants:
            return constant_range(file.constants[column.name], file.row_count)
        return self.statistics(at, column)

    def ranges(self, column: LakeColumn) -> Ranges:
        if column not in self._ranges:
            self._ranges[column] = Ranges.of([self.file_range(at, column) for at in range(len(self.files))])
        return self._ranges[column]


# A key begins with a table's name, and has all that the value follows from. So an entry cannot be stale.
METADATA = MemoryCache[Any](384 << 20)


def remembered(key: tuple[object, ...], make: Callable[[], LakeTable]) -> LakeTable:
    table: LakeTable | None = METADATA.get(key)
    if table is None:
        METADATA.put(key, table := make(), table.memory_bytes)
    return table
