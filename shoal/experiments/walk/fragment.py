"""The whole run on one bucket. What comes back is small, however many rows the bucket has."""

from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np

from shoal.experiments.enrolment.assignments import read_assignments
from shoal.experiments.enrolment.enrol import enrol_users
from shoal.experiments.enrolment.evidence import Evidence
from shoal.experiments.enrolment.listed_users import marked
from shoal.experiments.enrolment.segments import Partial
from shoal.experiments.planning.plan import ExperimentFragment
from shoal.experiments.walk.aggregates import Walk
from shoal.experiments.walk.bucket_events import BucketEvents, cut_into_blocks
from shoal.experiments.walk.measure import BucketMeasurer
from shoal.experiments.walk.row_accounting import Account
from shoal.experiments.walk.triggers import TriggerFinder
from shoal.native.working_arrays import Mask
from shoal.scheduling.job import Job
from shoal.storage.order.run_store import RunStore


def run_fragment(fragment: ExperimentFragment, job: Job) -> Partial:
    plan = fragment.plan
    store = RunStore(
        fragment.cache.on(job) if fragment.cache else None,
        job.local_folder or fragment.spill_folder,
        fragment.slot_count,
    )
    tallies: dict[str, Counter[str]] = {"assignments": Counter(), "users": Counter()}
    assignments = read_assignments(fragment, store, tallies["assignments"])

    @cache
    def find_assigned() -> Mask:
        return np.append(True, marked(assignments.slots, fragment.slot_count)[:-1])

    sources = [BucketEvents(fragment, index, store, find_assigned) for index in range(len(plan.sources))]

    evidence = Evidence()
    enrolments = enrol_users(
        fragment, store, assignments, tallies, evidence, TriggerFinder(sources, plan.timeline).find
    )
    measurer, account = BucketMeasurer(plan, enrolments), Account(plan, sources, enrolments)
    for block in cut_into_blocks(enrolments.starts.slots, sources, measurer.cell_count):
        job.check()
        starts = enrolments.starts.part(block)
        cells = measurer.lay_out(block, starts)
        walk = Walk(sources, starts, plan.timeline, cells.targets)
        account.add(walk, block)
        measurer.measure(walk, block, cells)
    return replace(
        measurer.finish(fragment.bucket),
        tallies=tallies,
        source_tallies=account.finish(evidence),
        spellings=enrolments.spellings,
        evidence=evidence,
    )
