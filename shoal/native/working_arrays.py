"""Working arrays from Arrow's pool, which keeps its pages. Fresh ones would cost a page fault for every 4 KB."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Longs = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Places = NDArray[np.uint32]  # in an array. Unsigned, since compiled code tests a signed index for being negative.


def scratch(shape: int | tuple[int, ...], dtype: Any, fill: float | None = None) -> NDArray[Any]:
    dtype = np.dtype(dtype)
    count = shape if isinstance(shape, int) else math.prod(shape)
    array = np.ndarray(shape, dtype, pa.allocate_buffer(count * dtype.itemsize + 1))
    if fill is not None:
        array.fill(fill)
    return array


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """A kernel is compiled once for arrays that it may write and once for others, unless it only ever gets these."""
    view = array.view()
    view.setflags(write=False)
    return view


def narrowest_integers(low: int, high: int) -> np.dtype[Any]:
    """The greatest value of the type stays unused, so that it can be a bound that all values are below."""
    return np.dtype(next((f"i{bits // 8}" for bits in (8, 16, 32) if max(-low, high + 1) < 2 ** (bits - 1)), "i8"))
