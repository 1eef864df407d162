"""Turns a stream of rows into staged files: sort into runs, give users their slots, write a file per partition."""

import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.edits import AppendDictionary, Rowset
from shoal.recovery.progress import Progress
from shoal.recovery.staging import Staging
from shoal.scheduling.threads import run_fragments
from shoal.storage.dictionary.slots import Dictionary
from shoal.storage.format.layout import NO_SLOT, SLOT, stored_columns
from shoal.storage.format.writer import TINY_ROWS, row_groups, write_rowset
from shoal.storage.partitions.details import Range
from shoal.storage.partitions.router import Router, check_partition_count
from shoal.storage.write import sorted_runs
from shoal.types import arrow

_SMALL_ROWS = 256
_PARALLEL_ROWS = 20_000  # below this, starting threads costs more than they save


class StagedRows(NamedTuple):
    router: Router
    rowsets: dict[Range, Rowset]
    dictionary_length: int  # every slot in them is among this many


def _chunks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    gathered: list[pa.RecordBatch] = []
    size_bytes = 0
    for batch in batches:
        if len(batch):
            gathered.append(batch)
            size_bytes += arrow.size_bytes(batch)
        if size_bytes >= sorted_runs.RUN_BYTES:
            yield pa.concat_batches(gathered)
            gathered, size_bytes = [], 0
    if gathered:
        yield pa.concat_batches(gathered) if len(gathered) > 1 else gathered[0]


class RowsetWriter:
    """Call `read`, then `assign_slots` if the table has slots, then `write`."""

    def __init__(self, router: Router, threads: int, progress: Progress, spill_folder: Path) -> None:
        self.threads, self.progress = threads, progress
        self.router, self._table = router, router.table
        self._store = sorted_runs.RunStore(spill_folder)

    @property
    def row_count(self) -> int:
        return self._store.row_count

    @property
    def ranges(self) -> list[Range]:
        return self._store.ranges

    @property
    def is_small(self) -> bool:
        return self.row_count <= _SMALL_ROWS

    def read(self, batches: Iterable[pa.RecordBatch]) -> None:
        first = 0 if self._table.schema.bucket_by else random.randrange(self._table.buckets)  # spreads small loads

        def sort(numbered: tuple[int, pa.RecordBatch]) -> sorted_runs.Run:
            return sorted_runs.sort_run(numbered[1], numbered[0], self.router)

        for run in run_fragments(sort, enumerate(_chunks(batches), first), self.threads):
            self._store.add(run)
            check_partition_count(len(self._store.ranges), self._table)
            self.progress("Reading rows", self.row_count, None)
        self._store.finish()
        if self.row_count < _PARALLEL_ROWS:
            self.threads = 1

    def tablets(self) -> Iterator[tuple[Range, int, pa.Table]]:
        """Yields each tablet's rows as they were read, with its partition's range and its bucket."""
        for within in self._store.ranges:
            for bucket in self._store.buckets(within):
                rows = pa.Table.from_batches(run.rows[span] for run, span in self._store.cells(bucket, within))
                yield within, bucket, rows
                self._store.release(len(rows))

    def assign_slots(self, dictionary: Dictionary, staging: Staging) -> AppendDictionary | None:
        """The slots hold only if the edit that this returns is committed."""
        key = self._table.schema.key_columns[0].name

        def assign(bucket: int) -> pa.Table:
            cells = list(self._store.cells(bucket))
            encoded = pc.dictionary_encode(pa.chunked_array([run.rows.column(key)[span] for run, span in cells]))
            slots, entries = dictionary.assign(bucket, encoded.chunks[-1].dictionary)
            slots = np.append(slots, np.int32(NO_SLOT))
            for (run, span), chunk in zip(cells, encoded.chunks, strict=True):
                codes = chunk.indices.fill_null(len(slots) - 1) if chunk.null_count else chunk.indices
                run.slots[span] = slots[arrow.raw_values(codes, np.int32)]
            self._store.release(len(encoded))
            return entries

        def new_entries() -> Iterator[tuple[int, pa.Table]]:
            buckets = self._store.buckets()
            for done, entries in enumerate(run_fragments(assign, buckets, self.threads)):
                yield buckets[done], entries
                self.progress("Giving users their slots", done + 1, len(buckets))

        return dictionary.stage(staging, new_entries())

    def write(self, staging: Staging) -> dict[Range, Rowset]:
        ranges, columns = self._store.ranges, stored_columns(self._table)
        schema, written_rows = self._table.schema, 0

        def tablet_groups(bucket: int, within: Range) -> Iterator[tuple[int, pa.Table]]:
            nonlocal written_rows
            names = [column.name for column in columns]
            pieces = (
                pa.table(run.rows[span].columns + ([run.slots[span]] if SLOT in columns else []), names)
                for run, span in self._store.cells(bucket, within)
            )
            for group in row_groups(pieces, self._table):
                yield bucket, group
                self._store.release(len(group))
                written_rows += len(group)
                self.progress("Writing rows", written_rows, self.row_count)

        def write_partition(within: Range) -> Rowset | None:
            groups = (each for bucket in self._store.buckets(within) for each in tablet_groups(bucket, within))
            return write_rowset(staging, self._table.id, columns, groups, schema, is_tiny=self.row_count < TINY_ROWS)

        rowsets = list(run_fragments(write_partition, ranges, self.threads))
        return {each: rowset for each, rowset in zip(ranges, rowsets, strict=True) if rowset is not None}
