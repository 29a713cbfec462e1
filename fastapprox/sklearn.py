"""Bayesian logistic regression as a scikit-learn classifier."""

from contextlib import AbstractContextManager
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from fastapprox._arguments import as_count, as_flag, as_vector, is_sparse, listing, refuse_where
from fastapprox._errors import require
from fastapprox._types import Array
from fastapprox.families.logistic import Logistic, LogisticFamily
from fastapprox.families.softmax import Softmax
from fastapprox.inference.model import Predictor
from fastapprox.kernels.runtime.threads import using_threads
from fastapprox.methods import ep, laplace, vi
from fastapprox.results.posterior import Posterior

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin  # noqa: E402
from sklearn.utils import check_random_state  # noqa: E402
from sklearn.utils.class_weight import compute_class_weight  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["BayesianLogisticRegression"]

_METHODS: dict[str, Any] = {"laplace": laplace, "vi": vi, "ep": ep}
_TINY = np.finfo(np.float64).tiny
_FEW_ROWS = 1000  # sorted in about a millisecond


class BayesianLogisticRegression(ClassifierMixin, BaseEstimator):
    """Logistic or softmax regression whose probabilities are averaged over the posterior.

    Parameters
    ----------
    method : {"vi", "laplace", "ep"}
        With more than two classes, "laplace" is several times faster than "vi", and "ep" is
        not available.
    prior : Normal, Flat, LearnedNormal or Gaussian, optional
        On the slopes. The default adapts to each column's scale, so ``X`` needs no scaler.
    fit_intercept : bool
    class_weight : dict or "balanced", optional
        Multiplies ``sample_weight``. Weights count as observations, so they also change the sds.
    intercept_prior : Normal or Flat, optional
        On the linear predictor at the column means.
    covariance : {"auto", "full", "diagonal", "implicit"}
    tol : float
        In posterior sds.
    max_iter : int, optional
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None
        Seeds Monte Carlo and matrix-free fits.
    threads : int, optional
        The most threads that a fit or a prediction uses.

    Attributes
    ----------
    posterior_ : Posterior
        With the column names, if ``X`` had any.
    classes_ : ndarray of shape (n_classes,)
        Sorted, even where ``posterior_`` keeps the order of a prior's classes.
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        Posterior means. With more than two classes they sum to zero over the classes, as
        scikit-learn's do; ``posterior_`` holds contrasts with the first class.
    intercept_ : ndarray of shape (1,) or (n_classes,)
    n_iter_ : ndarray of shape (1,)
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only if ``X`` had column names that are all strings.

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> BayesianLogisticRegression().fit(X, y).predict_proba(X).shape
    (569, 2)
    """

    posterior_: Posterior

    def __init__(
        self,
        method: str = "vi",
        prior: Any = None,
        fit_intercept: bool = True,
        class_weight: Any = None,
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
        self.class_weight = class_weight
        self.intercept_prior = intercept_prior
        self.covariance = covariance
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.threads = threads

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.classifier_tags.multi_class = self.method != "ep"
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "posterior_")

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
        if self.__sklearn_is_fitted__():
            del self.posterior_
        with self._threads():
            return self._update(X, y, getattr(self.prior, "classes", None), sample_weight)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one more batch, with the posterior so far as the prior.

        Pass each row once: a second epoch would count it twice. The default prior takes a
        column's scale from the first batch in which it varies.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
        y : array_like of shape (n_samples,)
        classes : array_like, optional
            Every label that any batch will have. The first call needs it.
        sample_weight : array_like of shape (n_samples,), optional

        Returns
        -------
        self
        """
        if isinstance(self.class_weight, str):
            raise ValueError(
                f"class_weight={self.class_weight!r} would weigh each batch differently. For "
                "partial_fit pass a dict, such as sklearn.utils.compute_class_weight can find."
            )
        if not self.__sklearn_is_fitted__():
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit.")
        elif classes is None:
            classes = self.classes_
        elif not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(
                f"classes has {listing(np.unique(classes))}, but earlier calls had "
                f"{listing(self.classes_)}. Pass the same, or start again with fit."
            )
        with self._threads():
            return self._update(X, y, classes, sample_weight)

    def _threads(self) -> AbstractContextManager[None]:
        return using_threads(None if self.threads is None else as_count(self.threads, "threads"))

    def _update(self, X: Any, y: Any, classes: Array | None, sample_weight: Any) -> Self:
        if not isinstance(self.method, str) or self.method not in _METHODS:
            raise ValueError(f"method must be one of {listing(_METHODS)}, not {self.method!r}.")
        intercept = as_flag(self.fit_intercept, "fit_intercept")
        first = not self.__sklearn_is_fitted__()
        X, y = validate_data(self, X, y, reset=first, accept_sparse="csr")
        check_classification_targets(y)
        classes = np.unique(y if classes is None else classes)
        if len(classes) < 2:
            raise ValueError(
                f"y has one class, {listing(classes)}. A classifier needs two or more."
            )
        if len(classes) > 2 and self.method == "ep":
            raise ValueError(
                f'Only binary classification is supported by method="ep", and y has {len(classes)} '
                'classes. Use "vi" or "laplace".'
            )
        weights, n_obs = self._weights(y, classes, sample_weight), len(y)
        if n_obs <= _FEW_ROWS or (len(classes) > 2 and self.method == "vi"):
            X, y, weights = _distinct_rows(X, y, weights)
        prior = self.prior if first else self.posterior_
        order = getattr(prior, "classes", None)
        if order is None or not np.array_equal(np.unique(order), classes):
            order = classes
        model = (Logistic if len(classes) == 2 else Softmax)(
            self._named(X),
            y,
            prior=prior,
            intercept=intercept,
            intercept_prior=self.intercept_prior if first else None,
            weights=weights,
            classes=order,
        )
        read = getattr(model._predictor, "encoding", None)
        given = getattr(self, "feature_names_in_", None)
        if read and given is not None and read.names != tuple(given):
            raise ValueError(
                f"X has the columns {listing(given)}, but prior was fitted to "
                f"{listing(read.names)}. Pass the same, in that order."
            )
        model._n_obs = n_obs  # as given, however many were merged
        if sample_weight is None:  # then each of the user's rows is one observation
            earlier = getattr(prior, "_predictor", Predictor)
            model._predictor = replace(model._predictor, arguments=earlier.arguments)
        seed = self.random_state
        if not isinstance(seed, Integral | np.random.Generator):
            seed = check_random_state(seed).randint(2**31 - 1)
        post = _METHODS[self.method](
            model,
            covariance=self.covariance,
            tol=self.tol,
            max_iter=self.max_iter,
            seed=seed,
            progress=False,
        )
        means = post.mean.reshape(len(classes) - 1, -1)
        means = np.vstack([np.zeros_like(means[0]), means])[np.argsort(order)]
        means = means - means.mean(axis=0) if len(classes) > 2 else np.diff(means, axis=0)
        self.posterior_, self.classes_, self.n_iter_ = post, classes, np.array([post.n_iter])
        self.coef_ = means[:, int(intercept) :]
        self.intercept_ = means[:, 0] if intercept else np.zeros(len(means))
        return self

    def _weights(self, y: Array, classes: Array, sample_weight: Any) -> Array | None:
        if sample_weight is None and self.class_weight is None:
            return None
        given = 1.0 if sample_weight is None else sample_weight
        given = np.full(len(y), given) if np.isscalar(given) else given
        weights = as_vector(given, "sample_weight", len(y))
        refuse_where(weights < 0, weights, "sample_weight", "It must not be negative.")
        if not weights.any():
            raise ValueError("sample_weight is zero in every row. Give some row a weight.")
        if self.class_weight is None:
            return weights
        members = [y == label for label in classes]
        if self.class_weight == "balanced":
            totals = np.array([weights[rows].sum() for rows in members])
            factors = totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1)
        else:
            factors = compute_class_weight(self.class_weight, classes=classes, y=classes)
        for rows, factor in zip(members, factors, strict=True):
            weights[rows] *= factor
        return weights

    def _named(self, X: Any) -> Any:
        """The checked array, under the column names that it came with."""
        if not hasattr(self, "feature_names_in_") or is_sparse(X):
            return X
        return require("pandas", "frames").DataFrame(X, columns=self.feature_names_in_, copy=False)

    def predict_proba(self, X: Any) -> Array:
        """Posterior predictive probabilities, of shape (n_samples, n_classes)."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, accept_sparse="csr")
        with self._threads():
            chances = self.posterior_.predict(X) if len(self.classes_) > 2 else self._both(X)
        return chances[:, np.argsort(np.asarray(self.posterior_.classes))]

    def _both(self, X: Any) -> Array:
        """Two classes' probabilities, from the rarer one, whose digits 1 - p would lose."""
        mean, sd = self.posterior_.linear_predictor(X)
        rarer = LogisticFamily().predictive(-np.abs(mean), sd**2)
        both = np.column_stack([1 - rarer, rarer])
        return np.where(mean[:, None] > 0, both[:, ::-1], both)

    def predict_log_proba(self, X: Any) -> Array:
        """Logs of `predict_proba`, which stop at -708 where it underflows."""
        return np.log(np.maximum(self.predict_proba(X), _TINY))

    def decision_function(self, X: Any) -> Array:
        """Predictive log odds, of shape (n_samples,); with more classes, `predict_log_proba`.

        They rank rows as the probabilities do, which ``X @ coef_.T + intercept_`` does not.
        """
        logs = self.predict_log_proba(X)
        return logs[:, 1] - logs[:, 0] if len(self.classes_) == 2 else logs

    def predict(self, X: Any) -> Array:
        """The most probable class of each row."""
        chosen = self.predict_proba(X).argmax(axis=1)
        return self.classes_[chosen]


def _distinct_rows(X: Any, y: Array, weights: Array | None) -> tuple[Any, Array, Array]:
    """Each distinct labelled row once, in a fixed order, with its total weight.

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
