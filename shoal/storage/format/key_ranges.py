"""Cuts a large tablet's rows into ranges of its key, so that each is merged and sorted in bounded memory."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.types import arrow

RANGE_BYTES = 48 << 20  # Merging and sorting make several copies of a range.


def sort_order(places: Sequence[int]) -> list[tuple[pc.Expression, str, str]]:
    """How rows are sorted by the columns at these places."""
    return [(pc.field(at), "ascending", "at_start") for at in places]


def key_ranges(rows: pa.Table, key_places: Sequence[int]) -> Iterator[pa.Table]:
    """The ranges ascend, and within one the rows keep their order. A load's rows are mapped, so only keys are held."""
    if len(rows) < 2 or (size_bytes := arrow.size_bytes(rows)) <= RANGE_BYTES:
        yield rows
        return
    keys = rows.select(key_places).combine_chunks()
    order = arrow.raw_values(pc.sort_indices(keys, sort_order(range(len(key_places)))), np.int64)
    batches = rows.to_batches()
    batch_starts = np.cumsum([0, *map(len, batches)])

    def key_at(place: int) -> list[pa.Scalar]:
        return [each[int(order[place])] for each in keys.columns]

    def after_key(place: int) -> int:
        """All the versions of a key belong in one range."""
        return bisect_left(range(len(rows)), True, place + 1, key=lambda later: key_at(later) != key_at(place))

    start, step = 0, len(rows) // (size_bytes // RANGE_BYTES + 1) + 1
    while start < len(rows):
        stop = after_key(min(start + step, len(rows)) - 1)
        wanted = np.sort(order[start:stop])
        shares = np.split(wanted, wanted.searchsorted(batch_starts[1:-1]))
        taken = zip(batches, shares, batch_starts, strict=False)
        yield pa.Table.from_batches([batch.take(own - first) for batch, own, first in taken])
        start = stop
