"""What every rule integrates, and what it returns."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.inference.integration.spline import spline

WIDE = 0.1  # an axis is wide if the unconstrained hyperparameters have a larger sd along it
_TAIL = 3.0  # sds from the mode
_LEAST_OFFSET = 1e-3  # in an unconstrained hyperparameter, that is worth interpolating


class Node(NamedTuple):
    """The posterior given the hyperparameters.

    Attributes
    ----------
    log_density : float
        Of those hyperparameters, not normalised.
    mean : ndarray
    covariance : ndarray
        Of the few coefficients whose mixed covariance is to be exact.
    converged : bool
    inclusion : ndarray or None
    offset : ndarray
        How far the hyperparameters are from the straight axes, if they follow a curved ridge.
    """

    log_density: float
    mean: Array
    covariance: Array
    converged: bool
    inclusion: Array | None = None
    offset: Array = np.zeros(1)


class Mixture(NamedTuple):
    """Weighted nodes.

    Attributes
    ----------
    nodes : list of Node
    places : ndarray of shape (nodes, axes)
        In sds along the axes.
    weights : ndarray
        They sum to 1.
    log_integral : float
    draws : ndarray of shape (draws, axes)
        From the hyperparameters' posterior, in the same units.
    is_rough : bool
        Whether the nodes are worth only a few independent draws.
    deviations : ndarray or None
        Rows that take the nodes' centred means to a root of the means' covariance, if the roots of
        the weights do not.
    """

    nodes: list[Node]
    places: Array
    weights: Array
    log_integral: float
    draws: Array
    is_rough: bool = False
    deviations: Array | None = None

    def offsets(self) -> Array:
        """The nodes' offsets, interpolated to the draws, as rows."""
        offsets = np.array([node.offset for node in self.nodes])
        if np.array_equal(self.draws, self.places):  # the nodes of chains are the draws
            return offsets
        points = self.draws.T.copy()
        interpolated = np.zeros((offsets.shape[1], len(self.draws)))
        for k in np.flatnonzero(abs(offsets).max(0) > _LEAST_OFFSET):
            interpolated[k] = spline(self.places, offsets[:, k], points)
        return interpolated.T


class Integrand(Protocol):
    """The posterior as a function of the place on the wide axes, in sds along each."""

    def at(self, place: Array, near: Any) -> tuple[Node, Any]:
        """The node, and the state of its fit. ``near`` is a neighbour's, or None at the mode."""

    def gradient(self, state: Any) -> Array:
        """That of the log density, at the place of this state."""


def weighed(nodes: list[Node], places: Array, log_volumes: Array | float, draws: Array) -> Mixture:
    """The mixture in which each node stands for a volume."""
    logs = np.array([node.log_density for node in nodes]) + log_volumes
    top = logs.max()
    weights = np.exp(logs - top)
    total = weights.sum()
    return Mixture(nodes, places, weights / total, top + math.log(total), draws)


def visit(integrand: Integrand, place: Array, near: Any) -> tuple[Node, Any]:
    """`Integrand.at`, but with no state where a fit fails in a tail.

    A Gaussian's density then stands in, which counts against convergence if it has any weight.
    """
    try:
        return integrand.at(place, near)
    except FitError:
        if place @ place < _TAIL**2:
            raise
    centre = integrand.at(np.zeros(len(place)), None)[0]
    log_density = centre.log_density - place @ place / 2
    return centre._replace(log_density=log_density, converged=False), None
