"""The few operations on vectors and small matrices that whole fits are written in.

Numba's array expressions and LAPACK calls take seconds each to compile. These loops take little.
Those that the search for hyperparameters uses have NumPy's form too, since Python also runs it.
"""

import math

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.elementary import log
from fastapprox.kernels.runtime.routines import routine, routine_or
from fastapprox.kernels.simd import LANES, full, load, pointer, scratch_space, store, where
from fastapprox.kernels.simd import total as sum_of_lanes

_MOST_SWEEPS = 30  # of Jacobi's method, which takes about five
_lane_space = scratch_space(LANES)


@routine_or(np.dot)
def dot(x: Array, y: Array) -> float:
    """The inner product. Two sums run at once, to hide the latency of adding."""
    n = len(x)
    body = n - n % (2 * LANES)
    a = pointer(x, 0)
    b = pointer(y, 0)
    even = odd = full(0.0)
    for i in range(0, body, 2 * LANES):
        even += load(a, i, LANES) * load(b, i, LANES)
        odd += load(a, i + LANES, LANES) * load(b, i + LANES, LANES)
    result = sum_of_lanes(even + odd)
    for i in range(body, n):
        result += x[i] * y[i]
    return result


@routine
def dots(x: Array, rows: Array, out: Array) -> None:
    """Write the inner product with each row in ``out``. Four at a time share the loads of ``x``."""
    n = len(x)
    body = n - n % LANES
    grouped = len(rows) - len(rows) % 4
    for row in range(0, grouped, 4):
        start = pointer(rows, row * n)
        first = second = third = fourth = full(0.0)
        for i in range(0, body, LANES):
            shared = load(pointer(x, 0), i, LANES)
            first += shared * load(start, i, LANES)
            second += shared * load(start, n + i, LANES)
            third += shared * load(start, 2 * n + i, LANES)
            fourth += shared * load(start, 3 * n + i, LANES)
        for k, sums in enumerate((first, second, third, fourth)):
            out[row + k] = sum_of_lanes(sums)
            for i in range(body, n):
                out[row + k] += x[i] * rows[row + k, i]
    for row in range(grouped, len(rows)):
        out[row] = dot(x, rows[row])


@routine
def total(x: Array) -> float:
    """The sum."""
    sums = full(0.0)
    for i in range(0, len(x), LANES):
        sums += load(pointer(x, 0), i, len(x) - i)
    return sum_of_lanes(sums)


@routine_or(lambda out, factor, x: np.add(out[: len(x)], factor * x, out=out[: len(x)]))
def add_multiple(out: Array, factor: float, x: Array) -> None:
    """Add ``factor`` × ``x`` to ``out``, as far as ``x`` reaches."""
    n = len(x)
    body = n - n % LANES
    target = pointer(out, 0)
    for i in range(0, body, LANES):
        store(target, i, LANES, load(target, i, LANES) + factor * load(pointer(x, 0), i, LANES))
    for i in range(body, n):
        out[i] += factor * x[i]


@routine
def add_product(out: Array, factor: float, x: Array, y: Array) -> None:
    """Add ``factor`` × ``x`` × ``y`` to ``out``, entry by entry."""
    n = len(x)
    body = n - n % LANES
    target = pointer(out, 0)
    for i in range(0, body, LANES):
        product = load(pointer(x, 0), i, LANES) * load(pointer(y, 0), i, LANES)
        store(target, i, LANES, load(target, i, LANES) + factor * product)
    for i in range(body, n):
        out[i] += factor * x[i] * y[i]


@routine_or(lambda x, factor, y: x + factor * y)
def plus(x: Array, factor: float, y: Array) -> Array:
    """A new vector, ``x`` + ``factor`` × ``y``. In a kernel, ``y`` may end early."""
    out = np.empty(len(x))
    for i in range(len(y)):
        out[i] = x[i] + factor * y[i]
    for i in range(len(y), len(x)):
        out[i] = x[i]
    return out


@routine_or(np.multiply)
def product(x: Array, y: Array) -> Array:
    """A new vector, ``x`` × ``y`` entry by entry."""
    out = np.empty(len(x))
    for i in range(len(x)):
        out[i] = x[i] * y[i]
    return out


@routine_or(np.append)
def joined(first: Array, second: Array) -> Array:
    """One vector after the other."""
    out = np.zeros(len(first) + len(second))
    add_multiple(out, 1.0, first)
    add_multiple(out[len(first) :], 1.0, second)
    return out


@routine_or(lambda x: np.fmax.reduce(abs(x), initial=0.0))
def largest(x: Array) -> float:
    """The largest absolute value, ignoring NaN."""
    top = full(0.0)
    for i in range(0, len(x), LANES):
        size = abs(load(pointer(x, 0), i, len(x) - i))
        top = where(size > top, size, top)
    lanes = _lane_space()
    store(lanes, 0, LANES, top)
    result = 0.0
    for lane in range(LANES):
        result = max(result, lanes[lane])
    return result


@routine
def sum_of_logs(x: Array) -> float:
    """Σ log x, which is NaN unless all are positive and finite."""
    body = len(x) - len(x) % LANES
    sums = full(0.0)
    for i in range(0, body, LANES):
        value = load(pointer(x, 0), i, LANES)
        sums += where((value > 0.0) & (value < math.inf), log(value), math.nan)
    result = sum_of_lanes(sums)
    for i in range(body, len(x)):
        result += math.log(x[i]) if 0 < x[i] < math.inf else math.nan
    return result


@routine
def inverse(matrix: Array, size: int) -> tuple[Array, Array]:
    """The inverse of a positive definite matrix's leading block, by the sweep operator.

    Only the lower triangle is read. The second result has the pivots, whose product is the
    determinant. If one is not positive, then the block was not positive definite.

    Each sweep adds an outer product, which is symmetric to the last bit. Plain Gauss-Jordan rounds
    the two triangles differently, and a quadratic form in one of them then errs by the square of
    the condition number.
    """
    out = np.empty((size, size))
    for i in range(size):
        for j in range(i + 1):
            out[i, j] = out[j, i] = -matrix[i, j]
    pivots = np.empty(size)
    scaled = np.empty(size)
    for k in range(size):
        pivots[k] = -out[k, k]
        scale = 1 / math.sqrt(pivots[k])
        for j in range(size):
            scaled[j] = scale * out[k, j]
        for i in range(size):
            add_multiple(out[i], scaled[i], scaled)
        for j in range(size):
            out[k, j] = out[j, k] = scale * scaled[j]
        out[k, k] = 1 / pivots[k]
    return out, pivots


@routine
def matrix_product(left: Array, right: Array) -> Array:
    """The product of two small matrices."""
    out = np.zeros((len(left), right.shape[1]))
    for i in range(len(left)):
        for k in range(len(right)):
            add_multiple(out[i], left[i, k], right[k])
    return out


@routine_or(lambda matrix, x: matrix @ x[: matrix.shape[1]])
def matrix_times(matrix: Array, x: Array) -> Array:
    """A matrix times the first entries of a vector."""
    out = np.empty(len(matrix))
    for i in range(len(matrix)):
        out[i] = dot(matrix[i], x)
    return out


@routine_or(np.dot)
def times_matrix(x: Array, matrix: Array) -> Array:
    """A vector times a matrix."""
    out = np.zeros(matrix.shape[1])
    for i in range(len(matrix)):
        add_multiple(out, x[i], matrix[i])
    return out


@routine
def cholesky(matrix: Array) -> Array:
    """The upper triangular U with Uᵀ U = ``matrix``. It has NaN if there is none."""
    size = len(matrix)
    upper = np.zeros((size, size))
    for i in range(size):
        row = matrix[i, i:].copy()
        for k in range(i):
            add_multiple(row, -upper[k, i], upper[k, i:])
        add_multiple(upper[i, i:], 1 / math.sqrt(row[0]), row)
    return upper


@routine
def _rotate(matrix: Array, i: int, j: int, cosine: float, sine: float) -> None:
    """Turn two rows in their plane."""
    for k in range(len(matrix)):
        first = matrix[i, k]
        matrix[i, k] = cosine * first - sine * matrix[j, k]
        matrix[j, k] = sine * first + cosine * matrix[j, k]


def _eigen_by_lapack(matrix: Array) -> tuple[Array, Array]:
    values, vectors = np.linalg.eigh(matrix)
    return values, vectors.T


@routine_or(_eigen_by_lapack)
def eigen(matrix: Array) -> tuple[Array, Array]:
    """A symmetric matrix's eigenvalues, and its eigenvectors as rows, by Jacobi's method."""
    size = len(matrix)
    # The rotated matrix is V A Vᵀ. Holding V and V A lets rotations act on rows alone.
    images = matrix.copy()
    vectors = np.zeros((size, size))
    values = np.empty(size)
    for i in range(size):
        vectors[i, i] = 1.0
        values[i] = matrix[i, i]
    for _ in range(_MOST_SWEEPS):
        settled = True
        for i in range(size):
            for j in range(i):
                off = dot(images[i], vectors[j])
                if abs(off) > 1e-11 * (abs(values[i]) + abs(values[j])):
                    settled = False
                    ratio = (values[j] - values[i]) / (2 * off)
                    tangent = math.copysign(1.0, ratio) / (abs(ratio) + math.sqrt(1 + ratio**2))
                    cosine = 1 / math.sqrt(1 + tangent**2)
                    _rotate(images, i, j, cosine, tangent * cosine)
                    _rotate(vectors, i, j, cosine, tangent * cosine)
                    values[i] -= tangent * off
                    values[j] += tangent * off
        if settled:
            break
    return values, vectors
