"""Pareto smoothing of importance weights (Vehtari, Simpson, Gelman, Yao and Gabry, 2024)."""

import math

import numpy as np

from fastapprox._types import Array


def _fit_tail(excess: Array) -> tuple[float, float]:
    """Shape and scale of a generalised Pareto for sorted values (Zhang and Stephens, 2009)."""
    n = len(excess)
    count = 30 + math.isqrt(n)
    spacing = 1 - np.sqrt(count / (np.arange(count) + 0.5))
    rates = 1 / excess[-1] + spacing / (3 * excess[int(n / 4 + 0.5) - 1])
    shapes = np.log1p(-np.outer(rates, excess)).mean(1)
    profile = n * (np.log(-rates / shapes) - shapes - 1)
    rate = np.average(rates, weights=np.exp(profile - profile.max()))
    shape = float(np.log1p(-rate * excess).mean())
    # A prior worth ten draws pulls the shape towards 1/2.
    return (n * shape + 5) / (n + 10), -shape / rate


def smooth(log_weights: Array) -> tuple[Array, float]:
    """The log weights with their largest replaced by a fitted tail's quantiles, and its shape."""
    order = np.argsort(log_weights)
    top = log_weights.max()
    size = math.ceil(min(len(order) / 5, 3 * math.sqrt(len(order))))
    edge = max(log_weights[order[-size - 1]] - top, -700.0)
    if edge > -1e-9:  # equal but for rounding, so there is no tail
        return log_weights, 0.0
    tail = order[log_weights[order] - top > edge]
    if len(tail) < 5:
        return log_weights, math.inf
    excess = np.exp(log_weights[tail] - top) - math.exp(edge)
    with np.errstate(all="ignore"):
        shape, scale = _fit_tail(excess)
        beyond = 1 - (np.arange(len(tail)) + 0.5) / len(tail)
        quantiles = scale * np.expm1(-shape * np.log(beyond)) / shape
    if not math.isfinite(shape) or not (quantiles > 0).all():
        return log_weights, math.inf
    smoothed = log_weights.copy()
    smoothed[tail] = top + np.minimum(np.log(quantiles + math.exp(edge)), 0)
    return smoothed, shape
