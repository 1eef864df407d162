"""Which rowsets are worth merging."""

import numpy as np

from shoal.catalog.values import Rows
from shoal.native.working_arrays import Longs

NO_COMPACTION = "disable_auto_compaction"  # a table's property
MIN_INPUT_COUNT = 8
MAX_INPUT_COUNT = 256
MIN_GARBAGE_ROWS = 10_000  # Fewer cost a scan less than writing their file again would.
MAX_INPUT_BYTES = 64 << 20  # This bounds one merge, and so what closing a home waits for.


def choose_inputs(rowsets: Rows) -> Rows:
    """The newest rowsets, from the first that is no larger than all after it, once there are enough of them.

    A row's file thus doubles with each rewrite, which keeps both the rewrites and the files logarithmic in number.
    """
    rows = rowsets["rows"].astype(np.int64)
    later_rows = rows[::-1].cumsum()[::-1] - rows
    bytes_from_here = rowsets["file_bytes"][::-1].cumsum()[::-1]
    [starts] = np.nonzero((rows <= later_rows) & (bytes_from_here <= MAX_INPUT_BYTES))
    chosen = rowsets[starts[0] :] if len(starts) else rowsets[:0]
    return chosen[:MAX_INPUT_COUNT] if len(chosen) >= MIN_INPUT_COUNT and chosen["file_bytes"].all() else chosen[:0]


def choose_wasteful(rowsets: Rows, live_counts: Longs, garbage_counts: Longs, most_bytes: float) -> Rows:
    """The oldest rowset that is mostly garbage, with those of its neighbours that have little that is live.

    Garbage is the dead rows other than deletions, which may have to stay. At most `most_bytes` are written.
    """
    rows = rowsets["rows"].astype(np.int64)
    live_bytes = rowsets["file_bytes"] * (live_counts / rows)
    is_wasteful = (2 * garbage_counts > rows) & (garbage_counts >= MIN_GARBAGE_ROWS) & (live_bytes <= most_bytes)
    if not is_wasteful.any():
        return rowsets[:0]
    start = int(is_wasteful.argmax())
    stop = start + 1
    is_light = (2 * live_counts < rows) | (live_bytes <= live_bytes[start])
    while start and is_light[start - 1] and live_bytes[start - 1 : stop].sum() <= MAX_INPUT_BYTES:
        start -= 1
    while stop < len(rowsets) and is_light[stop] and live_bytes[start : stop + 1].sum() <= MAX_INPUT_BYTES:
        stop += 1
    return rowsets[start:stop]
