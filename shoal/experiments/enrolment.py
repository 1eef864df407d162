"""Step 1, for one bucket: from assignment rows to one enrolment for each user and experiment that counts."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from catalog.schema import Column
from shoal.experiments import kernels, labels
from shoal.experiments.labels import Coded
from shoal.experiments.metrics import widened
from shoal.experiments.plan import Condition, Fragment, Plan
from shoal.sql import duck
from shoal.sql.expressions import fold
from shoal.storage import types
from shoal.storage.file_format import SLOT
from shoal.storage.file_reader import read_footer
from shoal.storage.scan import Piece, empty_rows, scan
from shoal.storage.sorting import counting_sort


@dataclass
class Enrolments:
    """Arrays with an entry for each enrolment, in slot order."""

    slots: NDArray[np.int32]
    starts: NDArray[np.int64]
    experiments: Coded
    groups: Coded  # under their folded names
    splits: list[Coded]
    is_assigned: NDArray[np.bool_]  # by slot: has a row in the experiments asked for, whether it counts or not
    spellings: Counter[tuple[str | None, str]]  # how many rows spell a group of an experiment in each way


class _Sieve:
    """Drops rows reason by reason, so that each is tallied under the first that applies."""

    def __init__(self, row_count: int, tally: Counter[str]) -> None:
        self.kept = np.ones(row_count, np.bool_)
        self._tally = tally

    def selection(self) -> slice | NDArray[np.intp]:
        """An index that picks what is kept, and costs nothing if that is everything."""
        return slice(None) if self.kept.all() else np.flatnonzero(self.kept)

    def drop(self, reason: str, is_dropped: NDArray[np.bool_], weights: NDArray[np.int64] | None = None) -> None:
        if is_dropped.any():
            is_dropped = is_dropped & self.kept
            self._tally[reason] += int(np.count_nonzero(is_dropped) if weights is None else weights[is_dropped].sum())
            self.kept &= ~is_dropped


def _read(batches: Iterable[pa.Table], columns: Sequence[Column]) -> pa.Table:
    return pa.concat_tables(list(batches) or [empty_rows(columns)])


def _text_columns(columns: Iterable[Column | None], but: Condition | None) -> list[Column]:
    return [each for each in columns if each and each.type == types.STRING and not (but and each in but.columns)]


def _slots(rows: pa.Table) -> NDArray[np.int32]:
    return types.raw_values(types.one_array(rows[SLOT.name]), np.int32)


def _fails(rows: pa.Table, condition: Condition) -> NDArray[np.bool_]:
    needed = widened(rows.select([SLOT.name, *(column.name for column in condition.columns)]))
    result = duck.query(f"SELECT CAST({condition.sql} AS BOOLEAN) FROM input", needed, "--where")
    return ~types.as_mask(types.one_array(result[0]))


def _prune(pieces: list[Piece], plan: Plan, tally: Counter[str]) -> list[Piece]:
    """Pass over the row groups whose statistics rule out every experiment that was asked for."""
    column = plan.experiment
    if column is None or not plan.experiments or column.type not in (types.STRING, *types.INTEGERS):
        return pieces
    is_text = column.type == types.STRING
    wanted = plan.experiments if is_text else [int(name) for name in plan.experiments if name.lstrip("-").isdecimal()]
    kept = []
    for file, row_groups in pieces:
        footer, chosen = read_footer(file), []
        for row_group in row_groups:
            bounds = footer.value_range(row_group, column)
            if bounds is None or any(bounds[0] <= name <= bounds[1] for name in wanted):
                chosen.append(row_group)
            else:
                tally["other_experiment"] += footer.metadata.row_group(row_group).num_rows
        kept += [Piece(file, chosen)] if chosen else []
    return kept


def _read_assignments(fragment: Fragment, tally: Counter[str]) -> pa.Table:
    plan = fragment.plan
    label_columns = [plan.group, plan.experiment, *(split.column for split in plan.splits if not split.is_of_users)]
    time = plan.timeline.assigned_at
    needed = [SLOT, *label_columns, time and time.column, *(plan.where.columns if plan.where else ())]
    columns = [column for column in dict.fromkeys(needed) if column]

    def chosen(rows: pa.Table) -> pa.Table:
        if plan.experiment is None or not plan.experiments:
            return rows
        indexes, values = labels.dictionary_form(rows[plan.experiment.name])
        is_wanted = types.as_mask(pc.is_in(labels.as_text(values), value_set=pa.array(plan.experiments)))
        is_kept = np.append(is_wanted, False).take(indexes)
        tally["other_experiment"] += len(rows) - int(np.count_nonzero(is_kept))
        return rows.filter(is_kept)

    batches = scan(_prune(fragment.assignments, plan, tally), columns, _text_columns(label_columns, plan.where))
    return _read(map(chosen, batches), columns)


def _read_users(
    fragment: Fragment, is_assigned: NDArray[np.bool_], tally: Counter[str]
) -> tuple[NDArray[np.bool_], dict[Column, Coded]]:
    """By slot: who is listed, and their value in each split. Of a user's several values, the smallest."""
    plan = fragment.plan
    split_columns = [split.column for split in plan.splits if split.is_of_users]
    columns = list(dict.fromkeys([SLOT, *split_columns, *(plan.users_where.columns if plan.users_where else ())]))
    rows = _read(scan(fragment.users, columns, _text_columns(split_columns, plan.users_where)), columns)
    slots, sieve = _slots(rows), _Sieve(len(rows), tally)
    sieve.drop("null_id", slots < 0)
    if plan.users_where:
        sieve.drop("where", _fails(rows, plan.users_where))
    sieve.drop("unassigned_user", ~is_assigned[slots])
    is_listed = np.zeros_like(is_assigned)
    is_listed[slots[sieve.kept]] = True
    tally.update(used=int(is_listed.sum()), repeated=int(sieve.kept.sum() - is_listed.sum()))
    by_slot = {}
    for column in split_columns:
        codes, names = labels.encode(rows[column.name], column.name)
        by_slot[column] = Coded(np.full(len(is_listed), len(names) - 1, np.int32), names)
        np.minimum.at(by_slot[column].codes, slots[sieve.kept], codes[sieve.kept])
    return is_listed, by_slot


def _fold_groups(spelled: Coded) -> Coded:
    """`a` and `A ` are one group, and a blank is none."""
    folded = [fold(name or "") or None for name in spelled.names]
    names = [*sorted(set(filter(None, folded))), None]
    codes = {name: code for code, name in enumerate(names)}
    return Coded(np.array([codes[name] for name in folded], np.int32).take(spelled.codes), names)


def _is_null(coded: Coded) -> NDArray[np.bool_]:
    return np.equal(coded.codes, len(coded.names) - 1)


def enrol_users(fragment: Fragment, tally: Counter[str], users_tally: Counter[str]) -> Enrolments:
    plan, timeline = fragment.plan, fragment.plan.timeline
    rows = _read_assignments(fragment, tally)
    slots, sieve = _slots(rows), _Sieve(len(rows), tally)
    is_assigned = np.zeros(fragment.slot_count + 1, np.bool_)  # the extra entry takes the -1 of NULL ids
    is_assigned[slots.astype(np.intp)] = True
    spelled = labels.encode(rows[plan.group.name], plan.group.name)
    groups = _fold_groups(spelled)
    experiments = Coded(np.zeros(len(rows), np.int32), [None])
    times = np.zeros(len(rows), np.int64)

    sieve.drop("null_id", slots < 0)
    if plan.experiment:
        experiments = labels.encode(rows[plan.experiment.name], plan.experiment.name)
        sieve.drop("null_experiment", _is_null(experiments))
    sieve.drop("null_group", _is_null(groups))
    if timeline.assigned_at:
        column = types.one_array(rows[timeline.assigned_at.column.name])
        times = timeline.assigned_at.read(column, timeline.tick_microseconds).astype(np.int64)
        sieve.drop("null_time", types.as_mask(column.is_null()))
    if plan.where:
        sieve.drop("where", _fails(rows, plan.where))
    user_splits: dict[Column, Coded] = {}
    if plan.has_users:
        is_listed, user_splits = _read_users(fragment, is_assigned, users_tally)
        sieve.drop("not_in_users", ~is_listed[slots])

    kept = sieve.selection()
    slots, times, experiment_codes = slots[kept].copy(), times[kept], experiments.codes[kept]
    order, _ = counting_sort(slots, fragment.slot_count)
    enrolment_of_row, earliest, group_codes = kernels.enrol(
        order, slots, experiment_codes, groups.codes[kept], times, len(experiments.names)
    )
    earliest = earliest.astype(np.intp)
    starts, row_counts = times[earliest], np.bincount(enrolment_of_row, minlength=len(earliest))
    counted = _Sieve(len(earliest), tally)
    counted.drop("in_two_groups", group_codes == kernels.TWO_GROUPS, row_counts)
    if timeline.assigned_at:
        counted.drop("assigned_after_to", starts >= timeline.events_until, row_counts)
        counted.drop("window_incomplete", starts > timeline.last_complete_start, row_counts)
    staying = counted.selection()
    chosen = earliest[staying]
    tally.update(used=len(chosen), repeated=int(row_counts[staying].sum()) - len(chosen))

    def split_values(column: Column, is_of_users: bool) -> Coded:
        if is_of_users:
            return Coded(user_splits[column].codes[slots[chosen]], user_splits[column].names)
        codes, names = labels.encode(rows[column.name], column.name)
        codes = codes[kept]
        smallest = codes[earliest]
        if len(earliest) < len(slots):
            is_tie = times == starts[enrolment_of_row]
            np.minimum.at(smallest, enrolment_of_row[is_tie], codes[is_tie])
        return Coded(smallest[staying], names)

    width = len(spelled.names)
    dense, pairs = labels.densify(
        experiment_codes * np.int64(width) + spelled.codes[kept], len(experiments.names) * width
    )
    counts = zip(pairs.tolist(), np.bincount(dense).tolist(), strict=True)
    return Enrolments(
        slots[chosen],
        starts[staying],
        Coded(experiment_codes[chosen], experiments.names),
        Coded(group_codes[staying], groups.names),
        [split_values(*split) for split in plan.splits],
        is_assigned,
        Counter({(experiments.names[pair // width], spelled.names[pair % width] or ""): n for pair, n in counts}),
    )
