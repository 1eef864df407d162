"""What the catalog's integer ranges do not say of a partition: its name, and its values where those are not a range.

Values are as stored: integers, days or microseconds since 1970, text, or None. A partition of a listed table has a
range one wide, at a hash of its values, so that two loads that create the same one collide.
"""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.memory_cache import MemoryCache
from shoal.catalog.schema import Column
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import MAX_BOUND, MIN_BOUND, Partition, Rows, Table
from shoal.editlog import record
from shoal.editlog.errors import NotFoundError
from shoal.types import dtypes

Range = tuple[int, int]
Values = tuple[Any, ...]  # one for each partition column

WHOLE_TABLE = (MIN_BOUND, MAX_BOUND)
NULL_RANGE = (MIN_BOUND, MIN_BOUND + 1)  # as in Doris, NULL belongs to the range that starts at the minimum
LARGEINT_RANGE = (MIN_BOUND + 2, MAX_BOUND - 1)
_MAX_NAME_CHARACTERS = 50
_LISTED_VALUE_BYTES = 250  # in memory, roughly


class Detail(NamedTuple):
    name: str | None = None  # None if it follows from the range or the values
    values: tuple[Values, ...] | None = None  # of a LIST partition; the default one has none
    bounds: tuple[Values, Values] | None = None  # of a range over several columns

    @property
    def range(self) -> Range:
        values = sorted(self.values, key=repr) if self.values else self.values
        content = record.encode((values, self.bounds))
        place = int.from_bytes(hashlib.blake2b(content, digest_size=7).digest())
        return place, place + 1

    def encode(self) -> bytes:
        return b"" if self == Detail() else record.encode(self)


def detail_of(snapshot: Snapshot, partition_id: int) -> Detail:
    stored = snapshot.detail(partition_id)
    return Detail(*record.decode(stored)) if stored else Detail()


def placing_values(array: pa.Array) -> pa.Array:
    """Partitions go by 64 bits, so LARGEINT values beyond them count as the lowest or the highest."""
    if not pa.types.is_decimal(array.type):
        return array
    low, high = (pa.scalar(Decimal(each), array.type) for each in LARGEINT_RANGE)
    within = pc.max_element_wise(pc.min_element_wise(array, high, skip_nulls=False), low, skip_nulls=False)
    return within.cast(pa.int64())


def value_text(value: Any, column: Column) -> str:
    if value is None or not column.type.is_time:
        return "NULL" if value is None else str(int(value) if isinstance(value, bool) else value)
    moment = np.datetime64(value, "D" if column.type == dtypes.DATE else "us")
    return str(moment).replace("T", " ").removesuffix(".000000")


def _listed_name(values: Values, columns: Iterable[Column]) -> str:
    texts = [
        None if value is None else value_text(value, column) for value, column in zip(values, columns, strict=True)
    ]
    spelled = "".join(
        "X"
        if text is None
        else "".join(c if c.isascii() and c.isalnum() else f"{ord(c):x}" for c in text) + str(len(text))
        for text in texts
    )
    name = f"p_{spelled}" if (texts[0] or "").startswith("-") else f"p{spelled}"
    return (
        name
        if len(name) <= _MAX_NAME_CHARACTERS
        else f"{name[:_MAX_NAME_CHARACTERS]}_{Detail(None, (values,)).range[0]:x}"
    )


def name_of(table: Table, partition: Partition, detail: Detail) -> str:
    columns = table.schema.partition_columns
    if detail.name is not None or not columns:
        return detail.name or table.name.partition(".")[2]
    if detail.values:
        return _listed_name(detail.values[0], columns)
    if partition.lower == MIN_BOUND:
        return "pX"
    if not columns[0].type.is_time:
        return f"p_{partition.lower}_{partition.upper}".replace("-", "_")
    return "p" + "".join(filter(str.isdigit, value_text(partition.lower, columns[0]))).ljust(14, "0")


def described(snapshot: Snapshot, table: Table, partitions: Rows) -> Iterator[tuple[str, Partition, Detail]]:
    for partition in map(Partition._make, partitions.tolist()):
        detail = detail_of(snapshot, partition.id)
        yield name_of(table, partition, detail), partition, detail


def find_partitions(snapshot: Snapshot, table: Table, names: Iterable[str], *, are_temporary: bool = False) -> Rows:
    """Finds partitions by name, in the order given. Letter case is ignored unless it is what tells two apart."""
    partitions = snapshot.set_aside(table, are_temporary=True) if are_temporary else snapshot.partitions(table)
    places = {name: at for at, (name, *_) in enumerate(described(snapshot, table, partitions))}
    folded = {name.casefold(): at for name, at in places.items()}
    found = []
    for name in names:
        if name.casefold() not in folded:
            kind = "temporary " if are_temporary else ""
            known = ", ".join(list(places)[:20]) or "none"
            raise NotFoundError(f"There is no {kind}partition {name} in {table.name}. It has: {known}.")
        found.append(places.get(name, folded[name.casefold()]))
    return partitions[list(dict.fromkeys(found))]


class Listing:
    """The partitions of a listed table, by their values. Places are indexes into the partitions given."""

    def __init__(self, snapshot: Snapshot, partitions: Rows) -> None:
        details = list(enumerate(detail_of(snapshot, each) for each in partitions["id"].tolist()))
        self.places = {values: at for at, detail in details for values in detail.values or ()}
        self.default = next((at for at, detail in details if detail.values == ()), None)
        self.bounds = sorted((*detail.bounds, at) for at, detail in details if detail.bounds)
        self.with_null = [values for values in self.places if values[0] is None]
        self._ascending = sorted(self.places.keys() - self.with_null, key=lambda values: values[0])

    def values_between(self, low: Any, high: Any) -> list[Values]:
        """Returns the listed tuples whose first value is in a range.

        Both ends are included, and None means no limit.
        """
        start = 0 if low is None else bisect_left(self._ascending, low, key=lambda values: values[0])
        stop = None if high is None else bisect_right(self._ascending, high, key=lambda values: values[0])
        return self._ascending[start:stop]

    def ranges_between(self, low: int, high: int) -> list[int]:
        start = (
            bisect_right(self.bounds, (low, *[MIN_BOUND] * (len(self.bounds[0][0]) - 1)), key=lambda each: each[1])
            if self.bounds
            else 0
        )
        stop = bisect_right(self.bounds, high, key=lambda each: each[0][0])
        return [at for *_, at in self.bounds[start:stop]]


_listings = MemoryCache[Listing](128 << 20)


def listing_of(snapshot: Snapshot, partitions: Rows) -> Listing:
    """A partition's values never change, and its range is their hash."""
    key = snapshot.incarnation, np.ascontiguousarray(partitions["lower"]).tobytes()
    if (listing := _listings.get(key)) is None:
        listing = Listing(snapshot, partitions)
        _listings.put(key, listing, _LISTED_VALUE_BYTES * (len(listing.places) + len(partitions)))
    return listing


def bounds_of(partition: Partition, detail: Detail) -> tuple[Values, Values]:
    return detail.bounds or ((partition.lower,), (partition.upper,))
