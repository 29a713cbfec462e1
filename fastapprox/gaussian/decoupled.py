"""A cheap stand-in for the sparse form, which never factors the dense core.

Once the sparse columns are eliminated, the core's Schur complement is replaced by its diagonal. Two
levels of a large crossed factor share few neighbours, so that drops little. The variances are the
exact derivatives of the log determinant that results, so a search sees one consistent function.
Solves are exact, by conjugate gradients with that factor as the preconditioner.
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


class _DiagonalCore(Cholesky):
    """Its ``core`` is a vector: one over the root of the Schur complement's diagonal."""

    @classmethod
    def of(cls, pattern: Pattern, below: Array, diagonal: Array) -> "_DiagonalCore":
        factor, pivots = sparse_columns(pattern, below, diagonal)
        explained = np.bincount(pattern.rows[: len(factor)], factor**2, pattern.size)
        left = (diagonal - explained)[pattern.eliminated :]
        if not (left > 0).all():
            raise np.linalg.LinAlgError("the matrix is not positive definite")
        return cls(pattern, factor, pivots, left**-0.5)

    @property
    def reciprocals(self) -> Array:
        return np.concatenate([self.pivots, self.core])

    def forward(self, V: Array) -> None:
        kernels.forward(*self._arrays, V)
        V[len(self.pivots) :] *= self.core[:, None]

    def forward_border(self, V: Array) -> None:
        # To keep the core's ties to the border, without its own, could make the whole indefinite.
        kernels.forward(*self._arrays, V)
        V[len(self.pivots) :] = 0

    def backward(self, V: Array) -> None:
        V[len(self.pivots) :] *= self.core[:, None]
        kernels.backward(*self._arrays, V)

    @cached
    def inverse(self) -> SelectedInverse:
        pattern = self.pattern
        count = len(self.below)
        diagonal = np.concatenate([np.zeros(pattern.eliminated), self.core**2])
        below = np.zeros(len(pattern.rows))
        below[:count] = self.below * diagonal[pattern.rows[:count]]
        structure = pattern.starts, pattern.splits, pattern.rows
        kernels.invert_columns(*structure, self.below, self.pivots, below, diagonal)
        # Only rows that were not fitted would read the whole core.
        return SelectedInverse(frozen(below), diagonal, np.empty((0, 0)))


class Decoupled(Sparse):
    """Its products and solves are exact. Its variances and determinant serve only to steer."""

    _factor_kind = _DiagonalCore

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
