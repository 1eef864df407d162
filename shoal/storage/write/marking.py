"""Writes down which rows have died, so that no reader has to work it out, and keeps those files few."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shoal.catalog import edits
from shoal.catalog.schema import UNIQUE
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Rows, Table
from shoal.recovery.paths import HomePaths
from shoal.recovery.progress import Progress, silent
from shoal.recovery.staging import Staging
from shoal.scheduling.threads import run_fragments
from shoal.storage.cache.disk_cache import open_cache
from shoal.storage.dead_rows import bitmaps
from shoal.storage.dead_rows.bitmaps import NO_WORDS, Words
from shoal.storage.dead_rows.key_index import KeyFinder
from shoal.storage.dead_rows.superseded import superseded
from shoal.storage.format.pieces import Piece
from shoal.storage.merge_policy import MAX_INPUT_BYTES, choose_inputs
from shoal.storage.scan.live_rows import settled_count, settled_version
from shoal.storage.scan.rowsets import plan_scan

_PARALLEL_ROWS = 20_000


class Compacted(NamedTuple):
    """A compaction that is about to be committed."""

    output_id: int
    seen_version: int  # It has left out the rows that had died by this version of the partition.
    tidies: bool  # All bitmaps are written again, as many are for rowsets that are gone.


def _replaced(marks: Rows, *, takes_newest: bool) -> Rows:
    """The newest files, if they are worth merging. One that only says how far the marks reach is always replaced."""
    stored = marks[marks["file_bytes"] > 0]
    count = len(marks) - len(stored)
    newest = stored[stored["file_bytes"][::-1].cumsum()[::-1] <= MAX_INPUT_BYTES]
    if len(inputs := choose_inputs(newest)):
        count = int(np.count_nonzero(marks["last_version"] >= inputs["last_version"][0]))
    return marks[len(marks) - min(max(count, takes_newest), len(marks)) :]


class Marker:
    """For one partition, as a snapshot has it."""

    def __init__(self, paths: HomePaths, snapshot: Snapshot, table: Table, partition_id: int, threads: int) -> None:
        self._paths, self._snapshot, self._table, self._threads = paths, snapshot, table, threads
        self._partition_id = partition_id
        self._rowsets = snapshot.partition_rowsets(table.id, partition_id)
        self._marks = snapshot.marks(table.id, partition_id)
        self._settled_version = settled_version(self._marks)

    def stage(
        self, staging: Staging, progress: Progress = silent, compacted: Compacted | None = None
    ) -> list[edits.Edit]:
        """Returns the edits that bring the partition's marks up to date, if they are not."""
        if not self._rowsets["file_bytes"].all():  # Its rows are kept by another engine.
            return []
        is_unique = self._table.schema.model == UNIQUE
        version = max(self._settled_version, int(self._rowsets["last_version"].max(initial=0)) if is_unique else 0)
        is_behind = version > self._settled_version
        words = self._newly_dead(progress, compacted) if is_unique and (is_behind or compacted) else {}
        replaced = _replaced(self._marks, takes_newest=bool(words) and not is_behind)
        if compacted and compacted.tidies:
            replaced = self._marks
        # A single file has no two rows of one key, which a reader knows without being told.
        is_news = words or (is_behind and len(self._rowsets) > 1)
        if not is_news and not replaced["file_bytes"].any():
            return []
        first = int(replaced["first_version"][0]) if len(replaced) else self._settled_version + 1
        output = bitmaps.write_words(staging, self._table.id, self._with_stored(words, replaced))
        output = output or edits.Rowset(staging.new_id() if is_unique else 0, 0, 0, 0, b"", b"")
        return [
            self._snapshot.expecting(self._table.id, self._partition_id, version),
            edits.MarkDead(self._table.id, output._replace(partition_id=self._partition_id), (first, version)),
        ]

    def _newly_dead(self, progress: Progress, compacted: Compacted | None) -> dict[int, Words]:
        finder = KeyFinder(self._table.schema, open_cache(self._paths))
        fresh = self._rowsets[self._rowsets["last_version"] > self._settled_version]
        if compacted:
            fresh = np.append(fresh, self._rowsets[self._rowsets["id"] == compacted.output_id])
        entries = [self._snapshot.entries(self._table.id, each) for each in fresh["id"].tolist()]
        buckets = {bucket for own in entries for bucket in own["bucket"].tolist()}
        tablets = plan_scan(self._paths, self._snapshot, self._rowsets, buckets)

        def find(pieces: Sequence[Piece]) -> Words:
            words = superseded(finder, pieces, settled_count(pieces, self._settled_version))
            return bitmaps.united([words, _within_output(finder, pieces, compacted)]) if compacted else words

        threads = self._threads if fresh["rows"].sum() >= _PARALLEL_ROWS else 1
        found = {}
        for done, (bucket, words) in enumerate(
            zip(tablets, run_fragments(find, tablets.values(), threads), strict=True)
        ):
            progress("Finding the rows that are replaced", done + 1, len(tablets))
            if len(words):
                found[bucket] = words
        return found

    def _with_stored(self, words: Mapping[int, Words], replaced: Rows) -> dict[int, Words]:
        merged = dict(words)
        ids = self._rowsets["id"].astype(np.int64)
        for bucket, pieces in plan_scan(self._paths, self._snapshot, replaced[replaced["file_bytes"] > 0]).items():
            stored = [bitmaps.read_words([piece]) for piece in pieces]
            current = (each[np.isin(each["rowset_id"], ids)] for each in stored)
            merged[bucket] = bitmaps.united([*current, words.get(bucket, NO_WORDS)])
        return merged


def _within_output(finder: KeyFinder, pieces: Sequence[Piece], compacted: Compacted) -> Words:
    """The loads that came during a compaction have marked its inputs. Its output has to be given the same marks."""
    output = [each for each in pieces if each.file.id.rowset_id == compacted.output_id]
    later = [each for each in pieces if each.file.version > compacted.seen_version]
    if not output:
        return NO_WORDS
    words = superseded(finder, [*output, *later], 0)
    return words.compress(words["rowset_id"] == compacted.output_id)
