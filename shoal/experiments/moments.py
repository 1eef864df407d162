"""Merges centred moments. Raw sums of squares would lose the variance of large values to rounding."""

import numpy as np
from numpy.typing import NDArray

from shoal.experiments.kernels import COUNT, MEAN_X, MEAN_Y, PRODUCTS, SQUARES_X, SQUARES_Y

Moments = NDArray[np.float64]  # the last axis is as in `kernels.cell_moments`


def merge(parts: Moments) -> Moments:
    """Pool the users of the parts, which lie along the first axis."""
    counts, means = parts[..., COUNT, None], parts[..., MEAN_X : MEAN_Y + 1]
    anchor = np.take_along_axis(means, counts.argmax(axis=0)[None], axis=0)[0]  # keeps a constant exact
    pooled = anchor + (counts * (means - anchor)).sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
    x, y = np.moveaxis(means - pooled, -1, 0)
    merged: Moments = parts.sum(axis=0)
    merged[..., MEAN_X : MEAN_Y + 1] = pooled
    for at, between in ((SQUARES_X, x * x), (SQUARES_Y, y * y), (PRODUCTS, x * y)):
        merged[..., at] += (counts[..., 0] * between).sum(axis=0)
    return merged
