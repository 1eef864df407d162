"""Memory as a base plus so much for each tablet: from published figures, or for Shoal from its arrays."""

from typing import NamedTuple

from shoal.capacity import shoal_model
from shoal.editlog.errors import InputError


class Profile(NamedTuple):
    name: str
    bytes_per_tablet: float
    base_bytes: float
    checkpoint_factor: float  # the tablets' memory during a checkpoint, over what it is otherwise
    source: str

    def memory_bytes(self, tablets: float, *, is_peak: bool = False) -> float:
        return self.base_bytes + self.bytes_per_tablet * (self.checkpoint_factor if is_peak else 1) * tablets

    def tablets_in(self, limit_bytes: float, *, is_peak: bool = False) -> int:
        per_tablet = self.bytes_per_tablet * (self.checkpoint_factor if is_peak else 1)
        return max(int((limit_bytes - self.base_bytes) / per_tablet), 0)


def shoal_profile(array_bytes: float, tablets: float, source: str) -> Profile:
    per_tablet = (shoal_model.resident_bytes(array_bytes) - shoal_model.BASE_BYTES) / tablets
    return Profile("shoal", per_tablet, shoal_model.BASE_BYTES, shoal_model.CHECKPOINT_FACTOR, source)


_TYPICAL = shoal_model.Shape(tables=1, partitions=100, tablets=1600, files=100, labels=100)
_KWAI = 'Kwai, "From Spark to Apache Doris"'
# Doris and StarRocks checkpoint by building a second catalog in the same heap.
PROFILES = {
    "shoal": shoal_profile(
        _TYPICAL.array_bytes, _TYPICAL.tablets, "Shoal's arrays, for 100 partitions of 16 buckets with one file each"
    ),
    "doris": Profile("doris", 11_000, 0, 2, f"{_KWAI}: the average in production"),
    "doris-cloud": Profile("doris-cloud", 1_490, 0, 2, f"{_KWAI}: 1.49 GB in a test of a million tablets"),
    "starrocks": Profile(
        "starrocks", 12_800, 0, 2, "StarRocks' guide to frontend memory: 128 GB for 10 million tablets"
    ),
}


def find_profile(name: str) -> Profile:
    if name.lower() not in PROFILES:
        raise InputError(f"There is no profile {name!r}. The profiles are: {', '.join(PROFILES)}.")
    return PROFILES[name.lower()]
