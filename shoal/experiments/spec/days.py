"""Where days begin. Times are microseconds since 1970 in UTC, and days are counted from 1970 in the run's zone."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.native.working_arrays import Longs
from shoal.types import arrow, time_zones
from shoal.types.dtypes import DAY_MICROSECONDS

_EPOCH = datetime(1970, 1, 1)
_FIRST_DAY, _LAST_DAY = -719_160, 2_932_894  # These are just inside the years 1 to 9999, for which zones have rules.


def local_days(times: Longs, zone: str | None) -> Longs:
    if zone is None:
        return times // DAY_MICROSECONDS
    found = time_zones.find_zone(zone)
    if not isinstance(found, ZoneInfo):
        return (times + time_zones.offset_seconds(zone, 0) * 1_000_000) // DAY_MICROSECONDS
    within = np.clip(times, _FIRST_DAY * DAY_MICROSECONDS, _LAST_DAY * DAY_MICROSECONDS)
    offsets = arrow.integer_values(pc.local_timestamp(pa.array(within, pa.timestamp("us", found.key)))) - within
    return (times + offsets) // DAY_MICROSECONDS


def local_day(time: int, zone: str | None) -> int:
    return int(local_days(np.array([time]), zone)[0])


def day_start(day: int, zone: str | None) -> int:
    if zone is None or not _FIRST_DAY <= day <= _LAST_DAY:
        return day * DAY_MICROSECONDS
    midnight = (_EPOCH + timedelta(days=day)).replace(tzinfo=time_zones.find_zone(zone))
    return (midnight - _EPOCH.replace(tzinfo=UTC)) // timedelta(microseconds=1)


def day_starts(days: Longs, zone: str | None) -> Longs:
    days = days.clip(-2 * _LAST_DAY, 2 * _LAST_DAY)  # The start of a user without a time would overflow.
    if zone is None:
        return days * DAY_MICROSECONDS
    distinct, places = np.unique(days, return_inverse=True)
    return np.array([day_start(day, zone) for day in distinct.tolist()], np.int64)[places]
