"""Text files: cut by given options, as a Stream Load's body is; or told by their content, as `shoal load` does."""

import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import pyarrow as pa

from shoal.editlog.errors import InputError
from shoal.expressions import column_values
from shoal.ingest.pipeline import Block, without_empty_text
from shoal.ingest.sources.base import ReadOptions, Target
from shoal.ingest.sources.delimited import DelimitedInput
from shoal.ingest.sources.file import EmptyFile, FileInput
from shoal.ingest.sources.find import FoundFile
from shoal.ingest.sources.open import open_file
from shoal.ingest.stream import decode
from shoal.ingest.stream.spec import StreamSpec
from shoal.lake.columns import LakeColumn
from shoal.lake.storage import Storage, is_local
from shoal.lake.table import Access, Decoder, Split
from shoal.recovery.store.scratch import Scratch

_CODECS = {".gz": "gzip", ".deflate": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_UNREAD_SUFFIXES = (".snappy", ".lzo", ".lz4")  # Hadoop has framings of its own for these.
_NO_LIMITS = decode.BodyLimits(sys.maxsize, sys.maxsize)


@contextmanager
def _body(storage: Storage, location: str, spec: StreamSpec) -> Iterator[decode.Body]:
    suffix = PurePosixPath(location).suffix.lower()
    if suffix in _UNREAD_SUFFIXES and not spec.codec:
        raise InputError(f"Text that is compressed as {suffix} is not supported, as in {location}. Use gzip or zstd.")
    with storage.open(location) as file:
        yield decode.Body(file, spec.codec or _CODECS.get(suffix), _NO_LIMITS)


def field_count(storage: Storage, location: str, spec: StreamSpec) -> int:
    with _body(storage, location, spec) as body:
        return decode.first_field_count(body, spec)


@dataclass(frozen=True)
class DelimitedDecoder(Decoder):
    spec: StreamSpec
    names: tuple[str, ...]
    may_be_short: bool = False  # Files from before a column was added lack the last fields.
    is_slow = True

    def batches(
        self, access: Access, split: Split, columns: Sequence[LakeColumn], encoded: Collection[LakeColumn]
    ) -> Iterator[pa.RecordBatch]:
        location, names, first_row = split.file.location, list(self.names), 0
        if self.may_be_short:
            count = field_count(access.storage, location, self.spec)
            names = [*names, *map(str, range(count))][:count]
        with _body(access.storage, location, self.spec) as body:
            for block in (each() for each in decode.read_csv(body, self.spec, names)):
                if block.bad_count:
                    raise InputError(f"{location} has a row that cannot be read. {block.reasons[0][:300]}")
                yield _converted(block, columns, location, first_row)
                first_row += block.row_count


def _converted(block: Block, columns: Sequence[LakeColumn], location: str, first_row: int) -> pa.RecordBatch:
    present = (each.column for each in columns if each.name in block.fields)
    given = {column: without_empty_text(column, block.fields[column.name]) for column in present}
    converted = column_values.convert(given, lambda row: f"{location}, row {first_row + row + 1:,}")
    return pa.record_batch({each.name: values for each, values in converted.items()} | {"": pa.nulls(block.row_count)})


@dataclass(frozen=True)
class InferringDecoder(Decoder):
    separator: str | None = None
    reader: type[FileInput] | None = None
    is_slow = True

    def open(self, storage: Storage, location: str) -> FileInput:
        """An input reads its file several times, so one from elsewhere is copied for as long as the input lives."""
        if is_local(location):
            found = FoundFile(Path(storage.locate(location)[1]), location)
        else:
            scratch = Scratch()
            found = FoundFile(
                scratch.path / f"file{''.join(PurePosixPath(location).suffixes)}", location, scratch=scratch
            )
            storage.copy(location, found.path)
        opened = open_file(found, ReadOptions())
        if self.reader and not isinstance(opened, (self.reader, EmptyFile)):
            raise InputError(f'{location} does not have the "format" that was given. Correct that, or leave it out.')
        if self.separator and isinstance(opened, DelimitedInput):
            return DelimitedInput(found, ReadOptions(), self.separator)
        return opened

    def batches(
        self, access: Access, split: Split, columns: Sequence[LakeColumn], encoded: Collection[LakeColumn]
    ) -> Iterator[pa.RecordBatch]:
        source = self.open(access.storage, split.file.location)
        if not source.columns:
            return
        if columns:
            yield from source.read([Target(each.name, each.column.type.stored) for each in columns])
        else:
            yield from source.raw_batches(source.columns[:1])
