"""Decides which experiments are read together, and which of those are computed in one pass."""

import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from shoal.experiments.planning.plan_times import MAX_DAY_COUNT
from shoal.experiments.programme.members import Member
from shoal.experiments.spec.config import BY_METRIC, as_mapping
from shoal.experiments.spec.options import ABOptions
from shoal.types.dtypes import DAY_MICROSECONDS

# Of experiments times days times metrics in a pass with results by day. A bucket then holds about 150 MB of moments.
_MOST_DAILY_FIGURES = 400_000
_CUPED_COST = 4


def batches_of(members: Sequence[Member]) -> list[list[Member]]:
    """Two analyses of one experiment are in different batches, since its rows can only be enrolled in one way."""
    batches: dict[Hashable, list[Member]] = defaultdict(list)
    seen = Counter[Hashable]()
    for member in members:
        seen[key := (member.reading, member.key)] += 1
        batches[key[0], seen[key]].append(member)
    return list(batches.values())


def _daily_figure_count(members: Sequence[Member]) -> int:
    first = min(each.options.dates.start for each in members)
    last = min(max(each.options.dates.end for each in members), time.time_ns() // 1000)
    day_count = min(max((last - first) // DAY_MICROSECONDS, 1), MAX_DAY_COUNT)
    metrics = {name for each in members for name in each.options.metrics or ()}
    is_adjusted = members[0].options.cuped or members[0].options.covariates
    return len(members) * day_count * len(metrics) * (_CUPED_COST if is_adjusted else 1)


def passes_of(batch: Sequence[Member]) -> Iterator[list[Member]]:
    """Control, split, dates, trigger, metrics and all settings of the tests may differ within a pass."""
    alike: dict[Hashable, list[Member]] = defaultdict(list)
    for member in sorted(batch, key=lambda each: each.options.dates):
        own = member.options
        lengths = own.window_microseconds, own.lookback_microseconds, own.fading_microseconds
        alike[*lengths, own.by_columns, own.keep_incomplete].append(member)
    for members in alike.values():
        has_days, part = members[0].options.by_day or members[0].options.has_page, list[Member]()
        for member in members:
            if part and has_days and _daily_figure_count([*part, member]) > _MOST_DAILY_FIGURES:
                yield part
                part = []
            part.append(member)
        yield part


def joint_options(members: Sequence[Member]) -> ABOptions:
    """Options that ask for all that any of these experiments needs."""
    every = [member.options for member in members]
    by_metric = {
        key: {name: value for own in every for name, value in as_mapping(getattr(own, key)).items()}
        for key in ("metrics", *BY_METRIC.values())
    }
    return replace(
        max(every, key=lambda own: own.lookback_microseconds or 0),
        **by_metric,  # type: ignore[arg-type]
        name=None,
        experiment=[member.key for member in members],
        by=list(dict.fromkeys(column for own in every for column in own.by_columns)),
        interacts_with=(),
        members={member.key: member.options for member in members},
    )
