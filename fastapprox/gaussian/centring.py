"""Centred coordinates, in which the intercept is the linear predictor at the column means."""

import numpy as np

from fastapprox._immutable import immutable
from fastapprox._types import Array


@immutable(eq=False)
class Centring:
    """The shear between centred coordinates and the user's. Slopes are the same in both.

    On the user's scale, a timestamp's slope and the intercept correlate beyond what float64 can
    hold. Arrays here have the coefficients on their first axis, one block for each predictor.

    Attributes
    ----------
    centre : ndarray or None
        The column means; None if the two coordinates are the same.
    far : ndarray or None
        Marks the columns whose mean dwarfs their spread.
    intercept_count : int
        How many coefficients begin a block, all of which shift alike. An ordinal model's cutpoints
        are such; its rows are centred beforehand, so ``far`` is None.
    """

    centre: Array | None = None
    far: Array | None = None
    intercept_count: int = 1

    def _blocks(self, V: Array) -> Array:
        assert self.centre is not None
        size = len(self.centre) + self.intercept_count
        return V.reshape(len(V) // size, size, V.size // max(len(V), 1))

    def to_user(self, theta: Array, sign: float = 1.0) -> Array:
        """Points or displacements, in the user's coordinates."""
        if self.centre is None:
            return theta
        w = np.array(theta, order="C")
        k = self.intercept_count
        if len(w) == len(self.centre) + k and w.ndim == 1:  # the usual case, in a third of the time
            w[:k] -= sign * (self.centre @ w[k:])
            return w
        blocks = self._blocks(w)
        blocks[:, :k] -= sign * (self.centre @ blocks[:, k:])[:, None]
        return w

    def from_user(self, w: Array) -> Array:
        """The inverse of `to_user`."""
        return self.to_user(w, -1.0)

    def gradient_to_user(self, gradient: Array, sign: float = 1.0) -> Array:
        """Gradients or contrasts, in the user's coordinates."""
        if self.centre is None or not gradient.size:
            return gradient
        moved = np.array(gradient, order="C")
        blocks = self._blocks(moved)
        k = self.intercept_count
        blocks[:, k:] += sign * self.centre[:, None] * blocks[:, :k].sum(1, keepdims=True)
        return moved

    def gradient_from_user(self, gradient: Array) -> Array:
        """The inverse of `gradient_to_user`."""
        return self.gradient_to_user(gradient, -1.0)

    def intercepts(self, dim: int) -> Array:
        """Positions of the coefficients that differ between the two coordinates."""
        if self.centre is None:
            return np.arange(0)
        k = self.intercept_count
        return np.array([at + j for at in range(0, dim, len(self.centre) + k) for j in range(k)])

    def seen_from(self, other: "Centring") -> "Centring":
        """The map to ``other``'s coordinates, with no detour through the user's."""
        if other.centre is None:
            return self
        gap = -other.centre if self.centre is None else self.centre - other.centre
        return Centring(gap, None, other.intercept_count) if gap.any() else Centring()
