"""Decides which experiments are read together, and which of those are computed in one pass."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from shoal.experiments.planning.plan_times import MAX_DAY_COUNT
from shoal.experiments.programme.members import Member
from shoal.experiments.spec.config import BY_METRIC
from shoal.experiments.spec.options import ABOptions, as_mapping
from shoal.experiments.spec.schedule import ALWAYS
from shoal.types.dtypes import DAY_MICROSECONDS

# Of experiments times days times metrics in a pass with results by day. A bucket then holds about 150 MB of moments.
_MOST_DAILY_FIGURES = 400_000
_CUPED_COST = 4


def batches_of(members: Sequence[Member], known: Mapping[str, Member]) -> list[list[Member]]:
    """An experiment's rows can only be enrolled in one way, so two analyses of it are in different batches.

    That goes for the partners of an experiment too, which are among the `known`.
    """
    batches: dict[Hashable, list[tuple[dict[str, str], list[Member]]]] = defaultdict(list)
    for member in members:
        partners = (known[name] for name in member.options.partners if name in known)
        wanted, candidates = {each.key: each.name for each in (member, *partners)}, batches[member.reading]
        for taken, batch in candidates:
            if all(taken.get(key, name) == name for key, name in wanted.items()):
                taken.update(wanted)
                batch.append(member)
                break
        else:
            candidates.append((wanted, [member]))
    return [batch for candidates in batches.values() for _, batch in candidates]


def alike_in_reading(batch: Sequence[Member]) -> list[list[Member]]:
    """Sets of experiments that ask the same of their inputs, so that a fault in reading those is common to a set."""
    alike: dict[Hashable, list[Member]] = defaultdict(list)
    for member in batch:
        own = member.options
        needs = frozenset(own.metrics or ()), member.trigger_columns, own.by_columns, own.partners
        alike[*needs, own.window, own.cuped, own.dates == ALWAYS].append(member)
    return list(alike.values())


def _daily_figure_count(members: Sequence[Member]) -> int:
    first = min(each.options.dates.start for each in members)
    last = min(max(each.options.dates.end for each in members), time.time_ns() // 1000)
    day_count = min(max((last - first) // DAY_MICROSECONDS, 1), MAX_DAY_COUNT)
    metrics = {name for each in members for name in each.options.metrics or ()}
    is_adjusted = members[0].options.cuped or members[0].options.covariates
    return len(members) * day_count * len(metrics) * (_CUPED_COST if is_adjusted else 1)


def passes_of(batch: Sequence[Member], *, are_assigned_by_date: bool) -> Iterator[list[Member]]:
    """Control, split, dates, trigger, metrics and all settings of the tests may differ within a pass.

    The sources may not, since they set its clock and its health. Where assignments have only dates, so does a trigger.
    """
    alike: dict[Hashable, list[Member]] = defaultdict(list)
    for member in sorted(batch, key=lambda each: each.options.dates):
        own = member.options
        lengths = own.window_microseconds, own.lookback_microseconds, own.fading_microseconds
        clock = {source for source, _ in member.trigger_columns} if are_assigned_by_date else set()
        alike[*lengths, own.by_columns, own.keep_incomplete, member.sources, frozenset(clock)].append(member)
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
