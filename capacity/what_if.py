"""Changes to try on a forecast. Each takes effect today."""

from dataclasses import dataclass

import numpy as np

from shoal.capacity.history import Floats
from shoal.editlog.errors import InputError

PARTITIONS_PER_DAY = {"hour": 24.0, "day": 1.0, "week": 1 / 7, "month": 12 / 365, "year": 1 / 365}


@dataclass(frozen=True)
class NewTables:
    count: int
    buckets: int
    partitions: int = 1  # that each starts with
    partition_unit: str | None = None  # if it gains partitions as time passes
    retention_days: int | None = None

    def __post_init__(self) -> None:
        if self.partition_unit not in (None, *PARTITIONS_PER_DAY):
            raise InputError(
                f"--partition-unit is one of {', '.join(PARTITIONS_PER_DAY)}; not {self.partition_unit!r}."
            )
        if self.retention_days is not None and self.partition_unit is None:
            raise InputError("--keep needs --partition-unit, to tell how many partitions that is.")

    def partitions_after(self, ahead: Floats) -> Floats:
        """How many partitions each table has, on each of these days ahead."""
        rate = PARTITIONS_PER_DAY.get(self.partition_unit or "", 0.0)
        most = np.inf if self.retention_days is None else max(self.retention_days * rate, 1)
        return np.asarray(np.minimum(self.partitions + np.floor(ahead * rate), most))

    def describe(self) -> str:
        growth = f", one more each {self.partition_unit}" if self.partition_unit else ""
        kept = f", kept for {self.retention_days} days" if self.retention_days else ""
        partitions = "1 partition" if self.partitions == 1 else f"{self.partitions:,} partitions"
        return f"{self.count:,} more tables of {self.buckets:,} buckets and {partitions}{growth}{kept}"


@dataclass(frozen=True)
class RetentionChange:
    days: int
    previous_days: int | None = None  # None if nothing is dropped now

    def apply(self, futures: Floats, ahead: Floats, past_ahead: Floats, past: Floats) -> Floats:
        """`futures` has a row for each future. `past` is the history, on days that count back from 0."""
        if self.previous_days is not None:
            # Tablets are in proportion to the days kept. Fewer go at once; more have to accumulate.
            return futures * np.minimum(self.previous_days + ahead, self.days) / self.previous_days
        # What was added longer ago than this is dropped. The history's first tablets are of unknown age, and stay.
        times, added = np.append(past_ahead[:-1], ahead), []
        for future in futures:
            added.append(np.interp(ahead - self.days, times, np.append(past[:-1], future)) - past[0])
        return np.asarray(futures - np.maximum(added, 0))

    def describe(self) -> str:
        if self.previous_days:
            return f"a retention of {self.days} days instead of {self.previous_days}"
        return f"a retention of {self.days} days"
