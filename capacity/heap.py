"""Fits base and bytes per tablet to a cluster's own heap.

Used heap is live data plus garbage, which climbs and is collected: a sawtooth. Only its lower edge has to fit in
memory, so the line is fitted to a low quantile instead of through the middle.
"""

from typing import NamedTuple

import numpy as np

from shoal.capacity.history import Floats
from shoal.capacity.profiles import Profile

_LOW, _HIGHER = 0.02, 0.22
_MIN_SAMPLE_COUNT = 10
_MAX_SAMPLE_COUNT = 8000
_RESAMPLE_COUNT = 40
_MAX_RELATIVE_ERROR = 0.2  # of a slope worth using


class HeapFit(NamedTuple):
    profile: Profile
    alternatives: Floats  # rows of base and bytes per tablet that the samples could also have given


def _quantile_slopes(tablets: Floats, heap: Floats) -> Floats:
    """A slope for each row. The loss is convex in the slope, so its derivative's sign steers a bisection."""
    low = np.zeros((len(heap), 1))
    high = np.full((len(heap), 1), 20 * float((heap / tablets).max()))
    centred = tablets - tablets.mean(axis=1, keepdims=True)
    rank = max(round(_LOW * heap.shape[1]), 2)
    for _ in range(32):
        middle = (low + high) / 2
        lowest = np.argpartition(heap - middle * tablets, rank - 1, axis=1)[:, :rank]
        is_too_steep = np.take_along_axis(centred, lowest, axis=1).sum(axis=1, keepdims=True) > 0
        low, high = np.where(is_too_steep, low, middle), np.where(is_too_steep, middle, high)
    return np.asarray((low + high)[:, 0] / 2)


def _floor(residuals: Floats) -> Floats:
    """Garbage is spread evenly over a tooth, so two quantiles point to where it is none."""
    low, higher = np.quantile(residuals, [_LOW, _HIGHER], axis=-1)
    return np.asarray(low - (higher - low) * _LOW / (_HIGHER - _LOW))


def fit_heap(tablets: Floats, heap: Floats, prior: Profile, rng: np.random.Generator) -> HeapFit | None:
    """Fits the heap to the tablet count, or returns None for too few samples. They must be in time order."""
    is_known = (tablets > 0) & (heap > 0)
    tablets, heap = tablets[is_known], heap[is_known]
    if len(heap) < _MIN_SAMPLE_COUNT:
        return None
    chosen = np.sort(rng.permutation(len(heap))[:_MAX_SAMPLE_COUNT])
    rows = np.vstack([chosen, rng.choice(chosen, (_RESAMPLE_COUNT, len(chosen)))])
    slopes = _quantile_slopes(tablets[rows], heap[rows])
    if np.ptp(tablets) > 0.02 * tablets.max() and slopes[1:].std() < _MAX_RELATIVE_ERROR * slopes[0] and slopes[0] > 1:
        lines = np.stack([_floor(heap[rows] - slopes[:, None] * tablets[rows]), slopes], axis=1)
        source = f"fitted to the lower edge of {len(heap):,} samples of the heap"
        return HeapFit(
            prior._replace(base_bytes=float(lines[0, 0]), bytes_per_tablet=float(slopes[0]), source=source), lines[1:]
        )
    per_tablet = min(prior.bytes_per_tablet, float(_floor(heap / tablets)))
    base = max(float(_floor(heap - per_tablet * tablets)), 0.0)
    source = (
        f"{prior.source}; with the level set by the heap's lower edge, as the samples are too alike or too "
        "scattered to give bytes per tablet"
    )
    return HeapFit(
        prior._replace(base_bytes=base, bytes_per_tablet=per_tablet, source=source), np.array([[base, per_tablet]])
    )
