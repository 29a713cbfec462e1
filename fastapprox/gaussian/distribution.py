"""What a result asks of its distribution: moments, intervals, draws and linear maps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import numpy as np

from fastapprox._arguments import (
    as_count,
    as_fraction,
    as_rng,
    as_vector,
    check_size,
    check_square_size,
    is_sparse,
)
from fastapprox._cached import cached
from fastapprox._labelled import by_label
from fastapprox._types import Array, Seed
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.student import Tails
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.runtime.threads import using_threads

INSTEAD_OF_COV = "Use sd, sample, or marginal and contrast for the coefficients that you need."


class Distribution(ABC):
    """An immutable distribution of a vector, held in centred coordinates."""

    _theta: Array  # the mean
    _centring: Centring
    _labels: Sequence[Hashable] | None = None  # what a labelled argument is matched with
    _student: Tails | None = None  # the t that it stands for, if any

    @abstractmethod
    def _variances(self) -> Array:
        """Of each entry, in the user's coordinates."""

    @abstractmethod
    def _square_root(self) -> Array:
        """Any R with R Rᵀ equal to the covariance, in centred coordinates."""

    @abstractmethod
    def _intervals(self, positions: Array | slice, level: float) -> Array:
        """Central intervals of these entries."""

    @abstractmethod
    def _draw(self, rng: np.random.Generator, size: int) -> Array:
        """Draws as columns, in centred coordinates."""

    @abstractmethod
    def _draw_paired(self, rng: np.random.Generator, size: int, others: int) -> tuple[Array, Array]:
        """`_draw`, and for each its partner among so many draws of the hyperparameters."""

    @abstractmethod
    def _representatives(self, rng: np.random.Generator, size: int) -> Array:
        """About so many columns like `_draw`'s, for averages with little Monte Carlo error."""

    @abstractmethod
    def _positive(self, positions: Array) -> Array:
        """The probability that each of these entries is above zero."""

    @abstractmethod
    def _marginal(self, positions: Array) -> "Distribution":
        """A new distribution, of these entries."""

    @abstractmethod
    def _mapped(self, columns: Array) -> "Distribution":
        """That of the product with each column, given in centred coordinates."""

    @abstractmethod
    def _transformed(self, function: Callable[[Array], Array], level: float) -> Array:
        """Rows of mean, sd and interval after a map of points that is monotone in each entry."""

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A {type(self).__name__} is immutable. Build a new fa.Gaussian.")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __getstate__(self) -> dict[str, Any]:
        kind = type(self)
        return {
            key: value
            for key, value in vars(self).items()
            if not isinstance(getattr(kind, key, None), cached)
        }

    def __repr__(self) -> str:
        with np.printoptions(precision=4, threshold=8):
            return f"{type(self).__name__}(mean={self.mean}, sd={self.sd})"

    @property
    def dim(self) -> int:
        """Number of entries."""
        return len(self._theta)

    @cached
    def mean(self) -> Array:
        """The mean, of shape (dim,)."""
        return frozen(self._centring.to_user(self._theta))

    @cached
    def sd(self) -> Array:
        """Each entry's standard deviation, of shape (dim,)."""
        with using_threads():
            return frozen(np.sqrt(self._variances()))

    @cached
    def cov(self) -> Array:
        """The covariance matrix. Refused above 20,000 entries a side."""
        factor = self._factor("cov")
        return frozen(factor @ factor.T)

    @property
    def _remarks(self) -> tuple[str, ...]:
        """What the reader of its sds should know."""
        return ()

    def _standing_for(self, student: Tails | None) -> Self:
        """The same distribution, with the intervals and tests of this t."""
        if student == self._student:
            return self
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _student=student)
        return copy

    def _as_student(self, ends: Array, level: float) -> Array:
        """Central intervals of what is linear in the entries, with the tails of any t."""
        return ends

    def _factor(self, what: str) -> Array:
        check_square_size(self.dim, what, INSTEAD_OF_COV)
        with using_threads():
            return self._centring.to_user(self._square_root())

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
        return self._intervals(slice(None), as_fraction(level, "level"))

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
        size = as_count(size, "size", 0)
        rng = as_rng(seed)
        check_size((size, self.dim), "sample", "Draw fewer at a time, or sample a marginal.")
        if not size:
            return np.empty((0, self.dim))
        with using_threads():
            return np.ascontiguousarray(self._centring.to_user(self._draw(rng, size)).T)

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

    def marginal(self, indices: Any) -> Any:
        """The exact joint distribution of some entries.

        Parameters
        ----------
        indices : int, slice or sequence
            Their positions; on a posterior, also their names.

        Returns
        -------
        Gaussian
            Or, from `mcmc`'s result, the draws of those entries.
        """
        positions = self._positions(indices)
        student = self._student and self._student.of_entries(positions)
        marginal = self._marginal(positions)._standing_for(student)
        if self._labels is not None:
            vars(marginal).update(_labels=tuple(self._labels[i] for i in positions.tolist()))
        return marginal

    def _weights(self, matrix: Any) -> Array:
        dense = (
            matrix.toarray() if is_sparse(matrix) else by_label(matrix, self._labels, "matrix", 0)
        )
        weights = np.array(dense, dtype=np.float64, ndmin=2)
        if weights.ndim != 2 or weights.shape[1] != self.dim or not len(weights):
            raise ValueError(
                f"matrix has shape {np.shape(dense)}, but needs {self.dim} columns, one for each "
                "coefficient (the intercept is first)."
            )
        as_vector(weights.ravel(), "matrix")
        return weights

    def contrast(self, matrix: Any) -> Any:
        """The exact joint distribution of linear combinations.

        Parameters
        ----------
        matrix : array_like of shape (dim,) or (k, dim)
            One combination a row. On a posterior, also a dict from name to weight, or a list of
            such dicts. A Series or a frame is matched by label.

        Returns
        -------
        Gaussian
            Or, from `mcmc`'s result, the draws of the combinations.
        """
        if is_sparse(matrix):
            check_size(matrix.shape, "contrast", "Ask for fewer rows at a time.")
        weights = self._weights(matrix).T
        student = self._student and self._student.mapped(weights)
        return self._mapped(self._centring.gradient_from_user(weights))._standing_for(student)
