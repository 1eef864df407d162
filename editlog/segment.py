"""One segment of the log: an LMDB file that maps positions to sealed records. All use of LMDB is here."""

import mmap
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import lmdb
import lmdb.verify

from shoal.editlog import disk, failpoints, record
from shoal.editlog.errors import DamageError, DiskError, UnavailableError

SUFFIX = ".mdb"
# Address space, not memory. It is never resized, as that invalidates readers; segments roll long before it fills.
_MAP_BYTES = 4 << 30
_SPARE_BYTES = 64 << 20  # with less free than this, a failed write is put down to a full disk
_LOCK_FILE_BYTES = 8192
_HEADER_KEY = bytes(8)
_PATIENCE_SECONDS = 10.0
_DAMAGE = (
    lmdb.BadValsizeError,
    lmdb.CorruptedError,
    lmdb.CursorFullError,
    lmdb.IncompatibleError,
    lmdb.InvalidError,
    lmdb.PageNotFoundError,
    lmdb.PanicError,
    lmdb.VersionMismatchError,
)

# LMDB allows one handle per file and process, so a reader in the writer's process borrows the writer's.
_handles_lock = threading.Lock()
_writer_handles: dict[Path, lmdb.Environment] = {}


class Segment(NamedTuple):
    first_position: int
    path: Path  # resolved


def list_segments(folder: Path) -> list[Segment]:
    return sorted(Segment(int(path.stem), path) for path in folder.glob(f"{'[0-9]' * 20}{SUFFIX}"))


def file_name(first_position: int) -> str:
    return f"{first_position:020}{SUFFIX}"


def _key(position: int) -> bytes:
    return position.to_bytes(8, "big")


def _lock_file(path: Path) -> Path:
    return path.with_name(path.name + "-lock")


def _open(path: Path, *, read_only: bool) -> lmdb.Environment:
    if hasattr(os, "posix_fallocate"):
        # LMDB would leave its lock file sparse and write it through a map, which a full disk answers with a signal.
        with disk.writing(_lock_file(path)), _lock_file(path).open("ab") as lock_file:
            os.posix_fallocate(lock_file.fileno(), 0, _LOCK_FILE_BYTES)
    return lmdb.open(str(path), _MAP_BYTES, subdir=False, readonly=read_only, mode=0o666, lib_version=0)


def create_segment(folder: Path, home_id: bytes, first_position: int) -> Segment:
    """The file gets its name only when whole, so a crash never leaves an empty last segment."""
    path = folder / file_name(first_position)
    temporary = disk.temporary_name(path)
    temporary.unlink(missing_ok=True)
    header = record.encode({"format": record.FORMAT_VERSION, "home": home_id, "first": first_position})
    failpoints.reach("disk.before_write", temporary)
    try:
        with _open(temporary, read_only=False) as handle, handle.begin(write=True) as transaction:
            failpoints.reach("log.segment_created", temporary)
            transaction.put(_HEADER_KEY, record.seal(header))
    except lmdb.Error as error:
        raise DiskError(f"Cannot create {path}: {error}. Free some space, then try again.") from error
    finally:
        _lock_file(temporary).unlink(missing_ok=True)
    disk.publish(temporary, path)
    return Segment(first_position, path)


def delete_segment(segment: Segment) -> None:
    _lock_file(segment.path).unlink(missing_ok=True)
    segment.path.unlink()


def _meta_pages(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(2 * mmap.PAGESIZE)


def check_structure(segment: Segment) -> None:
    """Walk the file's pages without LMDB, which answers a short or zeroed file with a signal."""
    before = _meta_pages(segment.path)
    try:
        problems = lmdb.verify.verify(str(segment.path), subdir=False)  # type: ignore[no-untyped-call]
    except FileNotFoundError:
        raise
    except Exception as error:  # damaged bytes can trip the walker itself
        problems = [str(error)]
    # If the file moved during the walk, the walk proves nothing, but a live writer has checked the file already.
    if problems and _meta_pages(segment.path) == before:
        raise DamageError(f"{segment.path} is damaged: {problems[0]}.")


def _read_between_commits(path: Path) -> bytes:
    """A commit leaves the pages of the one before it alone, and then changes a meta page."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        before, content = _meta_pages(path), path.read_bytes()
        if _meta_pages(path) == before:
            return content
    raise UnavailableError(f"{path} changes too fast to be read from this container. Try again, or use --server.")


def _open_for_writing(path: Path) -> lmdb.Environment:
    """A reader in another container may have this process's id, but only for as long as one read takes."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return _open(path, read_only=False)
        except lmdb.LockError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.005)


@contextmanager
def _reading(path: Path) -> Iterator[lmdb.Environment]:
    path.stat()  # or a segment that has been trimmed would get its lock file back
    with _handles_lock:
        if path in _writer_handles:
            yield _writer_handles[path]
            return
        try:
            handle = _open(path, read_only=True)
        except lmdb.LockError:
            pass
        else:
            with handle:
                yield handle
            return
    # LMDB knows its users by process id, and one in another container has the same id as this one.
    with tempfile.NamedTemporaryFile() as copy:
        copy.write(_read_between_commits(path))
        copy.flush()
        with lmdb.open(copy.name, _MAP_BYTES, subdir=False, readonly=True, lock=False, lib_version=0) as handle:
            yield handle


def read_segment(segment: Segment, home_id: bytes, after: int) -> tuple[list[tuple[bytes, bytes]], int]:
    """The entries past position `after`, still sealed, and the segment's last position.

    They are copied out at once, because an open LMDB reader stops the writer from reusing pages.
    """
    try:
        with _reading(segment.path) as handle, handle.begin() as transaction, transaction.cursor() as cursor:
            header = record.unseal(transaction.get(_HEADER_KEY) or b"")
            entries = list(cursor.iternext()) if cursor.set_range(_key(after + 1)) else []
            cursor.last()
            last_position = max(int.from_bytes(cursor.key(), "big"), segment.first_position - 1)
    except lmdb.Error as error:
        segment.path.stat()  # a segment that was trimmed meanwhile is not damaged
        if not isinstance(error, _DAMAGE):
            raise DiskError(f"Cannot read {segment.path}: {error}. Check its permissions and its disk.") from error
        raise DamageError(f"{segment.path} is damaged: {error}.") from error
    if header is None:
        raise DamageError(f"{segment.path} has a damaged header.")
    fields = record.decode(header)
    record.require_version(fields["format"], record.FORMAT_VERSION, segment.path)
    if (fields["home"], fields["first"]) != (home_id, segment.first_position):
        raise DamageError(f"{segment.path} belongs to another home, or was renamed.")
    return [(bytes(key), bytes(value)) for key, value in entries], last_position


def unseal_entries(
    segment: Segment, home_id: bytes, entries: Sequence[tuple[bytes, bytes]], first_position: int
) -> Iterator[record.Record]:
    for position, (key, sealed) in enumerate(entries, first_position):
        if key != _key(position):
            raise DamageError(f"{segment.path} lacks the record at position {position}.")
        payload = record.unseal(sealed, home_id + key)
        if payload is None:
            raise DamageError(f"{segment.path} has a damaged record at position {position}.")
        yield record.Record(position, payload)


class SegmentWriter:
    def __init__(self, segment: Segment, home_id: bytes) -> None:
        self.segment = segment
        self._home_id = home_id
        with _handles_lock:
            try:
                self._handle = _writer_handles[segment.path] = _open_for_writing(segment.path)
            except lmdb.Error as error:
                raise DiskError(f"Cannot open {segment.path} for writing: {error}.") from error
        self._page_bytes = self._handle.stat()["psize"]

    @property
    def size_bytes(self) -> int:
        return self._handle.info()["last_pgno"] * self._page_bytes

    def append(self, first_position: int, payloads: Sequence[bytes]) -> None:
        """One LMDB transaction, so all or none. After `DiskError` it is none; after any other error, unknown."""
        path = self.segment.path
        try:
            with self._handle.begin(write=True) as transaction:
                for position, payload in enumerate(payloads, first_position):
                    key = _key(position)
                    if not transaction.put(key, record.seal(payload, self._home_id + key), append=True):
                        raise DamageError(f"{path} already holds position {position}.")
                with disk.writing(path):
                    failpoints.reach("disk.before_write", path)
                failpoints.reach("disk.before_sync", path)
        except lmdb.Error as error:
            if self._ran_out_of_space(first_position, sum(map(len, payloads))):
                raise DiskError(
                    f"Cannot append to {path}: the disk is full. Nothing was committed. Free some space and try again."
                ) from error
            raise
        failpoints.reach("disk.synced", path)

    def _ran_out_of_space(self, position: int, payload_bytes: int) -> bool:
        """LMDB reports a write that the disk cut short as an I/O error, so the error alone does not tell.

        The commit point is the meta page. Had writing that failed, LMDB would refuse this transaction.
        """
        if shutil.disk_usage(self.segment.path).free > payload_bytes + _SPARE_BYTES:
            return False
        with self._handle.begin() as transaction:
            return transaction.get(_key(position)) is None

    def close(self) -> None:
        with _handles_lock:
            del _writer_handles[self.segment.path]
            self._handle.close()
