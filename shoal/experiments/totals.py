"""Step 2, for one bucket: each enrolled user's aggregates over the events that count for them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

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
_ENROLMENT = "__enrolment"

Pairs = tuple[NDArray[np.int32], NDArray[np.int32]]  # event rows, and the enrolments that they count for


class _Matcher:
    """Joins batches of events to enrolments by slot and time."""

    def __init__(self, fragment: Fragment, enrolments: Enrolments) -> None:
        self._timeline = timeline = fragment.plan.timeline
        is_timed = timeline.assigned_at and timeline.event_time
        starts = enrolments.starts if is_timed else np.full(len(enrolments.slots), EARLIEST)
        fate_of = np.full(fragment.slot_count + 1, kernels.NULL_ID, np.int32)
        fate_of[1:] = kernels.UNASSIGNED + enrolments.is_assigned[:-1]
        self._most_per_slot = 1
        self._kernel: Callable[..., int]
        if (enrolments.slots[1:] == enrolments.slots[:-1]).any():
            per_slot = np.bincount(enrolments.slots + 2, minlength=fragment.slot_count + 2)
            self._most_per_slot = int(per_slot.max())
            self._kernel, self._tables = kernels.match_several, [per_slot.cumsum(dtype=np.int32), fate_of, starts]
        else:
            enrolment_of, start_of = -fate_of, np.full(len(fate_of), LATEST)
            at = enrolments.slots.astype(np.intp) + 1
            enrolment_of[at], start_of[at] = np.arange(len(at), dtype=np.int32), starts
            self._kernel, self._tables = kernels.match_single, [enrolment_of, start_of]
        self._pairs = np.empty((2, 0), np.int32)
        self._fates = np.zeros(len(kernels.EVENT_FATES), np.int64)
        self._untimely: Counter[str] = Counter()
        self.batch_rows = max(_MAX_PAIR_COUNT // self._most_per_slot, 1)

    @property
    def tally(self) -> Counter[str]:
        return self._untimely + Counter(dict(zip(kernels.EVENT_FATES, self._fates.tolist(), strict=True)))

    def match(self, rows: pa.Table) -> tuple[pa.Table, Pairs]:
        """The rows within the dates asked for, and pairs that index them. The next call overwrites the pairs."""
        rows, times = self._within_dates(rows)
        times.flags.writeable = False
        if self._pairs.shape[1] < len(rows) * self._most_per_slot:
            self._pairs = np.empty((2, len(rows) * self._most_per_slot * 5 // 4 + 1), np.int32)
        slots = types.raw_values(types.one_array(rows[SLOT.name]), np.int32)
        count = self._kernel(slots, times, self._timeline.window or 2 * LATEST, *self._tables, self._pairs, self._fates)
        return rows, (self._pairs[0, :count], self._pairs[1, :count])

    def _within_dates(self, rows: pa.Table) -> tuple[pa.Table, NDArray[np.integer]]:
        timeline = self._timeline
        if timeline.event_time is None:
            return rows, np.zeros(len(rows), np.int32)
        column = types.one_array(rows[timeline.event_time.column.name])
        times = timeline.event_time.read(column, timeline.tick_microseconds)
        if not column.null_count and (timeline.events_from, timeline.events_until) == (EARLIEST, LATEST):
            return rows, times
        is_kept = (times >= timeline.events_from) & (times < timeline.events_until) & types.as_mask(column.is_valid())
        dropped_count = len(rows) - int(np.count_nonzero(is_kept))
        self._untimely.update(null_time=column.null_count, outside_dates=dropped_count - column.null_count)
        return (rows.filter(is_kept), times[is_kept]) if dropped_count else (rows, times)


def _check_finite(column: pa.Array, what: str) -> None:
    if not pa.types.is_floating(column.type):
        return
    with np.errstate(all="ignore"):  # a sum is the quickest test, but it may overflow, or see what lies under NULLs
        is_suspect = not np.isfinite(types.raw_values(column, f"f{column.type.byte_width}").sum())
    if is_suspect and pc.is_finite(column).false_count:
        raise not_finite(what)


def _numbers(column: pa.Array) -> NDArray[np.number]:
    if pa.types.is_signed_integer(column.type):
        return types.raw_values(column, f"i{column.type.byte_width}")
    return types.raw_values(
        column if column.type == pa.float64() else column.cast(pa.float64(), safe=False), np.float64
    )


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
            rows, pairs = matcher.match(batch.slice(start, matcher.batch_rows))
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
    return results, matcher.tally
