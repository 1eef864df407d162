"""What all inputs from files share."""

import hashlib
import io
import os
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from shoal.editlog.errors import InputError
from shoal.ingest.sources.base import Converter, Input, ReadOptions, Target
from shoal.ingest.sources.find import FoundFile
from shoal.ingest.sources.hive import HivePartition
from shoal.types.identifiers import fold_header

MAX_LINE_BYTES = 4 << 20
GZIP_MAGIC = b"\x1f\x8b"


def open_text(path: Path) -> pa.NativeFile:
    """The file's bytes, inflated if it is gzipped, whatever its name."""
    with path.open("rb") as file:
        is_gzipped = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
    return pa.input_stream(pa.OSFile(str(path)), compression="gzip" if is_gzipped else None)


class FileInput(Input):
    """An input that has a file's own columns, and then those of its partition."""

    def __init__(self, file: FoundFile, options: ReadOptions) -> None:
        self.file = file
        self.path = file.path.absolute()  # a backend has another working directory
        self.partition = HivePartition(
            {}, {}, ()
        )  # set before the first read, once all the files of the source are known
        self._stamp = self._read_stamp()
        super().__init__(file.name, self._stamp[0], options)
        if file.passed_over:
            self.note(f"names that start with _ are not read unless you give them: {', '.join(file.passed_over[:20])}")

    @cached_property
    def schema(self) -> pa.Schema:
        added = [(name, self.partition.values[name].type) for name in self.partition_columns]
        return pa.schema([*self._file_schema, *added])

    @cached_property
    def partition_columns(self) -> Sequence[str]:
        """A column that is in the file too is read from the file. An empty file stays empty."""
        own = set(map(fold_header, self._file_schema.names))
        return [name for name in self.partition.values if own and fold_header(name) not in own]

    @property
    def digest(self) -> bytes:
        """Hashes the file with its partition, since two days with the same bytes are different rows."""
        return self._digest_within(self.partition.folders)

    @property
    def known_digests(self) -> list[bytes]:
        """How many of its folders counted in an earlier load depends on how the file was named then."""
        folders = self.file.folders
        return [self._digest_within(folders[depth:]) for depth in range(len(folders), -1, -1)]

    def take_digest(self) -> bytes:
        """Call this before the rows are read, since reading them finds out whether the file has changed meanwhile."""
        return self._content_digest

    def _digest_within(self, folders: Sequence[str]) -> bytes:
        if not folders:
            return self._content_digest
        return hashlib.sha256(self._content_digest + os.fsencode("/".join(folders))).digest()

    @cached_property
    def _content_digest(self) -> bytes:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    @cached_property
    def inflated_digest(self) -> bytes:
        """The digest of its bytes, as it was before the file was gzipped."""
        with open_text(self.path) as stream:
            return hashlib.file_digest(io.BufferedReader(stream), "sha256").digest()

    def raw_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        batches = self._partitioned_batches(columns) if self.partition_columns else self._file_batches(columns)
        return self._checked(batches)

    def _checked(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        try:
            yield from batches
            has_changed = self._read_stamp() != self._stamp
        except (OSError, pa.ArrowException) as error:
            raise self.unreadable(error) from error
        if has_changed:  # its label would stand for other content than was loaded
            raise InputError(f"{self.name} changed while it was being read. Wait until it is complete, then try again.")

    def _partitioned_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        own = [name for name in columns if name not in self.partition_columns]
        for batch in self._file_batches(own or self._file_schema.names[:1]):  # one column, to count the rows
            arrays = [
                batch.column(name) if name in own else pa.repeat(self.partition.values[name], len(batch))
                for name in columns
            ]
            yield pa.record_batch(arrays, list(columns))

    def _converter(self, own: str, target: Target) -> Converter:
        if own in self.partition_columns and target.type.is_text:
            text = pa.scalar(self.partition.texts[own], pa.string())
            return lambda values: pa.repeat(text, len(values))
        return super()._converter(own, target)

    @contextmanager
    def _text(self, newline: str | None = None) -> Iterator[io.TextIOWrapper]:
        try:
            with io.TextIOWrapper(open_text(self.path), "utf-8-sig", newline=newline) as file:
                yield file
        except (OSError, UnicodeError) as error:
            raise self.unreadable(error) from error

    def _lines(self) -> Iterator[str]:
        """Yields the lines with their line ends.

        A line that is over the limit is refused before the rest of it is read.
        """
        with self._text(newline="") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), ""), 1):
                if len(line) > MAX_LINE_BYTES:
                    raise InputError(
                        f"{self.name}, line {number}: the line is over {MAX_LINE_BYTES >> 20} MB. Correct it."
                    )
                yield line

    def unreadable(self, error: Exception) -> InputError:
        if isinstance(error, UnicodeError):
            return InputError(f"{self.name} is not UTF-8 text. Save it as CSV UTF-8, JSON Lines or Parquet.")
        return InputError(f"Cannot read {self.name}: {str(error).splitlines()[0][:300]}. Export the file again.")

    @property
    @abstractmethod
    def _file_schema(self) -> pa.Schema: ...

    @abstractmethod
    def _file_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]: ...

    def _read_stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns


class EmptyFile(FileInput):
    """A file that has not even a header."""

    _file_schema = pa.schema([])

    def _file_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return iter(())
