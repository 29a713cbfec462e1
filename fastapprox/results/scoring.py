"""How well a fit foretold new observations, and how much more data would tell of new rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import ndtri

from fastapprox._arguments import refuse_where
from fastapprox._types import Array
from fastapprox.design.inputs import as_rows, check_indexes, per_row, per_row_numbers
from fastapprox.inference.cases import Cases, Parameters
from fastapprox.inference.densities import LOG_DENSITIES, information_of
from fastapprox.inference.noise import BINARY, GAMMA, NORMAL
from fastapprox.inference.record import FitRecord
from fastapprox.results.predictions import representative
from fastapprox.tabular.labels import encode_labels

_TINY = np.finfo(np.float64).tiny
_UNUSED = np.random.default_rng(0)  # nothing is drawn at the mean, and seeding takes time
_DRAWS = 4000
_NORMAL_SCORES = ndtri((np.arange(512) + 0.5) / 512)
_NORMAL_SCORES /= _NORMAL_SCORES.std()


def at_mean(record: FitRecord) -> Callable[[Cases], Array]:
    """From rows to E[y] at the posterior mean."""
    theta = record.distribution._theta[:, None]

    def compute(cases: Cases) -> Array:
        outputs = cases.outputs(Parameters(theta, {}, _UNUSED, at_mean=True))
        return cases.by_blocks(1, lambda rows: cases.means(outputs(rows))[..., 0])

    return compute


def read_observations(record: FitRecord, cases: Cases, X: Any, y: Any, trials: Any) -> Array:
    """Numbers that the model allows, or the positions of labels among its classes."""
    rows = as_rows(np.empty((cases.n, 0)))
    check_indexes(X=X, y=y)
    if trials is not None and cases.noise is not BINARY:
        raise ValueError("trials applies only to a model of two outcomes. Leave it out.")
    if trials is None and cases.noise.is_class:
        return np.asarray(encode_labels(per_row(y, "y", rows), record.classes, False)[0], np.intp)
    values = per_row_numbers(y, "y", rows, signed=cases.noise is NORMAL)
    if cases.noise is GAMMA:
        refuse_where(values <= 0, values, "y", "It must be positive.")
    elif cases.noise is not NORMAL:
        refuse_where(values % 1 != 0, values, "y", "It must be a whole number.")
    if trials is not None:
        refuse_where(values > trials, values, "y", "That exceeds trials, of which y is a part.")
    return values


def log_probabilities(probabilities: Array, observed: Array) -> Array:
    """Those of the observed classes. A vector has the second of two classes' probabilities."""
    if probabilities.ndim == 1:
        return LOG_DENSITIES[BINARY](observed, np.maximum(probabilities, _TINY), np.ones(1))
    return np.log(np.maximum(probabilities[np.arange(len(observed)), observed], _TINY))


def _at_normal_scores(mean: Array, sd: Array) -> Callable[[slice], Array]:
    return lambda rows: mean[rows, None] + sd[rows, None] * _NORMAL_SCORES


def mutual_information(record: FitRecord, normal: bool) -> Callable[[Cases], Array]:
    """From rows to the mutual information of their classes and the parameters."""

    def compute(cases: Cases) -> Array:
        if not cases.noise.is_class:
            raise ValueError(
                "mutual_information needs a y that is a class, but this model's is a number. Use "
                "the sd from linear_predictor."
            )
        if normal and cases.noise is BINARY:
            outputs = _at_normal_scores(*cases.moments())
        else:
            outputs = cases.outputs(representative(record, _DRAWS, 1))

        def block(rows: slice) -> Array:
            means = cases.means(outputs(rows))
            return information_of(np.stack([1 - means, means], 1) if means.ndim == 2 else means)

        return cases.by_blocks(_DRAWS, block)

    return compute
