"""Reads a lake table's files as the Arrow batches that a feed hands to DuckDB."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

import pyarrow as pa

from shoal.ingest.stream.decode import in_zone
from shoal.lake.columns import LakeColumn, has_moments
from shoal.lake.reading.rows import FOOTER_THREADS, SplitReader, kind_read
from shoal.lake.reading.searched import PickedSplit, only_rows
from shoal.lake.storage import is_local
from shoal.lake.table import Access, Split
from shoal.scheduling.job import Job
from shoal.scheduling.threads import run_fragments
from shoal.sql.executor.source import Meter
from shoal.sql.optimizer.lake_pruning import wanted_splits
from shoal.sql.planner.plan import LakeScan
from shoal.storage.cache.disk_cache import Cache
from shoal.types import arrow

_HELD_BYTES = 64 << 20  # A split that decodes to more is read only as its rows are taken.
_VALUE_BYTES = 8


def _is_encoded(access: Access, scan: LakeScan, column: LakeColumn) -> bool:
    """The largest file stands for the others."""
    if column.kind != pa.string() or not len(scan.places):
        return False
    file = scan.table.files[scan.places[scan.table.likely_rows[scan.places].argmax()]]
    return column.name in file.constants or file.decoder.has_few_values(access, file, column)


class LakeSource:
    """Plain data, with only its own files, so that it can be sent to a backend."""

    def __init__(self, scan: LakeScan, places: Sequence[int], used_names: Collection[str], cache: Cache | None) -> None:
        table = scan.table
        by_column = {each.column: each for each in table.columns}
        named = {name: by_column[column] for name, column in scan.columns.items() if column in by_column}
        self._given = [column for column in scan.columns.values() if column not in by_column]  # These come last.
        self._access, self._columns = table.access(cache), list(named.values())
        self._files, self._is_local = [table.files[at] for at in places], is_local(table.location)
        self._domains, self._zone = scan.row_group_domains, scan.zone
        self._encoded = {
            each for name, each in named.items() if name in used_names and _is_encoded(self._access, scan, each)
        }
        fields = [(name, self._kind(each)) for name, each in named.items()]
        self.schema = pa.schema([*fields, *((each.name, pa.float64()) for each in self._given)])
        self.row_count = scan.rows_in(places)
        self._picked = None
        if scan.picked is not None:
            self._picked = [each for file in self._files for each in scan.picked[file.location]]

    def _kind(self, column: LakeColumn) -> pa.DataType:
        return arrow.data_type(column.column.type) if has_moments(column.kind) else kind_read(column, self._encoded)

    def widening_sql(self, feed_name: str) -> str | None:
        return None

    def batches(self, places: Sequence[int], job: Job, threads: int, meter: Meter) -> Iterator[pa.RecordBatch]:
        wanted_names = [self.schema.names[at] for at in places]
        places = [at for at in places if at < len(self._columns)]
        cache = self._access.cache
        access = self._access._replace(cache=cache and cache.on(job))
        columns, names = [self._columns[at] for at in places], [self.schema.names[at] for at in places]
        moments = [at for at, each in enumerate(columns) if has_moments(each.kind)]

        def rows_of(split: Split, picked: PickedSplit | None = None) -> Iterator[pa.RecordBatch]:
            reader = iter(SplitReader(access, split, columns, self._encoded))
            reader = reader if picked is None else only_rows(reader, picked.rows)
            while (batch := meter(partial(next, reader, None))) is not None:
                for at in moments:
                    batch = batch.set_column(at, "", in_zone(batch[at], self._zone).cast(self._kind(columns[at])))
                yield batch.rename_columns(names) if names else batch

        def read(split: Split) -> Iterable[pa.RecordBatch]:
            size_bytes = split.decoded_bytes or 10 * split.file.size_bytes
            is_small = size_bytes + (split.row_count or 0) * len(columns) * _VALUE_BYTES <= _HELD_BYTES
            return list(rows_of(split)) if is_small else rows_of(split)

        def read_picked(picked: PickedSplit) -> Iterator[pa.RecordBatch]:
            done_count = 0
            for batch in rows_of(picked.split, picked):
                for column, values in picked.given.items():
                    batch = batch.append_column(column.name, values.slice(done_count, len(batch)))
                done_count += len(batch)
                yield batch.select(wanted_names)

        if self._picked is not None:
            return chain.from_iterable(map(read_picked, self._picked))
        find = partial(wanted_splits, access, self._domains)
        splits = chain.from_iterable(run_fragments(find, self._files, 1 if self._is_local else FOOTER_THREADS))
        return chain.from_iterable(run_fragments(read, splits, threads if self._is_local else 2 * threads + 2))
