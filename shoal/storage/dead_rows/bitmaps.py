"""Bitmaps of dead rows, as they are stored: a table file with a row for each 64-bit word that is not zero.

Words are counted within a rowset's piece of one tablet, so they hold whatever becomes of its other rowsets.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.catalog.edits import Rowset
from shoal.catalog.schema import Column
from shoal.catalog.values import DEAD_BIT
from shoal.native.working_arrays import Longs
from shoal.recovery.staging import Staging
from shoal.storage.format.pieces import Piece, places_of, read_groups, starts_of
from shoal.storage.format.writer import ROW_GROUP_ROWS, TINY_ROWS, write_rowset
from shoal.types import arrow, dtypes

WORD = np.dtype([("rowset_id", "i8"), ("word", "i8"), ("bits", "u8")])
NO_WORDS = np.zeros(0, WORD)
_COLUMNS = tuple(Column(at, name, dtypes.BIGINT) for at, name in enumerate(("rowset_id", "word", "bits"), 1))

Words = NDArray[np.void]  # of one tablet, by rowset and word


def _words(rowset_ids: Longs, numbers: Longs, bits: NDArray[np.uint64]) -> Words:
    """Unites the bits of equal words, which must be neighbours."""
    is_first = np.ones(len(bits), np.bool_)
    is_first[1:] = (numbers[1:] != numbers[:-1]) | (rowset_ids[1:] != rowset_ids[:-1])
    firsts = np.flatnonzero(is_first)
    words = np.empty(len(firsts), WORD)
    words["rowset_id"], words["word"] = rowset_ids[firsts], numbers[firsts]
    words["bits"] = np.bitwise_or.reduceat(bits, firsts)
    return words


def words_for(rowset_ids: Longs, rows: Longs) -> Words:
    """Marks rows, which are counted within their pieces and come in order."""
    return _words(rowset_ids, rows >> 6, np.uint64(1) << (rows & 63).view(np.uint64))


def words_at(pieces: Sequence[Piece], positions: Longs) -> Words:
    starts, positions = np.array(starts_of(pieces)), np.sort(positions)
    places = starts.searchsorted(positions, "right") - 1
    return words_for(_ids_of(pieces)[places], positions - starts[places])


def united(parts: Iterable[Words]) -> Words:
    filled = [each for each in parts if len(each)]
    if len(filled) <= 1:
        return filled[0] if filled else NO_WORDS
    rowset_ids, numbers, bits = (np.concatenate([each[column.name] for each in filled]) for column in _COLUMNS)
    order = np.lexsort((numbers, rowset_ids))
    return _words(rowset_ids[order], numbers[order], bits[order])


def _ids_of(pieces: Sequence[Piece]) -> Longs:
    return np.array([piece.file.id.rowset_id for piece in pieces], np.int64)


def clear(live: NDArray[np.uint64], pieces: Sequence[Piece], words: Words) -> None:
    """`live` has a bit for each position, and one spare word. Words of rowsets that are gone are passed over."""
    ids = _ids_of(pieces)
    order = ids.argsort()
    places = order[np.minimum(ids.searchsorted(words["rowset_id"], sorter=order), len(ids) - 1)]
    bits = words["bits"] * (ids[places] == words["rowset_id"])
    starts = np.array(starts_of(pieces))[places]
    # A piece may begin anywhere within a word, so each of its own words lies across two.
    at, shifts = np.minimum((starts >> 6) + words["word"], len(live) - 2), (starts & 63).view(np.uint64)
    np.bitwise_and.at(live, at, ~(bits << shifts))
    np.bitwise_and.at(live, at + 1, ~(bits >> np.uint64(1) >> (np.uint64(63) - shifts)))


def read_words(marks: Sequence[Piece]) -> Words:
    """Returns the words of some files one after the other, so that a word may occur more than once."""
    if not marks:
        return NO_WORDS
    columns = read_groups(places_of(marks), _COLUMNS)
    words = np.empty(len(columns[0]), WORD)
    for column, values in zip(_COLUMNS, columns, strict=True):
        words[column.name] = arrow.raw_values(arrow.one_array(values), WORD[column.name])
    return words


def write_words(staging: Staging, table_id: int, by_bucket: Mapping[int, Words]) -> Rowset | None:
    def as_rows(words: Words) -> pa.Table:
        return pa.table({column.name: words[column.name].astype(np.int64) for column in _COLUMNS})

    groups = (
        (bucket, as_rows(words[start : start + ROW_GROUP_ROWS]))
        for bucket, words in sorted(by_bucket.items())
        for start in range(0, len(words), ROW_GROUP_ROWS)
    )
    is_tiny = sum(map(len, by_bucket.values())) < TINY_ROWS
    return write_rowset(staging, table_id | DEAD_BIT, _COLUMNS, groups, is_tiny=is_tiny)
