"""The assignment kernel over Arrow's arrays, which DuckDB calls for SQL's ab_hash and ab_group."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

if TYPE_CHECKING:
    from shoal.experiments.assignment.experiment_file import Experiment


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

    arrays = [ids, *settings]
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


positions = partial(_for_each_setting, _positions)
groups = partial(_for_each_setting, _groups)
