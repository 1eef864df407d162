"""Working arrays from Arrow's pool, which keeps its pages. Fresh ones would cost a page fault for every 4 KB."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def scratch(shape: int | tuple[int, ...], dtype: Any, fill: float | None = None) -> NDArray[Any]:
    count = shape if isinstance(shape, int) else math.prod(shape)
    array = np.frombuffer(pa.allocate_buffer(max(count, 1) * np.dtype(dtype).itemsize), dtype, count)
    if fill is not None:
        array.fill(fill)
    return array.reshape(shape)
