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
    """The first run of enough rowsets that fits in one merge, and whose first is no larger than the others together.

    A row's file thus doubles with each rewrite, which keeps both the rewrites and the files logarithmic in number.
    The oldest go first, or a backlog would stay behind a file that is too large to be merged again.
    """
    row_ends, byte_ends = (rowsets[name].astype(np.int64).cumsum() for name in ("rows", "file_bytes"))
    stops = byte_ends.searchsorted(byte_ends - rowsets["file_bytes"].astype(np.int64) + MAX_INPUT_BYTES, "right")
    has_enough = stops - np.arange(len(rowsets)) >= MIN_INPUT_COUNT
    [starts] = np.nonzero(has_enough & (rowsets["rows"].astype(np.int64) <= row_ends[stops - 1] - row_ends))
    chosen = rowsets[starts[0] : stops[starts[0]]] if len(starts) else rowsets[:0]
    return chosen[:MAX_INPUT_COUNT] if chosen["file_bytes"].all() else chosen[:0]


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
