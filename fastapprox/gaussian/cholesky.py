"""The Cholesky factor of a matrix on a pattern, less its border."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.blocks import SparseBlock
from fastapprox.design.pattern import Pattern
from fastapprox.kernels import cholesky as kernels
from fastapprox.kernels import linalg
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.runtime.threads import run


class SelectedInverse(NamedTuple):
    """A⁻¹ on the pattern, and on the whole of the core."""

    below: Array
    diagonal: Array
    core: Array


def _core_rows(pattern: Pattern) -> list[slice]:
    """Runs of the core's rows for threads to share, if the sparse columns give enough work."""
    many = pattern.starts[pattern.eliminated] > 2**14
    return linalg.tiles(pattern.core, step=max(pattern.core // (16 if many else 1), 1))


def sparse_columns(pattern: Pattern, below: Array, diagonal: Array) -> tuple[Array, Array]:
    """The ``below`` and ``pivots`` of the `Cholesky` factor; may raise LinAlgError."""
    factor = np.empty(pattern.starts[pattern.eliminated])
    pivots = np.empty(pattern.eliminated)
    structure = pattern.starts, pattern.rows, *pattern.by_row
    given = frozen(below), frozen(np.ascontiguousarray(diagonal))
    if not kernels.factor_columns(*structure, *given, factor, pivots):
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    return frozen(factor), frozen(pivots)


@dataclass(frozen=True, eq=False)
class Cholesky:
    """L, with A = L Lᵀ.

    Attributes
    ----------
    pattern : Pattern
    below, pivots : ndarray
        The eliminated columns below the diagonal, and the reciprocals of their diagonal.
    core : ndarray
        The inverse of L's dense last block, so that solves with it are products.
    """

    pattern: Pattern
    below: Array
    pivots: Array
    core: Array

    @classmethod
    def of(cls, pattern: Pattern, below: Array, diagonal: Array) -> "Cholesky":
        """Factor the matrix with these entries; may raise LinAlgError."""
        factor, pivots = sparse_columns(pattern, below, diagonal)
        core = np.zeros((pattern.core, pattern.core))
        if pattern.core:
            core.ravel()[pattern.core_slots] = below[len(factor) :]
            core.ravel()[:: len(core) + 1] = diagonal[pattern.eliminated :]
            given_rows = pattern.splits, pattern.rows, *pattern.by_row, factor, core
            run(lambda i: kernels.update_core(*given_rows, i.start, i.stop), _core_rows(pattern))
            core = linalg.inverse_cholesky(core)
        return cls(pattern, factor, pivots, core)

    @classmethod
    def given(cls, pattern: Pattern, below: Array, diagonal: Array, held: Array) -> "Cholesky":
        """The same without the columns that ``held`` marks, for which L⁻¹ has zeros."""
        if not held.any():
            return cls.of(pattern, below, diagonal)
        ties = held[pattern.rows] | held.repeat(np.diff(pattern.starts))
        factor = cls.of(pattern, np.where(ties, 0.0, below), np.where(held, 1.0, diagonal))
        sparse, core = np.split(held, [pattern.eliminated])
        factor.core[..., core] = 0
        return replace(factor, pivots=frozen(np.where(sparse, 0.0, factor.pivots)))

    @property
    def reciprocals(self) -> Array:
        """One over each entry of L's diagonal."""
        return np.concatenate([self.pivots, self.core.diagonal()])

    @property
    def log_det(self) -> float:
        """Log det A."""
        reciprocals = self.reciprocals
        return -2 * float(np.log(reciprocals[reciprocals != 0]).sum())

    @property
    def _arrays(self) -> tuple[Array, ...]:
        return self.pattern.starts, self.pattern.rows, self.below, self.pivots

    def forward(self, V: Array) -> None:
        """Overwrite ``V`` (size, k), which is in C order, with L⁻¹ V."""
        kernels.forward(*self._arrays, V)
        if len(self.core):
            rest = V[len(self.pivots) :]
            rest[:] = linalg.triangular_times(self.core, True, rest)

    def forward_border(self, V: Array) -> None:
        """The same for the columns that border A, which gives the factor's rows below L."""
        self.forward(V)

    def backward(self, V: Array) -> None:
        """Overwrite ``V`` (size, k), which is in C order, with L⁻ᵀ V."""
        if len(self.core):
            rest = V[len(self.pivots) :]
            rest[:] = linalg.triangular_times(self.core.T, False, rest)
        kernels.backward(*self._arrays, V)

    @cached
    def inverse(self) -> SelectedInverse:
        """Takahashi's selected inversion, which costs about as much as the factor did."""
        pattern = self.pattern
        core = self.core
        below = np.zeros(len(pattern.rows))
        diagonal = np.empty(pattern.size)
        structure = pattern.starts, pattern.splits, pattern.rows
        if len(core):
            core = linalg.mirror(linalg.triangular_square(core.T, False))
            given = *structure, *pattern.by_row, self.below, core, below
            run(lambda i: kernels.core_products(*given, i.start, i.stop), _core_rows(pattern))
            below[len(self.below) :] = core.ravel()[pattern.core_slots]
            diagonal[len(self.pivots) :] = core.diagonal()
        kernels.invert_columns(*structure, self.below, self.pivots, below, diagonal)
        return SelectedInverse(frozen(below), diagonal, frozen(core))

    def add_forms(self, block: SparseBlock, places: Array, wanted: Array, out: Array) -> None:
        """Add xᵀ A⁻¹ x to ``out`` for the ``wanted`` rows, whichever pairs of columns they have."""
        space = np.zeros(self.pattern.size), np.zeros(len(self.pivots), bool)
        given = *block.arrays, wanted, places, *self._arrays, self.inverse.core
        kernels.solved_forms(*given, *space, out)
