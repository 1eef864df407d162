"""What a fragment asks of any table whose rows it hands to DuckDB: the home's, or a lake's."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import pyarrow as pa

from shoal.scheduling.job import Job

# Each read goes through this, which counts its rows and its time, and raises if the query has ended.
Meter = Callable[[Callable[[], pa.RecordBatch | None]], pa.RecordBatch | None]


class TableSource(Protocol):
    """It is plain data, which a backend can be sent."""

    @property
    def schema(self) -> pa.Schema: ...

    @property
    def row_count(self) -> int: ...

    def widening_sql(self, feed_name: str) -> str | None:
        """The query that gives a feed's columns their declared types, if they need one."""

    def batches(self, places: Sequence[int], job: Job, threads: int, meter: Meter) -> Iterator[pa.RecordBatch]:
        """Yields the live rows, with the columns at these places of the schema."""
