"""Importance sampling at Sobol's points, or Markov chains if too few of those count."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.inference.integration.marginal_chains import bridged_log_integral, sample_places
from fastapprox.inference.integration.nodes import Integrand, Mixture, Node, visit, weighed
from fastapprox.inference.integration.points import DRAWS, resampled, sobol_points
from fastapprox.inference.integration.spline import spline

# A spline rings beside a steep fall, so log weights are floored for it, and its result is capped.
_LEAST_LOG_WEIGHT = -8.0
_MOST_OVERSHOOT = 0.5
# Importance sampling stops at this many sets of points, or once its nodes hold this many values.
_MOST_SETS = 8
_MOST_VALUES = 2**23
_EFFECTIVE_SHARE = 0.4  # of one set's count, at which the points are enough
_LEAST_EFFECTIVE = 50  # draws, with which two standard errors of a mean are 0.3 sd


class _SplitNormal(NamedTuple):
    """Independent axes, each with these sds on its two sides."""

    up: Array
    down: Array

    def points(self, count: int, seed: int) -> Array:
        """Its quantiles at Sobol's points, as rows."""
        from scipy.special import ndtri

        levels = sobol_points(len(self.up), count, seed)
        below = self.down / (self.up + self.down)
        is_below = levels < below
        z = ndtri(np.where(is_below, levels / below, 1 + (levels - below) / (1 - below)) / 2)
        return z * np.where(is_below, self.down, self.up)

    def log_density(self, places: Array) -> Array:
        """At each row."""
        z = places / np.where(places < 0, self.down, self.up)
        return (-(z**2 + LOG_2PI) / 2 - np.log((self.up + self.down) / 2)).sum(1)

    def log_ratios(self, nodes: list[Node], places: Array) -> Array:
        """Of the nodes' densities to its own."""
        return np.array([node.log_density for node in nodes]) - self.log_density(places)


def _most_nodes(node: Node) -> int:
    return _MOST_VALUES // (node.mean.size + node.covariance.size)


def _importance_sampled(node_at: Callable[[Array], Node], proposal: _SplitNormal) -> Mixture:
    """It takes further sets of points while too few are effective, and more would be enough."""
    axes = len(proposal.up)
    count = 128 if axes <= 4 else 256
    enough = _EFFECTIVE_SHARE * count
    nodes: list[Node] = []
    places = np.empty((0, axes))
    for seed in range(_MOST_SETS):
        new_places = proposal.points(count, seed)
        nodes += map(node_at, new_places)
        places = np.vstack([places, new_places])
        logs = proposal.log_ratios(nodes, places)
        logs -= logs.max()
        effective = np.exp(logs).sum() ** 2 / np.exp(2 * logs).sum()
        is_hopeless = effective / len(nodes) * _MOST_SETS * count < enough
        if effective > enough or is_hopeless or len(nodes) > _most_nodes(nodes[0]):
            break

    points = places
    weights = np.exp(logs)
    if len(nodes) == count:
        # The nodes are too few for intervals, so their weights are interpolated to more points.
        points = proposal.points(2 * DRAWS, 0)
        floored = np.maximum(logs, _LEAST_LOG_WEIGHT)
        weights = np.exp(np.minimum(spline(places, floored, points.T.copy()), _MOST_OVERSHOOT))
    draws = resampled(points, weights)
    log_volumes = -proposal.log_density(places) - math.log(len(nodes))
    return weighed(nodes, places, log_volumes, draws)._replace(is_rough=effective < enough)


def _by_chains(integrand: Integrand, mode: Any, proposal: _SplitNormal, rough: Mixture) -> Mixture:
    """Equally weighted nodes, from the state at the mode. ``rough`` is the proposal's sample."""

    def evaluate(place: Array, near: Any) -> tuple[float, Array, Any]:
        node, state = integrand.at(place, near)
        if not node.converged:  # the chain's later fits would start from it, and fail too
            raise FitError("A fit did not converge.")
        return node.log_density, integrand.gradient(state), state

    places, effective = sample_places(evaluate, len(proposal.up), mode)
    count = max(_most_nodes(rough.nodes[0]), 2 * _LEAST_EFFECTIVE)
    places = places[:: math.ceil(len(places) / count)]
    nodes = [visit(integrand, place, mode)[0] for place in places]
    at_proposals = proposal.log_ratios(rough.nodes, rough.places)
    log_integral = bridged_log_integral(at_proposals, proposal.log_ratios(nodes, places))
    weights = np.full(len(nodes), 1 / len(nodes))
    return Mixture(nodes, places, weights, log_integral, places, effective < _LEAST_EFFECTIVE)


def sampled(integrand: Integrand, mode: Any, up: Array, down: Array) -> Mixture:
    """From the state at the mode, and the sds of the half axes."""
    # This covers the tails, and in any number of axes leaves a Gaussian half the points effective.
    width = 1 + 0.9 / math.sqrt(len(up))
    proposal = _SplitNormal(width * up, width * down)
    mixture = _importance_sampled(lambda place: visit(integrand, place, mode)[0], proposal)
    return _by_chains(integrand, mode, proposal, mixture) if mixture.is_rough else mixture
