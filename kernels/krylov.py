"""The vector updates of preconditioned conjugate gradients, for k right-hand sides at once."""

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.simd import LANES, full, load, pointer, store


@kernel
def column_dots(A: Array, B: Array, out: Array) -> None:
    """Fill ``out`` with the inner product of each pair of columns."""
    size, k = A.shape
    for j in range(0, k, LANES):
        summed = full(0.0)
        for i in range(size):
            summed += load(pointer(A, j), i * k, k - j) * load(pointer(B, j), i * k, k - j)
        store(pointer(out, 0), j, k - j, summed)


@kernel
def advance(
    step: Array, direction: Array, product: Array, x: Array, r: Array, scales: Array, norms: Array
) -> None:
    """Step ``x`` and the residual ``r``; ``norms`` gets Σ r² × each of the two ``scales``."""
    size, k = x.shape
    for j in range(0, k, LANES):
        left = k - j
        alpha = load(pointer(step, 0), j, left)
        first = full(0.0)
        second = full(0.0)
        for i in range(size):
            at = i * k + j
            moved = load(pointer(x, 0), at, left) + alpha * load(pointer(direction, 0), at, left)
            rest = load(pointer(r, 0), at, left) - alpha * load(pointer(product, 0), at, left)
            store(pointer(x, 0), at, left, moved)
            store(pointer(r, 0), at, left, rest)
            first += rest * rest * scales[0, i]
            second += rest * rest * scales[1, i]
        store(pointer(norms, 0), j, left, first)
        store(pointer(norms, k), j, left, second)


@kernel
def turn(ratio: Array, r: Array, scale: Array, direction: Array) -> None:
    """Set ``direction`` to ``scale × r + ratio × direction``."""
    size, k = r.shape
    for j in range(0, k, LANES):
        beta = load(pointer(ratio, 0), j, k - j)
        here = pointer(direction, j)
        for i in range(size):
            value = scale[i] * load(pointer(r, j), i * k, k - j) + beta * load(here, i * k, k - j)
            store(here, i * k, k - j, value)


@kernel
def add_outer(left: Array, right: Array, out: Array) -> None:
    """Add the outer product of two vectors to ``out``, with no temporary."""
    size, k = out.shape
    for j in range(0, k, LANES):
        factor = load(pointer(right, 0), j, k - j)
        here = pointer(out, j)
        for i in range(size):
            store(here, i * k, k - j, load(here, i * k, k - j) + left[i] * factor)
