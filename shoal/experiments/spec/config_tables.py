"""The keys of a config file. What is Any here is checked with the options, wherever those came from."""

from typing import Any

import msgspec

from shoal.experiments.spec.toml import DateOrText, TomlTable

Names = str | list[str]


class _SharedKeys(TomlTable, frozen=True):
    """These may stand at the top, for all experiments, and in the table of one. They are keywords of `shoal.ab`."""

    assignments: Names | None = None
    users: Names | None = None
    unit: Names | None = None
    users_unit: Names | None = None
    event_unit: dict[str, Names] | None = None
    group: str | None = None
    control: str | int | None = None
    split: str | dict[str, Any] | list[Any] | None = None
    assigned_at: str | None = None
    experiment_column: str | None = None
    where: str | None = None
    by: Names | None = None
    start: DateOrText | None = None
    end: DateOrText | None = None
    phases: list[Any] | None = None
    window: str | int | None = None
    trigger: str | None = None
    keep_incomplete: bool | None = None
    cluster: Names | None = None
    switchback: str | int | None = None
    washout: str | int | None = None
    hypothesis: str | None = None
    primary: Names | None = None
    guardrails: Names | None = None
    margins: str | float | dict[str, Any] | None = None
    expected_lift: str | float | None = None
    alpha: str | float | None = None
    one_sided: bool | None = None
    prior_sd: str | float | None = None
    prior_mean: str | float | None = None
    planned_users: int | None = None
    cuped: bool | str | int | None = None
    fading: str | int | None = None
    interacts_with: Names | None = None
    accept_checks: Names | None = None
    fail_on: Names | None = None


class ConfigTable(_SharedKeys, frozen=True):
    home: str | None = None
    events: Names | dict[str, Any] | None = None  # each is files or a table, or a `SourceTable`
    event_time: str | dict[str, str] | None = None
    experiment: str | int | list[Any] | None = None
    name: str | None = None
    from_: DateOrText | None = msgspec.field(default=None, name="from")
    to: DateOrText | None = None
    timezone: str | None = None
    repeats: str | None = None
    blank_rows: str | None = None
    metrics: dict[str, Any] = msgspec.field(default_factory=dict)  # each is SQL, or a `MetricTable`
    lower_is_better: Names | None = None
    higher_is_better: Names | None = None
    covariates: str | dict[str, str] | None = None
    caps: str | float | dict[str, Any] | None = None
    sequential: bool = True  # A run is kept in a file in order to be repeated.
    by_day: bool | None = None
    per_bucket: bool | None = None
    incremental: bool | None = None
    html: str | None = None
    into: str | None = None
    history: bool | str | None = None
    types: dict[str, str] | None = None
    decimal: str | None = None
    date_order: str | None = None
    layers: dict[str, Any] | None = None
    experiments: dict[str, Any] | None = None  # each is an `ExperimentTable`


class ExperimentTable(_SharedKeys, frozen=True):
    experiment: str | int | None = None  # what the assignments call it, if not by its name
    metrics: Names | None = None  # of the library
    sequential: bool | None = None
    # These are checked as an experiment file's are.
    groups: Any = None
    salt: Any = None
    hash_version: Any = None
    coverage: Any = None
    layer: Any = None
    traffic: Any = None


class SourceTable(TomlTable, frozen=True):
    from_: Names | None = msgspec.field(default=None, name="from")
    unit: Names | None = None
    time: str | None = None


class MetricTable(TomlTable, frozen=True):
    sql: str | None = None
    description: str | None = None
    role: str | None = None
    better: str | None = None
    margin: str | float | None = None
    cap: str | float | None = None
    covariate: str | None = None
    delay: Any = None
    window: Any = None
