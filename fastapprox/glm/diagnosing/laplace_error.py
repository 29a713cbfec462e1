"""The error of Laplace's method in a regression, for a small part of the fit's cost.

The mean is near mode - Σ g, where g = ½ Zᵀ (third derivative × row variance) is the gradient of
½ log det P. Exact row variances cost about as much as the fit, so cheaper ways come first, and
the first that settles the matter is the last:

1. a rough bound, from the sds alone;
2. g from a sample of the rows;
3. g from all rows, with variances estimated from a few draws.

The random ways are run as two independent halves, whose difference shows their noise.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass, Rows
from fastapprox.design.variances import by_factor
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.form import units
from fastapprox.glm.likelihoods.family import Family, Responses, linear_predictor, weighted
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.objective import Regression
from fastapprox.inference.accuracy import NO_ERROR, MeanError, is_settled, largest_shift
from fastapprox.inference.model import Fit

_LEAST_SAMPLE = 2000  # rows
_LEAST_STRIDE, _MOST_STRIDE = 8, 64
_DRAWS = 8  # in each half
_CHEAP = 1e6  # entries: work that is not worth avoiding
_MOST_FIXED = 200  # fixed effects whose share of the row variances is worked out
# A method's bias in a log group sd, as a factor times a power of the rows' mean variance. These
# follow its error against exact quadrature, on binary and count data with 1 to 30 rows a level.
_BIAS = {"laplace": (0.15, 2), "vi": (0.07, 4)}
_MOST_BIAS = 0.12


def likelihood_of(objective: Regression, fit: Fit) -> Likelihood:
    """The likelihood in the fit's coordinates, at the dispersion that it found."""
    likelihood = objective.likelihood
    if likelihood.dispersion:
        likelihood = likelihood.at(float(likelihood.dispersion.unconstrained(fit.hyper.mode[-1])))
    if fit.centring is not None and fit.centring is not objective.centring:
        rows = likelihood.rows
        rows = rows.centred(rows.intercept, fit.centring.centre, fit.centring.far)
        likelihood = replace(likelihood, rows=rows)
    return likelihood


def laplace_error(objective: Regression, fit: Fit, limit: float) -> MeanError:
    """The largest error among the means. Under ``limit`` it may be only a rough bound."""
    if objective.likelihood.family.quadratic:
        return NO_ERROR
    if objective.levels:
        return _with_levels(objective, fit)
    # How many units one coefficient's sd can move a linear predictor by.
    reach = objective.extent * np.sqrt(fit.form.variances())
    bound = _rough_bound(objective, reach)
    if bound < limit:
        return MeanError(bound)
    # A sample would miss a column with few non-zeros, which can be off by half its reach.
    sample_serves = float(reach.max()) < limit
    centring = fit.centring or objective.centring
    for halves in _gradients(likelihood_of(objective, fit), fit, sample_serves):
        error = _error_from(halves.mean(1), objective, fit, centring)
        if halves.shape[1] == 1:
            break
        noise = _error_from((halves[:, 0] - halves[:, 1]) / 2, objective, fit, centring)
        if is_settled(error.size, noise.size, limit):
            break
    return error


def _rough_bound(objective: Regression, reach: Array) -> float:
    """An estimate from above, which needs no pass over the rows.

    A row's third derivative is at most about its curvature τ, so the error in any direction is at
    most ½ √(Σ τ v²), where v is the row's variance. As Σ τ v ≤ dim, like rows give ½ dim / √(Σ τ),
    and the intercept's sd is about 1 / √(Σ τ). Columns that few rows inform add their reach.
    """
    rows = objective.rows
    intercept_sd = reach[:: rows.p].max() if rows.intercept else reach.max()
    return float(objective.dim * intercept_sd + math.sqrt(reach @ reach)) / 2


def _error_from(gradient: Array, objective: Regression, fit: Fit, centring: Centring) -> MeanError:
    if not np.isfinite(gradient).all():
        return MeanError(math.inf)
    shift = -fit.form.solve(gradient)
    worst = largest_shift(shift, fit.form, centring)
    # With wide or collinear data every coefficient is vague, and the error shows only in the
    # directions that the rows inform. This is its root mean square over those.
    directions = min(objective.dim, objective.rows.n * objective.predictors)
    typical = math.sqrt(max(-float(shift @ gradient), 0.0) / directions)
    return worst if worst.size >= typical else MeanError(typical)


def _gradients(likelihood: Likelihood, fit: Fit, sample_serves: bool) -> Iterator[Array]:
    """Ever costlier estimates of g: a column for each half, and at last one exact column."""
    rows = likelihood.rows
    family = likelihood.family
    exact = fit.form.variance_pass(rows, family.predictors)
    variances = [exact]
    # An implicit form's row variances already come from draws, and new ones would need solves.
    costly = exact.cost > 3 * _DRAWS * family.predictors and rows.work * exact.cost > _CHEAP
    if costly and not fit.form.row_variance_error:
        draws = fit.form.draw(np.random.default_rng(0), 2 * _DRAWS) / math.sqrt(_DRAWS)
        variances = [by_factor(rows, half, family.predictors) for half in np.hsplit(draws, 2)]
    stride = min(rows.n // _LEAST_SAMPLE, _MOST_STRIDE)
    if sample_serves and stride >= _LEAST_STRIDE:
        use = partial(_on_sample, family, fit.mean, variances)
        yield rows.on_sample(partial(_every, stride), use, *likelihood.data)
    yield _summed(rows, family, fit.mean, variances, likelihood.data)
    if len(variances) > 1:
        yield _summed(rows, family, fit.mean, [exact], likelihood.data)


def _every(stride: int, first: int, y: Array, *_: Any) -> tuple[Array, Array]:
    """One row from each run of ``stride``, at random, since data may be sorted or have a period."""
    chosen = np.arange(0, len(y), stride)
    chosen += np.random.default_rng(first).integers(stride, size=len(chosen))
    chosen = chosen[chosen < len(y)]
    return chosen, np.full(len(chosen), float(stride))


def _on_sample(
    family: Family, theta: Array, variances: list[Pass], rows: Rows, factors: Array, *vectors: Any
) -> Array:
    """The estimates of g from the even and from the odd rows of a sample."""
    data = Responses(*vectors)
    halves = []
    for parity, variance in enumerate((variances[0], variances[-1])):
        weight = 2 * weighted(factors, data.weight)
        weight[parity::2] = 0
        half = data._replace(weight=rows.place(weight))
        halves.append(_summed(rows, family, theta, [variance], half))
    return np.hstack(halves)


def _summed(
    rows: Rows, family: Family, theta: Array, variances: Sequence[Pass], data: Responses
) -> Array:
    """G for each way of finding the row variances, as columns, in one pass."""
    m = family.predictors
    bias, slopes = rows.inward(theta, m)
    shape = rows.d + 1, m * len(variances)

    def step(total: Array, block: Block, *vectors: Any) -> None:
        own = Responses(*vectors)
        eta = linear_predictor(block, bias, slopes, own.offset)
        with np.errstate(all="ignore"):  # a row of no weight may overflow
            parts = [family.curvature_slope(eta, v.step(None, block), own) for v in variances]
            block.add_transposed(np.stack(parts, 2).reshape(len(eta), -1), total)

    work = replace(
        variances[0],
        step=step,
        zero=lambda: np.zeros(shape),
        per_row=None,
        cost=2 + sum(each.cost for each in variances),
        total_size=shape[0] * shape[1],
    )
    return rows.outward(rows.scan(work, *data)[0], m) / 2


def _with_levels(objective: Regression, fit: Fit) -> MeanError:
    """The error where the fixed effects maximise Laplace's integral over the levels.

    That integral has already moved them by the levels' part of g. What remains is their own part,
    the levels' skew given them, and the error of the integral itself.
    """
    likelihood = likelihood_of(objective, fit)
    rows = likelihood.rows
    m = objective.predictors
    fixed = objective.fixed_effects[:_MOST_FIXED]
    # Σ = explained explainedᵀ + the covariance given the fixed effects.
    columns = fit.form.solve(units(objective.dim, fixed))
    sd = np.sqrt(columns[fixed].diagonal())
    values, vectors = np.linalg.eigh(columns[fixed] / sd / sd[:, None])
    explained = columns / sd @ (vectors / np.sqrt(np.maximum(values, 1e-12)))
    variances = [fit.form.variance_pass(rows, m)]
    if len(fixed):
        variances.append(by_factor(rows, explained, m))
    gradients = _summed(rows, likelihood.family, fit.mean, variances, likelihood.data)
    of_levels = gradients[:, 0] - gradients[:, -1]
    shift = explained @ (explained.T @ of_levels) - fit.form.solve(gradients[:, 0])
    skew = largest_shift(shift, fit.form, fit.centring or objective.centring)
    bias = group_sd_error(objective, "laplace", fit)
    return skew if skew.size >= bias else MeanError(bias)


def group_sd_error(objective: Regression, method: str, fit: Fit) -> float:
    """In posterior sds, how far the skew of wide levels moves a log group sd under this method."""
    family = objective.likelihood.family
    if method not in _BIAS or objective.predictors > 1 or family.quadratic:
        return 0.0
    rows = objective.rows
    y = objective.likelihood.data.y
    variances = fit.form.row_variances(rows)
    # A row that a family adds of its own, as for a gap between cutpoints, belongs to no level.
    total = rows.sum(lambda v, y: v.sum() - v[family.indispensable(y)].sum(), variances, y)
    factor, power = _BIAS[method]
    bias = min(factor * (float(total) / rows.n) ** power, _MOST_BIAS)
    # A log sd is known to about one over the root of half the levels.
    return bias * math.sqrt(objective.levels / 2)
