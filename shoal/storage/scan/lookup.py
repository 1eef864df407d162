"""The stored rows of some keys of a UNIQUE table."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.schema import Column
from shoal.native.working_arrays import Longs, Mask
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.dead_rows.key_index import KeyFinder, Keys
from shoal.storage.format.pieces import stretches_of
from shoal.storage.key_models import last_rows
from shoal.storage.scan.cached_columns import read_columns
from shoal.storage.scan.live_rows import Tablet
from shoal.types import arrow


class StoredRows:
    """What one tablet has for each of some distinct keys."""

    def __init__(self, finder: KeyFinder, tablet: Tablet, keys: Keys) -> None:
        self._tablet = tablet
        matches = list(finder.matches(tablet.pieces, keys))
        none = np.zeros(0, np.int64)
        places = np.concatenate([none, *(each.keys for each in matches)])
        positions = np.concatenate([none, *(each.positions for each in matches)])
        order = positions.argsort()
        self.sequences: pa.Array | None = None  # of each key's winner, even if that is a deletion
        if finder.sequence is not None:
            dtype = finder.sequence.type
            parts = (arrow.as_type(each.sequences, dtype) for each in matches)
            sequences = pa.concat_arrays([pa.array([], arrow.data_type(dtype)), *parts])
            by_sequence = pc.array_sort_indices(sequences.take(order), null_placement="at_start")
            order = order[arrow.raw_values(by_sequence, np.int64)]
        winners = last_rows(places, keys.count, order)
        self.is_stored: Mask = winners >= 0
        if finder.sequence is not None:
            self.sequences = sequences.take(pa.array(winners, mask=~self.is_stored))
        self._positions: Longs = np.append(positions, 0)[winners]
        self.is_live: Mask = self.is_stored & tablet.are_live(self._positions)

    def read(self, columns: Sequence[Column], is_wanted: Mask, cache: Cache | None) -> dict[Column, pa.Array]:
        """Returns a value for each key. It is NULL unless the key is wanted, and those must be live."""
        wanted = np.flatnonzero(is_wanted)
        wanted = wanted[self._positions[wanted].argsort()]
        positions = self._positions[wanted]
        parts = {column: [pa.array([], arrow.data_type(column.type))] for column in columns}
        for groups, start, row_count in stretches_of(self._tablet.pieces) if columns else ():
            first, stop = positions.searchsorted([start, start + row_count])
            if first < stop:
                for column, values in read_columns(groups, columns, (), cache).items():
                    parts[column].append(arrow.as_type(values.take(positions[first:stop] - start), column.type))
        places = np.zeros(len(is_wanted), np.int64)
        places[wanted] = np.arange(len(wanted))
        indices = pa.array(places, mask=~is_wanted)
        return {column: pa.concat_arrays(own).take(indices) for column, own in parts.items()}
