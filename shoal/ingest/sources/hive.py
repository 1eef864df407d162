"""Partition columns: those that Spark, Hive and Arrow write in folders' names, as in day=2024-01-31."""

from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from shoal.ingest.inference import text_formats
from shoal.ingest.inference.text_formats import Want
from shoal.ingest.sources.find import FoundFile
from shoal.types.identifiers import fold_header

_NULL_MARKS = ("__HIVE_DEFAULT_PARTITION__", "NULL", "")
# Only spellings that keep every digit and leave no doubt: 007, 1.10 and 01-02-2024 stay text.
_SPELLINGS = [each for each in text_formats.candidates(Want.LABEL) if each.convention is None]


class HivePartition(NamedTuple):
    """What one file's path adds to its rows."""

    values: dict[str, pa.Scalar]
    texts: dict[str, str | None]  # the values as they are written, for a column of text
    folders: tuple[str, ...]  # from the outermost that gives it a value


class _Folder(NamedTuple):
    key: str
    value: str | None
    depth: int


def find_partitions(files: Sequence[FoundFile], expected_columns: Sequence[str]) -> list[HivePartition]:
    """For each file. All get the same columns, of the same types.

    A folder above what the user named gives a column only if that column is expected, or if the folder tells the
    files apart, as it does when the shell has expanded the glob.
    """
    paths = [_parse(each.folders) for each in files]
    expected = set(map(fold_header, expected_columns))
    names: dict[str, str] = {}
    for file, path in zip(files, paths, strict=True):
        for key, folder in path.items():
            if folder.depth >= file.above_count or key in expected:
                names.setdefault(key, folder.key)
    if paths:
        for key, folder in paths[0].items():
            if all(key in path for path in paths) and any(path[key].value != folder.value for path in paths):
                names.setdefault(key, folder.key)
    texts = [{name: path[key].value if key in path else None for key, name in names.items()} for path in paths]
    columns = {name: _typed([each[name] for each in texts]) for name in names.values()}
    partitions = []
    for at, (file, path) in enumerate(zip(files, paths, strict=True)):
        depth = min((path[key].depth for key in names if key in path), default=len(file.folders))
        values = {name: column[at] for name, column in columns.items()}
        partitions.append(HivePartition(values, texts[at], file.folders[depth:]))
    return partitions


def _parse(folders: Sequence[str]) -> dict[str, _Folder]:
    """Parses key=value folders, and returns them by folded key. Of two folders with one key, the inner one counts."""
    parsed = {}
    for depth, name in enumerate(folders):
        key, _, value = name.partition("=")
        key = unquote(key).strip()
        parsed[fold_header(key)] = _Folder(key, None if value in _NULL_MARKS else unquote(value), depth)
    return parsed


def _typed(values: list[str | None]) -> pa.Array:
    text = pa.array(values, pa.string())
    if text.null_count == len(text):
        return pa.nulls(len(text))
    for spelling in _SPELLINGS:
        if (parsed := spelling.try_parse(text)) is not None:
            return parsed
    return text
