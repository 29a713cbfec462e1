"""What every result answers, whether a Gaussian or draws stand behind it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from numbers import Integral
from operator import attrgetter
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastapprox._arguments import as_flag, as_vector, check_size, listing
from fastapprox._cached import cached
from fastapprox._labelled import by_label
from fastapprox._later import Later, value_of
from fastapprox._types import Array
from fastapprox.gaussian.distribution import Distribution
from fastapprox.inference.record import FitRecord
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.priors.hyper import Hyper
from fastapprox.results.forecaster import Forecaster
from fastapprox.results.selection import select
from fastapprox.results.summary import Summary, summarise
from fastapprox.results.wald import JointTest, joint_test
from fastapprox.saving import write_record


def _of_record(name: str) -> Any:
    """An attribute that the record holds."""
    return property(attrgetter(f"_record.{name}"))


def from_record(name: str, path: str) -> Any:
    """The attribute ``name``, which is fetched from this path in the record on first use."""

    def fetch(result: "Result") -> Any:
        return attrgetter(path)(result._record)

    fetch.__name__ = name
    return cached(fetch)


class Result(Forecaster):
    """A fit's record, with the methods that users call. Subclasses add the distribution's class."""

    method: str = _of_record("method")
    covariance: str = _of_record("covariance")
    log_evidence_se: float = _of_record("log_evidence_se")
    converged: bool = _of_record("converged")
    n_iter: int = _of_record("n_iter")
    n_obs: int | None = _of_record("n_obs")
    classes: Array | None = _of_record("classes")
    hyper: Hyper = _of_record("hyper")
    _names: Sequence[str] = _of_record("names")

    # The means and sds need no record, so a small fit may leave that until it is read.
    _distribution: Distribution
    _given: FitRecord | Later[FitRecord]
    _held = from_record("_held", "distribution")
    _labels = from_record("_labels", "names")
    _predictor = from_record("_predictor", "predictor")
    _student = from_record("_student", "distribution._student")

    @classmethod
    def _around(cls, distribution: Distribution, record: FitRecord | Later[FitRecord]) -> Self:
        result = object.__new__(cls)
        vars(result).update(vars(distribution), _distribution=distribution, _given=record)
        return result

    @classmethod
    def _wrap(cls, record: FitRecord) -> Self:
        return cls._around(record.distribution, record)

    @cached
    def _record(self) -> FitRecord:
        return value_of(self._given)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._wrap, (self._record,)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    @property
    def names(self) -> list[str]:
        """The coefficients' names."""
        return list(self._record.spelled)

    @property
    def prior(self) -> Any:
        """The prior as it was used, which a model takes back."""
        return self._record.prior

    @property
    def log_evidence(self) -> float:
        """The method's estimate of the log marginal likelihood; NaN under a flat prior."""
        return float(self._record.log_evidence)

    @cached
    def sd(self) -> Array:
        """Each coefficient's standard deviation, of shape (dim,)."""
        return self._distribution.sd  # found once, for the summary too

    @cached
    def inclusion(self) -> Array:
        """Each coefficient's probability of not being zero: 1, except under a `SpikeSlab`."""
        found = self._record.inclusion
        return frozen(np.ones(self.dim) if found is None else found)

    def _with_level(self, level: Any) -> list[str]:
        """The names that end in it, as "carrier[T.UA]" does in "UA"."""
        endings = f"[{level}]", f"[T.{level}]"
        return [name for name in self._record.spelled if name.endswith(endings)]

    def _position(self, name: str) -> int:
        names = self._record.spelled
        index = self._record.index
        if name in index:
            return index[name]
        if within := self._with_level(name):
            if len(within) == 1:
                return index[within[0]]
            raise ValueError(f"{name!r} could mean {listing(within)}. Give the whole name.")
        close = get_close_matches(name, names[:10_000])
        raise ValueError(
            f"No coefficient is named {name!r}; a factor's reference level has none, and counts as "
            f"0. {'The closest' if close else 'The names'} are {listing(close or names)}."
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
            self._refuse_numbered_levels(row)
            np.add.at(line, self._positions(list(row)), as_vector(list(row.values()), "weights"))
        return super()._weights(weights)

    def _refuse_numbered_levels(self, keys: Iterable[Any]) -> None:
        """An integer is a position, but in ``{5: 1, 4: -1}`` it may as well be a level."""
        for key in keys:
            if isinstance(key, Integral) and (names := self._with_level(key)):
                raise ValueError(
                    f"{key} could be a position, or the level of {listing(names)}. Give the "
                    "coefficient's name."
                )

    def marginal(self, indices: Any) -> Any:
        """The exact joint distribution of some coefficients.

        Parameters
        ----------
        indices : int, str, slice or sequence
            Their positions or names, or the names of whole terms.

        Returns
        -------
        Gaussian
            Or, from `mcmc`'s result, the draws of those coefficients.
        """
        wanted = [indices] if isinstance(indices, str) else indices
        if np.iterable(wanted) and not isinstance(wanted, np.ndarray):
            indices = [at for each in wanted for at in self._term_positions(each)]
        return super().marginal(indices)

    def _term_positions(self, name: Any) -> list[Any]:
        """A coefficient's name comes first, then a term's, and then a level's label alone."""
        if not isinstance(name, str):
            return [name]
        if name not in self._record.index:
            with suppress(ValueError, TypeError):
                return select(self._record, name).tolist()
        return [self._position(name)]

    def joint_test(self, term: Any) -> JointTest:
        """Wald's test of whether all of a term's coefficients are zero.

        Parameters
        ----------
        term : str or sequence of str
            As for ``terms`` in `summary`.

        Returns
        -------
        JointTest
            With ``statistic``, ``df`` and ``pvalue``.
        """
        return joint_test(self._record, term)

    def constrain(self, draws: ArrayLike) -> Array:
        """Map draws to the model's own scale, undoing the transforms that ``bounds`` implied.

        Parameters
        ----------
        draws : array_like of shape (..., dim)

        Returns
        -------
        ndarray of the same shape
        """
        points = np.array(by_label(draws, self._names, "draws"), dtype=np.float64, ndmin=1)
        if points.shape[-1] != self.dim:
            raise ValueError(f"draws has shape {points.shape}; its last axis must be {self.dim}.")
        return self._predictor.constrain(points)

    def summary(
        self, level: float = 0.95, *, terms: Any = None, exp: bool = False, sign: bool = False
    ) -> Summary:
        """A printable table of the coefficients, shortened when long.

        Parameters
        ----------
        level : float
            The probability inside each interval.
        terms : str or sequence of str, optional
            The coefficients to show, by name or by factor.
        exp : bool
            Show odds ratios or rate ratios.
        sign : bool
            Add each coefficient's probability of being positive, P(> 0).

        Returns
        -------
        Summary
            Prints as text or HTML, and has ``to_pandas()``.
        """
        return summarise(self._record, level, terms, exp, sign)

    def save(self, path: str | os.PathLike[str], *, keep_rows: bool = False) -> None:
        """Write a versioned ``.npz`` that `load` reads. A failed save leaves the old file whole.

        Parameters
        ----------
        path : str or path-like
        keep_rows : bool
            Whether to write any training rows that are kept for the next update. Without them, an
            update that needs them raises.
        """
        whole = as_flag(keep_rows, "keep_rows")
        write_record(self._record if whole else self._record.without_rows(), path)
