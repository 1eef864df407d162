"""What an A/B run is asked to do. The fields mirror the options of `shoal ab`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import date, timedelta
from functools import cached_property
from typing import Any, TypeVar

from shoal.editlog.errors import InputError
from shoal.experiments.phrases import ACCEPTABLE_CHECKS
from shoal.experiments.spec.metrics import Period
from shoal.experiments.spec.option_values import (
    Cap,
    Length,
    Margin,
    Split,
    as_names,
    parse_cap,
    parse_day,
    parse_length,
    parse_margin,
    parse_share,
    parse_split,
)
from shoal.experiments.spec.schedule import Dates, Phase, parse_dates, parse_phases
from shoal.experiments.stats.inference import Criterion
from shoal.ingest.sources.open import Source
from shoal.types import time_zones
from shoal.types.identifiers import find_column

NO_COLUMN = "none"  # in place of a column: do not use one, or look for one
DEFAULT_LOOKBACK = "14d"
DEFAULT_PLANNED_USERS = 20_000
DEFAULT_PLANNED_UNITS = 200  # clusters, or periods of a switchback
DEFAULT_MARGIN = Margin(0.05, is_relative=True, is_default=True)
EVERY_METRIC = "*"  # as a key of `covariates`, `caps` and `margins`
ALARMS = ("health", "guardrail")  # what --fail-on takes
_CAN_BE_OFF = ("trigger", "window", "cuped", "where", "fading")  # by "none", where a file has set them
_LEAST_ALPHA, _MOST_ALPHA = 1e-6, 0.2
_CHOICES = {"repeats": ("keep", "drop"), "blank_rows": ("zero", "missing")}

Value = TypeVar("Value")


@dataclass(frozen=True, kw_only=True)
class ABOptions:
    unit: str | Sequence[str] | None = None
    group: str | None = None
    control: object = None
    metrics: Mapping[str, str] | None = None
    assigned_at: str | None = None
    event_time: str | Mapping[str, str] | None = None  # for every source that has the column, or by source
    event_unit: Mapping[str, str | Sequence[str]] = field(default_factory=dict)  # by source
    experiment_column: str | None = None
    experiment: object = None  # one name, or a list of them
    name: str | None = None
    from_: str | date | None = None
    to: str | date | None = None
    start: str | date | None = None
    end: str | date | None = None
    phases: Sequence[object] = ()
    window: Length | None = None
    delays: Mapping[str, Length] = field(default_factory=dict)  # by metric
    windows: Mapping[str, Length] = field(default_factory=dict)
    descriptions: Mapping[str, str] = field(default_factory=dict)
    trigger: str | None = None
    keep_incomplete: bool = False
    timezone: str | None = None
    repeats: str | None = None
    blank_rows: str | None = None
    by: str | Sequence[str] = ()
    users: Source = None
    users_unit: str | Sequence[str] | None = None
    where: str | None = None
    split: Split | Sequence[Split] | None = None
    cluster: str | Sequence[str] = ()
    switchback: Length | None = None
    washout: Length | None = None
    fading: Length | None = None
    interacts_with: str | Sequence[str] = ()
    cuped: bool | str | int | timedelta | None = None
    covariates: str | Mapping[str, str] | None = None
    caps: str | float | Mapping[str, str | float] | None = None
    primary: str | Sequence[str] = ()
    guardrails: str | Sequence[str] = ()
    lower_is_better: str | Sequence[str] = ()
    higher_is_better: str | Sequence[str] = ()
    margins: str | Mapping[str, str] | None = None
    alpha: str | float = 0.05
    one_sided: bool = False
    prior_sd: str | float | None = None  # of the lift
    prior_mean: str | float | None = None
    expected_lift: str | float | None = None
    hypothesis: str | None = None
    fail_on: str | Sequence[str] = ()
    accept_checks: str | Sequence[str] = ()
    sequential: bool | None = None  # by default, only for a run that is made to be repeated
    planned_users: int | None = None
    by_day: bool | None = None  # by default, only for `html`
    incremental: bool = False
    into: str | None = None
    history: bool | str = False  # whether readouts are kept; or the database to keep them in
    per_bucket: bool = False
    html: str | os.PathLike[str] | None = None
    for_page: bool = False  # the caller will make the page itself, as a client of a server does
    types: Mapping[str, str] = field(default_factory=dict)
    decimal: str | None = None
    date_order: str | None = None
    # In a programme, each experiment has options of its own. They go by its name in the assignments.
    members: Mapping[str | None, "ABOptions"] = field(default_factory=dict)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "ABOptions":
        """Takes the keywords that are options, and checks them."""
        given = {key: value for key, value in keywords.items() if key in OPTION_NAMES}
        for key in _CAN_BE_OFF:
            if key in given and (given[key] is False or str(given[key]).strip().lower() == NO_COLUMN):
                del given[key]
        options = cls(**given)
        options.check()
        return options

    @property
    def by_experiment(self) -> Mapping[str | None, "ABOptions"]:
        """The key None stands for every experiment."""
        return self.members or {None: self}

    @property
    def triggers(self) -> list[str]:
        return list(dict.fromkeys(each.trigger for each in self.by_experiment.values() if each.trigger is not None))

    @property
    def charted_metrics(self) -> Sequence[str]:
        """In a programme. Days cost far more than totals, so a page has them only for the metrics that decide."""
        return list(self.metrics or ()) if self.by_day else self.watched_metrics

    @property
    def watched_metrics(self) -> Sequence[str]:
        """The primary metrics and the guardrails; or without a primary one, all that were given."""
        if not self.primary:
            return list(self.metrics or ())
        return list(dict.fromkeys([*as_names(self.primary), *as_names(self.guardrails)]))

    @property
    def accepted_checks(self) -> tuple[str, ...]:
        return as_names(self.accept_checks)

    @property
    def partners(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(str, as_names(self.interacts_with))))

    @cached_property
    def planned_phases(self) -> list[Phase]:
        return parse_phases(self.phases, self.start, self.timezone)

    @cached_property
    def dates(self) -> Dates:
        return parse_dates(self.start, self.end, self.planned_phases, self.timezone)

    @property
    def switchback_microseconds(self) -> int | None:
        return None if self.switchback is None else parse_length("--switchback", self.switchback)

    @property
    def washout_microseconds(self) -> int:
        return parse_length("--washout", self.washout or 0, may_be_zero=True)

    @property
    def fading_microseconds(self) -> int | None:
        return None if self.fading is None else parse_length("--fading", self.fading)

    @property
    def unit_columns(self) -> tuple[str, ...]:
        """The columns that identify a user, each as COL or COL=EVENT_COL. There are none if each row is a user."""
        return () if as_names(self.unit) == (NO_COLUMN,) else tuple(dict.fromkeys(as_names(self.unit)))

    def event_time_of(self, source: str | None) -> str | None:
        """The time column that was given for this source alone."""
        return _of_source(self.event_time, source) if isinstance(self.event_time, Mapping) else None

    def event_unit_of(self, source: str | None) -> tuple[str, ...]:
        """The id columns that were given for this source alone."""
        return as_names(_of_source(self.event_unit, source))

    @property
    def has_page(self) -> bool:
        return self.html is not None or self.for_page

    @property
    def by_columns(self) -> tuple[str, ...]:
        return as_names(self.by)

    @property
    def experiments(self) -> tuple[str, ...]:
        given = self.experiment if isinstance(self.experiment, list | tuple) else [self.experiment]
        return tuple(dict.fromkeys(str(each) for each in given if each is not None))

    @property
    def first_day(self) -> int | None:
        return None if self.from_ is None else parse_day("--from", self.from_, self.date_order)

    @property
    def last_day(self) -> int | None:
        return None if self.to is None else parse_day("--to", self.to, self.date_order)

    @property
    def window_microseconds(self) -> int | None:
        if (period := self.switchback_microseconds) is not None:
            return period - self.washout_microseconds
        return None if self.window is None else parse_length("--window", self.window)

    @property
    def periods(self) -> dict[str, Period]:
        """Of the metrics that have their own. One with only a delay has the run's window."""
        periods = {}
        for name in {**self.delays, **self.windows}:
            delay = parse_length(f"The delay of {name}", self.delays.get(name, 0), may_be_zero=True)
            window = self.window_microseconds
            if name in self.windows:
                window = parse_length(f"The window of {name}", self.windows[name])
            if delay or name in self.windows:
                periods[name] = Period(delay, window)
        return periods

    @property
    def lookback_microseconds(self) -> int | None:
        if self.cuped is None or self.cuped is False:
            return None
        return parse_length("--cuped", DEFAULT_LOOKBACK if self.cuped is True else self.cuped)

    @property
    def covariate_texts(self) -> Mapping[str, str]:
        return as_mapping(self.covariates)

    @property
    def cap_rules(self) -> dict[str, "Cap"]:
        return {name: parse_cap(text) for name, text in as_mapping(self.caps).items()}

    @property
    def margin_rules(self) -> dict[str, Margin]:
        return {name: parse_margin(text) for name, text in as_mapping(self.margins).items()}

    @property
    def prior(self) -> tuple[float, float] | None:
        """The mean and the standard deviation of the lift, as believed before the experiment."""
        if self.prior_sd is None:
            if self.prior_mean is not None:
                raise InputError("--prior-mean needs --prior-sd, which says how far from it lifts fall.")
            return None
        if (spread := parse_share("--prior-sd", self.prior_sd, "5%")) <= 0:
            raise InputError(f"--prior-sd is above 0, such as 5%; not {self.prior_sd!r}.")
        return parse_share("--prior-mean", self.prior_mean or 0, "1%"), spread

    @property
    def planned_lift(self) -> float | None:
        return None if self.expected_lift is None else parse_lift("--expected-lift", self.expected_lift)

    @property
    def alarms(self) -> tuple[str, ...]:
        names = tuple(name.strip().lower() for each in as_names(self.fail_on) for name in str(each).split(","))
        if unknown := [name for name in names if name not in (*ALARMS, "any")]:
            raise InputError(f"--fail-on takes {', '.join(ALARMS)} or any; not {unknown[0]!r}.")
        return ALARMS if "any" in names else names

    @property
    def planned_shares(self) -> list[dict[str, float]]:
        """The groups' shares, once for each phase of a ramp."""
        steps = [self.split] if isinstance(self.split, str | Mapping) else self.split or []
        shares = [parse_split(each, is_step=len(steps) > 1) for each in steps]
        phases = self.planned_phases
        if not any(phase.shares for phase in phases):
            return shares
        if len(shares) > 1:
            raise InputError("The phases give the steps of the ramp. Remove the several splits.")
        if (latest := phases[0].shares or next(iter(shares), None)) is None:
            raise InputError("Give phase 1 its split, as in split = { control = 95, new = 5 }.")
        return [(latest := phase.shares or latest) for phase in phases]

    @property
    def is_sequential(self) -> bool:
        return self.incremental if self.sequential is None else self.sequential

    @property
    def tuning_users(self) -> int | None:
        default = DEFAULT_PLANNED_UNITS if self.cluster or self.switchback else DEFAULT_PLANNED_USERS
        return (self.planned_users or default) if self.is_sequential else None

    @property
    def criterion(self) -> Criterion:
        return Criterion(self.tuning_users, parse_alpha(self.alpha), self.one_sided)

    def _check_design(self) -> None:
        """Clusters and switchbacks rule out what takes each user for a unit of its own, followed through time."""
        if self.washout is not None and self.switchback is None:
            raise InputError("--washout is the start of each period of a switchback. Give its length: --switchback 1h.")
        if (period := self.switchback_microseconds) is not None and self.washout_microseconds >= period:
            raise InputError("--washout would leave nothing of a period. Make it shorter than --switchback.")
        neither = {"a ramp": len(self.planned_shares) > 1 or self.phases, "--fading": self.fading}
        neither["--interacts-with"] = self.interacts_with
        if self.cluster:
            _refuse("--cluster", neither | {"--by-day": self.by_day, "--per-bucket": self.per_bucket})
        if self.switchback is not None:
            timed = {"--window": self.window, "--trigger": self.trigger, "--cuped": self.cuped}
            _refuse("--switchback", neither | timed | {"a metric's own delay or window": self.periods})

    def check(self) -> None:
        """Refuse malformed options before any file is read."""
        if self.timezone is not None:
            time_zones.find_zone(self.timezone)
        first = self.first_day
        last = self.last_day
        _ = self.window_microseconds
        _ = self.planned_shares
        if first is not None and last is not None and first > last:
            raise InputError(f"--from {self.from_} is after --to {self.to}. Swap them.")
        for name in ("event_unit", "delays", "windows", "descriptions"):
            if not isinstance(getattr(self, name), Mapping):
                owners = "sources" if name == "event_unit" else "metrics"
                raise InputError(f"{name} is a mapping, whose keys are the names of {owners}.")
        if not isinstance(self.trigger, str | None):
            raise InputError("trigger is a condition on events, as in \"event = 'checkout'\".")
        _ = self.lookback_microseconds, self.cap_rules, self.periods, self.margin_rules
        _ = self.prior, self.planned_lift, self.alarms, self.dates, self.fading_microseconds
        if self.planned_users is not None and not (self.is_sequential and self.planned_users >= 2):
            raise InputError("--planned-users is the number of users, 2 or more, that --sequential is tuned for.")
        _ = self.criterion
        self._check_design()
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise InputError(f"--{name.replace('_', '-')} is {' or '.join(choices)}, not {getattr(self, name)!r}.")
        if unknown := [name for name in self.accepted_checks if name not in ACCEPTABLE_CHECKS]:
            raise InputError(f"--accept-check takes one of {', '.join(ACCEPTABLE_CHECKS)}; not {unknown[0]!r}.")
        if not isinstance(self.covariates, str | Mapping | None):
            raise InputError("covariates is a column's name, or a mapping from metrics' names to columns.")
        if self.users_unit and self.users is None:
            raise InputError("--users-unit names a column of --users. Give that file too.")


OPTION_NAMES = {each.name for each in fields(ABOptions)} - {"members"}


def as_mapping(given: object) -> Mapping[str, Any]:
    """What is not given by metric is for every metric."""
    if given is None:
        return {}
    return given if isinstance(given, Mapping) else {EVERY_METRIC: given}


def for_experiment(values: Mapping[str | None, Value], name: str | None) -> Value:
    """Looks up what holds for an experiment, where the key None stands for all."""
    return values[name if name in values else None]


def _refuse(design: str, others: Mapping[str, object]) -> None:
    for name, value in others.items():
        if value:
            raise InputError(f"{design} cannot be combined with {name}. Remove one of them.")


def _of_source(given: Mapping[str, Value], source: str | None) -> Value | None:
    name = find_column(source, list(given)) if source else None
    return None if name is None else given[name]


def parse_alpha(given: str | float) -> float:
    if not _LEAST_ALPHA <= (alpha := parse_share("--alpha", given, "5%")) <= _MOST_ALPHA:
        raise InputError(f"--alpha is the chance of a false verdict, such as 5%, up to 20%; not {given!r}.")
    return alpha


def parse_lift(option: str, given: str | float) -> float:
    if not (lift := parse_share(option, given, "2%")):
        raise InputError(f"{option} is the change to be found, such as 2% or -5%. It cannot be 0.")
    return lift
