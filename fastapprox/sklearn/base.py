"""What the estimators share: their options, their checks, and the call of a method."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from fastapprox._arguments import as_count, as_flag, as_vector, is_sparse, listing, refuse_where
from fastapprox._errors import require
from fastapprox._types import Array
from fastapprox.glm.building.responses import are_relative
from fastapprox.glm.model import RegressionModel
from fastapprox.inference.model import Predictor
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.methods import ep, fit, laplace, vi
from fastapprox.results.posterior import Posterior

_METHODS: dict[str, Callable[..., Posterior]] = {
    "auto": fit,
    "laplace": laplace,
    "vi": vi,
    "ep": ep,
}
_FEW_ROWS = 1000  # sorted in about a millisecond


class BayesianEstimator(BaseEstimator):
    """An estimator whose ``posterior_`` is that of one of the regressions."""

    posterior_: Posterior

    def __init__(
        self,
        method: str = "auto",
        prior: Any = None,
        fit_intercept: bool = True,
        *,
        intercept_prior: Any = None,
        covariance: str = "auto",
        tol: float = 1e-3,
        max_iter: int | None = None,
        random_state: Any = 0,
        threads: int | None = None,
    ) -> None:
        self.method = method
        self.prior = prior
        self.fit_intercept = fit_intercept
        self.intercept_prior = intercept_prior
        self.covariance = covariance
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.threads = threads

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "posterior_")

    def _threads(self) -> AbstractContextManager[None]:
        return using_threads(None if self.threads is None else as_count(self.threads, "threads"))

    def _forget_fit(self) -> None:
        if self.__sklearn_is_fitted__():
            del self.posterior_

    def _drop_rows(self) -> Self:
        """After `fit`, whose estimator is often pickled and passed on."""
        self.posterior_ = self.posterior_.without_rows()
        return self

    def _batch(self, X: Any, y: Any, **checks: Any) -> tuple[Any, Array]:
        """The checked rows to learn from."""
        if not isinstance(self.method, str) or self.method not in _METHODS:
            raise ValueError(f"method must be one of {listing(_METHODS)}, not {self.method!r}.")
        first = not self.__sklearn_is_fitted__()
        return validate_data(self, X, y, reset=first, accept_sparse="csr", **checks)

    def _new_rows(self, X: Any) -> Any:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, accept_sparse="csr")

    @property
    def _latest_prior(self) -> Any:
        return self.posterior_ if self.__sklearn_is_fitted__() else self.prior

    def _counted(self, y: Array, weights: Array) -> float:
        """How many observations the rows stand for."""
        return float(weights.sum())

    def _frequencies(self, y: Array, weights: Array | None) -> Array | None:
        """For `fit`: relative weights, such as boosting passes, are scaled to a mean of 1."""
        if weights is None or self.prior is not None:
            return weights
        rows = int(np.count_nonzero(weights))
        is_relative = are_relative(self._counted(y, weights), rows)
        return weights * (rows / weights.sum()) if is_relative else weights

    def _learn(
        self,
        kind: Callable[..., RegressionModel],
        X: Any,
        y: Array,
        weights: Array | None,
        **options: Any,
    ) -> None:
        """Set ``posterior_``. `coef_` and `intercept_` wait for a use, as hashed ones are huge."""
        intercept = as_flag(self.fit_intercept, "fit_intercept")
        n_obs = len(y)
        weighted = weights is not None
        if n_obs <= _FEW_ROWS:
            X, y, weights = _distinct_rows(X, y, weights)
        model = kind(
            self._named(X),
            y,
            prior=self._latest_prior,
            intercept=intercept,
            intercept_prior=None if self.__sklearn_is_fitted__() else self.intercept_prior,
            weights=weights,
            **options,
        )
        read = model._predictor.encoding
        given = getattr(self, "feature_names_in_", None)
        if read and given is not None and read.names != tuple(given):
            raise ValueError(
                f"X has the columns {listing(given)}, but prior was fitted to "
                f"{listing(read.names)}. Pass the same, in that order."
            )
        model._n_obs = n_obs  # as given, however many were merged
        if not weighted:  # the weights of merged rows are not the user's to pass again
            earlier = getattr(self._latest_prior, "_predictor", Predictor)
            model._predictor = replace(model._predictor, arguments=earlier.arguments)

        seed = self.random_state
        if not isinstance(seed, Integral | np.random.Generator):
            seed = check_random_state(seed).randint(2**31 - 1)
        self.posterior_ = _METHODS[self.method](
            model, covariance=self.covariance, tol=self.tol, max_iter=self.max_iter, seed=seed
        )
        self.__dict__.pop("coef_", None)
        self.__dict__.pop("intercept_", None)

    def _means(self, predictors: int) -> tuple[Array, Array]:
        """Each linear predictor's intercept and slopes."""
        means = self.posterior_.mean.reshape(predictors, -1)
        if means.shape[1] == self.n_features_in_:
            return np.zeros(predictors), means
        return means[:, 0], means[:, 1:]

    def _named(self, X: Any) -> Any:
        """The checked array, under the column names that it came with."""
        if not hasattr(self, "feature_names_in_") or is_sparse(X):
            return X
        return require("pandas", "frames").DataFrame(X, columns=self.feature_names_in_, copy=False)


def read_weights(sample_weight: Any, n: int) -> Array:
    """A frequency for each row."""
    given = np.full(n, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = as_vector(given, "sample_weight", n)
    refuse_where(weights < 0, weights, "sample_weight", "It must not be negative.")
    if not weights.any():
        raise ValueError("sample_weight is zero in every row. Give some row a weight.")
    return weights


def _distinct_rows(X: Any, y: Array, weights: Array | None) -> tuple[Any, Array, Array]:
    """Each distinct row and response once, in a fixed order, with its total weight.

    Ordering, repeating or weighting rows changes a fit by up to ``tol``, or its quadrature error,
    and scikit-learn asks for seven equal digits. This gives them wherever sorting costs little.
    """
    weights = np.ones(len(y)) if weights is None else weights
    if is_sparse(X):
        spans = map(slice, X.indptr[:-1], X.indptr[1:])
        contents = [X.indices[span].tobytes() + X.data[span].tobytes() for span in spans]
    else:
        contents = [row.tobytes() for row in X]
    used = np.flatnonzero(weights)
    rows = np.unique(np.array(contents, dtype=object)[used], return_inverse=True)[1]
    labels, codes = np.unique(y[used], return_inverse=True)
    _, first, group = np.unique(rows * len(labels) + codes, return_index=True, return_inverse=True)
    return X[used[first]], y[used[first]], np.bincount(group, weights[used])
