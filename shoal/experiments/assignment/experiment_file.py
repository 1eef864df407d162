"""An experiment file: who is in which group follows from the id. Its ranges are expanded once, into arrays."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.editlog.errors import InputError
from shoal.experiments.assignment.growthbook_hash import POSITION_COUNTS, Hash, Positions
from shoal.experiments.spec.days import day_start
from shoal.experiments.spec.options import EARLIEST, LATEST, parse_day
from shoal.experiments.spec.toml import checked, read_toml
from shoal.types.identifiers import find_column, fold

MAX_EXPERIMENT_COUNT = 2000
_MAX_GROUP_COUNT = 1000
_FILE = {"layers": (dict,), "experiments": (dict,)}
_LAYER = {"salt": (str,), "namespace": (str,), "hash_version": (int,)}
_EXPERIMENT: dict[str, tuple[type, ...]] = {
    "groups": (dict, list),
    "control": (str, int),
    "salt": (str,),
    "hash_version": (int,),
    "coverage": (float,),
    "layer": (str,),
    "traffic": (list,),
    "start": (date, str),
    "end": (date, str),
}


class Ranges(NamedTuple):
    hash: Hash
    owners: NDArray[np.int16]  # which range each position is in, or -1; the last entry is for ids without a position


class Experiment(NamedTuple):
    name: str
    groups: tuple[str, ...]
    control: str
    ranges: Ranges
    traffic: Ranges | None  # its part of a layer
    start: int  # in microseconds since 1970
    end: int  # excluded

    @property
    def shares(self) -> dict[str, float]:
        counts = np.bincount(self.ranges.owners + 1, minlength=len(self.groups) + 1)[1:]
        return dict(zip(self.groups, counts.tolist(), strict=True))

    def groups_of(self, positions: Positions) -> NDArray[np.int16]:
        """Each id's index into `groups`, or -1."""
        groups = self.ranges.owners.take(positions.of(self.ranges.hash, is_shared=False))
        if self.traffic is not None:
            groups |= np.minimum(self.traffic.owners, 0).take(positions.of(self.traffic.hash, is_shared=True))
        return groups


def is_experiment_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and str(source).lower().endswith(".toml") and Path(source).is_file()


def _expand(hash_: Hash, bounds: Sequence[Sequence[float]]) -> Ranges:
    """In floats, with the comparisons of GrowthBook's SDKs, so that ids on an edge fall as they do there."""
    positions = np.arange(POSITION_COUNTS[hash_.version]) / POSITION_COUNTS[hash_.version]
    owners = np.full(len(positions) + 1, -1, np.int16)
    for index, (low, high) in reversed(list(enumerate(bounds))):
        owners[:-1][(low <= positions) & (positions < high)] = index
    return Ranges(hash_, owners)


def _hash(fields: dict[str, Any], name: str, where: str) -> Hash:
    if "namespace" in fields:
        if len(fields) > 1:
            raise InputError(f"In {where}, a namespace has a salt and a hash of its own. Remove the other keys.")
        return Hash(f"__{fields['namespace']}", 1)
    if fields.get("hash_version", 2) not in POSITION_COUNTS:
        raise InputError(f"In {where}, hash_version is 1 or 2.")
    return Hash(fields.get("salt") or name, fields.get("hash_version", 2))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _weights(groups: dict[str, Any] | list[Any], where: str) -> tuple[list[str], list[float]]:
    names = [str(name) for name in groups]
    weights = list(groups.values()) if isinstance(groups, dict) else [1 / len(names) for _ in names]
    is_named = 2 <= len(set(filter(None, map(fold, names)))) == len(names) <= _MAX_GROUP_COUNT
    if not is_named or not all(_is_number(weight) and weight > 0 for weight in weights):
        raise InputError(
            f"In {where}, groups names two or more different groups: as a list, for equal shares, or with positive "
            "shares, as in groups = { control = 80, new = 20 }."
        )
    # GrowthBook takes weights that add up to about 1 as they are.
    return names, weights if 0.99 <= sum(weights) <= 1.01 else [weight / sum(weights) for weight in weights]


def _traffic(fields: dict[str, Any], layers: dict[str, Hash], where: str) -> Ranges | None:
    if "layer" not in fields and "traffic" not in fields:
        return None
    layer = find_column(fields.get("layer", ""), list(layers))
    if layer is None:
        known = ", ".join(layers) or "none; add one as [layers.NAME]"
        raise InputError(f"In {where}, layer must name the layer that its traffic is part of. The layers are: {known}.")
    given = fields.get("traffic", [0, 1])
    bounds = given if given and isinstance(given[0], list) else [given]
    for each in bounds:
        if not (
            isinstance(each, list) and len(each) == 2 and all(map(_is_number, each)) and 0 <= each[0] < each[1] <= 1
        ):
            raise InputError(f"In {where}, traffic is a range within 0 to 1, such as [0.0, 0.5], or a list of them.")
    return _expand(layers[layer], bounds)


def _moment(value: date | str | None, key: str, where: str, zone: str | None) -> int:
    """An end that is a date includes that day."""
    if value is None:
        return EARLIEST if key == "start" else LATEST
    if isinstance(value, datetime):
        since_1970 = value.replace(tzinfo=value.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
        return since_1970 // timedelta(microseconds=1)
    return day_start(parse_day(f"In {where}, {key}", value, None) + (key == "end"), zone)


def make_experiment(
    name: str, table: object, layers: dict[str, Hash], where: str, zone: str | None = None
) -> Experiment:
    fields = checked(table, _EXPERIMENT, where)
    groups, weights = _weights(fields.get("groups", []), where)
    coverage = fields.get("coverage", 1)
    if not 0 < coverage <= 1:
        raise InputError(f"In {where}, coverage is a share above 0 and up to 1, such as 0.25.")
    lows = np.cumsum([0, *weights]).tolist()
    bounds = [(low, low + coverage * weight) for low, weight in zip(lows, weights, strict=False)]
    named = [group for group in groups if fold(group) == fold(str(fields.get("control", "control")))]
    if "control" in fields and not named:
        raise InputError(f"In {where}, control must be one of the groups: {', '.join(groups)}.")
    start, end = (_moment(fields.get(key), key, where, zone) for key in ("start", "end"))
    if start >= end:
        raise InputError(f"In {where}, the end is before the start. Swap them.")
    ranges, traffic = _expand(_hash(fields, name, where), bounds), _traffic(fields, layers, where)
    experiment = Experiment(name, tuple(groups), (named or groups)[0], ranges, traffic, start, end)
    if not all(experiment.shares.values()):
        raise InputError(f"In {where}, a group's share is too small for any user to fall in it. Enlarge it.")
    if traffic is not None and traffic.hash == ranges.hash:
        raise InputError(f"In {where}, the layer has the same salt, which would skew the groups. Change one of them.")
    return experiment


def read_design(path: str | os.PathLike[str], zone: str | None = None) -> tuple[Experiment, ...]:
    path = Path(path)
    fields = checked(read_toml(path), _FILE, f"the experiment file {path}")
    layers = {
        name: _hash(checked(table, _LAYER, f"layer {name} of {path}"), name, f"layer {name} of {path}")
        for name, table in fields.get("layers", {}).items()
    }
    if not 1 <= len(fields.get("experiments", ())) <= MAX_EXPERIMENT_COUNT:
        raise InputError(f"{path} must have 1 to {MAX_EXPERIMENT_COUNT:,} experiments, each as [experiments.NAME].")
    design = tuple(
        make_experiment(name, table, layers, f"experiment {name} of {path}", zone)
        for name, table in fields["experiments"].items()
    )
    by_layer = defaultdict(list)
    for experiment in design:
        if experiment.traffic is not None:
            covered = int.from_bytes(np.packbits(experiment.traffic.owners >= 0).tobytes())
            by_layer[experiment.traffic.hash].append((experiment, covered))
    for members in by_layer.values():
        for (first, ours), (second, theirs) in combinations(members, 2):
            if first.start < second.end and second.start < first.end and ours & theirs:
                raise InputError(
                    f"In {path}, experiments {first.name} and {second.name} take the same traffic of their layer at "
                    "the same time. Give them ranges or dates that do not overlap."
                )
    return design
