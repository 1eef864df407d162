"""Puts files and frames before the pipeline, here or on a backend."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from shoal.catalog.values import Table
from shoal.editlog.errors import InputError
from shoal.ingest.constraints import ConstraintChecker, needs_completing
from shoal.ingest.pipeline import Block, Decoding, Pipeline, Policy
from shoal.ingest.sources.base import Input, Target, unit_conflict
from shoal.ingest.sources.file import FileInput
from shoal.storage.partitions.router import Router

Sources = list[tuple[Input, list[Target]]]


def is_portable(table: Table, inputs: Sequence[Input]) -> bool:
    """Whether a backend can read these inputs.

    Frames, sheets and unzipped files are on this machine only, and AUTO_INCREMENT has to ask the catalog.
    """
    counts = any(column.counts_from is not None for column in table.schema.columns)
    return not counts and all(isinstance(each, FileInput) and each.file.scratch is None for each in inputs)


def _check_units(table: Table, sources: Sources) -> None:
    for source, targets in sources:
        source.survey_for(targets)
    inputs = [source for source, _ in sources]
    for column in table.schema.columns:
        if column.type.is_number and (conflict := unit_conflict(inputs, column.name)):
            raise InputError(f"{conflict}. Convert them to one.")


def _locate(source: Input, first_row: int, row: int) -> str:
    return f"{source.name}, {source.locate(first_row + row)}"


def _decodings(sources: Sources) -> Iterator[Decoding]:
    """An input reads text by the spelling that it has found, so its fields come with their columns' types."""
    for source, targets in sources:
        for batch in source.read(targets):
            fields = dict(zip(batch.schema.names, batch.columns, strict=True))
            locate = partial(_locate, source, source.rows_read - len(batch))
            yield partial(Block, fields, len(batch), locate=locate)


def read_sources(router: Router, sources: Sources, constraints: ConstraintChecker) -> Iterator[pa.RecordBatch]:
    if len(sources) > 1:
        _check_units(router.table, sources)
    # A table that a load has created has no constraints, and takes whatever its files hold.
    pipeline = Pipeline(router, constraints if needs_completing(router.table.schema) else None, Policy())
    return pipeline.run(_decodings(sources))


class RemoteSources(NamedTuple):
    """Inputs that are `is_portable`, for a backend to read."""

    sources: Sources
    now_ms: int

    def batches(self, router: Router) -> Iterator[pa.RecordBatch]:
        for source, _ in self.sources:
            if isinstance(source, FileInput) and not source.path.is_file():
                raise InputError(
                    f"A backend cannot see {source.path}. Put it where they all can, or load without --scheduler."
                )
        return read_sources(router, self.sources, ConstraintChecker(router.table.schema, self.now_ms, int))

    def outcome(self) -> list[tuple[int, list[str]]]:
        """Returns each input's row count and guesses."""
        return [(source.rows_read, source.guesses) for source, _ in self.sources]
