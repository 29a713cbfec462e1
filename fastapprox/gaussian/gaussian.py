"""The public multivariate normal distribution."""

from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastapprox._arguments import (
    as_count,
    as_fraction,
    as_real,
    as_rng,
    as_vector,
    check_size,
    check_square_size,
    is_sparse,
)
from fastapprox._types import Array, Seed
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.form import LOG_2PI, Form, units
from fastapprox.gaussian.recentred import variances_in
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.runtime.threads import using_threads

_INSTEAD = "Use sd, sample, or marginal and contrast for the coefficients that you need."


def normal_quantile(level: float) -> float:
    """How many sds a central interval of this probability reaches to each side."""
    return -NormalDist().inv_cdf((1 - as_fraction(level, "level")) / 2)


def _square(value: ArrayLike, name: str, dim: int) -> Array:
    matrix = np.array(as_real(value, name), dtype=np.float64, ndmin=2)
    if matrix.shape != (dim, dim):
        raise ValueError(f"{name} has shape {matrix.shape}, but mean calls for ({dim}, {dim}).")
    if not np.isfinite(matrix).all():
        row, column = np.argwhere(~np.isfinite(matrix))[0]
        raise ValueError(f"{name} is not finite at row {row}, column {column}. Correct it.")
    return matrix


def _from_cov(cov: ArrayLike, dim: int) -> Form:
    matrix = _square(cov, "cov", dim)
    scale = np.sqrt(np.abs(matrix.diagonal()))
    if (np.abs(matrix - matrix.T) > 1e-6 * np.outer(scale, scale)).any():
        raise ValueError("cov is not symmetric. If it is a Cholesky factor, pass it as scale=.")
    try:
        return Dense(np.linalg.cholesky((matrix + matrix.T) / 2), True)
    except np.linalg.LinAlgError:
        raise ValueError(
            "cov is not positive definite. Correct it, or pass a triangular factor as scale=."
        ) from None


def _from_scale(scale: ArrayLike, dim: int) -> Form:
    form: Form
    if np.ndim(scale) < 2:
        sd = as_vector(scale if np.ndim(scale) else [scale] * dim, "scale", dim)
        form, diagonal = Diagonal(sd), sd
    else:
        root = _square(scale, "scale", dim)
        if np.triu(root, 1).any():
            raise ValueError("scale must be lower-triangular. Pass a covariance matrix as cov=.")
        form, diagonal = Dense(root, True), root.diagonal()
    if (diagonal <= 0).any():
        at = int(np.argmax(diagonal <= 0))
        raise ValueError(f"scale must be positive, but is {diagonal[at]} at position {at}.")
    return form


class Gaussian:
    """An immutable multivariate normal distribution.

    Parameters
    ----------
    mean : array_like of shape (dim,)
    cov : array_like of shape (dim, dim), optional
        The covariance matrix.
    scale : array_like of shape (dim,) or (dim, dim), optional
        In place of ``cov``: the sds of independent entries, or a lower-triangular factor.
    """

    _theta: Array
    _form: Form
    _centring: Centring

    def __init__(
        self, mean: ArrayLike, *, cov: ArrayLike | None = None, scale: ArrayLike | None = None
    ) -> None:
        theta = as_vector(mean, "mean")
        if not len(theta):
            raise ValueError("mean is empty. Give at least one value.")
        if cov is not None and scale is None:
            form = _from_cov(cov, len(theta))
        elif scale is not None and cov is None:
            form = _from_scale(scale, len(theta))
        else:
            raise ValueError("Pass exactly one of cov and scale.")
        vars(self).update(_theta=theta, _form=form, _centring=Centring())

    @staticmethod
    def _of(theta: Array, form: Form, centring: Centring) -> "Gaussian":
        gaussian = object.__new__(Gaussian)
        vars(gaussian).update(_theta=theta, _form=form, _centring=centring)
        return gaussian

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A {type(self).__name__} is immutable. Build a new fa.Gaussian.")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __getstate__(self) -> dict[str, Any]:
        derived = ("mean", "sd", "cov", "scale", "names")
        return {key: value for key, value in vars(self).items() if key not in derived}

    def __repr__(self) -> str:
        with np.printoptions(precision=4, threshold=8):
            return f"Gaussian(mean={self.mean}, sd={self.sd})"

    @property
    def dim(self) -> int:
        """Number of entries."""
        return len(self._theta)

    @cached_property
    def mean(self) -> Array:
        """The mean, of shape (dim,)."""
        return frozen(self._centring.to_user(self._theta))

    @cached_property
    def sd(self) -> Array:
        """Each entry's standard deviation, of shape (dim,)."""
        with using_threads():
            return frozen(np.sqrt(variances_in(self._form, self._centring)))

    def _factor(self, what: str) -> Array:
        check_square_size(self.dim, what, _INSTEAD)
        if isinstance(self._form, Dense):
            return self._centring.to_user(self._form.root)
        with using_threads():
            return self._centring.to_user(self._form.root_of(np.eye(self.dim)).T)

    @cached_property
    def cov(self) -> Array:
        """The covariance matrix. Refused above 20,000 entries a side."""
        factor = self._factor("cov")
        return frozen(factor @ factor.T)

    @cached_property
    def scale(self) -> Array:
        """The sds if the entries are independent, else the lower Cholesky factor of `cov`."""
        if self._centring.centre is None:
            if isinstance(self._form, Diagonal):
                return frozen(self._form.sd)
            if isinstance(self._form, Dense) and self._form.lower:
                return frozen(self._form.root)
        return frozen(Dense.from_factor(self._factor("scale")).root)

    def interval(self, level: float = 0.95) -> Array:
        """Central intervals.

        Parameters
        ----------
        level : float
            The probability inside each.

        Returns
        -------
        ndarray of shape (dim, 2)
        """
        half = normal_quantile(level) * self.sd
        return np.stack([self.mean - half, self.mean + half], axis=1)

    def sample(self, size: int, seed: Seed = None) -> Array:
        """Independent draws.

        Parameters
        ----------
        size : int
        seed : int or numpy.random.Generator, optional

        Returns
        -------
        ndarray of shape (size, dim)
        """
        size, rng = as_count(size, "size", 0), as_rng(seed)
        check_size((size, self.dim), "sample", "Draw fewer at a time, or sample a marginal.")
        if not size:
            return np.empty((0, self.dim))
        with using_threads():
            draws = self._form.draw(rng, size)
        draws += self._theta[:, None]
        return np.ascontiguousarray(self._centring.to_user(draws).T)

    def _check_density(self) -> None:
        if not np.isfinite(self._form.log_det):
            raise ValueError(
                "This Gaussian is degenerate, so it has no density: some of the contrasts that "
                "made it follow from the others. Drop those."
            )

    def logpdf(self, w: ArrayLike) -> Any:
        """Log density.

        Parameters
        ----------
        w : array_like of shape (dim,) or (..., dim)

        Returns
        -------
        float or ndarray of shape (...)
        """
        points = np.array(as_real(w, "w"), dtype=np.float64, ndmin=1)
        if points.shape[-1] != self.dim:
            raise ValueError(f"w has shape {points.shape}, but its last axis must be {self.dim}.")
        as_vector(points.ravel(), "w")
        self._check_density()
        gaps = self._centring.from_user(points.reshape(-1, self.dim).T) - self._theta[:, None]
        with using_threads():
            squares = np.einsum("ij,ij->j", gaps, self._form.times(gaps))
        values = (self._form.log_det - self.dim * LOG_2PI - squares) / 2
        return float(values[0]) if points.ndim == 1 else values.reshape(points.shape[:-1])

    def entropy(self) -> float:
        """Differential entropy, in nats."""
        return (self.dim * (1 + LOG_2PI) - self._form.log_det) / 2

    def _positions(self, indices: Any) -> Array:
        if isinstance(indices, slice):
            return np.arange(self.dim)[indices]
        given = np.atleast_1d(indices)
        if given.dtype == bool and given.shape == (self.dim,):
            given = np.flatnonzero(given)
        if given.ndim != 1 or not len(given) or given.dtype.kind not in "iu":
            raise ValueError(f"indices must list one or more positions, not {indices!r:.80}.")
        if not -self.dim <= given.min() <= given.max() < self.dim:
            raise ValueError(f"indices must lie between 0 and {self.dim - 1}: got {given}.")
        return given % self.dim

    def marginal(self, indices: Any) -> "Gaussian":
        """The exact joint distribution of some entries.

        Parameters
        ----------
        indices : int, slice or sequence
            Their positions; on a posterior, also their names.

        Returns
        -------
        Gaussian
        """
        positions = self._positions(indices)
        if isinstance(self._form, Diagonal) and len(np.unique(positions)) == len(positions):
            sheared = np.isin(positions, self._centring.intercepts(self.dim))
            if not sheared.any():
                return Gaussian(self.mean[positions], scale=self._form.sd[positions])
        check_size((self.dim, len(positions)), "marginal", "Ask for fewer at a time, or use sd.")
        return self._mapped(units(self.dim, positions))

    def _weights(self, matrix: Any) -> Array:
        dense = matrix.toarray() if is_sparse(matrix) else as_real(matrix, "matrix")
        weights = np.array(dense, dtype=np.float64, ndmin=2)
        if weights.ndim != 2 or weights.shape[1] != self.dim or not len(weights):
            raise ValueError(
                f"matrix has shape {np.shape(dense)}, but needs {self.dim} columns, one for each "
                "coefficient (the intercept is first)."
            )
        as_vector(weights.ravel(), "matrix")
        return weights

    def contrast(self, matrix: Any) -> "Gaussian":
        """The exact joint distribution of linear combinations.

        Parameters
        ----------
        matrix : array_like of shape (dim,) or (k, dim)
            One combination a row. On a posterior, also a dict from name to weight, or a list of
            such dicts.

        Returns
        -------
        Gaussian
        """
        if is_sparse(matrix):
            check_size(matrix.shape, "contrast", "Ask for fewer rows at a time.")
        return self._mapped(self._weights(matrix).T)

    def _mapped(self, columns: Array) -> "Gaussian":
        k = columns.shape[1]
        check_square_size(k, "The joint distribution", "Ask for fewer at a time.")
        columns = self._centring.gradient_from_user(columns)
        with using_threads():
            factor = self._form.root_of(columns).T
        factor = np.pad(factor, ((0, 0), (0, max(0, k - factor.shape[1]))))
        form = Dense.from_factor(factor)
        # What rounding leaves of a dependent row is no density.
        dependent = form.root.diagonal() <= 1e-14 * np.sqrt(form.variances())
        form.root[np.diag_indices(k)] *= ~dependent
        return Gaussian._of(self._theta @ columns, form, Centring())
