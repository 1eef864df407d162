"""What Shoal's catalog takes, worked out from the widths of its relations. `make bench-capacity` checks it."""

from typing import NamedTuple

from shoal.catalog import state
from shoal.catalog.relation import Layout
from shoal.catalog.tablets import TABLET

BASE_BYTES = 2_000_000  # beyond the interpreter and its imports
PAGE_OVERHEAD = 1.02  # headers, fences and the allocator's rounding
CHECKPOINT_FACTOR = 1.05  # the pages that commits replace while the image's snapshot holds the old ones
_MAX_KEPT_BYTES = 64 << 20  # glibc hands back more than this
# On the machine of docs/benchmarks.md.
_OPEN_SECONDS = 0.005
_IMAGE_BYTES_PER_SECOND = 1.7e9
_LOG_BYTES_PER_SECOND = 3.5e6
_TABLETS_LISTED_PER_SECOND = 5e6


def _width(*layouts: Layout) -> int:
    return sum(layout.dtype.itemsize for layout in layouts)


TABLE_BYTES = _width(state.TABLES, state.NAMES, state.BLOBS)  # with a name of up to 48 bytes
PARTITION_BYTES = _width(state.PARTITIONS, state.TABLET_RANGES)
FILE_BYTES = _width(state.ROWSETS)
TABLET_BYTES = _width(state.ENTRIES)  # for each file of its partition; a tablet without rows takes nothing
LABEL_BYTES = _width(state.LABELS)
PLACEMENT_BYTES = _width(state.PLACEMENTS)


class Shape(NamedTuple):
    """Totals over a catalog."""

    tables: float
    partitions: float
    tablets: float
    files: float
    labels: float = 0
    placed_buckets: float = 0

    @property
    def array_bytes(self) -> float:
        entries = self.tablets * self.files / max(self.partitions, 1)
        return (
            self.tables * TABLE_BYTES
            + self.partitions * PARTITION_BYTES
            + self.files * FILE_BYTES
            + entries * TABLET_BYTES
            + self.labels * LABEL_BYTES
            + self.placed_buckets * PLACEMENT_BYTES
        )


def resident_bytes(array_bytes: float, largest_table_tablets: float = 0) -> float:
    """Listing a table's tablets takes an array of them, whose memory the allocator keeps for the next."""
    return BASE_BYTES + array_bytes * PAGE_OVERHEAD + min(largest_table_tablets * TABLET.itemsize, _MAX_KEPT_BYTES)


def restart_seconds(image_bytes: float, log_tail_bytes: float = 0, largest_table_tablets: float = 0) -> float:
    """Until the largest table's tablets have been listed."""
    loading = image_bytes / _IMAGE_BYTES_PER_SECOND + log_tail_bytes / _LOG_BYTES_PER_SECOND
    return _OPEN_SECONDS + loading + largest_table_tablets / _TABLETS_LISTED_PER_SECOND
