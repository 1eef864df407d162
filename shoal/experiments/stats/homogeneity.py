"""Whether a lift is the same in several sets of users."""

import numpy as np
from scipy import special

from shoal.experiments.stats.posterior import Effects
from shoal.native.working_arrays import Floats, Mask

_STEP_COUNT = 5


def homogeneity_p(effects: Effects, is_usable: Mask) -> Floats:
    """Cochran's Q, of how far each treatment's value is from one common multiple of its control's.

    The arrays are by set and metric. Nothing is divided by a control's value, which in a small set may be near 0.
    """
    is_usable = is_usable & np.isfinite(sum(effects)) & (effects.treatment_variance + effects.control_variance > 0)
    treatment, control, ours, theirs = (np.where(is_usable, each, 0) for each in effects)
    multiple = np.ones(treatment.shape[1])
    with np.errstate(all="ignore"):
        for _ in range(_STEP_COUNT):
            weights = np.where(is_usable, 1 / (ours + multiple**2 * theirs), 0)
            # Each control's likeliest true value, were the multiple right. Its own estimate would pull that to 0.
            fitted = (control * ours + multiple * treatment * theirs) * weights
            multiple = (weights * fitted * treatment).sum(axis=0) / (weights * fitted * control).sum(axis=0)
        terms = np.where(is_usable, (treatment - multiple * control) ** 2 / (ours + multiple**2 * theirs), 0)
    freedom = is_usable.sum(axis=0) - 1
    return np.where(freedom > 0, special.chdtrc(np.maximum(freedom, 1), terms.sum(axis=0)), np.nan)
