"""A lake table as the input of a load or of an experiment."""

import copy
import os
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path

import pyarrow as pa

from shoal.ingest.sources.base import Input, ReadOptions, Target
from shoal.ingest.sources.find import table_format
from shoal.ingest.sources.open import Source
from shoal.ingest.sources.origin import short_hash
from shoal.lake.lakes import Lakes
from shoal.lake.reading.rows import FOOTER_THREADS, SplitReader, split_ranges, splits_of
from shoal.lake.storage import is_local, split_location
from shoal.lake.table import LakeFile, LakeTable, Moment, Split, digest
from shoal.scheduling.threads import run_fragments
from shoal.storage.cache.disk_cache import open_cache
from shoal.storage.format.reader import NOT_COUNTED, ValueRange
from shoal.types import dtypes
from shoal.types.arrow_as_text import storable, storable_type

_COMPRESSION = 8


def _is_url(source: object) -> bool:
    schemes = ("s3", "s3a", "gs", "abfss", "hdfs", "file")
    return isinstance(source, str) and "://" in source and split_location(source)[0] in schemes


def for_loading(lakes: Lakes, source: Source, options: ReadOptions) -> Sequence[Source]:
    """Plain files in a store are loaded as local ones are, so that the table knows each of them."""
    if _is_url(source) and is_local(source):
        source = split_location(source)[2]
    if _is_url(source) and (files := lakes.plain_files(source)) is not None:
        return files
    table = find_lake_table(lakes, source, None)
    return [LakeInput(lakes, table, options) if table else source]


def find_lake_table(lakes: Lakes, source: object, moment: Moment | None) -> LakeTable | None:
    """The table that an input names: through a catalog, by a URL, or by a folder that has a table's metadata."""
    if isinstance(source, LakeTable):
        return source
    if type(source) is not str and not isinstance(source, Path):
        return None
    if lakes.has(source) and not Path(source).is_file():
        return lakes.table(str(source), moment)
    if _is_url(source):
        return lakes.at(str(source), moment)
    path = os.path.expanduser(source)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    return lakes.at(os.path.abspath(path), moment) if path and table_format(Path(path)) else None  # noqa: PTH100


class LakeInput(Input):
    compression = _COMPRESSION
    is_table = True

    def __init__(self, lakes: Lakes, table: LakeTable, options: ReadOptions) -> None:
        super().__init__(f"table {table.name}", sum(each.size_bytes for each in table.files), options)
        self.table, self.by_name = table, {each.name: each for each in table.columns}
        self.guesses += table.notes
        cache = open_cache(lakes.paths) if lakes.paths else None
        if cache is not None:
            cache.begin([table.cache_id])
        self.access = table.access(cache)
        # A part has one file or one split.
        self._files: Sequence[LakeFile] = table.files
        self._split: Split | None = None
        self._encoded: Sequence[str] = ()
        self._keeps_rows = True

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.schema([(each.name, storable_type(each.kind)) for each in self.table.columns])

    @cached_property
    def states(self) -> list[int]:
        meaning = short_hash(*sorted(each.column.id for each in self.table.columns))
        return list(accumulate((each.rows_identity for each in self.table.files), short_hash, initial=meaning))

    def pass_over(self, row_count: int) -> int:
        files, self._passed_over_count = deque(self.table.files), 0
        while files and files[0].deletes is None and files[0].row_count is not None:
            if self._passed_over_count + files[0].likely_rows > row_count:
                break
            self._passed_over_count += files.popleft().likely_rows
        self._files = list(files)
        return self._passed_over_count

    @property
    def digest(self) -> bytes:
        return self.states[-1].to_bytes(8)

    @property
    def known_digests(self) -> list[bytes]:
        """A table knows it by where it lies, whatever it has now."""
        return [bytes.fromhex(digest(self.table.storage.locate(self.table.location)[1]))]

    def _splits(self) -> Iterator[Split]:
        if self._split is not None:
            return iter([self._split])
        return (split for file in self._files for split in splits_of(self.access, file))

    def raw_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        own = [self.by_name[name] for name in columns]
        encoded = [each for each in own if each.name in self._encoded and each.kind == pa.string()]
        access = self.access if self._keeps_rows else self.access._replace(cache=None)
        for split in self._splits():
            for batch in SplitReader(access, split, own, encoded):
                arrays = [
                    storable(values if each in encoded else values.cast(each.kind), keeps_nan=each.name in self._nested)
                    for each, values in zip(own, batch.columns, strict=True)
                ]
                yield pa.record_batch(arrays, list(columns))

    def _part(self, file: LakeFile, split: Split | None, encoded: Sequence[str]) -> "LakeInput":
        part = copy.copy(self)
        part._files, part._split, part._encoded = [file], split, encoded
        share = (split.row_count or 1) / file.likely_rows if split and split.row_count else 1
        part.size_bytes = int(file.size_bytes * min(share, 1))
        return part

    def of_file(self, file: LakeFile, encoded: Sequence[str]) -> "LakeInput":
        """For a reader that caches the rows in a form of its own."""
        part = self._part(file, None, encoded)
        part._keeps_rows = False
        return part

    def parts(self, encoded: Sequence[str]) -> Sequence[Input]:
        splits = run_fragments(partial(splits_of, self.access), self._files, FOOTER_THREADS)
        return [self._part(split.file, split, encoded) for own in splits for split in own]

    def locate(self, row: int) -> str:
        if len(self._files) != 1 or self._passed_over_count:
            return super().locate(row)
        return f"{self._files[0].location}, {super().locate(row + (self._split.first_row if self._split else 0))}"

    def value_range(self, target: Target) -> ValueRange | None:
        column = self.by_name.get(self.own_name(target.name) or "")
        if column is None or column.column.type != target.type or len(self._files) != 1 or self._files[0].deletes:
            return None
        if not (target.type.is_time or target.type in (dtypes.INT, dtypes.BIGINT)):
            return None
        splits = list(self._splits())
        ranges = [each for split in splits for each in split_ranges(self.access, split, column)]
        is_known = all(each.low is not None and each.null_count != NOT_COUNTED for each in ranges)
        if not ranges or not is_known or any(each.row_count is None for each in splits):
            return None
        lows, highs, null_counts, row_counts = zip(*ranges, strict=True)
        return ValueRange(min(lows), max(highs), sum(null_counts), sum(row_counts))
