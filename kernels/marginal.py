"""A small covariance with a new marginal, in one call: see `gaussian.low_rank.with_marginal`.

The covariance is Gᵀ G, for a lower triangular G. The change is made in white coordinates, where the
covariance is the identity, so that directions of small variance keep their digits.
"""

import math

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.vectors import add_multiple, dot, matrix_product


@routine
def _whitened(root: Array, positions: Array, covariance: Array) -> tuple[Array, Array]:
    """Orthonormal rows Q that span these coefficients, and their new covariance in that basis.

    Gram-Schmidt finds Q. An inverse of their old covariance would square its condition number.
    """
    count = len(positions)
    basis = np.empty((count, len(root)))
    whitened = covariance.copy()
    for a in range(count):
        for i in range(len(root)):
            basis[a, i] = root[i, positions[a]]
    for a in range(count):
        length = math.sqrt(dot(basis[a], basis[a]))
        for i in range(len(root)):
            basis[a, i] /= length
        for b in range(count):
            whitened[a, b] /= length
            whitened[b, a] /= length
        for later in range(a + 1, count):
            overlap = dot(basis[a], basis[later])
            add_multiple(basis[later], -overlap, basis[a])
            add_multiple(whitened[later], -overlap, whitened[a])
            for b in range(count):
                whitened[b, later] -= overlap * whitened[b, a]
    return basis, whitened


@routine
def _add_marginal(root: Array, positions: Array, covariance: Array, white: Array) -> None:
    """Add Qᵀ (W - I) Q, for the Q and W of `_whitened`."""
    basis, change = _whitened(root, positions, covariance)
    for a in range(len(basis)):
        change[a, a] -= 1.0
    changed = matrix_product(change, basis)
    for a in range(len(basis)):
        for i in range(len(root)):
            add_multiple(white[i], basis[a, i], changed[a])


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
