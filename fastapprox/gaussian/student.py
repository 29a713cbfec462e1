"""The tails of a posterior whose noise sd is estimated from the residuals, as in least squares."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, fdtrc, ndtri, stdtr, stdtrit

from fastapprox._types import Array

_NODES = 2000


class Student(NamedTuple):
    """Says that a distribution stands for a multivariate Student's t.

    Attributes
    ----------
    freedom : float
        The t's degrees of freedom.
    inflation : float
        The distribution's covariance over the t's scale matrix: 1 if its sds are the classical
        standard errors.
    """

    freedom: float
    inflation: float = 1.0

    @classmethod
    def of_draws(cls, freedom: float) -> "Student | None":
        """For draws from the t itself; None if their covariance is infinite."""
        return cls(freedom, freedom / (freedom - 2)) if freedom > 2 else None

    @classmethod
    def of_vi(cls, freedom: float, dim: int) -> "Student":
        """For the Gaussian with the highest ELBO.

        Its squared radii r² satisfy E[(freedom + dim) r² / (freedom + r²)] = dim.
        """
        from scipy.optimize import brentq

        squares = chdtri(dim, (np.arange(_NODES) + 0.5) / _NODES)
        squares *= dim / squares.mean()

        def excess(inflation: float) -> float:
            radii = inflation * squares
            return float(np.mean((freedom + dim) * radii / (freedom + radii))) - dim

        return cls(freedom, brentq(excess, 0.5, 1e12))

    def stretch(self, level: float) -> float:
        """The width of the t's central interval, over that of the Gaussian's."""
        tail = (1 - level) / 2
        return float(stdtrit(self.freedom, tail) / ndtri(tail)) / math.sqrt(self.inflation)

    def widened(self, ends: Array, level: float) -> Array:
        """The t's central intervals, from the Gaussian's on a last axis of 2."""
        middle = ends.mean(axis=-1, keepdims=True)
        return middle + self.stretch(level) * (ends - middle)

    def positive(self, scores: Array) -> Array:
        """The probability of being above zero, for means of so many sds."""
        return stdtr(self.freedom, scores * math.sqrt(self.inflation))

    def pvalue(self, statistic: float, df: int) -> float:
        """The F test's, from Wald's statistic for ``df`` coefficients."""
        return float(fdtrc(df, self.freedom, statistic * self.inflation / df))
