"""Gets a bucket's sorted runs: from the cache, or else by sorting, in bounded memory."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import pyarrow as pa

from shoal.catalog.schema import Column
from shoal.native.working_arrays import Mask
from shoal.storage.cache.disk_cache import Cache
from shoal.storage.cache.packing import packed, unpacked
from shoal.storage.cache.spill import spilled
from shoal.storage.order.sorted_run import Chunk, Order, SortedRun, Sorter
from shoal.storage.order.values import Times, Values
from shoal.storage.scan.cached_columns import MIN_CACHED_ROWS

MOST_RUN_ROWS = 1 << 22  # of one bucket. It bounds the memory that sorting takes.
HELD_BYTES = 128 << 20  # Past this, a fragment's runs are mapped from the disk.
_ORDER = "order"

Entry = TypeVar("Entry", Order, Values)


class RunPlan(NamedTuple):
    """The chunks of one bucket that are to be sorted together, as far as their size allows."""

    folder: str | None  # in the cache; None for rows that are not worth keeping
    chunks: Sequence[Chunk]


class Reading(NamedTuple):
    time: Column | None  # Without one, a user's rows are in no particular order.
    columns: Sequence[Column]
    labels: Collection[Column] = ()  # those of the columns that get a dictionary whatever their type
    find_wanted: Callable[[], Mask] | None = None  # by slot + 1. A run that is not kept needs no other user's rows.


def _pack(entry: Order | Values) -> pa.Table:
    if isinstance(entry, Values):
        is_valid = None if entry.is_valid is None else entry.is_valid.view("u1")  # Arrow's booleans are bits.
        return packed(numbers=entry.numbers, valid=is_valid, dictionary=entry.dictionary, finite=[entry.is_finite])
    if (times := entry.times) is None:
        return packed(offsets=entry.offsets, untimed=[0], others=entry.passed_over)
    axis = {"steps": times.steps, "axis": [times.origin, times.unit], "ends": [times.first, times.last]}
    return packed(offsets=entry.offsets, untimed=[entry.untimed_count], others=entry.passed_over, **axis)


def _unpack_order(row: pa.Table) -> Order:
    arrays, times = unpacked(row), None
    if "steps" in arrays:
        times = Times(arrays["steps"].to_numpy(), *arrays["axis"].to_pylist(), *arrays["ends"].to_pylist())
    others = arrays["others"].to_numpy() if "others" in arrays else None
    return Order(arrays["offsets"].to_numpy(), times, arrays["untimed"][0].as_py(), others)


def _unpack_values(row: pa.Table) -> Values:
    arrays = unpacked(row)
    is_valid = arrays["valid"].to_numpy().view("?") if "valid" in arrays else None
    return Values(arrays["numbers"].to_numpy(), is_valid, arrays.get("dictionary"), arrays["finite"][0].as_py())


def _size_bytes(entry: Order | Values) -> int:
    arrays = entry[:3] if isinstance(entry, Values) else (entry.offsets, entry.passed_over, *(entry.times or ())[:1])
    return sum(each.nbytes for each in arrays if each is not None)


def _entry_name(column: Column, reading: Reading) -> str:
    return f"{column.cache_name}{'d' if column in reading.labels else ''}"


def cached_reading(entries: Iterable[str], time: Column | None, columns: Sequence[Column]) -> Reading | None:
    """Finds which of a table's columns these entries of the cache have. Returns None if they have no rows."""
    names = {entry.rpartition("-")[2] for entry in entries}
    labels = [each for each in columns if f"{each.cache_name}d" in names]
    kept = [each for each in columns if each in labels or each.cache_name in names]
    return Reading(time, kept, labels) if _ORDER in names else None


def _cut(chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
    own: list[Chunk] = []
    row_count = 0
    for chunk in chunks:
        if own and row_count + chunk.row_count > MOST_RUN_ROWS:
            yield own
            own, row_count = [], 0
        own.append(chunk)
        row_count += chunk.row_count
    if own:
        yield own


class RunStore:
    """One fragment's way to sorted runs. What passes its budget and cannot be cached goes to `spill_folder`."""

    def __init__(self, cache: Cache | None, spill_folder: Path | None, slot_count: int) -> None:
        self._cache, self._spill_folder, self._slot_count = cache, spill_folder, slot_count
        self._held_bytes = 0

    def read(
        self, plans: Sequence[RunPlan], reading: Reading, is_needed: Callable[[Chunk], bool] | None = None
    ) -> tuple[list[SortedRun], list[Chunk]]:
        """Returns the runs, and the chunks that they leave out. A run may have chunks that are not needed."""
        runs: list[SortedRun] = []
        skipped: list[Chunk] = []
        for folder, chunks in plans:
            if (whole := self._from_cache(folder, chunks, reading)) is not None:
                runs.append(whole)
                continue
            are_needed = [is_needed is None or is_needed(chunk) for chunk in chunks]
            # What is kept should serve other queries too, unless that would be mostly rows that nobody has asked for.
            if not self._admits(folder) or 2 * sum(are_needed) <= len(chunks):
                skipped += [chunk for chunk, needed in zip(chunks, are_needed, strict=True) if not needed]
                chunks = [chunk for chunk, needed in zip(chunks, are_needed, strict=True) if needed]
            runs += [self._from_cache(folder, own, reading) or self._sort(folder, own, reading) for own in _cut(chunks)]
        return runs, skipped

    def _admits(self, folder: str | None) -> bool:
        return self._cache is not None and folder is not None and self._cache.admits(folder)

    def _prefix(self, folder: str | None, chunks: Sequence[Chunk], reading: Reading) -> str | None:
        """Entries are named for all that they depend on, so none can be stale."""
        if self._cache is None or folder is None:
            return None
        meaning = " ".join([str(reading.time and reading.time.cache_name), *(chunk.identity for chunk in chunks)])
        return f"{folder}/{hashlib.sha256(meaning.encode()).hexdigest()[:32]}"

    def _get(self, prefix: str | None, name: str, unpack: Callable[[pa.Table], Entry]) -> Entry | None:
        return self._cache.read(f"{prefix}-{name}", unpack) if self._cache and prefix else None

    def _from_cache(self, folder: str | None, chunks: Sequence[Chunk], reading: Reading) -> SortedRun | None:
        prefix = self._prefix(folder, chunks, reading)
        if (order := self._get(prefix, _ORDER, _unpack_order)) is None:
            return None
        columns = self._cached_columns(prefix, reading)
        return SortedRun(order, columns) if len(columns) == len(reading.columns) else None

    def _cached_columns(self, prefix: str | None, reading: Reading) -> dict[Column, Values]:
        found = {each: self._get(prefix, _entry_name(each, reading), _unpack_values) for each in reading.columns}
        return {column: values for column, values in found.items() if values is not None}

    def _sort(self, folder: str | None, chunks: Sequence[Chunk], reading: Reading) -> SortedRun:
        prefix = self._prefix(folder, chunks, reading)
        if not self._admits(folder) or sum(chunk.row_count for chunk in chunks) < MIN_CACHED_ROWS:
            prefix = None
        columns = self._cached_columns(prefix, reading)
        is_wanted = reading.find_wanted() if prefix is None and reading.find_wanted else None
        missing = [each for each in reading.columns if each not in columns]
        sorter = Sorter(chunks, reading.time, missing, self._slot_count, is_wanted)
        order = self._get(prefix, _ORDER, _unpack_order) or self._keep(prefix, _ORDER, sorter.order, _unpack_order)
        for column, values in sorter.columns(reading.labels):
            columns[column] = self._keep(prefix, _entry_name(column, reading), values, _unpack_values)
        return SortedRun(order, columns)

    def _keep(self, prefix: str | None, name: str, entry: Entry, unpack: Callable[[pa.Table], Entry]) -> Entry:
        is_cached = self._cache and prefix and self._cache.write(f"{prefix}-{name}", _pack(entry))
        if is_cached and (mapped := self._get(prefix, name, unpack)) is not None:
            return mapped
        self._held_bytes += _size_bytes(entry)
        return (
            entry if self._held_bytes <= HELD_BYTES else unpack(spilled(_pack(entry).to_reader(), self._spill_folder))
        )
