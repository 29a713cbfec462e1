"""Fixed points that stand for random draws."""

import math
from functools import cache

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import frozen

DRAWS = 4096
LEVELS = (np.arange(DRAWS) + 0.5) / DRAWS  # the draws are the quantiles at these


@cache
def _half_normal() -> tuple[Array, Array]:
    """A grid from far out down to 0, and the chance that a standard normal's size exceeds each."""
    sizes = np.linspace(5.0, 0.0, 1001)
    return sizes, np.array(list(map(math.erfc, (sizes / math.sqrt(2)).tolist())))


def split_normal_quantiles(up: float, down: float) -> Array:
    """Of the density whose two sides are Gaussian with these sds, to about 1e-5 of those."""
    sizes, tails = _half_normal()
    below = down / (up + down)
    grid = np.concatenate([-down * sizes, up * sizes[-2::-1]])
    levels = np.concatenate([below * tails, 1 - (1 - below) * tails[-2::-1]])
    return np.interp(LEVELS, levels, grid)


@cache
def ranks(axes: int, seed: int) -> Array:
    """A Latin hypercube: for each axis, a fixed shuffle of the draws."""
    return np.random.default_rng(seed).permuted(np.tile(np.arange(DRAWS), (axes, 1)), axis=1)


@cache
def normal_points(axes: int, seed: int = 0) -> Array:
    """Fixed standard normal points, of shape (draws, axes), stratified on each axis."""
    return frozen(split_normal_quantiles(1.0, 1.0)[ranks(axes, seed)].T)


@cache
def sobol_points(axes: int, count: int, seed: int) -> Array:
    """As rows, with one amid each of ``count`` slices of every axis."""
    from scipy.stats import qmc

    return frozen((np.floor(qmc.Sobol(axes, seed=seed).random(count) * count) + 0.5) / count)


def quantiles(points: Array, weights: Array, levels: Array) -> Array:
    """Of weighted rows: on each axis, at that column of ``levels``."""
    columns = []
    for values, own in zip(points.T, levels.T, strict=True):
        order = values.argsort()
        below = weights[order].cumsum() - weights[order] / 2
        columns.append(np.interp(own * weights.sum(), below, values[order]))
    return np.column_stack(columns)


def resampled(points: Array, weights: Array) -> Array:
    """Equally weighted rows from weighted ones, with their margins exactly.

    Systematic sampling gives the ranks. It goes through the rows in a shuffled order, since every
    second or fourth of Sobol's points lies in one part of the cube.
    """
    order = np.random.default_rng(0).permutation(len(points))
    totals = weights[order].cumsum()
    chosen = points[order[totals.searchsorted(LEVELS * totals[-1])]]
    return quantiles(points, weights, LEVELS[chosen.argsort(0).argsort(0)])
