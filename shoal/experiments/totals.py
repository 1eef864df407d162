"""Step 2, for one bucket: each enrolled user's aggregates over the events that count for them."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.experiments import kernels
from shoal.experiments.enrolment import Enrolments
from shoal.experiments.formula import Floats, Totals, as_floats, not_finite
from shoal.experiments.metrics import Aggregate, Kind, widened
from shoal.experiments.plan import Fragment
from shoal.experiments.timeline import EARLIEST, LATEST
from shoal.sql import duck
from shoal.storage import types
from shoal.storage.file_format import SLOT
from shoal.storage.scan import empty_rows, scan

_MAX_PAIR_COUNT = 1 << 22
_NO_NULLS = np.zeros(0, np.bool_)
_ENROLMENT = "__enrolment"

Pairs = tuple[NDArray[np.int32], NDArray[np.int32]]  # event rows, and the enrolments that they count for


class _Matcher:
    """Joins batches of events to enrolments by slot and time."""

    def __init__(self, fragment: Fragment, enrolments: Enrolments) -> None:
        self._timeline = timeline = fragment.plan.timeline
        per_slot = np.bincount(enrolments.slots, minlength=fragment.slot_count)
        self._first = np.concatenate([[0], per_slot.cumsum()]).astype(np.int32)
        self._most_per_slot = int(per_slot.max(initial=1))
        self._is_assigned = enrolments.is_assigned
        is_timed = timeline.assigned_at and timeline.event_time
        self._starts = enrolments.starts if is_timed else np.full(len(enrolments.slots), EARLIEST)
        dates = (timeline.events_from, timeline.events_until) if timeline.event_time else (EARLIEST, LATEST)
        self._limits = (*dates, timeline.window or 2 * LATEST)
        self._pairs = np.empty((2, 0), np.int32)
        self.batch_rows = max(_MAX_PAIR_COUNT // self._most_per_slot, 1)
        self.tally = np.zeros(len(kernels.EVENT_FATES), np.int64)

    def match(self, rows: pa.Table) -> Pairs:
        """The result is overwritten by the next call."""
        if self._pairs.shape[1] < len(rows) * self._most_per_slot:
            self._pairs = np.empty((2, len(rows) * self._most_per_slot * 5 // 4 + 1), np.int32)
        nulls = _NO_NULLS
        if time := self._timeline.event_time:
            column = types.one_array(rows[time.column.name])
            times = time.read(column, self._timeline.tick_microseconds)
            nulls = types.as_mask(column.is_null()) if column.null_count else nulls
        else:
            times = np.zeros(len(rows), np.int64)
            times.flags.writeable = False
        slots = types.raw_values(types.one_array(rows[SLOT.name]), np.int32)
        pair_rows, pair_enrolments = self._pairs
        count = kernels.match_events(
            slots, times, nulls, self._limits, self._first, self._is_assigned, self._starts,
            pair_rows, pair_enrolments, self.tally
        )  # fmt: skip
        return pair_rows[:count], pair_enrolments[:count]


def _check_finite(column: pa.Array, what: str) -> None:
    if pa.types.is_floating(column.type) and pc.is_finite(column).false_count:
        raise not_finite(what)


def _numbers(column: pa.Array) -> NDArray[np.number]:
    if column.type != pa.int64():
        column = column.cast(pa.int64() if pa.types.is_integer(column.type) else pa.float64(), safe=False)
    return types.raw_values(column, np.int64 if column.type == pa.int64() else np.float64)


def _accumulate(aggregate: Aggregate, column: pa.Array | None, pairs: Pairs, totals: Floats) -> None:
    rows, enrolments = pairs
    if column is not None and column.null_count:
        has_value = types.as_mask(column.is_valid())[rows]
        rows, enrolments = rows[has_value], enrolments[has_value]
    if column is None or aggregate.kind is Kind.COUNT:
        kernels.add_ones(enrolments, totals)
    elif aggregate.kind is Kind.SUM:
        kernels.add_values(_numbers(column), rows, enrolments, totals)
    else:
        kernels.keep_extremes(_numbers(column), rows, enrolments, totals, 1.0 if aggregate.kind is Kind.MAX else -1.0)


def _other_totals(aggregates: list[Aggregate], counted: pa.Table, enrolment_count: int) -> Iterator[Totals]:
    """What the kernels do not do, such as count(distinct day): DuckDB groups the events that the kernels matched."""
    sql = f"SELECT {_ENROLMENT}, {', '.join(str(each.sql) for each in aggregates)} FROM input GROUP BY 1"
    grouped = duck.query(sql, widened(counted), "the metrics")
    positions = np.full(enrolment_count, -1)
    positions[types.integer_values(types.one_array(grouped[0]))] = np.arange(len(grouped))
    for aggregate, column in zip(aggregates, grouped.columns[1:], strict=True):
        values = types.one_array(column).take(pa.array(positions, mask=positions < 0))
        if types.is_number(types.type_name(values.type)):
            floats = as_floats(values, str(aggregate.sql))
            yield np.nan_to_num(floats) if aggregate.is_zero_if_empty else floats
        else:
            yield values


def total_events(
    fragment: Fragment, enrolments: Enrolments, aggregates: Sequence[Aggregate]
) -> tuple[dict[Aggregate, Totals], Counter[str]]:
    """One scan serves all these aggregates in all experiments. Also returns the fates of the event rows."""
    plan, count = fragment.plan, len(enrolments.slots)
    native = {
        each: np.full(count, 0.0 if each.is_zero_if_empty else np.nan)
        for each in aggregates
        if each.kind is not Kind.OTHER
    }
    others = [each for each in aggregates if each.kind is Kind.OTHER]
    value_names = list(dict.fromkeys(name for each in aggregates for name in each.columns))
    other_names = list(dict.fromkeys(name for each in others for name in each.columns))
    expressions = list(dict.fromkeys(each.sql for each in native if each.sql))
    time_columns = [plan.timeline.event_time.column] if plan.timeline.event_time else []
    columns = list(dict.fromkeys([SLOT, *time_columns, *(plan.event_columns[name] for name in value_names)]))

    matcher, counted = _Matcher(fragment, enrolments), []
    for batch in scan(fragment.events, columns):
        for start in range(0, len(batch), matcher.batch_rows):
            rows = batch.slice(start, matcher.batch_rows)
            pairs = matcher.match(rows)
            values = {name: types.one_array(rows[name]) for name in value_names}
            if expressions:
                computed = duck.query(f"SELECT {', '.join(expressions)} FROM input", widened(rows), "the metrics")
                values |= zip(expressions, map(types.one_array, computed.columns), strict=True)
            for name, column in values.items():
                _check_finite(column, f"{name} of the events")
            for aggregate, totals in native.items():
                _accumulate(aggregate, values.get(aggregate.value_name or ""), pairs, totals)
            if others:
                matched = rows.select([SLOT.name, *other_names]).take(pairs[0])
                counted.append(matched.append_column(_ENROLMENT, pa.array(pairs[1].copy())))

    results: dict[Aggregate, Totals] = dict(native)
    if others:
        nothing = empty_rows(columns).append_column(_ENROLMENT, pa.array([], pa.int32()))
        results |= zip(others, _other_totals(others, pa.concat_tables(counted or [nothing]), count), strict=True)
    return results, Counter(dict(zip(kernels.EVENT_FATES, matcher.tally.tolist(), strict=True)))
