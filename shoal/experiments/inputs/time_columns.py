"""Finds the columns that say when users were assigned and when events happened.

Times decide who and what is counted, so a column is taken unasked only if nothing speaks against it.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from shoal.editlog.errors import InputError
from shoal.experiments.inputs import name_hints
from shoal.experiments.inputs.name_hints import TimeKind
from shoal.experiments.inputs.sides import Roles, Side
from shoal.experiments.spec.metric_planner import needs_times
from shoal.experiments.spec.options import NO_COLUMN, ABOptions
from shoal.ingest.inference import text_formats
from shoal.ingest.inference.epoch_units import scale_for
from shoal.ingest.inference.text_formats import Want
from shoal.storage.order.user_rows import EARLIEST
from shoal.types import dtypes
from shoal.types.identifiers import find_column, fold_header, match_column

_SAMPLE_ROWS = 1000
_LEAST_TIME_NUMBER = 19_000_101  # as yyyymmdd. Smaller numbers may as well be amounts.
_MOST_UNTIMED = 0.1  # of the rows. A column with more gaps is of something that only some users did.


def _sample(side: Side, columns: list[str]) -> dict[str, pa.Array]:
    first = side.inputs[0]
    own = {column: name for column in columns if (name := first.own_name(column))}
    batch = next(first.raw_batches(list(own.values())), None) if own else None
    if batch is None:
        return {}
    return {
        column: text_formats.tidy(batch.column(name)[:_SAMPLE_ROWS].cast(pa.string())) for column, name in own.items()
    }


def _dated_columns(side: Side, free: list[str]) -> list[str]:
    found = [column for column in free if any(each.is_time for each in side.likely_types(column))]
    if found or side.inputs[0].is_text:
        return found
    # A frame that was read from CSV often has its dates as text.
    for column, values in _sample(side, list(filter(side.inputs[0].holds_text, free))).items():
        if 2 * max(each.matches(values).true_count for each in text_formats.TIMES) > len(values) - values.null_count:
            found.append(column)
    return found


def numbered_columns(side: Side, free: list[str]) -> list[str]:
    """Returns the columns that are named like times, and hold numbers such as 20260302 or seconds since 1970."""
    found = []
    for column, values in _sample(side, list(filter(name_hints.is_time, free))).items():
        if (numbers := text_formats.POINT.try_parse(values)) is not None and numbers.null_count < len(numbers):
            least, most = pc.min_max(numbers).as_py().values()
            if least >= _LEAST_TIME_NUMBER and scale_for(least) is not None and scale_for(least) == scale_for(most):
                found.append(column)
    return found


def _of_happening(side: Side, columns: list[str]) -> list[str]:
    """Leaves out what an export has only for its own bookkeeping."""
    if find_column("event_params", side.columns) and (exact := find_column("event_timestamp", columns)):
        return [exact]  # GA4, whose event_date is the same moment, less exactly
    happening = [column for column in columns if not name_hints.is_of_delivery(column)]
    return happening if [name_hints.time_kind(column) for column in happening] == [TimeKind.NEUTRAL] else columns


def _without_own_dates(side: Side, columns: list[str]) -> list[str]:
    """A date beside the time that it was cut from, as in folders by day, says nothing more."""
    if len(columns) != 2 or len(sample := _sample(side, columns)) != 2:
        return columns
    for time, day in (columns, columns[::-1]):
        is_cut = pc.all(pc.equal(pc.utf8_slice_codeunits(sample[time], 0, 10), sample[day]), skip_nulls=False).as_py()
        if is_cut and side.likely_types(time) == {dtypes.DATETIME} and name_hints.time_kind(day) is TimeKind.NEUTRAL:
            return [time]
    return columns


def _candidates(roles: Roles, side: Side) -> tuple[list[str], list[str]]:
    """The columns of dates and times, or failing that those of numbers that stand for them."""
    taken = {*side.unit, *([roles.group, roles.experiment] if side is roles.assignments else [])}
    free = [column for column in side.columns if column not in taken]
    if dated := _dated_columns(side, free):
        return _without_own_dates(side, _of_happening(side, dated)), []
    return [], _of_happening(side, numbered_columns(side, free))


def _assigned_option(value: str) -> str:
    return f"--assigned-at {value}"


def _only(side: Side, columns: list[str], option: Callable[[str], str]) -> str | None:
    if len(columns) > 1:
        raise InputError(
            f"{side.name} has several date or time columns: {', '.join(columns)}. "
            f"Say which to use: {option('COL')}, or {option(NO_COLUMN)}."
        )
    return columns[0] if columns else None


def _of_kinds(columns: list[str], *kinds: TimeKind) -> list[str]:
    return [column for column in columns if name_hints.time_kind(column) in kinds]


def _guess_assigned_at(side: Side, columns: list[str]) -> str | None:
    likely = _of_kinds(columns, TimeKind.ASSIGNMENT) or _of_kinds(columns, TimeKind.NEUTRAL, TimeKind.UNKNOWN)
    return _only(side, likely, _assigned_option)


def _guess_event_time(roles: Roles, side: Side, columns: list[str]) -> str | None:
    likely = [column for column in columns if name_hints.time_kind(column) not in (TimeKind.PERSON, TimeKind.SIGN_UP)]
    if roles.has_one_input and roles.assigned_at:
        others = [column for column in likely if column != roles.assigned_at]
        is_log = [name_hints.time_kind(column) for column in others] == [TimeKind.NEUTRAL]
        likely = others if is_log else [roles.assigned_at, *others]
    return _only(side, likely, partial(roles.time_option, side))


def _ask_for_time(having: str, side: Side, unlikely: list[str], option: Callable[[str], str]) -> InputError:
    lack = f"{side.name} has none"
    if unlikely:
        lack = f"{side.name} has only {', '.join(unlikely)}, which may be the time of something else"
    return InputError(
        f"The {having} and {lack}, so earlier events cannot be told apart. Name the column with "
        f"{option(unlikely[0] if len(unlikely) == 1 else 'COL')}, or count every event with {option(NO_COLUMN)}."
    )


def _suspects(side: Side) -> list[str]:
    return [column for column in side.columns if name_hints.is_time(column) and column not in side.wants]


def _require_both_or_neither(roles: Roles, events: Side, unlikely: tuple[list[str], list[str]]) -> None:
    assigned, option = roles.assignments, partial(roles.time_option, events)
    if events.time and not roles.assigned_at and assigned.has_rows():
        raise _ask_for_time(f"events have times ({events.time})", assigned, unlikely[0], _assigned_option)
    if roles.assigned_at and not events.time and events.has_rows():
        raise _ask_for_time(f"assignments have times ({roles.assigned_at})", events, unlikely[1], option)
    if not roles.assigned_at and _suspects(assigned) and _suspects(events) and events.has_rows():
        raise InputError(
            f"The columns {_suspects(assigned)[0]} and {_suspects(events)[0]} are named like times, but may not say "
            "when users were assigned and events happened. To use them, name them with --assigned-at and --event-time; "
            f"to count every event, say --assigned-at {NO_COLUMN}."
        )


def _take(roles: Roles, side: Side, guess: str | None, part: str) -> str | None:
    if guess is None:
        return None
    roles.guesses.append(f"{part}: {guess}")
    if not any(each.is_time for each in side.likely_types(guess)):
        for each in side.inputs:
            each.survey({guess: Want.TIME})
        side.wants[guess] = Want.TIME
    return side.need(guess)


def _given(side: Side, name: str) -> str | None:
    return None if fold_header(name) == NO_COLUMN else side.need(name)


def given_event_times(roles: Roles, options: ABOptions) -> dict[Side, str | None]:
    """One name for several sources is for those that have such a column."""
    name = options.event_time
    if not isinstance(name, str):
        return {side: options.event_time_of(side.label) for side in roles.sources}
    having = [side for side in roles.sources if fold_header(name) == NO_COLUMN or match_column(name, side.columns)]
    return {side: name if side in having or not having else None for side in roles.sources}


def _find_event_time(roles: Roles, events: Side, candidates: list[str], options: ABOptions, is_waived: bool) -> None:
    has_dates = (options.first_day, options.last_day) != (None, None)
    is_ordered = roles.triggers or any(map(needs_times, roles.metrics.values()))
    is_needed = roles.assigned_at or has_dates or options.by_day or roles.design or roles.is_dated or is_ordered
    part = f"time of {events.label}" if len(roles.sources) > 1 else "event time"
    if is_needed or not (is_waived or roles.has_one_input):
        events.time = _take(roles, events, _guess_event_time(roles, events, candidates), part)
    elif options.has_page and len(candidates) == 1 and _of_kinds(candidates, TimeKind.NEUTRAL):
        events.time = _take(roles, events, candidates[0], part)


def find_times(roles: Roles, options: ABOptions) -> None:
    assigned, given = roles.assignments, given_event_times(roles, options)
    assigned_at = options.assigned_at or (NO_COLUMN if roles.design else None)
    ours = ([], []) if assigned_at else _candidates(roles, assigned)
    theirs = {side: ([], []) if given[side] else _candidates(roles, side) for side in roles.sources}
    # Numbers are taken for times only where there is something to compare them with.
    has_theirs = any(given[side] or any(theirs[side]) for side in roles.sources)
    has_both = (assigned_at or any(ours)) and has_theirs and bool(assigned.unit)
    of_assignments, *of_sources = (
        dated or (numbered if has_both else []) for dated, numbered in (ours, *theirs.values())
    )

    if assigned_at:
        roles.assigned_at = _given(assigned, assigned_at)
    else:
        roles.assigned_at = _take(roles, assigned, _guess_assigned_at(assigned, of_assignments), "assigned at")
        if roles.assigned_at is None and (signing_up := _of_kinds(ours[0], TimeKind.SIGN_UP)):
            roles.signed_up_at = assigned.need(signing_up[0], Want.TIME)
    for (events, name), candidates in zip(given.items(), of_sources, strict=True):
        is_waived = NO_COLUMN in (fold_header(assigned_at or ""), fold_header(name or ""))
        if name:
            events.time = _given(events, name)
        else:
            _find_event_time(roles, events, candidates, options, is_waived)
        if roles.is_dated and name is None and events.time is None:
            raise InputError(
                f"The experiments have dates and {events.name} has no times. Name the column with "
                f"{roles.time_option(events, 'COL')}, or count every event with {roles.time_option(events, NO_COLUMN)}."
            )
        # Where assignments have no times, users count from their experiment's start.
        if not (roles.design or is_waived or roles.has_one_input or (roles.span.start > EARLIEST and events.time)):
            _require_both_or_neither(roles, events, (of_assignments, candidates))
    if roles.design and assigned is roles.events:
        roles.assigned_at = roles.assigned_at or assigned.time


def ask_if_assignment(column: str) -> str:
    return f"If it is when users were assigned, say --assigned-at {column}; if not, --assigned-at {NO_COLUMN}."


def confirm_times(roles: Roles, options: ABOptions, assignments: Counter[str], sources: Sequence[Counter[str]]) -> None:
    """After a run, asks about a guess that turned out to matter in a way that its name does not vouch for."""
    if roles.assigned_at and options.assigned_at is None and not roles.design:
        kind = name_hints.time_kind(roles.assigned_at)
        untimed = assignments["null_time"]
        remedy = ask_if_assignment(roles.assigned_at)
        is_strict = kind is TimeKind.UNKNOWN or (roles.has_one_input and not assignments["repeated"])
        if kind is not TimeKind.ASSIGNMENT and untimed > (0 if is_strict else _MOST_UNTIMED * assignments.total()):
            raise InputError(f"{roles.assigned_at} is empty in {untimed:,} rows, which would be left out. {remedy}")
    has_dates = (options.first_day, options.last_day) != (None, None) or roles.is_dated
    is_vouched = roles.assigned_at or has_dates or roles.design
    for (side, given), events in zip(given_event_times(roles, options).items(), sources, strict=True):
        if not side.time or given is not None or not events["null_time"] or side.time == roles.assigned_at:
            continue
        is_sparse = events["null_time"] > _MOST_UNTIMED * events.total()
        is_doubtful = roles.has_one_input or name_hints.time_kind(side.time) is not TimeKind.NEUTRAL
        if not is_vouched or (is_sparse and is_doubtful):
            raise InputError(
                f"{side.time} is empty in {events['null_time']:,} events, which would not count. To leave them out, "
                f"say {roles.time_option(side, side.time)}; to count every event, {roles.time_option(side, NO_COLUMN)}."
            )
    is_log = (
        roles.has_one_input
        and assignments["null_group"] + assignments["null_experiment"] > 0
        and bool(roles.assignments.unit)
    )
    if is_log and not roles.assigned_at and options.assigned_at is None and (suspects := _suspects(roles.events)):
        raise InputError(
            f"Some rows assign users and others are events, which may have come earlier. If {suspects[0]} says when, "
            f"name it with --assigned-at and --event-time; to count every event, say --assigned-at {NO_COLUMN}."
        )
