"""One observation's log predictive density, with and without it in the posterior.

A row enters a regression's Gaussian through a *site*, a quadratic in its linear predictor. The
site can be read back from the posterior, and dividing it out takes the place of a refit.
"""

from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.families import class_probabilities
from fastapprox.glm.likelihood import weighted
from fastapprox.glm.sites import cavity
from fastapprox.kernels.families.base import Family

_MOST_STEPS = 50


class LeftOut(NamedTuple):
    """Per-row values.

    Attributes
    ----------
    without, within : ndarray
        Log predictive densities, less their constants.
    leverage : ndarray
        The share of the linear predictor's precision that the observation supplies.
    slope : ndarray of shape (n, predictors)
        The site's slope at the posterior mean.
    """

    without: Array
    within: Array
    leverage: Array
    slope: Array


def one_predictor(
    family: Family, method: str, mean: Array, variance: Array, y: Array, trials: Array, part: Array
) -> LeftOut:
    """``part`` is how much of the observation the posterior holds: 1, unless its weight is less."""
    terms = family.terms(mean, y) if method == "laplace" else family.expected(mean, variance, y)
    power = trials * part
    _, slope, tau = weighted(terms, power)
    for _ in range(_MOST_STEPS if method == "ep" else 0):
        gap, spread = cavity(variance, np.minimum(tau, 0.99 / variance), slope)
        _, pull, new_tau = weighted(family.tilted(mean + gap, spread, y, power), 1.0 * (power > 0))
        new_slope = pull - new_tau * (gap - spread * pull)
        change = np.abs(new_tau - tau) * spread + np.abs(new_slope - slope) * np.sqrt(spread)
        tau, slope = new_tau, new_slope
        if change.max() < 1e-4:
            break
    gap, spread = cavity(variance, tau, slope)
    without = family.tilted(mean + gap, spread, y, trials)[0]
    return LeftOut(
        without, family.tilted(mean, variance, y, trials)[0], tau * variance, slope[:, None]
    )


def many_classes(method: str, mean: Array, covariance: Array, y: Array, part: Array) -> LeftOut:
    """The same for a softmax, whose site is a matrix."""
    m, observed = mean.shape[1], (np.arange(len(y)), y.astype(np.intp))
    products = class_probabilities.products(mean, covariance * (method != "laplace"))
    shares = products.sum(2)
    tau = (shares[:, 1:, None] * np.eye(m) - products[:, 1:, 1:]) * part[:, None, None]
    shares[observed] -= 1
    slope = shares[:, 1:] * part[:, None]
    values, vectors = np.linalg.eigh(covariance)
    root = vectors * np.sqrt(np.maximum(values, 0))[:, None]
    leverages, axes = np.linalg.eigh(root.mT @ tau @ root)
    root = root @ axes / np.sqrt(np.maximum(1 - leverages, 1e-8))[:, None]
    spread = root @ root.mT
    moved = mean + (spread @ slope[..., None])[..., 0]
    without, within = (
        np.log(np.maximum(class_probabilities.expected(*moments)[observed], 1e-300))
        for moments in ((moved, spread), (mean, covariance))
    )
    return LeftOut(without, within, leverages[:, -1], slope)
