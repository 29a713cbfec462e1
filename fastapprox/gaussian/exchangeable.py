"""The covariance of contrasts with the first of several exchangeable classes."""

import math
from dataclasses import dataclass

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.pattern import Entries
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.form import Precision


def coupling(predictors: int) -> Array:
    """Covariance of contrasts with the first class, when classes are exchangeable."""
    return (np.eye(predictors) + 1) / 2


def uncoupling_root(predictors: int) -> Array:
    """The lower Cholesky factor of the `coupling`'s inverse."""
    return np.linalg.cholesky(np.linalg.inv(coupling(predictors)))


def mixed(matrix: Array, V: Array) -> Array:
    """(matrix ⊗ I) V."""
    return V if len(matrix) == 1 else (matrix @ V.reshape(len(matrix), -1)).reshape(V.shape)


def uncoupled(V: Array, predictors: int) -> Array:
    """(coupling⁻¹ ⊗ I) V."""
    blocks = V.reshape(predictors, -1)
    return (2 * (blocks - blocks.sum(0) / (predictors + 1))).reshape(V.shape)


@dataclass(frozen=True, eq=False)
class Exchangeable(Precision):
    """The softmax prior, Σ = coupling ⊗ diag(sd²), under which class names do not matter."""

    sd: Array
    predictors: int

    @cached
    def _apart(self) -> Diagonal:
        return Diagonal(np.tile(self.sd, self.predictors))

    @cached
    def _inverse(self) -> Array:
        return 2 * (np.eye(self.predictors) - 1 / (self.predictors + 1))

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return self._apart.dim

    @cached
    def log_det(self) -> float:
        """Log det P, over the coefficients that are not flat."""
        proper = int(np.count_nonzero(self.sd < np.inf))
        each = self.predictors * math.log(2) - math.log(self.predictors + 1)
        return self._apart.log_det + proper * each

    def times(self, V: Array) -> Array:
        """P V."""
        return uncoupled(self._apart.times(V), self.predictors)

    def variances(self) -> Array:
        """The diagonal of Σ."""
        return self._apart.variances()

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        return self._inverse[0, 0] * self._apart.precision_diagonal()

    def block(self, positions: Array) -> Array:
        """These rows and columns of P."""
        classes, columns = np.divmod(positions, len(self.sd))
        apart = (columns[:, None] == columns) / self.sd[columns] ** 2
        return self._inverse[np.ix_(classes, classes)] * apart

    def class_precisions(self, predictors: int, axes: Array | None = None) -> Array:
        """The precision of each class's score along each column of ``axes``, with all else held."""
        each = self._inverse[0, 0] / self.sd**2
        return np.tile(each if axes is None else each @ axes**2, (predictors + 1, 1))

    def pooled(self, predictors: int) -> Array:
        """The sum over classes of their scores' precision matrices, with all else held."""
        return np.diag(2 * predictors / self.sd**2)

    def sparse(self) -> Entries:
        """P's lower triangle."""
        pairs = np.tril_indices(self.predictors)
        own = np.arange(len(self.sd))
        i, j = ((k[:, None] * len(own) + own).ravel() for k in pairs)
        return Entries(i, j, np.outer(self._inverse[pairs], self.sd**-2).ravel())

    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is P."""
        return mixed(uncoupling_root(self.predictors), self._apart.noise(rng, k))
