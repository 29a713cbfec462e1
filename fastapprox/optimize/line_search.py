"""A search along one direction, for losses that may be infinite in places."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fastapprox._types import Array

LossAndGradient = Callable[[Array], tuple[float, Array]]


Box = tuple[Array, Array]


@dataclass(frozen=True)
class Point:
    """A position with its loss and gradient."""

    x: Array
    loss: float
    gradient: Array

    @classmethod
    def at(cls, function: LossAndGradient, x: Array) -> "Point":
        """Evaluate ``function`` at ``x``."""
        return cls(x, *function(x))

    def blocked(self, box: Box | None) -> Array:
        """Which coordinates are on a limit, and pushed against it."""
        if box is None:
            return np.zeros(len(self.x), dtype=bool)
        low, high = box
        return ((self.x <= low) & (self.gradient > 0)) | ((self.x >= high) & (self.gradient < 0))


def line_search(
    function: LossAndGradient, point: Point, direction: Array, box: Box | None = None
) -> Point | None:
    """A point along ``direction`` that meets the weak Wolfe conditions, or at least is lower."""
    slope = float(point.gradient @ direction)
    short, long, size = 0.0, np.inf, 1.0
    best = None
    for _ in range(40):
        free = point.x + size * direction
        x = free if box is None else np.clip(free, *box)
        new = Point.at(function, x)
        if new.loss == -np.inf:
            return new
        promised = min(float(point.gradient @ (x - point.x)), 0.0)
        if new.loss < point.loss + 1e-4 * promised and np.isfinite(new.gradient).all():
            best, short = new, size
            if new.gradient @ direction >= 0.9 * slope or (x != free).any():
                break
        elif best is None and -size * slope < np.spacing(abs(point.loss)):
            break  # Any gain would be lost in rounding.
        else:
            long = size
        size = 3 * size if long == np.inf else (short + long) / (2 if short else 4)
    return best
