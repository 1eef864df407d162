"""A load's rows between reading and writing: runs sorted by partition and bucket, spilled to disk if many."""

import mmap
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.catalog.schema import DUPLICATE, Column, Schema
from shoal.editlog import disk
from shoal.native.counting_sort import counting_sort
from shoal.storage.partitions.bucket_hash import hashes_of
from shoal.storage.partitions.details import Range
from shoal.storage.partitions.router import Router
from shoal.types import arrow

RUN_BYTES = 48 << 20
MEMORY_BYTES = 256 << 20  # of runs that are kept without spilling
_RESIDENT_ROWS = 1 << 20  # how many rows may be read from the spill before its pages are handed back


@dataclass
class Run:
    rows: pa.RecordBatch
    starts: dict[Range, list[int]]  # by partition: where each bucket's rows start, and where the last one's end
    slots: NDArray[np.int32]  # beside the rows; filled in once the dictionary has been consulted


def hashed_columns(schema: Schema) -> list[Column]:
    """Those that decide a row's bucket, for as long as the table lasts."""
    if schema.bucket_by or schema.model == DUPLICATE:
        return list(schema.key_columns)
    # Any bucket would do, but rows that merge must meet in one. They still do after a column is added to the key.
    return [schema.column(each) for each in schema.first_key or schema.sort_by]


def sort_run(rows: pa.RecordBatch, sequence: int, router: Router) -> Run:
    schema = router.table.schema
    ranges, range_codes = router.route(rows)
    counts = np.array([router.buckets(each) for each in ranges], np.uint32)
    firsts = np.array([0, *accumulate(counts.tolist())], np.int32)
    keys = [rows.column(column.name) for column in hashed_columns(schema)]
    hashes = hashes_of(keys) if keys else np.full(len(rows), sequence, np.uint32)
    is_even = range_codes is None or counts.min() == counts.max()
    codes = (hashes % (counts[0] if is_even else counts[range_codes])).view(np.int32)
    if range_codes is not None:
        codes += firsts.take(range_codes)
    order, starts = counting_sort(codes, int(firsts[-1]))
    by_range = {each: starts[firsts[at] : firsts[at + 1] + 1].tolist() for at, each in enumerate(ranges)}
    return Run(rows.take(order), by_range, np.zeros(len(rows), np.int32))


class RunStore:
    """Add all runs, call `finish`, then read. The spill file has no name, so even a kill leaves nothing behind."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._runs: list[Run] = []
        self._kept_bytes = 0
        self._file: IO[bytes] | None = None
        self._spilled: list[tuple[Run, int, int, int]] = []  # with the offset and size of its rows, and their count
        self._map: mmap.mmap | None = None
        self._touched_rows = 0
        self._lock = threading.Lock()
        self._by_range: dict[Range, list[Run]] = {}
        self.row_count = 0

    @property
    def ranges(self) -> list[Range]:
        return sorted(self._by_range)

    def add(self, run: Run) -> None:
        self.row_count += len(run.rows)
        self._runs.append(run)
        for each in run.starts:
            self._by_range.setdefault(each, []).append(run)
        self._kept_bytes += arrow.size_bytes(run.rows)
        if self._kept_bytes > MEMORY_BYTES:
            self._spill(run)

    def finish(self) -> None:
        if self._file is None:
            return
        with disk.writing(self._folder), self._file:
            self._file.flush()
            self._map = mmap.mmap(self._file.fileno(), 0)
        whole = pa.py_buffer(self._map)
        for run, offset, size_bytes, count in self._spilled:
            run.rows = pa.ipc.read_record_batch(whole.slice(offset, size_bytes), run.rows.schema)
            run.slots = np.frombuffer(self._map, np.int32, count, offset + size_bytes)

    def buckets(self, within: Range | None = None) -> list[int]:
        """Those that have rows."""
        starts = [run.starts[each] for each in ([within] if within else self._by_range) for run in self._by_range[each]]
        if len(starts) == 1:
            return [bucket for bucket, (start, stop) in enumerate(pairwise(starts[0])) if start < stop]
        return np.flatnonzero(np.diff(starts).any(axis=0)).tolist() if starts else []

    def cells(self, bucket: int, within: Range | None = None) -> Iterator[tuple[Run, slice]]:
        """Where a bucket's rows are, in the order in which they were read."""
        for each in [within] if within else self._by_range:
            for run in self._by_range[each]:
                start, stop = run.starts[each][bucket : bucket + 2]
                if start < stop:
                    yield run, slice(start, stop)

    def release(self, row_count: int) -> None:
        """Say that rows have been dealt with, so that the mapped spill does not come to fill memory."""
        with self._lock:
            self._touched_rows += row_count
            if self._map is not None and self._touched_rows >= _RESIDENT_ROWS:
                self._touched_rows = 0
                self._map.madvise(mmap.MADV_DONTNEED)  # the mapping is shared, so nothing written is lost

    def _spill(self, run: Run) -> None:
        with disk.writing(f"a temporary file in {self._folder}"):
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            content = run.rows.serialize()
            self._spilled.append((run, self._file.tell(), content.size, len(run.rows)))
            # The slots' space is really written, since a full disk would answer a mapped write with a signal.
            self._file.writelines((content, run.slots.data, bytes(-run.slots.nbytes % 8)))
        run.rows, run.slots = pa.RecordBatch.from_pylist([], run.rows.schema), np.zeros(0, np.int32)
