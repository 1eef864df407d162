"""A global dictionary for any column: the mechanism of users' slots, with the bucket and the slot packed into an id."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.catalog.edits import AppendDictionary
from shoal.catalog.snapshot import Snapshot
from shoal.native.counting_sort import counting_sort
from shoal.recovery.paths import HomePaths
from shoal.recovery.staging import Staging
from shoal.storage.dictionary.slots import Dictionary, segment_columns
from shoal.storage.partitions.bucket_hash import buckets_of
from shoal.storage.scan.rowsets import plan_scan, scan
from shoal.types import arrow

BUCKET_COUNT = 16
SCHEMA = pa.schema({"value": pa.string(), "id": pa.int64()})


def assign_ids(dictionary: Dictionary, values: pa.Array, staging: Staging) -> tuple[pa.Array, AppendDictionary | None]:
    """The ids of these texts. Those of new ones hold only if the edit that comes with them is committed."""
    order, starts = counting_sort(buckets_of([values], BUCKET_COUNT), BUCKET_COUNT)
    ids = np.zeros(len(values), np.uint64)

    def new_entries() -> Iterator[tuple[int, pa.Table]]:
        for bucket in np.flatnonzero(np.diff(starts)).tolist():
            rows = order[starts[bucket] : starts[bucket + 1]]
            encoded = values.take(rows).dictionary_encode()
            if len(encoded.dictionary):
                slots, entries = dictionary.assign(bucket, encoded.dictionary)
                ids[rows] = slots.astype(np.int64)[encoded.indices.fill_null(0).to_numpy()] * BUCKET_COUNT + bucket
                yield bucket, entries

    keys = dictionary.stage(staging, new_entries())
    return pa.array(ids, mask=arrow.as_mask(values.is_null()) if values.null_count else None), keys


def by_bucket(values: pa.Array) -> list[pa.Array]:
    """Parts texts as a column's dictionary does."""
    order, starts = counting_sort(buckets_of([values], BUCKET_COUNT), BUCKET_COUNT)
    return [values.take(order[start:stop]) for start, stop in pairwise(starts)]


def entries_of(paths: HomePaths, snapshot: Snapshot, group_id: int, values: pa.Array) -> Iterator[pa.Table]:
    """Those of these texts that a column's dictionary has, with their ids."""
    columns, wanted = segment_columns(snapshot.group_by_id(group_id)), by_bucket(values.drop_null())
    for bucket, pieces in plan_scan(paths, snapshot, snapshot.dictionary_segments(group_id)).items():
        rows = pa.concat_tables(scan(pieces, columns))
        rows = rows.filter(pc.is_in(rows[0], value_set=wanted[bucket]))
        yield pa.table([rows[0], rows[1].to_numpy().astype(np.int64) * BUCKET_COUNT + bucket], schema=SCHEMA)
