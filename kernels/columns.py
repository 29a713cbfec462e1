"""What building a model derives from its columns' statistics.

Each is one loop, where NumPy's dozen calls would be most of the cost of a small model.
"""

import math

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import kernel


@kernel
def scales(
    weight: float,
    mean: Array,
    squares: Array,
    low: Array,
    high: Array,
    varied: Array,
    nonzero: Array,
    out: Array,
) -> None:
    """A typical step in each column."""
    for j in range(len(out)):
        if not high[j] > low[j]:
            out[j] = 1.0
        elif not varied[j]:
            out[j] = (high[j] - low[j]) / 2
        else:
            out[j] = math.sqrt(squares[j] / weight)
            if nonzero[j] < weight / 2:
                mean_square = (squares[j] + weight * mean[j] ** 2) / nonzero[j]
                out[j] = max(out[j], math.sqrt(mean_square) / 2)


@kernel
def survey(mean: Array, squares: Array, low: Array, high: Array) -> tuple[int, int]:
    """The first column that float64 cannot square, or -1; and how many are constant but not 0."""
    constants = 0
    for j in range(len(mean)):
        span = high[j] - low[j]
        if not (squares[j] < 1e280 and abs(mean[j]) < 1e140 and (span > 1e-140 or span == 0)):
            return j, constants
        if span == 0 and mean[j] != 0:
            constants += 1
    return -1, constants


@kernel
def extents(centre: Array, low: Array, high: Array, out: Array) -> None:
    """Each column's largest distance from its centre."""
    for j in range(len(out)):
        out[j] = max(high[j] - centre[j], centre[j] - low[j])
