"""What a result says about rows: predictions, draws of new observations, and effects."""

from typing import Any

from fastapprox._arguments import as_count, as_flag, as_fraction, as_rng
from fastapprox._types import Array, Seed
from fastapprox.gaussian.distribution import Distribution
from fastapprox.inference.cases import Cases
from fastapprox.inference.model import Predictor
from fastapprox.inference.record import FitRecord
from fastapprox.results import scoring
from fastapprox.results.effects import Effect, Question, effect
from fastapprox.results.intervals import interval_of
from fastapprox.results.log_densities import log_densities
from fastapprox.results.predictions import FromDraws, draw_means, draw_observations
from fastapprox.results.rows import read_trials, with_noise_sds


class Forecaster(Distribution):
    """The methods of a result that take rows."""

    _record: FitRecord
    _held: Any  # the record's distribution
    _predictor: Predictor

    @property
    def _forecast(self) -> Any:
        """What turns the distribution into each row's mean, band and linear predictor."""
        return FromDraws(self._record)

    @property
    def _normal_outputs(self) -> bool:
        """Whether each row's linear predictor is Gaussian."""
        return False

    def predict(
        self, X: Any, *, offset: Any = None, groups: str = "fitted", average: bool = True
    ) -> Array:
        """The posterior predictive mean: for two classes, the probability of the last.

        Parameters
        ----------
        X : array_like, sparse matrix, data frame or Dask array
            Frames are matched by column name. Dask input gives a lazy array.
        offset : array_like or float, optional
            Added to the linear predictor. If the model's offset named a column, so does this. A
            formula's ``offset(...)`` is computed from ``X``.
        groups : {"fitted", "new", "zero"}
            What stands for the group effects. "fitted": a known level's own, and for a new one
            their prior. "new": that prior, for every level. "zero": nothing, as for a typical
            level. The last two need no grouping column.
        average : bool
            False predicts at the posterior mean, with no averaging over the posterior.

        Returns
        -------
        ndarray
            Of shape (n,); for `Softmax`, or a `Network` with more than two classes, (n, K).
        """
        if average is True or as_flag(average, "average"):
            return self._forecast.predict(self._held, X, offset, groups)
        compute = scoring.at_mean(self._record)
        return self._predictor.over_cases(compute, self._held, X, offset, groups)

    def log_predictive(
        self, X: Any, y: Any, *, trials: Any = None, offset: Any = None, groups: str = "fitted"
    ) -> Array:
        """Each new row's log predictive density. Minus their mean is the log loss.

        Parameters
        ----------
        X, trials, offset, groups
            As for `simulate`.
        y : array_like of shape (n,)
            Numbers, counts or the labels of classes. They are values of a formula's response as it
            is written: for ``log(price) ~ x``, the logs.

        Returns
        -------
        ndarray of shape (n,)
        """
        cases = self._predictor.cases(self._held, X, offset, groups)
        cases = with_noise_sds(cases, self._predictor, X)
        counts = read_trials(self._predictor, X, cases.n, trials, "Pass trials=.")
        observed = scoring.read_observations(self._record, cases, X, y, counts)
        if observed.dtype.kind == "f":
            normal = self._normal_outputs
            return log_densities(self._record, cases, observed, counts, normal)
        return scoring.log_probabilities(self.predict(X, offset=offset, groups=groups), observed)

    def mutual_information(self, X: Any, *, offset: Any = None, groups: str = "fitted") -> Array:
        """For classes: the part of each row's predictive entropy that more data would remove.

        The rows with the most are the best to label next.

        Parameters
        ----------
        X, offset, groups
            As for `predict`.

        Returns
        -------
        ndarray of shape (n,)
            In nats.
        """
        if self._normal_outputs and self._predictor.against_first:
            return self._forecast.mutual_information(self._held, X, offset, groups)
        compute = scoring.mutual_information(self._record, self._normal_outputs)
        return self._predictor.over_cases(compute, self._held, X, offset, groups)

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
        draws = as_count(draws, "draws")
        rng = as_rng(seed)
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
