"""Group effects that correlate within a level, and two ways to write their covariance."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.block_diagonal import Repeated
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.form import Precision
from fastapprox.priors.hyperparameters import (
    CEILING,
    ConditionalScale,
    Hyperparameter,
    PartialCorrelation,
    Scale,
    Score,
)
from fastapprox.priors.terms import Moments, PriorTerm

_MOST_CORRELATED = 5.0  # atanh(0.9999)


@dataclass(frozen=True, eq=False)
class Correlated(PriorTerm):
    """Level after level of q effects, with one covariance: q ``scales``, then one for each pair."""

    scales: tuple[Scale, ...]
    pairs: tuple[Hyperparameter, ...]

    @property
    def hyperparameters(self) -> tuple[Hyperparameter, ...]:
        """Those of the covariance."""
        return (*self.scales, *self.pairs)

    @abstractmethod
    def root(self, values: Array) -> Array:
        """A square root of the covariance, of shape (..., q, q), analytic in ``values``."""

    def _below(self, values: Array) -> Array:
        """The pairs' values, below the diagonal of a matrix."""
        q = len(self.scales)
        matrix = np.zeros((*values.shape[:-1], q, q), values.dtype)
        matrix[..., *np.tril_indices(q, -1)] = values[..., q:]
        return matrix

    def _covariance(self, natural: Array) -> Array:
        sds, below = natural[: len(self.scales)], self._below(natural)
        return (below + below.T + (1 + 1e-14) * np.eye(len(sds))) * sds * sds[:, None]

    def sds(self, values: Array) -> Array:
        """Its coefficients' sds."""
        return np.resize(np.linalg.norm(self.root(values), axis=1), len(self.positions))

    def precision(self, values: Array) -> Precision:
        """Its precision."""
        return Repeated(self.root(values), len(self.positions) // len(self.scales))

    def score(self, values: Array, moments: Moments) -> Score:
        """As for `SharedScales`, with matrices, in the coordinates that whiten the prior."""
        q, root = len(self.scales), self.root(values)
        at, whiten = self.positions.reshape(-1, q), np.linalg.inv(root)
        covariances = moments.form.entries(at.repeat(q, 1).ravel(), np.tile(at, q).ravel())
        shares = np.eye(q).ravel() - covariances.reshape(-1, q * q) @ np.kron(whiten, whiten).T
        squares = whiten @ (moments.mean[at].T @ moments.tilted[at]) @ whiten.T
        informed = shares.sum(0).reshape(q, q)
        # The complex step gives the root's exact derivatives.
        turns = whiten @ self.root(values + 1e-30j * np.eye(len(values))).imag * 1e30
        changes, excess = turns + turns.mT, (squares + squares.T) / 2 - informed
        pairs = (shares.T @ shares).reshape(q, q, q, q)
        matrix = np.einsum("abcd,kbc,lda->kl", pairs, changes, changes) / 2
        # Where the data want a direction's variance at zero, turning into it costs more than that.
        sizes, axes = np.linalg.eigh(excess)
        below = (axes * np.sqrt(np.maximum(-sizes, 0))).T @ np.tril(turns, -1)
        matrix += np.einsum("kab,lab->kl", below, below)
        information = np.maximum(matrix.diagonal(), 1e-100)
        return Score(
            np.einsum("kab,ab->k", changes, excess) / 2,
            information,
            np.ones(len(values)),
            np.full(len(values), informed.trace()),
            ((0, matrix / np.sqrt(np.outer(information, information))),),
        )

    def natural(self, values: Array) -> Array:
        """The sds, then the correlations."""
        root = self.root(values)
        sds = np.linalg.norm(root, axis=-1)
        root = root / sds[..., None]
        return np.concatenate(
            [sds, (root @ root.mT)[..., *np.tril_indices(len(self.scales), -1)]], -1
        )


@dataclass(frozen=True, eq=False)
class LKJ(Correlated):
    """By log sds and partial correlations, in which the posterior is nearest to a Gaussian."""

    @classmethod
    def of(
        cls, positions: Array, scales: tuple[Scale, ...], names: Sequence[str], shape: float
    ) -> Self:
        """With an LKJ(``shape``) prior on the correlations, which have these names."""
        q, ends = len(scales), (-_MOST_CORRELATED, _MOST_CORRELATED)
        pairs = (
            PartialCorrelation(name, 0.0, *ends, shape + (q - 2 - column) / 2)
            for name, column in zip(names, np.tril_indices(q, -1)[1].tolist(), strict=True)
        )
        return cls(positions, scales, tuple(pairs))

    def root(self, values: Array) -> Array:
        """The covariance's Cholesky factor."""
        q, angles = len(self.scales), self._below(values)
        cosh = np.cosh(angles)
        left = cosh / np.cumprod(cosh, -1)  # the length that a row has left before each column
        return np.exp(values[..., :q, None]) * (np.tanh(angles) + np.eye(q)) * left

    def unconstrained(self, natural: Array) -> Array:
        """The inverse of `natural`, for one set of values."""
        q = len(self.scales)
        root, below = np.linalg.cholesky(self._covariance(natural)), np.tril_indices(q, -1)
        left = np.sqrt(np.cumsum(root[:, ::-1] ** 2, 1)[:, ::-1])
        return np.concatenate([np.log(natural[:q]), np.arctanh(root[below] / left[below])])


@dataclass(frozen=True, eq=False)
class LogCholesky(Correlated):
    """By the Cholesky factor for standardised covariates, with its diagonal on a log scale.

    Under a flat prior the likeliest covariance is often singular. Here that is one value on its
    floor, where sds and correlations would have corners that trap a search. ``basis`` takes the
    standardised effects to the user's.
    """

    basis: Array

    @classmethod
    def of(cls, positions: Array, names: Sequence[str], basis: Array) -> Self:
        """With a flat prior. ``names`` are those of the sds, then of the correlations."""
        scales = (ConditionalScale.around(name, 1.0, None) for name in names[: len(basis)])
        pairs = (Hyperparameter(name, 0.0, -CEILING, CEILING) for name in names[len(basis) :])
        return cls(positions, tuple(scales), tuple(pairs), basis)

    def root(self, values: Array) -> Array:
        """That factor, in the user's coordinates."""
        q = len(self.scales)
        return self.basis @ (self._below(values) + np.exp(values[..., :q, None]) * np.eye(q))

    def unconstrained(self, natural: Array) -> Array:
        """The inverse of `natural`, for one set of values."""
        factor = np.linalg.solve(self.basis, np.linalg.cholesky(self._covariance(natural)))
        root = Dense.from_factor(factor).root
        return np.concatenate([np.log(root.diagonal()), root[np.tril_indices(len(root), -1)]])
