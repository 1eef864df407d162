"""A home's cache: checksummed Arrow files, mapped into memory. Any of them may be deleted or damaged at any time.

Entries lie in folders, one for each data file or sorted run, and folders are evicted whole.
"""

import os
import shutil
import struct
import threading
import time
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from shoal.editlog import disk
from shoal.recovery.paths import HomePaths
from shoal.recovery.privacy import make_private_folder
from shoal.scheduling.job import BACKEND_CACHE, Job

DEFAULT_LIMIT_BYTES = 4_000_000_000
FORMAT_VERSION = 1
_HEADER_BYTES = 64  # keeps the arrays aligned
_SPARE_DISK_BYTES = 2_000_000_000  # the tables and the log come first
_MAX_MAPPED_COUNT = 30_000  # Linux allows a process 65,530 mappings
_MAGIC = b"SHOALCHE" + FORMAT_VERSION.to_bytes(4, "little")
_STAMP = struct.Struct("<QQqdd")  # an entry's signature, and the time of its check by two clocks
_STAMP_SUFFIX, _STAMP_SECONDS, _LEAST_STAMPED_BYTES = ".checked", 3600, 128 << 10
_WANTED_SUFFIX = ".wanted"

Decoded = TypeVar("Decoded")


def _header(path: str, payload: pa.Buffer) -> bytes:
    """The checksum covers the entry's name, so that one entry cannot stand in for another."""
    name = "/".join(path.rsplit("/", 3)[1:]).encode()
    return (_MAGIC + zlib.crc32(payload, zlib.crc32(name)).to_bytes(4, "little")).ljust(_HEADER_BYTES, b"\0")


def _note_checked(path: str, status: os.stat_result) -> None:
    if status.st_size >= _LEAST_STAMPED_BYTES:
        with suppress(OSError):
            Path(path + _STAMP_SUFFIX).write_bytes(_STAMP.pack(*_signature(status), time.time(), time.monotonic()))


def _was_just_checked(path: str, status: os.stat_result) -> bool:
    """Whether some process has checked this very file within the hour, and the machine has been running since.

    A checksum takes longer than the query, so without this each command would be several times slower.
    """
    if status.st_size < _LEAST_STAMPED_BYTES:
        return False
    try:
        *signature, wall_seconds, running_seconds = _STAMP.unpack(Path(path + _STAMP_SUFFIX).read_bytes())
    except (OSError, struct.error):
        return False
    age_seconds = time.time() - wall_seconds
    has_kept_running = abs(time.monotonic() - running_seconds - age_seconds) < 1
    return tuple(signature) == _signature(status) and has_kept_running and 0 <= age_seconds < _STAMP_SECONDS


def _signature(status: os.stat_result) -> tuple[int, ...]:
    """It changes with any write to the file."""
    return status.st_ino, status.st_size, status.st_ctime_ns


def _read_entry(path: str, status: os.stat_result) -> pa.Table | None:
    """Returns a cached table, or None if it is absent, damaged or of another version."""
    try:
        with pa.memory_map(path) as source:
            header, payload = source.read(_HEADER_BYTES), source.read_buffer()
    except OSError:
        return None
    if not (header.startswith(_MAGIC) and _was_just_checked(path, status)):
        if header != _header(path, payload):
            return None
        _note_checked(path, status)
    return pa.ipc.open_stream(payload).read_all()


class _Mapped:
    """The entries that this process has checked. One whose file has changed since is checked again."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[tuple[int, ...], Any]] = {}
        self._lock = threading.Lock()

    def get(self, path: str, decode: Callable[[pa.Table], Decoded]) -> Decoded | None:
        known = self._entries.get(path)
        try:
            status = os.stat(path)  # noqa: PTH116
        except OSError:
            status = None
        if known is not None and status is not None and known[0] == _signature(status):
            same: Decoded = known[1]
            return same
        rows = _read_entry(path, status) if status else None
        with self._lock:
            self._entries.pop(path, None)
            if rows is None or status is None:
                return None
            if len(self._entries) >= _MAX_MAPPED_COUNT:
                del self._entries[next(iter(self._entries))]
            self._entries[path] = _signature(status), (decoded := decode(rows))
        return decoded

    def release(self, folder: str) -> None:
        """Unmaps the entries in a folder. A mapping holds on to its disk space, even once its file is deleted."""
        with self._lock:
            for path in [path for path in self._entries if path.startswith(f"{folder}/")]:
                del self._entries[path]


MAPPED = _Mapped()


def _folder_bytes(folder: str) -> int:
    """The holes of a file that has been fetched in part do not count."""
    with suppress(OSError), os.scandir(folder) as entries:
        return sum(min(status.st_size, status.st_blocks * 512) for status in (entry.stat() for entry in entries))
    return 0


def _subfolders(parent: str) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(parent) as entries:
        return [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
    return []


class _Room:
    """What is left of a cache's limit. Runs that overlap share it, so that together they keep to the limit."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.free_bytes = self.taken_bytes = 0  # The second counts since it was measured.
        self.evictable: list[tuple[float, str, int]] = []  # the least recently used last

    def measure(self, root: str, limit_bytes: int) -> None:
        self.taken_bytes = 0
        try:
            folders = [each for table in _subfolders(root) for each in _subfolders(table.path)]
            self.evictable = sorted(((f.stat().st_mtime, f.path, _folder_bytes(f.path)) for f in folders), reverse=True)
            disk_bytes = shutil.disk_usage(root).free - _SPARE_DISK_BYTES
            self.free_bytes = min(limit_bytes - sum(size for *_, size in self.evictable), disk_bytes)
        except OSError:
            self.free_bytes = 0


_rooms: weakref.WeakValueDictionary[tuple[str, int], _Room] = weakref.WeakValueDictionary()


class Cache:
    """The cache as one run uses it. Threads may share it. Failing to write is never an error."""

    def __init__(self, root: str, limit_bytes: int) -> None:
        self.root, self.limit_bytes = root, limit_bytes
        self._lock = threading.Lock()
        self._admitted_tables: set[str] = set()
        self._folders: set[str] = set()  # that the run uses
        self._tables: tuple[list[int], bool] = [], False  # as `begin` was told
        self._room: _Room | None = None  # measured on the first write, which most runs never make

    def __reduce__(self) -> tuple[object, ...]:
        """A backend has a cache of its own, and needs only to know what the run reads."""
        return _Visit, (self.limit_bytes, self._tables, sorted(self._folders))

    def on(self, job: Job) -> "Cache":
        return self

    def begin(self, table_ids: Iterable[int], will_repeat: bool = False) -> None:
        """Says what the run will read. A table is admitted from its second run, so that one look costs no writing."""
        self._tables = sorted(set(table_ids)), will_repeat
        for table_id in map(str, self._tables[0]):
            with suppress(OSError):
                if will_repeat or Path(self.root, table_id).is_dir():
                    self._admitted_tables.add(table_id)
                Path(self.root, table_id).mkdir(parents=True, exist_ok=True)

    def note_wanted(self, table_id: int, names: Iterable[str]) -> None:
        """Notes that a run reads these columns of a table."""
        with suppress(OSError):
            for mark in self._marks(table_id, names):
                mark.parent.mkdir(exist_ok=True, parents=True)
                mark.touch()

    def were_wanted(self, table_id: int, names: Iterable[str]) -> bool:
        return all(mark.exists() for mark in self._marks(table_id, names))

    def _marks(self, table_id: int, names: Iterable[str]) -> list[Path]:
        return [Path(self.root, str(table_id), f"{name}{_WANTED_SUFFIX}") for name in names]

    def usable_bytes(self) -> int:
        """The limit, or less if the disk has no room for that much."""
        with suppress(OSError):
            return min(self.limit_bytes, shutil.disk_usage(self.root).free - _SPARE_DISK_BYTES)
        return 0

    def use(self, folders: Iterable[str]) -> None:
        """Keeps these folders from being evicted by this run, and makes them the last that others evict."""
        for folder in folders:
            self._folders.add(folder)
            with suppress(OSError):
                os.utime(f"{self.root}/{folder}")

    def folders(self, prefix: str) -> list[str]:
        """Lists the folders whose names, which are table id/folder, begin with this."""
        table_id = prefix.partition("/")[0]
        names = (f"{table_id}/{each.name}" for each in _subfolders(f"{self.root}/{table_id}"))
        return sorted(name for name in names if name.startswith(prefix))

    def entries(self, folder: str) -> list[str]:
        return [path.name for path in Path(self.root, folder).glob("*")]

    def remove(self, folder: str) -> None:
        MAPPED.release(f"{self.root}/{folder}")
        shutil.rmtree(f"{self.root}/{folder}", ignore_errors=True)

    def read(self, name: str, decode: Callable[[pa.Table], Decoded]) -> Decoded | None:
        """What `decode` makes of an entry is shared between runs, so nothing may change it."""
        return MAPPED.get(f"{self.root}/{name}", decode)

    def admits(self, name: str) -> bool:
        return name.partition("/")[0] in self._admitted_tables

    def write(self, name: str, rows: pa.Table) -> bool:
        """`name` is table id/folder/entry. It is not synced, since a torn entry fails its checksum."""
        path = f"{self.root}/{name}"
        if not self.reserve(name.rpartition("/")[0], rows.nbytes + 1024 - _file_bytes(path)):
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
            _note_checked(path, os.stat(path))  # noqa: PTH116
        except OSError:
            with suppress(OSError):
                temporary.unlink()
            return False
        return True

    def reserve(self, folder: str, size_bytes: int) -> bool:
        """Makes room. What this run uses is never evicted: of a table larger than the cache, a fixed part stays."""
        with self._lock:
            self._folders.add(folder)
            is_first = self._room is None
            room = self._room = self._room or _rooms.setdefault((self.root, self.limit_bytes), _Room())
            with room.lock:
                if is_first:
                    room.measure(self.root, self.limit_bytes)
                elif room.taken_bytes > self.limit_bytes // 8:  # Other processes write there too.
                    counted_bytes = room.free_bytes  # This allows for what has been reserved and is not yet written.
                    room.measure(self.root, self.limit_bytes)
                    room.free_bytes = min(room.free_bytes, counted_bytes)
                while room.free_bytes < size_bytes and room.evictable:
                    _, victim, victim_bytes = room.evictable.pop()
                    if victim.removeprefix(f"{self.root}/") not in self._folders:
                        shutil.rmtree(victim, ignore_errors=True)
                        room.free_bytes += victim_bytes
                if fits := size_bytes <= room.free_bytes:
                    room.free_bytes -= size_bytes
                    room.taken_bytes += size_bytes
                return fits


class _Visit(Cache):
    def __init__(self, limit_bytes: int, tables: tuple[list[int], bool], folders: list[str]) -> None:
        super().__init__("", limit_bytes)
        self._tables, self._folders = tables, set(folders)

    def on(self, job: Job) -> Cache:
        with self._lock:
            if not self.root:
                self.root = f"{job.local_folder}/{BACKEND_CACHE}"
                self.begin(*self._tables)
                self.use(list(self._folders))
        return self


def open_cache(paths: HomePaths) -> Cache | None:
    """Returns a home's cache for one run to use, or None if it is turned off."""
    if (limit_bytes := paths.files.local.cache_bytes) <= 0:
        return None
    make_private_folder(paths, paths.cache)
    return Cache(str(paths.cache), limit_bytes)


def _file_bytes(path: str) -> int:
    with suppress(OSError):
        return Path(path).stat().st_size
    return 0
