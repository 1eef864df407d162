"""Doris's `dynamic_partition` properties: partitions that are made ahead of time, and dropped when they are old."""

import re
from typing import NamedTuple

import numpy as np

from shoal.catalog.column_type import ColumnType
from shoal.catalog.draft import Draft
from shoal.catalog.schema import Schema
from shoal.catalog.sources import Fate
from shoal.catalog.values import MIN_BOUND, Table
from shoal.editlog.errors import InputError
from shoal.storage.partitions.details import Detail, Range, described
from shoal.types import arrow, calendar, dtypes
from shoal.types.time_zones import offset_seconds

PREFIX = "dynamic_partition."
MAX_COUNT = 500
_NEVER = -(2**31)
_KEYS = """
    enable time_unit start end prefix buckets create_history_partition history_partition_num start_day_of_week
    start_day_of_month reserved_history_periods time_zone replication_num replication_allocation hot_partition_num
    storage_medium storage_policy
""".split()


class Rule(NamedTuple):
    unit: str
    prefix: str
    kept_from: int | None  # offsets from the present period; all are included
    made_from: int
    made_to: int
    late_days: int  # how long after Monday, or the first of the month, a period begins
    buckets: int | None
    zone: str
    reserved: list[Range]  # the upper ends are included


def _wrong(key: str, wanted: str) -> InputError:
    return InputError(f"The property {PREFIX}{key} must be {wanted}.")


def read_rule(schema: Schema) -> Rule | None:
    """Raises for properties that are wrong, even if they are not enabled."""
    given = {key.removeprefix(PREFIX): value for key, value in schema.properties if key.startswith(PREFIX)}
    if not given or given == {"enable": "false"}:
        return None
    if unknown := [key for key in given if key not in _KEYS]:
        raise InputError(f"There is no property {PREFIX}{unknown[0]}. They are: {', '.join(_KEYS)}.")
    if schema.partition_by is None or not (dtype := schema.column(schema.partition_by).type).is_time:
        raise InputError("Dynamic partitions need PARTITION BY RANGE on one DATE or DATETIME column.")

    def number(key: str, low: int, high: int, default: int | None = None) -> int:
        text = given.get(key, str(default)).strip()
        if not re.fullmatch(r"-?\d{1,10}", text) or not low <= int(text) <= high:
            raise _wrong(key, f"a whole number from {low} to {high}")
        return int(text)

    def flag(key: str, default: str) -> bool:
        if given.get(key, default).lower() not in ("true", "false"):
            raise _wrong(key, "true or false")
        return given.get(key, default).lower() == "true"

    units = [each for each in calendar.units_for(dtype) if each not in ("second", "minute", "quarter")]
    if (unit := given.get("time_unit", "").lower()) not in units:
        raise _wrong("time_unit", f"one of {', '.join(units).upper()}")
    if not re.fullmatch(r"[A-Za-z][\w-]{0,40}", given.get("prefix", "")):
        raise _wrong("prefix", "the start of a name, such as p")
    start = number("start", _NEVER, 0, _NEVER)
    end = number("end", 0, MAX_COUNT)
    history = number("history_partition_num", -1, -_NEVER, -1)
    made_from = 0
    if flag("create_history_partition", "false"):
        made_from = start if history < 0 else max(start, -history)
    if end - made_from > MAX_COUNT:
        raise InputError(f"That is more than {MAX_COUNT} dynamic partitions. Bring {PREFIX}start and end closer.")
    late = {"week": number("start_day_of_week", 1, 7, 1), "month": number("start_day_of_month", 1, 28, 1)}.get(unit, 1)
    periods = given.get("reserved_history_periods", "NULL")
    try:
        ends = [] if periods.upper() == "NULL" else [each.strip("[] ") for each in periods.split(",")]
        values = arrow.stored_values(arrow.from_text(ends, dtype))
        reserved = list(zip(values[::2], values[1::2], strict=True))
    except ValueError:
        raise _wrong("reserved_history_periods", "pairs of times, as in [2024-01-01,2024-01-31]") from None
    offset_seconds(zone := given.get("time_zone", "UTC"), 0)
    buckets = number("buckets", 1, 4096) if "buckets" in given else None
    rule = Rule(
        unit, given["prefix"], None if start == _NEVER else start, made_from, end, late - 1, buckets, zone, reserved
    )
    return rule if flag("enable", "true") else None


def _starts(rule: Rule, dtype: ColumnType, now_ms: int, offsets: list[int]) -> list[int]:
    day = 1 if dtype == dtypes.DATE else dtypes.DAY_MICROSECONDS
    now = (now_ms + 1000 * offset_seconds(rule.zone, now_ms)) * 1000 * day // dtypes.DAY_MICROSECONDS
    present = calendar.period_of([now - rule.late_days * day], dtype, rule.unit)
    starts: list[int] = (calendar.start_of(present + offsets, dtype, rule.unit) + rule.late_days * day).tolist()
    return starts


def bring_up_to_date(draft: Draft, table: Table) -> None:
    rule = read_rule(table.schema)
    now_ms = draft.catalog.now_ms()
    if rule is None:
        return
    dtype = table.schema.partition_columns[0].type
    if rule.kept_from is not None:
        [cutoff] = _starts(rule, dtype, now_ms, [rule.kept_from])
        old = draft.snapshot.partitions(table, MIN_BOUND, cutoff)
        is_doomed = old["upper"] <= cutoff
        for lower, upper in rule.reserved:
            is_doomed &= (old["upper"] <= lower) | (old["lower"] > upper)
        # One that a prepared load is bound for stays until that has ended.
        loads = [draft.base.prepared_load(each.id) for each in draft.base.prepared() if each.table_id == table.id]
        is_doomed &= ~np.isin(old["id"], [rowset.partition_id for load in loads for rowset in load.rowsets])
        draft.drop_partitions(table, old[is_doomed], Fate.KEPT_OUT)
    edges = np.array(_starts(rule, dtype, now_ms, list(range(rule.made_from, rule.made_to + 2))))
    existing = draft.snapshot.partitions(table, int(edges[0]), int(edges[-1]))
    is_free = existing["upper"].searchsorted(edges[:-1], "right") == existing["lower"].searchsorted(edges[1:])
    wanted = {
        rule.prefix + calendar.period_name(lower, dtype, rule.unit): (lower, upper)
        for lower, upper in np.stack([edges[:-1], edges[1:]], axis=1)[is_free].tolist()
    }
    if wanted:
        taken = {name for name, *_ in described(draft.snapshot, table, draft.snapshot.partitions(table))}
        _, addition = draft.catalog.plan_partitions(table, list(wanted.values()), rule.buckets)
        draft.add(addition._replace(details=tuple(Detail(None if name in taken else name).encode() for name in wanted)))


def has_rule(schema: Schema) -> bool:
    return any(key.startswith(PREFIX) for key, _ in schema.properties)
