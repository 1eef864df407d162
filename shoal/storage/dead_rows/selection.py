"""Takes the live rows out of decoded columns. Arrow's own filter is slow where dead rows are many and scattered."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shoal.native.kernel import kernel
from shoal.native.working_arrays import scratch
from shoal.types import arrow

_LEAST_ROWS = 4096  # For fewer, Arrow is as fast, and needs no compiling.
_LEAST_DEAD_SHARE = 0.02  # With fewer dead rows, Arrow copies long runs.


@kernel()
def _select(values: NDArray[Any], live: NDArray[np.uint8], into: NDArray[Any]) -> None:
    """Each value is written, and then kept or overwritten, so that the processor has nothing to guess."""
    to, one = np.uint64(0), np.uint64(1)
    for byte in range(len(values) >> 3):
        bits, first = np.uint64(live[byte]), np.uint64(byte << 3)
        for bit in range(8):
            into[to] = values[first + np.uint64(bit)]
            to += bits >> np.uint64(bit) & one
    for row in range(len(values) & ~7, len(values)):
        into[to] = values[row]
        to += np.uint64(live[row >> 3]) >> np.uint64(row & 7) & one


def _selected(array: pa.Array, live: pa.BooleanArray, count: int) -> pa.Array:
    kind = array.type
    if pa.types.is_dictionary(kind):
        return pa.DictionaryArray.from_arrays(_selected(array.indices, live, count), array.dictionary, safe=False)
    is_plain = pa.types.is_primitive(kind) or pa.types.is_decimal64(kind)
    if not is_plain or pa.types.is_boolean(kind) or array.null_count:
        return array.filter(live)
    into = scratch(count + 1, f"u{kind.byte_width}")
    _select(arrow.raw_values(array, into.dtype), np.frombuffer(live.buffers()[1], np.uint8), into)
    return pa.Array.from_buffers(kind, count, [None, pa.py_buffer(into)], 0)


def selected(arrays: Sequence[pa.Array], live: pa.BooleanArray) -> list[pa.Array]:
    count = live.true_count
    if len(live) < _LEAST_ROWS or len(live) - count < _LEAST_DEAD_SHARE * len(live) or live.offset:
        return [array.filter(live) for array in arrays]
    return [_selected(array, live, count) for array in arrays]
