"""Goes back to the tables for users' ids: to name a few, and to find those that two inputs spell differently."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shoal.catalog.memory_cache import cached
from shoal.catalog.schema import Column
from shoal.catalog.values import Table
from shoal.experiments.bucket.evidence import SAMPLE_COUNT
from shoal.experiments.inputs.colocate_inputs import Colocated
from shoal.expressions import duckdb_pool
from shoal.storage.dictionary.slots import segment_columns
from shoal.storage.format.layout import SLOT
from shoal.storage.scan.rowsets import Piece, plan_scan, scan
from shoal.storage.scan.tablets import read_rows, scan_table
from shoal.types import dtypes

# The same for ids that differ only in letter case, spaces around them, leading zeros or dashes. A bar
# comes before each further part of a unit.
_LIKENESS = "SELECT hash(replace(replace(lower(ltrim(trim(id), '0')), '-', ''), '|0', '|')) FROM input"


class Misspelling(NamedTuple):
    assigned: str
    in_events: str


def ids_at(tables: Colocated, places: Iterable[tuple[int, int]]) -> Iterator[str]:
    """Yields the ids of the assigned users at these buckets and slots."""
    plan = tables.chunks(tables.assignments)
    columns = [*tables.assignments.schema.key_columns, SLOT]
    for bucket, slot in places:
        found = (rows[0].filter(pc.equal(rows[1], slot)) for rows in read_rows(plan[bucket], columns))
        yield next(str(ids[0].as_py()) for ids in found if len(ids))


def _likeness(ids: pa.ChunkedArray) -> NDArray[np.uint64]:
    return np.asarray(duckdb_pool.query(_LIKENESS, pa.table({"id": ids}), "the ids")[0].to_numpy())


@cached(64 << 20, lambda shared, pieces, key: shared.nbytes + 200 * len(pieces))
def _shared_likenesses(pieces: Sequence[Piece], key: Column) -> NDArray[np.uint64]:
    """Returns the likenesses that several of a dictionary's ids share.

    A dictionary has each spelling once, and its files never change.
    """
    parts = [_likeness(rows[0].drop_null()) for rows in scan(pieces, [key])]
    ordered = np.sort(np.concatenate([np.zeros(0, np.uint64), *parts]))
    return np.unique(ordered[1:][ordered[1:] == ordered[:-1]])


def _spellings(batches: Iterable[pa.ChunkedArray], shared: NDArray[np.uint64]) -> pa.Table:
    found = [pa.array([], pa.string())]
    for ids in (pa.chunked_array([pc.unique(each).drop_null()]) for each in batches):
        found += ids.filter(np.isin(_likeness(ids), shared)).chunks
    distinct = pa.chunked_array([pc.unique(pa.chunked_array(found))])
    return pa.table({"id": distinct, "likeness": _likeness(distinct)})


def find_misspellings(tables: Colocated, group: Column) -> tuple[int, list[Misspelling]]:
    """How many unassigned ids of the events are those of assigned users but for their spelling, and a few of them."""
    colocate_group = tables.snapshot.group_by_id(tables.assignments.group_id)
    if colocate_group.key_types[0] != dtypes.STRING:
        return 0, []
    plan = plan_scan(tables.paths, tables.snapshot, tables.snapshot.dictionary_segments(colocate_group.id))
    pieces = tuple(piece for own in plan.values() for piece in own)
    if not len(shared := _shared_likenesses(pieces, segment_columns(colocate_group)[0])):
        return 0, []

    def rows_of(table: Table, *others: Column) -> Iterator[pa.Table]:
        return scan_table(tables.paths, tables.snapshot, table, [*table.schema.key_columns, *others])

    assigned = _spellings((rows[0].filter(rows[1].is_valid()) for rows in rows_of(tables.assignments, group)), shared)
    active = _spellings((rows[0] for rows in rows_of(tables.events)), shared)
    strangers = active.filter(pc.invert(pc.is_in(active["id"], value_set=assigned["id"].combine_chunks()))).sort_by(
        "id"
    )
    matches = pc.index_in(strangers["likeness"], value_set=assigned["likeness"].combine_chunks())
    pairs = pa.table({"assigned": assigned["id"].take(matches), "in_events": strangers["id"]}).drop_null()
    return len(pairs), [Misspelling(**each) for each in pairs[:SAMPLE_COUNT].to_pylist()]
