"""The posterior of a model that left out its empty columns."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from operator import attrgetter
from typing import Any, cast

import numpy as np

from fastapprox._arguments import is_sparse
from fastapprox._cached import cached
from fastapprox._later import changed
from fastapprox._types import Array
from fastapprox.design.blocks import read_block
from fastapprox.design.touched import Touched, as_sparse
from fastapprox.glm.predicting.predictor import RegressionPredictor
from fastapprox.inference.names import Names
from fastapprox.inference.record import FitRecord
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.results.posterior import Posterior
from fastapprox.results.result import from_record
from fastapprox.results.widening import widened, widened_names


def posterior_of(record: FitRecord) -> Posterior:
    """The result that wraps a Gaussian's record."""
    touched = record.predictor.touched
    return Posterior._wrap(record) if touched is None else WidePosterior(record, touched)


def _row_by_row(method: Callable[..., Any]) -> Any:
    """A method that answers for each row alone, which on sparse rows the narrow fit can do."""

    @wraps(method)
    def answer(self: "WidePosterior", X: Any, *arguments: Any, **options: Any) -> Any:
        if is_sparse(X) and X.shape[1:] == (self._touched.width,):
            folded = self._touched.folded(as_sparse(read_block(X)))
            if np.isfinite(folded.values).all():  # or else the error is to name the right column
                return method(self._narrow, folded, *arguments, **options)
        return method(self, X, *arguments, **options)

    return answer


def _of_narrow(name: str) -> Any:
    """An attribute that does not depend on the columns."""
    return property(attrgetter(f"_narrow.{name}"))


class WidePosterior(Posterior):
    """It holds the ``_narrow`` fit, and makes the record of all the columns only if it must.

    Predictions for sparse rows, updates, forgetting and files do without that.
    """

    _narrow: Posterior
    _touched: Touched
    _labels: Names

    def __init__(self, record: FitRecord, touched: Touched) -> None:
        names = widened_names(record, touched)
        record = changed(record, names=replace(cast(Names, record.names), columns=None))
        vars(self).update(_narrow=Posterior._wrap(record), _touched=touched, _labels=names)

    @classmethod
    def _wrap(cls, record: FitRecord) -> Any:
        return posterior_of(record)

    def __reduce__(self) -> tuple[Any, ...]:
        return posterior_of, (self._narrow._record,)

    @cached
    def _record(self) -> FitRecord:
        return widened(self._narrow._record, self._touched)

    method = _of_narrow("method")
    covariance = _of_narrow("covariance")
    log_evidence = _of_narrow("log_evidence")
    log_evidence_se = _of_narrow("log_evidence_se")
    converged = _of_narrow("converged")
    n_iter = _of_narrow("n_iter")
    n_obs = _of_narrow("n_obs")
    classes = _of_narrow("classes")
    hyper = _of_narrow("hyper")
    _student = None  # only a flat prior gives one, and that leaves no column out

    _distribution = from_record("_distribution", "distribution")
    _theta = from_record("_theta", "distribution._theta")
    _form = from_record("_form", "distribution._form")
    _centring = from_record("_centring", "distribution._centring")

    predict = _row_by_row(Posterior.predict)
    predict_band = _row_by_row(Posterior.predict_band)
    predict_interval = _row_by_row(Posterior.predict_interval)
    linear_predictor = _row_by_row(Posterior.linear_predictor)
    log_predictive = _row_by_row(Posterior.log_predictive)
    mutual_information = _row_by_row(Posterior.mutual_information)

    def _as_prior_on(self, wider: Touched) -> Posterior:
        """For a model of these columns, which include its own. They have no names to compare."""
        prior = Posterior._wrap(widened(self._narrow._record, self._touched.within(wider)))
        vars(prior).update(_labels=None)
        return prior

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return len(self._labels)

    @cached
    def mean(self) -> Array:
        """The mean, of shape (dim,)."""
        leading = cast(RegressionPredictor, self._narrow._predictor).leading
        return frozen(self._touched.after(leading).widened(self._narrow.mean))

    def forget(self, keep: float) -> Posterior:
        """As `Posterior.forget`."""
        return posterior_of(self._narrow.forget(keep)._record)

    def without_rows(self) -> Posterior:
        """As `Posterior.without_rows`."""
        return posterior_of(self._narrow.without_rows()._record)

    def save(self, path: str | os.PathLike[str], *, keep_rows: bool = False) -> None:
        """As `Posterior.save`."""
        self._narrow.save(path, keep_rows=keep_rows)
