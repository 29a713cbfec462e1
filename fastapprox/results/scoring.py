"""How well a fit foretold new observations, and how much more data would tell of new rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import logsumexp, ndtri

from fastapprox._arguments import refuse_where
from fastapprox._types import Array
from fastapprox.design.inputs import as_rows, check_indexes, per_row, per_row_numbers
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.inference.cases import Cases, Parameters
from fastapprox.inference.densities import LOG_DENSITIES, information_of
from fastapprox.inference.noise import BINARY, CLASSES, GAMMA, NORMAL
from fastapprox.inference.record import FitRecord
from fastapprox.kernels.runtime.threads import run, using_threads
from fastapprox.results.predictions import estimated_noise, of_rows, representative, student_ratios
from fastapprox.tabular.labels import encode_labels

_TINY = np.finfo(np.float64).tiny
_UNUSED = np.random.default_rng(0)  # nothing is drawn at the mean, and seeding takes time
_DRAWS = 4000
_NODES = 64
_ZOOMS = 4
_REACH = 40.0  # sds of the linear predictor, within which the integrand's peak is sought
_NEGLIGIBLE = 20.0  # a fall in the log integrand
_DISPERSIONS = 64  # quantiles of an uncertain dispersion
_NORMAL_SCORES = ndtri((np.arange(512) + 0.5) / 512)
_NORMAL_SCORES /= _NORMAL_SCORES.std()


def at_mean(record: FitRecord) -> Callable[[Cases], Array]:
    """From rows to E[y] at the posterior mean."""
    theta = record.distribution._theta[:, None]

    def compute(cases: Cases) -> Array:
        outputs = cases.outputs(Parameters(theta, {}, _UNUSED, at_mean=True))
        return _by_blocks(cases, 1, lambda rows: cases.means(outputs(rows))[..., 0])

    return compute


def _by_blocks(cases: Cases, draws: int, compute: Callable[[slice], Array]) -> Array:
    with using_threads():
        return np.concatenate(run(compute, cases.blocks(draws) or [slice(0, 0)]))


def read_observations(record: FitRecord, cases: Cases, X: Any, y: Any, trials: Any) -> Array:
    """Numbers that the model allows, or the positions of labels among its classes."""
    rows = as_rows(np.empty((cases.n, 0)))
    check_indexes(X=X, y=y)
    if trials is not None and cases.noise is not BINARY:
        raise ValueError("trials applies only to a model of two outcomes. Leave it out.")
    if trials is None and cases.noise in (BINARY, CLASSES):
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


def _log_integral(log_likelihood: Callable[[Array], Array], shape: tuple[int, ...]) -> Array:
    """The log of E exp(log_likelihood(z)) for a standard normal z, which is on a last axis.

    The likelihood may be far narrower than z, or far out in its tail. So the trapezoid rule's
    range shrinks, a few times, to where the integrand counts. That has a single peak.
    """
    steps = np.linspace(0, 1, _NODES)
    low = np.full((*shape, 1), -_REACH)
    high = -low
    for _ in range(_ZOOMS):
        nodes = low + (high - low) * steps
        spacing = (high - low) / (_NODES - 1)
        with np.errstate(all="ignore"):
            logs = np.fmax(log_likelihood(nodes) - (nodes**2 + LOG_2PI) / 2, -np.inf)
        counts = logs >= logs.max(-1, keepdims=True) - _NEGLIGIBLE
        low = np.where(counts, nodes, np.inf).min(-1, keepdims=True) - spacing
        high = np.where(counts, nodes, -np.inf).max(-1, keepdims=True) + spacing
    return logsumexp(logs + np.log(spacing), axis=-1)


def _dispersions(record: FitRecord, cases: Cases) -> tuple[Any, Array]:
    """Equally likely dispersions, and the factor that each puts on the linear predictor's sd."""
    shares = (np.arange(_DISPERSIONS) + 0.5) / _DISPERSIONS
    if freedom := record.predictor.freedom:
        ratios = student_ratios(freedom, shares)
        return ratios * estimated_noise(record), ratios
    hyper = {}
    if cases.noise.parameter in record.hyper.names:
        draws = record.hyper._draws._points[record.hyper.names.index(cases.noise.parameter)]
        hyper[cases.noise.parameter] = np.quantile(draws, shares) if np.ptp(draws) else draws[:1]
    dispersion = cases.dispersion_at(hyper)
    return dispersion, np.ones(len(dispersion) if np.ndim(dispersion) == 1 else 1)


def log_densities(
    record: FitRecord, cases: Cases, y: Array, trials: Array | None, normal: bool
) -> Array:
    """Each number's log predictive density; ``normal`` says whether the linear predictor is."""
    density = LOG_DENSITIES[cases.noise]

    def third_argument(dispersion: Any, rows: slice) -> Array:
        given = of_rows(dispersion, rows) if trials is None else trials[rows, None]
        return np.asarray(0.0 if given is None else given)

    if not normal:
        parameters = representative(record, _DRAWS, 1)
        outputs = cases.outputs(parameters)
        drawn = cases.dispersion_at(parameters.hyper)

        def from_draws(rows: slice) -> Array:
            logs = density(y[rows, None], cases.means(outputs(rows)), third_argument(drawn, rows))
            return logsumexp(logs, axis=-1) - np.log(parameters.draws)

        return _by_blocks(cases, parameters.draws, from_draws)

    mean, sd = cases.moments()
    dispersion, ratios = _dispersions(record, cases)

    def from_moments(rows: slice) -> Array:
        sds = sd[rows, None] * ratios
        third = third_argument(dispersion, rows)
        if cases.noise is NORMAL:
            logs = density(y[rows, None], mean[rows, None], np.hypot(sds, third))
        else:

            def log_likelihood(z: Array) -> Array:
                means = cases.means(mean[rows, None, None] + sds[..., None] * z)
                return density(y[rows, None, None], means, third[..., None])

            logs = _log_integral(log_likelihood, sds.shape)
        return logsumexp(logs, axis=-1) - np.log(len(ratios))

    return _by_blocks(cases, len(ratios) * _NODES, from_moments)


def _at_normal_scores(mean: Array, sd: Array) -> Callable[[slice], Array]:
    return lambda rows: mean[rows, None] + sd[rows, None] * _NORMAL_SCORES


def mutual_information(record: FitRecord, normal: bool) -> Callable[[Cases], Array]:
    """From rows to the mutual information of their classes and the parameters."""

    def compute(cases: Cases) -> Array:
        if cases.noise not in (BINARY, CLASSES):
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

        return _by_blocks(cases, _DRAWS, block)

    return compute
