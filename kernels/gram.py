"""The weighted Gram matrix of dense rows, and their variances, accumulated in registers.

A few hundred rows at a time are centred and packed into a buffer that stays in cache. For the Gram
matrix it may be float32, which doubles the speed; sums over buffers are always float64.
"""

import numpy as np
from numpy.typing import DTypeLike

from fastapprox._types import Array
from fastapprox.kernels.dense import design
from fastapprox.kernels.link import NOTHING
from fastapprox.kernels.runtime.jit import frozen, kernel
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import (
    LANES,
    Pointer,
    Vector,
    full,
    load,
    pointer,
    prefetch,
    scratch_space,
    sqrt,
    store,
    total,
    where,
)
from fastapprox.kernels.tiles import TALL, WIDE, add_products, add_squares, aligned_zeros, padded

RUN = 128  # rows that are packed at a time
_AHEAD = 512  # entries of X between asking for a cache line and using it
_roots_space = scratch_space(RUN)
_squares_space = scratch_space(RUN * LANES)


@helper
def _pack(row: Pointer, j: int, width: int, centre: Vector, root: float, target: Pointer) -> Vector:
    """Store ``root`` times a vector of centred entries, and return those."""
    value = load(row, j, width) - centre
    store(target, j, LANES, root * value)
    return value


@helper
def _pack_rows(
    rows: Pointer, count: int, d: int, centre: Pointer, tau: Pointer, packed: Array, sums: Pointer
) -> float:
    """Pack √τ (row - centre), add τ (row - centre) to ``sums``, and return the total of τ."""
    roots = _roots_space()
    stride = packed.shape[1]
    weights = full(0.0)
    # In float32 so small a factor would make slow subnormal numbers.
    least = 1e-30 if packed.itemsize == 4 else 0.0
    for i in range(0, count, LANES):
        weight = load(tau, i, count - i)
        weights += weight
        store(roots, i, LANES, where(weight < least, 0.0, sqrt(weight)))
    for i in range(0, count, 2):
        k = min(i + 1, count - 1)  # an odd last row is packed twice, and summed once
        w0 = tau[i]
        w1 = tau[k] if k > i else 0.0
        root0 = roots[i]
        root1 = roots[k]
        r0 = pointer(rows, i * d)
        r1 = pointer(rows, k * d)
        t0 = pointer(packed, i * stride)
        t1 = pointer(packed, k * stride)
        for j in range(0, d, LANES):
            prefetch(r0, j + _AHEAD)
            prefetch(r1, j + _AHEAD)
            c = load(centre, j, d - j)
            part = w0 * _pack(r0, j, d - j, c, root0, t0) + w1 * _pack(r1, j, d - j, c, root1, t1)
            store(sums, j, LANES, load(sums, j, LANES) + part)
    return total(weights)


@kernel
def accumulate(
    X: Array, centre: Array, tau: Array, packed: Array, products: Array, out: Array
) -> None:
    """`add_gram`, given its `buffers`."""
    n, d = X.shape
    stride = packed.shape[1]
    products.fill(0)
    lanes = LANES * 8 // packed.itemsize
    middle = pointer(centre, 0)
    # The intercept's products have the spare last row, so that d = 16 fills whole vectors.
    sums = pointer(products, (products.shape[0] - 1) * stride)
    weights = 0.0
    for start in range(0, n, RUN):
        count = min(RUN, n - start)
        rows = pointer(X, start * d)
        weights += _pack_rows(rows, count, d, middle, pointer(tau, start), packed, sums)
        for column in range(0, d, WIDE * lanes):
            for top in range(column, d, TALL):
                wide = min(WIDE, (min(top + TALL, d) - column + lanes - 1) // lanes)
                tile = pointer(products, top * stride + column)
                add_products(
                    pointer(packed, top), pointer(packed, column), tile, count, stride, wide
                )
    out[0, 0] += weights
    for j in range(d):
        out[j + 1, 0] += sums[j]
        for k in range(j + 1):
            out[j + 1, k + 1] += products[j, k]


def buffers(shape: tuple[int, ...], dtype: DTypeLike) -> tuple[Array, Array]:
    """Working space for `accumulate` on rows of this shape."""
    stride = padded(shape[1], dtype)
    # A tile may read up to TALL values past the end of a row, so the last has a spare one after it.
    packed = aligned_zeros((min(shape[0], RUN) + 1, stride), dtype)
    return packed, aligned_zeros((shape[1] + TALL + 1, stride))


def add_gram(X: Array, centre: Array, tau: Array, out: Array, dtype: DTypeLike) -> None:
    """Add the lower triangle of Zᵀ diag(τ) Z to ``out``, where Z = [1, X - centre] and τ ≥ 0."""
    accumulate(X, centre, frozen(np.ascontiguousarray(tau)), *buffers(X.shape, dtype), out)


@kernel
def _variances(
    X: Array, centre: Array, root: Array, lower: bool, packed: Array, out: Array
) -> None:
    n, d = X.shape
    run, stride = packed.shape
    squares = _squares_space()
    for start in range(0, n, run):
        count = min(run, n - start)
        design(X[start : start + count], centre, NOTHING, packed)
        for i in range(count):
            store(squares, i * LANES, LANES, full(0.0))
        ahead = (start + count) * d
        for column in range(0, d + 1, WIDE * LANES):
            wide = min(WIDE, (d - column) // LANES + 1)
            # The rows of the triangular root that are not zero in these columns.
            first = column if lower else 0
            last = d + 1 if lower else min(d + 1, column + wide * LANES)
            right = pointer(root, first * stride + column)
            for top in range(0, count, TALL):
                for _ in range(TALL * wide * LANES // 8):
                    prefetch(pointer(X, 0), ahead)
                    ahead += 8
                left = pointer(packed, top * stride + first)
                sums = pointer(squares, top * LANES)
                add_squares(left, right, sums, last - first, stride, wide)
        for i in range(count):
            out[start + i] = total(load(squares, i * LANES, LANES))


def padded_root(root: Array, d: int) -> Array:
    """A triangular root laid out for `variances`; one without an intercept gets zeros for it."""
    out = aligned_zeros((d + 1, padded(d + 1)))
    out[d + 1 - len(root) :, d + 1 - len(root) : d + 1] = root
    return frozen(out)


def variances(X: Array, centre: Array, root: Array, lower: bool) -> Array:
    """The squared length of each row of [1, X - centre] times a `padded_root`."""
    out = np.empty(len(X))
    _variances(X, centre, root, lower, aligned_zeros((RUN // 2, root.shape[1])), out)
    return out
