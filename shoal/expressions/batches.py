"""Batches of a result, bounded in bytes however wide its rows are."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from shoal.editlog.errors import InputError

VECTOR_ROWS = 2048  # what DuckDB makes at a time
BATCH_BYTES = 4 << 20
MAX_ROW_BYTES = 64 << 20


def cut_up(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    if batch.get_total_buffer_size() <= 2 * BATCH_BYTES or batch.nbytes <= 2 * BATCH_BYTES:
        yield batch
    elif len(batch) > 1:
        yield from cut_up(batch[: len(batch) // 2])
        yield from cut_up(batch[len(batch) // 2 :])
    elif batch.nbytes <= MAX_ROW_BYTES:
        yield batch
    else:
        raise InputError(f"A row of the result is larger than {MAX_ROW_BYTES >> 20} MB. Select less of it.")


def evened_out(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Joins small batches, since each has a fixed cost downstream, and cuts large ones up."""
    gathered: list[pa.RecordBatch] = []
    size_bytes = 0
    for batch in batches:
        gathered.append(batch)
        size_bytes += batch.get_total_buffer_size()
        if size_bytes >= BATCH_BYTES:
            yield from cut_up(pa.concat_batches(gathered) if len(gathered) > 1 else batch)
            gathered, size_bytes = [], 0
    if gathered:
        yield pa.concat_batches(gathered) if len(gathered) > 1 else gathered[0]
