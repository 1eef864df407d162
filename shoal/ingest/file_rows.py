"""Puts files and frames before the pipeline, here or on a backend, and takes the measure of each on the way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shoal.catalog.values import Table
from shoal.editlog.errors import InputError
from shoal.ingest.constraints import ConstraintChecker, needs_completing
from shoal.ingest.pipeline import Block, Decoding, Pipeline, Policy
from shoal.ingest.reruns.plan import Selection
from shoal.ingest.reruns.sketch import KnownRows, Sketch, hash_rows
from shoal.ingest.reruns.spans import Extent, are_within, positions_of
from shoal.ingest.sources.base import Input, Target, unit_conflict
from shoal.ingest.sources.file import FileInput
from shoal.storage.partitions.details import WHOLE_TABLE, Range
from shoal.storage.partitions.router import Router


class Reading(NamedTuple):
    """How to read one input."""

    input: Input
    targets: list[Target]
    selection: Selection


@dataclass
class Account:
    """What reading one input has shown."""

    sketch: Sketch | None  # only a file has one
    extent: Extent  # of the rows that were selected
    selected_count: int = 0
    rows_read: int = 0
    ranges: set[Range] = field(default_factory=set)  # of a lake table, the partitions that it has rows for
    guesses: Sequence[str] = ()


def is_portable(table: Table, inputs: Sequence[Input]) -> bool:
    """Whether a backend can read these inputs.

    Frames, sheets and unzipped files are on this machine only, and AUTO_INCREMENT has to ask the catalog.
    """
    counts = any(column.counts_from is not None for column in table.schema.columns)
    return not counts and all(isinstance(each, FileInput) and each.file.scratch is None for each in inputs)


def _check_units(table: Table, readings: Sequence[Reading]) -> None:
    for each in readings:
        each.input.survey_for(each.targets)
    inputs = [each.input for each in readings]
    for column in table.schema.columns:
        if column.type.is_number and (conflict := unit_conflict(inputs, column.name)):
            raise InputError(f"{conflict}. Convert them to one.")


def _locate(source: Input, first_row: int, row: int) -> str:
    return f"{source.name}, {source.locate(first_row + row)}"


class InputRows:
    """The selected rows of some inputs. If those are `is_portable`, this can be sent to a backend."""

    def __init__(self, readings: Sequence[Reading], known: KnownRows | None, now_ms: int) -> None:
        """`known` is needed for files."""
        self._readings, self._known, self._now_ms = readings, known, now_ms
        self._accounts: list[Account] = []

    def batches(self, router: Router, constraints: ConstraintChecker | None = None) -> Iterator[pa.RecordBatch]:
        schema = router.table.schema
        if len(self._readings) > 1:
            _check_units(router.table, self._readings)
        # A table that a load has created has no constraints, and takes whatever its files hold.
        constraints = constraints or ConstraintChecker(schema, self._now_ms, int)
        pipeline = Pipeline(router, constraints if needs_completing(schema) else None, Policy())
        self._accounts = []
        for reading in self._readings:
            source, (old_count, left_out) = reading.input, reading.selection
            account = Account(None, Extent(schema))
            account.rows_read = source.pass_over(old_count if left_out == (WHOLE_TABLE,) else 0)
            if isinstance(source, FileInput):
                names = {each.name for each in reading.targets if source.is_sparse or source.own_name(each.name)}
                account.sketch = Sketch((each for each in schema.columns if each.name in names), account.extent)
            self._accounts.append(account)
            for batch in pipeline.run(self._decodings(router.table, reading, account.sketch)):
                first_row, account.rows_read = account.rows_read, account.rows_read + len(batch)
                if left_out and first_row < old_count:
                    is_old = np.arange(first_row, account.rows_read) < old_count
                    batch = batch.filter(~(is_old & are_within(positions_of(router, batch), left_out)))
                account.extent.add(router, batch)
                if source.states and len(batch):  # An overwrite empties these, so they must not be too many.
                    account.ranges.update(router.route(batch)[0])
                account.selected_count += len(batch)
                yield batch
            account.guesses = source.guesses

    def outcome(self) -> list[Account]:
        return self._accounts

    def _decodings(self, table: Table, reading: Reading, sketch: Sketch | None) -> Iterator[Decoding]:
        """An input reads text by the spelling that it has found, so its fields come with their columns' types."""
        source = reading.input
        if isinstance(source, FileInput) and not source.path.is_file():
            raise InputError(f"Cannot see {source.path}. With --scheduler, every backend must see it at that path.")
        for batch in source.read(reading.targets):
            if sketch is not None and self._known is not None:
                sketch.add(hash_rows(batch, table.schema), self._known)
            fields = dict(zip(batch.schema.names, batch.columns, strict=True))
            locate = partial(_locate, source, source.rows_read - len(batch))
            yield partial(Block, fields, len(batch), locate=locate)
