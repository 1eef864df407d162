"""Chooses how a run's inputs are colocated: where they lie, in the cache, by streaming, or in a scratch home."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shoal.capacity.machine import memory_limit_bytes
from shoal.catalog.values import Table
from shoal.experiments.colocation.id_index import IndexFullError
from shoal.experiments.colocation.lake_order import OrderedLakeInputs, is_worth_ordering
from shoal.experiments.colocation.projection import Projection, projections
from shoal.experiments.colocation.relations import Colocated
from shoal.experiments.colocation.stored import StoredTables
from shoal.experiments.colocation.streamed import StreamedInputs
from shoal.experiments.inputs.sides import Roles
from shoal.experiments.spec.options import ABOptions
from shoal.ingest.file_load import load_inputs
from shoal.ingest.infer_table import default_bucket_count
from shoal.ingest.options import LoadOptions
from shoal.ingest.sources.arrow import TableInput
from shoal.ingest.sources.base import ReadOptions
from shoal.ingest.sources.open import InputSet
from shoal.recovery.home import Home
from shoal.recovery.progress import Progress
from shoal.recovery.store.scratch import Scratch
from shoal.scheduling.job import Job
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.format.layout import has_slots
from shoal.storage.write.manager import TransactionManager

MOST_INDEX_BYTES = 1 << 30  # for the ids of streamed inputs
_INDEX_SHARE = 8  # They also take no more than one part in so many of the machine's memory.


def _obstacle(roles: Roles, sides: Sequence[Projection]) -> str | None:
    """Why tables cannot be used where they are, and the cure."""
    tables = [side.inputs[0].table for side in roles.sides if isinstance(side.inputs[0], TableInput)]
    for side, table, projection in zip(roles.sides, tables, sides, strict=True):
        key = [column.name for column in table.schema.key_columns]
        if len(side.inputs) > 1:
            return "Several tables were given for one input. Load their rows into one table"
        if key != side.unit or not has_slots(table) or table.group_id != tables[0].group_id:
            names = " and ".join(each.name for each in tables)
            options = f"--bucket-by {side.unit[0]} --colocate-with users"
            return f"{names} {'are' if len(tables) > 1 else 'is'} not colocated on the user id. Load with {options}"
        stored = {column.name: column.type.stored for column in table.schema.columns}
        for target in projection.targets:
            if not target.is_key and stored[target.name] != target.type:
                return f"{table.name} holds {target.name} as text. Load it with --type {target.name}={target.type}"
    return None


@contextmanager
def _scratch_home(home: Home | None, job: Job) -> Iterator[Home]:
    parent = None
    if home is not None:
        parent = home.paths.shared_scratch if job.backends_share_disk else home.paths.scratch
    dispatcher = job.dispatcher
    job.dispatcher = dispatcher if job.backends_share_disk else None  # Otherwise they could not read these tables.
    try:
        with Scratch(parent) as scratch, Home(scratch.path, background=False) as own:
            yield own
    finally:
        job.dispatcher = dispatcher


def _by_role(roles: Roles, tables: Sequence[Table]) -> tuple[Table, list[Table], Table | None]:
    by_side = {id(side): table for side, table in zip(roles.sides, tables, strict=True)}
    return tables[0], [by_side[id(side)] for side in roles.sources], tables[-1] if roles.users else None


@contextmanager
def colocated(
    roles: Roles, options: ABOptions, home: Home | None, cache: Cache | None, job: Job, progress: Progress
) -> Iterator[Colocated]:
    """What goes to the disk goes inside the user's home if there is one, since its disk has room for their data."""
    sides = projections(roles)
    inputs = [each for side in roles.sides for each in side.inputs]
    stored = [each for each in inputs if isinstance(each, TableInput)]
    if len(stored) == len(inputs) and len(roles.assignments.unit) == 1 and all(s.kept is None for s in roles.sources):
        obstacle = _obstacle(roles, sides)
        if obstacle is None:
            tables = [each.table for each in stored]
            if cache is not None:
                cache.begin([tables[0].group_id, *(table.id for table in tables)], options.incremental)
            yield StoredTables(stored[0].paths, stored[0].snapshot, _by_role(roles, tables), cache, job.threads)
            return
        roles.warnings.append(f"{obstacle} to make this much faster; as it is, every run reads all the rows again.")
    bucket_count, most_bytes = default_bucket_count(inputs), min(MOST_INDEX_BYTES, memory_limit_bytes() // _INDEX_SHARE)
    ways: list[tuple[type[StreamedInputs], Cache | None]] = [(StreamedInputs, None)]
    if cache is not None and is_worth_ordering(roles, options, cache):
        ways.insert(0, (OrderedLakeInputs, cache))
    for way, own in ways:
        try:
            streamed = way(
                roles,
                sides,
                options,
                job,
                progress,
                bucket_count=bucket_count,
                most_bytes=most_bytes,
                spill_folder=home.paths.scratch if home else None,
                cache=own,
            )
        except IndexFullError:
            continue
        yield streamed
        return
    with _scratch_home(home, job) as scratch:
        transactions = TransactionManager(scratch, job.threads)
        names = [f"input{index}" for index in range(len(sides))]
        for name, side in zip(names, sides, strict=True):
            layout = LoadOptions(again=True, bucket_by=(side.key,), buckets=bucket_count, colocate_with="users")
            load_inputs(transactions, name, InputSet(side, ReadOptions()), layout, progress)
        snapshot = scratch.snapshot()
        yield StoredTables(
            scratch.paths, snapshot, _by_role(roles, list(map(snapshot.table, names))), None, job.threads
        )
