"""Ways to hold a covariance Σ, with precision P. Priors and posteriors both use them."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import qr, solve_triangular

from fastapprox._types import Array, PerRow
from fastapprox.data import variances
from fastapprox.data.rows import Rows
from fastapprox.gaussian.frame import Frame
from fastapprox.kernels import linalg

LOG_2PI = math.log(2 * math.pi)


def scaled(factors: Array, V: Array) -> Array:
    """diag(factors) V, for a vector or a matrix."""
    return factors * V if V.ndim == 1 else factors[:, None] * V


def units(dim: int, positions: Array) -> Array:
    """These columns of the identity."""
    columns = np.zeros((dim, len(positions)))
    columns[positions, np.arange(len(positions))] = 1
    return columns


class Precision(ABC):
    """What a fit needs of a prior. Arguments ``V`` have shape (dim,) or (dim, k)."""

    @property
    @abstractmethod
    def dim(self) -> int:
        """Number of coefficients."""

    @property
    @abstractmethod
    def log_det(self) -> float:
        """Log det P, over the coefficients that are not flat."""

    @property
    def log_det_se(self) -> float:
        """The standard error of `log_det`."""
        return 0.0

    @abstractmethod
    def times(self, V: Array) -> Array:
        """P V."""

    @abstractmethod
    def variances(self) -> Array:
        """The diagonal of Σ."""

    @abstractmethod
    def precision_diagonal(self) -> Array:
        """The diagonal of P."""

    @abstractmethod
    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is P."""

    def add_precision(self, out: Array) -> None:
        """Add P to ``out``, in its lower triangle at least."""
        for part in linalg.tiles(self.dim):
            out[:, part] += self.times(units(self.dim, np.arange(part.start, part.stop)))


class Form(Precision):
    """What a Gaussian needs of its covariance."""

    @abstractmethod
    def solve(self, V: Array) -> Array:
        """Σ V."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero, as columns."""

    @abstractmethod
    def row_variances(self, rows: Rows, predictors: int = 1) -> PerRow:
        """zᵀ Σ z for each row."""

    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is P."""
        return self.times(self.draw(rng, k))

    def summed_variances(self, predictors: int) -> Array:
        """The variance of each coefficient's sum over the linear predictors, if independent."""
        return self.variances().reshape(predictors, -1).sum(0)

    def root_of(self, V: Array) -> Array:
        """A matrix B with Bᵀ B = Vᵀ Σ V, and at least as many rows as ``V`` has columns."""
        product = V.T @ self.solve(V)
        scale = np.sqrt(np.maximum(np.diag(product), 1e-300))
        values, vectors = np.linalg.eigh((product + product.T) / 2 / scale / scale[:, None])
        return np.sqrt(np.maximum(values, 0))[:, None] * vectors.T * scale


class Rooted(Form):
    """A form with a square root R, such that Σ = R Rᵀ."""

    @abstractmethod
    def color(self, E: Array) -> Array:
        """R E."""

    @abstractmethod
    def color_transpose(self, V: Array) -> Array:
        """Rᵀ V."""

    def solve(self, V: Array) -> Array:
        """Σ V."""
        return self.color(self.color_transpose(V))

    def draw(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero, as columns."""
        return self.color(rng.standard_normal((k, self.dim)).T)

    def root_of(self, V: Array) -> Array:
        """Rᵀ V, which keeps the digits that Vᵀ Σ V would lose."""
        return self.color_transpose(V)


@dataclass(frozen=True, eq=False)
class Diagonal(Rooted):
    """Independent coefficients. In a prior, an infinite sd means flat."""

    sd: Array

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return len(self.sd)

    @cached_property
    def log_det(self) -> float:
        """Log det P, over the coefficients that are not flat."""
        return -2 * float(np.log(self.sd[self.sd < np.inf]).sum())

    @cached_property
    def _precision(self) -> Array:
        return 1 / self.sd**2

    def times(self, V: Array) -> Array:
        """P V."""
        return scaled(self._precision, V)

    def variances(self) -> Array:
        """The diagonal of Σ."""
        return self.sd**2

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        return self._precision

    def add_precision(self, out: Array) -> None:
        """Add P to ``out``."""
        out.flat[:: self.dim + 1] += self._precision

    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is P."""
        return rng.standard_normal((self.dim, k)) / self.sd[:, None]

    def color(self, E: Array) -> Array:
        """R E."""
        return scaled(self.sd, E)

    def color_transpose(self, V: Array) -> Array:
        """Rᵀ V."""
        return self.color(V)

    def row_variances(self, rows: Rows, predictors: int = 1) -> PerRow:
        """zᵀ Σ z for each row."""
        return variances.from_diagonal(rows, self.variances(), predictors)


@dataclass(frozen=True, eq=False)
class Full(Rooted):
    """Σ = root rootᵀ, with a triangular root."""

    root: Array
    lower: bool

    @classmethod
    def from_precision(cls, precision: Array) -> "Full":
        """Factor the lower triangle of ``precision``, overwriting it; may raise LinAlgError."""
        return cls(linalg.inverse_cholesky(np.ascontiguousarray(precision)).T, False)

    @classmethod
    def from_factor(cls, factor: Array) -> "Full":
        """The form with a lower root and Σ = factor factorᵀ, for any factor at least as wide."""
        upper = qr(factor.T, mode="r", check_finite=False)[0][: len(factor)]
        return cls(upper.T * np.where(np.diag(upper) < 0, -1.0, 1.0), True)

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return len(self.root)

    @cached_property
    def log_det(self) -> float:
        """Log det P."""
        with np.errstate(divide="ignore"):
            return -2 * float(np.log(np.abs(self.root.diagonal())).sum())

    def color(self, E: Array) -> Array:
        """R E."""
        return linalg.triangular_times(self.root, self.lower, E)

    def color_transpose(self, V: Array) -> Array:
        """Rᵀ V."""
        return linalg.triangular_times(self.root.T, not self.lower, V)

    def _divide(self, V: Array, transposed: bool = False) -> Array:
        return solve_triangular(self.root, V, int(transposed), self.lower, check_finite=False)

    def times(self, V: Array) -> Array:
        """P V."""
        return self._divide(self._divide(V), True)

    def variances(self) -> Array:
        """The diagonal of Σ."""
        return np.einsum("ij,ij->i", self.root, self.root)

    def summed_variances(self, predictors: int) -> Array:
        """The variance of each coefficient's sum over the linear predictors."""
        return np.square(self.root.reshape(predictors, -1, self.dim).sum(0)).sum(1)

    @cached_property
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

    @cached_property
    def _covariance(self) -> Array:
        return linalg.triangular_square(self.root, self.lower)

    def row_variances(self, rows: Rows, predictors: int = 1) -> PerRow:
        """zᵀ Σ z for each row. Many sparse rows repay forming Σ."""
        if predictors > 1:
            return variances.from_factor(rows, self.root, predictors)
        if not rows.sparse or (3 * rows.n < self.dim and "_covariance" not in vars(self)):
            return variances.from_triangle(rows, self.root, self.lower)
        bias = np.zeros(self.dim)
        if rows.intercept:
            bias[0], bias[1:] = 1, 0 if rows.shift is None else -rows.shift
        column = self.solve(bias)
        return variances.from_matrix(
            rows, self._covariance, column[rows.intercept :], float(bias @ column)
        )

    def __getstate__(self) -> dict[str, object]:
        return {"root": self.root, "lower": self.lower}


def coupling(predictors: int) -> Array:
    """Covariance of contrasts with the first class, when classes are exchangeable."""
    return (np.eye(predictors) + 1) / 2


def mixed(matrix: Array, V: Array) -> Array:
    """(matrix ⊗ I) V."""
    return V if len(matrix) == 1 else (matrix @ V.reshape(len(matrix), -1)).reshape(V.shape)


@dataclass(frozen=True, eq=False)
class Coupled(Precision):
    """The softmax prior, Σ = coupling ⊗ diag(sd²), under which class names do not matter."""

    sd: Array
    predictors: int

    @cached_property
    def _apart(self) -> Diagonal:
        return Diagonal(np.tile(self.sd, self.predictors))

    @cached_property
    def _inverse(self) -> Array:
        return np.linalg.inv(coupling(self.predictors))

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return self._apart.dim

    @cached_property
    def log_det(self) -> float:
        """Log det P, over the coefficients that are not flat."""
        proper = int(np.count_nonzero(self.sd < np.inf))
        return self._apart.log_det + proper * float(np.linalg.slogdet(self._inverse)[1])

    def times(self, V: Array) -> Array:
        """P V."""
        return mixed(self._inverse, self._apart.times(V))

    def variances(self) -> Array:
        """The diagonal of Σ."""
        return self._apart.variances()

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        return self._inverse[0, 0] * self._apart.precision_diagonal()

    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is P."""
        return mixed(np.linalg.cholesky(self._inverse), self._apart.noise(rng, k))


@dataclass(frozen=True, eq=False)
class Sheared(Precision):
    """A prior that is held in other coordinates, which ``frame.to_user`` maps to."""

    form: Form
    frame: Frame

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return self.form.dim

    @property
    def log_det(self) -> float:
        """Log det P, which a shear does not change."""
        return self.form.log_det

    @property
    def log_det_se(self) -> float:
        """The standard error of `log_det`."""
        return self.form.log_det_se

    def times(self, V: Array) -> Array:
        """P V."""
        return self.frame.gradient_from_user(self.form.times(self.frame.to_user(V)))

    def variances(self) -> Array:
        """The diagonal of Σ."""
        return variances_in(self.form, Frame().seen_from(self.frame))

    @cached_property
    def _diagonal(self) -> Array:
        assert self.frame.centre is not None
        intercepts, shift = self.frame.intercepts(self.dim), self.frame.centre
        columns = self.form.times(units(self.dim, intercepts))
        diagonal = self.form.precision_diagonal().copy()
        for column, first in zip(columns.T, intercepts, strict=True):
            slopes = slice(first + 1, first + 1 + len(shift))
            diagonal[slopes] += shift * (shift * column[first] - 2 * column[slopes])
        return diagonal

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        return self._diagonal

    def add_precision(self, out: Array) -> None:
        """Add P to ``out``."""
        own = np.zeros(out.shape)
        self.form.add_precision(own)
        out += self.frame.gradient_from_user(self.frame.gradient_from_user(linalg.mirror(own)).T)

    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is P."""
        return self.frame.gradient_from_user(self.form.noise(rng, k))


def variances_in(form: Form, frame: Frame) -> Array:
    """The diagonal of Σ after ``frame.to_user``."""
    diagonal, intercepts = form.variances().copy(), frame.intercepts(form.dim)
    if len(intercepts):
        root = form.root_of(frame.gradient_from_user(units(form.dim, intercepts)))
        diagonal[intercepts] = np.einsum("ij,ij->j", root, root)
    return diagonal
