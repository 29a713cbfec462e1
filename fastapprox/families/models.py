"""The four regression models."""

from typing import Any, ClassVar

from fastapprox.design.rows import Rows
from fastapprox.families.responses import Outcome, read_counts, read_labels, read_successes
from fastapprox.glm.model import ALL_FORMS, AnyPrior, RegressionModel
from fastapprox.priors.stated import Flat, Normal


class _Binary(RegressionModel):
    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        prior: AnyPrior = None,
        intercept: bool = True,
        intercept_prior: Normal | Flat | None = None,
        weights: Any = None,
        offset: Any = None,
        trials: Any = None,
        classes: Any = None,
    ) -> None:
        vectors = {"weights": weights, "offset": offset, "trials": trials}
        self._build(X, y, prior, intercept, intercept_prior, classes, **vectors)

    def _read_outcome(self, y: Any, rows: Rows, trials: Any, classes: Any) -> Outcome:
        if trials is None:
            return read_labels(y, rows, classes, binary=True)
        if classes is not None:
            raise ValueError("With trials, y counts successes and has no classes. Leave them out.")
        return read_successes(y, trials, rows)


class Logistic(_Binary):
    """Logistic regression. Coefficients are on the scale of ``X``, intercept first.

    Parameters
    ----------
    X : array_like, memory map, sparse matrix, data frame or Dask array of shape (n, d)
        It may not be copied, so leave it unchanged while the model is in use.
    y : array_like of shape (n,)
        Two labels; or with ``trials``, counts of successes.
    prior : Normal, Flat, LearnedNormal or Gaussian, optional
        On the slopes; a Gaussian, so any posterior, covers the intercept too. By default,
        ``Normal(0, min(2.5, 10 / r), autoscale=True)``, where r² sums the scaled variances.
    intercept : bool
    intercept_prior : Normal or Flat, optional
        On the linear predictor at the column means. By default ``Normal(0, 10)``, or flat if
        ``prior`` is.
    weights : array_like of shape (n,), optional
        Frequencies: weight 3 equals the row three times.
    offset : array_like of shape (n,), optional
        Added to the linear predictor.
    trials : array_like of shape (n,), optional
        Like ``weights`` and ``offset``, it may be a scalar or name a column of a frame.
    classes : sequence, optional
        The two labels; the last is the one whose probability is modelled. By default, sorted.
    """

    _family = "Logistic"


class Probit(_Binary):
    """Probit regression.

    Parameters
    ----------
    X, y, prior, intercept, intercept_prior, weights, offset, trials, classes
        As for `Logistic`.
    """

    _family = "Probit"


class Poisson(RegressionModel):
    """Poisson regression with a log link.

    Parameters
    ----------
    X, intercept, intercept_prior, weights
        As for `Logistic`.
    y : array_like of shape (n,)
        Counts.
    prior : Normal, Flat, LearnedNormal or Gaussian, optional
        As for `Logistic`, but the default sd is ``min(1, 1 / r)``.
    offset : array_like of shape (n,), optional
        The log of each row's exposure.
    """

    _family = "Poisson"
    _caps = 1.0, 1.0

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        prior: AnyPrior = None,
        intercept: bool = True,
        intercept_prior: Normal | Flat | None = None,
        weights: Any = None,
        offset: Any = None,
    ) -> None:
        self._build(X, y, prior, intercept, intercept_prior, weights=weights, offset=offset)

    def _read_outcome(self, y: Any, rows: Rows, trials: Any, classes: Any) -> Outcome:
        return read_counts(y, rows)


class Softmax(RegressionModel):
    """Multinomial logistic regression.

    Each class after the first has a block of coefficients, as contrasts with the first. A prior
    of mean zero treats all classes alike, so renaming them changes no prediction of a full fit.

    Parameters
    ----------
    X, prior, intercept, intercept_prior, weights
        As for `Logistic`.
    y : array_like of shape (n,)
        Labels.
    classes : sequence, optional
        All labels, in order. By default, those that occur, sorted.
    """

    _family = "Softmax"
    _served: ClassVar = {"laplace": ALL_FORMS, "vi": ("full", "diagonal")}

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        prior: AnyPrior = None,
        intercept: bool = True,
        intercept_prior: Normal | Flat | None = None,
        weights: Any = None,
        classes: Any = None,
    ) -> None:
        self._build(X, y, prior, intercept, intercept_prior, classes, weights=weights)

    def _read_outcome(self, y: Any, rows: Rows, trials: Any, classes: Any) -> Outcome:
        return read_labels(y, rows, classes, binary=False)

    def _blocks(self) -> tuple[str, ...]:
        assert self._classes is not None
        return tuple(f"{label}:" for label in self._classes[1:].tolist())
