"""From a name to the files that it stands for: a file, a sheet of a workbook, a folder or a glob."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

from shoal.editlog.errors import InputError
from shoal.ingest.sources.origin import Origin
from shoal.recovery.store.scratch import Scratch

PARTITION_FOLDER = re.compile(r"[^=]+=.*", re.DOTALL)
# What Spark, Hive, file managers and publishers leave beside the data.
_MARKER = re.compile(
    r"_SUCCESS|_temporary|_(common_)?metadata|_(started|committed)_\w+|\..*\.crc|~\$.*|.*_\$folder\$"
    r"|Thumbs\.db|desktop\.ini|__MACOSX|_spark_metadata|(?i:readme|licen[cs]e)(\.md|\.txt)?"
)
_TABLE_FORMATS = {"_delta_log": "a Delta Lake", ".hoodie": "a Hudi", "metadata/*.metadata.json": "an Iceberg"}


@dataclass(frozen=True)
class FoundFile:
    path: Path
    name: str  # for messages
    sheet: str | None = None
    folders: tuple[str, ...] = ()  # the folders on its path that are named key=value, the outermost first
    above_count: int = 0  # how many of those lie above what the user named
    scratch: Scratch | None = None  # holds the file, if it was taken out of an archive or a workbook
    passed_over: tuple[str, ...] = ()  # hidden names that may hold data; the first file of a folder or glob has them
    origin: Origin = field(default_factory=Origin)
    is_named: bool = False  # by itself, and not through a folder or a glob
    is_withheld: bool = False  # a client has only said that it has it
    fetch: Callable[[], None] | None = field(default=None, compare=False)  # copies it from a store to its path

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return self.name

    @property
    def identity(self) -> tuple[Path | int, str | None]:
        return self.origin.inode if self.fetch else self.path.resolve(), self.sheet


def find(pattern: str | os.PathLike[str]) -> list[FoundFile]:
    """A name that exists is taken literally, whatever characters it has. Otherwise `#` may set off a sheet's name."""
    if isinstance(pattern, FoundFile):
        return [pattern]
    text = os.path.expanduser(pattern)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if not text:  # as an unset shell variable leaves; Path would take it for the current folder
        return []
    if found := _find_path(Path(text)):
        return found
    for mark in re.finditer(r"(?<=[^/])#(?=[^/]+$)", text):
        if found := _find_path(Path(text[: mark.start()])):
            sheet = text[mark.end() :]
            return [replace(each, sheet=sheet, origin=each.origin.of_sheet(sheet)) for each in found]
    return []


def require_files(pattern: str | os.PathLike[str]) -> list[FoundFile]:
    if not (found := find(pattern)):
        raise InputError(f"There is no file {os.fspath(pattern)}. Check the path.")
    return found


def without_markers(sources: Sequence[object]) -> list[object]:
    """Leaves out marker files. The shell makes `ev/*` a list of names, with `ev/_SUCCESS` among them."""
    kept = [each for each in sources if not (isinstance(each, str | Path) and _MARKER.fullmatch(Path(each).name))]
    return kept or list(sources)


def files_in(folder: Path, name: str) -> list[FoundFile]:
    """Finds the files in a folder, at any depth. `name` is what messages call the folder."""
    named = _absolute(folder)
    _refuse_enclosing_table(named)
    # A folder that is itself a partition, such as one day's, brings its own key and those just above it.
    top = next(each for each in (named, *named.parents) if not PARTITION_FOLDER.fullmatch(each.name))
    hidden: set[Path] = set()
    paths = _without_empty_parts(sorted(_walk(folder, name, set(), hidden)))
    if not paths:
        raise InputError(f"{name} has no data files in it. Check the path.")
    found = [_found(each, top, str(name / each.relative_to(folder))) for each in paths]
    return _with_passed_over(found, [name / each.relative_to(folder) for each in hidden])


def _find_path(path: Path) -> list[FoundFile]:
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for an overlong name)
        return files_in(path, str(path))
    if os.path.isfile(path):  # noqa: PTH113
        return [replace(_found(path, path.parent, str(path)), is_named=True)]
    if os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{path} is a pipe or a device, and Shoal reads its input twice. Save it to a file first.")
    return _matches(path)


def has_asked_ending(pattern: str, name: str) -> bool:
    """With an ending, as in *.csv, a pattern has said which files are data: _old.csv is one of them."""
    return Path(pattern).suffix.lstrip(".").isalnum() and not name.startswith(".") and not _MARKER.fullmatch(name)


def _matches(pattern: Path) -> list[FoundFile]:
    top = Path(*takewhile(lambda part: not glob.has_magic(part), pattern.parts))
    wildcards = pattern.parts[len(top.parts) :]
    wants_hidden = any(part.startswith(("_", ".")) for part in wildcards)
    paths: set[Path] = set()
    walked: set[Path] = set()
    hidden: set[Path] = set()
    for match in map(Path, glob.glob(str(pattern), recursive=True)):  # noqa: PTH207
        inner = match.relative_to(top)
        if not wants_hidden and (folders := [each for each in inner.parents if is_hidden(each.name)]):
            hidden.add(top / folders[-1])
            continue
        is_asked_for = wants_hidden or has_asked_ending(pattern.name, match.name)
        if match.is_dir() and PARTITION_FOLDER.fullmatch(match.name):
            paths.update(_walk(match, str(match), walked, hidden))
        elif match.is_file() and (is_asked_for or not is_hidden(match.name)):
            paths.add(match)
        elif match.is_file():
            hidden.add(match)
    if paths:
        _refuse_enclosing_table(_absolute(top))
    for inner in sorted({parent for each in paths for parent in each.relative_to(top).parents}):
        _refuse_table(top / inner, str(top / inner))
    found = [_found(each, top, str(each)) for each in _without_empty_parts(sorted(paths, key=str))]
    return _with_passed_over(found, hidden)


def _walk(folder: Path, name: str, walked: set[Path], hidden: set[Path]) -> Iterator[Path]:
    """Links are followed, but a folder is read only once. What is passed over is added to `hidden`."""
    if folder.resolve() in walked:
        return
    walked.add(folder.resolve())
    try:
        _refuse_table(folder, name)
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the folder's permissions.") from error
    for entry in entries:
        if is_hidden(entry.name):
            hidden.add(entry)
        elif entry.is_dir():
            yield from _walk(entry, f"{name}/{entry.name}", walked, hidden)
        elif entry.is_file():
            yield entry


def is_hidden(name: str) -> bool:
    is_reserved = name.startswith("_") and not PARTITION_FOLDER.fullmatch(name)
    return is_reserved or name.startswith(".") or _MARKER.fullmatch(name) is not None


def _with_passed_over(found: list[FoundFile], hidden: Iterable[Path]) -> list[FoundFile]:
    """Notes the hidden files that were passed over.

    To Spark, _2024.csv is hidden. To the person who named it, it may be data.
    """
    names = sorted(str(each) for each in hidden if each.name.startswith("_") and not _MARKER.fullmatch(each.name))
    return [replace(found[0], passed_over=tuple(names)), *found[1:]] if found else []


def _without_empty_parts(paths: list[Path]) -> list[Path]:
    """Spark writes an empty file for a task without rows. Any other empty file is a failed export, and is kept."""
    return [each for each in paths if not each.name.startswith("part-") or each.stat().st_size] or paths


def table_format(folder: Path) -> str | None:
    if not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises for an overlong name)
        return None
    return next((name for marker, name in _TABLE_FORMATS.items() if any(folder.glob(marker))), None)


def _refuse_table(folder: Path, name: str) -> None:
    if kind := table_format(folder):
        raise InputError(
            f"{name} is {kind} table. Its files also hold rows that were deleted or replaced, so they cannot be read "
            "as they are. Name its folder alone; or, with a server, CREATE CATALOG and use catalog.database.table."
        )


def _refuse_enclosing_table(folder: Path) -> None:
    """The folder may be a table's partition, or the one in which Iceberg keeps its data."""
    while PARTITION_FOLDER.fullmatch(folder.name) or folder.name == "data":
        folder = folder.parent
        _refuse_table(folder, str(folder))


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (resolve would follow a link out of its partition's folder)


def _partition_folders(folder: Path) -> tuple[str, ...]:
    return tuple(filter(PARTITION_FOLDER.fullmatch, _absolute(folder).parts))


def _found(path: Path, top: Path, name: str) -> FoundFile:
    folders = _partition_folders(path.parent)
    try:
        origin = Origin.of(path, folders)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the file and its permissions.") from error
    return FoundFile(path, name, folders=folders, above_count=len(_partition_folders(top)), origin=origin)
