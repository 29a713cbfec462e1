"""The result of a fit."""

import os
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fastapprox._arguments import as_fraction, as_real, as_vector, check_size, listing
from fastapprox._types import Array, Seed
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.gaussian.implicit import Implicit
from fastapprox.inference.model import Predictor
from fastapprox.kernels.runtime.jit import frozen

if TYPE_CHECKING:
    from fastapprox.results.summary import Summary


class Posterior(Gaussian):
    """A Gaussian approximation to a posterior, from `laplace`, `vi`, `ep` or `load`.

    Attributes
    ----------
    method : {"laplace", "vi", "ep"}
    covariance : {"full", "diagonal", "implicit"}
        The form used.
    log_evidence : float
        Laplace's estimate, the ELBO, or EP's estimate. NaN under a flat prior.
    log_evidence_se : float
        Its Monte Carlo standard error; 0 where nothing is random.
    converged : bool
    n_iter : int
    n_obs : int or None
        Rows of data.
    classes : ndarray or None
        The labels, in order.
    prior : Normal, Flat, Gaussian or None
        The slopes' prior as used.
    """

    method: str
    covariance: str
    log_evidence: float
    log_evidence_se: float
    converged: bool
    n_iter: int
    n_obs: int | None
    classes: Array | None
    prior: Any
    _names: Sequence[str]
    _predictor: Predictor
    _history: Array
    _notes: tuple[str, ...]

    def __init__(self) -> None:
        raise TypeError("A Posterior comes from fa.laplace, fa.vi, fa.ep or fa.load.")

    @classmethod
    def _build(cls, **fields: Any) -> "Posterior":
        """From a value for each annotated field of this class and of `Gaussian`."""
        posterior = object.__new__(cls)
        vars(posterior).update(fields)
        return posterior

    def __getstate__(self) -> dict[str, Any]:
        fields = (*Gaussian.__annotations__, *Posterior.__annotations__)
        return {field: vars(self)[field] for field in fields}

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    @property
    def names(self) -> list[str]:
        """The coefficients' names."""
        return list(self._spelled)

    @cached_property
    def _spelled(self) -> tuple[str, ...]:
        return tuple(self._names)

    @cached_property
    def _index(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self._spelled)}

    @cached_property
    def sd_se(self) -> Array:
        """Standard error of each `sd`: zero unless the covariance is implicit."""
        if not isinstance(self._form, Implicit):
            return frozen(np.zeros(self.dim))
        errors = self._form.estimates.sd_se.copy()
        errors[self._centring.intercepts(self.dim)] = 0  # these sds come from exact solves
        return frozen(errors)

    def _position(self, name: str) -> int:
        if name in self._index:
            return self._index[name]
        endings = f"[{name}]", f"[T.{name}]"  # a level alone, as in "UA" for "carrier[T.UA]"
        if within := [known for known in self._spelled if known.endswith(endings)]:
            if len(within) == 1:
                return self._index[within[0]]
            raise ValueError(f"{name!r} could mean {listing(within)}. Give the whole name.")
        close = get_close_matches(name, self._spelled[:10_000])
        raise ValueError(
            f"No coefficient is named {name!r}; a factor's reference level has none, and counts as "
            f"0. {'The closest' if close else 'The names'} are {listing(close or self._spelled)}."
        )

    def _positions(self, indices: Any) -> Array:
        if isinstance(indices, str):
            indices = [indices]
        if np.iterable(indices):
            indices = [self._position(i) if isinstance(i, str) else i for i in indices]
        return super()._positions(indices)

    def _weights(self, matrix: Any) -> Array:
        rows = [matrix] if isinstance(matrix, Mapping) else matrix
        if not (isinstance(rows, list | tuple) and all(isinstance(r, Mapping) for r in rows)):
            return super()._weights(matrix)
        check_size((len(rows), self.dim), "contrast", "Ask for fewer at a time.")
        weights = np.zeros((len(rows), self.dim))
        for line, row in zip(weights, rows, strict=True):
            np.add.at(line, self._positions(list(row)), as_vector(list(row.values()), "weights"))
        return super()._weights(weights)

    def predict(self, X: Any, *, offset: Any = None) -> Array:
        """The posterior predictive mean: for two classes, the probability of the last.

        Parameters
        ----------
        X : array_like, sparse matrix, data frame or Dask array
            Frames are matched by column name. Dask input gives a lazy array.
        offset : array_like or float, optional
            Added to the linear predictor. If the model's offset named a column, so does this.

        Returns
        -------
        ndarray
            Of shape (n,); for `Softmax`, or a `Network` with more than two classes, (n, K).
        """
        return self._predictor.predict(self, X, offset)

    def predict_band(self, X: Any, level: float = 0.95, *, offset: Any = None) -> Array:
        """A credible interval for the response's mean at each row.

        Parameters
        ----------
        X, offset
            As for `predict`.
        level : float
            The probability inside the interval.

        Returns
        -------
        ndarray
            `predict`'s shape, with a last axis of 2.
        """
        return self._predictor.predict_band(self, X, as_fraction(level, "level"), offset)

    def linear_predictor(self, X: Any, *, offset: Any = None) -> tuple[Array, Array]:
        """The posterior of each row's linear predictor.

        Parameters
        ----------
        X, offset
            As for `predict`.

        Returns
        -------
        mean, sd : ndarray
            Of shape (n,); for `Softmax`, (n, K - 1), as contrasts with the first class.
        """
        return self._predictor.linear_predictor(self, X, offset)

    def constrain(self, draws: ArrayLike) -> Array:
        """Map draws to the model's own scale, undoing the transforms that ``bounds`` implied.

        Parameters
        ----------
        draws : array_like of shape (..., dim)

        Returns
        -------
        ndarray of the same shape
        """
        points = np.array(as_real(draws, "draws"), dtype=np.float64, ndmin=1)
        if points.shape[-1] != self.dim:
            raise ValueError(f"draws has shape {points.shape}; its last axis must be {self.dim}.")
        return self._predictor.constrain(points)

    def summary(self, level: float = 0.95, *, terms: Any = None, exp: bool = False) -> "Summary":
        """A printable table of the coefficients, shortened when long.

        Parameters
        ----------
        level : float
            The probability inside each interval.
        terms : str or sequence of str, optional
            The coefficients to show, by name or by factor.
        exp : bool
            Show odds ratios or rate ratios.

        Returns
        -------
        Summary
            Prints as text or HTML, and has ``to_pandas()``.
        """
        from fastapprox.results.summary import summarise

        return summarise(self, level, terms, exp)

    def to_xarray(self, draws: int = 1000, seed: Seed = None) -> Any:
        """Draws in the layout that ArviZ takes.

        Parameters
        ----------
        draws : int
        seed : int or numpy.random.Generator, optional

        Returns
        -------
        xarray.Dataset
            With dimensions ``chain`` and ``draw``.
        """
        from fastapprox.results.export import to_xarray

        return to_xarray(self, draws, seed)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a versioned ``.npz`` that `load` reads. A failed save leaves the old file whole.

        Parameters
        ----------
        path : str or path-like
        """
        from fastapprox.saving import save

        save(self, path)
