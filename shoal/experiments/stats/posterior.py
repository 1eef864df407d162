"""The Bayesian view of a lift: a normal likelihood by the delta method, and a flat or a normal prior."""

from typing import NamedTuple

import numpy as np
from scipy import special

from shoal.native.working_arrays import Floats


class Effects(NamedTuple):
    """The estimates that are compared, with their variances. The groups are independent."""

    treatment: Floats
    control: Floats
    treatment_variance: Floats
    control_variance: Floats


def chance_and_loss(effects: Effects, signs: Floats, prior: tuple[float, float] | None) -> tuple[Floats, Floats]:
    """Returns the chance that a treatment is better, and the lift that choosing it is expected to lose.

    `signs` are 1 where higher is better, and -1 where lower is. The prior is the lift's mean and standard deviation.
    """
    treatment, control, ours, theirs = effects
    lift = (treatment - control) / abs(control)
    variance = (ours + theirs * (treatment / control) ** 2) / control**2
    if prior is not None:
        weight = prior[1] ** 2 / (prior[1] ** 2 + variance)
        lift, variance = weight * lift + (1 - weight) * prior[0], weight * variance
    spread = np.sqrt(variance)
    z = signs * lift / spread
    loss = spread * (np.exp(-z * z / 2) / np.sqrt(2 * np.pi) - z * special.ndtr(-z))
    # A control of 0 gives no lift, but the difference still has a sign.
    z = np.where(control == 0, signs * treatment / np.sqrt(ours + theirs), z)
    return special.ndtr(z), np.maximum(loss, 0)
