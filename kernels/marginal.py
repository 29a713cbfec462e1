"""A small covariance with a new marginal, in one call: see `gaussian.low_rank.with_marginal`.

The covariance is Gᵀ G, for a lower triangular G. The change is made in white coordinates, where the
covariance is the identity, so that directions of small variance keep their digits.
"""

import math

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.vectors import add_multiple, dot, inverse, matrix_product


@routine
def _add_marginal(root: Array, positions: Array, covariance: Array, white: Array) -> None:
    """Add Bᵀ (new covariance - old) B, where B regresses white coordinates on the coefficients."""
    count = len(positions)
    loadings = np.empty((count, len(root)))
    old = np.empty((count, count))
    change = np.empty((count, count))
    for a in range(count):
        for i in range(len(root)):
            loadings[a, i] = root[i, positions[a]]
        for b in range(a + 1):
            old[a, b] = dot(loadings[a], loadings[b])
            change[a, b] = change[b, a] = covariance[a, b] - old[a, b]
    regression = matrix_product(inverse(old, count)[0], loadings)
    changed = matrix_product(change, regression)
    for a in range(count):
        for i in range(len(root)):
            add_multiple(white[i], regression[a, i], changed[a])


@routine
def _add_spread(root: Array, spread: Array, white: Array) -> None:
    """Add t tᵀ for each column s of ``spread``, where Gᵀ t = s."""
    solved = np.empty(len(root))
    for column in range(spread.shape[1]):
        for i in range(len(root)):
            solved[i] = spread[i, column]
        for i in range(len(root) - 1, -1, -1):
            solved[i] /= root[i, i]
            add_multiple(solved, -solved[i], root[i, :i])
        for i in range(len(root)):
            add_multiple(white[i], solved[i], solved)


@kernel
def root_with_marginal(root: Array, positions: Array, covariance: Array, spread: Array) -> Array:
    """The new G, which is K G if the white covariance has become Kᵀ K."""
    white = np.zeros(root.shape)
    for i in range(len(root)):
        white[i, i] = 1.0
    _add_marginal(root, positions, covariance, white)
    _add_spread(root, spread, white)

    # Cholesky's method from the last row up gives a K that is lower triangular too.
    out = np.zeros(root.shape)
    for i in range(len(root) - 1, -1, -1):
        row = white[i, : i + 1]
        for j in range(i + 1):
            add_multiple(out[i], row[j] / math.sqrt(row[i]), root[j, : j + 1])
        for j in range(i):
            add_multiple(white[j], -row[j] / row[i], row[: j + 1])
    return out
