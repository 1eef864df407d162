"""What a table is made of. The catalog stores types, and leaves their meaning to an engine."""

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shoal.catalog.column_type import ColumnType, parse_type
from shoal.catalog.memory_cache import cached
from shoal.editlog import record
from shoal.editlog.errors import InputError

DEFAULT_DATABASE = "main"
INTERNAL_CATALOG = "internal"  # what Doris calls the home's own, beside those of lakes
READOUTS_TABLE = "shoal_readouts"  # where a database keeps the history of its experiments
REJECTED_TABLE = "shoal_rejected_messages"  # and the messages that its routine loads have passed over
DUPLICATE, UNIQUE, AGGREGATE = "DUPLICATE", "UNIQUE", "AGGREGATE"
MAX_NAME_CHARACTERS = 256
MAX_COLUMN_COUNT = 10_000
MAX_BUCKET_COUNT = 4096


class Column(NamedTuple):
    id: int  # permanent: files refer to a column by this, not by its name
    name: str
    type: ColumnType
    is_nullable: bool = True
    default: str | None = None
    fill: str | None = None  # its value in files from before it was added
    aggregate: str | None = None  # how rows with equal keys combine
    generated: str | None = None  # an expression over other columns
    counts_from: int | None = None  # for AUTO_INCREMENT
    is_hidden: bool = False
    comment: str = ""
    former_types: tuple[str, ...] = ()  # how it was stored before; older files may still have a narrower one of these
    on_update: str | None = None  # what it becomes in an UPDATE that does not set it, written as a default is

    @property
    def cache_name(self) -> str:
        """Tells its decoded values from those that it had under another type."""
        return f"{self.id}w{zlib.crc32(str(self.type.stored).encode())}" if self.former_types else str(self.id)


class Index(NamedTuple):
    name: str
    kind: str
    column_ids: tuple[int, ...]
    properties: tuple[tuple[str, str], ...] = ()
    comment: str = ""


class View(NamedTuple):
    """Its rowsets are stored under its own id, in its table's partitions."""

    id: int
    name: str
    text: str  # the query, as it was written
    definition: bytes  # how an engine makes its rows
    dictionary_ids: tuple[int, ...] = ()  # groups without tables, which last as long as a view needs them
    failure: str = ""  # why it is no longer kept up with its table


class Derivation(NamedTuple):
    """The query that a logical view stands for, or that an asynchronous materialized view is filled from."""

    text: str
    database: str  # of the names in it that have none; empty for the view's own
    definer: tuple[str, str]  # the name and the id of the user whose grants it reads with
    # For each name in it: its database if it has one, its table, the columns that that had, and those that are used.
    sources: tuple[tuple[str, str, tuple[str, ...], tuple[str, ...]], ...]
    refresh: bytes = b""  # when an engine fills it, and what from last; a logical view has none
    source_ids: tuple[int, ...] = ()  # of the tables that its stored rows came from


class Schema(NamedTuple):
    columns: tuple[Column, ...]
    bucket_by: tuple[int, ...] = ()  # column ids; none means that any bucket will do for a row
    partition_by: int | None = None  # a column id, whose values the partitions' ranges are of
    partition_unit: str | None = None  # the width of partitions that an engine creates as data arrives
    listed_by: tuple[int, ...] = ()  # in place of `partition_by`: each partition's detail says which values it holds
    is_list: bool = False  # the details are lists of values, and not ranges over several columns
    model: str = DUPLICATE
    sort_by: tuple[int, ...] = ()  # the key; under a model other than DUPLICATE, rows with equal keys merge
    properties: tuple[tuple[str, str], ...] = ()
    indexes: tuple[Index, ...] = ()
    views: tuple[View, ...] = ()
    comment: str = ""
    last_column_id: int = 0  # once a column has been added or dropped
    epoch: int = 0  # how often the table has been emptied
    first_key: tuple[int, ...] = ()  # `sort_by` before any column was added to it
    derivation: Derivation | None = None

    @property
    def is_logical_view(self) -> bool:
        """A logical view is kept as a table without partitions, and so no table can have its name."""
        return self.derivation is not None and not self.derivation.refresh

    @property
    def source_ids(self) -> tuple[int, ...]:
        """Of the tables that an asynchronous view's rows came from."""
        return self.derivation.source_ids if self.derivation else ()

    @property
    def visible_columns(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if not column.is_hidden)

    @property
    def partition_columns(self) -> tuple[Column, ...]:
        return tuple(map(self.column, self.listed_by if self.partition_by is None else (self.partition_by,)))

    @property
    def dictionary_ids(self) -> list[int]:
        return sorted({each for view in self.views for each in view.dictionary_ids})

    def column(self, column_id: int) -> Column:
        return next(column for column in self.columns if column.id == column_id)

    @property
    def key_columns(self) -> tuple[Column, ...]:
        return tuple(self.column(column_id) for column_id in self.bucket_by)

    @property
    def key_types(self) -> tuple[ColumnType, ...]:
        """These are the stored types, so that a key of VARCHAR(10) and one of STRING can be colocated."""
        return tuple(column.type.stored for column in self.key_columns)


def make_schema(
    columns: Mapping[str, str | ColumnType],
    bucket_by: tuple[str, ...] = (),
    partition_by: str | None = None,
    partition_unit: str | None = None,
) -> Schema:
    """A checked schema, from types or their names, by column name."""
    if not 0 < len(columns) <= MAX_COLUMN_COUNT:
        raise InputError(f"A table has 1 to {MAX_COLUMN_COUNT:,} columns, not {len(columns):,}.")
    ids = {name.casefold(): column_id for column_id, name in enumerate(columns, 1)}
    if len(ids) < len(columns):
        raise InputError("Two column names differ only in letter case. Rename one of them.")

    def find(name: str) -> int:
        if name.casefold() not in ids:
            raise InputError(f"There is no column {name!r}. The columns are: {', '.join(columns)}.")
        return ids[name.casefold()]

    return Schema(
        tuple(
            Column(find(name), name, parse_type(each.upper()) if isinstance(each, str) else each)
            for name, each in columns.items()
        ),
        tuple(map(find, bucket_by)),
        None if partition_by is None else find(partition_by),
        partition_unit,
    )


def _decode_column(fields: Sequence[Any]) -> Column:
    column_id, name, stored, *rest = fields
    dtype = parse_type(stored)
    if rest and rest[0] is not None:
        dtype = parse_type(rest[0]).stored_as(dtype)
    return Column(column_id, name, dtype, *rest[1:])


def _encode_column(column: Column) -> tuple[Any, ...]:
    """A type is two fields: how it is stored, and how it was declared if that differs.

    The fields after the first of them are left out if they are all as by default.
    """
    head = (column.id, column.name, str(column.type.stored))
    declared = None if column.type.storage is None else str(column.type)
    if declared is None and column == Column(*column[:3]):
        return head
    has_later_fields = column.former_types or column.on_update  # Format 1 lacked these.
    return (*head, declared, *(column[3:] if has_later_fields else column[3:-2]))


@cached(32 << 20, lambda schema, encoded: 300 * len(schema.columns) + 2 * len(encoded))
def decode_schema(encoded: bytes) -> Schema:
    columns, *rest = record.decode(encoded)
    schema = Schema(tuple(map(_decode_column, columns)), *rest)
    if schema.derivation:
        schema = schema._replace(derivation=Derivation(*schema.derivation))
    if schema.indexes:
        schema = schema._replace(indexes=tuple(Index(*fields) for fields in schema.indexes))
    return schema._replace(views=tuple(View(*fields) for fields in schema.views)) if schema.views else schema


def encode_schema(schema: Schema) -> bytes:
    # Format 1 lacked an index's properties and comment.
    indexes: Any = tuple(each if each.properties or each.comment else each[:3] for each in schema.indexes)
    schema = schema._replace(indexes=indexes)
    rest = schema[1:] if schema.derivation else schema[1:-1]
    return record.encode((list(map(_encode_column, schema.columns)), *rest))


def schema_id(encoded: bytes) -> int:
    """Equal schemas share an id, and so a blob. The top bit keeps these ids apart from the reserved ones."""
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=8).digest(), "big") | 1 << 63


def split_table_name(name: str) -> tuple[str, str]:
    """`db.table` or `table`, as (database, table)."""
    database, dot, table = name.rpartition(".")
    return database if dot else DEFAULT_DATABASE, table


def catalog_of(database: str) -> str:
    """A database of any other catalog than the home's is written catalog.database."""
    return database.partition(".")[0] if "." in database else INTERNAL_CATALOG


def check_name(kind: str, name: str) -> None:
    if not 0 < len(name) <= MAX_NAME_CHARACTERS or not name.isprintable() or "." in name or "/" in name:
        raise InputError(
            f"{name[:80]!r} cannot name a {kind}. Use 1 to {MAX_NAME_CHARACTERS} printable characters, without . or /."
        )


def check_bucket_count(count: int) -> None:
    if not 0 < count <= MAX_BUCKET_COUNT:
        raise InputError(f"A table has 1 to {MAX_BUCKET_COUNT:,} buckets, not {count:,}.")
