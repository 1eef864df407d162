"""Finds the mistakes in a config file without running it. Of its inputs, only the names of the columns are read."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shoal.editlog.errors import InputError
from shoal.experiments.analysis.verdicts import find_goals
from shoal.experiments.assignment.experiment_file import Experiment, find_overlaps, make_experiment
from shoal.experiments.inputs.column_inference import name_columns
from shoal.experiments.inputs.opening import Opener
from shoal.experiments.programme.library import for_metrics
from shoal.experiments.programme.members import Programme, by_keys, keywords_in, read_layers
from shoal.experiments.spec.config import Keywords, top_level_mistakes
from shoal.experiments.spec.mistakes import Keys, Mistake, find_mistakes
from shoal.experiments.spec.options import ABOptions
from shoal.experiments.spec.parsing import parse_option
from shoal.experiments.spec.toml import TomlFile, fold_key, read_toml


class Finding(NamedTuple):
    file: str
    line: int | None
    key: str
    message: str


def _placed(mistakes: list[Mistake], file: TomlFile) -> list[Finding]:
    found = [Finding(file.name, file.line_of(each.keys), ".".join(each.keys), each.message) for each in mistakes]
    return sorted(dict.fromkeys(found), key=lambda each: each.line or 0)


def _design_mistakes(document: Mapping[str, Any]) -> Iterator[Mistake]:
    parts = {fold_key(key): value for key, value in document.items()}
    layers, mistakes = read_layers(parts.get("layers", {}))
    yield from mistakes.values()
    design = []
    for name, table in parts.get("experiments", {}).items():
        place = "experiments", name

        def attempt(values: Mapping[Keys, Any], name: str = name) -> Experiment:
            return make_experiment(
                name, {keys[-1]: value for keys, value in values.items()}, layers, f"experiment {name}"
            )

        values: dict[Keys, Any] = {(*place, key): table[key] for key in (table if isinstance(table, dict) else ())}
        found = list(find_mistakes(values, attempt, place))
        design += [] if found else [attempt(values)]
        yield from found
    for _, second, words in find_overlaps(design):
        yield Mistake(("experiments", second, "layer"), words[0].upper() + words[1:])


def _plain_mistakes(keywords: Keywords, opener: Opener | None) -> Iterator[Mistake]:
    def attempt(values: Mapping[Keys, Any]) -> None:
        own = keywords_in(values)
        metrics = {keys[1]: value for keys, value in values.items() if len(keys) > 1}
        # What is said of a metric that has been taken out goes with it.
        dropped = keywords["metrics"].keys() - metrics.keys()
        own = for_metrics(own, metrics) if dropped else own | {"metrics": metrics}
        options = ABOptions.from_keywords(own)
        if "assignments" not in own:
            raise InputError('Name the assignments, as in assignments = "assignments.csv".')
        if opener is not None:
            assigned, sources, users, design = opener.all(own["assignments"], own.get("events"), options)
            name_columns(assigned, sources, users, options, design)
        if metrics:
            trees = {
                name: parse_option(text, None, f"Metric {name}", "", is_metric=True) for name, text in metrics.items()
            }
            find_goals(trees, options)

    values = by_keys({key: value for key, value in keywords.items() if key != "metrics"})
    return find_mistakes(values | {("metrics", name): text for name, text in keywords["metrics"].items()}, attempt, ())


def check_top_level(path: str | os.PathLike[str]) -> list[Finding]:
    """Finds what keeps a file from being read at all."""
    file = read_toml(Path(path))
    return _placed(list(top_level_mistakes(file.parse())), file)


def check_experiments(path: str | os.PathLike[str], keywords: Keywords, opener: Opener | None) -> list[Finding]:
    """`keywords` are the file's."""
    file = read_toml(Path(path))
    if set(map(fold_key, file.parse())) <= {"layers", "experiments"}:  # It only says who is in which group.
        return _placed(list(_design_mistakes(file.parse())), file)
    if "experiments" in keywords:
        return _placed(Programme(keywords, opener).mistakes, file)
    return _placed(list(_plain_mistakes(keywords, opener)), file)
