"""The log on one machine: a head file and a folder of small LMDB segments."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from shoal.editlog import disk, failpoints, segment
from shoal.editlog.errors import DamageError, DiskError, LogGapError, OutcomeUnknownError
from shoal.editlog.head import HeadWriter, create_head, read_head
from shoal.editlog.record import Record
from shoal.editlog.segment import Segment, SegmentWriter

HEAD_FILE = "head"
LOG_FOLDER = "log"
# Small segments keep the structural check at start-up short, and make trimming a delete.
SEGMENT_BYTES = 2 << 20


def create_log(folder: Path, home_id: bytes, after: int = 0) -> None:
    """Write an empty log whose first record will follow position `after`."""
    disk.make_folder(folder / LOG_FOLDER)
    segment.create_segment(folder / LOG_FOLDER, home_id, after + 1)
    create_head(folder / HEAD_FILE, home_id, after)


class LogReader:
    """Reads the log, also while another process appends to it. Holds nothing open between calls."""

    def __init__(self, folder: Path) -> None:
        self._head_path = folder / HEAD_FILE
        self._folder = (folder / LOG_FOLDER).resolve()
        self.home_id = read_head(self._head_path).home_id
        self._checked: Segment | None = None

    def segments(self) -> list[Segment]:
        return segment.list_segments(self._folder)

    def first_position(self) -> int:
        return next((each.first_position for each in self.segments()), 1)

    def size_bytes(self) -> int:
        total = 0
        for each in self.segments():
            with suppress(FileNotFoundError):  # trimmed meanwhile
                total += each.path.stat().st_size
        return total

    def may_have_records(self, after: int) -> bool:
        head = read_head(self._head_path)
        return not head.is_live or head.position > after

    def read(self, after: int) -> Iterator[Record]:
        """Every record past `after`, checked. Raises if the log ends before it is known to."""
        known_position = max(read_head(self._head_path).position, after)
        segments = self.segments()
        start = sum(each.first_position <= after + 1 for each in segments) - 1
        if start < 0:
            raise self._gap(after + 1)
        last_position = segments[start].first_position - 1
        for each in segments[start:]:
            if each.first_position != last_position + 1:
                raise self._gap(last_position + 1)
            try:
                if each != self._checked:
                    segment.check_structure(each)
                    self._checked = each
                entries, last_position = segment.read_segment(each, self.home_id, after)
            except FileNotFoundError:
                raise LogGapError(f"{each.path} is gone.") from None
            yield from segment.unseal_entries(each, self.home_id, entries, max(after + 1, each.first_position))
        if last_position < known_position:
            raise DamageError(
                f"{segments[-1].path} ends at position {last_position}, but the log had reached {known_position}: "
                f"that file has lost commits, or {segment.file_name(last_position + 1)} is missing."
            )

    def _gap(self, position: int) -> LogGapError:
        name = segment.file_name(position)
        return LogGapError(f"{self._folder} lacks the record at position {position}: {name} or its forerunner is gone.")


class LmdbLog:
    """The writer. The caller holds the home's lock and has read the log to its end, at `last_position`."""

    def __init__(self, folder: Path, last_position: int, segment_bytes: int = SEGMENT_BYTES) -> None:
        self._folder = (folder / LOG_FOLDER).resolve()
        self._home_id = read_head(folder / HEAD_FILE).home_id
        self._segment_bytes = segment_bytes
        self._lock = threading.Lock()
        self.last_position = last_position
        self.failure: BaseException | None = None  # set for good once an outcome is unknown
        newest = segment.list_segments(self._folder)[-1]
        # What was read may have come from the page cache of a writer that died before its sync.
        disk.sync(newest.path)
        disk.sync(self._folder)
        self._head = HeadWriter(folder / HEAD_FILE, self._home_id)
        self._head.advance(last_position)
        self._writer = SegmentWriter(newest, self._home_id)
        self._must_roll = False

    def append(self, payloads: Sequence[bytes]) -> None:
        with self._lock:
            self._refuse_if_failed()
            if self._must_roll or self._writer.size_bytes >= self._segment_bytes:
                self._roll()
            try:
                failpoints.reach("log.before_append")
                self._writer.append(self.last_position + 1, payloads)
                failpoints.reach("log.appended")
                self._head.advance(self.last_position + len(payloads))
                self.last_position += len(payloads)
            except DiskError:
                raise
            except BaseException as error:
                # After a failed sync, a second one proves nothing: only reading the log again can tell.
                self.failure = error
                if isinstance(error, Exception):
                    self._refuse_if_failed()
                raise

    def roll(self) -> None:
        """Start a new segment, so that everything logged so far can be trimmed later."""
        with self._lock:
            self._refuse_if_failed()
            self._roll()

    def trim(self, through: int) -> None:
        for old, following in pairwise(segment.list_segments(self._folder)):
            if following.first_position > through + 1 or old == self._writer.segment:
                break
            segment.delete_segment(old)
            failpoints.reach("log.segment_trimmed", old.path)

    def close(self) -> None:
        with self._lock:
            if self.failure is None:
                with suppress(OSError):  # the commits are durable without it
                    self._head.settle(self.last_position)
            self._head.close()
            self._writer.close()

    def _roll(self) -> None:
        if self._writer.segment.first_position > self.last_position:
            return
        # A failed roll may have left the new segment in place, so the old one must not grow past its start.
        self._must_roll = True
        with disk.writing(self._folder):
            self._head.settle(self.last_position)
            created = segment.create_segment(self._folder, self._home_id, self.last_position + 1)
        previous = self._writer
        self._writer = SegmentWriter(created, self._home_id)
        previous.close()
        self._must_roll = False

    def _refuse_if_failed(self) -> None:
        if self.failure is not None:
            raise OutcomeUnknownError(
                f"A write to {self._writer.segment.path} failed ({self.failure!r}), and may or may not have been "
                "stored. Reopen the home, then repeat the request; a load that did commit will not be doubled."
            ) from self.failure
