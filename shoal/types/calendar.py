"""Periods of the calendar, numbered from 1970, and the times at which they begin. Weeks begin on Monday."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shoal.catalog.column_type import ColumnType
from shoal.types import dtypes

# Each as numpy's unit, how many of those it has, and how many of those period 0 begins before 1970.
UNITS = {
    "second": ("s", 1, 0),
    "minute": ("m", 1, 0),
    "hour": ("h", 1, 0),
    "day": ("D", 1, 0),
    "week": ("D", 7, 3),
    "month": ("M", 1, 0),
    "quarter": ("M", 3, 0),
    "year": ("Y", 1, 0),
}


def units_for(dtype: ColumnType) -> list[str]:
    return list(UNITS)[0 if dtype.stored == dtypes.DATETIME else 3 :]


def _stored(dtype: ColumnType) -> str:
    return "M8[D]" if dtype == dtypes.DATE else "M8[us]"


def period_of(values: ArrayLike, dtype: ColumnType, unit: str) -> NDArray[np.int64]:
    code, width, lead = UNITS[unit]
    steps = np.asarray(values, np.int64).view(_stored(dtype)).astype(f"M8[{code}]").view(np.int64)
    return steps if width == 1 else (steps + lead) // width


def start_of(periods: ArrayLike, dtype: ColumnType, unit: str) -> NDArray[np.int64]:
    code, width, lead = UNITS[unit]
    steps = np.asarray(np.asarray(periods, np.int64) * width - lead)
    return steps.view(f"M8[{code}]").astype(_stored(dtype)).view(np.int64)


def period_name(value: int, dtype: ColumnType, unit: str) -> str:
    """Returns the name that Doris gives the partition that begins then.

    A year's first week is the one that has its first day.
    """
    moment = np.datetime64(value, "D" if dtype == dtypes.DATE else "us").astype("M8[s]").item()
    if unit == "week":
        new_year = moment.replace(month=1, day=1)
        return f"{moment.year}_{((moment - new_year).days + new_year.weekday()) // 7 + 1:02}"
    digits = f"{moment.year:04}{moment:%m%d%H%M%S}"
    return digits[: {"year": 4, "quarter": 6, "month": 6, "day": 8, "hour": 10, "minute": 12, "second": 14}[unit]]
