"""What became of each event row. It follows from counts by user and by span, so no loop has to decide it by row."""

from collections import Counter

import numpy as np

from shoal.experiments.bucket.enrolment import Enrolments
from shoal.experiments.bucket.events import Events
from shoal.experiments.bucket.evidence import Evidence
from shoal.experiments.bucket.user_totals import Spans, Totaller
from shoal.experiments.kernels import event_kernels
from shoal.experiments.spec.metrics import EVENT_COUNT, Aggregate


def _without_overlap(spans: Spans) -> Spans:
    """The same stretches of each user's time, each covered once. Where spans overlap, the later one is cut."""
    ordered = spans.take(np.lexsort((spans.starts, spans.slots)))
    assert ordered.ends is not None
    starts = event_kernels.cut_overlaps(ordered.slots, ordered.starts, ordered.ends)
    return Spans(ordered.slots, starts, ordered.ends, ordered.targets, ordered.slot_count)


class Account:
    """Accounts for every event.

    Give all of `totallers` the events. The first has the aggregates, of which the first must be count(*).
    """

    def __init__(self, spans: Spans, aggregates: list[Aggregate]) -> None:
        self._started = self._used = main = Totaller(spans, aggregates, counts_slots=spans.ends is None)
        self.totallers = [main]
        if spans.ends is not None:
            endless = Spans(spans.slots, spans.starts, None, spans.targets, spans.slot_count)
            self._started = Totaller(endless, [EVENT_COUNT], counts_slots=True)
            self.totallers.append(self._started)
            if spans.by_slot().most_per_slot > 1:
                self._used = Totaller(_without_overlap(spans), [EVENT_COUNT])
                self.totallers.append(self._used)

    def tally(self, events: Events, enrolments: Enrolments, evidence: Evidence) -> Counter[str]:
        spans, slot_rows = self._started.spans, self._started.slot_rows
        counts = self._started.totals[0]
        early = np.zeros(max(enrolments.arms, default=0) + 1, np.int64)
        unassigned, left_out, enrolled, started = event_kernels.count_fates(
            spans.slots, spans.targets, enrolments.arm_codes, counts, slot_rows, enrolments.is_assigned, early
        )
        for code, arm in enrolments.arms.items():
            evidence.early_users[arm] += int(early[code])
        used = started if self._used is self._started else int(self._used.totals[0].sum())
        return events.tally(int(slot_rows[0]) + unassigned + left_out + enrolled) + Counter(
            used=used,
            null_id=int(slot_rows[0]),
            unassigned_user=unassigned,
            user_left_out=left_out,
            before_assignment=enrolled - started,
            after_window=started - used,
        )
