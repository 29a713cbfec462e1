"""Preconditioned conjugate gradients on several right-hand sides at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels import krylov
from fastapprox.kernels.runtime.threads import checkpoint
from fastapprox.kernels.tiles import aligned_zeros

_MOST_STEPS = 5000


class Solution(NamedTuple):
    """``error`` bounds each column's squared distance from the truth, in posterior sds."""

    x: Array
    residual: Array
    error: Array
    solved: bool
    steps: Array  # (iterations, k): CG's α
    norms: Array  # (iterations + 1, k): squared preconditioned residuals


def conjugate_gradients(
    times: Callable[[Array], Array],
    preconditioner: Array,
    ceiling: Array,
    B: Array,
    absolute: float,
    relative: float,
    rough: float = 0,
    most: float = np.inf,
    precondition: Callable[[Array], Array] | None = None,
) -> Solution:
    """Solve P X = B, given one over P's diagonal, and the prior's variances as ``ceiling``.

    As P is at least the prior's precision, Σ ceiling × r² bounds the error in P's norm. A relative
    residual would not: it can be tiny while a weakly determined direction is still missing. It
    stops when that bound is at most ``absolute``, or ``relative`` times bᵀx. It stops unsolved
    after ``most`` steps, or once the squared residual has shrunk to a fraction ``rough``.
    A preconditioner that is not diagonal is given as its product, ``precondition``.
    """
    r = np.array(B, order="C")
    k = B.shape[1]
    x = np.zeros(r.shape)
    direction = aligned_zeros(r.shape)
    scales = np.stack([preconditioner, np.minimum(ceiling, 1e10 * preconditioner)])
    norms = np.empty((2, k))
    curvature = np.empty(k)
    energy = np.zeros(k)
    ratio = np.zeros(k)
    if precondition:
        scales[0] = 1

    def advance(step: Array, product: Array) -> Array:
        """Take the step; return what ``scales[0]`` turns into the preconditioned residual."""
        krylov.advance(step, direction, product, x, r, scales, norms)
        if not precondition:
            return r
        preconditioned = precondition(r)
        krylov.column_dots(r, preconditioned, norms[0])
        return preconditioned

    residual = advance(ratio, direction)
    steps: list[Array] = []
    history = [norms[0].copy()]
    while True:
        solved = bool(np.all(norms[1] <= np.maximum(absolute, relative * energy)))
        if solved or len(steps) >= min(most, _MOST_STEPS) or (norms[0] < rough * history[0]).all():
            break
        checkpoint()
        krylov.turn(ratio, residual, scales[0], direction)
        product = np.ascontiguousarray(times(direction))
        krylov.column_dots(direction, product, curvature)
        moving = curvature > 0
        if not moving.any():
            break
        steps.append(np.divide(norms[0], curvature, out=np.zeros(k), where=moving))
        energy += steps[-1] * norms[0]
        residual = advance(steps[-1], product)
        ratio = np.divide(norms[0], history[-1], out=np.zeros(k), where=history[-1] > 0)
        history.append(norms[0].copy())
    return Solution(x, r, norms[1], solved, np.reshape(steps, (-1, k)), np.array(history))


def spectrum(solution: Solution, column: int) -> tuple[Array, Array]:
    """Gauss quadrature for bᵀ f(A) b, where A and b are preconditioned: nodes and weights.

    CG's coefficients give the Lanczos matrix, whose eigenvalues are the nodes.
    """
    from scipy.linalg import eigh_tridiagonal

    alpha = solution.steps[:, column]
    norms = solution.norms[:, column]
    count = int(np.count_nonzero(alpha > 0))
    if not count:
        return np.ones(1), norms[:1]
    alpha = alpha[:count]
    beta = norms[1:count] / norms[: count - 1]
    diagonal = 1 / alpha
    diagonal[1:] += beta / alpha[:-1]
    nodes, vectors = eigh_tridiagonal(diagonal, np.sqrt(beta) / alpha[:-1], lapack_driver="stev")
    return np.maximum(nodes, 1e-300), norms[0] * vectors[0] ** 2
