"""The assignment kernel as SQL functions, which functions.py calls ab_hash and ab_group."""

import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.types import arrow

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

    from shoal.experiments.assignment.experiment_file import Experiment

_provided: "weakref.WeakSet[DuckDBPyConnection]" = weakref.WeakSet()


@lru_cache(maxsize=256)
def _experiment(salt: str, groups: str, coverage: float) -> "Experiment":
    """`groups` is as in A,B,C or A=20,B=80."""
    from shoal.experiments.assignment.experiment_file import make_experiment

    parts = [part.strip().partition("=") for part in groups.split(",")]
    shares = {
        name.strip(): float(share) if share.strip().replace(".", "", 1).isdecimal() else share
        for name, _, share in parts
    }
    given = shares if any(mark for _, mark, _ in parts) else [name for name, *_ in parts]
    return make_experiment(salt, {"groups": given, "coverage": coverage}, {}, "ab_group()")


def _for_each_setting(compute: Callable[..., pa.Array], ids: pa.Array, *settings: pa.Array) -> pa.Array:
    """The settings are nearly always constants, but may be columns."""
    from shoal.storage.key_models import number_rows

    arrays = [arrow.one_array(pa.chunked_array(each)) for each in (ids, *settings)]
    numbers, examples = number_rows(arrays[1:])
    order = numbers.argsort(kind="stable")
    parts = [
        compute(arrays[0].take(rows).cast(pa.string()), *(each[example].as_py() for each in arrays[1:]))
        for example, rows in zip(examples.tolist(), np.split(order, np.bincount(numbers).cumsum()[:-1]), strict=True)
    ]
    return pa.concat_arrays(parts).take(pc.inverse_permutation(pa.array(order)))


def _positions(ids: pa.Array, salt: str | None) -> pa.Array:
    from shoal.experiments.assignment.growthbook_hash import NO_POSITION, Hash, Positions

    positions = Positions(ids).of(Hash(salt or "", 2), is_shared=False)
    return pa.array(positions.astype(np.float64), mask=(positions == NO_POSITION) | (salt is None))


def _groups(ids: pa.Array, *settings: Any) -> pa.Array:
    from shoal.experiments.assignment.growthbook_hash import Positions

    if None in settings:
        return pa.nulls(len(ids), pa.string())
    experiment = _experiment(*settings)
    groups = experiment.groups_of(Positions(ids))
    return pa.array(experiment.groups).take(pa.array(groups, mask=groups < 0))


def provide(connection: "DuckDBPyConnection", sql: str) -> None:
    if ("shoal_position(" in sql or "shoal_group(" in sql) and connection not in _provided:
        create: Any = connection.create_function
        options = {"type": "arrow", "null_handling": "special"}
        create("shoal_position", lambda a, b: _for_each_setting(_positions, a, b), ["VARCHAR"] * 2, "DOUBLE", **options)
        takes = ["VARCHAR"] * 3 + ["DOUBLE"]
        create("shoal_group", lambda a, b, c, d: _for_each_setting(_groups, a, b, c, d), takes, "VARCHAR", **options)
        _provided.add(connection)
