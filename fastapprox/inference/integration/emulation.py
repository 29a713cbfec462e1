"""Integration of an emulator: a model of the log density, trained on a few fits.

Each fit gives a value and a whole gradient, so a few for each axis will do where sampling takes
hundreds. The emulator is sampled in their place. New fits are made where it puts the mass, and it
is trusted only once it has predicted such a batch. The fits are then weighted to match its draws.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr

from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.inference.integration.kriging import Kriging
from fastapprox.inference.integration.nodes import Integrand, Mixture, Node
from fastapprox.inference.integration.points import (
    DRAWS,
    normal_points,
    quantiles,
    resampled,
    sobol_points,
)
from fastapprox.kernels.runtime.jit import frozen

_MOST_AXES = 24  # with more, too few of the emulator's draws are effective
_LEAST_BATCH = 8
_MOST_TESTS = 4
# An error of this sd in the log density moves no mean by more than as many posterior sds. The batch
# that passes is then learned too, which leaves less.
_MOST_ERROR = 0.1
_VALUE_ERROR = 0.005  # of a fit, as a share of the process's sd, which is thus about 4 nats
_SLOPE_ERROR = 0.0125
_RANGE = 5.0  # posterior sds, over which the process's correlation fades
_STEP = 1e-5  # of differences, in sds
_SCOUTS = 1024  # points that adapt the proposal, or that show where the mass is
_LOGISTIC_SCALE = 0.65  # for an sd of 1.18
_FINAL_POINTS = 2**14
_LEAST_EFFECTIVE = 500
_NODES_PER_VARIANCE = 1500  # of a log sd among the trends: 25 for 30 levels, and 75 for 10
_NODE_STEP = 16
_MOST_NODES = 128
_MISMATCH = 0.03  # the error in a moment, in its sds, that costs as much as unequal weights do


class Shape(NamedTuple):
    """What is known of the integrand without a fit. Each has a row for each place.

    Attributes
    ----------
    known : ndarray
        A part of the log density.
    coordinates : ndarray
        One for each axis. The rest of the log density, and a node's moments, are smooth in these.
    trends : ndarray
        That rest is nearly linear in the coordinates and these.
    moments : ndarray
        A node's moments are nearly linear in the coordinates and these.
    """

    known: Array
    coordinates: Array
    trends: Array
    moments: Array


ShapeAt = Callable[[Array], Shape]


def _whitened(rows: Array, sample: Array, weights: Array | None = None) -> Array:
    """In coordinates where the sample has zero mean and unit covariance."""
    root = np.linalg.cholesky(np.cov(sample.T, aweights=weights))
    return (rows - np.average(sample, 0, weights)) @ np.linalg.inv(root).T


class _Emulator:
    """The log density, from nodes at these places. ``scouts`` show where the mass may be."""

    def __init__(self, shape_at: ShapeAt, places: Array, readings: Array, scouts: Array) -> None:
        self._shape_at = shape_at
        self._scouts = shape_at(scouts).coordinates
        nodes, axes = places.shape
        steps = _STEP * np.eye(1 + axes, axes, -1)

        def value_and_slopes(values: Array) -> Array:
            values = values.reshape(nodes, 1 + axes, *values.shape[1:])
            return np.concatenate([values[:, :1], (values[:, 1:] - values[:, :1]) / _STEP], 1)

        beside = (places[:, None] + steps).reshape(-1, axes)
        known, points, trends = map(value_and_slopes, self._features(beside))
        errors = np.append(_VALUE_ERROR, np.full(axes, _SLOPE_ERROR))
        self._kriging = Kriging(points, trends, readings - known, errors)

    def _features(self, places: Array) -> tuple[Array, Array, Array]:
        shape = self._shape_at(places)
        points = _whitened(shape.coordinates, self._scouts) / _RANGE
        return shape.known, points, np.c_[np.ones(len(places)), points, shape.trends]

    def __call__(self, places: Array) -> Array:
        known, points, trends = self._features(places)
        return known + self._kriging.at(points, trends)


class _Sample(NamedTuple):
    """Weighted places, as rows, and the log of the density's integral.

    All that is taken from them is continuous in the weights. Were nodes chosen among them, or
    drawn, then an error within a fit's tolerance would change the answer by far more.
    """

    places: Array
    weights: Array
    log_integral: float

    @property
    def effective(self) -> float:
        return 1 / float(self.weights @ self.weights)

    @property
    def covariance(self) -> Array:
        return np.cov(self.places.T, aweights=self.weights, bias=True)

    def truncated(self) -> "_Sample":
        """So that one heavy point cannot collapse the next proposal (Ionides, 2008)."""
        weights = np.minimum(self.weights, len(self.weights) ** -0.5)
        return self._replace(weights=weights / weights.sum())

    def like(self, normals: Array) -> Array:
        """From standard normal rows to some with its margins and about its correlations."""
        covariance = self.covariance
        root = np.linalg.cholesky(covariance) / np.sqrt(covariance.diagonal())[:, None]
        return quantiles(self.places, self.weights, ndtr(normals @ root.T))


def _importance_sample(emulator: _Emulator, earlier: _Sample, count: int, seed: int) -> _Sample:
    """From logistic variables with the moments of ``earlier``.

    Their tails are exponential, as is that of a log sd which may be zero.
    """
    levels = sobol_points(earlier.places.shape[1], count, seed)
    root = _LOGISTIC_SCALE * np.linalg.cholesky(earlier.covariance)
    places = earlier.weights @ earlier.places + np.log(levels / (1 - levels)) @ root.T
    log_proposal = np.log(levels * (1 - levels) / root.diagonal()).sum(1)
    logs = emulator(places) - log_proposal
    weights = np.exp(logs - logs.max())
    log_integral = logs.max() + math.log(weights.mean())
    return _Sample(places, weights / weights.sum(), log_integral)


@cache
def _support_points(axes: int) -> Array:
    """Rows of which any first few stand well for a standard normal.

    Each in turn lessens their energy distance from it most (Mak and Joseph, 2018).
    """
    from scipy.spatial.distance import cdist

    candidates = normal_points(axes)[:_SCOUTS]
    distances = cdist(candidates, candidates)
    to_all = distances.mean(1)
    to_chosen = np.zeros(_SCOUTS)
    chosen = []
    for count in range(1, max(_MOST_NODES, (1 + _MOST_TESTS) * (axes + 2)) + 1):
        chosen.append(np.argmin(count * to_all - to_chosen))
        to_chosen += distances[chosen[-1]]
    return frozen(candidates[chosen])


def _matching_weights(nodes: Shape, sample: Shape, sample_weights: Array) -> Array:
    """The most even weights under which the nodes have about the sample's moments."""
    from scipy.optimize import nnls

    of_nodes, of_sample = (np.c_[each.coordinates, each.moments] for each in (nodes, sample))
    count = len(of_nodes)
    means = sample_weights @ of_sample
    gaps = (of_nodes - means) / np.sqrt(sample_weights @ (of_sample - means) ** 2)
    # All but the last row scale with the weights, so that one sets only their sum.
    rows = np.vstack([gaps.T / _MISMATCH, math.sqrt(count) * np.eye(count), np.ones(count)])
    weights = nnls(rows, np.eye(len(rows))[-1])[0]
    return weights / weights.sum()


def _deviations(white: Array, weights: Array) -> Array:
    """See `Mixture.deviations`. The nodes are too few to have the draws' whole covariance.

    So the part of a mean that is linear in their ``white`` coordinates takes that, and only the
    rest has the nodes' own spread.
    """
    white = white - weights @ white
    roots = np.sqrt(weights)
    regression = np.linalg.pinv(roots[:, None] * white) * roots
    residuals = np.eye(len(weights)) - white @ regression
    return np.vstack([regression, roots[:, None] * residuals])


class _Training:
    """The fits so far, and the draws of the emulator that they give."""

    def __init__(self, integrand: Integrand, shape_at: ShapeAt, axes: int) -> None:
        self._integrand = integrand
        self._shape_at = shape_at
        self._centre, self._mode = integrand.at(np.zeros(axes), None)
        self._nodes: list[Node] = []
        self._places = np.empty((0, axes))
        self._readings = np.empty((0, 1 + axes))
        self._sample = _Sample(normal_points(axes), np.full(DRAWS, 1 / DRAWS), math.nan)
        self._learn(axes + 2)

    def _new_places(self, count: int) -> Array:
        """Add this many, where the mass now seems to be."""
        first, axes = self._places.shape
        places = self._sample.like(_support_points(axes)[first : first + max(count, 0)])
        self._places = np.vstack([self._places, places])
        return places

    def _fit(self, place: Array) -> Any:
        """Add its node, and return its state."""
        node, state = self._integrand.at(place, self._mode)
        if not node.converged:
            raise FitError("A fit did not converge.")
        self._nodes.append(node)
        return state

    def _learn(self, count: int) -> None:
        """Train a new emulator, with this many more fits, and move the draws to its mass."""
        for place in self._new_places(count):
            gradient = self._integrand.gradient(self._fit(place))
            value = self._nodes[-1].log_density - self._centre.log_density
            self._readings = np.vstack([self._readings, [value, *gradient]])
        scouts = self._sample.like(normal_points(self._places.shape[1])[:_SCOUTS])
        self._emulator = _Emulator(self._shape_at, self._places, self._readings, scouts)
        for seed in (1, 2):
            self._sample = _importance_sample(
                self._emulator, self._sample, _SCOUTS, seed
            ).truncated()

    def passes_test(self) -> bool:
        """Whether the emulator predicts a new batch, and gains no untested mass by learning it."""
        tested = self._emulator
        log_integral = self._sample.log_integral
        count = max(self._places.shape[1] + 2, _LEAST_BATCH)
        self._learn(count)
        errors = tested(self._places[-count:]) - self._readings[-count:, 0]
        if not np.mean(errors**2) < _MOST_ERROR**2:
            return False
        self._sample = _importance_sample(self._emulator, self._sample, _FINAL_POINTS, 0)
        is_steady = abs(self._sample.log_integral - log_integral) < _MOST_ERROR
        return is_steady and self._sample.effective > _LEAST_EFFECTIVE

    def mixture(self) -> Mixture:
        """With more nodes where the trends vary widely, since their moments then bend."""
        sample = self._sample
        of_sample = self._shape_at(sample.places)
        variance = np.cov(of_sample.trends.T, aweights=sample.weights).max()
        wanted = min(_NODE_STEP * round(_NODES_PER_VARIANCE * variance / _NODE_STEP), _MOST_NODES)
        for place in self._new_places(wanted - len(self._nodes)):
            self._fit(place)
        of_nodes = self._shape_at(self._places)
        weights = _matching_weights(of_nodes, of_sample, sample.weights)
        white = _whitened(of_nodes.coordinates, of_sample.coordinates, sample.weights)
        log_integral = self._centre.log_density + sample.log_integral
        draws = resampled(sample.places, sample.weights)
        mixture = Mixture(self._nodes, self._places, weights, log_integral, draws)
        return mixture._replace(deviations=_deviations(white, weights))


def by_emulation(integrand: Integrand, shape_at: ShapeAt, axes: int) -> Mixture | None:
    """Nodes and weights over these axes; None if no emulator could be trusted."""
    if axes > _MOST_AXES:
        return None
    with suppress(FitError, np.linalg.LinAlgError):
        training = _Training(integrand, shape_at, axes)
        if any(training.passes_test() for _ in range(_MOST_TESTS)):
            return training.mixture()
    return None
