"""A distribution known by equally weighted draws."""

from collections.abc import Callable

import numpy as np

from fastapprox._arguments import check_size
from fastapprox._types import Array
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.distribution import Distribution


def central(draws: Array, level: float) -> Array:
    """The central interval of the draws along the last axis, which becomes one of 2."""
    return np.moveaxis(np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=-1), 0, -1)


class Draws(Distribution):
    """Equally weighted draws: intervals are their quantiles, and `sample` picks among them."""

    _points: Array  # of shape (dim, draws)

    def __init__(self, points: Array) -> None:
        vars(self).update(_points=points, _theta=points.mean(1), _centring=Centring())

    def _variances(self) -> Array:
        return self._points.var(1)

    def _square_root(self) -> Array:
        return (self._points - self._theta[:, None]) / np.sqrt(self._points.shape[1])

    def _intervals(self, positions: Array | slice, level: float) -> Array:
        points = self._points[positions]
        return central(points, level) if len(points) else np.empty((0, 2))

    def _draw(self, rng: np.random.Generator, size: int) -> Array:
        return self._draw_paired(rng, size, 1)[0]

    def _draw_paired(self, rng: np.random.Generator, size: int, others: int) -> tuple[Array, Array]:
        count = self._points.shape[1]  # no draw comes again until all have come
        if size < count // 50:
            picks = rng.choice(count, size, replace=False)
        else:
            picks = rng.permutation(np.resize(rng.permutation(count), size))
        return self._points[:, picks], picks * others // count

    def _representatives(self, rng: np.random.Generator, size: int) -> Array:
        return self._points

    def _positive(self, positions: Array) -> Array:
        return (self._points[positions] > 0).mean(1)

    def _marginal(self, positions: Array) -> "Draws":
        return Draws(self._points[positions])

    def _mapped(self, columns: Array) -> "Draws":
        check_size((columns.shape[1], self._points.shape[1]), "contrast", "Ask for fewer.")
        return Draws(columns.T @ self._points)

    def _transformed(self, function: Callable[[Array], Array], level: float) -> Array:
        values = function(self._points.T).T
        return np.column_stack([values.mean(1), values.std(1), central(values, level)])
