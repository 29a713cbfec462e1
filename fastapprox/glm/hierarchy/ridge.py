"""The hyperparameters' density along the wide axes, with the narrow ones integrated out.

Data often determine a sum of variances far better than its parts: where most levels have one row,
or two factors nearly coincide. In log sds the density is then a thin, curved ridge, which a
straight axis soon leaves. So at each place on the wide axes the narrow ones are moved to their own
mode, and integrated by Laplace's method there.
"""

import math
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.hierarchy.axes import Axes
from fastapprox.glm.hierarchy.components import Components
from fastapprox.inference.integration.nodes import Node
from fastapprox.kernels.hyper.ascent import Trial
from fastapprox.priors.hyperparameters import log_hyperprior

_MOST_STEPS = 12
_LOOSER = 3  # than the central fit, since the errors of many nodes average out
_NEAR = 1.0  # sds, within which Newton's step is taken with no further fit
_LONGEST_STEP = 0.5  # in a log sd
_LEAST_CURVATURE = 1e-3  # of that at the mode


class Visited(NamedTuple):
    """A fit on the ridge.

    Attributes
    ----------
    place : ndarray
        In sds along the wide axes.
    node : Node
    trial : Trial
    spread : ndarray
        The narrow axes' covariance there, which is the identity at the mode.
    """

    place: Array
    node: Node
    trial: Trial
    spread: Array


class Ridge:
    """An `Integrand`. Each node's ``offset`` is from the straight axes."""

    def __init__(self, components: Components, axes: Axes) -> None:
        self._components = components
        self._evidence = evidence = components.evidence
        self._top = evidence.hyperparameters_in(components.peak.x)
        count = axes.narrow_count
        self._wide = axes.values[:, count:]
        self._wide_means = axes.means[:, count:]
        # A hyperparameter with a flat prior stays at its mode.
        followed = ~axes.values[~evidence.table.has_prior, :count].any(0)
        self._narrow = axes.values[:, :count][:, followed]
        self._narrow_means = axes.means[:, :count][:, followed]
        node, trial = components.at_top()
        node = node._replace(offset=np.zeros(len(self._top)))
        count = self._narrow.shape[1]
        self._mode = Visited(np.zeros(axes.wide_count), node, trial, np.eye(count))
        self._slopes_at_mode = self._baseline() if count else np.empty(0)

    def at(self, place: Array, near: Visited | None) -> tuple[Node, Visited]:
        """The node at this place, from a neighbour's fit. With no neighbour it is the mode's."""
        if near is None:
            return self._mode.node, self._mode
        guess = near.node.mean
        if abs(near.place).max() < 2:  # further out, the mean's rates at the mode no longer hold
            guess = guess + self._wide_means @ (place - near.place)
        here = self._fit(place, near.node.offset, guess, near)
        if self._narrow.size:
            here = self._climbed(here)
        return here.node, here

    def gradient(self, visited: Visited) -> Array:
        """That of the log density along the wide axes."""
        return self._gradient(visited) @ self._wide

    def _baseline(self) -> Array:
        """The slopes along the narrow axes at the mode, which would be zero but for its error.

        The mode's trial lies a little way off, along axes that have unit curvature.
        """
        gap = self._evidence.hyperparameters_in(self._mode.trial.x) - self._top
        in_sds = np.linalg.lstsq(np.hstack([self._narrow, self._wide]), gap)[0]
        return self._gradient(self._mode) @ self._narrow + in_sds[: self._narrow.shape[1]]

    def _fit(self, place: Array, offset: Array, guess: Array, near: Visited) -> Visited:
        values = self._top + self._wide @ place + offset
        components = self._components
        node, trial = components.at(values, guess, near.trial, _LOOSER * components.tol)
        return Visited(place, node._replace(offset=offset), trial, near.spread)

    def _gradient(self, visited: Visited) -> Array:
        """In θ. Past a limit, only the hyperprior still changes."""
        table = self._evidence.table
        gradient = self._evidence.hyper_gradient(visited.trial) + self._components.correction_slopes
        values = self._top + self._wide @ visited.place + visited.node.offset
        is_past = (values < table.low) | (values > table.high)
        if is_past.any():
            return np.where(is_past, log_hyperprior(table, values)[1], gradient)
        return gradient

    def _slopes(self, visited: Visited) -> Array:
        """Of the log density along the narrow axes."""
        return self._gradient(visited) @ self._narrow - self._slopes_at_mode

    def _moved(self, here: Visited, step: Array) -> Visited:
        """The fit after this step along the narrow axes."""
        offset = here.node.offset + self._narrow @ step
        return self._fit(here.place, offset, here.node.mean, here)

    def _spread(self, here: Visited, slopes: Array) -> Array:
        """Minus the inverse Hessian along the narrow axes, by differences of the ``slopes``."""
        steps = np.eye(len(slopes))
        hessian = np.array([slopes - self._slopes(self._moved(here, step)) for step in steps])
        curvatures, turn = np.linalg.eigh((hessian + hessian.T) / 2)
        return turn / np.maximum(curvatures, _LEAST_CURVATURE) @ turn.T

    def _climbed(self, here: Visited) -> Visited:
        """At the mode along the narrow axes, by Newton's method, and with their volume.

        Where the ridge is straight no step is needed, and the neighbour's covariance still holds.
        """
        slopes = self._slopes(here)
        for _ in range(_MOST_STEPS):
            step = here.spread @ slopes
            if slopes @ step < _NEAR**2:
                break
            step /= max(1.0, abs(self._narrow @ step).max() / _LONGEST_STEP)
            here = self._moved(here, step)
            slopes = self._slopes(here)
            here = here._replace(spread=self._spread(here, slopes))
        else:
            return here._replace(node=here.node._replace(converged=False))
        node = here.node
        log_volume = math.log(np.linalg.det(here.spread)) / 2
        node = node._replace(
            log_density=node.log_density + slopes @ step / 2 + log_volume,
            mean=node.mean + self._narrow_means @ step,
            offset=node.offset + self._narrow @ step,
        )
        return here._replace(node=node)
