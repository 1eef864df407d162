"""Which partition a row belongs to. Ranges are over integers: days for a DATE, microseconds for a DATETIME."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.catalog import edits
from shoal.catalog.column_type import ColumnType
from shoal.catalog.service import Catalog
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import MAX_BOUND, MIN_BOUND, Partition, Rows, Table
from shoal.editlog.errors import ConflictError, InputError
from shoal.storage.key_models import number_rows
from shoal.storage.partitions.details import (
    NULL_RANGE,
    WHOLE_TABLE,
    Detail,
    Range,
    Values,
    listing_of,
    placing_values,
    value_text,
)
from shoal.types import arrow, calendar, dtypes

MAX_PARTITIONS_PER_LOAD = 10_000
EACH_VALUE = "value"  # the partition unit of an AUTO LIST table

Routes = tuple[list[Range], NDArray[np.int32] | None]  # each row's index among the ranges, if there are several


def settle_unit(column: str, dtype: ColumnType, unit: str | int | None) -> str:
    text = None if unit is None else str(unit).lower()
    if dtype.is_integer:
        if text is None or (text.isdecimal() and 0 < int(text) < 2**62):
            return text or "1"
        raise InputError(
            f"Column {column} holds integers, so its partition unit is a width such as 1000, not {unit!r}."
        )
    if not dtype.is_time:
        raise InputError(f"Cannot partition by {column}, which is {dtype}. Choose a date, time or integer column.")
    units = calendar.units_for(dtype)
    if text is not None and text not in units:
        raise InputError(f"The partition unit of {column} is one of {', '.join(units)}; not {unit!r}.")
    return text or "day"


def check_partition_count(count: int, table: Table) -> None:
    if count > MAX_PARTITIONS_PER_LOAD:
        raise InputError(
            f"The rows would go to more than {MAX_PARTITIONS_PER_LOAD:,} partitions of {table.name}. "
            "Choose a wider --partition-unit or another column, or load them in several parts."
        )


def _distinct(values: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.sort(arrow.integer_values(pc.unique(pa.array(values))))


def ordinals(array: pa.Array) -> NDArray[np.int64]:
    values = arrow.integer_values(array)
    return np.where(arrow.as_mask(array.is_null()), MIN_BOUND, values) if array.null_count else values


def _sortable(columns: Sequence[NDArray[np.int64]]) -> NDArray[np.bytes_]:
    """Bytes that compare as the rows of these columns do."""
    biased = np.stack(columns, axis=1).view(np.uint64) ^ np.uint64(1 << 63)
    return biased.astype(">u8").view(f"S{8 * len(columns)}")[:, 0]


def _temporary_ids(snapshot: Snapshot, table: Table) -> NDArray[np.uint64]:
    return snapshot.set_aside(table, are_temporary=True)["id"]


class NoPartitionError(InputError):
    """`rows` says which of a batch's rows have none."""

    rows: NDArray[np.bool_]


class Router:
    """Finds the partitions of one load's rows, and which of them have yet to be created. Threads may share it."""

    def __init__(self, table: Table, snapshot: Snapshot, only: Rows | None = None, *, is_known: bool = False) -> None:
        """With `only`, a row for any other partition is an error. With `is_known`, all go to its first, unchecked."""
        self.table, self._snapshot, self._is_known = table, snapshot, is_known
        self.is_temporary = only is not None and bool(len(only)) and only["id"][0] in _temporary_ids(snapshot, table)
        self._only = None if only is None else np.sort(only, order="upper")
        self._found: dict[Range, Partition] = {}
        self._details: dict[Range, Detail] = {}

    def __getstate__(self) -> dict[str, object]:
        """Leaves the snapshot out, since a router that comes back from a backend is only used to `bind`."""
        return {name: value for name, value in vars(self).items() if name != "_snapshot"}

    def buckets(self, within: Range) -> int:
        return self._found[within].buckets if within in self._found else self.table.buckets

    def partition_id(self, snapshot: Snapshot, within: Range) -> int | None:
        """That of a range's partition, unless the load has yet to create it."""
        found = self._found.get(within) or snapshot.partition_at(self.table, within[0])
        return found.id if found is not None and found[1:3] == within else None

    def route(self, rows: pa.RecordBatch) -> Routes:
        if self._is_known and self._only is not None:
            return self._note(self._only[:1]), None
        arrays = [placing_values(rows.column(column.name)) for column in self.table.schema.partition_columns]
        if not arrays:
            found = self._snapshot.partition_at(self.table) if self._only is None else self._only[0].tolist()
            self._found |= {WHOLE_TABLE: Partition._make(found)} if found else {}
            return [WHOLE_TABLE], None
        if not self.table.schema.listed_by:
            return self._by_range(arrays[0])
        partitions = self._snapshot.partitions(self.table) if self._only is None else self._only
        return self._by_list(arrays, partitions) if self.table.schema.is_list else self._by_bounds(arrays, partitions)

    def bind(
        self, catalog: Catalog, snapshot: Snapshot, ranges: Iterable[Range]
    ) -> tuple[dict[Range, int], list[edits.AddPartitions]]:
        """Returns each range's partition id, and the edits that create the partitions that this snapshot lacks."""
        ids, missing = {}, []
        for each in sorted(ranges):
            found = self._found.get(each) or snapshot.partition_at(self.table, each[0])
            if found is None or found[1:3] != each:
                missing.append(each)
            elif found.buckets != self.buckets(each):
                raise ConflictError("A partition was created meanwhile, with another number of buckets.")
            else:
                ids[each] = found.id
        if not missing:
            return ids, []
        partitions, addition = catalog.plan_partitions(self.table, missing)
        details = tuple(self._details[each].encode() for each in missing) if self._details else ()
        return ids | {(each.lower, each.upper): each.id for each in partitions}, [addition._replace(details=details)]

    def _note(self, partitions: Rows) -> list[Range]:
        found = {(each[1], each[2]): Partition._make(each) for each in partitions.tolist()}
        self._found |= found
        return list(found)

    def _require_automatic(self, values: Values, rows: NDArray[np.bool_]) -> str:
        unit, columns = self.table.schema.partition_unit, self.table.schema.partition_columns
        if unit is None or self._only is not None:
            row = ", ".join(f"{c.name} = {value_text(v, c)}" for c, v in zip(columns, values, strict=True))
            remedy = "Add one with ALTER TABLE ... ADD PARTITION" if self._only is None else "Name its partition too"
            among = "" if self._only is None else " among those named"
            error = NoPartitionError(
                f"Table {self.table.name} has no partition for {row}{among}. {remedy}, or leave the row out."
            )
            error.rows = rows
            raise error
        return unit

    def _new_ranges(self, values: NDArray[np.int64], rows: NDArray[np.bool_]) -> list[Range]:
        unit = self._require_automatic((None if values[0] == MIN_BOUND else int(values[0]),), rows)
        dtype = self.table.schema.partition_columns[0].type
        present = values[values != MIN_BOUND]
        ranges = [NULL_RANGE] if len(present) < len(values) else []
        if dtype.is_integer:
            steps, width = _distinct(present // int(unit)), int(unit)
            check_partition_count(len(steps), self.table)
            return ranges + [(max(n * width, NULL_RANGE[1]), min((n + 1) * width, MAX_BOUND)) for n in steps.tolist()]
        periods = _distinct(calendar.period_of(_distinct(present) if dtype == dtypes.DATE else present, dtype, unit))
        check_partition_count(len(periods), self.table)
        bounds = calendar.start_of(np.stack([periods, periods + 1], axis=1), dtype, unit)
        return ranges + [(lower, upper) for lower, upper in bounds.tolist()]

    def _by_range(self, array: pa.Array) -> Routes:
        values = uncovered = ordinals(array)
        lowest, highest = int(values.min()), int(values.max())
        if highest == MAX_BOUND or (lowest == MIN_BOUND and np.count_nonzero(values == lowest) > array.null_count):
            name = self.table.schema.partition_columns[0].name
            raise InputError(f"Column {name} holds the lowest or highest BIGINT, which no partition can take.")
        existing = self._snapshot.partitions(self.table, lowest, highest + 1) if self._only is None else self._only
        ranges = list[Range]()
        is_covered = np.zeros(len(values), np.bool_)
        if len(existing):
            at = np.minimum(existing["upper"].searchsorted(values, "right"), len(existing) - 1)
            is_covered = (existing["lower"][at] <= values) & (values < existing["upper"][at])
            ranges = self._note(existing[np.bincount(at[is_covered], minlength=len(existing)) > 0])
            uncovered = values[~is_covered]
        ranges = sorted(ranges + (self._new_ranges(uncovered, ~is_covered) if len(uncovered) else []))
        if len(ranges) == 1:
            return ranges, None
        return ranges, np.array([upper for _, upper in ranges]).searchsorted(values, "right").astype(np.int32)

    def _by_list(self, arrays: list[pa.Array], partitions: Rows) -> Routes:
        """The default partition takes only values that no other lists, whether that one was named or not."""
        listing = listing_of(self._snapshot, partitions)
        (numbers, examples) = number_rows(arrays)
        listed = listing if self._only is None else listing_of(self._snapshot, self._snapshot.partitions(self.table))
        ranges: dict[Range, int] = {}
        by_place: dict[int, Range] = {}
        codes = []
        distinct = list(zip(*(arrow.stored_values(array.take(examples)) for array in arrays), strict=True))
        places = [listing.places.get(each, None if each in listed.places else listing.default) for each in distinct]
        if None in places:
            self._require_automatic(distinct[places.index(None)], np.array([each is None for each in places])[numbers])
        for values, place in zip(distinct, places, strict=True):
            if place is None:
                self._details[within := Detail(None, (values,)).range] = Detail(None, (values,))
                check_partition_count(len(self._details), self.table)
            else:
                within = by_place[place] = by_place.get(place) or self._note(partitions[place : place + 1])[0]
            codes.append(ranges.setdefault(within, len(ranges)))
        return list(ranges), np.array(codes, np.int32).take(numbers)

    def _by_bounds(self, arrays: list[pa.Array], partitions: Rows) -> Routes:
        bounds = listing_of(self._snapshot, partitions).bounds
        keys = _sortable(list(map(ordinals, arrays)))
        is_covered, at = np.zeros(len(keys), np.bool_), np.zeros(len(keys), np.intp)
        if bounds:
            lowers, uppers = (_sortable(list(np.array([each[side] for each in bounds]).T)) for side in (0, 1))
            at = np.minimum(uppers.searchsorted(keys, "right"), len(bounds) - 1)
            is_covered = (lowers[at] <= keys) & (keys < uppers[at])
        if not is_covered.all():
            first = tuple(arrow.stored_values(each.take([is_covered.argmin()]))[0] for each in arrays)
            self._require_automatic(first, ~is_covered)
        used, codes = np.unique(at, return_inverse=True)
        return self._note(partitions[[bounds[each][2] for each in used.tolist()]]), codes.astype(np.int32)
