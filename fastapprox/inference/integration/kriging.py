"""Universal kriging from a function's values and slopes (Morris, Mitchell and Ylvisaker, 1993).

The function is a linear combination of known trends, plus a Gaussian process whose correlation
between the points u and v is exp(-|u - v|² / 2).
"""

import numpy as np
from scipy.linalg import solve_triangular

from fastapprox._types import Array


def _correlations(first: Array, second: Array) -> Array:
    """Between two sets of rows."""
    squares = np.vecdot(first, first)[:, None] + np.vecdot(second, second) - 2 * first @ second.T
    return np.exp(-squares / 2)


def _covariance_of_readings(points: Array, levels: Array, directions: Array) -> Array:
    """Of level × f(point) + direction · ∇f(point), for the rows of all three."""
    along_own = np.vecdot(directions, points)
    factors = (levels - along_own)[:, None] + directions @ points.T
    return (factors * factors.T + directions @ directions.T) * _correlations(points, points)


class Kriging:
    """The function's conditional mean, given some readings at each of some nodes.

    In every argument, a node's first entry is a value and the others are slopes.

    Parameters
    ----------
    points : ndarray of shape (nodes, readings, coordinates)
        Where each node is, and the directions in which its slopes are read.
    trends : ndarray of shape (nodes, readings, trends)
    readings : ndarray of shape (nodes, readings)
    errors : ndarray of shape (readings,)
        Their sds, in units of the process's.
    """

    def __init__(self, points: Array, trends: Array, readings: Array, errors: Array) -> None:
        nodes, count, _ = points.shape
        self._points = points[:, 0]
        is_value = np.arange(count) == 0
        directions = np.where(is_value[:, None], 0.0, points)
        covariance = _covariance_of_readings(
            self._points.repeat(count, 0), np.tile(is_value, nodes), np.concatenate(directions)
        )
        root = np.linalg.cholesky(covariance + np.diag(np.tile(errors**2, nodes)))
        white = solve_triangular(root, np.c_[np.concatenate(trends), readings.ravel()], lower=True)
        # Generalised least squares, in which some trends may be nearly collinear.
        self._coefficients = np.linalg.lstsq(white[:, :-1], white[:, -1])[0]
        residuals = white[:, -1] - white[:, :-1] @ self._coefficients
        weights = solve_triangular(root.T, residuals).reshape(nodes, count)
        # Each node adds a plane, times the correlation with that node.
        self._slopes = np.vecdot(weights[:, None], directions.mT)
        self._intercepts = weights[:, 0] - np.vecdot(self._slopes, self._points)

    def at(self, points: Array, trends: Array) -> Array:
        """The values at these rows."""
        planes = self._intercepts + points @ self._slopes.T
        return trends @ self._coefficients + np.vecdot(planes, _correlations(points, self._points))
