"""Finds when each user first meets the trigger of the experiment."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from shoal.experiments.enrolment.enrol import Starts
from shoal.experiments.planning.timeline import Timeline
from shoal.experiments.spec.metrics import Aggregate, Period
from shoal.experiments.walk import kernels
from shoal.experiments.walk.aggregates import Walk
from shoal.experiments.walk.block_events import BlockEvents, Stretch
from shoal.experiments.walk.bucket_events import BucketEvents, cut_into_blocks
from shoal.native.counting_sort import counting_sort, places_of, take
from shoal.native.working_arrays import Ints, Longs, Places, read_only, scratch
from shoal.storage.order.user_rows import LATEST
from shoal.storage.order.values import Values

_MOST_COMBINATIONS = 1 << 14
_LEAST_SHARING = 4  # Fewer triggers on the same columns are quicker one by one.


class _Examples:
    """One row for each combination of values that a block has. It is the `Inputs` of a condition."""

    def __init__(self, events: BlockEvents, rows: Places) -> None:
        self._events, self._rows = events, rows
        self.row_count, self.by_value = len(rows), events.by_value

    def values(self, name: str) -> Values:
        return self._events.values(name).take(self._rows)

    def arrow(self, name: str) -> pa.Array:
        return self.values(name).to_arrow(self._events.bucket.columns[name].type)


def _combinations(events: BlockEvents, names: Sequence[str]) -> tuple[Ints, int] | None:
    """Numbers each row by its values in these columns, and says how many numbers there are. None if too many."""
    codes, count = np.zeros(events.row_count, np.int32), 1
    for values in map(events.values, names):
        for part in (values.numbers, *([] if values.is_valid is None else [values.is_valid])):
            low, high = (part.min(), part.max()) if len(part) else (0, 0)
            if part.dtype.kind == "f" or (count := count * (width := int(high) - int(low) + 1)) > _MOST_COMBINATIONS:
                return None
            codes = codes * np.int32(width) + np.subtract(part, low, dtype=np.int64).astype(np.int32)
    return codes, count


class TriggerFinder:
    def __init__(self, sources: list[BucketEvents], timeline: Timeline) -> None:
        self._sources, self._timeline = sources, timeline

    def _from_times(self, source: int, times: Longs, assigned: Longs) -> Longs:
        return np.maximum(self._timeline.ticks_of(self._sources[source].clock, times), assigned)

    def _find_one(self, trigger: Aggregate, starts: Starts) -> Longs:
        found = np.full(len(starts.slots), LATEST)
        for block in cut_into_blocks(starts.slots, [self._sources[trigger.source]]):
            own = starts.part(block)
            walk = Walk(self._sources, own, self._timeline, np.zeros(0, np.uint32))
            having, times = walk.first_times(trigger, Stretch(Period()))
            found[block][having] = self._from_times(trigger.source, times, own.assigned[having])
        return found

    def _find_each(self, triggers: Sequence[Aggregate], numbers: Ints, starts: Starts) -> Longs:
        if len(triggers) == 1:
            return self._find_one(triggers[0], starts)
        found, (order, edges) = np.full(len(numbers), LATEST), counting_sort(numbers, len(triggers))
        for trigger, own in zip(triggers, np.split(order, edges[1:-1]), strict=True):
            found[own] = self._find_one(trigger, starts.part(own))
        return found

    def _find_together(self, triggers: Sequence[Aggregate], numbers: Ints, starts: Starts) -> Longs:
        """The rows are fetched once, and each trigger is worked out once for each combination of their values."""
        found, source = np.full(len(numbers), LATEST), self._sources[triggers[0].source]
        for block in cut_into_blocks(starts.slots, [source], cell_count=len(numbers)):
            own = starts.part(block)
            events = BlockEvents(source, own, self._timeline)
            if (combined := _combinations(events, list(triggers[0].column_names))) is None:
                found[block] = self._find_each(triggers, numbers[block], own)
                continue
            codes, count = combined
            example_rows = np.full(count, -1, np.int32)
            example_rows[codes] = np.arange(len(codes), dtype=np.int32)
            is_seen, meets = example_rows >= 0, np.zeros((len(triggers), count), np.bool_)
            examples = _Examples(events, example_rows[is_seen].view(np.uint32))
            for at, trigger in enumerate(triggers):
                meets[at, is_seen] = trigger.condition is None or trigger.condition.holds(examples)
            (firsts, ends), rows = events.ranges(Stretch(Period())), scratch(len(own.slots), np.uint32)
            kernels.find_first_meeting(read_only(codes), meets, read_only(numbers[block]), firsts, ends, rows)
            having = places_of(rows < ends)
            assert events.times is not None
            times = events.times.at(take(rows, having))
            found[block][having] = self._from_times(source.index, times, own.assigned[having])
        return found

    def find(self, triggers: Sequence[Aggregate | None], experiments: Ints, starts: Starts) -> Longs:
        """Returns the time from which each user counts, in the timeline's ticks, or LATEST for one who never does.

        `triggers` has each experiment's, and `experiments` each enrolment's experiment.
        """
        alike: Mapping[object, dict[Aggregate, None]] = defaultdict(dict)
        for trigger in filter(None, triggers):
            alike[trigger.source, frozenset(trigger.column_names)][trigger] = None
        found = starts.assigned.copy()
        for sharing in map(list, alike.values()):
            places = {trigger: at for at, trigger in enumerate(sharing)}
            numbers = np.array([places.get(each, -1) if each else -1 for each in triggers], np.int32).take(experiments)
            chosen = slice(None) if numbers.min(initial=0) >= 0 else places_of(numbers >= 0)
            is_shared = len(sharing) >= _LEAST_SHARING and not sharing[0].is_since_assignment
            find = self._find_together if is_shared else self._find_each
            found[chosen] = find(sharing, numbers[chosen], starts.part(chosen))
        return found
