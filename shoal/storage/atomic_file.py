"""Writes a file for the user, whole or not at all, since something may be serving or watching it."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shoal.editlog import disk
from shoal.editlog.errors import InputError


def check_destination(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"Cannot write {path}. Name a file in a folder that exists.")
    return path


@contextmanager
def replacing(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a path to write to, which then takes the destination's place."""
    path = check_destination(destination)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{disk.TEMPORARY_SUFFIX}")
    try:
        with disk.writing(path):
            yield temporary
            disk.publish(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(destination: str | os.PathLike[str], text: str) -> None:
    with replacing(destination) as path:
        path.write_text(text, "utf-8", "replace")
