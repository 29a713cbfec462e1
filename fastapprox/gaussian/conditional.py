"""The covariance of some coefficients given the others, which are *held*.

It is the inverse of their own block of the precision, with zeros for the held coefficients. So a
Newton step by it leaves those where they are, and no row's variance has a part of theirs. Its
determinant is that block's, and its `times` serves only that block.

The sparse and the implicit form take the held positions themselves.
"""

from dataclasses import dataclass

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.form import Form
from fastapprox.gaussian.low_rank import LowRank, principal_moves

NONE_HELD = np.arange(0)


def cut_ties(lower: Array, held: Array) -> None:
    """Give the held coefficients the identity's rows and columns, so that the rest factor alone."""
    lower[held] = 0
    lower[:, held] = 0
    lower[held, held] = 1


class DenseGiven(Dense):
    """Its root has rows and columns of zeros."""

    @classmethod
    def of(cls, precision: Array, held: Array) -> Dense:
        """As `Dense.from_precision`."""
        if not len(held):
            return Dense.from_precision(precision)
        cut_ties(precision, held)
        form = cls.from_precision(precision)
        form.root[held, held] = 0
        return form

    @cached
    def log_det(self) -> float:
        """That of the free block."""
        diagonal = self.root.diagonal()
        return -2 * float(np.log(diagonal[diagonal > 0]).sum())

    @cached
    def _invertible(self) -> Dense:
        return Dense(self.root + np.diag(self.root.diagonal() == 0), self.lower)

    def _divide(self, V: Array, transposed: bool = False) -> Array:
        return self._invertible._divide(V, transposed)


@dataclass(frozen=True, eq=False)
class Conditioned(LowRank):
    """Any form, less all its variance in a few directions: Σ - Σ E (Eᵀ Σ E)⁻¹ Eᵀ Σ."""

    held: Array

    @classmethod
    def of(cls, form: Form, held: Array) -> Form:
        """E has the identity's columns at ``held``. It may raise LinAlgError."""
        if not len(held):
            return form
        return cls(form, principal_moves(form, held), np.full(len(held), -1.0), held)

    @cached
    def log_det(self) -> float:
        """That of the free block, which is the whole one's plus that of Eᵀ Σ E."""
        return self.base.log_det + 2 * float(np.linalg.slogdet(self.directions[self.held])[1])

    def times(self, V: Array) -> Array:
        """P V."""
        return self.base.times(V)

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        return self.base.precision_diagonal()

    def entries(self, i: Array, j: Array) -> Array:
        """Σ[i, j], for arrays of indices."""
        return self.base.entries(i, j) - np.vecdot(self.directions[i], self.directions[j])
