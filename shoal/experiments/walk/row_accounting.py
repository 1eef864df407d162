"""What became of each event row. It follows from the lengths of ranges, so no loop has to decide it by row."""

from collections import Counter

import numpy as np

from shoal.experiments.enrolment.enrol import Enrolments
from shoal.experiments.enrolment.evidence import Evidence
from shoal.experiments.planning.plan import ExperimentPlan
from shoal.experiments.spec.metrics import Period
from shoal.experiments.walk import kernels
from shoal.experiments.walk.aggregates import Walk
from shoal.experiments.walk.block_events import Ranges, Stretch
from shoal.experiments.walk.bucket_events import BucketEvents
from shoal.native.working_arrays import Places
from shoal.storage.order.user_rows import LATEST, count_before

_NULL_IDS = np.zeros(1, np.uint32)  # as slot + 1


def _count_rows(firsts: Places, ends: Places) -> int:
    return int((ends - firsts).sum())


def _count_in_any(ranges: Ranges) -> int:
    """Counts the rows in any of the ranges, which may overlap in any way."""
    order = ranges.firsts.argsort(kind="stable")
    firsts, ends = (each[order].astype(np.int64) for each in ranges)
    firsts[1:] = np.maximum(firsts[1:], np.maximum.accumulate(ends)[:-1])
    return int(np.maximum(ends - firsts, 0).sum())


class Account:
    """Accounts for every event of a bucket. Give it each block, and then finish it."""

    def __init__(self, plan: ExperimentPlan, sources: list[BucketEvents], enrolments: Enrolments) -> None:
        self._plan, self._sources, self._enrolments = plan, sources, enrolments
        self._tallies = [Counter[str]() for _ in sources]
        self._early_counts = np.zeros(max(enrolments.arms, default=0) + 1, np.int64)

    def add(self, walk: Walk, block: slice) -> None:
        is_early = np.zeros(len(walk.targets), np.bool_)
        for index, tally in enumerate(self._tallies):
            events = walk.of_source(index)
            firsts, ends = events.dated
            started, stopped = events.ranges(Stretch(Period()))
            assigned = events.first_from(walk.starts.assigned) if self._plan.has_triggers else started
            is_early |= assigned > firsts
            count_rows = kernels.count_covered if events.has_repeats else _count_rows
            assigned_count = started_count = count_rows(assigned, ends)
            if assigned is not started:
                started_count = count_rows(started, ends)
            used_count, reach = started_count, self._plan.sources[index].reach
            if reach is not None or stopped is not ends:
                used_count = _count_in_any(events.ranges(Stretch(Period(0, reach))))
            tally.update(
                before_assignment=int(((ends - firsts) * events.is_users_first).sum()) - assigned_count,
                before_trigger=assigned_count - started_count,
                after_window=started_count - used_count,
                used=used_count,
            )
        kernels.add_by_code(
            self._enrolments.arm_codes[block].view(np.uint32), is_early.view(np.int8), self._early_counts
        )

    def finish(self, evidence: Evidence) -> list[Counter[str]]:
        for code, arm in self._enrolments.arms.items():
            evidence.early_users[arm] += int(self._early_counts[code])
        for events, tally in zip(self._sources, self._tallies, strict=True):
            clock, merged = events.clock, events.merged
            bounds = clock.since, clock.horizon, clock.until, LATEST
            counts = [sum(count_before(run, bound) for run in events.runs) for bound in bounds]
            tally["null_id"] = merged.count_rows(_NULL_IDS, clock.horizon, clock.until)
            tally["user_left_out"] = merged.count_rows(self._enrolments.left_out, clock.horizon, clock.until)
            tally["unassigned_user"] = counts[2] - counts[1] - tally.total()
            tally.update(clock.tally(*counts) + events.tally)
        return self._tallies
