"""The curved part of a cubic polyharmonic spline."""

import math

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import kernel


@kernel
def add_cubed_distances(places: Array, weights: Array, points: Array, out: Array) -> None:
    """Add Σ weight × |point - place|³ to ``out``. Places are rows, and points are columns."""
    squares = np.empty(len(out))
    for j in range(len(places)):
        for i in range(len(out)):
            squares[i] = 0.0
        for axis in range(len(points)):
            for i in range(len(out)):
                gap = points[axis, i] - places[j, axis]
                squares[i] += gap * gap
        for i in range(len(out)):
            out[i] += weights[j] * squares[i] * math.sqrt(squares[i])
