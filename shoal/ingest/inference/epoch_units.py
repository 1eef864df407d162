"""Columns of plain numbers that stand for times. Their size tells which kind they are."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.types.dtypes import DAY_MICROSECONDS

_SERIAL_OF_1970 = 25_569  # spreadsheets count days from 1899-12-30


class Scale(NamedTuple):
    description: str
    microseconds: float  # in one unit
    origin: int = 0  # the number that stands for 1970-01-01

    def ticks(self, values: NDArray[np.generic], tick_microseconds: int) -> NDArray[np.int64]:
        """The numbers as whole days, or microseconds, since 1970."""
        if self == DIGITS:
            digits = values.astype(np.int64)
            months = (digits // 10_000 - 1970) * 12 + digits // 100 % 100 - 1
            values = months.astype("M8[M]").astype("M8[D]").astype(np.int64) + digits % 100 - 1
        if values.dtype.kind == "f":
            with np.errstate(invalid="ignore"):  # The numbers that lie under NULLs may be anything.
                microseconds = np.rint((values.astype(np.float64) - self.origin) * self.microseconds)
                return microseconds.astype(np.int64) // tick_microseconds
        numbers = values.astype(np.int64, copy=False)
        numbers = numbers - self.origin if self.origin else numbers
        ratio = self.microseconds / tick_microseconds
        if ratio == 1:
            return numbers
        return numbers * round(ratio) if ratio > 1 else numbers // round(1 / ratio)


DAYS = Scale("days", DAY_MICROSECONDS)
MICROSECONDS = Scale("microseconds since 1970", 1)
DAY_NUMBERS = Scale("day numbers", DAY_MICROSECONDS)
DIGITS = Scale("dates as yyyymmdd", DAY_MICROSECONDS)
EPOCHS = (  # each with the range of largest values that it explains
    (1e8, 1e10, Scale("seconds since 1970", 1e6)),
    (1e11, 1e13, Scale("milliseconds since 1970", 1e3)),
    (1e14, 1e16, MICROSECONDS),
    (1e17, 1e19, Scale("nanoseconds since 1970", 1e-3)),
)
_BY_MAGNITUDE = (
    (-20_000, 30_000, DAY_NUMBERS),
    (30_000, 80_000, Scale("spreadsheet serial dates", DAY_MICROSECONDS, _SERIAL_OF_1970)),
    (19_000_101, 22_000_101, DIGITS),
    *EPOCHS,
)


def scale_for(largest: float) -> Scale | None:
    return next((scale for low, high, scale in _BY_MAGNITUDE if low <= largest < high), None)
