"""A run's inputs once they are colocated, whether they are tables or were streamed."""

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow as pa

from shoal.catalog.schema import Column
from shoal.experiments.spec.clocks import SourceClock
from shoal.native.working_arrays import Longs
from shoal.scheduling.job import Owner
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.order.run_store import RunPlan
from shoal.storage.order.sorted_run import Chunk


def extreme_of(chunks: Iterable[Chunk], column: Column, *, is_largest: bool) -> float | None:
    ends = (chunk.range(column)[is_largest] for chunk in chunks)
    found = [float(end) if isinstance(end, float) else int(end) for end in ends if end is not None]
    return (max if is_largest else min)(found, default=None)


class Relation(ABC):
    """The assignments, the users or one source of events."""

    columns: Mapping[str, Column]
    key: Column
    row_count: int  # It may have fewer, if rows have yet to merge.
    is_complete = True  # False if some rows were passed over, so that their ids are not known

    @property
    def has_rows(self) -> bool:
        return self.row_count > 0

    @abstractmethod
    def chunks(self) -> Mapping[int, Sequence[Chunk]]:
        """By bucket, the rows that have slots."""

    @abstractmethod
    def time_chunks(self) -> Iterator[Chunk]:
        """All rows, with at least their times. No file is opened before it is needed."""

    def extreme(self, column: Column, *, is_largest: bool) -> float | None:
        """Returns a column's least or greatest value, from statistics."""
        return extreme_of(self.time_chunks(), column, is_largest=is_largest)

    def latest_samples(self, column: Column) -> Iterator[Iterable[Chunk]]:
        """Yields sets of chunks, each of which shows fairly how the latest rows fall on days."""
        yield self.time_chunks()

    @abstractmethod
    def ids(self) -> Iterator[pa.Array]:
        """Yields the ids of its rows. They may repeat."""

    @abstractmethod
    def with_ids(self, columns: Sequence[Column]) -> Iterator[list[pa.Array]]:
        """Yields batches of its rows, each as their ids and then these columns."""

    @abstractmethod
    def plan_runs(self, clock: SourceClock | None) -> tuple[Mapping[int, Sequence[RunPlan]], Counter[str]]:
        """Says what each bucket reads, and tallies the events that none does."""


class Colocated(ABC):
    assignments: Relation
    sources: list[Relation]
    users: Relation | None
    slot_counts: list[int]  # by bucket
    owner: Owner | None = None  # of the buckets, if backends can read them
    cache: Cache | None = None
    spill_folder: Path | None = None

    def with_sources(self, places: Sequence[int]) -> "Colocated":
        narrowed = copy.copy(self)
        narrowed.sources = [self.sources[at] for at in places]
        return narrowed

    @abstractmethod
    def id_at(self, bucket: int, slot: int) -> str: ...

    @abstractmethod
    def shared_likenesses(self) -> Longs:
        """Returns the likenesses that several of the inputs' text ids have."""
