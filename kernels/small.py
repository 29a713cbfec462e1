"""Whole Newton steps for problems so small that Python between the passes would cost the most."""

import math

from fastapprox._types import Array
from fastapprox.kernels.dense import loss_gradient
from fastapprox.kernels.gram import accumulate
from fastapprox.kernels.runtime.jit import helper, kernel


@helper
def _solve(A: Array, b: Array) -> float:
    """Overwrite ``A``'s lower triangle with its factor and ``b`` with A⁻¹ b; return bᵀ A⁻¹ b."""
    size, energy = len(b), 0.0
    for i in range(size):
        for j in range(i + 1):
            for k in range(j):
                A[i, j] -= A[i, k] * A[j, k]
            A[i, j] = math.sqrt(A[i, j]) if i == j else A[i, j] / A[j, j]
        for k in range(i):
            b[i] -= A[i, k] * b[k]
        b[i] /= A[i, i]
        energy += b[i] * b[i]
    for i in range(size - 1, -1, -1):
        b[i] /= A[i, i]
        for k in range(i):
            b[k] -= A[i, k] * b[i]
    return energy


@kernel
def newton_steps(
    rows: tuple[Array, Array],
    link: Array,
    data: tuple[Array, Array, Array],
    prior: tuple[Array, Array],
    theta: tuple[Array, Array, Array],
    space: tuple[Array, Array, Array, Array, Array, Array],
    lengths: Array,
) -> int:
    """Take whole steps while they lower the loss, and return how many; ``lengths`` gets theirs.

    ``theta`` holds the point, a read-only view of its slopes, and room for the step. ``space``
    holds the gradient, τ and a read-only view of it, the Hessian, and the Gram kernel's buffers.
    """
    (X, centre), (y, weights, offset), (mean, precision) = rows, data, prior
    (point, slopes, step), (gradient, tau, fixed_tau, hessian, packed, products) = theta, space
    size, last = len(point), math.inf
    for count in range(len(lengths)):
        gradient.fill(0)
        loss = loss_gradient(X, centre, point[0], slopes, link, y, weights, offset, gradient, tau)
        for i in range(size):
            for j in range(size):
                hessian[i, j] = precision[max(i, j), min(i, j)]
                gradient[i] += hessian[i, j] * (point[j] - mean[j])
                loss += hessian[i, j] * (point[i] - mean[i]) * (point[j] - mean[j]) / 2
        if not loss < last:
            for i in range(size):
                point[i] += step[i]
            return max(count - 1, 0)
        accumulate(X, centre, fixed_tau, packed, products, hessian)
        last, lengths[count] = loss, math.sqrt(_solve(hessian, gradient))
        if not lengths[count] < math.inf:
            return count
        for i in range(size):
            step[i] = gradient[i]
            point[i] -= step[i]
        if lengths[count] < 0.01:  # the next would be far shorter still
            return count + 1
    return len(lengths)
