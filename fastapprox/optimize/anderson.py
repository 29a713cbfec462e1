"""Anderson acceleration of a fixed-point iteration x ← g(x).

The next x mixes the latest iterates in the proportions that make their residuals g(x) - x cancel
best. Vectors are opaque here, since they may live on other machines: the caller takes their inner
products and their sums.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastapprox._types import Array

_MEMORY = 8


@dataclass(frozen=True)
class Anderson:
    """The latest iterates.

    Attributes
    ----------
    vectors : tuple
        x and g(x) in turn, oldest first.
    products : ndarray
        Inner products of their residuals.
    damping, ceiling : float
        How much of the mixed residual a step takes, and the most that it ever may.
    """

    vectors: tuple[Any, ...]
    products: Array = field(default_factory=lambda: np.ones((1, 1)))
    damping: float = 1.0
    ceiling: float = 1.0

    def weights(self) -> Array:
        """The weight of each of ``vectors`` in the next x."""
        shares = np.ones(1)
        if len(self.products) > 1:
            scale = 1 / np.sqrt(np.maximum(self.products.diagonal(), 1e-300))
            scaled = self.products * scale * scale[:, None] + 1e-10 * np.eye(len(scale))
            shares = scale * np.linalg.solve(scaled, scale / scale.max())
        return np.outer(shares / shares.sum(), [1 - self.damping, self.damping]).ravel()

    def extended(self, x: Any, image: Any, products: Callable[..., Array]) -> "Anderson":
        """With one more iterate; ``products(*vectors)`` gives those of the residuals."""
        vectors = (*self.vectors[-2 * _MEMORY :], x, image)
        damping = min(self.ceiling, 1.25 * self.damping)
        return Anderson(vectors, products(*vectors), damping, self.ceiling)

    def restarted(self) -> "Anderson":
        """After a bad step: only the latest iterate, with more damping if it was already alone."""
        alone = len(self.products) == 1
        damping = self.damping / (2 if alone else 1)
        return Anderson(self.vectors[-2:], damping=damping, ceiling=self.ceiling)
