"""Compute groups, as the catalog keeps them. Backends that no group names belong to the default one."""

from collections.abc import Mapping
from typing import NamedTuple

from shoal.catalog.registers import Entries, Register, change_register, read_register
from shoal.catalog.schema import check_name
from shoal.catalog.service import Catalog
from shoal.catalog.snapshot import Snapshot
from shoal.editlog.errors import AlreadyExistsError, InputError, NotFoundError

DEFAULT_GROUP = "default"
_RANGES = {"max_concurrency": (1, 10_000), "max_queue_size": (0, 100_000)}


class ComputeGroup(NamedTuple):
    max_concurrency: int = 32
    max_queue_size: int = 256  # Each priority has a queue of this size.
    backends: tuple[str, ...] = ()  # the names of Dask workers


def all_groups(snapshot: Snapshot) -> dict[str, ComputeGroup]:
    stored = read_register(snapshot, Register.COMPUTE_GROUPS)
    return {DEFAULT_GROUP: ComputeGroup()} | {name: ComputeGroup(*fields) for name, fields in stored.items()}


def _unknown(name: str) -> NotFoundError:
    return NotFoundError(f"There is no compute group {name}. SHOW COMPUTE GROUPS lists them.")


def find_group(snapshot: Snapshot, name: str) -> ComputeGroup:
    if (group := all_groups(snapshot).get(name)) is None:
        raise _unknown(name)
    return group


def _with_properties(group: ComputeGroup, properties: Mapping[str, str]) -> ComputeGroup:
    fields = group._asdict()
    for key, text in properties.items():
        if key == "backends":
            fields[key] = tuple(sorted({each.strip() for each in text.split(",")} - {""}))
        elif key not in _RANGES:
            raise InputError(f"A compute group has no property {key}. They are: {', '.join(fields)}.")
        elif text.isdecimal() and len(text) < 9 and _RANGES[key][0] <= int(text) <= _RANGES[key][1]:
            fields[key] = int(text)
        else:
            raise InputError("{} is a whole number from {} to {:,}.".format(key, *_RANGES[key]))
    return ComputeGroup(**fields)


def set_group(catalog: Catalog, name: str, properties: Mapping[str, str], *, is_new: bool) -> None:
    check_name("compute group", name)

    def change(entries: Entries) -> None:
        if is_new == (name in entries or name == DEFAULT_GROUP):
            raise AlreadyExistsError(f"There is already a compute group named {name}.") if is_new else _unknown(name)
        group = _with_properties(ComputeGroup(*entries.pop(name, ())), properties)
        if name == DEFAULT_GROUP and group.backends:
            raise InputError("The default compute group has the backends that no other names, and no list of its own.")
        for other, fields in entries.items():
            if shared := set(group.backends) & set(ComputeGroup(*fields).backends):
                raise InputError(f"Backend {min(shared)} is in compute group {other}. Take it out of that one first.")
        entries[name] = group

    change_register(catalog, Register.COMPUTE_GROUPS, change)


def drop_group(catalog: Catalog, name: str) -> None:
    if name == DEFAULT_GROUP:
        raise InputError("The default compute group cannot be dropped.")
    find_group(catalog.snapshot(), name)
    change_register(catalog, Register.COMPUTE_GROUPS, lambda entries: entries.pop(name, None))
