"""A run's inputs, options and metrics in a TOML file, for jobs that run every night."""

import glob
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from shoal.editlog.errors import InputError
from shoal.experiments.spec.config_tables import ConfigTable, MetricTable, Names, SourceTable
from shoal.experiments.spec.mistakes import Keys, Mistake, find_mistakes
from shoal.experiments.spec.option_values import as_names
from shoal.experiments.spec.options import EVERY_METRIC, as_mapping
from shoal.experiments.spec.toml import DateOrText, TomlTable, convert_table, fold_key, read_toml

Keywords = dict[str, Any]  # of `shoal.ab`, whose `ABOptions` gives each its type

OWN_INPUTS = ("assignments", "users")  # An experiment of a programme may have its own.
# For each of these keys of a metric's table, the keyword that has such values by metric.
BY_METRIC = {
    "cap": "caps",
    "covariate": "covariates",
    "delay": "delays",
    "window": "windows",
    "margin": "margins",
    "description": "descriptions",
}
DIRECTIONS = ("lower_is_better", "higher_is_better")
# For each value of a metric's `role` and `better`, the keyword that lists such metrics.
_ROLE_KEYWORDS = {"primary": "primary", "guardrail": "guardrails", "secondary": None}
_DIRECTION_KEYWORDS = {"higher": "higher_is_better", "lower": "lower_is_better"}
# A nightly job may give these beside its file. They say which data to read, or where the results go.
_ROUTINE = set(
    "assignments events users home experiment from_ to types decimal date_order repeats incremental "
    "html into history by_day per_bucket fail_on".split()
)
_FILE_ENDINGS = (
    ".csv",
    ".tsv",
    ".txt",
    ".json",
    ".jsonl",
    ".ndjson",
    ".gz",
    ".orc",
    ".parquet",
    ".toml",
    ".xlsx",
    ".zip",
)


def _beside(folder: Path, source: str, *, has_home: bool) -> str:
    """A path is relative to the file's folder. What could be a table's name is left as it is."""
    if "://" in source:
        return source
    workbook = source.partition("#")[0]  # A sheet is named as in book.xlsx#sheet.
    is_there = (folder / source).exists() or (folder / workbook).is_file()
    is_pattern = glob.has_magic(source) and not is_there
    is_table = has_home and (folder / source).is_dir()  # tables are often named for the folders that they came from
    if os.sep in source or is_pattern or source.lower().endswith(_FILE_ENDINGS) or (is_there and not is_table):
        return str(Path(glob.escape(str(folder)) if is_pattern else folder) / Path(source).expanduser())
    return source


def keywords_of(table: TomlTable) -> Keywords:
    given = {key: value for key, value in msgspec.structs.asdict(table).items() if value is not None}
    return {key: value.value if isinstance(value, DateOrText) else value for key, value in given.items()}


def spread_metric(name: str, table: object, keywords: Keywords) -> str:
    """Moves what a metric's table says into the keywords, and returns its SQL. An error leaves them as they were."""
    if isinstance(table, str):
        return table
    metric = convert_table(table, MetricTable, f"metric {name}")
    if metric.sql is None:
        raise InputError(f'In metric {name}, say what it is, as in sql = "sum(spent)".')
    lists = []
    for key, choices in (("role", _ROLE_KEYWORDS), ("better", _DIRECTION_KEYWORDS)):
        if (choice := getattr(metric, key)) is not None:
            if choice.lower() not in choices:
                raise InputError(f"In metric {name}, {key} is one of: {', '.join(choices)}.")
            lists.append(choices[choice.lower()])
    for keyword in filter(None, lists):
        keywords[keyword] = (*as_names(keywords.get(keyword)), name)
    for key, keyword in BY_METRIC.items():
        if (value := getattr(metric, key)) is not None:
            keywords[keyword] = {**as_mapping(keywords.get(keyword)), name: value}
    return metric.sql


def _spread_metrics(keywords: Keywords, *, is_programme: bool) -> None:
    """In a programme a bad table stays as it is, to fail only the experiments that use it."""
    if isinstance(keywords.get("metrics"), Mapping):
        metrics = keywords["metrics"] = dict(keywords["metrics"])
        for name, table in metrics.items():
            try:
                metrics[name] = spread_metric(name, table, keywords)
            except InputError:
                if not is_programme:
                    raise


def _spread_sources(keywords: Keywords) -> None:
    """Moves what each source's table says into the keywords."""
    if not isinstance(keywords.get("events"), Mapping):
        return
    sources = keywords["events"] = dict(keywords["events"])
    for name, given in sources.items():
        table = convert_table(given if isinstance(given, dict) else {"from": given}, SourceTable, f"source {name}")
        if table.from_ is None:
            raise InputError(f'In source {name}, say where its rows are, as in from = "orders.csv".')
        sources[name] = table.from_
        if table.unit is not None:
            keywords["event_unit"] = {**keywords.get("event_unit", {}), name: table.unit}
        if table.time is not None:
            if isinstance(keywords.get("event_time"), str):
                raise InputError(f"Source {name} has a time of its own. Give each source one, and remove event_time.")
            keywords["event_time"] = {**keywords.get("event_time", {}), name: table.time}


def _convert(values: Mapping[Keys, Any]) -> Keywords:
    document: dict[str, Any] = {}
    for (first, *others), value in values.items():
        document[first] = {**document.get(first, {}), others[0]: value} if others else value
    keywords = keywords_of(convert_table(document, ConfigTable, "the file"))
    for key in keywords.keys() & {"caps", "covariates", "margins"}:
        keywords[key] = as_mapping(keywords[key])
    _spread_sources(keywords)
    _spread_metrics(keywords, is_programme="experiments" in keywords)
    return keywords


def _by_keys(document: Mapping[str, Any]) -> dict[Keys, Any]:
    """Each source, and outside a programme each metric, is a value of its own, so that an error can be laid to it."""
    opened = {"events"} if "experiments" in map(fold_key, document) else {"events", "metrics"}
    values: dict[Keys, Any] = {}
    for key, value in document.items():
        if fold_key(key) in opened and isinstance(value, dict) and value:
            values |= {(key, name): each for name, each in value.items()}
        else:
            values[key,] = value
    return values


def inputs_in(keywords: Keywords) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields each place that names files, frames or tables, as a dict and a key of it."""
    if isinstance(events := keywords.get("events"), dict):
        yield from ((events, name) for name in events)
    elif events is not None:
        yield keywords, "events"
    experiments = keywords.get("experiments")
    for table in (keywords, *(experiments.values() if isinstance(experiments, dict) else ())):
        if isinstance(table, dict):
            yield from ((table, key) for key in table if fold_key(key) in OWN_INPUTS)


def _locate_inputs(keywords: Keywords, folder: Path) -> None:
    for holder, key in inputs_in(keywords):
        with suppress(msgspec.ValidationError):  # What is no name is refused along with its experiment.
            names = as_names(msgspec.convert(holder[key], Names))
            holder[key] = [_beside(folder, each, has_home="home" in keywords) for each in names]
    for key in keywords.keys() & {"home", "html"}:
        keywords[key] = folder / Path(keywords[key]).expanduser()


def top_level_mistakes(document: Mapping[str, Any]) -> Iterator[Mistake]:
    return find_mistakes(_by_keys(document), _convert, ())


def read_config(path: str | os.PathLike[str]) -> Keywords:
    file = read_toml(Path(path))
    document = file.parse()
    for mistake in top_level_mistakes(document):
        raise InputError(mistake.described(file))
    keywords = _convert(_by_keys(document))
    _locate_inputs(keywords, Path(path).absolute().parent)
    # Later errors find their lines in the text, also on a server.
    return keywords | {"config_file": file._replace(name=Path(path).name)}


def _without_overridden(table: object, keywords: Keywords) -> object:
    """What is given beside a file wins over its experiments too. Its metrics and guardrails add to theirs."""
    if not isinstance(table, Mapping):
        return table
    overridden = keywords.keys() - {"experiment", "metrics", "guardrails", "margins"}
    kept = {key: value for key, value in table.items() if fold_key(key) not in overridden}
    for key, value in kept.items():
        if fold_key(key) == "metrics" and isinstance(value, list):
            kept[key] = [*value, *keywords.get("metrics", ())]
        elif fold_key(key) == "margins" and (given := as_mapping(keywords.get("margins"))):
            kept[key] = given if EVERY_METRIC in given else {**as_mapping(value), **given}
    return kept


def _as_trial(stored: Keywords, given: Keywords, changed: list[str]) -> Keywords:
    """A run that changes how a programme is analysed must not replace what the programme has published."""
    withheld: list[str] = [key for key in ("html", "into") if key in stored and key not in given]
    if stored.get("history", True) and "history" not in given:
        withheld.append("history")
    kept = {key: value for key, value in stored.items() if key not in withheld}
    if "history" not in given:
        kept["history"] = False
    if withheld:
        asked = ", ".join(f"--{key}" for key in withheld)
        kept["notice"] = f"This run changes the file's {changed[0]}, so it is only shown. To keep it, give {asked}."
    return kept


def with_config(given: Mapping[str, Any]) -> Keywords:
    """Keywords win over the file that `config` names, and add to its metrics and to what it says of them."""
    keywords = {key: value for key, value in given.items() if value is not None}
    stored = read_config(keywords.pop("config")) if "config" in keywords else {}
    _spread_metrics(keywords, is_programme="experiments" in keywords)
    # Callers may change what `inputs_in` yields, so those dicts must not be the user's own.
    if isinstance(keywords.get("events"), Mapping):
        keywords["events"] = dict(keywords["events"])
    if isinstance(tables := keywords.get("experiments"), Mapping):
        keywords["experiments"] = {k: dict(each) if isinstance(each, Mapping) else each for k, each in tables.items()}
    if "experiments" in stored:
        own = {key: value for key, value in keywords.items() if not (isinstance(value, dict) and not value)}
        if trying := sorted(own.keys() - _ROUTINE):
            stored = _as_trial(stored, keywords, trying)
        stored["experiments"] = {name: _without_overridden(table, own) for name, table in stored["experiments"].items()}
    for key in ("metrics", "types", "events", "event_time", "event_unit", *BY_METRIC.values()):
        if isinstance(keywords.get(key), Mapping) and isinstance(stored.get(key), Mapping):
            keywords[key] = keywords[key] if EVERY_METRIC in keywords[key] else {**stored[key], **keywords[key]}
    if keywords.get("history") is True and isinstance(stored.get("history"), str):
        del keywords["history"]
    if "guardrails" in keywords:
        keywords["guardrails"] = (*as_names(stored.get("guardrails")), *as_names(keywords["guardrails"]))
    redirected = {name for key in DIRECTIONS for name in as_names(keywords.get(key))}
    for key in stored.keys() & DIRECTIONS:
        kept = [name for name in as_names(stored[key]) if name not in redirected]
        keywords[key] = (*kept, *as_names(keywords.get(key)))
    return stored | keywords
