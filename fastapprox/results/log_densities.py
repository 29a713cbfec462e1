"""The log predictive density of new observations that are numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import logsumexp

from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.inference.cases import Cases
from fastapprox.inference.densities import LOG_DENSITIES
from fastapprox.inference.noise import GAMMA, NORMAL
from fastapprox.inference.record import FitRecord
from fastapprox.results.noise_tail import SHARE, NoiseTail
from fastapprox.results.predictions import estimated_noise, of_rows, representative, student_ratios
from fastapprox.results.selection import random_levels

_DRAWS = 4000
_NODES = 64
_ZOOMS = 4
_REACH = 40.0  # sds of the linear predictor, or units of a log precision, in which a peak is sought
_NEGLIGIBLE = 20.0  # a fall in the log integrand
_DISPERSIONS = round(1 / SHARE)  # quantiles of an uncertain dispersion, of which one is in its tail
_FAR = 3.5  # sds
_TELLING = 0.05  # the tail's share of a row's density, past which it needs more than that


def _log_integral(log_integrand: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """Between ends that have a last axis of 1, on which the integrand takes its nodes.

    The integrand may be far narrower than that range. So the trapezoid rule's range shrinks, a few
    times, to where the integrand counts. That has a single peak.
    """
    steps = np.linspace(0, 1, _NODES)
    for _ in range(_ZOOMS):
        nodes = low + (high - low) * steps
        spacing = (high - low) / (_NODES - 1)
        with np.errstate(all="ignore"):
            logs = np.fmax(log_integrand(nodes), -np.inf)
        counts = logs >= logs.max(-1, keepdims=True) - _NEGLIGIBLE
        low = np.maximum(np.where(counts, nodes, np.inf).min(-1, keepdims=True) - spacing, low)
        high = np.minimum(np.where(counts, nodes, -np.inf).max(-1, keepdims=True) + spacing, high)
    logs[..., [0, -1]] -= np.log(2)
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


def _over_normal(cases: Cases, y: Array, mean: Array, sds: Array, third: Array) -> Array:
    """Log densities, averaged over a normal linear predictor with each of ``sds`` (rows, k).

    ``third`` is the last argument of the noise's density, and broadcasts with those.
    """
    density = LOG_DENSITIES[cases.noise]
    if cases.noise is NORMAL:
        return density(y[:, None], mean[:, None], np.hypot(sds, third))

    def log_integrand(z: Array) -> Array:
        means = cases.means(mean[:, None, None] + sds[..., None] * z)
        return density(y[:, None, None], means, third[..., None]) - (z**2 + LOG_2PI) / 2

    reach = np.full((*sds.shape, 1), _REACH)
    return _log_integral(log_integrand, -reach, reach)


def _over_tail(
    record: FitRecord, cases: Cases, tail: NoiseTail, y: Array, mean: Array, sd: Array
) -> Array:
    """The log of the tail's part of these rows' densities."""
    # Without group effects the rows decide the linear predictor, whose sd then follows the noise's.
    follows = cases.noise in (NORMAL, GAMMA) and not random_levels(record)
    median = tail.quantile(0.5)

    def log_integrand(log_precisions: Array) -> Array:
        sds = sd[:, None] * np.exp(follows * (median - log_precisions) / 2)
        logs = _over_normal(cases, y, mean, sds, tail.dispersions(log_precisions))
        return logs + tail.log_density(log_precisions)

    edge = np.full((len(y), 1), tail.quantile(SHARE))
    return _log_integral(log_integrand, edge - _REACH, edge)


def log_densities(
    record: FitRecord, cases: Cases, y: Array, trials: Array | None, normal: bool
) -> Array:
    """Each number's log predictive density; ``normal`` says whether the linear predictor is."""
    tail = NoiseTail.of(record)

    def third_argument(dispersion: Any, rows: slice) -> Array:
        given = of_rows(dispersion, rows) if trials is None else trials[rows, None]
        return np.asarray(0.0 if given is None else given)

    def averaged(
        logs: Array, dispersion: Any, y: Array, moments: Callable[[], tuple[Array, Array]]
    ) -> Array:
        """From the log densities under equally likely parameters, which are on the last axis.

        Only a tail needs the ``moments``: the linear predictors' means and sds.
        """
        logs = logs - np.log(logs.shape[1])
        total = logsumexp(logs, axis=1)
        if tail is None:
            return total
        mean, sd = moments()
        in_tail = tail.holds(dispersion)
        far = logsumexp(logs[:, in_tail], axis=1) > total + np.log(_TELLING)
        if cases.noise is NORMAL:  # whose linear predictor may hide the noise in all but the tail
            far |= abs(y - mean) > _FAR * np.hypot(sd, np.median(dispersion))
        if far.any():
            of_tail = _over_tail(record, cases, tail, y[far], mean[far], sd[far])
            total[far] = np.logaddexp(logsumexp(logs[far][:, ~in_tail], axis=1), of_tail)
        return total

    if not normal:
        parameters = representative(record, _DRAWS, 1)
        outputs = cases.outputs(parameters)
        drawn = cases.dispersion_at(parameters.hyper)
        density = LOG_DENSITIES[cases.noise]

        def from_draws(rows: slice) -> Array:
            own = outputs(rows)
            logs = density(y[rows, None], cases.means(own), third_argument(drawn, rows))
            linear = cases.linear(own)
            return averaged(logs, drawn, y[rows], lambda: (linear.mean(1), linear.std(1)))

        return cases.by_blocks(parameters.draws, from_draws)

    mean, sd = cases.moments()
    dispersion, ratios = _dispersions(record, cases)

    def from_moments(rows: slice) -> Array:
        third = third_argument(dispersion, rows)
        logs = _over_normal(cases, y[rows], mean[rows], sd[rows, None] * ratios, third)
        return averaged(logs, dispersion, y[rows], lambda: (mean[rows], sd[rows]))

    return cases.by_blocks(len(ratios) * _NODES, from_moments)
