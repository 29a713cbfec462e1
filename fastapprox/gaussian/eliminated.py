"""The sparse form of a precision whose largest factor has a small block for each level.

Sds and solves eliminate those blocks in one kernel call each, as `kernels.engine.factor` describes.
All else takes the general sparse factor, which is made on first use.
"""

from typing import Any

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.pattern import Pattern, pattern_from
from fastapprox.gaussian.conditional import NONE_HELD
from fastapprox.gaussian.sparse import Sparse
from fastapprox.kernels.engine import blocked
from fastapprox.kernels.engine.factor import Blocks, Factor


class Eliminated(Sparse):
    """A precision in centred coordinates, with one linear predictor.

    Attributes
    ----------
    blocks : Blocks
    order : ndarray
        The positions of the blocks' coefficients: the leading factor's, and then the core's.
    shift : ndarray or None
        As in `Sparse`.
    """

    blocks: Blocks
    order: Array
    held = NONE_HELD
    apart = np.zeros(0)

    def __init__(self, blocks: Blocks, order: Array, shift: Array | None) -> None:
        vars(self).update(blocks=blocks, order=order, shift=shift)

    def __reduce__(self) -> tuple[Any, ...]:
        return Eliminated, (self.blocks, self.order, self.shift)

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return len(self.order)

    @cached
    def _inverse(self) -> tuple[Factor, Array]:
        """The factor, and the variances."""
        return blocked.inverted(self.blocks, self.order)

    @cached
    def log_det(self) -> float:
        """Log det P."""
        return self._inverse[0].log_det

    def variances(self) -> Array:
        """The diagonal of Σ."""
        return self._inverse[1]

    def variances_along(self, direction: Array) -> Array:
        """The variance of the linear predictor at the row ``direction``."""
        return direction @ self.solve(direction[:, None])

    def solve(self, V: Array) -> Array:
        """Σ V."""
        return blocked.solved(self._inverse[0], self.order, self._columns(V)).reshape(V.shape)

    def times(self, V: Array) -> Array:
        """P V."""
        return blocked.multiplied(self.blocks, self.order, self._columns(V)).reshape(V.shape)

    def _columns(self, V: Array) -> Array:
        """A writable copy, since each other kind of array would compile the kernels again."""
        return np.array(V.reshape(self.dim, -1), np.float64, order="C")

    @cached
    def _core(self) -> Array:
        return self.order[self.dim - len(self.blocks.core) :]

    @cached
    def thin(self) -> Array:
        """The precision has no term of low rank."""
        return np.zeros((self.dim, 0))

    @cached
    def pattern(self) -> Pattern:
        """The whole core is the border, which must begin with the intercept."""
        _, q, levels = self.blocks.panel.shape
        # The column of one of a level's effects has an entry for each later effect of that level.
        places = np.arange(q * levels).reshape(q, levels)
        rows = np.concatenate([places[a + 1 :].T.ravel() for a in range(q)])
        starts = np.concatenate([[0], np.arange(q)[::-1].repeat(levels).cumsum()])
        order = np.concatenate([self.order[: places.size], np.sort(self._core)])
        return pattern_from(self.dim, order, places.size, starts, rows)

    @cached
    def values(self) -> Array:
        """For the columns before the shift is subtracted."""
        panel, core = self.blocks
        _, q, levels = panel.shape
        border = np.argsort(self._core)
        below = np.concatenate([panel[a + 1 : q, a].T.ravel() for a in range(q)])
        across = panel[q + border].reshape(-1, q * levels)
        corner = (core + np.tril(core, -1).T)[border][:, border]
        if self.shift is not None:
            means = np.concatenate([[0.0], self.shift])[self._core[border]]
            across += means[:, None] * across[0]
            corner += means[:, None] * corner[0]
            corner += corner[:, :1] * means
        diagonal = panel[range(q), range(q)].reshape(1, -1)
        columns = np.concatenate([diagonal, across]).T
        return np.concatenate([below, columns.ravel(), np.tril(corner).ravel()])
