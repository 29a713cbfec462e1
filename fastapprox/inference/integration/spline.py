"""Interpolation between scattered nodes."""

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.splines import add_cubed_distances


def spline(places: Array, values: Array, points: Array) -> Array:
    """The cubic polyharmonic spline through values at the rows of ``places``, at columns of points.

    It is a plane plus Σ cⱼ |x - xⱼ|³, where c is orthogonal to all planes. On one axis that is the
    natural cubic spline.
    """
    count, axes = places.shape
    squares = sum((along[:, None] - along) ** 2 for along in places.T)
    system = np.zeros((count + 1 + axes, count + 1 + axes))
    system[:count, :count] = squares * np.sqrt(squares)
    system[count, :count] = 1.0
    system[count + 1 :, :count] = places.T
    system[:count, count:] = system[count:, :count].T
    solution = np.linalg.solve(system, np.concatenate([values, np.zeros(1 + axes)]))
    out = solution[count] + solution[count + 1 :] @ points
    add_cubed_distances(places, solution[:count], points, out)
    return out
