"""Feeds totallers their events. An incremental run saves the totals, and the next one reads only what is new.

Saved totals say which parts of which files they hold, and for which spans. Files never change, so they are right as
long as those parts are still in the table. Spans that they lack are caught up from the old parts that they overlap.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shoal.experiments.bucket.events import Events, Part
from shoal.experiments.bucket.user_totals import Spans, Totaller
from shoal.experiments.kernels import event_kernels
from shoal.experiments.kernels.event_kernels import Floats, Longs
from shoal.experiments.spec.options import LATEST
from shoal.storage.cache.columns import narrowest
from shoal.storage.cache.disk_cache import read_entry
from shoal.types import arrow


class _Saved(NamedTuple):
    parts: set[str]
    spans: Spans
    slot_rows: Longs
    totals: list[Floats]  # Totals are saved as integers where that loses nothing.


def _identity(part: Part) -> str:
    return f"{part.chunk.identity} {part.first} {part.last}"


def _entry_name(events: Events, totaller: Totaller, purpose: str) -> str:
    """Names the cache entry of saved totals.

    What totals mean is in the name. The rest of it only keeps different runs from overwriting each other.
    """
    fragment, timeline = events.fragment, events.fragment.plan.timeline
    meaning = (totaller.aggregates, timeline.event_time, timeline.tick_microseconds, purpose, fragment.bucket)
    return f"{fragment.plan.saved_folder}/{hashlib.sha256(repr(meaning).encode()).hexdigest()[:32]}"


def _packed(values: Longs | Floats) -> pa.Array:
    """Packs the values into one list, so that arrays of different lengths make one row."""
    low, high = values.min(initial=0), values.max(initial=0)
    array = pa.array(values)
    if -(2**31) < low <= high < 2**31:
        narrow = array.cast(narrowest(low, high), safe=False)
        array = narrow if np.array_equal(narrow.to_numpy(), values) else array
    return pa.LargeListArray.from_arrays([0, len(array)], array)


def _save(events: Events, totaller: Totaller, name: str) -> None:
    spans = totaller.spans
    arrays: list[Any] = [spans.slots, spans.starts, spans.targets, totaller.slot_rows, *totaller.totals]
    columns = [pa.array([list(map(_identity, events.parts))], pa.list_(pa.string()))]
    columns += [_packed(np.zeros(0) if spans.ends is None else spans.ends), *map(_packed, arrays)]
    assert events.fragment.cache is not None
    events.fragment.cache.write(name, pa.table(columns, [str(at) for at in range(len(columns))]))


def _load(events: Events, name: str) -> _Saved | None:
    assert events.fragment.cache is not None
    if (entry := read_entry(f"{events.fragment.cache.root}/{name}")) is None:
        return None
    parts, *others = (arrow.one_array(column).values for column in entry.columns)
    ends, slots, starts, targets, slot_rows, *totals = (each.to_numpy() for each in others)
    spans = Spans(
        slots.astype(np.int32),
        starts.astype(np.int64),
        ends.astype(np.int64) if len(ends) else None,
        targets.astype(np.int32),
        events.fragment.slot_count,
    )
    # A reader on an older snapshot may find the totals of a newer one.
    is_newer = len(slot_rows) > spans.slot_count + 1 or slots.max(initial=0) >= spans.slot_count
    return None if is_newer else _Saved(set(parts.to_pylist()), spans, slot_rows, totals)


def _resume(totaller: Totaller, saved: _Saved) -> Spans:
    """Take over the saved totals. Returns the spans that were not among them."""
    spans = totaller.spans
    ends = np.full(len(spans), LATEST) if spans.ends is None else spans.ends
    sources = np.empty(len(spans), np.int32)
    event_kernels.find_spans(spans.slots, spans.starts, ends, spans.targets, *saved.spans.by_slot()[:2], sources)
    for totals, known in zip(totaller.totals, saved.totals, strict=True):
        event_kernels.copy_known(known, sources, totals)
    totaller.slot_rows[: len(saved.slot_rows)] = saved.slot_rows
    return spans.take(np.flatnonzero((sources < 0).take(spans.targets)))


def feed(events: Events, totallers: Sequence[Totaller], purpose: str) -> None:
    """Gives the events to the totallers. The first one's aggregates must cover what the others need."""
    fragment = events.fragment
    aggregates = totallers[0].aggregates
    fresh = events.parts
    is_saved = fragment.plan.saved_folder and fragment.cache and totallers[0].native == aggregates
    names = [_entry_name(events, each, f"{purpose} {at}") for at, each in enumerate(totallers)] if is_saved else []
    saved = [each for name in names if (each := _load(events, name))]
    current = {_identity(part): part for part in events.parts} if saved else {}
    if len(saved) == len(totallers) and all(current.keys() >= each.parts == saved[0].parts for each in saved):
        behind = [(each, _resume(each, own)) for each, own in zip(totallers, saved, strict=True)]
        old = [part for identity, part in current.items() if identity in saved[0].parts]
        fresh = [part for identity, part in current.items() if identity not in saved[0].parts]
        for wave in events.waves([part for part in old if any(new.overlap(part) for _, new in behind)], aggregates):
            for totaller, new in behind:
                totaller.add(wave, only=new)
        if not fresh and not any(len(new) for _, new in behind):
            return
    for wave in events.waves([part for part in fresh if any(each.needs(part) for each in totallers)], aggregates):
        for totaller in totallers:
            totaller.add(wave)
    for totaller, name in zip(totallers, names, strict=False):
        _save(events, totaller, name)
