"""Reading a load's inputs, and for a load on a backend, all that comes before its commit."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from shoal.catalog.edits import AppendDictionary, Rowset
from shoal.catalog.snapshot_subset import Excerpt
from shoal.catalog.values import Group, Table
from shoal.editlog.errors import InputError
from shoal.ingest.constraints import Completer, needs_completing
from shoal.ingest.sources.base import Input, Target, unit_conflict
from shoal.ingest.sources.file import FileInput
from shoal.recovery.progress import silent
from shoal.scheduling.job import Job
from shoal.storage.format.layout import has_slots
from shoal.storage.partitions.details import Range
from shoal.storage.partitions.router import Router
from shoal.storage.write.on_backend import Allotment, Files
from shoal.storage.write.rowset_writer import Stager

Sources = list[tuple[Input, list[Target]]]


class Written(NamedTuple):
    router: Router
    rowsets: dict[Range, Rowset]
    append: AppendDictionary | None  # that has to be committed with them
    dictionary_length: int


class LoadTask(NamedTuple):
    excerpt: Excerpt
    table: Table
    group: Group | None
    sources: Sources
    now_ms: int


def is_portable(table: Table, inputs: Sequence[Input]) -> bool:
    """Frames, sheets and unzipped files are on this machine only, and AUTO_INCREMENT has to ask the catalog."""
    counts = any(column.counts_from is not None for column in table.schema.columns)
    return not counts and all(isinstance(each, FileInput) and each.file.scratch is None for each in inputs)


def _check_units(table: Table, sources: Sources) -> None:
    for source, targets in sources:
        source.survey_for(targets)
    inputs = [source for source, _ in sources]
    for column in table.schema.columns:
        if column.type.is_number and (conflict := unit_conflict(inputs, column.name)):
            raise InputError(f"{conflict}. Convert them to one.")


def read_sources(table: Table, sources: Sources, completer: Completer) -> Iterator[pa.RecordBatch]:
    if len(sources) > 1:
        _check_units(table, sources)
    for source, targets in sources:
        for batch in source.read(targets):
            first = source.rows_read - len(batch)
            if needs_completing(table.schema):
                batch = completer.complete(batch, lambda row: f"{source.name}, {source.locate(first + row)}")  # noqa: B023
            yield batch


def stage_load(
    task: LoadTask, allotment: Allotment, job: Job
) -> tuple[Files, tuple[Written, list[tuple[int, list[str]]]]]:
    """Also returns each input's row count and guesses."""
    for source, _ in task.sources:
        if isinstance(source, FileInput) and not source.path.is_file():
            raise InputError(
                f"A backend cannot see {source.path}. Put it where they all can, or load without --scheduler."
            )
    snapshot, table, append = task.excerpt.snapshot(), task.table, None
    stager = Stager(allotment, Router(table, snapshot), job.threads, job.watching(silent), job.local_folder)
    stager.read(read_sources(table, task.sources, Completer(table.schema, task.now_ms, int)))
    length = row.dictionary_length if (row := snapshot.state.group_row(table.group_id)) else 0
    if task.group is not None and has_slots(table):
        append = stager.assign_slots(snapshot, task.group, None, [])
    written = Written(stager.router, stager.write([]), append, length + (append.segment.rows if append else 0))
    files = [(table.id, each) for each in written.rowsets.values()] + (
        [(table.group_id, append.segment)] if append else []
    )
    return files, (written, [(source.rows_read, source.guesses) for source, _ in task.sources])
