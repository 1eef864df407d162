"""Seeded histories of tablet counts, with the day on which each really goes on to reach a limit."""

from typing import NamedTuple

import numpy as np

from shoal.capacity.history import Floats, SampleHistory

SHAPES = ("linear", "compound", "weekly", "gaps", "clean-up", "plateau")
FIRST_DAY = 20_000
_FUTURE_DAYS = 2000


class Case(NamedTuple):
    shape: str
    history: SampleHistory
    limit: float  # in tablets
    days_left: float  # from the history's last day; infinite on a plateau


def make_case(seed: int) -> Case:
    """Daily additions vary, and samples have noise. The last four shapes are linear or compound at random."""
    rng, shape = np.random.default_rng(seed), SHAPES[seed % len(SHAPES)]
    length, horizon = int(rng.integers(90, 366)), int(rng.integers(30, 241))
    days, start = np.arange(length + _FUTURE_DAYS), 10 ** rng.uniform(5, 7)
    factor = rng.uniform(1.3, 3)  # by which it grows over the history
    is_compound = shape == "compound" or (shape != "linear" and rng.random() < 0.5)
    pace = 1 + rng.uniform(0, 0.6) * rng.standard_normal(len(days))
    if shape == "weekly":
        pace *= np.where((FIRST_DAY + days) % 7 < 2, 0.25, 1.3)
    if shape == "plateau":
        pace[int(length * rng.uniform(0.4, 0.75)) :] = 0
    counts: Floats = start * (
        factor ** (pace.cumsum() / length) if is_compound else 1 + (factor - 1) * pace.cumsum() / length
    )
    if shape == "weekly":
        counts *= 1 + rng.uniform(0, 0.02) * np.sin(2 * np.pi * days / 7)
    if shape == "clean-up":
        at, share = int(length * rng.uniform(0.2, 0.9)), rng.uniform(0.1, 0.4)
        counts[at:] = counts[at:] * (1 - share) if is_compound else counts[at:] - share * counts[at]
    observed = (counts[:length] * (1 + rng.uniform(0, 0.01) * rng.standard_normal(length))).round()
    is_kept = np.ones(length, bool)
    if shape == "gaps":
        is_kept, outage = rng.random(length) < 0.7, int(rng.integers(10, length - 40))
        is_kept[outage : outage + 21], is_kept[-1] = False, True
    limit = counts[length - 1] * 1.3 if shape == "plateau" else counts[length - 1 : length + horizon].max()
    [reached] = np.nonzero(counts[length - 1 :] >= limit)
    history = SampleHistory(shape, (FIRST_DAY + days[:length][is_kept]).astype(np.float64), observed[is_kept])
    return Case(shape, history, float(limit), float(reached[0]) if len(reached) else np.inf)
