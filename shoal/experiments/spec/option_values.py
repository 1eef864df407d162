"""The values that options take: names, shares, caps, margins, lengths of time and dates."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Any, NamedTuple

import pyarrow as pa

from shoal.editlog.errors import InputError
from shoal.experiments.spec.days import day_start
from shoal.ingest.inference import text_formats
from shoal.types import dtypes
from shoal.types.arrow import integer_values

_WINDOW_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_WITH_CLOCK = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d.*")
_MOST_SHARE = 10_000

Length = str | int | timedelta
Split = str | Mapping[Any, float]


class Cap(NamedTuple):
    value: float
    is_percentile: bool


class Margin(NamedTuple):
    """How much worse a guardrail may get."""

    value: float
    is_relative: bool  # as a share of the control's value, and not in the metric's own units
    is_default: bool = False
    is_in_points: bool = False  # It was given in percentage points.

    def __str__(self) -> str:
        if self.is_in_points:
            return f"{100 * self.value:g}pp"
        return f"{100 * self.value:g}%" if self.is_relative else f"{self.value:g}"


def as_names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def parse_split(given: Split, *, is_step: bool) -> dict[str, float]:
    """Parses the groups' shares. In a step of a ramp, a group may have no share."""
    wrong = InputError(f"--split gives each group a positive share, as in A=20,B=80; not {given!r}.")
    if not isinstance(given, str | Mapping):
        raise wrong
    pairs: Iterable[tuple[object, object]] = (
        [part.rpartition("=")[::2] for part in given.split(",")] if isinstance(given, str) else given.items()
    )
    try:
        listed = [(str(name).strip(), float(str(share).rstrip("% "))) for name, share in pairs]
    except ValueError:
        raise wrong from None
    shares = dict(listed)
    if len(shares) < len(listed) or not all(name and 0 <= share < math.inf for name, share in listed):
        raise wrong
    if sum(share > 0 for share in shares.values()) < (1 if is_step else max(len(shares), 2)):
        raise wrong
    return shares


def parse_cap(given: str | float) -> Cap:
    text = str(given).strip().lower()
    try:
        cap = Cap(
            float(text.removeprefix("p").removesuffix("%").removesuffix("abs")),
            text.startswith("p") or text.endswith("%"),
        )
    except ValueError:
        cap = Cap(math.nan, False)
    if not (50 <= cap.value < 100 if cap.is_percentile else math.isfinite(cap.value)):
        raise InputError(f"--cap takes a value, such as 500, or a percentile from 50, such as 99.9%; not {given!r}.")
    if not cap.is_percentile and 0.9 <= cap.value < 1 and not text.endswith("abs"):
        raise InputError(f"--cap {given} could be a percentile or a value. Write {100 * cap.value:g}%, or {given}abs.")
    return cap


def parse_length(option: str, given: Length, *, may_be_zero: bool = False) -> int:
    """Parses a length of time into microseconds."""
    length = given
    if not isinstance(length, timedelta):
        form = r"(\d{1,6}(?:\.\d+)?) ?(s|sec|seconds?|m|min|minutes?|h|hours?|d|days?|w|weeks?|)"
        match = re.fullmatch(form, str(length).strip().lower())
        length = timedelta(**{_WINDOW_UNITS[match[2][:1] or "d"]: float(match[1])}) if match else timedelta.max
    if not timedelta() <= length <= timedelta(days=36_500) or not (length or may_be_zero):
        raise InputError(f"{option} is a length of time such as 7d, 36h or 90m, not {given!r}.")
    return length // timedelta(microseconds=1)


def parse_day(option: str, value: str | date, date_order: str | None) -> int:
    """Parses a date into days since 1970."""
    if type(value) is date:
        return (value - date(1970, 1, 1)).days
    text = pa.array([str(value.date() if isinstance(value, datetime) else value).strip()])
    allowed = [each for each in text_formats.TIMES if date_order is None or each.convention in (None, date_order)]
    readings = [each.try_parse(text) for each in allowed if each.type == dtypes.DATE]
    days = {int(integer_values(each)[0]) for each in readings if each is not None}
    if len(days) != 1:
        problem = "could have the day or the month first" if days else "is not a date"
        raise InputError(f"{option} {value} {problem}. Write it as 2024-01-31.")
    return days.pop()


def has_clock(value: str | date) -> bool:
    return isinstance(value, datetime) or (isinstance(value, str) and bool(_WITH_CLOCK.fullmatch(value.strip())))


def parse_moment(option: str, value: str | date, zone: str | None, *, is_end: bool) -> int:
    """Parses a date or a time into microseconds since 1970. An end that is a date includes that day."""
    if isinstance(value, str) and has_clock(value):
        try:
            value = datetime.fromisoformat(value.strip())
        except ValueError:
            raise InputError(f"{option} {value} is not a time. Write it as 2024-01-31T14:30:00Z.") from None
    if isinstance(value, datetime):
        since_1970 = value.replace(tzinfo=value.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
        return since_1970 // timedelta(microseconds=1)
    return day_start(parse_day(option, value, None) + is_end, zone)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def parse_share(option: str, given: str | float, example: str) -> float:
    """Parses 2% or 0.02. A bare number from 1 up is refused, since it is most likely a percentage without its sign."""
    text = str(given).strip()
    share = _number(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not abs(share) < (_MOST_SHARE if text.endswith("%") else 1):
        raise InputError(f"{option} is a percentage with its sign, such as {example}; not {given!r}.")
    return share


def parse_margin(given: object) -> Margin:
    """A bare number is refused: 0.02 could be 2% of a conversion rate, or half of it."""
    match = re.fullmatch(r"(.*?) ?(%|pp|abs)", str(given).strip().lower())
    if not match or not 0 <= _number(match[1]) < math.inf:
        raise InputError(
            "--margin is a share of the control's value, such as 2%; or percentage points, such as 0.5pp; or an "
            f"amount in the metric's units, such as 20abs. It is not {given!r}."
        )
    return Margin(_number(match[1]) / (1 if match[2] == "abs" else 100), match[2] == "%", is_in_points=match[2] == "pp")
