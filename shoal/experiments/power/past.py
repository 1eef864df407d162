"""What an experiment without any treatment would have seen, had it run over the last days of the events."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from shoal.editlog.errors import InputError
from shoal.experiments.assignment.experiment_file import make_experiment
from shoal.experiments.colocation.relations import Colocated
from shoal.experiments.inputs.sides import Roles
from shoal.experiments.planning.plan import make_plan
from shoal.experiments.power.sizes import Spread
from shoal.experiments.report.result import ABResult
from shoal.experiments.result_types import GroupFigures, ResultBlock
from shoal.experiments.run import Workplace, summarise, with_tables
from shoal.experiments.spec.days import day_start
from shoal.experiments.spec.options import ABOptions
from shoal.experiments.spec.schedule import Dates
from shoal.ingest.sources.open import Source
from shoal.types.dtypes import DAY_MICROSECONDS

_NAME = "power"


class Day(NamedTuple):
    """One metric, after so many days."""

    number: int
    users: int  # who count in it
    spread: Spread


class Past(NamedTuple):
    first_date: str
    last_date: str
    days: dict[str, list[Day]]  # by metric; those on which it has a variance
    guesses: list[str]
    warnings: list[str]


def _day(number: int, groups: Iterable[GroupFigures], is_proportion: bool) -> Day | None:
    """Pools the two halves, which differ only by chance."""
    halves = [each for each in groups if each["mean"] is not None and each["variance"] is not None]
    if len(halves) < 2:
        return None
    users = sum(each["users"] for each in halves)
    mean = sum((each["mean"] or 0) * each["users"] for each in halves) / users
    variance = sum((each["variance"] or 0) * each["users"] for each in halves) / users
    saved = max(halves[-1].get("variance_saved") or 0, 0)
    return Day(number, users, Spread(mean, variance, is_proportion, saved)) if variance > 0 and saved < 1 else None


def _past_of(result: ABResult) -> Past:
    [experiment] = result.experiments
    blocks: list[ResultBlock] = [day["so_far"] for day in experiment["days"]]
    blocks[-1] = experiment  # It is the same, but also has quantiles over users.
    days = {}
    for name, definition in result.settings["metrics"].items():
        found = (
            _day(at, each["metrics"][name].values(), definition["is_proportion"]) for at, each in enumerate(blocks, 1)
        )
        days[name] = list(filter(None, found))
    warnings = [each for each in result.warnings if each not in experiment["warnings"]]
    return Past(experiment["days"][0]["date"], experiment["days"][-1]["date"], days, result.guesses, warnings)


def measure_past(events: Source, options: ABOptions, day_count: int, place: Workplace) -> Past:
    """Users come with their first event in the first source, as if that exposed them, or else are those of --users."""
    metrics = list(options.metrics or ())
    # As a metric's own, a window counts each user from the day on which it ends.
    windows = dict.fromkeys(metrics if options.window else (), options.window or 0) | dict(options.windows)
    options = replace(
        options, window=None, windows=windows, by_day=True, higher_is_better=metrics, keep_incomplete=False
    )
    design = [make_experiment(_NAME, {"groups": ["a", "b"], "start": "1970-01-01"}, {}, _NAME)]

    def work(tables: Colocated, roles: Roles) -> Past:
        recorded = make_plan(tables, roles, options).timeline.days
        # CUPED needs days before the first, too.
        first = recorded.start - (options.lookback_microseconds or 0) // -DAY_MICROSECONDS
        if (first := max(first, recorded.stop - day_count)) >= recorded.stop:
            raise InputError(f"The events span {len(recorded)} days, which leaves none to measure. Shorten --cuped.")
        roles.dates = {_NAME: Dates(day_start(first, options.timezone))}
        return _past_of(summarise(tables, roles, options, place))

    return with_tables(place.opener().all(design, events, options), options, place, work)
