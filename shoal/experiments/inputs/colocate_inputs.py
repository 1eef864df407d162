"""Gets a run's inputs into tables that are colocated on the user id, copying them to a scratch home if need be."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.column_type import ColumnType
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Rows, Table
from shoal.experiments.inputs.sides import Roles, Side
from shoal.ingest.file_load import load_inputs
from shoal.ingest.infer_table import default_bucket_count
from shoal.ingest.inference.text_formats import Want
from shoal.ingest.options import LoadOptions
from shoal.ingest.sources.arrow import TableInput
from shoal.ingest.sources.base import Input, ReadOptions, Target, settle_types
from shoal.ingest.sources.open import InputSet
from shoal.recovery.home import Home
from shoal.recovery.paths import HomePaths
from shoal.recovery.progress import Progress
from shoal.recovery.scratch import Scratch
from shoal.scheduling.job import Job
from shoal.storage.format.layout import has_slots
from shoal.storage.scan.tablets import Chunk, plan_chunks
from shoal.storage.write.manager import TransactionManager
from shoal.types import arrow, dtypes

_MADE_KEY = "__unit"  # where no one column is the user id: the number of the row, or the parts of the unit joined


class Colocated(NamedTuple):
    paths: HomePaths
    snapshot: Snapshot
    assignments: Table
    events: Table
    users: Table | None

    def chunks(self, table: Table, partitions: Rows | None = None) -> dict[int, list[Chunk]]:
        return plan_chunks(self.paths, self.snapshot, table, self.snapshot.rowsets(table, partitions))


class _Projection(Input):
    """The needed columns of one side, already converted, so that other columns can neither cost nor fail."""

    digest = b""

    def __init__(self, side: Side, targets: list[Target]) -> None:
        super().__init__(side.name, 0, side.inputs[0].options)
        self._side, self._targets = side, targets

    @cached_property
    def schema(self) -> pa.Schema:
        fields = [(target.name, arrow.data_type(target.type)) for target in self._targets]
        if len(self._side.unit) != 1:
            fields.append((_MADE_KEY, pa.string() if self._side.unit else pa.int64()))
        return pa.schema(fields)

    def raw_batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        side, end = self._side, 0
        for batch in (batch for each in side.inputs for batch in each.read(self._targets)):
            start, end = end, end + len(batch)
            if len(side.unit) != 1:
                keys = _joined(batch.select(side.unit).columns) if side.unit else pa.array(np.arange(start, end))
                batch = batch.append_column(_MADE_KEY, keys)
            yield (batch if side.kept is None else batch.filter(side.kept[start:end])).select(columns)


def _joined(parts: list[pa.Array]) -> pa.Array:
    """Joins the parts of a unit into one key.

    Bars within a part are escaped, so that different parts never give one key. It is NULL if any part is.
    """
    escaped = (pc.replace_substring_regex(arrow.as_text(part), r"([|\\])", r"\\\1") for part in parts)
    return pc.binary_join_element_wise(*escaped, "|")


def _targets(roles: Roles) -> list[list[Target]]:
    """Returns the columns to load from each side.

    All sides get one key type: integers if every id is one, otherwise text, in which 7 is "7".
    """
    keys = [
        each.checked_type(side.unit[0], Want.KEY) for side in roles.sides if len(side.unit) == 1 for each in side.inputs
    ]
    key_type = dtypes.BIGINT if all(each is None or each.is_integer for each in keys) else dtypes.STRING
    by_side = []
    for side in roles.sides:
        settled = settle_types(side.inputs, list(side.wants), side.wants)
        settled |= {
            column: want
            for column, want in side.wants.items()
            if isinstance(want, ColumnType) and (side.inputs[0].is_text or side.inputs[0].is_untyped(column))
        }
        by_side.append(
            [
                Target(column, key_type, is_key=True, remedy="Export the ids as integers or as text.")
                if [column] == side.unit
                else Target(column, dtype, is_strict=True)
                for column, dtype in settled.items()
            ]
        )
    return by_side


def _obstacle(roles: Roles, targets: list[list[Target]]) -> str | None:
    """Why tables cannot be used where they are, and the cure."""
    tables = [side.inputs[0].table for side in roles.sides if isinstance(side.inputs[0], TableInput)]
    for side, table, wanted in zip(roles.sides, tables, targets, strict=True):
        key = [column.name for column in table.schema.key_columns]
        if len(side.inputs) > 1:
            return "Several tables were given for one input. Load their rows into one table"
        if key != side.unit or not has_slots(table) or table.group_id != tables[0].group_id:
            names = " and ".join(each.name for each in tables)
            options = f"--bucket-by {side.unit[0]} --colocate-with users"
            return f"{names} {'are' if len(tables) > 1 else 'is'} not colocated on the user id. Load with {options}"
        stored = {column.name: column.type.stored for column in table.schema.columns}
        for target in wanted:
            if not target.is_key and stored[target.name] != target.type:
                return f"{table.name} holds {target.name} as text. Load it with --type {target.name}={target.type}"
    return None


@contextmanager
def _scratch_home(home: Home | None, job: Job) -> Iterator[Home]:
    parent = None
    if home is not None:
        parent = home.paths.shared_scratch if job.dispatcher else home.paths.scratch
    with Scratch(parent) as scratch, Home(scratch.path, background=False) as own:
        yield own


@contextmanager
def colocated(roles: Roles, home: Home | None, job: Job, progress: Progress) -> Iterator[Colocated]:
    """Copies go inside the user's home if there is one, since its disk is the one that has room for their data."""
    targets = _targets(roles)

    def located(paths: HomePaths, snapshot: Snapshot, tables: list[Table]) -> Colocated:
        events = tables[0 if roles.events is roles.assignments else 1]
        return Colocated(paths, snapshot, tables[0], events, tables[-1] if roles.users else None)

    inputs = [each for side in roles.sides for each in side.inputs]
    stored = [each for each in inputs if isinstance(each, TableInput)]
    if len(stored) == len(inputs) and len(roles.assignments.unit) == 1 and roles.events.kept is None:
        obstacle = _obstacle(roles, targets)
        if obstacle is None:
            yield located(stored[0].paths, stored[0].snapshot, [each.table for each in stored])
            return
        roles.warnings.append(f"{obstacle} to make this much faster; as it is, every run first copies the rows.")
    with _scratch_home(home, job) as scratch:
        transactions = TransactionManager(scratch, job.threads)
        names = [f"input{index}" for index in range(len(targets))]
        for name, side, wanted in zip(names, roles.sides, targets, strict=True):
            key = (side.unit[0] if len(side.unit) == 1 else _MADE_KEY,)
            options = LoadOptions(
                again=True, bucket_by=key, buckets=default_bucket_count(inputs), colocate_with="users"
            )
            load_inputs(transactions, name, InputSet(_Projection(side, wanted), ReadOptions()), options, progress)
        snapshot = scratch.snapshot()
        yield located(scratch.paths, snapshot, list(map(snapshot.table, names)))
