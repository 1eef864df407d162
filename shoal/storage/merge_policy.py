"""Which rowsets are worth merging."""

import numpy as np

from shoal.catalog.values import Rows

MIN_INPUT_COUNT = 8
MAX_INPUT_COUNT = 256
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
