"""The tail of a learned dispersion's posterior toward more noise, which its draws cut short.

An outlier's density and a small p-value both rest on it. The precision λ is 1 / noise_sd², or the
shape. Its tail is taken to be a gamma distribution's, which it is exactly in least squares.

That holds only where the residuals measure the dispersion. If it trades against a group sd, or adds
little to a count's own variance, it is vague and yet bounded, and no coefficient's sd follows it.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import gammaincinv, gammaln

from fastapprox._types import Array
from fastapprox.inference.record import FitRecord
from fastapprox.results.predictions import estimated_noise
from fastapprox.results.selection import random_levels

SHARE = 1 / 64  # of the posterior that lies in the tail
_POWERS = {"noise_sd": -2.0, "shape": 1.0}  # that take each dispersion to λ
_LOG_SHAPES = -3.0, 30.0
# Of the dispersion, as a share of the residuals'. Levels of two rows give a half.
_LEAST_FREEDOM = 1 / 3


def _residual_freedom(record: FitRecord) -> float:
    """The observations of the whole chain, less the fixed effects."""
    observations = record.kept * getattr(record.predictor, "weight", 0.0) or record.n_obs or 0
    levels = sum(map(len, random_levels(record).values()))
    return observations - (record.distribution.dim - levels)


class NoiseTail(NamedTuple):
    """A gamma distribution for λ, with the posterior's median and the edge of its tail.

    Attributes
    ----------
    name : str
        The dispersion's.
    shape, rate : float
    """

    name: str
    shape: float
    rate: float

    @classmethod
    def of(cls, record: FitRecord) -> "NoiseTail | None":
        """None if the dispersion is given, held at one value, or hardly measured by the rows."""
        from scipy.optimize import brentq

        if freedom := record.predictor.freedom:
            return cls("noise_sd", freedom / 2, freedom / 2 * estimated_noise(record) ** 2)
        name = next((name for name in record.hyper.names if name in _POWERS), None)
        if name is None:
            return None
        draws = record.hyper._draws._points[record.hyper.names.index(name)]
        edge, median = np.quantile(draws ** _POWERS[name], [SHARE, 0.5])

        def excess(log_shape: float) -> float:
            low, middle = gammaincinv(math.exp(log_shape), [SHARE, 0.5])
            return low / middle - edge / median

        if not excess(_LOG_SHAPES[0]) < 0 < excess(_LOG_SHAPES[1]):
            return None
        shape = math.exp(brentq(excess, *_LOG_SHAPES, xtol=1e-6))
        if not 0 < _LEAST_FREEDOM * _residual_freedom(record) <= 2 * shape:
            return None
        return cls(name, shape, gammaincinv(shape, 0.5) / median)

    def quantile(self, share: float) -> float:
        """Of log λ."""
        return math.log(gammaincinv(self.shape, share) / self.rate)

    def holds(self, dispersions: Array) -> Array:
        """Marks those that lie in the tail."""
        return _POWERS[self.name] * np.log(dispersions) < self.quantile(SHARE)

    def dispersions(self, log_precisions: Array) -> Array:
        """On the scale that users see."""
        return np.exp(log_precisions / _POWERS[self.name])

    def log_density(self, log_precisions: Array) -> Array:
        """Of log λ."""
        scaled = log_precisions + math.log(self.rate)
        return self.shape * scaled - np.exp(scaled) - gammaln(self.shape)
