"""Deletes rows of a DUPLICATE table by marking them, so that no file of rows is written."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shoal.catalog import edits
from shoal.catalog.rowsets import rowset_refs
from shoal.catalog.values import Rows, Table
from shoal.native.working_arrays import Longs
from shoal.storage.dead_rows import bitmaps
from shoal.storage.dead_rows.bitmaps import Words
from shoal.storage.write.transaction import WriteTransaction


class Deletion:
    """Gathers the live rows that one statement deletes, as a bit for each row of a file that has any."""

    def __init__(self, transaction: WriteTransaction, table: Table) -> None:
        self._transaction, self._table, self._snapshot = transaction, table, transaction.visible
        self._rowsets = self._snapshot.rowsets(table)
        self._sizes = dict(self._rowsets[["id", "rows"]].tolist())
        self._bits: dict[int, NDArray[np.uint8]] = {}  # by rowset id

    def add(self, rowset_ids: Longs, rows: Longs) -> None:
        """Rows are counted within their files."""
        edges = np.flatnonzero(np.diff(rowset_ids, prepend=-1))
        for rowset_id, own in zip(rowset_ids[edges].tolist(), np.split(rows, edges[1:]), strict=False):
            if rowset_id not in self._bits:
                self._bits[rowset_id] = np.zeros(self._sizes[rowset_id] // 8 + 1, np.uint8)
            np.bitwise_or.at(self._bits[rowset_id], own >> 3, (1 << (own & 7)).astype(np.uint8))

    @property
    def row_count(self) -> int:
        return sum(int(np.bitwise_count(each).sum()) for each in self._bits.values())

    @property
    def targets(self) -> Rows:
        """The rowsets that have the rows."""
        return self._rowsets[np.isin(self._rowsets["id"], np.array(list(self._bits), np.uint64))]

    @property
    def partitions(self) -> Rows:
        partitions = self._snapshot.partitions(self._table)
        return partitions[np.isin(partitions["id"], self.targets["partition_id"])]

    def can_mark(self) -> bool:
        """Not if the rows are the transaction's own, or their files have been merged since it began."""
        current = self._transaction.home.snapshot().stored_rowsets(self._table.id)
        return bool(np.isin(self.targets["id"], current["id"]).all())

    def stage(self) -> None:
        """A partition that has no row left is emptied."""
        partitions, targets = self.partitions, self.targets
        is_emptied = np.zeros(len(partitions), np.bool_)
        deletions, live_counts = [], self._snapshot.row_counts(self._rowsets)
        for at, (partition_id, upper) in enumerate(partitions[["id", "upper"]].tolist()):
            own = targets[targets["partition_id"] == partition_id]
            words, counts = defaultdict(list), []
            for rowset_id in own["id"].tolist():
                for bucket, rows in self._by_bucket(rowset_id):
                    words[bucket].append(bitmaps.words_for(np.full(len(rows), rowset_id), rows))
                    counts.append((rowset_id, bucket, len(rows)))
            live_count = live_counts[self._rowsets["partition_id"] == partition_id].sum()
            is_emptied[at] = live_count == sum(count for *_, count in counts)
            if not is_emptied[at]:
                output = self._write(words)._replace(partition_id=partition_id, partition_upper=upper)
                deletions.append(edits.DeleteRows(self._table.id, output, rowset_refs(list(own)), tuple(counts)))
        self._transaction.draft.add(*deletions)
        if is_emptied.any():
            self._transaction.empty(self._table, partitions[is_emptied], None, is_recoverable=False)

    def _by_bucket(self, rowset_id: int) -> Iterator[tuple[int, Longs]]:
        start = 0
        for bucket, row_count in self._snapshot.entries(self._table.id, rowset_id)[["bucket", "rows"]].tolist():
            packed = self._bits[rowset_id][start // 8 : (start + row_count) // 8 + 1]
            rows = np.flatnonzero(np.unpackbits(packed, bitorder="little")[start % 8 :][:row_count])
            start += row_count
            if len(rows):
                yield bucket, rows

    def _write(self, words: dict[int, list[Words]]) -> edits.Rowset:
        by_bucket = {bucket: bitmaps.united(parts) for bucket, parts in words.items()}
        output = bitmaps.write_words(self._transaction.staging, self._table.id, by_bucket)
        assert output is not None
        return output
