"""Integration of a Gaussian posterior over its hyperparameters.

Each principal axis of the hyperparameters' posterior is either narrow or wide. Along a narrow one
the coefficients' mean is linear and the density Gaussian. One or two wide axes take a lattice, and
more a central composite design (Rue, Martino and Chopin, 2009).
"""

import math
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import hadamard

from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.kernels.runtime.jit import frozen

WIDE = 0.1  # an axis is wide if the unconstrained hyperparameters have a larger sd along it
_DRAWS = 4096
# For one wide axis and for two: the lattice's spacing in sds, and the fall in nats at its edge.
_LATTICES = {1: (0.75, 7.0), 2: (1.0, 6.0)}
_MOST_NODES = 400
_RADIUS = 1.1  # of the composite design's sphere, in units of the root of its dimension
# Columns of a Hadamard matrix that make a fractional factorial of resolution V (Sanchez and
# Sanchez, 2005).
_FACTORIAL = (1, 2, 4, 8, 15, 16, 32, 51, 64, 85, 106, 128)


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
    """

    log_density: float
    mean: Array
    covariance: Array
    converged: bool
    inclusion: Array | None = None


class Mixture(NamedTuple):
    """Weighted nodes.

    Attributes
    ----------
    nodes : list of Node
    weights : ndarray
        They sum to 1.
    log_integral : float
    draws : ndarray of shape (draws, axes)
        From the hyperparameters' posterior, in sds along the axes.
    """

    nodes: list[Node]
    weights: Array
    log_integral: float
    draws: Array


# From a position, in sds along the wide axes, and the state of a neighbour; gives its own state.
NodeAt = Callable[[Array, Any], tuple[Node, Any]]


@cache
def normal_points(axes: int, seed: int = 0) -> Array:
    """Fixed standard normal points, of shape (draws, axes), stratified on each axis."""
    from scipy.special import ndtri

    quantiles = ndtri((np.arange(_DRAWS) + 0.5) / _DRAWS)
    return frozen(np.random.default_rng(seed).permuted(np.tile(quantiles, (axes, 1)), axis=1).T)


def _mixture(nodes: list[Node], log_volumes: Any, draws: Array) -> Mixture:
    logs = np.array([node.log_density for node in nodes]) + log_volumes
    weights = np.exp(logs - logs.max())
    return Mixture(nodes, weights / weights.sum(), logs.max() + math.log(weights.sum()), draws)


def _lattice(node_at: NodeAt, axes: int) -> Mixture:
    """Spread out from the mode until the density has fallen away, whatever its shape."""
    spacing, fall = _LATTICES[axes]
    queue: deque[tuple[tuple[int, ...], Any]] = deque([((0,) * axes, None)])
    seen, nodes, top = {queue[0][0]}, dict[tuple[int, ...], Node](), -np.inf
    while queue and len(nodes) < _MOST_NODES:
        place, near = queue.popleft()
        nodes[place], state = node_at(spacing * np.array(place), near)
        top = max(top, nodes[place].log_density)
        if nodes[place].log_density > top - fall:
            steps = np.vstack([np.eye(axes, dtype=int), -np.eye(axes, dtype=int)])
            new = [step for step in map(tuple, (steps + place).tolist()) if step not in seen]
            seen.update(new)
            queue.extend((step, state) for step in new)
    logs = np.array([node.log_density for node in nodes.values()]) - top
    draws = _interpolated(spacing * np.array(list(nodes)), np.maximum(logs, -4 * fall), spacing)
    return _mixture(list(nodes.values()), axes * math.log(spacing), draws)


def _interpolated(places: Array, logs: Array, spacing: float) -> Array:
    """Equally weighted points from the density that is interpolated between a lattice's nodes."""
    from scipy.interpolate import RBFInterpolator

    axes = places.shape[1]
    parts = 64 if axes == 1 else 6
    within = (np.indices([parts] * axes).reshape(axes, -1).T + 0.5) / parts - 0.5
    points = (places[:, None] + spacing * within).reshape(-1, axes)
    # What is left of the log density once the mode's parabola is taken out is the smoother.
    rest = RBFInterpolator(places, logs + (places**2).sum(1) / 2, kernel="cubic")(points)
    order = np.lexsort(points.T)
    totals = np.cumsum(np.exp(np.minimum(rest - (points**2).sum(1) / 2, 1))[order])
    chosen = points[order[np.searchsorted(totals / totals[-1], (np.arange(_DRAWS) + 0.5) / _DRAWS)]]
    return chosen + np.random.default_rng(0).uniform(-0.5, 0.5, chosen.shape) * spacing / parts


def _composite(node_at: NodeAt, axes: int) -> Mixture:
    """The mode and points on a sphere, with each half axis stretched to suit the density."""
    centre, state = node_at(np.zeros(axes), None)
    star = np.vstack([np.eye(axes), -np.eye(axes)])
    falls = [centre.log_density - node_at(2 * end, state)[0].log_density for end in star]
    up, down = np.sqrt(2 / np.clip(falls, 0.25, 50)).reshape(2, axes)
    columns = _FACTORIAL[:axes] if axes <= len(_FACTORIAL) else range(1, axes + 1)
    corners = hadamard(2 ** columns[-1].bit_length())[:, columns]
    points = _RADIUS * np.vstack([math.sqrt(axes) * star, corners])
    stretches = np.where(points > 0, up, np.where(points < 0, down, (up + down) / 2))
    nodes = [node_at(place, state)[0] for place in points * stretches]
    # The rule is exact for a standard normal's first two moments, so it weighs the ratio to one.
    share = -2 * math.log(_RADIUS) - math.log(len(points)) + axes * _RADIUS**2 / 2
    middle = math.log(1 - _RADIUS**-2) + np.log((up + down) / 2).sum()
    volumes = np.append(share + np.log(stretches).sum(1), middle) + axes * LOG_2PI / 2
    return _mixture([*nodes, centre], volumes, _split_normal(up, down))


def _split_normal(up: Array, down: Array) -> Array:
    """Points from independent densities whose two sides are Gaussian with these sds."""
    from scipy.special import ndtr, ndtri

    levels, below = ndtr(normal_points(len(up))), down / (up + down)
    lower = down * ndtri(np.minimum(levels / below, 1) / 2)
    return lower - up * ndtri(np.minimum((1 - levels) / (1 - below), 1) / 2)


def integrate(node_at: NodeAt, axes: int) -> Mixture:
    """Nodes and weights over this many wide axes."""
    return (_lattice if axes in _LATTICES else _composite)(node_at, axes)
