"""Centred moments of users' values. Raw sums of squares would lose the variance of large values to rounding.

A metric has up to four variables: its value, a ratio's denominator, and the same two of its covariate. The moments
of a set of users are a row of WIDTH floats: their number, the extremes of the value, the means, and the centred sums
of products of every pair.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from shoal.experiments.kernels import Floats, Longs

Moments = NDArray[np.float64]

VALUE, DENOMINATOR, COVARIATE, COVARIATE_DENOMINATOR = range(4)
USERS, LEAST, MOST, MEANS, PRODUCTS, WIDTH = 0, 1, 2, 3, 7, 17
ABSENT = np.zeros(0)


@njit(inline="always")
def _product(first: int, second: int) -> int:
    return PRODUCTS + first * (first + 1) // 2 + second


def product(moments: Moments, first: int, second: int) -> Floats:
    return moments[..., _product.py_func(max(first, second), min(first, second))]


@njit(nogil=True, cache=True, fastmath={"reassoc"})
def _mean(values: Floats) -> float:
    """Relative to the first value, so that a constant has a variance of exactly zero."""
    total, first = 0.0, values[0]
    for at in range(len(values)):
        total += values[at] - first
    return float(first + total / len(values))


@njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})
def _sum_products(xs: Floats, x_mean: float, ys: Floats, y_mean: float) -> float:
    total = 0.0
    for at in range(len(xs)):
        total += (xs[at] - x_mean) * (ys[at] - y_mean)
    return total


@njit(nogil=True, cache=True, fastmath={"reassoc", "nnan", "nsz"})
def _extremes(values: Floats) -> tuple[float, float]:
    least = most = values[0]
    for at in range(len(values)):
        least, most = np.fmin(least, values[at]), np.fmax(most, values[at])
    return least, most


@njit(nogil=True, cache=True)
def measure(x: Floats, y: Floats, u: Floats, v: Floats, edges: Longs, into: Moments, metric: int) -> None:
    """The moments of each run of users between two edges. A user whose x or y is NaN is left out."""
    for cell in range(len(edges) - 1):
        first, end, row = edges[cell], edges[cell + 1], into[cell, metric]
        own = x[first:end], y[first:end], u[first:end], v[first:end]
        for variable in range(4):
            row[MEANS + variable] = _mean(own[variable]) if len(own[variable]) else 0.0
        if np.isnan(row[MEANS + VALUE] + row[MEANS + DENOMINATOR]):
            kept = np.flatnonzero(~(np.isnan(own[0]) | np.isnan(own[1] if len(y) else own[0])))
            none = kept[:0]
            own = (
                own[0][kept],
                own[1][kept if len(y) else none],
                own[2][kept if len(u) else none],
                own[3][kept if len(v) else none],
            )
            for variable in range(4):
                row[MEANS + variable] = _mean(own[variable]) if len(own[variable]) else 0.0
        if len(own[VALUE]):
            row[USERS] = len(own[VALUE])
            row[LEAST], row[MOST] = _extremes(own[VALUE])
            for a in range(4):
                for b in range(a + 1):
                    if len(own[a]) and len(own[b]):
                        row[_product(a, b)] = _sum_products(own[a], row[MEANS + a], own[b], row[MEANS + b])


@njit(nogil=True, cache=True)
def pool(parts: Moments, sources: Longs, targets: Longs, into: Moments) -> None:
    """Add the users of each source among the parts to its target. Both arrays are by cell, metric and moment."""
    gaps = np.empty(4)
    for at in range(len(sources)):
        for metric in range(parts.shape[1]):
            part, whole = parts[sources[at], metric], into[targets[at], metric]
            if part[USERS] == 0:
                continue
            if whole[USERS] == 0:
                for field in range(WIDTH):
                    whole[field] = part[field]
                continue
            share = part[USERS] / (whole[USERS] + part[USERS])
            for a in range(4):
                gaps[a] = part[MEANS + a] - whole[MEANS + a]
                whole[MEANS + a] += gaps[a] * share
                for b in range(a + 1):
                    whole[_product(a, b)] += part[_product(a, b)] + gaps[a] * gaps[b] * whole[USERS] * share
            whole[USERS] += part[USERS]
            whole[LEAST], whole[MOST] = min(whole[LEAST], part[LEAST]), max(whole[MOST], part[MOST])
