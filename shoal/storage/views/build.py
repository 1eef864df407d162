"""From rows of a table to one file of a view."""

from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

from shoal.catalog.edits import Rowset
from shoal.catalog.schema import View
from shoal.catalog.values import Table
from shoal.expressions import rows
from shoal.native.allocators import give_back_memory
from shoal.recovery.staging import Staging
from shoal.storage.format.writer import row_groups, write_rowset
from shoal.storage.scan.tablets import Chunk, read_rows
from shoal.storage.views.aggregate import roll_up
from shoal.storage.views.compiled import compiled_view, projection_sql
from shoal.storage.views.definition import DISTINCT, Measure, definition_of, view_table
from shoal.types import arrow

_SLICE_ROWS, _SLICE_BYTES = 6_000_000, 1 << 30  # At most this much is grouped at once.
_LARGE_ROWS = 500_000
_MAX_KEPT_DICTIONARY = 1024  # Parquet repeats the whole of one in each row group

TabletChunks = dict[int, list[Chunk]]
Encode = Callable[[int, pa.Array], pa.Array]  # from a dictionary's id and some texts, to the ids of those


def _projected(table: Table, view: View, chunks: Iterable[Chunk], on_rows: Callable[[int], None]) -> Iterator[pa.Table]:
    """Yields a view's inputs: the keys, the measures' inputs, and last any list."""
    sql, is_growing = projection_sql(table.schema, view), compiled_view(table.schema, view, None).is_growing
    sources = dict(definition_of(view).sources)
    for given in read_rows(chunks, list(map(table.schema.column, sources.values()))):
        yield rows.query(sql, given.rename_columns(list(sources)), f"the view {view.name}", is_growing=is_growing)
        on_rows(len(given))


def _narrowed(values: pa.Array) -> pa.Array:
    """Narrows the values' type.

    Rows are gathered in an order of their own, which is quick while a column fits the processor's cache.
    """
    if not pa.types.is_dictionary(values.type) or len(values.dictionary) >= 2**15 - 1:
        return values
    indices = values.indices.cast(pa.int8() if len(values.dictionary) < 2**7 - 1 else pa.int16())
    return pa.DictionaryArray.from_arrays(indices, values.dictionary, safe=False)


def _slices(parts: Iterable[pa.Table], key_count: int) -> Iterator[list[pa.Array]]:
    """Gathers the parts into slices of bounded size, in which the keys are dictionary arrays."""

    def joined() -> Iterator[list[pa.Array]]:
        release = give_back_memory if row_count >= _LARGE_ROWS else lambda: None
        columns = pa.concat_tables(gathered).columns
        gathered.clear()
        arrays = [_narrowed(columns.pop(0).combine_chunks()) for _ in range(len(columns))]
        release()
        yield arrays
        arrays.clear()
        release()

    gathered: list[pa.Table] = []
    row_count = size_bytes = 0
    for part in filter(len, parts):
        arrays = [arrow.one_array(each) for each in part.columns]
        arrays[:key_count] = (each.dictionary_encode() for each in arrays[:key_count])
        gathered.append(pa.table(arrays, part.column_names))
        row_count = row_count + len(part)
        size_bytes = size_bytes + gathered[-1].nbytes
        if row_count >= _SLICE_ROWS or size_bytes >= _SLICE_BYTES:
            yield from joined()
            row_count = size_bytes = 0
    if gathered:
        yield from joined()


def _written_field(field: pa.Field, column: pa.ChunkedArray) -> pa.Field:
    if not pa.types.is_dictionary(field.type):
        return field
    if field.type.value_type != pa.string() or len(column.chunk(0).dictionary) > _MAX_KEPT_DICTIONARY:
        return field.with_type(field.type.value_type)
    return field.with_type(pa.dictionary(pa.int32(), pa.string()))


def _as_stored(groups: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Text with few values stays a dictionary, which is quicker to write. The first row group decides."""
    schema = None
    for group in groups:
        schema = schema or pa.schema(
            _written_field(field, column) for field, column in zip(group.schema, group.columns, strict=True)
        )
        yield group.cast(schema)


class Builder:
    def __init__(self, staging: Staging, table: Table, view: View, encode: Encode) -> None:
        self._staging = staging
        self._table = table
        self._view = view
        self._encode = encode
        self._definition = definition_of(view)
        self.own = view_table(table, view)

    def from_table(self, tablets: TabletChunks, on_rows: Callable[[int], None]) -> Rowset:
        def parts(chunks: Iterable[Chunk]) -> Iterator[pa.Table]:
            return _projected(self._table, self._view, chunks, on_rows)

        if self._definition.is_grouped:
            return self._write_groups(self._rolled(parts(each for own in tablets.values() for each in own)))
        return self._write_rows({bucket: parts(chunks) for bucket, chunks in tablets.items()})

    def from_own_rows(self, tablets: TabletChunks) -> Rowset:
        columns = self.own.schema.columns
        key_count = len(self.own.schema.sort_by)
        if not self._definition.is_grouped:
            return self._write_rows({bucket: read_rows(own, columns) for bucket, own in tablets.items()})
        slices = _slices(read_rows(tablets.get(0, ()), columns), key_count)
        return self._write_groups(g for each in slices for g in roll_up(each[:key_count], each[key_count:], columns))

    def _rolled(self, parts: Iterable[pa.Table]) -> Iterator[pa.Table]:
        definition = self._definition
        key_count = len(self._definition.keys)
        for arrays in _slices(parts, key_count):
            exploded = (arrays.pop(), definition.separator) if definition.exploded else None
            for at, measure in enumerate(definition.measures, key_count):
                arrays[at] = self._ids(measure, arrays[at]) if measure.function == DISTINCT else arrays[at]
            yield from roll_up(arrays[:key_count], arrays[key_count:], self.own.schema.columns, exploded)

    def _ids(self, measure: Measure, values: pa.Array) -> pa.Array:
        if not measure.dictionary_id:
            return values.view(pa.uint64())
        return self._encode(measure.dictionary_id, values)

    def _write_groups(self, groups: Iterable[pa.Table]) -> Rowset:
        return self._write((0, each) for each in _as_stored(groups))

    def _write_rows(self, tablets: dict[int, Iterator[pa.Table]]) -> Rowset:
        names = [column.name for column in self.own.schema.columns]
        groups = (
            (bucket, group)
            for bucket, parts in tablets.items()
            for group in row_groups((each.rename_columns(names) for each in parts if len(each)), self.own)
        )
        return self._write(groups)

    def _write(self, groups: Iterable[tuple[int, pa.Table]]) -> Rowset:
        """Writes a view's rowset. Even one without rows is returned, to say that these versions have been seen."""
        rowset = write_rowset(self._staging, self._view.id, self.own.schema.columns, groups)
        return rowset or Rowset(self._staging.new_id(), 0, 0, 0, b"", b"")
