"""Turns a load's matches into the rows that it reads, and then into what the table is to remember."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shoal.catalog import edits
from shoal.catalog.sources import FOR_GOOD, TWIN, Fate, Source, Span
from shoal.catalog.values import MAX_BOUND
from shoal.editlog.errors import InputError
from shoal.ingest.reruns.matching import Kinship, Match, refusal
from shoal.ingest.reruns.memory import Memory
from shoal.ingest.reruns.spans import axis_columns
from shoal.ingest.sources.file import FileInput
from shoal.storage.partitions.details import WHOLE_TABLE, Range


class Selection(NamedTuple):
    """Which rows of an input to add: all but those of its first `old_count` that are within `left_out`."""

    old_count: int = 0
    left_out: tuple[Range, ...] = ()


@dataclass(eq=False)
class Step:
    """What a load does with one input."""

    match: Match
    selection: Selection | None = field(default_factory=Selection)  # None if it is not read
    spans: list[Span] = field(default_factory=list)  # to record, beside those of the rows that are added
    row_count: int = 0  # that were added
    is_refill: bool = False


def _can_select(memory: Memory, match: Match) -> bool:
    """Whether the input's rows would come to the same spans again. With the clock as their default, they would not."""
    columns = axis_columns(memory.table.schema)
    return bool(columns) and all(each.generated or match.input.own_name(each.name) for each in columns)


def _erased_since(match: Match, table_name: str) -> InputError:
    return InputError(
        f"{match.input.name} has rows that {table_name} lacks, but it may also have people who have been erased since "
        "it was loaded. Nothing was loaded. To add those rows, load the file by its name and then erase again. "
        "Otherwise move it away."
    )


def erasure_note(match: Match) -> str:
    return f"{match.input.name} is older than an erasure. If it has those people, erase them again"


def _step(memory: Memory, match: Match, wanted_fates: set[Fate], *, has_news: bool) -> Step:
    if match.overlaps is not None:
        raise refusal(match, memory.table.name)
    if match.kinship is Kinship.NEW:
        return Step(match)
    if match.source is None or match.kinship is Kinship.COPY:
        return Step(match, None)
    spans = memory.spans_of(match.source)
    has_rows = any(each.fate == Fate.PRESENT for each in spans)
    # An upsert would keep the rows that a lake table has lost.
    if match.kinship is Kinship.CHANGED and memory.is_upserted and not match.input.states:
        return Step(match)
    if match.kinship is Kinship.CHANGED and has_rows:
        raise refusal(match, memory.table.name)
    # Where new files arrive and the oldest days have been dropped, that is retention and not a backfill.
    expired = [
        each for each in spans if has_news and each.fate == Fate.DROPPED and each.upper <= memory.oldest_position
    ]
    wanted = [each for each in spans if each.fate in wanted_fates and each not in expired]
    if len(wanted) < len(spans) and not _can_select(memory, match):
        wanted = []
    homeless = []
    if isinstance(match.input, FileInput) and not match.input.file.is_named:  # one file should not stop a whole glob
        homeless = [each for each in wanted if not memory.can_hold(each)]
        wanted = [each for each in wanted if each not in homeless]
        if wanted and memory.is_older_than_an_erasure(match.source):
            raise _erased_since(match, memory.table.name)
    if homeless:
        match.input.note(f"{match.input.name}: its rows in dropped partitions stay out until those are added again")
    if wanted and memory.is_older_than_an_erasure(match.source):
        match.input.note(erasure_note(match))
    noted = [each._replace(fate=Fate.KEPT_OUT) for each in expired] + [Span(*each[:3]) for each in wanted]
    if match.kinship is Kinship.SAME and not wanted:
        return Step(match, None, noted)
    left_out = tuple((each.lower, each.upper) for each in spans if each not in wanted)
    old_count = match.source.rows if match.kinship is Kinship.GROWN else MAX_BOUND
    if not wanted and match.kinship is Kinship.GROWN:
        left_out = (WHOLE_TABLE,)
    return Step(match, Selection(old_count, left_out), noted, is_refill=bool(wanted))


def plan_steps(memory: Memory, matches: Sequence[Match], *, has_unread: bool) -> list[Step]:
    """Raises for a file whose old rows are in the way."""
    has_news = any(each.kinship in (Kinship.NEW, Kinship.GROWN) for each in matches)
    wanted_fates = {Fate.EMPTIED, Fate.DROPPED}
    if not has_news and not has_unread:
        are_named = all(each.input.file.is_named for each in matches if isinstance(each.input, FileInput))
        if are_named and not memory.has_rows_of([each.source for each in matches if each.source]):
            wanted_fates.add(Fate.KEPT_OUT)  # the load can have no other purpose than to bring them back
    return [_step(memory, each, wanted_fates, has_news=has_news) for each in matches]


def describe(match: Match, source_id: int, row_count: int) -> Source:
    """The source that an input is now."""
    origin = match.origin
    source = match.source or Source(match.key, source_id)
    source = source._replace(rows=row_count)
    if match.sketch:
        source = source._replace(content=match.sketch.content, columns=match.sketch.columns)
    if match.input.states:
        return source._replace(content=match.input.states[-1], loaded_ms=FOR_GOOD)
    if not match.is_file:
        return source
    return source._replace(
        name=origin.name,
        stamp=origin.lasting_stamp,
        inode=origin.inode,
        modified_ns=origin.modified_ns,
        archive=origin.archive,
        folders=match.folders,
        digest=source.digest if origin.stamp and source.stamp == origin.stamp else match.digest,
    )


def _new_twin(memory: Memory, match: Match, new_id: Callable[[], int]) -> list[Source]:
    stamp = match.origin.lasting_stamp
    if not stamp or any(each.digest == match.digest for each in memory.twins.get(stamp, ())):
        return []
    content = match.sketch.content if match.sketch else 0
    return [Source(TWIN, new_id(), stamp=stamp, digest=match.digest, content=content, loaded_ms=FOR_GOOD)]


def notes_of(
    memory: Memory, steps: Sequence[Step], transaction_id: int, new_id: Callable[[], int]
) -> edits.NoteSources | None:
    """What the table has to learn, if anything. The spans of a new source do not have its id yet."""
    sources, samples, spans = [], [], []
    for step in steps:
        match = step.match
        if match.kinship is Kinship.COPY:
            sources += _new_twin(memory, match, new_id)
            continue
        row_count = match.source.rows if match.source and step.selection is None else match.input.rows_read
        source = describe(match, 0 if match.source else new_id(), row_count)
        if step.selection is not None:
            source = source._replace(transaction_id=transaction_id)
        if source != match.source:
            sources.append(source)
        if match.sketch and match.sketch.rows and step.selection is not None:
            samples.append((source.id, match.sketch.samples))
        spans += [each._replace(source_id=source.id) for each in step.spans]
    if not sources and not spans:
        return None
    return edits.NoteSources(memory.table.id, tuple(sources), tuple(samples), tuple(spans), memory.is_upserted)
