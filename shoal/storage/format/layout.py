"""What the writer and the reader of table files agree on. docs/formats.md has the layout."""

from itertools import accumulate

import numpy as np
import pyarrow as pa

from shoal.catalog.memory_cache import cached
from shoal.catalog.schema import Column, Schema
from shoal.catalog.values import Table
from shoal.search.indexes.definitions import SearchIndex, buildable, declared_indexes
from shoal.storage.key_models import merges_on_read
from shoal.types import arrow, dtypes

FORMAT_VERSION = 1
CHUNK = np.dtype([("offset", "<u8"), ("bytes", "<u4"), ("checksum", "<u4")])
SLOT = Column(0, "__slot", dtypes.INT)
# These are in no file. They say where a row is: in which rowset, and how many rows of its file come before it.
ROWSET, ROW = ADDRESS = (
    Column(-2, "__shoal_rowset", dtypes.BIGINT, is_hidden=True),
    Column(-3, "__shoal_row", dtypes.BIGINT, is_hidden=True),
)
NO_SLOT = -1  # A row whose key is NULL has this slot.


def has_slots(table: Table) -> bool:
    """Slots need a colocate group with one integer or text key."""
    key_types = table.schema.key_types
    return bool(table.group_id) and len(key_types) == 1 and (key_types[0].is_integer or key_types[0].is_text)


def stored_columns(table: Table) -> tuple[Column, ...]:
    return (*table.schema.columns, SLOT) if has_slots(table) else table.schema.columns


def stored_indexes(schema: Schema) -> list[SearchIndex]:
    """Where rows merge as they are read, an index of the stored ones would say nothing."""
    return [] if merges_on_read(schema) else buildable(declared_indexes(schema))


def _leaf_count(kind: pa.DataType) -> int:
    return sum(_leaf_count(kind.field(at).type) for at in range(kind.num_fields)) or 1


def first_leaves(schema: pa.Schema) -> list[int]:
    """Where each column begins among Parquet's, which are the leaves of nested types, and where the last one ends."""
    return list(accumulate(map(_leaf_count, schema.types), initial=0))


@cached(16 << 20, lambda schema, columns: 500 * len(columns))
def arrow_schema(columns: tuple[Column, ...]) -> pa.Schema:
    return pa.schema(
        pa.field(column.name, arrow.data_type(column.type), metadata={"PARQUET:field_id": str(column.id)})
        for column in columns
    )
