"""Packs what an engine wrote into the form in which edits carry it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shoal.catalog import edits
from shoal.catalog.edits import Rowset
from shoal.catalog.schema import MAX_BUCKET_COUNT
from shoal.catalog.state import ENTRIES
from shoal.catalog.values import Rows
from shoal.editlog.errors import InputError


class Entry(NamedTuple):
    """One tablet's share of a file."""

    rows: int
    size_bytes: int
    checksum: int
    row_groups: int


def pack_rowset(
    rowset_id: int,
    buckets: ArrayLike,
    rows: ArrayLike,
    sizes: ArrayLike,
    checksums: ArrayLike = 0,
    row_groups: ArrayLike = 0,
) -> Rowset:
    """A rowset that is not yet bound to a partition. The other arrays run beside `buckets`, or are scalars."""
    numbers = np.asarray(buckets, np.int64)
    is_ascending = numbers.ndim == 1 and len(numbers) > 0 and (numbers[1:] > numbers[:-1]).all()
    if not is_ascending or numbers[0] < 0 or numbers[-1] >= MAX_BUCKET_COUNT:
        raise InputError("A rowset needs one or more bucket numbers, from 0 up, ascending and each once.")
    entries = np.empty(len(numbers), ENTRIES.value_dtype)
    for field, given in (("rows", rows), ("bytes", sizes), ("checksum", checksums), ("row_groups", row_groups)):
        values = np.asarray(given)
        fits = values.dtype.kind in "iu" and values.shape in ((), numbers.shape)
        if fits:
            entries[field] = values
        if not fits or (entries[field] != values).any():
            raise InputError(f"A rowset's {field} must be whole numbers that fit {entries[field].dtype}, one a bucket.")
    return Rowset(rowset_id, 0, 0, int(entries["rows"].sum()), numbers.astype(">u2").tobytes(), entries.tobytes())


def pack_entries(rowset_id: int, entries: Mapping[int, Entry]) -> Rowset:
    """As `pack_rowset`, for an engine's own entries, which need no checks. They are by ascending bucket."""
    buckets = b"".join(bucket.to_bytes(2) for bucket in entries)
    packed = b"".join(ENTRIES.value.pack(*each) for each in entries.values())
    return Rowset(rowset_id, 0, 0, sum(each.rows for each in entries.values()), buckets, packed)


def rowset_refs(rowsets: Sequence[np.void]) -> tuple[edits.RowsetRef, ...]:
    return tuple(edits.RowsetRef(int(row["partition_id"]), int(row["last_version"]), int(row["id"])) for row in rowsets)


def unpack_entries(rowset: Rowset) -> tuple[NDArray[np.uint16], Rows]:
    """The buckets that have rows, and each one's entry."""
    return np.frombuffer(rowset.buckets, ">u2"), np.frombuffer(rowset.entries, ENTRIES.value_dtype)
