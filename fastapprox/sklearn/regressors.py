"""Bayesian linear and Poisson regression as scikit-learn regressors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import gammaln
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.inputs import per_row_numbers
from fastapprox.design.rows import Rows
from fastapprox.families.linear import Linear, with_noise_floor
from fastapprox.families.poisson import Poisson
from fastapprox.glm.likelihoods.likelihood import Likelihood, Outcome
from fastapprox.glm.model import RegressionModel
from fastapprox.priors.dispersion import Dispersion
from fastapprox.sklearn.base import BayesianEstimator, read_weights


class _Regressor(RegressorMixin, BayesianEstimator, ABC):
    _model: ClassVar[Callable[..., RegressionModel]]

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit from the prior, forgetting any earlier fit.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
        y : array_like of shape (n_samples,)
        sample_weight : array_like of shape (n_samples,), optional
            Frequencies: weight 3 equals the row three times.

        Returns
        -------
        self
        """
        self._forget_fit()
        return self._update(X, y, sample_weight, is_whole=True)._drop_rows()

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from one more batch, with the posterior so far as the prior.

        Pass each row once: a second epoch would count it twice.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        self
        """
        return self._update(X, y, sample_weight, is_whole=False)

    def _update(self, X: Any, y: Any, sample_weight: Any, is_whole: bool) -> Self:
        least = 1 if self.__sklearn_is_fitted__() else 2
        X, y = self._batch(X, y, y_numeric=True, ensure_min_samples=least)
        weights = None if sample_weight is None else read_weights(sample_weight, len(y))
        with self._threads():
            self._learn(self._model, X, y, self._frequencies(y, weights) if is_whole else weights)
        self.n_iter_ = self.posterior_.n_iter
        return self

    @cached
    def intercept_(self) -> float:
        """The intercept's posterior mean."""
        return float(self._means(1)[0][0])

    @cached
    def coef_(self) -> Array:
        """The slopes' posterior means."""
        return self._means(1)[1][0]

    def predict(self, X: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """The posterior predictive mean.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
        return_std : bool
            Also give the sd of a new observation, which includes its noise.

        Returns
        -------
        mean : ndarray of shape (n_samples,)
        sd : ndarray of shape (n_samples,)
            Only with ``return_std``.
        """
        X = self._new_rows(X)
        with self._threads():
            mean = self.posterior_.predict(X)
            if not return_std:
                return mean
            sd = self.posterior_.linear_predictor(X)[1]
        return mean, np.sqrt(self._variance(mean, sd**2))

    @abstractmethod
    def _variance(self, mean: Array, variance: Array) -> Array:
        """That of new observations with this ``mean``, from the linear predictor's."""


class _LinearWithNoiseFloor(Linear):
    """It fits a ``y`` that the columns predict exactly, as scikit-learn asks of a regressor."""

    def _dispersion(self, likelihood: Likelihood) -> Dispersion:
        return with_noise_floor(super()._dispersion(likelihood), likelihood)


class BayesianLinearRegression(_Regressor):
    """Linear regression with normal noise, whose sd is learned, down to a floor.

    Parameters
    ----------
    method, prior, fit_intercept, intercept_prior, covariance, tol, max_iter, random_state, threads
        As for `BayesianLogisticRegression`.

    Attributes
    ----------
    posterior_ : Posterior
        That of `fastapprox.Linear`.
    coef_ : ndarray of shape (n_features,)
        Posterior means.
    intercept_ : float
    n_iter_, n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only if ``X`` had column names that are all strings.
    """

    _model = _LinearWithNoiseFloor

    def _variance(self, mean: Array, variance: Array) -> Array:
        hyper = self.posterior_.hyper
        if "noise_sd" not in hyper.names:  # an earlier posterior was given it
            predictor: Any = self.posterior_._predictor
            return variance + predictor.family.dispersion**2
        at = hyper.names.index("noise_sd")
        return variance + hyper.mean[at] ** 2 + hyper.sd[at] ** 2


class _PoissonOfAmounts(Poisson):
    """Its ``y`` need not be whole: scikit-learn's users pass rates, weighted by exposure."""

    def _read_outcome(self, y: Any, rows: Rows, trials: Any, classes: Any) -> Outcome:
        return Outcome(rows.place(per_row_numbers(y, "y", rows)), constants=_log_factorial)


def _log_factorial(y: Array, trials: None) -> Array:
    return gammaln(y + 1)


class BayesianPoissonRegression(_Regressor):
    """Poisson regression with a log link.

    For rates, pass each count over its exposure as ``y``, and the exposures as ``sample_weight``.

    Parameters
    ----------
    method, prior, fit_intercept, intercept_prior, covariance, tol, max_iter, random_state, threads
        As for `BayesianLogisticRegression`.

    Attributes
    ----------
    posterior_, coef_, intercept_, n_iter_, n_features_in_, feature_names_in_
        As for `BayesianLinearRegression`, but of `fastapprox.Poisson`.
    """

    _model = _PoissonOfAmounts

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags

    def _counted(self, y: Array, weights: Array) -> float:
        """Small exposures may yet hold many events."""
        return float(max(weights.sum(), weights @ y))

    def _variance(self, mean: Array, variance: Array) -> Array:
        return mean + mean**2 * np.expm1(variance)
