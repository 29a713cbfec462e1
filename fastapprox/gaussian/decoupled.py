"""A cheap stand-in for the sparse form, which never factors the dense core.

Once the sparse columns are eliminated, the core's Schur complement is replaced by the block of each
level. Two levels of a large crossed factor share few neighbours, so that drops little. The
variances are the exact derivatives of the log determinant that results, so a search sees one
consistent function. Solves are exact, by conjugate gradients which that factor preconditions.
"""

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.pattern import Pattern
from fastapprox.gaussian.cholesky import Cholesky, SelectedInverse, sparse_columns
from fastapprox.gaussian.sparse import Sparse
from fastapprox.kernels import cholesky as kernels
from fastapprox.kernels.runtime.jit import frozen

_RELATIVE_ERROR = 1e-5
_MOST_STEPS = 200


class _BlockCore(Cholesky):
    """Its ``core`` is a band, as in `design.core_blocks`: the inverse factors of those blocks."""

    @classmethod
    def of(cls, pattern: Pattern, below: Array, diagonal: Array) -> "_BlockCore":
        factor, pivots = sparse_columns(pattern, below, diagonal)
        blocks = pattern.core_blocks
        left = np.zeros((blocks.width, pattern.core))
        left.ravel()[blocks.own_bands] = below[blocks.own]
        products = factor[blocks.first] * factor[blocks.second]
        left -= np.bincount(blocks.pair_bands, products, left.size).reshape(left.shape)
        explained = np.bincount(pattern.rows[: len(factor)], factor**2, pattern.size)
        left[0] = (diagonal - explained)[pattern.eliminated :]
        inverses = np.linalg.inv(np.linalg.cholesky(blocks.as_squares(left)))
        return cls(pattern, factor, pivots, blocks.as_band(inverses))

    @property
    def reciprocals(self) -> Array:
        return np.concatenate([self.pivots, self.core[0]])

    def forward(self, V: Array) -> None:
        kernels.forward(*self._arrays, V)
        rest = V[len(self.pivots) :]
        product = self.core[0, :, None] * rest
        for k in range(1, len(self.core)):
            product[k:] += self.core[k, :-k, None] * rest[:-k]
        rest[:] = product

    def forward_border(self, V: Array) -> None:
        # To keep the core's ties to the border, without its own, could make the whole indefinite.
        kernels.forward(*self._arrays, V)
        V[len(self.pivots) :] = 0

    def backward(self, V: Array) -> None:
        rest = V[len(self.pivots) :]
        product = self.core[0, :, None] * rest
        for k in range(1, len(self.core)):
            product[:-k] += self.core[k, :-k, None] * rest[k:]
        rest[:] = product
        kernels.backward(*self._arrays, V)

    @cached
    def inverse(self) -> SelectedInverse:
        pattern = self.pattern
        blocks = pattern.core_blocks
        roots = blocks.as_squares(self.core)
        band = blocks.as_band(roots.mT @ roots)
        diagonal = np.concatenate([np.zeros(pattern.eliminated), band[0]])
        count = len(self.below)
        below = np.zeros(len(pattern.rows))
        below[:count] = self.below * diagonal[pattern.rows[:count]]
        across = band.ravel()[blocks.pair_bands]
        np.add.at(below, blocks.first, across * self.below[blocks.second])
        np.add.at(below, blocks.second, across * self.below[blocks.first])
        below[blocks.own] = band.ravel()[blocks.own_bands]
        structure = pattern.starts, pattern.splits, pattern.rows
        kernels.invert_columns(*structure, self.below, self.pivots, below, diagonal)
        # Only rows that were not fitted would read the whole core.
        return SelectedInverse(frozen(below), diagonal, np.empty((0, 0)))


class Decoupled(Sparse):
    """Its products and solves are exact. Its variances and determinant serve only to steer."""

    _factor_kind = _BlockCore

    def solve(self, V: Array) -> Array:
        """Σ V."""
        residual = np.array(V, np.float64).reshape(self.dim, -1)
        solution = np.zeros(residual.shape)
        direction = super().solve(residual)
        norms = np.vecdot(residual.T, direction.T)
        enough = _RELATIVE_ERROR**2 * norms
        for _ in range(_MOST_STEPS):
            moving = norms > enough
            if not moving.any():
                break
            product = self.times(direction)
            step = _ratio(norms, np.vecdot(direction.T, product.T), moving)
            solution += step * direction
            residual -= step * product
            preconditioned = super().solve(residual)
            before = norms
            norms = np.vecdot(residual.T, preconditioned.T)
            direction = preconditioned + _ratio(norms, before, moving) * direction
        return solution.reshape(V.shape)


def _ratio(top: Array, bottom: Array, wanted: Array) -> Array:
    return np.divide(top, bottom, out=np.zeros(len(top)), where=wanted)
