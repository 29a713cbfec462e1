"""The error of Laplace's method in a regression, for a small part of the fit's cost.

The mean is near mode - Σ g, where g = ½ Zᵀ (third derivative × row variance) is the gradient of
½ log det P. Exact row variances cost about as much as the fit, so cheaper ways come first, and
the first that settles the matter is the last:

1. a rough bound, from the sds alone;
2. g from a sample of the rows, whose two halves show its noise by their difference;
3. g from all rows. With many columns, their variances are estimated from a few draws.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.local import LocalRows
from fastapprox.design.rows import CACHED, Pass, Rows
from fastapprox.design.variances import by_factor
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.form import Form, units
from fastapprox.glm.likelihoods.family import Family, Responses, linear_predictor, weighted
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.objective import Regression
from fastapprox.inference.accuracy import NO_ERROR, MeanError, largest_shift
from fastapprox.inference.model import Fit
from fastapprox.kernels import laplace_error as kernel
from fastapprox.kernels.runtime.jit import frozen

_LEAST_SAMPLE = 2000  # rows, outside the kernel
_DRAWS = 12
_TINY = 30_000  # entries
_CHEAP = 1e6  # entries that are not worth threads
_MOST_COMPILED = 400  # columns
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
        return _found_by_fit(objective, fit, limit) or _with_levels(objective, fit)
    rows = objective.rows
    likelihood = likelihood_of(objective, fit)
    compiled = _is_compiled(likelihood, fit)
    if compiled and rows.entries <= _TINY:  # the bound would take as long
        return _compiled_error(objective, likelihood, fit, limit) or MeanError(math.inf)

    sample_serves = False
    if not _is_wide(objective):
        # How far one sd of each coefficient can move a linear predictor.
        reach = objective.extent * np.sqrt(fit.form.variances())
        bound = _rough_bound(objective, reach)
        if bound < limit:
            return MeanError(bound)
        if compiled and (found := _compiled_error(objective, likelihood, fit, limit)):
            return found
        # A sample would miss a column with few non-zeros, which can be off by half its reach.
        sample_serves = not compiled and float(reach.max()) < limit

    variances = _variance_pass(likelihood, fit.form)
    stride = min(rows.n // _LEAST_SAMPLE, kernel.MOST_STRIDE)
    if sample_serves and stride >= kernel.LEAST_STRIDE:
        use = partial(_from_halves, likelihood.family, fit.mean, variances)
        even, odd = likelihood.rows.on_sample(partial(_every, stride), use, *likelihood.data)
        error = _error_from(even + odd, objective, fit)
        if kernel.is_settled(error.size, _error_from(even - odd, objective, fit).size, limit):
            return error
    gradient = _gradient(likelihood.rows, likelihood.family, fit.mean, variances, likelihood.data)
    return _error_from(gradient, objective, fit)


def _is_wide(objective: Regression) -> bool:
    return objective.rows.d > objective.rows.n


def _rough_bound(objective: Regression, reach: Array) -> float:
    """An estimate from above, which needs no pass over the rows.

    A row's third derivative is at most about its curvature τ, so the error in any direction is at
    most ½ √(Σ τ v²), where v is the row's variance. As Σ τ v ≤ dim, like rows give ½ dim / √(Σ τ),
    and the intercept's sd is about 1 / √(Σ τ). Columns that few rows inform add their reach.
    """
    rows = objective.rows
    intercept_sd = reach[:: rows.p].max() if rows.intercept else reach.max()
    return float(objective.dim * intercept_sd + math.sqrt(reach @ reach)) / 2


def _is_compiled(likelihood: Likelihood, fit: Fit) -> bool:
    """Whether the kernel serves: for few dense columns that it can read where they lie."""
    rows = likelihood.rows
    if not isinstance(rows, LocalRows) or rows.sparse or rows.d > min(rows.n, _MOST_COMPILED):
        return False
    if likelihood.data.y.ndim > 1:  # such a family has its own `curvature_slope`
        return False
    in_place = rows.entries <= _TINY or rows.pieces.most_entries == math.inf
    return in_place and isinstance(fit.form, Dense) and likelihood.family.predictors == 1


def _compiled_error(
    objective: Regression, likelihood: Likelihood, fit: Fit, limit: float
) -> MeanError | None:
    """None if it would take so many rows that passes on all threads are faster."""
    rows: Any = likelihood.rows
    form: Any = fit.form
    block = rows.pieces.ready(slice(None))
    size, at = kernel.estimate(
        (block.X, block.centre),
        likelihood.pointwise.handle,
        likelihood.data.arrays,
        (frozen(fit.mean), frozen(np.ascontiguousarray(form.root.T)), not form.lower),
        frozen(objective.extent),
        limit,
        rows.n if rows.entries * rows.d <= 30 * _CHEAP else rows.n // 4,
    )
    if math.isnan(size):
        return None
    if at < rows.p:
        return MeanError(size, at, centred=rows.intercept and at == 0)
    return MeanError(size, 0 if at == rows.p else None)


def _error_from(gradient: Array, objective: Regression, fit: Fit) -> MeanError:
    if not np.isfinite(gradient).all():
        return MeanError(math.inf)
    if _is_wide(objective):  # where all the sds would cost as much as the fit
        first = units(objective.dim, np.arange(1))
        shift, covariances = fit.form.solve(np.column_stack([gradient, first])).T
        worst = MeanError(abs(shift[0]) / math.sqrt(covariances[0]), 0, objective.rows.intercept)
    else:
        shift = fit.form.solve(gradient)
        worst = largest_shift(shift, fit.form, fit.centring or objective.centring)
    # With wide or collinear data every slope is vague, and the error shows only in the directions
    # that the rows inform. This is its root mean square over those.
    directions = min(objective.rows.p, objective.rows.n) * objective.predictors
    typical = math.sqrt(max(float(shift @ gradient), 0.0) / directions)
    return worst if worst.size >= typical else MeanError(typical)


def _variance_pass(likelihood: Likelihood, form: Form) -> Pass:
    """The form's own row variances, or an estimate from draws where that is much cheaper."""
    rows = likelihood.rows
    m = likelihood.family.predictors
    # What an exact variance costs for each entry of its row.
    cost = m * (rows.entries / rows.n if rows.d <= rows.n else rows.n)
    # An implicit form's variances come from draws already, and new draws would need solves.
    cheap = form.independent or form.row_variance_error > 0
    if cheap or cost < 6 * _DRAWS or rows.work * cost < 10 * _CHEAP:
        return form.variance_pass(rows, m)
    draws = form.draw(np.random.default_rng(0), _DRAWS)
    return by_factor(rows, draws / math.sqrt(_DRAWS), m)


def _every(stride: int, first: int, y: Array, *_: Any) -> tuple[Array, Array]:
    """One row from each run of ``stride``, at random, since data may be sorted or have a period."""
    chosen = np.arange(0, len(y), stride)
    chosen += np.random.default_rng(first).integers(stride, size=len(chosen))
    chosen = chosen[chosen < len(y)]
    return chosen, np.full(len(chosen), float(stride))


def _from_halves(
    family: Family, theta: Array, variances: Pass, rows: Rows, factors: Array, *vectors: Any
) -> list[Array]:
    """What the even and the odd rows of a sample add to g."""
    data = Responses(*vectors)
    halves = []
    for parity in (0, 1):
        weight = np.array(weighted(factors, data.weight))
        weight[parity::2] = 0
        half = data._replace(weight=rows.place(weight))
        halves.append(_gradient(rows, family, theta, variances, half))
    return halves


def _gradient(rows: Rows, family: Family, theta: Array, variances: Pass, data: Responses) -> Array:
    """g, in the same pass that finds the row variances."""
    m = family.predictors
    bias, slopes = rows.inward(theta, m)
    shape = rows.d + 1, m

    def step(total: Array, block: Block, *vectors: Any) -> None:
        own = Responses(*vectors)
        eta = linear_predictor(block, bias, slopes, own.offset)
        with np.errstate(all="ignore"):  # a row of no weight may overflow
            terms = family.curvature_slope(eta, variances.step(None, block), own)
            block.add_transposed(terms, total)

    work = replace(
        variances,
        step=step,
        zero=lambda: np.zeros(shape),
        per_row=None,
        cost=2 + variances.cost,
        total_size=shape[0] * m,
        entries=max(variances.entries, 2 * CACHED),
    )
    return rows.outward(rows.scan(work, *data)[0], m)[:, 0] / 2


def _found_by_fit(objective: Regression, fit: Fit, limit: float) -> MeanError | None:
    """`_with_levels` with no pass, unless the fixed effects' own part could decide the matter."""
    if not (skew := fit.level_skew):
        return None
    sds = np.sqrt(fit.form.variances())
    shifts = abs(skew.shift) / sds
    error = MeanError(float(shifts.max()), int(shifts.argmax()))
    if (bias := _group_sd_bias(objective, "laplace", skew.row_variance)) > error.size:
        error = MeanError(bias)
    fixed = objective.fixed_effects
    # As in `_rough_bound`, it is at most ½ √(Σ τ v²), where v is now their part of a variance.
    reach = objective.extent[fixed] * sds[fixed]
    own_part = math.sqrt(len(fixed) * (reach @ reach)) / 2
    return error if error.size > limit or error.size + own_part < limit else None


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
    gradient = partial(_gradient, rows, likelihood.family, fit.mean, data=likelihood.data)
    whole = gradient(fit.form.variance_pass(rows, m))
    shift = fit.form.solve(whole)
    if len(fixed):
        of_levels = whole - gradient(by_factor(rows, explained, m))
        shift -= explained @ (explained.T @ of_levels)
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
    return _group_sd_bias(objective, method, float(total) / rows.n)


def _group_sd_bias(objective: Regression, method: str, row_variance: float) -> float:
    factor, power = _BIAS[method]
    bias = min(factor * row_variance**power, _MOST_BIAS)
    # A log sd is known to about one over the root of half the levels.
    return bias * math.sqrt(objective.levels / 2)
