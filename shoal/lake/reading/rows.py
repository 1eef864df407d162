"""The one way to a lake table's rows. A split is cut into pieces, and the cache has each column of each piece."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import count, islice

import pyarrow as pa

from shoal.editlog.errors import InputError
from shoal.lake.columns import LakeColumn, column_of, repeated
from shoal.lake.storage import is_local
from shoal.lake.table import Access, LakeFile, Split, constant_range
from shoal.storage.format.reader import ValueRange
from shoal.storage.scan.cached_columns import MIN_CACHED_ROWS, narrow_decimal
from shoal.types import arrow

FOOTER_THREADS = 8  # They mostly wait for a store.
ENCODED = pa.dictionary(pa.int32(), pa.string())

Arrays = dict[LakeColumn, pa.Array]


def kind_read(column: LakeColumn, encoded: Collection[LakeColumn]) -> pa.DataType:
    return ENCODED if column in encoded else narrow_decimal(column.column.type) or column.kind


def split_ranges(access: Access, split: Split, column: LakeColumn) -> list[ValueRange]:
    """They count the rows that have been deleted too."""
    if column.name in split.file.constants:
        return [constant_range(split.file.constants[column.name], split.row_count)]
    return split.file.decoder.ranges(access, split, column)


def in_pieces(batches: Iterable[pa.RecordBatch], piece_rows: int) -> Iterator[list[pa.RecordBatch]]:
    """Cuts rows at every multiple of a count, however they came. Each piece is a list of batches."""
    parts, held_count = [], 0
    for batch in batches:
        while len(batch):
            parts.append(batch.slice(0, piece_rows - held_count))
            batch, held_count = batch.slice(len(parts[-1])), held_count + len(parts[-1])
            if held_count == piece_rows:
                yield parts
                parts, held_count = [], 0
    if parts:
        yield parts


def _as_kind(values: pa.Array, kind: pa.DataType) -> pa.Array:
    if values.type == kind:
        return values
    return values.dictionary_encode() if kind == ENCODED else values.cast(kind)


def _only_column(rows: pa.Table) -> pa.Array:
    return arrow.one_array(rows[0])


class SplitReader:
    """Reads some columns of one split. Those in `encoded` come as dictionary arrays."""

    def __init__(
        self, access: Access, split: Split, columns: Sequence[LakeColumn], encoded: Collection[LakeColumn] = ()
    ) -> None:
        self._access, self._split, self._file = access, split, split.file
        self._columns, self._encoded = columns, encoded
        self._prefix = f"{access.folder(split.file)}/{split.first_row}"
        needed = [*columns, *(self._file.deletes.columns if self._file.deletes else ())]
        self._needed = list(dict.fromkeys(needed))
        self._stored = [each for each in self._needed if each.name not in self._file.constants]

    def _get(self, name: str) -> pa.Array | None:
        cache = self._access.cache
        return cache.read(f"{self._prefix}-{name}", _only_column) if cache else None

    def _put(self, name: str, values: pa.Array) -> None:
        cache, file = self._access.cache, self._file
        is_worthwhile = file.likely_rows >= MIN_CACHED_ROWS or file.decoder.is_slow or not is_local(file.location)
        if cache and is_worthwhile and cache.admits(self._prefix):
            cache.write(f"{self._prefix}-{name}", pa.table([values], ["values"]))

    def _entry_name(self, piece: int, column: LakeColumn) -> str:
        return f"{piece}-{column.column.id}{'d' if column in self._encoded else ''}"

    def _cached(self, piece: int) -> Arrays:
        found = {each: self._get(self._entry_name(piece, each)) for each in self._stored}
        return {column: values for column, values in found.items() if values is not None}

    @property
    def is_cached(self) -> bool:
        """Its first piece stands for the rest."""
        return len(self._cached(0)) == len(self._stored)

    def _require_unchanged(self) -> None:
        """A file that was written again while it was read must not be cached under its old identity."""
        if stamp := self._file.stamp.partition("?")[0]:
            entry = self._access.storage.entry(self._file.location)
            if entry is None or entry.stamp.partition("?")[0] != stamp:
                raise InputError(f"{self._file.location} has changed while it was being read. Try again.")

    def _decoded(self, columns: Sequence[LakeColumn], first_piece: int) -> Iterator[tuple[int, Arrays]]:
        batches = self._file.decoder.batches(self._access, self._split, columns, self._encoded)
        for parts in islice(in_pieces(batches, self._split.piece_rows), first_piece, None):
            arrays = {}
            for column in columns:
                own = [_as_kind(column_of(part, column), kind_read(column, self._encoded)) for part in parts]
                arrays[column] = own[0] if len(own) == 1 else pa.concat_arrays(own)
            self._require_unchanged()
            yield sum(map(len, parts)), arrays

    def _pieces(self) -> Iterator[tuple[int, Arrays]]:
        """Yields each piece's row count and stored columns: from the cache, until that lacks one."""
        piece_rows, row_count = self._split.piece_rows, self._split.row_count
        if row_count is None and (counted := self._get("rows")) is not None:
            row_count = counted[0].as_py()
        held: list[Arrays] = []
        if row_count is not None:
            held = list(map(self._cached, range(-(-row_count // piece_rows))))
        first = next((at for at, each in enumerate(held) if len(each) < len(self._stored)), len(held))
        for at in range(first):
            yield min(piece_rows, (row_count or 0) - at * piece_rows), held[at]
        if row_count is not None and first == len(held):
            return
        missing = [each for each in self._stored if not held or any(each not in own for own in held[first:])]
        read_count = first * piece_rows
        for at, (own_count, arrays) in zip(count(first), self._decoded(missing, first)):
            for column, values in arrays.items():
                self._put(self._entry_name(at, column), values)
            read_count += own_count
            yield own_count, (held[at] if at < len(held) else {}) | arrays
        if row_count is None:
            self._put("rows", pa.array([read_count]))
        elif read_count != row_count:
            raise OSError(f"it has {read_count:,} rows, where {row_count:,} were listed")

    def _live(self, rows: range, arrays: Arrays) -> pa.Array | None:
        if (deletes := self._file.deletes) is None:
            return None
        if (live := self._get(name := f"{rows.start}-live{deletes.identity}")) is None:
            self._put(name, live := pa.array(~deletes.are_dead(self._access, self._file, rows, arrays)))
        return live if live.false_count else None

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        """Yields the live rows. Without columns, the batches only have their lengths."""
        start, names = self._split.first_row, [each.name for each in self._columns]
        with self._access.storage.explaining(f"{self._file.location}, of {self._access.name}"):
            for row_count, arrays in self._pieces():
                constants = {each: self._constant(each, row_count) for each in self._needed if each not in arrays}
                arrays = arrays | constants
                batch = pa.record_batch([*map(arrays.__getitem__, self._columns), pa.nulls(row_count)], [*names, ""])
                live = self._live(range(start, start := start + row_count), arrays)
                yield (batch if live is None else batch.filter(live)).select(range(len(names)))

    def _constant(self, column: LakeColumn, row_count: int) -> pa.Array:
        value, kind = self._file.constants[column.name], kind_read(column, self._encoded)
        if kind == ENCODED and value is not None:
            return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), row_count), [value])
        return _as_kind(repeated(value, column, row_count), kind)


def splits_of(access: Access, file: LakeFile) -> list[Split]:
    with access.storage.explaining(f"{file.location}, of {access.name}"):
        return file.decoder.splits(access, file)
