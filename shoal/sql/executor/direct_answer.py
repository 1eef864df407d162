"""Makes a query's result from the rows that a search has picked, without DuckDB."""

import pyarrow as pa
import pyarrow.compute as pc

from shoal.sql.planner.plan import DirectAnswer
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.scan.picked_rows import read_picked


def answer(wanted: DirectAnswer, cache: Cache | None) -> list[pa.Array]:
    scan, columns, order, offset, limit = wanted
    if columns is None:
        return [pa.array([scan.row_count()], pa.int64()).slice(offset, limit)]
    arrays = read_picked(scan.picked, [*columns, *(each[0] for each in order)], cache)
    if not order:
        return [arrays[each].slice(offset, limit) for each in columns]
    keys = pa.record_batch([arrays[each[0]] for each in order], [""] * len(order))
    places = pc.sort_indices(keys, [(pc.field(at), *each[1:]) for at, each in enumerate(order)]).slice(offset, limit)
    return [arrays[each].take(places) for each in columns]
