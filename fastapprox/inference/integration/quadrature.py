"""A lattice for one or two axes, and a central composite design for more.

The second is that of Rue, Martino and Chopin (2009), and serves a density that is nearly symmetric.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.inference.integration.nodes import Integrand, Mixture, Node, visit, weighed
from fastapprox.inference.integration.points import DRAWS, ranks, split_normal_quantiles
from fastapprox.inference.integration.spline import spline
from fastapprox.kernels.runtime.jit import frozen

# For one wide axis and for two: the lattice's spacing in sds, and the fall in nats at its edge.
LATTICES = {1: (0.75, 7.0), 2: (1.0, 6.0)}
_MOST_NODES = 400
# A spline rings beside a steep fall, so log densities are floored for it.
_DEEPEST = 4  # times the lattice's fall
_RADIUS = 1.1  # of the composite design's sphere, in units of the root of its dimension
# Columns of a Hadamard matrix that make a fractional factorial of resolution V (Sanchez and
# Sanchez, 2005).
_FACTORIAL = (1, 2, 4, 8, 15, 16, 32, 51, 64, 85, 106, 128)

_Place = tuple[int, ...]  # in a lattice's steps


def _neighbours(place: _Place) -> list[_Place]:
    """The lattice's points that are one step away."""
    return [
        (*place[:axis], place[axis] + step, *place[axis + 1 :])
        for step in (1, -1)
        for axis in range(len(place))
    ]


def lattice(integrand: Integrand, axes: int) -> Mixture:
    """Spread out from the mode until the density has fallen away, whatever its shape."""
    spacing, fall = LATTICES[axes]
    origin = (0,) * axes
    queue: deque[tuple[_Place, Any]] = deque([(origin, None)])
    seen = {origin}
    nodes: dict[_Place, Node] = {}
    top = -math.inf
    while queue and len(nodes) < _MOST_NODES:
        place, near = queue.popleft()
        node, state = visit(integrand, np.array([spacing * steps for steps in place]), near)
        nodes[place] = node
        top = max(top, node.log_density)
        if state is not None and node.log_density > top - fall:
            new = [other for other in _neighbours(place) if other not in seen]
            seen.update(new)
            queue.extend((other, state) for other in new)
    # If the lattice was cut short, what lies beyond is taken to weigh as much as its edge.
    for unvisited, _ in queue:
        for place in nodes.keys() & _neighbours(unvisited):
            nodes[place] = nodes[place]._replace(converged=False)
    logs = np.array([node.log_density for node in nodes.values()]) - top
    places = spacing * np.array(list(nodes))
    draws = _lattice_draws(places, np.maximum(logs, -_DEEPEST * fall), spacing)
    return weighed(list(nodes.values()), places, axes * math.log(spacing), draws)


@cache
def _cells(axes: int) -> tuple[Array, Array]:
    """As columns: the centres of a unit cube's small cells, and each draw's place within a cell."""
    parts = 64 if axes == 1 else 6
    centres = (np.indices([parts] * axes).reshape(axes, -1) + 0.5) / parts - 0.5
    jitter = np.random.default_rng(0).uniform(-0.5, 0.5, (DRAWS, axes)) / parts
    return centres, jitter.T.copy()


def _lattice_draws(places: Array, logs: Array, spacing: float) -> Array:
    """Equally weighted points from the density that is interpolated between a lattice's nodes."""
    axes = places.shape[1]
    cells, jitter = _cells(axes)
    points = (places.T.copy()[:, :, None] + spacing * cells[:, None]).reshape(axes, -1)
    # What is left of the log density once the mode's parabola is taken out is the smoother.
    rest = spline(places, logs + (places**2).sum(1) / 2, points)
    densities = np.exp(np.minimum(rest - (points**2).sum(0) / 2, 1))
    order = np.lexsort(points)
    totals = densities[order].cumsum()
    # Systematic sampling: a cell gets a draw for each of the levels that it spans.
    ends = np.rint(totals * (DRAWS / totals[-1])).astype(np.intp)
    chosen = order.repeat(np.diff(ends, prepend=0))
    return (points.take(chosen, 1) + spacing * jitter).T


@cache
def star(axes: int) -> Array:
    """The unit vectors and their negatives, as rows."""
    return frozen(np.vstack([np.eye(axes), -np.eye(axes)]))


@cache
def _composite_design(axes: int) -> Array:
    """The points on the sphere, as rows."""
    columns = _FACTORIAL[:axes] if axes <= len(_FACTORIAL) else range(1, axes + 1)
    # An entry of Sylvester's Hadamard matrix has a minus for each bit that its two indices share.
    rows = np.arange(2 ** columns[-1].bit_length())
    corners = (-1.0) ** np.bitwise_count(rows[:, None] & np.array(columns))
    return _RADIUS * np.vstack([math.sqrt(axes) * star(axes), corners])


def composite(node_at: Callable[[Array], Node], centre: Node, up: Array, down: Array) -> Mixture:
    """The mode and points on a sphere, whose half axes are stretched by ``up`` and ``down``."""
    axes = len(up)
    points = _composite_design(axes)
    average = (up + down) / 2
    stretches = np.where(points > 0, up, np.where(points < 0, down, average))
    places = np.vstack([points * stretches, np.zeros(axes)])
    nodes = [*map(node_at, places[:-1]), centre]
    # The rule is exact for a standard normal's first two moments, so it weighs the ratio to one.
    share = -2 * math.log(_RADIUS) - math.log(len(points)) + axes * _RADIUS**2 / 2
    middle = math.log(1 - _RADIUS**-2) + np.log(average).sum()
    volumes = np.append(share + np.log(stretches).sum(1), middle) + axes * LOG_2PI / 2
    quantiles = map(split_normal_quantiles, up.tolist(), down.tolist())
    draws = np.array(list(map(np.take, quantiles, ranks(axes, 0))))
    return weighed(nodes, places, volumes, draws.T)
