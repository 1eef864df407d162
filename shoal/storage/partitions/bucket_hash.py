"""Doris's bucket hash: zlib's CRC-32 over the key columns' bytes, modulo the bucket count."""

import zlib

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.native.kernel import kernel
from shoal.types.arrow import as_mask, integer_values, raw_values, text_buffers
from shoal.types.dtypes import DAY_MICROSECONDS

_CRC_TABLE = np.array([zlib.crc32(bytes([byte]), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256)], np.uint32)
_NO_NULLS = np.zeros(0, np.bool_)
_NULL_BYTES = 4  # a NULL of any type hashes as four zero bytes


@kernel()
def _advance(
    crcs: NDArray[np.uint32], content: NDArray[np.uint8], offsets: NDArray[np.int64], nulls: NDArray[np.bool_]
) -> None:
    for row in range(len(crcs)):
        crc = crcs[row]
        if len(nulls) and nulls[row]:
            for _ in range(_NULL_BYTES):
                crc = _CRC_TABLE[crc & 0xFF] ^ (crc >> 8)
        else:
            for at in range(offsets[row], offsets[row + 1]):
                crc = _CRC_TABLE[(crc ^ content[at]) & 0xFF] ^ (crc >> 8)
        crcs[row] = crc


def _packed_dates(days: NDArray[np.int64]) -> NDArray[np.int64]:
    dates = days.astype("M8[D]")
    months = dates.astype("M8[M]")
    year, month = np.divmod(months.astype(np.int64), 12)
    return np.asarray((year + 1970) << 9 | (month + 1) << 5 | (dates - months).astype(np.int64) + 1)


def _fixed_width(column: pa.Array) -> NDArray[np.generic]:
    """Returns each value in the bytes that Doris hashes."""
    kind = column.type
    if pa.types.is_boolean(kind):
        return as_mask(column)
    if pa.types.is_date(kind):
        return _packed_dates(integer_values(column)).astype("<u4")
    if pa.types.is_timestamp(kind):
        days, within_day = np.divmod(integer_values(column), DAY_MICROSECONDS)
        seconds, microseconds = np.divmod(within_day, 1_000_000)
        clock = seconds // 3600 << 12 | seconds // 60 % 60 << 6 | seconds % 60
        return np.asarray(_packed_dates(days) << 37 | clock << 20 | microseconds)
    values = raw_values(column, f"V{kind.byte_width}")
    if pa.types.is_decimal(kind) and kind.precision <= 18:
        return values.view("<i8")[::2].astype("<i4" if kind.precision <= 9 else "<i8")
    return values


def hashes_of(keys: list[pa.Array]) -> NDArray[np.uint32]:
    crcs = np.full(len(keys[0]), 0xFFFFFFFF, np.uint32)
    for column in keys:
        if pa.types.is_string(column.type):
            narrow_offsets, content = text_buffers(column)
            offsets = narrow_offsets.astype(np.int64)
        else:
            values = _fixed_width(column)
            content = values.view(np.uint8)
            offsets = np.arange(0, values.nbytes + 1, values.itemsize)
        content.flags.writeable = False
        _advance(crcs, content, offsets, as_mask(column.is_null()) if column.null_count else _NO_NULLS)
    return ~crcs


def buckets_of(keys: list[pa.Array], bucket_count: int) -> NDArray[np.int32]:
    return (hashes_of(keys) % np.uint32(bucket_count)).view(np.int32)
