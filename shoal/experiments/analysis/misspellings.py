"""Finds the ids that two inputs spell differently."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.schema import Column
from shoal.experiments.colocation.id_index import likenesses
from shoal.experiments.colocation.relations import Colocated, Relation
from shoal.experiments.enrolment.evidence import SAMPLE_COUNT
from shoal.native.working_arrays import Longs
from shoal.types import arrow


class Misspelling(NamedTuple):
    assigned: str
    in_events: str


class Misspelled(NamedTuple):
    id_count: int
    samples: list[Misspelling]


def _spellings(batches: Iterable[pa.Array], shared: Longs) -> pa.Array:
    found = [pa.array([], pa.string())]
    for ids in (pc.unique(each).drop_null() for each in batches):
        found.append(ids.filter(np.isin(likenesses(ids), shared)))
    return pc.unique(pa.chunked_array(found)).sort()


def _assigned(relation: Relation, group: Column, experiment: Column | None, shared: Longs) -> pa.Table:
    """The distinct pairs of an experiment and an id, of the ids that are like another."""
    parts = []
    for ids, groups, *names in relation.with_ids([group, *filter(None, [experiment])]):
        name = arrow.as_text(names[0]).cast(pa.string()) if names else pa.nulls(len(ids), pa.string())
        rows = pa.table({"assigned": ids, "experiment": name}).filter(pc.and_(ids.is_valid(), groups.is_valid()))
        parts.append(rows.filter(np.isin(likenesses(arrow.one_array(rows["assigned"])), shared)))
    return pa.concat_tables(parts).group_by(["assigned", "experiment"]).aggregate([])


def find_misspellings(tables: Colocated, group: Column, experiment: Column | None) -> dict[str | None, Misspelled]:
    """By experiment, the unassigned ids of the events that are those of its users but for their spelling."""
    if not tables.assignments.key.type.is_text or not len(shared := tables.shared_likenesses()):
        return {}
    assigned = _assigned(tables.assignments, group, experiment, shared)
    ids = arrow.one_array(assigned["assigned"])
    active = _spellings(chain.from_iterable(source.ids() for source in tables.sources), shared)
    strangers = active.filter(pc.invert(pc.is_in(active, value_set=ids)))
    pairs = pa.table({"in_events": strangers, "likeness": likenesses(strangers)}).join(
        assigned.append_column("likeness", pa.array(likenesses(ids))), "likeness", join_type="inner"
    )
    found = {}
    for name in pc.unique(pairs["experiment"]).to_pylist():
        own = pairs.filter(pairs["experiment"].is_null() if name is None else pc.equal(pairs["experiment"], name))
        own = own.group_by("in_events").aggregate([("assigned", "min")]).sort_by("in_events")
        samples = [Misspelling(each["assigned_min"], each["in_events"]) for each in own[:SAMPLE_COUNT].to_pylist()]
        found[name] = Misspelled(len(own), samples)
    return found
