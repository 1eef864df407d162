"""An experiment file: who is in which group follows from the id. Its ranges are expanded once, into arrays."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import Meta, field
from numpy.typing import NDArray

from shoal.editlog.errors import InputError
from shoal.experiments.assignment.growthbook_hash import POSITION_COUNTS, Hash, Positions
from shoal.experiments.spec.schedule import Dates, Phase, parse_dates, parse_phases
from shoal.experiments.spec.toml import DateOrText, TomlTable, convert_table, fold_key, read_toml
from shoal.storage.order.user_rows import EARLIEST, LATEST
from shoal.types.identifiers import find_column, fold_header

MAX_EXPERIMENT_COUNT = 2000
_MAX_GROUP_COUNT = 1000
_GROUPS = (
    "two or more different groups: as a list, for equal shares, or with positive shares, as in "
    "groups = { control = 80, new = 20 }"
)
_TRAFFIC = "a range within 0 to 1, such as [0.0, 0.5], or a list of them"

_Weight = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
_Position = Annotated[float, Meta(ge=0, le=1)]
_HashVersion = Annotated[Literal[1, 2], Meta(description="1 or 2")]


class _File(TomlTable, frozen=True):
    """The experiments file as it is first read.

    Each layer and each experiment is converted alone, so that an error can name it.
    """

    layers: dict[str, Any] = field(default_factory=dict)
    experiments: dict[str, Any] = field(default_factory=dict)


class _LayerTable(TomlTable, frozen=True):
    salt: str | None = None
    namespace: str | None = None
    hash_version: _HashVersion | None = None


class HashTable(TomlTable, frozen=True):
    """What an [experiments.NAME] table says of who is in which group, and when."""

    groups: Annotated[dict[str, _Weight] | list[Any], Meta(description=_GROUPS)] = field(default_factory=list)
    control: str | int | None = None
    salt: str | None = None
    hash_version: _HashVersion = 2
    coverage: Annotated[float, Meta(gt=0, le=1, description="a share above 0 and up to 1, such as 0.25")] = 1
    layer: str | None = None
    # A range is a list and not a pair, because msgspec 0.23 crashes on a union of a bounded number and a tuple.
    traffic: Annotated[list[_Position | list[_Position]], Meta(description=_TRAFFIC)] | None = None
    start: DateOrText | None = None
    end: DateOrText | None = None
    phases: list[Any] = field(default_factory=list)


class Ranges(NamedTuple):
    hash: Hash
    owners: NDArray[np.int16]  # which range each position is in, or -1; the last entry is for ids without a position


class Experiment(NamedTuple):
    name: str
    groups: tuple[str, ...]
    control: str
    ranges: tuple[Ranges, ...]  # one for each phase, or just one
    traffic: Ranges | None  # its part of a layer
    dates: Dates
    phases: tuple[Phase, ...]

    @property
    def shares(self) -> dict[str, float]:
        counts = np.bincount(self.ranges[-1].owners + 1, minlength=len(self.groups) + 1)[1:]
        return dict(zip(self.groups, counts.tolist(), strict=True))

    @property
    def reach(self) -> float:
        """The share of all users who are in it, in its last phase."""
        parts = [self.ranges[-1], *([] if self.traffic is None else [self.traffic])]
        return float(np.prod([(each.owners >= 0).mean() for each in parts]))

    def dates_of_phases(self, dates: Dates) -> list[Dates]:
        edges = [EARLIEST, *(phase.start for phase in self.phases[1:]), LATEST]
        return [Dates(*each).within(dates) for each in pairwise(edges)]

    def groups_of(self, positions: Positions, phase: int = -1) -> NDArray[np.int16]:
        """Returns each id's index into `groups`, or -1 for an id that is in none."""
        groups = self.ranges[phase].owners.take(positions.of(self.ranges[phase].hash, is_shared=False))
        if self.traffic is not None:
            groups |= np.minimum(self.traffic.owners, 0).take(positions.of(self.traffic.hash, is_shared=True))
        return groups


def is_experiment_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and str(source).lower().endswith(".toml") and Path(source).is_file()


def _expand(hash_: Hash, bounds: Sequence[Sequence[float]]) -> Ranges:
    """Works out which range each hash position is in.

    Positions are compared as floats, as in GrowthBook's SDKs, so that ids on an edge fall as they do there.
    """
    positions = np.arange(POSITION_COUNTS[hash_.version]) / POSITION_COUNTS[hash_.version]
    owners = np.full(len(positions) + 1, -1, np.int16)
    for index, (low, high) in reversed(list(enumerate(bounds))):
        owners[:-1][(low <= positions) & (positions < high)] = index
    return Ranges(hash_, owners)


def layer_hash(name: str, table: object, where: str) -> Hash:
    layer = convert_table(table, _LayerTable, where)
    if layer.namespace is None:
        return Hash(layer.salt or name, layer.hash_version or 2)
    if layer.salt is not None or layer.hash_version is not None:
        raise InputError(f"In {where}, a namespace has a salt and a hash of its own. Remove the other keys.")
    return Hash(f"__{layer.namespace}", 1)


def _weights(groups: dict[str, float] | Sequence[object], where: str) -> tuple[list[str], list[float]]:
    names = [str(name) for name in groups]
    distinct = {fold_header(name) for name in names if fold_header(name)}
    if len(distinct) < len(names) or not 2 <= len(names) <= _MAX_GROUP_COUNT:
        raise InputError(f"In {where}, groups must be {_GROUPS}.")
    weights = list(groups.values()) if isinstance(groups, dict) else [1 / len(names) for _ in names]
    total = sum(weights)
    if 0.99 <= total <= 1.01:  # GrowthBook takes weights that add up to about 1 as they are.
        return names, weights
    return names, [weight / total for weight in weights]


def read_groups(given: object, where: str) -> tuple[list[str], list[float]]:
    return _weights(convert_table({"groups": given}, HashTable, where).groups, where)


def find_control(given: str | int | None, groups: list[str], where: str) -> str:
    """Returns the control group. By default it is the group called control, or else the first."""
    wanted = "control" if given is None else fold_header(str(given))
    for group in groups:
        if fold_header(group) == wanted:
            return group
    if given is not None:
        raise InputError(f"In {where}, control must be one of the groups: {', '.join(groups)}.")
    return groups[0]


def _traffic(fields: HashTable, layers: Mapping[str, Hash], where: str) -> Ranges | None:
    if fields.layer is None and fields.traffic is None:
        return None
    layer = find_column(fields.layer or "", list(layers))
    if layer is None:
        known = ", ".join(layers) or "none; add one as [layers.NAME]"
        raise InputError(f"In {where}, layer must name the layer that its traffic is part of. The layers are: {known}.")
    given = [0.0, 1.0] if fields.traffic is None else fields.traffic
    is_list_of_ranges = bool(given) and isinstance(given[0], list)
    bounds = []
    for each in given if is_list_of_ranges else [given]:
        match each:
            case [float(low), float(high)] if low < high:
                bounds.append((low, high))
            case _:
                raise InputError(f"In {where}, traffic must be {_TRAFFIC}.")
    return _expand(layers[layer], bounds)


def _ranges(name: str, fields: HashTable, phases: Sequence[Phase], where: str) -> Iterator[Ranges]:
    """A phase keeps the coverage of the one before, unless it gives its own."""
    if any(phase.shares for phase in phases):
        raise InputError(f"In {where}, a new split would move users between groups. Ramp it up by coverage instead.")
    _, weights = _weights(fields.groups, where)
    lows, coverage = np.cumsum([0, *weights]).tolist(), fields.coverage
    for own in [phase.coverage for phase in phases] or [None]:
        coverage = own or coverage
        bounds = [(low, low + coverage * weight) for low, weight in zip(lows, weights, strict=False)]
        ranges = _expand(Hash(fields.salt or name, fields.hash_version), bounds)
        if not np.bincount(ranges.owners + 1, minlength=len(weights) + 1)[1:].all():
            raise InputError(f"In {where}, a group's share is too small for any user to fall in it. Enlarge it.")
        yield ranges


def make_experiment(
    name: str, table: object, layers: Mapping[str, Hash], where: str, zone: str | None = None
) -> Experiment:
    fields = convert_table(table, HashTable, where)
    groups, _ = _weights(fields.groups, where)
    control = find_control(fields.control, groups, where)
    start, end = (each and each.value for each in (fields.start, fields.end))
    try:
        phases = parse_phases(fields.phases, start, zone)
        dates = parse_dates(start, end, phases, zone)
    except InputError as error:
        raise InputError(f"In {where}: {error}") from None
    ranges, traffic = tuple(_ranges(name, fields, phases, where)), _traffic(fields, layers, where)
    if traffic is not None and traffic.hash == ranges[0].hash:
        raise InputError(f"In {where}, the layer has the same salt, which would skew the groups. Change one of them.")
    return Experiment(name, tuple(groups), control, ranges, traffic, dates, tuple(phases))


def find_overlaps(design: Sequence[Experiment]) -> Iterator[tuple[str, str, str]]:
    """Yields each two experiments that would share users of one layer, and the words for that."""
    by_layer = defaultdict(list)
    for experiment in design:
        if experiment.traffic is not None:
            covered = int.from_bytes(np.packbits(experiment.traffic.owners >= 0).tobytes())
            by_layer[experiment.traffic.hash].append((experiment, covered))
    for members in by_layer.values():
        for (first, ours), (second, theirs) in combinations(members, 2):
            shared = first.dates.within(second.dates)
            if shared.start < shared.end and ours & theirs:
                yield (
                    first.name,
                    second.name,
                    f"experiments {first.name} and {second.name} take the same traffic of their layer at the same "
                    "time. Give them ranges or dates that do not overlap.",
                )


def design_of(document: object, where: str, zone: str | None) -> tuple[Experiment, ...]:
    file = convert_table(document, _File, f"the experiment file {where}")
    layers = {name: layer_hash(name, table, f"layer {name} of {where}") for name, table in file.layers.items()}
    if not 1 <= len(file.experiments) <= MAX_EXPERIMENT_COUNT:
        raise InputError(f"{where} must have 1 to {MAX_EXPERIMENT_COUNT:,} experiments, each as [experiments.NAME].")
    design = tuple(
        make_experiment(name, table, layers, f"experiment {name} of {where}", zone)
        for name, table in file.experiments.items()
    )
    for _, _, words in find_overlaps(design):
        raise InputError(f"In {where}, {words}")
    return design


def read_design(path: str | os.PathLike[str], zone: str | None = None) -> tuple[Experiment, ...]:
    document = read_toml(Path(path)).parse()
    if {"events", "metrics"} & set(map(fold_key, document)):
        raise InputError(f"{path} has sources or metrics, and so is more than an experiment file. Give it as --config.")
    return design_of(document, str(path), zone)


def hashing_part(table: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps those keys of a programme's experiment that say who is in which group."""
    return {key: value for key, value in table.items() if fold_key(key) in HashTable.__struct_fields__}
