"""A start for sweeps at new hyperparameters, predicted from the fits at earlier ones.

Sweeps gain only about a digit each, so a start that is right to second order spares one or two.
A fit's mean and sites are smooth in the hyperparameters, and are interpolated by ordinary kriging.
That discounts fits that are far or rough, and needs no pattern among their places.
"""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.rows import Rows
from fastapprox.glm.fitting.sweeps import mixed_sites
from fastapprox.glm.solvers.solver import Solved

_MEMORY = 6  # fits
_ERROR = 0.1  # of a fit, as a share of its tolerance
_LEAST_ERROR = 1e-6  # which keeps the kriging equations regular
_MISFIT = 0.1  # a further error a unit away, since hyperparameters matter unequally
_ROUGHNESS = 0.01  # the change in a log sd that would move a fit about as far as a rough form does


class _Known(NamedTuple):
    """A fit. Its ``place`` has the hyperparameters, and then the roughness of its form."""

    place: Array
    error: float
    mean: Array
    sites: PerRow


def _correlations(first: Array, second: Array) -> Array:
    """Between two sets of rows, and less 1 to keep digits. They fade over a unit in a log sd."""
    return np.expm1(-np.square(first[:, None] - second).sum(2) / 2)


def _kriging_weights(places: Array, errors: Array, target: Array) -> Array:
    """The last equation makes them sum to 1."""
    count = len(places)
    errors = errors + _MISFIT * np.linalg.norm(places - target, axis=1) ** 3
    equations = np.ones((count + 1, count + 1))
    equations[:count, :count] = _correlations(places, places) + np.diag(errors**2)
    equations[count, count] = 0
    return np.linalg.solve(equations, np.append(_correlations(target[None], places), 1))[:count]


@dataclass(frozen=True)
class Continuation:
    """The last few fits to these rows."""

    rows: Rows
    _fits: deque[_Known] = field(default_factory=lambda: deque(maxlen=_MEMORY))
    _roughness: float = 0.0

    def rougher(self) -> "Continuation":
        """For fits with a cheaper form. They and the exact ones predict each other."""
        return replace(self, _roughness=_ROUGHNESS)

    def _known(self, x: Array, solved: Solved, tol: float) -> _Known:
        error = max(_ERROR * tol, _LEAST_ERROR)
        return _Known(np.append(x, self._roughness), error, solved.fit.mean, solved.warm.sites())

    def add(self, x: Array, solved: Solved, tol: float) -> None:
        """Remember the fit at ``x``, which is within ``tol``."""
        self._fits.append(self._known(x, solved, tol))

    def predicted(self, x: Array, near: Array, solved: Solved, tol: float) -> tuple[Array, PerRow]:
        """The mean and the sites at ``x``. The fit at ``near`` counts even if it is forgotten."""
        mean = solved.fit.mean
        others = [each for each in self._fits if each.mean is not mean]
        own = [each for each in self._fits if each.mean is mean] or [self._known(near, solved, tol)]
        places, errors, means, sites = zip(*others, *own, strict=True)
        weights = _kriging_weights(
            np.array(places), np.array(errors), np.append(x, self._roughness)
        )
        return weights @ means, mixed_sites(self.rows, weights, sites)
