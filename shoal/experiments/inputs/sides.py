"""A run's inputs, and the part that each of their columns plays."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from sqlglot import exp

from shoal.catalog.column_type import ColumnType
from shoal.experiments.assignment.experiment_file import Experiment
from shoal.experiments.spec.metric_planner import numeric_columns
from shoal.experiments.spec.parsing import SourceColumns, columns_of
from shoal.experiments.spec.schedule import ALWAYS, Dates
from shoal.ingest.inference.text_formats import Want
from shoal.ingest.sources.base import Input, all_columns
from shoal.types.identifiers import require_column

LARGE_BYTES = 256 << 20  # as text. Past it, no row is read only in order to ask a question, or to say whose it is.


@dataclass(eq=False)
class Side:
    """The assignments, the users or a source of events: their inputs, and the columns that the run needs of them."""

    inputs: list[Input]
    label: str | None = None  # the name that the user gave a source
    time: str | None = None  # the column of a source's event times
    unit: list[str] = field(default_factory=list)  # the columns that together say who; none if each row is a user
    wants: dict[str, Want | ColumnType] = field(default_factory=dict)
    computed_on: set[str] = field(default_factory=set)  # the columns that have another part than being the id
    kept: NDArray[np.bool_] | None = None  # by row of all the inputs, if some are not to be read
    screened_out: Counter[str] = field(default_factory=Counter)  # those rows, by reason

    @property
    def name(self) -> str:
        return self.inputs[0].name

    @property
    def columns(self) -> list[str]:
        return all_columns(self.inputs)

    @property
    def is_large(self) -> bool:
        return sum(each.size_bytes * each.compression for each in self.inputs) > LARGE_BYTES

    def need(self, name: str, want: Want | ColumnType = Want.ANY) -> str:
        """The first purpose given for a column is the one that decides its type."""
        column = require_column(name, self.columns, self.name, loosely=True)
        for each in self.inputs:
            if not each.is_sparse:
                require_column(column, each.columns, each.name)
        if self.wants.get(column, Want.ANY) is Want.ANY:
            self.wants[column] = want
        if want is not Want.KEY:
            self.computed_on.add(column)
        return column

    def need_expression(self, tree: exp.Expr) -> None:
        numeric = numeric_columns(tree, self.label)
        for column in dict.fromkeys(each.name for each in columns_of(tree, self.label)):
            self.need(column, Want.NUMBER if column in numeric else Want.ANY)

    def likely_types(self, column: str) -> set[ColumnType]:
        return {found for each in self.inputs if (found := each.likely_type(column))}

    def has_rows(self) -> bool:
        return any(len(batch) for each in self.inputs for batch in each.raw_batches(each.columns[:1]))


@dataclass
class Roles:
    assignments: Side
    sources: list[Side]  # The first is the same object as `assignments` if one input holds both.
    users: Side | None
    design: tuple[Experiment, ...] = ()  # from an experiment file; `assignments` then only says who is there
    group: str | None = None
    experiment: str | None = None
    assigned_at: str | None = None
    signed_up_at: str | None = None  # where no time of assignment is known, one that might be it
    by: list[tuple[Side, str]] = field(default_factory=list)
    covariates: dict[str, list[tuple[Side, str]]] = field(default_factory=dict)  # by metric, as the option has it
    where: exp.Expr | None = None
    users_where: exp.Expr | None = None
    metrics: dict[str, exp.Expr] = field(default_factory=dict)
    triggers: dict[str, exp.Expr] = field(default_factory=dict)  # by their text
    cluster: list[tuple[Side, str]] = field(default_factory=list)
    dates: Mapping[str | None, Dates] = field(default_factory=dict)  # by experiment, or under None for all
    known_dates: Mapping[str | None, Dates] = field(default_factory=dict)  # also of experiments that are only partners
    metric_texts: Mapping[str, str] = field(default_factory=dict)
    guesses: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def events(self) -> Side:
        """The first source, and mostly the only one."""
        return self.sources[0]

    @property
    def is_dated(self) -> bool:
        return any(each != ALWAYS for each in self.dates.values())

    @property
    def span(self) -> Dates:
        """From the first start of an experiment to the last end."""
        return Dates(min(each.start for each in self.dates.values()), max(each.end for each in self.dates.values()))

    @property
    def source_columns(self) -> list[SourceColumns]:
        return [SourceColumns(side.label, side.columns, side.name) for side in self.sources]

    def events_of(self, side: Side) -> str:
        """Names a source in a sentence."""
        return f"the events of {side.label}" if len(self.sources) > 1 else "the events"

    def time_option(self, side: Side, value: str = "") -> str:
        """Writes the option that names a source's time column."""
        if len(self.sources) > 1:
            return f"--event-time {side.label}={value or 'COL'}"
        return f"--event-time {value}".strip()

    @property
    def has_one_input(self) -> bool:
        """Whether the same rows say both who is in which group and what they did."""
        return self.events is self.assignments and not self.design

    @property
    def sides(self) -> list[Side]:
        return list(dict.fromkeys([self.assignments, *self.sources, *filter(None, [self.users])]))
