"""Which backend has which bucket. Buckets stay where they are if they can, since that is where their cache is."""

import numpy as np
from numpy.typing import NDArray

from shoal.catalog.values import NO_BACKEND


def rebalance(current: NDArray[np.int64], backends: NDArray[np.int64], owner_id: int) -> NDArray[np.int64]:
    """Spreads buckets evenly over `backends`, which are ascending ids, with the fewest moves.

    Small groups start on different backends.
    """
    places = np.minimum(backends.searchsorted(current), len(backends) - 1)
    places[(backends[places] != current) | (current == NO_BACKEND)] = -1
    counts = np.bincount(places[places >= 0], minlength=len(backends))
    rotation = (np.arange(len(backends)) - owner_id * 2_654_435_761 % len(backends)) % len(backends)
    quotas = np.full(len(backends), len(current) // len(backends))
    quotas[np.lexsort((rotation, -counts))[: len(current) % len(backends)]] += 1
    order = places.argsort(kind="stable")
    nth = np.empty_like(order)
    nth[order] = np.arange(len(order)) - places[order].searchsorted(places[order])
    is_moved = (places < 0) | (nth >= quotas[places])
    places[is_moved] = np.arange(len(backends)).repeat(np.maximum(quotas - counts, 0))
    return backends.take(places)
