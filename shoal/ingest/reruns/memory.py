"""What one table remembers of its files and frames, arranged for a load's questions."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shoal.catalog.schema import DUPLICATE
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.sources import ERASURE, TWIN, Fate, Source, Span
from shoal.catalog.values import MIN_BOUND, Rows, Table
from shoal.ingest.reruns.sketch import KnownRows
from shoal.ingest.reruns.spans import axis_columns
from shoal.ingest.sources.find import FoundFile
from shoal.storage.key_models import SUM


class Memory:
    def __init__(self, snapshot: Snapshot, table: Table) -> None:
        self.snapshot, self.table = snapshot, table
        self._indexes: dict[str, dict[int, list[Source]]] = {}
        # Loading rows twice does such a table no harm, but the order of its loads matters.
        schema = table.schema
        self.is_upserted = schema.model != DUPLICATE and all(each.aggregate != SUM for each in schema.columns)

    @cached_property
    def files(self) -> list[Source]:
        return self.snapshot.sources(self.table)

    @cached_property
    def known_rows(self) -> KnownRows:
        return KnownRows(self.files, *self.snapshot.samples(self.table))

    def files_with(self, field: str, value: int) -> list[Source]:
        """The latest loaded are first."""
        if field not in self._indexes:
            self._indexes[field] = defaultdict(list)
            for source in sorted(self.files, key=lambda each: each.transaction_id, reverse=True):
                self._indexes[field][getattr(source, field)].append(source)
        return self._indexes[field].get(value, [])

    @cached_property
    def twins(self) -> dict[int, list[Source]]:
        """By their stamps."""
        twins = defaultdict(list)
        for each in self.snapshot.sources(self.table, TWIN):
            twins[each.stamp].append(each)
        return dict(twins)

    def is_older_than_an_erasure(self, source: Source) -> bool:
        return any(source.id < mark.id for mark in self.snapshot.sources(self.table, ERASURE)[-1:])

    def can_hold(self, span: Span) -> bool:
        """Whether the table has a partition for these rows, or would make one."""
        schema = self.table.schema
        if schema.partition_unit or schema.listed_by or not schema.partition_columns:
            return True
        return len(self.snapshot.partitions(self.table, span.lower, span.upper)) > 0

    def is_latest_write(self, source: Source) -> bool:
        return source.version_sum == self.snapshot.version_sum(self.table)

    @cached_property
    def _spans(self) -> Rows:
        return self.snapshot.spans(self.table)

    @cached_property
    def _span_owners(self) -> NDArray[np.int64]:
        return self._spans["source_id"].astype(np.int64)

    def spans_of(self, source: Source) -> list[Span]:
        start, stop = self._span_owners.searchsorted([source.id, source.id + 1])
        return list(map(Span._make, self._spans[start:stop].tolist()))

    def ids_with(self, *fates: Fate) -> set[int]:
        """The sources that have a span with one of these fates."""
        return set(self._spans["source_id"][np.isin(self._spans["fate"], fates)].tolist())

    @cached_property
    def oldest_position(self) -> int:
        """Where the rows that are still there begin. Lists have no order, so nothing is older than those."""
        is_present = (self._spans["fate"] == Fate.PRESENT) & (self._spans["lower"] > MIN_BOUND)
        if self.table.schema.listed_by or not axis_columns(self.table.schema) or not is_present.any():
            return MIN_BOUND
        return int(self._spans["lower"][is_present].min())

    def unchanged(self, files: Sequence[FoundFile]) -> dict[FoundFile, list[Source]]:
        """The files that need not even be opened. An archive has a source for each member."""
        if not files or not self.files:
            return {}
        stamped = {each: own for each in files if (own := self._stamped(each.origin.stamp))}
        loaded = {each: [real for source in own for real in self._loaded_as(source)] for each, own in stamped.items()}
        if all(each.is_named for each in files) and not self.has_rows_of([s for own in loaded.values() for s in own]):
            return {}  # they may be wanted back
        wanted_ids = self.ids_with(Fate.EMPTIED, Fate.DROPPED)
        return {each: own for each, own in stamped.items() if wanted_ids.isdisjoint(s.id for s in loaded[each])}

    def _stamped(self, stamp: int) -> list[Source]:
        return [*self.files_with("stamp", stamp), *self.twins.get(stamp, ())] if stamp else []

    def _loaded_as(self, source: Source) -> list[Source]:
        """The sources whose rows this one has."""
        if source.key != TWIN:
            return [source]
        return self.files_with("digest", source.digest) + self.files_with("content", source.content or -1)

    def has_rows_of(self, sources: Collection[Source]) -> bool:
        return bool(sources) and not self._present_ids.isdisjoint(each.id for each in sources)

    @cached_property
    def _present_ids(self) -> set[int]:
        return self.ids_with(Fate.PRESENT)
