"""Reads a scan's chunks as the Arrow batches that a feed hands to DuckDB."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.schema import Column
from shoal.expressions.duckdb_pool import quote
from shoal.scheduling.job import Job
from shoal.scheduling.threads import run_fragments
from shoal.sql.executor.source import Meter
from shoal.sql.optimizer.narrow_sums import narrow_type
from shoal.sql.planner.plan import Scan, ScanChunk
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.format.layout import NO_SLOT, SLOT
from shoal.storage.format.reader import is_tiny, read_footer, read_tiny_row_groups
from shoal.storage.scan import picked_rows
from shoal.storage.scan.cached_columns import are_cached, narrow_decimal
from shoal.storage.scan.picked_rows import PickedRows
from shoal.storage.scan.substrings import rows_that_may_contain
from shoal.storage.scan.tablets import LiveRows, MergedTablet, RowGroup
from shoal.types import arrow
from shoal.types.duckdb_types import duck_type

_TINY_PER_BATCH = 128
_ENCODED = pa.dictionary(pa.int32(), pa.string())


def _is_encoded(column: Column, sample: ScanChunk | None) -> bool:
    if not column.type.is_text or sample is None or isinstance(sample, MergedTablet | PickedRows):
        return False
    file, number = sample.row_groups[0]
    footer = read_footer(file)
    return column.id in footer.positions and footer.chunk(number, column).has_dictionary_page


def _batched_picks(chunks: Iterable[PickedRows]) -> Iterator[list[ScanChunk]]:
    batch, weight = list[ScanChunk](), 0
    for chunk in chunks:
        batch.append(chunk)
        if (weight := weight + chunk.weight) >= picked_rows.MOST_WEIGHT:
            yield batch
            batch, weight = [], 0
    if batch:
        yield batch


def batched(chunks: Sequence[ScanChunk]) -> Iterator[list[ScanChunk]]:
    """Groups chunks into batches, as each has a fixed cost. Picked rows go together, and so do those of tiny files."""
    if chunks and isinstance(chunks[0], PickedRows):
        yield from _batched_picks(each for each in chunks if isinstance(each, PickedRows))
        return
    for are_tiny, run in groupby(chunks, lambda each: isinstance(each, RowGroup) and is_tiny(each.file)):
        while batch := list(islice(run, _TINY_PER_BATCH if are_tiny else 1)):
            yield batch


class ScanReader:
    """Reads a scan's rows for DuckDB.

    Text that its files hold as a dictionary stays one, so that DuckDB works on each value once.
    """

    def __init__(self, scan: Scan, cache: Cache | None) -> None:
        self._cache, self._substrings = cache, scan.substrings
        named = scan.used_columns or scan.columns
        key = scan.table.schema.key_columns[0] if scan.has_slot_as_key else None
        self._columns = [SLOT if column == key else column for column in named.values()]
        sample = next((chunk for chunks in scan.chunks.values() for chunk in chunks), None)
        self._encoded = {column for column in self._columns if _is_encoded(column, sample)}
        # DuckDB widens a few integers at a time, which costs far less than a wide copy of a large scan does here.
        self._widened = {name: each for name, each in scan.used_columns.items() if each.type.is_integer}
        self.schema = pa.schema(zip(named, (self._kind(scan, each) for each in self._columns), strict=True))

    def _kind(self, scan: Scan, column: Column) -> pa.DataType:
        if column in self._encoded:
            return _ENCODED
        if column in scan.summed or column in self._widened.values():
            return narrow_type(scan, column)
        return (narrow_decimal(column.type) if self._cache else None) or arrow.data_type(column.type)

    def widening_sql(self, feed_name: str) -> str | None:
        casts = [
            f"CAST({quote(name)} AS {duck_type(each.type)}) AS {quote(name)}" for name, each in self._widened.items()
        ]
        return f"SELECT * REPLACE ({', '.join(casts)}) FROM {feed_name}" if casts else None

    def is_effortless(self, chunk: ScanChunk, places: Sequence[int], job: Job) -> bool:
        """Whether its columns have only to be handed over from the cache."""
        if self._cache is None or self._substrings or isinstance(chunk, MergedTablet):
            return False
        columns = [self._columns[at] for at in places]
        if isinstance(chunk, PickedRows):
            stored = [each for each in columns if each not in chunk.given]
            return not stored or are_cached(next(chunk.by_group()).row_groups, stored, (), self._cache.on(job))
        live = chunk.live if isinstance(chunk, LiveRows) else None
        return are_cached(chunk.row_groups, columns, self._encoded, self._cache.on(job), live)

    def read(self, chunks: Sequence[ScanChunk], places: Sequence[int], job: Job) -> pa.RecordBatch:
        cache = self._cache.on(job) if self._cache else None
        if not places:
            counts = (
                c.range(self._columns[0], cache).row_count if isinstance(c, MergedTablet) else c.row_count
                for c in chunks
            )
            return pa.record_batch([pa.nulls(sum(counts))], ["none"]).select([])
        columns = [self._columns[at] for at in places]
        if isinstance(first := chunks[0], PickedRows):
            read = picked_rows.read_picked([each for each in chunks if isinstance(each, PickedRows)], columns, cache)
        elif len(chunks) > 1:
            groups = [(each.file, each.number) for chunk in chunks for each in chunk.row_groups]
            read = {column: read_tiny_row_groups(groups, column) for column in columns}
        else:
            read = first.read(columns, self._encoded, cache)
        fields = [self.schema.field(at) for at in places]
        arrays = []
        for field, column in zip(fields, columns, strict=True):
            array = read[column]
            if column == SLOT and len(array) and arrow.integer_values(array).min() == NO_SLOT:
                array = pc.if_else(pc.equal(array, NO_SLOT), None, array)
            arrays.append(array if array.type == field.type else array.cast(field.type, safe=False))
        return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))

    def sifted(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Leaves out rows that cannot matter to the query."""
        for name, wanted in self._substrings.items():
            if name in rows.schema.names:
                rows = rows_that_may_contain(rows, name, wanted)
        return rows


class StoredSource(NamedTuple):
    reader: ScanReader
    chunks: list[ScanChunk]
    row_count: int

    @property
    def schema(self) -> pa.Schema:
        return self.reader.schema

    def widening_sql(self, feed_name: str) -> str | None:
        return self.reader.widening_sql(feed_name)

    def batches(self, places: Sequence[int], job: Job, threads: int, meter: Meter) -> Iterator[pa.RecordBatch]:
        def read(chunks: list[ScanChunk]) -> pa.RecordBatch:
            return self.reader.sifted(meter(partial(self.reader.read, chunks, places, job)))

        # Threads pay for decoding. To hand over what the cache has, they would only contend for the GIL.
        # The two ends stand for the rest, since a new load comes last.
        is_light = all(self.reader.is_effortless(each, places, job) for each in (*self.chunks[:1], *self.chunks[-1:]))
        return run_fragments(read, batched(self.chunks), 1 if is_light else threads)
