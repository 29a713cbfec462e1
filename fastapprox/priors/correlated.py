"""Group effects that correlate within a level."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.block_diagonal import Repeated
from fastapprox.gaussian.form import Precision
from fastapprox.kernels.hyper.covariance import LKJ, score_at
from fastapprox.kernels.hyper.scoring import BETA, Score
from fastapprox.priors.hyperparameters import CEILING, ConditionalScale, Hyperparameter, Scale
from fastapprox.priors.level_covariance import LevelCovariance, pairs_of
from fastapprox.priors.terms import Moments, PriorTerm

_MOST_CORRELATED = 5.0  # atanh(0.9999)


@dataclass(frozen=True, eq=False)
class Correlated(PriorTerm):
    """Level after level of q effects, with one covariance: q ``scales``, then one for each pair."""

    scales: tuple[Scale, ...]
    pairs: tuple[Hyperparameter, ...]
    covariance: LevelCovariance

    @classmethod
    def with_lkj(
        cls,
        positions: Array,
        scales: tuple[Scale, ...],
        names: Sequence[str],
        shape: float,
        basis: Array,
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
        return cls(positions, scales, tuple(pairs), LevelCovariance(basis, LKJ))

    @classmethod
    def flat(cls, positions: Array, names: Sequence[str], basis: Array) -> Self:
        """With a flat prior. ``names`` are those of the sds, then of the correlations."""
        scales = (ConditionalScale.around(name, 1.0, None) for name in names[: len(basis)])
        pairs = (Hyperparameter(name, 0.0, -CEILING, CEILING) for name in names[len(basis) :])
        return cls(positions, tuple(scales), tuple(pairs), LevelCovariance(basis))

    @property
    def hyperparameters(self) -> tuple[Hyperparameter, ...]:
        """Those of the covariance."""
        return (*self.scales, *self.pairs)

    @property
    def level_covariance(self) -> LevelCovariance:
        """That of each level."""
        return self.covariance

    @property
    def is_group_term(self) -> bool:
        """It is."""
        return True

    def sds(self, values: Array) -> Array:
        """Its coefficients' sds."""
        sds = np.sqrt(np.square(self.covariance.root(values)).sum(1))
        return np.tile(sds, len(self.positions) // len(sds))

    def precision(self, values: Array) -> Precision:
        """Its precision."""
        return Repeated(self.covariance.root(values), len(self.positions) // len(self.scales))

    def score(self, values: Array, moments: Moments) -> Score:
        """See `kernels.hyper.covariance.level_score`."""
        q = len(self.scales)
        at = self.positions.reshape(-1, q).T.copy()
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
