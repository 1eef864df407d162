"""Zip archives: of data files, which are read as a folder is, or of a workbook's parts."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from capacity.units import format_bytes
from editlog import disk
from editlog.errors import InputError
from shoal.storage.inputs.finding import FoundFile, Scratch, files_in

ZIP_MAGIC = b"PK\x03\x04"
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "META-INF/manifest.xml"}
# Data seldom shrinks to less than a thirtieth. A zip bomb shrinks to a thousandth.
_MAX_INFLATION = 200
_HARMLESS_BYTES = 64 << 20
_MAX_MEMBER_COUNT = 100_000


@contextmanager
def open_archive(file: FoundFile) -> Iterator[zipfile.ZipFile]:
    """Refuses a zip bomb by the sizes that it declares. Python inflates no member past its declared size."""
    try:
        with zipfile.ZipFile(file.path) as archive:
            members = archive.infolist()
            inflated_bytes = sum(each.file_size for each in members)
            most_bytes = max(_HARMLESS_BYTES, _MAX_INFLATION * file.path.stat().st_size)
            if inflated_bytes > most_bytes or len(members) > _MAX_MEMBER_COUNT:
                raise InputError(
                    f"{file.name} would inflate to {format_bytes(inflated_bytes)} in {len(members):,} files, as a zip "
                    "bomb does. If you trust it, unzip it and name the folder, or save its sheet as CSV UTF-8."
                )
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise InputError(
            f"Cannot read {file.name} as a workbook or a zip archive: {str(error)[:200]}. Export it again."
        ) from error


def is_workbook(file: FoundFile) -> bool:
    with open_archive(file) as archive:
        return not _WORKBOOK_PARTS.isdisjoint(archive.namelist())


def unzip(file: FoundFile) -> list[FoundFile]:
    """Inputs are read several times, and Parquet out of order, so the members go to a temporary folder."""
    scratch = Scratch()
    with open_archive(file) as archive, disk.writing(scratch.path):
        archive.extractall(scratch.path)
    return [
        replace(
            each,
            sheet=file.sheet,
            folders=file.folders + each.folders[each.above_count :],
            above_count=file.above_count,
            scratch=scratch,
        )
        for each in files_in(scratch.path, file.name)
    ]
