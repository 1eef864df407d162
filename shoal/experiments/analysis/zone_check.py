"""Asks for the time zone where one side has times and the other only dates, and the zone decides what counts."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.editlog.errors import InputError
from shoal.experiments.enrolment.segments import Partial
from shoal.experiments.inputs.sides import Roles, Side
from shoal.experiments.planning.plan import ExperimentPlan
from shoal.experiments.spec.options import ABOptions
from shoal.ingest.inference import dates
from shoal.ingest.sources.base import Input
from shoal.types import arrow, dtypes

_CLOCK_WITH_OFFSET = r"\d:\d\d.*[-+]\d\d(:?\d\d)?\s*$"


def _first_shifted(source: Input, column: str) -> object:
    """The first time whose date, as it is written, is not its date in UTC."""
    for batch in source.raw_batches([column]):
        values = batch.column(0).drop_null()
        if pa.types.is_timestamp(values.type) and values.type.tz:
            is_shifted = arrow.as_mask(
                pc.not_equal(pc.day(values), pc.day(values.cast(pa.timestamp(values.type.unit))))
            )
        elif source.holds_text(column):
            values = values.cast(pa.string())
            values = values.filter(pc.match_substring_regex(values, _CLOCK_WITH_OFFSET))
            is_shifted = dates.crosses_midnight(values)
        else:
            return None
        if is_shifted.any():
            return values[int(np.argmax(is_shifted))].as_py()
    return None


def _question(side: Side, column: str, evidence: str) -> InputError:
    return InputError(
        f"{column} of {side.name} has times, and is compared with dates, but {evidence}. Say where the dates' days "
        "begin: --timezone ZONE, such as America/Los_Angeles or +08:00, or --timezone UTC."
    )


def confirm_zone(
    roles: Roles, options: ABOptions, plan: ExperimentPlan, merged: Partial, run: Callable[[ExperimentPlan], Partial]
) -> None:
    if not options.timezone:
        for source, tally in enumerate(merged.source_tallies):
            _confirm_source(roles, plan, source, tally["before_assignment"], run)


def _confirm_source(
    roles: Roles, plan: ExperimentPlan, index: int, early_count: int, run: Callable[[ExperimentPlan], Partial]
) -> None:
    """`early_count` is of the events that were dropped as before assignment."""
    timeline, clocks = plan.timeline, list(plan.timeline.clocks)
    assigned_at, event_time = timeline.assigned_at, clocks[index].time
    if (
        not (assigned_at and event_time and event_time.column.name)
        or assigned_at.has_only_dates == event_time.has_only_dates
    ):
        return
    # Far to the west, assignment falls on an earlier day; far to the east, an event falls on a later one.
    if event_time.has_only_dates:
        side, time = roles.assignments, assigned_at
        shifted = timeline._replace(assigned_at=assigned_at._replace(zone="-10:00"), zone="-10:00")
    else:
        side, time = roles.sources[index], event_time
        clocks[index] = clocks[index]._replace(time=event_time._replace(zone="+10:00"))
        shifted = timeline._replace(clocks=tuple(clocks))
    name, first = time.column.name, side.inputs[0]
    is_stored = first.is_table
    if not is_stored:
        for source in side.inputs:
            if (own := source.own_name(name)) and (value := _first_shifted(source, own)):
                raise _question(side, name, f"{value} is on another day in UTC")
    # Tables and numbers since 1970 are in UTC, whatever zone the dates are in. Only the events can tell.
    is_in_utc = is_stored or time.column.type.stored != dtypes.DATETIME
    if early_count and is_in_utc and not run(plan.probe(shifted)).source_tallies[index]["before_assignment"]:
        raise _question(side, name, f"all {early_count:,} events before assignment would count in another zone")
