"""Predictions from draws: of the mean response, and of new observations."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtri

from fastapprox._arguments import check_size
from fastapprox._types import Array
from fastapprox.gaussian.distribution import Distribution
from fastapprox.gaussian.draws import central
from fastapprox.inference.cases import Cases, Parameters
from fastapprox.inference.record import FitRecord
from fastapprox.kernels.linalg import tiles
from fastapprox.kernels.runtime.threads import using_threads

_HELD = 2**24  # values in the draws of the coefficients that are held at once
_DRAWS = 4000
_FEWER = "Ask for fewer draws or rows at a time."


def _with_hyper(
    record: FitRecord, theta: Array, picks: Array, rng: np.random.Generator, levels: int | None
) -> Parameters:
    points = record.hyper._draws._points
    hyper = dict(zip(record.hyper.names, points[:, picks], strict=True))
    return Parameters(theta, hyper, rng, levels)


def _random(record: FitRecord, draws: int, rng: np.random.Generator) -> Iterator[Parameters]:
    """Fresh draws, in batches that fit in memory."""
    q = record.distribution
    partners = record.hyper._draws._points.shape[1]
    for part in tiles(draws, step=max(1, _HELD // q.dim)):
        yield _with_hyper(record, *q._draw_paired(rng, part.stop - part.start, partners), rng, None)


def student_ratios(freedom: float, shares: Array) -> Array:
    """Quantiles of the true noise sd over its estimate, which make Student's t of a normal."""
    return np.sqrt(freedom / chdtri(freedom, shares))


def estimated_noise(record: FitRecord) -> float:
    """The noise sd at which the covariance holds, in a fit that has ``freedom``."""
    return float(record.hyper.mode[record.hyper.names.index("noise_sd")])


def _with_student(record: FitRecord, parameters: Parameters) -> Parameters:
    """With the uncertainty of the noise sd, if the covariance is that at its estimate."""
    if not (freedom := record.predictor.freedom):
        return parameters
    ratios = student_ratios(freedom, parameters.rng.random(parameters.draws))
    mean = record.distribution._theta[:, None]
    hyper = {**parameters.hyper, "noise_sd": ratios * estimated_noise(record)}
    return parameters._replace(theta=mean + ratios * (parameters.theta - mean), hyper=hyper)


def representative(record: FitRecord, draws: int, levels: int) -> Parameters:
    """About so many draws to stand for the posterior: the same on every call."""
    q = record.distribution
    rng = np.random.default_rng(0)
    with using_threads():
        theta = q._representatives(rng, max(200, min(draws, 4 * _HELD // q.dim)))
    count = theta.shape[1]
    partners = record.hyper._draws._points.shape[1]
    picks = np.arange(count) * partners // count  # a sampler's go together, column by column
    return _with_hyper(record, theta, picks, rng, levels)


def of_rows(dispersion: Any, rows: slice) -> Any:
    """The part of `Cases.dispersion_at` that these rows need."""
    return dispersion[rows] if np.ndim(dispersion) == 2 else dispersion


def _joint(
    cases: Cases,
    batches: Iterator[Parameters],
    out: Array,
    finish: Callable[[Array, Parameters, slice], Array],
) -> Array:
    """Fill ``out``, which has the draws first, with ``finish(means, parameters, rows)``."""
    first = 0
    with using_threads():
        for parameters in batches if cases.n else ():
            outputs = cases.outputs(parameters)
            part = out[first : (first := first + parameters.draws)]
            for rows in cases.blocks(parameters.draws):
                values = finish(cases.means(outputs(rows)), parameters, rows)
                part[:, rows] = values.transpose(-1, *range(values.ndim - 1))
    return out


def draw_means(record: FitRecord, cases: Cases, draws: int, rng: np.random.Generator) -> Array:
    """Joint draws of E[y]."""
    check_size((draws, cases.n * max(cases.shape, default=1)), "predict_draws", _FEWER)
    out = np.empty((draws, cases.n, *cases.shape))
    batches = _random(record, draws, rng)
    if record.predictor.student:
        batches = (_with_student(record, batch) for batch in batches)
    return _joint(cases, batches, out, lambda means, *_: means)


def draw_observations(
    record: FitRecord, cases: Cases, draws: int, rng: np.random.Generator, trials: Array | None
) -> Array:
    """Joint draws of y: successes if there are ``trials``, and else classes by their labels."""
    labels = record.classes if trials is None else None
    itemsize = 8 if labels is None else max(labels.itemsize, 8)  # text takes its longest label's
    check_size((draws, cases.n), "simulate", _FEWER, itemsize)

    def observe(means: Array, parameters: Parameters, rows: slice) -> Array:
        if trials is not None:
            return cases.noise.draw_trials(means, trials[rows, None], rng)
        return cases.noise.draw(means, of_rows(cases.dispersion_at(parameters.hyper), rows), rng)

    batches = (_with_student(record, batch) for batch in _random(record, draws, rng))
    out = _joint(cases, batches, np.empty((draws, cases.n), cases.noise.dtype), observe)
    return out if labels is None else labels[out]


class FromDraws(NamedTuple):
    """A result's predictions, as statistics of each row's values at representative draws."""

    record: FitRecord

    def _of_cases(self, statistic: Any, linear: bool = False) -> Callable[[Cases], Array]:
        # No row is compared with another, so one new level serves for all.
        parameters = representative(self.record, _DRAWS, 1)

        def compute(cases: Cases) -> Array:
            outputs = cases.outputs(parameters.first(parameters.draws))
            link = cases.linear if linear else cases.means
            return cases.by_blocks(parameters.draws, lambda rows: statistic(link(outputs(rows))))

        return compute

    def linear_predictor(
        self, q: Distribution, X: Any, offset: Any, groups: str
    ) -> tuple[Array, Array]:
        """Mean and sd of the model's output before its link."""
        compute = self._of_cases(lambda at: np.stack([at.mean(-1), at.std(-1)], -1), linear=True)
        both = self.record.predictor.over_cases(compute, q, X, offset, groups)
        return both[..., 0], both[..., 1]

    def predict(self, q: Distribution, X: Any, offset: Any, groups: str) -> Array:
        """Posterior predictive mean."""
        compute = self._of_cases(lambda at: at.mean(-1))
        return self.record.predictor.over_mean_cases(compute, q, X, offset, groups)

    def predict_band(
        self, q: Distribution, X: Any, level: float, offset: Any, groups: str
    ) -> Array:
        """Credible interval of the response's mean."""
        compute = self._of_cases(lambda at: central(at, level))
        return self.record.predictor.over_cases(compute, q, X, offset, groups)
