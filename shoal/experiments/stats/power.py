"""The chance of finding a true effect, and the sample or the effect that makes it large enough."""

import math
from collections.abc import Callable

import numpy as np
from scipy import special

from shoal.experiments.stats.inference import Criterion

MOST_USERS = 1e12
PACE_DAYS = 7  # Users are taken to keep coming as they did in so many days.
_GRID_POINTS = 300
_GRID_REACH = 7  # standard deviations, past which nothing is left
_MOST_LOOKS = 60  # Further looks add less than a point of power.


def one_look_power(z: float, freedom: float, criterion: Criterion) -> float:
    """By the noncentral t distribution. `z` is the true effect over its standard error."""
    critical = -special.stdtrit(freedom, criterion.level / 2)
    # Far in a tail, where the answer is 0, SciPy may give NaN.
    missed, wrong_way = np.nan_to_num(special.nctdtr(freedom, z, [critical, -critical]))
    return float(1 - missed + (0 if criterion.is_one_sided else wrong_way))


def sequential_power(z: float, users: float, criterion: Criterion, look_count: int) -> float:
    """The chance that the effect is found at any of so many even looks, by Armitage's recursion.

    With t for the share of the users who have come, z times the root of t is Brownian motion with a drift.
    """
    look_count = min(look_count, _MOST_LOOKS)
    times, step = np.arange(1, look_count + 1) / look_count, 1 / look_count
    tails = np.maximum(criterion.tail(criterion.level, users * times), 1e-300)
    bounds = -special.ndtri(tails) * np.sqrt(times) - z * times  # for the motion without its drift
    points, masses, found = np.zeros(1), np.ones(1), 0.0
    for time, bound in zip(times.tolist(), bounds.tolist(), strict=True):
        found += float(masses @ special.ndtr((points - bound) / math.sqrt(step)))
        reach = _GRID_REACH * math.sqrt(time)
        if bound <= -reach:
            break
        edges = np.linspace(-reach, min(bound, reach), _GRID_POINTS + 1)
        middles = (edges[1:] + edges[:-1]) / 2
        densities = np.exp(-((middles[:, None] - points) ** 2) / (2 * step)) / math.sqrt(2 * math.pi * step)
        points, masses = middles, densities @ masses * (edges[1] - edges[0])
    return min(found, 1.0)


def least_that(is_enough: Callable[[float], bool], low: float, high: float, precision: float = 1e-9) -> float | None:
    """Finds the least positive number that is enough, by halving on a scale of logarithms. None if `high` is not."""
    if not is_enough(high):
        return None
    while high > low * (1 + precision):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high
