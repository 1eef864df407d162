"""A home's cache: checksummed Arrow files, mapped into memory. Any of them may be deleted or damaged at any time.

Entries lie in folders, one for each data file or saved run, and folders are evicted whole.
"""

import os
import shutil
import threading
import uuid
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from shoal.editlog import disk
from shoal.scheduling.job import BACKEND_CACHE, Job

DEFAULT_LIMIT_BYTES = 4_000_000_000
FORMAT_VERSION = 1
_HEADER_BYTES = 64  # keeps the arrays aligned
_SPARE_DISK_BYTES = 2_000_000_000  # the tables and the log come first


def _header(path: str, payload: pa.Buffer) -> bytes:
    """The checksum covers the entry's name, so that one entry cannot stand in for another."""
    name = "/".join(path.rsplit("/", 3)[1:]).encode()
    fields = (FORMAT_VERSION, zlib.crc32(payload, zlib.crc32(name)))
    return (b"SHOALCHE" + b"".join(each.to_bytes(4, "little") for each in fields)).ljust(_HEADER_BYTES, b"\0")


def read_entry(path: str) -> pa.Table | None:
    """Returns a cached table, or None if it is absent, damaged or of another version."""
    try:
        with pa.memory_map(path) as source:
            header, payload = source.read(_HEADER_BYTES), source.read_buffer()
    except OSError:
        return None
    return pa.ipc.open_stream(payload).read_all() if header == _header(path, payload) else None


def _folder_bytes(folder: str) -> int:
    with suppress(OSError), os.scandir(folder) as entries:
        return sum(entry.stat().st_size for entry in entries)
    return 0


def _subfolders(parent: str) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(parent) as entries:
        return [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
    return []


class Cache:
    """The cache as one run uses it. Threads may share it. Failing to write is never an error."""

    def __init__(self, root: str, limit_bytes: int) -> None:
        self.root, self._limit_bytes = root, limit_bytes
        self._lock = threading.Lock()
        self._admitted_tables: set[str] = set()
        self._in_use: set[str] = set()
        self._run: tuple[list[int], list[str]] = [], []
        self._room_bytes: int | None = None  # found on the first write, which most runs never make
        self._evictable: list[tuple[float, str, int]] = []  # the least recently used last

    def __reduce__(self) -> tuple[object, ...]:
        """A backend has a cache of its own, and needs only to know what the run reads."""
        return _Visit, (self._limit_bytes, *self._run)

    def on(self, job: Job) -> "Cache":
        return self

    def begin(self, table_ids: Iterable[int], folders: Iterable[str]) -> None:
        """Say what the run will read. A table is admitted from its second run, so that one look costs no writing."""
        self._run = sorted(set(table_ids)), sorted(folders)
        table_ids, folders = self._run
        for table_id in map(str, table_ids):
            with suppress(OSError):
                if Path(self.root, table_id).is_dir():
                    self._admitted_tables.add(table_id)
                Path(self.root, table_id).mkdir(parents=True, exist_ok=True)
        self._in_use.update(f"{self.root}/{folder}" for folder in folders)
        for folder in self._in_use:
            with suppress(OSError):
                os.utime(folder)

    def admits(self, name: str) -> bool:
        return name.partition("/")[0] in self._admitted_tables

    def write(self, name: str, rows: pa.Table) -> bool:
        """`name` is table id/folder/entry. It is not synced, since a torn entry fails its checksum."""
        path = f"{self.root}/{name}"
        folder = path.rpartition("/")[0]
        if not self._reserve(folder, rows.nbytes + 1024 - _file_bytes(path)):
            return False
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.schema) as writer:
            writer.write_table(rows)
        payload = sink.getvalue()
        temporary = Path(f"{path}.{uuid.uuid4().hex}{disk.TEMPORARY_SUFFIX}")
        try:
            temporary.parent.mkdir(parents=True, exist_ok=True)
            with temporary.open("wb") as file:
                file.writelines((_header(path, payload), payload))
            temporary.replace(path)
        except OSError:
            with suppress(OSError):
                temporary.unlink()
            return False
        return True

    def _reserve(self, folder: str, size_bytes: int) -> bool:
        """What this run uses is never evicted: of a table larger than the cache, a fixed part stays."""
        with self._lock:
            self._in_use.add(folder)
            room_bytes = self._measure() if self._room_bytes is None else self._room_bytes
            while room_bytes < size_bytes and self._evictable:
                _, victim, victim_bytes = self._evictable.pop()
                if victim not in self._in_use:
                    shutil.rmtree(victim, ignore_errors=True)
                    room_bytes += victim_bytes
            fits = size_bytes <= room_bytes
            self._room_bytes = room_bytes - size_bytes * fits
            return fits

    def _measure(self) -> int:
        try:
            folders = [each for table in _subfolders(self.root) for each in _subfolders(table.path)]
            self._evictable = sorted(
                ((f.stat().st_mtime, f.path, _folder_bytes(f.path)) for f in folders), reverse=True
            )
            free_bytes = shutil.disk_usage(self.root).free
        except OSError:
            return 0
        return min(self._limit_bytes - sum(size for *_, size in self._evictable), free_bytes - _SPARE_DISK_BYTES)


class _Visit(Cache):
    def __init__(self, limit_bytes: int, table_ids: list[int], folders: list[str]) -> None:
        super().__init__("", limit_bytes)
        self._run = table_ids, folders

    def on(self, job: Job) -> Cache:
        with self._lock:
            if not self.root:
                self.root = f"{job.local_folder}/{BACKEND_CACHE}"
                self.begin(*self._run)
        return self


def _file_bytes(path: str) -> int:
    with suppress(OSError):
        return Path(path).stat().st_size
    return 0
