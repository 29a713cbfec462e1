"""Nodes by a rough evidence, plus what that lacks at the mode: see `steered.py`."""

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.hierarchy.axes import Axes
from fastapprox.glm.hierarchy.components import Components
from fastapprox.glm.hierarchy.ridge import Ridge, Visited
from fastapprox.inference.integration.nodes import Integrand, Node

# In nats for each sd of the hyperparameters. What a tangent leaves of the bias is smaller again, by
# about the sd of a log sd.
_MOST_BIAS = 0.25


class _Debiased:
    """An `Integrand`. ``slopes`` are those of the bias in the log density, along the axes."""

    def __init__(self, rough: Ridge, exact: Node, slopes: Array) -> None:
        self._rough = rough
        self._exact = exact
        self._slopes = slopes
        origin = np.zeros(len(slopes))
        self._own, self._mode = rough.at(origin, rough.at(origin, None)[1])

    def at(self, place: Array, near: Visited | None) -> tuple[Node, Visited]:
        node, visited = self._rough.at(place, near) if near else (self._own, self._mode)
        exact = self._exact
        own = self._own
        bias = exact.log_density - own.log_density + self._slopes @ place
        node = node._replace(
            log_density=node.log_density + bias,
            mean=node.mean + (exact.mean - own.mean),
            covariance=node.covariance + (exact.covariance - own.covariance),
        )
        return node, visited

    def gradient(self, visited: Visited) -> Array:
        return self._rough.gradient(visited) + self._slopes


def cheapest_integrand(components: Components, axes: Axes) -> Integrand:
    """Along these axes, which are all wide: by a rough evidence, if one is near enough."""
    evidence = components.evidence
    if found := evidence.rough_at(components.top):
        rough, top = found
        slopes = (evidence.hyper_gradient(components.top) - rough.hyper_gradient(top)) @ axes.values
        if abs(slopes).max() < _MOST_BIAS:
            return _Debiased(Ridge(components.by(rough, top), axes), components.at_top()[0], slopes)
    return Ridge(components, axes)
