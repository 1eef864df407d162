"""Which rows of a UNIQUE table are dead: every version of a key but the winner, and that too if it is a deletion."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.schema import Schema
from shoal.native.working_arrays import Longs, Mask
from shoal.storage.dead_rows.bitmaps import NO_WORDS, Words, words_at
from shoal.storage.dead_rows.key_index import KeyFinder, Keys
from shoal.storage.format.pieces import Piece, places_of, read_groups, starts_of
from shoal.storage.format.reader import column_ranges
from shoal.storage.key_models import DELETE_SIGN, Indexes, Merge, hidden_column
from shoal.types import arrow

_NO_POSITIONS = np.zeros(0, np.int64)


def deletions(schema: Schema, pieces: Sequence[Piece]) -> Longs:
    """The positions of the rows that delete their keys."""
    sign, found = hidden_column(schema, DELETE_SIGN), [_NO_POSITIONS]
    for piece, start in zip(pieces, starts_of(pieces), strict=False):
        if sign and any(any(column_ranges(piece.file, sign)[number][:2]) for number in piece.row_groups):
            [signs] = read_groups(places_of([piece]), [sign])
            found.append(np.flatnonzero(arrow.raw_values(arrow.one_array(signs), np.int8)) + start)
    return np.concatenate(found)


def outranks(stored: pa.Array, later: pa.Array) -> Mask:
    """Compares sequence values. NULL is the lowest, and a tie goes to the later row."""
    return arrow.as_mask(pc.greater(stored, later)) | (arrow.validity(stored) & ~arrow.validity(later))


def _losers(finder: KeyFinder, old: Sequence[Piece], new: Sequence[Piece]) -> Longs:
    columns = [*finder.key_columns, *filter(None, [finder.sequence])]
    arrays = dict(zip(columns, map(arrow.one_array, read_groups(places_of(new), columns)), strict=True))
    is_loser = np.zeros(len(arrays[columns[0]]), np.bool_)
    winners: Indexes = np.arange(len(is_loser))
    if len(new) > 1:
        winners = Merge(finder.schema, arrays.__getitem__, keeps_deletions=True).winners
        arrays = {column: values.take(winners) for column, values in arrays.items()}
        is_loser[:] = True
        is_loser[winners] = False
    beaten = []
    for found in finder.matches(old, Keys([arrays[column] for column in finder.key_columns])):
        if finder.sequence is None:
            beaten.append(found.positions)
        else:
            is_outranked = outranks(found.sequences, arrays[finder.sequence].take(found.keys))
            is_loser[winners[found.keys[is_outranked]]] = True
            beaten.append(found.positions[~is_outranked])
    return np.concatenate([*beaten, np.flatnonzero(is_loser) + starts_of(old)[-1]])


def superseded(finder: KeyFinder, pieces: Sequence[Piece], settled_count: int) -> Words:
    """Marks the rows that die with a tablet's later pieces. Those that died with the first few are known already."""
    if settled_count >= len(pieces):
        return NO_WORDS
    dead = deletions(finder.schema, pieces[settled_count:]) + starts_of(pieces[:settled_count])[-1]
    old_count = max(settled_count, 1)  # The first has nothing to replace, and may be large.
    if old_count < len(pieces):
        dead = np.append(dead, _losers(finder, pieces[:old_count], pieces[old_count:]))
    return words_at(pieces, dead) if len(dead) else NO_WORDS


def needed_deletions(finder: KeyFinder, older: Sequence[Piece], pieces: Sequence[Piece]) -> Longs:
    """The positions, among `pieces`, of the deletions that a compaction has to keep.

    So the bitmaps always follow from the stored rows, and can be made again.
    """
    positions = deletions(finder.schema, pieces)
    if finder.sequence is not None or not len(positions):  # With a sequence, an older row may still arrive.
        return positions
    if not older:
        return _NO_POSITIONS
    keys = Keys([arrow.one_array(each.take(positions)) for each in read_groups(places_of(pieces), finder.key_columns)])
    return positions.take(np.concatenate([_NO_POSITIONS, *(found.keys for found in finder.matches(older, keys))]))
