"""The public multivariate normal distribution."""

import math
from collections.abc import Callable, Hashable, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri, stdtr

from fastapprox._arguments import (
    as_fraction,
    as_real,
    as_vector,
    check_size,
    check_square_size,
)
from fastapprox._cached import cached
from fastapprox._labelled import by_label, labels_of
from fastapprox._types import Array
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.distribution import Distribution
from fastapprox.gaussian.form import LOG_2PI, Form, units
from fastapprox.gaussian.recentred import variances_in
from fastapprox.gaussian.student import entry_intervals
from fastapprox.kernels.linalg import tiles
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.runtime.threads import using_threads

_NODES = 4001


def normal_quantile(level: float) -> float:
    """How many sds a central interval of this probability extends to each side."""
    return -NormalDist().inv_cdf((1 - as_fraction(level, "level")) / 2)


def _aligned(value: Any, labels: Sequence[Hashable] | None, name: str) -> Any:
    """A vector or a matrix, with each labelled axis in the order of the mean's labels."""
    if np.ndim(value) < 2 or not hasattr(value, "iloc"):
        return by_label(value, labels, name)
    labels = labels or labels_of(value)  # the rows must at least agree with the columns
    rows = type(value)(by_label(value, labels, name), index=value.index).T
    return by_label(rows, labels, name).T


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
        form = Diagonal(sd)
        diagonal = sd
    else:
        root = _square(scale, "scale", dim)
        if np.triu(root, 1).any():
            raise ValueError("scale must be lower-triangular. Pass a covariance matrix as cov=.")
        form = Dense(root, True)
        diagonal = root.diagonal()
    if (diagonal <= 0).any():
        at = int(np.argmax(diagonal <= 0))
        raise ValueError(f"scale must be positive, but is {diagonal[at]} at position {at}.")
    return form


class Gaussian(Distribution):
    """An immutable multivariate normal distribution.

    Parameters
    ----------
    mean : array_like of shape (dim,)
    cov : array_like of shape (dim, dim), optional
        The covariance matrix.
    scale : array_like of shape (dim,) or (dim, dim), optional
        In place of ``cov``: the sds of independent entries, or a lower-triangular factor.

    Notes
    -----
    If ``mean`` is a Series, then a Series or a frame given as ``cov``, as ``scale`` or to a method
    is matched with it by label.
    """

    _form: Form

    def __init__(
        self, mean: ArrayLike, *, cov: ArrayLike | None = None, scale: ArrayLike | None = None
    ) -> None:
        theta = as_vector(mean, "mean")
        labels = labels_of(mean)
        if not len(theta):
            raise ValueError("mean is empty. Give at least one value.")
        if cov is not None and scale is None:
            form = _from_cov(_aligned(cov, labels, "cov"), len(theta))
        elif scale is not None and cov is None:
            form = _from_scale(_aligned(scale, labels, "scale"), len(theta))
        else:
            raise ValueError("Pass exactly one of cov and scale.")
        vars(self).update(_theta=theta, _form=form, _centring=Centring(), _labels=labels)

    @staticmethod
    def _of(theta: Array, form: Form, centring: Centring) -> "Gaussian":
        gaussian = object.__new__(Gaussian)
        vars(gaussian).update(_theta=theta, _form=form, _centring=centring)
        return gaussian

    @cached
    def scale(self) -> Array:
        """The sds if the entries are independent, else the lower Cholesky factor of `cov`."""
        held = self._form.scale if self._centring.centre is None else None
        return frozen(Dense.from_factor(self._factor("scale")).root if held is None else held)

    @property
    def _remarks(self) -> tuple[str, ...]:
        if not self._student:
            return self._form.remarks
        return (*self._form.remarks, self._student.remark)

    def _variances(self) -> Array:
        return variances_in(self._form, self._centring)

    def _square_root(self) -> Array:
        return self._form.square_root()

    def _intervals(self, positions: Array | slice, level: float) -> Array:
        mean = self.mean[positions]
        half = normal_quantile(level) * self.sd[positions]
        ends = np.stack([mean - half, mean + half], axis=1)
        if not self._student:
            return ends
        return entry_intervals(self._student, np.arange(self.dim)[positions], ends, level)

    def _as_student(self, ends: Array, level: float) -> Array:
        return self._student.widened(ends, level) if self._student else ends

    def _draw(self, rng: np.random.Generator, size: int) -> Array:
        draws = self._form.draw(rng, size)
        draws += self._theta[:, None]
        return draws

    def _draw_paired(self, rng: np.random.Generator, size: int, others: int) -> tuple[Array, Array]:
        picks = rng.integers(others, size=size) if others > 1 else np.zeros(size, np.intp)
        return self._draw(rng, size), picks

    def _representatives(self, rng: np.random.Generator, size: int) -> Array:
        """Antithetic pairs; if they far outnumber the entries, with the exact covariance."""
        pairs = size // 2
        if 4 * self.dim > pairs:
            half = self._form.draw(rng, pairs)
        else:
            scores = ndtri((np.arange(pairs) + 0.5) / pairs)
            white = rng.permuted(np.tile(scores, (self.dim, 1)), axis=1)
            white = np.linalg.solve(np.linalg.cholesky(white @ white.T / pairs), white)
            half = self._square_root() @ white
        return np.hstack([half, -half]) + self._theta[:, None]

    def _positive(self, positions: Array) -> Array:
        scores = self.mean[positions] / self.sd[positions]
        if not self._student:
            return ndtr(scores)
        freedoms = self._student.entry_freedoms(positions)
        return stdtr(freedoms, scores * math.sqrt(self._student.inflation))

    @np.errstate(over="ignore", invalid="ignore")
    def _transformed(self, function: Callable[[Array], Array], level: float) -> Array:
        # The trapezoid rule, out to where exp(2 sd z) has lost to the normal density.
        limit = np.minimum(2 * self.sd + 9, 37)
        nodes = np.linspace(-1, 1, _NODES)[:, None]
        centre = function(self.mean)
        sums = np.zeros((3, self.dim))
        for part in tiles(_NODES, step=max(1, 2**20 // self.dim)):
            z = nodes[part] * limit
            root = np.exp(-(z**2) / 4)
            gaps = root * (function(self.mean + self.sd * z) - centre)
            sums += (root * root).sum(0), (root * gaps).sum(0), (gaps * gaps).sum(0)
        shift, square = sums[1:] / sums[0]
        sd = np.where(np.isfinite(square), np.sqrt(np.maximum(square - shift**2, 0)), np.inf)
        ends = np.sort(function(self._intervals(slice(None), level).T), axis=0)
        return np.column_stack([centre + shift, sd, *ends])

    def _check_density(self) -> None:
        if not np.isfinite(self._form.without_solves().log_det):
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
        points = np.array(by_label(w, self._labels, "w"), dtype=np.float64, ndmin=1)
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

    def _marginal(self, positions: Array) -> "Gaussian":
        distinct = len(np.unique(positions)) == len(positions)
        sheared = np.isin(positions, self._centring.intercepts(self.dim)).any()
        if self._form.independent and distinct and not sheared:
            return Gaussian(self.mean[positions], scale=self.sd[positions])
        check_size((self.dim, len(positions)), "marginal", "Ask for fewer at a time, or use sd.")
        return self._mapped(self._centring.gradient_from_user(units(self.dim, positions)))

    def _mapped(self, columns: Array) -> "Gaussian":
        k = columns.shape[1]
        check_square_size(k, "The joint distribution", "Ask for fewer at a time.")
        with using_threads():
            factor = self._form.root_of(columns).T
        factor = np.pad(factor, ((0, 0), (0, max(0, k - factor.shape[1]))))
        form = Dense.from_factor(factor)
        # What rounding leaves of a dependent row is no density.
        dependent = form.root.diagonal() <= 1e-14 * np.sqrt(form.variances())
        form.root[np.diag_indices(k)] *= ~dependent
        return Gaussian._of(self._theta @ columns, form, Centring())
