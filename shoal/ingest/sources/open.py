"""From what a user names, to inputs. A file's format is told by its content."""

import os
import re
from codecs import BOM_UTF8
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from shoal.capacity.units import format_bytes
from shoal.editlog.errors import InputError, UnavailableError
from shoal.ingest.sources import archives
from shoal.ingest.sources.arrow import FrameInput, OrcInput, ParquetInput
from shoal.ingest.sources.base import Input, ReadOptions
from shoal.ingest.sources.delimited import DelimitedInput
from shoal.ingest.sources.file import EmptyFile, FileInput, open_text
from shoal.ingest.sources.find import FoundFile, find, require_files, without_markers
from shoal.ingest.sources.hive import find_partitions
from shoal.ingest.sources.json_objects import JsonInput
from shoal.ingest.sources.workbooks import XLS_MAGIC, SheetInput

Source: TypeAlias = Any  # a path, a glob, a frame or stream, or a list of those
_START_BYTES = 4096
_BLANK = BOM_UTF8 + b" \t\r\n"
_JSON_START = re.compile(rb"(\[\s*)?\{")
_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}


def as_list(source: Source) -> Sequence[Source]:
    return source if isinstance(source, list | tuple) else [source]


def find_files(pattern: str | os.PathLike[str]) -> list[Path]:
    """Returns the files that a name, a folder or a glob stands for. A sheet stands for its workbook."""
    return [each.path for each in find(pattern)]


def find_sources(source: Source) -> list[Any]:
    """Returns each file as a `FoundFile`, and each frame as it is. A file or table named twice is there once."""
    found: dict[object, Any] = {}
    for index, each in enumerate(without_markers(as_list(source))):
        if isinstance(each, str | os.PathLike):
            for file in require_files(each):
                found.setdefault(file.identity, file)
        elif isinstance(each, Input) and each.states:
            found.setdefault(each.known_digests[0], each)
        else:
            found[index] = each
    return list(found.values())


def columnar_format(start: bytes) -> str | None:
    """By a file's first bytes. Text may begin with the same letters."""
    if start.startswith(b"PAR1") and b"\0" in start:
        return "parquet"
    return "orc" if start.startswith(b"ORC") and b"\0" in start else None


def open_file(file: FoundFile, options: ReadOptions) -> FileInput:
    start = _start(file)
    if start.startswith(XLS_MAGIC) or (start.startswith(archives.ZIP_MAGIC) and archives.is_workbook(file)):
        return SheetInput(file, options)
    if file.sheet is not None:
        raise InputError(f"There is no file {file.name}#{file.sheet}, and {file.name} is no workbook. Check the path.")
    if start.startswith(archives.ZIP_MAGIC):
        raise InputError(f"{file.name} is a zip archive. Unzip it, and name the folder.")
    if len(start) < _START_BYTES and not start.strip(_BLANK):
        return EmptyFile(file, options)
    suffixes = {suffix.lower() for suffix in file.path.suffixes[-2:]}
    if kind := columnar_format(start) or {".parquet": "parquet", ".orc": "orc"}.get(file.path.suffix.lower()):
        return ParquetInput(file, options) if kind == "parquet" else OrcInput(file, options)
    if _JSON_START.match(start.lstrip(_BLANK)) or suffixes & _JSON_SUFFIXES:
        return JsonInput(file, options)
    return DelimitedInput(file, options)


class InputSet:
    """What one load was given. A file is opened only once it is needed, so that an unchanged one is never read."""

    def __init__(self, source: Source, options: ReadOptions) -> None:
        self._options = options
        # Reading a stream uses it up, so frames are opened at once.
        self._given: list[FoundFile | Input] = [
            each if isinstance(each, FoundFile | Input) else FrameInput(each, options) for each in find_sources(source)
        ]
        if not self._given:
            raise InputError("There is nothing to read. Give at least one file or frame.")
        self.files = [each for each in self._given if isinstance(each, FoundFile)]
        self.frames = [each for each in self._given if isinstance(each, Input)]
        self.copies: set[Input] = set()  # that `open` has left out
        self._opened: dict[FoundFile, list[FileInput]] = {}
        self._packed_bytes = self._unpacked_bytes = 0

    def open(self, unread: Collection[FoundFile] = ()) -> list[Input]:
        """Returns the inputs in their order, except for those of the `unread` files."""
        inputs: list[Input] = []
        zips: dict[Input, FoundFile] = {}  # the one that each member came from
        for each in self._given:
            if isinstance(each, Input):
                inputs.append(each)
            elif each not in unread:
                if each not in self._opened:
                    self._opened[each] = self._open(each)
                inputs += self._opened[each]
                zips |= {member: each for member in self._opened[each] if member.file.origin.archive}
        files = [each for each in inputs if isinstance(each, FileInput)]
        if files:
            # Which folders give columns depends on all the files, whether they are read or not.
            partitions = find_partitions([*(each.file for each in files), *unread], self._options.expected_columns)
            for file, partition in zip(files, partitions, strict=False):
                file.partition = partition
        self.copies = copies = _zipped_copies(files, zips) if zips else set()
        return [each for each in inputs if each not in copies]

    def _open(self, found: FoundFile) -> list[FileInput]:
        if found.is_withheld:
            raise UnavailableError(f"{found.name} has to be loaded after all, as its table has changed. Try again.")
        if found.fetch:
            self._options.progress("Fetching files", len(self._opened), None)
            found.fetch()
        self._packed_bytes += found.path.stat().st_size
        inputs = []
        for file in _unzipped(found):
            inputs.append(opened := open_file(file, self._options))
            if opened.file.scratch is None:
                continue
            self._options.progress("Unpacking files", len(self._opened) + len(inputs), None)
            # They are all on the disk at once, so the limit for one holds for them together too.
            self._unpacked_bytes += opened.size_bytes
            if self._unpacked_bytes > archives.most_inflated_bytes(self._packed_bytes):
                raise InputError(
                    f"The archives and workbooks up to {found.name} inflate to {format_bytes(self._unpacked_bytes)}, "
                    "as zip bombs do. If you trust them, load them one at a time."
                )
        return inputs


def open_inputs(source: Source, options: ReadOptions) -> list[Input]:
    return InputSet(source, options).open()


def _zipped_copies(files: Sequence[FileInput], zips: Mapping[Input, FoundFile]) -> set[Input]:
    """Finds the inputs that are copies of others.

    A download often lies beside its unpacked files, and two exports may overlap.
    """
    firsts: dict[bytes, Input] = {}
    copies: set[Input] = set()
    for each in sorted(files, key=zips.__contains__):
        first = firsts.setdefault(each.digest, each)
        if zips.get(first) is not zips.get(each):
            first.note(f"{each.name} is left out, as it is the same as {first.name}")
            copies.add(each)
    return copies


def _unzipped(file: FoundFile) -> list[FoundFile]:
    is_archive = _start(file).startswith(archives.ZIP_MAGIC) and not archives.is_workbook(file)
    return archives.unzip(file) if is_archive else [file]


def _start(file: FoundFile) -> bytes:
    try:
        with open_text(file.path) as stream:
            start: bytes = stream.read(_START_BYTES)
    except OSError as error:
        raise InputError(
            f"Cannot read {file.name}: {error.strerror or error}. Check the file and its permissions."
        ) from error
    return start
