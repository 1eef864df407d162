"""Beside the table files: how far the log has reached, and for a replicated home a copy of its latest records.

A log can go back in time, as when ZooKeeper or meta/ is put back from an older copy, and nothing in it would show that.
The journal is written after each commit and before anyone is answered. So a log that ends before it has lost commits.

Each writer has files of its own, so a deposed leader cannot overwrite what its successor has said.
"""

import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from shoal.editlog import disk, record
from shoal.editlog.log import EditLog
from shoal.recovery.paths import HomePaths

_LENGTH_BYTES = 4


class _Entry(NamedTuple):
    last_position: int
    payloads: Sequence[bytes]  # of the records up to that position, if they are kept


def _files(paths: HomePaths, home_id: bytes) -> list[Path]:
    """Oldest first. Each is named after the position that it follows."""
    return sorted(paths.journal.glob(f"{home_id.hex()}-*"))


def _after(file: Path) -> int:
    return int(file.name.split("-")[1])


def _entries(file: Path, home_id: bytes) -> Iterator[_Entry]:
    """Those before the first that is torn or damaged."""
    with suppress(FileNotFoundError):  # a checkpoint has trimmed it
        content, start = file.read_bytes(), _LENGTH_BYTES
        while start < len(content):
            stop = start + int.from_bytes(content[start - _LENGTH_BYTES : start])
            if not (payload := record.unseal(content[start:stop], home_id)):
                return
            yield _Entry(*record.decode(payload))
            start = stop + _LENGTH_BYTES


def reached_position(paths: HomePaths, home_id: bytes) -> int | None:
    """The log is known to have got this far. None if the journal says nothing of this home."""
    entries = (entry for file in _files(paths, home_id) for entry in _entries(file, home_id))
    return max((each.last_position for each in entries), default=None)


def copied_records(paths: HomePaths, home_id: bytes) -> dict[int, bytes]:
    """Payloads by position."""
    entries = (entry for file in _files(paths, home_id) for entry in _entries(file, home_id))
    return {at: payload for last, payloads in entries for at, payload in enumerate(payloads, last + 1 - len(payloads))}


class JournalledLog:
    """A log that keeps the journal. The journal is a lower bound, so a write to it that fails stops no commit."""

    def __init__(self, log: EditLog, paths: HomePaths, home_id: bytes, missed: Sequence[bytes] | None) -> None:
        """`missed` are the log's last records, which the journal lacks. With None, it keeps no records at all."""
        self._log, self._paths, self._home_id = log, paths, home_id
        self._keeps_records = missed is not None
        self._lock = threading.Lock()
        self._descriptor: int | None = None
        self._size_bytes, self._is_synced = 0, True
        earlier = list(paths.journal.glob("*"))
        if self._start_file(missed or ()):
            for file in earlier:
                if not (self._keeps_records and file.name.startswith(home_id.hex())):
                    file.unlink(missing_ok=True)

    @property
    def last_position(self) -> int:
        return self._log.last_position

    def append(self, payloads: Sequence[bytes]) -> None:
        with self._lock:
            self._log.append(payloads)
            self._write(payloads if self._keeps_records else ())

    def settle(self) -> None:
        """Makes the journal of a replicated home durable, and visible to other hosts."""
        with self._lock, suppress(OSError):
            if self._keeps_records and not self._is_synced and self._descriptor is not None:
                os.fsync(self._descriptor)
                self._is_synced = True

    def roll(self) -> None:
        self._log.roll()
        if self._keeps_records or self._descriptor is None:
            self.settle()
            with self._lock:
                self._start_file(())

    def trim(self, through: int) -> None:
        self._log.trim(through)
        for file, following in pairwise(_files(self._paths, self._home_id)):
            if _after(following) <= through and _after(file) < _after(following):
                file.unlink(missing_ok=True)

    def close(self) -> None:
        self.settle()
        with self._lock:
            self._close_file()
        self._log.close()

    def _close_file(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _start_file(self, payloads: Sequence[bytes]) -> bool:
        self._close_file()
        name = f"{self._home_id.hex()}-{self.last_position - len(payloads):020}-{secrets.token_hex(4)}"
        with suppress(OSError):
            if not self._paths.journal.is_dir():
                disk.make_folder(self._paths.journal)
            self._descriptor, self._size_bytes = os.open(self._paths.journal / name, os.O_WRONLY | os.O_CREAT, 0o666), 0
            if self._keeps_records:
                disk.sync(self._paths.journal)
        return self._write(payloads)

    def _write(self, payloads: Sequence[bytes]) -> bool:
        """Without records, each entry takes the place of the one before."""
        if self._descriptor is None:
            return False
        sealed = record.seal(record.encode_any((self.last_position, list(payloads))), self._home_id)
        content = len(sealed).to_bytes(_LENGTH_BYTES) + sealed
        with suppress(OSError):
            if os.pwrite(self._descriptor, content, self._size_bytes) == len(content):
                self._size_bytes += len(content) if self._keeps_records else 0
                self._is_synced = False
                return True
        return False
