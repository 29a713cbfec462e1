"""Integration of a Gaussian posterior over its hyperparameters.

Each principal axis of the hyperparameters' posterior is either narrow or wide. Along a narrow one
the coefficients' mean is linear and the density Gaussian. One or two wide axes take a lattice. More
take a central composite design (Rue, Martino and Chopin, 2009) if the density is nearly symmetric,
and otherwise importance sampling at Sobol's points, or Markov chains if too few of those count.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.inference.marginal_chains import bridged_log_integral, sample_places
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.splines import add_cubed_distances

WIDE = 0.1  # an axis is wide if the unconstrained hyperparameters have a larger sd along it
_DRAWS = 4096
_LEVELS = (np.arange(_DRAWS) + 0.5) / _DRAWS  # the draws are the quantiles at these
# For one wide axis and for two: the lattice's spacing in sds, and the fall in nats at its edge.
_LATTICES = {1: (0.75, 7.0), 2: (1.0, 6.0)}
_MOST_NODES = 400
# A spline rings beside a steep fall, so log densities are floored for it, and its result is capped.
_DEEPEST = 4  # times the lattice's fall
_LEAST_LOG_WEIGHT = -8.0
_MOST_OVERSHOOT = 0.5
_FALLS = 0.25, 50.0  # over two sds of a half axis, which hold its width within 0.2 and 2.8 sds
_RADIUS = 1.1  # of the composite design's sphere, in units of the root of its dimension
# Columns of a Hadamard matrix that make a fractional factorial of resolution V (Sanchez and
# Sanchez, 2005).
_FACTORIAL = (1, 2, 4, 8, 15, 16, 32, 51, 64, 85, 106, 128)
# The composite design leaves out how one axis bends another. On real tables that moved means by
# 0.1 sd or more once the axes' two sides differed in width by this many sds, as a length.
_MOST_ASYMMETRY = 0.3
# Importance sampling stops at this many sets of points, or once its nodes hold this many values.
_MOST_SETS = 8
_MOST_VALUES = 2**23
_EFFECTIVE_SHARE = 0.4  # of one set's count, at which the points are enough
_LEAST_EFFECTIVE = 50  # draws, with which two standard errors of a mean are 0.3 sd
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
    """

    nodes: list[Node]
    places: Array
    weights: Array
    log_integral: float
    draws: Array
    is_rough: bool = False

    def offsets(self) -> Array:
        """The nodes' offsets, interpolated to the draws, as rows."""
        offsets = np.array([node.offset for node in self.nodes])
        if np.array_equal(self.draws, self.places):  # the nodes of chains are the draws
            return offsets
        points = self.draws.T.copy()
        interpolated = np.zeros((offsets.shape[1], len(self.draws)))
        for k in np.flatnonzero(abs(offsets).max(0) > _LEAST_OFFSET):
            interpolated[k] = _spline(self.places, offsets[:, k], points)
        return interpolated.T


class Integrand(Protocol):
    """The posterior as a function of the place on the wide axes, in sds along each."""

    def at(self, place: Array, near: Any) -> tuple[Node, Any]:
        """The node, and the state of its fit. ``near`` is a neighbour's, or None at the mode."""

    def gradient(self, state: Any) -> Array:
        """That of the log density, at the place of this state."""


_Place = tuple[int, ...]  # in a lattice's steps


@cache
def _half_normal() -> tuple[Array, Array]:
    """A grid from far out down to 0, and the chance that a standard normal's size exceeds each."""
    sizes = np.linspace(5.0, 0.0, 1001)
    return sizes, np.array(list(map(math.erfc, (sizes / math.sqrt(2)).tolist())))


def _split_normal_quantiles(up: float, down: float) -> Array:
    """Of the density whose two sides are Gaussian with these sds, to about 1e-5 of those."""
    sizes, tails = _half_normal()
    below = down / (up + down)
    grid = np.concatenate([-down * sizes, up * sizes[-2::-1]])
    levels = np.concatenate([below * tails, 1 - (1 - below) * tails[-2::-1]])
    return np.interp(_LEVELS, levels, grid)


@cache
def _ranks(axes: int, seed: int) -> Array:
    """A Latin hypercube: for each axis, a fixed shuffle of the draws."""
    return np.random.default_rng(seed).permuted(np.tile(np.arange(_DRAWS), (axes, 1)), axis=1)


@cache
def normal_points(axes: int, seed: int = 0) -> Array:
    """Fixed standard normal points, of shape (draws, axes), stratified on each axis."""
    return frozen(_split_normal_quantiles(1.0, 1.0)[_ranks(axes, seed)].T)


def _mixture(nodes: list[Node], places: Array, log_volumes: Array | float, draws: Array) -> Mixture:
    logs = np.array([node.log_density for node in nodes]) + log_volumes
    top = logs.max()
    weights = np.exp(logs - top)
    total = weights.sum()
    return Mixture(nodes, places, weights / total, top + math.log(total), draws)


def _visit(integrand: Integrand, place: Array, near: Any) -> tuple[Node, Any]:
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


def _neighbours(place: _Place) -> list[_Place]:
    """The lattice's points that are one step away."""
    return [
        (*place[:axis], place[axis] + step, *place[axis + 1 :])
        for step in (1, -1)
        for axis in range(len(place))
    ]


def _lattice(integrand: Integrand, axes: int) -> Mixture:
    """Spread out from the mode until the density has fallen away, whatever its shape."""
    spacing, fall = _LATTICES[axes]
    origin = (0,) * axes
    queue: deque[tuple[_Place, Any]] = deque([(origin, None)])
    seen = {origin}
    nodes: dict[_Place, Node] = {}
    top = -math.inf
    while queue and len(nodes) < _MOST_NODES:
        place, near = queue.popleft()
        node, state = _visit(integrand, np.array([spacing * steps for steps in place]), near)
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
    return _mixture(list(nodes.values()), places, axes * math.log(spacing), draws)


def _spline(places: Array, values: Array, points: Array) -> Array:
    """The cubic polyharmonic spline through values at the rows of ``places``, at columns of points.

    It is a plane plus Σ cⱼ |x - xⱼ|³, where c is orthogonal to all planes. On one axis that is the
    natural cubic spline.
    """
    count, axes = places.shape
    squares = sum((along[:, None] - along) ** 2 for along in places.T)
    system = np.zeros((count + 1 + axes, count + 1 + axes))
    system[:count, :count] = squares * np.sqrt(squares)
    system[count, :count] = 1.0
    system[count + 1 :, :count] = places.T
    system[:count, count:] = system[count:, :count].T
    solution = np.linalg.solve(system, np.concatenate([values, np.zeros(1 + axes)]))
    out = solution[count] + solution[count + 1 :] @ points
    add_cubed_distances(places, solution[:count], points, out)
    return out


@cache
def _cells(axes: int) -> tuple[Array, Array]:
    """As columns: the centres of a unit cube's small cells, and each draw's place within a cell."""
    parts = 64 if axes == 1 else 6
    centres = (np.indices([parts] * axes).reshape(axes, -1) + 0.5) / parts - 0.5
    jitter = np.random.default_rng(0).uniform(-0.5, 0.5, (_DRAWS, axes)) / parts
    return centres, jitter.T.copy()


def _lattice_draws(places: Array, logs: Array, spacing: float) -> Array:
    """Equally weighted points from the density that is interpolated between a lattice's nodes."""
    axes = places.shape[1]
    cells, jitter = _cells(axes)
    points = (places.T.copy()[:, :, None] + spacing * cells[:, None]).reshape(axes, -1)
    # What is left of the log density once the mode's parabola is taken out is the smoother.
    rest = _spline(places, logs + (places**2).sum(1) / 2, points)
    densities = np.exp(np.minimum(rest - (points**2).sum(0) / 2, 1))
    order = np.lexsort(points)
    totals = densities[order].cumsum()
    # Systematic sampling: a cell gets a draw for each of the levels that it spans.
    ends = np.rint(totals * (_DRAWS / totals[-1])).astype(np.intp)
    chosen = order.repeat(np.diff(ends, prepend=0))
    return (points.take(chosen, 1) + spacing * jitter).T


@cache
def _star(axes: int) -> Array:
    """The unit vectors and their negatives, as rows."""
    return frozen(np.vstack([np.eye(axes), -np.eye(axes)]))


@cache
def _composite_design(axes: int) -> Array:
    """The points on the sphere, as rows."""
    columns = _FACTORIAL[:axes] if axes <= len(_FACTORIAL) else range(1, axes + 1)
    # An entry of Sylvester's Hadamard matrix has a minus for each bit that its two indices share.
    rows = np.arange(2 ** columns[-1].bit_length())
    corners = (-1.0) ** np.bitwise_count(rows[:, None] & np.array(columns))
    return _RADIUS * np.vstack([math.sqrt(axes) * _star(axes), corners])


def _composite(node_at: Callable[[Array], Node], centre: Node, up: Array, down: Array) -> Mixture:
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
    quantiles = map(_split_normal_quantiles, up.tolist(), down.tolist())
    draws = np.array(list(map(np.take, quantiles, _ranks(axes, 0))))
    return _mixture(nodes, places, volumes, draws.T)


@cache
def _sobol_points(axes: int, count: int, seed: int) -> Array:
    """As rows, with one amid each of ``count`` slices of every axis."""
    from scipy.stats import qmc

    return frozen((np.floor(qmc.Sobol(axes, seed=seed).random(count) * count) + 0.5) / count)


class _SplitNormal(NamedTuple):
    """Independent axes, each with these sds on its two sides."""

    up: Array
    down: Array

    def points(self, count: int, seed: int) -> Array:
        """Its quantiles at Sobol's points, as rows."""
        from scipy.special import ndtri

        levels = _sobol_points(len(self.up), count, seed)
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
        points = proposal.points(2 * _DRAWS, 0)
        floored = np.maximum(logs, _LEAST_LOG_WEIGHT)
        weights = np.exp(np.minimum(_spline(places, floored, points.T.copy()), _MOST_OVERSHOOT))
    totals = weights.cumsum()
    draws = points[totals.searchsorted(_LEVELS * totals[-1])]
    log_volumes = -proposal.log_density(places) - math.log(len(nodes))
    return _mixture(nodes, places, log_volumes, draws)._replace(is_rough=effective < enough)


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
    nodes = [_visit(integrand, place, mode)[0] for place in places]
    at_proposals = proposal.log_ratios(rough.nodes, rough.places)
    log_integral = bridged_log_integral(at_proposals, proposal.log_ratios(nodes, places))
    weights = np.full(len(nodes), 1 / len(nodes))
    return Mixture(nodes, places, weights, log_integral, places, effective < _LEAST_EFFECTIVE)


def integrate(integrand: Integrand, axes: int) -> Mixture:
    """Nodes and weights over this many wide axes."""
    if axes in _LATTICES:
        return _lattice(integrand, axes)
    centre, mode = integrand.at(np.zeros(axes), None)

    def from_mode(place: Array) -> Node:
        return _visit(integrand, place, mode)[0]

    # Each half axis has the sd of the Gaussian that falls as far as the density does in two steps.
    falls = [centre.log_density - from_mode(end).log_density for end in 2 * _star(axes)]
    up, down = np.sqrt(2 / np.clip(falls, *_FALLS)).reshape(2, axes)
    if np.linalg.norm(up - down) < _MOST_ASYMMETRY:
        return _composite(from_mode, centre, up, down)
    # This covers the tails, and in any number of axes leaves a Gaussian half the points effective.
    width = 1 + 0.9 / math.sqrt(axes)
    proposal = _SplitNormal(width * up, width * down)
    sampled = _importance_sampled(from_mode, proposal)
    return _by_chains(integrand, mode, proposal, sampled) if sampled.is_rough else sampled
