"""What a path or a URL stands for: a file, the files of a pattern or a folder, or a table of any format."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import chain, takewhile
from pathlib import PurePosixPath
from typing import NamedTuple

from shoal.editlog.errors import InputError, NotFoundError, NotSupportedError
from shoal.ingest.sources.find import PARTITION_FOLDER, FoundFile
from shoal.ingest.sources.origin import Origin, short_hash
from shoal.lake.formats import folders
from shoal.lake.formats.by_location import format_at, require_present, table_at
from shoal.lake.formats.folders import FileFormat, partition_folders
from shoal.lake.reading.rows import FOOTER_THREADS
from shoal.lake.storage import Entry, Storage
from shoal.lake.table import LakeTable, Moment
from shoal.recovery.store.scratch import Scratch
from shoal.scheduling.threads import run_fragments

_MAGIC = re.compile(r"[*?\[{]")
_PATTERN_PART = re.compile(r"\*\*/?|\*|\?|\[[^\]]+\]|\{[^}]*\}|.", re.DOTALL)
_MOST_ALTERNATIVES, _MOST_WILDCARDS = 100_000, 12


class _Files(NamedTuple):
    top: str  # The folders below this one give columns.
    entries: list[Entry]
    is_named: bool = False


def _part_expression(part: str) -> str:
    if part.startswith("[") and len(part) > 1:
        return (
            f"[{'^' if part[1] == '!' else ''}{re.escape(part[1:-1].removeprefix('!')).replace(re.escape('-'), '-')}]"
        )
    if part.startswith("{") and len(part) > 1:
        names = []
        for each in part[1:-1].split(","):
            ends = re.fullmatch(r"(\d{1,18})\.\.(\d{1,18})", each)
            low, high = sorted(map(int, ends.groups())) if ends else (0, 0)
            if high - low > _MOST_ALTERNATIVES:
                raise InputError(f"A range in a path has up to {_MOST_ALTERNATIVES:,} numbers. Use * instead.")
            width = min(map(len, ends.groups())) if ends else 0
            names += [str(at).zfill(width) for at in range(low, high + 1)] if ends else [re.escape(each)]
        return f"(?:{'|'.join(names)})"
    return {"*": "[^/]*", "?": "[^/]", "**/": "(?:.*/)?", "**": ".*"}.get(part) or re.escape(part)


def _entries_near(storage: Storage, root: str, first: Sequence[str]) -> list[Entry]:
    """Leaves out the folders that a pattern's `first` name rules out, unless they may have a table's metadata."""
    if "".join(first) == "*" or any("/" in part or part == "**" for part in first):
        return storage.listing(root, is_deep=True)[0]
    wanted, (entries, names) = re.compile("".join(map(_part_expression, first)), re.DOTALL), storage.listing(root)
    near = [name for name in names if wanted.fullmatch(name) or folders.table_mark(f"/{name}/1.metadata.json")]
    listings = run_fragments(lambda name: storage.listing(f"{root}/{name}", is_deep=True)[0], near, FOOTER_THREADS)
    return sorted(chain(entries, *listings))


def _matching(storage: Storage, pattern: str, start: int) -> tuple[str, list[Entry]]:
    """Returns the folder above the first wildcard, and the files. A `key=value` folder brings those within it."""
    if pattern.count("*") > _MOST_WILDCARDS:
        raise InputError(f"A path has up to {_MOST_WILDCARDS} stars. Name a folder instead.")
    root = pattern[:start].rpartition("/")[0] if "/" in pattern[:start] else "."
    rest = pattern.removeprefix(f"{root}/")
    parts = _PATTERN_PART.findall(rest)
    wanted = re.compile(f"({''.join(map(_part_expression, parts))})(/.*)?", re.DOTALL)
    entries = _entries_near(storage, root, list(takewhile(lambda part: part != "/", parts)))
    matches = ((each, own) for each in entries if (own := wanted.fullmatch(each.location, len(root) + 1)))
    found = [each for each, own in matches if not own[2] or PARTITION_FOLDER.fullmatch(own[1].rpartition("/")[2])]
    holders = {each.location[:end] for each in found for end, mark in enumerate(each.location) if mark == "/"}
    # A table's own metadata is beside the files that match, and says that they are not plain ones.
    marks = (each for each in entries if (mark := folders.table_mark(each.location)) and mark[0] in holders)
    return root, folders.data_entries(root, [*marks, *found], rest)


def _require_outside_tables(storage: Storage, folder: str) -> None:
    """The folder may be a table's partition, or the one in which Iceberg keeps its data."""
    while PARTITION_FOLDER.fullmatch(name := folder.rpartition("/")[2]) or name == "data":
        folder = folder.rpartition("/")[0]
        if not storage.may_read(folder):
            return
        if kind := format_at(storage, folder):
            raise NotSupportedError(
                f"{folder} is a table of {kind.title()}, so not all of its files count. Name it whole."
            )


def _plain_files(storage: Storage, location: str) -> _Files | None:
    """Returns None for a table's folder."""
    if entry := storage.entry(location):
        return _Files(location.rpartition("/")[0], [entry], is_named=True)
    if magic := _MAGIC.search(location):
        top, entries = _matching(storage, location, magic.start())
    elif not storage.is_folder(location):
        raise NotFoundError(f"There is no file or folder {location}. Check the path.")
    elif format_at(storage, location):
        return None
    else:
        top, entries = location, folders.data_entries(location, storage.listing(location, is_deep=True)[0])
    _require_outside_tables(storage, top)
    while not magic and PARTITION_FOLDER.fullmatch(top.rpartition("/")[2]):  # One day's folder brings its day.
        top = top.rpartition("/")[0]
    return _Files(top, entries)


def files_at(storage: Storage, location: str, moment: Moment | None, given: FileFormat) -> LakeTable:
    location = location.rstrip("/")
    if moment is not None:
        moment.require_past()
    with storage.explaining(location):
        if (files := _plain_files(storage, location)) is None:
            if given not in (FileFormat(), FileFormat("parquet")):
                raise InputError(f"{location} is a table, which knows its own format and columns. Give only its path.")
            return table_at(location, storage, location, moment)
        require_present(location, moment)
        return folders.load_table(location, storage, files.top, files.entries, given)


def files_to_load(storage: Storage, location: str) -> list[FoundFile] | None:
    """Each is fetched only if the load has to read it."""
    with storage.explaining(location):
        if (files := _plain_files(storage, location.rstrip("/"))) is None:
            return None
    if not files.entries:
        raise InputError(f"There are no data files at {location}. Check the path.")
    scratch, above_count = Scratch(), len(partition_folders(f"{files.top}/"))

    def found(at: int, entry: Entry) -> FoundFile:
        path, place = scratch.path / f"{at}{''.join(PurePosixPath(entry.location).suffixes)}", entry.location
        own = storage.locate(place)[1]  # It is the same for s3:// and s3a://.
        name, stamp = short_hash(own.removesuffix(".gz")), short_hash(own, entry.size_bytes, entry.stamp)
        return FoundFile(
            path,
            place,
            folders=partition_folders(place),
            above_count=above_count,
            scratch=scratch,
            origin=Origin(name, stamp, short_hash(own), 0, entry.size_bytes, int(entry.stamp.partition("?")[0])),
            is_named=files.is_named,
            fetch=partial(storage.copy, place, path),
        )

    return [found(at, each) for at, each in enumerate(files.entries)]
