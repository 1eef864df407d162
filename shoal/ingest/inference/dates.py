"""Dates and times in the spellings that people and spreadsheets use. Everything becomes UTC."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.types.arrow import as_mask, integer_values
from shoal.types.dtypes import DAY_MICROSECONDS

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH_NAME = f"(?P<month>{'|'.join(_MONTHS)})[a-z]*\\.?"
_YEAR = r"(?P<year>\d{4}|\d{2})"

YEAR_FIRST = r"(?P<year>\d{4})[-/.](?P<month>\d{1,2})[-/.](?P<day>\d{1,2})"
DAY_FIRST = rf"(?P<day>\d{{1,2}})[-/.](?P<month>\d{{1,2}})[-/.]{_YEAR}"
MONTH_FIRST = rf"(?P<month>\d{{1,2}})[-/.](?P<day>\d{{1,2}})[-/.]{_YEAR}"
DAY_THEN_NAME = rf"(?:[a-z]+, )?(?P<day>\d{{1,2}})\.?[- ]?{_MONTH_NAME}[-, ]*{_YEAR}"
NAME_THEN_DAY = rf"(?:[a-z]+, )?{_MONTH_NAME}[- ](?P<day>\d{{1,2}})[-, ]+{_YEAR}"
CLOCK = (
    r"(?:[t, ]+(?P<hour>\d{1,2}):(?P<minute>\d{2})(?::(?P<second>\d{2})(?:[.,](?P<fraction>\d{1,9}))?)?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<zone_hour>\d{2}):?(?P<zone_minute>\d{2})?)?)?"
)
VERSION_NUMBER = r"^\d{1,2}\.\d\.\d{2}$|^\d\.\d{1,2}\.\d{2}$"  # 1.2.10 is not a day in 2010


def parse_times(text: pa.Array, pattern: str) -> pa.Array:
    """Timestamps from text of one spelling. Raises `pa.ArrowInvalid` if any value is not a real time in it."""
    encoded = pc.dictionary_encode(text)
    parts = pc.extract_regex(encoded.dictionary, f"(?i)^{pattern}$")
    if parts.null_count:
        raise pa.ArrowInvalid("not a date")
    present = {field.name: parts.field(field.name) for field in parts.type}

    def number(name: str) -> NDArray[np.int64]:
        if name not in present:
            return np.zeros(len(parts), np.int64)
        return integer_values(pc.utf8_lpad(present[name], 1, "0").cast(pa.int64()))

    def is_word(name: str, word: str) -> NDArray[np.bool_]:
        return as_mask(pc.equal(pc.utf8_lower(present[name]), word)) if name in present else np.zeros(len(parts), bool)

    year, day, hour, minute, second = map(number, ("year", "day", "hour", "minute", "second"))
    is_short_year = as_mask(pc.equal(pc.utf8_length(present["year"]), 2))
    year = year + is_short_year * np.where(year < 69, 2000, 1900)
    if _MONTH_NAME in pattern:
        month = integer_values(pc.index_in(pc.utf8_lower(present["month"]), value_set=pa.array(_MONTHS))) + 1
    else:
        month = number("month")
    months = ((year - 1970) * 12 + month - 1).astype("M8[M]")
    dates = months.astype("M8[D]") + (day - 1)
    has_half = is_word("half", "am") | is_word("half", "pm")
    is_real = (month >= 1) & (month <= 12) & (dates.astype("M8[M]") == months)
    if not (is_real & (hour < np.where(has_half, 13, 24)) & (minute < 60) & (second < 60)).all():
        raise pa.ArrowInvalid("no such date")
    hour = np.where(has_half, hour % 12 + 12 * is_word("half", "pm"), hour)
    zone_minutes = (number("zone_hour") * 60 + number("zone_minute")) * np.where(is_word("sign", "-"), -1, 1)
    if "fraction" in present:
        present["fraction"] = pc.utf8_slice_codeunits(pc.utf8_rpad(present["fraction"], 6, "0"), 0, 6)
    seconds = (hour * 60 + minute - zone_minutes) * 60 + second
    microseconds = dates.astype(np.int64) * DAY_MICROSECONDS + seconds * 1_000_000 + number("fraction")
    return pa.array(microseconds, pa.timestamp("us")).take(encoded.indices)


def crosses_midnight(text: pa.Array) -> NDArray[np.bool_]:
    """Which of these times, each with an offset, are on another day in UTC than the one that is written."""
    clocks = pc.extract_regex(text, r"(?i)(?P<clock>[t, ]+\d{1,2}:\d\d.*?)\s*$").field("clock")
    on_one_day = pc.binary_join_element_wise("1970-01-01", clocks, "")
    return np.not_equal(integer_values(parse_times(on_one_day, YEAR_FIRST + CLOCK)) // DAY_MICROSECONDS, 0)
