"""Looks at whole rows before a run, for what has two readings: repeated users or rows, and rows without figures."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from sqlglot import exp

from shoal.editlog.errors import InputError
from shoal.experiments.inputs import name_hints
from shoal.experiments.inputs.sides import Roles, Side
from shoal.experiments.spec.options import NO_COLUMN, ABOptions
from shoal.experiments.spec.parsing import ACTIVE_DAYS, FUNNEL, RATIO, TIME_TO_FIRST, calls, is_call
from shoal.experiments.stats.inference import CHECK_LEVEL, sample_ratio_p
from shoal.expressions import duckdb_pool
from shoal.expressions.nodes import column_names
from shoal.ingest.inference import text_formats
from shoal.ingest.inference.text_formats import Want
from shoal.ingest.sources.arrow import TableInput
from shoal.ingest.sources.base import Target, settle_types
from shoal.storage.key_models import number_rows
from shoal.types import arrow, dtypes

Mask = NDArray[np.bool_]
Hashes = NDArray[np.uint64]

_MAX_ROWS_PER_USER = 4  # of a table that is read whole for this; one with more is a log, and was loaded once
_MIN_CLUSTER_COUNT, _SAMPLE_BATCH_COUNT = 10, 8
_UNEVEN_TOTALS = 1.05
_CHANCE_REPEATS = 0.01  # of a log's rows, which may be alike because its clock is coarse
_DOUBLED_SHARE, _DOUBLED_ROWS = 0.1, 20
_THRICE_SHARE = 0.02  # of repeats. Chance makes at least three times as many come in threes.
_BEYOND_CHANCE = 10  # Repeats are suspect at this many times the number that chance would give.
_UNMOVED_BY_REPEATS = ("min", "max", "first", "last", "bool_or", "bool_and", "ndv", FUNNEL, TIME_TO_FIRST, ACTIVE_DAYS)
_MOST_MISSING, _LEAST_IDLE = 0.25, 0.5  # of all rows: few blank ones are gaps in the data, and most are idle users


def text_rows(side: Side, columns: Sequence[str]) -> Iterator[pa.Table]:
    """Yields the columns as the text that was written, named c0, c1 and so on."""
    for source in side.inputs:
        own = [source.own_name(column) for column in columns]
        for batch in source.raw_batches([name for name in own if name] or source.columns[:1]):
            arrays = [batch.column(name) if name else pa.nulls(len(batch)) for name in own]
            yield pa.table([each.cast(pa.string()) for each in arrays], [f"c{at}" for at in range(len(own))])


def _comparable_rows(side: Side, columns: Sequence[str]) -> Iterator[pa.Table]:
    """Files of different formats write one value differently, so theirs are converted first."""
    if len({source.is_text for source in side.inputs}) == 1:
        yield from text_rows(side, columns)
        return
    wants = {column: side.wants.get(column, Want.ANY) for column in columns}
    for source in side.inputs:
        source.survey(wants)
    targets = [Target(*each) for each in settle_types(side.inputs, columns, wants).items()]
    for batch in (batch for source in side.inputs for batch in source.read(targets)):
        yield pa.table([each.cast(pa.string()) for each in batch.columns], [f"c{at}" for at in range(len(columns))])


def _hash_rows(side: Side, columns: Sequence[str]) -> Hashes:
    """A row that has nothing in these columns gets 0."""
    batches = _comparable_rows(side, columns)
    first_two = list(islice(batches, 2))
    if len(first_two) == 1 and len(rows := first_two[0]):  # Numbering them spares a short run the start of DuckDB.
        arrays = list(map(arrow.one_array, rows.columns))
        is_blank = arrow.as_mask(pc.coalesce(*arrays).is_null())
        return np.where(is_blank, 0, number_rows(arrays)[0] + 1).astype(np.uint64)
    parts = [np.zeros(0, np.uint64)]
    listed = ", ".join(f"c{at}" for at in range(len(columns)))
    row_count = 0
    for rows in chain(first_two, batches):
        sql = f"SELECT if(coalesce({listed}) IS NULL, 0, hash({listed}))::UBIGINT FROM input"
        parts.append(duckdb_pool.query(sql, rows, side.name)[0].to_numpy())
        row_count += len(rows)
        side.inputs[0].options.progress(f"Looking for repeats in {side.name}", row_count, None)
    return np.concatenate(parts)


def _count_repeats(hashes: Hashes, distance: int = 1) -> int:
    """Counts the rows that repeat an earlier one. With a distance of 2, only a third or later appearance counts."""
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


def _clusters(side: Side, group: str) -> Iterator[str]:
    """Columns with many values that repeat and each keep to one group, as a unit's do, whatever they are called."""
    columns = [
        column
        for column in side.columns
        if column not in side.wants and (name_hints.is_code(column) or dtypes.STRING in side.likely_types(column))
    ]
    if not columns or not (batches := list(islice(text_rows(side, [group, *columns]), _SAMPLE_BATCH_COUNT))):
        return
    sample = pa.concat_tables(batches)
    for at, column in enumerate(columns, 1):
        pairs = sample.select([0, at]).drop_null()
        value_count = pc.count_distinct(pairs[1]).as_py()
        is_repeated = _MIN_CLUSTER_COUNT <= value_count <= (1 - _DOUBLED_SHARE) * len(pairs)
        is_mixed = pc.count_distinct(pairs[0]).as_py() > 1
        if is_repeated and is_mixed and len(pairs.group_by(pairs.column_names).aggregate([])) == value_count:
            yield column


def _require_one_row_per_user(side: Side, group: str) -> None:
    ids = [column for column in side.columns if name_hints.is_user_id(column)] or _clusters(side, group)
    repeat_counts = {column: _count_repeats(_hash_rows(side, [column])) for column in ids}
    # A column that is only called id may be that of the row, and then says nothing about users.
    if any(not count and name_hints.words(column) != ["id"] for column, count in repeat_counts.items()):
        return
    if repeated := [column for column, count in repeat_counts.items() if count]:
        raise InputError(
            f"{repeat_counts[repeated[0]]:,} rows of {side.name} repeat an earlier row's {repeated[0]}. To add up each "
            f"user's rows, say {' or '.join(f'--unit {column}' for column in repeated)}; to count each row as a user, "
            f"say --unit {NO_COLUMN}."
        )


def _require_like_totals(roles: Roles, numeric: list[str]) -> None:
    """Where a row is the total of many users, as of a day, the group that has more of them has more of everything."""
    side = roles.events
    heads = next(filter(name_hints.is_head_count, numeric), None)
    sums = [
        name
        for name, tree in roles.metrics.items()
        if heads not in column_names(tree)
        and calls(tree, "sum", "avg")
        and not (calls(tree, RATIO) or tree.find(exp.Div))
    ]
    if heads is None or not sums:
        return
    targets = [Target(str(roles.group), dtypes.STRING), Target(heads, dtypes.DOUBLE)]
    rows = pa.Table.from_batches([batch for source in side.inputs for batch in source.read(targets)]).drop_null()
    means = rows.group_by(targets[0].name).aggregate([(heads, "mean")])[-1].to_numpy()
    if len(means) and means.max() > _UNEVEN_TOTALS * means.min():
        [column, *_] = column_names(roles.metrics[sums[0]]) or ["COL"]
        raise InputError(
            f"The rows of {side.name} look like totals, of more {heads} in one group than in another, so {sums[0]} "
            f"would compare the groups' sizes. Write ratio(sum({column}), sum({heads})); or, to compare the rows as "
            f"they are, say --unit {NO_COLUMN}."
        )


def _feels_repeats(metric: exp.Expr, side: Side) -> bool:
    def is_unmoved(call: exp.Expr) -> bool:
        whole = call.parent if isinstance(call.parent, exp.Filter) else call
        is_any = isinstance(whole.parent, exp.GT) and whole.parent.expression.sql() == "0"
        if is_call(call, "count", "count_if"):
            return is_any or any(isinstance(each, exp.Distinct) for each in call.expressions)
        return is_call(call, *_UNMOVED_BY_REPEATS)

    def is_of_side(call: exp.Expr) -> bool:
        whole = call.parent if isinstance(call.parent, exp.Filter) else call
        return all(column.table in ("", side.label) for column in whole.find_all(exp.Column))

    return not all(map(is_unmoved, filter(is_of_side, metric.find_all(exp.AggFunc))))


def _feels_blanks(metric: exp.Expr) -> bool:
    """Whether blank values change a metric. An average leaves them out anyway, and `coalesce` says what they are."""
    uses = [*calls(metric, "sum", "count", "count_if"), *metric.find_all(exp.Predicate)]
    return any(not calls(each, "coalesce", "ifnull", "nvl") for each in uses)


def _is_large(roles: Roles, side: Side) -> bool:
    """Whether the input is too large to read whole on every run, only in order to ask a question."""
    first = side.inputs[0]
    if not isinstance(first, TableInput):
        return not roles.has_one_input and (first.is_table or side.is_large)
    if not roles.has_one_input or not first.table.group_id:
        return not roles.has_one_input
    user_count = first.snapshot.group_by_id(first.table.group_id).dictionary_length
    return int(first.snapshot.row_counts(first.snapshot.rowsets(first.table)).sum()) > _MAX_ROWS_PER_USER * user_count


def _repeats_by_chance(side: Side) -> float:
    """Returns how many repeated rows to expect if all users drew their events from one distribution."""
    others = [column for column in side.columns if column not in side.unit]
    if not others:
        return np.inf
    by_user, by_value = (np.unique(_hash_rows(side, each), return_counts=True)[1] for each in (side.unit, others))
    return float(by_user @ (by_user - 1) / 2 * ((by_value / by_value.sum()) ** 2).sum())


def _may_be_mistakes(roles: Roles, side: Side, hashes: Hashes, repeat_count: int, further_row_count: int) -> bool:
    """Whether the repeated rows may be mistakes.

    `further_row_count` counts the rows that are not their user's first.
    """
    if any(map(name_hints.is_event_id, side.columns)):
        return True
    if roles.has_one_input and 2 * repeat_count >= further_row_count:
        return True
    if repeat_count <= _CHANCE_REPEATS * len(hashes) or (repeat_count < _DOUBLED_ROWS and not roles.has_one_input):
        return False
    # Events that are alike by chance also come in threes. Those of a file that was saved twice do not.
    is_doubled = (
        repeat_count >= _DOUBLED_SHARE * len(hashes) and _count_repeats(hashes, 2) <= _THRICE_SHARE * repeat_count
    )
    return is_doubled or repeat_count > _BEYOND_CHANCE * _repeats_by_chance(side)


def _screen_repeats(roles: Roles, side: Side, choice: str | None, further_row_count: int) -> None:
    columns = side.columns
    if any(map(name_hints.is_event_id, columns)):  # an event that was sent again arrived at another time
        columns = [
            each
            for each in columns
            if each in side.wants or not (name_hints.is_of_delivery(each) and name_hints.is_time(each))
        ]
    hashes = _hash_rows(side, columns)
    if not (repeat_count := _count_repeats(hashes)):
        return
    if choice is None and not _may_be_mistakes(roles, side, hashes, repeat_count, further_row_count):
        return
    is_repeat = np.ones(len(hashes), np.bool_)
    is_repeat[np.unique(hashes, return_index=True)[1]] = False
    if choice is None:
        raise InputError(
            f"{repeat_count:,} of {len(hashes):,} rows are the same as an earlier one; the first is "
            f"{_place(side, int(is_repeat.argmax()))}. If they were saved twice, say --repeats drop; if each is an "
            "event of its own, say --repeats keep."
        )
    _drop(side, "exact_repeat", is_repeat)


def _blank_rows(side: Side, figures: list[str]) -> Mask | None:
    """Marks the rows that have no figures.

    Returns None if there is no such row, which the first column mostly shows.
    """
    is_blank = None
    for columns in filter(None, (figures[:1], figures[1:])):
        parts = [np.zeros(0, np.bool_)]
        for rows in text_rows(side, columns):
            nulls = [arrow.as_mask(text_formats.tidy(arrow.one_array(each)).is_null()) for each in rows.columns]
            parts.append(np.logical_and.reduce(nulls))
        is_blank = np.concatenate(parts) if is_blank is None else is_blank & np.concatenate(parts)
        if not is_blank.any():
            return None
    return is_blank


def _writes_zeros(side: Side, figures: list[str]) -> bool:
    """Whether the file writes zeros out, in which case a blank is not its way to say 0."""
    for rows in text_rows(side, figures):
        zeros = [
            arrow.as_mask(pc.match_substring_regex(arrow.one_array(each), r"^\s*0([.,]0*)?\s*$"))
            for each in rows.columns
        ]
        if np.logical_or.reduce(zeros).any():
            return True
    return False


def _is_one_sided(roles: Roles, is_blank: Mask) -> bool:
    _, groups = np.unique(_hash_rows(roles.events, [str(roles.group)]), return_inverse=True)
    p = sample_ratio_p(np.bincount(groups, is_blank).tolist(), np.bincount(groups).tolist())
    return p is not None and p < CHECK_LEVEL


def _screen_blank_rows(roles: Roles, options: ABOptions, numeric: list[str]) -> None:
    side, trees = roles.events, roles.metrics.values()
    figures = list(dict.fromkeys([*(column for tree in trees for column in column_names(tree)), *numeric]))
    has_ids = any(map(name_hints.is_user_id, side.columns))
    are_days = not has_ids and (roles.assigned_at is not None or any(map(name_hints.is_of_calendar, side.columns)))
    if options.blank_rows is None and not any(map(_feels_blanks, trees)):
        return
    if (is_blank := _blank_rows(side, figures)) is None:
        return
    # A user's only figure is blank if they did nothing, and its sum skips blanks, as in SQL.
    is_only_figure = len(figures) < 2 and not are_days
    if options.blank_rows is None and is_only_figure and (options.metrics or not _writes_zeros(side, figures)):
        return
    share = is_blank.mean()
    count = np.count_nonzero(is_blank)
    if options.blank_rows is None and share >= _LEAST_IDLE:
        roles.guesses.append(f"the {count:,} rows without any figure: 0")
        return
    if options.blank_rows is None:
        is_missing = share <= _MOST_MISSING and (are_days or _writes_zeros(side, figures))
        if not is_missing or _is_one_sided(roles, is_blank):
            raise InputError(
                f"{count:,} of {len(is_blank):,} rows have no figure at all; the first is "
                f"{_place(side, int(is_blank.argmax()))}. If their figures are 0, say --blank-rows zero; if they are "
                "not known, say --blank-rows missing."
            )
        roles.guesses.append(f"the {count:,} rows without any figure: missing")
    _drop(side, "no_figures", is_blank)


def screen(roles: Roles, options: ABOptions, numeric: list[str]) -> None:
    """Looks for signs that the rows would be misread. `numeric` names the events' columns that hold figures."""
    side, is_large = roles.events, _is_large(roles, roles.events)
    if options.blank_rows == "missing" and not roles.has_one_input:
        raise InputError(
            "--blank-rows missing is for a single input with a row for each user. To narrow these, use --users."
        )
    if not side.unit and options.unit is None:
        _require_one_row_per_user(side, str(roles.group))
        if options.metrics or options.primary:
            _require_like_totals(roles, numeric)
    further_row_count = 0
    if roles.has_one_input and side.unit and not is_large:
        further_row_count = _count_repeats(_hash_rows(side, side.unit))
    for source in roles.sources:
        may_repeat = further_row_count > 0 if roles.has_one_input else not (_is_large(roles, source) or roles.design)
        is_open = (
            options.repeats is None and may_repeat and any(_feels_repeats(m, source) for m in roles.metrics.values())
        )
        if is_open or options.repeats == "drop":
            _screen_repeats(roles, source, options.repeats, further_row_count)
    has_row_per_user = roles.has_one_input and not is_large and further_row_count <= side.screened_out.total()
    if options.blank_rows == "missing" or (options.blank_rows is None and has_row_per_user):
        _screen_blank_rows(roles, options, numeric)
