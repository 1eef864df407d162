"""Finds out which column plays which part. What is guessed is said, and what is unclear is asked."""

from collections.abc import Callable, Container, Mapping
from itertools import product
from operator import methodcaller

import pyarrow as pa
from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.editlog.errors import InputError
from shoal.experiments.assignment.experiment_file import Experiment
from shoal.experiments.inputs import name_hints, tracker_exports
from shoal.experiments.inputs.screening import screen
from shoal.experiments.inputs.sides import Roles, Side
from shoal.experiments.inputs.time_columns import find_times, given_event_times, numbered_columns
from shoal.experiments.spec.metric_planner import parse_metrics
from shoal.experiments.spec.option_values import as_names
from shoal.experiments.spec.options import NO_COLUMN, ABOptions, for_experiment
from shoal.experiments.spec.parsing import parse_option, parse_over_events
from shoal.expressions.nodes import column_names
from shoal.ingest.inference.text_formats import Want
from shoal.ingest.sources.arrow import FrameInput
from shoal.ingest.sources.base import Input, SurveyCutShortError
from shoal.scheduling.threads import run_fragments
from shoal.types import dtypes
from shoal.types.identifiers import find_column, fold_header, match_column, require_column


def name_columns(
    assignments: list[Input] | None,
    sources: Mapping[str | None, list[Input]],
    users: list[Input] | None,
    options: ABOptions,
    design: tuple[Experiment, ...],
) -> Roles:
    """Gives the roles that follow from names. With a design there are no assignments, and with one input no sources."""
    named = [Side(inputs, label) for label, inputs in sources.items()]
    assigned = named[0] if assignments is None else Side(assignments)
    roles = Roles(assigned, named or [assigned], Side(users) if users else None, design)
    roles.dates = {name: own.dates for name, own in options.by_experiment.items()}
    if design:  # It may have others too, with which an interaction is looked for.
        asked = [each for each in design if each.name in (options.experiments or [each.name])]
        roles.dates = {each.name: each.dates.within(for_experiment(roles.dates, each.name)) for each in asked}
    roles.known_dates = {**{each.name: each.dates for each in design}, **roles.dates}
    for side in named:
        if side is not assigned:
            _pass_over_empty_files(roles, side, options)
    tracker_exports.add_fields(roles, options, roles.sides)
    _find_units(roles, options)
    if design and roles.users:
        roles.assignments = (assigned := roles.users)
        roles.users = None
    for name, text in options.types.items():
        holders = [side for side in roles.sides if match_column(name, side.columns)] or [assigned]
        for side in holders:
            side.wants[side.need(name)] = dtypes.from_option(text)
    roles.metric_texts = options.metrics or {}
    roles.metrics = parse_metrics(roles.metric_texts, roles.source_columns)
    roles.triggers = {text: parse_over_events(text, roles.source_columns, "--trigger") for text in options.triggers}
    if options.where is not None:
        _place_where(roles, options.where)
    event_times = given_event_times(roles, options)
    for side, given in ((assigned, options.assigned_at), *event_times.items()):
        if given is not None and fold_header(given) != NO_COLUMN:
            side.need(given, Want.TIME)
    for side, tree in product(roles.sources, [*roles.metrics.values(), *roles.triggers.values()]):
        side.need_expression(tree)
    _find_covariates(roles, options)
    _find_labels(roles, options)
    if options.name is not None and (roles.experiment or design):
        namer = f"column {roles.experiment}" if roles.experiment else "the experiment file"
        raise InputError(f"--name cannot be used, as {namer} names the experiments. To choose one, use --experiment.")
    return roles


def survey_columns(roles: Roles, options: ABOptions, *, threads: int, may_glance: bool) -> None:
    """Gives the roles that depend on values.

    With `may_glance`, large text inputs are not read twice, and reading them may raise `SurveyCutShortError`.
    """
    assigned, design, event_times = roles.assignments, roles.design, given_event_times(roles, options)
    for side in roles.sides:
        # Columns without a part are looked at only if one may yet be chosen as a time or a metric.
        is_searched = (side is assigned and options.assigned_at is None and not design) or (
            side in event_times and (event_times[side] is None or not options.metrics or roles.has_one_input)
        )
        used = side.wants if may_glance and options.metrics and not roles.has_one_input else None
        wants = (dict.fromkeys(side.columns, Want.ANY) if is_searched else {}) | side.wants
        list(run_fragments(methodcaller("survey", wants, used), side.inputs, threads))
    try:
        _settle_by_values(roles, options)
    except InputError:
        if any(each.was_cut_short for side in roles.sides for each in side.inputs):
            raise SurveyCutShortError from None  # The rows that were not looked at may answer the question.
        raise


def _settle_by_values(roles: Roles, options: ABOptions) -> None:
    """Decides what depends on the columns' types and values, once they have been surveyed."""
    find_times(roles, options)
    figures = _figure_columns(roles) if roles.has_one_input or not options.metrics else []
    if not options.metrics and len(roles.sources) > 1:
        raise InputError(f"With several sources, say what to measure: --metric 'events=count({roles.events.label}.*)'.")
    if not options.metrics:
        _choose_default_metrics(roles, figures)
    screen(roles, options, figures)
    if roles.assigned_at and not roles.assignments.inputs[0].is_table:  # A table is not read for this.
        tracker_exports.require_clear_exposures(roles)
    tracker_exports.leave_out_unflagged(roles)


def _pass_over_empty_files(roles: Roles, events: Side, options: ABOptions) -> None:
    roles.warnings += [f"{each.name} is empty." for each in events.inputs if not each.columns]
    if any(each.columns for each in events.inputs):
        events.inputs = [each for each in events.inputs if each.columns]
        return
    columns = {fold_header(name): pa.nulls(0) for name in tracker_exports.named_columns(roles, events, options)}
    events.inputs = [FrameInput(pa.table(columns), events.inputs[0].options, events.name)]


def _id_of_events(roles: Roles, events: Side, spellings: list[str]) -> str:
    """Of several sources, each may have the id under either of its names."""
    names = spellings[::-1] if len(roles.sources) > 1 else spellings[-1:]
    if known := next(filter(None, (match_column(name, events.columns) for name in names)), None):
        return known
    if len(spellings) > 1 and len(roles.sources) == 1:
        return spellings[-1]
    option = f"--event-unit {events.label}=COL" if len(roles.sources) > 1 else f"--unit {spellings[0]}=EVENT_COL"
    raise InputError(
        f"There is no column {spellings[-1]!r} in {events.name}. If the id has another name there, say {option}. "
        f"Its columns are: {', '.join(events.columns)}."
    )


def _find_units(roles: Roles, options: ABOptions) -> None:
    assigned, units = roles.assignments, options.unit_columns
    if not units and (len(roles.sides) > 1 or roles.design):
        raise InputError(
            "Say which column holds the user id: --unit COL, or --unit COL=EVENT_COL if the names differ. "
            f"{assigned.name} has: {', '.join(assigned.columns)}."
        )
    if options.switchback is not None and (roles.design or not units):
        raise InputError("--switchback needs assignments with a row for each period, and a --unit, such as a city.")
    if len(units) > 1 and roles.design:
        raise InputError("An experiment file assigns by the hash of one column. Give --unit once.")
    want = Want.KEY if len(units) == 1 else Want.LABEL  # a part of a unit may be an hour or a day
    spellings = [[unit] if find_column(unit, assigned.columns) else unit.split("=", 1) for unit in units]
    for side in dict.fromkeys([assigned, *roles.sources]):
        given = options.event_unit_of(side.label)
        if given and len(given) != len(units):
            raise InputError(f"Give --event-unit {side.label}=COL as many times as --unit.")
        if side is assigned:
            side.unit = [side.need(name, want) for name in given or [own[0] for own in spellings]]
        else:
            side.unit = [side.need(name, want) for name in given or [_id_of_events(roles, side, s) for s in spellings]]
    for own, column in zip(spellings, assigned.unit, strict=True):
        if roles.has_one_input and len(own) > 1 and match_column(own[1], assigned.columns) != column:
            raise InputError(f"With one input, the user id is one column. Say --unit {own[0]}, or give the events.")
    if (users := roles.users) is not None:
        given = as_names(options.users_unit)
        if given and len(given) != len(units):
            raise InputError("Give --users-unit as many times as --unit.")
        columns = given or [_id_of_users(roles, users, own, is_whole_id=len(units) == 1) for own in spellings]
        users.unit = [users.need(column, want) for column in columns]


def _id_of_users(roles: Roles, users: Side, spellings: list[str], *, is_whole_id: bool) -> str:
    if known := next(filter(None, (match_column(name, users.columns) for name in spellings)), None):
        return known
    likely = (
        users.columns
        if len(users.columns) == 1
        else [c for c in users.columns if fold_header(c) in ("id", "uid", "user_id")]
    )
    if len(likely) != 1 or not is_whole_id:
        raise InputError(f"Say which column of {users.name} holds the user id: --users-unit COL.")
    roles.guesses.append(f"user id in {users.name}: {likely[0]}")
    return likely[0]


def _named_like(side: Side, is_likely: Callable[[str], bool], taken: Container[str | None] = ()) -> list[str]:
    """Returns the columns with likely names. Where one thing has both a name and an id, only the name is kept."""
    found = {
        tuple(name_hints.words(column)): column for column in side.columns if is_likely(column) and column not in taken
    }
    return [
        column
        for words, column in found.items()
        if words[-1] not in ("id", "key") or (*words[:-1], "name") not in found
    ]


def _place_where(roles: Roles, text: str) -> None:
    """A condition on the users' columns alone narrows the list of users."""
    assigned, users = roles.assignments, roles.users
    where = " or ".join(side.name for side in (assigned, users) if side)
    tree = parse_option(text, assigned.columns + (users.columns if users else []), "--where", where)
    if tree.find(exp.AggFunc):
        raise InputError("--where looks at one assignment at a time, so it cannot hold an aggregate. Use a metric.")
    for part in list(tree.flatten()) if isinstance(tree, exp.And) else [tree]:
        if set(column_names(part)) <= set(assigned.columns):
            roles.where = exp.and_(*filter(None, [roles.where, part]))
            assigned.need_expression(part)
        elif users and set(column_names(part)) <= set(users.columns):
            roles.users_where = exp.and_(*filter(None, [roles.users_where, part]))
            users.need_expression(part)
        else:
            raise InputError("In --where, keep conditions on assignments and on --users apart, joined by AND.")


def _describing(roles: Roles, name: str) -> Side:
    """Returns the side that holds this column, which describes users."""
    if roles.users and not match_column(name, roles.assignments.columns) and match_column(name, roles.users.columns):
        return roles.users
    return roles.assignments


def _find_covariates(roles: Roles, options: ABOptions) -> None:
    sides = [side for side in (roles.assignments, roles.users) if side]
    columns = [column for side in sides for column in side.columns]
    where = " or ".join(side.name for side in sides)
    for metric, text in options.covariate_texts.items():
        named = [text]
        if text.strip().lower().startswith("ratio(") and not find_column(text, columns):
            parts = parse_option(text, columns, "--covariate", where, is_metric=True).expressions
            if len(parts) != 2 or not all(isinstance(part, exp.Column) for part in parts):
                raise InputError(f"--covariate is a column, or ratio(COLUMN, COLUMN); not {text}.")
            named = [part.name for part in parts]
        found = [require_column(name, columns, where, loosely=True) for name in named]
        roles.covariates[metric] = [(side := _describing(roles, name), side.need(name, Want.NUMBER)) for name in found]


def _find_labels(roles: Roles, options: ABOptions) -> None:
    assigned = roles.assignments
    in_expressions = set(assigned.wants)

    def label(side: Side, name: str, want: Want | ColumnType) -> str:
        is_computed_on = match_column(name, list(side.wants if side is not assigned else in_expressions))
        return side.need(name, Want.ANY if is_computed_on else want)

    def as_written(name: str) -> str:
        first = assigned.inputs[0]
        is_untyped = first.is_text or first.is_untyped(match_column(name, first.columns) or "")
        return label(assigned, name, dtypes.STRING if is_untyped else Want.LABEL)

    if not roles.design:
        groups = [options.group] if options.group else _named_like(assigned, name_hints.is_group)
        if len(groups) != 1:
            columns = ", ".join(groups or assigned.columns)
            raise InputError(f"Say which column holds the group: --group COL. {assigned.name} has: {columns}.")
        roles.group = as_written(groups[0])
        roles.guesses += [] if options.group else [f"group: {roles.group}"]
    for name in dict.fromkeys(map(fold_header, options.by_columns)):
        roles.by.append((side := _describing(roles, name), label(side, name, Want.LABEL)))
    for name in dict.fromkeys(map(fold_header, as_names(options.cluster))):
        roles.cluster.append((side := _describing(roles, name), label(side, name, Want.LABEL)))
    if len({side for side, _ in roles.cluster}) > 1:
        raise InputError("The columns of --cluster are all of the assignments, or all of --users. Choose one.")
    if roles.design:
        return
    experiment = options.experiment_column
    if experiment is None:
        # One that --where or --by names is the user's to handle, and may be meant to be pooled.
        found = _named_like(
            assigned, name_hints.is_experiment, [roles.group] if options.experiments else assigned.wants
        )
        # Amplitude's experiment_key only numbers the runs of a flag.
        by_key = {name_hints.last_key(column): column for column in found}
        if by_key.keys() == {"flagkey", "experimentkey"}:
            found = [by_key["flagkey"]]
        if len(found) > 1:
            raise InputError(
                f"{assigned.name} has several columns that may name the experiment: {', '.join(found)}. Say which: "
                f"--experiment-column COL, or to pool all rows, --experiment-column {NO_COLUMN}."
            )
        experiment = found[0] if found else None
        roles.guesses += [f"experiment: {experiment}"] if experiment else []
        if experiment is None and len(options.members) > 1:
            raise InputError(f"Say which column of {assigned.name} names the experiment: --experiment-column COL.")
        if experiment is None and options.experiments and not options.members:
            raise InputError("--experiment needs --experiment-column. To name an only experiment, use --name.")
    if experiment is not None and fold_header(experiment) != NO_COLUMN:
        roles.experiment = as_written(experiment)


def _figure_columns(roles: Roles) -> list[str]:
    """The events' columns of numbers, but for those that name things or times, or have another part."""
    events = roles.events
    taken = {*events.unit, events.time}
    if events is roles.assignments:
        taken |= {roles.group, roles.experiment, roles.assigned_at, *(column for _, column in roles.by + roles.cluster)}
        taken |= {column for columns in roles.covariates.values() for _, column in columns}
    numeric = [
        column
        for column in events.columns
        if column not in taken
        and not (name_hints.is_code(column) or name_hints.is_of_calendar(column))
        and any(each.is_number for each in events.likely_types(column))
    ]
    times = numbered_columns(events, numeric)
    return [column for column in numeric if column not in times]


def _choose_default_metrics(roles: Roles, figures: list[str]) -> None:
    events = roles.events
    texts = {"converted": "count(*) > 0", "events": "count(*)"}
    if events is roles.assignments:  # everyone has a row, so everyone would have converted
        texts = {"events": "count(*)"} if events.unit else {}
    for column in figures:
        texts[f"{column}_sum" if column in texts else column] = f"sum(`{column.replace('`', '``')}`)"
    if not texts:
        raise InputError(f"{events.name} has no numeric column to compare. Define one: --metric NAME=EXPR.")
    roles.metric_texts, roles.metrics = texts, parse_metrics(texts, roles.source_columns)
    for tree in roles.metrics.values():
        events.need_expression(tree)
    roles.guesses.append(f"metrics: {', '.join(texts)}")
