"""Pairs each input of a load with the source that it is, or has come from. docs/loading.md has the rules as a table.

A source stands for one input at most. So two files with equal rows both count, in one load or in two.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from shoal.catalog.sources import ERASURE, FILE, Fate, Source
from shoal.editlog.errors import InputError
from shoal.ingest.reruns.memory import Memory
from shoal.ingest.reruns.sketch import Sketch
from shoal.ingest.sources.base import Input
from shoal.ingest.sources.file import FileInput
from shoal.ingest.sources.origin import Origin, short_hash

_MOST_SHARE = 0.75  # of a file's samples
_TELLING_COUNT = 4  # Fewer rows than this may be alike by chance.


class Kinship(Enum):
    NEW = auto()
    SAME = auto()
    GROWN = auto()  # it has the source's rows, and then more
    CHANGED = auto()  # it takes the source's place
    COPY = auto()  # of another input of this load, as when an archive lies beside its files


def _as_key(digest: bytes) -> int:
    return max(int.from_bytes(digest[:8]), ERASURE + 1)


@dataclass(eq=False)
class Match:
    input: Input
    sketch: Sketch | None = None  # of a file, once it has been read
    kinship: Kinship = Kinship.NEW
    source: Source | None = None
    overlaps: Source | None = None  # another, whose rows it would add a second time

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
        return _as_key(self.input.known_digests[0])

    @property
    def folders(self) -> int:
        folders = self.input.file.folders if isinstance(self.input, FileInput) else ()
        return short_hash(*folders) if folders else 0


class Matcher:
    """A file that has not been read passes for new. So a load matches again once it has read its files."""

    def __init__(self, memory: Memory, unread: Sequence[Source], read: Callable[[Match], Sketch]) -> None:
        self._memory, self._read = memory, read
        self._taken = {source.id for source in unread}
        self._names: set[int] = set()
        self._twinned: set[int] = set()  # the names that two files of the load have, as after `gzip -k`
        self._unread_names = {source.name for source in unread}

    def match(self, matches: Sequence[Match]) -> None:
        for each in matches:
            each.kinship, each.source, each.overlaps = Kinship.NEW, None, None
            if each.input.states:
                self._match_table(each)
            elif not each.is_file:
                self._match_frame(each)
        files = [each for each in matches if each.is_file]
        self._names = {each.origin.name for each in files}
        counts = Counter([*self._unread_names, *(each.origin.name for each in files)])
        self._twinned = {name for name, count in counts.items() if count > 1}
        # The surest evidence has the first pick.
        steps = (self._by_stamp, self._by_name, self._by_content, self._by_beginning, self._by_overlap)
        for step in steps if files and self._memory.files else ():
            for each in files:
                if each.kinship is Kinship.NEW:
                    step(each)
        _find_gzipped_copies(files)
        self._find_overlaps(files)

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

    def _match_table(self, match: Match) -> None:
        """Of several loads of one lake table, the latest counts."""
        states, sources = match.input.states, self._memory.snapshot.sources(self._memory.table, match.key)
        if latest := max(sources, key=lambda each: each.transaction_id, default=None):
            kinship = Kinship.GROWN if latest.content in states else Kinship.CHANGED
            self._take(match, Kinship.SAME if latest.content == states[-1] else kinship, [latest])

    def _equal_to(self, match: Match) -> list[Source]:
        """Equal files in the folders of two days are different rows."""
        equal = self._memory.files_with("digest", match.digest)
        if match.sketch and isinstance(match.input, FileInput) and self._has_other_columns(match.sketch):
            equal = equal + self._memory.files_with("digest", _as_key(match.input.inflated_digest))
        if match.sketch and match.sketch.rows:
            equal = equal + self._memory.files_with("content", match.sketch.content)
        return [each for each in equal if each.folders == match.folders or not (each.folders and match.folders)]

    def _has_other_columns(self, sketch: Sketch) -> bool:
        """Whether some files were loaded before a column came or went. Only their bytes can be compared."""
        return len(self._memory.files_with("columns", sketch.columns)) < len(self._memory.files)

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
        moved = [each for each in equal if each.modified_ns == origin.modified_ns]
        # On, off and on again are three writes. So equal rows are the same file only if nothing came between.
        others = filter(self._memory.is_latest_write, equal) if self._memory.is_upserted else equal
        if self._take(match, Kinship.SAME, moved) or self._take(match, Kinship.SAME, others):
            return
        for source in equal:
            is_repacked = source.archive != origin.archive and not self._memory.is_upserted
            if source.id in self._taken and (
                is_repacked or (source.name == origin.name and source.name in self._twinned)
            ):
                match.kinship, match.source = Kinship.COPY, source

    def _by_beginning(self, match: Match) -> None:
        """A log is often written to once more, and then renamed, with a new one in its place."""
        is_found = isinstance(match.input, FileInput) and not match.input.file.is_named

        def is_rotated(source: Source) -> bool:
            is_telling = self._memory.known_rows.sample_count(source.id) >= 2 * _TELLING_COUNT
            return source.inode == match.origin.inode or source.name in self._names or (is_found and is_telling)

        self._take(match, Kinship.GROWN, filter(is_rotated, self._grown_from(match)))

    def _by_overlap(self, match: Match) -> None:
        memory, sketch = self._memory, match.sketch
        named = memory.files_with("name", match.origin.name)[:1]
        if memory.is_upserted:
            self._take(match, Kinship.CHANGED, named)
            return
        if sketch is None:
            return

        def may_share_rows(source: Source) -> bool:
            if source.columns in (0, sketch.columns):
                return source.id in memory.known_rows.owners(list(sketch.found))
            spans = [(each.lower, each.upper) for each in memory.spans_of(source) if each.fate == Fate.PRESENT]
            return bool(sketch.extent.spans(spans))

        if not self._take(match, Kinship.CHANGED, filter(may_share_rows, named)):
            self._take(match, Kinship.CHANGED, self._mostly_within([match]))

    def _mostly_within(self, matches: Sequence[Match]) -> list[Source]:
        """The sources that have most of their rows in these files together, which are in the same folders."""
        memory = self._memory
        # Rows of few distinct values recur in any two files. Those that have a time, and occur once, do not.
        if not any(column.type.is_time for column in memory.table.schema.columns):
            return []
        found = Counter[int]()
        for each in matches:
            found.update(each.sketch.found if each.sketch else {})
        shared = memory.known_rows.owners([each for each, count in found.items() if count == 1])
        ids = (
            each
            for each, count in shared.most_common()
            if count >= max(_MOST_SHARE * memory.known_rows.sample_count(each), _TELLING_COUNT)
        )
        return [own for each in ids for own in memory.files_with("id", each) if own.folders == matches[0].folders]

    def _find_overlaps(self, files: Sequence[Match]) -> None:
        """Loaded files may have been joined, split, or corrected beside their originals."""
        by_folders: dict[int, list[Match]] = {}
        for each in () if self._memory.is_upserted else files:
            is_news = each.kinship is Kinship.GROWN or (each.kinship is Kinship.NEW and not self._equal_to(each))
            if each.sketch and each.sketch.found and is_news:
                by_folders.setdefault(each.folders, []).append(each)
        for together in by_folders.values():
            for group in (*([each] for each in together), together):
                own_ids = {each.source.id for each in group if each.source}
                for source in self._mostly_within(group):
                    if source.id not in own_ids and self._memory.has_rows_of([source]):
                        self._blame(group, source)

    def _blame(self, matches: Sequence[Match], source: Source) -> None:
        for each in matches:
            if each.sketch and source.id in self._memory.known_rows.owners(list(each.sketch.found)):
                each.overlaps = source


def _find_gzipped_copies(files: Sequence[Match]) -> None:
    """`gzip -k` leaves two files of one name."""
    firsts: dict[tuple[int, int], Match] = {}
    for each in files:
        if each.kinship in (Kinship.NEW, Kinship.CHANGED) and each.sketch and each.origin.name:
            first = firsts.setdefault((each.origin.name, each.sketch.content), each)
            if first is not each:
                each.kinship, each.source = Kinship.COPY, None


def refusal(match: Match, table_name: str) -> InputError:
    if match.input.states:
        return InputError(
            f"Since {match.input.name} was loaded into {table_name}, it has had changes other than appends. Nothing "
            "was loaded. To copy it anew, say --overwrite. To add all of its rows beside the old ones, say --again."
        )
    if match.overlaps is None and match.source and match.source.name == match.origin.name:
        finding = f"{match.input.name} has changed since it was loaded into {table_name}, which has its old rows"
    else:
        finding = f"{match.input.name} repeats the rows of another file that was loaded into {table_name}"
    return InputError(
        f"{finding}. Nothing was loaded. To replace the old rows, say --overwrite, which replaces all of each "
        "partition that the input has rows for, or all of a table without partitions. To add all of its rows beside "
        "the old ones, load it alone with --again."
    )
