"""What all inputs from files share."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from editlog.errors import InputError
from shoal.storage.inputs.base import Input, ReadOptions

MAX_LINE_BYTES = 4 << 20
GZIP_MAGIC = b"\x1f\x8b"


def open_text(path: Path) -> pa.NativeFile:
    """The file's bytes, inflated if it is gzipped, whatever its name."""
    with path.open("rb") as file:
        is_gzipped = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
    return pa.input_stream(pa.OSFile(str(path)), compression="gzip" if is_gzipped else None)


class FileInput(Input):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path.absolute()  # a backend has another working directory
        self._stamp = self._read_stamp()
        super().__init__(str(path), self._stamp[0], options)

    @cached_property
    def digest(self) -> bytes:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    def raw_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        try:
            yield from self._file_batches(columns)
            has_changed = self._read_stamp() != self._stamp
        except (OSError, pa.ArrowException) as error:
            raise self.unreadable(error) from error
        if has_changed:  # its label would stand for other content than was loaded
            raise InputError(f"{self.name} changed while it was being read. Wait until it is complete, then try again.")

    def unreadable(self, error: Exception) -> InputError:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            return InputError(f"{self.name} is not UTF-8 text. Save it as CSV UTF-8, JSON Lines or Parquet.")
        return InputError(f"Cannot read {self.name}: {str(error).splitlines()[0][:300]}. Export the file again.")

    @abstractmethod
    def _file_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]: ...

    def _read_stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns


class EmptyFile(FileInput):
    """Has not even a header."""

    schema = pa.schema([])

    def _file_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return iter(())
