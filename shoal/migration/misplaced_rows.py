"""Finds and mends the rows that format 1's release could put in a wrong slot or a wrong bucket.

- After a small load had failed, another small load could give a new user a slot that was someone else's.
- After ADD COLUMN ... KEY, a merging table without a bucket key hashed more columns, so a key could be in two buckets.

No row was lost either way. Writing a rowset again gives each row its right place.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.catalog import edits
from shoal.catalog.rowsets import rowset_refs
from shoal.catalog.schema import Schema
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Rows, Table
from shoal.recovery.paths import HomePaths
from shoal.recovery.progress import Progress
from shoal.storage.dictionary.check import count_wrong_slots
from shoal.storage.format.layout import has_slots
from shoal.storage.key_models import DUPLICATE
from shoal.storage.partitions.bucket_hash import hashes_of
from shoal.storage.partitions.router import Router
from shoal.storage.scan.rowsets import plan_scan, scan
from shoal.storage.write.manager import TransactionManager
from shoal.storage.write.transaction import WriteTransaction
from shoal.types import arrow

_SMALL_LOAD_ROWS = 256


class Misplaced(NamedTuple):
    table: Table
    rowset: Rows  # one
    has_wrong_buckets: bool  # otherwise only slots


def may_have_wrong_buckets(schema: Schema) -> bool:
    is_altered_by_that_release = schema.last_column_id > 0 and not schema.first_key
    return schema.model != DUPLICATE and not schema.bucket_by and is_altered_by_that_release


def _stored(snapshot: Snapshot, table: Table) -> Rows:
    """A rowset that was committed through the catalog alone has no file."""
    rowsets = snapshot.stored_rowsets(table.id)
    return rowsets[rowsets["file_bytes"] > 0]


def _partition_of(snapshot: Snapshot, table: Table, rowset: Rows) -> Rows:
    set_aside = (snapshot.set_aside(table, are_temporary=each) for each in (False, True))
    partitions: Rows = np.concatenate([snapshot.partitions(table), *set_aside])
    return partitions.compress(partitions["id"] == rowset["partition_id"][0])


def _key_lengths(rows: pa.Table, schema: Schema, bucket: int, bucket_count: int) -> NDArray[np.int64]:
    """For each row, the most leading key columns whose hash gives its bucket. A later row was hashed by more."""
    keys = [arrow.one_array(rows[schema.column(each).name]) for each in schema.sort_by]
    lengths = np.zeros(len(rows), np.int64)
    for length in range(1, len(keys) + 1):
        lengths[hashes_of(keys[:length]) % bucket_count == bucket] = length
    return lengths


def _with_key_lengths(
    paths: HomePaths, snapshot: Snapshot, table: Table, rowset: Rows
) -> Iterator[tuple[pa.Table, NDArray[np.int64]]]:
    bucket_count = int(_partition_of(snapshot, table, rowset)["buckets"][0])
    for bucket, pieces in plan_scan(paths, snapshot, rowset).items():
        for rows in scan(pieces, table.schema.columns):
            yield rows, _key_lengths(rows, table.schema, bucket, bucket_count)


def find(paths: HomePaths, snapshot: Snapshot, progress: Progress) -> Iterator[Misplaced]:
    """Also in dropped tables and partitions, since those may come back."""
    for group in snapshot.groups():
        for table in filter(has_slots, snapshot.members(group.id, with_dropped=True)):
            rowsets = _stored(snapshot, table)
            suspects = rowsets[
                (rowsets["rows"] <= _SMALL_LOAD_ROWS) | (rowsets["first_version"] < rowsets["last_version"])
            ]
            for at in np.flatnonzero(count_wrong_slots(paths, snapshot, table, suspects, progress)).tolist():
                yield Misplaced(table, suspects[at : at + 1], has_wrong_buckets=False)
    for table in snapshot.tables_where(may_have_wrong_buckets, with_dropped=True):
        rowsets = _stored(snapshot, table)
        for done, rowset in enumerate(rowsets.reshape(-1, 1), 1):
            batches = _with_key_lengths(paths, snapshot, table, rowset)
            if any((lengths < len(table.schema.sort_by)).any() for _, lengths in batches):
                yield Misplaced(table, rowset, has_wrong_buckets=True)
            progress(f"Checking the buckets of {table.name}", done, len(rowsets))


def _oldest_first(paths: HomePaths, snapshot: Snapshot, misplaced: Misplaced) -> Iterator[pa.Table]:
    table, rowset, has_wrong_buckets = misplaced
    if not has_wrong_buckets:
        for pieces in plan_scan(paths, snapshot, rowset).values():
            yield from scan(pieces, table.schema.columns)
        return
    # A compaction may have put both versions of a key in this rowset, and only their buckets say which is later.
    for length in range(len(table.schema.sort_by) + 1):
        for rows, lengths in _with_key_lengths(paths, snapshot, table, rowset):
            yield rows.filter(lengths == length)


def _rewrite(misplaced: Misplaced, transaction: WriteTransaction) -> None:
    (table, rowset, has_wrong_buckets), snapshot = misplaced, transaction.base
    router = Router(table, snapshot, _partition_of(snapshot, table, rowset), is_known=True)
    rows = _oldest_first(transaction.home.paths, snapshot, misplaced)
    staged = transaction.stage(transaction.sort(router, (batch for each in rows for batch in each.to_batches())))
    [output] = staged.rowsets.values()
    output = output._replace(dictionary_length=staged.dictionary_length)
    [old] = rowset_refs(list(rowset))
    transaction.commit(edits.ReplaceRowset(table.id, old, output, keeps_views=not has_wrong_buckets))


def mend(transactions: TransactionManager, misplaced: Misplaced, progress: Progress) -> None:
    transactions.run(partial(_rewrite, misplaced), progress)
