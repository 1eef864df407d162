"""A bucket's events of one source, in order; and the blocks of users that are walked together."""

from collections.abc import Iterator, Sequence

import numpy as np

from shoal.experiments.planning.plan import ExperimentFragment
from shoal.native.working_arrays import Ints
from shoal.storage.order.run_store import Reading, RunStore
from shoal.storage.order.sorted_run import SortedRun
from shoal.storage.order.user_rows import MergedRuns

BLOCK_ENROLMENTS = 100_000  # Few enough that a block's arrays stay in the processor's caches.
BLOCK_ROWS = 1 << 21
_ENROLMENTS_PER_CELL = 256  # A block costs a step for each cell, which its users must outweigh.


class BucketEvents:
    def __init__(self, fragment: ExperimentFragment, index: int, store: RunStore) -> None:
        self.index = index
        self.source = fragment.plan.sources[index]
        self.clock = clock = fragment.plan.timeline.clocks[index]
        looks_back = any(each.looks_back and index in each.sources for each in fragment.plan.metrics)
        self.read_from = clock.read_from if looks_back else clock.horizon
        self.columns = {column.name: column for column in self.source.columns}
        self.time_column = clock.time.column if clock.time else None
        # The order's own times serve for the time column, unless its numbers mean something else than ticks.
        self.has_time_in_ticks = clock.time is not None and clock.time.is_in_ticks
        stored = [each for each in self.source.columns if each != self.time_column or not self.has_time_in_ticks]
        runs, skipped = store.read(fragment.sources[index], Reading(self.time_column, stored), clock.is_needed)
        self.merged = MergedRuns(list(map(self._in_ticks, runs)), stored, fragment.slot_count)
        self.by_value = fragment.by_value
        self.tally = clock.tally_chunks(skipped, "used")
        self.tally["null_time"] += sum(run.order.untimed_count for run in runs)

    def _in_ticks(self, run: SortedRun) -> SortedRun:
        if self.clock.time is None or run.order.times is None:
            return run
        return run._replace(order=run.order._replace(times=self.clock.time.in_ticks(run.order.times)))


def cut_into_blocks(slots: Ints, sources: Sequence[BucketEvents], cell_count: int = 0) -> Iterator[slice]:
    """Cuts the enrolments, which are in slot order, between users. One user is never cut, however many rows it has."""
    most_enrolments = max(BLOCK_ENROLMENTS, _ENROLMENTS_PER_CELL * cell_count)
    first = 0
    while first < len(slots):
        end_slot = slots[first + most_enrolments] if first + most_enrolments < len(slots) else slots[-1] + 1
        for events in sources:
            offsets, most_rows = events.merged.offsets[1:], BLOCK_ROWS
            if events.source.repeats_rows:  # A row then takes memory for each of its user's enrolments.
                own = slots[first : first + most_enrolments]
                most_rows = most_rows * (1 + int(np.count_nonzero(np.diff(own)))) // len(own)
            limit = offsets.dtype.type(min(int(offsets[slots[first]]) + most_rows, int(offsets[-1])))
            end_slot = min(end_slot, offsets.searchsorted(limit, "right") - 1)
        end = int(slots.searchsorted(np.int32(max(end_slot, slots[first] + 1))))
        yield slice(first, end)
        first = end
