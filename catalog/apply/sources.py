"""Edits to what a table remembers of its files and frames."""

import numpy as np

from shoal.catalog import edits
from shoal.catalog.queries import version_sum
from shoal.catalog.relation import Relation
from shoal.catalog.sources import FILE, FOR_GOOD, NO_HOLDER, Fate
from shoal.catalog.state import LABELS, SPANS, State, id_key, pair_key, rows_of, triple_key
from shoal.catalog.values import MIN_BOUND, Rows
from shoal.editlog.errors import ConflictError


def note_sources(state: State, edit: edits.NoteSources, transaction_id: int | None = None) -> None:
    """Within a load, this comes after its rowsets."""
    table_id = edit.table_id
    if state.table_row(table_id) is None:
        raise ConflictError("The table has been purged meanwhile.")
    versions = version_sum(state, table_id) if edit.is_ordered else 0
    for source in edit.sources:
        if source.transaction_id == transaction_id:
            source = source._replace(
                loaded_ms=FOR_GOOD if source.loaded_ms == FOR_GOOD else state.time_ms, version_sum=versions
            )
        state.sources.put(triple_key(table_id, source.key, source.id), *source[2:])
    for source_id, hashes in edit.samples:
        state.samples.put(pair_key(table_id, source_id), hashes)
    for source_id, lower, upper, fate in edit.spans:
        key = SPANS.key.pack(table_id, source_id, lower - MIN_BOUND, 0 if fate == Fate.PRESENT else NO_HOLDER)
        if fate == Fate.PRESENT and (earlier := state.spans.get(key)):  # the rows of a wider one are still there
            upper = max(upper, earlier[1])
        state.spans.put(key, lower, upper, fate, state.position)


def _replace_rows(relation: Relation, table_id: int, rows: Rows) -> None:
    relation.delete(id_key(table_id))
    relation.insert_run(*relation.layout.split(rows))


def _replace_spans(state: State, table_id: int, spans: Rows) -> None:
    """Of spans that have come to share a key, the latest stays."""
    spans = spans[np.lexsort([spans[name] for name in ("position", "holder_id", "order", "source_id")])]
    keys = spans[["source_id", "order", "holder_id"]]
    _replace_rows(state.spans, table_id, spans[np.append(keys[1:] != keys[:-1], True)])


def vacate_spans(state: State, edit: edits.VacateSpans) -> None:
    spans = rows_of(state.spans, edit.table_id)
    lowers, uppers, holder_ids = np.array(edit.ranges, np.int64).T
    at = np.maximum(lowers.searchsorted(spans["lower"], "right") - 1, 0)
    is_within = (lowers[at] <= spans["lower"]) & (spans["upper"] <= uppers[at])
    is_vacated = is_within & (spans["fate"] == Fate.PRESENT) & (spans["position"] <= edit.through_position)
    if is_vacated.any():
        spans["holder_id"][is_vacated] = holder_ids[at[is_vacated]]
        spans["fate"][is_vacated] = edit.fate
        spans["position"][is_vacated] = state.position
        _replace_spans(state, edit.table_id, spans)


def move_spans(state: State, edit: edits.MoveSpans) -> None:
    spans = rows_of(state.spans, edit.table_id)
    is_moved = spans["holder_id"] == edit.old_holder_id
    if is_moved.any():
        spans["holder_id"][is_moved] = edit.new_holder_id
        if not edit.new_holder_id:
            spans["fate"][is_moved] = Fate.PRESENT
        _replace_spans(state, edit.table_id, spans)


def forget_frames(state: State, edit: edits.ForgetFrames) -> None:
    sources, spans = rows_of(state.sources, edit.table_id), rows_of(state.spans, edit.table_id)
    is_old = (sources["key"] != FILE) & (sources["loaded_ms"] != FOR_GOOD) & (sources["id"] < edit.before_id)
    _replace_rows(state.sources, edit.table_id, sources[~is_old])
    _replace_rows(state.spans, edit.table_id, spans[~np.isin(spans["source_id"], sources["id"][is_old])])


def rewind_loads(state: State, edit: edits.RewindLoads) -> None:
    if state.table_row(edit.table_id) is None:
        raise ConflictError("The table has been purged meanwhile.")
    for start in range(0, len(edit.freed), LABELS.key.size):
        key = edit.freed[start : start + LABELS.key.size]
        if (row := state.labels.get(key)) and row[0] == edit.table_id:
            state.labels.delete(key)
    for key, *fields in LABELS.join(*edit.labels).tolist():
        if state.labels.get(key) is None:  # Another table may have taken it.
            state.labels.put(key, *fields)
    for relation, page in ((state.sources, edit.sources), (state.samples, edit.samples), (state.spans, edit.spans)):
        relation.delete(id_key(edit.table_id))
        relation.insert_run(*page)
