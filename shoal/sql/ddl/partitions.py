"""Adding, dropping, replacing and recovering partitions. Each step is checked against those before it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shoal.catalog import edits
from shoal.catalog.draft import Draft
from shoal.catalog.schema import DUPLICATE, Schema, check_name
from shoal.catalog.sources import Fate
from shoal.catalog.values import MAX_BOUND, MIN_BOUND, Partition, Table
from shoal.editlog.errors import AlreadyExistsError, InputError, NotFoundError
from shoal.expressions import column_values
from shoal.sql.ddl.properties import require_inert
from shoal.sql.ddl.tiers import set_for_partitions
from shoal.sql.parser.ast import MAXVALUE, Constants, PartitionSeries, PartitionSpec
from shoal.storage.partitions.details import (
    LARGEINT_RANGE,
    NULL_RANGE,
    Detail,
    Range,
    Values,
    bounds_of,
    described,
    find_partitions,
    placing_values,
)
from shoal.storage.tiers import policies
from shoal.types import arrow, calendar, dtypes

MAX_SERIES_COUNT = 100_000
_FIRST_DAY = -719_528  # 0000-01-01, which is how Doris shows a range without a lower end


class _Entry(NamedTuple):
    name: str
    values: tuple[Values, ...] | None
    bounds: tuple[Values, Values] | None


def _stored(rows: Sequence[Constants], schema: Schema) -> list[Values]:
    """A range may leave out its last columns, which then start at their lowest."""
    columns = schema.partition_columns
    if any(
        len(row) > len(columns) or (schema.is_list and (len(row) < len(columns) or MAXVALUE in row)) for row in rows
    ):
        raise InputError(f"A partition gives one value for each of: {', '.join(column.name for column in columns)}.")
    by_column = []
    for at, column in enumerate(columns):
        texts = [row[at] if at < len(row) else None for row in rows]
        converted = column_values.convert_texts(
            [None if each == MAXVALUE else each for each in texts], column, "A partition"
        )
        values = arrow.stored_values(converted := placing_values(converted))
        if column.type == dtypes.LARGEINT and set(values) & set(LARGEINT_RANGE):
            raise InputError("A partition's values and bounds must fit in 64 bits. For the rest, use MAXVALUE.")
        if not schema.is_list:
            lowest = {
                dtypes.DATE: _FIRST_DAY,
                dtypes.DATETIME: _FIRST_DAY * dtypes.DAY_MICROSECONDS,
            }.get(column.type.stored)
            lowest = lowest or -(2 ** (converted.type.bit_width - 1))
            values = [MIN_BOUND if value in (None, lowest) else value for value in values]
            values = [MAX_BOUND if text == MAXVALUE else value for text, value in zip(texts, values, strict=True)]
        by_column.append(values)
    return list(zip(*by_column, strict=True))


def _series(series: PartitionSeries, schema: Schema) -> Iterator[_Entry]:
    if schema.partition_by is None:
        raise InputError("FROM ... TO ... INTERVAL needs PARTITION BY RANGE on one column.")
    dtype = schema.partition_columns[0].type
    unit = series.unit
    [(start,), (stop,)] = _stored([series.start, series.stop], schema)
    if unit not in (calendar.units_for(dtype) if dtype.is_time else [None]):
        raise InputError("The INTERVAL of dates has a unit such as DAY, and that of integers has none.")
    first, last = (start, stop) if unit is None else calendar.period_of([start, stop], dtype, unit).tolist()
    if not MIN_BOUND < start < stop < MAX_BOUND or not series.step or (last - first) // series.step > MAX_SERIES_COUNT:
        raise InputError(f"FROM must be below TO, with 1 to {MAX_SERIES_COUNT:,} intervals between them.")
    steps = np.arange(first + series.step, last + 1, series.step)
    inner = steps if unit is None else calendar.start_of(steps, dtype, unit)
    for lower, upper in pairwise([start, *inner[inner < stop].tolist(), stop]):
        name = f"{lower}_{upper}".replace("-", "_") if unit is None else calendar.period_name(lower, dtype, unit)
        yield _Entry(f"p_{name}", None, ((lower,), (upper,)))


def _existing(draft: Draft, table: Table, *, are_temporary: bool) -> list[_Entry]:
    snapshot = draft.snapshot
    partitions = snapshot.set_aside(table, are_temporary=True) if are_temporary else snapshot.partitions(table)
    return [
        _Entry(name, detail.values, None if table.schema.is_list else bounds_of(partition, detail))
        for name, partition, detail in described(snapshot, table, partitions)
    ]


def check_apart(draft: Draft, table: Table, new: Sequence[_Entry] = (), *, are_temporary: bool = False) -> None:
    """Refuses partitions that overlap or share a name.

    Temporary ones may overlap the others, but not reuse their names.
    """
    entries = [*_existing(draft, table, are_temporary=are_temporary), *new]
    owners: dict[object, _Entry] = {}
    for entry in [*_existing(draft, table, are_temporary=not are_temporary), *entries]:
        if owners.setdefault(entry.name, entry) is not entry:
            raise AlreadyExistsError(f"There is already a partition named {entry.name}. Choose another name.")
    clashes = [
        (owners[value], entry)
        for entry in entries
        if entry.values is not None
        for value in entry.values or [()]
        if owners.setdefault(value, entry) is not entry
    ]
    ranges = sorted((entry.bounds, entry) for entry in entries if entry.bounds)
    clashes += [(first, second) for (ours, first), (theirs, second) in pairwise(ranges) if theirs[0] < ours[1]]
    if clashes:
        raise InputError(
            f"Partitions {clashes[0][0].name} and {clashes[0][1].name} overlap. Give each value one partition."
        )


def _entries(specs: Sequence[PartitionSpec | PartitionSeries], schema: Schema, existing: list[_Entry]) -> list[_Entry]:
    names = {entry.name for entry in existing}
    wanted = [
        each for each in specs if not (isinstance(each, PartitionSpec) and each.if_not_exists and each.name in names)
    ]
    plain = [each for each in wanted if isinstance(each, PartitionSpec)]
    rows = [row for each in plain for row in (*each.values, *filter(None, (each.lower, each.upper)))]
    stored = dict(zip(rows, _stored(rows, schema), strict=True))
    entries = [entry for each in wanted if isinstance(each, PartitionSeries) for entry in _series(each, schema)]
    uppers = [entry.bounds[1] for entry in (*existing, *entries) if entry.bounds] + [
        stored[e.upper] for e in plain if e.upper
    ]
    uppers = sorted({(MIN_BOUND,) * len(schema.partition_columns), *uppers})
    below = {upper: lower for lower, upper in pairwise(uppers)}
    for spec in plain:
        check_name("partition", spec.name)
        require_inert({key: value for key, value in (spec.properties or {}).items() if key != policies.PROPERTY})
        if schema.is_list != (spec.upper is None):
            form = "VALUES IN (...)" if schema.is_list else "VALUES LESS THAN (...) or VALUES [(...), (...))"
            raise InputError(f"Partition {spec.name} must have the form {form}.")
        if spec.upper is None:
            entries.append(_Entry(spec.name, tuple(dict.fromkeys(stored[row] for row in spec.values)), None))
            continue
        upper = stored[spec.upper]
        lower = stored[spec.lower] if spec.lower else below.get(upper, upper)
        if lower == upper == NULL_RANGE[:1]:  # the partition for NULL alone
            upper = NULL_RANGE[1:]
        if lower >= upper:
            raise InputError(f"The range of partition {spec.name} is empty. Its upper end must be above its lower.")
        entries.append(_Entry(spec.name, None, (lower, upper)))
    return entries


def _guard_lists(draft: Draft, table: Table) -> None:
    """A load in flight may be taking a value that has just been listed to the default partition, or to a new one."""
    schema = table.schema
    defaults = [
        each for _, each, detail in described(draft.base, table, draft.base.partitions(table)) if detail.values == ()
    ]
    if (
        defaults
        and schema.model != DUPLICATE
        and draft.base.rowsets(table, draft.base.partitions(table, *defaults[0][1:3])).size
    ):
        raise InputError("The default partition has rows, whose keys could then be in two partitions. Empty it first.")
    if defaults and schema.model != DUPLICATE:
        draft.expect(table, draft.snapshot.partitions(table, *defaults[0][1:3]))
    if defaults or schema.partition_unit:
        draft.alter(table, schema, stops_loads=True)


def add_partitions(
    draft: Draft,
    table: Table,
    specs: Sequence[PartitionSpec | PartitionSeries],
    buckets: int | None = None,
    *,
    are_temporary: bool = False,
) -> None:
    schema = table.schema
    if not schema.partition_columns:
        raise InputError(f"Table {table.name} is not partitioned, so it cannot be given partitions.")
    entries = _entries(specs, schema, _existing(draft, table, are_temporary=are_temporary))
    check_apart(draft, table, entries, are_temporary=are_temporary)
    if schema.is_list and entries and not are_temporary:
        _guard_lists(draft, table)
    details: dict[Range, Detail] = {}
    for name, values, bounds in entries:
        detail = Detail(name, values, bounds) if schema.listed_by else Detail(name)
        details[(bounds[0][0], bounds[1][0]) if bounds and not schema.listed_by else detail.range] = detail
    if not details:
        return
    # A list is shown in the order of its ids, and one edit's ids follow the ranges.
    batches = [[each] for each in details] if schema.is_list else [sorted(details)]
    for ranges in batches:
        _, addition = draft.catalog.plan_partitions(table, ranges, buckets)
        draft.add(
            addition._replace(details=tuple(details[each].encode() for each in ranges), is_temporary=are_temporary)
        )
    named = {
        each.name: (each.properties or {}).get(policies.PROPERTY) for each in specs if isinstance(each, PartitionSpec)
    }
    chosen = {upper: named.get(detail.name or "") or "" for (_, upper), detail in details.items()}
    is_new_range = draft.base.is_live(table.id) and not are_temporary  # It must not have a forerunner's policy.
    chosen = {upper: name for upper, name in chosen.items() if name or is_new_range}
    set_for_partitions(draft, table, chosen, are_temporary=are_temporary)


def _covered(entries: list[_Entry]) -> object:
    ends = [end for entry in entries for end in entry.bounds or ()]
    return {end for end in ends if ends.count(end) == 1}, {value for entry in entries for value in entry.values or ()}


def replace_partitions(
    draft: Draft, table: Table, old: Sequence[str], new: Sequence[str], given: dict[str, str]
) -> None:
    if unknown := given.keys() - {"strict_range", "use_temp_partition_name"}:
        raise InputError(f"There is no property {min(unknown)} of REPLACE PARTITION.")
    leaving = find_partitions(draft.snapshot, table, old)
    coming = find_partitions(draft.snapshot, table, new, are_temporary=True)
    sides = [list(described(draft.snapshot, table, each)) for each in (leaving, coming)]
    entries = [
        [_Entry(n, d.values, None if table.schema.is_list else bounds_of(p, d)) for n, p, d in side] for side in sides
    ]
    if given.get("strict_range", "true").lower() == "true" and _covered(entries[0]) != _covered(entries[1]):
        raise InputError(
            "The old and new partitions cover different values. If that is meant, add "
            'PROPERTIES ("strict_range" = "false").'
        )
    draft.drop_partitions(table, leaving, Fate.KEPT_OUT, for_good=True)
    draft.add(*(edits.RecoverPartition(table.id, partition.id) for _, partition, _ in sides[1]))
    if given.get("use_temp_partition_name", "false").lower() != "true" and len(leaving) == len(coming):
        draft.add(
            *(
                edits.DescribePartition(p.id, d._replace(name=name).encode())
                for (name, *_), (_, p, d) in zip(*sides, strict=True)
            )
        )
    if table.schema.is_list and _covered(entries[0]) != _covered(entries[1]):
        _guard_lists(draft, table)
    check_apart(draft, table)


def rename_partition(draft: Draft, table: Table, name: str, new_name: str) -> None:
    check_name("partition", new_name)
    [(_, partition, detail)] = described(draft.snapshot, table, find_partitions(draft.snapshot, table, [name]))
    draft.add(edits.DescribePartition(partition.id, detail._replace(name=new_name).encode()))
    check_apart(draft, table)


def _make_room(draft: Draft, table: Table, coming: Partition) -> None:
    """TRUNCATE and INSERT OVERWRITE leave a partition in the place of the rows that they remove."""
    present = draft.snapshot.partitions(table, coming.lower, coming.upper)
    if present[["lower", "upper"]].tolist() != [(coming.lower, coming.upper)]:
        return
    if len(draft.snapshot.rowsets(table, present)):
        [(name, *_)] = described(draft.snapshot, table, present)
        raise AlreadyExistsError(
            f"Partition {name} of {table.name} is in the way, and has rows. Empty it with TRUNCATE TABLE, and then "
            f"recover the other by its id, which is {coming.id}."
        )
    draft.expect(table, present)
    draft.drop_partitions(table, present, None, for_good=True)


def recover_partition(draft: Draft, table: Table, name: str, partition_id: int | None, new_name: str | None) -> None:
    dropped = described(draft.snapshot, table, draft.snapshot.set_aside(table, are_temporary=False))
    found = [
        (each, detail)
        for own, each, detail in dropped
        if own.casefold() == name.casefold() and partition_id in (None, each.id)
    ]
    if not found:
        with_id = "" if partition_id is None else f" and has the id {partition_id}"
        raise NotFoundError(
            f"No dropped partition of {table.name} is called {name}{with_id}. SHOW CATALOG RECYCLE BIN lists them."
        )
    partition, detail = found[-1]
    _make_room(draft, table, partition)
    draft.add(edits.RecoverPartition(table.id, partition.id), edits.MoveSpans(table.id, partition.id, 0))
    if new_name is not None:
        check_name("partition", new_name)
        draft.add(edits.DescribePartition(partition.id, detail._replace(name=new_name).encode()))
    if table.schema.is_list:
        _guard_lists(draft, table)
    check_apart(draft, table)
