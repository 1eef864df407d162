"""Locks that the operating system releases when their process dies: the one writer's, and readers' pins."""

import fcntl
import os
import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shoal.editlog import disk
from shoal.editlog.errors import LockedError
from shoal.recovery.paths import HomePaths

_PIN_DIGITS = 20


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def describe_writer(paths: HomePaths) -> str | None:
    """The process that has the home open for writing, or that died with it open."""
    with suppress(FileNotFoundError):
        return "".join(filter(str.isprintable, paths.writer.read_text("utf-8", "replace"))) or "another process"
    return None


def describe_process() -> str:
    text = f"process {os.getpid()} ({Path(sys.argv[0]).name}) on {socket.gethostname()}"
    return "".join(filter(str.isprintable, text))


@contextmanager
def announce_writer(paths: HomePaths) -> Iterator[None]:
    """Name this process to rivals. If it dies, the file also tells the next writer to clean up."""
    temporary = disk.temporary_name(paths.writer)
    disk.write_synced(temporary, describe_process().encode())
    with temporary.open("r+b") as file:
        try_lock(file.fileno())
        temporary.rename(paths.writer)
        disk.sync(paths.meta)
        yield


def running_writer(paths: HomePaths) -> str | None:
    """As `describe_writer`, but None for one that has died."""
    with suppress(FileNotFoundError), paths.writer.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return describe_writer(paths)
    return None


class WriterLock:
    """The lock is on the home's folder itself, so there is no lock file for anyone to delete."""

    def __init__(self, paths: HomePaths) -> None:
        self._descriptor = os.open(paths.root, os.O_RDONLY)
        if not try_lock(self._descriptor):
            os.close(self._descriptor)
            raise LockedError(
                f"{paths.root} is being written by {describe_writer(paths) or 'a process that is still starting'}. "
                "Wait for it to end, open the home read-only, or if that is a server, use --server."
            )

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.release()

    def release(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # closing is not enough while a forked child has it open
        os.close(self._descriptor)


class Pin:
    """Keeps the files of every snapshot from a position on. It starts at 0, before its holder has read anything."""

    def __init__(self, paths: HomePaths) -> None:
        paths.pins.mkdir(exist_ok=True)
        while True:
            self._path = paths.pins / f"{os.getpid()}-{secrets.token_hex(4)}"
            self._descriptor = os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            if self._path.exists():  # until it was locked, the writer could take it for a dead reader's
                break
            os.close(self._descriptor)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.release()

    def move(self, position: int) -> None:
        with suppress(OSError):  # on a full disk it stays behind, which only keeps more files
            os.pwrite(self._descriptor, b"%0*d" % (_PIN_DIGITS, position) * 2, 0)

    def release(self) -> None:
        self._path.unlink(missing_ok=True)
        os.close(self._descriptor)


def pinned_positions(paths: HomePaths) -> list[int]:
    """The positions that running readers hold. Removes the pins of dead ones."""
    positions = []
    for path in paths.pins.glob("*"):
        with suppress(FileNotFoundError), path.open("rb") as file:
            if try_lock(file.fileno()):
                path.unlink()
            else:  # the position is written twice, so that a read in the middle of a move is noticed
                first, second = file.read(_PIN_DIGITS), file.read()
                positions.append(int(first) if first == second and first.isdigit() else 0)
    return positions
