"""The tails of a posterior whose noise sd is estimated from the residuals, as in least squares."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, ndtri, stdtrit

from fastapprox._later import on_use
from fastapprox._types import Array

_NODES = 2000
_NORMAL = 1e9  # degrees of freedom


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

    @property
    def remark(self) -> str:
        """A sentence for the summary."""
        return f"Intervals are Student's t, on {self.freedom:,.6g} degrees of freedom."

    def of_entries(self, positions: Array) -> "Student":
        """The tails of these entries, which are the same."""
        return self

    def mapped(self, weights: Array) -> "Student":
        """Those of the entries' products with each column of ``weights``."""
        return self

    def of_quantities(self, theta: Array, values: Array) -> "Student":
        """Those of quantities that take ``values`` (k, draws) at centred draws ``theta``."""
        return self

    def entry_freedoms(self, positions: Array) -> Array:
        """The degrees of freedom of each of these entries."""
        return np.full(len(positions), self.freedom)

    def widened(self, ends: Array, level: float) -> Array:
        """The t's central intervals, from the Gaussian's on a last axis of 2."""
        return _widened(ends, level, self.freedom, self.inflation)


def _widened(ends: Array, level: float, freedom: Array | float, inflation: float) -> Array:
    tail = (1 - level) / 2
    stretch = stdtrit(freedom, tail) / ndtri(tail) / math.sqrt(inflation)
    middle = ends.mean(axis=-1, keepdims=True)
    return middle + np.expand_dims(stretch, -1) * (ends - middle)


@dataclass(frozen=True, eq=False)
class Satterthwaite:
    """Says that each combination of a mixed model's fixed effects has a t of its own.

    Its estimated variance v is taken to be a scaled χ², whose degrees of freedom are 2 v² / var(v).
    The variance of v follows from that of the hyperparameters, by the delta method.

    Attributes
    ----------
    moments : ndarray of shape (1 + hyperparameters, fixed, fixed)
        The centred fixed effects' covariance, then its change for one standard error along each of
        the hyperparameters' uncorrelated directions.
    loadings : ndarray of shape (fixed, k)
        The first k entries as combinations of those. Later ones, and columns of zeros, are normal.
    """

    inflation = 1.0

    moments: on_use[Array] = on_use()
    loadings: on_use[Array] = on_use()

    @property
    def remark(self) -> str:
        """A sentence for the summary."""
        freedoms = self.entry_freedoms(np.arange(self.loadings.shape[1]))
        low, high = (f"{each:,.1f}" for each in (freedoms.min(), freedoms.max()))
        span = low if low == high else f"{low} to {high}"
        return f"The fixed effects' intervals are Student's t, on {span} degrees of freedom."

    def _loadings_of(self, positions: Array) -> Array:
        fixed = positions < self.loadings.shape[1]
        return self.loadings[:, np.where(fixed, positions, 0)] * fixed

    def of_entries(self, positions: Array) -> "Satterthwaite":
        """The tails of these entries."""
        return Satterthwaite(self.moments, self._loadings_of(positions))

    def mapped(self, weights: Array) -> "Satterthwaite":
        """Those of the entries' products with each column of ``weights``."""
        fixed = np.zeros(len(weights), bool)
        fixed[: self.loadings.shape[1]] = self.loadings.any(0)
        loadings = self.loadings @ weights[: self.loadings.shape[1]]
        return Satterthwaite(self.moments, loadings * ~weights[~fixed].any(0))

    def of_quantities(self, theta: Array, values: Array) -> "Satterthwaite":
        """Those of quantities that take ``values`` (k, draws) at centred draws ``theta``.

        A regression on the fixed effects finds the combinations, and which quantities are such.
        """
        fixed = theta[: len(self.loadings)]
        fixed = (fixed - fixed.mean(1, keepdims=True)).T
        sds = fixed.std(0)
        values = (values - values.mean(1, keepdims=True)).T
        loadings = np.linalg.lstsq(fixed / sds, values)[0] / sds[:, None]
        is_linear = (values - fixed @ loadings).std(0) < 0.01 * values.std(0)
        return Satterthwaite(self.moments, loadings * is_linear)

    def entry_freedoms(self, positions: Array) -> Array:
        """The degrees of freedom of each of these entries."""
        freedoms = np.full(len(positions), _NORMAL)
        fixed = np.flatnonzero(positions < self.loadings.shape[1])
        loadings = self.loadings[:, positions[fixed]]
        forms = np.einsum("kfj,fj->kj", self.moments @ loadings, loadings)
        varies = np.square(forms[1:]).sum(0)
        known = varies > 0
        freedoms[fixed[known]] = np.clip(2 * forms[0, known] ** 2 / varies[known], 1, _NORMAL)
        return freedoms

    def widened(self, ends: Array, level: float) -> Array:
        """The same intervals: of a quantity that is not given as a combination, no t is known."""
        return ends


Tails = Student | Satterthwaite


def entry_intervals(tails: Tails | None, positions: Array, ends: Array, level: float) -> Array:
    """These entries' central intervals, from the Gaussian's."""
    if tails is None:
        return ends
    return _widened(ends, level, tails.entry_freedoms(positions), tails.inflation)


def joint_freedom(freedoms: Array) -> float:
    """The F test's denominator degrees of freedom, from those of uncorrelated combinations.

    It matches the mean of the sum of their squared t statistics, which is Σ ν / (ν - 2).
    """
    if freedoms.min() <= 2 or freedoms.min() == freedoms.max():
        return float(freedoms.min())
    return 2 + len(freedoms) / float(np.sum(1 / (freedoms - 2)))
