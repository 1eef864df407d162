"""Finds and mends the rows that format 1's release could put in a wrong slot or a wrong bucket.

- After a small load had failed, another small load could give a new user a slot that was someone else's.
- After ADD COLUMN ... KEY, a merging table without a bucket key hashed more columns, so a key could be in two buckets.

No row was lost either way. Writing a rowset again gives each row its right place.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.catalog import edits
from shoal.catalog.rowsets import rowset_refs
from shoal.catalog.schema import DUPLICATE, Column, Schema
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Rows, Table
from shoal.recovery.paths import HomePaths
from shoal.recovery.progress import Progress
from shoal.storage.dictionary.check import count_wrong_slots
from shoal.storage.format.layout import has_slots
from shoal.storage.format.reader import read_footer
from shoal.storage.partitions.bucket_hash import hashes_of
from shoal.storage.partitions.router import Router
from shoal.storage.scan.rowsets import plan_scan, scan
from shoal.storage.write.manager import TransactionManager
from shoal.storage.write.sorted_runs import hashed_columns
from shoal.storage.write.transaction import WriteTransaction
from shoal.types import arrow

_SMALL_LOAD_ROWS = 256


class Misplaced(NamedTuple):
    table: Table
    rowset: Rows  # one
    partition: Rows  # one, which may be a dropped or a temporary one
    has_wrong_buckets: bool  # otherwise only slots


def may_have_wrong_buckets(schema: Schema) -> bool:
    return schema.model != DUPLICATE and not schema.bucket_by and schema.last_column_id > 0


def _stored(snapshot: Snapshot, table: Table) -> Rows:
    """A rowset that was committed through the catalog alone has no file."""
    rowsets = snapshot.stored_rowsets(table.id)
    return rowsets[rowsets["file_bytes"] > 0]


def _partitions_of(snapshot: Snapshot, table: Table, rowsets: Rows) -> Rows:
    """Beside the rowsets."""
    set_aside = (snapshot.set_aside(table, are_temporary=each) for each in (False, True))
    partitions: Rows = np.sort(np.concatenate([snapshot.partitions(table), *set_aside]), order="id")
    return partitions.take(partitions["id"].searchsorted(rowsets["partition_id"]))


def _buckets(rows: pa.Table, columns: Sequence[Column], suspect: Misplaced) -> NDArray[np.integer]:
    return hashes_of([arrow.one_array(rows[column.name]) for column in columns]) % int(suspect.partition["buckets"][0])


def _has_wrong_buckets(paths: HomePaths, snapshot: Snapshot, suspect: Misplaced) -> bool:
    key = hashed_columns(suspect.table.schema)
    return any(
        (_buckets(rows, key, suspect) != bucket).any()
        for bucket, pieces in plan_scan(paths, snapshot, suspect.rowset).items()
        for rows in scan(pieces, key)
    )


def find(paths: HomePaths, snapshot: Snapshot, progress: Progress) -> Iterator[Misplaced]:
    """Also in dropped tables and partitions, since those may come back."""
    for group in snapshot.groups():
        for table in filter(has_slots, snapshot.members(group.id, with_dropped=True)):
            rowsets = _stored(snapshot, table)
            is_merged = rowsets["first_version"] < rowsets["last_version"]
            rowsets = rowsets[is_merged | (rowsets["rows"] <= _SMALL_LOAD_ROWS)]
            rowsets = rowsets[count_wrong_slots(paths, snapshot, table, rowsets, progress) > 0]
            partitions = _partitions_of(snapshot, table, rowsets)
            for at in range(len(rowsets)):
                yield Misplaced(table, rowsets[at : at + 1], partitions[at : at + 1], has_wrong_buckets=False)
    for table in snapshot.tables_where(may_have_wrong_buckets, with_dropped=True):
        rowsets = _stored(snapshot, table)
        partitions = _partitions_of(snapshot, table, rowsets)
        for at in range(len(rowsets)):
            suspect = Misplaced(table, rowsets[at : at + 1], partitions[at : at + 1], has_wrong_buckets=True)
            if _has_wrong_buckets(paths, snapshot, suspect):
                yield suspect
            progress(f"Checking the buckets of {table.name}", at + 1, len(rowsets))


def _oldest_first(paths: HomePaths, snapshot: Snapshot, misplaced: Misplaced) -> Iterator[pa.Table]:
    """A compaction may have put two versions of a key in one rowset. The later was hashed by more key columns."""
    schema, tablets = misplaced.table.schema, plan_scan(paths, snapshot, misplaced.rowset)
    if not misplaced.has_wrong_buckets:
        for pieces in tablets.values():
            yield from scan(pieces, schema.columns)
        return
    # A column that was added after the file was written had no part in it.
    stored_ids = read_footer(next(iter(tablets.values()))[0].file).positions
    key = [column for column in hashed_columns(schema) if column.id in stored_ids]
    for wanted_length in range(len(key) + 1):
        for bucket, pieces in tablets.items():
            for rows in scan(pieces, schema.columns):
                lengths = np.zeros(len(rows), np.int64)
                for length in range(1, len(key) + 1):
                    lengths[_buckets(rows, key[:length], misplaced) == bucket] = length
                yield rows.filter(lengths == wanted_length)


def _rewrite(misplaced: Misplaced, transaction: WriteTransaction) -> None:
    table, rowset, partition, has_wrong_buckets = misplaced
    snapshot = transaction.base
    router = Router(table, snapshot, partition, is_known=True)
    rows = _oldest_first(transaction.home.paths, snapshot, misplaced)
    staged = transaction.stage(transaction.sort(router, (batch for each in rows for batch in each.to_batches())))
    [output] = staged.rowsets.values()
    output = output._replace(dictionary_length=staged.dictionary_length)
    old = rowset_refs(list(rowset))
    transaction.commit(edits.ReplaceRowset(table.id, old, output, keeps_views=not has_wrong_buckets))


def mend(transactions: TransactionManager, misplaced: Misplaced, progress: Progress) -> None:
    transactions.run(partial(_rewrite, misplaced), progress)
