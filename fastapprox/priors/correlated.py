"""Group effects that correlate within a level."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.pattern import Entries
from fastapprox.gaussian.block_diagonal import Repeated
from fastapprox.gaussian.form import Precision
from fastapprox.kernels.hyper.covariance import LKJ, score_at
from fastapprox.kernels.hyper.scoring import BETA, Score
from fastapprox.priors.hyperparameters import CEILING, ConditionalScale, Hyperparameter, Scale
from fastapprox.priors.learned import LearnedTerm, Weights
from fastapprox.priors.level_covariance import LevelCovariance, pairs_of
from fastapprox.priors.matrices import Matrices
from fastapprox.priors.terms import Moments

_MOST_CORRELATED = 5.0  # atanh(0.9999)


@dataclass(frozen=True, eq=False)
class Correlated(LearnedTerm):
    """Level after level of q effects, with one covariance: q log sds, then one for each pair."""

    covariance: LevelCovariance

    @classmethod
    def with_lkj(
        cls,
        positions: Array,
        scales: tuple[Scale, ...],
        names: Sequence[str],
        shape: float,
        basis: Array,
        inverse_basis: Array,
    ) -> Self:
        """With an LKJ(``shape``) prior on the correlations, which have these names.

        Its partial correlations are independent Beta variables (Lewandowski, Kurowicka and Joe,
        2009).
        """
        q = len(scales)
        ends = -_MOST_CORRELATED, _MOST_CORRELATED
        pairs = (
            Hyperparameter(name, 0.0, *ends, shape + (q - 2 - earlier) / 2, density=BETA)
            for name, earlier in zip(names, pairs_of(q)[1].tolist(), strict=True)
        )
        return cls(positions, (*scales, *pairs), LevelCovariance(basis, inverse_basis, LKJ))

    @classmethod
    def flat(
        cls, positions: Array, names: Sequence[str], basis: Array, inverse_basis: Array
    ) -> Self:
        """With a flat prior. ``names`` are those of the sds, then of the correlations."""
        scales = [ConditionalScale.around(name, 1.0, None) for name in names[: len(basis)]]
        pairs = [Hyperparameter(name, 0.0, -CEILING, CEILING) for name in names[len(basis) :]]
        return cls(positions, (*scales, *pairs), LevelCovariance(basis, inverse_basis))

    @property
    def _levels(self) -> int:
        return len(self.positions) // self.covariance.effects

    @cached
    def _entries(self) -> tuple[Array, Array]:
        return np.tril_indices(self.covariance.effects)

    @cached
    def matrices(self) -> Matrices:
        """Each picks one entry of every level's precision."""
        at = np.arange(len(self.positions)).reshape(self._levels, -1)
        i, j = (at[:, effects].ravel() for effects in self._entries)
        count = len(i) // self._levels
        owners = np.tile(np.arange(count), self._levels)
        return Matrices(count, at.size, Entries(i, j, np.ones(len(i))), owners)

    def weights(self, values: Array) -> tuple[Array, Array]:
        """Those entries, and log det Q."""
        found = self.weights_at(values[None])
        return found.weights[0], found.log_det[0]

    def weights_at(self, points: Array) -> Weights:
        """From the derivatives of the factor L, which a kernel gives, and only for real values."""
        factor, derivatives = self.covariance.factor_and_derivatives(points)
        # B L can round to a singular matrix, but an upper triangle is inverted with no pivoting.
        inverse = np.linalg.inv(factor.mT).mT
        whiten = inverse @ self.covariance.inverse_basis
        log_det = np.log(factor.diagonal(0, 1, 2)).sum(1)
        log_det += np.linalg.slogdet(self.covariance.basis)[1]
        precision = whiten.mT @ whiten
        # With W = (B L)⁻¹, the precision Wᵀ W changes by -Wᵀ (L⁻¹ dL) W, plus its transpose.
        turns = inverse[:, None] @ derivatives
        halves = whiten.mT[:, None] @ turns @ whiten[:, None]
        a, b = self._entries
        return Weights(
            precision[:, a, b],
            -2 * self._levels * log_det,
            -(halves[..., a, b] + halves[..., b, a]),
            -2 * self._levels * turns.trace(0, 2, 3),
        )

    @property
    def level_covariance(self) -> LevelCovariance:
        """That of each level."""
        return self.covariance

    @property
    def is_group_term(self) -> bool:
        """It is."""
        return True

    def precision(self, values: Array) -> Precision:
        """Its precision."""
        return Repeated(self.covariance.root(values), self._levels)

    def score(self, values: Array, moments: Moments) -> Score:
        """See `kernels.hyper.covariance.level_score`."""
        at = self.positions.reshape(self._levels, -1).T.copy()
        rows, columns = np.broadcast_arrays(at[:, None], at)
        covariances = moments.form.entries(rows.ravel(), columns.ravel()).reshape(rows.shape)
        given = self.covariance.kind, self.covariance.inverse_basis, values.copy()
        return score_at(*given, moments.mean[at], moments.corrected[at], covariances)

    def natural(self, values: Array) -> Array:
        """The sds, then the correlations."""
        return self.covariance.natural(values)

    def unconstrained(self, natural: Array) -> Array:
        """The inverse of `natural`."""
        return self.covariance.unconstrained(natural)
