"""A run's inputs, options and metrics in a TOML file, for jobs that run every night."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from shoal.editlog.errors import InputError
from shoal.experiments.spec.option_values import as_names
from shoal.experiments.spec.options import EVERY_METRIC
from shoal.experiments.spec.toml import DateOrText, TomlTable, convert_table, read_toml

Keywords = dict[str, Any]  # of `shoal.ab`, whose `ABOptions` gives each its type
Names = str | list[str]

_SOURCES = ("assignments", "events", "users")
_BY_METRIC = ("caps", "covariates", "delays", "windows")
_DIRECTIONS = ("lower_is_better", "higher_is_better")
# For each value of a metric's `role` and `better`, the keyword that lists such metrics.
_ROLE_KEYWORDS = {"primary": "primary", "guardrail": "guardrails", "secondary": None}
_DIRECTION_KEYWORDS = {"higher": "higher_is_better", "lower": "lower_is_better"}
_FILE_ENDINGS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".gz", ".parquet", ".toml", ".xlsx", ".zip")


class _Config(TomlTable, frozen=True):
    """The keys are keywords of `shoal.ab`. What is Any here is checked with the options, wherever they came from."""

    assignments: Names | None = None
    events: Names | dict[str, Names] | None = None
    users: Names | None = None
    home: str | None = None
    unit: Names | None = None
    users_unit: Names | None = None
    group: str | None = None
    control: str | int | None = None
    split: str | dict[str, Any] | list[Any] | None = None
    assigned_at: str | None = None
    event_time: str | dict[str, str] | None = None
    event_unit: dict[str, Names] | None = None
    experiment_column: str | None = None
    experiment: str | int | list[Any] | None = None
    name: str | None = None
    where: str | None = None
    by: Names | None = None
    from_: DateOrText | None = msgspec.field(default=None, name="from")
    to: DateOrText | None = None
    timezone: str | None = None
    window: str | int | None = None
    trigger: str | None = None
    keep_incomplete: bool | None = None
    repeats: str | None = None
    blank_rows: str | None = None
    metrics: dict[str, Any] = msgspec.field(default_factory=dict)  # each is SQL, or a `_Metric`
    primary: Names | None = None
    guardrails: Names | None = None
    lower_is_better: Names | None = None
    higher_is_better: Names | None = None
    accept_checks: Names | None = None
    cuped: bool | str | int | None = None
    covariates: str | dict[str, str] | None = None
    caps: str | float | dict[str, Any] | None = None
    sequential: bool = True  # A run is kept in a file in order to be repeated.
    planned_users: int | None = None
    by_day: bool | None = None
    per_bucket: bool | None = None
    incremental: bool | None = None
    html: str | None = None
    into: str | None = None
    types: dict[str, str] | None = None
    decimal: str | None = None
    date_order: str | None = None


class _Metric(TomlTable, frozen=True):
    sql: str | None = None
    role: str | None = None
    better: str | None = None
    cap: str | float | None = None
    covariate: str | None = None
    delay: Any = None  # Lengths are checked with the options.
    window: Any = None


def _beside(folder: Path, source: str, *, has_home: bool) -> str:
    """A path is relative to the file's folder. What could be a table's name is left as it is."""
    workbook = source.partition("#")[0]  # A sheet is named as in book.xlsx#sheet.
    is_there = (folder / source).exists() or (folder / workbook).is_file()
    is_pattern = glob.has_magic(source) and not is_there
    is_table = has_home and (folder / source).is_dir()  # tables are often named for the folders that they came from
    if os.sep in source or is_pattern or source.lower().endswith(_FILE_ENDINGS) or (is_there and not is_table):
        return str(Path(glob.escape(str(folder)) if is_pattern else folder) / Path(source).expanduser())
    return source


def _spread_metric(name: str, table: object, keywords: Keywords, where: str) -> str:
    """Moves what a metric's table says into the keywords, and returns its SQL."""
    if isinstance(table, str):
        return table
    metric = convert_table(table, _Metric, where)
    if metric.sql is None:
        raise InputError(f'In {where}, say what it is, as in sql = "sum(spent)".')

    def list_under(key: str, choice: str, choices: Mapping[str, str | None]) -> None:
        if choice.lower() not in choices:
            raise InputError(f"In {where}, {key} is one of: {', '.join(choices)}.")
        if keyword := choices[choice.lower()]:
            keywords[keyword] = (*as_names(keywords.get(keyword)), name)

    if metric.role is not None:
        list_under("role", metric.role, _ROLE_KEYWORDS)
    if metric.better is not None:
        list_under("better", metric.better, _DIRECTION_KEYWORDS)
    for keyword, value in zip(_BY_METRIC, (metric.cap, metric.covariate, metric.delay, metric.window), strict=True):
        if value is not None:
            given = keywords.get(keyword, {})
            keywords[keyword] = {**(given if isinstance(given, Mapping) else {EVERY_METRIC: given}), name: value}
    return metric.sql


def _spread_metrics(keywords: Keywords, origin: str) -> None:
    if isinstance(metrics := keywords.get("metrics"), Mapping):
        keywords["metrics"] = {
            name: _spread_metric(name, table, keywords, f"metric {name}{origin}") for name, table in metrics.items()
        }


def read_config(file: str | os.PathLike[str]) -> Keywords:
    path = Path(file)
    folder = path.absolute().parent
    config = convert_table(read_toml(path), _Config, str(path))
    keywords: Keywords = {}

    def located(sources: Names) -> list[str]:
        return [_beside(folder, each, has_home=config.home is not None) for each in as_names(sources)]

    for key, value in msgspec.structs.asdict(config).items():
        if value is None:
            continue
        if key in _SOURCES:
            is_named = isinstance(value, dict)
            keywords[key] = {name: located(each) for name, each in value.items()} if is_named else located(value)
        elif key in ("home", "html"):
            keywords[key] = folder / Path(value).expanduser()
        elif key in ("caps", "covariates") and not isinstance(value, dict):
            keywords[key] = {EVERY_METRIC: value}
        elif isinstance(value, DateOrText):
            keywords[key] = value.value
        else:
            keywords[key] = value
    _spread_metrics(keywords, f" of {path}")
    return keywords


def with_config(given: Mapping[str, Any]) -> Keywords:
    """Keywords win over the file that `config` names, and add to its metrics and to what it says of them."""
    keywords = {key: value for key, value in given.items() if value is not None}
    stored = read_config(keywords.pop("config")) if "config" in keywords else {}
    _spread_metrics(keywords, "")
    for key in ("metrics", "types", "events", "event_time", "event_unit", *_BY_METRIC):
        if isinstance(keywords.get(key), Mapping) and isinstance(stored.get(key), Mapping):
            keywords[key] = {**stored[key], **keywords[key]}
    if "guardrails" in keywords:
        keywords["guardrails"] = (*as_names(stored.get("guardrails")), *as_names(keywords["guardrails"]))
    redirected = {name for key in _DIRECTIONS for name in as_names(keywords.get(key))}
    for key in stored.keys() & _DIRECTIONS:
        kept = [name for name in as_names(stored[key]) if name not in redirected]
        keywords[key] = (*kept, *as_names(keywords.get(key)))
    return stored | keywords
