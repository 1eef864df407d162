"""The groups of given ids, for a program that serves an experiment."""

import os
from pathlib import Path
from typing import Any

import pyarrow as pa

from shoal.editlog.errors import InputError
from shoal.experiments.assignment.experiment_file import Experiment, design_of, hashing_part
from shoal.experiments.assignment.growthbook_hash import Positions
from shoal.experiments.spec.toml import fold_key, read_toml
from shoal.types import arrow


def _read_hashed(path: Path) -> tuple[Experiment, ...]:
    """Of a programme, only the experiments with `groups` are read. Its other keys say how they are analysed."""
    document = read_toml(path).parse()
    parts = {fold_key(key): value for key, value in document.items()}
    if parts.keys() & {"events", "metrics"} and isinstance(tables := parts.get("experiments"), dict):
        hashed = {name: hashing_part(table) for name, table in tables.items() if isinstance(table, dict)}
        tables = {name: table for name, table in hashed.items() if "groups" in map(fold_key, table)}
        document = {"layers": parts.get("layers", {}), "experiments": tables}
    return design_of(document, str(path), None)


def assign(experiment_file: str | os.PathLike[str], ids: Any) -> pa.Table:
    """Each id's group in each experiment, whatever the date: a column for each, NULL where the id is not in it.

    `ids` are integers or text, in a list, a numpy or Arrow array, or a pandas or Polars series.
    """
    try:
        keys = arrow.one_array(pa.chunked_array(ids if hasattr(ids, "__arrow_c_stream__") else [ids]))
        kind = arrow.expression_type(keys.type)
        if not (kind.is_integer or kind.is_text) and keys.null_count < len(keys):
            raise TypeError(f"they are of type {keys.type}")
        positions = Positions(keys.cast(pa.int64() if kind.is_integer else pa.string()))
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise InputError(f"Cannot read the ids: {error}. Give a list of integers, or of text.") from None
    columns = {}
    for experiment in _read_hashed(Path(experiment_file)):
        groups = experiment.groups_of(positions)
        columns[experiment.name] = pa.DictionaryArray.from_arrays(groups, experiment.groups, mask=groups < 0)
    return pa.table(columns)
