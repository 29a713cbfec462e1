"""The dense form: a triangular root of the covariance."""

import numpy as np
from scipy.linalg import blas, qr

from fastapprox._arguments import check_square_size
from fastapprox._cached import cached
from fastapprox._immutable import immutable
from fastapprox._types import Array
from fastapprox.design import variances
from fastapprox.design.rows import Pass, Rows
from fastapprox.gaussian.form import Precision, Rooted, units
from fastapprox.kernels import linalg
from fastapprox.kernels.runtime.jit import frozen


def triangular_solve(T: Array, lower: bool, V: Array) -> Array:
    """T⁻¹ V, for a vector or a matrix; may raise LinAlgError.

    SciPy's ``solve_triangular`` wakes OpenBLAS's threads however small the system, which takes
    milliseconds on a busy machine. BLAS's own routines keep a small one on this thread.
    """
    if not T.diagonal().all():
        raise np.linalg.LinAlgError("the matrix is singular")
    if not V.size:
        return np.zeros(V.shape)
    transposed = not T.flags.f_contiguous  # BLAS would copy a matrix in C order
    if transposed:
        T = T.T
        lower = not lower
    if V.size == len(V):
        return blas.dtrsv(T, V.ravel(), lower=lower, trans=transposed).reshape(V.shape)
    return blas.dtrsm(1.0, T, V, lower=lower, trans_a=transposed)


@immutable(eq=False)
class Dense(Rooted):
    """Σ = root rootᵀ, with a triangular root."""

    root: Array
    lower: bool

    @classmethod
    def from_precision(cls, precision: Array) -> "Dense":
        """Factor the lower triangle of ``precision``, overwriting it; may raise LinAlgError."""
        return cls(linalg.inverse_cholesky(np.ascontiguousarray(precision)).T, False)

    @classmethod
    def from_factor(cls, factor: Array) -> "Dense":
        """The form with a lower root and Σ = factor factorᵀ, for any factor at least as wide."""
        upper = qr(factor.T, mode="r", check_finite=False)[0][: len(factor)]
        return cls(upper.T * np.where(np.diag(upper) < 0, -1.0, 1.0), True)

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return len(self.root)

    @cached
    def log_det(self) -> float:
        """Log det P."""
        with np.errstate(divide="ignore"):
            return -2 * float(np.log(np.abs(self.root.diagonal())).sum())

    @property
    def scale(self) -> Array | None:
        """The root, if it is the lower one."""
        return self.root if self.lower else None

    def square_root(self) -> Array:
        """The root."""
        return self.root

    def color(self, E: Array) -> Array:
        """R E."""
        return linalg.triangular_times(self.root, self.lower, E)

    def color_transpose(self, V: Array) -> Array:
        """Rᵀ V."""
        return linalg.triangular_times(self.root.T, not self.lower, V)

    def _divide(self, V: Array, transposed: bool = False) -> Array:
        if transposed:
            return triangular_solve(self.root.T, not self.lower, V)
        return triangular_solve(self.root, self.lower, V)

    def times(self, V: Array) -> Array:
        """P V."""
        return self._divide(self._divide(V), True)

    def variances(self) -> Array:
        """The diagonal of Σ."""
        return linalg.row_squares(frozen(self.root))

    def variances_along(self, direction: Array) -> Array:
        """The variance of each linear predictor at the row ``direction``."""
        white = direction @ self.root.reshape(-1, len(direction), self.dim)
        return np.vecdot(white, white)

    def distance(self, move: Array) -> float:
        """The Mahalanobis length, which bounds the shift in every contrast."""
        return float(np.linalg.norm(self._divide(move)))

    def entries(self, i: Array, j: Array) -> Array:
        """Σ[i, j], for arrays of indices."""
        return self._covariance[np.maximum(i, j), np.minimum(i, j)]

    def summed_variances(self, predictors: int) -> Array:
        """The variance of each coefficient's sum over the linear predictors."""
        return np.square(self.root.reshape(predictors, -1, self.dim).sum(0)).sum(1)

    @cached
    def _precision(self) -> Array:
        inverse = np.hstack(
            [self._divide(units(self.dim, np.r_[part])) for part in linalg.tiles(self.dim)]
        )
        return linalg.triangular_square(inverse.T, not self.lower)

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        return self._precision.diagonal()

    def add_precision(self, out: Array) -> None:
        """Add P's lower triangle to ``out``."""
        out += self._precision

    @cached
    def _covariance(self) -> Array:
        return linalg.triangular_square(self.root, self.lower)

    def variance_pass(self, rows: Rows, predictors: int = 1) -> Pass:
        """zᵀ Σ z for each row. Many sparse rows repay forming Σ."""
        if predictors > 1:
            return variances.by_factor(rows, self.root, predictors)
        if not rows.sparse or (3 * rows.n < self.dim and "_covariance" not in vars(self)):
            return variances.by_triangle(rows, self.root, self.lower)
        bias = np.zeros(self.dim)
        if rows.intercept:
            bias[0] = 1
            bias[1:] = 0 if rows.shift is None else -rows.shift
        column = self.solve(bias)
        return variances.by_matrix(
            rows, self._covariance, column[rows.intercept :], float(bias @ column)
        )

    def blended(self, prior: Precision, keep: float) -> tuple["Dense", Precision]:
        """The form of keep P + (1 - keep) prior, and the prior."""
        return dense_blend(self, prior, keep), prior

    def __getstate__(self) -> dict[str, object]:
        return {"root": self.root, "lower": self.lower}


def dense_blend(own: Precision, prior: Precision, keep: float) -> Dense:
    """The dense form of keep × own + (1 - keep) × prior; may raise LinAlgError."""
    check_square_size(own.dim, "forget", 'Fit with covariance="diagonal" or "implicit".')
    first = np.zeros((own.dim, own.dim))
    second = np.zeros((own.dim, own.dim))
    own.add_precision(first)
    prior.add_precision(second)
    first *= keep
    second *= 1 - keep
    return Dense.from_precision(np.add(first, second, out=first))
