"""A metric as a run computes it: aggregates over one user's events, and a formula over those aggregates."""

import math
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from shoal.catalog.schema import Column
from shoal.experiments.evaluation.expression import Expression

# These stand in an expression for the time since the user's assignment. No file's column can have such a name.
SECONDS_COLUMN, DAYS_COLUMN = " seconds", " days"


class Kind(Enum):
    SUM = auto()
    COUNT = auto()
    MIN = auto()
    MAX = auto()
    FIRST = auto()
    LAST = auto()
    DISTINCT = auto()
    ACTIVE_DAYS = auto()
    TIME_TO_FIRST = auto()
    FUNNEL = auto()
    OTHER = auto()  # DuckDB computes it, and its `value` is the whole call.


class Aggregate(NamedTuple):
    """It takes the events of a source that meet the condition, and whose value is not NULL."""

    kind: Kind
    source: int
    value: Expression | None = None
    condition: Expression | None = None
    is_zero_if_empty: bool = True
    steps: tuple["Aggregate", ...] = ()  # of a funnel, each a count of the events that meet it
    limit: int | None = None  # of a funnel, in microseconds from its first step to its last

    @property
    def parts(self) -> tuple["Aggregate", ...]:
        return self.steps or (self,)

    @property
    def column_names(self) -> Iterator[str]:
        for expression in (self.value, self.condition):
            yield from expression.types if expression else ()

    @property
    def is_since_assignment(self) -> bool:
        """Whether an event's value depends on whose enrolment it is counted for."""
        return any(name in (SECONDS_COLUMN, DAYS_COLUMN) for name in self.column_names)


class Attribute(NamedTuple):
    """A column that describes users: of the assignments, or of the list of users."""

    column: Column
    is_of_users: bool


class Period(NamedTuple):
    """When events count, in microseconds from a user's start. The end is excluded."""

    delay: int = 0
    window: int | None = None


EVERY_VALUE = (-math.inf, math.inf)


class Bracket(NamedTuple):
    """What a first pass has found out about a quantile over the events of some users."""

    threshold: float = 0  # About the quantile's share of the values are at most this.
    ends: tuple[float, float] = math.inf, math.inf  # The quantile lies between these.


BracketKey = tuple[str | None, str, int, str | int | None]  # an experiment, a group, a view and its folded value


class Metric(NamedTuple):
    """In the formulas, the column a0 stands for the first aggregate, and so on."""

    name: str
    aggregates: tuple[Aggregate, ...]
    formulas: tuple[Expression, ...]  # one; two for a ratio of group totals; none for a quantile over events
    quantile: float | None = None  # in place of the mean
    period: Period | None = None  # its own, in place of the run's
    covariate: tuple[Attribute, ...] = ()  # one, or two for a ratio
    looks_back: bool = False  # its covariate is its own value before assignment
    earlier: Period | None = None  # In the test of fading, its value in this period takes the covariate's place.
    is_charted: bool = True  # It has results by day, if the run has any.
    caps: Mapping[str | None, tuple[float, ...]] | None = None  # by experiment, or None for all; one for each formula
    brackets: Mapping[BracketKey, Bracket] | None = None

    @property
    def is_over_events(self) -> bool:
        return not self.formulas

    @property
    def is_over_users(self) -> bool:
        """Whether it is a quantile of users' values."""
        return self.quantile is not None and bool(self.formulas)

    def bracket_of(self, key: BracketKey) -> Bracket:
        """The first pass thins all values. The second keeps all of a cell that the first did not have."""
        return Bracket() if self.brackets is None else self.brackets.get(key, Bracket(ends=EVERY_VALUE))

    @property
    def is_ratio(self) -> bool:
        """The moments of a quantile over events are those of a ratio: the share of events up to its threshold."""
        return len(self.formulas) != 1

    @property
    def is_by_day(self) -> bool:
        """A quantile over users is exact, which would take memory for every user and day."""
        return self.is_charted and not self.is_over_users

    @property
    def sources(self) -> set[int]:
        return {part.source for aggregate in self.aggregates for part in aggregate.parts}

    def caps_in(self, experiment: str | None) -> tuple[float, ...]:
        assert self.caps is not None
        return self.caps[experiment if experiment in self.caps else None]

    @property
    def is_adjusted(self) -> bool:
        return self.looks_back or bool(self.covariate) or self.earlier is not None
