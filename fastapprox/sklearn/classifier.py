"""Bayesian logistic regression as a scikit-learn classifier."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from fastapprox._arguments import as_real, check_size, is_sparse, listing
from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.families.logistic import Logistic, LogisticFamily
from fastapprox.families.softmax import Softmax
from fastapprox.sklearn.base import BayesianEstimator, read_weights

_TINY = np.finfo(np.float64).tiny
_ROUNDED = 0.01  # how far soft labels' sum may be from 1, as in float16 or with three decimals


class BayesianLogisticRegression(ClassifierMixin, BayesianEstimator):
    """Logistic or softmax regression whose probabilities are averaged over the posterior.

    Parameters
    ----------
    method : {"auto", "vi", "laplace", "ep"}
        "auto" is `fastapprox.fit`. With more than two classes, "ep" is not available.
    prior : Normal, Flat, LearnedNormal or Gaussian, optional
        On the slopes. The default adapts to each column's scale, so ``X`` needs no scaler. On
        wide data it learns its own strength, so there is no penalty to tune.
    fit_intercept : bool
    class_weight : dict or "balanced", optional
        Multiplies ``sample_weight``. Weights count as observations, so they also change the sds.
    intercept_prior : Normal or Flat, optional
        On the linear predictor at the column means.
    covariance : {"auto", "full", "diagonal", "implicit", "kronecker"}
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

    def __init__(
        self,
        method: str = "auto",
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
        super().__init__(
            method,
            prior,
            fit_intercept,
            intercept_prior=intercept_prior,
            covariance=covariance,
            tol=tol,
            max_iter=max_iter,
            random_state=random_state,
            threads=threads,
        )
        self.class_weight = class_weight

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.method != "ep"
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit from the prior, forgetting any earlier fit.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
        y : array_like of shape (n_samples,) or (n_samples, n_classes)
            Labels; or soft labels, whose rows sum to 1. Their classes are 0, 1 and so on, and a
            row costs as much as one for each class to which it gives a chance.
        sample_weight : array_like of shape (n_samples,), optional
            Frequencies: weight 3 equals the row three times.

        Returns
        -------
        self
        """
        self._forget_fit()
        with self._threads():
            self._update(X, y, getattr(self.prior, "classes", None), sample_weight, is_whole=True)
        return self._drop_rows()

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one more batch, with the posterior so far as the prior.

        Pass each row once: a second epoch would count it twice. The default prior takes a
        column's scale from the first batch in which it varies. Rows that are separated, lack a
        class or come sorted are kept in ``posterior_``, up to 16 MB, and fitted again later.

        Parameters
        ----------
        X : array_like or sparse matrix of shape (n_samples, n_features)
        y : array_like of shape (n_samples,) or (n_samples, n_classes)
            Soft labels have a column for each of the sorted ``classes``.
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
            return self._update(X, y, classes, sample_weight, is_whole=False)

    def _update(
        self, X: Any, y: Any, classes: Array | None, sample_weight: Any, is_whole: bool
    ) -> Self:
        X, y = self._batch(X, y, multi_output=_is_soft(y))
        if y.ndim == 2:
            classes = np.arange(y.shape[1]) if classes is None else np.unique(classes)
            X, y, sample_weight = _hard_rows(X, y, classes, sample_weight)
        check_classification_targets(y)
        classes = np.unique(y if classes is None else classes)
        if len(classes) < 2:
            raise ValueError(
                f"y has one class, {listing(classes)}. A classifier needs two or more."
            )
        if len(classes) > 2 and self.method == "ep":
            raise ValueError(
                f'Only binary classification is supported by method="ep", and y has {len(classes)} '
                'classes. Use "auto", "vi" or "laplace".'
            )
        weights = self._weights(y, classes, sample_weight)
        if is_whole:
            weights = self._frequencies(y, weights)
        order = getattr(self._latest_prior, "classes", None)
        if order is None or not np.array_equal(np.unique(order), classes):
            order = classes
        kind = Logistic if len(classes) == 2 else Softmax
        self._learn(kind, X, y, weights, classes=order)
        self.classes_ = classes
        self.n_iter_ = np.array([self.posterior_.n_iter])
        return self

    @cached
    def intercept_(self) -> Array:
        """The intercepts' posterior means."""
        return _for_each_class(self._means(len(self.classes_) - 1)[0], self.posterior_.classes)

    @cached
    def coef_(self) -> Array:
        """The slopes' posterior means."""
        return _for_each_class(self._means(len(self.classes_) - 1)[1], self.posterior_.classes)

    def _weights(self, y: Array, classes: Array, sample_weight: Any) -> Array | None:
        if sample_weight is None and self.class_weight is None:
            return None
        weights = read_weights(1.0 if sample_weight is None else sample_weight, len(y))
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

    def predict_proba(self, X: Any) -> Array:
        """Posterior predictive probabilities, of shape (n_samples, n_classes)."""
        X = self._new_rows(X)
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


def _is_soft(y: Any) -> bool:
    shape = y.shape if hasattr(y, "shape") else np.asarray(y).shape
    return len(shape) == 2 and shape[1] > 1


def _hard_rows(
    X: Any, chances: Any, classes: Array, sample_weight: Any
) -> tuple[Any, Array, Array]:
    """Each row once for each of its classes, with the probability as its weight."""
    chances = as_real(chances.toarray() if is_sparse(chances) else chances, "y")
    if chances.shape[1] != len(classes):
        raise ValueError(
            f"y has {chances.shape[1]} columns, but there are {len(classes)} classes. Soft labels "
            "need one for each."
        )
    wrong = (chances < 0).any(1) | (abs(chances.sum(1) - 1) > _ROUNDED)
    if wrong.any():
        raise ValueError(
            f"y has several columns, so it must hold probabilities that sum to 1, but row "
            f"{wrong.argmax()} does not. For several labels a row, use MultiOutputClassifier."
        )
    rows, columns = chances.nonzero()
    if not is_sparse(X):
        remedy = "Set the smallest probabilities to zero, and rescale the others."
        check_size((len(rows), X.shape[1]), "A row for each soft label", remedy)
    weights = read_weights(1.0 if sample_weight is None else sample_weight, len(chances))
    return X[rows], classes[columns], weights[rows] * chances[rows, columns]


def _for_each_class(contrasts: Array, order: Any) -> Array:
    """From contrasts with the first class in ``order``, the values that scikit-learn reports."""
    values = np.insert(contrasts, 0, 0, axis=0)[np.argsort(order)]
    return values - values.mean(axis=0) if len(values) > 2 else np.diff(values, axis=0)
