"""A search along one direction, for losses that may be infinite in places."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from fastapprox._types import Array

# Gives the loss, its gradient, and any further fields of the caller's kind of `Point`.
LossAndGradient = Callable[[Array], tuple[Any, ...]]


Box = tuple[Array, Array]


@dataclass(frozen=True)
class Point:
    """A position with its loss and gradient."""

    x: Array
    loss: float
    gradient: Array

    @classmethod
    def at(cls, function: LossAndGradient, x: Array) -> Self:
        """Evaluate ``function`` at ``x``."""
        return cls(x, *function(x))

    @property
    def finite(self) -> bool:
        """Whether nothing overflowed."""
        return bool(abs(self.loss) < 1e250 and abs(self.gradient).max() < 1e250)

    def blocked(self, box: Box | None) -> Array:
        """Which coordinates are on a limit, and pushed against it."""
        if box is None:
            return np.zeros(len(self.x), dtype=bool)
        low, high = box
        return ((self.x <= low) & (self.gradient > 0)) | ((self.x >= high) & (self.gradient < 0))


P = TypeVar("P", bound=Point)


def line_search(
    function: LossAndGradient,
    point: P,
    direction: Array,
    box: Box | None = None,
    convex: bool = False,
) -> P | None:
    """A point along ``direction`` that meets the weak Wolfe conditions, or at least is lower.

    A ``convex`` loss takes the first lower point, which its slope shows even where rounding hides
    the fall.
    """
    slope = float(point.gradient @ direction)
    short = 0.0
    long = np.inf
    size = 1.0
    best = None
    for _ in range(200 if convex else 40):
        free = point.x + size * direction
        new = point.at(function, free if box is None else np.clip(free, *box))
        if new.loss == -np.inf and not convex:
            return new
        rise = np.inf
        end_slope = np.inf
        if new.finite:
            rise = new.loss - point.loss
            end_slope = float(new.gradient @ direction)
        level = rise <= 1e-12 * abs(point.loss) and end_slope < -slope
        if convex and (end_slope <= 0 or level):
            return new
        if rise < 1e-4 * min(float(point.gradient @ (new.x - point.x)), 0.0):
            best = new
            short = size
            if convex or end_slope >= 0.9 * slope or (new.x != free).any():
                break
        elif not (convex or best) and -size * slope < np.spacing(abs(point.loss)):
            break  # Any gain would be lost in rounding.
        else:
            long = size
        size = 3 * size if long == np.inf else (short + long) / (2 if short else 4)
    return best
