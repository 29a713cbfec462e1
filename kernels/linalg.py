"""Dense linear algebra in tiles, on our own threads.

One LAPACK call on 10,000 columns would hold the GIL and ignore Ctrl-C for many seconds. Symmetric
matrices here are C-order, and only their lower triangle is read or kept up to date.
"""

import functools
import math

import numpy as np
from scipy.linalg import lapack

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.threads import checkpoint, run

TILE = 256
_TINY = 48  # up to this size, LAPACK takes longer to start than a plain loop takes in all


def tiles(size: int, start: int = 0, step: int = TILE) -> list[slice]:
    """Slices that cover ``range(start, size)``."""
    return [slice(i, min(i + step, size)) for i in range(start, size, step)]


def eigh(matrix: Array) -> tuple[Array, Array]:
    """As `np.linalg.eigh`, whose checks take several times as long as a small matrix does."""
    values, vectors, failed = lapack.dsyevd(matrix, lower=1)
    if failed:
        raise np.linalg.LinAlgError("the eigenvalues did not converge")
    return values, vectors


def cholesky(matrix: Array) -> Array:
    """As `np.linalg.cholesky`, for the same reason."""
    factor, failed = lapack.dpotrf(matrix, lower=1, clean=1)
    if failed:
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    return factor


@kernel
def _invert_tiny(matrix: Array) -> bool:
    """Overwrite L Lᵀ with L⁻¹, a row at a time; False unless it is positive definite."""
    size = len(matrix)
    row = np.empty(size)  # of L
    for i in range(size):
        pivot = matrix[i, i]
        for j in range(i):
            row[j] = 0.0
            for k in range(j + 1):
                row[j] += matrix[j, k] * matrix[i, k]
            pivot -= row[j] * row[j]
        if not 0 < pivot < math.inf:
            return False
        for j in range(size):
            matrix[i, j] = 0.0
        matrix[i, i] = 1 / math.sqrt(pivot)
        for j in range(i):
            multiple = row[j] * matrix[i, i]
            if multiple:
                for k in range(j + 1):
                    matrix[i, k] -= multiple * matrix[j, k]
    return True


def _invert_tile(matrix: Array, keep: Array | None) -> Array:
    if keep is None and len(matrix) <= _TINY and matrix.dtype == np.float64:
        if not _invert_tiny(matrix):
            raise np.linalg.LinAlgError("the matrix is not positive definite")
        return matrix
    # LAPACK sees the transpose, so its upper triangle is our lower one.
    factor, failed = lapack.dpotrf(matrix.T, lower=0, overwrite_a=1, clean=1)
    if failed or not np.isfinite(factor.diagonal()).all():
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    if keep is not None:
        keep[:] = factor.T
    return lapack.dtrtri(factor, lower=0, overwrite_c=1)[0].T


def inverse_cholesky(A: Array, factor: Array | None = None) -> Array:
    """Return L⁻¹, overwriting ``A`` = L Lᵀ. ``factor``, if given as zeros, receives L."""
    size = len(A)
    if size <= TILE:
        return _invert_tile(A, factor)

    def update(k: slice, i: slice) -> None:
        A[i, k] -= A[i, : k.start] @ A[k, : k.start].T
        if i == k:
            A[k, k] = _invert_tile(A[k, k].copy(), None if factor is None else factor[k, k])

    def divide(k: slice, i: slice) -> None:
        A[i, k] = A[i, k] @ A[k, k].T
        if factor is not None:
            factor[i, k] = A[i, k]

    def invert(i: slice, row: Array, j: slice) -> None:
        A[i, j] = -(A[i, i] @ (row[:, j.start :] @ A[j.start : i.start, j]))

    for k in tiles(size):
        run(functools.partial(update, k), tiles(size, k.start))
        run(functools.partial(divide, k), tiles(size, k.stop))
        A[k, k.stop :] = 0
    for i in tiles(size):
        run(functools.partial(invert, i, A[i, : i.start].copy()), tiles(i.start))
    return A


@kernel
def row_squares(matrix: Array) -> Array:
    """Each row's squared length, from one pass in the order of memory."""
    rows, columns = matrix.shape
    out = np.zeros(rows)
    if matrix.flags.f_contiguous:
        for j in range(columns):
            for i in range(rows):
                out[i] += matrix[i, j] * matrix[i, j]
    else:
        for i in range(rows):
            for j in range(columns):
                out[i] += matrix[i, j] * matrix[i, j]
    return out


def triangular_times(T: Array, lower: bool, V: Array, step: int = TILE) -> Array:
    """T @ V, skipping the tiles of T that are zero."""
    if len(T) <= step:
        return T @ V
    out = np.empty((len(T), *V.shape[1:]), np.result_type(T, V))

    def fill(i: slice) -> None:
        checkpoint()
        used = slice(0, i.stop) if lower else slice(i.start, None)
        np.matmul(T[i, used], V[used], out=out[i])

    run(fill, tiles(len(T), step=step))
    return out


def triangular_square(T: Array, lower: bool) -> Array:
    """The lower triangle of T Tᵀ."""
    out = np.zeros(T.shape)

    def fill(pair: tuple[slice, slice]) -> None:
        i, j = pair
        used = slice(0, j.stop) if lower else slice(i.start, None)
        np.matmul(T[i, used], T[j, used].T, out=out[i, j])

    run(fill, [(i, j) for i in tiles(len(T)) for j in tiles(i.stop)])
    return out


def add_square(A: Array, out: Array) -> None:
    """Add the lower triangle of Aᵀ A to ``out``."""
    size = A.shape[1]
    for i in tiles(size, step=4 * TILE):
        checkpoint()
        out[i, i] += A[:, i].T @ A[:, i]
        for j in tiles(i.start, step=4 * TILE):
            out[i, j] += A[:, i].T @ A[:, j]


def mirror(A: Array) -> Array:
    """Copy the lower triangle to the upper, in place."""
    for i in tiles(len(A)):
        A[: i.start, i] = A[i, : i.start].T
        A[i, i] = np.tril(A[i, i]) + np.tril(A[i, i], -1).T
    return A


@kernel
def recentre(A: Array, shift: Array) -> None:
    """Turn the Gram matrix of [1, X] into that of [1, X - shift], in place."""
    centred = np.empty(len(A) - 1)
    for j in range(shift.size):
        raw = A[j + 1, 0]
        line = A[j + 1, 1:]
        centred[j] = A[j + 1, 0] = raw - shift[j] * A[0, 0]
        for k in range(j + 1):
            line[k] -= raw * shift[k] + shift[j] * centred[k]
