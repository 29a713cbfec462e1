"""The vector updates of preconditioned conjugate gradients, for k right-hand sides at once.

A register holds part of a row. But with one column, each row's load would wait for the masked store
of the row before it, so there a register holds a run of rows.
"""

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import LANES, Vector, full, load, pointer, store, total


@helper
def _rows_at_once(k: int) -> int:
    return LANES if k == 1 else 1


@helper
def _filled(shape: tuple[int, ...], i: int, j: int) -> int:
    """How many entries are left for the register that starts at row i and column j."""
    return shape[0] - i if shape[1] == 1 else shape[1] - j


@helper
def _by_column(values: Array, j: int) -> Vector:
    """Each lane's entry of a vector that has one for each column."""
    return full(values[0]) if len(values) == 1 else load(pointer(values, 0), j, len(values) - j)


@helper
def _by_row(values: Array, i: int, k: int) -> Vector:
    """Each lane's entry of a vector that has one for each row."""
    return load(pointer(values, 0), i, len(values) - i) if k == 1 else full(values[i])


@helper
def _store_sums(out: Array, j: int, sums: Vector) -> None:
    if len(out) == 1:
        out[0] = total(sums)
    else:
        store(pointer(out, 0), j, len(out) - j, sums)


@kernel
def column_dots(A: Array, B: Array, out: Array) -> None:
    """Fill ``out`` with the inner product of each pair of columns."""
    size, k = A.shape
    for j in range(0, k, LANES):
        summed = full(0.0)
        for i in range(0, size, _rows_at_once(k)):
            count = _filled(A.shape, i, j)
            summed += load(pointer(A, j), i * k, count) * load(pointer(B, j), i * k, count)
        _store_sums(out, j, summed)


@kernel
def advance(
    step: Array, direction: Array, product: Array, x: Array, r: Array, scales: Array, norms: Array
) -> None:
    """Step ``x`` and the residual ``r``; ``norms`` gets Σ r² × each of the two ``scales``."""
    size, k = x.shape
    first_scale = scales[0]
    second_scale = scales[1]
    for j in range(0, k, LANES):
        alpha = _by_column(step, j)
        first = full(0.0)
        second = full(0.0)
        for i in range(0, size, _rows_at_once(k)):
            at = i * k + j
            count = _filled(x.shape, i, j)
            moved = load(pointer(x, 0), at, count) + alpha * load(pointer(direction, 0), at, count)
            rest = load(pointer(r, 0), at, count) - alpha * load(pointer(product, 0), at, count)
            store(pointer(x, 0), at, count, moved)
            store(pointer(r, 0), at, count, rest)
            first += rest * rest * _by_row(first_scale, i, k)
            second += rest * rest * _by_row(second_scale, i, k)
        _store_sums(norms[0], j, first)
        _store_sums(norms[1], j, second)


@kernel
def turn(ratio: Array, r: Array, scale: Array, direction: Array) -> None:
    """Set ``direction`` to ``scale × r + ratio × direction``."""
    size, k = r.shape
    for j in range(0, k, LANES):
        beta = _by_column(ratio, j)
        here = pointer(direction, j)
        for i in range(0, size, _rows_at_once(k)):
            count = _filled(r.shape, i, j)
            scaled = _by_row(scale, i, k) * load(pointer(r, j), i * k, count)
            store(here, i * k, count, scaled + beta * load(here, i * k, count))


@kernel
def add_outer(left: Array, right: Array, out: Array) -> None:
    """Add the outer product of two vectors to ``out``, with no temporary."""
    size, k = out.shape
    for j in range(0, k, LANES):
        factor = _by_column(right, j)
        here = pointer(out, j)
        for i in range(0, size, _rows_at_once(k)):
            count = _filled(out.shape, i, j)
            store(here, i * k, count, load(here, i * k, count) + _by_row(left, i, k) * factor)
