"""Each user's totals as the days go by, in one pass over the events."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

import numpy as np

from shoal.experiments.bucket.events import Batch, Events
from shoal.experiments.bucket.formula import Totals
from shoal.experiments.bucket.user_totals import Spans, Totaller
from shoal.experiments.planning.timeline import Timeline
from shoal.experiments.spec.metrics import Aggregate
from shoal.native.counting_sort import counting_sort


def _cut_by_day(batch: Batch, timeline: Timeline, earliest: int) -> Iterator[tuple[int, Batch]]:
    """Rows before the earliest day are given that day. Within a day they stay in slot order."""
    first, last = (max(timeline.day_of(time), earliest) for time in (batch.first, batch.last))
    if first == last or batch.times is None:
        yield first, batch
        return
    last = min(last, max(timeline.days.stop, first))  # later rows are never wanted, however far off they are
    days = np.clip(timeline.days_of(batch.times), first, last)
    order, edges = counting_sort((days - first).astype(np.int32), last - first + 1)
    for at in np.flatnonzero(np.diff(edges)).tolist():
        rows = order[edges[at] : edges[at + 1]].astype(np.int64)
        times = batch.times[rows]
        yield first + at, batch.take(rows, int(times.min()), int(times.max()))


def total_by_day(
    events: Events, spans: Spans, aggregates: Sequence[Aggregate]
) -> Iterator[tuple[dict[Aggregate, Totals], dict[Aggregate, Totals]]]:
    """Yields, for each of the timeline's days, the totals up to its end and its own. The next day overwrites them."""
    timeline = events.fragment.plan.timeline
    days = timeline.days
    unread = deque(sorted(filter(spans.overlap, events.parts), key=lambda part: part.first))
    waiting: dict[int, list[Batch]] = defaultdict(list)
    so_far = Totaller(spans, aggregates)
    for day in days:
        due = []
        while unread and unread[0].first < timeline.start_of(day + 1):
            due.append(unread.popleft())
        that_day = Totaller(spans, aggregates)
        for wave in events.waves(due, aggregates):
            for own_day, rows in (each for batch in wave for each in _cut_by_day(batch, timeline, days[0] - 1)):
                waiting[own_day].append(rows)
            so_far.add(waiting.pop(days[0] - 1, []))
        for totaller in (so_far, that_day):
            totaller.add(waiting[day])
        del waiting[day]
        yield so_far.results(), that_day.results()
