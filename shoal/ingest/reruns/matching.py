"""Pairs each input of a load with the source that it is, or has come from. docs/loading.md has the rules as a table.

A source stands for one input at most. So two files with equal rows both count, in one load or in two.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from shoal.catalog.sources import FILE, Source
from shoal.editlog.errors import InputError
from shoal.ingest.reruns.memory import Memory
from shoal.ingest.reruns.sketch import Sketch
from shoal.ingest.sources.base import Input
from shoal.ingest.sources.file import FileInput
from shoal.ingest.sources.origin import Origin, short_hash

_MOST_SAMPLES = 12  # of a file's 16


class Kinship(Enum):
    NEW = auto()
    SAME = auto()
    GROWN = auto()  # it has the source's rows, and then more
    CHANGED = auto()  # it takes the source's place
    COPY = auto()  # of another input of this load, as when an archive lies beside its files


@dataclass(eq=False)
class Match:
    input: Input
    sketch: Sketch | None = None  # of a file, once it has been read
    kinship: Kinship = Kinship.NEW
    source: Source | None = None

    @property
    def is_file(self) -> bool:
        return isinstance(self.input, FileInput)

    @property
    def origin(self) -> Origin:
        return self.input.file.origin if isinstance(self.input, FileInput) else Origin()

    @property
    def key(self) -> int:
        return FILE if self.is_file else self.digest

    @property
    def digest(self) -> int:
        return int.from_bytes(self.input.known_digests[0][:8]) or 1

    @property
    def folders(self) -> int:
        folders = self.input.file.folders if isinstance(self.input, FileInput) else ()
        return short_hash(*folders) if folders else 0


class Matcher:
    """A file that has not been read passes for new. So a load matches again once it has read its files."""

    def __init__(self, memory: Memory, unread: Iterable[Source], read: Callable[[Match], Sketch]) -> None:
        self._memory, self._read = memory, read
        self._taken = {source.id for source in unread}
        self._names: set[int] = set()

    def match(self, matches: Sequence[Match]) -> None:
        for each in matches:
            each.kinship, each.source = Kinship.NEW, None
            if not each.is_file:
                self._match_frame(each)
        files = [each for each in matches if each.is_file]
        self._names = {each.origin.name for each in files}
        # The surest evidence has the first pick.
        steps = (self._by_stamp, self._by_name, self._by_content, self._by_beginning, self._by_overlap)
        for step in steps if files and self._memory.files else ():
            for each in files:
                if each.kinship is Kinship.NEW:
                    step(each)
        _find_gzipped_copies(files)

    def _take(self, match: Match, kinship: Kinship, sources: Iterable[Source]) -> bool:
        for source in sources:
            if source.id not in self._taken:
                self._taken.add(source.id)
                match.kinship, match.source = kinship, source
                return True
        return False

    def _match_frame(self, match: Match) -> None:
        memory = self._memory
        for source in memory.snapshot.sources(memory.table, match.key):
            is_outdated = memory.is_upserted and not memory.is_latest_write(source)
            if self._take(match, Kinship.CHANGED if is_outdated else Kinship.SAME, [source]):
                return

    def _equal_to(self, match: Match) -> list[Source]:
        """Equal files in the folders of two days are different rows."""
        equal = self._memory.files_with("digest", match.digest)
        if match.sketch and match.sketch.rows:
            equal = equal + self._memory.files_with("content", match.sketch.content)
        return [each for each in equal if each.folders == match.folders or not (each.folders and match.folders)]

    def _grown_from(self, match: Match) -> list[Source]:
        """The longest is first."""
        ids = match.sketch.begins_with[::-1] if match.sketch else []
        return [source for each in ids for source in self._memory.files_with("id", each)]

    def _by_stamp(self, match: Match) -> None:
        if match.origin.stamp:
            stamped = self._memory.files_with("stamp", match.origin.stamp)
            self._take(match, Kinship.SAME, (each for each in stamped if each.name == match.origin.name))

    def _by_name(self, match: Match) -> None:
        named = self._memory.files_with("name", match.origin.name)
        if self._memory.is_upserted:  # a file that goes back to what it once was is news
            named = named[:1]
        if not named or self._take(match, Kinship.SAME, (each for each in named if each.digest == match.digest)):
            return
        match.sketch = match.sketch or self._read(match)
        if not self._take(match, Kinship.SAME, (each for each in self._equal_to(match) if each in named)):
            self._take(match, Kinship.GROWN, (each for each in self._grown_from(match) if each in named))

    def _by_content(self, match: Match) -> None:
        origin, equal = match.origin, self._equal_to(match)
        moved = [each for each in equal if (each.inode, each.modified_ns) == (origin.inode, origin.modified_ns)]
        # On, off and on again are three writes. So equal rows are the same file only if nothing came between.
        others = filter(self._memory.is_latest_write, equal) if self._memory.is_upserted else equal
        if self._take(match, Kinship.SAME, moved) or self._take(match, Kinship.SAME, others):
            return
        for source in equal:
            is_repacked = source.archive != origin.archive or source.name == origin.name
            if source.id in self._taken and is_repacked and not self._memory.is_upserted:
                match.kinship, match.source = Kinship.COPY, source

    def _by_beginning(self, match: Match) -> None:
        """A log is often written to once more, and then renamed, with a new one in its place."""
        rotated = (
            each for each in self._grown_from(match) if each.inode == match.origin.inode or each.name in self._names
        )
        self._take(match, Kinship.GROWN, rotated)

    def _by_overlap(self, match: Match) -> None:
        memory = self._memory
        named = memory.files_with("name", match.origin.name)
        if memory.is_upserted:
            self._take(match, Kinship.CHANGED, named[:1])
            return
        if match.sketch is None:
            return
        shared = memory.known_rows.owners(list(match.sketch.found))
        if self._take(match, Kinship.CHANGED, (each for each in named[:1] if shared[each.id])):
            return
        # Rows of few distinct values recur in any two files. Those that have a time, and occur once, do not.
        if any(column.type.is_time for column in memory.table.schema.columns):
            shared = memory.known_rows.owners([each for each, count in match.sketch.found.items() if count == 1])
            ids = [each for each, count in shared.most_common() if count >= _MOST_SAMPLES]
            alike = (source for each in ids for source in memory.files_with("id", each))
            self._take(match, Kinship.CHANGED, (each for each in alike if each.folders == match.folders))


def _find_gzipped_copies(files: Sequence[Match]) -> None:
    """`gzip -k` leaves two files of one name."""
    firsts: dict[tuple[int, int], Match] = {}
    for each in files:
        if each.kinship is Kinship.NEW and each.sketch and each.origin.name:
            first = firsts.setdefault((each.origin.name, each.sketch.content), each)
            if first is not each:
                each.kinship = Kinship.COPY


def refusal(match: Match, table_name: str) -> InputError:
    assert match.source is not None
    if match.source.name == match.origin.name:
        finding = f"{match.input.name} has changed since it was loaded into {table_name}, which has its old rows"
    else:
        finding = f"{match.input.name} has most of the rows of another file that was loaded into {table_name}"
    return InputError(
        f"{finding}. Nothing was loaded. To replace the old rows, say --overwrite, which replaces all of each "
        "partition that the input has rows for, or all of a table without partitions. To add all of its rows beside "
        "the old ones, load it alone with --again."
    )
