"""Rowsets as they are stored, before rows with equal keys merge. For a table's rows, see tablets.py."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from shoal.catalog.schema import Column
from shoal.catalog.snapshot import Snapshot
from shoal.catalog.values import Rows
from shoal.editlog.errors import InputError
from shoal.recovery.cooling import are_remote
from shoal.recovery.paths import HomePaths
from shoal.recovery.store.table_files import FileId
from shoal.storage.format.pieces import Piece
from shoal.storage.format.reader import READ_AHEAD, DataFile, fetch_footers, read_row_groups
from shoal.types import arrow

_SMALL_BATCH_ROWS = 1 << 15


def plan_scan(
    paths: HomePaths, snapshot: Snapshot, rowsets: Rows, buckets: Collection[int] | None = None
) -> dict[int, list[Piece]]:
    """The pieces of these rowsets by bucket, both in order. Keep the snapshot until they have been read."""
    plan = defaultdict(list)
    fields = ["table_id", "incarnation", "id", "file_bytes", "tail_bytes", "tail_checksum", "last_version"]
    for table_id, incarnation, rowset_id, size_bytes, *rest in rowsets[fields].tolist():
        if not size_bytes:
            raise InputError(f"Rowset {rowset_id} was committed through the catalog alone, so it has no file to read.")
        file = DataFile(paths.files, FileId(table_id, incarnation, rowset_id), size_bytes, *rest)
        entries = snapshot.entries(table_id, rowset_id)
        ends = entries["row_groups"].cumsum()
        if buckets is not None:
            is_wanted = np.isin(entries["bucket"], list(buckets))
            entries, ends = entries[is_wanted], ends[is_wanted]
        shares = entries[["bucket", "row_groups", "rows"]].tolist()
        for (bucket, count, row_count), end in zip(shares, ends.tolist(), strict=True):
            plan[bucket].append(Piece(file, range(end - count, end), row_count))
    ordered = dict(sorted(plan.items()))
    if are_remote(paths, snapshot, rowsets).any():
        pieces = [piece for own in ordered.values() for piece in own]
        fetch_footers({piece.file for piece in pieces})
        READ_AHEAD.note_plan((file, number) for file, numbers, _ in pieces for number in numbers)
    return ordered


def scan(pieces: Iterable[Piece], columns: Sequence[Column], encoded: Collection[Column] = ()) -> Iterator[pa.Table]:
    """Batches of rows. Small row groups are joined, as each batch has a fixed cost downstream."""
    gathered: list[pa.Table] = []
    row_count = 0
    for piece in pieces:
        for rows in read_row_groups(piece.file, piece.row_groups, columns, encoded):
            gathered.append(rows)
            row_count += len(rows)
            if row_count >= _SMALL_BATCH_ROWS:
                yield pa.concat_tables(gathered)
                gathered, row_count = [], 0
    if gathered:
        yield pa.concat_tables(gathered)


def empty_rows(columns: Sequence[Column]) -> pa.Table:
    return pa.schema([(column.name, arrow.data_type(column.type)) for column in columns]).empty_table()
