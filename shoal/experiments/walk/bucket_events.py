"""A bucket's events of one source, in order; and the blocks of users that are walked together."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from shoal.experiments.planning.plan import ExperimentFragment
from shoal.native.working_arrays import Ints, Mask
from shoal.storage.order.run_store import Reading, RunStore
from shoal.storage.order.sorted_run import SortedRun
from shoal.storage.order.user_rows import MergedRuns

BLOCK_ENROLMENTS = 100_000  # Few enough that a block's arrays stay in the processor's caches.
BLOCK_ROWS = 1 << 21
_ENROLMENTS_PER_CELL = 256  # A block costs a step for each cell, which its users must outweigh.


class BucketEvents:
    def __init__(
        self, fragment: ExperimentFragment, index: int, store: RunStore, find_assigned: Callable[[], Mask]
    ) -> None:
        """`find_assigned` marks, by slot + 1, the users whose rows are needed."""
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
        reading = Reading(self.time_column, stored, (), find_assigned)
        runs, skipped = store.read(fragment.sources[index], reading, clock.is_needed)
        self.runs = runs = list(map(self._in_ticks, runs))
        self.merged = MergedRuns(runs, stored, fragment.slot_count)
        self.by_value = fragment.by_value
        self.tally = clock.tally_chunks(skipped, "used")
        self.tally["null_time"] += sum(run.order.untimed_count for run in runs)

    def _in_ticks(self, run: SortedRun) -> SortedRun:
        if self.clock.time is None or run.order.times is None:
            return run
        times, others = run.order.times, run.order.passed_over
        if others is not None:
            others = self.clock.time.in_ticks(times._replace(steps=others)).steps
        return run._replace(order=run.order._replace(times=self.clock.time.in_ticks(times), passed_over=others))


def _slot_past(events: BucketEvents, slot: int, end_slot: int, most_rows: int) -> int:
    """Finds how far from a slot users' rows stay within a number, up to `end_slot`."""
    rows_before = events.merged.rows_before
    limit = rows_before(slot + 1) + most_rows
    if rows_before(end_slot + 1) <= limit:
        return end_slot
    return bisect_right(range(end_slot + 1), limit, slot, key=lambda each: rows_before(each + 1)) - 1


def cut_into_blocks(slots: Ints, sources: Sequence[BucketEvents], cell_count: int = 0) -> Iterator[slice]:
    """Cuts the enrolments, which are in slot order, between users. One user is never cut, however many rows it has."""
    most_enrolments = max(BLOCK_ENROLMENTS, _ENROLMENTS_PER_CELL * cell_count)
    first = 0
    while first < len(slots):
        own = slots[first : first + most_enrolments]
        slot, end_slot = int(own[0]), int(own[-1]) + 1
        for events in sources:
            most_rows = BLOCK_ROWS
            if events.source.repeats_rows:  # A row then takes memory for each of its user's enrolments.
                most_rows = most_rows * (1 + int(np.count_nonzero(np.diff(own)))) // len(own)
            end_slot = _slot_past(events, slot, end_slot, most_rows)
        end = int(slots.searchsorted(np.int32(max(end_slot, slot + 1))))
        yield slice(first, end)
        first = end
