"""Sets of rows. A mask is Arrow's array of booleans, whose NULLs follow SQL's logic; a list of rows ascends."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.native.intrinsics import trailing_zeros
from shoal.native.kernel import kernel
from shoal.native.working_arrays import Longs, read_only

Bytes = NDArray[np.uint8]
# An occurrence of a term is one integer: its row, and in the low bits its position among the row's words.
POSITION_BITS = 32
NOWHERE = np.zeros(0, np.int64)


@kernel()
def _set_bits(occurrences: Longs, bits: Bytes) -> None:
    for each in occurrences:
        row = np.uint64(each >> POSITION_BITS)
        bits[row >> np.uint64(3)] |= np.uint8(1 << (row & np.uint64(7)))


def mask_of(occurrences: Longs, row_count: int, validity: pa.BooleanArray | None = None) -> pa.BooleanArray:
    """Marks the rows that have an occurrence. Those outside `validity` are NULL."""
    bits = np.zeros(row_count // 8 + 1, np.uint8)
    _set_bits(occurrences, bits)
    valid = None if validity is None else pa.py_buffer(bits_of(validity))
    return pa.Array.from_buffers(pa.bool_(), row_count, [valid, pa.py_buffer(bits)])


def bits_of(mask: pa.BooleanArray) -> Bytes:
    """A bit for each row, from the first byte on. NULL is false, and the bits after the last row are undefined."""
    if mask.null_count:
        mask = mask.fill_null(False)
    if mask.offset:
        mask = pa.concat_arrays([mask])
    return read_only(np.frombuffer(mask.buffers()[1] or b"", np.uint8, (len(mask) + 7) // 8))


@kernel()
def _list_rows(words: NDArray[np.uint64], last_bytes: Bytes, rows: Longs) -> None:
    count = 0
    for at, word in enumerate(words):
        while word and count < len(rows):
            rows[count] = (at << 6) + np.int64(trailing_zeros(word))
            word &= word - np.uint64(1)
            count += 1
    for bit in range(8 * len(last_bytes)):
        if count < len(rows) and last_bytes[bit >> 3] >> (bit & 7) & 1:
            rows[count] = (len(words) << 6) + bit
            count += 1


def rows_of(mask: pa.BooleanArray) -> Longs:
    rows = np.empty(mask.true_count, np.int64)
    if len(rows):
        bits = bits_of(mask)
        whole_count = len(bits) & ~7
        _list_rows(bits[:whole_count].view("<u8"), bits[whole_count:], rows)
    return rows


def validity_of(values: pa.Array) -> pa.BooleanArray | None:
    return values.is_valid() if values.null_count else None
