"""Centred moments of users' values. Raw sums of squares would lose the variance of large values to rounding.

A metric has up to four variables: its value, a ratio's denominator, and the same two of its covariate. The moments
of a set of users are a row of floats: their number, the extremes of the value, and then for each variable its mean and
its centred sums of products with one, and with two, of the variables up to it. A run without covariates has
shorter rows.
"""

from itertools import combinations_with_replacement, count, permutations

import numpy as np
from numpy.typing import NDArray

from shoal.experiments.kernels.event_kernels import Floats, Longs
from shoal.native.kernel import kernel

Moments = NDArray[np.float64]

VALUE, DENOMINATOR, COVARIATE, COVARIATE_DENOMINATOR = range(4)
USERS, LEAST, MOST = range(3)
ABSENT = np.zeros(0)


def _lay_out() -> tuple[Longs, Longs, Longs]:
    """Where in a row each mean, product of two and product of three is, by its variables in any order."""
    tables = [np.zeros((4,) * order, np.int64) for order in (1, 2, 3)]
    places = count(MOST + 1)
    for last in range(4):
        for other_count, table in enumerate(tables):
            for others in combinations_with_replacement(range(last + 1), other_count):
                place = next(places)
                for variables in permutations((last, *others)):
                    table[variables] = place
    return tables[0], tables[1], tables[2]


MEAN, PAIR, TRIPLE = _lay_out()
_PLAIN_WIDTH, _ADJUSTED_WIDTH = int(MEAN[COVARIATE]), int(TRIPLE.max()) + 1


def row_width(*, has_covariates: bool) -> int:
    return _ADJUSTED_WIDTH if has_covariates else _PLAIN_WIDTH


@kernel(fastmath={"reassoc"})
def _mean(values: Floats) -> float:
    """Relative to the first value, so that a constant has a variance of exactly zero."""
    total, first = 0.0, values[0]
    for at in range(len(values)):
        total += values[at] - first
    return float(first + total / len(values))


@kernel(fastmath={"reassoc", "contract"})
def _sum_powers(xs: Floats, mean: float) -> tuple[float, float]:
    squares = cubes = 0.0
    for at in range(len(xs)):
        x = xs[at] - mean
        squares += x * x
        cubes += x * x * x
    return squares, cubes


@kernel(fastmath={"reassoc", "contract"})
def _sum_products(xs: Floats, x_mean: float, ys: Floats, y_mean: float) -> tuple[float, float, float]:
    xy = xxy = xyy = 0.0
    for at in range(len(xs)):
        x, y = xs[at] - x_mean, ys[at] - y_mean
        xy += x * y
        xxy += x * y * x
        xyy += x * y * y
    return xy, xxy, xyy


@kernel(fastmath={"reassoc", "contract"})
def _sum_triples(xs: Floats, x_mean: float, ys: Floats, y_mean: float, zs: Floats, z_mean: float) -> float:
    total = 0.0
    for at in range(len(xs)):
        total += (xs[at] - x_mean) * (ys[at] - y_mean) * (zs[at] - z_mean)
    return total


@kernel(fastmath={"reassoc", "nnan", "nsz"})
def _extremes(values: Floats) -> tuple[float, float]:
    least = most = values[0]
    for at in range(len(values)):
        least, most = np.fmin(least, values[at]), np.fmax(most, values[at])
    return least, most


@kernel()
def measure(x: Floats, y: Floats, u: Floats, v: Floats, edges: Longs, into: Moments, metric: int) -> None:
    """The moments of each run of users between two edges. A user whose x or y is NaN is left out."""
    means = np.empty(4)
    for cell in range(len(edges) - 1):
        first, end, row = edges[cell], edges[cell + 1], into[cell, metric]
        own = x[first:end], y[first:end], u[first:end], v[first:end]
        for a in range(4):
            means[a] = _mean(own[a]) if len(own[a]) else 0.0
        if np.isnan(means[VALUE] + means[DENOMINATOR]):
            kept = np.flatnonzero(~(np.isnan(own[0]) | np.isnan(own[1] if len(y) else own[0])))
            none = kept[:0]
            own = (
                own[0][kept],
                own[1][kept if len(y) else none],
                own[2][kept if len(u) else none],
                own[3][kept if len(v) else none],
            )
            for a in range(4):
                means[a] = _mean(own[a]) if len(own[a]) else 0.0
        if not len(own[VALUE]):
            continue
        row[USERS] = len(own[VALUE])
        row[LEAST], row[MOST] = _extremes(own[VALUE])
        for a in range(4):
            if not len(own[a]):
                continue
            row[MEAN[a]] = means[a]
            row[PAIR[a, a]], row[TRIPLE[a, a, a]] = _sum_powers(own[a], means[a])
            for b in range(a):
                if not len(own[b]):
                    continue
                sums = _sum_products(own[a], means[a], own[b], means[b])
                row[PAIR[a, b]], row[TRIPLE[a, a, b]], row[TRIPLE[a, b, b]] = sums
                for c in range(b):
                    if len(own[c]):
                        row[TRIPLE[a, b, c]] = _sum_triples(own[a], means[a], own[b], means[b], own[c], means[c])


@kernel()
def pool(parts: Moments, sources: Longs, targets: Longs, into: Moments) -> None:
    """Add the users of each source among the parts to its target. Both arrays are by cell, metric and moment."""
    gaps, width = np.empty(4), parts.shape[2]
    variable_count = 2 if width == _PLAIN_WIDTH else 4
    for at in range(len(sources)):
        for metric in range(parts.shape[1]):
            part, whole = parts[sources[at], metric], into[targets[at], metric]
            if part[USERS] == 0:
                continue
            if whole[USERS] == 0:
                for field in range(width):
                    whole[field] = part[field]
                continue
            share = part[USERS] / (whole[USERS] + part[USERS])
            weight = whole[USERS] * share
            for a in range(variable_count):
                gaps[a] = part[MEAN[a]] - whole[MEAN[a]]
                whole[MEAN[a]] += gaps[a] * share
                # Pebay's update. Products of three come first, as they need those of two as they were.
                for b in range(a + 1):
                    for c in range(b + 1):
                        added = part[TRIPLE[a, b, c]] + gaps[a] * gaps[b] * gaps[c] * weight * (1 - 2 * share)
                        for alone, pair in ((a, PAIR[b, c]), (b, PAIR[a, c]), (c, PAIR[a, b])):
                            added += gaps[alone] * ((1 - share) * part[pair] - share * whole[pair])
                        whole[TRIPLE[a, b, c]] += added
            for a in range(variable_count):
                for b in range(a + 1):
                    whole[PAIR[a, b]] += part[PAIR[a, b]] + gaps[a] * gaps[b] * weight
            whole[USERS] += part[USERS]
            whole[LEAST], whole[MOST] = min(whole[LEAST], part[LEAST]), max(whole[MOST], part[MOST])
