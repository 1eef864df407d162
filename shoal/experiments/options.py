"""What an A/B run is asked to do. The fields mirror the options of `shoal ab`."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta

import pyarrow as pa

from editlog.errors import InputError
from shoal.storage.inputs import spellings
from shoal.storage.inputs.sources import Source
from shoal.storage.types import integer_values

NO_COLUMN = "none"  # for `assigned_at` and `event_time`: do not use, or look for, a time column
_WINDOW_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


@dataclass(frozen=True, kw_only=True)
class ABOptions:
    unit: str | None = None
    group: str | None = None
    control: object = None
    metrics: Mapping[str, str] | None = None
    assigned_at: str | None = None
    event_time: str | None = None
    experiment_column: str | None = None
    experiment: object = None  # one name, or a list of them
    name: str | None = None
    from_: str | date | None = None
    to: str | date | None = None
    window: str | int | timedelta | None = None
    keep_incomplete: bool = False
    by: str | Sequence[str] = ()
    users: Source = None
    users_unit: str | None = None
    where: str | None = None
    split: str | Mapping[object, float] | None = None
    into: str | None = None
    types: Mapping[str, str] = field(default_factory=dict)
    decimal: str | None = None
    date_order: str | None = None

    @property
    def by_columns(self) -> tuple[str, ...]:
        return (self.by,) if isinstance(self.by, str) else tuple(self.by or ())

    @property
    def experiments(self) -> tuple[str, ...]:
        given = self.experiment if isinstance(self.experiment, list | tuple) else [self.experiment]
        return tuple(dict.fromkeys(str(each) for each in given if each is not None))

    @property
    def first_day(self) -> int | None:
        return _parse_day("--from", self.from_, self.date_order)

    @property
    def last_day(self) -> int | None:
        return _parse_day("--to", self.to, self.date_order)

    @property
    def window_microseconds(self) -> int | None:
        if self.window is None:
            return None
        window = self.window
        if not isinstance(window, timedelta):
            form = r"(\d{1,6}(?:\.\d+)?) ?(s|sec|seconds?|m|min|minutes?|h|hours?|d|days?|w|weeks?|)"
            match = re.fullmatch(form, str(window).strip().lower())
            window = timedelta(**{_WINDOW_UNITS[match[2][:1] or "d"]: float(match[1])}) if match else timedelta()
        if not timedelta() < window <= timedelta(days=36_500):
            raise InputError(f"--window is a length of time such as 7d, 36h or 90m, not {self.window!r}.")
        return window // timedelta(microseconds=1)

    @property
    def planned_shares(self) -> dict[str, float] | None:
        if self.split is None:
            return None
        wrong = InputError(f"--split gives each group a positive share, as in A=20,B=80; not {self.split!r}.")
        pairs: Iterable[tuple[object, object]] = (
            [part.rpartition("=")[::2] for part in self.split.split(",")]
            if isinstance(self.split, str)
            else self.split.items()
        )
        try:
            listed = [(str(name).strip(), float(str(share).rstrip("% "))) for name, share in pairs]
        except ValueError:
            raise wrong from None
        shares = dict(listed)
        if len(shares) < max(len(listed), 2) or not all(name and 0 < share < math.inf for name, share in listed):
            raise wrong
        return shares

    def check(self) -> None:
        """Refuse malformed options before any file is read."""
        first, last, _, _ = self.first_day, self.last_day, self.window_microseconds, self.planned_shares
        if first is not None and last is not None and first > last:
            raise InputError(f"--from {self.from_} is after --to {self.to}. Swap them.")


def _parse_day(option: str, value: str | date | None, date_order: str | None) -> int | None:
    """In days since 1970."""
    if value is None:
        return None
    text = pa.array([str(value.date() if isinstance(value, datetime) else value).strip()])
    allowed = [each for each in spellings.TIMES if date_order is None or each.convention in (None, date_order)]
    readings = [each.try_parse(text) for each in allowed if each.type == "DATE"]
    days = {int(integer_values(each)[0]) for each in readings if each is not None}
    if len(days) != 1:
        problem = "could have the day or the month first" if days else "is not a date"
        raise InputError(f"{option} {value} {problem}. Write it as 2024-01-31.")
    return days.pop()
