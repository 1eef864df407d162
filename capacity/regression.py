"""Least squares for a series whose errors are part noise and part random walk, in unknown proportion.

Tablets accumulate, so a busy day raises every later count. Treating the days as independent gives intervals that
are far too narrow. One eigendecomposition of the walk's covariance whitens the series for every proportion.
"""

from typing import NamedTuple

import numpy as np

from shoal.capacity.history import Floats

WALK_RATIOS = np.array([0, *np.logspace(-4, 2, 13)])  # a day's walk variance over the noise variance
_NOISE_FLOOR = 1e-5  # values are relative, and nothing finer than this is signal


class Fit(NamedTuple):
    walk_ratio: float
    coefficients: Floats
    covariance: Floats  # of the coefficients, in units of the noise variance
    squares: float
    freedom: int
    likelihood: float  # its logarithm
    restricted_likelihood: float  # allowing for the coefficients having been fitted: for weighing walk ratios
    weights: Floats  # in the eigenbasis
    design: Floats  # whitened
    residuals: Floats  # whitened


class Regression:
    def __init__(self, days: Floats, rounding: float) -> None:
        """`rounding` is the relative error that whole numbers bring."""
        self._elapsed = days - days[0] + 1
        self._spectrum, self._basis = np.linalg.eigh(np.minimum.outer(self._elapsed, self._elapsed))
        self._floor = len(days) * max(_NOISE_FLOOR, rounding) ** 2

    def fits(self, design: Floats, values: Floats) -> list[Fit]:
        """One for each walk ratio."""
        design = self._basis.T @ design
        values = self._basis.T @ values
        fits = []
        for ratio in WALK_RATIOS:
            weights = 1 / np.sqrt(1 + ratio * self._spectrum)
            whitened = design * weights[:, None]
            left, singular, right = np.linalg.svd(whitened, full_matrices=False)
            rank = int((singular > singular[0] * 1e-9).sum())
            left = left[:, :rank]
            inverse = right[:rank].T / singular[:rank]
            residuals = values * weights - left @ (projected := left.T @ (values * weights))
            squares = float(residuals @ residuals) + self._floor / (1 + ratio)
            freedom = max(len(values) - rank, 1)
            volume = float(np.log(weights).sum())
            restricted = volume - freedom / 2 * np.log(squares) - float(np.log(singular[:rank]).sum())
            likelihood = volume - len(values) / 2 * np.log(squares)
            coefficients = inverse @ projected
            covariance = inverse @ inverse.T
            fits.append(
                Fit(
                    ratio,
                    coefficients,
                    covariance,
                    squares,
                    freedom,
                    likelihood,
                    restricted,
                    weights,
                    whitened,
                    residuals,
                )
            )
        return fits

    def gains(self, fit: Fit, candidates: Floats) -> tuple[Floats, Floats]:
        """For each candidate column: the log likelihood that adding it would gain, and its coefficient."""
        whitened = (self._basis.T @ candidates) * fit.weights[:, None]
        fresh = whitened - fit.design @ (fit.covariance @ (fit.design.T @ whitened))
        lengths = (fresh * fresh).sum(axis=0) + 1e-9 * (whitened * whitened).sum(axis=0) + 1e-300
        overlap = fresh.T @ fit.residuals
        return -len(fresh) / 2 * np.log(np.maximum(1 - overlap**2 / lengths / fit.squares, 1e-12)), overlap / lengths

    def last_level(self, fit: Fit, row: Floats) -> tuple[float, Floats, float]:
        """The noiseless value on the last day, whose design row is given.

        Also how its error depends on the coefficients', and the variance that it has apart from them.
        """
        link = (self._basis.T @ (fit.walk_ratio * self._elapsed)) * fit.weights
        level = float(row @ fit.coefficients + link @ fit.residuals)
        return level, row - fit.design.T @ link, max(float(fit.walk_ratio * self._elapsed[-1] - link @ link), 0.0)


def best(fits: list[Fit]) -> Fit:
    return max(fits, key=lambda fit: fit.restricted_likelihood)
