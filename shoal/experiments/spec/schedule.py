"""When an experiment ran, and the phases in which its split was changed."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from shoal.editlog.errors import InputError
from shoal.experiments.spec.option_values import has_clock, parse_moment, parse_split
from shoal.experiments.spec.toml import DateOrText, TomlTable, convert_table
from shoal.storage.order.user_rows import EARLIEST, LATEST

MAX_PHASE_COUNT = 50
# Dates such as 0001-01-01 and 9999-12-31 stand for no limit. These are about the years 100 and 9000.
_LONG_AGO, _FAR_AHEAD = -59 * 10**15, 222 * 10**15


class Dates(NamedTuple):
    """In microseconds since 1970. The end is excluded."""

    start: int = EARLIEST
    end: int = LATEST

    def within(self, other: "Dates") -> "Dates":
        return Dates(max(self.start, other.start), min(self.end, other.end))


ALWAYS = Dates()


class Phase(NamedTuple):
    name: str
    start: int
    is_exact: bool  # If its start is only a date, the change was made at some time of that day.
    shares: dict[str, float] | None  # None keeps the split of the phase before
    coverage: float | None  # the share of the traffic, for groups that follow from ids


class _PhaseTable(TomlTable, frozen=True):
    name: str | None = None
    start: DateOrText | None = None
    split: str | dict[str, Any] | None = None
    coverage: float | None = None


def _parse_phase(number: int, given: object, start: object, zone: str | None) -> Phase:
    table = convert_table(dict(given) if isinstance(given, Mapping) else given, _PhaseTable, f"phase {number}")
    if table.start is None and (number > 1 or start is None):
        raise InputError(f"Say when phase {number} began, as in start = 2026-03-09.")
    if table.coverage is not None and not 0 < table.coverage <= 1:
        raise InputError(f"In phase {number}, coverage is a share above 0 and up to 1, such as 0.25.")
    written = (table.start or DateOrText(start)).value
    return Phase(
        name=table.name or f"phase {number}",
        start=parse_moment(f"In phase {number}, start", written, zone, is_end=False),
        is_exact=has_clock(written),
        shares=None if table.split is None else parse_split(table.split, is_step=True),
        coverage=table.coverage,
    )


def parse_phases(given: Sequence[object], start: object, zone: str | None) -> list[Phase]:
    """The first phase may leave its start to the experiment's."""
    if not isinstance(given, list | tuple) or len(given) > MAX_PHASE_COUNT:
        raise InputError(f"phases is a list of up to {MAX_PHASE_COUNT} tables, each with a start and a split.")
    phases = [_parse_phase(number, each, start, zone) for number, each in enumerate(given, 1)]
    for number, (earlier, later) in enumerate(pairwise(phases), 2):
        if later.start <= earlier.start:
            raise InputError(f"Phase {number} does not start after the one before it. Put them in order.")
    return phases


def parse_dates(start: Any, end: Any, phases: Sequence[Phase], zone: str | None) -> Dates:
    first = EARLIEST if start is None else parse_moment("start", start, zone, is_end=False)
    last = LATEST if end is None else parse_moment("end", end, zone, is_end=True)
    if phases and start is not None and first < phases[0].start:
        raise InputError("The first phase starts after the experiment. Remove one of the two starts.")
    dates = Dates(max(first, phases[0].start) if phases else first, last)
    if dates.start >= dates.end:
        raise InputError("The end is before the start. Swap them.")
    return Dates(EARLIEST if dates.start < _LONG_AGO else dates.start, LATEST if last > _FAR_AHEAD else last)
