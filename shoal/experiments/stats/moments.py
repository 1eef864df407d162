"""Centred moments of users' values. Raw sums of squares would lose the variance of large values to rounding.

A metric has up to four variables: its value, a ratio's denominator, and the same two of its covariate. The moments
of a set of users are a row of floats: their number, the extremes of the value, and then for each variable its mean and
its centred sums of products with one, and with two, of the variables up to it. A run without covariates has
shorter rows.
"""

from collections.abc import Sequence
from functools import cache
from itertools import combinations, combinations_with_replacement, count, permutations

import numpy as np
from numpy.typing import NDArray

from shoal.native.intrinsics import least_of, most_of
from shoal.native.kernel import kernel
from shoal.native.working_arrays import Floats, Longs, Places, read_only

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


@cache
def _places(width: int) -> tuple[Places, Places, Places]:
    """Lists the places in a row of this width, since loops over such lists compile far sooner than nested ones.

    They are those of the means; of each product of two, with its means; and of each product of three, with its means
    and then, for each of those, the product of the other two.
    """
    variables = range(2 if width == _PLAIN_WIDTH else 4)
    pairs = [(PAIR[a, b], MEAN[a], MEAN[b]) for a, b in combinations_with_replacement(variables, 2)]
    triples = [
        (TRIPLE[a, b, c], MEAN[a], MEAN[b], MEAN[c], PAIR[b, c], PAIR[a, c], PAIR[a, b])
        for a, b, c in combinations_with_replacement(variables, 3)
    ]
    return MEAN[variables].astype(np.uint32), np.array(pairs, np.uint32), np.array(triples, np.uint32)


_ANY_ORDER = {"reassoc", "contract", "nnan", "nsz"}  # which lets a loop add several values at once


@kernel(fastmath=_ANY_ORDER)
def _add_values(
    xs: Floats, firsts: Places, ends: Places, sums: Moments, pivots: Floats, base: int, metric: int
) -> None:
    for at in range(len(firsts)):
        first, end, cell = np.uint64(firsts[at]), np.uint64(ends[at]), np.uint64(base + at)
        if first == end:
            continue
        if sums[cell, metric, USERS] == 0:
            pivots[cell, metric, VALUE] = sums[cell, metric, LEAST] = sums[cell, metric, MOST] = xs[first]
        pivot, least, most = pivots[cell, metric, VALUE], sums[cell, metric, LEAST], sums[cell, metric, MOST]
        total = squares = cubes = 0.0
        for user in range(first, end):
            x = xs[user] - pivot
            total += x
            squares += x * x
            cubes += x * x * x
            least, most = least_of(least, xs[user]), most_of(most, xs[user])
        sums[cell, metric, LEAST], sums[cell, metric, MOST] = least, most
        sums[cell, metric, USERS] += end - first
        sums[cell, metric, MEAN[VALUE]] += total
        sums[cell, metric, PAIR[VALUE, VALUE]] += squares
        sums[cell, metric, TRIPLE[VALUE, VALUE, VALUE]] += cubes


@kernel(fastmath=_ANY_ORDER)
def _add_pairs(
    xs: Floats,
    a: int,
    ys: Floats,
    b: int,
    firsts: Places,
    ends: Places,
    sums: Moments,
    pivots: Floats,
    base: int,
    metric: int,
) -> None:
    """Adds the products of two variables. Beside the value itself, it also adds the second one's own powers."""
    for at in range(len(firsts)):
        first, end, cell = np.uint64(firsts[at]), np.uint64(ends[at]), np.uint64(base + at)
        if first == end:
            continue
        if a == VALUE and sums[cell, metric, USERS] == end - first:  # These are the cell's first users.
            # A denominator that is 0 or 1 gets the pivot 1, so that it can be left out where it is always 1.
            pivots[cell, metric, b] = 1 if b == COVARIATE_DENOMINATOR and ys[first] == 0 else ys[first]
        x_pivot, y_pivot = pivots[cell, metric, a], pivots[cell, metric, b]
        total = yy = yyy = xy = xxy = xyy = 0.0
        for user in range(first, end):
            x, y = xs[user] - x_pivot, ys[user] - y_pivot
            total += y
            yy += y * y
            yyy += y * y * y
            xy += x * y
            xxy += x * y * x
            xyy += x * y * y
        sums[cell, metric, PAIR[a, b]] += xy
        sums[cell, metric, TRIPLE[a, a, b]] += xxy
        sums[cell, metric, TRIPLE[a, b, b]] += xyy
        if a == VALUE:
            sums[cell, metric, MEAN[b]] += total
            sums[cell, metric, PAIR[b, b]] += yy
            sums[cell, metric, TRIPLE[b, b, b]] += yyy


@kernel(fastmath=_ANY_ORDER)
def _add_triples(
    xs: Floats, ys: Floats, zs: Floats, firsts: Places, ends: Places, pivots: Floats, into: Floats
) -> None:
    for at in range(len(firsts)):
        x_pivot, y_pivot, z_pivot, total = pivots[at, 0], pivots[at, 1], pivots[at, 2], 0.0
        for user in range(np.uint64(firsts[at]), np.uint64(ends[at])):
            total += (xs[user] - x_pivot) * (ys[user] - y_pivot) * (zs[user] - z_pivot)
        into[at] += total


def _centre(sums: Floats, pivots: Floats) -> None:
    """Turns sums about the pivots into sums about the means. Both arrays are by place in a row, and then by row."""
    (means, pairs, triples), users = _places(len(sums)), sums[USERS]
    sums[means] /= np.maximum(users, 1)
    for place, x, y in pairs.tolist():
        sums[place] -= users * sums[x] * sums[y]
    for place, x, y, z, yz, xz, xy in triples.tolist():
        sums[place] -= sums[x] * (sums[yz] + users * sums[y] * sums[z]) + sums[y] * sums[xz] + sums[z] * sums[xy]
    sums[means] += pivots[: len(means)] * (users > 0)


class Measurer:
    """Adds up the moments of cells of users, who may come a few at a time.

    Powers are summed about a pivot, which is the value of the cell's first user. That takes one pass, a constant has a
    variance of exactly zero, and large values with a small spread lose nothing.
    """

    def __init__(self, cell_count: int, metric_count: int, width: int) -> None:
        self._sums = np.zeros((cell_count, metric_count, width))
        self._pivots = np.zeros((cell_count, metric_count, 4))

    def add(self, metric: int, variables: Sequence[Floats], firsts: Places, ends: Places, first_cell: int = 0) -> None:
        """A cell's users are a range of the variables, which have no NaN. An absent covariate denominator is 1."""
        given = [(at, read_only(values)) for at, values in enumerate(variables) if values is not ABSENT]
        where = firsts, ends, self._sums, self._pivots, first_cell, metric
        cells = slice(first_cell, first_cell + len(firsts))
        _add_values(given[0][1], *where)
        if given[-1][0] == COVARIATE:
            self._pivots[cells, metric, COVARIATE_DENOMINATOR] = 1
        for (a, xs), (b, ys) in combinations(given, 2):
            _add_pairs(xs, a, ys, b, *where)
        for (a, xs), (b, ys), (c, zs) in combinations(given, 3):
            pivots = np.ascontiguousarray(self._pivots[cells, metric][:, [a, b, c]])
            _add_triples(xs, ys, zs, firsts, ends, pivots, self._sums[cells, metric, TRIPLE[a, b, c]])

    def finish(self) -> Moments:
        """Returns the moments, by cell and metric."""
        sums = self._sums.reshape(-1, self._sums.shape[2]).T.copy()
        with np.errstate(all="ignore"):  # An overflow is reported once the buckets have been merged.
            _centre(sums, self._pivots.reshape(-1, 4).T)
        return np.ascontiguousarray(sums.T).reshape(self._sums.shape)


@kernel()
def _pool(
    parts: Moments,
    sources: Places,
    targets: Places,
    into: Moments,
    gaps: Floats,
    means: Places,
    pairs: Places,
    triples: Places,
) -> None:
    """Pebay's update. Products of three come first, as they need those of two as they were."""
    for at in range(len(sources)):
        part, whole = sources[at], targets[at]
        if parts[part, USERS] == 0:
            continue
        if into[whole, USERS] == 0:
            into[whole, LEAST], into[whole, MOST] = parts[part, LEAST], parts[part, MOST]
        share = parts[part, USERS] / (into[whole, USERS] + parts[part, USERS])
        weight = into[whole, USERS] * share
        for a in range(len(means)):
            gaps[means[a]] = parts[part, means[a]] - into[whole, means[a]]
            into[whole, means[a]] += gaps[means[a]] * share
        for t in range(len(triples)):
            added = weight * (1 - 2 * share) * gaps[triples[t, 1]] * gaps[triples[t, 2]] * gaps[triples[t, 3]]
            for side in range(1, 4):
                pair = triples[t, side + 3]
                added += gaps[triples[t, side]] * ((1 - share) * parts[part, pair] - share * into[whole, pair])
            into[whole, triples[t, 0]] += parts[part, triples[t, 0]] + added
        for p in range(len(pairs)):
            into[whole, pairs[p, 0]] += parts[part, pairs[p, 0]] + weight * gaps[pairs[p, 1]] * gaps[pairs[p, 2]]
        into[whole, USERS] += parts[part, USERS]
        into[whole, LEAST] = least_of(into[whole, LEAST], parts[part, LEAST])
        into[whole, MOST] = most_of(into[whole, MOST], parts[part, MOST])


def pool(parts: Moments, sources: Longs, targets: Longs, into: Moments) -> None:
    """Adds the users of each source among the parts to its target. Both are contiguous, by cell, metric and moment."""
    _, metric_count, width = parts.shape
    ours, theirs = (
        (each[:, None] * metric_count + np.arange(metric_count)).astype(np.uint32).ravel()
        for each in (sources, targets)
    )
    rows = np.ascontiguousarray(parts).reshape(-1, width)
    _pool(rows, ours, theirs, into.reshape(-1, width), np.zeros(width), *_places(width))
