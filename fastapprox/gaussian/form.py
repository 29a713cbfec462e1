"""Ways to hold a covariance Σ, with precision P. Priors and posteriors both use them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.pattern import Entries
from fastapprox.design.rows import Pass, Rows
from fastapprox.gaussian.split import Split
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


class Whitening(NamedTuple):
    """A map R that is cheap to apply, with R Rᵀ equal or near to Σ.

    Attributes
    ----------
    color, color_transpose : callable
        R E and Rᵀ V.
    draw : callable
        From a generator and k, columns E such that R E is a draw with covariance Σ exactly.
    """

    color: Callable[[Array], Array]
    color_transpose: Callable[[Array], Array]
    draw: Callable[[np.random.Generator, int], Array]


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

    def without_solves(self) -> "Precision":
        """Itself, or a mean field that stands in where its variances and log det P take solves."""
        return self

    def block(self, positions: Array) -> Array:
        """These rows and columns of P."""
        return np.ascontiguousarray(self.times(units(self.dim, positions))[positions])

    def add_precision(self, out: Array) -> None:
        """Add P to ``out``, in its lower triangle at least."""
        if (lower := self.sparse()) is not None:
            np.add.at(out, (lower.i, lower.j), lower.values)
            return
        for part in linalg.tiles(self.dim):
            out[:, part] += self.times(units(self.dim, np.arange(part.start, part.stop)))

    def class_precisions(self, predictors: int, axes: Array | None = None) -> Array:
        """The precision of each class's score along each column of ``axes``, with all else held.

        To move the first class's score is to move all contrasts together. Without ``axes`` these
        are the coefficients' own, and the first class then takes the largest of the others',
        which is exact if the classes are exchangeable.
        """
        if axes is None:
            others = self.precision_diagonal().reshape(predictors, -1)
            return np.vstack([others.max(0), others])
        products = self._class_products(predictors, axes)
        return np.array([np.einsum("ij,ij->j", axes, product) for product in products])

    def pooled(self, predictors: int) -> Array:
        """The sum over classes of their scores' precision matrices, with all else held."""
        return np.sum(list(self._class_products(predictors, np.eye(self.dim // predictors))), 0)

    def _class_products(self, predictors: int, axes: Array) -> Iterator[Array]:
        for move in np.vstack([np.ones(predictors), np.eye(predictors)]):
            product = self.times(np.kron(move[:, None], axes))
            yield np.tensordot(move, product.reshape(predictors, *axes.shape), 1)

    def sparse(self) -> Entries | None:
        """The entries of P's lower triangle; None where it is dense."""
        return None

    def split(self, *shifts: Array | None) -> Split | None:
        """P as sparse entries and a thin factor, in the coordinates of `Split.sheared`."""
        lower = self.sparse()
        return (
            None if lower is None else Split.plain(lower, np.zeros((self.dim, 0))).sheared(*shifts)
        )


class Form(Precision):
    """What a Gaussian needs of its covariance.

    Attributes
    ----------
    name : str
        What ``post.covariance`` says.
    remarks : tuple of str
        What the reader of its sds should know.
    independent : bool
        Whether Σ is diagonal.
    """

    name: ClassVar[str] = "full"
    remarks: ClassVar[tuple[str, ...]] = ()
    independent: ClassVar[bool] = False

    @property
    def solves_by_passes(self) -> bool:
        """Whether each solve takes many passes over the rows, and so costs as much as a fit."""
        return self.name == "implicit"

    @property
    def scale(self) -> Array | None:
        """The sds of independent entries or Σ's lower Cholesky factor, if the form holds one."""
        return None

    @property
    def solved(self) -> bool:
        """False if the work behind its variances gave up."""
        return bool(np.isfinite(self.log_det))

    @property
    def row_variance_error(self) -> float:
        """The relative standard error of `row_variances`."""
        return 0.0

    @property
    def growing_cost(self) -> float:
        """What it cost to factor, in multiply-adds, if an update would add to that; else 0."""
        return 0.0

    def owned(self) -> "Form":
        """With its own copy of any rows that it holds, which the user may go on to change."""
        return self

    def distance(self, move: Array) -> float:
        """At least the most sds by which ``move`` shifts any coefficient."""
        return float(np.max(np.abs(move) / np.sqrt(self.variances())))

    def entries(self, i: Array, j: Array) -> Array:
        """Σ[i, j], for arrays of indices."""
        out = np.empty(len(i))
        for part in linalg.tiles(self.dim):
            if (wanted := (part.start <= j) & (j < part.stop)).any():
                out[wanted] = self.solve(units(self.dim, np.r_[part]))[
                    i[wanted], j[wanted] - part.start
                ]
        return out

    def sd_se(self) -> Array:
        """The standard error of each sd."""
        return np.zeros(self.dim)

    def square_root(self) -> Array:
        """A square matrix R with Σ = R Rᵀ."""
        return self.root_of(np.eye(self.dim)).T

    def factors(self, V: Array) -> tuple[Array, Array]:
        """A V and B V, for some A and B with Σ = A Bᵀ."""
        return self.solve(V), V

    def solve_roughly(self, V: Array) -> Array:
        """Σ V to a few percent, where that is quicker."""
        return self.solve(V)

    def whitening(self) -> Whitening:
        """For a sampler. With no root at hand, each coefficient's sd given the others serves."""
        sd = self.precision_diagonal() ** -0.5
        color = partial(scaled, sd)
        return Whitening(color, color, lambda rng, k: scaled(1 / sd, self.draw(rng, k)))

    def _white_noise(self, rng: np.random.Generator, k: int) -> Array:
        return rng.standard_normal((k, self.dim)).T

    @abstractmethod
    def solve(self, V: Array) -> Array:
        """Σ V."""

    @abstractmethod
    def blended(self, prior: Precision, keep: float) -> tuple["Form", Precision]:
        """The form of keep P + (1 - keep) prior, and the prior as far as this form can hold it."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero, as columns."""

    @abstractmethod
    def variance_pass(self, rows: Rows, predictors: int = 1) -> Pass:
        """The work that gives zᵀ Σ z for each row. It serves any rows laid out like these."""

    def row_variances(self, rows: Rows, predictors: int = 1) -> PerRow:
        """zᵀ Σ z for each row."""
        return rows.scan(self.variance_pass(rows, predictors))[1]

    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is P."""
        return self.times(self.draw(rng, k))

    def summed_variances(self, predictors: int) -> Array:
        """The variance of each coefficient's sum over the linear predictors, if independent."""
        return self.variances().reshape(predictors, -1).sum(0)

    def variances_along(self, direction: Array) -> Array:
        """The variance of each linear predictor at the row ``direction``."""
        root = self.root_of(np.kron(np.eye(self.dim // len(direction)), direction[:, None]))
        return np.einsum("ij,ij->j", root, root)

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
        return self.color(self._white_noise(rng, k))

    def whitening(self) -> Whitening:
        """By the root."""
        return Whitening(self.color, self.color_transpose, self._white_noise)

    def factors(self, V: Array) -> tuple[Array, Array]:
        """R V twice: a sum of squares keeps the digits that Σ would lose."""
        return (colored := self.color(V)), colored

    def root_of(self, V: Array) -> Array:
        """Rᵀ V, which keeps the digits that Vᵀ Σ V would lose."""
        return self.color_transpose(V)
