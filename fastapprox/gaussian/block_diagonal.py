"""Precisions that are block diagonal: those of correlated group effects, and of whole priors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.pattern import Entries
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.form import Precision
from fastapprox.gaussian.split import Split

Blocks = tuple[tuple[Array, Precision], ...]  # each with the rising positions that it covers


@dataclass(frozen=True, eq=False)
class Repeated(Precision):
    """Σ = I ⊗ root rootᵀ: one small covariance for each of ``levels`` runs of coefficients."""

    root: Array
    levels: int

    @cached
    def _whiten(self) -> Array:
        return np.linalg.inv(self.root)

    @cached
    def _block(self) -> Array:
        return self._whiten.T @ self._whiten

    def _each(self, matrix: Array, V: Array) -> Array:
        if V.ndim == 1:
            return (V.reshape(self.levels, -1) @ matrix.T).ravel()
        return (matrix @ V.reshape(self.levels, len(matrix), -1)).reshape(V.shape)

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return self.levels * len(self.root)

    @property
    def log_det(self) -> float:
        """Log det P."""
        return -2 * self.levels * float(np.linalg.slogdet(self.root)[1])

    def times(self, V: Array) -> Array:
        """P V."""
        return self._each(self._block, V)

    def variances(self) -> Array:
        """The diagonal of Σ."""
        return np.tile(np.square(self.root).sum(1), self.levels)

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        return np.tile(self._block.diagonal(), self.levels)

    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is P."""
        return self._each(self._whiten.T, rng.standard_normal((self.dim, k)))

    def sparse(self) -> Entries:
        """P's lower triangle, with every entry of a block stored even if it is zero."""
        below = np.tril_indices(len(self.root))
        firsts = np.arange(0, self.dim, len(self.root))
        i, j = ((firsts[:, None] + index).ravel() for index in below)
        return Entries(i, j, np.tile(self._block[below], self.levels))


@dataclass(frozen=True, eq=False)
class BlockDiagonal(Precision):
    """Independent ``parts``, each on the coefficients at its rising ``positions``."""

    positions: tuple[Array, ...]
    parts: tuple[Precision, ...]

    @classmethod
    def beside(cls, blocks: Sequence[tuple[Array, Precision]], sd: Array) -> "BlockDiagonal":
        """These blocks, and independent coefficients with their ``sd`` everywhere else."""
        positions, parts = zip(*blocks, strict=True)
        rest = np.ones(len(sd), bool)
        rest[np.concatenate(positions)] = False
        return cls((*positions, np.flatnonzero(rest)), (*parts, Diagonal(sd[rest])))

    def _gathered(self, compute: Callable[[Array, Precision], Array], *shape: int) -> Array:
        out = np.empty((self.dim, *shape))
        for at, part in zip(self.positions, self.parts, strict=True):
            out[at] = compute(at, part)
        return out

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return sum(map(len, self.positions))

    @property
    def log_det(self) -> float:
        """Log det P, over the coefficients that are not flat."""
        return sum(part.log_det for part in self.parts)

    @property
    def log_det_se(self) -> float:
        """The standard error of `log_det`."""
        return math.hypot(*(part.log_det_se for part in self.parts))

    def times(self, V: Array) -> Array:
        """P V."""
        return self._gathered(lambda at, part: part.times(V[at]), *V.shape[1:])

    def variances(self) -> Array:
        """The diagonal of Σ."""
        return self._gathered(lambda _, part: part.variances())

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        return self._gathered(lambda _, part: part.precision_diagonal())

    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is P."""
        return self._gathered(lambda _, part: part.noise(rng, k), k)

    def sparse(self) -> Entries | None:
        """P's lower triangle, if every part has a sparse one."""
        entries = []
        for at, part in zip(self.positions, self.parts, strict=True):
            if (lower := part.sparse()) is None:
                return None
            entries.append((at[lower.i], at[lower.j], lower.values))
        return Entries(*map(np.concatenate, zip(*entries, strict=True)))

    def split(self, *shifts: Array | None) -> Split | None:
        """Part by part where one is not sparse. Shifts must stay in an earlier posterior's."""
        if (whole := super().split(*shifts)) is not None:
            return whole
        with_intercept = next(
            part for at, part in zip(self.positions, self.parts, strict=True) if 0 in at[:1]
        )
        if with_intercept.sparse() is None:
            return self._joined_splits([shift for shift in shifts if shift is not None])
        if (apart := self._joined_splits([])) is None:
            return None
        # The last term has no part in the intercept, so a shift leaves it as it is.
        sheared = Split.plain(apart.entries, apart.thin).sheared(*shifts)
        return sheared and sheared.plus(apart.outside, apart.weights)

    def _joined_splits(self, given: list[Array]) -> Split | None:
        entries = []
        thin = list[Array]()
        outside = list[Array]()
        weights = []
        for at, part in zip(self.positions, self.parts, strict=True):
            own = [shift[at[(at > 0) & (at <= len(shift))] - 1] for shift in given]
            has_intercept = 0 in at[:1]
            if not has_intercept and np.any(sum(own)):
                return None
            if (split := part.split(*own[: len(own) * has_intercept])) is None:
                return None
            entries.append((at[split.entries.i], at[split.entries.j], split.entries.values))
            for columns, kept in ((split.thin, thin), (split.outside, outside)):
                kept.append(np.zeros((self.dim, columns.shape[1])))
                kept[-1][at] = columns
            weights.append(split.weights)
        joined = Entries(*map(np.concatenate, zip(*entries, strict=True)))
        return Split(joined, np.hstack(thin), np.hstack(outside), np.concatenate(weights))
