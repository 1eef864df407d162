"""The workload `ads`: ad materials in a UNIQUE table, and batches of upserts and deletes for it."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal.native.working_arrays import Longs

DELETE_SIGN = "__DORIS_DELETE_SIGN__"
COLUMNS = {
    "account_id": "BIGINT",
    "id": "BIGINT",
    "word": "STRING",
    "campaign_id": "BIGINT",
    "unit_id": "BIGINT",
    "status": "TINYINT",
    "review": "TINYINT",
    "kind": "SMALLINT",
    "region": "STRING",
    "placement": "STRING",
    "bid": "INT",
    "budget": "BIGINT",
    "impressions": "BIGINT",
    "clicks": "INT",
    "cost": "DOUBLE",
    "score": "DOUBLE",
    "width": "SMALLINT",
    "height": "SMALLINT",
    "created": "DATE",
    "updated": "DATETIME",
}
_ACCOUNT_COUNT, _WORD_COUNT = 200_000, 50_000
_NEW_SHARE, _DELETED_SHARE = 0.1, 0.1  # of a batch
_VOCABULARY = pa.array([f"w{number:x}" for number in range(_WORD_COUNT)])
_REGIONS = pa.array([f"region-{number}" for number in range(34)])
_PLACEMENTS = pa.array(["feed", "search", "splash", "live", "union"])


def _accounts_of(ids: Longs) -> Longs:
    """The largest of 200,000 accounts has a twentieth of the rows."""
    shares = (ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(11)) / 2.0**53
    return np.asarray(_ACCOUNT_COUNT * shares**4, np.int64)


def _words(random: np.random.Generator, count: int) -> pa.Array:
    """Each has 2 to 12 words, whose ranks follow Zipf's law."""
    ends = np.append(0, random.integers(2, 13, count).cumsum()).astype(np.int32)
    ranks = (_WORD_COUNT ** random.random(ends[-1])).astype(np.int32) - 1
    return pc.binary_join(pa.ListArray.from_arrays(ends, _VOCABULARY.take(ranks)), " ")


def rows_for(ids: Longs, random: np.random.Generator) -> pa.Table:
    count = len(ids)

    def below(bound: int, dtype: str) -> pa.Array:
        return pa.array(random.integers(0, bound, count, dtype=np.dtype(dtype)))

    arrays = [
        *(_accounts_of(ids), ids, _words(random, count), ids // 400, ids // 20),
        *(below(4, "i1"), below(3, "i1"), below(40, "i2"), _REGIONS.take(below(34, "i1"))),
        *(_PLACEMENTS.take(below(5, "i1")), below(5000, "i4"), below(10**6, "i8"), below(10**5, "i8")),
        *(below(2000, "i4"), random.integers(0, 10**5, count) / 100, random.random(count)),
        *(below(1920, "i2"), below(1080, "i2"), pa.array(20_000 + ids % 700, pa.int32()).cast(pa.date32())),
        pa.array(random.integers(1_780_000_000, 1_790_000_000, count) * 10**6).cast(pa.timestamp("us")),
    ]
    return pa.table(arrays, list(COLUMNS))


def first_rows(row_count: int) -> Iterator[pa.RecordBatch]:
    random = np.random.default_rng(1)
    for start in range(0, row_count, 500_000):
        yield from rows_for(np.arange(start, min(start + 500_000, row_count)), random).to_batches()


def first_reader(row_count: int) -> pa.RecordBatchReader:
    return pa.RecordBatchReader.from_batches(next(first_rows(1)).schema, first_rows(row_count))


def batches(row_count: int, batch_count: int, batch_rows: int) -> Iterator[pa.Table]:
    """A tenth of a batch's keys are new, and a tenth are deleted. The others are drawn evenly from all there are."""
    random, new_count = np.random.default_rng(2), int(batch_rows * _NEW_SHARE)
    for number in range(batch_count):
        known_count = row_count + number * new_count
        ids = random.choice(known_count, batch_rows - new_count, replace=False)
        rows = rows_for(np.append(ids, known_count + np.arange(new_count)), random)
        is_deleted = np.arange(batch_rows) < batch_rows * _DELETED_SHARE
        yield rows.append_column(DELETE_SIGN, pa.array(is_deleted.astype(np.int8)))


def definition(name: str, model: str, properties: str = "", *indexes: str) -> str:
    columns = ", ".join([*map(" ".join, COLUMNS.items()), *indexes])
    layout = f"{model} KEY(account_id, id) DISTRIBUTED BY HASH(account_id) BUCKETS 16"
    return f"CREATE TABLE {name} ({columns}) {layout} {properties}"
