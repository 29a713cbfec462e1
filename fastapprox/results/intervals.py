"""Intervals for new observations: quantiles of a simulation whose random numbers are even.

Every row takes the same points, so its interval depends neither on its company nor on a seed.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy.special import ndtri

from fastapprox._types import Array
from fastapprox.inference.cases import Cases
from fastapprox.inference.integration.points import sobol_points
from fastapprox.inference.record import FitRecord
from fastapprox.results.predictions import estimated_noise, of_rows, representative, student_ratios

_POINTS = 8192
_IN_TAIL = 40  # points beyond each end, at least
_HIGHEST_LEVEL = 0.9999


@cache
def _even_shares(count: int) -> Array:
    """Sobol's points in 4 dimensions, as columns, with one amid each slice of every axis."""
    return sobol_points(4, count, 0).T.copy()


def _from_moments(record: FitRecord, cases: Cases, count: int) -> tuple[Any, dict[str, Array]]:
    """Normal outputs, which are independent of the hyperparameters."""
    mean, sd = cases.moments()
    shares = _even_shares(count)
    scores = ndtri(shares[0])
    points = np.sort(record.hyper._draws._points)
    picks = (shares[3] * points.shape[1]).astype(np.intp)
    hyper = dict(zip(record.hyper.names, points[:, picks], strict=True))
    if freedom := record.predictor.freedom:
        ratios = student_ratios(freedom, shares[3])
        scores = ratios * scores
        hyper["noise_sd"] = ratios * estimated_noise(record)
    return lambda rows: mean[rows, None] + sd[rows, None] * scores, hyper


def _from_draws(record: FitRecord, cases: Cases, count: int) -> tuple[Any, dict[str, Array]]:
    """Draws of the outputs, each used as often as it takes to make ``count``."""
    parameters = representative(record, _POINTS // 2, 1)
    outputs = cases.outputs(parameters)
    picks = np.arange(count) * parameters.draws // count
    hyper = {name: values[picks] for name, values in parameters.hyper.items()}
    return lambda rows: outputs(rows)[:, picks], hyper


def interval_of(record: FitRecord, level: float, normal: bool) -> Callable[[Cases], Array]:
    """From rows to their intervals; ``normal`` says whether the linear predictor is."""
    if level > _HIGHEST_LEVEL:
        raise ValueError(f"level is {level}, but predict_interval goes up to {_HIGHEST_LEVEL}.")
    tail = (1 - level) / 2
    count = max(_POINTS, 2 ** math.ceil(math.log2(_IN_TAIL / tail)))
    ends = [int(tail * count), -1 - int(tail * count)]
    shares = _even_shares(count)[1:3]

    def compute(cases: Cases) -> Array:
        cases.noise.check_numeric()
        if not cases.n:
            return np.empty((0, 2))
        outputs, hyper = (_from_moments if normal else _from_draws)(record, cases, count)
        dispersion = cases.dispersion_at(hyper)
        shared = None if np.ndim(dispersion) == 2 else cases.noise.quantiles(dispersion, shares)

        def block(rows: slice) -> Array:
            observe = shared or cases.noise.quantiles(of_rows(dispersion, rows), shares)
            with np.errstate(over="ignore"):
                return np.sort(observe(cases.means(outputs(rows))))[:, ends]

        return cases.by_blocks(count, block)

    return compute
