"""A run's inputs, options and metrics in a TOML file, for jobs that run every night."""

import glob
import os
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

from shoal.editlog.errors import InputError
from shoal.experiments.spec.options import EVERY_METRIC, as_names
from shoal.experiments.spec.toml import checked, read_toml

_SOURCES, _PATHS = ("assignments", "events", "users"), ("home", "html")
_TEXTS = """
    group assigned_at event_time experiment_column name where into decimal date_order timezone repeats blank_rows
"""
_DIRECTIONS = ("lower_is_better", "higher_is_better")
_KEYS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(
        [*_SOURCES, *_DIRECTIONS, "unit", "users_unit", "by", "primary", "guardrails", "accept_checks"], (str, list)
    ),
    **dict.fromkeys([*_PATHS, *_TEXTS.split()], (str,)),
    **dict.fromkeys(["keep_incomplete", "sequential", "by_day", "incremental", "per_bucket"], (bool,)),
    **dict.fromkeys(["from", "to"], (date, str)),
    **dict.fromkeys(["metrics", "types"], (dict,)),
    "split": (str, dict, list),
    "covariates": (str, dict),
    **dict.fromkeys(["control", "window"], (str, int)),
    "experiment": (str, int, list),
    "cuped": (bool, str, int),
    "caps": (str, float, dict),
    "planned_users": (int,),
}
_METRIC: dict[str, tuple[type, ...]] = {
    "sql": (str,),
    "role": (str,),
    "better": (str,),
    "cap": (str, float),
    "covariate": (str,),
}
_CHOICES: dict[str, dict[str, str | None]] = {
    "role": {"primary": "primary", "guardrail": "guardrails", "secondary": None},
    "better": {"higher": "higher_is_better", "lower": "lower_is_better"},
}
_FILE_ENDINGS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".gz", ".parquet", ".toml", ".xlsx", ".zip")


def _beside(folder: Path, source: str, *, has_home: bool) -> str:
    """A path is relative to the file's folder. What could be a table's name is left as it is."""
    is_there = (folder / source).exists() or (folder / source.partition("#")[0]).is_file()  # the second is a workbook
    is_pattern = glob.has_magic(source) and not is_there
    is_table = has_home and (folder / source).is_dir()  # tables are often named for the folders that they came from
    if os.sep in source or is_pattern or source.lower().endswith(_FILE_ENDINGS) or (is_there and not is_table):
        return str(Path(glob.escape(str(folder)) if is_pattern else folder) / Path(source).expanduser())
    return source


def _spread_metric(name: str, table: object, options: dict[str, Any], path: Path) -> str:
    """Moves what a metric's table says into the options, and returns its SQL."""
    where = f"metric {name} of {path}"
    fields = {"sql": table} if isinstance(table, str) else checked(table, _METRIC, where)
    if "sql" not in fields:
        raise InputError(f'In {where}, say what it is, as in sql = "sum(spent)".')
    for key, choices in _CHOICES.items():
        if key in fields and fields[key].lower() not in choices:
            raise InputError(f"In {where}, {key} is one of: {', '.join(choices)}.")
        if key in fields and (option := choices[fields[key].lower()]):
            options[option] = (*as_names(options.get(option)), name)
    for key in fields.keys() & {"cap", "covariate"}:
        options[f"{key}s"] = {**options.get(f"{key}s", {}), name: fields[key]}
    return str(fields["sql"])


def read_config(file: str | os.PathLike[str]) -> dict[str, Any]:
    """As the keywords of `shoal.ab`."""
    path = Path(file)
    options = checked(read_toml(path), _KEYS, str(path))
    for key, value in options.items():
        items = (
            value
            if isinstance(value, list)
            else value.values()
            if key in ("types", "covariates") and isinstance(value, dict)
            else ()
        )
        if key not in ("experiment", "split") and not all(isinstance(each, str) for each in items):
            raise InputError(f"In {path}, each entry of {key} must be text in quotes.")
    folder = path.absolute().parent
    options |= {
        key: [_beside(folder, each, has_home="home" in options) for each in as_names(options[key])]
        for key in _SOURCES
        if key in options
    }
    options |= {key: folder / Path(options[key]).expanduser() for key in _PATHS if key in options}
    for key in ("caps", "covariates"):
        if not isinstance(options.get(key, {}), dict):
            options[key] = {EVERY_METRIC: options[key]}
    options["metrics"] = {
        name: _spread_metric(name, each, options, path) for name, each in options.get("metrics", {}).items()
    }
    options.setdefault("sequential", True)  # a run is kept in a file in order to be repeated
    return {"from_" if key == "from" else key: value for key, value in options.items()}


def with_config(given: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords win over the file that `config` names, and add to its metrics and to what it says of them."""
    keywords = {key: value for key, value in given.items() if value is not None}
    stored = read_config(keywords.pop("config")) if "config" in keywords else {}
    for key in ("metrics", "caps", "covariates", "types"):
        if isinstance(keywords.get(key), Mapping):
            keywords[key] = {**stored.get(key, {}), **keywords[key]}
    if "guardrails" in keywords:
        keywords["guardrails"] = (*as_names(stored.get("guardrails")), *as_names(keywords["guardrails"]))
    redirected = {name for key in _DIRECTIONS for name in as_names(keywords.get(key))}
    for key in stored.keys() & _DIRECTIONS:
        keywords[key] = (
            *(name for name in as_names(stored[key]) if name not in redirected),
            *as_names(keywords.get(key)),
        )
    return stored | keywords
