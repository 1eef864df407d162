"""Fisher's exact test of two proportions."""

import math

import numpy as np

from shoal.native.kernel import kernel
from shoal.native.working_arrays import Floats

_REACH = 12  # Past this many standard deviations, no outcome adds to p.


@kernel()
def _log_choose(total: float, chosen: float) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)


@kernel()
def fisher_p(
    first_hits: Floats, first_users: Floats, second_hits: Floats, second_users: Floats, doubles_tail: bool
) -> Floats:
    """Two-sided: the chance, given all hits, of a division of them that is no likelier than the one seen.

    With `doubles_tail`, it is twice the one-sided p, so that half of it is a valid test too.
    """
    p = np.zeros(len(first_hits))
    for at in range(len(p)):
        seen, ours, theirs, hits = first_hits[at], first_users[at], second_users[at], first_hits[at] + second_hits[at]
        if ours == 0 or theirs == 0:
            p[at] = 1
            continue
        every_way = _log_choose(ours + theirs, hits)
        likelihood = _log_choose(ours, seen) + _log_choose(theirs, hits - seen) - every_way
        expected = hits * ours / (ours + theirs)
        reach = abs(seen - expected) + _REACH * (math.sqrt(min(expected, hits - expected)) + 1)
        first, last = int(max(expected - reach, hits - theirs, 0)), int(min(expected + reach, hits, ours))
        own = _log_choose(ours, first) + _log_choose(theirs, hits - first) - every_way
        for count in range(first, last + 1):
            if count > first:
                own += math.log((ours - count + 1) * (hits - count + 1) / (count * (theirs - hits + count)))
            if doubles_tail:
                is_in_tail = count >= seen if seen >= expected else count <= seen
                p[at] += 2 * math.exp(own) * is_in_tail
            elif own <= likelihood + 1e-7:
                p[at] += math.exp(own)
    return np.minimum(p, 1)
