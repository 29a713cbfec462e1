"""Limited-memory BFGS, for losses that may be infinite in places."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from fastapprox._types import Array
from fastapprox.optimize.line_search import Box, LossAndGradient, Point, line_search

# Past steps are kept up to this many, and up to this many numbers in all.
_MEMORY = 20
_MEMORY_SIZE = 2**25


class InverseHessian:
    """A guess at the inverse Hessian, ``precondition``, corrected by the latest steps."""

    def __init__(self, precondition: Callable[[Array], Array], size: int) -> None:
        self.precondition = precondition
        self.scale = 1.0
        memory = min(max(_MEMORY_SIZE // (2 * size), 3), _MEMORY)
        self.pairs: deque[tuple[Array, Array, float]] = deque(maxlen=memory)

    def times(self, gradient: Array) -> Array:
        """The product with a vector, by the two-loop recursion."""
        weights = []
        for step, change, curvature in reversed(self.pairs):
            weights.append(step @ gradient / curvature)
            gradient = gradient - weights[-1] * change
        product = self.scale * self.precondition(gradient)
        for (step, change, curvature), weight in zip(self.pairs, reversed(weights), strict=True):
            product += (weight - change @ product / curvature) * step
        return product

    def update(self, step: Array, change: Array) -> None:
        """Learn from a step and the change that it made in the gradient."""
        curvature = float(step @ change)
        if 1e-300 < curvature < np.inf:
            self.pairs.append((step, change, curvature))
            self.scale = curvature / (float(change @ self.precondition(change)) or curvature)

    def forget(self) -> None:
        """Go back to the guess."""
        self.pairs.clear()
        self.scale = 1.0


def descend(
    function: LossAndGradient, point: Point, inverse: InverseHessian, box: Box | None = None
) -> Iterator[tuple[Point, float]]:
    """Yield ever lower points, each with the length in sds of the step that led to it.

    The caller decides when to stop; the iteration itself ends when no lower point can be found.
    """
    while True:
        free = ~point.blocked(box)
        direction = -inverse.times(point.gradient * free) * free
        length = np.sqrt(max(-float(direction @ point.gradient), 0.0))
        if not inverse.pairs:  # A short first step stays in the basin of the start.
            direction /= max(length, 1.0)
        new = line_search(function, point, direction, box) if 0 < length < np.inf else None
        if new is None:
            if not inverse.pairs:
                return
            inverse.forget()
            continue
        inverse.update(new.x - point.x, (new.gradient - point.gradient) * free)
        point = new
        yield point, float(length)
