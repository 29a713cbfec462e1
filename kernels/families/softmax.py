"""The softmax likelihood, with the first class's linear predictor fixed at zero."""

from fastapprox._types import Array
from fastapprox.kernels.elementary import exp, log
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.simd import LANES, full, load, pointer, store, total, where


@kernel
def softmax_terms(eta: Array, y: Array, weights: Array, loss: Array, shares: Array) -> None:
    """Add each draw's loss to ``loss`` and overwrite ``eta`` (draws, K - 1, n) with its slopes.

    ``shares`` (K, n) receives the last draw's class probabilities times the weights.
    """
    draws, others, n = eta.shape
    kept = pointer(shares, 0)
    for draw in range(draws):
        here = pointer(eta, draw * others * n)
        summed = full(0.0)
        for i in range(0, n, LANES):
            left = n - i
            label = load(pointer(y, 0), i, left)
            weight = load(pointer(weights, 0), i, left)
            top = full(0.0)
            observed = full(0.0)
            for k in range(others):
                value = load(here, k * n + i, left)
                top = where(value > top, value, top)
                observed = where(label != k + 1.0, observed, value)
            first = exp(-top)
            summands = first
            for k in range(others):
                part = exp(load(here, k * n + i, left) - top)
                store(here, k * n + i, left, part)
                summands += part
            summed += weight * (log(summands) + (top - observed))
            scale = weight / summands
            store(kept, i, left, first * scale)
            for k in range(others):
                share = load(here, k * n + i, left) * scale
                store(kept, (k + 1) * n + i, left, share)
                store(here, k * n + i, left, where(label != k + 1.0, share, share - weight))
        loss[draw] += total(summed)
