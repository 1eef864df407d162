"""What all tests share: levels, repeated looks, Holm's correction and the interval of a lift. NaN is undefined."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from shoal.native.working_arrays import Floats

ALPHA = 0.05
POWER = 0.8
MIN_USERS = 4  # in each group. With three against three, no division of the users is as rare as one in twenty.
CHECK_LEVEL = 0.001  # a health check fails below this p


class Criterion(NamedTuple):
    """When an effect counts as found: at what level, on which sides, and at one look or at any time.

    The last is a normal-mixture confidence sequence (Waudby-Smith and others, "Time-uniform central limit theory
    and asymptotic confidence sequences"), tuned to be narrowest at `planned_users`.
    """

    planned_users: int | None = None
    alpha: float = ALPHA
    is_one_sided: bool = False

    @property
    def level(self) -> float:
        """The share of errors on both sides of the interval. In a one-sided test, each side has all of alpha."""
        return 2 * self.alpha if self.is_one_sided else self.alpha

    def _information(self, users: Floats | float) -> Floats:
        assert self.planned_users is not None
        best = -2 * np.log(self.level) + np.log(1 - 2 * np.log(self.level))
        return np.asarray(users / self.planned_users * best)

    def p(self, one_look_p: Floats, users: Floats | float) -> Floats:
        if self.planned_users is None:
            return one_look_p
        r = self._information(users)
        z = special.ndtri(one_look_p / 2)
        return np.asarray(np.minimum(np.sqrt(1 + r) * np.exp(-z * z * r / (2 * (1 + r))), 1))

    def tail(self, alpha: Floats | float, users: Floats | float) -> Floats:
        """The one-sided level at which one look gives the interval that holds at level `alpha`."""
        if self.planned_users is None:
            return np.asarray(alpha / 2)
        r = self._information(users)
        return np.asarray(special.ndtr(-np.sqrt((1 + 1 / r) * (np.log1p(r) - 2 * np.log(alpha)))))


def t_quantile(freedom: Floats, tail: Floats | float) -> Floats:
    """Returns quantiles of Student's t.

    With many users, three terms of Fisher's series agree with SciPy to 1e-10, in a small part of its time.
    """
    z = -special.ndtri(tail)
    s = z * z  # Horner's form, since numpy's powers are slow
    terms = z * (s + 1) / 4, z * ((5 * s + 16) * s + 3) / 96, z * (((3 * s + 19) * s + 17) * s - 15) / 384
    quantile: Floats = z + (terms[0] + (terms[1] + terms[2] / freedom) / freedom) / freedom
    is_few = freedom < 200 * np.maximum(s, 1)
    quantile[is_few] = -special.stdtrit(freedom[is_few], np.broadcast_to(tail, freedom.shape)[is_few])
    return quantile


def fieller(
    treatment: Floats, treatment_reach: Sequence[Floats], control: Floats, control_reach: Sequence[Floats]
) -> Floats:
    """Fieller's interval of the lift, from how far each group's own interval reaches below and above its estimate.

    It holds zero exactly if the difference's interval does. It has no ends if the control's value could be zero.
    """
    ends = []
    for side in (0, 1):
        # With a negative control, the lift is that of both values negated, with its sign turned.
        ours = treatment_reach[side]
        theirs = control_reach[1 - side]
        room = control**2 - theirs**2
        root = np.sqrt(np.maximum(treatment**2 * theirs**2 + ours**2 * room, 0))
        end = (treatment * abs(control) + (2 * side - 1) * root) / room - np.sign(control)
        ends.append(np.where(room > 0, end, np.nan))
    return np.stack(ends, -1)


def holm(p: Floats, families: NDArray[np.int64], alpha: float) -> tuple[Floats, Floats]:
    """Adjusted p within each family. Also the level at which the intervals of those not rejected hold together."""
    adjusted = np.full(len(p), np.nan)
    levels = np.full(len(p), alpha)
    [known] = np.nonzero(~np.isnan(p))
    order = known[np.lexsort((p[known], families[known]))]
    for family in np.split(order, np.flatnonzero(np.diff(families[order])) + 1):
        adjusted[family] = np.minimum(np.maximum.accumulate(p[family] * np.arange(len(family), 0, -1)), 1)
        levels[family] = alpha / max(int(np.count_nonzero(adjusted[family] >= alpha)), 1)
    return adjusted, levels


def pearson(counts: Iterable[float], expected: Iterable[float]) -> float:
    """The chi-square statistic. A group in which nobody is expected has nobody."""
    return sum((count - each) ** 2 / each for count, each in zip(counts, expected, strict=True) if each)


def sample_ratio_p(counts: Sequence[int], shares: Sequence[float]) -> float | None:
    """Pearson's chi-square of the users in each group against the planned shares."""
    if len(counts) < 2 or not sum(counts):
        return None
    expected = [sum(counts) * share / sum(shares) for share in shares]
    return float(special.chdtrc(len(counts) - 1, pearson(counts, expected)))
