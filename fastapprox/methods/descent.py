"""Limited-memory BFGS, for losses that may be infinite in places."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from fastapprox._types import Array

LossAndGradient = Callable[[Array], tuple[float, Array]]
Box = tuple[Array, Array]

_MEMORY = 20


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


def descend(
    function: LossAndGradient,
    point: Point,
    precondition: Callable[[Array], Array],
    box: Box | None = None,
) -> Iterator[tuple[Point, float]]:
    """Yield ever lower points, each with the length in sds of the step that led to it.

    ``precondition`` applies a guess at the inverse Hessian. The caller decides when to stop; the
    iteration itself ends when no lower point can be found.
    """
    pairs: deque[tuple[Array, Array, float]] = deque(maxlen=_MEMORY)
    factor = 1.0
    while True:
        free = ~point.blocked(box)
        direction = -point.gradient * free
        weights = []
        for step, change, curvature in reversed(pairs):
            weights.append(step @ direction / curvature)
            direction -= weights[-1] * change
        direction = factor * precondition(direction)
        for (step, change, curvature), weight in zip(pairs, reversed(weights), strict=True):
            direction += (weight - change @ direction / curvature) * step
        direction *= free
        length = np.sqrt(max(-float(direction @ point.gradient), 0.0))
        if not pairs:  # A short first step stays in the basin of the start.
            direction /= max(length, 1.0)
        new = line_search(function, point, direction, box) if 0 < length < np.inf else None
        if new is None:
            if not pairs:
                return
            pairs.clear()
            continue
        step, change = new.x - point.x, (new.gradient - point.gradient) * free
        curvature = float(step @ change)
        if 1e-300 < curvature < np.inf:
            pairs.append((step, change, curvature))
            factor = curvature / (float(change @ precondition(change)) or curvature)
        point = new
        yield point, float(length)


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
