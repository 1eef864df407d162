"""The ways in which text can spell a column's values. One file spells one column in one way."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.column_type import ColumnType
from shoal.ingest.inference import amounts, dates
from shoal.types import arrow, dtypes

# Programs write these for a missing value, and nobody writes them as a word. Letter case matters: Nan is a name.
_MISSING_ANYWHERE = ("nan", "NaN", "NaT", "<NA>", "#N/A")
# These may be words, such as Namibia's code, so they are missing only in a column that has no words.
_MISSING = (*_MISSING_ANYWHERE, "", "NA", "N/A", "n/a", "None", "Null", "NAN", "-nan")
_EXACT_FLOAT_LIMIT = 2**53  # from here on, neighbouring integers share a float
_SPACE, _FIRST_BEYOND_ASCII = 32, 128  # No space is written with a byte between these.
OPPOSITES = {".": ",", ",": ".", "dmy": "mdy", "mdy": "dmy"}


class Want(Enum):
    """What a column is for, where its type is still open."""

    ANY = auto()
    KEY = auto()  # an id: an integer only if it converts back unchanged, otherwise text
    LABEL = auto()  # names a group or a split: never a float, as 1.10 and 1.1 may be different things
    NUMBER = auto()
    TIME = auto()


@dataclass(frozen=True)
class Spelling:
    type: ColumnType
    pattern: str
    plain: Callable[[pa.Array], pa.Array]  # from text that matches, to something that Arrow casts exactly
    convention: str | None = None  # the side that it takes where text can be ambiguous: "." or ",", "dmy" or "mdy"

    def matches(self, text: pa.Array) -> pa.Array:
        return pc.match_substring_regex(text, f"^(?:{self.pattern})$", ignore_case=True)

    def parse(self, text: pa.Array, dtype: ColumnType | None = None) -> pa.Array:
        """Raises `pa.ArrowInvalid` unless every value has this spelling, and fits the type."""
        if not self.type.is_time and pc.all(self.matches(text.drop_null())).as_py() is False:
            raise pa.ArrowInvalid("not in this spelling")
        return cast_exactly(self.plain(text), dtype or self.type)

    def try_parse(self, text: pa.Array) -> pa.Array | None:
        with suppress(pa.ArrowInvalid):
            return self.parse(text)
        return None


def tidy(text: pa.Array) -> pa.Array:
    """Cleans a column that is not text: spaces go, and the usual marks for a missing value become NULL."""
    return _nulled(trimmed(text), _MISSING)


def trimmed(text: pa.Array) -> pa.Array:
    """Mostly no value has a space at either end, which is far cheaper to find out than to trim them all."""
    if text.type != pa.string() or not len(text):
        return pc.utf8_trim_whitespace(text)
    offsets, content = arrow.text_buffers(text)
    edges = own = content[offsets[0] : offsets[-1]]
    if len(own) and own.min() <= _SPACE:  # Times have a space in the middle.
        edges = own.take(np.concatenate([offsets[:-1], offsets[1:] - 1]) - offsets[0], mode="clip")
    is_bare = not len(edges) or _SPACE < edges.min() <= edges.max() < _FIRST_BEYOND_ASCII
    return text if is_bare else pc.utf8_trim_whitespace(text)


def tidy_words(text: pa.Array) -> pa.Array:
    """Cleans a column that is text: only the marks that cannot be words become NULL."""
    return _nulled(text, _MISSING_ANYWHERE)


def _nulled(text: pa.Array, marks: tuple[str, ...]) -> pa.Array:
    lengths = pc.min_max(pc.binary_length(text)).as_py()  # far cheaper than looking each value up
    if lengths["min"] is None or not (
        fitting := [each for each in marks if lengths["min"] <= len(each) <= lengths["max"]]
    ):
        return text
    is_missing = pc.is_in(text, value_set=pa.array(fitting))
    return pc.if_else(is_missing, None, text) if is_missing.true_count else text


def cast_exactly(values: pa.Array, dtype: ColumnType) -> pa.Array:
    """Raises `pa.ArrowInvalid` where a value would change. Only digits past the microsecond are let go."""
    target = arrow.data_type(dtype)
    if values.type == target:
        return values
    if pa.types.is_timestamp(values.type) and values.type.unit == "ns":
        values = pc.floor_temporal(values.cast(pa.timestamp("ns")), unit="microsecond")
    if pa.types.is_timestamp(values.type):
        values = values.cast(pa.timestamp("us"))
    if pa.types.is_string(values.type) and dtype.is_integer:
        with suppress(pa.ArrowInvalid):
            return values.cast(target)
        values = values.cast(pa.decimal256(76, 30))  # 12.0 and 1.2e3 are whole numbers too
    if pa.types.is_integer(values.type) and pa.types.is_decimal(target):
        values = values.cast(pa.decimal128(20, 0))
    result = values.cast(target)
    may_have_changed = dtype in (dtypes.DATE, dtypes.BOOLEAN) and not pa.types.is_string(values.type)
    if may_have_changed and pc.all(pc.equal(result.cast(values.type), values)).as_py() is False:
        raise pa.ArrowInvalid("the value would change")
    if dtype == dtypes.FLOAT and pc.is_inf(result).true_count > pc.is_inf(values.cast(pa.float64())).true_count:
        raise pa.ArrowInvalid("the value is too large")
    return result


def _unchanged(text: pa.Array) -> pa.Array:
    return text


def _without_marks(text: pa.Array, thousands: str) -> pa.Array:
    text = pc.replace_substring(pc.replace_substring_regex(text, f"[{thousands}]", ""), "\N{MINUS SIGN}", "-")
    return pc.replace_substring(text, ",", ".")


def _without_zero_fraction(text: pa.Array) -> pa.Array:
    digits = pc.replace_substring_regex(text, "[.,]0+$", "")
    were_floats = digits.filter(pc.not_equal(digits, text)).cast(pa.float64())
    if pc.any(pc.greater_equal(pc.abs(were_floats), float(_EXACT_FLOAT_LIMIT))).as_py():
        raise pa.ArrowInvalid("the float may have lost digits")
    return digits


def _truth(text: pa.Array) -> pa.Array:
    first_letters = pc.utf8_lower(pc.utf8_slice_codeunits(text, 0, 1))
    return pc.match_substring_regex(first_letters, "[ty1]")


def _iso_or(text: pa.Array, pattern: str, arrow_types: tuple[pa.DataType, ...]) -> pa.Array:
    for arrow_type in arrow_types:  # Arrow's own parser is many times faster, where it applies
        with suppress(pa.ArrowInvalid):
            text[:1].cast(arrow_type)
            return text.cast(arrow_type)
    return dates.parse_times(text, pattern)


def _number_pattern(point: str | None, thousands: str | None = None) -> str:
    whole = r"\d+" if thousands is None else rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+)"
    sign = "[-+]?" if thousands is None else "[-+\N{MINUS SIGN}]?"
    if point is None:
        return sign + whole
    return rf"{sign}(?:(?:{whole}(?:[{point}]\d*)?|[{point}]\d+)(?:e[-+]?\d{{1,3}})?|inf|infinity)"


def _grouped(point: str, dtype: ColumnType = dtypes.DOUBLE) -> Spelling:
    thousands = OPPOSITES[point] + " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
    pattern = _number_pattern(point if dtype == dtypes.DOUBLE else None, thousands)
    return Spelling(dtype, pattern, partial(_without_marks, thousands=thousands), point)


def _time_spellings(dtype: ColumnType) -> list[Spelling]:
    clock = dates.CLOCK if dtype == dtypes.DATETIME else ""
    iso_types = (pa.timestamp("us"), pa.timestamp("us", "UTC")) if clock else (pa.date32(),)
    others = {dates.DAY_FIRST: "dmy", dates.MONTH_FIRST: "mdy", dates.DAY_THEN_NAME: None, dates.NAME_THEN_DAY: None}
    year_first = dates.YEAR_FIRST + clock
    return [
        Spelling(dtype, year_first, partial(_iso_or, pattern=year_first, arrow_types=iso_types)),
        *(
            Spelling(dtype, pattern + clock, partial(dates.parse_times, pattern=pattern + clock), convention)
            for pattern, convention in others.items()
        ),
    ]


EXACT_INTEGER = Spelling(dtypes.BIGINT, r"0|-?[1-9]\d*", _unchanged)
# As pandas writes integers that have a gap among them. Three zeros are left out, since 1.000 may be a thousand.
FLOAT_ID = Spelling(dtypes.BIGINT, r"(?:0|-?[1-9]\d*)(?:[.,](?:0{1,2}|0{4,}))?", _without_zero_fraction)
INTEGER = Spelling(dtypes.BIGINT, r"[-+]?\d+", _unchanged)
POINT = Spelling(dtypes.DOUBLE, _number_pattern("."), _unchanged, ".")
GROUPED_NUMBERS = [_grouped(point) for point in ".,"]
NUMBERS = [INTEGER, POINT, *GROUPED_NUMBERS]
GROUPED_INTEGERS = [_grouped(point, dtypes.BIGINT) for point in ".,"]
TRUE_FALSE = Spelling(dtypes.BOOLEAN, "true|false", _truth)
YES_NO = Spelling(dtypes.BOOLEAN, "true|false|t|f|yes|no|y|n|1|0", _truth)
TIMES = _time_spellings(dtypes.DATE) + _time_spellings(dtypes.DATETIME)
# Stored as text, for want of a type. Knowing it apart from words tells that an NA among its values is missing.
TIME_OF_DAY = Spelling(dtypes.STRING, r"\d{1,3}:\d\d(?::\d\d)?(?:\.\d+)?(?: ?[ap]m)?", _unchanged)

_CANDIDATES = {
    Want.ANY: [*NUMBERS, TRUE_FALSE, *TIMES, TIME_OF_DAY],
    Want.KEY: [EXACT_INTEGER, FLOAT_ID],
    Want.LABEL: [EXACT_INTEGER, TRUE_FALSE, *TIMES],
    Want.NUMBER: [*NUMBERS, YES_NO],
    Want.TIME: [*TIMES, INTEGER, POINT],
}


def candidates(want: Want | ColumnType) -> list[Spelling]:
    """The spellings to try, narrowest first, for a purpose or for a given type."""
    if isinstance(want, Want):
        return _CANDIDATES[want]
    if want.is_time:
        return TIMES
    if want == dtypes.STRING:
        return [TIME_OF_DAY]
    return [YES_NO] if want == dtypes.BOOLEAN else [*NUMBERS, TRUE_FALSE]


def parse_amounts(text: pa.Array, spelling: Spelling, unit: str | None, dtype: ColumnType) -> pa.Array:
    """As `Spelling.parse`, for amounts whose digits have that spelling. 4.5% is 0.045, as in a workbook's cell."""
    numbers = amounts.without_units(text)
    if unit != amounts.PERCENT:
        return spelling.parse(numbers, dtype)
    scaled = replace(spelling, plain=lambda digits: amounts.hundredths(spelling.plain(digits)))
    return scaled.parse(numbers, dtype)


def opposite(spelling: Spelling) -> Spelling | None:
    """The spelling that could read the same text as another value."""
    wanted = OPPOSITES.get(spelling.convention or "")
    rivals = [each for each in NUMBERS + TIMES if wanted and (each.convention, each.type) == (wanted, spelling.type)]
    return rivals[-1] if rivals else None
