"""Effective sample sizes and R-hat of rank-normalised chains.

After Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021). Chains that mix well need only a few
lags, so those are summed directly and not by a Fourier transform.
"""

import math

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import LANES, Pointer, full, load, pointer, total


@helper
def _normalise(ranked: Array, order: Array, scores: Array, out: Array) -> None:
    """Put each sorted value's normal score in its first place. Ties share their mean rank."""
    first = 0
    for last in range(len(ranked)):
        if last + 1 == len(ranked) or ranked[last + 1] != ranked[first]:
            for i in range(first, last + 1):
                out[order[i]] = scores[first + last]
            first = last + 1


@helper
def _fold(ranked: Array, order: Array, distances: Array, places: Array) -> None:
    """Sort the distances from the median, by merging the two halves."""
    size = len(ranked)
    below = size // 2 - 1
    above = size // 2
    median = (ranked[below] + ranked[above]) / 2
    for i in range(size):
        down = median - ranked[below] if below >= 0 else np.inf
        up = ranked[above] - median if above < size else np.inf
        lower = above == size or down <= up
        distances[i] = min(down, up)
        places[i] = order[below if lower else above]
        # Either half is as likely to come next, so a branch here would be mispredicted.
        below -= lower
        above += not lower


@helper
def _autocovariance(draws: Pointer, chains: int, length: int, lag: int) -> float:
    summed = full(0.0)
    count = length - lag
    for start in range(0, chains * length, length):
        for i in range(0, count, LANES):
            summed += load(draws, start + i, count - i) * load(draws, start + i + lag, count - i)
    return total(summed) / (chains * length)


@helper
def _mixing(draws: Array, chains: int) -> tuple[float, float]:
    """The effective size and R-hat of chains laid end to end, which it centres."""
    length = len(draws) // chains
    means = np.empty(chains)
    start = pointer(draws, 0)
    for chain in range(chains):
        chain_draws = draws[chain * length : (chain + 1) * length]
        means[chain] = chain_draws.mean()
        for i in range(length):
            chain_draws[i] -= means[chain]
    variance = _autocovariance(start, chains, length, 0)
    if not variance > 1e-20:  # no chain has moved
        return 0.0, np.inf
    within = variance * length / (length - 1)
    pooled = variance + means.var() * chains / (chains - 1)
    # Geyer's rule: sum pairs of autocorrelations while they are positive, and let none rise.
    autocorrelation_time = -1.0
    least = np.inf
    lag = 0
    even = 1.0
    while True:
        # The autocorrelations at this even lag and at the next.
        pair = even + 1 - (within - _autocovariance(start, chains, length, lag + 1)) / pooled
        if pair <= 0 or lag + 4 >= length:
            autocorrelation_time += even if pair >= 0 else max(even, 0.0)
            break
        least = min(least, pair)
        lag += 2
        autocorrelation_time += 2 * least
        even = 1 - (within - _autocovariance(start, chains, length, lag)) / pooled
    return len(draws) / max(autocorrelation_time, 1 / math.log10(len(draws))), math.sqrt(
        pooled / within
    )


@kernel
def diagnose_rows(draws: Array, orders: Array, scores: Array, chains: int, out: Array) -> None:
    """Fill a row of ``out`` with the effective size and R-hat, then those of the folded draws.

    Each row of ``draws`` holds chains end to end, an even number of values, and ``orders`` sorts
    it. ``scores[i]`` is the normal score of the rank 1 + i / 2.
    """
    size = draws.shape[1]
    ranked = np.empty(size)
    distances = np.empty(size)
    normal = np.empty(size)
    places = np.empty(size, orders.dtype)
    for row in range(len(draws)):
        for i in range(size):
            ranked[i] = draws[row, orders[row, i]]
        _fold(ranked, orders[row], distances, places)
        for side, (values, order) in enumerate(((ranked, orders[row]), (distances, places))):
            _normalise(values, order, scores, normal)
            out[row, 2 * side], out[row, 2 * side + 1] = _mixing(normal, chains)
