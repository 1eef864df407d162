"""Looks at whole rows before a run, for what has two readings: repeated users or rows, and rows without figures."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sqlglot import exp

from editlog.errors import InputError
from shoal.experiments import names
from shoal.experiments.options import NO_COLUMN, ABOptions
from shoal.experiments.sides import Roles, Side
from shoal.expressions import duck, types
from shoal.expressions.checked import column_names
from shoal.storage.inputs import spellings
from shoal.storage.inputs.typed import TableInput

Mask = NDArray[np.bool_]
Hashes = NDArray[np.uint64]

_MAX_SCREENED_EVENT_BYTES = 256 << 20  # as text
_MAX_ROWS_PER_USER = 4  # of a table that is read whole for this; one with more is a log, and was loaded once
_CHANCE_REPEATS = 0.01  # of a log's rows, which may be alike because its clock is coarse
_DOUBLED_SHARE, _DOUBLED_ROWS = 0.1, 20
_MOST_MISSING, _LEAST_IDLE = 0.25, 0.5  # of all rows: few blank ones are gaps in the data, and most are idle users


def text_rows(side: Side, columns: Sequence[str]) -> Iterator[pa.Table]:
    """As they are written, under their places for names."""
    for source in side.inputs:
        own = [source.own_name(column) for column in columns]
        for batch in source.raw_batches([name for name in own if name] or source.columns[:1]):
            arrays = [batch.column(name) if name else pa.nulls(len(batch)) for name in own]
            yield pa.table([each.cast(pa.string()) for each in arrays], [f"c{at}" for at in range(len(own))])


def _hash_rows(side: Side, columns: Sequence[str]) -> Hashes:
    """A row that has nothing in these columns gets 0."""
    parts, listed = [np.zeros(0, np.uint64)], ", ".join(f"c{at}" for at in range(len(columns)))
    for rows in text_rows(side, columns):
        sql = f"SELECT if(coalesce({listed}) IS NULL, 0, hash({listed}))::UBIGINT FROM input"
        parts.append(duck.query(sql, rows, side.name)[0].to_numpy())
        side.inputs[0].options.progress(f"Looking for repeats in {side.name}", sum(map(len, parts)), None)
    return np.concatenate(parts)


def _count_repeats(hashes: Hashes, distance: int = 1) -> int:
    """With a distance of 2, counts the rows that are there for the third time or more."""
    ordered = np.sort(hashes[hashes != 0])
    return int(np.count_nonzero(ordered[distance:] == ordered[:-distance]))


def _place(side: Side, row: int) -> str:
    for source in side.inputs:
        row_count = sum(map(len, source.raw_batches(source.columns[:1])))
        if row < row_count:
            return f"{source.name}, {source.locate(row)}"
        row -= row_count
    return side.name


def _drop(side: Side, reason: str, is_dropped: Mask) -> None:
    kept = np.ones(len(is_dropped), np.bool_) if side.kept is None else side.kept
    if count := int(np.count_nonzero(is_dropped & kept)):
        side.screened_out[reason], side.kept = count, kept & ~is_dropped


def _require_one_row_per_user(side: Side) -> None:
    repeat_counts = {
        column: _count_repeats(_hash_rows(side, [column])) for column in side.columns if names.is_user_id(column)
    }
    # A column that is only called id may be that of the row, and then says nothing about users.
    if any(not count and names.words(column) != ["id"] for column, count in repeat_counts.items()):
        return
    if repeated := [column for column, count in repeat_counts.items() if count]:
        raise InputError(
            f"{repeat_counts[repeated[0]]:,} rows of {side.name} repeat an earlier row's {repeated[0]}. To add up each "
            f"user's rows, say {' or '.join(f'--unit {column}' for column in repeated)}; to count each row as a user, "
            f"say --unit {NO_COLUMN}."
        )


def _feels_repeats(metric: exp.Expr) -> bool:
    def is_unmoved(call: exp.Expr) -> bool:
        whole = call.parent if isinstance(call.parent, exp.Filter) else call
        is_any = isinstance(whole.parent, exp.GT) and whole.parent.expression.sql() == "0"
        if isinstance(call, exp.Count | exp.CountIf):
            return is_any or isinstance(call.this, exp.Distinct)
        return isinstance(call, exp.Min | exp.Max | exp.LogicalOr | exp.LogicalAnd)

    return not all(map(is_unmoved, metric.find_all(exp.AggFunc)))


def _is_large(roles: Roles) -> bool:
    """Too large to read whole on every run, only in order to ask."""
    first = roles.events.inputs[0]
    if not isinstance(first, TableInput):
        size_bytes = sum(each.size_bytes * each.compression for each in roles.events.inputs)
        return not roles.has_one_input and size_bytes > _MAX_SCREENED_EVENT_BYTES
    if not roles.has_one_input or not first.table.group_id:
        return not roles.has_one_input
    user_count = first.snapshot.group_by_id(first.table.group_id).dictionary_length
    return int(first.snapshot.rowsets(first.table)["rows"].sum()) > _MAX_ROWS_PER_USER * user_count


def _may_be_mistakes(roles: Roles, hashes: Hashes, repeat_count: int, further_row_count: int) -> bool:
    """`further_row_count` is of rows that are not their user's first."""
    if any(map(names.is_event_id, roles.events.columns)):
        return True
    if roles.has_one_input:
        return 2 * repeat_count >= further_row_count or repeat_count > _CHANCE_REPEATS * len(hashes)
    # Events that are alike by chance also come in threes. Those of a file that was saved twice do not.
    return repeat_count >= max(_DOUBLED_ROWS, _DOUBLED_SHARE * len(hashes)) and not _count_repeats(hashes, 2)


def _screen_repeats(roles: Roles, choice: str | None, further_row_count: int) -> None:
    side = roles.events
    hashes = _hash_rows(side, side.columns)
    if not (repeat_count := _count_repeats(hashes)):
        return
    if choice is None and not _may_be_mistakes(roles, hashes, repeat_count, further_row_count):
        return
    is_repeat = np.ones(len(hashes), np.bool_)
    is_repeat[np.unique(hashes, return_index=True)[1]] = False
    if choice is None:
        raise InputError(
            f"{repeat_count:,} of {len(hashes):,} rows are the same as an earlier one in every column; the first is "
            f"{_place(side, int(is_repeat.argmax()))}. If they were saved twice, say --repeats drop; if each is an "
            "event of its own, say --repeats keep."
        )
    _drop(side, "exact_repeat", is_repeat)


def _blank_rows(side: Side, figures: list[str]) -> Mask | None:
    """None if there is none, which the first column mostly shows."""
    is_blank = None
    for columns in filter(None, (figures[:1], figures[1:])):
        parts = [np.zeros(0, np.bool_)]
        for rows in text_rows(side, columns):
            nulls = [types.as_mask(spellings.tidy(types.one_array(each)).is_null()) for each in rows.columns]
            parts.append(np.logical_and.reduce(nulls))
        is_blank = np.concatenate(parts) if is_blank is None else is_blank & np.concatenate(parts)
        if not is_blank.any():
            return None
    return is_blank


def _screen_blank_rows(roles: Roles, options: ABOptions, numeric: list[str]) -> None:
    side, trees = roles.events, roles.metrics.values()
    figures = list(dict.fromkeys([*(column for tree in trees for column in column_names(tree)), *numeric]))
    if options.blank_rows is None and options.metrics:
        # A metric of the only figure, or one that looks at whether there is any, says what a blank is.
        has_meaning = any(tree.find(exp.Count, exp.Is, exp.Coalesce) for tree in trees)
        if has_meaning or len(figures) < 2:
            return
    if (is_blank := _blank_rows(side, figures)) is None:
        return
    share, count = is_blank.mean(), np.count_nonzero(is_blank)
    if options.blank_rows or share <= _MOST_MISSING:
        _drop(side, "no_figures", is_blank)
    elif share >= _LEAST_IDLE:
        roles.guesses.append(f"the {count:,} rows without any figure: 0")
    else:
        raise InputError(
            f"{count:,} of {len(is_blank):,} rows have no figure at all; the first is "
            f"{_place(side, int(is_blank.argmax()))}. If their figures are 0, say --blank-rows zero; if they are not "
            "known, say --blank-rows missing."
        )


def screen(roles: Roles, options: ABOptions, numeric: list[str]) -> None:
    """`numeric` has the events' columns that hold figures."""
    side, is_large = roles.events, _is_large(roles)
    if not side.unit and options.unit is None:
        _require_one_row_per_user(side)
    further_row_count = 0
    if roles.has_one_input and side.unit and not is_large:
        further_row_count = _count_repeats(_hash_rows(side, side.unit))
    may_repeat = further_row_count > 0 if roles.has_one_input else not (is_large or roles.design)
    is_open = options.repeats is None and may_repeat and any(map(_feels_repeats, roles.metrics.values()))
    if is_open or options.repeats == "drop":
        _screen_repeats(roles, options.repeats, further_row_count)
    has_row_per_user = roles.has_one_input and not is_large and further_row_count <= side.screened_out.total()
    if options.blank_rows == "missing" or (options.blank_rows is None and has_row_per_user):
        _screen_blank_rows(roles, options, numeric)
