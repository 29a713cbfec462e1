"""A precision given by a sparse square root, as the default prior's correlated slopes have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.pattern import Entries
from fastapprox.gaussian.form import Precision

Matrix: TypeAlias = Any  # an ndarray, or a SciPy CSR array
MOST_DENSE = 96  # columns; up to here, SciPy's sparse arrays cost more than they save


def square_matrix(size: int, rows: Array, columns: Array, values: Array) -> Matrix:
    """The matrix with these entries, of which repeats add up. It is sparse unless it is small."""
    if size <= MOST_DENSE:
        matrix = np.zeros((size, size))
        np.add.at(matrix, (rows, columns), values)
        return matrix
    from scipy.sparse import csr_array

    return csr_array((values, (rows, columns)), shape=(size, size))


def entries_of(matrix: Matrix) -> tuple[Array, Array, Array]:
    """The rows, columns and values of the entries that are not zero."""
    if isinstance(matrix, np.ndarray):
        rows, columns = matrix.nonzero()
        return rows, columns, matrix[rows, columns]
    listed = matrix.tocoo()
    return listed.row.astype(np.int64), listed.col.astype(np.int64), listed.data


@dataclass(frozen=True, eq=False)
class Factored(Precision):
    """P = Wᵀ W, so that W maps the coefficients to independent standard normals.

    Attributes
    ----------
    whitener : Matrix
        W.
    sd : ndarray
        The roots of the diagonal of P⁻¹.
    log_det_whitener : float
    """

    whitener: Matrix
    sd: Array
    log_det_whitener: float

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return len(self.sd)

    @property
    def log_det(self) -> float:
        """Log det P."""
        return 2 * self.log_det_whitener

    @cached
    def _transposed(self) -> Matrix:
        return self.whitener.T

    def times(self, V: Array) -> Array:
        """P V."""
        return self._transposed @ (self.whitener @ V)

    def variances(self) -> Array:
        """The diagonal of Σ."""
        return self.sd**2

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        return (self.whitener * self.whitener).sum(0)

    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is P."""
        return self._transposed @ rng.standard_normal((self.dim, k))

    @cached
    def _lower(self) -> Entries:
        i, j, values = entries_of(self._transposed @ self.whitener)
        below = i >= j
        return Entries(i[below], j[below], values[below])

    def sparse(self) -> Entries:
        """P's lower triangle."""
        return self._lower


@dataclass(frozen=True, eq=False)
class Mixing:
    """Coefficients that are ``root`` times independent coordinates. ``whitener`` is its inverse."""

    root: Matrix
    whitener: Matrix
    log_det_whitener: float

    def variances(self, of_coordinates: Array) -> Array:
        """The coefficients' variances, given the coordinates'."""
        return (self.root * self.root) @ of_coordinates

    def precision(self, sd: Array) -> Factored:
        """The coefficients' precision, if the coordinates have these sds."""
        whitener = self.whitener * (1 / sd)[:, None]
        if not isinstance(whitener, np.ndarray):
            whitener = whitener.tocsr()
        log_det = self.log_det_whitener - float(np.log(sd).sum())
        return Factored(whitener, np.sqrt(self.variances(sd**2)), log_det)

    def coordinate_variances(self, covariances: Callable[[Array, Array], Array]) -> Array:
        """The diagonal of W Σ Wᵀ, given a function for Σ[i, j] where Wᵀ W has entries."""
        sizes = abs(self.whitener)
        i, j, _ = entries_of(sizes.T @ sizes)
        part = square_matrix(sizes.shape[0], i, j, covariances(i, j))
        return (self.whitener @ part * self.whitener).sum(1)
