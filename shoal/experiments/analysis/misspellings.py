"""Finds the ids that two inputs spell differently."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.schema import Column
from shoal.experiments.colocation.id_index import likenesses
from shoal.experiments.colocation.relations import Colocated
from shoal.experiments.enrolment.evidence import SAMPLE_COUNT
from shoal.native.working_arrays import Longs


class Misspelling(NamedTuple):
    assigned: str
    in_events: str


def _spellings(batches: Iterable[pa.Array], shared: Longs) -> pa.Array:
    found = [pa.array([], pa.string())]
    for ids in (pc.unique(each).drop_null() for each in batches):
        found.append(ids.filter(np.isin(likenesses(ids), shared)))
    return pc.unique(pa.chunked_array(found)).sort()


def find_misspellings(tables: Colocated, group: Column) -> tuple[int, list[Misspelling]]:
    """How many unassigned ids of the events are those of assigned users but for their spelling, and a few of them."""
    if not tables.assignments.key.type.is_text or not len(shared := tables.shared_likenesses()):
        return 0, []
    assigned = _spellings(tables.assignments.ids(group), shared)
    active = _spellings(chain.from_iterable(source.ids() for source in tables.sources), shared)
    strangers = active.filter(pc.invert(pc.is_in(active, value_set=assigned)))
    matches = pc.index_in(likenesses(strangers), value_set=pa.array(likenesses(assigned)))
    pairs = pa.table({"assigned": assigned.take(matches), "in_events": strangers}).drop_null()
    return len(pairs), [Misspelling(**each) for each in pairs[:SAMPLE_COUNT].to_pylist()]
