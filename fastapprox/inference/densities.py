"""The log density of an observation, given its mean, and the entropy of classes."""

from collections.abc import Callable

import numpy as np
from scipy.special import betaln, entr, gammaln, xlog1py, xlogy

from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.inference.noise import BINARY, GAMMA, NEGATIVE_BINOMIAL, NORMAL, POISSON, Noise

_BELOW_ONE = 1 - 2.0**-53


def _normal(y: Array, mean: Array, sd: Array) -> Array:
    return -(np.square((y - mean) / sd) + LOG_2PI) / 2 - np.log(sd)


def _gamma(y: Array, mean: Array, shape: Array) -> Array:
    scaled = shape * y / mean
    return xlogy(shape, scaled) - scaled - (gammaln(shape) + np.log(y))


def _poisson(y: Array, mean: Array, _: Array) -> Array:
    return xlogy(y, mean) - mean - gammaln(y + 1)


def _negative_binomial(y: Array, mean: Array, shape: Array) -> Array:
    ways = -betaln(y + 1, shape) - np.log(y + shape)
    return ways + xlogy(y, mean / shape) - (y + shape) * np.log1p(mean / shape)


def _binomial(y: Array, mean: Array, trials: Array) -> Array:
    ways = -betaln(y + 1, trials - y + 1) - np.log1p(trials)
    return ways + xlogy(y, mean) + xlog1py(trials - y, -np.minimum(mean, _BELOW_ONE))


# The third argument is the noise's dispersion, or a binomial's trials.
LOG_DENSITIES: dict[Noise, Callable[[Array, Array, Array], Array]] = {
    NORMAL: _normal,
    GAMMA: _gamma,
    POISSON: _poisson,
    NEGATIVE_BINOMIAL: _negative_binomial,
    BINARY: _binomial,
}


def information_of(probabilities: Array) -> Array:
    """The entropy of the mean less the mean entropy, from probabilities (rows, K, draws)."""
    entropy = entr(probabilities.mean(-1)).sum(1)
    return np.maximum(entropy - entr(probabilities).sum(1).mean(-1), 0)
