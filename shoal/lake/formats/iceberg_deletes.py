"""Iceberg's position deletes, deletion vectors and equality deletes, and which data files each applies to."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyroaring import BitMap64

from shoal.catalog.memory_cache import MemoryCache
from shoal.lake.columns import LakeColumn, lake_column
from shoal.lake.reading.rows import SplitReader, splits_of
from shoal.lake.table import Access, Deletes, LakeFile, digest
from shoal.storage.key_models import number_rows
from shoal.types import arrow

_PATH, _POSITION = lake_column(pa.field("file_path", pa.string())), lake_column(pa.field("pos", pa.int64()))
_VECTOR_MAGIC = b"\xd1\xd3\x39\x64"
_COMPARED_ROWS = 1 << 20  # of equality deletes at once
_POSITIONS = MemoryCache[dict[str, BitMap64]](128 << 20)  # by delete file, and then by data file
_KEYS = MemoryCache[list[pa.RecordBatch]](128 << 20)  # by delete file and columns


class DeleteFile(NamedTuple):
    file: LakeFile
    sequence: int
    partition: tuple[Any, ...] | None  # its spec's id and its values; None if it applies to all
    equality_ids: tuple[int, ...]
    paths: tuple[str | None, str | None]  # bounds on the data files that it names
    vector: tuple[int, int] | None  # the offset and size of a deletion vector within its file


def _batches(access: Access, file: LakeFile, columns: Sequence[LakeColumn], *encoded: LakeColumn) -> Iterator[Any]:
    for split in splits_of(access, file):
        yield from SplitReader(access, split, columns, encoded)


def _read_vector(access: Access, file: LakeFile, offset: int, size_bytes: int) -> BitMap64:
    """A blob has its length, a magic number, a Roaring bitmap and a checksum."""
    with access.storage.open(file.location) as source:
        blob = source.read_at(size_bytes, offset)
    if blob[4:8] != _VECTOR_MAGIC or zlib.crc32(blob[4:-4]) != int.from_bytes(blob[-4:]):
        raise OSError(f"its deletion vector in {file.location} is damaged")
    return BitMap64.deserialize(blob[8:-4])


def _read_positions(access: Access, file: LakeFile) -> dict[str, BitMap64]:
    found: dict[str, BitMap64] = defaultdict(BitMap64)
    for batch in _batches(access, file, [_PATH, _POSITION], _PATH):
        groups = pa.table(batch).group_by(_PATH.name).aggregate([(_POSITION.name, "list")])
        for path, positions in zip(groups[0].to_pylist(), groups[1], strict=True):
            found[path].update(memoryview(positions.values.cast(pa.uint64()).to_numpy().copy()))
    return dict(found)


def _positions(access: Access, delete: DeleteFile, location: str) -> BitMap64 | None:
    if (found := _POSITIONS.get(key := (delete.file.identity, delete.vector))) is None:
        if delete.vector:
            found = {location: _read_vector(access, delete.file, *delete.vector)}
        else:
            found = _read_positions(access._replace(cache=None), delete.file)
        _POSITIONS.put(key, found, sum(500 + 2 * len(each) for each in found.values()))
    return found.get(location)


class IcebergDeletes(Deletes):
    def __init__(self, files: Sequence[DeleteFile], column_by_id: Callable[[int], LakeColumn]) -> None:
        self._files = files
        self._keys = {ids: list(map(column_by_id, ids)) for ids in {each.equality_ids for each in files} if ids}
        self.columns = [column for own in self._keys.values() for column in own]
        self.identity = digest(*sorted(f"{each.file.identity}{each.vector}" for each in files))

    def are_dead(
        self, access: Access, file: LakeFile, rows: range, arrays: Mapping[LakeColumn, pa.Array]
    ) -> NDArray[np.bool_]:
        is_dead = np.zeros(len(rows), np.bool_)
        for delete in self._files:
            if not delete.equality_ids and (positions := _positions(access, delete, file.location)):
                within = positions & BitMap64(rows)
                is_dead[np.frombuffer(within.to_array(), np.int64) - rows.start] = True
        for ids, columns in self._keys.items():
            own = [_plain(arrays[each], each) for each in columns]
            for deleted in self._deleted_keys(access, ids, pc.unique(own[0])):
                # As in Iceberg, NULL equals NULL here.
                pairs = zip(own, deleted.columns, strict=True)
                numbers, _ = number_rows([pa.concat_arrays([ours, *theirs.chunks]) for ours, theirs in pairs])
                is_dead |= np.isin(numbers[: len(rows)], numbers[len(rows) :])
        return is_dead

    def _deleted_keys(self, access: Access, ids: tuple[int, ...], firsts: pa.Array) -> Iterator[pa.Table]:
        """Yields those that begin with one of these values, a bounded number at a time."""
        columns, gathered, row_count = self._keys[ids], [], 0
        files = (each.file for each in self._files if each.equality_ids == ids)
        for batch in (batch for file in files for batch in _keys_in(access, file, columns)):
            gathered.append(batch)
            if (row_count := row_count + len(batch)) >= _COMPARED_ROWS:
                yield _beginning_with(firsts, gathered)
                gathered, row_count = [], 0
        if gathered:
            yield _beginning_with(firsts, gathered)


def _plain(values: pa.Array, column: LakeColumn) -> pa.Array:
    return arrow.as_type(values, column.column.type)


def _keys_in(access: Access, file: LakeFile, columns: Sequence[LakeColumn]) -> Iterable[pa.RecordBatch]:
    """Each older data file is compared with them, so those of a small file are kept."""
    if (kept := _KEYS.get(key := (file.identity, *(each.column.id for each in columns)))) is not None:
        return kept
    batches = (
        pa.record_batch(list(map(_plain, each.columns, columns)), each.schema.names)
        for each in _batches(access, file, columns)
    )
    if file.likely_rows > _COMPARED_ROWS:
        return batches
    _KEYS.put(key, kept := list(batches), 500 + sum(each.nbytes for each in kept))
    return kept


def _beginning_with(firsts: pa.Array, batches: Sequence[pa.RecordBatch]) -> pa.Table:
    rows = pa.Table.from_batches(batches)
    return rows.filter(pc.is_in(rows[0], firsts))


class DeleteIndex:
    def __init__(self, files: Sequence[DeleteFile]) -> None:
        self._by_place: dict[object, list[DeleteFile]] = defaultdict(list)  # by data file, or else by partition
        for each in files:
            low, high = each.paths
            self._by_place[low if low is not None and low == high else each.partition].append(each)

    def applying_to(self, location: str, sequence: int, partition: tuple[Any, ...]) -> list[DeleteFile]:
        """An equality delete applies to older files. The others also apply to those of their own commit."""
        near = (each for place in (location, partition, None) for each in self._by_place.get(place, ()))
        return [
            each
            for each in near
            if each.sequence >= sequence + bool(each.equality_ids)
            and (each.paths[0] or "") <= location <= (each.paths[1] or location)
        ]
