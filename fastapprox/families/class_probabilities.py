"""Softmax probabilities when the linear predictors are jointly Gaussian.

There is no closed form, so these take fixed points. The points follow each row's principal axes
among all K classes, so that the order of the classes does not matter.
"""

import functools
from collections.abc import Callable

import numpy as np

from fastapprox._types import Array
from fastapprox.inference.densities import information_of
from fastapprox.inference.integration.points import sobol_points
from fastapprox.kernels.families.softmax_independent import expected_probabilities, workspace
from fastapprox.kernels.linalg import tiles
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.runtime.threads import run, using_threads
from fastapprox.kernels.tiles import aligned_zeros

_NARROW = 0.2  # up to this sd in all, two points an axis are right to about 1e-4
_MANY = 16  # classes, from which points cost much and `_log_normal` is tried first
_DOUBT = 0.02  # up to which that too is right to about 1e-4
_SCORE_POINTS = 512  # for each row; half as many for over `_MANY_SCORES` classes
_MANY_SCORES = 32


def softmax(logits: Array) -> Array:
    """Probabilities along the second axis, in place."""
    logits -= logits.max(1, keepdims=True)
    np.exp(logits, out=logits)
    logits /= logits.sum(1, keepdims=True)
    return logits


@functools.cache
def many_points(axes: int) -> Array:
    """2,048 quasi-random points whose first three moments are exact, as columns."""
    from scipy.stats import norm, qmc

    half = norm.ppf(qmc.Sobol(axes, seed=0).random(1024) + 2.0**-31).T
    values, vectors = np.linalg.eigh(half @ half.T / 1024)
    half = (vectors / np.sqrt(values)) @ vectors.T @ half
    return np.hstack([half, -half])


def _rule(axes: int, pairs: int, seed: int, stretch: float) -> Array:
    """Weighted quasi-random points for a standard normal, drawn with ``stretch`` times its sd.

    The first three moments are exact, and the fourth on average over directions.
    """
    from scipy.stats import norm, qmc

    points = stretch * norm.ppf(qmc.Sobol(axes, seed=seed).random(pairs) + 2.0**-31).T
    weights = softmax((stretch**-2 - 1) / 2 * np.square(points).sum(0)[None])[0]
    out = aligned_zeros((axes + 1, pairs))
    for _ in range(12):
        values, vectors = np.linalg.eigh(points * weights @ points.T)
        out[:-1] = (vectors / np.sqrt(values)) @ vectors.T @ points
        # Whitening thins the tails, alike for every seed, so that their spread would not show it.
        squares = np.square(out[:-1]).sum(0)
        points = out[:-1] * squares ** (np.log(2 * axes / (weights @ (squares - axes) ** 2)) / 5)
    out[-1] = np.sqrt(weights / 2)
    return frozen(out)


@functools.lru_cache(64)
def rules(axes: int, level: int, seed: int) -> tuple[Array, ...]:
    """The points that `softmax_average` takes, four times as many at each level."""
    few = max(16, 2 ** (4 * axes - 1).bit_length())
    sizes = few, max(64, 2 * few), max(256, 4 * few)
    # Most of a wide, well-classified row's expected loss lies far out, so its points look there.
    stretches = np.sqrt(1 + np.array([0, 0.6, 1.2]) / np.sqrt(axes))
    return tuple(
        _rule(axes, size * 4**level, seed, stretch)
        for size, stretch in zip(sizes, stretches, strict=True)
    )


def _at_points(
    mean: Array, covariance: Array, points: Array, reduce: Callable[..., Array]
) -> Array:
    """``reduce(probabilities (rows, K, points))``, for a tile of rows at a time."""
    classes = mean.shape[1] + 1
    centring = (np.eye(classes) - 1 / classes)[:, 1:]

    def compute(rows: slice) -> Array:
        logits = (mean[rows] @ centring.T)[:, :, None]
        values, vectors = np.linalg.eigh(centring @ covariance[rows] @ centring.T)
        axes = (vectors * np.sqrt(np.maximum(values, 0))[:, None])[:, :, :0:-1]
        axes = axes * np.where((axes * logits).sum(1, keepdims=True) < 0, -1.0, 1.0)
        return reduce(softmax(axes @ points + logits))

    step = max(1, 2**17 // (classes * points.shape[1]))
    with using_threads():
        return np.concatenate(run(compute, tiles(len(mean), step=step)))


def _average(mean: Array, covariance: Array, reduce: Callable[..., Array], axes: int) -> Array:
    m = mean.shape[1]
    narrow = np.trace(covariance, 0, 1, 2) <= _NARROW**2
    out = np.empty((len(mean), *[m + 1] * axes))
    for rows in filter(np.any, (narrow, ~narrow)):
        few = rows is narrow
        points = np.sqrt(m) * np.hstack([np.eye(m), -np.eye(m)]) if few else many_points(m)
        out[rows] = _at_points(mean[rows], covariance[rows], points, reduce)
    return out


@np.errstate(over="ignore", invalid="ignore")
def _log_normal(mean: Array, covariance: Array) -> tuple[Array, Array]:
    """Expected probabilities with the log of their common denominator linearised.

    That is right to second order, and for rare classes to all. Each row's second figure is the
    mean relative variance of the probabilities, whose square bounds the error.
    """
    logits = np.insert(mean, 0, 0, axis=1)
    shares = softmax(logits.copy())[:, 1:]
    crossed = (covariance @ shares[..., None])[..., 0]
    variances = np.insert(covariance.diagonal(0, 1, 2) - 2 * crossed, 0, 0, axis=1)
    variances += np.vecdot(shares, crossed)[:, None]
    out = softmax(logits + variances / 2)
    return out, np.vecdot(out, np.expm1(variances))


def expected(mean: Array, covariance: Array) -> Array:
    """Each class's expected probability, of shape (n, K), from contrasts with the first.

    A ``covariance`` of shape (n, K) holds the variances of K independent scores.
    """
    if covariance.ndim == 2:
        return _of_independent_scores(mean, covariance)
    if mean.shape[1] < _MANY:
        return _average(mean, covariance, lambda p: p.mean(-1), 1)
    out, doubt = _log_normal(mean, covariance)
    if (wide := ~(doubt <= _DOUBT)).any():
        out[wide] = _average(mean[wide], covariance[wide], lambda p: p.mean(-1), 1)
    return out


@functools.lru_cache(8)
def _score_points(classes: int) -> Array:
    """A row of quasi-random standard normal values for each class, in opposite pairs."""
    from scipy.stats import norm

    pairs = _SCORE_POINTS // (4 if classes > _MANY_SCORES else 2)
    half = norm.ppf(sobol_points(classes, pairs, 0)).T
    half /= np.sqrt(np.square(half).mean(1, keepdims=True))
    return frozen(np.ascontiguousarray(np.hstack([half, -half])))


def _of_independent_scores(mean: Array, variances: Array) -> Array:
    out = np.empty(variances.shape)
    points = _score_points(variances.shape[1])

    def compute(rows: slice) -> None:
        work = workspace(len(points))
        expected_probabilities(mean[rows], variances[rows], points, out[rows], work)

    parts = tiles(len(out), step=max(1, 2**13 // variances.shape[1]))
    with using_threads():
        run(compute, parts)
    return out


def information(mean: Array, covariance: Array) -> Array:
    """The mutual information of each row's class and its scores; the arguments are `expected`'s."""
    if covariance.ndim == 3:
        return _average(mean, covariance, information_of, 0)
    points = _score_points(covariance.shape[1])
    centres = np.insert(mean, 0, 0, axis=1)
    order = np.argsort(-centres, axis=1)  # as for the probabilities
    centres = np.take_along_axis(centres, order, 1)[..., None]
    sds = np.sqrt(np.take_along_axis(covariance, order, 1))[..., None]

    def compute(rows: slice) -> Array:
        return information_of(softmax(centres[rows] + sds[rows] * points))

    with using_threads():
        return np.concatenate(run(compute, tiles(len(mean), step=1 + 2**17 // points.size)))


def products(mean: Array, covariance: Array) -> Array:
    """The expected product of each two classes' probabilities, of shape (n, K, K)."""
    return _average(mean, covariance, lambda p: p @ p.mT / p.shape[-1], 2)


def band(mean: Array, covariance: Array, level: float) -> Array:
    """A central interval for each class's probability, of shape (n, K, 2)."""

    def ends(shares: Array) -> Array:
        return np.moveaxis(np.quantile(shares, [0.5 - level / 2, 0.5 + level / 2], -1), 0, -1)

    return _at_points(mean, covariance, many_points(mean.shape[1]), ends)
