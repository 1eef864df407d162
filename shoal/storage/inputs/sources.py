"""From what a user names, to inputs. A file's format is told by its content."""

import glob
import os
from codecs import BOM_UTF8
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from editlog.errors import InputError
from shoal.storage.inputs.base import Input, ReadOptions
from shoal.storage.inputs.delimited import DelimitedInput
from shoal.storage.inputs.files import EmptyFile, open_text
from shoal.storage.inputs.json_lines import JsonLinesInput
from shoal.storage.inputs.typed import FrameInput, ParquetInput

Source: TypeAlias = Any  # a path, a glob, a frame or stream, or a list of those
_START_BYTES = 4096
_BLANK = BOM_UTF8 + b" \t\r\n"
_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}


def as_list(source: Source) -> Sequence[Source]:
    return source if isinstance(source, list | tuple) else [source]


def find_files(pattern: str | os.PathLike[str]) -> list[Path]:
    """A name that exists is taken literally, whatever characters it has."""
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for an overlong name)
        raise InputError(f"{path} is a folder. Name its files with a glob in quotes, such as '{path}/*.parquet'.")
    if os.path.isfile(path):  # noqa: PTH113
        return [path]
    if os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{path} is a pipe or a device, and Shoal reads its input twice. Save it to a file first.")
    return [each for each in map(Path, sorted(glob.glob(str(path), recursive=True))) if each.is_file()]  # noqa: PTH207


def open_file(path: Path, options: ReadOptions) -> Input:
    try:
        with open_text(path) as stream:
            start: bytes = stream.read(_START_BYTES)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror or error}. Check the file and its permissions."
        ) from error
    if len(start) < _START_BYTES and not start.strip(_BLANK):
        return EmptyFile(path, options)
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if (start.startswith(b"PAR1") and b"\0" in start) or path.suffix.lower() == ".parquet":
        return ParquetInput(path, options)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or a zip archive. Save its table as CSV UTF-8.")
    if start.lstrip(_BLANK).startswith((b"{", b"[{")) or suffixes & _JSON_SUFFIXES:
        return JsonLinesInput(path, options)
    return DelimitedInput(path, options)


def open_inputs(source: Source, options: ReadOptions) -> list[Input]:
    """A file that is named twice is read once."""
    inputs: dict[object, Input] = {}
    for index, each in enumerate(as_list(source)):
        if not isinstance(each, str | os.PathLike):
            inputs[index] = FrameInput(each, options)
            continue
        if not (paths := find_files(each)):
            raise InputError(f"There is no file {os.fspath(each)}. Check the path.")
        for path in paths:
            if path.resolve() not in inputs:
                inputs[path.resolve()] = open_file(path, options)
    if not inputs:
        raise InputError("There is nothing to read. Give at least one file or frame.")
    return list(inputs.values())
