"""A lake table's columns: their types here, and how each is found in a file that is older than the schema."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from shoal.catalog.schema import Column
from shoal.ingest.sources.origin import short_hash
from shoal.types import arrow, dtypes
from shoal.types.arrow_as_text import as_json, storable, storable_type
from shoal.types.identifiers import fold_header

FIELD_ID = b"PARQUET:field_id"
_ORC_ID, _NAMES = b"iceberg.id", b"shoal.names"


class Aliases(NamedTuple):
    """What files may know a field by. Its id counts if they have ids."""

    field_id: int | None
    names: Sequence[str] | None  # None if a file without ids cannot be read


Aliasing = Callable[[pa.Field], Aliases]


def by_name(field: pa.Field) -> Aliases:
    return Aliases(None, [field.name])


class LakeColumn(NamedTuple):
    column: Column  # Its id is a hash of all this, so that the cache never takes one meaning for another.
    field: pa.Field  # as the format has it, with the aliases of each part
    kind: pa.DataType  # of its values as they are read. Moments keep their zone, which is UTC.
    default: Any = None  # in files that lack it

    @property
    def name(self) -> str:
        return self.column.name


def _aliased(field: pa.Field, aliasing: Aliasing) -> pa.Field:
    def inner(part: pa.Field) -> pa.Field:
        return _aliased(part, aliasing)

    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if pa.types.is_map(kind):
        entries = [inner(kind.key_field).with_name(dtypes.KEY), inner(kind.item_field).with_name(dtypes.VALUE)]
        kind = pa.list_(pa.struct(entries))
    elif arrow.is_list(kind):
        kind = pa.list_(inner(kind.value_field))
    elif pa.types.is_struct(kind):
        is_plain = dtypes.are_field_names(kind.names)
        kind = pa.struct([inner(each).with_name(each.name.lower() if is_plain else each.name) for each in kind])
    elif pa.types.is_timestamp(kind):
        kind = pa.timestamp("us", kind.tz and "UTC")
    elif dtype := arrow.column_type(kind):
        kind = arrow.data_type(dtype)
    field_id, names = aliasing(field)
    metadata = {_NAMES: json.dumps(names)} | ({} if field_id is None else {FIELD_ID: str(field_id)})
    return pa.field(field.name, kind, metadata=metadata)


def _read_type(kind: pa.DataType) -> pa.DataType:
    if arrow.is_list(kind):
        return pa.list_(_read_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(each.name, _read_type(each.type)) for each in kind])
    return pa.string() if pa.types.is_null(kind) else storable_type(kind)


def lake_column(field: pa.Field, aliasing: Aliasing = by_name, default: Any = None, comment: str = "") -> LakeColumn:
    """A struct whose names SQL cannot spell makes its column JSON. Bytes, UUIDs and times of day become text."""
    aliased = _aliased(field, aliasing)
    kind = _read_type(aliased.type)
    if (dtype := arrow.table_type(kind)) is None:
        kind, dtype = pa.string(), dtypes.JSON
    column_id = short_hash(pa.schema([aliased]).serialize().hex(), default) >> 8
    return LakeColumn(Column(column_id, field.name, dtype, field.nullable, comment=comment), aliased, kind, default)


def leaves(kind: pa.DataType) -> Iterator[pa.DataType]:
    if not pa.types.is_nested(kind):
        yield kind
    for at in range(kind.num_fields):
        yield from leaves(kind.field(at).type)


def has_moments(kind: pa.DataType) -> bool:
    return any(pa.types.is_timestamp(each) and each.tz for each in leaves(kind))


def id_of(field: pa.Field) -> bytes | None:
    metadata: dict[bytes, bytes] = field.metadata or {}
    return metadata.get(FIELD_ID) or metadata.get(_ORC_ID)


def stored_place(wanted: pa.Field, stored: Sequence[pa.Field]) -> int | None:
    """Which of a file's fields has a field's values, if any has."""
    ids = list(map(id_of, stored))
    if id_of(wanted) and (any(ids) or not ids):
        return ids.index(id_of(wanted)) if id_of(wanted) in ids else None
    if (names := json.loads(wanted.metadata[_NAMES])) is None:
        raise ValueError("its columns have no ids, and the table has no name mapping")
    for spelling in (str, fold_header):
        own = [spelling(each.name) for each in stored]
        if found := [own.index(name) for name in map(spelling, names) if name in own]:
            return found[0]
    return None


def _leaf(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if isinstance(values.type, pa.BaseExtensionType):
        values = values.storage
    if pa.types.is_temporal(values.type) != pa.types.is_temporal(kind) and not pa.types.is_time(kind):
        raise ValueError(f"it is {values.type} there, and {kind} in the table")  # Arrow would take a count for a time.
    if isinstance(kind, pa.BaseExtensionType):
        return storable(pa.ExtensionArray.from_storage(kind, values.cast(kind.storage_type)))
    return storable(values.cast(kind, safe=not (pa.types.is_timestamp(values.type) and values.type.unit == "ns")))


def _conformed(values: pa.Array | None, kind: pa.DataType, row_count: int) -> pa.Array:
    if values is None or pa.types.is_null(values.type) or pa.types.is_null(kind):
        return pa.nulls(row_count, _read_type(kind))
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if not pa.types.is_nested(kind):
        return _leaf(values, kind)
    mask = values.is_null() if values.null_count else None
    if pa.types.is_struct(kind):
        parts = values.flatten()
        places = (stored_place(each, list(values.type)) for each in kind)
        found = (None if at is None else parts[at] for at in places)
        arrays = [_conformed(own, each.type, row_count) for own, each in zip(found, kind, strict=True)]
        return pa.StructArray.from_arrays(arrays, kind.names, mask=mask)
    whole = pa.concat_arrays([values])  # A slice cannot be given a mask.
    if pa.types.is_map(values.type):
        pairs = zip((whole.keys, whole.items), kind.value_type, strict=True)
        entries = [_conformed(own, each.type, len(own)) for own, each in pairs]
        items = pa.StructArray.from_arrays(entries, kind.value_type.names)
    else:
        whole = whole.cast(pa.list_(values.type.value_field))
        items = _conformed(whole.values, kind.value_type, len(whole.values))
    return pa.ListArray.from_arrays(whole.offsets, items, mask=mask)


def repeated(value: Any, column: LakeColumn, row_count: int) -> pa.Array:
    if value is not None and pa.types.is_boolean(column.kind):
        value = bool(value)  # It is stored as a number.
    return pa.repeat(pa.scalar(value, column.kind), row_count)


def column_of(batch: pa.RecordBatch, column: LakeColumn) -> pa.Array:
    """A column's values in some of a file's rows. Text that comes with a dictionary keeps it."""
    if (at := stored_place(column.field, list(batch.schema))) is None:
        return repeated(column.default, column, len(batch))
    values = batch.column(at)
    if values.type == column.field.type == column.kind and not column.column.type.is_nested:
        return values
    if values.type == pa.dictionary(pa.int32(), pa.string()) and column.field.type == pa.string():
        return values
    try:
        values = _conformed(values, column.field.type, len(values))
    except (ValueError, AttributeError, pa.ArrowException) as error:
        raise ValueError(f"its column {column.name} does not fit {column.column.type}: {error}") from None
    return as_json(values) if column.column.type == dtypes.JSON else values
