"""What every result answers, whether a Gaussian or draws stand behind it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastapprox._arguments import as_count, as_fraction, as_rng, as_vector, check_size, listing
from fastapprox._labelled import by_label
from fastapprox._types import Array, Seed
from fastapprox.gaussian.distribution import Distribution
from fastapprox.inference.cases import Cases
from fastapprox.inference.model import Predictor
from fastapprox.inference.record import FitRecord
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.priors.hyper import Hyper
from fastapprox.results.effects import Effect, Question, effect
from fastapprox.results.intervals import interval_of
from fastapprox.results.predictions import FromDraws, draw_means, draw_observations
from fastapprox.results.rows import read_trials, with_noise_sds
from fastapprox.results.selection import select
from fastapprox.results.summary import Summary, summarise
from fastapprox.results.wald import JointTest, joint_test
from fastapprox.saving import write_record

_PUBLIC = (
    "method",
    "covariance",
    "log_evidence",
    "log_evidence_se",
    "converged",
    "n_iter",
    "n_obs",
    "classes",
    "prior",
    "hyper",
)


class Result(Distribution):
    """A fit's record, with the methods that users call. Subclasses add the distribution's class."""

    method: str
    covariance: str
    log_evidence: float
    log_evidence_se: float
    converged: bool
    n_iter: int
    n_obs: int | None
    classes: Array | None
    prior: Any
    hyper: Hyper
    _record: FitRecord
    _held: Any  # the record's distribution
    _names: Sequence[str]
    _predictor: Predictor

    @classmethod
    def _wrap(cls, record: FitRecord) -> Self:
        result = object.__new__(cls)
        vars(result).update(
            vars(record.distribution),
            **{name: getattr(record, name) for name in _PUBLIC},
            _record=record,
            _held=record.distribution,
            _names=record.names,
            _labels=record.names,
            _predictor=record.predictor,
        )
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return self._wrap, (self._record,)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    @property
    def _forecast(self) -> Any:
        """What turns the distribution into each row's mean, band and linear predictor."""
        return FromDraws(self._record)

    @property
    def _normal_outputs(self) -> bool:
        """Whether each row's linear predictor is Gaussian."""
        return False

    @property
    def names(self) -> list[str]:
        """The coefficients' names."""
        return list(self._record.spelled)

    @cached_property
    def sd(self) -> Array:
        """Each coefficient's standard deviation, of shape (dim,)."""
        return self._held.sd  # found once, for the summary too

    @cached_property
    def inclusion(self) -> Array:
        """Each coefficient's probability of not being zero: 1, except under a `SpikeSlab`."""
        found = self._record.inclusion
        return frozen(np.ones(self.dim) if found is None else found)

    def _position(self, name: str) -> int:
        names, index = self._record.spelled, self._record.index
        if name in index:
            return index[name]
        endings = f"[{name}]", f"[T.{name}]"  # a level alone, as in "UA" for "carrier[T.UA]"
        if within := [known for known in names if known.endswith(endings)]:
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
            np.add.at(line, self._positions(list(row)), as_vector(list(row.values()), "weights"))
        return super()._weights(weights)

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
        try:
            return [self._position(name) if isinstance(name, str) else name]
        except ValueError:
            with suppress(ValueError, TypeError):
                return select(self._record, name).tolist()
            raise

    def predict(self, X: Any, *, offset: Any = None, groups: str = "fitted") -> Array:
        """The posterior predictive mean: for two classes, the probability of the last.

        Parameters
        ----------
        X : array_like, sparse matrix, data frame or Dask array
            Frames are matched by column name. Dask input gives a lazy array.
        offset : array_like or float, optional
            Added to the linear predictor. If the model's offset named a column, so does this.
        groups : {"fitted", "new", "zero"}
            What stands for the group effects. "fitted": a known level's own, and for a new one
            their prior. "new": that prior, for every level. "zero": nothing, as for a typical
            level. The last two need no grouping column.

        Returns
        -------
        ndarray
            Of shape (n,); for `Softmax`, or a `Network` with more than two classes, (n, K).
        """
        return self._forecast.predict(self._held, X, offset, groups)

    def predict_band(
        self, X: Any, level: float = 0.95, *, offset: Any = None, groups: str = "fitted"
    ) -> Array:
        """A credible interval for the response's mean at each row.

        Parameters
        ----------
        X, offset, groups
            As for `predict`.
        level : float
            The probability inside the interval.

        Returns
        -------
        ndarray
            `predict`'s shape, with a last axis of 2.
        """
        level = as_fraction(level, "level")
        band = self._forecast.predict_band(self._held, X, level, offset, groups)
        return self._as_student(band, level)

    def linear_predictor(
        self, X: Any, *, offset: Any = None, groups: str = "fitted"
    ) -> tuple[Array, Array]:
        """The posterior of each row's linear predictor.

        Parameters
        ----------
        X, offset, groups
            As for `predict`.

        Returns
        -------
        mean, sd : ndarray
            Of shape (n,); for `Softmax`, (n, K - 1), as contrasts with the first class.
        """
        return self._forecast.linear_predictor(self._held, X, offset, groups)

    def predict_draws(
        self,
        X: Any,
        draws: int = 1000,
        *,
        seed: Seed = None,
        offset: Any = None,
        groups: str = "fitted",
    ) -> Array:
        """Joint draws of the response's mean. New rows of one new level share its effect.

        Parameters
        ----------
        X, offset, groups
            As for `predict`, but in memory.
        draws : int
        seed : int or numpy.random.Generator, optional

        Returns
        -------
        ndarray
            Of shape (draws, n); with a probability for each of K classes, (draws, n, K).
        """
        cases = self._predictor.cases(self._held, X, offset, groups)
        return draw_means(self._record, cases, as_count(draws, "draws"), as_rng(seed))

    def simulate(
        self,
        X: Any,
        draws: int = 1000,
        *,
        seed: Seed = None,
        trials: Any = None,
        offset: Any = None,
        groups: str = "fitted",
    ) -> Array:
        """Joint draws of ``y`` itself: numbers, counts or the labels of classes.

        Parameters
        ----------
        X, draws, seed, offset, groups
            As for `predict_draws`.
        trials : int, array_like of shape (n,) or str, optional
            For a model of two outcomes, count the successes in so many trials. By default, the
            model's own: the column that it named, or its one number. An array must be given again.

        Returns
        -------
        ndarray of shape (draws, n)
        """
        cases = self._predictor.cases(self._held, X, offset, groups)
        cases = with_noise_sds(cases, self._predictor, X)
        remedy = "Pass trials=, or trials=1 for single outcomes."
        counts = read_trials(self._predictor, X, cases.n, trials, remedy)
        draws, rng = as_count(draws, "draws"), as_rng(seed)
        return draw_observations(self._record, cases, draws, rng, counts)

    def predict_interval(
        self, X: Any, level: float = 0.95, *, offset: Any = None, groups: str = "fitted"
    ) -> Array:
        """An interval for a new observation at each row, where ``y`` is a number.

        Parameters
        ----------
        X, offset, groups
            As for `predict`.
        level : float
            The probability inside the interval; for counts, at least that, with both ends.

        Returns
        -------
        ndarray of shape (n, 2)
        """
        intervals = interval_of(self._record, as_fraction(level, "level"), self._normal_outputs)

        def compute(cases: Cases) -> Array:
            return intervals(with_noise_sds(cases, self._predictor, X))

        return self._predictor.over_cases(compute, self._held, X, offset, groups)

    def design(self, X: Any, *, groups: str = "fitted") -> Any:
        """The matrix whose product with `mean` is a regression's linear predictor, less any offset.

        Parameters
        ----------
        X, groups
            As for `predict`, but in memory. A new level has no column.

        Returns
        -------
        ndarray or scipy.sparse.csr_array
            Of shape (n, dim): sparse if ``X`` is, or if factors make over 1,000 columns. For
            `Softmax`, an array of shape (n, K - 1, dim).
        """
        return self._predictor.design(X, groups)

    def effect(
        self,
        X: Any,
        column: str | int,
        values: Any = None,
        *,
        weights: Any = None,
        offset: Any = None,
        groups: str | None = None,
    ) -> Effect:
        """The effect of a raw column on the response's mean, averaged over the rows of ``X``.

        It passes through every interaction, transform and spline of the column.

        Parameters
        ----------
        X, offset
            As for `predict`, but in memory. After ``missing="drop"``, incomplete rows are left out.
        column : str or int
            Its name, or in an array its position.
        values : pair, optional
            ``(a, b)`` compares b with a. By default, a number's slope, or each level of a factor
            against the reference.
        weights : float, array_like of shape (n,) or str, optional
            How many observations each row stands for. By default, the model's weights times its
            trials, from the columns that it named. If it had arrays, this is required.
        groups : {"fitted", "new", "zero"}, optional
            As for `predict`. By default an effect that varies by level, as under a random slope,
            is the population's. "fitted" gives that of the levels in ``X`` alone.

        Returns
        -------
        Effect
            With ``names``, ``mean``, ``sd`` and ``interval()``. It prints as a table.
        """
        question = Question.read(self._record, X, column, weights, offset, groups)
        return effect(self._record, question, values)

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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a versioned ``.npz`` that `load` reads. A failed save leaves the old file whole.

        Parameters
        ----------
        path : str or path-like
        """
        write_record(self._record, path)
