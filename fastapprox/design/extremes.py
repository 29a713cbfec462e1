"""What the checks on a vector of numbers need to know of it, from one pass."""

import numpy as np

from fastapprox._arguments import is_dask
from fastapprox._types import Array, PerRow
from fastapprox.kernels import responses as kernels


def extremes(vector: PerRow) -> tuple[float, float, bool]:
    """The least and the greatest of float64 values, NaN if any is; and whether all are whole."""
    if not is_dask(vector):
        return kernels.extremes(vector)
    lows, highs, whole = vector.map_blocks(_of_chunk, dtype=float).compute().reshape(-1, 3).T
    return float(lows.min()), float(highs.max()), bool(whole.all())


def _of_chunk(chunk: Array) -> Array:
    return np.array(kernels.extremes(np.array(chunk, np.float64)))
