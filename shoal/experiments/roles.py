"""Finds out which column plays which part. What is guessed is said, and what is unclear is asked."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
from sqlglot import exp

from editlog.errors import InputError
from shoal.experiments.design import Experiment
from shoal.experiments.metrics import numeric_columns, parse_metrics
from shoal.experiments.options import EARLIEST, LATEST, NO_COLUMN, ABOptions
from shoal.expressions import types
from shoal.expressions.checked import column_names, find_column, fold, parse_expression, require_column
from shoal.storage.inputs import spellings
from shoal.storage.inputs.base import Input, all_columns
from shoal.storage.inputs.spellings import Want
from shoal.storage.inputs.typed import FrameInput

_GROUP_NAMES = ("group", "grp", "variant", "variation", "arm", "ab_group", "test_group", "experiment_group")
_EXPERIMENT_NAMES = ("experiment", "experiment_id", "experiment_name", "experiment_key", "exp", "exp_id", "exp_name")
_TIME_NAME = re.compile(r"(.*[_ ])?(dt|date|datetime|time|timestamp|ts|day)|.*[_ ](at|on)")


@dataclass
class Side:
    """The assignments, the events or the users: their inputs, and the columns that the run needs of them."""

    inputs: list[Input]
    unit: str | None = None  # None if each row is a user
    wants: dict[str, Want | str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.inputs[0].name

    @property
    def columns(self) -> list[str]:
        return all_columns(self.inputs)

    def need(self, name: str, want: Want | str = Want.ANY) -> str:
        """The first purpose given for a column is the one that decides its type."""
        for each in self.inputs:
            require_column(name, self.columns if each.is_sparse else each.columns, each.name)
        column = require_column(name, self.columns, self.name)
        if self.wants.get(column, Want.ANY) is Want.ANY:
            self.wants[column] = want
        return column

    def need_expression(self, tree: exp.Expr) -> None:
        numeric = numeric_columns(tree)
        for column in column_names(tree):
            self.need(column, Want.NUMBER if column in numeric else Want.ANY)

    def likely_types(self, column: str) -> set[str]:
        return {found for each in self.inputs if (found := each.likely_type(column))}

    def has_rows(self) -> bool:
        return any(len(batch) for each in self.inputs for batch in each.raw_batches(each.columns[:1]))


@dataclass
class Roles:
    assignments: Side
    events: Side  # the same object as `assignments` if one input holds both
    users: Side | None
    design: tuple[Experiment, ...] = ()  # from an experiment file; `assignments` then only says who is there
    group: str | None = None
    experiment: str | None = None
    assigned_at: str | None = None
    event_time: str | None = None
    by: list[tuple[Side, str]] = field(default_factory=list)
    covariates: dict[str, list[tuple[Side, str]]] = field(default_factory=dict)  # by metric, as the option has it
    where: exp.Expr | None = None
    users_where: exp.Expr | None = None
    metrics: dict[str, exp.Expr] = field(default_factory=dict)
    metric_texts: Mapping[str, str] = field(default_factory=dict)
    guesses: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def sides(self) -> list[Side]:
        sides = [self.assignments] if self.events is self.assignments else [self.assignments, self.events]
        return [*sides, self.users] if self.users else sides


def find_roles(
    assignments: list[Input],
    events: list[Input] | None,
    users: list[Input] | None,
    options: ABOptions,
    design: tuple[Experiment, ...] = (),
) -> Roles:
    """With a design, give the events as `assignments`."""
    assigned = Side(assignments)
    roles = Roles(assigned, assigned if events is None else Side(events), (users and Side(users)) or None, design)
    if events is not None:
        _pass_over_empty_files(roles, options)
    _find_units(roles, options)
    if design and roles.users:
        roles.assignments, roles.users = (assigned := roles.users), None
    for name, text in options.types.items():
        holders = [side for side in roles.sides if find_column(name, side.columns)] or [assigned]
        for side in holders:
            side.wants[side.need(name)] = types.parse_type(text)
    roles.metric_texts = options.metrics or {}
    roles.metrics = parse_metrics(roles.metric_texts, roles.events.columns, roles.events.name)
    if options.where is not None:
        _place_where(roles, options.where)
    for side, given in ((assigned, options.assigned_at), (roles.events, options.event_time)):
        if given is not None and fold(given) != NO_COLUMN:
            side.need(given, Want.TIME)
    for tree in roles.metrics.values():
        roles.events.need_expression(tree)
    _find_covariates(roles, options)
    _find_labels(roles, options)
    for side in roles.sides:
        # Columns without a part are looked at only if one may yet be chosen as a time or a metric.
        is_searched = (side is assigned and options.assigned_at is None and not design) or (
            side is roles.events and (options.event_time is None or not options.metrics)
        )
        for each in side.inputs:
            each.survey((dict.fromkeys(side.columns, Want.ANY) if is_searched else {}) | side.wants)
    _find_times(roles, options)
    if not options.metrics:
        _choose_default_metrics(roles)
    roles.guesses += [guess for side in roles.sides for each in side.inputs for guess in each.guesses]
    return roles


def _pass_over_empty_files(roles: Roles, options: ABOptions) -> None:
    events = roles.events
    roles.warnings += [f"{each.name} is empty." for each in events.inputs if not each.columns]
    if any(each.columns for each in events.inputs):
        events.inputs = [each for each in events.inputs if each.columns]
        return
    trees = parse_metrics(options.metrics or {}, None, events.name).values()
    named = [
        (options.unit or "").split("=")[-1],
        options.event_time,
        *(c for tree in trees for c in column_names(tree)),
    ]
    columns = {fold(name): pa.nulls(0) for name in named if name}
    events.inputs = [FrameInput(pa.table(columns), events.inputs[0].options, events.name)]


def _find_units(roles: Roles, options: ABOptions) -> None:
    assigned, events, users = roles.assignments, roles.events, roles.users
    if options.unit is None:
        if len(roles.sides) > 1 or roles.design:
            raise InputError(
                "Say which column holds the user id: --unit COL, or --unit COL=EVENT_COL if the names differ. "
                f"{assigned.name} has: {', '.join(assigned.columns)}."
            )
        return
    names = [options.unit] if find_column(options.unit, assigned.columns) else options.unit.split("=", 1)
    assigned.unit = assigned.need(names[0], Want.KEY)
    if events is not assigned:
        if len(names) == 1 and not find_column(names[0], events.columns):
            raise InputError(
                f"There is no column {names[0]!r} in {events.name}. If the id has another name there, say "
                f"--unit {names[0]}=EVENT_COL. Its columns are: {', '.join(events.columns)}."
            )
        events.unit = events.need(names[-1], Want.KEY)
    if users is not None:
        column = options.users_unit or next(filter(None, (find_column(name, users.columns) for name in names)), None)
        if column is None:
            column = users.columns[0] if len(users.columns) == 1 else _only(users, ["id", "uid", "user_id"])
            if column is None:
                raise InputError(f"Say which column of {users.name} holds the user id: --users-unit COL.")
            roles.guesses.append(f"user id in {users.name}: {column}")
        users.unit = users.need(column, Want.KEY)


def _only(side: Side, names: Sequence[str], taken: Iterable[str] = ()) -> str | None:
    found = [column for column in side.columns if fold(column) in names and column not in taken]
    return found[0] if len(found) == 1 else None


def _place_where(roles: Roles, text: str) -> None:
    """A condition on the users' columns alone narrows the list of users."""
    assigned, users = roles.assignments, roles.users
    where = " or ".join(side.name for side in (assigned, users) if side)
    tree = parse_expression(text, assigned.columns + (users.columns if users else []), "--where", where)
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
    """Which side a column that describes users is of."""
    if roles.users and not find_column(name, roles.assignments.columns) and find_column(name, roles.users.columns):
        return roles.users
    return roles.assignments


def _find_covariates(roles: Roles, options: ABOptions) -> None:
    sides = [side for side in (roles.assignments, roles.users) if side]
    columns, where = [column for side in sides for column in side.columns], " or ".join(side.name for side in sides)
    for metric, text in options.covariate_texts.items():
        names = [text]
        if text.strip().lower().startswith("ratio(") and not find_column(text, columns):
            parts = parse_expression(text, columns, "--covariate", where, ["ratio"]).expressions
            if len(parts) != 2 or not all(isinstance(part, exp.Column) for part in parts):
                raise InputError(f"--covariate is a column, or ratio(COLUMN, COLUMN); not {text}.")
            names = [part.name for part in parts]
        found = [require_column(name, columns, where) for name in names]
        roles.covariates[metric] = [(side := _describing(roles, name), side.need(name, Want.NUMBER)) for name in found]


def _find_labels(roles: Roles, options: ABOptions) -> None:
    assigned = roles.assignments
    in_expressions = set(assigned.wants)

    def label(side: Side, name: str, want: Want | str) -> str:
        is_computed_on = find_column(name, list(side.wants if side is not assigned else in_expressions))
        return side.need(name, Want.ANY if is_computed_on else want)

    group = options.group or _only(assigned, _GROUP_NAMES)
    if not roles.design:
        if group is None:
            columns = ", ".join(assigned.columns)
            raise InputError(f"Say which column holds the group: --group COL. {assigned.name} has: {columns}.")
        roles.group = label(assigned, group, Want.LABEL if not assigned.inputs[0].is_text else types.STRING)
        roles.guesses += [] if options.group else [f"group: {roles.group}"]
    for name in dict.fromkeys(map(fold, options.by_columns)):
        roles.by.append((side := _describing(roles, name), label(side, name, Want.LABEL)))
    if roles.design:
        return
    experiment = options.experiment_column
    if experiment is None:
        experiment = _only(
            assigned, _EXPERIMENT_NAMES, taken=[str(roles.group)] if options.experiments else assigned.wants
        )
        roles.guesses += [f"experiment: {experiment}"] if experiment else []
        if experiment is None and options.experiments:
            raise InputError("--experiment needs --experiment-column. To name an only experiment, use --name.")
    if experiment is not None and fold(experiment) != NO_COLUMN:
        roles.experiment = label(assigned, experiment, Want.LABEL if not assigned.inputs[0].is_text else types.STRING)


def _time_columns(side: Side, taken: set[str | None]) -> list[str]:
    free = [column for column in side.columns if column not in taken]
    found = [column for column in free if side.likely_types(column) & set(types.TIMES)]
    first = side.inputs[0]
    texts = [column for column in free if first.holds_text(column)]
    if found or first.is_text or not texts or (sample := next(first.raw_batches(texts), None)) is None:
        return found
    for column in texts:  # a frame that was read from CSV often has its dates as text
        values = spellings.tidy(sample.column(column)[:1000].cast(pa.string()))
        if 2 * max(each.matches(values).true_count for each in spellings.TIMES) > len(values) - values.null_count:
            found.append(column)
            for each in side.inputs:
                each.survey({side.need(column, Want.TIME): Want.TIME})
    return found


def _find_times(roles: Roles, options: ABOptions) -> None:
    assigned, events = roles.assignments, roles.events

    def find(side: Side, given: str | None, option: str, part: str) -> str | None:
        if given is not None:
            return None if fold(given) == NO_COLUMN else side.need(given)
        found = _time_columns(side, {side.unit, *([roles.group, roles.experiment] if side is assigned else [])})
        if len(found) > 1:
            raise InputError(
                f"{side.name} has several date or time columns: {', '.join(found)}. "
                f"Say which to use: {option} COL, or {option} {NO_COLUMN}."
            )
        roles.guesses += [f"{part}: {column}" for column in found]
        return side.need(found[0]) if found else None

    def suspects(side: Side) -> list[str]:
        return [column for column in side.columns if _TIME_NAME.fullmatch(fold(column)) and column not in side.wants]

    assigned_at = options.assigned_at or (NO_COLUMN if roles.design else None)
    roles.assigned_at = find(assigned, assigned_at, "--assigned-at", "assigned at")
    roles.event_time = find(events, options.event_time, "--event-time", "event time")
    if roles.design:
        roles.assigned_at = roles.assigned_at or (roles.event_time if assigned is events else None)
        is_dated = any((each.start, each.end) != (EARLIEST, LATEST) for each in roles.design)
        if is_dated and options.event_time is None and roles.event_time is None:
            raise InputError(
                f"The experiments have dates and {events.name} has no times. Name the column with --event-time COL, "
                f"or count every event with --event-time {NO_COLUMN}."
            )
        return
    if NO_COLUMN in (fold(options.assigned_at or ""), fold(options.event_time or "")):
        return
    if roles.event_time and not roles.assigned_at and assigned.has_rows():
        raise InputError(
            f"The events have times ({roles.event_time}) and {assigned.name} has none, so earlier events cannot be "
            f"told apart. Name the column with --assigned-at COL, or count every event with --assigned-at {NO_COLUMN}."
        )
    if roles.assigned_at and not roles.event_time and events.has_rows():
        raise InputError(
            f"The assignments have times ({roles.assigned_at}) and {events.name} has none, so earlier events cannot "
            f"be told apart. Name the column with --event-time COL, or count every event with --event-time {NO_COLUMN}."
        )
    if (
        not roles.assigned_at
        and events is not assigned
        and suspects(assigned)
        and suspects(events)
        and events.has_rows()
    ):
        raise InputError(
            f"The columns {suspects(assigned)[0]} and {suspects(events)[0]} are named like times but do not hold "
            "dates. To read them as numbers of days or seconds, name them with --assigned-at and --event-time; "
            f"to count every event, say --assigned-at {NO_COLUMN}."
        )


def _choose_default_metrics(roles: Roles) -> None:
    events = roles.events
    texts = {"converted": "count(*) > 0", "events": "count(*)"}
    taken = {events.unit, roles.event_time}
    if events is roles.assignments:  # everyone has a row, so everyone would have converted
        texts = {"events": "count(*)"} if events.unit else {}
        taken |= {roles.group, roles.experiment, roles.assigned_at, *(column for _, column in roles.by)}
        taken |= {column for columns in roles.covariates.values() for _, column in columns}
    for column in events.columns:
        if column not in taken and any(map(types.is_number, events.likely_types(column))):
            texts[f"{column}_sum" if column in texts else column] = f"sum(`{column.replace('`', '``')}`)"
    if not texts:
        raise InputError(f"{events.name} has no numeric column to compare. Define one: --metric NAME=EXPR.")
    roles.metric_texts, roles.metrics = texts, parse_metrics(texts, events.columns, events.name)
    for tree in roles.metrics.values():
        events.need_expression(tree)
    roles.guesses.append(f"metrics: {', '.join(texts)}")
